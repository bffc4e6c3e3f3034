"""Treats a pre-norm transformer as a graph, in which each reader of the stream gets a sum of earlier outputs.

The sources are the embedding, the heads and the MLPs. The targets are each head's q, k and v, the MLPs and the output.
A target is fed by all sources before it, so the edges are a staircase in a (target, source) matrix.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutaway.backends.precision import upcast_to_float32
from cutaway.errors import UnsupportedModelError
from cutaway.hooks.cache import Cache, compute_gradients
from cutaway.hooks.graph import CallArguments, patch_attribute
from cutaway.hooks.head_inputs import (
    HEAD_INPUT_SITES,
    BlockRunner,
    Edits,
    HeadReader,
    bind_block_runner,
    build_head_reader,
    extract_weight,
    return_constant,
)
from cutaway.hooks.network import Network
from cutaway.hooks.sites import ATTN_OUT, MLP_OUT, RESID_MID, RESID_POST, RESID_PRE, RESULT, Site, Z
from cutaway.hooks.validation import outputs_match

INPUT_NODE, OUTPUT_NODE = "input", "logits"
Activations = Mapping[str, Tensor]


def format_node(layer: int, head: int | None = None) -> str:
    return f"m{layer}" if head is None else f"a{layer}.h{head}"


@dataclass(frozen=True)
class GraphLayer:
    """One block's part of the graph.

    Attributes:
        reader: Splits the read of its heads; None without attention.
        output_weights: (head, head width, width) maps each head's z to its term of the stream.
        head_sources: The indices of its heads among the sources.
        head_targets: The indices of its heads' q, k and v among the targets.
        has_mlp: Its MLP then follows its heads, among both the sources and the targets.
        is_parallel: Its MLP reads the block's input, and not the stream after attention.
    """

    reader: HeadReader | None
    output_weights: Tensor
    head_sources: slice
    head_targets: slice
    has_mlp: bool
    is_parallel: bool


class EdgeGraph:
    """The sources and targets of `network`, and the passes that read and edit the edges between them.

    Attributes:
        sources: The name of each source, in order of computation.
        targets: The name of each target.
        source_counts: For each target, the number of sources that feed it.

    Raises:
        UnsupportedModelError: If the stream is not a sum of the heads' and MLPs' outputs. The message says where.
    """

    def __init__(self, network: Network) -> None:
        self.network, self.manager = network, network._hook_manager
        self.sources, self.targets, self.source_counts = [INPUT_NODE], list[str](), list[int]()
        self.layers: list[GraphLayer] = []
        self.final_site = f"blocks.{network.depth - 1}.{RESID_POST}"
        if any(block.stage for block in network.blocks):
            raise UnsupportedModelError("the model changes the stream between its blocks")
        with network.suspend_hooks(), self._intercept_blocks(self._analyze_block):
            network(network.example)
        self._add_targets([OUTPUT_NODE], len(self.sources))

    @property
    def output_names(self) -> list[str]:
        """The hook points to record for `subtract_outputs` and `restrict_edges`."""
        kinds = (RESID_PRE, Z, RESID_MID, MLP_OUT)
        return [*(name for name, site in self.network.sites.items() if site.kind in kinds), self.final_site]

    @contextmanager
    def _intercept_blocks(self, dispatch: Callable[[int, CallArguments], Any]) -> Iterator[None]:
        manager: Any = self.manager
        with manager.patch_blocks(), patch_attribute(manager, "dispatch_block", dispatch):
            yield

    def _add_targets(self, names: Sequence[str], source_count: int) -> None:
        self.targets += names
        self.source_counts += [source_count] * len(names)

    def _analyze_block(self, layer: int, call: CallArguments) -> Any:
        """Runs block `layer` of the example, checks that it only adds to the stream, and adds it to the graph."""
        block, recorded = self.network.blocks[layer], dict[str, Tensor]()
        run_block = bind_block_runner(self.manager.run_block, layer, call)
        kinds = [kind for kind in (RESID_PRE, Z, ATTN_OUT, MLP_OUT, RESID_POST) if kind in block.sites]
        output = run_block(dict.fromkeys(kinds, lambda value, site: recorded.update({site.kind: value.clone()})))
        stream = recorded[RESID_PRE]
        updates = sum(recorded.get(kind, 0) for kind in (ATTN_OUT, MLP_OUT))
        if not outputs_match(recorded[RESID_POST], stream + updates, stream.dtype, 1e-5):
            raise UnsupportedModelError(f"{block.path} does more than add attention and an MLP to the stream")
        reader, output_weights, first_source, first_target = None, stream[:0], len(self.sources), len(self.targets)
        if ATTN_OUT in recorded:
            if not {*HEAD_INPUT_SITES, Z} <= set(block.sites) or RESULT not in self.manager.module_sites[layer]:
                raise UnsupportedModelError(f"the attention of {block.path} cannot be split into heads")
            output_weights = self._extract_output_weights(layer, run_block, recorded)
            reader = build_head_reader(block, run_block, stream)
            heads = [format_node(layer, head) for head in range(block.head_count)]
            self._add_targets([f"{head}<{role}>" for role in "qkv" for head in heads], first_source)
            self.sources += heads
        head_sources, head_targets = slice(first_source, len(self.sources)), slice(first_target, len(self.targets))
        has_mlp, is_parallel = MLP_OUT in recorded, RESID_MID not in block.sites
        if has_mlp:
            self._add_targets([format_node(layer)], first_source if is_parallel else len(self.sources))
            self.sources.append(format_node(layer))
        self.layers.append(GraphLayer(reader, output_weights, head_sources, head_targets, has_mlp, is_parallel))
        return output

    def _extract_output_weights(self, layer: int, run_block: BlockRunner, recorded: Activations) -> Tensor:
        """Returns the output projection by head, times any scale for each channel that follows it."""
        z, outputs = recorded[Z], list[Tensor]()
        weights = extract_weight(self.manager.module_sites[layer][RESULT].module, z.shape[2], z.shape[3], z)
        generator = torch.Generator().manual_seed(0)
        probes = [torch.randn(z.shape, generator=generator).to(z) * scale for scale in (0, 1, 4)]
        for probe in probes:
            run_block({Z: partial(return_constant, probe), ATTN_OUT: lambda value, _: outputs.append(value.clone())})
        actual = upcast_to_float32(torch.stack(outputs[1:]) - outputs[0]).flatten(0, -2)
        projected = upcast_to_float32(torch.stack(probes[1:]).flatten(-2) @ weights.flatten(0, 1)).flatten(0, -2)
        scale = ((actual * projected).sum(0) / projected.square().sum(0)).nan_to_num(1.0)
        if not outputs_match(projected * scale, actual, z.dtype):
            raise UnsupportedModelError(f"{self.network.blocks[layer].path} normalizes the sum of its heads")
        return (weights * scale).to(z.dtype)

    def subtract_outputs(self, first: Activations, second: Activations) -> Tensor:
        """Returns the (source, batch, token, width) differences between the sources' outputs in two passes."""

        def subtract(layer: int, kind: str) -> Tensor:
            return first[f"blocks.{layer}.{kind}"] - second[f"blocks.{layer}.{kind}"]

        input_difference = subtract(0, RESID_PRE)
        differences = input_difference.new_empty(len(self.sources), *input_difference.shape)
        differences[0] = input_difference
        for index, layer in enumerate(self.layers):
            if layer.reader:
                differences[layer.head_sources] = project_heads(subtract(index, Z), layer.output_weights)
            if layer.has_mlp:
                differences[layer.head_sources.stop] = subtract(index, MLP_OUT)
        return differences

    def add_target_gradients(self, total: Tensor, embedding: Tensor, compute_loss: Callable[[], Tensor]) -> None:
        """Adds the gradient at each target's input to `total`, of shape (target, batch, token, width).

        Args:
            total: The sum to add to.
            embedding: Replaces the input of the first block.
            compute_loss: Runs the model with gradients, and returns a scalar.
        """
        caches, projections = [Cache(grad=True) for _ in self.layers], list[list[Tensor]]()

        def record_block(index: int, call: CallArguments) -> Any:
            reader, block = self.layers[index].reader, self.network.blocks[index]
            kinds = [RESID_PRE, RESID_MID, RESID_POST, *(HEAD_INPUT_SITES if reader else ())]
            call = call if index else call.replace_argument(call.find_stream_key() or 0, embedding)
            with ExitStack() as stack:
                projections.append(stack.enter_context(reader.record_projections()) if reader else [])
                recorders: Edits = {kind: caches[index].store_activation for kind in kinds if kind in block.sites}
                return bind_block_runner(self.manager.run_block, index, call)(recorders)

        with self._intercept_blocks(record_block):
            gradients_by_layer = compute_gradients(compute_loss(), caches, retain_graph=True)
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            values, gradients = (
                {name.removeprefix(f"blocks.{index}."): tensor for name, tensor in tensors.items()}
                for tensors in (cache, gradients_by_layer[index])
            )
            # The gradient at the MLP's input is what the stream's gradient gains across the MLP.
            at_mlp = gradients[RESID_PRE if layer.is_parallel else RESID_MID] - gradients[RESID_POST]
            if layer.reader:
                at_heads = layer.reader.compute_gradients(
                    values[RESID_PRE],
                    projections[index],
                    *([tensors[kind] for kind in HEAD_INPUT_SITES] for tensors in (values, gradients)),
                )
                total[layer.head_targets] += at_heads.to(total.device)
                at_mlp = at_mlp - at_heads.sum(0) if layer.is_parallel else at_mlp
            if layer.has_mlp:
                total[layer.head_targets.stop] += at_mlp.to(total.device)
        total[-1] += gradients[RESID_POST].to(total.device)

    def multiply_edges(self, gradients: Tensor, differences: Tensor) -> Tensor:
        """Returns the (target, source) inner products along the edges, and 0 elsewhere."""
        products = gradients.new_zeros(len(self.targets), len(self.sources))
        gradients, differences = gradients.flatten(1), differences.flatten(1).to(gradients.dtype)
        for count in set(self.source_counts):
            targets = slice(first := self.source_counts.index(count), first + self.source_counts.count(count))
            products[targets, :count] = gradients[targets] @ differences[:count].T
        return products

    @contextmanager
    def restrict_edges(self, masks: Tensor, corrupted: Activations, input_difference: Tensor) -> Iterator[None]:
        """Makes every edge outside a circuit carry its corrupted value, in a pass on the tiled corrupted inputs.

        Args:
            masks: (circuit, target, source) 1 for an edge in the circuit, and 0 for the others.
            corrupted: The activations at `output_names` on the corrupted inputs.
            input_difference: The clean input of the first block, minus the corrupted one.
        """
        circuit_count, shape = len(masks), input_difference.shape
        differences = input_difference.new_empty(circuit_count, len(self.sources), *shape)
        differences[:, 0], masks = input_difference, masks.to(input_difference)

        def read_streams(targets: slice, name: str) -> Tensor:
            """Returns the (target, circuit x batch, token, width) inputs of `targets`, which read the stream `name`."""
            count, stream = self.source_counts[targets.start], corrupted[name]
            streams = torch.baddbmm(
                stream.flatten().to(masks.device), masks[:, targets, :count], differences[:, :count].flatten(2)
            )
            return streams.transpose(0, 1).reshape(streams.shape[1], -1, *shape[1:]).to(stream.device)

        def read_stream(target: int, _: Tensor, site: Site) -> Tensor:
            return read_streams(slice(target, target + 1), site.name)[0]

        def write_outputs(value: Tensor, site: Site) -> None:
            layer = self.layers[site.layer or 0]
            difference = value.unflatten(0, (circuit_count, -1)) - corrupted[site.name]
            if site.kind == MLP_OUT:
                differences[:, layer.head_sources.stop] = difference
            else:
                by_head = project_heads(difference.flatten(0, 1), layer.output_weights)
                differences[:, layer.head_sources] = by_head.unflatten(1, (circuit_count, -1)).transpose(0, 1)

        def run_block(index: int, call: CallArguments) -> Any:
            layer, edits = self.layers[index], Edits()
            if layer.has_mlp:
                edits[RESID_PRE if layer.is_parallel else RESID_MID] = partial(read_stream, layer.head_targets.stop)
            if index == len(self.layers) - 1:
                edits[RESID_POST] = partial(read_stream, len(self.targets) - 1)
            name = f"blocks.{index}.{RESID_PRE}"
            call = call.replace_argument(call.find_stream_key() or 0, corrupted[name].repeat(circuit_count, 1, 1))
            run_call = bind_block_runner(self.manager.run_block, index, call)
            if not layer.reader:
                return run_call(edits)
            streams = read_streams(layer.head_targets, name)
            return layer.reader.run_block(run_call, streams, edits)

        # As hooks, and not as edits, the writers see the outputs after any hooks of the caller.
        writers = {name: write_outputs for name in self.output_names if self.network.sites[name].kind in (Z, MLP_OUT)}
        with self.network.hooks(writers), self._intercept_blocks(run_block):
            yield


def project_heads(z: Tensor, output_weights: Tensor) -> Tensor:
    """Returns each head's (head, batch, token, width) term of the stream."""
    return torch.bmm(z.flatten(0, 1).transpose(0, 1), output_weights).unflatten(1, z.shape[:2])
