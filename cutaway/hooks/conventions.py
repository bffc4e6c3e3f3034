"""Presents blocks that follow other conventions as standard ones, which map a batch-first stream to the next stream.

A `BlockAdapter` is a module outside the model. While hooks are attached, the model's calls are redirected to it, and it
calls the model's modules. Tracing, hooks and replay then work on the adapter as on any block.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, takewhile
from typing import Any

import torch
from torch import Tensor, nn

from cutaway.hooks.graph import CallArguments, ModuleCall, TracedGraph, extract_stream, patch_attribute, replace_stream
from cutaway.hooks.sites import HEAVY_OPERATION_KINDS

STREAM = object()  # replaces the residual stream in stored arguments


class BlockAdapter(nn.Module):
    """A standard block that is made of `native_modules`.

    Attributes:
        path: The module path that tables show for the block.
        is_sequence_first: Whether the model's stream is (token, batch, width).
    """

    def __init__(self, path: str, native_modules: Sequence[nn.Module], is_sequence_first: bool) -> None:
        super().__init__()
        self.path, self.native_modules, self.is_sequence_first = path, nn.ModuleList(native_modules), is_sequence_first

    def handle_native_call(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        """Runs when the model calls `native_modules[index]`, and returns what the model expects from it."""
        raise NotImplementedError

    def swap_axes(self, stream: Tensor) -> Tensor:
        """Converts between the model's axes and the standard axes, in either direction."""
        return stream.transpose(0, 1).contiguous() if self.is_sequence_first else stream


class ModuleAdapter(BlockAdapter):
    """Adapts a block that is sequence-first, or that returns (branch, residual) for its successor to add.

    `residual_name` is the parameter that takes the deferred residual. The adapter adds the pair at once, and passes
    zeros as the residual.
    """

    def __init__(self, call: ModuleCall, is_sequence_first: bool, residual_name: str | None) -> None:
        super().__init__(call.path, [call.module], is_sequence_first)
        self.residual_name, self.signature = residual_name, inspect.signature(call.module.forward)

    def handle_native_call(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        call = CallArguments(args, kwargs)
        stream_key = call.find_stream_key() or 0
        stream = call.get(stream_key)
        if self.residual_name:
            residual = self.signature.bind(*args, **kwargs).arguments.get(self.residual_name)
            stream, call = stream if residual is None else stream + residual, self._replace_residual(call, None)
        output = self(self.swap_axes(stream), call.replace_argument(stream_key, STREAM))
        stream = self.swap_axes(extract_stream(output))
        return (stream, torch.zeros_like(stream)) if self.residual_name else replace_stream(output, stream)

    def forward(self, stream: Tensor, call: CallArguments) -> Any:
        stream = self.swap_axes(stream)
        call = substitute_arguments(call, STREAM, stream)
        if self.residual_name:
            first, second = call_without_redirect(
                self.native_modules[0], self._replace_residual(call, torch.zeros_like(stream))
            )
            return self.swap_axes(first + second)
        output = call_without_redirect(self.native_modules[0], call)
        return replace_stream(output, self.swap_axes(extract_stream(output)))

    def _replace_residual(self, call: CallArguments, residual: Tensor | None) -> CallArguments:
        name = str(self.residual_name)
        position = list(self.signature.parameters).index(name)
        return call.replace_argument(position if position < len(call.args) else name, residual)


@dataclass(frozen=True)
class Sublayer:
    """A residual step that a parent computes as `x + branch(x)`, or as `norm(x + branch(x))`.

    Attributes:
        branch: The calls that make up the branch, in order.
        sum_node: The index of the addition.
        norm: The call that normalizes the sum, in a post-norm model.
    """

    branch: Sequence[ModuleCall]
    sum_node: int
    norm: ModuleCall | None = None

    @property
    def calls(self) -> list[ModuleCall]:
        return [*self.branch, *filter(None, [self.norm])]

    @property
    def output_node(self) -> int | None:
        return self.norm.output.node_index if self.norm else self.sum_node


class SublayerAdapter(BlockAdapter):
    """Adapts `sublayers` whose residual additions are in their parent's `forward`.

    Each native call only stores its arguments, and returns what leaves the parent's stream unchanged. The last one runs
    the whole block, and returns what turns the parent's stream into the block's output.
    """

    def __init__(self, sublayers: Sequence[Sublayer], is_sequence_first: bool) -> None:
        calls = [call for sublayer in sublayers for call in sublayer.calls]
        segments = zip(*(call.path.split(".") for call in calls), strict=False)
        common_path = ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, segments))
        path = common_path if common_path[-1:].isdigit() else sublayers[0].branch[-1].path
        super().__init__(path, [call.module for call in calls], is_sequence_first)
        branch_ends = [sublayer.branch[-1] for sublayer in sublayers]
        self.ends_branch = [call in branch_ends for call in calls]
        self.is_norm = [any(call is sublayer.norm for sublayer in sublayers) for call in calls]
        self.extra_outputs = [call.extra_output_nodes for call in calls]
        self.stored_calls: dict[int, CallArguments] = {}

    def handle_native_call(self, index: int, /, *args: Any, **kwargs: Any) -> Any:
        call = CallArguments(args, kwargs)
        output = stream = call.get(call.find_stream_key() or 0)
        self.stored_calls[index] = substitute_arguments(call, stream, STREAM)
        if index == len(self.native_modules) - 1:
            calls = [self.stored_calls.pop(position) for position in range(index + 1)]
            output = self.swap_axes(self(self.swap_axes(stream), calls))
            output = output - stream if self.ends_branch[index] else output
        elif self.ends_branch[index]:
            output = torch.zeros_like(stream)
        return output if (extras := self.extra_outputs[index]) is None else (output, *[None] * len(extras))

    def forward(self, stream: Tensor, calls: Sequence[CallArguments]) -> Tensor:
        value = stream = self.swap_axes(stream)
        for index, (module, call) in enumerate(zip(self.native_modules, calls, strict=True)):
            value = extract_stream(call_without_redirect(module, substitute_arguments(call, STREAM, value)))
            if self.ends_branch[index]:
                value = stream = stream + value
            elif self.is_norm[index]:
                stream = value
        return self.swap_axes(stream)


