"""Defines the hook points (sites) of a block, and locates them by analyzing the block's traced dataflow."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from cutaway.hooks.einsum import Einsum
from cutaway.hooks.graph import ModuleCall, TracedGraph, TracedTensor, is_residual_addition

RESID_PRE, RESID_MID, RESID_POST = "hook_resid_pre", "hook_resid_mid", "hook_resid_post"
ATTN_OUT, MLP_OUT, BRANCH_OUT, NEURONS = "hook_attn_out", "hook_mlp_out", "hook_branch_out", "mlp.hook_post"
SHORTCUT_OUT = "hook_shortcut_out"
EMBED, RESULT, NEURON_INPUTS = "hook_embed", "attn.hook_result", "mlp.hook_pre"
Q, K, V, Z = "attn.hook_q", "attn.hook_k", "attn.hook_v", "attn.hook_z"
SCORES, PATTERN = "attn.hook_attn_scores", "attn.hook_pattern"
ATTENTION_SITES = (Q, K, V, SCORES, PATTERN, Z)
OUTPUT_OPERAND = -1
HEAVY_OPERATION_KINDS = ("weights", "matmul", "einsum", "fused", "softmax")


class Site(NamedTuple):
    """Identifies the hook point at which a callback runs.

    Attributes:
        name: The full name, such as "blocks.3.attn.hook_pattern", or a module path.
        layer: The block index, such as 3, or None for a module path or the token embedding.
        kind: The name within the block, such as "attn.hook_pattern", or "output" for a module path.
    """

    name: str
    layer: int | None
    kind: str


class OperandLocator(NamedTuple):
    """Identifies an operand, or with `OUTPUT_OPERAND` the output, of a block's `ordinal`-th operation of `kind`.

    For an attention hook point, `axes` permutes the tensor to (batch, head, row, column), if it is in another order.
    """

    kind: str
    ordinal: int
    operand_index: int
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class TensorLineage:
    """Describes how a tensor derives from its block's input."""

    has_identity_path: bool  # a path from the block's input has no operation in HEAVY_OPERATION_KINDS
    branch_nodes: frozenset[int]  # the operations of those kinds since the last merge with such a path


