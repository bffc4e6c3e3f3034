"""Selects register neurons, and evaluates the test-time register on held-out images against random neurons."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cutaway.analyses.registers.extraction import NormExtractor, NormRecord
from cutaway.analyses.registers.scan import Accumulators, NormScanner, unpack_outlier_masks
from cutaway.data.batching import Batch, InputDataset
from cutaway.data.labels import NO_TARGET, map_labels_to_logit_indices
from cutaway.errors import raise_unless
from cutaway.hooks.sites import NEURONS, Site
from cutaway.models.registers import Neuron, RegisterNeurons, describe_mlps, get_mlp_widths
from cutaway.probes.norms import compute_max_norm_ratio
from cutaway.probes.stats import (
    estimate,
    estimate_non_negative_mean,
    estimate_proportion,
    estimate_proportion_change,
    tally,
)

MAX_RANKING_IMAGES = 8
CANDIDATE_NEURON_COUNTS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# Counts to try after the first that removes every outlier. It may not be the best, because neither the remaining
# outliers nor the change in the features is monotonic in the count.
EXTRA_CANDIDATE_COUNT = 2
CONTROL_IMAGE_COUNT = 8
CONTROL_DRAW_COUNT = 3


@dataclass
class NeuronSelection:
    """Register neurons, with the images and the search that selected them."""

    neurons: RegisterNeurons
    image_indices: list[int]  # excluded from the evaluation
    tables: dict[str, pd.DataFrame]


def select_register_neurons(
    scanner: NormScanner, sums: Accumulators, peak_layer: int, neuron_count: int | None
) -> NeuronSelection:
    """Ranks neurons by their mean activation at outliers, and selects the top `neuron_count`.

    If `neuron_count` is None, tries increasing counts until no outliers remain. Among the counts that leave the fewest
    outliers, selects the one that changes the features least.
    """
    extractor, data = scanner.extractor, scanner.data
    affected_indices = [
        index
        for index in reversed(scanner.shuffled_indices)
        if unpack_outlier_masks(extractor, sums, [index])[0, peak_layer].any()
    ]
    image_indices = sorted(affected_indices[: min(MAX_RANKING_IMAGES, max(len(affected_indices) // 2, 1))])
    # Neurons after `last_layer` also activate at outliers, but as an effect of them rather than a cause.
    outlier_counts = sums["fraction"][0]
    last_layer = int((outlier_counts >= 0.8 * outlier_counts[peak_layer]).nonzero()[0])
    available_count = sum(get_mlp_widths(extractor.model)[: last_layer + 1])
    raise_unless(
        (neuron_count or 0) <= available_count,
        f"`neurons` is {neuron_count}, but blocks 0 to {last_layer} have only {available_count} neurons.",
    )
    candidate_counts = (
        [neuron_count]
        if neuron_count
        else [count for count in CANDIDATE_NEURON_COUNTS if count <= available_count // 2]
    )

    def search_counts(_: None) -> dict[str, Any]:
        batch_indices = data.make_batch_indices(scanner.context.batch_size, image_indices)
        batches = [batch.to(extractor.model.device) for batch in data.iter_batches(batch_indices)]
        masks = [
            torch.from_numpy(unpack_outlier_masks(extractor, sums, batch.index)[:, peak_layer]) for batch in batches
        ]
        ranking = rank_neurons_by_outlier_activation(extractor, batches, masks, last_layer, max(candidate_counts))
        baselines = [scanner.get_baseline_record(batch) for batch in batches]
        trials = [evaluate_neuron_count(extractor, 0, baselines, baselines)]
        for count in candidate_counts:
            neurons = RegisterNeurons(row[:3] for row in ranking[:count])
            records = [extractor.run_forward(batch, neurons) for batch in batches]
            trials.append(evaluate_neuron_count(extractor, count, baselines, records))
            if any(trial["outliers"] == 0 for trial in trials[1:-EXTRA_CANDIDATE_COUNT]):
                break
        return {"ranking": ranking, "trials": trials}

    search_result = scanner.context.runner.map_items([None], search_counts, "register neurons")[0]
    search_table = pd.DataFrame(search_result["trials"])
    sorted_trials = search_table[1:].sort_values(["outliers", "cosine"], ascending=[True, False], kind="stable")
    best_count = int(sorted_trials.neurons.iloc[0])
    search_table["chosen"] = search_table.neurons == best_count
    top_rows = search_result["ranking"][:best_count]
    columns = ["layer", "neuron", "sign", "outlier_activation", "normal_activation"]
    tables = {"neurons": pd.DataFrame(top_rows, columns=columns), "search": search_table}
    image_names = [data.names[index] for index in image_indices]
    provenance = describe_mlps(extractor.model) | {"data": data.source, "images": image_names}
    return NeuronSelection(RegisterNeurons((row[:3] for row in top_rows), provenance), image_indices, tables)


def build_selection_from_saved_neurons(neurons: RegisterNeurons, data: InputDataset) -> NeuronSelection:
    """Wraps the neurons of an earlier run. If it used the same data, its selection images stay out of the test set."""
    image_names = neurons.found_in.get("images", []) if neurons.found_in.get("data") == data.source else []
    return NeuronSelection(neurons, [index for index, name in enumerate(data.names) if name in image_names], {})


def rank_neurons_by_outlier_activation(
    extractor: NormExtractor, batches: Sequence[Batch], outlier_masks: Sequence[Tensor], last_layer: int, count: int
) -> list[list[Any]]:
    """Returns the `count` neurons of blocks 0 to `last_layer` with the largest absolute mean activation at outliers.

    Each row is [layer, neuron index, sign, mean at outliers, mean at other patches].
    """
    layer_sums: dict[int | None, Tensor] = {}
    for batch, mask in zip(batches, outlier_masks, strict=True):
        group_masks = torch.stack([mask, ~mask]).float()

        def add_activations(activations: Tensor, site: Site, group_masks: Tensor = group_masks) -> None:
            patches = activations[:, extractor.prefix_length :].float()
            group_sums = torch.einsum("kbt,btn->kn", group_masks.to(patches), patches).cpu()
            layer_sums[site.layer] = layer_sums.get(site.layer, 0) + group_sums

        with extractor.model.hooks({f"blocks.{layer}.{NEURONS}": add_activations for layer in range(last_layer + 1)}):
            extractor.model(batch.inputs, stop=last_layer)
    all_masks = torch.cat(list(outlier_masks))
    means = torch.cat(list(layer_sums.values()), 1) / torch.stack([all_masks.sum(), (~all_masks).sum()])[:, None]
    neuron_ids = [(layer, neuron) for layer, sums in layer_sums.items() for neuron in range(sums.shape[1])]
    return [
        [*neuron_ids[index], 1 if means[0, index] >= 0 else -1, *means[:, index].tolist()]
        for index in means[0].abs().topk(count).indices.tolist()
    ]


def evaluate_neuron_count(
    extractor: NormExtractor, neuron_count: int, baselines: Sequence[NormRecord], modified: Sequence[NormRecord]
) -> dict[str, Any]:
    """Returns a row of the "search" table: the outliers remaining in all layers, and the cosine to the baseline.

    The cosine is that of the class token's features, or the mean over all tokens if there is no class token.
    """
    norms = torch.cat([record.norms for record in modified])
    baseline_features, features = (
        torch.cat([record.features.float() for record in records]) for records in (baselines, modified)
    )
    token_count = 1 if extractor.model.layout.has_class_token else None
    return {
        "neurons": neuron_count,
        "outliers": int(extractor.outlier_rule(norms).sum()),
        "max_ratio": float(compute_max_norm_ratio(norms).max()),
        "cosine": round(float(torch.cosine_similarity(baseline_features, features, dim=-1)[:, :token_count].mean()), 3),
    }


def sample_control_neurons(selected: RegisterNeurons, widths: Sequence[int], seed: Sequence[int]) -> RegisterNeurons:
    """Samples, in each block, as many unselected neurons as `selected` has there."""
    rng, controls = np.random.default_rng(seed), []
    for layer, width in enumerate(widths):
        selected_indices = [neuron.number for neuron in selected.neurons if neuron.layer == layer]
        candidates = rng.permutation(np.setdiff1d(np.arange(width), selected_indices))
        controls += [Neuron(layer, index) for index in candidates[: len(selected_indices)]]
    return RegisterNeurons(controls)


class RegisterEvaluator:
    """Compares the test-time register, and controls with random neurons, to the baseline on held-out images."""

    def __init__(self, scanner: NormScanner, selection: NeuronSelection, notes: list[str]) -> None:
        self.extractor, self.neurons = scanner.extractor, selection.neurons
        data, model = scanner.data, scanner.extractor.model
        used_sources = {data.source_keys[index] for index in selection.image_indices}
        self.held_out_indices = {index for index, key in enumerate(data.source_keys) if key not in used_sources}
        if not self.held_out_indices:
            notes.append("Every image was used to select the neurons, so none is held out to evaluate the register.")
        self.control_indices = set(
            [index for index in scanner.shuffled_indices if index in self.held_out_indices][:CONTROL_IMAGE_COUNT]
        )
        widths, seed = get_mlp_widths(model), scanner.context.seed
        self.control_neurons = [
            sample_control_neurons(self.neurons, widths, (seed, draw)) for draw in range(CONTROL_DRAW_COUNT)
        ]
        self.is_classifier, self.target_classes = model.task == "classifier", [NO_TARGET] * len(data)
        if self.is_classifier and data.targets is not None and data.targets.ndim == 1:
            self.target_classes = data.targets.long().clamp(min=NO_TARGET).tolist()
        elif self.is_classifier and data.labels:
            self.target_classes, label_notes = map_labels_to_logit_indices(
                data.labels, model.labels, model.output_shape[-1], data.all_labels, data.class_names
            )
            notes += label_notes

    def measure_batch(self, batch: Batch, baseline: NormRecord, register_record: NormRecord) -> Accumulators:
        """Returns comparison sums by (condition, draw). Runs the controls on the images in `control_indices`."""
        sums = {}
        if rows := [row for row, index in enumerate(batch.index) if index in self.held_out_indices]:
            sums["register", 0] = self.compare_records(
                select_batch_rows(batch, rows), baseline.select_rows(rows), register_record.select_rows(rows)
            )
        if rows := [row for row, index in enumerate(batch.index) if index in self.control_indices]:
            control_batch = select_batch_rows(batch, rows)
            for draw, neurons in enumerate(self.control_neurons):
                control_record = self.extractor.run_forward(control_batch, neurons, check_finite=False)
                sums["random", draw] = self.compare_records(control_batch, baseline.select_rows(rows), control_record)
        return sums

    def compare_records(self, batch: Batch, baseline: NormRecord, modified: NormRecord) -> Accumulators:
        """Tallies the remaining outliers, the feature cosines and, for a classifier, agreement and accuracy."""
        prefix_length, normal_mask = self.extractor.prefix_length, ~baseline.outliers.any(1)
        cosines = torch.cosine_similarity(baseline.features.float(), modified.features.float(), dim=-1)
        tally_rows = partial(tally, clusters=batch.clusters)
        sums = {
            "images": len(batch),
            "overflows": (~modified.finite_mask).sum(),
            "left": tally_rows(modified.outliers.sum((1, 2)), baseline.outliers.sum((1, 2))),
            "patch_cosine": tally_rows((cosines[:, prefix_length:] * normal_mask).sum(1), normal_mask.sum(1)),
        }
        if self.extractor.model.layout.has_class_token:
            sums["class_cosine"] = tally_rows(cosines[:, 0])
        if self.is_classifier:
            baseline_predictions, predictions = baseline.predicted_classes, modified.predicted_classes
            targets = baseline_predictions.new_tensor([self.target_classes[index] for index in batch.index])
            baseline_correct, correct = (baseline_predictions == targets).long(), (predictions == targets).long()
            has_target = targets != NO_TARGET
            sums["agreement"] = tally_rows(baseline_predictions == predictions)
            sums["accuracy_before"] = tally_rows(baseline_correct, has_target)
            sums["accuracy"] = tally_rows(correct, has_target)
            sums["accuracy_change"] = tally_rows(correct - baseline_correct, has_target)
        return sums

    def build_table(self, sums: Accumulators) -> pd.DataFrame:
        """Builds the "cure" table: one row for the register neurons, then one for each draw of random neurons."""
        rows = []
        for (condition, draw), tallies in sorted(sums.items(), key=lambda item: (item[0][0] != "register", item[0])):
            self.extractor.validate_finite(tallies["overflows"] == 0)
            count_after, count_before = tallies["left"][:2].long().tolist()
            interval = (estimate_proportion if count_after <= count_before else estimate_non_negative_mean)(
                tallies["left"]
            )
            remaining, remaining_low, remaining_high = (float(value) if count_before else np.nan for value in interval)
            row = {"condition": condition, "draw": draw, "neurons": len(self.neurons), "images": tallies["images"]}
            row |= {"outliers_before": count_before, "outliers_after": count_after}
            row |= {"removed": 1 - remaining, "removed_low": 1 - remaining_high, "removed_high": 1 - remaining_low}
            for name in ("class_cosine", "patch_cosine", "agreement", "accuracy_before", "accuracy", "accuracy_change"):
                estimator = (
                    estimate_proportion_change if name == "accuracy_change" else partial(estimate, bounds=(-1, 1))
                )
                mean, low, high = map(float, estimator(tallies[name])) if name in tallies else [np.nan] * 3
                row[name] = mean
                row |= {f"{name}_low": low, f"{name}_high": high} if name.endswith(("cosine", "change")) else {}
            rows.append(row)
        return pd.DataFrame(rows)


def select_batch_rows(batch: Batch, rows: list[int]) -> Batch:
    return replace(batch.map_tensors(lambda tensor: tensor[rows]), index=[batch.index[row] for row in rows])
