"""Builds the report sections and the summary of `heads` from its tables."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from cutaway.formatting import format_percent
from cutaway.report.attention import MASKED_KEY_CODE as MASKED_KEY_CODE
from cutaway.report.attention import AttentionMaps, build_attention_payload, format_map_titles
from cutaway.report.attention_figures import plot_attention_maps
from cutaway.report.chart import (
    FRACTION_AXIS_RANGE,
    Chart,
    build_error_bars,
    build_heatmap_chart,
    choose_integer_tick_step,
)
from cutaway.report.measures import rank_heads, select_association_pattern
from cutaway.report.page import encode_array
from cutaway.report.result import Result, Section
from cutaway.report.style import CONTROL_COLOR, MEASURED_COLOR, TEXT_COLOR

MAX_SCATTER_POINTS = 150


def build_sections(result: Result) -> list[Section]:
    head_table, descriptions = result.tables["heads"], result.examples["meanings"]
    rows_by_pattern = {
        name: rows for name, rows in head_table.groupby("pattern", sort=False) if rows.score.notna().any()
    }
    scores = head_table.pivot(index=["layer", "head"], columns="pattern", values="score")[list(rows_by_pattern)]
    table_section = Section(
        "All heads", "Click a row to view that head.", table=result.tables["roles"].merge(scores.reset_index())
    )
    if not rows_by_pattern:
        return [table_section]
    heatmaps = {name: plot_head_scores(name, rows) for name, rows in rows_by_pattern.items()}
    inputs = read_attention_maps(result.examples)
    unmeasured = [name for name in descriptions if name not in rows_by_pattern]
    plotted_heads = "head" if len(scores) <= MAX_SCATTER_POINTS else f"of the top {MAX_SCATTER_POINTS} heads"
    return [
        Section(
            "Attention viewer",
            "Click a heatmap cell to select a head, then hover over a token or patch to see what it attends to. It "
            "starts at the query with the median attention on the targets. Colored outlines mark the pattern's "
            "targets; dots mark detected heads.",
            widget="head_scores",
            payload=build_viewer_payload(result, inputs, heatmaps),
            widget_figures=build_top_head_figures(head_table, inputs, list(rows_by_pattern)),
        ),
        Section(
            "Head scores by pattern",
            "A head's score is the fraction of its attention on the pattern's targets. Duplicate-token heads score on "
            "association, and attention sinks on broadcast. Click a cell to view that head."
            + (f" Not measurable, as these inputs have no targets: {', '.join(unmeasured)}." if unmeasured else ""),
            heatmaps,
            columns=4,
        ),
        Section(
            "Top heads against chance",
            f"One dot for each {plotted_heads}. The top head is labeled, with its 95% interval over inputs. "
            "Chance is uniform attention over the unmasked keys. Click a dot to view that head.",
            {"best": plot_top_heads(rows_by_pattern)},
        ),
        Section(
            "Attention by offset",
            "For the heads with the highest local score: a single peak is a head that attends to one neighbor, "
            "and a wider distribution is a window.",
            plot_attention_by_offset(result.tables["offsets"], rows_by_pattern.get("local", head_table)),
            columns=4,
        ),
        table_section,
    ]


def format_head_labels(rows: pd.DataFrame) -> pd.Series:
    return rows.layer.astype(str) + "." + rows["head"].astype(str)


def plot_head_scores(pattern: str, rows: pd.DataFrame) -> Chart:
    """Plots one pattern's scores as a layer-by-head heatmap, with a dot on each detected head."""
    grid, detected = rows.pivot(index="layer", columns="head", values="score"), rows[rows.detected]
    title = f"{pattern}, chance {rows.chance.mean():.2g}"
    chart = build_heatmap_chart(
        grid, "head", "layer", "score", title=title, limits=(0, 1), height=270, colorbar_dtick=0.5
    )
    chart.add_scatter(
        detected["head"], detected.layer, color="white", marker_size=4 if grid.size < 600 else 2, hoverinfo="skip"
    )
    return chart.link_cells("head", "layer", pattern=pattern).update_layout(
        xaxis={"range": [-0.5, grid.columns.max() + 0.5], "dtick": choose_integer_tick_step(grid.shape[1], 6)},
        yaxis={"range": [grid.index.max() + 0.5, grid.index.min() - 0.5], "autorange": False},
        margin_l=40,
    )


