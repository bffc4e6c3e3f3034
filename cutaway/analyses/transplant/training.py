"""Trains the transplanted model and its controls as language models on the user's data, and compares their losses."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.analyses.heads.analysis import heads
from cutaway.analyses.transplant.evaluation import HeadScores
from cutaway.analyses.transplant.splits import TABLE_OPTIONS, get_affixes, get_context_limit
from cutaway.backends.kernels import enable_onednn_linear
from cutaway.backends.memory import require_memory
from cutaway.backends.precision import get_training_dtype
from cutaway.data.labels import NO_TARGET
from cutaway.data.samples import load_array_file, read_samples
from cutaway.data.sources import resolve_data_path
from cutaway.data.text_sources import open_text_source
from cutaway.errors import raise_unless
from cutaway.evaluation.targets import MASKED_FRACTION
from cutaway.files import read_text_file
from cutaway.interventions.head_transfer import HeadInitializer
from cutaway.models.model import Model
from cutaway.runtime.analysis import run_nested_analysis
from cutaway.runtime.arms import ArmResult, build_arm_table, format_arm_name, train_arms
from cutaway.runtime.config import Config, DataConfig, check_positive, validate_seeds
from cutaway.runtime.context import RunContext
from cutaway.runtime.inputs import find_tokenizer
from cutaway.training.loop import MetricsRow, fork_seeded_rng, train_model

EVALUATION_COUNT, HELD_OUT_FRACTION, MAX_HELD_OUT_WINDOWS, HEAD_SCORE_WINDOW_COUNT = 10, 0.1, 48, 4
CHARACTERS_PER_CHUNK = 100_000  # of one tokenizer call, which allocates hundreds of bytes per character


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(Config):
    """The options that apply with `train_data`."""

    seeds: Annotated[Sequence[int], "With `train_data`: seeds of the weights and batches; 0,1,2 by default."] = (
        0,
        1,
        2,
    )
    train_steps: Annotated[int, "Training steps for each model and seed; 400 by default."] = 400
    train_batch_size: Annotated[int, "Windows per training step; 8 by default."] = 8
    train_length: Annotated[int | None, "Tokens per training window; 128 by default, or the context if less."] = None
    learning_rate: Annotated[float, "Peak learning rate of AdamW; 0.001 by default."] = 1e-3


class Arm(NamedTuple):
    model: str  # 'fresh', 'embeddings' or 'transplanted'
    seed: int


def read_token_stream(source: Any, model: Model, config: DataConfig) -> tuple[Tensor, str]:
    """Returns all tokens of `source` in order, and its description. A text file keeps its whitespace."""
    if samples := read_samples(load_array_file(source)):
        token_ids = torch.cat([row.flatten() for row in samples.main_input]).cpu()
        raise_unless(not token_ids.is_floating_point(), f"`train_data` must hold token ids, got {token_ids.dtype}.")
        return token_ids[token_ids >= 0].long(), "the token ids given"
    texts = open_text_source(source, None, config.seed, **config.to_kwargs(*TABLE_OPTIONS))
    path = (
        resolve_data_path(source) if isinstance(source, str | os.PathLike) and texts.location_unit == "Line" else None
    )
    text = read_text_file(path) if path and path.is_file() else "\n".join(map(texts.get_text, range(len(texts.items))))
    chunks, start = [], 0
    while start < len(text):
        end = start + CHARACTERS_PER_CHUNK
        end = text.rfind("\n", start + 1, end) if end < len(text) and "\n" in text[start + 1 : end] else end
        chunks.append(model.tokenizer(text[start:end], add_special_tokens=False, verbose=False)["input_ids"])
        start = end
    return torch.cat([torch.tensor(chunk, dtype=torch.long) for chunk in chunks]), texts.source


class TrainingCorpus:
    """Windows of the user's tokens. The last tenth is held out, so no held-out token is in a training window."""

    def __init__(self, source: Any, model: Model, options: TrainingOptions, config: DataConfig) -> None:
        raise_unless(
            model.task in ("causal", "masked"),
            f"`train_data` needs a causal or masked language model, but {model.name} has no token logits.",
        )
        check_positive(**options.to_kwargs("train_steps", "train_batch_size", "learning_rate"))
        self.options, self.seeds, limit = options, validate_seeds(options.seeds), get_context_limit(model)
        self.length = min(128, limit) if options.train_length is None else options.train_length
        raise_unless(8 <= self.length <= limit, f"`train_length` must be between 8 and {limit}, got {self.length}.")
        self.mask_token_id = getattr(find_tokenizer(model), "mask_token_id", None) if model.task == "masked" else None
        raise_unless(
            model.is_causal or self.mask_token_id is not None, f"{model.name} has no mask token to train with."
        )
        parameter_count = sum(weight.numel() for weight in model.module.parameters())
        token_bytes = 12 * model.output_shape[-1] + 64 * model.depth * model.blocks[0].input_shape[-1]
        step_bytes = 16 * parameter_count + options.train_batch_size * self.length * token_bytes
        require_memory(step_bytes, "A training step", "Lower `train_batch_size` or `train_length`.", model.device)

        token_ids, self.source = read_token_stream(source, model, config)
        self.prefix, self.suffix = (torch.tensor(ids, dtype=torch.long) for ids in get_affixes(model))
        content_length = self.length - len(self.prefix) - len(self.suffix)
        held_out_count = int(HELD_OUT_FRACTION * len(token_ids))
        raise_unless(
            held_out_count >= 2 * content_length,
            f"`train_data` has {len(token_ids):,} tokens, but windows of {self.length} need at least "
            f"{round(2 * content_length / HELD_OUT_FRACTION):,}. Give more text, or lower `train_length`.",
        )
        model.validate_token_ids(int(token_ids.max()), [self.length])
        self.token_count = len(token_ids)
        self.training_windows = token_ids[:-held_out_count].unfold(0, content_length, 1)
        windows = token_ids[-held_out_count:].unfold(0, content_length, content_length)
        self.held_out_windows = windows[:: -(-len(windows) // MAX_HELD_OUT_WINDOWS)]

    def add_special_tokens(self, windows: Tensor) -> Tensor:
        return torch.cat([self.prefix.expand(len(windows), -1), windows, self.suffix.expand(len(windows), -1)], 1)

    def build_batch(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the input ids and each position's target. Torch's generator selects the tokens to mask."""
        if self.mask_token_id is None:
            input_ids = self.add_special_tokens(windows)
            return input_ids, F.pad(input_ids[:, 1:], (0, 1), value=NO_TARGET)
        is_masked = torch.rand(windows.shape).argsort(1) < max(MASKED_FRACTION * windows.shape[1], 1)
        targets = F.pad(windows.where(is_masked, NO_TARGET), (len(self.prefix), len(self.suffix)), value=NO_TARGET)
        return self.add_special_tokens(windows.masked_fill(is_masked, self.mask_token_id)), targets

    def sample_batch(self) -> tuple[Tensor, Tensor]:
        starts = torch.randint(len(self.training_windows), (self.options.train_batch_size,))
        return self.build_batch(self.training_windows[starts])


def compute_token_loss(model: Model, input_ids: Tensor, targets: Tensor) -> Tensor:
    """Returns the mean cross-entropy at the positions that have a target, in the module's current mode."""
    inputs = model.move_to_device({"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)})
    with enable_onednn_linear():
        logits = model.convert_to_logits(model.forward(inputs))
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten().to(logits.device), ignore_index=NO_TARGET)


def train_language_model(
    context: RunContext, initializer: HeadInitializer, corpus: TrainingCorpus, arm: Arm, checkpoint: Path | None
) -> ArmResult:
    """Trains the recipient of `initializer`. Returns its held-out loss and its heads' scores at each evaluation."""
    model, options = initializer.recipient, corpus.options
    with fork_seeded_rng(0):
        held_out_batches = [
            corpus.build_batch(rows) for rows in corpus.held_out_windows.split(options.train_batch_size)
        ]
    score_windows = corpus.add_special_tokens(corpus.held_out_windows[:HEAD_SCORE_WINDOW_COUNT])

    def evaluate(step: int) -> list[MetricsRow]:
        total = sum(len(batch[0]) * compute_token_loss(model, *batch) for batch in held_out_batches)
        scores = HeadScores(run_nested_analysis(context, heads, model, score_windows))
        return [
            {"loss": float(total) / len(corpus.held_out_windows)},
            *(
                {"role": spec.role, "layer": layer, "head": head, **scores.get_score(spec, (layer, head))}
                for spec, head in zip(initializer.head_specs, initializer.head_indices, strict=True)
                for layer in initializer.get_layers(spec)
            ),
        ]

    history = train_model(
        model.module,
        torch.optim.AdamW(model.module.parameters(), options.learning_rate, betas=(0.9, 0.98), fused=True),
        lambda step: compute_token_loss(model, *corpus.sample_batch()),
        steps=options.train_steps,
        seed=arm.seed,
        max_grad_norm=1.0,
        dtype=get_training_dtype(model.device),
        evaluate=evaluate,
        eval_interval=-(-options.train_steps // EVALUATION_COUNT),
        checkpoint=checkpoint,
        label=format_arm_name(arm),
    )
    return {
        "training": [row for row in history.rows if "loss" in row],
        "training_heads": [row for row in history.rows if "role" in row],
    }


def compare_training(
    context: RunContext,
    corpus: TrainingCorpus,
    model_names: Sequence[str],
    build_model: Callable[[str, int], HeadInitializer],
    device: torch.device,
) -> dict[str, pd.DataFrame]:
    """Trains `build_model(name, seed)` for each name and seed, and returns the tables of the comparison."""
    context.runner.add_resume_dependency(
        lambda: (corpus.token_count, int(corpus.training_windows[:, 0].sum()), corpus.held_out_windows.tolist())
    )
    results = train_arms(
        context,
        [Arm(name, seed) for name in model_names for seed in corpus.seeds],
        lambda arm, checkpoint: train_language_model(context, build_model(*arm), corpus, arm, checkpoint),
        get_training_dtype(device),
    )
    tables = {name: build_arm_table(results, name) for name in ("training", "training_heads")}
    return tables | {"savings": build_savings_table(tables["training"])}


def build_savings_table(curves: pd.DataFrame) -> pd.DataFrame:
    """Returns each run's final loss, and when it first reached the final loss of the fresh model of its seed.

    That step is interpolated linearly between evaluations, and missing for a run that never reached the loss.
    """
    rows = []
    for (name, seed), curve in curves.groupby(["model", "seed"], sort=False):
        steps, losses = curve.step.to_numpy(), curve.loss.to_numpy()
        target = curves.loss[(curves.model == "fresh") & (curves.seed == seed)].iloc[-1]
        matching_step = np.nan
        if name != "fresh" and (indices := np.flatnonzero(losses <= target)).size:
            pair = [indices[0], max(indices[0] - 1, 0)]
            matching_step = float(np.interp(target, losses[pair], steps[pair]))
        rows.append((name, seed, losses[0], losses[-1], matching_step, 1 - matching_step / steps[-1]))
    columns = ["model", "seed", "initial_loss", "final_loss", "steps_to_match", "fraction_saved"]
    return pd.DataFrame(rows, columns=columns)
