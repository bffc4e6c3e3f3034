"""Builds, trains and evaluates character-level models, and tabulates their losses and the optimizer comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.analyses.gpt.report import select_last_evaluations
from cutaway.analyses.gpt.search import SCALES_BY_METHOD, run_gradient_free_search
from cutaway.backends.precision import get_training_dtype
from cutaway.data.characters import CharacterDataset
from cutaway.probes.stats import estimate_autocorrelated_mean
from cutaway.runtime.arms import ArmResult, format_arm_name
from cutaway.runtime.context import RunContext
from cutaway.training.loop import MetricsRow, fork_seeded_rng, train_model

MAX_EVAL_CHARACTERS = 40_000  # on a long text, scoring all of it at every evaluation would cost more than training
NGRAM_ORDERS = {"uniform": 0, "unigram": 1, "bigram": 2, "trigram": 3, "5-gram": 5}
SEARCH_BATCH_SIZE = 32


class GPTRunSpec(NamedTuple):
    mixer: str
    seed: int


@dataclass(frozen=True)
class GPTConfig:
    width: int
    depth: int
    heads: int
    context: int

    def build_model(self, arm: GPTRunSpec, vocabulary_size: int, weights: dict[str, Tensor] | None = None) -> Any:
        """Builds a model in evaluation mode, with `weights` if given and otherwise initialized from `arm.seed`."""
        from cutaway.models.nets.transformer import SmallConfig, SmallTransformerForCausalLM

        config = SmallConfig(
            vocab_size=vocabulary_size,
            hidden_size=self.width,
            num_hidden_layers=self.depth,
            num_attention_heads=self.heads,
            max_position_embeddings=self.context,
            mixer=arm.mixer,
            causal=True,
        )
        with fork_seeded_rng(arm.seed):
            model = SmallTransformerForCausalLM(config)
        if weights is not None:
            model.load_state_dict(weights)
        return model.eval()


SEARCH_MODEL_CONFIG = GPTConfig(
    width=8, depth=1, heads=1, context=8
)  # the model that `run_gradient_free_search` optimizes


def train_character_model(
    model: Any,
    arm: GPTRunSpec,
    dataset: CharacterDataset,
    steps: int,
    batch_size: int,
    learning_rate: float,
    checkpoint: Path | None,
) -> ArmResult:
    """Trains `model`, and returns its training curve, its loss on each held-out window and its final weights.

    Models with the same seed see the same batches. The held-out loss is not used for model selection.
    """
    context_length = model.config.max_position_embeddings
    evaluator = LossEvaluator(dataset, context_length)
    history = train_model(
        model,
        torch.optim.AdamW(model.parameters(), learning_rate, betas=(0.9, 0.99), weight_decay=0.1, fused=True),
        lambda _: compute_next_token_loss(model, dataset.sample_windows(batch_size, context_length).to(model.device)),
        steps=steps,
        seed=arm.seed,
        max_grad_norm=1.0,
        dtype=get_training_dtype(model.device),
        evaluate=lambda _: [evaluator.compute_losses(model, batch_size)],
        eval_interval=-(-steps // 10),
        checkpoint=checkpoint,
        label=format_arm_name(arm),
    )
    losses = compute_window_losses(model, dataset.get_held_out_windows(context_length), batch_size)
    return {"training": history.rows, "losses": losses, "weights": dict(model.state_dict())}


def compute_next_token_loss(model: Any, windows: Tensor, reduction: str = "mean") -> Tensor:
    logits = model(windows[:, :-1]).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten(), reduction=reduction)


@torch.no_grad()
def compute_window_losses(model: Any, windows: Tensor, batch_size: int) -> Tensor:
    """Returns the mean next-token loss of each of `windows`, on the CPU."""
    losses = [compute_next_token_loss(model, batch, "none") for batch in windows.to(model.device).split(batch_size)]
    return torch.cat(losses).view(len(windows), -1).mean(1).cpu()


class LossEvaluator:
    """Scores a model during training on fixed samples of the training windows and of the held-out windows."""

    def __init__(self, dataset: CharacterDataset, context_length: int, train_window_count: int | None = None) -> None:
        stride = -(-len(dataset.held_out_ids) // MAX_EVAL_CHARACTERS)
        held_out_windows = dataset.get_held_out_windows(context_length)[::stride]
        with fork_seeded_rng(0):
            train_windows = dataset.sample_windows(train_window_count or len(held_out_windows) // 4 + 1, context_length)
        self.windows = {"train_loss": train_windows, "held_out_loss": held_out_windows}

    def compute_losses(self, model: Any, batch_size: int) -> MetricsRow:
        return {
            name: compute_window_losses(model, windows, batch_size).mean().item()
            for name, windows in self.windows.items()
        }


def build_loss_table(
    dataset: CharacterDataset, context_length: int, arm_results: Mapping[GPTRunSpec, ArmResult]
) -> pd.DataFrame:
    """Tabulates each model's loss on the same held-out characters, with intervals over contiguous blocks of windows."""
    window_losses: dict[tuple[str, str, int | None], Tensor] = {
        (name, "n-gram", None): dataset.compute_ngram_losses(order, context_length).mean(1)
        for name, order in NGRAM_ORDERS.items()
        if dataset.vocabulary_size**order < 2**63
    }
    trigram_losses = window_losses["trigram", "n-gram", None]
    window_losses |= {
        (mixer, "transformer", seed): arm_result["losses"] for (mixer, seed), arm_result in arm_results.items()
    }
    rows = [
        (
            *key,
            *map(float, estimate_autocorrelated_mean(losses)),
            *map(float, estimate_autocorrelated_mean(trigram_losses - losses)),
        )
        for key, losses in window_losses.items()
    ]
    columns = ["model", "kind", "seed", "loss", "low", "high", "gain_over_trigram", "gain_low", "gain_high"]
    return pd.DataFrame(rows, columns=columns).astype({"seed": "Int64"})


def run_weight_search_trials(
    context: RunContext, dataset: CharacterDataset, seeds: Sequence[int], budget: int, device: torch.device
) -> pd.DataFrame:
    """Runs each search method at each of its scales. The column "best" flags the lowest final training loss."""
    evaluator = LossEvaluator(dataset, SEARCH_MODEL_CONFIG.context, train_window_count=512)

    def sample_batch() -> Tensor:
        return dataset.sample_windows(SEARCH_BATCH_SIZE, SEARCH_MODEL_CONFIG.context).to(device)

    def run_trial(trial: tuple[str, float, int]) -> list[MetricsRow]:
        method, scale, seed = trial
        model = SEARCH_MODEL_CONFIG.build_model(GPTRunSpec("attention", seed), dataset.vocabulary_size).to(device)
        rows = run_gradient_free_search(
            method,
            model,
            compute_next_token_loss,
            sample_batch,
            lambda: evaluator.compute_losses(model, 512),
            scale=scale,
            budget=budget,
            seed=seed,
        )
        return [{"method": method, "scale": scale, "seed": seed, **row} for row in rows]

    trials = [
        (method, scale, seed) for method, scales in SCALES_BY_METHOD.items() for scale in scales for seed in seeds
    ]
    table = pd.DataFrame(row for rows in context.runner.map_items(trials, run_trial, "search") for row in rows)
    final_losses = select_last_evaluations(table).groupby(["method", "scale"])["train_loss"].mean()
    return table.assign(best=table.set_index(["method", "scale"]).index.isin(final_losses.groupby("method").idxmin()))
