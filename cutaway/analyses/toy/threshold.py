"""`toy threshold`: threshold neurons and the edge of stability on sparse coding (Ahn et al., arXiv 2212.07469).

    x = signal * y * e_j + N(0, I),   y = +-1,   j uniform
    f(x) = a+ sum_i relu(x_i + b) + a- sum_i relu(-x_i + b)

The network is trained by full-batch gradient descent on the mean logistic loss. Only a negative bias b filters out
the noise, and b leaves 0 abruptly once the step size exceeds 8 pi / d^2.

The single-neuron model shows the same effect in two variables: gradient descent on l(xy), with l(s) = sqrt(1 + s^2).
From y > x > 0 it converges to the line of minima x = 0, where the sharpness is y^2.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cutaway.analyses.toy.report.threshold import format_threshold_summary
from cutaway.analyses.toy.simulation import BatchedRNG, Tables, build_grid_table, run_stages_and_merge_tables
from cutaway.backends.memory import require_memory
from cutaway.errors import raise_unless
from cutaway.report.result import Result
from cutaway.runtime.context import RunContext

TEST_SAMPLE_COUNT = 4000
SETTLING_TIME = 1.0  # by this time the bias has made its transition, and its slow drift is still negligible


def run_threshold_toy(
    context: RunContext,
    device: torch.device,
    *,
    seeds: Sequence[int] = (0, 1, 2),
    dimension: int = 200,
    ratios: Sequence[float] = (0.5, 0.75, 0.95, 1.05, 1.2, 1.5, 2, 3, 5, 8),
    samples: int = 300,
    signal: float = 3.0,
    time: float = 10.0,
) -> Result:
    """Sweeps the step size across its critical value. `ToyOptions` documents the keyword-only parameters."""
    critical_step_size = compute_critical_step_size(dimension)
    raise_unless(
        time > SETTLING_TIME, f"`time` must be above {SETTLING_TIME:g}, the settling time of the bias, got {time:g}."
    )
    raise_unless(
        10 * critical_step_size * max(ratios) <= SETTLING_TIME,
        f"The largest step size, {critical_step_size * max(ratios):.3g}, leaves fewer than 10 steps for the bias to "
        "settle. Raise `dimension`, or lower `ratios`.",
    )
    max_steps, run_count = int(time / critical_step_size / min(ratios)), len(seeds) * len(ratios)
    data_bytes = (samples + TEST_SAMPLE_COUNT) * (48 * len(seeds) * dimension + 96 * run_count)
    require_memory(
        data_bytes + max_steps * (24 * run_count + 600),
        f"Dimension {dimension:,}, with {samples:,} samples and {max_steps:,} steps,",
        "Lower `dimension`, `samples` or `time`.",
        device,
    )
    tables = run_stages_and_merge_tables(
        context,
        "threshold",
        {
            "network": lambda: _train_at_step_sizes(
                BatchedRNG(seeds, device), dimension, ratios, samples, signal, time
            ),
            "single neuron": _sweep_single_neuron_step_sizes,
        },
    )
    ratio_grid = np.union1d(np.geomspace(min(ratios), max(ratios), 200), np.clip(1, min(ratios), max(ratios)))
    tables["theory"] = build_grid_table({"ratio": ratio_grid}, bias=predict_final_bias(ratio_grid))
    early_runs = tables["runs"].query("time == time.min()")
    transition_ratios = [_fit_transition_step_size_ratio(rows) for _, rows in early_runs.groupby("seed")]
    tables["transition"] = build_grid_table(
        {"seed": seeds}, ratio=transition_ratios, step_size=np.multiply(transition_ratios, critical_step_size)
    )
    has_diverged = tables["runs"]["bias"].isna().any()
    return Result(
        format_threshold_summary(tables, critical_step_size),
        tables,
        notes=["Some runs diverged, so their values are missing."] * int(has_diverged),
    )


def compute_critical_step_size(dimension: int) -> float:
    """Returns the step size at which the sharpness at b = 0 equals 2 / step size."""
    return 8 * math.pi / dimension**2


def compute_expected_relu(bias: Tensor) -> Tensor:
    """Computes g(b) = E relu(z + b) for a standard normal z."""
    return torch.exp(-(bias**2) / 2) / math.sqrt(2 * math.pi) + bias * torch.special.ndtr(bias)


def predict_final_bias(ratios: ArrayLike) -> np.ndarray:
    """Predicts the final bias at `ratios` times the critical step size: b falls until g(b) = g(0) / sqrt(ratio)."""
    bias = torch.linspace(-6, 0, 6001, dtype=torch.float64)
    g = compute_expected_relu(bias).numpy()
    return np.interp(g[-1] / np.sqrt(ratios), g, bias.numpy())


def simulate_mean_model_bias(initial_weight_sum: Tensor, step_size: Tensor, dimension: int, steps: int) -> Tensor:
    """Returns the bias as (step, ...) in the mean model, which replaces each sum of ReLUs with its expectation.

    `initial_weight_sum` is A = d (a+ + a-) at step 0.
    """
    weight_sum, bias = torch.broadcast_tensors(initial_weight_sum, torch.zeros_like(step_size))
    trajectory = [bias]
    for step in range(steps):
        if step % 100 == 0 and not (weight_sum.abs() > 1e-12).any():  # A = 0 is a fixed point
            break
        g = compute_expected_relu(bias)
        scaled_slope = step_size * torch.tanh(weight_sum * g / 2) / 2
        weight_sum, bias = (
            weight_sum - 2 * dimension**2 * scaled_slope * g,
            bias - scaled_slope * weight_sum * torch.special.ndtr(bias),
        )
        trajectory.append(bias)
    return torch.stack(trajectory)[torch.arange(steps + 1).clamp(max=len(trajectory) - 1)]


@dataclass(frozen=True)
class PresortedSamples:
    """Inputs stored as the breakpoints of sum_i relu(+-x_i + b), so that any b costs a binary search, not a sum."""

    breakpoints: Tensor  # (seed, sign, sample, dimension): the biases at which a ReLU becomes active, ascending
    prefix_sums: Tensor  # (seed, sign, sample, dimension + 1): entry k is the sum of the first k breakpoints
    labels: Tensor  # (seed, sample, 1)

    @classmethod
    def from_tensors(cls, x: Tensor, y: Tensor) -> "PresortedSamples":
        breakpoints = torch.stack([-x, x], 1).sort().values
        return cls(breakpoints, torch.nn.functional.pad(breakpoints.cumsum(-1), (1, 0)), y)

    def compute_margins_and_relu_sums(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns y f(x) as (seed, sample, run), and for each sign the sum of ReLUs and the number of active ones.

        `weights` is (seed, 3, run): a+, a- and b.
        """
        bias = weights[:, 2, None, None].expand(*self.breakpoints.shape[:-1], -1).contiguous()
        indices = torch.searchsorted(self.breakpoints, bias)
        active_counts = indices.to(bias.dtype)
        relu_sums = active_counts * bias - self.prefix_sums.gather(-1, indices)
        return self.labels * (weights[:, :2, None] * relu_sums).sum(1), relu_sums, active_counts


