"""Scores a model's predictions against their targets, and a variant's predictions against the baseline's.

A language model's unembedding is deferred, so that it runs only at the scored positions.
"""

import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cutaway.backends.devices import copy_to_device
from cutaway.backends.memory import MemoryBudget
from cutaway.backends.precision import (
    apply_linear_with_float32_output,
    cast_to_accumulator_dtype,
    get_accumulator_dtype,
    upcast_to_float32,
)
from cutaway.data.batching import InputDataset
from cutaway.errors import CutawayError, get_error_first_line, raise_unless
from cutaway.evaluation.targets import DENSE_TASKS, LabeledBatch, PredictionMode, TargetBuilder
from cutaway.hooks.fusion import ConvBatchNormFusion, has_hooks_or_patch
from cutaway.hooks.manager import patch_forward
from cutaway.hooks.replay import ReplayPlan
from cutaway.models.model import Model
from cutaway.probes.norms import reshape_to_tokens
from cutaway.probes.predictions import LazyLogits, LogitSummary
from cutaway.runtime.context import RunContext
from cutaway.user_code import load_user_function

Measure = Literal["accuracy", "loss", "agreement", "kl", "cosine", "mse", "deviation", "metric"]
DEFAULT_MEASURES = ("metric", "loss", "mse", "kl", "deviation", "cosine")
TARGET_MEASURES = ("accuracy", "loss", "mse")
TotalAndCount = tuple[Tensor, Tensor]  # for each input: the sum over its predictions, and their number
ReferenceOutput = LogitSummary | Tensor  # the baseline's logit summary or features
Metric = Callable[[Tensor, Any], Any]  # (logits, batch) -> one number per input


