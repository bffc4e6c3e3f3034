"""Traces one forward pass into a graph of torch operations and the module calls that contain them.

Also classifies the operations by which hook points are located, and finds the residual stream in a call's arguments.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from math import prod
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakTensorKeyDictionary

OPERATION_KINDS = {
    **dict.fromkeys(("add", "add_", "__add__", "__iadd__"), "add"),
    **dict.fromkeys(("matmul", "__matmul__", "bmm", "baddbmm"), "matmul"),
    **dict.fromkeys(("linear", "addmm", "mm", "_grouped_mm", "conv1d", "conv2d", "conv3d"), "weights"),
    "grouped_mm_fallback": "weights",  # transformers' custom operator for experts, where torch has no `_grouped_mm`
    "einsum": "einsum",
    "softmax": "softmax",
    "scaled_dot_product_attention": "fused",
    "multi_head_attention_forward": "composite",  # calls fused attention internally
}
COPY_OPERATIONS = ("to", "float", "type_as", "clone", "contiguous", "view", "reshape", "squeeze", "flatten")
# By operation kind: the operands' keyword names, in positional order.
_OPERAND_NAMES = {
    "add": ("input", "other"),
    "matmul": ("input", "other"),
    "softmax": ("input",),
    "fused": ("query", "key", "value"),
}


@dataclass(frozen=True)
class TracedTensor:
    """Identifies one version of a tensor by the operation that produced it, with its shape."""

    node_index: int | None
    shape: tuple[int, ...] | None


@dataclass
class OperationNode:
    """One traced torch operation. `kind` is its entry in `OPERATION_KINDS`, if it has one."""

    name: str
    kind: str | None
    parent_indices: list[int]
    operands: list[TracedTensor]
    output_shape: tuple[int, ...] | None = None
    equation: str = ""  # of an einsum
    axis: int | None = None  # of a softmax


@dataclass(eq=False)
class ModuleCall:
    """One traced call of a module, with the calls nested in it."""

    path: str
    module: nn.Module
    start_index: int  # its operations are nodes[start_index:end_index]
    input: TracedTensor
    argument_nodes: set[int]
    is_input_nonnegative: bool
    argument_keys: dict[int | None, int | str] = field(default_factory=dict)  # by the node that produced the argument
    end_index: int = 0
    output: TracedTensor = TracedTensor(None, None)
    extra_output_nodes: list[int | None] | None = None  # the other elements, if it returned a tuple
    children: list["ModuleCall"] = field(default_factory=list)

    def list_descendants(self) -> list["ModuleCall"]:
        """Returns the calls nested in this one, in the order in which they returned."""
        return [call for child in self.children for call in (*child.list_descendants(), child)]


class TracedGraph(TorchFunctionMode):
    """Runs `forward(inputs)` once, and records its operations, its module calls and its `output`.

    Args:
        module: The model, whose submodules' calls are recorded.
        forward: Runs the model.
        inputs: A tensor or a mapping of tensors, with the batch on axis 0.
        adapters: Further modules whose calls are recorded. Each has a `path`.
    """

    def __init__(
        self, module: nn.Module, forward: Callable[[Any], Any], inputs: Any, adapters: Sequence[Any] = ()
    ) -> None:
        super().__init__()
        self.nodes: list[OperationNode] = []
        self.root = ModuleCall("", module, 0, TracedTensor(None, None), set(), False)
        self.forward, self.inputs, self.adapters = forward, inputs, adapters
        self.batch_size = tree_leaves(inputs)[0].shape[:1].numel()
        self._producer_nodes = WeakTensorKeyDictionary()
        self._call_stack = [self.root]
        with ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
            for path, child in [*module.named_modules(), *((adapter.path, adapter) for adapter in adapters)]:
                if child is not module:
                    stack.enter_context(
                        child.register_forward_pre_hook(partial(self._enter_module, path), with_kwargs=True)
                    )
                    stack.enter_context(child.register_forward_hook(self._exit_module, prepend=True))
            with self:
                self.output = forward(inputs)
        self.root.end_index, self.root.output = len(self.nodes), self._trace_tensor(self.output)

    @cached_property
    def doubled(self) -> "TracedGraph | None":
        """The graph of a batch twice as large, which shows the batch axes. None if its operations differ."""
        with suppress(RuntimeError, ValueError, IndexError, AssertionError):
            inputs = tree_map(lambda tensor: torch.cat([tensor, tensor]), self.inputs)
            graph = TracedGraph(self.root.module, self.forward, inputs, self.adapters)
            if [node.kind for node in graph.nodes if node.kind] == [node.kind for node in self.nodes if node.kind]:
                return graph
        return None

    def skip_casts(self, node_index: int | None) -> int | None:
        """Returns the operation whose values `node_index` only copies, casts or reshapes; by default, itself."""
        while (
            node_index is not None and (node := self.nodes[node_index]).name in COPY_OPERATIONS and node.parent_indices
        ):
            node_index = node.parent_indices[0]
        return node_index

    def list_ancestors(self, node_index: int | None, start_index: int = 0) -> list[OperationNode]:
        """Returns `node_index` and the operations from `start_index` on that it depends on, the latest first."""
        required, ancestors = {node_index}, []
        for index in reversed(range(start_index, len(self.nodes))):
            if index in required:
                ancestors.append(self.nodes[index])
                required.update(self.nodes[index].parent_indices)
        return ancestors

    def _trace_tensor(self, tensor: Any) -> TracedTensor:
        return TracedTensor(
            self._producer_nodes.get(tensor) if isinstance(tensor, Tensor) else None, get_tensor_shape(tensor)
        )

    def _find_producer_nodes(self, values: Any) -> list[int]:
        node_indices = (self._producer_nodes.get(leaf) for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
        return [index for index in node_indices if index is not None]

    def _enter_module(self, path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = CallArguments(args, kwargs)
        stream_key = call.find_stream_key()
        stream = None if stream_key is None else call.get(stream_key)
        with torch._C.DisableTorchFunction():
            if stream is not None and stream not in self._producer_nodes:
                self._producer_nodes[stream] = len(self.nodes)
                self.nodes.append(OperationNode("input", None, [], []))
            is_nonnegative = stream is not None and stream.is_floating_point() and bool((stream >= 0).all())
        module_call = ModuleCall(
            path,
            module,
            len(self.nodes),
            self._trace_tensor(stream),
            set(self._find_producer_nodes(call)),
            is_nonnegative,
            {self._trace_tensor(call.get(key)).node_index: key for key in call.list_keys()},
        )
        self._call_stack[-1].children.append(module_call)
        self._call_stack.append(module_call)

    def _exit_module(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        call = self._call_stack.pop()
        call.end_index, call.output = len(self.nodes), self._trace_tensor(extract_stream(output))
        if isinstance(output, tuple | list):
            call.extra_output_nodes = [self._trace_tensor(extra).node_index for extra in output[1:]]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = get_operation_kind(function)
        call = CallArguments.from_operation(kind, args, kwargs)
        if kind == "composite":
            with self:
                return copy_without_dispatch_check(function)(*args, **call.kwargs)
        name = getattr(function, "__name__", "")
        first_tensor = args[0] if args and isinstance(args[0], Tensor) and not args[0].is_inference() else None
        version = None if first_tensor is None else first_tensor._version
        output = function(*args, **call.kwargs)
        produced_tensors = [
            leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf is not first_tensor
        ]
        if first_tensor is not None and first_tensor._version != version:
            produced_tensors.append(first_tensor)
        if produced_tensors:
            operands = [self._trace_tensor(call.get(key)) for key in call.get_operand_keys(function)] if kind else []
            # `x.to(y)` and `zeros_like(y)` use only the shape, dtype or device of y, not its values.
            sources = () if name.endswith("_like") or name.startswith("new_") else call
            sources = args[:1] if name in ("to", "type_as", "view_as", "expand_as") else sources
            node = OperationNode(name, kind, self._find_producer_nodes(sources), operands, get_tensor_shape(output))
            if kind == "einsum":
                node.equation = args[0]
            elif kind == "softmax":
                node.axis = args[1] if len(args) > 1 else call.kwargs.get("dim", call.kwargs.get("axis"))
            self.nodes.append(node)
            for tensor in produced_tensors:
                self._producer_nodes[tensor] = len(self.nodes) - 1
        return output


def get_operation_kind(function: Callable[..., Any]) -> str | None:
    return OPERATION_KINDS.get(getattr(function, "__name__", ""))


@cache
def copy_without_dispatch_check(function: FunctionType) -> FunctionType:
    """Returns a copy of a Python-level torch function that runs its body under an active `TorchFunctionMode`.

    The original dispatches back to the mode, which therefore never intercepts the operations inside it.
    `torch.overrides.redispatch_function` does the same, but torch 2.11 and earlier do not have it.
    """
    namespace = function.__globals__ | {"has_torch_function": lambda operands: False}
    return FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__)


class CallArguments(NamedTuple):
    """Holds the arguments of a call. A key is a positional index or a keyword."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @classmethod
    def from_operation(cls, kind: str | None, args: Any, kwargs: Any) -> "CallArguments":
        """Builds the arguments of a torch operation. An einsum's list of operands is unpacked."""
        if kind == "einsum" and len(args) == 2 and isinstance(args[1], list | tuple):
            args = (args[0], *args[1])
        return cls(args, kwargs or {})

    def get(self, key: int | str) -> Any:
        return self.args[key] if isinstance(key, int) else self.kwargs.get(key)

    def list_keys(self) -> list[int | str]:
        return [*range(len(self.args)), *self.kwargs]

    def replace_argument(self, key: int | str, value: Any) -> "CallArguments":
        if isinstance(key, int):
            return CallArguments((*self.args[:key], value, *self.args[key + 1 :]), self.kwargs)
        return CallArguments(self.args, {**self.kwargs, key: value})

    def get_operand_keys(self, function: Callable[..., Any]) -> list[int | str]:
        """Returns the keys of the operands of an addition, a product, a softmax or fused attention."""
        if function.__name__ == "einsum":
            return list(range(1, len(self.args)))
        first_index, names = 0, _OPERAND_NAMES.get(get_operation_kind(function) or "", ())
        if function.__name__ == "baddbmm":
            first_index, names = 1, ("batch1", "batch2")
        return [index if index < len(self.args) else name for index, name in enumerate(names, first_index)]

    def find_stream_key(self) -> int | str | None:
        """Returns the key of the residual stream: the first floating-point tensor, or else the first tensor."""
        keys: list[int | str] = [*range(len(self.args)), "hidden_states", *self.kwargs]
        tensor_keys = [key for key in keys if isinstance(self.get(key), Tensor)]
        return min(tensor_keys, key=lambda key: not self.get(key).dtype.is_floating_point, default=None)


