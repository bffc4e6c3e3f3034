"""Measures the gradient along single paths, which take either the branch or the shortcut of each residual block."""

from collections.abc import Sequence
from itertools import pairwise
from math import comb

import pandas as pd
import torch
from torch import Tensor

from cutaway.analyses.stream.updates import BlockActivations, to_token_vectors
from cutaway.backends.precision import to_float64
from cutaway.hooks.sites import ATTN_OUT, BRANCH_OUT, MLP_OUT, RESID_POST, RESID_PRE, SHORTCUT_OUT
from cutaway.models.model import Model
from cutaway.probes.stats import estimate, widen_interval_by_draw_variance

LOSS_SCALE = 256

# (gradient normalized to about 1, scale of each input). Unscaled, it underflows on a long path or in half precision.
ScaledGradient = tuple[Tensor, Tensor]


def has_shortcuts(model: Model) -> bool:
    """Returns whether every block splits into a residual branch and a shortcut."""
    return all(
        BRANCH_OUT in block.site_locators
        or (block.is_skippable and not block.site_locators.keys().isdisjoint((ATTN_OUT, MLP_OUT)))
        for block in model.blocks
    )


def compute_path_gradient_norms(
    model: Model, blocks: Sequence[BlockActivations], output_gradient: ScaledGradient, branch_order: Sequence[int]
) -> Tensor:
    """Returns (input, length) gradient norms at the first block's input, via the branches `branch_order[:length]`.

    Each path adds one branch to the previous path, so only that block and earlier ones are recomputed.
    """
    depth = len(blocks)
    layer_gradients = {depth - 1: output_gradient}  # at each block's output; -1 is the first block's input
    norms = []
    for length in range(depth + 1):
        for layer in range(branch_order[length - 1] if length else depth - 1, -1, -1):
            (gradient, scale), use_branch = layer_gradients[layer], layer in branch_order[:length]
            gradient = backpropagate_block(blocks[layer], gradient, use_branch)
            if layer and model.blocks[layer].stage != model.blocks[layer - 1].stage:
                gradient = backpropagate_chain(gradient, blocks[layer][RESID_PRE], blocks[layer - 1][RESID_POST])
            layer_gradients[layer - 1] = normalize_gradient_by_max(gradient, scale) if use_branch else (gradient, scale)
        gradient, scale = layer_gradients[-1]
        norms.append(to_token_vectors(gradient).square().sum((1, 2)).sqrt().to(scale.device) * scale)
    return torch.stack(norms, 1)


def backpropagate_block(activations: BlockActivations, gradient: Tensor, use_branch: bool) -> Tensor:
    """Backpropagates `gradient` through a block's branch or its shortcut. The two results sum to the full gradient.

    A transformer block's shortcut is the identity.
    """
    block_input, block_output = activations[RESID_PRE], activations[RESID_POST]
    if BRANCH_OUT in activations:
        return backpropagate_chain(
            gradient, block_output, activations[BRANCH_OUT if use_branch else SHORTCUT_OUT], block_input
        )
    return (
        backpropagate_chain(gradient, block_output, block_input) - gradient.to(block_input)
        if use_branch
        else gradient.to(block_input)
    )


def backpropagate_chain(gradient: Tensor, *chain: Tensor) -> Tensor:
    """Backpropagates `gradient` from the first tensor of `chain` through each of the others in turn."""
    for later, earlier in pairwise(chain):
        (gradient,) = torch.autograd.grad(later, earlier, gradient, retain_graph=True)
    return gradient


def compute_loss_scaled_gradient(loss: Tensor, hidden_states: Tensor) -> ScaledGradient:
    """Returns the gradient of `loss` with respect to `hidden_states`, computed with loss scaling."""
    (gradient,) = torch.autograd.grad(LOSS_SCALE * loss, hidden_states)
    # Copies to the memory format of `hidden_states`, without which every later step is slow.
    return normalize_gradient_by_max(torch.empty_like(hidden_states).copy_(gradient), 1 / LOSS_SCALE)


def normalize_gradient_by_max(gradient: Tensor, scale: Tensor | float) -> ScaledGradient:
    """Divides each input's gradient by its largest absolute entry, and multiplies `scale` by that entry."""
    axes = tuple(range(1, gradient.ndim))
    max_abs = gradient.amax(axes, keepdim=True).maximum(-gradient.amin(axes, keepdim=True))
    max_abs = max_abs.clamp(min=torch.finfo(gradient.dtype).tiny)
    factors = to_float64(max_abs.flatten())
    return gradient / max_abs, factors * (scale.to(factors.device) if isinstance(scale, Tensor) else scale)


def build_path_gradient_tables(draw_sums: Tensor, pooled_sums: Tensor) -> dict[str, pd.DataFrame]:
    """Builds "paths" and "path_draws" from the tallies by (draw, length) and those of the mean over draws."""
    draw_means = estimate(draw_sums).mean
    mean, low, high = widen_interval_by_draw_variance(estimate(pooled_sums), draw_means)
    depth = len(mean) - 1
    fractions = torch.tensor([comb(depth, length) / 2**depth for length in range(depth + 1)], dtype=torch.double)
    columns = {
        "path_share": fractions,
        "norm": mean,
        "norm_low": low.clamp(min=0),
        "norm_high": high,
        "gradient_share": fractions * mean / (fractions * mean).sum(),
    }
    index = pd.MultiIndex.from_product(map(range, draw_means.shape), names=["draw", "length"])
    draws = pd.Series(draw_means.numpy().ravel(), index, name="norm")  # pandas 2's `stack` would drop missing norms
    paths = pd.DataFrame({name: column.numpy() for name, column in columns.items()})
    return {"paths": paths.rename_axis("length").reset_index(), "path_draws": draws.reset_index()}
