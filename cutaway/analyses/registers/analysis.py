"""The `registers` analysis: locates high-norm tokens, probes their content, and adds test-time registers."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from cutaway.analyses.registers.export import write_patch_features
from cutaway.analyses.registers.extraction import ActivationDiskCache, NormExtractor
from cutaway.analyses.registers.neurons import (
    RegisterEvaluator,
    build_selection_from_saved_neurons,
    select_register_neurons,
)
from cutaway.analyses.registers.probing import OutlierProber
from cutaway.analyses.registers.report import build_trend_rows, format_summary
from cutaway.analyses.registers.scan import (
    Accumulators,
    NormScanner,
    build_scan_examples,
    build_scan_tables,
    find_peak_norm_ratio_layer,
    merge_scan_sums,
)
from cutaway.backends.devices import get_device_tuning_parameters
from cutaway.data.batching import Batch
from cutaway.errors import UnsupportedModelError, raise_unless
from cutaway.evaluation.attention import check_attention_memory
from cutaway.models.loading import ModelSource
from cutaway.models.registers import RegisterNeurons, validate_token_insertion
from cutaway.probes.norms import OutlierRule
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis
from cutaway.runtime.context import RunContext
from cutaway.runtime.runner import add_nested
from cutaway.runtime.series import SeriesSpec


@analysis(series=SeriesSpec(build_trend_rows, file_options=["export"]))
def registers(
    context: RunContext,
    model: ModelSource,
    data: str | Any = None,
    *,
    ratio: float = OutlierRule.ratio,
    norm: float | None = None,
    probes: bool = True,
    cure: bool = True,
    neurons: str | int | Path | RegisterNeurons | None = None,
    export: Sequence[Literal["original", "register"]] = (),
    layer: int | None = None,
) -> Result:
    """Finds high-norm outlier tokens. In a vision transformer, also probes them and adds a test-time register.

    Args:
        model: A hub name, a directory or a weights file. Several, or a directory of checkpoint-N, make a series.
        data: An image, a directory of images (subdirectories are classes), a table or a dataset; text for a text
            model. Built-in photographs or prose by default.
        ratio: A token is an outlier if its norm exceeds this multiple of the median norm in its image or text.
        norm: An absolute norm threshold for outliers, which replaces `ratio`.
        probes: Fit probes that measure what information the outliers contain.
        cure: Add a test-time register: find the register neurons, and move their activations to an added token.
        neurons: The number of neurons to move, or the neurons.json of an earlier run. By default, as few as suffice.
        export: Write every image's patch features and outlier mask: unmodified, with the register, or both.
        layer: Probe, compare and export the residual stream after this block, instead of the final features.

    Returns:
        A result with per-block outlier statistics in the table "outliers". Where they apply, it also has the tables
        "positions", "dimensions", "attention", "tokens", "other_tokens", "images", "similarity", "probes", "neurons",
        "search" and "cure" (the evaluation of the test-time register).

    Raises:
        CutawayError: If an option is invalid or does not apply to the model, if the model or data cannot be loaded,
            or if the activations are not finite.
    """
    outlier_rule = OutlierRule(ratio, norm)
    neuron_count, saved_neurons = parse_neurons_option(neurons)
    exports = [export] if isinstance(export, str) else list(export)
    raise_unless(
        set(exports) <= {"original", "register"}, f"`export` takes 'original', 'register' or both, got {exports}."
    )
    requires_register = neurons is not None or "register" in exports
    raise_unless(
        cure or not requires_register,
        "`neurons` and `export='register'` require a test-time register, so remove `cure=False`.",
    )
    extractor, notes = NormExtractor(context.load_model(model), outlier_rule, layer), list[str]()
    vision = extractor.model.vision
    raise_unless(
        vision or not (requires_register or exports or layer is not None),
        f"`neurons`, `export` and `layer` are for images, but {extractor.model.name} is a text model.",
    )
    if requires_register:
        check_register_support(extractor, saved_neurons)
    # On a GPU, repeating a forward pass is as fast as reading its result from disk.
    cache = ActivationDiskCache(
        enabled=bool(vision)
        and (probes or cure)
        and not get_device_tuning_parameters(extractor.model.device).is_asynchronous
    )
    scanner = NormScanner(context, extractor, context.load_data(extractor.model, data), cache)
    if scanner.has_patterns:
        check_attention_memory(extractor.model, scanner.data)
    else:
        notes.append(f"Attention is omitted: not every block of {extractor.model.name} exposes an attention pattern.")

    with context.time_stage("scanning"):
        scans = {"original": scanner.scan_dataset()}
    peak_layer = find_peak_norm_ratio_layer(scans["original"])
    has_outlier_patches = bool(vision and scans["original"]["affected"].any())
    selection = None if saved_neurons is None else build_selection_from_saved_neurons(saved_neurons, scanner.data)
    if has_outlier_patches and cure and selection is None:
        try:
            check_register_support(extractor)
        except UnsupportedModelError as error:
            notes.append(f"No test-time register is added. {error}")
        else:
            with context.time_stage("choosing neurons"):
                selection = select_register_neurons(scanner, scans["original"], peak_layer, neuron_count)
    prober = OutlierProber(scanner, scans["original"], peak_layer, notes) if has_outlier_patches and probes else None
    evaluator = RegisterEvaluator(scanner, selection, notes) if selection else None
    with context.time_stage("examining"):
        sums = run_register_evaluation_pass(scanner, prober, evaluator) if prober or evaluator else {}
    scans |= {"register": sums["scan"]} if evaluator else {}

    tables, examples = build_scan_tables(scanner, scans, peak_layer), build_scan_examples(scanner, scans, peak_layer)
    files: dict[str, Any] = {}
    if prober:
        with context.time_stage("probing"):
            tables |= prober.build_tables(sums["probes"])
        examples["similarity_histogram"] = sums["probes"]["spread"].numpy()
    if selection and evaluator:
        if evaluator.held_out_indices:
            tables["cure"] = evaluator.build_table(sums["trial"])
        tables |= selection.tables
        tables["images"]["chose_neurons"] = tables["images"].image.isin(selection.image_indices)
        examples["neurons"], files["neurons.json"] = selection.neurons.to_json(), selection.neurons.save
    elif requires_register:
        notes.append("There are no outliers to move, so no register is added, and nothing is exported with one.")
    for condition in scans.keys() & exports:
        register_neurons = selection.neurons if selection and condition == "register" else None
        files[f"{condition}_features"] = partial(
            write_patch_features, extractor, scanner.data, register_neurons, context.batch_size
        )
    return Result(format_summary(tables, examples["about"], len(scanner.data)), tables, examples, notes, files)


def parse_neurons_option(neurons: Any) -> tuple[int | None, RegisterNeurons | None]:
    """Returns the number of neurons to select and the neurons of an earlier run. At most one of the two is set."""
    if isinstance(neurons, int) or (isinstance(neurons, str) and neurons.removeprefix("-").isdecimal()):
        raise_unless(int(neurons) > 0, f"`neurons` must be at least 1, got {neurons}.")
        return int(neurons), None
    return None, None if neurons is None else RegisterNeurons.load(neurons)


def check_register_support(extractor: NormExtractor, saved_neurons: RegisterNeurons | None = None) -> None:
    """Raises an error unless a register token can be added to the model, and `saved_neurons` match the model."""
    (saved_neurons or RegisterNeurons([])).validate_model(extractor.model)
    validate_token_insertion(extractor.model)


def run_register_evaluation_pass(
    scanner: NormScanner, prober: OutlierProber | None, evaluator: RegisterEvaluator | None
) -> Accumulators:
    """Runs the second pass over the images. If the scan is cached, only `evaluator` needs new forward passes."""

    def measure_batch(batch: Batch) -> Accumulators:
        batch = batch.to(scanner.extractor.model.device)
        baseline = scanner.get_baseline_record(batch)
        batch_sums = {"probes": prober.measure_batch(batch, baseline)} if prober else {}
        if evaluator:
            batch_sums["scan"], register_record = scanner.measure_batch(batch, evaluator.neurons)
            batch_sums["trial"] = evaluator.measure_batch(batch, baseline, register_record)
        return batch_sums

    def merge_sums(total: Accumulators, batch_sums: Accumulators) -> Accumulators:
        return {
            name: (merge_scan_sums if name == "scan" else add_nested)(total[name], batch_sums[name]) for name in total
        }

    sums = scanner.context.runner.reduce_batches(
        scanner.data, scanner.make_batch_indices(), measure_batch, "register" if evaluator else "tokens", merge_sums
    )
    return sums | {"scan": scanner.validate_and_index_scan_sums(sums["scan"])} if evaluator else sums
