"""Builds lines and planes through a model's weight space, and evaluates the model on them.

Random directions are filter-normalized (Li et al., arXiv 1712.09913). Evaluation reuses whatever computation the
points of a slice have in common.
"""

import difflib
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from cutaway.backends.memory import require_memory
from cutaway.backends.precision import to_float64, upcast_to_float32
from cutaway.errors import UnsupportedModelError, raise_unless
from cutaway.evaluation.scorer import Scorer
from cutaway.evaluation.targets import LabeledBatch
from cutaway.hooks.fusion import find_fusable_pairs, fuse_conv_batch_norm, patch_forwards
from cutaway.hooks.graph import TracedGraph
from cutaway.hooks.replay import Variant
from cutaway.hooks.sites import RESID_PRE
from cutaway.hooks.validation import outputs_match
from cutaway.models.model import Model
from cutaway.report.measures import DISTANCE_MEASURES

SlicePoint = Sequence[float]
CONV_TYPES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONV_TYPES = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

BATCHES_PER_GROUP = 8  # a group is loaded once and evaluated at every point, which amortizes setting the weights
POINTS_PER_SWEEP = 128


@dataclass(frozen=True)
class WeightSlice:
    """The weights w + x d1 + y d2. Tensors that are not in `directions` are constant."""

    directions: dict[Tensor, list[Tensor]]  # maps a tensor of the model to its direction along each axis

    @contextmanager
    def override_weights(self) -> Iterator[Callable[[SlicePoint], None]]:
        """Yields a function that sets the weights to a point. It writes to copies, never to the original storage."""
        originals = {weight: (weight.data, weight.requires_grad) for weight in self.directions}

        def set_weights(point: SlicePoint) -> None:
            for weight, (first_direction, *other_directions) in self.directions.items():
                buffer = weight.data
                # A half-precision weight is summed in a float32 temporary, so that it is rounded only once.
                out = buffer if buffer.dtype == first_direction.dtype else None
                perturbed = torch.add(originals[weight][0], first_direction, alpha=point[0], out=out)
                for direction, offset in zip(other_directions, point[1:], strict=False):
                    perturbed.add_(direction, alpha=offset)
                buffer.copy_(perturbed)

        def restore_weights() -> None:
            for weight, (data, requires_grad) in originals.items():
                weight.data, weight.requires_grad = data, requires_grad

        try:
            for weight in originals:
                weight.data = weight.data.clone()
            yield set_weights
        finally:
            try:
                restore_weights()
            finally:
                restore_weights()  # a KeyboardInterrupt may have aborted the first call

    def find_first_affected_block(self, model: Model) -> int | None:
        """Returns the index of the first block with a perturbed weight, or None if one lies outside the blocks."""
        block_weights = [set(block.module.parameters()) for block in model.blocks]
        block_modules = {module for block in model.blocks for module in block.module.modules()}
        other_modules = (module for module in model.module.modules() if module not in block_modules)
        if any(weight in self.directions for module in other_modules for weight in module.parameters(recurse=False)):
            return None
        if not self.directions.keys() <= set().union(*block_weights):
            return None
        return next(layer for layer, weights in enumerate(block_weights) if weights & self.directions.keys())


def parse_block_range(block_spec: str, depth: int) -> range | None:
    """Parses one value of `over` into block indices.

    "early" and "late" are a quarter of the blocks. "all" returns None: every weight, inside a block or not.
    """
    quarter = max(round(depth / 4), 1)
    named_ranges = {"all": None, "early": range(quarter), "late": range(depth - quarter, depth)}
    if block_spec in named_ranges:
        return named_ranges[block_spec]
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", block_spec)
    raise_unless(
        match, f"`over` takes all, early, late, a block index such as 3, or a range such as 3-5, got {block_spec!r}."
    )
    first, last = (int(number) for number in (match[1], match[2] or match[1]))  # type: ignore[index]
    raise_unless(first <= last < depth, f"`over` must select blocks from 0 to {depth - 1}, got {block_spec!r}.")
    return range(first, last + 1)


