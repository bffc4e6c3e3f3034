"""Reduces one tile of logits for an online softmax, by the method that is fastest on each device type."""

from typing import NamedTuple

import torch
from torch import Tensor

from cutaway.backends.devices import get_device_tuning_parameters
from cutaway.backends.precision import apply_linear_with_float32_output, uses_half_matmul

MIN_TILE_WIDTH, MAX_TILE_WIDTH = 256, 8192
MIN_EXPONENT = -60  # denormal numbers are very slow on a CPU
# At this scale, small probabilities do not underflow in float16 and the weighted sum does not overflow.
HALF_PRECISION_SCALE = 2.0**10


class TileSums(NamedTuple):
    """Holds the softmax statistics of one tile of logits."""

    max_logit: Tensor  # (row,): the largest logit in this tile and the earlier ones
    top_class: Tensor  # (row,): its class
    exp_sum: Tensor  # (row,): this tile's sum of exp(logit - max_logit)
    weights: Tensor  # (row, class): proportional to exp(logit) within each row, and at most 1


def choose_tile_width(row_count: int, device: torch.device) -> int:
    """Returns the number of classes per tile: a power of two, to limit the number of distinct kernel shapes."""
    return min(
        max(get_device_tuning_parameters(device).logits_per_tile >> row_count.bit_length(), MIN_TILE_WIDTH),
        MAX_TILE_WIDTH,
    )


def reduce_logit_tile(logits: Tensor, first_class: int, max_logit: Tensor, top_class: Tensor) -> TileSums:
    """Reduces a (row, class) tile of `logits`, and updates the running `max_logit` and `top_class`.

    `first_class` is the class index of the tile's first column. `logits` and `top_class` may be modified in place.
    """
    if get_device_tuning_parameters(
        logits.device
    ).is_asynchronous:  # memory-bound, and the fused softmax has the least traffic
        tile_max, tile_argmax = logits.max(1)
        top_class, max_logit = (
            torch.where(tile_max > max_logit, first_class + tile_argmax, top_class),
            tile_max.maximum(max_logit),
        )
        weights = logits.softmax(1)
        return TileSums(
            max_logit, top_class, (tile_max - max_logit).exp() / weights.gather(1, tile_argmax[:, None])[:, 0], weights
        )
    tile_max = logits.amax(1)
    # argmax is slow on a CPU, so it runs only on rows with a new maximum.
    updated_rows = (tile_max > max_logit).nonzero()[:, 0]
    top_class[updated_rows] = first_class + logits[updated_rows].argmax(1)
    max_logit = tile_max.maximum(max_logit)
    weights = logits.sub_(max_logit[:, None]).clamp_(min=MIN_EXPONENT).exp_()
    return TileSums(max_logit, top_class, weights.sum(1), weights)


def sum_exp_weighted_vectors(tile: TileSums, vectors: Tensor) -> Tensor:
    """Returns the (row, width) sum of the tile's (class, width) `vectors`, weighted by exp(logit - max_logit)."""
    weights = (tile.weights * HALF_PRECISION_SCALE).to(vectors.dtype) if uses_half_matmul(vectors) else tile.weights
    # Dividing by the sum of the rounded weights cancels their rounding error in the component common to all vectors.
    return (
        apply_linear_with_float32_output(weights, vectors.T)
        * (tile.exp_sum / weights.sum(1, dtype=tile.exp_sum.dtype))[:, None]
    )
