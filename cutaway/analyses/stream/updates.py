"""Measures each block's update to the residual stream. Metrics are computed per token and then averaged."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from cutaway.backends.precision import cast_to_accumulator_dtype, upcast_to_float32
from cutaway.data.batching import Batch
from cutaway.errors import UnsupportedModelError
from cutaway.hooks.sites import ATTN_OUT, BRANCH_OUT, MLP_OUT, RESID_POST, RESID_PRE, SHORTCUT_OUT
from cutaway.models.model import Model
from cutaway.probes.norms import reshape_to_tokens
from cutaway.probes.stats import Clusters, tally

RECORDED_SITES = (RESID_PRE, RESID_POST, BRANCH_OUT, SHORTCUT_OUT, ATTN_OUT, MLP_OUT)
UPDATE_METRICS = ("norm", "update_size", "net_size", "attention_size", "mlp_size", "stream_cosine", "gradient_cosine")

BlockActivations = Mapping[str, Tensor]  # one block's activations, by kind of hook point
RatioTerms = tuple[Tensor, Tensor]  # (batch, token, ...) numerators and denominators


def tally_residual_update_metrics(
    blocks: Sequence[BlockActivations], gradients: Sequence[Tensor | None], batch: Batch, content_start: int
) -> dict[tuple[int, str, str], Tensor]:
    """Returns tallies by (layer, token group, metric). The group "rest" starts at position `content_start`."""
    token_groups = {"rest": (batch.real, slice(content_start, None)), "first": (batch.real, slice(1))}
    return {
        (layer, group, name): tally_ratio_over_tokens(terms, batch.clusters, *selection)
        for layer, (activations, gradient) in enumerate(zip(blocks, gradients, strict=True))
        for name, terms in compute_block_update_metrics(activations, gradient).items()
        for group, selection in (token_groups if activations[RESID_POST].ndim == 3 else {"all": ()}).items()
    }


def tally_layer_pair_cosines(
    blocks: Sequence[BlockActivations], batch: Batch, content_start: int
) -> dict[tuple[int, int, str], Tensor]:
    """Tallies the cosine between the residual streams, and between the updates, of each pair of equal-shape layers."""
    streams = {-1: blocks[0][RESID_PRE]} | {layer: activations[RESID_POST] for layer, activations in enumerate(blocks)}
    updates = {
        layer: operands[0]
        for layer, activations in enumerate(blocks)
        if (operands := get_update_and_shortcut(activations))
    }
    sums = {}
    for name, tensors in (("streams", streams), ("updates", updates)):
        for shape in {tensor.shape for tensor in tensors.values()}:
            layers = [layer for layer, tensor in tensors.items() if tensor.shape == shape]
            stacked = torch.stack([to_token_vectors(tensors[layer]).to(streams[-1].device) for layer in layers], 2)
            products = stacked @ stacked.mT  # (batch, token, layer, layer)
            norms = products.diagonal(0, 2, 3).sqrt()
            selection = (batch.real, slice(content_start, None)) if len(shape) == 3 else ()
            tallies = tally_ratio_over_tokens(
                (products, norms[..., None] * norms[..., None, :]), batch.clusters, *selection
            )
            for (row, first), (column, second) in combinations_with_replacement(enumerate(layers), 2):
                sums[first, second, name] = tallies[:, row, column]
    return sums


def get_recorded_site_names(model: Model) -> list[dict[str, str]]:
    """Returns, for each block, the full names of the `RECORDED_SITES` that it has."""
    return [
        {kind: f"blocks.{layer}.{kind}" for kind in RECORDED_SITES if kind in block.sites}
        for layer, block in enumerate(model.blocks)
    ]


def get_first_content_position(model: Model) -> int:
    """Returns the position after any registers and the first token, which is often a class token or a norm outlier."""
    with suppress(UnsupportedModelError):
        return max(model.layout.prefix, 1)
    return 1


def compute_block_update_metrics(activations: BlockActivations, gradient: Tensor | None) -> dict[str, RatioTerms]:
    """Computes the `UPDATE_METRICS` that apply to a block. `gradient` is the loss gradient at the block's input."""
    norms = to_token_vectors(activations[RESID_POST]).norm(dim=-1)
    metrics = {"norm": (norms, torch.ones_like(norms))}
    if operands := get_update_and_shortcut(activations):
        update, shortcut = map(to_token_vectors, operands)
        sublayer_sites = {"attention_size": ATTN_OUT, "mlp_size": MLP_OUT} if ATTN_OUT in activations else {}
        deltas = {"update_size": update} | {
            name: to_token_vectors(activations[kind]) for name, kind in sublayer_sites.items() if kind in activations
        }
        if BRANCH_OUT in activations and activations[RESID_PRE].shape == activations[RESID_POST].shape:
            # A ReLU after the addition can zero much of the branch's output.
            deltas["net_size"] = to_token_vectors(activations[RESID_POST]) - to_token_vectors(activations[RESID_PRE])
        metrics |= {name: (delta.norm(dim=-1), shortcut.norm(dim=-1)) for name, delta in deltas.items()}
        metrics["stream_cosine"] = compute_cosine_terms(update, shortcut)
        if gradient is not None and gradient.shape == operands[0].shape:
            token_gradients = to_token_vectors(gradient)
            # Normalizes first, because the square of a small gradient underflows.
            metrics["gradient_cosine"] = compute_cosine_terms(
                update, token_gradients / token_gradients.abs().amax(-1, keepdim=True).clamp(min=1e-37)
            )
    return metrics


def get_update_and_shortcut(activations: BlockActivations) -> tuple[Tensor, Tensor] | None:
    """Returns a block's (update, shortcut) operands, or None if the block changes the shape and has no shortcut."""
    if BRANCH_OUT in activations:
        return activations[BRANCH_OUT], activations[SHORTCUT_OUT]
    block_input, block_output = activations[RESID_PRE], activations[RESID_POST]
    return (
        (upcast_to_float32(block_output) - block_input, block_input)
        if block_input.shape == block_output.shape
        else None
    )


def to_token_vectors(hidden_states: Tensor) -> Tensor:
    """Reshapes to (batch, token, width). Feature maps are flattened channels-last, as stored, which avoids a copy."""
    return reshape_to_tokens(upcast_to_float32(hidden_states.detach().movedim(1, -1 if hidden_states.ndim == 4 else 1)))


def compute_cosine_terms(first: Tensor, second: Tensor) -> RatioTerms:
    return (first * second).sum(-1), first.norm(dim=-1) * second.norm(dim=-1)


def tally_ratio_over_tokens(
    terms: RatioTerms, clusters: Clusters | None, token_mask: Tensor | None = None, positions: slice = slice(None)
) -> Tensor:
    """Tallies a ratio over the non-padding tokens at `positions`.

    A token with a zero denominator is excluded. A token that overflows is included, as NaN.
    """
    ratios, valid_mask = (terms[0] / terms[1]).nan_to_num(torch.nan, torch.nan, torch.nan), terms[1] != 0
    if token_mask is not None:
        valid_mask &= token_mask.to(ratios.device).view(*token_mask.shape, *[1] * (ratios.ndim - 2))
    return tally(
        cast_to_accumulator_dtype(ratios).where(valid_mask, 0)[:, positions].sum(1),
        valid_mask[:, positions].sum(1),
        clusters,
    )
