"""Accumulates token-norm, position and attention statistics over a dataset, and builds their tables and examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cutaway.analyses.registers.extraction import ActivationDiskCache, NormExtractor, NormRecord
from cutaway.backends.devices import get_device_tuning_parameters
from cutaway.backends.precision import to_float64
from cutaway.data.batching import Batch, InputDataset
from cutaway.data.texts import TextDataset
from cutaway.hooks.manager import HookCallback
from cutaway.hooks.sites import PATTERN, RESID_POST, Site
from cutaway.models.registers import RegisterNeurons
from cutaway.probes.norms import (
    BINS_PER_OCTAVE,
    HISTOGRAM_RANGE,
    compute_histogram_median,
    compute_max_norm_ratio,
    compute_norm_histogram,
    token_norms,
)
from cutaway.probes.stats import estimate, estimate_proportion, tally
from cutaway.runtime.context import RunContext
from cutaway.runtime.runner import add_nested

REPORT_EXAMPLE_COUNT = 8
ATTENTION_IMAGE_COUNT = 16  # images whose attention patterns are recorded
MAX_REPORT_TOKENS = 160
MAX_TEXT_POSITIONS = 64
TOP_DIMENSION_COUNT = 10
TOP_TOKEN_COUNT = 50
COARSE_BINS_PER_OCTAVE = 8

Accumulators = dict[Any, Any]
ScansByCondition = Mapping[str, Accumulators]


@dataclass
class NormScanner:
    """Measures token norms batch by batch. Retains sums and one bit per patch and layer, but no activations."""

    context: RunContext
    extractor: NormExtractor
    data: InputDataset
    cache: ActivationDiskCache

    def __post_init__(self) -> None:
        self.extractor.model.validate_no_added_registers()
        self.shuffled_indices = order = np.random.default_rng(self.context.seed).permutation(len(self.data)).tolist()
        self.example_indices = set(order[:REPORT_EXAMPLE_COUNT])
        # Recording attention disables the fused kernel, so only a sample of images does it. Every text does, because
        # attention sinks are a main result for text models.
        self.attention_indices = set(order[: ATTENTION_IMAGE_COUNT if self.extractor.model.vision else None])
        sites = self.extractor.model.sites
        self.has_patterns = all(f"blocks.{layer}.{PATTERN}" in sites for layer in range(self.extractor.model.depth))

    def make_batch_indices(self) -> list[list[int]]:
        """Returns batches in which either all inputs or none are in `attention_indices`."""
        other_indices = [index for index in range(len(self.data)) if index not in self.attention_indices]
        attention_batches = self.data.make_batch_indices(self.context.batch_size, sorted(self.attention_indices))
        return attention_batches + self.data.make_batch_indices(self.context.batch_size, other_indices)

    def scan_dataset(self) -> Accumulators:
        """Returns the sums of the unmodified model over the dataset, and caches each batch's record."""

        def scan_batch(batch: Batch) -> Accumulators:
            sums, record = self.measure_batch(batch.to(self.extractor.model.device))
            self.cache.put(batch, record)
            return sums

        return self.validate_and_index_scan_sums(
            self.context.runner.reduce_batches(
                self.data, self.make_batch_indices(), scan_batch, "norms", merge_scan_sums
            )
        )

    def validate_and_index_scan_sums(self, sums: Accumulators) -> Accumulators:
        """Checks for overflow and indexes the outlier masks by image. Both steps need the totals on the host."""
        self.extractor.validate_finite(sums["overflows"] == 0)
        batches = sums.get("masks", [])
        return sums | {
            "masks": {index: row for indices, rows in batches for index, row in zip(indices, rows.numpy(), strict=True)}
        }

    def get_baseline_record(self, batch: Batch) -> NormRecord:
        """Returns the scan's record. A cache miss recomputes it with the same attention kernel, for equal rounding."""
        is_unfused = self.has_patterns and batch.index[0] in self.attention_indices
        hooks: dict[str, HookCallback] = {f"*.{PATTERN}": lambda pattern, site: None} if is_unfused else {}
        return self.cache.get(batch) or self.extractor.run_forward(batch, extra_hooks=hooks, check_finite=False)

    def measure_batch(
        self, batch: Batch, register_neurons: RegisterNeurons | None = None
    ) -> tuple[Accumulators, NormRecord]:
        """Returns the sums and the record of one forward pass, with a test-time register if neurons are given."""
        extractor, device = self.extractor, self.extractor.model.device
        is_attention_batch = batch.index[0] in self.attention_indices
        dimension_sums: list[Tensor] = []
        max_activations: list[Tensor] = []
        key_attention: list[Tensor] = []

        def read_stream(hidden_states: Tensor, site: Site) -> None:
            hidden_states = hidden_states[:, extractor.prefix_length :].float()
            if register_neurons is None:
                dimension_sums.append(self.sum_moments_by_outlier_group(hidden_states, batch.real).to(device))
            if is_attention_batch:
                max_activations.append(hidden_states.abs().amax(-1).to(device))

        def read_pattern(pattern: Tensor, site: Site) -> None:
            key_attention.append(self.compute_attention_per_key(pattern, batch).to(device))

        hooks: dict[str, HookCallback] = {f"blocks.*.{RESID_POST}": read_stream}
        hooks |= {f"blocks.*.{PATTERN}": read_pattern} if is_attention_batch and self.has_patterns else {}
        record = extractor.run_forward(
            batch, register_neurons, hooks, check_finite=not get_device_tuning_parameters(device).is_asynchronous
        )
        sums = self.tally_norms_and_outliers(batch, record) | {"overflows": (~record.finite_mask).sum()}
        if dimension_sums:
            sums["dimensions"] = to_float64(torch.stack(dimension_sums))
        if is_attention_batch:
            maps = {"norm": record.norms, "outlier": record.outliers, "activation": torch.stack(max_activations, 1)}
            if key_attention:
                attention = torch.stack(key_attention, 1)
                sums["attention"] = self.tally_attention_by_key_group(batch, record, attention)
                maps["attention"] = attention[..., -record.norms.shape[-1] :]
            sums["maps"] = self.collect_example_token_maps(batch, maps)
        return sums, record

    def tally_norms_and_outliers(self, batch: Batch, record: NormRecord) -> Accumulators:
        """Returns per-layer outlier counts and norm statistics, plus masks for images or token counts for text."""
        token_mask = ~record.norms.isnan()
        outlier_counts, max_norms = record.outliers.sum(-1), record.norms.nan_to_num().amax(-1)
        max_ratios = compute_max_norm_ratio(record.norms)
        sums = {
            "fraction": tally(outlier_counts, token_mask.sum(-1), batch.clusters),
            "affected": (outlier_counts > 0).sum(0),
            "ratio": tally(max_ratios),
            "largest": torch.stack([max_norms.amax(0), max_ratios.amax(0)]),
            "histogram": compute_norm_histogram(record.norms.transpose(0, 1).flatten(1)),
            "other_norms": tally(record.special_token_norms),
        }
        position_counts = torch.stack([record.outliers.sum(0), token_mask.sum(0)])
        if self.extractor.model.vision:
            return sums | {
                "positions": position_counts,
                "masks": [(batch.index, pack_bits(record.outliers.flatten(1)))],
            }
        assert self.extractor.model.text
        token_ids = batch.inputs["input_ids"].flatten().long()
        flags = torch.stack([token_mask[:, 0], record.outliers.any(1)]).flatten(1).long()
        return sums | {
            "positions": torch.nn.functional.pad(position_counts, (0, MAX_TEXT_POSITIONS - position_counts.shape[-1])),
            # (occurrences or outliers, token id)
            "token_counts": flags.new_zeros(2, self.extractor.model.text.vocabulary_size).index_add_(
                1, token_ids, flags
            ),
        }

    def sum_moments_by_outlier_group(self, hidden_states: Tensor, token_mask: Tensor | None) -> Tensor:
        """Sums `hidden_states` over tokens. The result has shape (sum or sum of squares, outlier or normal, width)."""
        norms = token_norms(hidden_states)
        if token_mask is not None:
            padding_mask = ~token_mask.to(hidden_states.device)
            norms = norms.masked_fill(padding_mask, torch.nan)
            hidden_states = hidden_states.masked_fill(padding_mask[..., None], 0)
        outlier_mask = self.extractor.outlier_rule(norms)
        group_masks = torch.stack([outlier_mask, ~outlier_mask], 1).float()
        return torch.stack([(group_masks @ hidden_states).sum(0), (group_masks @ hidden_states.square()).sum(0)])

    def compute_attention_per_key(self, pattern: Tensor, batch: Batch) -> Tensor:
        """Returns (batch, key) attention averaged over heads: the class token's, or else the mean over queries."""
        model = self.extractor.model
        if model.vision and model.layout.has_class_token:
            return pattern[:, :, 0].float().mean(1)
        head_mean = pattern.mean(1, dtype=torch.float32)
        if batch.real is None:
            return head_mean[:, self.extractor.prefix_length :].mean(1)
        query_mask = batch.real.to(head_mean.device)[..., None].clone()
        query_mask[:, 0] = False  # a decoder's first token can attend only to itself
        return head_mean.masked_fill(~query_mask, 0).sum(1) / query_mask.sum(1)

    def tally_attention_by_key_group(self, batch: Batch, record: NormRecord, attention: Tensor) -> Accumulators:
        """Tallies, for each group of keys, the attention that it receives and its value under uniform attention."""
        prefix_length, key_count = self.extractor.prefix_length, attention.shape[-1]
        positions = torch.arange(key_count, device=attention.device)
        special_count = key_count - record.norms.shape[-1]
        key_masks = {"outliers": torch.nn.functional.pad(record.outliers.any(1), (special_count, 0))}
        uniform = torch.full_like(attention[:, 0], 1 / key_count)
        if batch.real is None:
            if register_count := self.extractor.model.layout.registers:
                first_register = prefix_length - register_count
                key_masks["trained registers"] = (first_register <= positions) & (positions < prefix_length)
            if special_count > prefix_length:
                key_masks["added register"] = positions == prefix_length
        else:
            key_masks["first token"] = positions == 0
            visible = batch.real[:, None].expand(-1, key_count, -1).float()
            visible = visible.tril() if self.extractor.model.is_causal else visible
            uniform = self.compute_attention_per_key((visible / visible.sum(-1, keepdim=True))[:, None], batch)
        stacked = torch.stack([attention, uniform[:, None].expand_as(attention)], 1)
        has_query = uniform.isfinite().all(-1)[:, None, None]  # false for a text of one token
        return {
            name: tally(
                (stacked * mask.expand_as(uniform)[:, None, None]).sum(-1).where(has_query, 0),
                has_query,
                batch.clusters,
            )
            for name, mask in key_masks.items()
        }

    def collect_example_token_maps(self, batch: Batch, maps: dict[str, Tensor]) -> Accumulators:
        """Returns the per-token maps of the report's examples by input index. Texts get `MAX_REPORT_TOKENS` columns."""

        def copy_map(values: Tensor) -> Tensor:
            if batch.real is None:
                return values.float().clone()
            return torch.nn.functional.pad(values.float(), (0, MAX_REPORT_TOKENS - values.shape[-1]))

        return {
            index: {name: copy_map(values[row]) for name, values in maps.items()}
            for row, index in enumerate(batch.index)
            if index in self.example_indices
        }


