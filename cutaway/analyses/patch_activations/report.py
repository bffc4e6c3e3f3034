"""Builds the report sections and the summary of `patch_activations` from its tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from cutaway.report.chart import Chart, build_error_bars, build_heatmap_chart, format_plot_label
from cutaway.report.measures import FALSE_DISCOVERY_RATE
from cutaway.report.pairs import PAIR_METRIC_NAMES, add_baseline_lines, format_estimate
from cutaway.report.result import Result, Section
from cutaway.report.style import CONTROL_COLOR

COMPONENT_TITLES = {
    "residual": "residual stream",
    "attention": "attention output",
    "mlp": "MLP output",
    "branch": "branch output",
    "head": "head output",
    "q": "head query",
    "k": "head key",
    "v": "head value",
    "pattern": "head pattern",
}
MAX_RANKED_CELLS, MAX_LISTED_CELLS, MAX_MAPPED_HEADS = 15, 10, 24
MAX_POSITION_TICKS, MAX_TOKEN_CHARACTERS, MAX_PATCH_MAPS = 24, 14, 6


def build_sections(result: Result) -> list[Section]:
    tables, settings = result.tables, result.examples
    effects, positions = label_cells(tables["effects"], tables["positions"]), tables["positions"]
    scale = (
        f"An effect of 1 {'destroys' if settings['direction'] == 'noising' else 'restores'} the whole difference in "
        f"the {PAIR_METRIC_NAMES[settings['metric']]} between the clean and the corrupted inputs."
    )
    scale += f" Only {', '.join(settings['receivers'])} sees the patch." * bool(settings["receivers"])
    scale += " Effects are approximated by the gradient." * (settings["method"] == "gradient")
    by_position, whole, sections = effects.dropna(subset="position"), effects[effects.position.isna()], []
    if len(by_position):
        charts = {
            f"{component} by position": plot_position_map(rows, positions)
            for component, rows in by_position.groupby("component", sort=False)
        }
        caption = f"{scale} Positions show the tokens of one pair, as clean / corrupted where they differ."
        sections.append(Section("Effects by layer and position", caption, charts))
    if settings["patch_layout"] and (charts := plot_patch_maps(by_position, *settings["patch_layout"])):
        sections.append(Section("Effects by image patch", "The first component, at several layers.", charts, columns=3))
    if len(whole):
        charts = {component: plot_whole_effects(rows) for component, rows in whole.groupby("component", sort=False)}
        sections.append(Section("Effects at all positions together", scale, charts))
    if effects.effect.notna().any():
        charts = {
            f"largest {component}": plot_largest_effects(rows)
            for component, rows in effects.groupby("component", sort=False)
        }
        sections.append(Section("Largest effects", "Bars span a 95% interval over pairs.", charts))
    if "checks" in tables:
        caption = "The largest approximate effects, patched exactly. On the line, the approximation is exact."
        checks = label_cells(tables["checks"], positions)
        sections.insert(0, Section("Exact checks", caption, {"checks": plot_checks(checks)}, tables["checks"]))
    ranked = tables["effects"].sort_values("effect", key=abs, ascending=False)
    return [*sections, Section("All effects", table=ranked), Section("Positions", table=positions)]


def format_position_labels(positions: pd.DataFrame) -> pd.Series:
    """Returns, by position, its name and its tokens in the example pair."""

    def format_token(token: str) -> str:
        return (token.strip() or repr(token))[:MAX_TOKEN_CHARACTERS]

    labels = [
        " / ".join(dict.fromkeys([format_token(row.clean), format_token(row.corrupted)]))
        for row in positions.itertuples()
    ]
    names = positions.name.fillna("")
    return pd.Series(
        [f"{name}: {label}" if name else label for name, label in zip(names, labels, strict=True)], positions.position
    )


def format_layers(effects: pd.DataFrame) -> pd.Series:
    """Returns each row's layer, or its range of layers, as in "0-9", if they were patched at once."""
    return effects.layer.astype(str) + ("-" + effects.last_layer.astype(str) if "last_layer" in effects else "")


