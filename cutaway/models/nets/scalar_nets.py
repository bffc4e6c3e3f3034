"""Untrained scalar-to-scalar ReLU networks and their input gradients (Balduzzi et al., arXiv 1702.08591)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.backends.kernels import enable_onednn_linear

BATCH_NORM_EPSILON = 1e-5  # the default of `nn.BatchNorm1d`


class ScalarNetSpec(NamedTuple):
    """A network whose layers compute `x = has_shortcut * x + branch_scale * W relu(norm(x))`."""

    has_shortcut: bool
    branch_scale: float
    is_normalized: bool

    def apply_layer(self, state: Tensor, weights: Tensor) -> Tensor:
        """Applies one layer to `state`, which has shape (2, point, width): the activations and their slopes."""
        values, slopes = branch_input = state
        if self.is_normalized:
            centered = values - values.mean(0)
            branch_input = torch.stack([centered, slopes]).mul_(
                (centered.square().mean(0) + BATCH_NORM_EPSILON).rsqrt()
            )
        branch = _apply_relu_linear(branch_input, weights).mul_(self.branch_scale)
        return branch.add_(state) if self.has_shortcut else branch


SCALAR_NET_SPECS = {
    "plain": ScalarNetSpec(False, 1, True),
    "residual": ScalarNetSpec(True, 1, True),
    "scaled residual": ScalarNetSpec(True, 0.1, True),
    "uncentred plain": ScalarNetSpec(False, 1, False),
}


def compute_slopes_by_depth(grid: Tensor, depths: Sequence[int], width: int) -> Tensor:
    """Computes the (network, depth, point) slopes df/dx after each of `depths` hidden layers.

    All networks use the same weights. With a scalar input, forward-mode differentiation gives every depth in one pass.
    Normalization standardizes each neuron over `grid`; as in a trained BatchNorm, its statistics count as constants.
    """

    def sample_weights() -> Tensor:
        return (torch.randn(width, width) * (2 / width) ** 0.5).to(grid)

    thresholds, output_weights = torch.randn(2, width).to(grid)
    preactivations = grid[:, None] - thresholds
    states = [
        _apply_relu_linear(torch.stack([preactivations, torch.ones_like(preactivations)]), sample_weights())
    ] * len(SCALAR_NET_SPECS)
    slopes_by_depth = {}
    for depth in range(1, max(depths) + 1):
        if depth in depths:
            slopes_by_depth[depth] = torch.stack([slopes @ output_weights / width**0.5 for _, slopes in states])
        weights = sample_weights()
        states = [
            spec.apply_layer(state, weights) for spec, state in zip(SCALAR_NET_SPECS.values(), states, strict=True)
        ]
    return torch.stack([slopes_by_depth[depth] for depth in depths], 1)


def _apply_relu_linear(state: Tensor, weights: Tensor) -> Tensor:
    with enable_onednn_linear():
        return F.linear(state * (state[0] > 0), weights)
