"""The report sections and the finding of `toy sgd`."""

import math

import numpy as np
import pandas as pd

from cutaway.report.chart import Chart
from cutaway.report.result import Result, Section
from cutaway.report.style import (
    BLUE,
    GREEN,
    ORANGE,
)

SGD_METRIC_LABELS = {"error": "test error", "m": "alignment m", "q": "squared norm q"}
SGD_METHOD_STYLES = {"full batch": (BLUE, "solid"), "SGD": (ORANGE, "solid"), "persistent SGD": (GREEN, "dot")}
MARKERS_PER_RUN = 16


def build_sgd_sections(result: Result) -> list[Section]:
    sections = []
    for mixture in result.tables["mixtures"].itertuples():
        theory, runs = (
            result.tables[name].query(f"clusters == {mixture.clusters}") for name in ("mean_field", "simulation")
        )
        theory = theory[theory["step"] > 0]
        runs = runs[runs["step"].isin(np.geomspace(1, runs["step"].max(), MARKERS_PER_RUN).round())]
        charts = {}
        for metric, label in SGD_METRIC_LABELS.items():
            chart = charts[f"{metric}_{mixture.clusters}_clusters"] = Chart("time", label, xaxis_type="log")
            for method, (color, dash) in SGD_METHOD_STYLES.items():
                theory_rows, run_rows = (rows[rows["method"] == method] for rows in (theory, runs))
                chart.add_line_without_markers(theory_rows["time"], theory_rows[metric], method, color, line_dash=dash)
                chart.add_scatter(run_rows["time"], run_rows[metric], method, color, marker_size=5, opacity=0.5)
            if metric == "error":
                chart.add_hline(0.5)
        caption = (
            f"Lines are mean-field theory, with no fitted parameters; dots are the simulated seeds. {mixture.alpha:g} "
            f"samples per dimension, noise {mixture.noise:g}, ridge {mixture.ridge:g}, persistence "
            f"{mixture.persistence:.3g}. Gradients are summed over the batch, so full-batch descent is fastest."
        )
        sections.append(Section(f"{mixture.clusters} clusters", caption, charts, columns=3))
    caption = "The mean over seeds against theory: the final test error, and the largest gap at any step."
    return [*sections, Section("Agreement with theory", caption, table=result.tables["agreement"])]


def format_sgd_summary(agreement: pd.DataFrame, dimension: int) -> str:
    max_gap = agreement["largest_gap_in_error"].max(skipna=False)
    lines = [
        "Descent diverges at this step size, so theory and simulation cannot be compared at every step."
        if math.isnan(max_gap)
        else f"Mean-field theory predicts the test error of full-batch, ordinary and persistent SGD in {dimension:,} "
        f"dimensions to within {max_gap:.3f} at every step."
    ]
    for cluster_count, rows in agreement.dropna().groupby("clusters"):
        errors = (f"{row.method} {row.error:.3f} (theory {row.predicted_error:.3f})" for row in rows.itertuples())
        lines.append(f"Final test error with {cluster_count} clusters: {', '.join(errors)}; chance is 0.5.")
    return "\n".join(lines)
