"""The `features` analysis: finds each channel's top-activating inputs, and summarizes them by channel and layer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from cutaway.analyses.features.activations import (
    LayerSpec,
    build_top_activation_contexts,
    compute_content_mask,
    measure_batch,
    merge_top_activations,
    resolve_layer_spec,
)
from cutaway.analyses.features.catalog import build_span_catalog, build_thumbnail_catalog
from cutaway.analyses.features.images import (
    measure_effective_receptive_field,
    render_activation_maps_and_crops,
    render_first_layer_filters,
    render_single_image_activation_maps,
)
from cutaway.analyses.features.report import format_summary
from cutaway.data.batching import InputDataset
from cutaway.data.texts import TextDataset
from cutaway.errors import raise_unless
from cutaway.hooks.fusion import ConvBatchNormFusion
from cutaway.models.loading import ModelSource
from cutaway.models.model import Model
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis
from cutaway.runtime.context import RunContext

DEFAULT_LAYER_COUNT = 6
REPORT_CHANNEL_COUNT = 9
MAX_TOP_K = 100
MAX_REPORT_EXAMPLES = 20_000
MAX_NAME_LENGTH = 80  # a text's name may be a whole document, and is repeated in many rows


@analysis
def features(
    context: RunContext,
    model: ModelSource,
    data: str | Any = None,
    *,
    layers: Sequence[int] | None = None,
    channels: Sequence[int] | None = None,
    top: int = 9,
    site: Literal["neurons", "stream"] | None = None,
    example: int = 0,
) -> Result:
    """Finds the image regions or text spans that activate each channel most.

    Args:
        model: A hub name, a directory or a weights file.
        data: Images (subdirectories are classes), a text file or a table; built-in photographs or prose by default.
        layers: Block indices; -1 is the first block's input. By default, up to six, evenly spaced from first to last.
        channels: Channels to feature in the report; by default the nine per layer whose top activations most exceed
            their mean. The tables and the report's browser include every channel.
        top: The number of top-activating inputs per channel.
        site: The hook point: "neurons" for a block's MLP neurons (the default if it has them), or "stream" for the
            channels of the residual stream at its output.
        example: The zero-based index of the image whose activation maps are shown.

    Returns:
        A result with the tables "top" (each channel's top activations), "channels", "layers" and "shown" (the rows of
        "top" of the featured channels).

    Raises:
        CutawayError: If an option is out of range, if the model or data cannot be loaded, if the inputs are neither
            texts nor images, or if no activation is finite.
    """
    raise_unless(1 <= top <= MAX_TOP_K, f"`top` must be between 1 and {MAX_TOP_K}, got {top}.")
    raise_unless(site in (None, "neurons", "stream"), f"`site` must be 'neurons' or 'stream', got {site!r}.")
    network = context.load_model(model)
    raise_unless(
        network.text or network.vision,
        f"{network.name} takes neither text nor images as input. For images, load it with `transform`.",
    )
    layer_specs = [
        resolve_layer_spec(network, index, site) for index in sorted(set(layers or select_default_layers(network)))
    ]
    validate_channel_selection(layer_specs, channels or (), top)
    inputs = context.load_data(network, data, windows=True)
    raise_unless(
        network.vision or isinstance(inputs, TextDataset),
        "`data` must contain texts rather than token ids, because the report shows text spans.",
    )
    network.validate_image_size(inputs.load_batch([0]).inputs)
    raise_unless(0 <= example < len(inputs), f"`example` must be between 0 and {len(inputs) - 1}, got {example}.")

    with ConvBatchNormFusion(network).apply_fusion():
        with context.time_stage("measuring"):
            measure = partial(measure_batch, network, layer_specs, top)
            layer_stats = context.sum_batches(inputs, measure, "features", combine=partial(merge_top_activations, top))
        hits = build_top_activation_table(layer_stats, inputs)
        raise_unless(len(hits), f"No input in {inputs.source} has a finite activation after its first token.")
        channel_table = build_channel_table(layer_stats, hits, inputs)
        report_channels = select_report_channels(layer_specs, channel_table, hits, channels)
        layer_table = build_layer_table(layer_specs, channel_table, compute_chance_purity(inputs, network))
        with context.time_stage("examples"):
            if isinstance(inputs, TextDataset):
                report_hits = report_channels.merge(hits)
                examples = {"hits": build_top_activation_contexts(inputs, report_hits, layer_stats)}
                examples |= build_span_catalog(inputs, hits, layer_stats)
            else:
                hits, layer_table["region"] = add_bounding_boxes(
                    network, inputs, layer_specs, hits, report_channels, context.batch_size
                )
                report_hits = report_channels.merge(hits)
                means = {index: stats["sums"]["total"] / stats["sums"]["count"] for index, stats in layer_stats.items()}
                examples = render_activation_maps_and_crops(context, network, inputs, layer_specs, report_hits)
                examples |= render_single_image_activation_maps(network, inputs, layer_specs, example, means)
                examples |= render_first_layer_filters(network) | build_thumbnail_catalog(network, inputs, hits)
    tables = {"top": hits, "channels": channel_table, "layers": layer_table, "shown": report_hits}
    notes = [f"With only {len(inputs)} inputs, a channel's top {top} are not very selective. Pass more with `data`."]
    return Result(format_summary(layer_table, len(inputs), top), tables, examples, notes * (len(inputs) < 10 * top))


def select_default_layers(model: Model) -> list[int]:
    """Returns evenly spaced layer indices, which start at -1 if the model has a convolutional stem."""
    first_layer = -1 if len(model.blocks[0].input_shape) == 4 else 0
    return np.linspace(first_layer, model.depth - 1, DEFAULT_LAYER_COUNT).round().astype(int).tolist()


def validate_channel_selection(layers: Sequence[LayerSpec], channels: Sequence[int], top_k: int) -> None:
    """Raises an error if a layer lacks one of `channels`, or if the report would have too many examples."""
    for layer in layers:
        for channel in channels:
            raise_unless(
                0 <= channel < layer.channel_count,
                f"Layer {layer.index} has no {layer.unit_noun} {channel}: "
                f"`channels` must be between 0 and {layer.channel_count - 1}.",
            )
    example_count = len(layers) * (len(channels) or REPORT_CHANNEL_COUNT) * top_k
    raise_unless(
        example_count <= MAX_REPORT_EXAMPLES,
        f"A report cannot show {example_count:,} examples; the limit is {MAX_REPORT_EXAMPLES:,}. "
        "Reduce `layers`, `channels` or `top`.",
    )


def select_report_channels(
    layers: Sequence[LayerSpec], channel_table: pd.DataFrame, hits: pd.DataFrame, channels: Sequence[int] | None
) -> pd.DataFrame:
    """Returns the (layer, channel) rows to show: `channels`, or else those whose hits most exceed their mean.

    A channel's score is weighted by the fraction of its hits that are off the border, where padding causes artifacts.
    """
    if channels:
        return channel_table[channel_table.channel.isin(channels)][["layer", "channel"]]
    is_interior = pd.Series(1.0, hits.index)
    for layer in layers:
        if layer.grid and min(layer.grid) > 4:
            row, column = divmod(hits.position[hits.layer == layer.index], layer.grid[1])
            interior_mask = (row % (layer.grid[0] - 1) > 0) & (column % (layer.grid[1] - 1) > 0)
            is_interior[row.index] = interior_mask.astype(float)
    interior_fractions = is_interior.groupby([hits.layer, hits.channel]).mean().rename("interior_fraction")
    ranked = channel_table.join(interior_fractions, on=["layer", "channel"])
    ranked["score"] = (ranked.top_mean - ranked["mean"]) * ranked.interior_fraction
    ranked = ranked.sort_values(["layer", "score"], ascending=[True, False])
    return ranked.groupby("layer").head(REPORT_CHANNEL_COUNT)[["layer", "channel"]]


def add_bounding_boxes(
    model: Model,
    data: InputDataset,
    layers: Sequence[LayerSpec],
    hits: pd.DataFrame,
    report_channels: pd.DataFrame,
    batch_size: int | None,
) -> tuple[pd.DataFrame, list[float]]:
    """Returns `hits` with bounding-box columns, and each layer's effective receptive field size in pixels."""
    layer_tables, field_sizes = [], []
    for layer in layers:
        layer_hits = hits[hits.layer == layer.index]
        strongest_hits = report_channels.merge(layer_hits[layer_hits["rank"] == 0]).head(REPORT_CHANNEL_COUNT)
        receptive_field = measure_effective_receptive_field(model, data, layer, strongest_hits, batch_size)
        layer_tables.append(layer_hits.assign(**receptive_field.compute_bounding_box(layer_hits.position.to_numpy())))
        field_sizes.append(receptive_field.effective_size)
    return pd.concat(layer_tables), field_sizes


