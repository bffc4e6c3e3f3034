"""Report sections and the finding of `landscape`."""

from typing import Any

import numpy as np
import pandas as pd

from cutaway.formatting import format_block_range, format_unless_nan
from cutaway.report.chart import Chart
from cutaway.report.measures import get_metric_names
from cutaway.report.result import Result, Section
from cutaway.report.style import ORANGE, TEXT_COLOR

AXIS_UNIT_CAPTION = "Directions are random and filter-normalized: one unit moves every filter by its norm."
# The title, the x column and the caption of each kind of one-dimensional slice.
LINE_SECTION_LABELS = {
    "line": ("Along a random line", "x", AXIS_UNIT_CAPTION),
    "weight": ("Along one weight", "weight", "All other weights are fixed."),
    "checkpoints": (
        "Linear interpolation between two checkpoints",
        "x",
        "The first checkpoint is at 0 and the second at 1. A loss barrier means that they lie in different basins, or "
        "that their neurons are permuted.",
    ),
}


def build_sections(result: Result) -> list[Section]:
    surface, kind, metric_label = result.tables["surface"], result.examples["kind"], result.examples["height"]
    metric_label = get_metric_names(result.run)["metric"] if metric_label == "metric" else metric_label
    caption = (
        "Roughness is twice the fraction of the absolute curvature along the grid lines that is negative. Compare it "
        "only between slices of the same grid and radius. It depends on the random directions: another seed samples "
        "different ones."
    )
    roughness_section = Section("Roughness", caption, table=result.tables["roughness"])
    if surface["loss"].isna().all():
        return [roughness_section]
    if kind == "plane":
        return [*build_plane_sections(surface, metric_label), roughness_section]
    return [build_line_section(surface, kind, metric_label), roughness_section]


def build_line_section(surface: pd.DataFrame, kind: str, metric_label: str) -> Section:
    title, x, caption = LINE_SECTION_LABELS[kind]
    table, charts = surface.assign(blocks=surface["blocks"].map(format_block_range) if kind == "line" else ""), {}
    x_label = {"weight": surface["blocks"].iloc[0], "checkpoints": "interpolation fraction"}.get(kind, "distance")
    marker = {"size": 11, "symbol": "x-thin", "line_width": 2, "line_color": TEXT_COLOR}
    origin_row = table[table["x"] == 0][:1]
    for column, y_label in {"loss": metric_label, "accuracy": "accuracy"}.items():
        if column in table:
            charts[column] = Chart(x_label, y_label, height=340).add_grouped_lines(table, x, column, "blocks")
            charts[column].add_scatter(origin_row[x], origin_row[column], "the model", marker=marker)
    if "slope_x" in table:
        rows = table.dropna(subset="slope_x")
        charts["slope_x"] = Chart(x_label, "slope of the loss", height=340).add_grouped_lines(
            rows, x, "slope_x", "blocks"
        )
    if needs_log_scale(surface["loss"]):
        charts["loss"].update_layout(yaxis_type="log")
    return Section(title, caption, charts, columns=3)


def build_plane_sections(surface: pd.DataFrame, metric_label: str) -> list[Section]:
    """Builds a contour plot and a 3D surface for each slice, all with the same color scale."""
    is_log = needs_log_scale(surface["loss"])
    surface = surface.assign(z=np.log10(surface["loss"]) if is_log else surface["loss"])
    limits = surface["z"].min(), surface["z"].max()
    caption = f"The cross is the model. {AXIS_UNIT_CAPTION} All plots use the same {'logarithmic ' * is_log}scale."
    if "slope_x" in surface:
        caption += " Arrows show the negative gradient, by backpropagation, normalized to one length."
    sections, z_axis = list[Section](), {"title_text": metric_label, **(build_log10_ticks(*limits) if is_log else {})}
    for name, rows in surface.groupby("blocks", sort=False):
        z, losses = (rows.pivot(index="y", columns="x", values=column) for column in ("z", "loss"))
        trace_settings = {
            "x": z.columns.to_numpy(),
            "y": z.index.to_numpy(),
            "z": z.to_numpy(),
            "text": losses.map("{:.4g}".format).to_numpy().tolist(),
            "hovertemplate": f"x %{{x:.3g}}, y %{{y:.3g}}: {metric_label} %{{text}}<extra></extra>",
            "colorscale": "Viridis",
        }
        charts = {
            f"contours_{name}": plot_contours(rows, trace_settings, limits, z_axis),
            f"surface_{name}": plot_3d_surface(trace_settings, limits, z_axis),
        }
        sections.append(
            Section(
                format_block_range(name).capitalize(),
                "" if sections else f"{caption} Drag the surface to rotate it.",
                charts,
            )
        )
    return sections


def needs_log_scale(values: pd.Series) -> bool:
    return bool(values.min() > 1e-6 and values.max() > 20 * values.min())


