"""Scores a model's output on paired data, and estimates effects relative to the gap between the two inputs."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.backends.devices import copy_to_device
from cutaway.backends.precision import apply_linear_with_float32_output, to_float64, upcast_to_float32
from cutaway.data.pairs import PairBatch, PairDataset
from cutaway.data.texts import TextDataset
from cutaway.errors import raise_unless
from cutaway.evaluation.scorer import Metric, Scorer, bypass_unembedding, find_unembedding
from cutaway.evaluation.targets import PredictionMode
from cutaway.hooks.stacking import Inputs
from cutaway.models.model import Model
from cutaway.probes.stats import Clusters, Estimate, compute_mean_and_standard_error, tally
from cutaway.runtime.context import RunContext
from cutaway.runtime.pairs import load_saved_readout
from cutaway.tasks.paired import PairMetric


class AnswerScorer:
    """Computes the metric of paired data, differentiably. The unembedding runs only at each pair's output position.

    Args:
        model: The model to score.
        metric: logit(answer) - logit(distractor), the answers' log-probability, p(answers) - p(distractors), or the
            projection of the output, which needs `add_feature_directions`.
    """

    def __init__(self, model: Model, metric: PairMetric) -> None:
        self.model, self.metric, self.unembedding = model, metric, find_unembedding(model)
        parameters: Any = load_saved_readout(model) or (self.unembedding and self.unembedding._parameters) or {}
        device = self.unembedding.weight.device if self.unembedding else model.device
        self.weight, self.bias = (
            None if parameters.get(name) is None else parameters[name].detach().to(device)
            for name in ("weight", "bias")
        )

    def defer_unembedding(self) -> AbstractContextManager[Any]:
        """Returns the context in which the model must run for `score_output`."""
        return bypass_unembedding(self.unembedding)

    def add_feature_directions(self, batch: PairBatch) -> PairBatch:
        """For "feature_projection", sets `answer_weights` to the unit vectors from corrupted to clean features."""
        if self.metric != "feature_projection":
            return batch
        differences = upcast_to_float32(self.model(batch.inputs) - self.model(batch.corrupted)).to(self.model.device)
        if batch.real is not None and differences.ndim == 3:
            differences = differences.where(batch.real[..., None], 0)
        return replace(batch, answer_weights=F.normalize(differences.reshape(len(batch), -1)))

    def score_inputs(self, inputs: Inputs, batch: PairBatch, grad: bool = False) -> Tensor:
        """Runs the model on `inputs`, which are the clean or corrupted ones of `batch`, and returns (batch,) scores."""
        with self.defer_unembedding(), torch.set_grad_enabled(grad):
            return self.score_output(self.model(inputs, grad=grad), batch)[0]

    def score_output(self, output: Tensor, batch: PairBatch) -> Tensor:
        """Returns the (variant, batch) scores of `output`, which holds variants of `batch` along its first axis."""
        output = output.unflatten(0, (-1, len(batch)))
        if batch.output_positions is not None:
            output = output[:, torch.arange(len(batch), device=output.device), batch.output_positions.to(output.device)]
        return self.score_selected(output, batch).to(batch.answer_ids.device)

    def score_selected(self, output: Tensor, batch: PairBatch) -> Tensor:
        """Like `score_output`, for the (variant, batch, width) outputs at the output positions."""
        device = output.device if self.weight is None else self.weight.device
        output, ids, weights = (tensor.to(device) for tensor in (output, batch.answer_ids, batch.answer_weights))
        if self.metric == "feature_projection":
            return (upcast_to_float32(output).reshape(len(output), len(batch), -1) * weights).sum(-1)
        if self.weight is None:
            logits = upcast_to_float32(self.model.convert_to_logits(output))
        elif self.metric == "logit_difference":  # only the answers' rows of the unembedding matter
            directions = (upcast_to_float32(self.weight[ids]) * weights[..., None]).sum(1)
            offsets = 0 if self.bias is None else (self.bias[ids] * weights).sum(1)
            return (upcast_to_float32(output) * directions).sum(-1) + offsets
        else:
            logits = apply_linear_with_float32_output(output, self.weight, self.bias)
        if self.metric == "log_probability" and self.model.task == "multi_label":  # each label has its own sigmoid
            return score_logits(F.logsigmoid(logits), ids, weights.sign(), "logit_difference")
        return score_logits(logits, ids, weights, self.metric)


def score_logits(logits: Tensor, answer_ids: Tensor, answer_weights: Tensor, metric: PairMetric) -> Tensor:
    """Returns `metric` for (..., batch, class) `logits`. See `PairBatch` for `answer_ids` and `answer_weights`."""
    selected = logits.gather(-1, answer_ids.expand(*logits.shape[:-1], -1))
    if metric == "logit_difference":
        return (selected.where(answer_weights != 0, 0) * answer_weights).sum(-1)
    log_probabilities = selected - logits.logsumexp(-1, keepdim=True)
    if metric == "log_probability":
        return log_probabilities.where(answer_weights > 0, -torch.inf).logsumexp(-1)
    return (log_probabilities.exp() * answer_weights.sign()).sum(-1)


def build_pair_scorer(context: RunContext, model: Model, pairs: PairDataset, metric: str | Metric | None) -> Scorer:
    """Returns a `Scorer` of the clean inputs at their answers. Its metric is that of `pairs`, unless one is given.

    Raises:
        CutawayError: If the answer is not a class, the next token or a masked token.
    """
    index_by_row, clean = {row: index for index, row in enumerate(pairs.source_indices)}, pairs.clean
    modes: dict[str | None, PredictionMode] = {"causal": "next", "masked": "last", "classifier": "all"}
    raise_unless(model.task in modes, f"Paired data needs a language model or a classifier here, not {model.name}.")
    if model.task == "causal" and isinstance(clean, TextDataset):
        raise_unless(
            pairs.output_positions == [clean.get_token_count(index) - 1 for index in range(len(pairs))],
            f"The tokenizer of {model.name} appends a special token, so the next token is not the answer.",
        )

    @lru_cache(1)
    def load_answers(*rows: int) -> list[Tensor]:
        return [copy_to_device(item, model.device) for item in pairs.load_answers([index_by_row[row] for row in rows])]

    def score_answers(logits: Tensor, batch: Any) -> Tensor:
        answer_ids, answer_weights = load_answers(*batch.index)
        return score_logits(model.convert_to_logits(logits), answer_ids, answer_weights, pairs.metric)

    return Scorer(context, model, clean, metric=metric or score_answers, predict=modes[model.task])


def tally_effects(changes: Tensor, gaps: Tensor, clusters: Clusters | None, is_present: Tensor | None = None) -> Tensor:
    """Computes the sufficient statistics of mean(`changes`) / mean(`gaps`), for `estimate_effects`.

    Args:
        changes: (pair, cell) the change in the metric that each intervention causes.
        gaps: (pair,) the change that replacing the whole input causes.
        clusters: `batch.clusters`.
        is_present: (pair, cell) false where a pair does not have the cell's position.
    """
    changes, gaps = torch.broadcast_tensors(to_float64(changes), to_float64(gaps)[:, None])
    values = torch.stack([changes, gaps, changes + gaps], -1)  # the variance of the sum gives the covariance
    if is_present is None:
        return tally(values, clusters=clusters)
    is_present = is_present.to(values.device)[..., None]
    return tally(values.where(is_present, 0), is_present, clusters)


def estimate_effects(sums: Tensor) -> Estimate:
    """Estimates each cell's ratio of means, with a paired 95% interval by the delta method. A gap of 0 gives NaN."""
    moments = compute_mean_and_standard_error(sums)
    change, gap, _ = moments.mean.unbind(-1)
    change_variance, gap_variance, sum_variance = moments.standard_error.square().unbind(-1)
    ratio, covariance = (change / gap).where(gap != 0, torch.nan), (sum_variance - change_variance - gap_variance) / 2
    variance = (change_variance - 2 * ratio * covariance + ratio**2 * gap_variance).clamp(min=0) / gap**2
    margin = moments.t_quantile[..., 0] * variance.sqrt()
    return Estimate(ratio + 0, ratio - margin, ratio + margin)  # adding 0 turns -0.0 into 0.0
