"""Detects a network's residual blocks in the traced graph of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from torch import nn

from cutaway.errors import UnsupportedModelError, raise_unless
from cutaway.hooks.conventions import (
    BlockAdapter,
    ModuleAdapter,
    Sublayer,
    SublayerAdapter,
    defers_residual,
    find_residual_parameter,
    find_sublayers,
    is_sequence_first,
    pair_sublayers,
    redirect_native_calls,
)
from cutaway.hooks.graph import ModuleCall, TracedGraph
from cutaway.hooks.sites import ATTENTION_SITES, MLP_OUT, NEURONS, RESID_POST, RESID_PRE, BlockDataflow, OperandLocator

MAX_SUBLAYERS_PER_BLOCK = 3  # a lone module with more residual steps is the stack of blocks
MODULE_LIST_TYPES = (nn.ModuleList, nn.Sequential)


@dataclass(frozen=True)
class Block:
    """Describes one block call on the residual stream. Blocks that share weights have the same `module`."""

    path: str
    module: nn.Module = field(repr=False)
    input_shape: tuple[int, ...]  # of the residual stream, for the traced input
    output_shape: tuple[int, ...]
    head_count: int  # 0 if the block has no attention hook points
    site_locators: dict[str, OperandLocator] = field(repr=False)
    addition_count: int = field(repr=False)  # residual additions when traced; `site_locators` assume this count
    down_projection: nn.Module | None = field(repr=False)
    neuron_count: int
    stage: int  # the model runs other operations between stages, but not between the blocks of one
    is_skippable: bool  # deleting the block leaves its input unchanged
    extra_output_count: int | None  # the number of values after the stream, if the block returns a tuple
    feeds_later_blocks: bool  # a later block takes one of those values, such as T5's position bias
    head_locators: list[dict[str, OperandLocator]] = field(repr=False)  # by head, if each has its own operations
    is_sequence_first: bool  # the branches are added as (token, batch, width). Hooks get the batch first in any case
    extra_output_is_tensor: tuple[bool, ...] = field(repr=False)
    is_head_major: bool = False  # attention merges its axes as (head x batch), not as (batch x head)

    @property
    def sites(self) -> list[str]:
        return [RESID_PRE, *self.site_locators, *[NEURONS] * (self.neuron_count > 0), RESID_POST]


def find_blocks_and_surrounding_calls(
    graph: TracedGraph, paths: Sequence[str] | None = None
) -> tuple[TracedGraph, list[ModuleCall], list[Block]]:
    """Returns the blocks' calls and the blocks, in call order, and the graph that they refer to.

    That graph is traced again if the blocks need a `BlockAdapter`.

    Raises:
        CutawayError: If `paths` is invalid.
        UnsupportedModelError: If there is no residual block, or a block does not take and return a tensor.
    """
    calls = find_block_calls(graph, paths)
    adapters: list[BlockAdapter]
    if groups := find_sublayer_groups(graph, paths, calls):
        adapters = [SublayerAdapter(group, is_sequence_first(graph, group[0].branch[0])) for group in groups]
        links = [first[-1].output_node == second[0].branch[0].input.node_index for first, second in pairwise(groups)]
    else:
        validate_block_calls(graph, calls, paths)
        residual_name = find_residual_parameter(calls) if all(defers_residual(graph, call) for call in calls) else None
        layouts = [is_sequence_first(graph, call) for call in calls]
        needs_adapters = residual_name or any(layouts)
        by_module = {
            call.module: ModuleAdapter(call, layout, residual_name)
            for call, layout in zip(calls, layouts, strict=True)
            if needs_adapters
        }
        adapters = list(by_module.values())
        links = [
            second.input.node_index
            in (first.output.node_index, *(first.extra_output_nodes or () if residual_name else ()))
            and not has_side_consumer(graph, first, second)
            for first, second in pairwise(calls)
        ]
    with redirect_native_calls(adapters):
        if adapters:
            graph = TracedGraph(graph.root.module, graph.forward, graph.inputs, adapters)
            calls = [call for call in graph.root.list_descendants() if call.module in adapters]
        return graph, calls, describe_blocks(graph, calls, list(accumulate((not link for link in links), initial=0)))


def has_side_consumer(graph: TracedGraph, call: ModuleCall, successor: ModuleCall) -> bool:
    """Returns whether the output of `call` is also read outside `successor`, as by a U-net's skip connection.

    A replay must then compute that output when the model asks for it, so a stage ends there.
    """
    outside = (*graph.nodes[call.end_index : successor.start_index], *graph.nodes[successor.end_index :])
    return any(call.output.node_index in node.parent_indices for node in outside)


def find_block_calls(graph: TracedGraph, paths: Sequence[str] | None) -> list[ModuleCall]:
    """Returns the calls of the modules at `paths`, or else of those that add a branch to a shortcut."""
    if paths:
        return find_calls_by_path(graph, paths)
    modules = list(graph.root.module.modules())
    list_items = {item for parent in modules if isinstance(parent, MODULE_LIST_TYPES) for item in parent}
    return (
        [call for call in graph.root.list_descendants() if call.module in list_items and defers_residual(graph, call)]
        or find_residual_calls(graph, graph.root, list_items)
        or find_residual_calls(graph, graph.root, set(modules[1:]))
    )


def find_sublayer_groups(
    graph: TracedGraph, paths: Sequence[str] | None, calls: Sequence[ModuleCall]
) -> list[list[Sublayer]]:
    """Returns each block's sublayers if a parent adds the residuals, so that `calls` are not blocks. Else none."""
    if len(calls) > 1 and not paths:
        return []
    sublayers = find_sublayers(graph)
    if paths and calls:
        named = [sublayer for sublayer in sublayers if any(call in calls for call in sublayer.branch)]
        return [[sublayer] for sublayer in named] if len(named) == len(calls) else []
    if calls and len(sublayers) <= MAX_SUBLAYERS_PER_BLOCK:
        return []

    def has_attention(sublayer: Sublayer) -> bool:
        return any(BlockDataflow(graph, call).find_attention_nodes() for call in sublayer.branch)

    prefixes = tuple(f"{path}." for path in paths) if paths else ""
    return pair_sublayers([item for item in sublayers if item.branch[-1].path.startswith(prefixes)], has_attention)