def build_log10_ticks(low: float, high: float) -> dict[str, Any]:
    """Returns ticks at round values for a linear axis that holds base-10 logarithms from `low` to `high`."""
    powers = np.arange(np.floor(low), np.ceil(high) + 1, max((high - low) // 5, 1))
    positions = np.sort(np.r_[powers, powers + np.log10(3)]) if high - low < 3 else powers
    return {"tickvals": positions, "ticktext": [f"{10**position:g}" for position in positions]}


def plot_contours(
    rows: pd.DataFrame, trace_settings: dict[str, Any], limits: tuple[float, float], z_axis: dict[str, Any]
) -> Chart:
    low, high = limits
    axis = {"range": [rows["x"].min(), rows["x"].max()], "constrain": "domain", "showgrid": False}
    chart = Chart("first direction", "second direction", xaxis=axis, yaxis=axis, yaxis_scaleanchor="x", height=440)
    chart.update_layout(meta_aspect=0.85, width=510).add_trace(
        "contour",
        **trace_settings,
        zmin=low,
        zmax=high,
        contours={"start": low, "end": high, "size": (high - low) / 30},
        line={"width": 0.5, "color": "rgba(255,255,255,0.45)", "smoothing": 0},
        colorbar=z_axis,
        connectgaps=False,
    )
    if "slope_x" in rows:
        add_gradient_arrows(chart, rows)
    marker = {"symbol": "x-thin", "size": 11, "line": {"width": 2.5, "color": ORANGE}}
    return chart.add_scatter([0.0], [0.0], marker=marker, hoverinfo="skip")


def add_gradient_arrows(chart: Chart, rows: pd.DataFrame) -> None:
    """Adds equal-length arrows along the negative gradient, as one trace whose segments are separated by NaN."""
    rows = rows[np.hypot(rows["slope_x"], rows["slope_y"]) > 0]
    starts, slopes = rows[["x", "y"]].to_numpy(), rows[["slope_x", "slope_y"]].to_numpy()
    length = 1.1 * np.abs(starts).max(initial=0) / max(rows["x"].nunique(), 1)
    ends = starts - length * slopes / np.hypot(*slopes.T)[:, None]
    x, y = np.stack([starts, ends, np.full_like(starts, np.nan)], 1).reshape(-1, 2).T
    arrowheads = {"symbol": "arrow", "angleref": "previous", "size": [0, 7, 0] * len(rows), "line_width": 0}
    chart.add_scatter(x, y, color="white", mode="lines+markers", line_width=1, marker=arrowheads, hoverinfo="skip")


def plot_3d_surface(trace_settings: dict[str, Any], limits: tuple[float, float], z_axis: dict[str, Any]) -> Chart:
    scene = {
        "xaxis": {"title_text": "first direction", "nticks": 4},
        "yaxis": {"title_text": "second direction", "nticks": 4},
        "zaxis": {"range": limits, **z_axis},
        "aspectratio": {"x": 1, "y": 1, "z": 0.75},
        "camera": {"eye": {"x": 1.35, "y": -1.55, "z": 0.95}, "center": {"x": 0, "y": 0, "z": -0.15}},
    }
    chart = Chart("", "", height=440, scene=scene, margin=dict.fromkeys("lrtb", 0), font_size=11, meta_aspect=0.72)
    return chart.add_trace("surface", **trace_settings, cmin=limits[0], cmax=limits[1], showscale=False)


def format_summary(surface: pd.DataFrame, roughness: pd.DataFrame, kind: str, metric_label: str) -> str:
    """Describes the loss barrier between checkpoints, the range along one weight, or each random slice's roughness."""
    first_slice, x, losses = roughness.iloc[0], surface["x"].to_numpy(), surface["loss"].to_numpy()
    if roughness["lowest"].isna().all():
        return "The model's output overflows at every point."
    if kind == "checkpoints":
        excess_losses = losses - ((1 - x) * losses[0] + x * losses[-1])
        peak_index = int(np.nan_to_num(excess_losses, nan=np.inf).argmax())
        barrier_text = (
            "has no barrier"
            if excess_losses[peak_index] <= 0
            else f"has a barrier at {x[peak_index]:.0%} of the distance, "
            f"{_format_surface_value(excess_losses[peak_index])} above the chord"
        )
        return (
            f"Between the checkpoints the {metric_label} {barrier_text}; it is {_format_surface_value(losses[0])} at "
            f"the first and {_format_surface_value(losses[-1])} at the second."
        )
    if kind == "weight":
        weights = surface["weight"].to_numpy()
        return (
            f"As {first_slice['blocks']} varies from {weights[0]:.3g} to {weights[-1]:.3g}, the {metric_label} stays "
            f"between {first_slice['lowest']:.4g} and {first_slice['highest']:.4g}.\n"
            f"It is {first_slice['centre']:.4g} at the original value {weights[x == 0].item():.3g}, and lowest at "
            f"{weights[np.nanargmin(losses)]:.3g}."
        )
    names = [format_block_range(block_spec) for block_spec in roughness["blocks"]]
    roughness_texts = [
        f"{_format_surface_value(value, '.3f')} over {name}"
        for value, name in zip(roughness["roughness"], names, strict=True)
    ]
    maximum_texts = [
        f"{_format_surface_value(value)} over {name}" for value, name in zip(roughness["highest"], names, strict=True)
    ]
    return (
        f"On a random {kind} through the weights, the {metric_label} has a roughness of {', '.join(roughness_texts)} "
        "(0 for a convex surface, near 1 for noise).\n"
        f"It is {_format_surface_value(first_slice['centre'])} at the center, and reaches {', '.join(maximum_texts)}."
    )


def _format_surface_value(value: float, format_spec: str = ".3g") -> str:
    return format_unless_nan(value, ",.0f" if 1e3 <= value < 1e9 else format_spec, "(missing)")
