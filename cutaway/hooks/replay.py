"""Replays a model's blocks in any order, and computes a prefix that several plans have in common only once.

The model's `forward` still runs, so it computes the masks, rotary tables and unembedding. Within a stage, each
intercepted block call only stores its arguments and returns its input; the stage's last call then runs the steps.
Several plans can run in one pass, stacked along the batch axis. Each joins the stack where its common prefix ends.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cutaway.errors import CutawayError, raise_unless
from cutaway.hooks.blocks import Block
from cutaway.hooks.graph import CallArguments, extract_stream, replace_stream
from cutaway.hooks.manager import Hook, HookCallback, HookManager, patch_forward
from cutaway.hooks.sites import BRANCH_OUT, Site
from cutaway.hooks.stacking import (
    ArgumentShapes,
    list_argument_shapes,
    merge_variant_hooks,
    narrow_stacked_arguments,
    split_stack,
)


@dataclass(frozen=True)
class Variant:
    """Describes one modified forward pass.

    Args:
        order: The indices of the blocks to run. Omitted blocks are deleted, and an index may repeat. By default, all
            blocks run in their original order.
        edits: Maps a hook point's name to a callback, as for `Network.hooks`. It must be in a block that runs.
    """

    order: Sequence[int] | None = None
    edits: Mapping[str, HookCallback] = field(default_factory=dict)


class ReplayStep(NamedTuple):
    """One block call of a plan, with its edits."""

    layer: int
    edits: tuple[tuple[Site, HookCallback], ...] = ()


ReplayPlan = tuple[ReplayStep, ...]


def zero_branch(value: Tensor, site: Site) -> Tensor:
    return torch.zeros_like(value)


def build_replay_plan(blocks: Sequence[Block], order: Sequence[int] | None, edits: Sequence[Hook] = ()) -> ReplayPlan:
    """Returns the steps that run the blocks in `order` with `edits`.

    Raises:
        CutawayError: If an index is out of range, an edit is in a deleted block, or the shapes are incompatible.
    """
    order = range(len(blocks)) if order is None else [int(layer) for layer in order]
    for layer in order:
        raise_unless(
            0 <= layer < len(blocks), f"There is no block {layer}: the model has blocks 0 to {len(blocks) - 1}."
        )
    for hook in edits:
        raise_unless(hook.site.layer in order, f"The edit at {hook.site.name} is not in any block that `order` runs.")
    shortcut_layers = [layer for layer, block in enumerate(blocks) if layer not in order and not block.is_skippable]
    steps = []
    for layer in [*order, len(blocks)]:
        while shortcut_layers and shortcut_layers[0] < layer:  # a deleted block still applies its shortcut
            shortcut_layer = shortcut_layers.pop(0)
            raise_unless(
                BRANCH_OUT in blocks[shortcut_layer].site_locators,
                f"Block {shortcut_layer} cannot be deleted: "
                "it changes the shape of the residual stream and has no shortcut.",
            )
            steps.append(
                ReplayStep(
                    shortcut_layer,
                    ((Site(f"blocks.{shortcut_layer}.{BRANCH_OUT}", shortcut_layer, BRANCH_OUT), zero_branch),),
                )
            )
        steps.append(ReplayStep(layer, tuple((hook.site, hook.callback) for hook in edits if hook.site.layer == layer)))
    validate_order_shapes(blocks, [step.layer for step in steps[:-1]])
    return tuple(steps[:-1])


def count_possibly_stateful_edits(plan: ReplayPlan) -> int:
    """Returns the number of edits in `plan` that could be stateful."""
    return sum(callback is not zero_branch for step in plan for _, callback in step.edits)


def validate_order_shapes(blocks: Sequence[Block], order: Sequence[int]) -> None:
    """Raises a `CutawayError` that names the first two consecutive blocks in `order` that are incompatible."""
    stage_input_shapes = {block.stage: block.input_shape for block in reversed(blocks)}
    stage_output_shapes = {block.stage: block.output_shape for block in blocks}
    for layer, next_layer in zip([None, *order], [*order, None], strict=True):
        stage = -1 if layer is None else blocks[layer].stage
        next_stage = len(stage_input_shapes) if next_layer is None else blocks[next_layer].stage
        output_shape = None if layer is None else blocks[layer].output_shape
        input_shape = None if next_layer is None else blocks[next_layer].input_shape
        if stage > next_stage:
            reason = "the model runs other operations between their stages"
        elif (
            output_shape == input_shape
            if stage == next_stage
            else (output_shape, input_shape) == (stage_output_shapes.get(stage), stage_input_shapes.get(next_stage))
        ):
            continue
        else:
            output_shape, input_shape = (
                output_shape or stage_input_shapes[next_stage],
                input_shape or stage_output_shapes[stage],
            )
            reason = f"output shape {output_shape[1:]} does not match input shape {input_shape[1:]}"
        predecessor = "the stem" if layer is None else f"block {layer}"
        successor = "The output head" if next_layer is None else f"Block {next_layer}"
        raise CutawayError(f"{successor} cannot follow {predecessor}: {reason}.")


@dataclass
class PlanCursor:
    """Tracks the progress of one plan through one stage."""

    plan: ReplayPlan
    node_path: list[int]  # the plan's nodes in the prefix tree
    step_index: int  # the index of its next step
    end_index: int
    stream: Tensor | None  # None while it is the cached stream of `current_node_index`

    @property
    def next_step(self) -> ReplayStep:
        return self.plan[self.step_index]

    @property
    def current_node_index(self) -> int:
        return self.node_path[self.step_index]


class ReplayExecutor:
    """Runs several plans on one input. A residual stream stays cached only while a pending plan starts from it."""

    def __init__(
        self, hook_manager: HookManager, stem_modules: Sequence[nn.Module], plans: Sequence[ReplayPlan], may_stack: bool
    ) -> None:
        self.hook_manager, self.blocks, self.plans, self.may_stack = hook_manager, hook_manager.blocks, plans, may_stack
        # From the first plan, which runs unstacked: the batch size by stage, and each block's argument shapes.
        self.row_counts: dict[int, int] = {}
        self.argument_shapes: dict[int, ArgumentShapes] = {}
        self.stem_copy_count = 1
        self.stem_forwards = {module: module.forward for module in stem_modules} if len(plans) > 1 else {}
        self.stem_outputs: dict[nn.Module, Any] = {}
        self.cached_streams: dict[int, Tensor] = {}
        # Each node of the prefix tree represents the stream after a prefix of steps. Node 0 is the stem's output.
        prefix_tree: dict[tuple[int, ReplayStep], int] = {}
        self.node_paths: list[list[int]] = []
        self.shared_prefix_lengths: list[int] = []
        self.last_plan_by_node: dict[int, int] = {}
        for plan_index, plan in enumerate(plans):
            known_node_count, path = len(prefix_tree), [0]
            for step in plan:
                path.append(prefix_tree.setdefault((path[-1], step), len(prefix_tree) + 1))
            prefix_length = sum(0 < node <= known_node_count for node in path)
            stage_ends = [
                end for end in range(1, prefix_length) if self.get_stage(plan[end - 1]) != self.get_stage(plan[end])
            ]
            self.last_plan_by_node |= {
                path[step_index]: plan_index for step_index in (0, *stage_ends, prefix_length) if plan_index
            }
            self.node_paths.append(path)
            self.shared_prefix_lengths.append(prefix_length)

    def get_stage(self, step: ReplayStep) -> int:
        return self.blocks[step.layer].stage

    def run_plans(self, indices: range, forward: Callable[[], Tensor]) -> Tensor:
        """Runs the plans at `indices` in one pass, for which `forward` tiles the inputs. Plans must run in order."""
        with self.hook_manager.patch_blocks(), ExitStack() as stack:
            stack.callback(setattr, self.hook_manager, "dispatch_block", self.hook_manager.dispatch_block)
            self.hook_manager.dispatch_block = partial(self.dispatch_block, indices, {})
            if len(indices) != self.stem_copy_count:
                self.stem_outputs, self.stem_copy_count = {}, len(indices)
            for module in self.stem_forwards:
                stack.enter_context(patch_forward(module, partial(self.run_stem_cached, module)))
            return forward()

    def release_streams(self, first_pending: int) -> None:
        """Frees the cached streams that no plan at index `first_pending` or later starts from."""
        self.cached_streams = {
            node: stream
            for node, stream in self.cached_streams.items()
            if self.last_plan_by_node[node] >= first_pending
        }

    def run_stem_cached(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module not in self.stem_outputs:
            self.stem_outputs[module] = self.stem_forwards[module](*args, **kwargs)
        return self.stem_outputs[module]

    def dispatch_block(self, indices: range, calls: dict[int, CallArguments], layer: int, call: CallArguments) -> Any:
        """Stores the arguments of block `layer` in `calls`, and runs the stage if this is the stage's last block."""
        block, calls[layer] = self.blocks[layer], call
        stream = call.get(call.find_stream_key() or 0)
        if indices[0] == 0:
            self.row_counts[block.stage] = len(stream)
            if self.may_stack:
                self.argument_shapes[layer] = list_argument_shapes(call)
        # The model may collect further outputs, such as attention maps. If its result uses them, validation sees NaN.
        extras = [stream.new_full((), torch.nan) if is_tensor else None for is_tensor in block.extra_output_is_tensor]
        output: Any = stream if block.extra_output_count is None else (stream, *extras)
        if block.feeds_later_blocks:
            output = self.hook_manager.original_forwards[block.module](*call.args, **call.kwargs)
        if layer + 1 == len(self.blocks) or self.blocks[layer + 1].stage != block.stage:
            stream = self.run_stage(indices, calls, block.stage, stream)
        return replace_stream(output, stream)

    def run_stage(self, indices: range, calls: dict[int, CallArguments], stage: int, stream: Tensor) -> Tensor:
        """Runs each plan's steps in `stage`. Plans whose next step is the same block are batched into one call."""
        stage_inputs = split_stack(stream, len(indices), self.row_counts[stage])
        if stage == 0 and indices[0] == 0:
            self.cache_stream(0, stream)
        cursors = []
        for index, stage_input in zip(indices, stage_inputs, strict=True):
            stages = [self.get_stage(step) for step in self.plans[index]]
            stage_start, stage_end = bisect_left(stages, stage), bisect_right(stages, stage)
            start = min(max(self.shared_prefix_lengths[index], stage_start), stage_end)
            is_cached = start > stage_start or (index > 0 and stage == 0)
            cursors.append(
                PlanCursor(
                    self.plans[index], self.node_paths[index], start, stage_end, None if is_cached else stage_input
                )
            )
        # A cursor whose prefix belongs to another plan of this stack waits until that plan has computed it.
        while ready_cursors := [
            cursor for cursor in cursors if cursor.step_index < cursor.end_index and self.has_stream(cursor)
        ]:
            layer = min(cursor.next_step.layer for cursor in ready_cursors)
            self.run_step(
                [cursor for cursor in ready_cursors if cursor.next_step.layer == layer], calls[layer], len(indices)
            )
        return self.concatenate_streams(cursors)

    def run_step(self, cursors: Sequence[PlanCursor], call: CallArguments, copy_count: int) -> None:
        """Advances `cursors` through their common next block. `call` holds its arguments for `copy_count` plans."""
        layer = cursors[0].next_step.layer
        row_count = self.row_counts[self.blocks[layer].stage]
        if len(cursors) < copy_count:
            call = narrow_stacked_arguments(call, self.argument_shapes[layer], copy_count, len(cursors))
        call = call.replace_argument(call.find_stream_key() or 0, self.concatenate_streams(cursors))
        hooks_by_plan = [[Hook(*edit) for edit in cursor.next_step.edits] for cursor in cursors]
        output = extract_stream(self.hook_manager.run_block(layer, call, merge_variant_hooks(hooks_by_plan, row_count)))
        streams = split_stack(output, len(cursors), row_count)
        for cursor, hooks, stream in zip(cursors, hooks_by_plan, streams, strict=True):
            for hook in hooks:
                raise_unless(hook.has_fired, f"The forward pass did not reach the edit at {hook.site.name}.")
            cursor.step_index, cursor.stream = cursor.step_index + 1, stream
            self.cache_stream(cursor.current_node_index, stream)

    def has_stream(self, cursor: PlanCursor) -> bool:
        return cursor.stream is not None or cursor.current_node_index in self.cached_streams

    def concatenate_streams(self, cursors: Sequence[PlanCursor]) -> Tensor:
        """Returns the current streams of `cursors` as one batch, which a block may modify in place."""
        if len(cursors) == 1:
            (cursor,) = cursors
            return self.cached_streams[cursor.current_node_index].clone() if cursor.stream is None else cursor.stream
        return torch.cat(
            [
                self.cached_streams[cursor.current_node_index] if cursor.stream is None else cursor.stream
                for cursor in cursors
            ]
        )

    def cache_stream(self, node: int, stream: Tensor) -> None:
        if node in self.last_plan_by_node:
            self.cached_streams[node] = stream.detach().clone()  # a block may modify its input in place
