"""Builds the report sections and the summary of `knockout` (head ablation) from its tables."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from cutaway.analyses.heads.report import format_head_labels
from cutaway.errors import format_truncated_list
from cutaway.formatting import format_number
from cutaway.report.chart import Chart, build_error_bars, build_heatmap_chart, get_interval_bounds
from cutaway.report.measures import (
    DISTANCE_MEASURES,
    FALSE_DISCOVERY_RATE,
    METRIC_NAMES,
    compute_degradation,
    get_metric_axis_titles,
    get_metric_names,
)
from cutaway.report.pairs import PAIR_METRIC_NAMES, format_estimate
from cutaway.report.result import Result, Section
from cutaway.report.style import CONTROL_COLOR, MEASURED_COLOR

MAX_RANKED_HEADS = 15
MEAN_LABEL = "mean of the draws"


def build_sections(result: Result) -> list[Section]:
    tables, report_measures = result.tables, result.examples["shown"]
    table, change_label = (
        tables["knockouts"],
        f"change in {get_measure_name(result.examples, get_metric_names(result.run))}",
    )
    grid = table.pivot(index="layer", columns="head", values="change")
    grid = grid.reindex(index=range(grid.index.max() + 1), columns=range(grid.columns.max() + 1))
    sections = [
        Section(
            "Single-head ablation",
            "The change from the baseline, for every head and for the largest effects. Bars span a 95% interval over "
            "inputs, paired with the baseline. Heads can be redundant, so a small change does not prove that "
            "a head is unused." + " Blank cells were not ablated." * (len(table) < grid.size),
            {
                "changes": build_heatmap_chart(grid, "head", "layer", change_label, signed=True),
                "largest": plot_largest_effects(table, change_label),
            },
        ),
        Section(
            "All head ablations",
            table=table[["layer", "head", "change", "change_low", "change_high", *report_measures]],
        ),
    ]
    if "group" in tables:
        is_kept = result.examples.get("keep", False)
        charts = {"group": plot_group_ablation(tables, "change", change_label, is_kept)}
        charts |= {
            f"group {column}": plot_group_ablation(tables, column, get_metric_axis_titles(result.run)[column], is_kept)
            for column in report_measures[1:2]
        }
        caption = (
            "The group, and control groups of equally many random heads from the same layers. Bars span a 95% "
            "interval over inputs, and for the random mean also over draws."
        )
        title = (
            "Keeping only the group, against random controls" if is_kept else "Group ablation against random controls"
        )
        sections.insert(0, Section(title, caption, charts))
    return sections


def get_measure_name(settings: Mapping[str, Any], names: Mapping[str, str] = METRIC_NAMES) -> str:
    pair_metric = settings.get("pair_metric") if settings["measure"] == "metric" else None
    return f"the {PAIR_METRIC_NAMES[pair_metric]}" if pair_metric else names[settings["measure"]]


def describe_points(labels: Iterable[str], rows: pd.DataFrame, column: str, value_name: str) -> dict[str, Any]:
    """Returns the hover properties that name each point, with its rounded value and interval."""
    estimates = zip(labels, rows[column], *get_interval_bounds(rows, column), strict=True)
    texts = [
        f"{label}: {value_name} {format_estimate(value, low, high, '.3g')}" for label, value, low, high in estimates
    ]
    return {"hovertext": texts, "hovertemplate": "%{hovertext}<extra></extra>"}


def plot_largest_effects(table: pd.DataFrame, axis_label: str) -> Chart:
    rows = table.loc[table.change.abs().nlargest(MAX_RANKED_HEADS).index].sort_values("change", ascending=False)
    chart, positions = Chart(axis_label, "layer.head", height=330), range(len(rows))
    hover = describe_points("head " + format_head_labels(rows), rows, "change", axis_label)
    chart.add_scatter(rows.change, positions, marker_size=8, error_x=build_error_bars(rows, "change"), **hover)
    chart.add_vline(0, "baseline")
    return chart.set_ticks("y", positions, format_head_labels(rows), range=[len(rows) - 0.5, -0.5])


def plot_group_ablation(tables: dict[str, pd.DataFrame], column: str, axis_label: str, is_kept: bool) -> Chart:
    rows, draws = tables["group"], tables["group_draws"]
    chart = Chart("heads kept" if is_kept else "heads ablated", axis_label)
    chart.set_ticks("x", [0, 1], rows.group, range=[-0.6, 1.7])
    labels = [f"heads {format_truncated_list(heads.split(','), 6)}" for heads in [*rows.heads[:1], *draws.heads]]
    draw_hover = describe_points(labels[1:], draws, column, axis_label)
    chart.add_random_draws(np.linspace(1.1, 1.35, len(draws)), draws[column], draw_hover["hovertext"])
    chart.data[-1]["hovertemplate"] = draw_hover["hovertemplate"]
    for index, (label, name, color) in enumerate(
        [(labels[0], "", MEASURED_COLOR), (MEAN_LABEL, MEAN_LABEL, CONTROL_COLOR)]
    ):
        row = rows[index : index + 1]
        hover = describe_points([label], row, column, axis_label)
        chart.add_error_bar_points([index], row, column, name, color, marker_size=12, **hover)
    return chart.add_hline(tables["intact"][column].iloc[0], "baseline")


def format_summary(tables: Mapping[str, pd.DataFrame], settings: Mapping[str, Any]) -> list[str]:
    """Returns the lines of the finding: the group against its controls, if any, then the single heads."""
    measure, measure_name, is_kept, lines = settings["measure"], get_measure_name(settings), settings["keep"], []
    baseline = format_number(tables["intact"][measure].iloc[0])

    def compute_harm(rows: pd.DataFrame) -> pd.Series:
        return -rows.change if measure == "metric" and settings["pair_metric"] else compute_degradation(rows, measure)

    if "group" in tables and tables["group"].change.notna().all():
        (group, control), draws = tables["group"].to_dict("records"), tables["group_draws"]
        excess_harm = compute_harm(draws) - compute_harm(tables["group"]).iloc[0]
        extreme_count = int((excess_harm <= 0 if is_kept else excess_harm >= 0).sum())
        head_count = group["heads"].count(",") + 1
        kind = f"{group['group']}-token" if group["group"] in ("previous", "next") else group["group"]
        group_label = f"{head_count} {kind} heads" if head_count > 1 else f"{kind} head"
        lines += [
            f"{'Keeping only' if is_kept else 'Ablating'} the {group_label} changes {measure_name} from {baseline} to "
            f"{format_number(group[measure])}; equally many random heads from the same layers give "
            f"{format_number(control[measure])}.",
            f"{extreme_count} of {len(draws)} random groups {'preserve' if is_kept else 'degrade'} it at least as much "
            f"(p = {(extreme_count + 1) / (len(draws) + 1):.2g}). The group is {group['heads'].replace(',', ', ')}.",
        ]
    rows = tables["knockouts"].dropna(subset="change")
    if rows.empty:
        return [*lines, f"No single-head ablation could be measured: {measure_name} is not finite."]
    worst = rows.loc[[compute_harm(rows).idxmax()]].to_dict("records")[0]
    head_label = f"head {worst['layer']}.{worst['head']}"
    effect = f"changes {measure_name} from {baseline} to {format_number(worst[measure])}"
    lines.append(
        f"The worst single-head ablation, of {head_label}, {effect}; "
        f"the median change over {len(rows)} heads is {rows.change.median():+.2g}."
        if len(rows) > 1
        else f"Ablating {head_label} {effect}."
    )
    if measure not in ("agreement", *DISTANCE_MEASURES) and rows.change_low.notna().any():
        significant_changes = rows.change[rows.change_q <= FALSE_DISCOVERY_RATE]
        lines.append(
            f"At a false discovery rate of {FALSE_DISCOVERY_RATE:.0%}, {(significant_changes > 0).sum()} ablations "
            f"raise it and {(significant_changes < 0).sum()} lower it."
        )
    return lines