def get_filter_axes(module: nn.Module, weight: Tensor) -> list[int]:
    """Returns the axes that one filter spans: the weights into one output channel or neuron, or one embedding."""
    if isinstance(module, TRANSPOSED_CONV_TYPES):
        return [0, *range(2, weight.ndim)]
    if isinstance(module, CONV_TYPES) or weight.ndim > 3:
        return list(range(1, weight.ndim))
    return [0] if type(module).__name__ == "Conv1D" else [weight.ndim - 1]  # GPT-2's filters are columns


def build_random_slice(model: Model, blocks: range | None, axis_count: int, seed: int) -> WeightSlice:
    """Samples Gaussian directions, and scales each filter to its norm in `model`. Vectors, such as biases, are fixed.

    A tensor's generator is seeded by its name, so a slice over `blocks` is a restriction of the slice over all weights.
    """
    modules = [model.module] if blocks is None else [model.blocks[layer].module for layer in blocks]
    selected_weights = {weight for module in modules for weight in module.parameters() if weight.ndim > 1}
    raise_unless(selected_weights, "The weights that `over` selects include no matrices or filters.")
    _check_perturbable(list(selected_weights), axis_count, model)
    directions: dict[Tensor, list[Tensor]] = {}
    for name, weight in model.module.named_parameters():
        if weight not in selected_weights:
            continue
        filter_axes = get_filter_axes(model.module.get_submodule(name.rpartition(".")[0]), weight)
        norms = torch.linalg.vector_norm(upcast_to_float32(weight.detach()), dim=filter_axes, keepdim=True)
        directions[weight] = []
        for axis in range(axis_count):
            generator = np.random.default_rng([seed, axis, zlib.crc32(name.encode())])
            noise = torch.from_numpy(generator.standard_normal(weight.shape, np.float32)).to(norms)
            directions[weight].append(
                noise.mul_(norms / torch.linalg.vector_norm(noise, dim=filter_axes, keepdim=True))
            )
    return WeightSlice(directions)


def build_single_weight_slice(model: Model, weight_spec: str) -> tuple[WeightSlice, float]:
    """Returns the line along which only the weight `weight_spec`, given as NAME[i,j], changes, and its value."""
    name, _, index_text = weight_spec.replace(" ", "").partition("[")
    weights = dict(model.module.named_parameters(remove_duplicate=False))
    suggestions = ", ".join(difflib.get_close_matches(name, weights, cutoff=0))
    raise_unless(name in weights, f"{model.name} has no parameter named {name!r}. The closest are {suggestions}.")
    weight, indices = weights[name], tuple(int(number) for number in re.findall(r"\d+", index_text))
    raise_unless(
        re.fullmatch(r"(\d+(,\d+)*\])?", index_text)
        and len(indices) == weight.ndim
        and all(index < size for index, size in zip(indices, weight.shape, strict=True)),
        f"`weight` must index one element of {name}, which has shape {tuple(weight.shape)}, such as "
        f"{name}[{','.join('0' * weight.ndim)}], got {weight_spec!r}.",
    )
    _check_perturbable([weight], 1, model)
    direction = torch.zeros_like(upcast_to_float32(weight.detach()))
    direction[indices] = 1
    return WeightSlice({weight: [direction]}), weight[indices].item()


