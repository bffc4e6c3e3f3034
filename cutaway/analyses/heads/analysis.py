"""Scores attention heads on patterns, and collects quantized attention maps of a few inputs for the report."""

from collections.abc import Mapping, Sequence
from math import isqrt
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.analyses.heads.report import build_trend_rows, format_summary
from cutaway.data.batching import Batch, InputDataset
from cutaway.data.texts import TextDataset
from cutaway.errors import raise_unless
from cutaway.evaluation.attention import (
    build_attention_reader_hooks,
    build_token_metadata,
    check_attention_memory,
    list_attention_layers,
)
from cutaway.evaluation.attention_maps import quantize_attention, select_chunk_queries, select_image_queries
from cutaway.models.loading import ModelSource
from cutaway.models.model import Model
from cutaway.probes.heads import (
    AttentionChunk,
    HeadScorer,
    build_head_score_table,
    build_offset_table,
    tally_head_sums,
)
from cutaway.probes.patterns import PATTERNS, Pattern
from cutaway.report.attention import MASKED_KEY_CODE
from cutaway.report.measures import select_association_pattern
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis
from cutaway.runtime.context import RunContext
from cutaway.runtime.runner import add_nested
from cutaway.runtime.series import SeriesSpec
from cutaway.user_code import load_user_function

MAX_EXAMPLE_TEXTS, MAX_TEXT_EXAMPLE_BYTES, MAX_EXAMPLE_TOKENS = 4, 4_000_000, 96
MAX_EXAMPLE_IMAGES, MAX_IMAGE_EXAMPLE_BYTES = 2, 20_000_000
DOMINANT_OFFSET_FRACTION = 0.75  # a local head with this fraction of its score at one offset is 'previous' or 'next'


@analysis(series=SeriesSpec(build_trend_rows))
def heads(
    context: RunContext,
    model: ModelSource,
    data: str | Any = None,
    *,
    patterns: Sequence[str | Pattern] | Mapping[str, Pattern] = (),
    threshold: float = 0.5,
) -> Result:
    """Scores every attention head on seven patterns in one pass, with chance levels and confidence intervals.

    The patterns detect duplicate-token heads ('association', and 'variable' for LEGO variables alone), local heads
    ('local', 'previous', 'next'), induction heads ('induction') and attention sinks ('broadcast').

    Args:
        model: A hub name, a directory or a weights file. Several, or a directory of checkpoint-N, form a series.
        data: 'lego' (the default), 'prose', a text file with one input per line, a table, or images.
        patterns: Custom patterns to score in addition: functions, or 'file.py:function'.
        threshold: A head is detected if its confidence interval starts at least this fraction of the way from chance
            to 1.

    Returns:
        A result with the tables 'heads', 'offsets' and 'roles'.

    Raises:
        CutawayError: If an option is invalid, the model or data cannot be loaded, or the model has no attention.
    """
    raise_unless(0 <= threshold <= 1, f"`threshold` must be between 0 and 1, got {threshold}.")
    patterns_by_name = PATTERNS | resolve_custom_patterns(patterns)
    network = context.load_model(model)
    layers = list_attention_layers(network)
    inputs = context.load_data(network, data, default_task="lego")
    check_attention_memory(network, inputs, len(patterns_by_name))
    collector = AttentionExampleCollector(network, inputs)

    def measure_batch(batch: Batch) -> dict[str, Any]:
        scorer = HeadScorer(build_token_metadata(network, batch), patterns_by_name)
        sums: dict[int, dict[str, Tensor]] = {}
        records = collector.create_empty_attention_records(batch, scorer.target_masks)

        def score_chunk(layer: int, chunk: AttentionChunk) -> None:
            sums[layer] = add_nested(sums.get(layer, {}), scorer(chunk))
            collector.record_attention(records, batch, layer, chunk)

        with network.hooks(build_attention_reader_hooks(score_chunk)):
            network(batch.inputs, stop=layers[-1])
        return {
            "sums": {layer: tally_head_sums(layer_sums, batch.clusters) for layer, layer_sums in sums.items()},
            "examples": records,
        }

    with context.time_stage("measuring"):
        total = context.sum_batches(inputs, measure_batch, "heads")
    head_table = build_head_score_table(total["sums"], list(patterns_by_name), threshold)
    offset_table = build_offset_table(total["sums"], images=network.vision is not None)
    role_table = build_head_role_table(head_table, offset_table)
    descriptions = {name: describe_pattern(name, pattern) for name, pattern in patterns_by_name.items()}
    notes = []
    if skipped_layers := sorted(set(range(network.depth)) - set(layers)):
        notes.append(f"Blocks {', '.join(map(str, skipped_layers))} have no attention that can be read.")
    return Result(
        format_summary(head_table, role_table, descriptions),
        {"heads": head_table, "offsets": offset_table, "roles": role_table},
        {"meanings": descriptions, **collector.build_examples(total["examples"])},
        notes,
    )


def resolve_custom_patterns(patterns: Sequence[str | Pattern] | Mapping[str, Pattern]) -> dict[str, Pattern]:
    """Loads the user's patterns, and returns them by name. Names of built-in patterns in a sequence are ignored."""
    if not isinstance(patterns, Mapping):
        items = [patterns] if isinstance(patterns, str) or callable(patterns) else patterns
        for name in (item for item in items if isinstance(item, str) and ":" not in item):
            raise_unless(
                name in PATTERNS, f"Unknown pattern {name!r} in `patterns`. Pass a custom pattern as file.py:function."
            )
        functions = [
            load_user_function(item) if isinstance(item, str) else item for item in items if item not in PATTERNS
        ]
        patterns = {getattr(function, "__name__", "own"): function for function in functions}
        raise_unless(
            len(patterns) == len(functions), "Two of `patterns` have the same name. Pass them as {name: function}."
        )
    for name in patterns:
        raise_unless(name not in PATTERNS, f"The name {name!r} in `patterns` belongs to a built-in pattern. Rename it.")
    return dict(patterns)


