"""Reads layer activations by position, and maintains each channel's top-k hits over a stream of batches.

A hit is a channel's peak activation on one input, with the position of that peak.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from math import isqrt
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from cutaway.backends.precision import to_float64, upcast_to_float32
from cutaway.data.batching import Batch
from cutaway.data.texts import TextDataset
from cutaway.errors import UnsupportedModelError, raise_unless
from cutaway.hooks.sites import NEURONS, RESID_POST, RESID_PRE
from cutaway.models.model import Model
from cutaway.runtime.runner import add_nested

# The activations of the tokens around a hit are stored with it, so that text needs no second pass.
CONTEXT_TOKENS_BEFORE = 10
CONTEXT_TOKENS_AFTER = 4


@dataclass(frozen=True)
class LayerSpec:
    """A hook point and the layout of its activations."""

    index: int  # -1 is the first block's input
    site: str
    channel_count: int
    grid: tuple[int, int] | None = None  # (rows, columns); None for text
    channels_first: bool = False

    @property
    def unit_noun(self) -> str:
        return "neuron" if self.site.endswith(NEURONS) else "channel"

    def flatten_positions(self, activations: Tensor) -> Tensor:
        """Reshapes to (batch, position, channel), dropping a vision transformer's class token and registers."""
        activations = activations.flatten(2).mT if self.channels_first else activations.flatten(1, -2)
        return upcast_to_float32(activations if self.grid is None else activations[:, -self.grid[0] * self.grid[1] :])


def get_image_shape(model: Model) -> tuple[int, ...]:
    """Returns the (channels, height, width) of the image with which `model` was traced."""
    return tuple(model.move_to_device(model.example)["pixel_values"].shape[1:])


