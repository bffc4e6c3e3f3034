"""Records the attention maps of chosen heads on one input, and attention rollout, for the attention viewer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.backends.devices import copy_to_device
from cutaway.data.batching import Batch, InputDataset
from cutaway.data.texts import TextDataset
from cutaway.errors import NonFiniteError, raise_unless
from cutaway.evaluation.attention import HeadIndex, build_attention_reader_hooks, list_attention_layers
from cutaway.models.model import Model
from cutaway.models.vision import TokenLayout
from cutaway.probes.heads import AttentionChunk
from cutaway.report.attention import MASKED_KEY_CODE, AttentionMaps


class RecordedAttention(NamedTuple):
    weights: np.ndarray  # (map, query, key), float32
    maps: AttentionMaps  # the same weights, quantized and labeled


def quantize_attention(weights: Tensor, attention_mask: Tensor) -> Tensor:
    """Encodes `weights` from 0 to 1 as bytes on a square-root scale. See `MASKED_KEY_CODE`."""
    codes = (weights.float().nan_to_num().clamp(0, 1).sqrt() * (MASKED_KEY_CODE - 1)).round().byte()
    return codes.masked_fill(~attention_mask, MASKED_KEY_CODE)


def select_chunk_queries(maps: Tensor, queries: Sequence[int], query_start: int = 0) -> Tensor:
    """Returns the rows of (..., query, key) `maps` that are among `queries`. The first row is query `query_start`."""
    rows = [query - query_start for query in queries if 0 <= query - query_start < maps.shape[-2]]
    return maps.index_select(-2, copy_to_device(torch.tensor(rows, dtype=torch.long), maps.device))


def select_image_queries(prefix: int, grid: tuple[int, int], max_count: int) -> list[int]:
    """Returns the `prefix` tokens and the densest grid of patches with which there are at most `max_count` queries."""
    patches = prefix + np.arange(grid[0] * grid[1]).reshape(grid)
    strided_grids = (patches[stride // 2 :: stride, stride // 2 :: stride] for stride in range(1, min(grid) + 1))
    selected = next((grid for grid in strided_grids if prefix + grid.size <= max_count), patches[:1, :1])
    return [*range(prefix), *selected.flatten().tolist()]


def record_attention(
    model: Model,
    data: InputDataset,
    index: int,
    heads: Sequence[HeadIndex],
    rollout_layers: Sequence[int] = (),
    query: int | None = None,
    byte_budget: int = 4_000_000,
) -> RecordedAttention:
    """Runs `model` on the input `index` of `data`, up to the last layer that is needed.

    Args:
        model: A text or vision transformer, which may have added registers.
        data: The inputs.
        index: The index of the input.
        heads: The (layer, head) of each map to record.
        rollout_layers: For each, the rollout from the first layer to that one is a further map.
        query: A position that must be among the queries.
        byte_budget: The maximum number of weights. An image's queries are subsampled to fit.

    Raises:
        CutawayError: If `query` is out of range, a text's maps exceed `byte_budget`, or attention is not finite.
    """
    batch = data.load_batch([index])
    model.validate_image_size(batch.inputs)
    layout = model.layout if model.vision else None
    recorder = AttentionRecorder(heads, rollout_layers, layout, query, byte_budget)
    if batch.real is not None:
        recorder.select_queries(batch.real.shape[1])
    layers = {layer for layer, _ in heads}
    layers.update(layer for layer in list_attention_layers(model) if layer <= max(rollout_layers, default=-1))
    with model.hooks(build_attention_reader_hooks(recorder.read_chunk, layers)):
        model(batch.inputs, stop=max(layers))
    weights, attention_mask = recorder.stack_maps()
    maxima = weights.amax((1, 2)).clamp(min=1e-12)
    codes = quantize_attention(weights / maxima[:, None, None], attention_mask).numpy()
    maps = AttentionMaps(data.names[index], codes, maxima.numpy(), recorder.queries, [])
    return RecordedAttention(weights.numpy(), label_maps(maps, model, data, batch))


def label_maps(maps: AttentionMaps, model: Model, data: InputDataset, batch: Batch) -> AttentionMaps:
    """Returns `maps` with the tokens or the picture of the one input in `batch`."""
    key_count = maps.codes.shape[-1]
    if isinstance(data, TextDataset):
        segments = batch.inputs.get("token_type_ids")
        second_start = None if segments is None else int(segments[0].argmax())
        return replace(maps, tokens=data.decode_tokens(batch.index[0]), second_start=second_start)
    if model.vision is None:
        return replace(maps, tokens=list(map(str, range(key_count))))
    layout = model.layout
    added_count = key_count - layout.prefix - layout.grid[0] * layout.grid[1]
    added_names = ["added register"] if added_count == 1 else [f"added register {i}" for i in range(added_count)]
    picture = model.vision.denormalize_image(layout.crop_to_patch_grid(batch.inputs["pixel_values"][0]))
    return replace(maps, tokens=[*layout.prefix_names, *added_names], grid=layout.grid, picture=picture)


class AttentionRecorder:
    """Collects chosen heads' rows, and the rollout, from the query chunks of a forward pass on one input."""

    def __init__(
        self,
        heads: Sequence[HeadIndex],
        rollout_layers: Sequence[int],
        layout: TokenLayout | None,
        query: int | None,
        byte_budget: int,
    ) -> None:
        self.heads, self.rollout_layers, self.layout = heads, rollout_layers, layout
        self.query, self.byte_budget = query, byte_budget
        self.queries: list[int] = []
        self.token_count = 0
        self.chunks_by_head: dict[HeadIndex, list[Tensor]] = {head: [] for head in heads}
        self.mask_chunks_by_layer: dict[int, list[Tensor]] = {}
        self.mean_chunks: list[Tensor] = []
        self.rollout: Tensor | None = None
        self.rollout_by_layer: dict[int, Tensor] = {}

    def select_queries(self, token_count: int) -> None:
        """Sets the queries to record. With added registers, only the pattern shows an image's `token_count`."""
        map_count = len(self.heads) + len(self.rollout_layers)
        max_count = self.byte_budget // (map_count * token_count)
        raise_unless(
            self.query is None or self.query in range(token_count),
            f"`query` must be a position from 0 to {token_count - 1}, got {self.query!r}.",
        )
        self.token_count, self.queries = token_count, list(range(token_count))
        if self.layout:
            grid = self.layout.grid
            self.queries = sorted(
                {*select_image_queries(token_count - grid[0] * grid[1], grid, max_count), self.query or 0}
            )
        raise_unless(
            self.layout or token_count <= max_count,
            f"{map_count:,} maps of {token_count:,} tokens need {map_count * token_count**2 / 1e6:,.1f} MB, and the "
            f"limit is {self.byte_budget / 1e6:.1f} MB for each input. Choose fewer `heads`, or lower `max_length`.",
        )

    def read_chunk(self, layer: int, chunk: AttentionChunk) -> None:
        if not self.token_count:
            self.select_queries(chunk.pattern.shape[-1])
        pattern, padding = chunk.pattern[0].float(), (0, self.token_count - chunk.pattern.shape[-1])
        if layer_heads := [head for head in self.heads if head[0] == layer]:
            rows = F.pad(select_chunk_queries(pattern, self.queries, chunk.query_start), padding)
            for head in layer_heads:
                self.chunks_by_head[head].append(rows[head[1]].clone())
            mask_rows = select_chunk_queries(chunk.attention_mask[0], self.queries, chunk.query_start)
            self.mask_chunks_by_layer.setdefault(layer, []).append(F.pad(mask_rows, padding))
        if layer <= max(self.rollout_layers, default=-1):
            self.mean_chunks.append(F.pad(pattern.mean(0), padding))
            if chunk.query_start + pattern.shape[1] == self.token_count:
                self.advance_rollout(layer)

    def advance_rollout(self, layer: int) -> None:
        """Multiplies the rollout by the layer's mean attention, averaged with the identity for the residual."""
        mean_attention, self.mean_chunks = torch.cat(self.mean_chunks), []
        mixing = mean_attention + torch.eye(self.token_count, device=mean_attention.device)
        mixing /= mixing.sum(-1, keepdim=True)
        self.rollout = mixing if self.rollout is None else mixing @ self.rollout.to(mixing.device)
        if layer in self.rollout_layers:
            self.rollout_by_layer[layer] = select_chunk_queries(self.rollout, self.queries)

    def stack_maps(self) -> tuple[Tensor, Tensor]:
        """Returns the (map, query, key) weights and attention mask on the CPU."""
        head_maps = [torch.cat(self.chunks_by_head[head]).cpu() for head in self.heads]
        rollouts = [self.rollout_by_layer[layer].cpu() for layer in self.rollout_layers]
        masks = [torch.cat(self.mask_chunks_by_layer[layer]).cpu() for layer, _ in self.heads]
        layers = [*(layer for layer, _ in self.heads), *self.rollout_layers]
        for layer, weights in sorted(zip(layers, head_maps + rollouts, strict=True), key=lambda item: item[0]):
            if not weights.isfinite().all():
                raise NonFiniteError(f"Attention is NaN in layer {layer}; 'cutaway diff' finds the cause.")
        return torch.stack(head_maps + rollouts), torch.stack([*masks, *(rollout > 0 for rollout in rollouts)])