class BlockDataflow:
    """Analyzes the dataflow of one module call. Operations are identified by their index in `nodes`."""

    def __init__(self, graph: TracedGraph, call: ModuleCall) -> None:
        self.graph, self.call, self.stream_shape = graph, call, call.input.shape or ()
        self.nodes = nodes = graph.nodes
        self.lineages: dict[int | None, TensorLineage] = {call.input.node_index: TensorLineage(True, frozenset())}
        # Also track a second stream that is computed outside the block, such as an embedding that feeds q and k.
        for tensor in (child.input for child in call.list_descendants()):
            if (
                tensor.node_index is not None
                and tensor.node_index < call.start_index
                and tensor.shape == self.stream_shape
            ):
                self.lineages.setdefault(tensor.node_index, TensorLineage(False, frozenset()))
        self.ordinals: dict[int, int] = {}
        kind_counts: Counter[str | None] = Counter()
        for node_index in range(call.start_index, call.end_index):
            node = nodes[node_index]
            shapes = [tensor.shape for tensor in node.operands]
            if node.kind != "add" or is_residual_addition(
                shapes, self.stream_shape, self.stream_shape != call.output.shape
            ):
                self.ordinals[node_index] = kind_counts[node.kind]
                kind_counts[node.kind] += 1
            if parents := [self.lineages[parent] for parent in node.parent_indices if parent in self.lineages]:
                has_identity_path = node.kind not in HEAVY_OPERATION_KINDS and any(
                    parent.has_identity_path for parent in parents
                )
                heavy_nodes = {node_index} if node.kind in HEAVY_OPERATION_KINDS else set()
                branch_nodes = (
                    frozenset()
                    if has_identity_path
                    else frozenset(heavy_nodes.union(*(parent.branch_nodes for parent in parents)))
                )
                self.lineages[node_index] = TensorLineage(has_identity_path, branch_nodes)
        self.addition_count = kind_counts["add"]
        output_size = prod(call.output.shape or (0,))
        self.merge_nodes = [
            node_index
            for node_index in self.find_nodes_of_kind("add")
            if self.depends_on_input(node_index)
            and prod(nodes[node_index].operands[0].shape or ()) == output_size
            and self.get_operand_lineages(node_index)[0].branch_nodes
            != self.get_operand_lineages(node_index)[1].branch_nodes
        ]

    def find_nodes_of_kind(self, kind: str) -> list[int]:
        return [index for index in self.ordinals if self.nodes[index].kind == kind and index in self.lineages]

    def depends_on_input(self, node_index: int) -> bool:
        """Returns whether every operand of the operation derives from the block's input."""
        return all(
            operand.node_index is not None and operand.node_index in self.lineages
            for operand in self.nodes[node_index].operands
        )

    def get_operand_lineages(self, node_index: int) -> list[TensorLineage]:
        return [self.lineages[operand.node_index] for operand in self.nodes[node_index].operands]

    def get_branch_nodes(self, tensor: TracedTensor) -> frozenset[int]:
        return self.lineages[tensor.node_index].branch_nodes if tensor.node_index in self.lineages else frozenset()

    def build_locator(self, node_index: int, operand_index: int, axes: tuple[int, ...] = ()) -> OperandLocator:
        return OperandLocator(self.nodes[node_index].kind or "", self.ordinals[node_index], operand_index, axes)

    def find_attention_nodes(self) -> list[int]:
        """Returns the operations that compute attention patterns.

        A mixture-of-experts router's softmax is excluded, because no product of two activations precedes it.
        """
        softmax_nodes = [
            index
            for index in self.find_nodes_of_kind("softmax")
            if self.find_score_products(index)
            or (
                len(self.nodes[index].operands[0].shape or ()) > 3
                and any(self.nodes[upstream].kind == "einsum" for upstream in self.lineages[index].branch_nodes)
            )
        ]
        return self.find_nodes_of_kind("fused") + softmax_nodes

    def find_score_products(self, node_index: int) -> list[int]:
        """Returns the products of two activations that precede the operation in its branch."""
        return [index for index in sorted(self.lineages[node_index].branch_nodes) if self.is_activation_product(index)]

    def is_activation_product(self, node_index: int) -> bool:
        node = self.nodes[node_index]
        return node.kind in ("matmul", "einsum") and len(node.operands) == 2 and self.depends_on_input(node_index)

    @cached_property
    def attention_sites(self) -> tuple[list[dict[str, OperandLocator]], int]:
        """The hook points of each attention operation, and the block's head count.

        There are none unless the block has one attention operation, or one for each head in parallel, from all of its
        tokens to all of them.
        """
        attention_nodes = self.find_attention_nodes() if len(self.stream_shape) == 3 else []
        located = [self.locate_attention_sites(node_index) for node_index in attention_nodes]
        if len(located) == 1 and located[0][1]:
            return [located[0][0]], located[0][1]
        are_parallel_heads = all(
            head_count == 1
            and locators.keys() == located[0][0].keys()
            and self.nodes[node_index].operands[-1].shape == self.nodes[attention_nodes[0]].operands[-1].shape
            and self.lineages[node_index].branch_nodes.intersection(attention_nodes) == {node_index}
            # A merge with the stream would hide that one attention reads the output of another.
            and not any(
                attention_nodes[0] < merge < node_index and self.lineages[merge].has_identity_path
                for merge in self.merge_nodes
            )
            for node_index, (locators, head_count) in zip(attention_nodes, located, strict=True)
        )
        return ([locators for locators, _ in located], len(located)) if are_parallel_heads else ([], 0)

    def locate_attention_sites(self, node_index: int) -> tuple[dict[str, OperandLocator], int]:
        """Returns the hook points and the head count of one attention operation, or `({}, 0)`."""
        (batch_size, token_count, _), node = self.stream_shape, self.nodes[node_index]
        shapes = [operand.shape or () for operand in node.operands]
        if node.kind == "fused":
            if not all(
                shape[-2] == token_count and (len(shape) == 3 or (len(shape) == 4 and shape[0] == batch_size))
                for shape in shapes
            ):
                return {}, 0
            locator = self.build_locator(node_index, OUTPUT_OPERAND)
            return dict.fromkeys(ATTENTION_SITES, locator), prod(shapes[0][:-2]) // batch_size
        value_locators, score_locators = self.locate_value_sites(node_index), self.locate_score_sites(node_index)
        axes = (value_locators.get(PATTERN) or OperandLocator("", 0, 0)).axes
        axes = score_locators[SCORES].axes if SCORES in score_locators else axes
        axes = axes if len(axes) == len(shapes[0]) else tuple(range(len(shapes[0])))
        *leading_sizes, query_count, key_count = (shapes[0][axis] for axis in axes)
        if (
            (-1 if node.axis is None else node.axis) % len(axes) != axes[-1]
            or query_count != token_count
            or key_count not in (token_count, token_count + bool(value_locators))
            or not (len(leading_sizes) == 1 or leading_sizes[:1] == [batch_size])
        ):
            return {}, 0
        # At the value product's operand, the pattern has no attention sink column, so that locator takes precedence.
        locators = {PATTERN: self.build_locator(node_index, OUTPUT_OPERAND, axes)} | value_locators
        locators |= score_locators if V in value_locators else {}
        return locators | {SCORES: self.build_locator(node_index, 0, axes)}, prod(leading_sizes) // batch_size

    def locate_value_sites(self, softmax_index: int) -> dict[str, OperandLocator]:
        """Returns the hook points at the product of the softmax's output and the values: pattern, v and z."""
        for index in filter(self.is_activation_product, self.ordinals):
            node = self.nodes[index]
            is_pattern = [softmax_index in self.get_branch_nodes(operand) for operand in node.operands]
            if node.kind == "einsum" and any(is_pattern):
                pattern, value = is_pattern.index(True), 1 - is_pattern.index(True)
                axes = self.parse_einsum(index).order_value_axes(pattern, self.stream_shape[1])
                operands = {PATTERN: pattern, V: value, Z: OUTPUT_OPERAND}
                return {
                    site: self.build_locator(index, operands[site], order)
                    for site, order in zip(operands, axes, strict=False)
                    if order
                }
            if is_pattern[0]:
                is_square = (node.operands[0].shape or ())[-2:] == self.stream_shape[1:2] * 2
                operands = {PATTERN: 0, V: 1, Z: OUTPUT_OPERAND} if is_square else {}
                return {site: self.build_locator(index, operand) for site, operand in operands.items()}
        return {}

    def locate_score_sites(self, softmax_index: int) -> dict[str, OperandLocator]:
        """Returns the hook points at the product of queries and keys, if there is exactly one such product."""
        if len(products := self.find_score_products(softmax_index)) != 1:
            return {}
        index, softmax = products[0], self.nodes[softmax_index]
        if self.nodes[index].kind == "matmul":
            rank = len(self.nodes[index].operands[1].shape or ())
            key_axes = (*range(rank - 2), rank - 1, rank - 2)
            return {Q: self.build_locator(index, 0), K: self.build_locator(index, 1, key_axes)}
        is_permuted = any(
            node.name in ("transpose", "permute", "movedim", "swapaxes", "__get__")
            for node_index, node in enumerate(self.nodes[index:softmax_index], index)
            if node_index in self.lineages and index in self.lineages[node_index].branch_nodes
        )
        if is_permuted or self.nodes[index].output_shape != softmax.operands[0].shape:
            return {}
        query, axes = self.parse_einsum(index).order_score_axes(softmax.axis or 0, self.stream_shape[1])
        operands = {SCORES: OUTPUT_OPERAND, Q: query, K: 1 - query}
        return {
            site: self.build_locator(index, operands[site], order)
            for site, order in zip(operands, axes, strict=False)
            if order
        }

    def parse_einsum(self, node_index: int) -> Einsum:
        node = self.nodes[node_index]

        def find_doubled_shapes() -> list[tuple[int, ...]]:
            ordinal = sum(earlier.kind == "einsum" for earlier in self.nodes[:node_index])
            nodes = [other for other in (self.graph.doubled or self.graph).nodes if other.kind == "einsum"]
            return [operand.shape or () for operand in nodes[ordinal].operands]

        shapes = [operand.shape or () for operand in node.operands]
        return Einsum(node.equation, shapes, self.stream_shape[0], find_doubled_shapes)

    def locate_branch_sites(self) -> dict[str, OperandLocator]:
        """Returns the hook points at which attention, the MLP or a convolutional branch adds to the residual stream."""
        attention_nodes, locators = set(self.find_attention_nodes()), {}
        if len(self.merge_nodes) == 1 and not attention_nodes:
            first_length, second_length = (
                len(lineage.branch_nodes) for lineage in self.get_operand_lineages(self.merge_nodes[0])
            )
            locators[BRANCH_OUT] = self.build_locator(self.merge_nodes[0], int(second_length > first_length))
            locators[SHORTCUT_OUT] = self.build_locator(self.merge_nodes[0], int(second_length <= first_length))
            if len(self.stream_shape) != 3:
                return locators
        residual_merges = []
        for node_index in self.merge_nodes:
            for operand_index, lineage in enumerate(self.get_operand_lineages(node_index)):
                if lineage.branch_nodes & attention_nodes:
                    if len(self.attention_sites[0]) > 1 and not attention_nodes <= lineage.branch_nodes:
                        continue  # a partial sum of the heads' outputs
                    locators.setdefault(ATTN_OUT, self.build_locator(node_index, operand_index))
                    if self.lineages[node_index].has_identity_path and node_index != self.merge_nodes[-1]:
                        locators.setdefault(RESID_MID, self.build_locator(node_index, OUTPUT_OPERAND))
                elif lineage.branch_nodes:
                    locators[MLP_OUT] = self.build_locator(node_index, operand_index)
                    residual_merges += [node_index] * self.lineages[node_index].has_identity_path
        if len(residual_merges) > 1 and not attention_nodes:  # a token mixer or state-space layer replaces attention
            node_index = residual_merges[0]
            locators[ATTN_OUT] = self.build_locator(
                node_index, int(self.get_operand_lineages(node_index)[0].has_identity_path)
            )
            locators[RESID_MID] = self.build_locator(node_index, OUTPUT_OPERAND)
        return locators

    def find_down_projection(self, mlp_output: OperandLocator) -> ModuleCall | None:
        """Returns the call that projects the MLP neurons to the residual stream, or None for a mixture of experts."""
        if len(self.stream_shape) != 3 or any(
            node.name == "topk" for node in self.nodes[self.call.start_index : self.call.end_index]
        ):
            return None
        attention_nodes = set(self.find_attention_nodes())
        merge_index = next(index for index in self.merge_nodes if self.ordinals[index] == mlp_output.ordinal)
        mlp_nodes = self.get_operand_lineages(merge_index)[mlp_output.operand_index].branch_nodes
        candidates = [
            call
            for call in self.call.list_descendants()
            if (branch_nodes := self.get_branch_nodes(call.input))
            and branch_nodes <= mlp_nodes - attention_nodes
            and prod(call.output.shape or ()) == prod(self.stream_shape)
            and prod((call.input.shape or ())[:-1]) == prod(self.stream_shape[:-1])
            and any(weight.ndim > 1 for weight in call.module.parameters())
        ]
        # On a tie, the call that returns last is the outermost one, which includes any adapter.
        return max(reversed(candidates), key=lambda call: (call.input.shape or (0,))[-1], default=None)

    def has_identity_shortcut(self) -> bool:
        """Returns whether deleting the block yields its input, rather than a projected or rectified copy of it."""
        if self.stream_shape != self.call.output.shape:
            return False
        if len(self.merge_nodes) != 1 or self.find_attention_nodes():
            return True
        merge_index = self.merge_nodes[0]
        trailing_operations = {node.name.rstrip("_") for node in self.nodes[merge_index + 1 : self.call.end_index]}
        identity_operations = {"contiguous", "view", "reshape"} | (
            {"relu"} if self.call.is_input_nonnegative else set()
        )
        return (
            any(operand.node_index == self.call.input.node_index for operand in self.nodes[merge_index].operands)
            and trailing_operations <= identity_operations
        )