def extract_stream(output: Any) -> Any:
    """Returns the residual stream in a module's `output`: the tensor itself, or a tuple's first element."""
    return output[0] if isinstance(output, tuple | list) and output else output


def replace_stream(output: Any, stream: Tensor) -> Any:
    return type(output)([stream, *output[1:]]) if isinstance(output, tuple | list) else stream


def is_residual_addition(
    shapes: Sequence[tuple[int, ...] | None], stream_shape: tuple[int, ...], changes_shape: bool
) -> bool:
    """Returns whether an addition of tensors with `shapes` may merge two paths of the residual stream.

    Hook points are located by counting these additions. Others must be excluded because their number varies with the
    input: a mask is added only if there is padding, and a recurrence adds once per token.
    """
    left_shape, right_shape = shapes
    if not left_shape or left_shape != right_shape or len(left_shape) > len(stream_shape):
        return False
    return changes_shape or (
        prod(left_shape) == prod(stream_shape) and (len(stream_shape) > 3 or left_shape[-1] == stream_shape[-1])
    )


def get_tensor_shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) else None


@contextmanager
def patch_attribute(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute on the instance `module` for the duration of a `with` block."""
    saved = {name: vars(module)[name]} if name in vars(module) else {}  # Accelerate sets `forward` on the instance
    try:
        vars(module)[name] = value
        yield
    finally:
        vars(module).pop(name, None)
        vars(module).update(saved)
