"""Locates and runs the hook points that lie at a module's boundary instead of at a traced operation.

These are `hook_embed`, `mlp.hook_pre`, and `attn.hook_result`, which the model itself never computes.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from cutaway.hooks.blocks import Block
from cutaway.hooks.conventions import has_weights
from cutaway.hooks.graph import (
    COPY_OPERATIONS,
    CallArguments,
    ModuleCall,
    TracedGraph,
    extract_stream,
    replace_stream,
)
from cutaway.hooks.interceptor import disable_interception
from cutaway.hooks.manager import Hook, HookManager
from cutaway.hooks.sites import EMBED, NEURON_INPUTS, RESID_PRE, RESULT, BlockDataflow, Site, Z

ACTIVATION_FUNCTIONS = frozenset(
    {"gelu", "relu", "relu6", "leaky_relu", "prelu", "silu", "mish", "elu", "selu", "hardswish", "softplus"}
    | {"sigmoid", "tanh", "erf"}
)
LAYOUT_OPERATIONS = frozenset({*COPY_OPERATIONS, "transpose", "permute", "cat", "split", "stack", "dropout"})


@dataclass(frozen=True)
class ModuleLocator:
    """Identifies the output, or the first argument, of a module that a block calls once."""

    module: nn.Module
    is_sequence_first: bool
    is_input: bool = False

    def to_standard_axes(self, value: Tensor, batch_size: int) -> Tensor:
        """Returns `value` as (batch, token, width)."""
        if self.is_sequence_first:
            return value.reshape(-1, batch_size, value.shape[-1]).transpose(0, 1)
        return value.reshape(batch_size, -1, value.shape[-1])

    @contextmanager
    def attach(self, edit: Callable[[Tensor], Tensor], batch_size: int) -> Iterator[None]:
        """Replaces the located tensor with `edit(tensor)`, which takes and returns (batch, token, width)."""

        def run_edit(value: Tensor) -> Tensor:
            with disable_interception():
                edited = edit(self.to_standard_axes(value, batch_size))
                return (edited.transpose(0, 1) if self.is_sequence_first else edited).reshape(value.shape)

        with (
            self.module.register_forward_pre_hook(lambda _, args: (run_edit(args[0]), *args[1:]))
            if self.is_input
            else self.module.register_forward_hook(
                lambda _, __, output: replace_stream(output, run_edit(extract_stream(output)))
            )
        ):
            yield


def locate_module_sites(graph: TracedGraph, call: ModuleCall, block: Block) -> dict[str, ModuleLocator]:
    """Returns the locators of those of `attn.hook_result` and `mlp.hook_pre` that the block has."""
    call_counts = Counter(inner.module for inner in call.list_descendants())
    calls = [inner for inner in reversed(call.list_descendants()) if call_counts[inner.module] == 1]  # outermost first

    def build_locator(inner: ModuleCall, is_input: bool = False) -> ModuleLocator:
        sizes, (batch_size, token_count) = (inner.output.shape or ())[:-1], block.input_shape[:2]
        is_ambiguous = len(sizes) != 2 or batch_size == token_count
        is_swapped = block.is_sequence_first if is_ambiguous else sizes == (token_count, batch_size)
        return ModuleLocator(inner.module, is_swapped, is_input)

    locators = {}
    if Z in block.site_locators and (projection := find_output_projection(graph, call, calls)):
        locators[RESULT] = build_locator(projection)
    if block.neuron_count and (source := find_neuron_inputs(graph, call, calls, block)):
        locators[NEURON_INPUTS] = build_locator(*source)
    return locators


def is_linear_call(graph: TracedGraph, call: ModuleCall) -> bool:
    """Returns whether `call` only multiplies its one argument by weights, and adds biases."""
    return (
        has_weights(graph, call)
        and len(call.argument_nodes) == 1
        and not any(
            node.name.rstrip("_") in ACTIVATION_FUNCTIONS or "norm" in node.name or "sqrt" in node.name
            for node in graph.nodes[call.start_index : call.end_index]
        )
    )


def find_output_projection(graph: TracedGraph, call: ModuleCall, calls: Sequence[ModuleCall]) -> ModuleCall | None:
    """Returns the one of `calls` that maps the concatenated heads to the stream's width."""
    dataflow = BlockDataflow(graph, call)
    operations = {locators[Z][:2] for locators in dataflow.attention_sites[0]}
    head_nodes = [
        index for index, ordinal in dataflow.ordinals.items() if (graph.nodes[index].kind, ordinal) in operations
    ]
    copies = set(head_nodes)
    for index in range(min(head_nodes), call.end_index):
        if graph.nodes[index].name in LAYOUT_OPERATIONS and copies.intersection(graph.nodes[index].parent_indices):
            copies.add(index)
    head_element_count = sum(prod(graph.nodes[index].output_shape or ()) for index in head_nodes)
    for inner in calls:
        if isinstance(inner.module, nn.MultiheadAttention):  # it reads the weights of `out_proj`, and never calls it
            is_projection = inner.start_index <= min(head_nodes) < inner.end_index
        else:
            takes_all_heads = inner.input.node_index in copies and prod(inner.input.shape or ()) == head_element_count
            is_projection = takes_all_heads and is_linear_call(graph, inner)
        if is_projection and prod(inner.output.shape or ()) == prod(dataflow.stream_shape):
            return inner
    return None


