"""Builds the report sections and the summaries of `diff` from its tables."""

from collections.abc import Mapping

import pandas as pd

from cutaway.report.chart import Chart, build_heatmap_chart, choose_integer_tick_step, plot_evenly_spaced_heatmap
from cutaway.report.measures import FALSE_DISCOVERY_RATE, METRIC_NAMES
from cutaway.report.result import Result, Section
from cutaway.report.style import COMPONENT_COLORS, MEASURED_COLOR, ORANGE

FLOAT16_MAX = 65504.0
LOG_AXIS_FLOOR = 1e-9  # the value at which an error of exactly 0 is drawn on a logarithmic axis
CHECK_TITLES = {"repeat": "Repeated run", "alone": "Unbatched against batched"}
PERTURBATION_AXIS_LABELS = {"noise": "noise / RMS of the weights", "zeros": "fraction of weights set to 0"}


def build_sections(result: Result) -> list[Section]:
    """Returns the report's sections, for a comparison of two models or a consistency check of one."""
    tables, tolerance = result.tables, result.examples["tolerance"]
    sites = tables["checks" if "checks" in tables else "sites"]
    if "checks" in tables:
        charts = {
            check: plot_relative_errors(rows, tolerance, CHECK_TITLES[check])
            for check, rows in sites.groupby("check", sort=False)
        }
    else:
        charts = {
            "errors": plot_relative_errors(sites, tolerance, "B against A"),
            "largest": plot_max_activations(sites),
        }
    caption = (
        "Relative error is |a - b| / |a| for each token, averaged, with a 95% interval over inputs. "
        f"An error of exactly 0 is drawn at {LOG_AXIS_FLOOR:g}, and a line ends where values become non-finite."
    )
    sections = [Section("Error by layer", caption, charts)]
    if "weights" in tables and len(differing := tables["weights"].query("difference != 'none'")):
        sorted_weights = differing.sort_values("relative_error", ascending=False, na_position="first")
        caption = "Relative error is |a - b| / |a| over the tensor."
        sections.append(Section("Weights that differ", caption, table=sorted_weights))
    if "heads" in tables and tables["heads"].changed.any():
        sections.append(build_head_change_section(tables["heads"]))
    if "damage" in tables:
        sections.append(build_perturbation_section(tables["damage"], result.examples["measure"]))
    caption = '"Not finite" counts the tokens with NaN or infinity; "largest" is the largest magnitude in the others.'
    return [*sections, Section("All hook points (sites)", caption, table=sites)]


def create_site_chart(sites: pd.DataFrame, y_label: str, title: str) -> tuple[Chart, pd.DataFrame]:
    """Returns an empty chart, and `sites` with a column "x". The embedding precedes the layers; the output follows."""
    depth = int(sites.layer.max()) + 1
    step = choose_integer_tick_step(depth + 2, 10)
    endpoint_positions = sites.part.map({"embedding": -step, "output": depth - 1 + step})
    layer_ticks = range(0, depth, step)
    chart = Chart("layer", y_label, title, 330, yaxis_type="log")
    chart.set_ticks("x", [-step, *layer_ticks, depth - 1 + step], ["in", *layer_ticks, "out"], showgrid=True)
    positions = sites.layer.astype(float).fillna(endpoint_positions)
    return chart, sites.assign(x=positions, part=sites.part.mask(endpoint_positions.notna(), "stream"))


def plot_relative_errors(sites: pd.DataFrame, tolerance: float, title: str) -> Chart:
    chart, sites = create_site_chart(sites, "relative error", title)
    sites = sites.assign(**sites[["relative_error", "low", "high"]].clip(lower=LOG_AXIS_FLOOR))
    for component, rows in sites.groupby("part", sort=False):
        chart.add_confidence_band(rows.x, rows, "relative_error", component, COMPONENT_COLORS[component])
    return chart.add_hline(max(tolerance, LOG_AXIS_FLOOR), "tolerance")