def build_interpolation_slice(model: Model, other_model: Model) -> WeightSlice:
    """Returns the line from `model` at 0 to `other_model` at 1, including biases and BatchNorm statistics."""
    start_state, end_state = (endpoint.module.state_dict(keep_vars=True) for endpoint in (model, other_model))
    mismatch_message = f"{other_model.name} is not the same architecture as {model.name}"
    for name in sorted(start_state.keys() | end_state.keys()):
        raise_unless(
            name in start_state and name in end_state and start_state[name].shape == end_state[name].shape,
            f"{mismatch_message}: they differ in {name}.",
        )
    raise_unless(model.labels == other_model.labels, f"{other_model.name} and {model.name} have different classes.")
    targets = {start_state[name]: end_state[name].detach().to(start_state[name].device) for name in start_state}
    targets = {
        weight: target for weight, target in targets.items() if target.is_floating_point() and not weight.equal(target)
    }
    raise_unless(
        targets, f"{other_model.name} has the same weights as {model.name}, so there is nothing to interpolate."
    )
    _check_perturbable(list(targets), 1, model)
    weight_slice = WeightSlice(
        {weight: [upcast_to_float32(target) - weight.detach()] for weight, target in targets.items()}
    )
    expected = other_model(model.example).to(model.device)
    with weight_slice.override_weights() as set_weights:
        set_weights([1.0])
        is_match = outputs_match(model(model.example), expected, model.dtype)
    raise_unless(is_match, f"{mismatch_message}: with the same weights, they give different outputs.")
    return weight_slice


def _check_perturbable(weights: Sequence[Tensor], axis_count: int, model: Model) -> None:
    """Raises CutawayError if `weights` are quantized or offloaded, or their directions and copies exceed memory."""
    raise_unless(
        all(weight.is_floating_point() and not weight.is_meta for weight in weights),
        f"Some weights of {model.name} are quantized or offloaded, so they cannot be perturbed. "
        "Load it without quantization or offloading.",
    )
    required_bytes = sum(weight.numel() * (4 * axis_count + weight.element_size()) for weight in weights)
    require_memory(required_bytes, "Perturbing these weights", "Select fewer with `over`.", model.device)