def validate_block_calls(graph: TracedGraph, calls: Sequence[ModuleCall], paths: Sequence[str] | None) -> None:
    """Raises UnsupportedModelError unless each of `calls` maps the residual stream to its next value."""
    if not calls:
        addition_count = sum(node.kind == "add" for node in graph.nodes)
        raise UnsupportedModelError(
            f"Found no residual blocks in {type(graph.root.module).__name__}: its forward pass has "
            f"{len(graph.root.list_descendants())} module calls and {addition_count} additions, but no module computes "
            "x + f(x), and no parent computes x + child(x). Pass the module paths of the blocks as `blocks`; each must "
            "take the stream and return the next one. A call of `block.forward(x)` is invisible: use `block(x)`."
            if not paths
            else f"None of `blocks` runs in a forward pass: {', '.join(paths)}. A call of `block.forward(x)` is "
            "invisible: use `block(x)`."
        )
    for call, end_index in zip(calls, [*(call.start_index for call in calls[1:]), len(graph.nodes)], strict=True):
        if call.input.shape is None or call.output.shape is None:
            raise UnsupportedModelError(
                f"Block {call.path} does not take and return a tensor, so it has no residual stream."
            )
        is_branch = paths and not BlockDataflow(graph, call).merge_nodes and not defers_residual(graph, call)
        if is_branch and any(
            node.kind == "add" and call.input in node.operands and node.operands[0].shape == node.operands[1].shape
            for node in graph.nodes[call.end_index : end_index]
        ):
            raise UnsupportedModelError(
                f"{call.path} in `blocks` is only a branch: its parent adds the residual, after other operations. "
                "Move the addition into the module, or write it as x = x + module(x)."
            )