@contextmanager
def redirect_native_calls(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Redirects the model's calls to those of `modules` that are adapters, inside a `with` block."""
    with ExitStack() as stack:
        for adapter in (module for module in modules if isinstance(module, BlockAdapter)):
            for index, module in enumerate(adapter.native_modules):
                # `Module.__call__` tests this before it runs any hook, so the module's hooks see only real calls.
                stack.enter_context(
                    patch_attribute(module, "_compiled_call_impl", partial(adapter.handle_native_call, index))
                )
        yield


def call_without_redirect(module: nn.Module, call: CallArguments) -> Any:
    """Calls `module` with its hooks, bypassing `redirect_native_calls`."""
    return module._call_impl(*call.args, **call.kwargs)


def substitute_arguments(call: CallArguments, old: Any, new: Any) -> CallArguments:
    return CallArguments(
        tuple(new if value is old else value for value in call.args),
        {name: new if value is old else value for name, value in call.kwargs.items()},
    )


def is_sequence_first(graph: TracedGraph, call: ModuleCall) -> bool:
    """Returns whether the stream that enters `call` has its batch on axis 1."""
    shape = call.input.shape or ()
    if len(shape) != 3 or shape[1] != graph.batch_size or not (doubled := graph.doubled):
        return False
    doubled_call = doubled.root.list_descendants()[graph.root.list_descendants().index(call)]
    return doubled_call.input.shape == (shape[0], 2 * shape[1], shape[2])


def defers_residual(graph: TracedGraph, call: ModuleCall) -> bool:
    """Returns whether `call` returns two tensors that a later operation adds."""
    if len(call.extra_output_nodes or ()) != 1 or len(call.output.shape or ()) != 3:
        return False
    pair = {graph.skip_casts(node) for node in (call.output.node_index, *(call.extra_output_nodes or ()))}
    return len(pair - {None}) == 2 and any(
        node.kind == "add"
        and {graph.skip_casts(operand.node_index) for operand in node.operands} == pair
        and node.operands[0].shape == node.operands[1].shape
        for node in graph.nodes[call.end_index :]
    )


def find_residual_parameter(calls: Sequence[ModuleCall]) -> str | None:
    """Returns the name of the parameter through which each of `calls` gets its predecessor's deferred residual."""
    for call, successor in pairwise(calls):
        for node in (call.output.node_index, *(call.extra_output_nodes or ())):
            if node != successor.input.node_index and (key := successor.argument_keys.get(node)) is not None:
                names = list(inspect.signature(successor.module.forward).parameters)
                return key if isinstance(key, str) else names[key]
    return "residual" if "residual" in inspect.signature(calls[0].module.forward).parameters else None


def find_sublayers(graph: TracedGraph) -> list[Sublayer]:
    """Returns the residual steps that one parent computes around calls of its children; of several parents, the most.

    Returns none unless the steps form a chain, in which each one reads the output of the last.
    """
    call_counts = Counter(call.module for call in graph.root.list_descendants())
    candidates = []
    for parent in (graph.root, *graph.root.list_descendants()):
        children = [child for child in parent.children if child.end_index > child.start_index]
        children = [child for child in children if call_counts[child.module] == 1]
        sublayers = _attach_norms(graph, children, _list_branch_sums(graph, parent, children))
        if all(
            first.output_node == second.branch[0].input.node_index
            or first.branch[0].input.shape != second.branch[0].input.shape
            for first, second in pairwise(sublayers)
        ):
            candidates.append(sublayers)
    return max(candidates, key=len, default=[])


def _list_branch_sums(graph: TracedGraph, parent: ModuleCall, children: Sequence[ModuleCall]) -> list[Sublayer]:
    """Returns each addition in `parent` of a tensor and the output of a chain of `children` that starts from it."""
    producers = {child.output.node_index: child for child in children if child.input.shape == child.output.shape}
    sublayers = []
    for index in range(parent.start_index, parent.end_index) if producers else ():
        if graph.nodes[index].kind != "add":
            continue
        operands = graph.nodes[index].operands
        for shortcut, output in (operands, operands[::-1]):
            branch: list[ModuleCall] = []
            node = output.node_index
            while node is not None and node != shortcut.node_index and (call := producers.get(node)):
                branch.insert(0, call)
                node = call.input.node_index if call.input.node_index != node else None
            if node is not None and node == shortcut.node_index and any(has_weights(graph, call) for call in branch):
                sublayers.append(Sublayer(branch, index))
    return sublayers


def _attach_norms(graph: TracedGraph, children: Sequence[ModuleCall], sublayers: list[Sublayer]) -> list[Sublayer]:
    """Adds to each of `sublayers` the call that normalizes its sum, if the model is post-norm."""
    branch_calls = {call for sublayer in sublayers for call in sublayer.branch}
    norms = {
        call.input.node_index: call
        for call in children
        if call not in branch_calls and call.input.shape == call.output.shape and not has_weights(graph, call)
    }
    if len(sublayers) < 2 or not all(sublayer.sum_node in norms for sublayer in sublayers):
        return sublayers
    return [Sublayer(sublayer.branch, sublayer.sum_node, norms[sublayer.sum_node]) for sublayer in sublayers]


def has_weights(graph: TracedGraph, call: ModuleCall) -> bool:
    return any(node.kind in HEAVY_OPERATION_KINDS for node in graph.nodes[call.start_index : call.end_index])


def pair_sublayers(sublayers: Sequence[Sublayer], has_attention: Callable[[Sublayer], bool]) -> list[list[Sublayer]]:
    """Groups each attention sublayer with the MLP sublayer that follows it. Any other sublayer is a group alone."""
    groups: list[list[Sublayer]] = []
    for sublayer in sublayers:
        previous = groups[-1][0] if groups and len(groups[-1]) == 1 else None
        is_successor = previous and previous.output_node == sublayer.branch[0].input.node_index
        if previous and is_successor and has_attention(previous) and not has_attention(sublayer):
            groups[-1].append(sublayer)
        else:
            groups.append([sublayer])
    return groups
