"""Stacks several variants of one input into one batch, in which each variant has a contiguous slice of rows."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from cutaway.hooks.graph import CallArguments, get_tensor_shape
from cutaway.hooks.manager import Hook
from cutaway.hooks.sites import Site

ArgumentShapes = list[tuple[int, ...] | None]

Inputs = Mapping[str, Tensor] | Tensor


class StackingError(RuntimeError):
    """Signals that a tensor does not have one slice per variant. The sweep then runs its variants unstacked."""


def tile_inputs(inputs: Inputs, copy_count: int) -> Inputs:
    """Repeats `inputs` along the batch axis, so that the model itself builds the masks for the whole stack."""
    if copy_count == 1:
        return inputs
    if isinstance(inputs, Tensor):
        return torch.cat([inputs] * copy_count)
    if len({len(tensor) for tensor in inputs.values()}) != 1:
        raise StackingError("The input tensors differ in the size of axis 0.")
    return {name: torch.cat([tensor] * copy_count) for name, tensor in inputs.items()}


def split_stack(stack: Tensor, copy_count: int, row_count: int) -> Sequence[Tensor]:
    """Splits `stack` into `copy_count` slices of `row_count` rows each."""
    if copy_count == 1:
        return [stack]
    if len(stack) != copy_count * row_count:
        raise StackingError(f"Expected {copy_count} x {row_count} rows, got shape {tuple(stack.shape)}.")
    return stack.split(row_count)


def list_argument_shapes(call: CallArguments) -> ArgumentShapes:
    return [get_tensor_shape(leaf) for leaf in tree_leaves(call)]


def narrow_stacked_arguments(
    call: CallArguments, unstacked_shapes: ArgumentShapes, copy_count: int, selected_count: int
) -> CallArguments:
    """Narrows a block's arguments from `copy_count` variants to `selected_count` variants.

    A batch axis is one whose size differs from `unstacked_shapes`. Masks and position tables repeat along it.
    """
    leaves, structure = tree_flatten(call)
    for index, (leaf, unstacked_shape) in enumerate(zip(leaves, unstacked_shapes, strict=True)):
        for axis, (size, unstacked_size) in enumerate(
            zip(get_tensor_shape(leaf) or (), unstacked_shape or (), strict=True)
        ):
            if size == unstacked_size * copy_count:
                leaves[index] = leaves[index].narrow(axis, 0, unstacked_size * selected_count)
            elif size != unstacked_size:
                raise StackingError(f"Shape {tuple(leaf.shape)} is not {copy_count} copies of {unstacked_shape}.")
    return tree_unflatten(leaves, structure)


def merge_variant_hooks(hooks_by_variant: Sequence[Sequence[Hook]], row_count: int) -> Sequence[Hook]:
    """Returns one hook per edited hook point, which applies each variant's hooks to that variant's rows only."""
    if len(hooks_by_variant) == 1:
        return hooks_by_variant[0]
    sites = dict.fromkeys(hook.site for hooks in hooks_by_variant for hook in hooks)
    return [Hook(site, partial(_edit_slices, hooks_by_variant, row_count)) for site in sites]


def _edit_slices(hooks_by_variant: Sequence[Sequence[Hook]], row_count: int, stack: Tensor, site: Site) -> Tensor:
    slices = list(split_stack(stack, len(hooks_by_variant), row_count))
    for index, hooks in enumerate(hooks_by_variant):
        for hook in hooks:
            if hook.site == site:
                slices[index] = hook(slices[index])
        if hooks and slices[index].shape != (row_count, *stack.shape[1:]):
            raise StackingError(f"An edit at {site.name} changed the shape of the residual stream.")
    return torch.cat(slices)
