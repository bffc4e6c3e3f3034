"""Builds the report of `lego`, and derives each run's fit, extrapolation and shortcut use from its accuracies."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from cutaway.report.chart import FRACTION_AXIS_RANGE, Chart, build_heatmap_chart
from cutaway.report.result import Result, Section
from cutaway.report.style import (
    GRAY,
    MEASURED_COLOR,
    ORANGE,
    PINK,
    RED,
    SKY,
    TREATMENT_COLOR,
    YELLOW,
    apply_opacity,
    sample_colors,
)

if TYPE_CHECKING:
    from cutaway.analyses.lego.config import TrainingConfig

ARM_COLORS = {
    "random": ORANGE,
    "embeddings": GRAY,
    "graft": TREATMENT_COLOR,
    "plant": SKY,
    "mimic": PINK,
    "pin": YELLOW,
    "held": RED,
    "pretrained": MEASURED_COLOR,
}
VARIABLE_COLOR_SCALE = ["#440154", "#3b528b", "#21918c", "#5ec962", "#c8c21e"]

LEARNED_ACCURACY = 0.99  # the threshold for fitting a supervised variable
SOLVED_ACCURACY = 0.9  # the threshold for the order of learning, and for extrapolation
SHORTCUT_Z_THRESHOLD = 3.0  # in standard errors; the false positive rate over all evaluations of a run is under 2%


def build_sections(result: Result) -> list[Section]:
    tables, metadata = result.tables, result.examples
    accuracy, runs = tables["accuracy"], tables["runs"]
    final_rows = select_final_rows(accuracy).merge(runs[["arm", "seed", "fitted"]])
    curves = accuracy[accuracy.depth == metadata["depth"]]
    has_extrapolation = tables["extrapolation"].unsupervised_accuracy.notna().any()
    column_count = 3 if accuracy.arm.nunique() in (3, 5, 6) else 2
    extrapolation_section = Section(
        "Length extrapolation",
        "Only for runs that reached 99% on every supervised variable, at depths that were fixed before training. "
        "Variables beyond counts the consecutive unsupervised variables that reach 90%.",
        table=tables["extrapolation"].dropna(),
    )
    return [
        Section(
            "Accuracy by chain position",
            "Final test accuracy, one line per seed. Variables in the shaded region are unsupervised. "
            "Dotted runs did not fit the supervised variables, so they are no evidence on extrapolation.",
            {
                f"depth {depth}": plot_accuracy_by_variable(rows, depth, metadata)
                for depth, rows in final_rows.groupby("depth")
            },
            columns=3 if final_rows.depth.nunique() == 3 else 2,
        ),
        Section(
            "Learning curves by variable",
            "Test accuracy over training, averaged over seeds; dashed variables are unsupervised. A model that "
            "follows the chain learns them in order; one with the shortcut learns the last before the second last.",
            {
                f"training {arm}": plot_learning_curves(rows, arm, metadata)
                for arm, rows in curves.groupby("arm", sort=False)
            },
            columns=column_count,
        ),
        Section(
            "All runs",
            "Steps to fit is the first evaluation with 99% on every supervised variable. "
            + ("" if "shortcut" in runs else "The shortcut is tested only if all variables are supervised."),
            table=runs,
        ),
        *[extrapolation_section] * int(has_extrapolation),
        Section(
            "Linear probes by layer and variable",
            "Held-out accuracy of a linear probe on the residual stream at the variable's clause, after training, "
            "averaged over seeds. The lightest color is chance. A diagonal edge means the model follows the chain.",
            {
                f"probes {arm}": plot_probe_accuracy(rows, arm, metadata)
                for arm, rows in tables["probes"].groupby("arm", sort=False)
            },
            columns=column_count,
        ),
        Section(
            "Head scores before and after training",
            "Each layer's top head on the pattern, averaged over layers; one marker per seed, hollow before training "
            "and filled after. Attention sinks (broadcast) attend to the special tokens.",
            {
                f"heads {pattern}": plot_head_score_change(rows, pattern)
                for pattern, rows in tables["heads"].groupby("pattern", sort=False)
            },
            columns=3,
        ),
        Section("Treatment of each arm", table=tables["arms"]),
        Section("Shared configuration", table=tables["recipe"]),
    ]


def select_final_rows(accuracy: pd.DataFrame) -> pd.DataFrame:
    return accuracy[accuracy.step == accuracy.groupby("arm").step.transform("max")]


def plot_accuracy_by_variable(final_rows: pd.DataFrame, depth: int, metadata: dict) -> Chart:
    last_variable = final_rows.variable.max()
    title = f"{depth} layers" + " (as trained)" * int(depth == metadata["depth"])
    chart = Chart(
        "variable", "accuracy", title, 330, xaxis_range=[-0.4, last_variable + 0.4], yaxis_range=FRACTION_AXIS_RANGE
    )
    for (arm, seed), rows in final_rows.groupby(["arm", "seed"], sort=False):
        style = {"line_dash": "solid" if rows.fitted.all() else "dot", "line_width": 1.8, "marker_size": 5}
        chart.add_line(rows.variable, rows.accuracy, arm, ARM_COLORS[arm], hovertext=f"seed {seed}", **style)
    if metadata["supervised"] <= last_variable:
        bounds = {"x0": metadata["supervised"] - 0.5, "x1": last_variable + 0.4, "yref": "paper", "y0": 0, "y1": 1}
        chart.add_shape("rect", "no labels", fillcolor=apply_opacity(GRAY, 0.12), line_width=0, **bounds)
    return chart.add_hline(metadata["chance"])


def plot_learning_curves(curves: pd.DataFrame, arm: str, metadata: dict) -> Chart:
    means = curves.pivot_table(index="step", columns="variable", values="accuracy", dropna=False)
    chart = Chart("step", "accuracy", arm, yaxis_range=FRACTION_AXIS_RANGE)
    for variable, color in zip(means.columns, sample_colors(VARIABLE_COLOR_SCALE, len(means.columns)), strict=True):
        dash = "solid" if variable < metadata["supervised"] else "dash"
        chart.add_line_without_markers(means.index, means[variable], f"#{variable}", color, line_dash=dash)
    return chart.add_hline(metadata["chance"], dash="dot")


def plot_probe_accuracy(probes: pd.DataFrame, arm: str, metadata: dict) -> Chart:
    grid = probes.pivot_table(index="variable", columns="layer", values="accuracy", dropna=False)
    return build_heatmap_chart(
        grid, "layer", "variable", "accuracy", title=arm, limits=(metadata["chance"], 1), height=300
    )


def plot_head_score_change(heads: pd.DataFrame, pattern: str) -> Chart:
    keys = ["arm", "seed", "when"]
    top_scores = heads.groupby([*keys, "layer"], sort=False).score.max().groupby(keys, sort=False).mean().reset_index()
    arms = list(top_scores.arm.unique())
    chart = Chart("arm", "fraction of attention on targets", pattern, yaxis_range=FRACTION_AXIS_RANGE)
    for (arm, _), rows in top_scores.groupby(["arm", "seed"], sort=False):
        x = [arms.index(arm) + (0.2 if stage == "after" else -0.2) for stage in rows.when]
        marker = {"symbol": ["circle" if stage == "after" else "circle-open" for stage in rows.when], "size": 9}
        chart.add_line(x, rows.score, "", ARM_COLORS[arm], marker=marker, line_width=1, hovertext=rows.when)
    return chart.set_ticks("x", range(len(arms)), arms, range=[-0.5, len(arms) - 0.5]).add_hline(heads.chance.mean())


def summarize_run(accuracy: pd.DataFrame, training_depth: int, config: "TrainingConfig") -> dict[str, Any]:
    """Returns one run's row of the table 'runs'."""
    curves = accuracy[accuracy.depth == training_depth].pivot(index="step", columns="variable", values="accuracy")
    supervised_curves = curves.iloc[:, : config.supervised]
    is_fitted = bool((supervised_curves.iloc[-1] >= LEARNED_ACCURACY).all())
    row = {
        "fitted": is_fitted,
        "steps_to_fit": find_first_true_step((supervised_curves >= LEARNED_ACCURACY).all(axis=1))
        if is_fitted
        else np.nan,
        "supervised_accuracy": supervised_curves.iloc[-1].mean(skipna=False),
        "variables_learnt": int((supervised_curves.iloc[-1] >= LEARNED_ACCURACY).cumprod().sum()),
    }
    # The last variable is the product of all operators, which in Z2 does not depend on their order. A model that is
    # significantly more accurate on it than on the second last cannot have followed the chain.
    if config.supervised == config.variables >= 3:
        last, second_last = curves.iloc[:, -1], curves.iloc[:, -2]
        standard_error = (0.5 / accuracy.groupby("step").sentences.first()) ** 0.5  # upper bound for a difference
        row |= {
            "last_solved_at": find_first_true_step(last >= SOLVED_ACCURACY),
            "second_last_solved_at": find_first_true_step(second_last >= SOLVED_ACCURACY),
            "lead_of_last": (last - second_last).max(),
            "shortcut": bool((last - second_last > SHORTCUT_Z_THRESHOLD * standard_error).any()),
        }
    return row