def describe_pattern(name: str, pattern: Pattern) -> str:
    return pattern.__doc__ or "" if name in PATTERNS else f"the targets of {name}"


def build_head_role_table(head_table: pd.DataFrame, offset_table: pd.DataFrame) -> pd.DataFrame:
    """Returns one row per head: its strongest detected pattern, if any, and the nearby offset with most attention."""
    scores = head_table.pivot(index=["layer", "head"], columns="pattern", values="score")
    association_pattern = select_association_pattern(head_table)
    detected = head_table[
        head_table.detected & ~head_table.pattern.isin({"association", "variable"} - {association_pattern})
    ]
    ranked = detected.assign(margin=(detected.score - detected.chance) / (1 - detected.chance)).sort_values("margin")
    role = ranked.groupby(["layer", "head"]).pattern.last().reindex(scores.index).replace("variable", "association")
    for name in ("previous", "next"):
        role = role.mask((role == "local") & (scores[name] >= DOMINANT_OFFSET_FRACTION * scores["local"]), name)
    peaks = offset_table.sort_values("mass").dropna(subset="mass").groupby(["layer", "head"]).last()
    peaks = peaks.drop(columns=["low", "high", "query_fraction"]).reindex(scores.index)
    peaks = peaks.astype(dict.fromkeys(peaks.columns.drop("mass"), "Int64"))
    role = role.astype("str").where(role.notna())  # pandas 2 casts a missing role to "nan"
    return pd.concat([role.rename("role"), peaks.add_prefix("peak_")], axis=1).reset_index()


class AttentionExampleCollector:
    """Collects attention within a byte budget: on the start of the first texts, or a query grid of the first images.

    Attributes:
        query_indices: By input index, the query positions to store.
        key_counts: By input index, the number of leading keys to store.
    """

    def __init__(self, model: Model, data: InputDataset) -> None:
        self.model, self.data = model, data
        head_count = sum(block.head_count for block in model.blocks)
        self.query_indices: dict[int, list[int]] = {}
        self.key_counts: dict[int, int] = {}
        if isinstance(data, TextDataset):
            max_tokens, used_bytes = min(MAX_EXAMPLE_TOKENS, isqrt(MAX_TEXT_EXAMPLE_BYTES // head_count)), 0
            for index in range(min(MAX_EXAMPLE_TEXTS, len(data))):
                token_count = min(data.get_token_count(index), max_tokens)
                if (used_bytes := used_bytes + head_count * token_count**2) <= MAX_TEXT_EXAMPLE_BYTES:
                    self.query_indices[index], self.key_counts[index] = list(range(token_count)), token_count
        elif model.vision:
            prefix, (rows, columns) = model.layout.prefix, model.layout.grid
            token_count = prefix + rows * columns
            max_query_count = MAX_IMAGE_EXAMPLE_BYTES // (token_count * head_count * MAX_EXAMPLE_IMAGES)
            queries = select_image_queries(prefix, (rows, columns), max_query_count)
            for index in range(min(MAX_EXAMPLE_IMAGES, len(data))):
                self.query_indices[index], self.key_counts[index] = queries, token_count

    def create_empty_attention_records(self, batch: Batch, target_masks: Tensor) -> dict[int, dict[str, Any]]:
        """Returns a record for `record_attention` to fill for each example in `batch`, by input index."""
        return {
            index: {
                "targets": select_chunk_queries(
                    target_masks[row, ..., : self.key_counts[index]], self.query_indices[index]
                ),
                "attention": {},
            }
            for row, index in enumerate(batch.index)
            if index in self.query_indices
        }

    def record_attention(
        self, records: dict[int, dict[str, Any]], batch: Batch, layer: int, chunk: AttentionChunk
    ) -> None:
        """Quantizes the stored queries of `chunk` to bytes, and appends them to `records`."""
        for index, record in records.items():
            row, key_count = batch.index.index(index), self.key_counts[index]
            pattern, mask = (
                select_chunk_queries(maps[row, ..., :key_count], self.query_indices[index], chunk.query_start)
                for maps in (chunk.pattern, chunk.attention_mask)
            )
            codes = F.pad(quantize_attention(pattern, mask), (0, key_count - pattern.shape[-1]), value=MASKED_KEY_CODE)
            record["attention"].setdefault(layer, []).append(codes)

    def build_examples(self, records: dict[int, dict[str, Any]]) -> dict[str, Any]:
        """Converts `records` to entries of `Result.examples`."""
        examples: dict[str, Any] = {"inputs": []}
        for number, (index, record) in enumerate(sorted(records.items())):
            metadata: dict[str, Any] = {"name": self.data.names[index][:80], "queries": self.query_indices[index]}
            if isinstance(self.data, TextDataset):
                metadata |= {
                    "tokens": self.data.decode_tokens(index)[: self.key_counts[index]],
                    "length": self.data.get_token_count(index),
                }
            elif self.model.vision:
                metadata |= vars(self.model.layout)
                pixels = self.data.load_batch([index]).inputs["pixel_values"][0]
                examples[f"picture{number}"] = self.model.vision.denormalize_image(pixels)
            examples["inputs"].append(metadata)
            layer_codes = [torch.cat(chunks, 1) for chunks in record["attention"].values()]
            examples[f"attention{number}"] = torch.cat(layer_codes).numpy()
            examples[f"targets{number}"] = record["targets"].numpy()
        return examples
