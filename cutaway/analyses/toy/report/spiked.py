"""The report sections and the finding of `toy spiked`."""

import math
from typing import Any

import pandas as pd

from cutaway.analyses.toy.report.seeds import add_seed_curves, add_seed_scatter
from cutaway.analyses.toy.spiked_theory import TEMPERATURES, SpikedModel, classify_phase
from cutaway.report.chart import Chart
from cutaway.report.result import Result, Section
from cutaway.report.style import (
    BLUE,
    GRAY,
    GREEN,
    ORANGE,
    PINK,
    RED,
    SKY,
    TARGET_COLOR,
    TEXT_COLOR,
    YELLOW,
    apply_opacity,
)

SNR_AXIS_LABEL = "matrix snr, 1 / Δ₂"
THRESHOLD_COLORS = {
    "information": TEXT_COLOR,
    "AMP": BLUE,
    "Langevin": ORANGE,
    "maximum-likelihood AMP": SKY,
    "gradient flow": GREEN,
    "trivialisation": PINK,
}
INITIALIZATION_COLORS = {"warm start": RED, "cold start": YELLOW, "no signal": TEXT_COLOR}


def build_spiked_sections(result: Result) -> list[Section]:
    tables = result.tables
    return [
        Section(
            "Phase diagram",
            "At large N, each algorithm recovers the signal above its line. In the hard phase recovery is possible "
            "in principle but AMP fails; in the impossible phase every algorithm fails. Every line is computed from "
            "its equation.",
            {"phase_diagram": plot_phase_diagram(tables["phase_diagram"], result.run["settings"])},
        ),
        Section(
            "Validation of the thresholds",
            "Small dots are seeds and large ones their mean; a finite N smooths the transition. The growth rate is "
            "that of a tiny overlap in the mean-field dynamics, extrapolated to infinite time. It should be zero up "
            "to the dashed line, which comes from a separate, static calculation. The onset is gradual and the "
            "extrapolation approximate, especially for Langevin, so this bounds the threshold and does not locate it.",
            {
                "amp": plot_spiked_amp(tables["amp"], tables["state_evolution"]),
                "growth": plot_overlap_growth_rates(tables["growth"]),
            },
        ),
        Section(
            "Descent stalls on the threshold states",
            "Thick lines are mean-field theory, thin ones the simulated seeds. With no signal the energy decays to "
            "the threshold energy; it goes lower only by recovering the signal. Simulation departs from theory in "
            "two ways. From a warm start it lags slightly, by a term of order 1 / N. From a cold start, fluctuations "
            "of order 1 / √N dominate the initial overlap, and drive it to the signal or to its negative.",
            plot_descent_trajectories(tables["mean_field"], tables["simulation"], tables["stall"]),
        ),
        Section(
            "Kac-Rice complexity",
            "The complexity is log(expected number of minima) / N. Where it is positive there are exponentially "
            "many. The peak that touches zero on the right is the signal; one on the left is its negative, which "
            "the matrix cannot distinguish from it. Gradient flow succeeds before the spurious minima at overlap 0 "
            "disappear.",
            {"complexity": plot_kac_rice_complexity(tables["complexity"])},
        ),
    ]


def plot_phase_diagram(table: pd.DataFrame, settings: dict[str, Any]) -> Chart:
    boundaries = table.pivot(index="tensor_noise", columns="line", values="snr")
    noises, max_snr = boundaries.index.to_numpy(), max(4, 1.1 * settings["snr"])
    chart = Chart("tensor noise, Δₚ", SNR_AXIS_LABEL, height=420, yaxis_range=[0, max_snr])
    chart.update_layout(xaxis={"type": "log", "range": [math.log10(noises.min()), math.log10(noises.max())]})
    fill_colors = (apply_opacity(GRAY, 0.22), apply_opacity(RED, 0.16), apply_opacity(GREEN, 0.06))
    upper_bounds = (boundaries["information"], boundaries["AMP"], [max_snr] * len(noises))
    for upper_bound, fill_color in zip(upper_bounds, fill_colors, strict=True):
        chart.add_line(noises, upper_bound, mode="none", fill="tonexty", fillcolor=fill_color)
    for name, color in THRESHOLD_COLORS.items():
        dash = "dot" if name in ("trivialisation", "maximum-likelihood AMP") else "solid"
        chart.add_line_without_markers(noises, boundaries[name], name, color, line_dash=dash)
    chart.add_scatter(
        [settings["tensor_noise"]], [settings["snr"]], "this run", TARGET_COLOR, marker_symbol="star", marker_size=13
    )
    for name, noise, snr in (("impossible", 3, 0.5), ("hard", 0.14, 0.6), ("easy", 5, 0.75 * max_snr)):
        chart.add_annotation(math.log10(noise), snr, name, font_size=15)
    return chart


