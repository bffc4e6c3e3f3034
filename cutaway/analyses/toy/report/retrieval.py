"""The report sections and the finding of `toy retrieval`."""

import math

import pandas as pd

from cutaway.analyses.toy.report.seeds import add_seed_scatter
from cutaway.report.chart import FRACTION_AXIS_RANGE, Chart
from cutaway.report.result import Result, Section
from cutaway.report.style import (
    BLUE,
    CONTROL_COLOR,
    GREEN,
    ORANGE,
    PINK,
    RED,
    TEXT_COLOR,
    sample_colors,
)

# Values of the "method" column in the tables of `toy retrieval`.
AMP_METHOD = "AMP"
DESCENT_METHOD = "gradient descent"
OVERPARAMETERIZED_METHOD = "over-parametrised"
HESSIAN_METHOD = "Hessian"
# Thresholds in alpha from the literature. They are not computed here, and reports label them as quoted.
PUBLISHED_THRESHOLDS = {"information": 1.0, OVERPARAMETERIZED_METHOD: 2.0, DESCENT_METHOD: 13.8}
ALPHA_AXIS_LABEL = "samples per dimension"
COSINE_AXIS_LABEL = "squared cosine with the signal"
RETRIEVAL_METHOD_COLORS = {AMP_METHOD: BLUE, OVERPARAMETERIZED_METHOD: GREEN, DESCENT_METHOD: RED}


def build_retrieval_sections(result: Result) -> list[Section]:
    tables = result.tables
    runs, thresholds = tables["runs"], tables["thresholds"]
    bbp_threshold = thresholds.loc[thresholds["method"] == HESSIAN_METHOD, "alpha"].item()
    return [
        Section(
            "Sample complexity of each method",
            "The fraction of seeds that recover the signal. Gradient descent has no sharp threshold at these "
            "dimensions: compare its curves with each other, and with the value quoted for infinite d. Dotted lines "
            "are quoted from the literature, and are not computed here.",
            {"success": plot_success_rates(tables["success"], thresholds)},
        ),
        Section(
            "AMP and the overparameterized student",
            "Small dots are seeds and large ones their mean. State evolution is exact at infinite d; a finite d "
            "smooths its discontinuity. The student's error is its squared distance from the teacher. Its threshold "
            "is measured at one small dimension, and does not confirm the value quoted for large d.",
            {"amp": plot_retrieval_amp(runs, tables["state_evolution"]), "wide": plot_overparameterized_error(runs)},
        ),
        Section(
            "BBP transition of the Hessian",
            "At a random point, under the loss (h² - y²)² / (0.01 + y²). Above the transition the lowest eigenvalue "
            "leaves the bulk, and its eigenvector aligns with the signal.",
            plot_hessian_transition(tables["hessian"], tables["hessian_theory"], bbp_threshold),
        ),
        Section(
            "Thresholds and their sources",
            "Computed: from theory, in this run. Simulated: where half of the seeds succeed. Quoted: from the "
            "literature, and not checked here.",
            table=thresholds,
        ),
    ]


def plot_success_rates(table: pd.DataFrame, thresholds: pd.DataFrame) -> Chart:
    chart = Chart(
        ALPHA_AXIS_LABEL,
        "fraction of runs that recover the signal",
        height=380,
        xaxis_type="log",
        yaxis_range=FRACTION_AXIS_RANGE,
    )
    for method, method_rows in table.groupby("method", sort=False):
        curves = method_rows.groupby("dimension", sort=False)
        colors = sample_colors(["#ffffff", RETRIEVAL_METHOD_COLORS[method]], len(curves) + 1)[1:]
        for (dimension, rows), color in zip(curves, colors, strict=True):
            chart.add_line(rows["alpha"], rows["success"], f"{method}, d = {dimension}", color)
    for row in thresholds[thresholds["source"] != "simulated"].itertuples():
        if row.source == "quoted" or row.method in RETRIEVAL_METHOD_COLORS:
            name, dash = (f"{row.method}: {row.alpha:.3g} ({row.source})", "dot" if row.source == "quoted" else "dash")
            chart.add_vline(row.alpha, name, RETRIEVAL_METHOD_COLORS.get(row.method, CONTROL_COLOR), dash)
    return chart