def plot_top_heads(rows_by_pattern: dict[str, pd.DataFrame]) -> Chart:
    """Plots the highest scores as a strip plot with one row per pattern."""
    pattern_count = len(rows_by_pattern)
    chart = Chart(
        "fraction of attention on targets", "pattern", height=46 * pattern_count + 80, xaxis_range=FRACTION_AXIS_RANGE
    )
    for index, rows in enumerate(rows_by_pattern.values()):
        ranked = rows.dropna(subset="score").nlargest(MAX_SCATTER_POINTS, "score")
        y = index + 0.2 * np.sin(np.arange(len(ranked)) * 2.4)  # deterministic jitter, 0 for the top head
        for name, color, mask in (
            ("detected", MEASURED_COLOR, ranked.detected),
            ("not detected", CONTROL_COLOR, ~ranked.detected),
        ):
            if mask.any():
                chart.add_scatter(
                    ranked.score[mask], y[mask], name, color, opacity=0.6, hovertext=format_head_labels(ranked)[mask]
                ).link_points(ranked.loc[mask, ["layer", "head", "pattern"]])
        top = ranked[:1]
        color = MEASURED_COLOR if top.detected.item() else CONTROL_COLOR
        chart.add_scatter(
            top.score, [index], "", color, marker_size=9, error_x=build_error_bars(top, "score"), hoverinfo="skip"
        )
        chart.add_annotation(top.score.item(), index, format_head_labels(top).item(), yshift=15)
    marker = {"symbol": "line-ns", "size": 22, "line": {"color": TEXT_COLOR, "width": 1.5}}
    chart.add_scatter(
        [rows.chance.mean() for rows in rows_by_pattern.values()], range(pattern_count), "chance", marker=marker
    )
    return chart.set_ticks("y", range(pattern_count), rows_by_pattern, range=[pattern_count - 0.5, -0.6])


def plot_attention_by_offset(offset_table: pd.DataFrame, local_scores: pd.DataFrame) -> dict[str, Chart]:
    """Plots attention by relative position for the top four heads: a heatmap for images, and bars for text."""
    charts = {}
    for layer, head in local_scores.nlargest(4, "score")[["layer", "head"]].to_numpy():
        rows = offset_table[(offset_table.layer == layer) & (offset_table["head"] == head)]
        title = f"head {layer}.{head}"
        if "rows_down" in rows:
            grid = rows.pivot(index="rows_down", columns="offset", values="mass")
            chart = build_heatmap_chart(
                grid, "columns right", "rows down", "attention", title=title, limits=(0, 1), height=250
            )
        else:
            chart = Chart("key minus query", "attention", title, 220, yaxis_range=[0, 1], xaxis_dtick=1)
            chart.add_bars(rows.offset, rows.mass)
        charts[f"offsets {layer}.{head}"] = chart
    return charts


def read_attention_maps(examples: Mapping[str, Any]) -> list[AttentionMaps]:
    """Returns the attention of all heads on each stored input."""
    inputs = []
    for number, metadata in enumerate(examples["inputs"]):
        codes = examples[f"attention{number}"]
        fields = {name: metadata[name] for name in ("name", "queries", "tokens", "length", "grid") if name in metadata}
        if "grid" in metadata:
            height, width = np.multiply(metadata["grid"], metadata["patch"])
            fields["picture"] = examples[f"picture{number}"][:height, :width]
            fields["tokens"] = list_prefix_token_names(metadata["prefix"], metadata["registers"])
        inputs.append(AttentionMaps(codes=codes, maxima=np.ones(len(codes)), **fields))
    return inputs


def list_prefix_token_names(prefix: int, register_count: int) -> list[str]:
    names = ["class token", *(f"token {position}" for position in range(1, prefix))][: prefix - register_count]
    return names + [f"register {index}" for index in range(register_count)]


def list_heads(head_table: pd.DataFrame) -> list[list[int]]:
    return head_table[["layer", "head"]].drop_duplicates().to_numpy().tolist()


def build_viewer_payload(result: Result, inputs: list[AttentionMaps], heatmaps: dict[str, Chart]) -> dict[str, Any]:
    """Returns the data that the widget head_scores.js reads."""
    head_table, descriptions = result.tables["heads"], result.examples["meanings"]
    scores = head_table[["score", "low", "high", "chance"]].round(4).to_numpy()
    return build_attention_payload(inputs, list_heads(head_table)) | {
        "targets": [encode_array(result.examples[f"targets{number}"]) for number in range(len(inputs))],
        "patterns": list(descriptions),
        "descriptions": list(descriptions.values()),
        "heads": list_heads(head_table),
        "scores": scores.reshape(-1, len(descriptions), 4),
        "charts": list(heatmaps.items()),
    }


