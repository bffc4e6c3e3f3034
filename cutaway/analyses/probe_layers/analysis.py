"""The `probe_layers` analysis: a cross-validated linear probe at every layer, beside its controls."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cutaway.analyses.probe_layers.report import format_summary_lines
from cutaway.analyses.probe_layers.samples import (
    assign_groups,
    convert_to_table,
    draw_control_labels,
    select_labeled_rows,
)
from cutaway.backends.devices import HOST_DEVICE
from cutaway.backends.memory import get_free_memory, require_memory
from cutaway.data.batching import Batch, InputDataset
from cutaway.errors import CutawayError, NonFiniteError, raise_unless
from cutaway.hooks.sites import ATTN_OUT, MLP_OUT, NEURONS, RESID_POST, RESID_PRE
from cutaway.models.loading import ModelSource
from cutaway.models.model import Model
from cutaway.models.random_weights import randomize_weights
from cutaway.probes.logistic import predict_out_of_fold
from cutaway.probes.pooling import Pooling
from cutaway.probes.readout import assign_folds, compute_grouped_confidence_interval
from cutaway.probes.stats import estimate_proportion, estimate_proportion_change
from cutaway.report.result import Result
from cutaway.runtime.activation_rows import ActivationReader, Unit, load_rows, open_source_table
from cutaway.runtime.analysis import analysis
from cutaway.runtime.config import check_positive
from cutaway.runtime.context import RunContext

SITE_KINDS = {"stream": RESID_POST, "attention": ATTN_OUT, "mlp": MLP_OUT, "neurons": NEURONS}
INPUT_LAYER = -1


@analysis
def probe_layers(
    context: RunContext,
    model: ModelSource,
    data: str | Any = None,
    *,
    unit: Unit = "auto",
    pool: Pooling = "mean",
    site: Literal["stream", "attention", "mlp", "neurons"] = "stream",
    layers: Sequence[int] | None = None,
    group_column: str | None = None,
    folds: int = 5,
    penalty: float = 1.0,
    random_model: bool = True,
) -> Result:
    """Trains a linear probe for the data's labels at every layer, beside a control task and an untrained model.

    Args:
        model: A hub name, a directory or a weights file.
        data: Labeled texts, words or images: a table, or a directory whose subdirectories are classes.
        unit: What a label belongs to: each input (a text or an image), or each word. Detected by default.
        pool: How the tokens of an input or a word become one vector.
        site: The residual stream after each block, the attention or MLP output, or the MLP neurons.
        layers: The blocks to probe; all by default.
        group_column: Rows with the same value are never split between training and testing. By default the column
            "group", if there is one. Identical inputs, and the words of one text, always stay together.
        folds: The number of cross-validation folds.
        penalty: The L2 penalty of the logistic regression, the inverse of scikit-learn's C.
        random_model: Also probe the same architecture with random weights, which takes one more pass over the data.

    Returns:
        A result with the tables "probes" (one row for each layer), "embedding" (the same for the first block's input),
        "classes" and "predictions".

    Raises:
        CutawayError: If an option is invalid, the model or data cannot be loaded, the data has no class labels, or the
            activations do not fit in memory.
    """
    check_positive(penalty=penalty)
    raise_unless(folds >= 2, f"`folds` must be at least 2, got {folds}.")
    raise_unless(pool is not None, "`pool` must be one of mean, max, first, last, got None.")
    raise_unless(
        data is not None,
        "`data` is required: a table with labels, or a directory with one subdirectory of images per class.",
    )
    network = context.load_model(model)
    network.validate_no_added_registers()
    site_names = list_site_names(network, site, layers)
    data = convert_to_table(data, "image" if network.vision else "text")
    table = open_source_table(network, data, context.data_config)
    dataset, rows = load_rows(context, network, data, table, unit)
    rows, notes = select_labeled_rows(rows, dataset.source)
    classes, labels = np.unique(rows.label.to_numpy(str), return_inverse=True)
    groups = assign_groups(dataset, table, group_column)[rows.input]
    groups = np.unique(groups, return_inverse=True)[1]
    fold_indices = assign_folds(groups, folds, context.seed, strata=labels)
    label_sets = torch.as_tensor(np.stack([labels, draw_control_labels(dataset, rows, labels, context.seed)]))
    reader = ActivationReader(network, list(site_names.values()), rows, pool)

    def predict_by_layer(features: dict[str, list[Tensor]], order: np.ndarray, set_count: int) -> list[Tensor | None]:
        def predict_layer(name: str) -> Tensor | None:
            values = torch.cat(features[name])[order].to(network.device)
            if not values.isfinite().all():
                return None
            return predict_out_of_fold(
                values, label_sets[:set_count], torch.as_tensor(fold_indices), len(classes), penalty
            ).cpu()

        with context.time_stage("fitting"):
            return context.runner.map_items(list(site_names.values()), predict_layer, "probes")

    predictions = predict_by_layer(*collect_features(context, reader, dataset, rows, "activations"), 2)
    non_finite_layers = [layer for layer, values in zip(site_names, predictions, strict=True) if values is None]
    if len(non_finite_layers) == len(site_names):
        raise NonFiniteError(f"The activations of {network.name} are NaN or infinite in every probed layer.")
    if non_finite_layers:
        notes.append(
            f'Layer {non_finite_layers[0]} has activations that are not finite; run "cutaway diff" to locate the cause.'
        )
    random_predictions: list[Tensor | None] = [None] * len(site_names)
    with ExitStack() as stack:
        try:
            if random_model:
                stack.enter_context(randomize_weights(network.module, context.seed))
        except CutawayError as error:
            random_model = False
            notes.append(f"The untrained model is not probed. {error}")
        if random_model:
            random_predictions = predict_by_layer(
                *collect_features(context, reader, dataset, rows, "untrained model"), 1
            )

    scores = pd.DataFrame(
        {"layer": layer, **score_layer(trained, untrained, label_sets.numpy(), groups)}
        for layer, trained, untrained in zip(site_names, predictions, random_predictions, strict=True)
    )
    samples = rows.assign(input=np.asarray(dataset.source_indices)[rows.input], group=groups, fold=fold_indices)
    samples["control_label"] = classes[label_sets[1].numpy()]
    layer_predictions = {
        layer: classes[values[0].numpy()]
        for layer, values in zip(site_names, predictions, strict=True)
        if values is not None
    }
    tables = {
        "probes": scores[scores.layer != INPUT_LAYER].reset_index(drop=True),
        "embedding": scores[scores.layer == INPUT_LAYER],
        "classes": build_class_table(samples.label, layer_predictions),
        "predictions": samples.assign(
            **{f"layer_{layer}": values for layer, values in layer_predictions.items() if layer != INPUT_LAYER}
        ),
    }
    noun = "word" if "word" in rows else "image" if network.vision else "text" if network.text else "input"
    description = {"unit": noun, "pool": pool, "site": site}
    return Result("\n".join(format_summary_lines(tables, description)), tables, description, notes)


def list_site_names(model: Model, site: str, layers: Sequence[int] | None) -> dict[int, str]:
    """Returns the hook point of each probed layer. `INPUT_LAYER` is the first block's input."""
    raise_unless(site in SITE_KINDS, f"`site` must be one of {', '.join(SITE_KINDS)}, got {site!r}.")
    selected = range(model.depth) if layers is None else sorted(set(layers))
    raise_unless(
        selected and 0 <= selected[0] <= selected[-1] < model.depth,
        f"`layers` must be between 0 and {model.depth - 1}, got {layers}.",
    )
    names = {layer: f"blocks.{layer}.{SITE_KINDS[site]}" for layer in selected}
    for layer, name in names.items():
        raise_unless(name in model.sites, f"Block {layer} has no hook point {SITE_KINDS[site]}. Use `site='stream'`.")
    return {INPUT_LAYER: f"blocks.0.{RESID_PRE}"} | names


def collect_features(
    context: RunContext, reader: ActivationReader, data: InputDataset, rows: pd.DataFrame, label: str
) -> tuple[dict[str, list[Tensor]], np.ndarray]:
    """Returns each hook point's features in chunks, and the index of each of `rows` in their concatenation.

    The features stay on the device during the pass if they take less than a quarter of its free memory.
    """
    storage_devices: list[torch.device] = []

    def read_features(batch: Batch) -> dict[str, Any]:
        features = reader.read_batch(batch)
        if not storage_devices:
            byte_count = len(rows) * sum(values[0].nbytes for values in features.values())
            require_memory(byte_count, "Keeping the activations", "Lower `count`, or probe fewer `layers`.")
            storage_devices.append(data.device if byte_count < get_free_memory(data.device) // 4 else HOST_DEVICE)
        chunks = {name: [values.to(storage_devices[0])] for name, values in features.items()}
        return {"rows": [torch.from_numpy(reader.list_row_indices(batch.index)[0])], **chunks}

    with context.time_stage("measuring"):
        features = context.sum_batches(data, read_features, label, input_indices=rows.input.unique().tolist())
    return features, torch.cat(features.pop("rows")).argsort().numpy()


def score_layer(
    trained: Tensor | None, untrained: Tensor | None, label_sets: np.ndarray, groups: np.ndarray
) -> dict[str, float]:
    """Returns one layer's accuracies and intervals, from its (set, sample) predictions. What is missing is NaN."""
    missing = np.full(len(groups), np.nan)
    correct, control = (missing, missing) if trained is None else (trained.numpy() == label_sets).astype(float)
    random = missing if untrained is None else (untrained[0].numpy() == label_sets[0]).astype(float)

    def summarize_values(name: str, prefix: str, values: np.ndarray) -> dict[str, float]:
        is_difference = name in ("selectivity", "gain")
        low, high = compute_grouped_confidence_interval(
            values, groups, estimate_proportion_change if is_difference else estimate_proportion
        )
        return {name: values.mean(), f"{prefix}low": low, f"{prefix}high": high}

    measures = {"control": control, "random": random, "selectivity": correct - control, "gain": correct - random}
    row = summarize_values("accuracy", "", correct)
    row |= {"control": control.mean(), "chance": np.bincount(label_sets[0]).max() / len(groups)}
    for name, values in measures.items():
        row |= summarize_values(name, f"{name}_", values)
    return row


def build_class_table(labels: pd.Series, layer_predictions: dict[int, np.ndarray]) -> pd.DataFrame:
    """Returns the recall of each class at each layer."""
    frames = (
        (labels == predicted).groupby(labels).agg(samples="size", recall="mean").reset_index().assign(layer=layer)
        for layer, predicted in layer_predictions.items()
    )
    return pd.concat(frames, ignore_index=True)[["layer", "label", "samples", "recall"]]
