"""Zero, mean and resample ablation of attention heads, and random control groups of heads."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cutaway.backends.precision import get_accumulator_dtype
from cutaway.data.batching import Batch, InputDataset
from cutaway.data.texts import TextDataset
from cutaway.errors import raise_unless
from cutaway.evaluation.attention import HeadIndex
from cutaway.evaluation.targets import LabeledBatch, TargetBuilder
from cutaway.hooks.replay import Variant
from cutaway.hooks.sites import Site, Z
from cutaway.models.model import Model

MAX_POSITIONS = 256
MIN_INPUTS_PER_POSITION = 8  # with fewer, a mean over the scored data is dominated by the output that it replaces


HeadOutputs = Mapping[int, Tensor]  # by layer, of shape (batch or 1, token, head, width)


@dataclass
class HeadAblation:
    """Builds the variant in which a set of heads is ablated. Call `prepare_batch` before it runs on a batch.

    Attributes:
        compute_replacements: Returns the outputs that replace the heads' on a batch. None replaces them with zero.
    """

    compute_replacements: Callable[[Batch], HeadOutputs] | None = None
    replacements: HeadOutputs = field(default_factory=dict)
    # Variants reuse each other's computation only if their edits are the same objects.
    edit_cache: dict[tuple[int, ...], Any] = field(default_factory=dict)

    def __call__(self, heads: Sequence[HeadIndex]) -> Variant:
        edits = {
            f"blocks.{layer}.{Z}": self.edit_cache.setdefault(
                layer_heads, partial(self.replace_head_outputs, list(layer_heads))
            )
            for layer, layer_heads in group_heads_by_layer(heads).items()
        }
        return Variant(edits=edits)

    def prepare_batch(self, batch: Batch) -> None:
        self.replacements = self.compute_replacements(batch) if self.compute_replacements else {}

    def replace_head_outputs(self, heads: list[int], outputs: Tensor, site: Site) -> Tensor:
        outputs, replacement = outputs.clone(), self.replacements.get(site.layer or 0)
        if replacement is not None and replacement.shape[1] != outputs.shape[1]:  # a table of means
            replacement = replacement[:, get_clamped_token_positions(outputs).to(replacement.device)]
        for head in heads:  # indexing by the list would need a blocking copy to the device
            outputs[:, :, head] = 0 if replacement is None else replacement[:, :, head]
        return outputs


def count_tokens(data: InputDataset) -> list[int]:
    """Returns the number of tokens of each input, or 0 for each if they are not texts."""
    return [data.get_token_count(index) if isinstance(data, TextDataset) else 0 for index in range(len(data))]


def group_by_token_count(data: InputDataset) -> dict[int, list[int]]:
    indices = defaultdict(list)
    for index, token_count in enumerate(count_tokens(data)):
        indices[token_count].append(index)
    return dict(indices)


def build_mean_replacements(
    data: InputDataset, reference: TargetBuilder, layers: Collection[int], min_count: int, matches_length: bool
) -> Callable[[Batch], HeadOutputs]:
    """Returns a function that gives each input of a batch of `data` the mean head outputs over `reference`.

    With `matches_length`, an input gets the mean over the reference inputs of its token count, if there are any.
    """
    token_counts, groups = count_tokens(data), group_by_token_count(reference.data) if matches_length else {}
    keys = [token_count if token_count in groups else -1 for token_count in token_counts]
    means = {key: compute_mean_head_outputs(reference, layers, min_count, groups.get(key)) for key in sorted(set(keys))}

    def select_means(batch: Batch) -> HeadOutputs:
        row_keys = [keys[index] for index in batch.index]
        row_keys = row_keys if len(set(row_keys)) > 1 else row_keys[:1]
        length = None if batch.real is None else batch.real.shape[1]
        return {layer: torch.stack([means[key][layer][:length] for key in row_keys]) for layer in layers}

    return select_means


def sample_donors(data: InputDataset, reference: InputDataset, seed: int) -> list[int]:
    """Returns a random other input of `reference` for each input of `data`: one of equally many tokens, if possible.

    Raises:
        CutawayError: If `reference` is `data`, and has only one distinct input.
    """
    groups, generator, donors = group_by_token_count(reference), np.random.default_rng(seed), []
    keys, all_indices = reference.source_keys, range(len(reference))
    raise_unless(
        reference is not data or len(set(keys)) > 1, "`ablation='resample'` needs two distinct inputs, or `reference`."
    )
    varied_counts = {count for count, group in groups.items() if len({keys[index] for index in group}) > 1}
    for index, token_count in enumerate(count_tokens(data)):
        has_candidates = token_count in (varied_counts if reference is data else groups)
        candidates = groups[token_count] if has_candidates else all_indices
        draws = (candidates[generator.integers(len(candidates))] for _ in itertools.count())
        donors.append(next(donor for donor in draws if reference is not data or keys[donor] != keys[index]))
    return donors


def record_donor_outputs(
    reference: TargetBuilder, donors: Sequence[int], layers: Collection[int], batch: Batch
) -> HeadOutputs:
    """Returns the head outputs of each input's donor in `reference`. A shorter donor's tokens are repeated."""
    model, data, indices = reference.model, reference.data, [donors[index] for index in batch.index]
    rows_by_donor: dict[int, dict[int, Tensor]] = {}
    for donor_indices in data.make_batch_indices(len(batch), sorted(set(indices))):
        with model.record(*(f"blocks.{layer}.{Z}" for layer in layers)) as cache:
            model(
                reference.add_targets_to_batch(data.load_batch(donor_indices)).to(model.device).inputs, stop=max(layers)
            )
        for row, donor in enumerate(donor_indices):
            rows_by_donor[donor] = {layer: cache[f"blocks.{layer}.{Z}"][row] for layer in layers}

    def fit_length(outputs: Tensor, donor: int) -> Tensor:
        if batch.real is None or not isinstance(data, TextDataset):
            return outputs
        token_count, length = data.get_token_count(donor), batch.real.shape[1]
        return (outputs if token_count >= length else outputs[:token_count].repeat(-(-length // token_count), 1, 1))[
            :length
        ]

    return {
        layer: torch.stack([fit_length(rows_by_donor[donor][layer], donor) for donor in indices]) for layer in layers
    }


def compute_mean_head_outputs(
    reference: TargetBuilder, layers: Collection[int], min_count: int, indices: Sequence[int] | None = None
) -> dict[int, Tensor]:
    """Returns, by layer, the (position, head, width) mean head outputs over the distinct inputs of `reference`.

    A position that occurs in fewer than `min_count` inputs gets the mean over all non-padding tokens. `indices`
    restricts the inputs.
    """
    model, data = reference.model, reference.data
    distinct_sources = set(dict(zip(data.source_keys, data.source_indices, strict=True)).values())
    input_indices = [index for index in indices or range(len(data)) if data.source_indices[index] in distinct_sources]

    def measure_batch(batch: LabeledBatch) -> dict[int, dict[str, Tensor]]:
        sums = {}

        def sum_outputs(outputs: Tensor, site: Site) -> None:
            token_mask = torch.ones_like(outputs[..., 0, 0]) if batch.real is None else batch.real.to(outputs.device)
            mask, dtype = token_mask.bool()[..., None, None], get_accumulator_dtype(outputs.device)
            by_position = {"total": outputs.where(mask, 0).sum(0, dtype=dtype), "count": mask.sum(0, dtype=dtype)}
            sums[site.layer or 0] = {
                name: rows.new_zeros(MAX_POSITIONS + 1, *rows.shape[1:]).index_add_(
                    0, get_clamped_token_positions(outputs), rows
                )
                for name, rows in by_position.items()
            }

        with model.hooks({f"blocks.{layer}.{Z}": sum_outputs for layer in layers}):
            model(batch.inputs, stop=max(layers))
        return sums

    means = {}
    for layer, layer_sums in reference.reduce_batches(measure_batch, "means", input_indices).items():
        total, count = layer_sums["total"], layer_sums["count"]
        mean = torch.where(count >= min_count, total / count, total.sum(0) / count.sum())
        means[layer] = mean.to(torch.float32).to(model.device)
    return means


def sample_control_head_groups(
    model: Model, group_heads: Sequence[HeadIndex], draw_count: int, seed: int
) -> tuple[list[list[HeadIndex]], list[str]]:
    """Samples up to `draw_count` distinct groups with the same number of heads per layer as `group_heads`.

    Returns:
        The groups, drawn from each layer's other heads, and a note if a layer has too few of those to avoid overlap.
    """
    groups: list[list[HeadIndex]] = [[] for _ in range(10 * draw_count if group_heads else 0)]
    overlap_layers: list[str] = []
    for layer, layer_heads in group_heads_by_layer(group_heads).items():
        candidates = [head for head in range(model.blocks[layer].head_count) if head not in layer_heads]
        if len(candidates) < len(layer_heads):
            candidates, overlap_layers = [*candidates, *layer_heads], [*overlap_layers, str(layer)]
        for draw, group in enumerate(groups):
            sample = np.random.default_rng([seed, layer, draw]).choice(candidates, len(layer_heads), replace=False)
            group += [(layer, head) for head in sorted(sample.tolist())]
    note = (
        f"The group contains most heads of layer {', '.join(overlap_layers)}, "
        "so the random groups overlap with it there."
    )
    distinct_groups = dict.fromkeys(map(tuple, groups))  # a duplicate group would bias the p-value downward
    return [list(group) for group in distinct_groups][:draw_count], [note] * bool(overlap_layers)


def group_heads_by_layer(heads: Sequence[HeadIndex]) -> dict[int, tuple[int, ...]]:
    return {layer: tuple(sorted(head for head_layer, head in heads if head_layer == layer)) for layer, _ in heads}


def get_clamped_token_positions(outputs: Tensor) -> Tensor:
    """Returns each token's row in a table of means. All positions from `MAX_POSITIONS` on use the last row."""
    return torch.arange(outputs.shape[1], device=outputs.device).clamp(max=MAX_POSITIONS)
