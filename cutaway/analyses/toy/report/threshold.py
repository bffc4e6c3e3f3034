"""The report sections and the finding of `toy threshold`."""

import numpy as np
import pandas as pd

from cutaway.analyses.toy.report.seeds import add_seed_curves, add_seed_scatter
from cutaway.report.chart import Chart
from cutaway.report.result import Result, Section
from cutaway.report.style import (
    BLUE,
    GREEN,
    ORANGE,
    PINK,
    RED,
    SKY,
    TARGET_COLOR,
    TEXT_COLOR,
)

RATIO_AXIS_LABEL = "step size / (8π / d²)"


def build_threshold_sections(result: Result) -> list[Section]:
    tables = result.tables
    return [
        Section(
            "A threshold neuron emerges at a critical step size",
            "Small dots are seeds and large ones their mean. Theory describes the early time. It omits a slow drift "
            "of the bias, present at small step sizes too, which is the gap between the two colors.",
            plot_step_size_sweep(tables["runs"], tables["theory"]),
        ),
        Section(
            "Edge of stability: the bias falls until the step size is stable",
            "Thin lines are the network's seeds, and dashes the mean model from the first seed's initialization. "
            "A minimum is stable only if its sharpness, the Hessian's largest eigenvalue, is below 2 / step size. "
            "In the sharpness plot, the thick line is the first seed.",
            plot_bias_trajectories(tables["paths"]),
        ),
        Section(
            "Edge of stability in two variables",
            "Gradient descent on √(1 + x²y²), whose sharpness at x = 0 is y². A small step size follows gradient "
            "flow. A large one oscillates in x while y falls, until y² = 2 / step size. Theory is the limit of "
            "small step sizes, so the dots lie slightly below it.",
            plot_single_neuron_descent(tables["single_neuron"], tables["single_neuron_paths"]),
        ),
    ]


def plot_step_size_sweep(runs: pd.DataFrame, theory: pd.DataFrame) -> dict[str, Chart]:
    bias_chart = Chart(RATIO_AXIS_LABEL, "bias", "Final bias", 330, xaxis_type="log").add_line_without_markers(
        theory["ratio"], theory["bias"], "theory", TEXT_COLOR
    )
    accuracy_chart = Chart(RATIO_AXIS_LABEL, "test accuracy", "Accuracy", 330, xaxis_type="log").add_hline(0.5)
    for (time, rows), color in zip(runs.groupby("time"), (BLUE, ORANGE), strict=True):
        add_seed_scatter(bias_chart, rows, "ratio", "bias", f"network, time {time:g}", color)
        add_seed_scatter(accuracy_chart, rows, "ratio", "accuracy", f"network, time {time:g}", color)
    mean_model_bias = rows.groupby("ratio")["mean_model_bias"].mean()
    bias_chart.add_scatter(
        mean_model_bias.index, mean_model_bias, "mean model", TEXT_COLOR, marker_symbol="circle-open", marker_size=12
    )
    return {
        "bias": bias_chart.add_vline(1, "8π / d²", TARGET_COLOR, "dot"),
        "accuracy": accuracy_chart.add_vline(1, "8π / d²", TARGET_COLOR, "dot"),
    }


def plot_bias_trajectories(trajectories: pd.DataFrame) -> dict[str, Chart]:
    bias_chart = Chart("step", "bias", "Bias", 330, xaxis_type="log")
    sharpness_chart = Chart("step", "sharpness · step size / 2", "Sharpness", 330, xaxis_type="log")
    ratios = trajectories["ratio"].unique()
    plotted_ratios = np.unique(ratios[np.linspace(0, len(ratios) - 1, 4).round().astype(int)])
    trajectories = trajectories.assign(relative_sharpness=trajectories["sharpness"] * trajectories["step_size"] / 2)
    for ratio, color in zip(plotted_ratios, (SKY, GREEN, PINK, RED), strict=False):
        rows, name = trajectories[trajectories["ratio"] == ratio], f"{ratio:g} · 8π / d²"
        first_seed_rows = rows[rows["seed"] == rows["seed"].min()]
        bias_chart.add_line_without_markers(
            first_seed_rows["step"], first_seed_rows["mean_model_bias"], name, color, line_dash="dash"
        )
        add_seed_curves(bias_chart, rows, "step", "bias", name, color)
        sharpness_chart.add_line_without_markers(
            first_seed_rows["step"], first_seed_rows["relative_sharpness"], name, color
        )
        add_seed_curves(sharpness_chart, rows, "step", "relative_sharpness", name, color)
    return {"bias_path": bias_chart, "sharpness": sharpness_chart.add_hline(1, "2 / step size")}


def plot_single_neuron_descent(final_rows: pd.DataFrame, trajectories: pd.DataFrame) -> dict[str, Chart]:
    trajectory_chart = Chart("x", "y", "Trajectory", 330)
    sharpness_chart = Chart("step size", "final sharpness", "Final sharpness", 330)
    for (step_size, rows), color in zip(trajectories.groupby("step_size"), (SKY, RED), strict=True):
        trajectory_chart.add_line(
            rows["x"], rows["y"], f"step size {step_size:g}", color, mode="lines+markers", marker_size=4, line_width=1
        )
    trajectory_chart.add_hline((2 / step_size) ** 0.5, f"y² = 2 / {step_size:g}")
    sharpness_chart.add_line_without_markers(
        final_rows["step_size"], final_rows["predicted"], "theory: min(y₀² - x₀², 2 / step size)", TEXT_COLOR
    )
    sharpness_chart.add_scatter(final_rows["step_size"], final_rows["sharpness"], "gradient descent")
    return {"single_neuron_path": trajectory_chart, "single_neuron_sharpness": sharpness_chart}


def format_threshold_summary(tables: dict[str, pd.DataFrame], critical_step_size: float) -> str:
    means = tables["runs"].groupby(["time", "ratio"]).mean()
    (early_time, min_ratio), (late_time, max_ratio) = means.index[0], means.index[-1]
    transitions = tables["transition"]["ratio"]
    small_step, large_step = means.loc[late_time, min_ratio], means.loc[late_time, max_ratio]
    lines = [
        f"The bias starts to fall at {transitions.mean():.2f} times the predicted step size, 8 pi / d^2 = "
        f"{critical_step_size:.3g} ({transitions.count()} of {len(transitions)} seeds show a kink, from "
        f"{transitions.min():.2f} to {transitions.max():.2f})."
        if transitions.count()
        else "These runs show no kink in the bias; theory predicts one at step size 8 pi / d^2 = "
        f"{critical_step_size:.3g}.",
        f"At {max_ratio:g} times that step size the bias is {means.bias[early_time, max_ratio]:.2f} by time "
        f"{early_time:g}, where theory predicts {large_step.predicted_bias:z.2f}. By time {late_time:g} test accuracy "
        f"is {large_step.accuracy:.0%}, against {small_step.accuracy:.0%} at {min_ratio:g} times; chance is 50%.",
        f"The mean model omits a slow drift: at {min_ratio:g} times its bias is {small_step.mean_model_bias:z.2f}, and "
        f"the network's is {small_step.bias:.2f} by time {late_time:g}.",
    ]
    return "\n".join(lines)
