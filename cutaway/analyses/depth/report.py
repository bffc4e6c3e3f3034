"""Report sections and the finding of `depth`."""

from collections.abc import Iterator

import pandas as pd

from cutaway.formatting import format_unless_nan
from cutaway.report.chart import FRACTION_AXIS_RANGE, Chart
from cutaway.report.measures import aggregate_groups_propagating_nan
from cutaway.report.result import Result, Section
from cutaway.report.style import BLUE, GREEN, PINK, RED, TEXT_COLOR, sample_colors

NETWORK_TYPES = ("plain", "residual")
NETWORK_COLORS = {"plain": RED, "residual": BLUE, "he": GREEN, "xavier": PINK}
DEPTH_COLOR_SCALES = {"plain": ["#f0b070", RED, "#6b2a00"], "residual": ["#86bfe4", BLUE, "#04284a"]}
ERROR_AXIS = {"tickformat": ".0%", "range": FRACTION_AXIS_RANGE}

DEGRADATION_THRESHOLD = 0.05  # the increase in training error that counts as degradation
STALLED_LOSS_FRACTION = 0.98  # of the loss of predicting the class frequencies


def build_sections(result: Result) -> Iterator[Section]:
    tables, chance_error = result.tables, result.examples["chance"]["error"]
    training, layers = tables["training"], tables["layers"]
    final_rows = training.query("step == step.max()")
    deepest_rows = layers.query("depth == depth.max()")
    yield from [
        Section(
            "Error against depth",
            "Lines are means and dots are seeds. A training error that rises with depth is degradation, not "
            "overfitting: optimization fails. The diamond is the trained shallow plain network, padded with identity "
            "layers: the deep plain network can represent a solution this good.",
            {
                f"{split}_error": plot_error_by_depth(final_rows, tables.get("control"), split, title, chance_error)
                for split, title in {"train": "Training images", "test": "Test images"}.items()
            },
        ),
        Section(
            "Error during training",
            "Training error is solid and test error dotted, as means over seeds; darker is deeper. The last point is "
            "measured on all images, and the earlier ones on a fixed sample. Seconds exclude evaluation.",
            {
                f"{name}_{x}": plot_training_curves(training[training["network"] == name], name, x, chance_error)
                for x in ("step", "seconds")
                for name in NETWORK_TYPES
            },
        ),
        Section(
            f"Gradient norm by layer in the {deepest_rows['depth'].iloc[0]}-layer networks",
            "The norm of the loss's gradient with respect to each layer's weights, on one batch; one line per seed. "
            "A slope means that no single learning rate suits all layers. Layer 0 is the input layer.",
            {
                f"gradients_{stage.lower()}": plot_layer_statistic(
                    rows, "network", "gradient_norm", f"{stage} training"
                )
                for stage, (_, rows) in zip(("Before", "After"), deepest_rows.groupby("step"), strict=True)
            },
        ),
    ]
    if "initialisation" in tables:
        initial_rows = tables["initialisation_layers"].query("step == 0")
        yield Section(
            f"He against Xavier initialization, at {initial_rows['depth'].iloc[0]} layers without BatchNorm",
            "A ReLU halves the signal's variance. He initialization, with weight variance 2 / fan-in, compensates "
            "for that; Xavier, with 1 / fan-in, does not. Variances are of each layer's output and of its gradient, "
            "before training. One line per seed.",
            {
                "initialisation": plot_initialization_curves(tables["initialisation"], chance_error),
                "activation_variance": plot_layer_statistic(initial_rows, "init", "activation_variance", "Forward"),
                "gradient_variance": plot_layer_statistic(initial_rows, "init", "gradient_variance", "Backward"),
            },
            columns=3,
        )
    table = final_rows[["network", "depth", "seed", "train_error", "test_error", "train_loss", "batch_loss", "seconds"]]
    caption = (
        "Each is saved as checkpoints/NETWORK-DEPTH-seedSEED, which lesion, stream, features, landscape and shatter "
        "can load. The batch loss is the mean over the last eighth of the steps, in training mode."
    )
    yield Section("Trained networks", caption, table=table.sort_values(list(table)[:3]))


def plot_error_by_depth(
    final_rows: pd.DataFrame, control: pd.DataFrame | None, split: str, title: str, chance_error: float
) -> Chart:
    column = f"{split}_error"
    chart = Chart("layers", "error", title, 340, xaxis_tickvals=final_rows["depth"].unique(), yaxis=ERROR_AXIS)
    for name, rows in final_rows.groupby("network"):
        means = aggregate_groups_propagating_nan(rows.groupby("depth")[column], "mean")
        chart.add_line_without_markers(means.index, means, name, NETWORK_COLORS[name], line_width=3)
        chart.add_scatter(rows["depth"], rows[column], name, NETWORK_COLORS[name])
    if control is not None:
        marker = {"symbol": "diamond-open", "size": 13, "line_width": 2}
        chart.add_scatter(control["depth"], control[column], "shallow plain net, padded", TEXT_COLOR, marker=marker)
    return chart.add_hline(chance_error)