def find_first_true_step(mask: pd.Series) -> float:
    """Returns the first step at which `mask` is true, or NaN."""
    return float(mask.idxmax()) if mask.any() else np.nan


def build_extrapolation_table(accuracy: pd.DataFrame, runs: pd.DataFrame, config: "TrainingConfig") -> pd.DataFrame:
    """Returns one row per run and test depth. The values are NaN if the run did not fit the supervised variables."""
    final_rows, rows = select_final_rows(accuracy), []
    is_fitted = runs.set_index(["arm", "seed"]).fitted
    for (arm, seed, depth), depth_rows in final_rows.groupby(["arm", "seed", "depth"], sort=False):
        unsupervised = depth_rows.accuracy[depth_rows.variable >= config.supervised]
        is_valid = is_fitted[arm, seed] and len(unsupervised)
        rows.append(
            {
                "arm": arm,
                "seed": seed,
                "depth": depth,
                "unsupervised_accuracy": unsupervised.mean() if is_valid else np.nan,
                "variables_beyond": (unsupervised >= SOLVED_ACCURACY).cumprod().sum() if is_valid else np.nan,
                "worst_variable": depth_rows.accuracy.min() if is_valid else np.nan,
            }
        )
    return pd.DataFrame(rows).astype({"variables_beyond": "Int64"})