def sample_sparse_coding_data(rng: BatchedRNG, dimension: int, count: int, signal: float) -> tuple[Tensor, Tensor]:
    """Returns inputs as (seed, sample, dimension) and labels as (seed, sample, 1)."""
    y = rng.sample_signs(count, 1)
    return rng.sample_normal(count, dimension).scatter_add(-1, rng.sample_indices(dimension, count, 1), signal * y), y


def sample_initial_weights(rng: BatchedRNG, dimension: int) -> Tensor:
    """Returns (seed, 3, 1): a+ and a- from N(0, 1 / 2d), and b = 0."""
    return torch.nn.functional.pad(rng.sample_normal(2, 1) / math.sqrt(2 * dimension), (0, 0, 0, 1))


def train_threshold_network(
    samples: PresortedSamples, initial_weights: Tensor, step_sizes: Tensor, time: float
) -> Tensor:
    """Returns the weights as (step, seed, 3, run) until step x step size = `time`, and NaN after that.

    `step_sizes` must ascend, so that the unfinished runs are always a prefix of the run axis.
    """
    step_counts = (time / step_sizes).round().long().tolist()
    trajectory = initial_weights.new_full((step_counts[0] + 1, *initial_weights.shape[:2], len(step_counts)), math.nan)
    trajectory[0] = initial_weights
    for step in range(step_counts[0]):
        run_count = sum(step_count > step for step_count in step_counts)
        weights = trajectory[step, ..., :run_count]
        margins, relu_sums, active_counts = samples.compute_margins_and_relu_sums(weights)
        residuals = (samples.labels * torch.sigmoid(-margins))[:, None]  # -dloss/df
        scale_update = (residuals * relu_sums).mean(2)
        bias_update = (weights[:, :2] * (residuals * active_counts).mean(2)).sum(1, keepdim=True)
        update = torch.cat([scale_update, bias_update], 1)
        trajectory[step + 1, ..., :run_count] = weights + step_sizes[:run_count] * update
    return trajectory


def compute_sharpness(samples: PresortedSamples, weights: Tensor) -> Tensor:
    """Computes the largest eigenvalue of the loss's Hessian, as (seed, run)."""
    margins, relu_sums, active_counts = samples.compute_margins_and_relu_sums(weights)
    jacobian = torch.cat([relu_sums, (weights[:, :2, None] * active_counts).sum(1, keepdim=True)], 1)  # df/dweights
    error_probability = torch.sigmoid(-margins)
    hessian = torch.einsum("sinr,sjnr,snr->srij", jacobian, jacobian, error_probability * (1 - error_probability))
    hessian[..., 2, :2] -= torch.einsum("sinr,snr->sri", active_counts, samples.labels * error_probability)
    max_eigenvalue = torch.linalg.eigvalsh(hessian.nan_to_num(0, 0, 0), UPLO="L")[..., -1] / margins.shape[1]
    return max_eigenvalue.where(hessian.isfinite().all((2, 3)), math.nan)