def merge_scan_sums(total: Accumulators, batch_sums: Accumulators) -> Accumulators:
    """Adds the sums, except for "largest", which is reduced by maximum."""
    return add_nested(total, batch_sums) | {"largest": torch.maximum(total["largest"], batch_sums["largest"])}


def pack_bits(mask: Tensor) -> Tensor:
    """Computes `np.packbits(mask, axis=1)` on the device."""
    bits = torch.nn.functional.pad(mask.to(torch.uint8), (0, -mask.shape[1] % 8)).unflatten(1, (-1, 8))
    shifts = torch.arange(7, -1, -1, device=mask.device).to(torch.uint8)
    return (bits << shifts).sum(-1).to(torch.uint8)


def unpack_outlier_masks(extractor: NormExtractor, sums: Accumulators, image_indices: Sequence[int]) -> np.ndarray:
    """Returns the (image, layer, patch) outlier masks of scanned images."""
    shape = (extractor.model.depth, int(np.prod(extractor.model.layout.grid)))
    packed = np.stack([sums["masks"][index] for index in image_indices])
    return np.unpackbits(packed, axis=1, count=shape[0] * shape[1]).reshape(-1, *shape).astype(bool)


def find_peak_norm_ratio_layer(sums: Accumulators) -> int:
    """Returns the layer with the highest mean ratio of an input's largest norm to its median norm.

    A layer qualifies if at least half as many inputs have outliers there as in the most affected layer.
    """
    ratios, affected_counts = (sums["ratio"][0] / sums["ratio"][1]).nan_to_num(), sums["affected"]
    ratios = ratios * (affected_counts >= affected_counts.max() / 2)
    return int((ratios >= ratios.max() * (1 - 1e-5)).int().argmax())  # the first of the layers that tie up to rounding


