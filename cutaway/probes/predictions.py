"""Computes loss, top-1 prediction and KL divergence without materializing the full logits.

Logits are `hidden_states @ weight.T + bias`, computed one tile of classes at a time. Since they are linear in the
hidden states, KL divergence needs only the log-normalizer of the reference distribution p and `p @ weight`, which has
the size of one hidden state.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cutaway.backends.devices import get_device_tuning_parameters
from cutaway.backends.logits import choose_tile_width, reduce_logit_tile, sum_exp_weighted_vectors
from cutaway.backends.precision import (
    apply_linear_with_float32_output,
    cast_to_accumulator_dtype,
    get_accumulator_dtype,
    upcast_to_float32,
    uses_half_matmul,
)

MASKED_LOGIT = -1e30  # replaces -inf, so that differences of logits are not NaN


@dataclass(frozen=True)
class LazyLogits:
    """One distribution per row of `hidden_states`. If `output_layer` is None, the rows are the logits."""

    hidden_states: Tensor  # (..., prediction, width); a stack of variants has a leading axis
    output_layer: nn.Linear | None = None

    def _iter_logit_tiles(self, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yields a slice of classes and their logits, in a new tensor that the caller may overwrite."""
        layer, tile_width = self.output_layer, choose_tile_width(len(rows), rows.device)
        if layer is None:
            for start in range(0, rows.shape[1], tile_width):
                yield slice(start, start + tile_width), rows[:, start : start + tile_width].clone()
            return
        weight = layer.weight.detach()
        bias = None if layer.bias is None else upcast_to_float32(layer.bias.detach()).clamp(min=MASKED_LOGIT)
        rows = rows.to(weight.dtype) if uses_half_matmul(weight) else rows
        for start in range(0, layer.out_features, tile_width):
            classes = slice(start, start + tile_width)
            yield (
                classes,
                apply_linear_with_float32_output(rows, weight[classes], None if bias is None else bias[classes]),
            )

    def summarize_logits(self, as_reference: bool = False) -> "LogitSummary":
        """Reduces the logits in one pass with an online softmax. `as_reference` adds what KL divergence needs."""
        hidden_states = upcast_to_float32(self.hidden_states.detach())
        hidden_states = hidden_states if self.output_layer else hidden_states.clamp(min=MASKED_LOGIT)
        rows = hidden_states.flatten(0, -2)
        max_logit = rows.new_full((len(rows),), -torch.inf)
        exp_sum, top_class = torch.zeros_like(max_logit), torch.zeros_like(max_logit, dtype=torch.long)
        class_vector = torch.zeros_like(rows) if as_reference and self.output_layer else None
        for classes, logits in self._iter_logit_tiles(rows):
            tile = reduce_logit_tile(logits, classes.start, max_logit, top_class)
            scale, max_logit, top_class = (max_logit - tile.max_logit).exp(), tile.max_logit, tile.top_class
            exp_sum = exp_sum * scale + tile.exp_sum
            if class_vector is not None and self.output_layer:
                class_vector.mul_(scale[:, None]).add_(
                    sum_exp_weighted_vectors(tile, self.output_layer.weight.detach()[classes])
                )
        if as_reference:
            class_vector = (rows.softmax(1) if class_vector is None else class_vector / exp_sum[:, None]).view(
                hidden_states.shape
            )
        log_normalizer = (cast_to_accumulator_dtype(max_logit) + cast_to_accumulator_dtype(exp_sum).log()).view(
            hidden_states.shape[:-1]
        )
        return LogitSummary(
            hidden_states,
            self.output_layer,
            log_normalizer,
            top_class.view_as(log_normalizer).where(log_normalizer.isfinite(), -1),
            class_vector,
        )

    def compute_differentiable_losses(self, targets: Tensor) -> Tensor:
        """Computes the cross-entropy per row. Gradient checkpointing recomputes the logits in the backward pass."""
        if (layer := self.output_layer) is None:
            return F.cross_entropy(upcast_to_float32(self.hidden_states), targets, reduction="none")

        def compute_chunk_losses(rows: Tensor, targets: Tensor) -> Tensor:
            return F.cross_entropy(
                apply_linear_with_float32_output(rows, layer.weight, layer.bias), targets, reduction="none"
            )

        chunk_size = max(
            get_device_tuning_parameters(self.hidden_states.device).max_differentiable_logits // layer.out_features, 64
        )
        chunks = zip(self.hidden_states.split(chunk_size), targets.split(chunk_size), strict=True)
        return torch.cat([checkpoint(compute_chunk_losses, *chunk, use_reentrant=False) for chunk in chunks])


@dataclass(frozen=True)
class LogitSummary:
    """The per-row statistics from which accuracy, loss and KL divergence are computed without the logits."""

    hidden_states: Tensor
    output_layer: nn.Linear | None
    log_normalizer: Tensor  # logsumexp of the logits
    top_class: Tensor  # argmax of the logits; -1 if they overflowed
    mean_class_vector: Tensor | None  # only for a reference: the probability-weighted mean of the output layer's rows

    def compute_correctness(self, targets: Tensor) -> Tensor:
        """Returns 1 where the top class is the target, 0 where it is not, and NaN where the logits overflowed."""
        return cast_to_accumulator_dtype(self.top_class == targets).where(self.top_class >= 0, torch.nan)

    def compute_losses(self, targets: Tensor) -> Tensor:
        """Computes the cross-entropy per row, in nats."""
        if self.output_layer is None:
            return (
                self.log_normalizer
                - self.hidden_states.gather(-1, targets.expand_as(self.top_class)[..., None])[..., 0]
            )
        products = self.hidden_states * self.output_layer.weight.detach()[targets]
        target_logits = products.sum(-1, dtype=get_accumulator_dtype(products.device))
        return (
            self.log_normalizer
            - target_logits
            - (0 if self.output_layer.bias is None else self.output_layer.bias.detach()[targets])
        )

    def compute_kl_divergence(self, reference: "LogitSummary") -> Tensor:
        """Computes KL(reference || self) per row, in nats."""
        assert reference.mean_class_vector is not None
        mean_logit_change = (self.hidden_states - reference.hidden_states).mul_(reference.mean_class_vector).sum(-1)
        return (self.log_normalizer - reference.log_normalizer - mean_logit_change).clamp(min=0)