def find_neuron_inputs(
    graph: TracedGraph, call: ModuleCall, calls: Sequence[ModuleCall], block: Block
) -> tuple[ModuleCall, bool] | None:
    """Returns the one of `calls` at which the MLP's pre-activations are, and whether they are its input.

    That is the activation module, or else the projection that feeds the activation function.
    """
    neurons = next(inner.input for inner in call.list_descendants() if inner.module is block.down_projection)
    activations = [
        node
        for node in graph.list_ancestors(neurons.node_index, call.start_index)
        if node.name.rstrip("_") in ACTIVATION_FUNCTIONS and node.output_shape == neurons.shape
    ]
    calls = [inner for inner in calls if inner.output.shape == neurons.shape]
    for inner in calls:
        nodes = graph.nodes[inner.start_index : inner.end_index]
        is_elementwise = inner.input.shape == neurons.shape and not has_weights(graph, inner)
        if activations and is_elementwise and any(node is activations[-1] for node in nodes):
            return inner, True
    projections = [inner for inner in calls if is_linear_call(graph, inner)]
    read_nodes = {graph.skip_casts(index) for node in activations for index in node.parent_indices}
    for inner in projections:
        if len(projections) == 1 or graph.skip_casts(inner.output.node_index) in read_nodes:
            return inner, False
    return None


def find_token_embedding(graph: TracedGraph, stem_calls: Sequence[ModuleCall], block: Block) -> ModuleLocator | None:
    """Returns the output of the embedding table that looks up the model's inputs before `block`, the first block."""
    if all(tensor.is_floating_point() for tensor in tree_leaves(graph.inputs)):
        return None
    call_counts, sizes = Counter(call.module for call in graph.root.list_descendants()), block.input_shape[:-1]
    for call in stem_calls:
        output_sizes = (call.output.shape or ())[:-1]
        if (
            isinstance(call.module, nn.Embedding)
            and call_counts[call.module] == 1
            and output_sizes in (sizes, sizes[::-1])
        ):
            # Position ids come from other operations. The inputs are at most reshaped or transposed.
            names = {node.name for node in graph.list_ancestors(call.input.node_index)}
            if names <= LAYOUT_OPERATIONS | {"input", "__get__", "t", "long"}:
                return ModuleLocator(call.module, output_sizes != sizes)
    return None


