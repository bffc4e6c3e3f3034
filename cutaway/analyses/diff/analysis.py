"""The `diff` analysis: locates silent bugs by finding where two models, or two runs of one model, diverge."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch

from cutaway.analyses.diff.activations import (
    build_head_change_table,
    build_layer_table,
    build_site_comparison_table,
    compare_records,
    find_common_sites,
    merge_comparison_sums,
    record_activations_and_scores,
    record_each_input_separately,
)
from cutaway.analyses.diff.report import (
    format_comparison_summary,
    format_consistency_summary,
    format_perturbation_summary,
)
from cutaway.analyses.diff.weights import (
    PERTURBATION_LEVELS,
    PerturbationType,
    compare_weights,
    measure_perturbation_sensitivity,
)
from cutaway.data.batching import Batch, InputDataset
from cutaway.data.texts import TextDataset
from cutaway.errors import CutawayError, raise_unless
from cutaway.evaluation.attention import build_token_metadata, check_attention_memory
from cutaway.models.adapters.state_dicts import is_weights_file
from cutaway.models.loading import ModelSource
from cutaway.models.model import Model
from cutaway.probes.heads import HeadScorer
from cutaway.probes.patterns import PATTERNS
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis
from cutaway.runtime.context import RunContext


@analysis
def diff(
    context: RunContext,
    model_a: ModelSource,
    model_b: ModelSource | None = None,
    data: str | Any = None,
    *,
    dtype_b: Literal["float32", "bfloat16", "float16"] | None = None,
    device_b: str | None = None,
    revision_b: str | None = None,
    tolerance: float | None = None,
    damage: Sequence[PerturbationType] = (),
) -> Result:
    """Runs two models on the same inputs, and reports the first layer where they diverge.

    Given one model and no option for model B, checks that repeated runs and different batch sizes agree.

    Args:
        model_a: A hub name, a directory or a weights file. Its tokenizer or preprocessing is used for both models.
        model_b: The model to compare with; `model_a` by default.
        data: "prose" (the default for text), "lego", a text file with one input per line, a table, or images.
        dtype_b: Run model B in this precision.
        device_b: Run model B on this device.
        revision_b: Load model B from this branch, tag or commit.
        tolerance: The relative error above which the models diverge; by default, the most that rounding can explain.
        damage: Also measure model A's loss under increasing perturbation of each block's weights: "noise", "zeros" or
            both.

    Returns:
        A result with the table "layers". A comparison adds "sites" (hook points), "weights" and, for attention
        models, "heads". A check of one model adds "checks". Weight perturbation adds "damage".

    Raises:
        CutawayError: If an option is invalid, if a model or the data cannot be loaded, if the blocks' shapes differ,
            or if model B cannot take model A's tokens.
    """
    damage = [damage] if isinstance(damage, str) else damage  # type: ignore[list-item]
    raise_unless(
        set(damage) <= set(PERTURBATION_LEVELS),
        f"`damage` takes {' and '.join(map(repr, PERTURBATION_LEVELS))}, got {list(damage)}.",
    )
    raise_unless(tolerance is None or tolerance >= 0, f"`tolerance` cannot be negative, got {tolerance}.")
    overrides_b = {
        name: value for name, value in {"dtype": dtype_b, "device": device_b, "revision": revision_b}.items() if value
    }
    sources = [model_a, model_a if model_b is None else model_b]
    is_bare = [isinstance(source, str | Path) and is_weights_file(str(source)) for source in sources]
    # With two sources, `architecture` applies to the bare weights files if there are any, and `revision` only to A.
    load_options: list[dict[str, Any]] = [
        {} if needs_architecture or not any(is_bare) else {"architecture": None} for needs_architecture in is_bare
    ]
    network_a = context.load_model(sources[0], **load_options[0])
    inputs = context.load_data(network_a, data, windows=True)
    if model_b is None and not overrides_b:
        result = compare_repeated_and_unbatched_passes(context, network_a, inputs, tolerance)
    else:
        revision_override = {} if model_b is None else {"revision": None}
        network_b = context.load_model(sources[1], "model_b", **load_options[1] | revision_override | overrides_b)
        result = compare_models(context, network_a, network_b, inputs, tolerance)
    if damage:
        table, measure = measure_perturbation_sensitivity(context, network_a, inputs, damage)
        result.tables["damage"], result.examples["measure"] = table, measure
        result.finding = "\n".join([result.finding, *format_perturbation_summary(table, measure)])
    return result


def compare_models(
    context: RunContext, model_a: Model, model_b: Model, data: InputDataset, tolerance: float | None
) -> Result:
    """Compares two models' activations, weights and attention heads."""
    notes = validate_and_note_model_differences(model_a, model_b, data)
    sites = find_common_sites(model_a, model_b)
    should_score_heads = all(can_score_heads(model) for model in (model_a, model_b))
    if should_score_heads:
        check_attention_memory(model_a, data, len(PATTERNS))

    def compare_batch(batch: Batch) -> dict[str, Any]:
        scorer = HeadScorer(build_token_metadata(model_a, batch)) if should_score_heads else None
        record_a, record_b = (
            record_activations_and_scores(model, batch.inputs, sites, scorer) for model in (model_a, model_b)
        )
        return compare_records(record_a, record_b, batch)

    with context.time_stage("measuring"):
        sums = context.sum_batches(data, compare_batch, "diff", combine=merge_comparison_sums)
        weight_table = compare_weights(model_a, model_b)
    site_table = build_site_comparison_table(sums["sites"], sites)
    tables = {"layers": build_layer_table(site_table), "sites": site_table, "weights": weight_table}
    tables |= {"heads": build_head_change_table(sums["heads"])} if sums["heads"] else {}
    notes += ["The outputs differ in shape, so they are not compared."] * ("output" not in sums["sites"])
    if tolerance is None:
        tolerance = get_default_tolerance(
            model_a, model_b, (model_a.dtype, model_a.device.type) == (model_b.dtype, model_b.device.type)
        )
    return Result(
        "\n".join(format_comparison_summary(tables, tolerance, not (model_a.notes or model_b.notes))),
        tables,
        {"tolerance": tolerance},
        notes,
    )