def label_cells(effects: pd.DataFrame, positions: pd.DataFrame) -> pd.DataFrame:
    """Adds the columns "unit", as in "9.9" or "layer 3", and "label", which also has the position."""
    layers = format_layers(effects)
    head_names = layers + "." + effects["head"].fillna(0).astype(int).astype(str)
    units = head_names.where(effects["head"].notna(), "layer " + layers)
    suffixes = {position: f" at {position} ({label})" for position, label in format_position_labels(positions).items()}
    return effects.assign(unit=units, label=units + [suffixes.get(position, "") for position in effects.position])


def plot_position_map(rows: pd.DataFrame, positions: pd.DataFrame) -> Chart:
    """Plots effects by layer, or by head for the heads with the largest effects, and by position."""
    has_heads = rows["head"].notna().any()
    if has_heads:
        rows = rows[rows.unit.isin(rows.effect.abs().groupby(rows.unit).max().nlargest(MAX_MAPPED_HEADS).index)]
    effects, labels = (
        rows.pivot(index=["layer", "unit"], columns="position", values=name) for name in ("effect", "label")
    )
    if has_heads:
        effects, labels = (
            grid.loc[rows[["layer", "unit"]].drop_duplicates().itertuples(False, None)] for grid in (effects, labels)
        )
    chart = build_heatmap_chart(
        effects.to_numpy(),
        "position",
        "head" if has_heads else "layer",
        "effect",
        title=COMPONENT_TITLES[rows.component.iloc[0]],
        signed=True,
        height=max(400, 160 + 14 * len(effects)),
        text=labels.map(format_plot_label).to_numpy().tolist(),
        hovertemplate="%{text}: %{z:.3f}<extra></extra>",
    )
    x_ticks = range(0, effects.shape[1], -(-effects.shape[1] // MAX_POSITION_TICKS))
    tokens = format_position_labels(positions)[effects.columns[x_ticks].astype(int)]
    chart.set_ticks(
        "x", x_ticks, [], ticktext=list(map(format_plot_label, tokens)), tickangle=-90 if len(x_ticks) > 8 else -45
    )
    return chart.set_ticks("y", range(len(effects)), effects.index.get_level_values("unit").str.removeprefix("layer "))


def plot_patch_maps(rows: pd.DataFrame, prefix_length: int, row_count: int, column_count: int) -> dict[str, Chart]:
    """Plots the first component without heads on the grid of image patches, at evenly spaced layers."""
    rows = rows[rows["head"].isna() & (rows.position >= prefix_length)]
    if rows.empty:
        return {}
    grid = rows[rows.component == rows.component.iloc[0]].pivot(index="layer", columns="position", values="effect")
    grid = grid.reindex(columns=range(prefix_length, prefix_length + row_count * column_count))
    limit = float(np.nan_to_num(grid.abs().to_numpy()).max(initial=1e-12))
    return {
        f"patches {layer}": build_heatmap_chart(
            values.to_numpy().reshape(row_count, column_count),
            "column",
            "row",
            "effect",
            title=f"layer {layer}",
            signed=True,
            limits=(-limit, limit),
        ).make_cells_square(row_count, column_count)
        for layer, values in grid.iloc[:: -(-len(grid) // MAX_PATCH_MAPS)].iterrows()
    }


def plot_whole_effects(rows: pd.DataFrame) -> Chart:
    title = COMPONENT_TITLES[rows.component.iloc[0]]
    if rows["head"].isna().all():
        chart = Chart("layer", "effect", title, 330).add_hline(0, "no effect")
        return chart.add_error_bar_points(rows.layer, rows, "effect", **build_hover(rows))
    grid = rows.astype({"head": int}).pivot(index="layer", columns="head", values="effect")
    grid = grid.reindex(range(grid.index.min(), grid.index.max() + 1))
    return build_heatmap_chart(grid, "head", "layer", "effect", title=title, signed=True, height=360)


def build_hover(rows: pd.DataFrame) -> dict[str, Any]:
    texts = [f"{row.label}: {format_estimate(row.effect, row.low, row.high, '.3f')}" for row in rows.itertuples()]
    return {"hovertext": texts, "hovertemplate": "%{hovertext}<extra></extra>"}


def select_largest(rows: pd.DataFrame, count: int) -> pd.DataFrame:
    return rows.loc[rows.effect.abs().dropna().nlargest(count).index]


def plot_largest_effects(rows: pd.DataFrame) -> Chart:
    title = COMPONENT_TITLES[rows.component.iloc[0]]
    rows = select_largest(rows, MAX_RANKED_CELLS).sort_values("effect", ascending=False)
    chart, ticks = Chart("effect", "patched activation", title, 120 + 17 * len(rows)), range(len(rows))
    chart.add_scatter(rows.effect, ticks, marker_size=8, error_x=build_error_bars(rows, "effect"), **build_hover(rows))
    labels = [
        unit if np.isnan(position) else f"{unit} at {position:.0f}"
        for unit, position in zip(rows.unit, rows.position, strict=True)
    ]
    return chart.add_vline(0, "no effect").set_ticks("y", ticks, labels, range=[len(rows) - 0.5, -0.5])


def plot_checks(checks: pd.DataFrame) -> Chart:
    limits = [min(0, checks.approximation.min()), max(0, checks.approximation.max())]
    chart = Chart("approximate effect", "exact effect")
    chart.add_line_without_markers(limits, limits, "equal", CONTROL_COLOR, line_dash="dash", hoverinfo="skip")
    hover = build_hover(checks.assign(label=checks.component + " " + checks.label))
    return chart.add_error_bar_points(checks.approximation, checks, "effect", **hover)


def format_summary(tables: Mapping[str, pd.DataFrame], settings: Mapping[str, Any]) -> str:
    """Returns the finding: the largest effect, then the largest ones of each component, and the baseline."""
    effects, lines = label_cells(tables["effects"], tables["positions"]).dropna(subset="effect"), []
    if len(effects):
        head_rows = effects.dropna(subset="head")
        top = select_largest(head_rows if len(head_rows) else effects, 1).iloc[0]
        path = f" on its paths to {', '.join(settings['receivers'])}" * bool(settings["receivers"])
        head_prefix = "head " * bool(len(head_rows))
        approximate = "approximate " * (settings["method"] == "gradient")
        lines.append(
            f"The largest {approximate}effect of {settings['direction']}{' a head' * bool(len(head_rows))}{path} is "
            f"that of the {COMPONENT_TITLES[top.component].removeprefix('head ')} of {head_prefix}{top.label}: "
            f"{format_estimate(top.effect, top.low, top.high)} of the difference between clean and corrupted."
        )
    for component, rows in effects.groupby("component", sort=False):
        largest = select_largest(rows, MAX_LISTED_CELLS if rows.position.isna().all() else 3)
        listed = ", ".join(f"{row.label} {row.effect:+.2f}" for row in largest.itertuples())
        tests = f"; {(rows.q_value <= FALSE_DISCOVERY_RATE).sum():,} differ from 0" * bool(rows.q_value.notna().any())
        lines.append(
            f"{component}: {listed}. The median size of {len(rows):,} is {rows.effect.abs().median():.2g}{tests}."
        )
    if "checks" in tables:
        errors = (tables["checks"].effect - tables["checks"].approximation).abs()
        lines.append(
            f"Exact patching of the {len(errors)} largest effects differs from the approximation by "
            f"{errors.median():.2g} at the median, and by {errors.max():.2g} at most."
        )
    return add_baseline_lines(lines, tables["baseline"], settings["metric"], settings["pair_count"])