def plot_spiked_amp(runs: pd.DataFrame, theory: pd.DataFrame) -> Chart:
    chart, name = Chart(SNR_AXIS_LABEL, "overlap", "AMP and its state evolution"), "maximum-likelihood AMP"
    chart.add_line_without_markers(theory["snr"], theory["amp"], "state evolution", THRESHOLD_COLORS["AMP"])
    chart.add_line_without_markers(theory["snr"], theory["best"], "Bayes optimal", TEXT_COLOR, line_dash="dot")
    chart.add_line_without_markers(
        theory["snr"], theory["likelihood_amp"], name, THRESHOLD_COLORS[name], line_dash="dot"
    )
    return add_seed_scatter(chart, runs, "snr", "overlap", "AMP, simulated", THRESHOLD_COLORS["AMP"])


def plot_overlap_growth_rates(table: pd.DataFrame) -> Chart:
    chart = Chart(SNR_AXIS_LABEL, "growth rate of the overlap", "Asymptotic growth rate").add_grouped_lines(
        table, "snr", "rate", "dynamics", THRESHOLD_COLORS
    )
    for name, snr in table.groupby("dynamics", sort=False)["threshold"].first().items():
        chart.add_vline(snr, f"{name} threshold", THRESHOLD_COLORS[name])
    return chart


def plot_descent_trajectories(theory: pd.DataFrame, runs: pd.DataFrame, stall: pd.DataFrame) -> dict[str, Chart]:
    charts = {}
    for metric, label in (("energy", "energy per spin"), ("overlap", "overlap")):
        for dynamics, threshold_energy in zip(stall["dynamics"], stall["threshold_energy"], strict=True):
            chart = Chart("time", label, f"{dynamics.capitalize()}: {metric}", xaxis_type="log")
            for initialization, color in INITIALIZATION_COLORS.items():
                theory_rows, run_rows = (
                    rows[(rows["dynamics"] == dynamics) & (rows["start"] == initialization) & (rows["time"] > 0)]
                    for rows in (theory, runs)
                )
                chart.add_line_without_markers(
                    theory_rows["time"], theory_rows[metric], initialization, color, line_width=3
                )
                add_seed_curves(chart, run_rows, "time", metric, initialization, color)
            if metric == "energy" and not math.isnan(threshold_energy):
                chart.add_hline(threshold_energy, "threshold energy")
            charts[f"{metric}_{dynamics.lower().replace(' ', '_')}"] = chart
    return charts


def plot_kac_rice_complexity(table: pd.DataFrame) -> Chart:
    y_scale = max(table["complexity"].max(), 0.005)
    chart = Chart("overlap", "complexity", height=340, yaxis_range=[-4 * y_scale, 1.3 * y_scale])
    colors = (GRAY, THRESHOLD_COLORS["gradient flow"], THRESHOLD_COLORS["trivialisation"])
    for ((regime, snr), rows), color in zip(table.groupby(["regime", "snr"], sort=False), colors, strict=True):
        chart.add_line_without_markers(rows["overlap"], rows["complexity"], f"snr {snr:.2f}: {regime}", color)
    return chart.add_hline(0, "zero")


def format_spiked_summary(tables: dict[str, pd.DataFrame], model: SpikedModel, dimension: int) -> str:
    thresholds = tables["thresholds"].set_index("line")["snr"]
    warm_start_tables = (tables[name].query("start == 'warm start'") for name in ("simulation", "mean_field"))
    run_groups, theory_groups = (table.groupby(["dynamics", "time"])["overlap"] for table in warm_start_tables)

    def format_comparison(dynamics: str) -> str:
        simulated, predicted = run_groups.mean()[dynamics], theory_groups.mean()[dynamics]
        gaps = (simulated - predicted).abs()
        error = run_groups.sem()[dynamics][gaps.idxmax()]
        return (
            f"{dynamics} ends at overlap {simulated.iloc[-1]:.2f} (theory {predicted.iloc[-1]:.2f}; largest gap "
            f"at any time {gaps.max():.3f}{'' if math.isnan(error) else f', standard error {error:.3f}'})"
        )

    flow_row = tables["stall"].set_index("dynamics").loc["gradient flow"]
    limit = flow_row.extrapolated_energy
    lines = [
        f"At tensor noise {model.tensor_noise:g}, theory predicts that AMP recovers the signal above a matrix snr of "
        f"{thresholds['AMP']:g}, Langevin dynamics above {thresholds['Langevin']:.2f} and gradient flow above "
        f"{thresholds['gradient flow']:.2f}, though spurious minima persist until {thresholds['trivialisation']:.2f}.",
        f"From a warm start at snr {model.snr:g} (the {classify_phase(model)} phase) and N = {dimension}, "
        f"{' and '.join(map(format_comparison, TEMPERATURES))}.",
        f"With no signal, mean-field gradient flow reaches energy {flow_row.last_energy:.3f}"
        + ("" if math.isnan(limit) else f" and extrapolates to {limit:.3f}")
        + f"; the threshold states lie at {flow_row.threshold_energy:.3f}.",
    ]
    return "\n".join(lines)
