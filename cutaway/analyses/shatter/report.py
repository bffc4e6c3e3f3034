"""Report sections and findings of `shatter`."""

import math
from collections.abc import Sequence

import pandas as pd

from cutaway.formatting import format_count
from cutaway.report.chart import Chart
from cutaway.report.result import Result, Section
from cutaway.report.style import BLUE, CONTROL_COLOR, ORANGE, RED, SKY, TEXT_COLOR, sample_colors

NETWORK_COLORS = {"plain": RED, "residual": BLUE, "scaled residual": SKY, "uncentred plain": ORANGE}
DEPTH_COLOR_SCALES = {"plain": ["#f0b070", RED, "#6b2a00"], "residual": ["#86bfe4", BLUE, "#04284a"]}
NOISE_DASH_STYLES = {"brown noise": "dash", "white noise": "dot"}
MAX_PLOTTED_DEPTHS = 4


def build_sections(result: Result) -> list[Section]:
    table = result.tables["autocorrelation"]
    if "lines" in result.tables:
        return build_interpolation_sections(table, result.tables["lines"])
    gradients, depths = result.tables["gradients"], table["depth"].dropna().unique().tolist()
    plotted_depths = [depths[0], *depths[1:][1 - MAX_PLOTTED_DEPTHS :]]
    gradient_charts = {
        f"{network}_{depth}": plot_input_gradient(gradients.query("network == @network and depth == @depth"))
        for network in DEPTH_COLOR_SCALES
        for depth in plotted_depths
    }
    noise_charts = {
        name.replace(" ", "_"): plot_input_gradient(gradients[gradients["network"] == name])
        for name in NOISE_DASH_STYLES
    }
    return [
        Section(
            "The gradient as a function of the input",
            "The derivative df/dx of one untrained network, with white and brown noise for comparison. Where it "
            "resembles white noise, gradients at adjacent inputs are uncorrelated, and cancel in a batch average.",
            gradient_charts | noise_charts,
            columns=len(plotted_depths),
        ),
        Section(
            "Autocorrelation",
            "The correlation between gradients at inputs that are a given lag apart. Darker is deeper, and bands are "
            f"95% intervals over {table['draws'].max()} random networks.",
            {
                f"autocorrelation_{network}": plot_autocorrelation_by_lag(table, network)
                for network in DEPTH_COLOR_SCALES
            },
        ),
        Section(
            "Lag-1 autocorrelation by depth",
            'The "scaled residual" network multiplies each branch by 0.1. The "uncentred plain" one has no '
            "normalization: its deep neurons are active for almost all inputs or almost none, so it is nearly linear.",
            {"by_depth": plot_autocorrelation_by_depth(table.query("lag == 1"), depths)},
        ),
    ]


def build_interpolation_sections(table: pd.DataFrame, lines: pd.DataFrame) -> list[Section]:
    chart = Chart("interpolation fraction", "cosine of the gradients", height=360, xaxis_tickformat="~%")
    chart.add_confidence_band(table["distance"], table, "autocorrelation", "mean over lines")
    if lines["between_ends"].notna().any():
        chart.add_hline(lines["between_ends"].mean(), "two unrelated images")
    caption = (
        "The gradient with respect to the pixels, along the line between two images; the band is a 95% interval "
        "over lines. A linear model stays at 1, and shattered gradients decorrelate immediately."
    )
    return [
        Section("Gradient decorrelation between images", caption, {"autocorrelation": chart}),
        Section("Interpolation lines", "The half distance is where the cosine falls to 0.5.", table=lines),
    ]


def plot_input_gradient(rows: pd.DataFrame) -> Chart:
    name, depth = rows["network"].iloc[0], rows["depth"].iloc[0]
    title, y_label = (
        (name, "value") if name in NOISE_DASH_STYLES else (f"{name}, {format_count(depth, 'layer')}", "df/dx")
    )
    chart = Chart("x", y_label, title.capitalize(), 200, yaxis_nticks=4)
    return chart.add_line_without_markers(
        rows["x"], rows["gradient"], "", NETWORK_COLORS.get(name, CONTROL_COLOR), line_width=1.2
    )