def build_top_head_figures(
    head_table: pd.DataFrame, inputs: list[AttentionMaps], patterns: list[str]
) -> dict[str, Callable[[int], Chart]]:
    """Returns a figure of each pattern's top head on the first input. On an image, the query is a central patch."""
    if not inputs:
        return {}
    maps, heads, figures, query = inputs[0], list_heads(head_table), {}, 0
    if maps.grid:
        patch_queries = np.array(maps.queries[len(maps.tokens) :])
        offsets = np.transpose(np.divmod(patch_queries - len(maps.tokens), maps.grid[1])) - np.array(maps.grid) // 2
        query = int(patch_queries[np.square(offsets).sum(1).argmin()])
    for pattern in patterns:
        top_head = rank_heads(head_table, pattern)[["layer", "head"]].iloc[0].tolist()
        titles = {heads.index(top_head): format_map_titles([top_head])[0]}
        title = f"Attention of the top {pattern} head"
        figures[f"attention {pattern}"] = partial(plot_attention_maps, [maps], titles, title=title, query=query)
    return dict(figures)


def format_summary(head_table: pd.DataFrame, role_table: pd.DataFrame, descriptions: Mapping[str, str]) -> str:
    """Returns the finding, preceded by a warning if any head's attention is NaN."""
    summary = format_head_summary(head_table, role_table, descriptions)
    if len(nan_rows := head_table[(head_table.queries > 0) & head_table.score.isna()]):
        layer = nan_rows.layer.min()
        return f"Attention is NaN from layer {layer} on; 'cutaway diff' finds the cause. Of the other heads:\n{summary}"
    return summary


def format_head_summary(head_table: pd.DataFrame, role_table: pd.DataFrame, descriptions: Mapping[str, str]) -> str:
    """Returns a headline on the strongest duplicate-token or local head, then one line per pattern."""
    from cutaway.probes.patterns import PATTERNS  # imports torch, which `build_sections` does not need

    association_pattern = select_association_pattern(head_table)
    rankings = {pattern: rows for pattern in descriptions if len(rows := rank_heads(head_table, pattern))}
    if not rankings:
        return "No head could be scored: no token of these inputs has a target and finite attention."
    detected = {pattern: rows[rows.detected] for pattern, rows in rankings.items() if rows.detected.any()}
    if head_table.low.isna().all():
        top_lines = (format_best_head(pattern, rows) for pattern, rows in rankings.items())
        return "\n".join(
            ["One input gives no interval, so no head counts as detected. The best scores follow.", *top_lines]
        )

    lines = []
    if association_pattern in detected:
        name = detected[association_pattern].name.iloc[0]
        overall_row, pattern_row = (
            rankings[pattern].set_index("name").loc[name] for pattern in ("association", association_pattern)
        )
        detail = f" ({pattern_row.score:.0%} on variables alone)" if association_pattern == "variable" else ""
        lines.append(
            f"Head {name} is the strongest duplicate-token (association) head: it puts {overall_row.score:.0%} of its "
            f"attention on {descriptions['association']}{detail}; chance is {overall_row.chance:.0%}."
        )
    elif "local" in detected:
        top = detected["local"].iloc[0]
        lines.append(
            f"Head {top['name']} is the strongest local head: it puts {top.score:.0%} of its attention on "
            f"{descriptions['local']}; chance is {top.chance:.0%}."
        )
    else:
        kinds = "duplicate-token (association) or local" if association_pattern in rankings else "local"
        lines.append(f"No {kinds} head was found: none of the {len(role_table)} heads is far enough above chance.")
    for pattern, rows in rankings.items():
        if pattern in detected:
            lines.append(format_detected_heads(pattern, detected[pattern]))
        elif pattern in (association_pattern, "local") or pattern not in PATTERNS:
            lines.append(format_best_head(pattern, rows))
    return "\n".join(lines)


def format_detected_heads(pattern: str, rows: pd.DataFrame) -> str:
    top_heads = ", ".join(f"{name} ({score:.0%})" for name, score in zip(rows.name[:4], rows.score[:4], strict=True))
    suffix = f" and {len(rows) - 4} more" if len(rows) > 4 else ""
    return f"{pattern}: head{'s' * (len(rows) > 1)} {top_heads}{suffix}; chance {format_percent(rows.chance.iloc[0])}."


def format_best_head(pattern: str, rows: pd.DataFrame) -> str:
    top = rows.iloc[0]
    return (
        f"{pattern}: none detected; the best is head {top['name']} ({top.score:.0%}); "
        f"chance {format_percent(top.chance)}."
    )


def build_trend_rows(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Returns the top head of each pattern, step and layer, for a series of checkpoints."""
    scored_rows = tables["heads"].dropna(subset="score")
    top_rows = scored_rows.loc[scored_rows.groupby(["pattern", "step", "layer"], sort=False).score.idxmax()]
    labels = "head " + top_rows.layer.astype(str) + "." + top_rows["head"].astype(str)
    return top_rows.assign(measure=top_rows.pattern + " score", value=top_rows.score, where=labels)