def build_scan_tables(scanner: NormScanner, scans: ScansByCondition, peak_layer: int) -> dict[str, pd.DataFrame]:
    """Builds the scan's tables, omitting empty ones."""
    model, baseline_sums = scanner.extractor.model, scans["original"]
    builders = {"outliers": build_outlier_table, "attention": build_key_group_attention_table}
    builders |= {"other_tokens": build_special_token_norm_table} if model.vision else {}
    tables = {
        name: pd.concat({key: build_table(scanner, sums) for key, sums in scans.items()}, names=["condition"])
        .reset_index("condition")
        .reset_index(drop=True)
        for name, build_table in builders.items()
    }
    tables |= {
        "positions": build_outlier_position_table(scanner, baseline_sums, peak_layer),
        "dimensions": build_outlier_dimension_table(baseline_sums),
    }
    tables |= (
        {"images": build_image_outlier_count_table(scanner, scans, peak_layer)}
        if model.vision
        else {"tokens": build_outlier_token_table(scanner, baseline_sums)}
    )
    return {name: table for name, table in tables.items() if len(table)}


def build_outlier_table(scanner: NormScanner, sums: Accumulators) -> pd.DataFrame:
    """Returns each layer's outlier fraction and norm statistics."""
    fraction, low, high = estimate_proportion(sums["fraction"])
    columns = {
        "layer": range(len(fraction)),
        "fraction": fraction,
        "median_norm": compute_histogram_median(sums["histogram"]),
        "max_norm": sums["largest"][0].double(),
        "low": low,
        "high": high,
        "inputs_affected": sums["affected"].double() / len(scanner.data),
        "mean_ratio": estimate(sums["ratio"]).mean,
        "max_ratio": sums["largest"][1].double(),
    }
    return pd.DataFrame(columns)


