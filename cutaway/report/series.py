"""The finding and the report of several models: a series over training steps, or a comparison by name."""

from collections.abc import Mapping
from itertools import cycle
from pathlib import PurePath

import pandas as pd

from cutaway.formatting import format_count, format_list
from cutaway.report.chart import FRACTION_AXIS_RANGE, Chart, build_error_bars, plot_evenly_spaced_heatmap
from cutaway.report.section import Section
from cutaway.report.style import CONTROL_COLOR, PALETTE

TREND_COLUMNS = ["step", "measure", "layer", "where", "value", "low", "high", "chance"]


def normalize_trend_table(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the `TREND_COLUMNS` of the `rows` that have a value."""
    dtypes = dict.fromkeys(["value", "low", "high", "chance"], float)
    return rows.reindex(columns=TREND_COLUMNS).astype(dtypes).dropna(subset="value").reset_index(drop=True)


def select_peaks(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the row of the largest value at each step."""
    return rows.loc[rows.groupby("step").value.idxmax()]


def format_trend_summary(trends: pd.DataFrame, steps: list[int]) -> str:
    """Describes the change in each measure's maximum from the first checkpoint to the last, largest change first."""
    changes = []
    for measure, rows in trends.groupby("measure", sort=False):
        peaks = select_peaks(rows)
        first, last = peaks.iloc[0], peaks.iloc[-1]
        # Fractions are ranked by absolute change, because doubling a chance-level score is not meaningful.
        scale = max(abs(first.value), abs(last.value), 1)
        chance = f"; chance is {last.chance:.2g}" if pd.notna(last.chance) else ""
        text = f"{measure} goes from {first.value:.3g} ({first['where']}) to {last.value:.3g} ({last['where']}){chance}"
        changes.append((abs(last.value - first.value) / scale, text))
    step_range = f"{format_count(len(steps), 'checkpoint')}, steps {steps[0]} to {steps[-1]}"
    if not changes:
        return f"Measured {step_range}."
    largest, *others = (text for _, text in sorted(changes, key=lambda change: -change[0]))
    return "\n".join([f"Over {step_range}, the highest {largest}.", *(f"The highest {text}." for text in others)])


def build_sections(tables: Mapping[str, pd.DataFrame]) -> list[Section]:
    """Builds the report of a series from its "trends" and "checkpoints" tables."""
    rows_by_measure = dict(list(tables["trends"].groupby("measure", sort=False)))
    per_layer_measures = {name: rows for name, rows in rows_by_measure.items() if (rows.layer >= 0).all()}
    sections = [
        Section(
            "Over training",
            "The maximum over layers at each checkpoint, with its 95% interval over inputs where available. All "
            "checkpoints are evaluated on the same inputs. Hover over a point for the location of the maximum.",
            {name: plot_peak_by_step(name, rows) for name, rows in rows_by_measure.items()},
            columns=3,
        ),
        Section(
            "Layer by layer",
            "The same measures in each layer. Checkpoints are evenly spaced, regardless of their steps.",
            {f"{name} by layer": plot_layers_by_step(name, rows) for name, rows in per_layer_measures.items()},
            columns=3,
        ),
    ]
    findings = Section("Each checkpoint's finding", table=tables["checkpoints"])
    return [*(section for section in sections if section.figures), findings]


def plot_peak_by_step(measure: str, rows: pd.DataFrame) -> Chart:
    peaks = select_peaks(rows)
    chart = Chart("step", "highest value", measure, 250, yaxis_rangemode="tozero")
    chart.add_confidence_band(peaks.step, peaks, "value", hovertext=peaks["where"])
    if peaks.chance.notna().any():
        chart.update_layout(yaxis_range=FRACTION_AXIS_RANGE)
        chart.add_line_without_markers(
            peaks.step, peaks.chance, "chance", CONTROL_COLOR, line_dash="dash", line_width=1.5
        )
    return chart


def plot_layers_by_step(measure: str, rows: pd.DataFrame) -> Chart:
    grid, limits = rows.pivot(index="layer", columns="step", values="value"), (0, 1) if rows.chance.any() else None
    return plot_evenly_spaced_heatmap(grid, "step", "layer", measure, title=measure, limits=limits, height=270)


def get_model_labels(checkpoints: pd.DataFrame) -> dict[int, str]:
    """Returns each model's label by index: the last component of its name if these are distinct, else the name."""
    names = checkpoints.checkpoint.tolist()
    short_names = [PurePath(name).name for name in names]
    return dict(zip(checkpoints.step, short_names if len(set(short_names)) == len(names) else names, strict=True))


def format_comparison_summary(tables: Mapping[str, pd.DataFrame]) -> str:
    """Gives each measure's maximum in each model, starting with the measure that differs most."""
    labels, comparisons = get_model_labels(tables["checkpoints"]), []
    for measure, rows in tables["trends"].groupby("measure", sort=False):
        peaks = select_peaks(rows)
        values = (f"{peak.value:.3g} in {labels[peak.step]} ({peak.where})" for peak in peaks.itertuples())
        spread = (peaks.value.max() - peaks.value.min()) / max(peaks.value.abs().max(), 1)
        comparisons.append((spread, f"{measure} is {format_list(values)}"))
    if not comparisons:
        return f"Measured {format_list(labels.values())}."
    largest, *others = (text for _, text in sorted(comparisons, key=lambda comparison: -comparison[0]))
    return "\n".join(
        [f"Comparing {len(labels)} models, the highest {largest}.", *(f"The highest {text}." for text in others)]
    )


def build_comparison_sections(tables: Mapping[str, pd.DataFrame]) -> list[Section]:
    """Builds the report of separate models. Each chart holds all of them, so they share its scale."""
    labels, rows_by_measure = (
        get_model_labels(tables["checkpoints"]),
        dict(list(tables["trends"].groupby("measure", sort=False))),
    )
    colors = dict(zip(labels, cycle(PALETTE)))
    sections = [
        Section(
            "Comparison of models",
            "The maximum over layers in each model, with its 95% interval over inputs where available. All models "
            "are evaluated on the same data. Hover over a point for the location of the maximum.",
            {name: plot_peak_by_model(name, rows, labels, colors) for name, rows in rows_by_measure.items()},
            columns=3,
        ),
        Section(
            "Layer by layer",
            "The same measures in each layer, with one line for each model.",
            {
                f"{name} by layer": plot_layers_by_model(name, rows, labels, colors)
                for name, rows in rows_by_measure.items()
                if (rows.layer >= 0).all()
            },
            columns=3,
        ),
    ]
    findings = tables["checkpoints"].drop(columns="step").rename(columns={"checkpoint": "model"})
    return [*(section for section in sections if section.figures), Section("Each model's finding", table=findings)]


def plot_peak_by_model(measure: str, rows: pd.DataFrame, labels: Mapping[int, str], colors: Mapping[int, str]) -> Chart:
    peaks = select_peaks(rows)
    chart = Chart("highest value", "model", measure, 130 + 44 * len(labels), xaxis_rangemode="tozero")
    for step, peak in peaks.groupby("step"):
        style = {"marker_size": 9, "error_x": build_error_bars(peak, "value"), "hovertext": peak["where"]}
        chart.add_scatter(peak.value, [step], color=colors[step], **style)
    if peaks.chance.notna().any():
        marker = {"symbol": "line-ns", "size": 18, "line": {"color": CONTROL_COLOR, "width": 1.5}}
        chart.add_scatter(peaks.chance, peaks.step, "chance", marker=marker)
        chart.update_layout(xaxis_range=FRACTION_AXIS_RANGE)
    return chart.set_ticks("y", labels, labels.values(), range=[len(labels) - 0.5, -0.5])


def plot_layers_by_model(
    measure: str, rows: pd.DataFrame, labels: Mapping[int, str], colors: Mapping[int, str]
) -> Chart:
    chart = Chart("layer", measure, measure, 270, yaxis_rangemode="tozero")
    for step, model_rows in rows.groupby("step"):
        chart.add_confidence_band(model_rows.layer, model_rows, "value", labels[step], colors[step])
    return chart.update_layout(yaxis_range=FRACTION_AXIS_RANGE) if rows.chance.notna().any() else chart
