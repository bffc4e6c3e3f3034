"""Probes outlier patches: their input similarity to neighboring patches, and what their features encode."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange

from cutaway.analyses.registers.extraction import NormRecord
from cutaway.analyses.registers.scan import Accumulators, NormScanner, unpack_outlier_masks
from cutaway.data.batching import Batch
from cutaway.probes.readout import classify, regress
from cutaway.probes.stats import estimate, tally

CLASS_TOKEN, OUTLIER_PATCH, NORMAL_PATCH = "class token", "outlier", "normal patch"
MAX_PROBE_SAMPLES = 2000
MIN_PROBE_IMAGES = 10
MAX_PATCHES_PER_IMAGE = 4
SIMILARITY_BIN_COUNT = 40

TokenIndex = tuple[int, int]  # (image, token); the first patch is token 0, so prefix tokens have negative indices


class OutlierProber:
    """Samples tokens from the scan's outlier masks, collects their features batch by batch, and fits the probes.

    An outlier patch is an outlier at `peak_layer`. A normal patch is an outlier at no layer.
    """

    def __init__(self, scanner: NormScanner, sums: Accumulators, peak_layer: int, notes: list[str]) -> None:
        self.extractor, self.data, self.peak_layer = scanner.extractor, scanner.data, peak_layer
        self.runner, self.seed = scanner.context.runner, scanner.context.seed
        self.layout, self.rng = self.extractor.model.layout, np.random.default_rng(self.seed)
        first_indices: dict[Hashable, int] = {}  # identical images must fall into the same cross-validation fold
        self.canonical_indices = [
            first_indices.setdefault(key, index) for index, key in enumerate(self.data.source_keys)
        ]
        self.outlier_positions: dict[int, np.ndarray] = {}
        self.normal_masks: dict[int, np.ndarray] = {}
        for image in scanner.shuffled_indices:
            mask = unpack_outlier_masks(self.extractor, sums, [image])[0]
            if mask[peak_layer].any() and not mask.any(0).all():
                self.outlier_positions[image], self.normal_masks[image] = np.flatnonzero(mask[peak_layer]), ~mask.any(0)
            if len(self.outlier_positions) == MAX_PROBE_SAMPLES:
                notes.append(f"The probes use a random sample of {MAX_PROBE_SAMPLES:,} images.")
                break
        self.patch_probe_samples: dict[str, list[TokenIndex]] = {}
        self.class_probe_samples: dict[str, list[TokenIndex]] = {}
        if len(self.outlier_positions) < MIN_PROBE_IMAGES:
            notes.append(f"The probes need {MIN_PROBE_IMAGES} images with outliers, got {len(self.outlier_positions)}.")
        else:
            self.patch_probe_samples = self.sample_outlier_and_normal_pairs()
            self.class_probe_samples = self.sample_class_probe_tokens(notes)
        self.required_tokens: dict[int, set[int]] = defaultdict(set)
        for samples in [*self.patch_probe_samples.values(), *self.class_probe_samples.values()]:
            for image, token in samples:
                self.required_tokens[image].add(token)

    def sample_outlier_and_normal_pairs(self) -> dict[str, list[TokenIndex]]:
        """Samples outliers, and pairs each with a normal patch at the same position in another image."""
        images, outliers, normal_patches = list(self.outlier_positions), [], []
        patches_per_image = min(MAX_PATCHES_PER_IMAGE, MAX_PROBE_SAMPLES // len(images))
        for index, image in enumerate(images):
            for token in self.rng.permutation(self.outlier_positions[image])[:patches_per_image].tolist():
                other_images = (images[(index + offset) % len(images)] for offset in range(1, len(images)))
                matched_image = next((other for other in other_images if self.normal_masks[other][token]), None)
                if matched_image is not None:
                    outliers.append((image, token))
                    normal_patches.append((matched_image, token))
        has_several_images = all(len({image for image, _ in samples}) > 1 for samples in (outliers, normal_patches))
        return self.group_by_token_type(outliers, normal_patches) if has_several_images else {}

    def sample_class_probe_tokens(self, notes: list[str]) -> dict[str, list[TokenIndex]]:
        """Samples one outlier and one normal patch from each image whose class has another image to train on."""
        labels = self.data.labels
        if labels is None:
            return {}
        class_sizes = Counter(labels[image] for image in self.outlier_positions if labels[image])
        images = [image for image in self.outlier_positions if class_sizes[labels[image]] > 1]
        if len(images) < MIN_PROBE_IMAGES or len({labels[image] for image in images}) < 2:
            notes.append("The class probe needs at least two classes with several images each, so it is omitted.")
            return {}
        if len(images) < len(self.outlier_positions):
            excluded_count = len(self.outlier_positions) - len(images)
            notes.append(f"The class probe excludes {excluded_count} images that have no label or a unique label.")
        outliers = [(image, int(self.rng.choice(self.outlier_positions[image]))) for image in images]
        normal_patches = [(image, int(self.rng.choice(np.flatnonzero(self.normal_masks[image])))) for image in images]
        return self.group_by_token_type(outliers, normal_patches)

    def group_by_token_type(
        self, outliers: list[TokenIndex], normal_patches: list[TokenIndex]
    ) -> dict[str, list[TokenIndex]]:
        """Returns the samples by token type, adding the class token (if any) of each outlier's image."""
        class_tokens = {CLASS_TOKEN: [(image, -self.layout.prefix) for image, _ in outliers]}
        patches = {OUTLIER_PATCH: outliers, NORMAL_PATCH: normal_patches}
        return (class_tokens if self.layout.has_class_token else {}) | patches

    def measure_batch(self, batch: Batch, record: NormRecord) -> Accumulators:
        """Returns the neighbor-similarity sums of `batch`, and the features and pixels of its sampled tokens."""
        prefix_length, (row_count, column_count) = self.layout.prefix, self.layout.grid
        group_masks = torch.stack([record.outliers[:, self.peak_layer], ~record.outliers.any(1)], 1)
        pixels = rearrange(
            self.layout.crop_to_patch_grid(batch.inputs["pixel_values"]),
            "batch channel (row y) (column x) -> batch (row column) (channel y x)",
            row=row_count,
            column=column_count,
        )
        cosines = record.neighbor_cosines[:, None]
        masked_cosines = cosines.where(group_masks, 2)  # `histc` ignores values outside its range
        samples = [
            (row, image, token)
            for row, image in enumerate(batch.index)
            for token in self.required_tokens.get(image, ())
        ]
        return {
            "similarity": tally((cosines * group_masks).sum(-1), group_masks.sum(-1), batch.clusters),
            "spread": torch.stack(
                [values.histc(SIMILARITY_BIN_COUNT, -1, 1 + 1e-6) for values in masked_cosines.unbind(1)]
            ),
            "features": {
                (image, token): record.features[row, prefix_length + token].float().clone()
                for row, image, token in samples
            },
            "pixels": {(image, token): pixels[row, token].clone() for row, image, token in samples if token >= 0},
        }

    def build_tables(self, sums: Accumulators) -> dict[str, pd.DataFrame]:
        """Builds the "similarity" table and, if any probe can be fitted, the "probes" table."""
        cosine, low, high = estimate(sums["similarity"], (-1, 1))
        tables = {
            "similarity": pd.DataFrame(
                {"token": [OUTLIER_PATCH, NORMAL_PATCH], "cosine": cosine, "low": low, "high": high}
            )
        }
        jobs = [
            (probe, token_type, method)
            for probes, samples_by_type in (
                (("position", "coordinates", "pixels"), self.patch_probe_samples),
                (("class", "shuffled class"), self.class_probe_samples),
            )
            for probe in probes
            for token_type in samples_by_type
            for method in (["ridge"] if probe in ("coordinates", "pixels") else ["linear", "centroid"])
        ]
        if rows := [
            row for row in self.runner.map_items(jobs, lambda job: self.fit_probe(sums, *job), "probes") if row
        ]:
            tables["probes"] = pd.DataFrame(rows)
        return tables

    def fit_probe(self, sums: Accumulators, probe: str, token_type: str, method: Any) -> dict[str, Any]:
        """Fits one probe, and returns its row of the "probes" table. The row is empty if the target is constant."""
        samples_by_type = self.class_probe_samples if probe.endswith("class") else self.patch_probe_samples
        samples = samples_by_type[token_type]
        features = torch.stack([sums["features"][sample] for sample in samples])
        images = [self.canonical_indices[image] for image, _ in samples]
        # The class token has no position or pixels. As a baseline, it predicts those of the outlier.
        target_samples = samples_by_type[OUTLIER_PATCH if token_type == CLASS_TOKEN else token_type]
        targets = self.build_targets(sums, probe, target_samples)
        if method == "ridge":
            probe_result = regress(features, targets, groups=images, seed=self.seed)
        elif len(np.unique(targets)) > 1:
            probe_result = classify(features, targets, groups=images, method=method, seed=self.seed)
        else:
            return {}  # every outlier is at the same position
        metrics = {name: value for name, value in vars(probe_result).items() if name != "predictions"}
        measure = "error" if method == "ridge" else "accuracy"
        return {"probe": probe, "token": token_type, "method": method, "measure": measure, **metrics}

    def build_targets(self, sums: Accumulators, probe: str, samples: list[TokenIndex]) -> Any:
        """Returns the value that `probe` predicts for each of `samples`."""
        if probe == "pixels":
            return torch.stack([sums["pixels"][sample] for sample in samples])
        images, patches = np.array(samples).T
        if probe == "position":
            return patches
        if probe == "coordinates":
            return np.stack(np.divmod(patches, self.layout.grid[1]), 1)
        labels = np.array(self.data.labels)[images]
        return labels if probe == "class" else np.random.default_rng(self.seed).permutation(labels)