def build_top_activation_table(layer_stats: Mapping[int, Any], data: InputDataset) -> pd.DataFrame:
    """Returns one row for each finite hit, with its input's name and its token or label."""
    layer_tables = []
    for layer_index, stats in sorted(layer_stats.items()):
        channel, rank = np.indices(stats["hits"]["input"].T.shape).reshape(2, -1)
        columns = {name: values.T.flatten().numpy() for name, values in stats["hits"].items() if name != "span"}
        layer_tables.append(pd.DataFrame({"layer": layer_index, "channel": channel, "rank": rank, **columns}))
    hits = pd.concat(layer_tables).astype({"activation": float})
    hits = hits[np.isfinite(hits.activation)].reset_index(drop=True)
    hits["origin"] = np.array(data.source_indices)[hits.input]
    if isinstance(data, TextDataset):
        names = np.array([name[:MAX_NAME_LENGTH] for name in data.names], object)
        decoded_tokens = {token: data.tokenizer.decode([token]) for token in hits.token.unique().tolist()}
        return hits.assign(token_id=hits.token, token=hits.token.map(decoded_tokens), name=names[hits.input])
    hits = hits.assign(name=np.array(data.names, object)[hits.input])
    return hits.assign(label=np.array(data.labels, object)[hits.input]) if data.labels else hits


