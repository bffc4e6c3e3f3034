"""Builds the report sections and the summary of `stream` from its tables."""

from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from cutaway.formatting import format_number
from cutaway.report.chart import Chart, build_heatmap_chart
from cutaway.report.measures import METRIC_AXIS_TITLES, METRIC_NAMES
from cutaway.report.result import Result, Section
from cutaway.report.style import COMPONENT_COLORS, CONTROL_COLOR, MEASURED_COLOR, ORANGE

TOKEN_GROUP_STYLES = {
    "all": ("", MEASURED_COLOR),
    "rest": ("other tokens", MEASURED_COLOR),
    "first": ("first token", ORANGE),
}
CENTRAL_MASS = 0.9  # the fraction of the gradient, or of the paths, that the summary's range of lengths covers


def build_sections(result: Result) -> Iterator[Section]:
    """Yields the report's sections. The logit lens and the paths appear only if they were measured."""
    tables, updates = result.tables, result.tables["updates"]
    yield Section(
        "Update magnitude",
        "Ratios of norms, measured for each token, or each whole feature map, and then averaged. "
        "Bands span a 95% interval over inputs.",
        plot_update_norms(updates),
        columns=3,
    )
    yield Section(
        "Update direction",
        "An update with a negative cosine to the loss gradient is a descent step. One with a negative cosine to "
        "the residual stream partly cancels it. A random direction gives 0.",
        {
            name: plot_metric_by_block(updates, name, f"cosine with {reference}").add_hline(0)
            for name, reference in (("gradient_cosine", "the gradient"), ("stream_cosine", "the stream"))
            if updates[name].notna().any()
        },
    )
    yield Section(
        "Similarity between layers",
        "The mean cosine between two layers at the same token, excluding the first token. Layer -1 is the first "
        "block's input. Layers of different shapes are not compared.",
        {f"similar {name}": plot_layer_similarity(tables["similarity"], name) for name in ("streams", "updates")},
    )
    if "readout" in tables:
        yield Section(
            "Logit lens (readout)",
            "The model's output head, applied to each layer's output where the shapes allow it. The head was not "
            "trained for that, so a layer may encode more than this shows.",
            {f"readout {name}": plot_logit_lens(tables["readout"], name) for name in result.examples["shown"][:3]},
            columns=3,
        )
    if "paths" in tables:
        yield Section(
            "Gradient by path length",
            "A path takes either the residual branch or the shortcut of each block. Most paths have intermediate "
            "length; weighting their number by the gradient norm of each shows which lengths contribute most.",
            plot_path_gradients(tables["paths"], tables["path_draws"]),
        )
    columns = [name for name in updates if not name.endswith(("_low", "_high")) and updates[name].notna().any()]
    yield Section("All blocks", table=updates[columns])


def plot_metric_by_block(updates: pd.DataFrame, column: str, y_label: str) -> Chart:
    chart = Chart("block", y_label)
    for token_group, rows in updates.groupby("tokens", sort=False):
        chart.add_confidence_band(rows.layer, rows, column, *TOKEN_GROUP_STYLES[token_group])
    return chart


def plot_update_norms(updates: pd.DataFrame) -> dict[str, Chart]:
    charts = {
        "update size": plot_metric_by_block(updates, "update_size", "update / stream"),
        "norm": plot_metric_by_block(updates, "norm", "residual stream norm"),
    }
    if updates.attention_size.notna().any():
        rows, charts["parts"] = updates.query("tokens != 'first'"), Chart("block", "output / stream")
        for sublayer in ("attention", "MLP"):
            charts["parts"].add_confidence_band(
                rows.layer, rows, f"{sublayer.lower()}_size", sublayer, COMPONENT_COLORS[sublayer]
            )
    elif updates.net_size.notna().any():
        charts["net change"] = plot_metric_by_block(updates, "net_size", "(output - input) / input")
    return {name: chart.set_log_or_linear_y() for name, chart in charts.items()}


