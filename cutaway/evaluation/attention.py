"""Parses and formats the names of attention heads, and builds the hooks that read their attention patterns."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from cutaway.backends.memory import require_memory
from cutaway.data.batching import Batch, InputDataset
from cutaway.errors import CutawayError, UnsupportedModelError, raise_unless
from cutaway.hooks.attention import ChunkedReader
from cutaway.hooks.manager import HookCallback
from cutaway.hooks.sites import PATTERN, SCORES, Site
from cutaway.hooks.sweep import list_input_tensors
from cutaway.models.model import Model
from cutaway.probes.heads import AttentionChunk, infer_attention_mask
from cutaway.probes.patterns import Tokens

HeadIndex = tuple[int, int]  # layer, head


def list_attention_layers(model: Model) -> list[int]:
    """Returns the indices of the blocks whose attention can be hooked. Raises UnsupportedModelError if none can."""
    layers = [layer for layer, block in enumerate(model.blocks) if block.head_count]
    if not layers:
        raise UnsupportedModelError(
            f"{model.name} ({type(model.module).__name__}) has no attention heads to score: "
            "no block has global self-attention that can be hooked."
        )
    return layers


def parse_heads(model: Model, names: Sequence[str | HeadIndex]) -> list[HeadIndex]:
    """Returns the heads of `model` that match `names`, such as "3.0" and "3.*", in the order of `names`.

    Raises:
        CutawayError: If a name is malformed or matches no head.
    """
    all_heads = [
        (layer, head) for layer in list_attention_layers(model) for head in range(model.blocks[layer].head_count)
    ]
    heads: list[HeadIndex] = []
    for name in names.split(",") if isinstance(names, str) else names:
        text = ".".join(map(str, name)) if isinstance(name, tuple | list) else name
        # A float is rejected, because 3.10 would equal 3.1.
        match = re.fullmatch(r"(\d+|\*)\.(\d+|\*)", text.strip()) if isinstance(text, str) else None
        if match is None:
            raise CutawayError(f"A head must be a string LAYER.HEAD, such as '3.0' or '3.*', got {name!r}.")
        matching_heads = [
            head
            for head in all_heads
            if all(field == "*" or int(field) == index for field, index in zip(match.groups(), head, strict=True))
        ]
        raise_unless(
            matching_heads,
            f"There is no head {text}: {model.name} has {format_heads(all_heads[:1])} "
            f"to {format_heads(all_heads[-1:])}.",
        )
        heads += matching_heads
    return heads


def format_heads(heads: Sequence[HeadIndex]) -> str:
    """Formats `heads` in the syntax of `parse_heads`: 3.0,3.1."""
    return ",".join(f"{layer}.{head}" for layer, head in heads)


def build_attention_reader_hooks(
    read_chunk: Callable[[int, AttentionChunk], None], layers: Iterable[int] | None = None
) -> dict[str, HookCallback]:
    """Returns hooks for one forward pass, which call `read_chunk(layer, chunk)` on each query chunk of `layers`.

    By default they read every block.
    """
    attention_masks: list[Tensor] = []
    query_offsets: Counter[int] = Counter()

    def read_pattern(pattern: Tensor, site: Site) -> None:
        layer, (query_count, key_count) = site.layer or 0, pattern.shape[2:]
        # The scores can have an extra column for a learned attention sink, which has no key.
        read_chunk(layer, AttentionChunk(pattern, attention_masks.pop()[..., :key_count], query_offsets[layer]))
        query_offsets[layer] += query_count

    readers = {
        SCORES: ChunkedReader(lambda scores, site: attention_masks.append(infer_attention_mask(scores))),
        PATTERN: ChunkedReader(read_pattern),
    }
    prefixes = ["*"] if layers is None else [f"blocks.{layer}" for layer in layers]
    return {f"{prefix}.{site}": reader for prefix in prefixes for site, reader in readers.items()}


def build_token_metadata(model: Model, batch: Batch) -> Tokens:
    """Returns the token masks, and the token ids or patch grid, on which attention patterns are defined."""
    if batch.real is not None and batch.special is not None:
        variable_mask = batch.masks.get("variable", torch.zeros_like(batch.real))
        return Tokens(batch.real, batch.special, batch.inputs["input_ids"], variable_mask, masks=batch.masks)
    model.validate_no_added_registers()
    model.validate_image_size(batch.inputs)
    positions = torch.arange(model.blocks[0].input_shape[1], device=model.device).expand(len(batch), -1)
    if model.vision is None:  # a sequence of vectors, on which only the positional patterns are defined
        actual, expected = (list_input_tensors(inputs)[0].shape[1:] for inputs in (batch.inputs, model.example))
        raise_unless(actual == expected, f"The inputs have shape {tuple(actual)}, but `example` has {tuple(expected)}.")
        return Tokens(positions >= 0, positions < 0)
    layout = model.layout
    return Tokens(positions >= 0, positions < layout.prefix, grid=layout.grid)


def check_attention_memory(model: Model, data: InputDataset, pattern_count: int = 0) -> None:
    """Raises CutawayError unless one input's attention in one layer and `pattern_count` target masks fit in memory."""
    token_mask = data.load_batch(data.make_batch_indices()[0][:1]).real if model.text else None
    token_count = model.blocks[0].input_shape[1] if token_mask is None else token_mask.shape[1]
    matrix_count = 3 * max(block.head_count for block in model.blocks) + 2 * pattern_count + 8
    hint = f"Lower {'`image_size`' if model.vision else '`max_length`'}."
    require_memory(4 * matrix_count * token_count**2, f"Attention over {token_count:,} tokens", hint, model.device)