def plot_max_activations(sites: pd.DataFrame) -> Chart:
    chart, sites = create_site_chart(sites, "largest absolute value", "Residual stream magnitude")
    rows = sites[sites.part == "stream"]
    for suffix, color, dash in (("a", MEASURED_COLOR, "solid"), ("b", ORANGE, "dot")):
        values = rows[f"largest_{suffix}"]
        chart.add_line(rows.x, values.where(values > 0), suffix.upper(), color, line_dash=dash)
    return chart


def build_head_change_section(heads: pd.DataFrame) -> Section:
    changed = heads[heads.changed].sort_values("change", key=abs, ascending=False)
    limit, charts = float(changed.change.abs().max()), {}
    for pattern, rows in heads[heads.pattern.isin(changed.pattern)].groupby("pattern", sort=False):
        grid = rows.pivot(index="layer", columns="head", values="change")
        charts[f"change in {pattern}"] = build_heatmap_chart(
            grid, "head", "layer", "change in score", title=pattern, signed=True, limits=(-limit, limit), height=270
        )
    caption = (
        "B's score minus A's, paired by input. The table lists the changes of at least 0.01 that are significant at "
        f"a false discovery rate of {FALSE_DISCOVERY_RATE:.0%}."
    )
    return Section("Heads that changed", caption, charts, changed.drop(columns="changed"), columns=3)


def build_perturbation_section(table: pd.DataFrame, measure: str) -> Section:
    charts, metric_name = {}, METRIC_NAMES[measure]
    for perturbation, rows in table[table.layer >= 0].groupby("harm", sort=False):
        grid = rows.pivot(index="layer", columns="level", values="change")
        charts[f"damage by {perturbation}"] = plot_evenly_spaced_heatmap(
            grid, PERTURBATION_AXIS_LABELS[perturbation], "layer", f"change in {metric_name}", signed=True
        )
    baseline = table[measure].iloc[0]
    caption = (
        "One block's matrices are perturbed at a time, with one seeded random draw. "
        f"At baseline, {metric_name} is {baseline:.3g}."
    )
    return Section("Weight perturbation (damage)", caption, charts)


def format_site_name(site: pd.Series) -> str:
    if pd.isna(site.layer):
        return {"embedding": "the embedding, before the first block", "output": "the output, after the last block"}[
            site.part
        ]
    return f"layer {site.layer}" + ("" if site.part == "stream" else f", in its {site.part}")


def find_first_divergence(sites: pd.DataFrame, tolerance: float) -> pd.Series | None:
    """Returns the first row whose error exceeds `tolerance` or whose non-finite counts differ, or None."""
    diverged = sites[(sites.relative_error > tolerance) | (sites.not_finite_a != sites.not_finite_b)]
    return diverged.iloc[0] if len(diverged) else None


def format_non_finite_summary(sites: pd.DataFrame, model_labels: Mapping[str, str]) -> list[str]:
    """Reports each model's first non-finite hook point, and values of model A that would overflow float16.

    `model_labels` maps a column suffix ("a" or "b") to the model's name in the text.
    """
    lines = []
    for suffix, label in model_labels.items():
        if len(non_finite_sites := sites[sites[f"not_finite_{suffix}"] > 0]):
            lines.append(f"{label} first gives NaN or infinity at {format_site_name(non_finite_sites.iloc[0])}.")
    max_site = sites.loc[sites.largest_a.idxmax()]
    if max_site.largest_a > FLOAT16_MAX:
        lines.append(f"Values reach {max_site.largest_a:.3g} at {format_site_name(max_site)}, which overflows float16.")
    return lines