def resolve_layer_spec(model: Model, layer_index: int, site: str | None) -> LayerSpec:
    """Resolves a layer index and the `site` option to a hook point, and infers its spatial grid."""
    raise_unless(
        -1 <= layer_index < model.depth,
        f"There is no layer {layer_index}: `layers` must be between 0 and {model.depth - 1}, "
        "or -1 for the first block's input.",
    )
    block = model.blocks[max(layer_index, 0)]
    has_neurons = layer_index >= 0 and block.neuron_count > 0
    raise_unless(site != "neurons" or has_neurons, f"Layer {layer_index} has no MLP neurons. Use `site='stream'`.")
    kind = NEURONS if has_neurons and site != "stream" else RESID_PRE if layer_index < 0 else RESID_POST
    shape = block.output_shape if kind == RESID_POST else block.input_shape
    name, channel_count = f"blocks.{max(layer_index, 0)}.{kind}", block.neuron_count if kind == NEURONS else shape[-1]
    if model.vision is None:
        return LayerSpec(layer_index, name, channel_count)
    height, width = get_image_shape(model)[1:]
    if len(shape) == 4:  # the grid is the pair of axes whose aspect ratio is closer to the image's
        nchw_error, nhwc_error = (abs(rows / columns - height / width) for rows, columns in (shape[2:], shape[1:3]))
        if nchw_error <= nhwc_error:
            return LayerSpec(layer_index, name, shape[1], (shape[2], shape[3]), channels_first=True)
        return LayerSpec(layer_index, name, channel_count, (shape[1], shape[2]))
    with suppress(UnsupportedModelError):
        return LayerSpec(layer_index, name, channel_count, model.layout.grid)
    row_count = isqrt(shape[1] * height // width) if len(shape) == 3 else 0
    raise_unless(
        row_count and row_count * round(row_count * width / height) == shape[1],
        f"Layer {layer_index} has shape {shape[1:]}, which cannot be mapped to a grid over a {height}x{width} image.",
    )
    return LayerSpec(layer_index, name, channel_count, (row_count, shape[1] // row_count))


def visit_layer_activations(
    model: Model,
    layers: Sequence[LayerSpec],
    inputs: Any,
    callback: Callable[[LayerSpec, Tensor], None],
    grad: bool = False,
) -> None:
    """Runs `model` up to the last of `layers`, passing each one's (batch, position, channel) values to `callback`."""
    layers_by_site = {layer.site: layer for layer in layers}

    def visit_site(activations: Tensor, site: Any) -> None:
        callback(layers_by_site[site.name], layers_by_site[site.name].flatten_positions(activations))

    with model.hooks(dict.fromkeys(layers_by_site, visit_site)):
        model(inputs, stop=max(0, *(layer.index for layer in layers)), grad=grad)


def compute_content_mask(model: Model, batch: Batch) -> Tensor | None:
    """Returns the mask of tokens that can be hits, or None for images.

    Excludes padding, special tokens and a causal model's first token, which has massive activations on any text.
    """
    if batch.real is None or batch.special is None:
        return None
    content_mask = batch.real & ~batch.special
    content_mask[:, 0] &= not model.is_causal
    return content_mask


def measure_batch(model: Model, layers: Sequence[LayerSpec], top_k: int, batch: Batch) -> dict[int, Any]:
    """Returns the result of `compute_top_activations_and_sums` by layer index."""
    layer_stats, content_mask = {}, compute_content_mask(model, batch)

    def summarize_layer(layer: LayerSpec, activations: Tensor) -> None:
        layer_stats[layer.index] = compute_top_activations_and_sums(
            activations, batch, None if content_mask is None else content_mask.to(activations.device), top_k
        )

    visit_layer_activations(model, layers, batch.inputs, summarize_layer)
    return layer_stats


def compute_top_activations_and_sums(
    activations: Tensor, batch: Batch, content_mask: Tensor | None, top_k: int
) -> dict[str, Any]:
    """Returns the `top_k` hits as (hit, channel) tensors, at most one per input, and the sums for the channel means."""
    peaks, positions = (
        activations if content_mask is None else activations.masked_fill(~content_mask[..., None], -torch.inf)
    ).max(1)
    inputs, rows = positions.new_tensor([batch.index, range(len(batch))])[..., None].expand(-1, -1, positions.shape[1])
    peaks = peaks.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    hits = select_top_activations({"activation": peaks, "input": inputs, "position": positions, "row": rows}, top_k)
    rows, count = hits.pop("row"), activations.shape[:2].numel() if content_mask is None else content_mask.sum()
    if content_mask is not None:
        activations = activations.where(content_mask[..., None], 0)
        span_positions = hits["position"][..., None] + torch.arange(
            -CONTEXT_TOKENS_BEFORE, CONTEXT_TOKENS_AFTER + 1, device=activations.device
        )
        channels = torch.arange(activations.shape[2], device=activations.device)[:, None]
        hits["token"] = batch.inputs["input_ids"].to(activations.device)[rows, hits["position"]]
        hits["span"] = activations[rows[..., None], span_positions.clamp(0, activations.shape[1] - 1), channels]
    sums = {"count": count, "total": to_float64(activations.sum((0, 1))), "active": (activations > 0).sum((0, 1))}
    return {"hits": hits, "sums": sums}


def select_top_activations(hits: dict[str, Tensor], top_k: int) -> dict[str, Tensor]:
    """Returns each channel's `top_k` hits in descending order. Ties go to the earlier input, regardless of batching."""
    input_order = hits["input"].argsort(dim=0, stable=True)
    top_indices = input_order.gather(
        0, hits["activation"].gather(0, input_order).argsort(dim=0, descending=True, stable=True)[:top_k]
    )
    return {
        name: values[top_indices, torch.arange(top_indices.shape[1], device=top_indices.device)]
        for name, values in hits.items()
    }


def merge_top_activations(top_k: int, total: dict[Any, Any], batch_stats: dict[Any, Any]) -> dict[Any, Any]:
    """Adds the sums and retains only the `top_k` hits, so that memory does not grow with the dataset."""
    merged = {}
    for layer_index, stats in total.items():
        all_hits = {
            name: torch.cat([values, batch_stats[layer_index]["hits"][name]]) for name, values in stats["hits"].items()
        }
        merged[layer_index] = {
            "hits": select_top_activations(all_hits, top_k),
            "sums": add_nested(stats["sums"], batch_stats[layer_index]["sums"]),
        }
    return merged


def build_top_activation_contexts(
    texts: TextDataset, report_hits: pd.DataFrame, layer_stats: Mapping[int, Any]
) -> list[dict[str, Any]]:
    """Returns the tokens around each hit, with the channel's activation at each token."""
    examples, decode_tokens = [], cache(texts.decode_tokens)
    for hit in report_hits.itertuples():
        peak_index = min(hit.position, CONTEXT_TOKENS_BEFORE)
        tokens = decode_tokens(hit.input)[hit.position - peak_index : hit.position + CONTEXT_TOKENS_AFTER + 1]
        spans = layer_stats[hit.layer]["hits"]["span"]
        activations = spans[hit.rank, hit.channel, CONTEXT_TOKENS_BEFORE - peak_index :][: len(tokens)]
        values = [round(value, 4) for value in activations.nan_to_num(0, 0, 0).tolist()]
        examples.append({"tokens": tokens, "values": values, "peak": peak_index})
    return examples