def build_special_token_norm_table(scanner: NormScanner, sums: Accumulators) -> pd.DataFrame:
    """Returns the mean norm of each non-patch token in each layer."""
    names = [*scanner.extractor.model.layout.prefix_names, "added register"]
    norms = estimate(sums["other_norms"]).mean
    rows = [(layer, names[token], norm) for (token, layer), norm in np.ndenumerate(norms.T.numpy())]
    return pd.DataFrame(rows, columns=["layer", "token", "norm"])


def build_key_group_attention_table(scanner: NormScanner, sums: Accumulators) -> pd.DataFrame:
    """Returns the attention to each group of keys in each layer. "chance" is the value under uniform attention."""
    rows = []
    for target, tallies in sums.get("attention", {}).items():
        (mean, chance), (low, _), (high, _) = (values.tolist() for values in estimate(tallies, (0, 1)))
        if target != "outliers" or sums["affected"].any():
            rows += [(layer, target, *row) for layer, row in enumerate(zip(mean, low, high, chance, strict=True))]
    return pd.DataFrame(rows, columns=["layer", "target", "attention", "low", "high", "chance"])


def build_outlier_position_table(scanner: NormScanner, sums: Accumulators, peak_layer: int) -> pd.DataFrame:
    """Returns, for each position, the fraction of inputs that have an outlier there at `peak_layer`."""
    outlier_counts, input_counts = sums["positions"][:, peak_layer].numpy()
    positions, model = np.flatnonzero(input_counts), scanner.extractor.model
    coordinates = {"position": positions}
    if model.vision:
        coordinates = dict(zip(("row", "column"), np.divmod(positions, model.layout.grid[1]), strict=True))
    fractions = outlier_counts[positions] / input_counts[positions]
    return pd.DataFrame({"layer": peak_layer, **coordinates, "fraction": fractions, "inputs": input_counts[positions]})


