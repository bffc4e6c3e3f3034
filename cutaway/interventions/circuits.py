"""Scores the edges of a model by attribution patching, and runs circuits in which all other edges are corrupted."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cutaway.backends.devices import get_device_tuning_parameters
from cutaway.backends.memory import MemoryBudget
from cutaway.backends.precision import to_float64, upcast_to_float32
from cutaway.data.pairs import PairBatch
from cutaway.errors import UnsupportedModelError
from cutaway.evaluation.paired_runs import PairRunner
from cutaway.hooks.edges import INPUT_NODE, OUTPUT_NODE, Activations, EdgeGraph, format_node
from cutaway.hooks.head_inputs import return_constant
from cutaway.hooks.manager import freeze_parameters
from cutaway.hooks.prefix import PrefixCache
from cutaway.hooks.sites import ATTN_OUT, BRANCH_OUT, MLP_OUT, RESID_PRE, Site, Z
from cutaway.hooks.stacking import tile_inputs
from cutaway.hooks.sweep import ScaledMemoryEstimator
from cutaway.hooks.validation import outputs_match

EMBEDDING_SITE = f"blocks.0.{RESID_PRE}"
STREAM_NODE = "residual"  # the one target of a circuit of heads and MLPs


@dataclass(frozen=True)
class PairedActivations:
    """The scores and activations of one batch, on its clean and on its corrupted inputs."""

    clean_scores: Tensor
    corrupted_scores: Tensor
    clean: Activations
    corrupted: Activations

    def interpolate_embedding(self, weight: float) -> Tensor:
        """Returns the first block's input, from the corrupted one at `weight` 0 to the clean one at 1."""
        return self.corrupted[EMBEDDING_SITE].lerp(self.clean[EMBEDDING_SITE], weight)


