"""Charts for reports, stored as plotly JSON, with labels and ticks that stay legible at the width of a phone screen."""

import html
import textwrap
from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from cutaway.report.style import (
    CONTROL_COLOR,
    DIVERGING_COLORSCALE,
    LEGEND_ROW_HEIGHT,
    MEASURED_COLOR,
    PALETTE,
    PLOTLY_TEMPLATE,
    SEQUENTIAL_COLORSCALE,
    apply_opacity,
)

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

FRACTION_AXIS_RANGE = (-0.03, 1.04)  # 0 to 1, padded so that a marker at either end is not clipped
LOG_TICK_STEPS = ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3))  # tick positions within a decade, densest first


class Chart:
    """A plotly figure as plain dicts. Plotly's classes validate and copy on every call, which would dominate a save.

    Additional keyword arguments are plotly properties. Titles, names and labels are HTML-escaped, and each name
    appears in the legend once.

    Args:
        x: Title of the x axis.
        y: Title of the y axis.
        title: Title of the chart.
        height: Height in pixels, excluding the legend.
        layout: Plotly layout properties.
    """

    def __init__(self, x: str, y: str, title: str = "", height: int = 300, **layout: Any) -> None:
        self.data: list[dict[str, Any]] = []
        self.layout: dict[str, Any] = {"height": height, "shapes": [], "annotations": []}
        self.legend_names: set[str] = set()
        self.extra_y_values: list[float] = []  # interval bounds and horizontal lines, which log ticks must cover
        self.update_layout(
            xaxis_title_text=format_plot_label(x, 36), yaxis_title_text=format_plot_label(y, (height - 80) // 7)
        )
        if heading := format_plot_label(title, 30):
            extra_height = 18 * heading.count("<br>")
            self.update_layout(
                title_text=heading, title_yanchor="bottom", title_pad_b=16 + extra_height, margin_t=36 + extra_height
            )
        self.update_layout(**layout)

    def update_layout(self, **layout: Any) -> Self:
        merge_plotly_settings(self.layout, layout)
        return self

    def make_cells_square(self, row_count: int, column_count: int) -> Self:
        """Gives a heatmap of image patches the aspect ratio of the image."""
        width = max(280, 250 * column_count // row_count + 130)
        return self.update_layout(
            xaxis={"constrain": "domain"}, yaxis={"scaleanchor": "x", "constrain": "domain"}, width=width
        )

    def register_legend_entry(self, name: str) -> dict[str, Any]:
        """Returns the legend properties of a trace or shape. Only the first one with a given `name` is listed."""
        is_new = bool(name) and name not in self.legend_names
        self.legend_names |= {name} - {""}
        return {"name": format_plot_label(name, 42), "legendgroup": name, "showlegend": is_new}

    def add_trace(self, trace_type: str, name: str = "", **trace: Any) -> Self:
        if "hovertext" in trace:
            trace["hovertext"] = [
                format_plot_label(text) for text in np.broadcast_to(trace["hovertext"], len(trace["x"]))
            ]
        self.data.append(merge_plotly_settings({"type": trace_type, **self.register_legend_entry(name)}, trace))
        return self

    def add_line(self, x: Any, y: Any, name: str = "", color: str = MEASURED_COLOR, **trace: Any) -> Self:
        """Adds a line, with markers if it has at most 40 points."""
        style = {"mode": "lines+markers" if len(x) <= 40 else "lines", "line_color": color, "marker_size": 6}
        return self.add_trace("scatter", name, x=np.asarray(x), y=np.asarray(y), cliponaxis=False, **style | trace)

    def add_line_without_markers(
        self, x: Any, y: Any, name: str = "", color: str = MEASURED_COLOR, **trace: Any
    ) -> Self:
        """Adds a line without markers, or a marker if there is only one point."""
        return self.add_line(x, y, name, color, mode="lines" if len(x) > 1 else "markers", **trace)

    def add_scatter(self, x: Any, y: Any, name: str = "", color: str = MEASURED_COLOR, **trace: Any) -> Self:
        return self.add_line(x, y, name, color, **{"mode": "markers", "marker_color": color} | trace)

    def add_random_draws(self, x: Any, y: Any, labels: Any) -> Self:
        """Adds individual random draws as open circles, with `labels` as their hover text."""
        return self.add_scatter(x, y, "single draws", CONTROL_COLOR, marker_symbol="circle-open", hovertext=labels)

    def add_error_bar_points(
        self, x: Any, rows: pd.DataFrame, y: str, name: str = "", color: str = MEASURED_COLOR, **trace: Any
    ) -> Self:
        """Adds the column `y` of `rows` as markers, with its confidence intervals as error bars."""
        self.extra_y_values.extend(np.ravel(get_interval_bounds(rows, y)))
        return self.add_scatter(
            x, rows[y], name, color, **{"marker_size": 8, "error_y": build_error_bars(rows, y)} | trace
        )

    def add_confidence_band(
        self, x: Any, rows: pd.DataFrame, y: str, name: str = "", color: str = MEASURED_COLOR, **trace: Any
    ) -> Self:
        """Adds the column `y` of `rows` as a line, with its confidence interval as a shaded band."""
        if len(rows) == 1:
            return self.add_error_bar_points(x, rows, y, name, color)
        low, high = get_interval_bounds(rows, y)
        self.extra_y_values.extend([*low, *high])
        is_finite, x = np.isfinite(low + high), np.asarray(x)
        outline = {
            "x": np.r_[x[is_finite], x[is_finite][::-1]],
            "y": np.r_[low[is_finite], high[is_finite][::-1]],
            "hoverinfo": "skip",
        }
        self.add_trace(
            "scatter", mode="none", fill="toself", fillcolor=apply_opacity(color, 0.16), legendgroup=name, **outline
        )
        return self.add_line(x, rows[y], name, color, **trace)

    def add_grouped_lines(
        self, table: pd.DataFrame, x: str, y: str, by: str, colors: Mapping[Any, str] | None = None
    ) -> Self:
        """Adds one line for each value of the column `by`."""
        for (name, rows), default_color in zip(table.groupby(by, sort=False), cycle(PALETTE)):
            self.add_line(rows[x], rows[y], name, (colors or {}).get(name, default_color))
        return self

    def add_bars(self, x: Any, y: Any, name: str = "", color: Any = MEASURED_COLOR, **trace: Any) -> Self:
        return self.add_trace("bar", name, x=np.asarray(x), y=np.asarray(y), marker_color=color, **trace)

    def add_shape(self, shape_type: str, name: str = "", **shape: Any) -> Self:
        self.layout["shapes"].append(
            merge_plotly_settings({"type": shape_type, **self.register_legend_entry(name)}, shape)
        )
        return self

    def add_hline(self, y: float, name: str = "chance", color: str = CONTROL_COLOR, dash: str = "dash") -> Self:
        """Adds a horizontal reference line."""
        self.extra_y_values.append(y)
        line = {"color": color, "dash": dash, "width": 1.5}
        return self.add_shape("line", name, xref="paper", x0=0, x1=1, y0=y, y1=y, line=line)

    def add_vline(self, x: float, name: str, color: str = CONTROL_COLOR, dash: str = "dash") -> Self:
        """Adds a vertical reference line."""
        line = {"color": color, "dash": dash, "width": 1.5}
        return self.add_shape("line", name, yref="paper", y0=0, y1=1, x0=x, x1=x, line=line)

    def add_annotation(self, x: float, y: float, text: object, **style: Any) -> Self:
        self.layout["annotations"].append(
            merge_plotly_settings({"x": x, "y": y, "text": format_plot_label(text), "showarrow": False}, style)
        )
        return self

    def set_ticks(self, axis: str, positions: Iterable[float], labels: Iterable[object], **style: Any) -> Self:
        """Sets `labels` at `positions` on the "x" or "y" axis. A categorical axis would merge duplicate labels."""
        ticks = {
            "tickvals": list(positions),
            "ticktext": [format_plot_label(label, 16) for label in labels],
            "showgrid": False,
        }
        return self.update_layout(**{f"{axis}axis": ticks | style})

    def link_cells(self, x_field: str, y_field: str, **fields: Any) -> Self:
        """Makes a click on a heatmap cell open it in the report's viewer, as in `link_cells("head", "layer")`."""
        self.layout.setdefault("meta", {})["cells"] = {"x": x_field, "y": y_field, "fields": fields}
        return self

    def link_points(self, selections: pd.DataFrame) -> Self:
        """Makes a click on a point of the latest trace open its row of `selections`, such as a layer and a head."""
        self.data[-1]["meta"] = {"selections": selections.to_dict("records")}
        return self

    def link_tiles(self, rows: list[list[dict[str, Any]]], width: float, height: float) -> Self:
        """Makes a click on a mosaic of tiles of `width` by `height` pixels open the tile's selection in `rows`."""
        self.layout.setdefault("meta", {})["tiles"] = {"rows": rows, "width": width, "height": height}
        self.data[-1]["hoverinfo"] = "none"  # "skip" would also suppress clicks
        return self

    def get_axis_values(self, axis: str) -> np.ndarray:
        """Returns the "x" or "y" coordinates of all traces except confidence bands."""
        arrays = [np.asarray(trace[axis]) for trace in self.data if axis in trace and trace.get("mode") != "none"]
        return np.concatenate(arrays or [np.empty(0)])

    def set_log_or_linear_y(self, ratio: float = 20) -> Self:
        """Makes the y axis logarithmic if its values are positive and max / min exceeds `ratio`, else zero-based."""
        values = pd.Series(self.get_axis_values("y"))
        use_log_scale = 0 < ratio * values.min() < values.max() < np.inf
        return self.update_layout(yaxis={"type": "log"} if use_log_scale else {"rangemode": "tozero"})

    def build_axis_settings(self, axis: str) -> dict[str, Any]:
        """Returns the settings of the "x" or "y" axis, with ticks derived from the data unless they are already set."""
        settings, values, is_vertical = self.layout[f"{axis}axis"], self.get_axis_values(axis), axis == "y"
        if settings.keys() & {"tickvals", "dtick"} or settings.get("type") == "category":
            return settings
        if settings.get("type") == "log":
            return settings | build_log_ticks(
                np.r_[values, self.extra_y_values if is_vertical else []], 10 if is_vertical else 7
            )
        return settings if "rangemode" in settings else settings | build_integer_ticks(values, 12 if is_vertical else 8)

    def to_plotly_json(self) -> dict[str, Any]:
        """Returns the figure as a dict. Plotly's JSON encoder calls this method by name."""
        legend = {
            "showlegend": bool(self.legend_names),
            "height": self.layout["height"] + LEGEND_ROW_HEIGHT * bool(self.legend_names),
        }
        axes = {"xaxis": self.build_axis_settings("x"), "yaxis": self.build_axis_settings("y")}
        data = [trace | build_hover_settings(trace, self.layout) for trace in self.data]
        return {"data": data, "layout": {**self.layout, **legend, **axes, "template": PLOTLY_TEMPLATE}}


def build_hover_settings(trace: Mapping[str, Any], layout: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the hover text of a line, scatter or bar trace that has none: named, rounded, with its interval."""
    if trace["type"] not in ("scatter", "bar") or trace.keys() & {"hovertemplate", "hoverinfo", "customdata"}:
        return {}
    lines, columns = ["%{hovertext}"] * ("hovertext" in trace), list[list[str]]()
    for axis in "xy":
        settings, values = layout[f"{axis}axis"], np.asarray(trace.get(axis, ()))
        is_percent = settings.get("tickformat", "").endswith("%")
        text = f"%{{{axis}}}"
        if values.dtype.kind in "iuf" and settings.get("ticktext") and settings.get("type") != "log":
            nearest_ticks = np.abs(values[:, None] - np.array(settings["tickvals"])).argmin(1)
            if len(settings["tickvals"]) > np.ptp(settings["tickvals"]):  # each integer has a label
                text = f"%{{customdata[{len(columns)}]}}"
                columns.append([settings["ticktext"][tick].replace("<br>", " ") for tick in nearest_ticks])
        if values.dtype.kind == "f" and "customdata" not in text:
            text = f"%{{{axis}:{'.3~p' if is_percent else ',.0f' if (values == values.round()).all() else '.3~g'}}}"
        if "arrayminus" in (errors := trace.get(f"error_{axis}", {})):
            scale, unit = (100, "%") if is_percent else (1, "")
            bounds = zip(scale * (values - errors["arrayminus"]), scale * (values + errors["array"]), strict=True)
            text += f"%{{customdata[{len(columns)}]}}"
            columns.append([f" ({low:.3g}{unit} to {high:.3g}{unit})" * bool(low <= high) for low, high in bounds])
        lines.append(f"{settings['title']['text'].replace('<br>', ' ') or axis}: {text}")
    template = "<br>".join([*filter(None, [trace.get("name")]), *lines]) + "<extra></extra>"
    return {"hovertemplate": template} | (
        {"customdata": list(map(list, zip(*columns, strict=True)))} if columns else {}
    )


def plot_heatmap(values: Any, x: str, y: str, value: str, **options: Any) -> "Figure":
    """Plots a matrix as a heatmap in the style of the reports, with row 0 at the top.

    Args:
        values: A 2D array, or a DataFrame whose index and columns label the axes.
        x: Title of the x axis.
        y: Title of the y axis.
        value: Title of the color bar.
        options: `title`; `limits`, the (min, max) of the color scale; `signed`, for a diverging scale centered on 0;
            `height` in pixels; and any property of a plotly heatmap trace.

    Returns:
        A plotly figure, for `Section.figures`.
    """
    return to_plotly_figure(build_heatmap_chart(values, x, y, value, **options))


def build_heatmap_chart(
    values: pd.DataFrame | np.ndarray,
    x: str,
    y: str,
    value: str,
    *,
    title: str = "",
    limits: tuple[float, float] | None = None,
    signed: bool = False,
    height: int = 330,
    **trace: Any,
) -> Chart:
    """Like `plot_heatmap`, but returns a `Chart`. A matrix with many rows increases `height`, up to 560 pixels."""
    frame = pd.DataFrame(values)
    z, cell_gap = frame.to_numpy(float), int(max(frame.shape) <= 24)
    if signed and limits is None:
        max_magnitude = float(np.abs(z[np.isfinite(z)]).max(initial=1e-12))
        limits = (-max_magnitude, max_magnitude)
    chart = Chart(x, y, title, max(height, min(6 * len(z) + 80, 560)), yaxis_autorange="reversed")
    style: dict[str, Any] = {
        "colorscale": DIVERGING_COLORSCALE if signed else SEQUENTIAL_COLORSCALE,
        "xgap": cell_gap,
        "ygap": cell_gap,
        "colorbar": {
            "title_text": format_plot_label(value, (height - 80) // 7),
            "nticks": 6,
            "exponentformat": "power",
        },
        "hovertemplate": f"{format_plot_label(y)} %{{y}}, {format_plot_label(x)} %{{x}}: %{{z:.3g}}<extra></extra>",
        "hoverongaps": False,
        **({"zmin": limits[0], "zmax": limits[1]} if limits else {}),
    }
    chart.add_trace("heatmap", z=z, x=frame.columns.to_numpy(), y=frame.index.to_numpy(), **style | trace)
    return chart.update_layout(xaxis_showgrid=False, yaxis_showgrid=False)


def plot_evenly_spaced_heatmap(grid: pd.DataFrame, x: str, y: str, value: str, **options: Any) -> Chart:
    """Plots a heatmap whose numeric columns, such as steps, are evenly spaced. At most 6 of them are labeled."""
    labels, positions = [f"{column:.10g}" for column in grid.columns], range(grid.shape[1])
    hover_template = f"{y} %{{y}}, {x} %{{text}}: %{{z:.3g}}<extra></extra>"
    tick_slice = slice(None, None, -(-len(labels) // 6))
    chart = build_heatmap_chart(
        grid.set_axis(positions, axis=1),
        x,
        y,
        value,
        text=[labels] * len(grid),
        hovertemplate=hover_template,
        **options,
    )
    return chart.set_ticks("x", positions[tick_slice], labels[tick_slice])


def to_plotly_figure(chart: "Chart | Figure") -> "Figure":
    """Converts a `Chart` to a plotly figure. A plotly figure is returned unchanged."""
    from plotly.graph_objects import Figure, layout

    if not isinstance(chart, Chart):
        return chart
    # Charts set these two cosmetic properties, which plotly 5's validator rejects and its plotly.js ignores.
    is_supported = hasattr(layout.Legend, "maxheight") and hasattr(layout.YAxis, "minorloglabels")
    return Figure(chart.to_plotly_json(), skip_invalid=not is_supported)


def merge_plotly_settings(target: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Merges `settings` into `target` recursively. As in plotly, the key `marker_size` means `marker.size`."""
    for path, value in settings.items():
        key, _, subpath = (path, "", "") if path in ("error_x", "error_y") else path.partition("_")
        if subpath or isinstance(value, dict):
            merge_plotly_settings(target.setdefault(key, {}), {subpath: value} if subpath else value)
        else:
            target[key] = value
    return target


def get_interval_bounds(rows: pd.DataFrame, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the columns COLUMN_low and COLUMN_high of `rows`, or "low" and "high" in a table of one measure."""
    prefix = f"{column}_" if f"{column}_low" in rows else ""
    return rows[f"{prefix}low"].to_numpy(float), rows[f"{prefix}high"].to_numpy(float)


def build_error_bars(rows: pd.DataFrame, column: str) -> dict[str, Any]:
    """Returns plotly's `error_x` or `error_y` property for the confidence intervals of `column`."""
    values, (low, high) = rows[column].to_numpy(float), get_interval_bounds(rows, column)
    return {"array": high - values, "arrayminus": values - low, "thickness": 1.2, "width": 0}


def format_plot_label(text: object, width: int | None = None) -> str:
    """Escapes `text`, whose markup plotly would interpret, and wraps it to lines of at most `width` characters."""
    lines = textwrap.wrap(str(text), width) if width else [str(text)]
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def choose_integer_tick_step(count: float, max_ticks: int = 8) -> int:
    """Returns the smallest round step that gives at most `max_ticks` ticks over `count` consecutive integers."""
    return next(
        step * 10**power for power in range(20) for step in (1, 2, 4, 5) if count <= max_ticks * step * 10**power
    )


def build_integer_ticks(values: np.ndarray, max_ticks: int) -> dict[str, Any]:
    """Returns integer ticks for integer `values` that span less than 100. Plotly's default would show layer 0.5."""
    if values.dtype.kind not in "iu" or not values.size or np.ptp(values) >= 100:
        return {}
    return (
        {"tick0": 0, "dtick": choose_integer_tick_step(np.ptp(values) + 1, max_ticks)}
        if np.ptp(values)
        else {"tickvals": values[:1]}
    )


def build_log_ticks(values: np.ndarray, max_ticks: int) -> dict[str, Any]:
    """Returns about `max_ticks` ticks for a logarithmic axis. Plotly's default labels both 20 and 200 as 2."""
    exponents = np.log10(values[np.isfinite(values) & (values > 0)])
    decades = np.ptp(exponents) if exponents.size else 0
    if decades < 0.25 or np.abs(exponents).max() > 4:
        return {"minorloglabels": "complete"} | (
            {"dtick": choose_integer_tick_step(decades, max_ticks - 2)} if decades > 2 else {}
        )
    steps = next((steps for steps in LOG_TICK_STEPS if len(steps) * decades < max_ticks), (1,))
    ticks = [
        step * 10.0**power for power in range(int(exponents.min()) - 2, int(exponents.max()) + 2) for step in steps
    ]
    return {"tickvals": ticks, "ticktext": [f"{tick:g}" for tick in ticks]}