def plot_autocorrelation_by_lag(table: pd.DataFrame, network: str) -> Chart:
    chart = Chart("lag, in grid steps", "autocorrelation", network.capitalize(), 340)
    curves = table[table["network"] == network].groupby("depth")
    for color, (depth, rows) in zip(sample_colors(DEPTH_COLOR_SCALES[network], len(curves)), curves, strict=True):
        chart.add_confidence_band(
            rows["lag"], rows, "autocorrelation", format_count(depth, "layer"), color, mode="lines"
        )
    for name, dash in NOISE_DASH_STYLES.items():
        rows = table[table["network"] == name]
        chart.add_line_without_markers(rows["lag"], rows["autocorrelation"], name, TEXT_COLOR, line_dash=dash)
    return chart


def plot_autocorrelation_by_depth(lag_1_rows: pd.DataFrame, depths: list[int]) -> Chart:
    chart = Chart("hidden layers", "autocorrelation at lag 1", height=340, xaxis={"type": "log", "tickvals": depths})
    for name, rows in lag_1_rows.groupby("network", sort=False):
        if name in NOISE_DASH_STYLES:
            chart.add_hline(rows["autocorrelation"].iloc[0], name, TEXT_COLOR, NOISE_DASH_STYLES[name])
        else:
            chart.add_confidence_band(rows["depth"].astype(int), rows, "autocorrelation", name, NETWORK_COLORS[name])
    return chart


def format_untrained_summary(lag_1_rows: pd.DataFrame, depths: list[int]) -> str:
    def format_correlations(network: str, listed_depths: Sequence[int]) -> str:
        values = lag_1_rows[lag_1_rows["network"] == network].set_index("depth")["autocorrelation"]
        return ", ".join(f"{values[depth]:.2f} at {format_count(depth, 'layer')}" for depth in listed_depths)

    correlations = lag_1_rows.groupby("network")["autocorrelation"].first()
    extreme_depths, deepest = sorted({depths[0], depths[-1]}), depths[-1:]
    return (
        "In a plain net, gradients at adjacent inputs have a correlation of "
        f"{format_correlations('plain', extreme_depths)}; "
        f"with skip connections, {format_correlations('residual', deepest)}.\n"
        f"Brown noise has {correlations['brown noise']:.2f} and white noise {correlations['white noise']:.2f}.\n"
        f"Plain: {format_correlations('plain', depths)}.\n"
        f"With residual branches scaled by 0.1: {format_correlations('scaled residual', deepest)}. "
        f"Plain without normalization: {format_correlations('uncentred plain', deepest)}."
    )


def format_interpolation_summary(
    model_name: str, table: pd.DataFrame, lines: pd.DataFrame, half_distance: float
) -> str:
    """Describes the gradient's decorrelation. `half_distance` is where the mean cosine falls to 0.5, or NaN."""
    distances, cosines = table["distance"].to_numpy(), table["autocorrelation"].to_numpy()
    if math.isnan(cosines[1]):
        return f"The gradient of {model_name} vanishes or overflows on every line, so its direction is undefined."
    if cosines[1] < 0.5:
        trend = f"falls below a cosine of 0.5 within one step, {100 * distances[1]:.2g}% of the distance (lower `span`)"
    elif math.isnan(half_distance):
        trend = f"keeps a cosine above 0.5 over {distances[-1]:.0%} of the distance"
    else:
        trend = f"falls to a cosine of 0.5 after {100 * half_distance:.2g}% of the distance"
    return (
        f"From one image to another, the gradient of {model_name} {trend}.\n"
        f"Adjacent points have a cosine of {cosines[1]:.2f} and the two images {lines['between_ends'].mean():.2f}, "
        f"over {table['draws'].iloc[0]} lines; a linear model would have 1."
    )
