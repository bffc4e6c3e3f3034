"""Builds the report sections and the summary of `features` from its tables."""

from collections.abc import Iterator
from math import ceil, sqrt
from typing import Any

import numpy as np
import pandas as pd

from cutaway.analyses.features.browser import build_browser_section, format_layer_name
from cutaway.formatting import format_count
from cutaway.report.chart import Chart
from cutaway.report.page import encode_jpeg_data_url
from cutaway.report.result import Result, Section

PAGE_WIDTH = 1128
CHANNEL_LABEL_STYLE = {
    "xanchor": "left",
    "yanchor": "top",
    "font": {"size": 10, "color": "white"},
    "bgcolor": "rgba(0,0,0,0.6)",
}


def build_sections(result: Result) -> Iterator[Section]:
    """Yields the report's sections, starting with those that only image models have."""
    layers, report_hits, examples = result.tables["layers"], result.tables["shown"], result.examples
    if is_vision := "region" in layers:
        yield from build_image_sections(layers, report_hits, examples)
    yield build_browser_section(result)
    yield Section(
        "Statistics over all channels",
        "Active is the fraction of positions with a positive activation. Purity is how often two of a channel's top "
        f"activations are {'of the same class' if is_vision else 'on the same token'}.",
        plot_layer_trends(layers) if len(layers) > 1 else {},
        layers.dropna(axis=1, how="all"),
        columns=3,
    )


def build_image_sections(
    layers: pd.DataFrame, report_hits: pd.DataFrame, examples: dict[str, Any]
) -> Iterator[Section]:
    yield Section(
        "Top-activating regions by layer",
        "Each square shows one channel's index and top-activating crops. A crop spans the effective receptive field, "
        "measured from pixel gradients, but at least 3 grid cells, and with attention at most 5. "
        "Click a square to open its channel.",
        {
            f"regions {layer}": plot_receptive_field_crops(
                layer, report_hits[report_hits.layer == layer], examples[f"regions{layer}"]
            )
            for layer in layers.layer
            if f"regions{layer}" in examples
        },
        columns=3,
    )
    if "filters" in examples:
        count, total = examples["filter_counts"]
        caption = f"{'All' if count == total else f'The {count} largest of'} {total}, by norm. "
        caption += "Each is scaled separately, and gray is zero."
        yield Section("First-layer filters", caption, {"filters": plot_image(examples["filters"])})
    yield Section(
        "Activation maps of one image",
        f"The channels of each layer that respond most to {examples['maps_about']['name']}. "
        "Click a map to open its channel.",
        {"maps": plot_activation_maps(layers, examples["maps"], examples["maps_about"])},
    )


def plot_image(pixels: np.ndarray, title: str = "", left_margin: int = 0) -> Chart:
    """Plots an image. The page adjusts the chart's height to preserve the aspect ratio."""
    (height, width), top_margin = pixels.shape[:2], 36 * bool(title)
    chart = Chart(
        "", "", title, meta={"aspect": height / width}, margin={"l": left_margin, "r": 0, "b": 0, "t": top_margin}
    )
    axis = {"visible": False, "constrain": "domain"}
    chart.update_layout(xaxis=axis | {"constraintoward": "left"}, yaxis=axis | {"constraintoward": "top"})
    chart.update_layout(height=top_margin + round(height * min(1.2, (PAGE_WIDTH - left_margin) / width)))
    chart.data.append({"type": "image", "source": encode_jpeg_data_url(pixels), "hoverinfo": "skip"})
    return chart


def plot_receptive_field_crops(layer_index: int, hits: pd.DataFrame, pixels: np.ndarray) -> Chart:
    """Plots a layer's mosaic of crops, and labels each tile with its channel."""
    chart = plot_image(pixels, f"{format_layer_name(layer_index)}: {(hits.right - hits.left).max()}-pixel crops")
    channels = hits.channel.unique()
    column_count = ceil(sqrt(len(channels)))
    height, width = (pixels.shape[0] + 8) / ceil(len(channels) / column_count), (pixels.shape[1] + 8) / column_count
    for index, channel in enumerate(channels):
        chart.add_annotation(
            index % column_count * width, index // column_count * height, channel, **CHANNEL_LABEL_STYLE
        )
    tiles = [{"layer": layer_index, "channel": channel} for channel in channels.tolist()]
    rows = [tiles[start : start + column_count] for start in range(0, len(tiles), column_count)]
    return chart.link_tiles(rows, width, height)


def plot_activation_maps(layers: pd.DataFrame, pixels: np.ndarray, metadata: dict[str, Any]) -> Chart:
    """Plots one image's mosaic of activation maps, with a row for each layer."""
    chart = plot_image(pixels, left_margin=60).update_layout(meta_narrowest=60 + 70 * metadata["columns"])
    height, width = (pixels.shape[0] + 4) / len(layers), (pixels.shape[1] + 4) / metadata["columns"]
    for row, channels in enumerate(metadata["channels"]):
        for column, channel in enumerate(channels, 1):
            chart.add_annotation(column * width, row * height, channel, **CHANNEL_LABEL_STYLE)
    tiles = [
        [{}, *({"layer": layer, "channel": channel} for channel in channels)]
        for layer, channels in zip(layers.layer, metadata["channels"], strict=True)
    ]
    return chart.link_tiles(tiles, width, height).set_ticks(
        "y", (np.arange(len(layers)) + 0.5) * height, map(format_layer_name, layers.layer), visible=True
    )


def plot_layer_trends(layers: pd.DataFrame) -> dict[str, Chart]:
    chance = layers.chance.iloc[0]
    labels = {"active": "active", "region": "receptive field (pixels)"} | ({"purity": "purity"} if chance > 0 else {})
    charts = {
        column: Chart("layer", label, height=270, yaxis_rangemode="tozero").add_line(layers.layer, layers[column])
        for column, label in labels.items()
        if column in layers
    }
    if chance > 0:
        charts["purity"].add_hline(chance)
    return charts


def format_summary(layers: pd.DataFrame, input_count: int, top_k: int) -> str:
    """Returns the finding, which compares the first and the last of `layers`."""
    first, last = layers.iloc[0], layers.iloc[-1]

    def format_trend(column: str, template: str) -> str:
        rows = [first, last][: len(layers)]
        return " and ".join(
            f"{template.format(row[column])} in {'the stem' if row.layer < 0 else f'layer {row.layer}'}" for row in rows
        )

    is_vision, lines = "region" in layers, []
    if is_vision and layers.region.notna().all():
        lines.append(f"A {last.unit}'s effective receptive field is {format_trend('region', '{:.0f} pixels wide')}.")
    if first.chance > 0 and layers.purity.notna().all():
        criterion = "of the same class" if is_vision else "on the same token"
        lines.append(
            f"Two of a {last.unit}'s top {min(top_k, input_count)} activations are {criterion} "
            f"{format_trend('purity', '{:.0%} of the time')}; chance is {100 * first.chance:.2g}%."
        )
    if layers.active.notna().all():
        lines.append(f"The average {last.unit} is above zero at {format_trend('active', '{:.0%} of positions')}.")
    else:
        non_finite_layer = layers.layer[layers.active.isna()].min()
        lines.insert(
            0, f'Activations are not finite from layer {non_finite_layer} on; run "cutaway diff" to locate the cause.'
        )
    inputs_text = format_count(input_count, "image" if is_vision else "text")
    return "\n".join(
        [*lines, f"Searched {inputs_text} for {layers.channels.sum():,} {last.unit}s, one peak per input."]
    )