def plot_retrieval_amp(runs: pd.DataFrame, theory: pd.DataFrame) -> Chart:
    chart = Chart(ALPHA_AXIS_LABEL, COSINE_AXIS_LABEL, "AMP and its state evolution")
    chart.add_line_without_markers(theory["alpha"], theory["squared_cosine"], "state evolution", TEXT_COLOR)
    rows = runs[runs["method"] == AMP_METHOD]
    return add_seed_scatter(chart, rows, "alpha", "squared_cosine", AMP_METHOD, RETRIEVAL_METHOD_COLORS[AMP_METHOD])


def plot_overparameterized_error(runs: pd.DataFrame) -> Chart:
    method = OVERPARAMETERIZED_METHOD
    chart = Chart(ALPHA_AXIS_LABEL, "|A - w*w*ᵀ|²", "Overparameterized student", yaxis_type="log")
    add_seed_scatter(chart, runs[runs["method"] == method], "alpha", "error", method, RETRIEVAL_METHOD_COLORS[method])
    return chart.add_hline(1, "a student that predicts 0")


def plot_hessian_transition(runs: pd.DataFrame, theory: pd.DataFrame, bbp_threshold: float) -> dict[str, Chart]:
    eigenvalue_chart = Chart(ALPHA_AXIS_LABEL, "eigenvalue", "Lowest eigenvalues")
    eigenvalue_chart.add_line_without_markers(theory["alpha"], theory["bulk_edge"], "theory: bulk edge", ORANGE)
    eigenvalue_chart.add_line_without_markers(theory["alpha"], theory["lowest"], "theory: lowest", PINK)
    add_seed_scatter(eigenvalue_chart, runs, "alpha", "second_lowest", "second lowest", ORANGE)
    add_seed_scatter(eigenvalue_chart, runs, "alpha", "lowest", "lowest", PINK)
    eigenvector_chart = Chart(ALPHA_AXIS_LABEL, COSINE_AXIS_LABEL, "Lowest eigenvector")
    eigenvector_chart.add_line_without_markers(theory["alpha"], theory["squared_cosine"], "theory", TEXT_COLOR)
    add_seed_scatter(eigenvector_chart, runs, "alpha", "squared_cosine", "simulated", PINK)
    name = f"transition: {bbp_threshold:.2f}"
    return {
        "hessian_values": eigenvalue_chart.add_vline(bbp_threshold, name),
        "hessian_vector": eigenvector_chart.add_vline(bbp_threshold, name),
    }


def format_retrieval_summary(thresholds: pd.DataFrame) -> str:
    def format_simulated_alphas(method: str) -> str:
        rows = thresholds[(thresholds["source"] == "simulated") & (thresholds["method"] == method)]
        return ", ".join(
            f"{'a value outside the tested range' if math.isnan(row.alpha) else f'{row.alpha:.2f}'} "
            f"(d = {row.dimension})"
            for row in rows.itertuples()
        )

    computed_alphas = thresholds[thresholds["source"] == "computed"].set_index("method")["alpha"]
    lines = [
        "Samples per dimension at which AMP recovers the signal in half of the runs: "
        f"{format_simulated_alphas(AMP_METHOD)}. State evolution predicts {computed_alphas[AMP_METHOD]:.2f}.",
        f"Gradient descent needs {format_simulated_alphas(DESCENT_METHOD)}. "
        f"The {PUBLISHED_THRESHOLDS[DESCENT_METHOD]} for infinite d is only quoted.",
        f"The overparameterized student needs {format_simulated_alphas(OVERPARAMETERIZED_METHOD)}; "
        f"the quoted value is {PUBLISHED_THRESHOLDS[OVERPARAMETERIZED_METHOD]:g}.",
        "At a random point, the lowest eigenvector of the normalized loss's Hessian aligns with the signal above "
        f"{computed_alphas[HESSIAN_METHOD]:.2f}.",
    ]
    return "\n".join(lines)