class Scorer(TargetBuilder):
    """Scores one model on one dataset.

    `score_plans` runs and scores variants of the model. For other uses, call `add_targets_to_batch`, run the model
    inside `defer_unembedding()`, and pass its output to `score_output` or `compute_losses`.

    Args:
        context: The running analysis.
        model: The model to score.
        data: Its inputs.
        metric: An additional measure: a function `(logits, batch)` that returns one number per input, or a reference
            to one as file.py:function.
        predict: The positions to score. See `TargetBuilder`.
    """

    def __init__(
        self,
        context: RunContext,
        model: Model,
        data: InputDataset,
        *,
        metric: str | Metric | None = None,
        predict: PredictionMode = "all",
    ) -> None:
        super().__init__(context, model, data, predict)
        context.note_lists.append(self.notes)
        self.metric = load_user_function(metric) if isinstance(metric, str) else metric
        self.measures = [*["accuracy", "loss"] * self.has_targets, "agreement", "kl"]
        if self.task == "features":
            self.measures = ["cosine"]
        elif self.task == "regression":
            self.measures = [*["mse"] * self.has_targets, "deviation"]
        elif self.task == "unknown" or (model.output_shape[-1] == 1 and self.task != "multi_label"):
            self.has_targets, self.measures = False, []
        self.measures += ["metric"] * bool(self.metric)
        self.chance_accuracy = 1 / model.output_shape[-1] if self.task == "classifier" else None
        self.output_layer, self.conv_bn_fusion = find_unembedding(model), ConvBatchNormFusion(model)
        self.memory_budget = MemoryBudget(model.device)

    def resolve_measure(self, measure: str | None) -> str:
        """Validates and returns `measure`. The default is the first available of `DEFAULT_MEASURES`."""
        raise_unless(
            self.measures,
            f"Nothing in {self.model.name} or the data shows what its output of shape "
            f"({', '.join(map(str, ['batch', *self.model.output_shape[1:]]))}) means. Pass `task` as 'causal', "
            "'masked', 'classifier', 'multi_label', 'regression' or 'features', or score it with `metric`.",
        )
        raise_unless(
            measure is None or measure in self.measures,
            f"`measure={measure!r}` is not available for this model and data. Choose from: {', '.join(self.measures)}.",
        )
        return measure or next(name for name in DEFAULT_MEASURES if name in self.measures)

    def defer_unembedding(self) -> AbstractContextManager[Any]:
        """Returns a context that bypasses the unembedding, if `score_output` and `compute_losses` can apply it."""
        return bypass_unembedding(self.output_layer)

    def score_plans(
        self, batch: LabeledBatch, plans: Sequence[ReplayPlan], stacked: bool = True
    ) -> dict[str, TotalAndCount]:
        """Runs `plans` on `batch`, and returns each measure's totals and counts, of shape (plan, input).

        The first plan is the reference for agreement, KL and cosine. With `stacked`, plans share forward passes, so
        their edits must have no side effects.
        """
        self.model.validate_replay()
        reference = None

        def score_stack(indices: range, output: Tensor) -> dict[str, TotalAndCount]:
            nonlocal reference
            sums, reference = self._score_stack(output.unflatten(0, (len(indices), -1)), batch, reference)
            return sums

        with self.conv_bn_fusion.apply_fusion(), self.defer_unembedding():
            stack_size = len(plans) if stacked else 1
            stack_sums = list(
                self.model.map_stacks(
                    batch.inputs, plans, score_stack, stack_size=stack_size, budget=self.memory_budget
                )
            )
        return {
            name: (torch.cat([sums[name][0] for sums in stack_sums]), torch.cat([sums[name][1] for sums in stack_sums]))
            for name in stack_sums[0]
        }

    def score_output(
        self, output: Tensor, batch: LabeledBatch, reference: ReferenceOutput | None = None
    ) -> tuple[dict[str, TotalAndCount], ReferenceOutput]:
        """Returns each measure's totals and counts, and `reference`, which is derived from `output` if it is None."""
        sums, reference = self._score_stack(output[None], batch, reference)
        return {name: (totals[0], counts[0]) for name, (totals, counts) in sums.items()}, reference

    def _score_stack(
        self, outputs: Tensor, batch: LabeledBatch, reference: ReferenceOutput | None
    ) -> tuple[dict[str, TotalAndCount], ReferenceOutput]:
        """Like `score_output`, with a leading variant axis on `outputs` and on each total and count."""
        scored_outputs, output_layer, sums = batch.select_scored(outputs, batch_axis=1), self.output_layer, {}
        if self.metric:
            has_prediction = batch.scored.reshape(len(batch), -1).any(1)
            logits: Iterable[Tensor] = (
                self._compute_metric_logits(output, batch).to(has_prediction.device) for output in outputs
            )
            if self.prediction_mode != "all":  # only these logits are scored, so the unembedding need not run again
                logits = torch.stack(list(logits))
                scored_outputs, output_layer = logits[:, batch.scored_indices // batch.scored.shape[1]], None
            metric_values = torch.stack(
                [self._evaluate_metric(self.metric, variant_logits, batch) for variant_logits in logits]
            )
            is_valid = has_prediction & ~metric_values.isnan()
            sums["metric"] = metric_values.where(is_valid, 0), cast_to_accumulator_dtype(is_valid)
        if self.task == "features":
            features = upcast_to_float32(reshape_to_tokens(scored_outputs.flatten(0, 1)))
            features = features.unflatten(0, scored_outputs.shape[:2])
            reference = reference if isinstance(reference, Tensor) else features
            sums["cosine"] = sum_per_input(F.cosine_similarity(features, reference, dim=-1).mean(-1), batch)
            return sums, reference
        if self.task == "unknown":
            return sums, scored_outputs
        scored_outputs = self.model.convert_to_logits(scored_outputs)
        if self.task in DENSE_TASKS:
            values = upcast_to_float32(scored_outputs.detach()).reshape(*scored_outputs.shape[:2], -1)
            reference = reference if isinstance(reference, Tensor) else values
            compare = compare_labels if self.task == "multi_label" else compare_values
            for name, value in compare(values, reference, select_dense_targets(batch, values)).items():
                if name in self.measures:
                    sums[name] = sum_per_input(value.mean(-1), batch, needs_target=name in TARGET_MEASURES)
            return sums, reference
        summary = LazyLogits(scored_outputs, output_layer).summarize_logits(as_reference=reference is None)
        reference = reference if isinstance(reference, LogitSummary) else summary
        targets = batch.select_scored(batch.targets).to(scored_outputs.device)
        by_measure = {
            "accuracy": summary.compute_correctness(targets),
            "loss": summary.compute_losses(targets.clamp(min=0)),
            "agreement": summary.compute_correctness(reference.top_class).where(reference.top_class >= 0, torch.nan),
            "kl": summary.compute_kl_divergence(reference),
        }
        for name in by_measure.keys() & self.measures:
            sums[name] = sum_per_input(by_measure[name], batch, needs_target=name in TARGET_MEASURES)
        return sums, reference

    def _evaluate_metric(self, metric: Metric, logits: Tensor, batch: LabeledBatch) -> Tensor:
        """Calls `metric` on unpadded chunks of `batch`, whose `index` is mapped to indices into the user's data."""
        values = []
        for rows, chunk in batch.unpadded_chunks if self.prediction_mode == "all" else [(slice(None), batch)]:
            chunk_logits = (
                logits[rows, : chunk.real.shape[1]] if chunk.real is not None and logits.ndim > 2 else logits[rows]
            )
            source_indices = [self.data.source_indices[index] for index in chunk.index]
            values.append(apply_metric(metric, chunk_logits, replace(chunk, index=source_indices)))
        return torch.cat(values)

    def _compute_metric_logits(self, output: Tensor, batch: LabeledBatch) -> Tensor:
        """Returns the logits for a custom metric: at all positions, or at the single scored position of each text."""
        if self.prediction_mode != "all":
            output = output[
                torch.arange(len(batch), device=output.device), batch.scored.long().argmax(1).to(output.device)
            ]
        if self.output_layer is None:
            return upcast_to_float32(output)
        with torch.no_grad():
            return apply_linear_with_float32_output(output, self.output_layer.weight, self.output_layer.bias)

    def compute_losses(self, output: Tensor, batch: LabeledBatch) -> TotalAndCount:
        """Computes the same loss as `score_output`, differentiably."""
        logits = self.model.convert_to_logits(batch.select_scored(output))
        if self.task in DENSE_TASKS:
            values = upcast_to_float32(logits).reshape(len(logits), -1)
            loss = F.binary_cross_entropy_with_logits if self.task == "multi_label" else F.mse_loss
            losses = loss(values, select_dense_targets(batch, values), reduction="none")
            return sum_per_input(losses.mean(-1), batch, needs_target=True)
        predictions = LazyLogits(logits, self.output_layer)
        targets = batch.select_scored(batch.targets).clamp(min=0).to(output.device)
        return sum_per_input(predictions.compute_differentiable_losses(targets), batch, needs_target=True)


def select_dense_targets(batch: LabeledBatch, values: Tensor) -> Tensor:
    """Returns the (prediction, width) targets for `values`, with 0 where there is none."""
    targets = batch.select_scored(batch.targets).to(values).nan_to_num()
    return targets.reshape(len(targets), -1).expand(values.shape[-2:])


def compare_labels(logits: Tensor, reference: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Returns the measures of independent binary labels, for each label. A label is predicted if its logit is > 0."""
    log_ratios = (F.logsigmoid(sign * reference) - F.logsigmoid(sign * logits) for sign in (1, -1))
    divergence = reference.sigmoid() * next(log_ratios) + (-reference).sigmoid() * next(log_ratios)
    overflow = 0 * logits  # NaN where the output is not finite
    return {
        "accuracy": ((logits > 0) == (targets > 0.5)) + overflow,
        "loss": F.softplus(logits) - targets * logits,
        "agreement": ((logits > 0) == (reference > 0)) + overflow,
        "kl": divergence.clamp(min=0),
    }


def compare_values(values: Tensor, reference: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """Returns the squared differences of a regression's values from the targets, and from the baseline's."""
    return {"mse": (values - targets).square(), "deviation": (values - reference).square()}


def sum_per_input(values: Tensor, batch: LabeledBatch, needs_target: bool = False) -> TotalAndCount:
    """Reduces `values` of shape (..., prediction) to totals and counts of shape (..., input)."""
    mask = batch.scored & batch.has_target if needs_target else batch.scored
    scattered = mask.new_zeros((*values.shape[:-1], mask.numel()), dtype=get_accumulator_dtype(mask.device))
    scattered[..., batch.scored_indices] = values.to(scattered)
    totals = scattered.where(mask.flatten(), 0).unflatten(-1, (len(batch), -1)).sum(-1)
    return totals, mask.reshape(len(batch), -1).sum(1, dtype=totals.dtype).expand_as(totals)


def apply_metric(metric: Metric, logits: Tensor, batch: Any) -> Tensor:
    """Calls a custom `metric`. Raises CutawayError if it raises, or does not return one number per input."""
    try:
        values = torch.as_tensor(metric(logits, batch))
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise CutawayError(
            f"The metric, called with logits of shape {tuple(logits.shape)} and the batch, raised "
            f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {get_error_first_line(error)}"
        ) from error
    raise_unless(
        values.shape == (len(batch),),
        f"The metric must return one number per input, shape ({len(batch)},), got shape {tuple(values.shape)}.",
    )
    return copy_to_device(values.detach().to(get_accumulator_dtype(logits.device)), logits.device)


def find_unembedding(model: Model) -> nn.Linear | None:
    """Returns the `nn.Linear` that outputs a language model's logits. None if anything follows, like a soft cap."""
    layers = [
        module
        for module in model.module.modules()
        if type(module) is nn.Linear and module.out_features == model.output_shape[-1]
    ]
    if model.task not in ("causal", "masked") or not layers:
        return None
    layer = layers[-1]
    # A loss on real targets would index past the hidden states, which on a GPU aborts the process.
    if has_hooks_or_patch(layer) or (model.computes_loss and not model.has_dummy_targets):
        return None
    recorded_inputs: list[Tensor] = []

    def record_input(hidden_states: Tensor) -> Tensor:
        recorded_inputs.append(hidden_states.clone())
        return hidden_states

    try:
        with model.suspend_hooks(), patch_forward(layer, record_input):
            output = model(model.example)
    except (RuntimeError, ValueError):  # a later operation requires the shape of the logits
        return None
    return layer if len(recorded_inputs) == 1 and torch.equal(recorded_inputs[0].to(output), output) else None


def bypass_unembedding(layer: nn.Linear | None) -> AbstractContextManager[Any]:
    """Returns a context in which `layer` is the identity, so that the model outputs hidden states, not logits."""
    return patch_forward(layer, lambda hidden_states: hidden_states) if layer else nullcontext()
