"""Scores attention heads by their attention mass on each pattern's targets, as the tables "heads" and "offsets".

The inputs are plain attention tensors, so the scores do not depend on how the attention was computed.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from cutaway.backends.devices import copy_to_device, get_device_tuning_parameters
from cutaway.backends.precision import cast_to_accumulator_dtype
from cutaway.errors import CutawayError, raise_unless
from cutaway.probes.patterns import PATTERNS, Pattern, Tokens, match_attention_sinks
from cutaway.probes.stats import Clusters, estimate, tally

# (row, column) offsets from a query to its neighboring keys.
TEXT_OFFSETS = [(0, column_offset) for column_offset in range(-4, 5)]
IMAGE_OFFSETS = list(product(range(-2, 3), repeat=2))


def head_scores(
    attention: Any,
    ids: Tensor,
    *,
    special: Tensor | None = None,
    real: Tensor | None = None,
    variable: Tensor | None = None,
    visible: Tensor | None = None,
    patterns: Mapping[str, Pattern] = PATTERNS,
    threshold: float = 0.5,
) -> pd.DataFrame:
    """Computes the "heads" table from precomputed attention weights.

    Args:
        attention: One (batch, head, query, key) tensor; one such tensor per layer, as transformers returns them; a
            cutaway activation cache; or a TransformerLens `ActivationCache`.
        ids: (batch, token) token ids.
        special: (batch, token) mask of special tokens. By default there are none.
        real: (batch, token) mask that is false on padding. By default there is no padding.
        variable: (batch, token) mask of LEGO's variables.
        visible: The model's (query, key) or (batch, query, key) attention mask. By default all keys are visible, or the
            mask is causal if no head attends to a later key. Pass it for sliding-window attention.
        patterns: The patterns to score, by name.
        threshold: A pattern is detected in a head if (low - chance) / (1 - chance) is at least this value.

    Returns:
        One row per layer, head and pattern. "score" is the mean attention mass on the pattern's targets, "low" and
        "high" bound its 95% interval, "chance" is the score of uniform attention, "queries" counts the queries that
        have a target, and "detected" applies `threshold`.

    Raises:
        CutawayError: If `attention` contains no attention weights or does not match the shape of `ids`, or a pattern
            returns an invalid mask.
    """
    layers = {layer: weights.detach() for layer, weights in index_attention_by_layer(attention).items()}
    raise_unless(layers, "`attention` contains no attention pattern. Record the hook point blocks.*.attn.hook_pattern.")
    layers = {layer: weights[None] if weights.ndim == 3 else weights for layer, weights in layers.items()}
    device = next(iter(layers.values())).device
    ids = torch.atleast_2d(torch.as_tensor(ids, device=device))
    batch_size, token_count = ids.shape
    for weights in layers.values():
        raise_unless(
            weights.ndim == 4 and (len(weights), *weights.shape[2:]) == (batch_size, token_count, token_count),
            f"`attention` of shape {tuple(weights.shape)} is not (batch, head, query, key) for `ids` of shape "
            f"{(batch_size, token_count)}.",
        )

    def expand_mask(mask: Tensor | None, default: bool) -> Tensor:
        return torch.as_tensor(default if mask is None else mask, device=device).bool().expand_as(ids)

    tokens = Tokens(expand_mask(real, True), expand_mask(special, False), ids, expand_mask(variable, False))
    layers = {layer: weights.where(tokens.real[:, None, :, None], 0) for layer, weights in layers.items()}
    if visible is None:
        visible = torch.ones(token_count, token_count, dtype=torch.bool)
        visible = visible if any(weights.triu(1).any() for weights in layers.values()) else visible.tril()
    scorer = HeadScorer(tokens, patterns)
    visible = visible.to(device).bool().expand(batch_size, token_count, token_count)
    sums = {layer: tally_head_sums(scorer(AttentionChunk(weights, visible))) for layer, weights in layers.items()}
    return build_head_score_table(tree_map(Tensor.cpu, sums), list(patterns), threshold)


class AttentionChunk(NamedTuple):
    """A layer's attention for consecutive queries from `query_start`. Keys beyond the key axis are all masked."""

    pattern: Tensor  # (batch, head, query, key)
    attention_mask: Tensor  # (batch, query, key)
    query_start: int = 0


class ChunkTargets(NamedTuple):
    """The values that depend only on a chunk's attention mask, and not on its attention weights."""

    attention_mask: Tensor
    visible_targets: Tensor  # indices of the unmasked targets, or a dense (batch, query, pattern, key) mask of them
    neighbor_indices: Tensor  # (query, offset): the key index at each offset
    neighbor_mask: Tensor  # (batch, query, offset): true if that key is scored
    sums: dict[str, Tensor]


