"""Draws attention maps as figures to save: query-by-key matrices for texts, and one query's patch maps for images."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cutaway.report.attention import AttentionMaps, ColorScaleName, choose_color_scale
from cutaway.report.chart import Chart, choose_integer_tick_step, format_plot_label
from cutaway.report.panels import (
    LABEL_FONT_SIZE,
    PANEL_GAP,
    PANEL_TITLE_HEIGHT,
    PanelChart,
    estimate_text_width,
    format_token,
    split_into_columns,
)
from cutaway.report.style import GRAY, IMAGE_COLORSCALE, IMAGE_OUTLINE_COLOR, SEQUENTIAL_COLORSCALE

MAX_LABELED_PANELS = 4  # more heads of a text are drawn as thumbnails
AXIS_TITLE_SIZE, MAX_CELL_SIZE, PREFIX_CELL_SIZE = 16, 30, 10


def plot_attention_maps(
    inputs: Sequence[AttentionMaps],
    titles: dict[int, str],
    width: int,
    *,
    title: str = "",
    scale: ColorScaleName | None = None,
    query: int = 0,
) -> Chart:
    """Plots maps side by side on one color scale, with one input below another.

    Args:
        inputs: The maps of each input.
        titles: The maps to plot, by index, with their titles.
        width: Width of the chart in pixels.
        title: Title of the chart.
        scale: The color scale.
        query: The position of the query, on images.
    """
    chart, top, is_image = PanelChart(width, title), 0.0, inputs[0].grid is not None
    weights = [np.stack([maps.decode_weights(index) for index in titles]) for maps in inputs]
    if is_image:
        weights = [values[:, maps.queries.index(query)] for maps, values in zip(inputs, weights, strict=True)]
    scale = scale or choose_color_scale(inputs[0])
    if scale == "log":
        ticks = build_log_attention_ticks(max(values.shape[-1] for values in weights))
        weights = [np.log10(values.clip(min=10 ** min(ticks))) for values in weights]
    else:
        first_key = len(inputs[0].tokens) if is_image else 0
        max_weight = max(1e-6, *(np.nanmax(values[..., first_key:]) for values in weights)) if scale == "fit" else 1
        ticks = {weight: format_weight(weight) for weight in (0, max_weight / 2, max_weight)}
    for maps, values in zip(inputs, weights, strict=True):
        if len(inputs) > 1 and not is_image:
            chart.add_text(0, top, format_token(maps.name, int(width / 6.8)))
            top += PANEL_TITLE_HEIGHT
        if is_image:
            top = add_patch_maps(chart, maps, values, list(titles.values()), query, top)
        else:
            top = add_matrices(chart, maps, values, list(titles.values()), top)
    key_title = f"attention from {describe_image_query(inputs[0], query)}" if is_image else "attention"
    return chart.set_color_scale(IMAGE_COLORSCALE if is_image else SEQUENTIAL_COLORSCALE, key_title, ticks).finish(top)


def plot_attention_payload(payload: Mapping[str, Any], title: str, width: int) -> Chart:
    """Plots all maps of a payload from `build_attention_payload`."""
    inputs, titles = list(map(AttentionMaps.from_payload, payload["inputs"])), dict(enumerate(payload["titles"]))
    return plot_attention_maps(inputs, titles, width, title=title, scale=payload["scale"], query=payload["query"] or 0)


def format_weight(weight: float) -> str:
    return f"{float(f'{100 * weight:.2g}'):g}%"


def build_log_attention_ticks(key_count: int) -> dict[float, str]:
    """Returns a label for each base-10 logarithm, from below uniform attention over `key_count` keys up to 100%."""
    return {power: format_weight(10**power) for power in range(-math.ceil(math.log10(2 * key_count)), 1)}


def describe_image_query(maps: AttentionMaps, query: int) -> str:
    return maps.tokens[query] if query < len(maps.tokens) else "the outlined patch"


def add_matrices(chart: PanelChart, maps: AttentionMaps, values: np.ndarray, titles: list[str], top: float) -> float:
    """Adds (head, query, key) `values` from `top` down, and returns their bottom.

    The outer axes show the tokens if these are legible, and else positions.
    """
    labels, count = [format_token(token) for token in maps.tokens], len(maps.tokens)
    margin = AXIS_TITLE_SIZE + 6 + max(estimate_text_width(label, LABEL_FONT_SIZE) for label in labels)
    min_size = count * LABEL_FONT_SIZE
    is_few = len(titles) <= MAX_LABELED_PANELS
    column_count, size = split_into_columns(len(titles), chart.width - margin - 2, min_size if is_few else 66)
    ticks: dict[str, Any] = {"tickvals": list(range(count)), "ticktext": list(map(format_plot_label, labels))}
    if has_token_labels := size >= min_size:
        size = min(size, max(count * MAX_CELL_SIZE, 120))
    else:
        margin = AXIS_TITLE_SIZE + 26
        column_count, size = split_into_columns(len(titles), chart.width - margin - 2, 140 if is_few else 66)
        ticks = {"tickvals": list(range(0, count, choose_integer_tick_step(count, int(size // 24))))}
    first_top, row_height = top, PANEL_TITLE_HEIGHT + size + 4
    for index, title in enumerate(titles):
        row, column = divmod(index, column_count)
        left, top = margin + column * (size + PANEL_GAP), first_top + row * row_height
        chart.add_text(left, top, title)
        is_lowest = index >= len(titles) - column_count and row == (len(titles) - 1) // column_count
        suffix = chart.add_heatmap(
            values[index],
            (left, top + PANEL_TITLE_HEIGHT, size, size),
            xaxis=ticks | {"tickangle": -90 if has_token_labels else 0} if is_lowest else None,
            yaxis=None if column else ticks,
        )
        if maps.second_start:
            boundary, line = maps.second_start - 0.5, {"color": GRAY, "width": 0.8}
            for x0, x1, y0, y1 in ((boundary, boundary, -0.5, count - 0.5), (-0.5, count - 0.5, boundary, boundary)):
                chart.add_shape("line", xref=f"x{suffix}", yref=f"y{suffix}", x0=x0, x1=x1, y0=y0, y1=y1, line=line)
    bottom, unit = top + row_height, "" if has_token_labels else " position"
    key_top = bottom + (margin - AXIS_TITLE_SIZE - 4 if has_token_labels else 16)
    chart.add_text(0, (first_top + PANEL_TITLE_HEIGHT + bottom) / 2, f"query{unit}", textangle=-90, yanchor="middle")
    chart.add_text(margin + column_count * (size + PANEL_GAP) / 2, key_top, f"key{unit}", xanchor="center")
    return key_top + AXIS_TITLE_SIZE + 2


def add_patch_maps(
    chart: PanelChart, maps: AttentionMaps, values: np.ndarray, titles: list[str], query: int, top: float
) -> float:
    """Adds the image and its (head, key) `values` from `top` down, and returns their bottom.

    The tokens that are not patches are a row of cells below each map.
    """
    assert maps.grid and maps.picture is not None
    (row_count, patch_column_count), prefix = maps.grid, len(maps.tokens)
    column_count, width = split_into_columns(len(titles) + 1, chart.width - 1, 80, 240)
    height, first_top = width * row_count / patch_column_count, top
    row_height = PANEL_TITLE_HEIGHT + height + (PREFIX_CELL_SIZE + 3) * bool(prefix) + 4
    query_cell = divmod(query - prefix, patch_column_count)
    for index, title in enumerate([format_token(maps.name, int(width / 7)), *titles]):
        row, column = divmod(index, column_count)
        left, top = column * (width + PANEL_GAP), first_top + row * row_height
        chart.add_text(left, top, title)
        bounds = (left, top + PANEL_TITLE_HEIGHT, width, height)
        if index:
            suffix, patch_size = chart.add_heatmap(values[index - 1, prefix:].reshape(maps.grid), bounds), 1.0
        else:
            suffix, patch_size = chart.add_image(maps.picture, bounds), len(maps.picture) / row_count
        if query >= prefix:
            query_row, query_column = ((cell + 0.5) * patch_size - 0.5 for cell in query_cell)
            chart.outline_cell(suffix, query_row, query_column, IMAGE_OUTLINE_COLOR, patch_size)
        if index and prefix:
            strip_bounds = (left, bounds[1] + height + 3, min(prefix * PREFIX_CELL_SIZE, width), PREFIX_CELL_SIZE)
            chart.add_heatmap(values[None, index - 1, :prefix], strip_bounds)
    top += row_height
    if prefix:
        names = maps.tokens if prefix <= 2 else [maps.tokens[0], "…", maps.tokens[-1]]
        chart.add_text(0, top, f"Below each map: {', '.join(names)}", LABEL_FONT_SIZE)
    return top + PANEL_TITLE_HEIGHT * bool(prefix)