class CircuitModel(ABC):
    """A model as a list of edges.

    Attributes:
        sources: The name of each edge's source.
        targets: The name of each edge's target.
        recorded_names: The hook points that are recorded on both inputs.
        stream_count: The number of tensors of the stream's shape that one circuit holds.
    """

    sources: np.ndarray
    targets: np.ndarray
    recorded_names: Sequence[str]
    stream_count: int

    def __init__(self, runner: PairRunner) -> None:
        self.runner, self.model, self.budget = runner, runner.model, MemoryBudget(runner.model.device)

    @contextmanager
    def record_pair(self, batch: PairBatch) -> Iterator[PairedActivations]:
        """Runs both inputs. Inside the `with` block, passes skip the tokens before the first difference."""
        runner, prefix = self.runner, PrefixCache(self.model)
        corrupted_scores, corrupted = runner.record_pass(batch.corrupted, batch, self.recorded_names, prefix)
        start = prefix.clamp_start(int(runner.first_changed_tokens[batch.index].min()))
        suffixes = {name: corrupted.pop(name)[:, start:].contiguous() for name in list(corrupted)}
        with prefix.skip_tokens(start):
            clean_scores, clean = runner.record_pass(batch.inputs, batch, self.recorded_names)
            yield PairedActivations(clean_scores, corrupted_scores, clean, suffixes)

    def score_edges(
        self, batch: PairBatch, weights_by_method: Mapping[str, Sequence[float]]
    ) -> tuple[PairedActivations, dict[str, Tensor]]:
        """Returns each edge's (clean - corrupted) . gradient, summed over the pairs, for each method.

        A method averages the gradient over the embeddings at its weights; see `interpolate_embedding`.
        """
        batch = self.runner.add_feature_directions(batch)

        def compute_loss() -> Tensor:
            return self.runner.score_inputs(batch.inputs, batch, grad=True).sum()

        with self.record_pair(batch) as pair, freeze_parameters(self.model.module), torch.enable_grad():
            sums = self._attribute(pair, compute_loss, list(weights_by_method.values()))
            return pair, {
                method: to_float64(total) / len(weights)
                for (method, weights), total in zip(weights_by_method.items(), sums, strict=True)
            }

    def score_circuits(self, batch: PairBatch, masks: Tensor) -> tuple[PairedActivations, Tensor]:
        """Returns the (circuit, batch) scores of the circuits whose edges the (circuit, edge) `masks` select."""
        estimator, batch = self.model.memory_estimator, self.runner.add_feature_directions(batch)
        circuit_bytes = ScaledMemoryEstimator(estimator, self.stream_count).estimate_bytes(batch.inputs)
        with self.record_pair(batch) as pair, self.runner.defer_unembedding():

            def score_stack(indices: range) -> Tensor:
                return self.runner.score_output(
                    self._run_stack(batch, pair, masks[indices.start : indices.stop]), batch
                )

            max_elements = get_device_tuning_parameters(self.model.device).max_circuit_elements
            max_size = max(max_elements // (self.stream_count * pair.clean[EMBEDDING_SITE].numel()), 1)
            stacks = self.budget.map_chunks_within_budget(
                score_stack, range(len(masks)), circuit_bytes, max_size if self.model._can_stack else 1
            )
            return pair, torch.cat(list(stacks))

    def prune_edges(self, is_selected: np.ndarray) -> np.ndarray:
        """Returns the mask `is_selected` without the edges that cannot change the output."""
        return is_selected

    @abstractmethod
    def _attribute(
        self, pair: PairedActivations, compute_loss: Callable[[], Tensor], weight_lists: Sequence[Sequence[float]]
    ) -> Iterator[Tensor]:
        """Yields, for each list of weights, the (edge,) scores summed over its weights and over the pairs."""

    @abstractmethod
    def _run_stack(self, batch: PairBatch, pair: PairedActivations, masks: Tensor) -> Tensor:
        """Returns the model's outputs for the circuits `masks`, concatenated along the batch axis."""


class EdgeCircuitModel(CircuitModel):
    """Has an edge from each source of an `EdgeGraph` to each later target.

    Raises:
        UnsupportedModelError: If the model has no such graph, or information passes outside it.
    """

    def __init__(self, runner: PairRunner) -> None:
        super().__init__(runner)
        if not runner.has_token_stream:
            raise UnsupportedModelError("its blocks do not share one sequence of tokens")
        self.graph = graph = EdgeGraph(self.model)
        target_indices, source_indices = np.nonzero(np.arange(len(graph.sources)) < np.c_[graph.source_counts])
        self.sources, self.targets = np.array(graph.sources)[source_indices], np.array(graph.targets)[target_indices]
        self.flat_indices = torch.from_numpy(target_indices * len(graph.sources) + source_indices).to(self.model.device)
        self.recorded_names = graph.output_names
        self.stream_count = len(graph.sources) + 9 * max(block.head_count for block in self.model.blocks)
        self._validate_full_circuit()

    def _validate_full_circuit(self) -> None:
        """Checks that all edges together turn the corrupted run into the clean one."""
        pairs, model = self.runner.pairs, self.model
        batch = self.runner.add_feature_directions(pairs.load_batch(pairs.make_batch_indices(2)[0]).to(model.device))
        with self.record_pair(batch) as pair, self.runner.defer_unembedding():
            with model.record(self.graph.final_site) as cache:
                self._run_stack(batch, pair, torch.ones(1, len(self.sources), dtype=torch.bool, device=model.device))
            actual, clean, corrupted = (run[self.graph.final_site] for run in (cache, pair.clean, pair.corrupted))
        is_real = ... if batch.real is None else batch.real[:, -actual.shape[1] :].to(actual.device)
        rounding_error = max(1e-5, 2 * torch.finfo(model.dtype).eps)
        matches_difference = outputs_match((actual - corrupted)[is_real], (clean - corrupted)[is_real], model.dtype)
        if not (matches_difference or outputs_match(actual[is_real], clean[is_real], torch.float32, rounding_error)):
            raise UnsupportedModelError("its blocks also read the input other than through q, k, v and the MLP")

    def _attribute(
        self, pair: PairedActivations, compute_loss: Callable[[], Tensor], weight_lists: Sequence[Sequence[float]]
    ) -> Iterator[Tensor]:
        differences = upcast_to_float32(self.graph.subtract_outputs(pair.clean, pair.corrupted))
        gradients = differences.new_empty(len(self.graph.targets), *differences.shape[1:])
        for weights in weight_lists:
            gradients.zero_()
            for weight in weights:
                self.graph.add_target_gradients(gradients, pair.interpolate_embedding(weight), compute_loss)
            yield self.graph.multiply_edges(gradients, differences).flatten()[self.flat_indices]

    def _run_stack(self, batch: PairBatch, pair: PairedActivations, masks: Tensor) -> Tensor:
        shape = (len(self.graph.targets), len(self.graph.sources))
        matrices = masks.new_zeros(len(masks), shape[0] * shape[1]).index_copy_(1, self.flat_indices, masks)
        input_difference = pair.clean[EMBEDDING_SITE] - pair.corrupted[EMBEDDING_SITE]
        with self.graph.restrict_edges(matrices.unflatten(1, shape), pair.corrupted, input_difference):
            return self.model(tile_inputs(batch.corrupted, len(masks)))

    def prune_edges(self, is_selected: np.ndarray) -> np.ndarray:
        edges = [
            (index, self.sources[index], self.targets[index].partition("<")[0]) for index in is_selected.nonzero()[0]
        ]
        from_input, to_output, is_live = {INPUT_NODE}, {OUTPUT_NODE}, np.zeros_like(is_selected)
        for _, source, target in edges:  # they are in the order of their targets
            if source in from_input:
                from_input.add(target)
        for index, source, target in reversed(edges):
            if source in from_input and target in to_output:
                is_live[index] = True
                to_output.add(source)
        return is_live


class NodeCircuitModel(CircuitModel):
    """Has one edge from each head and MLP into the stream. The embedding is always clean."""

    def __init__(self, runner: PairRunner) -> None:
        super().__init__(runner)
        self.node_slices: dict[str, slice] = {}
        names: list[str] = []
        for layer, block in enumerate(self.model.blocks):
            nodes = {Z: [format_node(layer, head) for head in range(block.head_count)], MLP_OUT: [format_node(layer)]}
            if Z not in block.sites:  # another token mixer is one node
                nodes = {ATTN_OUT: [f"a{layer}"]} | nodes
            if MLP_OUT not in block.sites and ATTN_OUT not in block.sites:  # as is a convolutional branch
                nodes[BRANCH_OUT] = [format_node(layer)]
            for kind in (kind for kind in nodes if kind in block.sites):
                self.node_slices[f"blocks.{layer}.{kind}"] = slice(len(names), len(names) + len(nodes[kind]))
                names += nodes[kind]
        if not names:
            raise UnsupportedModelError(f"{self.model.name} has no heads or MLPs whose output can be edited.")
        self.sources, self.targets = np.array(names), np.array([STREAM_NODE] * len(names))
        self.recorded_names, self.stream_count = [EMBEDDING_SITE, *self.node_slices], 32

    def _attribute(
        self, pair: PairedActivations, compute_loss: Callable[[], Tensor], weight_lists: Sequence[Sequence[float]]
    ) -> Iterator[Tensor]:
        def score_nodes(weight: float) -> Tensor:
            embedding = partial(return_constant, pair.interpolate_embedding(weight))
            with self.model.hooks({EMBEDDING_SITE: embedding}), self.runner.record_graph(self.node_slices) as cache:
                gradients = cache.gradients(compute_loss())
            scores = []
            for name in self.node_slices:
                products = upcast_to_float32(pair.clean[name] - pair.corrupted[name]) * gradients[name]
                scores.append(products.sum((0, 1, 3)) if name.endswith(Z) else products.sum()[None])
            return torch.cat([node_scores.to(self.model.device) for node_scores in scores])

        return (torch.stack(list(map(score_nodes, weights))).sum(0) for weights in weight_lists)

    def _run_stack(self, batch: PairBatch, pair: PairedActivations, masks: Tensor) -> Tensor:
        def corrupt_other_nodes(value: Tensor, site: Site) -> Tensor:
            is_kept = masks[:, self.node_slices[site.name]].to(value.device)
            is_kept = is_kept[:, None, None, :, None] if site.kind == Z else is_kept.view(-1, *[1] * value.ndim)
            return value.unflatten(0, (len(masks), -1)).where(is_kept, pair.corrupted[site.name]).flatten(0, 1)

        with self.model.hooks(dict.fromkeys(self.node_slices, corrupt_other_nodes)):
            return self.model(tile_inputs(batch.inputs, len(masks)))
