"""Detects attention that merges its batch and head axes as (head x batch), which a trace does not show."""

from dataclasses import replace

from torch.utils._pytree import tree_map

from cutaway.errors import UnsupportedModelError
from cutaway.hooks.network import Network
from cutaway.hooks.sites import PATTERN
from cutaway.hooks.stacking import tile_inputs
from cutaway.hooks.validation import outputs_match


def detect_head_order(network: Network) -> None:
    """Finds the blocks whose attention has the heads before the batch: on equal rows, their patterns would differ.

    Raises:
        UnsupportedModelError: If the patterns differ in either order.
    """
    inputs = tile_inputs(tree_map(lambda tensor: tensor[:1], network.example), 2)
    names = {layer: f"blocks.{layer}.{PATTERN}" for layer, block in enumerate(network.blocks) if block.head_count > 1}
    for _ in range(2):
        if not names:
            return
        with network.record(*names.values()) as cache:
            network(inputs)
        patterns = {layer: cache[name].nan_to_num() for layer, name in names.items()}
        names = {
            layer: names[layer]
            for layer, rows in patterns.items()
            if not outputs_match(rows[0], rows[1], network.dtype)
        }
        for layer in names:
            network.blocks[layer] = replace(network.blocks[layer], is_head_major=True)
    if names:
        raise UnsupportedModelError(
            f"Cannot tell the batch axis from the head axis in the attention of {network.blocks[min(names)].path}."
        )