def format_summary(runs: pd.DataFrame, extrapolation: pd.DataFrame, config: "TrainingConfig") -> str:
    """Returns the finding: each arm's supervised accuracy, then its extrapolation or shortcut use."""
    supervised_range = format_variable_range(0, config.supervised - 1)
    runs_by_arm = dict(list(runs.groupby("arm", sort=False)))
    means = runs.groupby("arm", sort=False).supervised_accuracy.mean().sort_values(ascending=False, kind="stable")
    scores = ", ".join(f"{arm} {value:.2f}" if pd.notna(value) else f"{arm} diverged" for arm, value in means.items())
    lines = [
        f"On the supervised variables {supervised_range}, mean accuracy is: {scores}; "
        f"chance is {config.chance_accuracy:.2f}."
    ]
    for arm, rows in runs_by_arm.items():
        step_clause = f", by step {format_seed_values(rows.steps_to_fit, '.0f')}" if rows.fitted.any() else ""
        lines.append(
            f"{arm}: fits in {rows.fitted.sum()} of {len(rows)} seeds "
            f"(accuracy {format_seed_values(rows.supervised_accuracy)}){step_clause}."
        )
    if config.hold and (regularized_arms := [arm for arm in runs_by_arm if arm in ("graft", "plant", "mimic")]):
        lines.append(
            f"In {', '.join(regularized_arms)}, a KL term also holds the heads to their target patterns throughout "
            "training, so the effect includes that term; the arm 'held' has the term alone."
        )
    if config.supervised < config.variables:
        unsupervised_range = format_variable_range(config.supervised, config.variables - 1)
        for arm, rows in extrapolation.dropna().groupby("arm", sort=False):
            depth_scores = (
                f"{format_seed_values(depth_rows.unsupervised_accuracy)} at depth {depth}"
                for depth, depth_rows in rows.groupby("depth")
            )
            lines.append(f"{arm} extrapolates to {unsupervised_range} with {'; '.join(depth_scores)}.")
        if unfitted_arms := [arm for arm, rows in runs_by_arm.items() if not rows.fitted.any()]:
            lines.append(
                f"No run of {', '.join(unfitted_arms)} reached {LEARNED_ACCURACY:.0%} on {supervised_range}, "
                "so its extrapolation is not evaluated."
            )
    for arm, rows in runs_by_arm.items() if "shortcut" in runs else ():
        last_variable = config.variables - 1
        lines.append(
            f"{arm}: the shortcut shows in {rows.shortcut.sum()} of {len(rows)} seeds; "
            f"#{last_variable} leads #{last_variable - 1} by at most {format_seed_values(rows.lead_of_last)}."
        )
    return "\n".join(lines)


def format_seed_values(values: pd.Series, format_spec: str = ".2f") -> str:
    return ", ".join("-" if pd.isna(value) else format(value, format_spec) for value in values)


def format_variable_range(first: int, last: int) -> str:
    return f"#{first}" if first == last else f"#{first}-#{last}"