class SliceEvaluator:
    """Evaluates a model at points of one slice. Memory use is bounded by `BATCHES_PER_GROUP`, not by the data size."""

    def __init__(self, scorer: Scorer, weight_slice: WeightSlice) -> None:
        self.scorer, self.model, self.weight_slice = scorer, scorer.model, weight_slice
        batch_indices = scorer.data.make_batch_indices(scorer.context.batch_size)
        self.batch_groups = [
            batch_indices[start : start + BATCHES_PER_GROUP]
            for start in range(0, len(batch_indices), BATCHES_PER_GROUP)
        ]
        self.first_block = weight_slice.find_first_affected_block(self.model)
        if self.first_block is not None:
            try:
                self.model.validate_replay()
            except UnsupportedModelError:
                self.first_block = None

    def compute_metrics(self, points: Sequence[SlicePoint], metric_names: Sequence[str], label: str) -> Tensor:
        """Computes the means of the scorer's metrics `metric_names`, as (point, metric)."""
        scorer, fused_forwards = self.scorer, dict(self.scorer.conv_bn_fusion.fused_forwards)
        stale_pairs = self._find_perturbed_conv_norm_pairs() if fused_forwards else []

        def prepare_batch(batch: LabeledBatch) -> Callable[[], Tensor]:
            outputs, reference = self._repeat_forward_pass(batch), None
            if set(DISTANCE_MEASURES) & set(metric_names):
                with scorer.defer_unembedding():
                    _, reference = scorer.score_output(self.model(batch.inputs), batch)

            def score_batch() -> Tensor:
                sums, _ = scorer.score_output(next(outputs), batch, reference)
                return torch.stack([torch.stack(sums[name]).sum(1) for name in metric_names], 1)

            return score_batch

        def evaluate_group(batch_scorers: list[Callable[[], Tensor]]) -> Tensor:
            fused_forwards.update({conv: fuse_conv_batch_norm(conv, norm) for conv, norm in stale_pairs})
            with patch_forwards(fused_forwards), scorer.defer_unembedding():
                return torch.stack([score_batch() for score_batch in batch_scorers]).sum(0)

        return self._average_over_data_per_point(points, prepare_batch, evaluate_group, label)

    def compute_directional_derivatives(self, points: Sequence[SlicePoint], label: str) -> Tensor:
        """Computes the directional derivatives of the loss by backpropagation, as (point, axis)."""
        weights, directions = list(self.weight_slice.directions), self.weight_slice.directions.values()

        def differentiate_batch(batch: LabeledBatch) -> Tensor:
            loss_sums, counts = self.scorer.compute_losses(self.model(batch.inputs, grad=True), batch)
            gradients = torch.autograd.grad(loss_sums.sum(), weights, materialize_grads=True)
            dot_products = [
                torch.stack([(gradient * direction).sum() for direction in weight_directions]).to(counts)
                for gradient, weight_directions in zip(gradients, directions, strict=True)
            ]
            derivatives = torch.stack(dot_products).sum(0)
            return torch.stack([derivatives, counts.sum().expand_as(derivatives)])

        def evaluate_group(batches: list[LabeledBatch]) -> Tensor:
            for weight in weights:
                weight.requires_grad_()
            with self.scorer.defer_unembedding(), torch.enable_grad():
                return torch.stack([differentiate_batch(batch) for batch in batches]).sum(0)

        return self._average_over_data_per_point(points, lambda batch: batch, evaluate_group, label)

    def _average_over_data_per_point(
        self,
        points: Sequence[SlicePoint],
        prepare_batch: Callable,
        evaluate_group: Callable[[list], Tensor],
        label: str,
    ) -> Tensor:
        """Averages over the data at each of `points`. A mean that is not finite becomes NaN.

        Args:
            points: Coordinates in the slice.
            prepare_batch: Called once per batch, with the unperturbed weights.
            evaluate_group: Maps one group's prepared batches to stacked totals and counts, with the current weights.
            label: Text of the progress bar.

        Returns:
            The means, with one row per point.
        """
        with self.weight_slice.override_weights() as set_weights:

            @lru_cache(1)
            def load_group(group_index: int) -> list:
                load_group.cache_clear()  # frees the previous group before the next is loaded
                set_weights([0.0, 0.0])
                batches = self.scorer.data.iter_batches(self.batch_groups[group_index])
                return [
                    prepare_batch(self.scorer.add_targets_to_batch(batch).to(self.model.device)) for batch in batches
                ]

            def run_job(job_index: int) -> Tensor:
                group_index, point_index = divmod(job_index, len(points))
                batches = load_group(group_index)
                set_weights(points[point_index])
                point_sums = to_float64(evaluate_group(batches))
                sums = point_sums.new_zeros(len(points), *point_sums.shape)
                sums[point_index] = point_sums
                return sums

            job_inputs = [indices for group in self.batch_groups for indices in [list(chain(*group))] * len(points)]
            totals, counts = self.scorer.context.runner.map_reduce(
                range(len(job_inputs)), run_job, label, input_indices=job_inputs
            ).unbind(1)
        means = totals / counts
        return means.where(means.isfinite(), torch.nan)

    def _repeat_forward_pass(self, batch: LabeledBatch) -> Iterator[Tensor]:
        """Yields the model's output on `batch` indefinitely, each time with the weights that are current."""
        while self.first_block is None:
            yield self.model(batch.inputs)
        # Replay computes the blocks before the first differing edit only once. These no-op edits are distinct objects,
        # so every variant is recomputed from `first_block` on.
        hook_point = f"blocks.{self.first_block}.{RESID_PRE}"
        variants = [Variant(edits={hook_point: lambda value, site: None}) for _ in range(POINTS_PER_SWEEP)]
        while True:
            yield from self.model.sweep(batch.inputs, variants, stack_size=1)  # the weights change between variants

    def _find_perturbed_conv_norm_pairs(self) -> list:
        """Returns the (convolution, BatchNorm) pairs that the slice perturbs, which must be fused at each point."""
        model = self.model
        with model.configure_inference():
            graph = TracedGraph(model.module, model.forward, model.move_to_device(model.example))
        return [
            pair
            for pair in find_fusable_pairs(graph)
            if any(
                tensor in self.weight_slice.directions
                for module in pair
                for tensor in (*module.parameters(), *module.buffers())
            )
        ]