def plot_training_curves(training: pd.DataFrame, network_type: str, x: str, chance_error: float) -> Chart:
    chart = Chart(x, "error", network_type.capitalize(), yaxis=ERROR_AXIS)
    step_groups = training.select_dtypes("number").groupby(["depth", "step"])
    curves = aggregate_groups_propagating_nan(step_groups, "mean").reset_index().groupby("depth")
    for color, (depth, rows) in zip(sample_colors(DEPTH_COLOR_SCALES[network_type], len(curves)), curves, strict=True):
        chart.add_line_without_markers(rows[x], rows["train_error"], f"{depth} layers", color)
        chart.add_line_without_markers(
            rows[x], rows["test_error"], f"{depth} layers", color, line_dash="dot", line_width=1.2
        )
    return chart.add_hline(chance_error)


def plot_layer_statistic(layers: pd.DataFrame, group_column: str, column: str, title: str) -> Chart:
    return add_seed_curves(
        Chart("layer", column.replace("_", " "), title, yaxis_type="log"), layers, group_column, "layer", column
    )


def plot_initialization_curves(training: pd.DataFrame, chance_error: float) -> Chart:
    chart = Chart("step", "training error", "Training", yaxis=ERROR_AXIS)
    return add_seed_curves(chart, training, "init", "step", "train_error").add_hline(chance_error)


def add_seed_curves(chart: Chart, table: pd.DataFrame, group_column: str, x: str, y: str) -> Chart:
    for (name, _), rows in table.groupby([group_column, "seed"], sort=False):
        chart.add_line_without_markers(
            rows[x], rows[y], name.capitalize() if group_column == "init" else name, NETWORK_COLORS[name]
        )
    return chart


def format_summary(tables: dict[str, pd.DataFrame], chance: dict[str, float]) -> str:
    """States whether depth degrades each network type, and which initialization trains.

    `chance` holds the "error" and the "loss" of predicting from the class frequencies alone.
    """
    final_rows = tables["training"].query("step == step.max()")
    errors = final_rows.set_index(["network", "depth", "seed"])["train_error"].unstack("depth")
    min_depth, max_depth = errors.columns[0], errors.columns[-1]
    gaps, means = (
        errors[max_depth] - errors[min_depth],
        aggregate_groups_propagating_nan(errors.groupby("network"), "mean"),
    )
    if min_depth == max_depth:
        error_text = " and ".join(
            f"{_format_error_rate(means.loc[name, max_depth])} for the {name} net" for name in NETWORK_TYPES
        )
        lines = [f"At {max_depth} layers, training error is {error_text}."]
    else:
        plain_text, residual_text = (
            " to ".join(map(_format_error_rate, means.loc[name, [min_depth, max_depth]])) for name in NETWORK_TYPES
        )
        gap_text = "; ".join(
            f"{name} {', '.join(_format_error_rate(gap, '+.3f') for gap in gaps[name])}" for name in NETWORK_TYPES
        )
        lines = [
            f"{_format_degradation_summary(gaps)}: from {min_depth} to {max_depth} layers, training error goes from "
            f"{plain_text} without skip connections and from {residual_text} with them.",
            f"Deepest minus shallowest, by seed: {gap_text}. Chance is an error of {chance['error']:.1%}.",
            f"The {min_depth}-layer plain net, padded to {max_depth} layers with identities, has a training error of "
            f"{_format_error_rate(tables['control']['train_error'].mean(skipna=False))}.",
        ]
    if "initialisation" in tables:
        init_rows = tables["initialisation"].query("step == step.max()")
        outcomes = [
            f"{init.capitalize()} {_format_training_outcome(rows, chance)}" for init, rows in init_rows.groupby("init")
        ]
        lines.append(f"At {init_rows['depth'].iloc[0]} layers without BatchNorm, {' and '.join(outcomes)}.")
    return "\n".join(lines)


def _format_degradation_summary(gaps: pd.Series) -> str:
    """Summarizes `gaps`, the deepest network's training error minus the shallowest's, by network type and seed."""
    if gaps.isna().any():
        return "Some nets diverged"
    if not (gaps["plain"] > DEGRADATION_THRESHOLD).all():
        return "Depth does not clearly hurt the plain net"
    if (gaps["residual"] <= DEGRADATION_THRESHOLD).all():
        return "Depth hurts the plain net and not the residual one"
    all_seeds_degrade = (gaps["residual"] > DEGRADATION_THRESHOLD).all()
    return f"Depth hurts the plain net, and {'' if all_seeds_degrade else 'in some seeds '}the residual one too"


def _format_training_outcome(final_rows: pd.DataFrame, chance: dict[str, float]) -> str:
    if final_rows["train_loss"].isna().any():
        return "diverges"
    trained_count = int((final_rows["train_loss"] < STALLED_LOSS_FRACTION * chance["loss"]).sum())
    outcome = {0: "stalls", len(final_rows): "trains"}.get(
        trained_count, f"trains in {trained_count} of {len(final_rows)} seeds"
    )
    return f"{outcome} (training error {final_rows['train_error'].mean():.1%})"


def _format_error_rate(value: float, format_spec: str = ".1%") -> str:
    return format_unless_nan(value, format_spec)
