"""Lays out small heatmaps and images in one chart of a known width, with one color scale. For saved figures."""

import math
import unicodedata
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from plotly.colors import hex_to_rgb

from cutaway.report.chart import Chart, format_plot_label
from cutaway.report.page import encode_image_data_url, encode_jpeg_data_url

LABEL_FONT_SIZE = 10  # pixels, which is just over 6 points in a saved figure
PANEL_GAP, PANEL_TITLE_HEIGHT = 8, 18
COLOR_BAR_HEIGHT, RASTER_OVERSAMPLING = 48, 4
VISIBLE_CONTROL_CHARACTERS = {code: 0x2400 + code for code in range(32)} | {ord("\n"): "↵", ord("\t"): "→"}


class PanelChart(Chart):
    """A chart whose panels are positioned in pixels from the top left. Call `finish` after adding them."""

    def __init__(self, width: int, title: str = "") -> None:
        super().__init__("", "", margin=dict.fromkeys("lrtb", 0))
        self.layout["title"] = {"text": format_plot_label(title)}
        self.width = width
        self.panel_bounds: list[tuple[float, float, float, float]] = []

    def add_panel(
        self,
        trace: dict[str, Any],
        bounds: tuple[float, float, float, float],
        xaxis: dict[str, Any] | None = None,
        yaxis: dict[str, Any] | None = None,
    ) -> str:
        """Adds `trace` at `bounds`: (left, top, width, height). Returns the suffix of its axes, which are hidden
        unless their settings are given."""
        self.panel_bounds.append(bounds)
        suffix = str(len(self.panel_bounds)) if len(self.panel_bounds) > 1 else ""
        defaults = {"showgrid": False, "automargin": False, "tickvals": [], "tickfont": {"size": LABEL_FONT_SIZE}}
        self.layout[f"xaxis{suffix}"] = defaults | {"anchor": f"y{suffix}"} | (xaxis or {})
        self.layout[f"yaxis{suffix}"] = defaults | {"anchor": f"x{suffix}", "autorange": "reversed"} | (yaxis or {})
        self.data.append(trace | {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"})
        return suffix

    def add_heatmap(
        self, values: np.ndarray, bounds: tuple[float, float, float, float], **axes: dict[str, Any] | None
    ) -> str:
        # The trace gives the axes and the color bar. `finish` draws the cells.
        return self.add_panel({"type": "heatmap", "z": values, "coloraxis": "coloraxis", "opacity": 0}, bounds, **axes)

    def add_image(self, pixels: np.ndarray, bounds: tuple[float, float, float, float]) -> str:
        return self.add_panel({"type": "image", "source": encode_jpeg_data_url(pixels)}, bounds)

    def add_text(self, left: float, top: float, text: str, size: int = 11, **style: Any) -> Self:
        position = {"xref": "paper", "yref": "paper", "xanchor": "left", "yanchor": "top", "borderpad": 0}
        return self.add_annotation(0, 1, text, xshift=left, yshift=-top, font_size=size, **position | style)

    def outline_cell(self, suffix: str, row: float, column: float, color: str, size: float = 1) -> Self:
        """Outlines the square of side `size` that is centered on (`row`, `column`) in the panel `suffix`."""
        bounds: dict[str, Any] = {
            "x0": column - size / 2,
            "x1": column + size / 2,
            "y0": row - size / 2,
            "y1": row + size / 2,
        }
        line = {"color": color, "width": 1.2}
        return self.add_shape("rect", xref=f"x{suffix}", yref=f"y{suffix}", line=line, **bounds)

    def set_color_scale(self, colorscale: list[Any], title: str, ticks: dict[float, str]) -> Self:
        """Sets the scale of all heatmaps, from the first of `ticks` to the last, and draws its key below them."""
        color_bar = {
            "orientation": "h",
            "x": 0,
            "xanchor": "left",
            "xpad": 18,
            "y": 0,
            "yanchor": "top",
            "ypad": 2,
            "lenmode": "pixels",
            "len": min(self.width, 260),
            "thickness": 8,
            "outlinewidth": 0,
            "tickvals": list(ticks),
            "ticktext": list(ticks.values()),
            "tickangle": 0,
            "tickfont": {"size": LABEL_FONT_SIZE},
            "title": {"text": format_plot_label(title), "side": "top", "font": {"size": 11}},
        }
        self.layout["coloraxis"] = {"colorscale": colorscale, "cmin": min(ticks), "cmax": max(ticks)}
        return self.update_layout(coloraxis_colorbar=color_bar, margin_b=COLOR_BAR_HEIGHT)

    def finish(self, height: float) -> Self:
        """Positions the panels, which occupy `height` pixels."""
        for number, (left, top, panel_width, panel_height) in enumerate(self.panel_bounds, 1):
            suffix = str(number) if number > 1 else ""
            self.layout[f"xaxis{suffix}"]["domain"] = [left / self.width, min((left + panel_width) / self.width, 1)]
            self.layout[f"yaxis{suffix}"]["domain"] = [max(1 - (top + panel_height) / height, 0), 1 - top / height]
        self.layout["images"] = [
            self.rasterize_heatmap(trace, bounds[2])
            for trace, bounds in zip(self.data, self.panel_bounds, strict=True)
            if trace["type"] == "heatmap"
        ]
        return self.update_layout(height=math.ceil(height) + self.layout["margin"]["b"])

    def rasterize_heatmap(self, trace: dict[str, Any], width: float) -> dict[str, Any]:
        """Returns the cells as a layout image. Plotly would draw one pixel for each, which some PDF viewers blur."""
        values, scale = trace["z"], self.layout["coloraxis"]
        stops, colors = zip(*((stop, hex_to_rgb(color)) for stop, color in scale["colorscale"]), strict=True)
        levels = (values - scale["cmin"]) / (scale["cmax"] - scale["cmin"])
        pixels = np.stack([np.interp(levels, stops, channel) for channel in zip(*colors, strict=True)], -1)
        repeats = math.ceil(RASTER_OVERSAMPLING * width / values.shape[1])
        pixels = np.nan_to_num(pixels, nan=255).round().astype(np.uint8).repeat(repeats, 0).repeat(repeats, 1)
        return build_layout_image(trace, encode_image_data_url(pixels, "PNG"), *values.shape[::-1])


def build_layout_image(trace: Mapping[str, Any], source: str, width: int, height: int) -> dict[str, Any]:
    """Returns a plotly layout image that covers `trace`, whose cells or pixels are `width` by `height`."""
    axes = {"xref": trace.get("xaxis", "x"), "yref": trace.get("yaxis", "y")}
    return {"source": source, "x": -0.5, "y": -0.5, "sizex": width, "sizey": height, "sizing": "stretch", **axes}


def split_into_columns(count: int, width: float, min_width: float, max_width: float = math.inf) -> tuple[int, float]:
    """Returns the number and the width of columns that spread `count` panels evenly over rows of `width` pixels."""
    max_column_count = max(int((width + PANEL_GAP) // (min_width + PANEL_GAP)), 1)
    column_count = math.ceil(count / math.ceil(count / max_column_count))
    return column_count, min((width + PANEL_GAP) / column_count - PANEL_GAP, max_width)


def format_token(token: str, max_length: int = 12) -> str:
    """Returns `token` as a short label on one line."""
    return truncate_text(token.translate(VISIBLE_CONTROL_CHARACTERS).strip() or "␣", max_length)


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def estimate_text_width(text: str, font_size: float) -> float:
    """Returns a generous width in pixels, because the font depends on the system."""
    relative_widths = (
        1 if unicodedata.east_asian_width(character) == "W" else 0.75 if character.isupper() else 0.6
        for character in text
    )
    return font_size * sum(relative_widths)
