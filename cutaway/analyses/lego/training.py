"""Trains the arms of `lego`, singly or stacked, and evaluates them before, during and after training."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from cutaway.analyses.heads.analysis import heads
from cutaway.analyses.lego.config import PAPER_SENTENCE_COUNT
from cutaway.analyses.lego.models import (
    PROBE_SPLIT,
    TEST_SPLIT,
    TRAINING_SPLIT,
    Arm,
    ArmModelBuilder,
    LegoClassifier,
    gather_variable_states,
    restrict_trainable_embedding_rows,
)
from cutaway.backends.devices import copy_to_device
from cutaway.hooks.sites import RESID_POST
from cutaway.probes.readout import fit_ridge
from cutaway.runtime.arms import ArmResult, format_arm_name
from cutaway.tasks.lego import ChainBatch, EncodedChains
from cutaway.training.loop import MetricsRow, autocast_to, compute_cosine_factor, train_model

TRACKED_PATTERNS = ("variable", "local", "broadcast")
EVALUATION_COUNT = 12
TOKENS_PER_BATCH = 2048
HEAD_SCORE_SENTENCE_COUNT, PROBE_SENTENCE_COUNT = 16, 512
CURVE_SENTENCE_COUNT = 200  # per evaluation before the last step; steps / 20 if that is more, up to `test_count`


def train_stack(trainers: Sequence["ArmTrainer"], checkpoint: Path | None, keep_weights: bool) -> list[ArmResult]:
    """Trains arms that have equal settings. Several run as one batched model, with the result of separate runs."""
    config, first_arm, is_stacked = trainers[0].training_config, trainers[0].arm, len(trainers) > 1
    classifiers = nn.ModuleList(trainer.classifier for trainer in trainers)
    initial_head_scores = [trainer.compute_head_scores("before") for trainer in trainers]

    def compute_losses(step: int) -> Tensor:
        batches = {seed: trainer.sample_training_batch(step) for seed, trainer in trainers_by_seed.items()}
        if is_stacked:
            stack_batches = [batches[trainer.arm.seed] for trainer in trainers]
            return compute_stacked_losses(
                [trainer.classifier for trainer in trainers], stack_batches, config.supervised
            )
        arguments = batches[first_arm.seed], config.supervised, config.hold, config.sample_extra_depth(step)
        return trainers[0].classifier.compute_loss(*arguments)[None]

    def evaluate(step: int) -> list[MetricsRow]:
        return [{"index": index, **row} for index, item in enumerate(trainers) for row in item.evaluate_accuracy(step)]

    trainers_by_seed, is_paper_recipe = {trainer.arm.seed: trainer for trainer in trainers}, config.is_paper_recipe
    with ExitStack() as stack:
        for trainer in trainers:
            stack.enter_context(
                restrict_trainable_embedding_rows(trainer.classifier.body, trainer.builder.used_token_ids)
            )
        adam_options: dict[str, Any] = {"weight_decay": 0} if is_paper_recipe else {"betas": (0.9, 0.98)}
        history = train_model(
            classifiers,
            torch.optim.AdamW(classifiers.parameters(), config.learning_rate, fused=True, **adam_options),
            compute_losses,
            steps=config.steps,
            seed=first_arm.seed,
            schedule=compute_cosine_factor if is_paper_recipe else None,
            max_grad_norm=None if is_paper_recipe else 1.0,
            dtype=config.dtype,
            evaluate=evaluate,
            eval_interval=trainers[0].epoch_steps if is_paper_recipe else -(-config.steps // EVALUATION_COUNT),
            checkpoint=checkpoint,
            label=f"{len(trainers)} runs" if is_stacked else format_arm_name(first_arm),
        )
    return [
        {
            "accuracy": [
                {name: value for name, value in row.items() if name != "index"}
                for row in history.rows
                if row["index"] == index
            ],
            "losses": [{"step": step, "loss": losses[index]} for step, losses in enumerate(history.losses, 1)],
            "heads": initial_head_scores[index] + trainer.compute_head_scores("after"),
            "probes": trainer.fit_linear_probes(),
            "seconds": sum(history.seconds) / len(trainers),
            "weights": trainer.classifier.state_dict() if keep_weights else {},
        }
        for index, trainer in enumerate(trainers)
    ]


def compute_stacked_losses(
    classifiers: Sequence[LegoClassifier], batches: Sequence[EncodedChains], supervised_count: int
) -> Tensor:
    """Returns each classifier's loss on its batch, from one pass with the parameters stacked along a new axis.

    A small encoder leaves a GPU waiting for Python, so the stack costs little more than one member.
    """
    members = [dict(classifier.named_parameters()) for classifier in classifiers]
    names = [name for name in members[0] if all(name in member for member in members)]  # a pooler may be absent
    parameters = {name: torch.stack([member[name] for member in members]) for name in names}
    input_ids, positions, labels = (
        copy_to_device(torch.stack([getattr(batch, name) for batch in batches]), classifiers[0].model.device)
        for name in ("input_ids", "variable_positions", "labels")
    )

    def compute_logits(member_parameters: dict[str, Tensor], ids: Tensor, variable_positions: Tensor) -> Tensor:
        batch = EncodedChains(ids, None, variable_positions, labels)
        return torch.func.functional_call(classifiers[0], member_parameters, (batch,))

    with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no batching rule on every device
        logits = torch.vmap(compute_logits, randomness="different")(parameters, input_ids, positions)
    supervised = slice(supervised_count)
    return F.cross_entropy(logits[:, :, supervised].movedim(-1, 1), labels[..., supervised], reduction="none").mean(
        (1, 2)
    )


class ArmTrainer:
    """Initializes the model of `arm` on construction, samples its training data, and evaluates it."""

    def __init__(self, builder: ArmModelBuilder, arm: Arm, checkpoint: Path | None) -> None:
        self.builder, self.arm, self.training_config = builder, arm, builder.training_config.adapt_to_arm(arm.arm)
        treatment_checkpoint = checkpoint and checkpoint.with_name(f"{format_arm_name(arm)}.treatment")
        self.classifier = builder.build_initialized_classifier(arm, treatment_checkpoint)
        self.autocast_context = autocast_to(self.training_config.dtype, builder.device)
        self.test_batches = self.build_batches(self.training_config.test_count, TEST_SPLIT)
        self.epoch_steps = max(PAPER_SENTENCE_COUNT // self.training_config.batch_size, 1)

    @cached_property
    def fixed_chains(self) -> ChainBatch:
        return self.training_config.sample_chains(PAPER_SENTENCE_COUNT, TRAINING_SPLIT, self.arm.seed, 0)

    def sample_training_batch(self, step: int) -> EncodedChains:
        """Returns the sentences of `step`, which depend only on the seed."""
        config, seed = self.training_config, self.arm.seed
        if not config.uses_fixed_sentences:
            skew = config.compute_annealed_skew(step)
            return self.builder.encoder(
                config.sample_chains(config.batch_size, TRAINING_SPLIT, seed, step + 1, skew=skew)
            )
        epoch, index = divmod(step, self.epoch_steps)
        order = np.random.default_rng((seed, epoch)).permutation(PAPER_SENTENCE_COUNT)
        return self.builder.encoder(self.fixed_chains[order[index * config.batch_size :][: config.batch_size]])

    def build_batches(self, count: int, split: int) -> list[EncodedChains]:
        """Returns `count` sentences with uniform operators, the same for every arm and seed."""
        batch_size = max(TOKENS_PER_BATCH // self.builder.token_count, self.training_config.batch_size)
        chains = self.training_config.sample_chains(count, split)
        return [self.builder.encoder(chains[start : start + batch_size]) for start in range(0, count, batch_size)]

    def evaluate_accuracy(self, step: int) -> list[MetricsRow]:
        """Returns the test accuracy by depth and variable. Only the last step uses all sentences and `test_depths`."""
        config, is_last_step = self.training_config, step == self.training_config.steps
        count = (
            config.test_count if is_last_step else min(config.test_count, max(CURVE_SENTENCE_COUNT, config.steps // 20))
        )
        batches = self.test_batches[: -(-count // len(self.test_batches[0].labels))]
        uses_test_depths = is_last_step and self.classifier.is_small_transformer
        depths = config.test_depths if uses_test_depths else [self.classifier.model.depth]
        with self.autocast_context:
            batch_logits = [
                self.classifier.compute_logits_by_depth(batch, depths)
                if uses_test_depths
                else self.classifier(batch)[None]
                for batch in batches
            ]
        logits, labels = torch.cat(batch_logits, 1).cpu(), torch.cat([batch.labels for batch in batches])
        is_correct = (logits.argmax(-1) == labels).double().where(logits.isfinite().all(-1), torch.nan)
        return [
            {"depth": depth, "variable": variable, "accuracy": accuracy, "sentences": count}
            for depth, accuracies in zip(depths, is_correct[:, :count].mean(1).tolist(), strict=True)
            for variable, accuracy in enumerate(accuracies)
        ]

    def compute_head_scores(self, stage: str) -> list[MetricsRow]:
        """Returns every head's scores on `TRACKED_PATTERNS`, with `stage` in the column 'when'."""
        model = self.classifier.model
        texts = self.builder.sample_texts(model, HEAD_SCORE_SENTENCE_COUNT, PROBE_SPLIT)
        with self.classifier.install_arm_hooks():
            table = heads(model, texts).tables["heads"]
        return table[table.pattern.isin(TRACKED_PATTERNS)].drop(columns="queries").assign(when=stage).to_dict("records")

    def fit_linear_probes(self) -> list[MetricsRow]:
        """Fits a ridge classifier per layer and variable on 75% of the probe sentences, and scores it on the rest."""
        model, batches = self.classifier.model, self.build_batches(PROBE_SENTENCE_COUNT, PROBE_SPLIT)
        states_by_layer: list[list[Tensor]] = [[] for _ in model.blocks]
        for batch in batches:
            hooks = {
                f"*.{RESID_POST}": lambda hidden_states, site, batch=batch: states_by_layer[site.layer].append(
                    gather_variable_states(hidden_states, batch)
                )
            }
            with model.hooks(hooks), self.autocast_context, torch.no_grad():
                self.classifier(batch, has_hooks=True)
        labels, train_count = torch.cat([batch.labels for batch in batches]), 3 * PROBE_SENTENCE_COUNT // 4
        targets, rows = F.one_hot(labels), []
        for layer, layer_states in enumerate(states_by_layer):
            for variable, features in enumerate(torch.cat(layer_states).float().cpu().unbind(1)):
                accuracy = float("nan")
                if features.isfinite().all():
                    [probe] = fit_ridge(features[:train_count], targets[:train_count, variable], [0.1 * train_count])
                    accuracy = float(
                        (probe(features[train_count:]).argmax(1) == labels[train_count:, variable]).double().mean()
                    )
                rows.append({"layer": layer, "variable": variable, "accuracy": accuracy})
        return rows