def build_channel_table(layer_stats: Mapping[int, Any], hits: pd.DataFrame, data: InputDataset) -> pd.DataFrame:
    """Returns each channel's statistics. "purity" is the fraction of its pairs of hits with equal token or class."""
    table = pd.concat(
        pd.DataFrame({"mean": stats["sums"]["total"].numpy(), "active": stats["sums"]["active"].numpy()})
        .div(int(stats["sums"]["count"]))
        .assign(layer=layer_index)
        .rename_axis("channel")
        .reset_index()
        for layer_index, stats in sorted(layer_stats.items())
    ).set_index(["layer", "channel"])
    table.loc[~np.isfinite(table["mean"]), ["mean", "active"]] = np.nan
    activations = hits.groupby(["layer", "channel"]).activation
    table = table.assign(peak=activations.max(), top_mean=activations.mean(), purity=np.nan)
    if category_column := "token_id" if isinstance(data, TextDataset) else "label" if data.labels else None:
        # The hits of a dead channel are ties at 0, and contain no information.
        active_hits = hits[(hits.activation != 0) & (hits[category_column] != "")]
        category_counts = active_hits.groupby(["layer", "channel", category_column]).size()
        hit_counts = active_hits.groupby(["layer", "channel"]).size()
        matching_pairs = (category_counts * (category_counts - 1)).groupby(["layer", "channel"]).sum()
        table["purity"] = matching_pairs / (hit_counts * (hit_counts - 1))
    return table.reset_index()


def compute_chance_purity(data: InputDataset, model: Model) -> float:
    """Returns the purity of a channel with random peaks: the probability that the hits of two distinct inputs match."""
    if not isinstance(data, TextDataset):
        counts = np.array(list(Counter(filter(None, data.labels or [])).values()))
        return (
            float((counts * (counts - 1)).sum() / (counts.sum() * (counts.sum() - 1))) if counts.sum() > 1 else np.nan
        )
    frequency_sums, self_match_sum, text_count = np.zeros(model.text.vocabulary_size if model.text else 0), 0.0, 0
    for batch in data.iter_batches(data.make_batch_indices()):
        for token_ids, mask in zip(batch.inputs["input_ids"], compute_content_mask(model, batch), strict=True):  # type: ignore[arg-type]
            tokens, counts = np.unique(token_ids[mask].numpy(), return_counts=True)
            frequencies = counts / max(counts.sum(), 1)
            frequency_sums[tokens] += frequencies
            self_match_sum, text_count = self_match_sum + frequencies @ frequencies, text_count + bool(len(tokens))
    pair_count = text_count * (text_count - 1)
    return float((frequency_sums @ frequency_sums - self_match_sum) / pair_count) if text_count > 1 else np.nan


def build_layer_table(layers: Sequence[LayerSpec], channel_table: pd.DataFrame, chance_purity: float) -> pd.DataFrame:
    """Returns one row for each layer, with "active" and "purity" averaged over its channels."""
    table = pd.DataFrame(
        {"layer": layer.index, "site": layer.site, "unit": layer.unit_noun, "channels": layer.channel_count}
        for layer in layers
    )
    means = channel_table.groupby("layer")[["active", "purity"]].mean().reset_index()
    return table.merge(means).assign(chance=chance_purity)