class HeadScorer:
    """Scores the attention of one batch. The sums that it returns are additive over the chunks of a layer."""

    def __init__(self, tokens: Tokens, patterns: Mapping[str, Pattern] = PATTERNS) -> None:
        self.target_masks = torch.stack([build_target_mask(tokens, *item) for item in patterns.items()], dim=1)
        self.token_mask = tokens.real
        self.chunk_target_cache: dict[int, ChunkTargets] = {}
        (rows, columns), (row_count, column_count) = tokens.position, tokens.grid or (1, tokens.real.shape[1])
        row_offsets, column_offsets = copy_to_device(
            torch.tensor(IMAGE_OFFSETS if tokens.grid else TEXT_OFFSETS), rows.device
        ).T
        key_rows, key_columns = rows[:, None] + row_offsets, columns[:, None] + column_offsets
        in_bounds = (key_rows >= 0) & (key_rows < row_count) & (key_columns >= 0) & (key_columns < column_count)
        self.neighbor_indices = (
            len(rows) - row_count * column_count + key_rows * column_count + key_columns
        ) * in_bounds
        self.neighbor_mask = in_bounds & tokens.ordinary[:, :, None] & tokens.ordinary[:, self.neighbor_indices]

    def get_chunk_targets(self, attention_mask: Tensor, query_start: int) -> ChunkTargets:
        """Returns the targets under `attention_mask`.

        Most layers use the same mask, so a CPU caches the result. On a GPU, comparing masks would force a
        synchronization.
        """
        cached = self.chunk_target_cache.get(query_start)
        use_sparse = not get_device_tuning_parameters(attention_mask.device).is_asynchronous
        if (
            cached
            and use_sparse
            and cached.attention_mask.device == attention_mask.device
            and torch.equal(attention_mask, cached.attention_mask)
        ):
            return cached
        (batch_size, query_count, key_count), device = attention_mask.shape, attention_mask.device
        queries, key_mask = (
            slice(query_start, query_start + query_count),
            attention_mask & self.token_mask[:, None, :key_count].to(device),
        )
        target_mask = self.target_masks[:, :, queries, :key_count].to(device) & key_mask[:, None]
        target_mask = (
            target_mask
            if use_sparse
            else target_mask.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        )
        target_counts, neighbor_indices = (
            target_mask.sum(-1) if use_sparse else target_mask.sum(-1).mT,
            self.neighbor_indices[queries].to(device),
        )
        neighbor_mask, neighbor_indices = (
            self.neighbor_mask[:, queries].to(device) & (neighbor_indices < key_count),
            neighbor_indices % key_count,
        )
        neighbor_mask = neighbor_mask & key_mask.gather(-1, neighbor_indices.expand(batch_size, -1, -1))
        sums = {
            "queries": (target_counts > 0).sum(-1)[:, None],
            "chance": cast_to_accumulator_dtype(target_counts / key_mask.sum(-1).clamp(min=1)[:, None]).sum((0, 2)),
            "near_queries": neighbor_mask.sum(1)[:, None],
        }
        # Targets are sparse, so a CPU gathers them by index. On a GPU, `nonzero` would force a synchronization.
        if not use_sparse:
            return ChunkTargets(attention_mask, target_mask, neighbor_indices, neighbor_mask, sums)
        self.chunk_target_cache[query_start] = ChunkTargets(
            attention_mask, target_mask.flatten(2).nonzero().T, neighbor_indices, neighbor_mask, sums
        )
        return self.chunk_target_cache[query_start]

    def __call__(self, chunk: AttentionChunk) -> dict[str, Tensor]:
        """Returns the chunk's sums, including "mass" (batch, head, pattern) and its "queries" (batch, 1, pattern)."""
        weights, targets = chunk.pattern, self.get_chunk_targets(chunk.attention_mask, chunk.query_start)
        (batch_size, head_count), pattern_count = weights.shape[:2], self.target_masks.shape[1]
        if not get_device_tuning_parameters(weights.device).is_asynchronous:
            input_indices, pattern_indices, cell_indices = targets.visible_targets
            target_weights = cast_to_accumulator_dtype(weights.flatten(2)[input_indices, :, cell_indices])
            mass = target_weights.new_zeros(batch_size * pattern_count, head_count).index_add_(
                0, input_indices * pattern_count + pattern_indices, target_weights
            )
        else:  # one small matmul per query; a single matmul over all (query, key) pairs would have low GPU occupancy
            mass = (targets.visible_targets @ weights.float().transpose(1, 2).contiguous().mT).sum(1)
        neighbor_weights = (
            weights.gather(-1, targets.neighbor_indices.expand(batch_size, head_count, -1, -1)).float()
            * targets.neighbor_mask[:, None]
        )
        return targets.sums | {
            "mass": mass.view(batch_size, pattern_count, head_count).mT,
            "near": neighbor_weights.sum(2),
        }


