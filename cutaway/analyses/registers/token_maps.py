"""Builds the report's section of per-token maps: the payload of its widget, and the figures that stand for it."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from cutaway.report.attention_figures import build_log_attention_ticks
from cutaway.report.chart import Chart, choose_integer_tick_step
from cutaway.report.page import encode_array, encode_jpeg_data_url
from cutaway.report.panels import PANEL_GAP, PANEL_TITLE_HEIGHT, PanelChart
from cutaway.report.result import Section
from cutaway.report.style import IMAGE_COLORSCALE, IMAGE_OUTLINE_COLOR, SEQUENTIAL_COLORSCALE

MIN_TILE_WIDTH, MAX_TILE_WIDTH = 76, 160


def build_token_map_section(examples: Mapping[str, Any]) -> Section:
    metadata = examples["about"]
    conditions = [
        {"name": condition}
        | {
            name: encode_array(examples[key].astype("<f4"))
            for name in ("outlier", "norm", "activation", "attention")
            if (key := f"{condition}_{name}") in examples
        }
        for condition in metadata["conditions"]
    ]
    payload = {name: metadata.get(name) for name in ("names", "words", "grid", "ratio")}
    payload |= {"layer": metadata["peak"], "layers": examples["original_norm"].shape[1], "conditions": conditions}
    payload["colors"] = {"image": IMAGE_COLORSCALE, "text": SEQUENTIAL_COLORSCALE, "outline": IMAGE_OUTLINE_COLOR}
    if "pictures" in examples:
        payload["pictures"] = [encode_jpeg_data_url(image) for image in examples["pictures"]]
        title, plot_maps = "Per-patch maps", plot_patch_maps
        caption = (
            f"A random sample of preprocessed images. Attention is {format_attention_source(metadata)}, averaged "
            "over heads. All maps share one color scale. Click a tile to select its image or block."
        )
    else:
        title, plot_maps = "Per-token maps", plot_token_maps
        caption = "The first tokens of a random sample of texts. Darker is larger; outliers are boxed."
    measures = [name for name in ("norm", "activation", "attention") if f"original_{name}" in examples]
    figures: dict[str, Any] = {f"{name} maps": partial(plot_maps, examples, name) for name in measures}
    return Section(title, caption, widget="token_maps", payload=payload, widget_figures=figures)


def format_attention_source(metadata: Mapping[str, Any]) -> str:
    return "the class token's" if metadata.get("class_token") else "the mean query's"


def compute_color_values(values: np.ndarray, measure: str) -> np.ndarray:
    """Returns the base-10 logarithm of (..., token) attention, or of another measure over its median."""
    with np.errstate(divide="ignore", invalid="ignore"):
        relative = (
            values if measure == "attention" else values / np.quantile(values, 0.5, -1, method="lower", keepdims=True)
        )
    return np.log10(relative.clip(1e-12, 1e12))


def set_measure_scale(chart: PanelChart, examples: Mapping[str, Any], measure: str, colorscale: list[Any]) -> None:
    """Sets the scale that token_maps.js uses for `measure`."""
    if measure == "attention":
        ticks = build_log_attention_ticks(examples["original_attention"].shape[-1])
        chart.set_color_scale(colorscale, f"{format_attention_source(examples['about'])} attention", ticks)
    else:
        ticks = {np.log10(multiple): f"{multiple:.3g}" for multiple in (0.5, 1, 2 * examples["about"]["ratio"])}
        chart.set_color_scale(colorscale, f"{'norm' if measure == 'norm' else 'largest activation'} / median", ticks)


def plot_patch_maps(examples: Mapping[str, Any], measure: str, width: int) -> Chart:
    """Plots as many images as fit in `width`, above their maps at the peak block in each condition."""
    metadata, pictures = examples["about"], examples["pictures"]
    chart, grid = PanelChart(width, f"Patch {measure} at block {metadata['peak']}"), metadata["grid"]
    count = min(len(pictures), (width + PANEL_GAP) // (MIN_TILE_WIDTH + PANEL_GAP))
    tile_width = min((width - 1 + PANEL_GAP) / count - PANEL_GAP, MAX_TILE_WIDTH)
    row_height = PANEL_TITLE_HEIGHT + tile_width * grid[0] / grid[1] + 2
    for row, condition in enumerate(["image", *metadata["conditions"]]):
        chart.add_text(0, row * row_height, "with the added register" if condition == "register" else condition)
        for index in range(count):
            left, top = index * (tile_width + PANEL_GAP), row * row_height + PANEL_TITLE_HEIGHT
            bounds = (left, top, tile_width, tile_width * grid[0] / grid[1])
            if row:
                values = examples[f"{condition}_{measure}"][index, metadata["peak"]]
                chart.add_heatmap(compute_color_values(values, measure).reshape(grid), bounds)
            else:
                chart.add_image(pictures[index], bounds)
    set_measure_scale(chart, examples, measure, IMAGE_COLORSCALE)
    return chart.finish((row + 1) * row_height)


def plot_token_maps(examples: Mapping[str, Any], measure: str, width: int) -> Chart:
    """Plots the first text's values by block and position."""
    values = examples[f"original_{measure}"][0, :, : len(examples["about"]["words"][0])]
    chart, margin, height = PanelChart(width, f"Token {measure} in one text"), 42, 180
    layer_ticks, position_ticks = (
        {"tickvals": list(range(0, count, choose_integer_tick_step(count)))} for count in values.shape
    )
    bounds = (margin, 4, width - margin - 12, height)
    chart.add_heatmap(compute_color_values(values, measure), bounds, xaxis=position_ticks, yaxis=layer_ticks)
    chart.add_text(0, height / 2, "block", textangle=-90, yanchor="middle")
    chart.add_text((width + margin) / 2, height + 24, "position", xanchor="center")
    set_measure_scale(chart, examples, measure, SEQUENTIAL_COLORSCALE)
    return chart.finish(height + 42)