def format_comparison_summary(tables: Mapping[str, pd.DataFrame], tolerance: float, is_fully_loaded: bool) -> list[str]:
    """Returns the finding for two models. If not `is_fully_loaded`, the notes name the components that were skipped."""
    sites, weights = tables["sites"], tables["weights"]
    is_unpaired = weights.difference.str.startswith("only in")
    differing = weights[~is_unpaired & ~weights.difference.isin(["none", "rounding"])]
    lines = format_non_finite_summary(sites, {"a": "Model A", "b": "Model B"})
    if (divergence := find_first_divergence(sites, tolerance)) is not None:
        reason = f"the relative error there is {divergence.relative_error:.2g}, against a tolerance of {tolerance:.2g}"
        reason = reason if divergence.not_finite_a == divergence.not_finite_b else "values there are not finite"
        lines.insert(0, f"The models first diverge at {format_site_name(divergence)}: {reason}.")
    elif not sites[["not_finite_a", "not_finite_b"]].any(axis=None):
        headline = "The models agree on these inputs" if len(differing) else "No difference was found"
        headline += "" if is_fully_loaded else " in the components that were loaded"
        max_error = sites.relative_error.max()
        error_text = f"the largest relative error is {max_error:.2g}, within {tolerance:.2g}"
        lines.insert(0, f"{headline}: {error_text if max_error else 'activations are equal at every hook point'}.")
    lines.append(format_weight_summary(weights[~is_unpaired], differing, is_unpaired.sum()))
    return [*lines, format_head_summary(tables["heads"])] if "heads" in tables else lines


def format_weight_summary(paired: pd.DataFrame, differing: pd.DataFrame, unpaired_count: int) -> str:
    unpaired_text = f" Another {unpaired_count} are in only one model." if unpaired_count else ""
    if differing.empty:
        rounding_text = " up to rounding" if any(paired.difference != "none") else ""
        return f"Weights: {len(paired)} tensors are equal{rounding_text}.{unpaired_text}"
    top_rows = differing.sort_values("relative_error", ascending=False, na_position="first").head(3)
    top_text = ", ".join(f"{row.tensor} ({row.difference})" for row in top_rows.itertuples())
    return f"Weights: {len(differing)} of {len(paired)} tensors differ, most of all {top_text}.{unpaired_text}"


def format_head_summary(heads: pd.DataFrame) -> str:
    if heads.low.isna().all():
        return f"Heads: one input gives no interval. The largest change of a score is {heads.change.abs().max():.2g}."
    changed = heads[heads.changed].sort_values("change", key=abs, ascending=False)
    head_count = len(changed[["layer", "head"]].drop_duplicates())
    top_text = ", ".join(
        f"{row.layer}.{row.head} on {row.pattern} ({row.score_a:.2f} to {row.score_b:.2f})"
        for row in changed.head(3).itertuples()
    )
    return f"Heads: {head_count} changed, most of all {top_text}." if head_count else "Heads: no score changed."


def format_consistency_summary(checks: pd.DataFrame, tolerance: float) -> list[str]:
    """Returns the finding for one model: whether repeated runs and batch sizes agree within `tolerance`."""
    lines, check_labels = [], {"repeat": "Repeat runs", "alone": "Batched and single inputs"}
    for check, sites in checks.groupby("check", sort=False):
        if (divergence := find_first_divergence(sites, tolerance)) is not None:
            lines.append(
                f"{check_labels[check]} diverge at {format_site_name(divergence)}: "
                f"the relative error is {divergence.relative_error:.2g}."
            )
    lines = format_non_finite_summary(checks, {"a": "The model"}) + lines
    max_errors = checks.groupby("check").relative_error.max()
    return lines or [
        f"Repeat runs and batch sizes agree: the largest relative errors are {max_errors['repeat']:.2g} and "
        f"{max_errors['alone']:.2g}, within {tolerance:.2g}."
    ]


def format_perturbation_summary(table: pd.DataFrame, measure: str) -> list[str]:
    """Names the most and the least sensitive layer at the highest level of each perturbation."""
    lines = []
    for perturbation, rows in table[table.layer >= 0].dropna(subset="change").groupby("harm", sort=False):
        max_level_rows = rows[rows.level == rows.level.max()].sort_values("change", key=abs)
        min_row, max_row = max_level_rows.iloc[0], max_level_rows.iloc[-1]
        lines.append(
            f"Weight perturbation: {perturbation} at level {max_row.level:g} changes {METRIC_NAMES[measure]} by "
            f"{max_row.change:+.3g} in layer {max_row.layer}, the most sensitive, and by {min_row.change:+.3g} in "
            f"layer {min_row.layer}."
        )
    return lines