def plot_layer_similarity(table: pd.DataFrame, column: str) -> Chart:
    grid, first_layer = table.pivot(index="first", columns="second", values=column), 0 if column == "updates" else -1
    grid = grid.combine_first(grid.T).loc[first_layer:, first_layer:]
    return build_heatmap_chart(
        grid, "layer", "layer", "cosine", title=column.capitalize(), limits=(-1, 1), signed=True, height=400
    )


def plot_logit_lens(table: pd.DataFrame, measure: str) -> Chart:
    rows = table.dropna(subset=measure)
    return Chart("last block run", METRIC_AXIS_TITLES[measure], yaxis_rangemode="tozero").add_confidence_band(
        rows.layer, rows, measure
    )


def plot_path_gradients(table: pd.DataFrame, draws: pd.DataFrame) -> dict[str, Chart]:
    norm_chart = Chart("branches on the path", "gradient norm of one path")
    norm_chart.add_random_draws(draws.length, draws.norm, "draw " + draws.draw.astype(str))
    norm_chart.add_line(table.length, table.norm, "mean")
    fraction_chart = Chart("branches on the path", "fraction")
    fraction_chart.add_bars(table.length, table["gradient_share"], "of the gradient")
    fraction_chart.add_line(table.length, table["path_share"], "of the paths", CONTROL_COLOR)
    return {"path gradient": norm_chart.set_log_or_linear_y(5), "path shares": fraction_chart}


def format_summary_lines(tables: Mapping[str, pd.DataFrame], measures: Sequence[str]) -> list[str]:
    """Returns the lines of the finding. The logit lens is summarized by the first of `measures`."""
    updates = tables["updates"].query("tokens != 'first'").set_index("layer")
    sizes, cosine_rows = updates.update_size.dropna(), updates.dropna(subset="gradient_cosine")
    headline = "No block's update can be measured"
    if len(sizes):
        headline = f"The median block's update is {sizes.median():.2f} times the norm of the residual stream"
    if cosine_rows.gradient_cosine_high.notna().any():
        descent_count = (cosine_rows.gradient_cosine_high < 0).sum()
        headline += f", and {descent_count} of {len(cosine_rows)} point significantly against the loss gradient"
    lines = [f"{headline}."]
    if len(sizes):
        lines.append(
            f"Relative norms range from {sizes.min():.2f} (block {sizes.idxmin()}) "
            f"to {sizes.max():.2f} (block {sizes.idxmax()})."
        )
    if len(cosine_rows):
        cosines = cosine_rows.gradient_cosine
        lines[-1] += (
            f" The cosine with the gradient is lowest in block {cosines.idxmin()}, at {cosines.min():.2g}; chance is 0."
        )
    if "readout" in tables:
        scores = tables["readout"].dropna(subset=measures[0]).set_index("layer")[measures[0]]
        if len(scores) > 1:
            middle_layer = scores.index[(len(scores) - 1) // 2]
            middle_text = f"after block {middle_layer}" if middle_layer >= 0 else "before any block"
            is_last = scores.index[-1] == tables["readout"].layer.max()
            end_text = "at the output" if is_last else f"after block {scores.index[-1]}, the last with a defined value"
            lines.append(
                f"With the logit lens {middle_text}, {METRIC_NAMES[measures[0]]} is "
                f"{format_number(scores[middle_layer])}, against {format_number(scores.iloc[-1])} {end_text}."
            )
    if "paths" in tables and (paths := tables["paths"])["gradient_share"].notna().all():
        lines.append(
            f"At least {CENTRAL_MASS:.0%} of the gradient comes from paths through "
            f"{format_central_path_length_range(paths['gradient_share'])} of the {len(paths) - 1} branches; "
            f"the same fraction of the paths has {format_central_path_length_range(paths['path_share'])}."
        )
    return lines


def format_central_path_length_range(fractions: pd.Series) -> str:
    """Formats the equal-tailed interval of path lengths that covers `CENTRAL_MASS` of `fractions`."""
    low, high = fractions.cumsum().searchsorted([(1 - CENTRAL_MASS) / 2, (1 + CENTRAL_MASS) / 2])
    return f"{low} to {high}" if low < high else str(low)
