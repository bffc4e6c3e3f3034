"""Exposes the attention hook points in one tensor layout, for both fused and eager attention."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from cutaway.backends.devices import get_device_tuning_parameters
from cutaway.backends.precision import upcast_to_float32
from cutaway.hooks.sites import ATTENTION_SITES, PATTERN, SCORES, K, Q, Site, V, Z

HookRunner = Callable[[str, Tensor], Tensor]
PatternMode = Literal["none", "chunked", "full"]  # how hooks access the scores and the pattern
QUERY_CHUNK_MULTIPLE = 32  # matrix products are faster at aligned sizes


@dataclass(frozen=True)
class ChunkedReader:
    """Marks a read-only hook that accepts attention scores or patterns in consecutive chunks of queries.

    Chunks bound memory use and fit a CPU's cache. Under a causal mask, a chunk's keys end at its last query.
    """

    read_chunk: Callable[[Tensor, Site], None]

    def __call__(self, value: Tensor, site: Site) -> None:
        self.read_chunk(value, site)


def run_per_head_hooks(run_hooks: HookRunner, site: str, value: Tensor, batch_size: int, head_count: int) -> Tensor:
    """Runs hooks on a (batch, head, row, column) tensor, converted to the documented layout of `site` and back."""
    is_query_by_key = site in (SCORES, PATTERN)
    activation = value.reshape(batch_size, -1, *value.shape[-2:])
    if activation.shape[1] < head_count:  # grouped-query attention: copy the keys or values for each query head
        activation = activation.repeat_interleave(head_count // activation.shape[1], dim=1)
    activation = activation if is_query_by_key else activation.transpose(1, 2)
    edited = run_hooks(site, activation)
    edited = edited if is_query_by_key else edited.transpose(1, 2)
    if edited.numel() == value.numel():
        return edited.reshape(value.shape)
    return edited.flatten(0, 1) if value.ndim == 3 else edited


def run_head_major_hooks(run_hooks: HookRunner, site: str, value: Tensor) -> Tensor:
    """Runs hooks on an activation whose first two axes were split as (batch, head), but are in fact (head, batch)."""
    if site not in ATTENTION_SITES:
        return run_hooks(site, value)
    head_axis = 1 if site in (SCORES, PATTERN) else 2
    value = value.movedim(head_axis, 1)
    activation = value.reshape(value.shape[1], value.shape[0], *value.shape[2:]).transpose(0, 1)
    edited = run_hooks(site, activation.movedim(1, head_axis)).movedim(head_axis, 1)
    return edited.transpose(0, 1).reshape(value.shape).movedim(1, head_axis)


def run_hooked_attention(
    kernel: Callable[..., Tensor],
    run_hooks: HookRunner,
    pattern_mode: PatternMode,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **_: Any,
) -> Tensor:
    """Computes `scaled_dot_product_attention` with hooks. Calls the fused `kernel` if `pattern_mode` is "none"."""
    batch_size, head_count = query.shape[:2]
    query, key, value = (
        run_per_head_hooks(run_hooks, site, operand, batch_size, head_count)
        for site, operand in ((Q, query), (K, key), (V, value))
    )
    if pattern_mode == "none":
        return run_per_head_hooks(
            run_hooks,
            Z,
            kernel(query, key, value, attn_mask, dropout_p, is_causal, scale=scale),
            batch_size,
            head_count,
        )
    query = (upcast_to_float32(query) * (query.shape[-1] ** -0.5 if scale is None else scale)).contiguous()
    key, value = upcast_to_float32(key).contiguous(), value.contiguous()
    # Mask with the minimum finite value: -inf would make a fully masked padding row NaN.
    mask_value, query_count, chunk_outputs = torch.finfo(query.dtype).min, query.shape[2], []
    if attn_mask is not None:
        is_boolean_mask = attn_mask.dtype == torch.bool
        attn_mask = (
            torch.where(attn_mask, 0.0, mask_value)
            if is_boolean_mask
            else upcast_to_float32(attn_mask).clamp(min=mask_value)
        )
        attn_mask = attn_mask.expand(*attn_mask.shape[:-2], query_count, -1)
    chunk_size = (
        max(
            get_device_tuning_parameters(query.device).attention_cells_per_chunk
            // (batch_size * head_count * query_count * QUERY_CHUNK_MULTIPLE),
            1,
        )
        * QUERY_CHUNK_MULTIPLE
    )
    is_chunked = pattern_mode == "chunked" and chunk_size < query_count
    chunk_size = chunk_size if is_chunked else query_count
    causal_mask = (
        query.new_full((chunk_size, chunk_size if is_chunked else key.shape[2]), mask_value).triu_(1)
        if is_causal
        else None
    )
    for start in range(0, query_count, chunk_size):
        query_slice, key_slice = (
            slice(start, start + chunk_size),
            slice(start + chunk_size if is_causal and is_chunked else None),
        )
        scores = query[:, :, query_slice] @ key[:, :, key_slice].mT
        if causal_mask is not None:
            diagonal_scores = scores[..., start:]
            diagonal_scores += causal_mask[: diagonal_scores.shape[2], : diagonal_scores.shape[3]]
        if attn_mask is not None:
            scores += attn_mask[..., query_slice, key_slice]
        pattern = run_hooks(PATTERN, run_hooks(SCORES, scores).softmax(-1))
        chunk_outputs.append(
            torch.dropout(pattern, dropout_p, train=dropout_p > 0).to(value.dtype) @ value[:, :, key_slice]
        )
    return run_per_head_hooks(
        run_hooks, Z, torch.cat(chunk_outputs, 2) if is_chunked else chunk_outputs[0], batch_size, head_count
    )


class _HeadsCollected(Exception):
    """Ends a pass through a block once every head has given its activations."""


def run_separate_heads(
    run_pass: Callable[[HookRunner], Any], run_hooks: HookRunner, hooked_sites: Collection[str], head_count: int
) -> Any:
    """Runs a block whose heads are computed one after another, so that hooks get all heads in one tensor.

    Each stage of attention that is hooked costs a partial pass, which collects the heads' activations. Later passes
    give each head its slice of what the hooks returned.

    Args:
        run_pass: Runs the block with a function that gets each activation; those of attention have one head.
        run_hooks: Runs the hooks of a site.
        hooked_sites: The sites that have hooks.
        head_count: The number of heads.
    """
    edited: dict[str, Sequence[Tensor]] = {}

    def run_with_edits(collected: dict[str, list[Tensor]]) -> Any:
        slices = {site: iter(values) for site, values in edited.items()}

        def handle_activation(site: str, value: Tensor) -> Tensor:
            if site in slices:
                return next(slices[site]).clone()
            if site in collected:
                collected[site].append(value.clone())
                if all(len(values) == head_count for values in collected.values()):
                    raise _HeadsCollected
            return value if collected or site in ATTENTION_SITES else run_hooks(site, value)

        return run_pass(handle_activation)

    for stage in ((Q, K, V), (SCORES,), (PATTERN,), (Z,)):
        if collected := {site: list[Tensor]() for site in stage if site in hooked_sites}:
            with suppress(_HeadsCollected):
                run_with_edits(collected)
            for site, values in collected.items():
                head_axis = 1 if site in (SCORES, PATTERN) else 2
                edited[site] = run_hooks(site, torch.cat(values, head_axis)).split(1, head_axis)
    return run_with_edits({})
