"""Reduces the activations of several tokens, or of a feature map's positions, to one vector."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from cutaway.backends.precision import upcast_to_float32

Pooling = Literal["mean", "max", "first", "last"]


def pool_tokens(values: Tensor, mask: Tensor, method: Pooling) -> Tensor:
    """Reduces (row, token, ...) `values` to (row, ...), over the tokens at which the (row, token) `mask` is true."""
    if method in ("first", "last"):
        positions = mask.int().argmax(1) if method == "first" else mask.shape[1] - 1 - mask.flip(1).int().argmax(1)
        return values[torch.arange(len(values), device=values.device), positions]
    mask = mask.view(*mask.shape, *[1] * (values.ndim - 2))
    if method == "max":
        return values.where(mask, -torch.inf).amax(1)
    return upcast_to_float32(values).where(mask, 0).sum(1) / mask.sum(1)


def flatten_feature_map(values: Tensor, image_size: Sequence[int]) -> Tensor:
    """Returns a (batch, channel, height, width) or (batch, height, width, channel) map as (batch, position, channel).

    The spatial axes are the pair whose aspect ratio is closer to that of `image_size`, (height, width).
    """
    first_error, last_error = (
        abs(rows / columns - image_size[0] / image_size[1]) for rows, columns in (values.shape[2:], values.shape[1:3])
    )
    return values.flatten(2).mT if first_error <= last_error else values.flatten(1, 2)