def compute_single_neuron_loss(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.hypot(1, x * y)


def run_single_neuron_descent(x0: ArrayLike, y0: ArrayLike, step_size: ArrayLike, steps: int) -> np.ndarray:
    """Returns x and y as (2, step, ...), where `x0`, `y0` and `step_size` broadcast to the trailing axes."""
    x, y, step_sizes = np.broadcast_arrays(x0, y0, step_size)
    trajectory = [(x, y)]
    for _ in range(steps):
        scaled_slope = step_sizes * x * y / compute_single_neuron_loss(x, y)
        x, y = x - scaled_slope * y, y - scaled_slope * x
        trajectory.append((x, y))
    return np.array(trajectory).swapaxes(0, 1)


def predict_final_sharpness(x0: float, y0: float, step_size: ArrayLike) -> np.ndarray:
    """Returns y0^2 - x0^2, which gradient flow conserves, capped at the stability limit 2 / `step_size`."""
    return np.minimum(y0**2 - x0**2, np.divide(2, step_size))


def _train_at_step_sizes(
    rng: BatchedRNG, dimension: int, ratios: Sequence[float], sample_count: int, signal: float, time: float
) -> Tables:
    """Trains the network at each step size, and returns the tables "runs" and "paths"."""
    train_samples, test_samples = (
        PresortedSamples.from_tensors(*sample_sparse_coding_data(rng, dimension, count, signal))
        for count in (sample_count, TEST_SAMPLE_COUNT)
    )
    initial_weights = sample_initial_weights(rng, dimension)
    step_sizes = compute_critical_step_size(dimension) * initial_weights.new_tensor(ratios)
    trajectory = train_threshold_network(train_samples, initial_weights, step_sizes, time)
    mean_bias = simulate_mean_model_bias(dimension * initial_weights.sum(1), step_sizes, dimension, len(trajectory) - 1)

    run_tables = []
    for eval_time in (SETTLING_TIME, time):
        steps, run_indices = (eval_time / step_sizes).round().long(), torch.arange(len(ratios))
        weights = trajectory[steps, :, :, run_indices].permute(1, 2, 0)
        margins = test_samples.compute_margins_and_relu_sums(weights)[0]
        run_tables.append(
            build_grid_table(
                {"time": [eval_time], "seed": rng.seeds, "ratio": ratios},
                step_size=step_sizes,
                steps=steps,
                bias=weights[:, 2],
                mean_model_bias=mean_bias[steps, :, run_indices].T,
                predicted_bias=predict_final_bias(ratios),
                sharpness=compute_sharpness(train_samples, weights),
                train_loss=torch.nn.functional.softplus(-train_samples.compute_margins_and_relu_sums(weights)[0]).mean(
                    1
                ),
                accuracy=((margins.sign() + 1) / 2).where(margins.isfinite(), math.nan).mean(1),
            )
        )
    logged_steps = np.unique(np.geomspace(1, len(trajectory) - 1, 80).round().astype(int))
    trajectory_table = build_grid_table(
        {"step": logged_steps, "seed": rng.seeds, "ratio": ratios},
        step_size=step_sizes,
        bias=trajectory[logged_steps, :, 2],
        mean_model_bias=mean_bias[logged_steps],
        sharpness=torch.stack([compute_sharpness(train_samples, weights) for weights in trajectory[logged_steps]]),
    )
    return {"runs": pd.concat(run_tables), "paths": trajectory_table.dropna(subset="bias")}


def _sweep_single_neuron_step_sizes() -> Tables:
    """Returns the single-neuron model's final sharpness by step size, and its trajectories at two step sizes."""
    x0, y0, plotted_step_sizes = 6.0, 8.0, [0.01, 0.15]
    step_sizes = np.linspace(0.005, 0.2, 40)
    _, y = run_single_neuron_descent(x0, y0, step_sizes, 20_000)[:, -1]
    sharpness_table = build_grid_table(
        {"step_size": step_sizes}, sharpness=y**2, predicted=predict_final_sharpness(x0, y0, step_sizes)
    )
    x, y = run_single_neuron_descent(x0, y0, plotted_step_sizes, 300)
    trajectory_table = build_grid_table({"step": range(len(x)), "step_size": plotted_step_sizes}, x=x, y=y)
    return {"single_neuron": sharpness_table, "single_neuron_paths": trajectory_table}


def _fit_transition_step_size_ratio(runs: pd.DataFrame) -> float:
    """Estimates the ratio at which one seed's bias starts to fall, by shifting the theory curve along both axes.

    Returns NaN unless there are runs on both sides of the transition and the fit explains 90% of the variance.
    """
    ratios, bias = runs["ratio"].to_numpy(), runs["bias"].to_numpy()
    if len(ratios) < 4:
        return math.nan
    candidates = np.geomspace(ratios.min(), ratios.max(), 1000)
    residual_variances = (bias - predict_final_bias(ratios / candidates[:, None])).var(1)
    index = residual_variances.argmin()
    return float(candidates[index]) if index > 0 and residual_variances[index] < bias.var() / 10 else math.nan