def compare_repeated_and_unbatched_passes(
    context: RunContext, model: Model, data: InputDataset, tolerance: float | None
) -> Result:
    """Compares a batched forward pass with a repeat of it, and with unbatched passes."""
    sites = find_common_sites(model, model)

    def compare_batch(batch: Batch) -> dict[str, Any]:
        batched_record = record_activations_and_scores(model, batch.inputs, sites)
        return {
            "repeat": compare_records(batched_record, record_activations_and_scores(model, batch.inputs, sites), batch),
            "alone": compare_records(batched_record, record_each_input_separately(model, batch, sites), batch),
        }

    with context.time_stage("measuring"):
        sums_by_check = context.sum_batches(data, compare_batch, "diff", combine=merge_comparison_sums)
    site_tables = {check: build_site_comparison_table(sums["sites"], sites) for check, sums in sums_by_check.items()}
    checks = pd.concat(site_tables, names=["check"]).reset_index("check").reset_index(drop=True)
    tolerance = get_default_tolerance(model, model, False) if tolerance is None else tolerance
    lines, notes = format_consistency_summary(checks, tolerance), []
    if not model.is_padding_invariant:
        lines.insert(0, "Padding changes this model's output, so only texts of equal length can be batched together.")
    if all(len(batch) == 1 for batch in data.make_batch_indices(context.batch_size)):
        notes.append("Every batch had one input, so batch sizes were not compared. Set `batch_size` to 2 or more.")
    tables = {"layers": build_layer_table(site_tables["alone"]), "checks": checks}
    return Result("\n".join(lines), tables, {"tolerance": tolerance}, notes)


def get_default_tolerance(model_a: Model, model_b: Model, same_arithmetic: bool) -> float:
    """Returns the relative error that summation order and floating-point precision can explain."""
    if same_arithmetic:
        return 1e-5
    return max(1e-4, *(8 * torch.finfo(model.dtype).eps for model in (model_a, model_b)))


def can_score_heads(model: Model) -> bool:
    try:
        return any(block.head_count for block in model.blocks) and bool(model.text or model.layout)
    except CutawayError:
        return False


def validate_and_note_model_differences(model_a: Model, model_b: Model, data: InputDataset) -> list[str]:
    """Returns notes on differences in depth, tokenizer and preprocessing. Disables padding if it affects `model_b`.

    Raises:
        CutawayError: If the blocks' output shapes differ, or `data` exceeds the vocabulary or context of `model_b`.
    """
    shapes = [[block.output_shape for block in model.blocks] for model in (model_a, model_b)]
    for layer, (shape_a, shape_b) in enumerate(zip(*shapes, strict=False)):
        raise_unless(
            shape_a == shape_b,
            f"The models cannot be compared: block {layer} gives shape {shape_a[1:]} in A and {shape_b[1:]} in B.",
        )
    notes = []
    if model_a.depth != model_b.depth:
        notes.append(f"A has {model_a.depth} blocks and B has {model_b.depth}; blocks of equal index are compared.")
    if isinstance(data, TextDataset) and model_b.text:
        max_token_id = max(int(row[0].max()) for row in data.token_rows)
        raise_unless(
            max_token_id < model_b.text.vocabulary_size,
            f"B's vocabulary of {model_b.text.vocabulary_size:,} tokens is too small for A's token id {max_token_id}, "
            "so the models cannot take the same inputs.",
        )
        max_token_count = max(map(data.get_token_count, range(len(data))))
        raise_unless(
            max_token_count <= (model_b.text.context_length or max_token_count),
            f"The longest input has {max_token_count} tokens, which exceeds B's context length. "
            f"Use `max_length={model_b.text.context_length}`.",
        )
        data.allows_padding = data.allows_padding and model_b.is_padding_invariant
        try:
            ids_a, ids_b = (model.tokenizer(data.names[:64], verbose=False).input_ids for model in (model_a, model_b))
            tokens_match = ids_a == ids_b
        except CutawayError:  # B has no tokenizer
            tokens_match = True
        notes += ["B's tokenizer encodes these texts differently. Both models were given A's tokens."] * (
            not tokens_match
        )
    if model_a.vision and model_b.vision:
        pixels_a, pixels_b = (
            vision.make_example_inputs()["pixel_values"] for vision in (model_a.vision, model_b.vision)
        )
        if not torch.allclose(pixels_a, pixels_b, atol=1e-5):
            notes.append(f"B's preprocessing differs: {model_b.vision.description}. Both models were given A's.")
    return notes