def compute_head_results(projection: nn.Module, z: Tensor) -> Tensor:
    """Returns each head's term of the output projection, without the bias, as (batch, token, head, width)."""
    if isinstance(projection, nn.MultiheadAttention):
        projection = projection.out_proj
    is_conv1d = type(projection).__name__ == "Conv1D"  # GPT-2's, whose weight is (in, out)
    if (is_conv1d or type(projection).forward is nn.Linear.forward) and "forward" not in vars(projection):
        weight: Any = projection.weight
        return torch.einsum("bthc,hcw->bthw", z, (weight if is_conv1d else weight.T).unflatten(0, z.shape[2:]))
    # An adapter or a quantized layer has no plain weight matrix, so it runs on each head alone, and on zeros.
    head_count = z.shape[2]
    masks = torch.eye(head_count + 1, head_count, dtype=z.dtype, device=z.device)[:, :, None]
    outputs = projection.forward((z[:, :, None] * masks).flatten(3).flatten(1, 2)).unflatten(1, (-1, head_count + 1))
    return outputs[:, :, :-1] - outputs[:, :, -1:]


class ProjectionHookManager(HookManager):
    """Adds the hook points of this module to those that `HookManager` runs.

    Attributes:
        module_sites: By layer, the locators of `attn.hook_result` and `mlp.hook_pre`.
        token_embedding: The locator of `hook_embed`. If None, `hook_embed` is the input of the first block.
    """

    module_sites: Sequence[dict[str, ModuleLocator]] = ()
    token_embedding: ModuleLocator | None = None

    @contextmanager
    def register_hooks(self, hooks: Sequence[Hook]) -> Iterator[None]:
        embedding_hooks = [hook for hook in hooks if hook.site.kind == EMBED and hook.site.layer is None]
        with super().register_hooks([hook for hook in hooks if hook not in embedding_hooks]), ExitStack() as stack:
            for hook in embedding_hooks:
                assert self.token_embedding
                self.hooks.append(hook)
                stack.callback(self.hooks.remove, hook)
                run_hook = partial(self._run_embedding_hook, hook, self.token_embedding.is_sequence_first)
                stack.enter_context(self.token_embedding.module.register_forward_hook(run_hook))
            yield

    def _run_embedding_hook(
        self, hook: Hook, is_sequence_first: bool, module: nn.Module, args: Any, output: Any
    ) -> Any:
        if hook not in self.hooks:
            return None
        return hook(output.transpose(0, 1)).transpose(0, 1) if is_sequence_first else hook(output)

    def run_block(self, layer: int, call: CallArguments, edits: Sequence[Hook] = ()) -> Any:
        hooks = [*edits, *(hook for hook in self.hooks if hook.site.layer == layer)]
        kinds = {hook.site.kind for hook in hooks} & {EMBED, RESULT, NEURON_INPUTS}
        if not kinds:
            return super().run_block(layer, call, edits)

        def run_hooks(kind: str, value: Tensor) -> Tensor:
            for hook in hooks:
                value = hook(value) if hook.site.kind == kind else value
            return value

        def edit_results(output: Tensor) -> Tensor:
            results = compute_head_results(locators[RESULT].module, head_outputs.pop())
            return output + (run_hooks(RESULT, results.clone()) - results).sum(2)

        locators, head_outputs = self.module_sites[layer], list[Tensor]()
        batch_size = len(call.get(call.find_stream_key() or 0))
        with ExitStack() as stack:
            if EMBED in kinds:
                edits = [Hook(Site(EMBED, layer, RESID_PRE), lambda value, _: run_hooks(EMBED, value)), *edits]
            if NEURON_INPUTS in kinds:
                stack.enter_context(locators[NEURON_INPUTS].attach(partial(run_hooks, NEURON_INPUTS), batch_size))
            if RESULT in kinds:
                reader = Hook(Site(Z, layer, Z), lambda z, _: head_outputs.append(z))  # runs after any edit of z
                stack.enter_context(self.register_hooks([reader]))
                stack.enter_context(locators[RESULT].attach(edit_results, batch_size))
            return super().run_block(layer, call, edits)
