"""The `landscape` analysis: the loss along one weight, on random lines and planes, or toward another checkpoint."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from cutaway.analyses.landscape.report import format_summary
from cutaway.analyses.landscape.surface import (
    SliceEvaluator,
    WeightSlice,
    build_interpolation_slice,
    build_random_slice,
    build_single_weight_slice,
    parse_block_range,
)
from cutaway.errors import raise_unless
from cutaway.evaluation.scorer import Metric, Scorer
from cutaway.models.adapters.state_dicts import is_weights_file
from cutaway.models.loading import ModelSource
from cutaway.probes.signals import compute_roughness, count_local_minima
from cutaway.report.measures import DISTANCE_MEASURES
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis
from cutaway.runtime.config import check_positive
from cutaway.runtime.context import RunContext

MAX_GRID_SIZE = 201
MAX_ARROWS_PER_AXIS = 11
# The quantity in the "loss" column, by the scorer's name for the metric.
METRIC_LABELS = {
    "loss": "loss",
    "metric": "metric",
    "kl": "KL from the baseline model",
    "mse": "mean squared error",
    "deviation": "squared deviation from the baseline model",
    "cosine": "1 - cosine of features",
}


@analysis
def landscape(
    context: RunContext,
    model: ModelSource,
    data: str | Path | object | None = None,
    *,
    grid: int = 21,
    radius: float = 1.0,
    shape: Literal["plane", "line"] = "plane",
    over: Sequence[str] = ("all",),
    weight: str | None = None,
    to: ModelSource | None = None,
    gradient: bool = False,
    metric: str | Metric | None = None,
) -> Result:
    """Plots the loss landscape around a model's weights, and measures its roughness.

    Args:
        model: A hub name, a directory or a weights file.
        data: Text or labeled images. Without labels, the distance from the unperturbed output replaces the loss.
        grid: Points along each axis. One of them is always the unperturbed model.
        radius: Half-width of each axis. At 1, a random direction moves every filter by that filter's norm.
        shape: A plane has two filter-normalized random directions, and a line has one.
        over: The weights to perturb, one slice each: all, early or late (a quarter of the blocks), 3, or 3-5.
        weight: Sweep this single weight instead, given as NAME[i,j], by `radius` in both directions.
        to: Interpolate linearly to this other checkpoint instead.
        gradient: Also compute the gradient within the slice, by backpropagation.
        metric: A custom metric in place of the loss: FILE.py:FUNCTION, from (logits, batch) to one number per input.

    Returns:
        The tables "surface", with one row per grid point, and "roughness", with one row per slice.

    Raises:
        CutawayError: If options are out of range or conflict, the model or the data cannot be loaded, `to` has
            another architecture, or the weights cannot be perturbed.
    """
    over = list(dict.fromkeys(map(str, [over] if isinstance(over, str) else over)))
    raise_unless(3 <= grid <= MAX_GRID_SIZE, f"`grid` must be between 3 and {MAX_GRID_SIZE}, got {grid}.")
    check_positive(radius=radius)
    raise_unless(shape in ("plane", "line"), f"`shape` must be 'plane' or 'line', got {shape!r}.")
    raise_unless(over, "`over` takes at least one of all, early, late, a block index or a range of blocks.")
    raise_unless(
        (weight is not None) + (to is not None) + (over != ["all"]) <= 1,
        "`weight`, `to` and `over` each select the weights to perturb. Pass only one of them.",
    )
    raise_unless(to is None or radius == 1, "`radius` cannot be used with `to`, which interpolates from 0 to 1.")
    raise_unless(
        to is None or not gradient, "`gradient` cannot be used with `to`, which also interpolates running statistics."
    )
    loaded_model = context.load_model(model)
    scorer = Scorer(context, loaded_model, context.load_data(loaded_model, data, windows=True), metric=metric)
    metric_name = scorer.resolve_measure(None)
    raise_unless(
        metric_name == "loss" or not gradient,
        "`gradient` differentiates the loss, so it needs labels and cannot be used with `metric`.",
    )

    axis_count = 2 if shape == "plane" and weight is None and to is None else 1
    grid_indices = np.arange(grid) - grid // 2
    offsets = radius * grid_indices / (grid // 2)
    kind, slice_builders = str(shape), dict[str, Callable[[], WeightSlice]]()
    if weight is not None:
        weight_slice, weight_value = build_single_weight_slice(loaded_model, weight)
        kind, slice_builders = "weight", {weight: lambda: weight_slice}
    elif to is not None:
        is_state_dict = isinstance(to, str | Path) and is_weights_file(str(to))
        overrides = dict.fromkeys(["revision"] if is_state_dict else ["revision", "architecture"])
        other_model = context.load_model(to, "other_model", **overrides)
        weight_slice = build_interpolation_slice(loaded_model, other_model)
        grid_indices, offsets = np.arange(grid), np.linspace(0, 1, grid)
        kind, slice_builders = "checkpoints", {"all": lambda: weight_slice}
        del other_model
    else:
        for block_spec in over:
            blocks = parse_block_range(block_spec, loaded_model.depth)
            slice_builders[block_spec] = partial(build_random_slice, loaded_model, blocks, axis_count, context.seed)

    gradient_offsets = offsets[grid_indices % -(-grid // MAX_ARROWS_PER_AXIS) == 0] if gradient else None
    with context.time_stage("surfaces"):
        surface = pd.concat(
            _evaluate_slice_on_grid(
                SliceEvaluator(scorer, build_slice()), name, metric_name, offsets, gradient_offsets, axis_count
            )
            for name, build_slice in slice_builders.items()
        ).reset_index(drop=True)
    if weight is not None:
        surface["weight"] = weight_value + surface["x"]
    roughness = pd.DataFrame(
        summarize_slice_roughness(name, rows) for name, rows in surface.groupby("blocks", sort=False)
    )
    metric_label = METRIC_LABELS[metric_name]
    notes = []
    if metric_name in DISTANCE_MEASURES:
        notes.append(f'There are no labels to score, so the "loss" column holds {metric_label}.')
    if overflow_count := int(surface["loss"].isna().sum()):
        notes.append(f"The output overflows at {overflow_count} of the points, which are excluded. Lower `radius`.")
    finding = format_summary(surface, roughness, kind, metric_label) + f"\nScored on {scorer.describe_targets()}."
    return Result(finding, {"surface": surface, "roughness": roughness}, {"kind": kind, "height": metric_label}, notes)


def _evaluate_slice_on_grid(
    evaluator: SliceEvaluator,
    slice_name: str,
    metric_name: str,
    offsets: np.ndarray,
    gradient_offsets: np.ndarray | None,
    axis_count: int,
) -> pd.DataFrame:
    """Evaluates one slice on the grid of `offsets`, and its gradient on the grid of `gradient_offsets`, if given."""

    def build_grid(axis_offsets: np.ndarray) -> tuple[list[tuple[float, ...]], pd.DataFrame]:
        points = list(product(axis_offsets.tolist(), axis_offsets.tolist() if axis_count == 2 else [0.0]))
        return points, pd.DataFrame(points, columns=["x", "y"])

    extra_metrics = [name for name in ("accuracy",) if name in evaluator.scorer.measures]
    points, table = build_grid(offsets)
    values = evaluator.compute_metrics(points, [metric_name, *extra_metrics], slice_name)
    table[["loss", *extra_metrics]] = values.numpy()
    if metric_name == "cosine":
        table["loss"] = 1 - table["loss"]
    table[extra_metrics] = table[extra_metrics].where(table["loss"].notna(), axis=0)
    if gradient_offsets is not None:
        points, gradient_table = build_grid(gradient_offsets)
        gradients = evaluator.compute_directional_derivatives(points, f"{slice_name}, gradient")
        gradient_table[["slope_x", "slope_y"][:axis_count]] = gradients.numpy()
        table = table.merge(gradient_table, how="left")
    table.insert(0, "blocks", slice_name)
    return table


def summarize_slice_roughness(slice_name: str, rows: pd.DataFrame) -> dict[str, object]:
    """Returns the row of the "roughness" table for one slice's `rows` of the "surface" table."""
    losses = rows.pivot(index="x", columns="y", values="loss").to_numpy().squeeze()
    return {
        "blocks": slice_name,
        "centre": rows.query("x == 0 and y == 0")["loss"].item(),
        "lowest": rows["loss"].min(),
        "highest": rows["loss"].max(),
        "roughness": compute_roughness(losses),
        "local_minima": count_local_minima(losses),
    }