def build_outlier_dimension_table(sums: Accumulators) -> pd.DataFrame:
    """Returns, for each layer with outliers, the dimensions that contribute most to their squared norm."""
    rows = []
    for layer in sums["affected"].nonzero().flatten().tolist():
        outlier_count, token_count = sums["fraction"][:2, layer]
        totals, squares = sums["dimensions"][layer]
        fractions = squares / squares.sum(1, keepdim=True)
        means = totals / torch.stack([outlier_count, token_count - outlier_count])[:, None]
        for dimension in fractions[0].argsort(descending=True)[:TOP_DIMENSION_COUNT].tolist():
            rows.append((layer, dimension, *fractions[:, dimension].tolist(), *means[:, dimension].tolist()))
    return pd.DataFrame(rows, columns=["layer", "dimension", "share", "normal_share", "mean", "normal_mean"])


def build_image_outlier_count_table(scanner: NormScanner, scans: ScansByCondition, peak_layer: int) -> pd.DataFrame:
    """Returns each image's outlier count at `peak_layer`, in one column per condition."""
    data = scanner.data
    table = pd.DataFrame({"image": range(len(data)), "name": data.names, "layer": peak_layer})
    for column, sums in zip(("outliers", "outliers_cured"), scans.values(), strict=False):
        table[column] = [
            int(unpack_outlier_masks(scanner.extractor, sums, [index])[0, peak_layer].sum())
            for index in range(len(data))
        ]
    return table.assign(label=data.labels) if data.labels else table


def build_outlier_token_table(scanner: NormScanner, sums: Accumulators) -> pd.DataFrame:
    """Returns the tokens that are most often an outlier at any layer."""
    (occurrences, outlier_counts), tokenizer = (
        sums["token_counts"].tolist(),
        getattr(scanner.data, "tokenizer", None) or scanner.extractor.model.tokenizer,
    )
    token_ids = sorted(np.flatnonzero(outlier_counts).tolist(), key=lambda token: (-outlier_counts[token], token))
    rows = [
        (
            tokenizer.decode([token]),
            outlier_counts[token],
            occurrences[token],
            outlier_counts[token] / occurrences[token],
        )
        for token in token_ids[:TOP_TOKEN_COUNT]
    ]
    return pd.DataFrame(rows, columns=["token", "outliers", "occurrences", "fraction"])


def build_scan_examples(scanner: NormScanner, scans: ScansByCondition, peak_layer: int) -> dict[str, Any]:
    """Builds `Result.examples`: the report's metadata, sample inputs with per-token maps, and norm histograms."""
    extractor, data, example_indices = scanner.extractor, scanner.data, sorted(scanner.example_indices)
    metadata = {
        "peak": peak_layer,
        "unit": extractor.token_noun,
        "rule": str(extractor.outlier_rule),
        "ratio": extractor.outlier_rule.ratio,
    }
    metadata |= {"names": [data.names[index][:200] for index in example_indices], "conditions": list(scans)}
    examples: dict[str, Any] = {"about": metadata}
    max_length = None
    if isinstance(data, TextDataset):
        metadata["words"] = tokens = [data.decode_tokens(index)[:MAX_REPORT_TOKENS] for index in example_indices]
        max_length = max(map(len, tokens))
    elif vision := extractor.model.vision:
        layout = extractor.model.layout
        metadata |= {
            "grid": list(layout.grid),
            "class_token": layout.has_class_token,
            "watched": len(scanner.attention_indices),
        }
        pixels = layout.crop_to_patch_grid(data.load_batch(example_indices).inputs["pixel_values"])
        pool_size = max(min(pixels.shape[-2:]) // 224, 1)  # the report shows only thumbnails
        examples["pictures"] = np.stack(
            [vision.denormalize_image(image) for image in torch.nn.functional.avg_pool2d(pixels, pool_size)]
        )
    for condition, sums in scans.items():
        for name in sums["maps"][example_indices[0]]:
            maps = torch.stack([sums["maps"][index][name] for index in example_indices])[..., :max_length]
            examples[f"{condition}_{name}"] = (maps.bool() if name == "outlier" else maps).numpy()
        coarse_counts = sums["histogram"].unflatten(1, (-1, BINS_PER_OCTAVE // COARSE_BINS_PER_OCTAVE)).sum(-1)
        examples[f"{condition}_histogram"] = coarse_counts.numpy()
    examples["histogram_norms"] = 2 ** (
        HISTOGRAM_RANGE[0] + (np.arange(coarse_counts.shape[1]) + 0.5) / COARSE_BINS_PER_OCTAVE
    )
    return examples