def build_target_mask(tokens: Tokens, name: str, pattern: Pattern) -> Tensor:
    """Evaluates `pattern` to a (batch, query, key) mask.

    Padding and special tokens are excluded as queries and as keys, except that special tokens are valid keys for
    `match_attention_sinks`.
    """
    valid_mask = (
        tokens.ordinary[:, :, None] & (tokens.real if pattern is match_attention_sinks else tokens.ordinary)[:, None, :]
    )
    target_mask = pattern(tokens)
    if target_mask is None:
        return torch.zeros_like(valid_mask)
    raise_unless(
        isinstance(target_mask, Tensor) and target_mask.dtype == torch.bool,
        f"The pattern {name!r} must return a tensor of booleans that is true at its (batch, query, key) targets.",
    )
    try:
        return valid_mask & target_mask.to(valid_mask.device).expand_as(valid_mask)
    except RuntimeError as error:
        raise CutawayError(
            f"The pattern {name!r} returned shape {tuple(target_mask.shape)}, which does not broadcast to "
            f"{tuple(valid_mask.shape)}."
        ) from error


def infer_attention_mask(scores: Tensor) -> Tensor:
    """Infers the (batch, query, key) attention mask from the pre-softmax scores.

    An additive mask lowers a key's score by at least 10,000 in every head at once, which unmasked scores do not.
    """
    max_scores = scores.amax(1)
    return ~(max_scores < max_scores.amax(-1, keepdim=True).clamp(max=0) - 5e3)


def tally_head_sums(sums: Mapping[str, Tensor], clusters: Clusters | None = None) -> dict[str, Tensor]:
    """Reduces a layer's per-input sums to statistics that are additive over batches.

    All offsets have the same denominator, the number of content queries, so that a head's masses sum to at most 1.
    """
    query_counts = sums["near_queries"].amax(-1, keepdim=True)  # offset 0 is visible to every content query
    return {
        "mass": tally(sums["mass"], sums["queries"], clusters),
        "chance": sums["chance"],
        "offsets": tally(sums["near"], query_counts, clusters),
        "offset_queries": sums["near_queries"].sum(0),
    }


def build_head_score_table(
    sums: Mapping[int, Mapping[str, Tensor]], pattern_names: Sequence[str], threshold: float
) -> pd.DataFrame:
    """Builds the "heads" table, with one row per head and pattern, from each layer's `tally_head_sums`."""
    layer_tables = []
    for layer, layer_sums in sorted(sums.items()):
        score, low, high = estimate(layer_sums["mass"], (0, 1))
        query_counts = layer_sums["mass"][1]
        chance = layer_sums["chance"] / query_counts
        columns = {"score": score, "low": low, "high": high, "chance": chance, "queries": query_counts.long()}
        columns["detected"] = ((low - chance) / (1 - chance) >= threshold) & (chance < 1 - 1e-6)
        rows = pd.DataFrame(product([layer], range(len(score)), pattern_names), columns=["layer", "head", "pattern"])
        layer_tables.append(rows.assign(**{name: values.flatten().numpy() for name, values in columns.items()}))
    return pd.concat(layer_tables, ignore_index=True)


def build_offset_table(sums: Mapping[int, Mapping[str, Tensor]], images: bool) -> pd.DataFrame:
    """Builds the "offsets" table: each head's attention mass at each small offset, averaged over all content queries.

    The mass is NaN at an offset that is visible to no query.
    """
    layer_tables = []
    for layer, layer_sums in sorted(sums.items()):
        mass, low, high = estimate(layer_sums["offsets"].where(layer_sums["offset_queries"] > 0, 0), (0, 1))
        head_offsets = product(range(len(mass)), IMAGE_OFFSETS if images else TEXT_OFFSETS)
        rows = pd.DataFrame(
            [(layer, head, *offset) for head, offset in head_offsets], columns=["layer", "head", "rows_down", "offset"]
        )
        fractions = layer_sums["offset_queries"] / layer_sums["offsets"][1]
        columns = {"mass": mass, "low": low, "high": high, "query_fraction": fractions}
        layer_tables.append(rows.assign(**{name: values.flatten().numpy() for name, values in columns.items()}))
    return pd.concat(layer_tables, ignore_index=True).drop(columns=[] if images else ["rows_down"])


def index_attention_by_layer(attention: Any) -> dict[int, Tensor]:
    """Converts the `attention` argument of `head_scores` to a dict by layer index."""
    if hasattr(attention, "items"):
        matches = (
            (re.fullmatch(r"blocks\.(\d+)\.attn\.hook_pattern", name), value) for name, value in attention.items()
        )
        return {int(match[1]): value for match, value in matches if match}
    if isinstance(attention, Tensor) and attention.ndim < 5:
        return {0: attention}
    return dict(enumerate(() if attention is None else attention))
