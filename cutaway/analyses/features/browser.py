"""Builds the report's channel browser: the payload of its widget, and the figures that stand for it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from cutaway.report.chart import Chart
from cutaway.report.page import decode_image_data_url, encode_array
from cutaway.report.panels import LABEL_FONT_SIZE, PanelChart, format_token
from cutaway.report.result import Result, Section
from cutaway.report.style import ORANGE

MAX_CATALOG_HITS = 60_000  # stored runs hold one span for each, so a change needs a new run format
MAX_FIGURE_CHANNELS, FIGURE_SPANS_PER_CHANNEL = 9, 3
TOKEN_CELL_WIDTH, TOKEN_CELL_HEIGHT, TILE_WIDTH, ROW_LABEL_WIDTH = 60, 15, 76, 42


def select_catalog_hits(hits: pd.DataFrame) -> pd.DataFrame:
    """Returns the best ranks of every channel that fit in `MAX_CATALOG_HITS`, and at least the first."""
    return hits[hits["rank"] < max(MAX_CATALOG_HITS // (hits["rank"] == 0).sum(), 1)]


def format_layer_name(layer_index: int) -> str:
    return "stem" if layer_index < 0 else f"layer {layer_index}"


def build_browser_section(result: Result) -> Section:
    layers, report_hits, examples = result.tables["layers"], result.tables["shown"], result.examples
    is_vision = "region" in layers
    legend = (
        "The box outlines the crop, and on the featured channels a heatmap shows the activation."
        if is_vision
        else "Tokens are shaded by the channel's activation, and the peak is boxed."
    )
    featured_channels = {
        layer: {
            int(channel): [
                examples["hits"][hit.Index]
                | {"activation": hit.activation, "name": getattr(hit, "name", f"input {hit.input}")}
                for hit in rows.itertuples()
            ]
            for channel, rows in report_hits[report_hits.layer == layer].groupby("channel", sort=False)
        }
        for layer in layers.layer
    }
    channels_by_layer = dict(list(result.tables["channels"].groupby("layer")))
    layer_payloads = [
        {"index": layer.layer, "name": format_layer_name(layer.layer), "unit": layer.unit}
        | {"featured": list(featured_channels[layer.layer].items())}
        | encode_columns(channels_by_layer[layer.layer], ["peak", "purity", "active"], "<f4")
        for layer in layers.itertuples()
    ]
    plot_examples = plot_image_examples if is_vision else plot_text_examples
    figures: dict[str, Any] = {
        f"top inputs {layer.layer}": partial(
            plot_examples, dict(channels[:MAX_FIGURE_CHANNELS]), layer.unit, layer.layer
        )
        for layer in layers.itertuples()
        if (channels := list(featured_channels[layer.layer].items()))
    }
    return Section(
        "Top-activating inputs",
        f"The inputs that activate each channel most, in descending order. {legend} They show only a channel's "
        "largest activations, which may not represent its whole function. Enter an index to open any channel.",
        widget="features",
        payload={"layers": layer_payloads, "catalog": build_catalog_payload(result.tables["top"], examples)},
        widget_figures=figures,
    )


def encode_columns(table: pd.DataFrame, names: list[str], dtype: str) -> dict[str, str]:
    return {name: encode_array(table[name].to_numpy(dtype)) for name in names}


def build_catalog_payload(hits: pd.DataFrame, examples: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every channel's top hits. Without stored spans or thumbnails, they have only their token or name."""
    hits = select_catalog_hits(hits)
    names = hits.groupby("input")["name"].first() if "name" in hits else pd.Series()
    payload: dict[str, Any] = {"names": {str(index): name for index, name in names.items()}}
    integers = encode_columns(hits, ["layer", "channel", "input"], "<i4")
    if "left" in hits:
        integers |= encode_columns(hits, ["left", "top", "right", "bottom"], "<i4")
        payload |= {
            "thumbnails": examples.get("catalog_thumbnails", {}),
            "imageSize": examples.get("catalog_image_size"),
        }
    else:
        peak_tokens, peak_vocabulary = pd.factorize(hits.token.fillna(""))
        integers["tokens"] = encode_array(examples.get("catalog_tokens", peak_tokens).astype("<i4"))
        payload |= {
            "vocabulary": examples.get("catalog_vocabulary", list(peak_vocabulary)),
            "levels": encode_array(examples.get("catalog_levels", np.full(len(hits), 255, np.uint8))),
            "peak": examples.get("catalog_peak", 0),
        }
    return payload | {"integers": integers} | encode_columns(hits, ["activation"], "<f4")


def create_example_chart(unit: str, layer: int, width: int) -> PanelChart:
    return PanelChart(width, f"Top-activating inputs of {unit}s in {'the ' * (layer < 0)}{format_layer_name(layer)}")


def plot_image_examples(channels: dict[int, list[dict[str, Any]]], unit: str, layer: int, width: int) -> Chart:
    """Plots a row of activation maps for each channel, with as many images as fit in `width`."""
    chart, top = create_example_chart(unit, layer, width), 0.0
    for channel, hits in channels.items():
        chart.add_text(0, top, str(channel))
        for column, hit in enumerate(hits[: (width - ROW_LABEL_WIDTH) // (TILE_WIDTH + 3)]):
            pixels = np.asarray(decode_image_data_url(hit["map"]))
            height = TILE_WIDTH * pixels.shape[0] / pixels.shape[1]
            chart.add_image(pixels, (ROW_LABEL_WIDTH + column * (TILE_WIDTH + 3), top, TILE_WIDTH, height))
        top += height + 3
    return chart.finish(top)


def plot_text_examples(channels: dict[int, list[dict[str, Any]]], unit: str, layer: int, width: int) -> Chart:
    """Plots each channel's top spans, aligned at their peaks, with as many tokens as fit in `width`."""
    chart, top = create_example_chart(unit, layer, width), 0.0
    column_count = min((width - ROW_LABEL_WIDTH) // TOKEN_CELL_WIDTH, 12)
    cell_width = (width - ROW_LABEL_WIDTH - 1) / column_count
    for channel, hits in channels.items():
        chart.add_text(0, top, str(channel))
        values = np.full((min(len(hits), FIGURE_SPANS_PER_CHANNEL), column_count), np.nan)
        for row, column in np.ndindex(values.shape):
            hit = hits[row]
            if 0 <= (position := hit["peak"] + column - column_count + 2) < len(hit["tokens"]):
                values[row, column] = hit["values"][position] / max(hits[0]["activation"], 1e-12)
                left, label = ROW_LABEL_WIDTH + (column + 0.5) * cell_width, format_token(hit["tokens"][position], 9)
                chart.add_text(left, top + row * TOKEN_CELL_HEIGHT, label, LABEL_FONT_SIZE, xanchor="center")
        chart.add_heatmap(values, (ROW_LABEL_WIDTH, top, column_count * cell_width, len(values) * TOKEN_CELL_HEIGHT))
        top += len(values) * TOKEN_CELL_HEIGHT + 6
    colorscale = [[0, "#f5f8fb"], [1, ORANGE]]
    return chart.set_color_scale(colorscale, f"activation / the {unit}'s peak", {0: "0", 0.5: "0.5", 1: "1"}).finish(
        top
    )