def describe_blocks(graph: TracedGraph, calls: Sequence[ModuleCall], stages: Sequence[int]) -> list[Block]:
    blocks: list[Block] = []
    for layer, call in enumerate(calls):
        dataflow = BlockDataflow(graph, call)
        head_locators, head_count = dataflow.attention_sites
        attention_locators = head_locators[0] if head_locators else {}
        locators = {
            site: attention_locators[site] for site in ATTENTION_SITES if site in attention_locators
        } | dataflow.locate_branch_sites()
        down_projection = dataflow.find_down_projection(locators[MLP_OUT]) if MLP_OUT in locators else None
        blocks.append(
            Block(
                call.path,
                call.module,
                call.input.shape or (),
                call.output.shape or (),
                head_count,
                locators,
                addition_count=dataflow.addition_count,
                down_projection=down_projection.module if down_projection else None,
                neuron_count=(down_projection.input.shape or ())[-1] if down_projection else 0,
                is_sequence_first=adds_sequence_first(dataflow),
                extra_output_is_tensor=tuple(node is not None for node in call.extra_output_nodes or ()),
                stage=stages[layer],
                head_locators=head_locators if len(head_locators) > 1 else [],
                is_skippable=dataflow.has_identity_shortcut(),
                extra_output_count=None if call.extra_output_nodes is None else len(call.extra_output_nodes),
                feeds_later_blocks=any(
                    later_call.argument_nodes & set(call.extra_output_nodes or ()) for later_call in calls[layer + 1 :]
                ),
            )
        )
    return blocks


def adds_sequence_first(dataflow: BlockDataflow) -> bool:
    """Returns whether a block adds its branches with the token axis first, which it may transpose to internally."""
    shape, module = dataflow.stream_shape, dataflow.call.module
    if len(shape) == 3 and shape[0] != shape[1] and dataflow.merge_nodes:
        merge_shape = dataflow.nodes[dataflow.merge_nodes[0]].output_shape
        if merge_shape in (shape, (shape[1], shape[0], shape[2])):
            return merge_shape != shape
    return isinstance(module, BlockAdapter) and module.is_sequence_first


def find_residual_calls(graph: TracedGraph, call: ModuleCall, list_items: set[nn.Module]) -> list[ModuleCall]:
    """Returns the innermost calls to `list_items`, the items of module lists, that add a branch to a shortcut."""
    inner_calls = [
        inner_call for child in call.children for inner_call in find_residual_calls(graph, child, list_items)
    ]
    merge_nodes = BlockDataflow(graph, call).merge_nodes if call.module in list_items else []
    if not merge_nodes:
        return inner_calls
    has_direct_merge = any(
        not any(inner_call.start_index <= node_index < inner_call.end_index for inner_call in inner_calls)
        for node_index in merge_nodes
    )
    # An attention sub-layer and an MLP sub-layer in one list are the halves of one block.
    are_sublayers = len({type(inner_call.module) for inner_call in inner_calls}) == len(inner_calls) > 1
    if len(inner_calls) == 2 and not are_sublayers:  # one wrapper class serves for both
        are_sublayers = [bool(BlockDataflow(graph, inner).find_attention_nodes()) for inner in inner_calls] == [
            True,
            False,
        ]
    return [call] if has_direct_merge or are_sublayers else inner_calls


def find_calls_by_path(graph: TracedGraph, paths: Sequence[str]) -> list[ModuleCall]:
    """Returns the calls of the modules at `paths`, or of their items if `paths` names a single module list."""
    modules = dict(graph.root.module.named_modules(remove_duplicate=False))
    for path in paths:
        raise_unless(
            path in modules, f"`blocks`: the model has no module {path!r}. named_modules() lists the valid paths."
        )
    block_modules = [modules[path] for path in paths]
    if len(block_modules) == 1 and isinstance(block_modules[0], MODULE_LIST_TYPES):
        block_modules = list(block_modules[0])
    calls = [call for call in graph.root.list_descendants() if call.module in block_modules]
    raise_unless(
        not calls or {call.module for call in calls} == set(block_modules),
        f"Not all of `blocks` run in a forward pass: {', '.join(paths)}.",
    )
    enclosing_paths = [
        call.path for call in calls if any(inner_call in calls for inner_call in call.list_descendants())
    ]
    raise_unless(
        not enclosing_paths,
        f"`blocks` must not be nested, but these contain other blocks: {', '.join(enclosing_paths)}.",
    )
    return calls


def list_preceding_calls(call: ModuleCall, block: ModuleCall) -> list[ModuleCall]:
    """Returns the outermost calls inside `call` that return before `block` starts."""
    for index, child in enumerate(call.children):
        if child is block or block in child.list_descendants():
            return call.children[:index] + list_preceding_calls(child, block)
    return []
