"""`toy sgd`: SGD on a Gaussian mixture, against dynamical mean-field theory (Mignacco et al., arXiv 2006.06098).

    x = c (1, ..., 1) / sqrt(d) + N(0, noise I),     r = w . x / sqrt(d),     alpha = n / d
    w <- w - step (ridge w + sum over the batch of dloss/dr x / sqrt(d)),     loss = log(1 + exp(-y phi(r)))

Two clusters: c = y = +-1 and phi(r) = r. Three: y = -1 at c = 0, y = +1 at c = +-1, and phi(r) = r^2 - L^2.
The order parameters are m = mean(w), the alignment with the clusters, and q = mean(w^2).

At infinite d, the theory follows one sample's field h and one weight v in a thermal bath of all the others. With the
sample's batch membership s, a = c + sqrt(noise) N(0, 1) and r = sqrt(noise) h + m a:

    h <- h - step (ridge h + sum_u K(t,u) h_u - xi_t + g_t),     g_t = sqrt(noise) s_t loss'(r_t)
    v <- v - step (ridge v + sum_u K(t,u) v_u - xi_t),           q = m^2 + E[v^2]
    m <- m - step (ridge m + alpha E[s a loss'])

The bath is self-consistent: xi is Gaussian with covariance alpha E[g_t g_u], and K(t,u) is alpha times the mean
response of g_t to a shift of h inside g_u. Row t of both depends only on earlier steps, so one pass solves them.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cutaway.analyses.toy.report.sgd import format_sgd_summary
from cutaway.analyses.toy.simulation import BatchedRNG, Tables, build_grid_table, run_stages_and_merge_tables
from cutaway.backends.memory import require_memory
from cutaway.errors import raise_unless
from cutaway.report.measures import aggregate_groups_propagating_nan
from cutaway.report.result import Result
from cutaway.runtime.context import RunContext

DECISION_BOUNDARY = 0.7  # L
INITIAL_VARIANCE = 0.01  # of the weights around the initial m
DEFAULT_PERSISTENCE = {2: 1 / 0.6, 3: 1.0}  # by cluster count


@dataclass(frozen=True)
class GaussianMixture:
    """A classification problem. Its fields become columns of the "mixtures" table."""

    clusters: int
    alpha: float
    noise: float
    ridge: float
    start: float  # the initial m; with three clusters, 0 is a fixed point

    def assign_clusters(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each sample's cluster center c and label y, from one uniform random number per sample."""
        sign = torch.where(uniform < 0.5, -1, 1).to(uniform)
        if self.clusters == 2:
            return sign, sign
        is_outer = (uniform - 0.5).abs() > 0.25
        return sign * is_outer, torch.where(is_outer, 1, -1).to(uniform)

    def compute_loss_derivatives(self, y: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
        """Computes the first and second derivatives of the loss with respect to r."""
        phi, dphi, ddphi = (r, 1, 0) if self.clusters == 2 else (r**2 - DECISION_BOUNDARY**2, 2 * r, 2)
        error_probability = torch.sigmoid(-y * phi)
        return -y * error_probability * dphi, error_probability * ((1 - error_probability) * dphi**2 - y * ddphi)

    def compute_test_error(self, m: Tensor, q: Tensor) -> Tensor:
        """Computes the generalization error of weights with order parameters `m` and `q`."""
        scale = (2 * self.noise * q).sqrt()
        if self.clusters == 2:
            return torch.erfc(m / scale) / 2
        return (
            torch.erfc(DECISION_BOUNDARY / scale) / 2
            + (torch.erf((DECISION_BOUNDARY - m) / scale) + torch.erf((DECISION_BOUNDARY + m) / scale)) / 4
        )


@dataclass(frozen=True)
class MinibatchSampler:
    """Lets each sample join and leave the batch independently, as a two-state Markov chain."""

    fraction: float  # of the samples that are in the batch; 1 is full-batch descent
    join_probability: float  # per step: step size / tau in persistent SGD, and `fraction` in ordinary SGD

    def sample_minibatch_mask(self, previous_mask: Tensor | None, uniform: Tensor) -> Tensor:
        """Returns the mask of the samples in the next batch. `previous_mask` is None at the first step."""
        if previous_mask is None:
            return uniform < self.fraction
        leave_probability = self.join_probability * (1 - self.fraction) / self.fraction
        return torch.where(previous_mask, uniform >= leave_probability, uniform < self.join_probability)


DEFAULT_MIXTURES = {
    2: GaussianMixture(2, alpha=2, noise=0.5, ridge=0, start=0),
    3: GaussianMixture(3, alpha=3, noise=0.05, ridge=0.1, start=0.1),
}


def run_sgd_toy(
    context: RunContext,
    device: torch.device,
    *,
    seeds: Sequence[int] = (0, 1, 2),
    dimension: int = 2000,
    clusters: Sequence[int] = (2, 3),
    alpha: float | None = None,
    noise: float | None = None,
    ridge: float | None = None,
    fraction: float = 0.3,
    persistence: float | None = None,
    step_size: float = 0.2,
    steps: int = 80,
    paths: int = 20_000,
) -> Result:
    """Compares SGD with mean-field theory at every step. `ToyOptions` documents the keyword-only parameters."""
    raise_unless(set(clusters) <= set(DEFAULT_MIXTURES), f"`clusters` must be 2, 3 or both, got {list(clusters)}.")
    raise_unless(fraction <= 1, f"`fraction` must be at most 1, got {fraction}.")
    raise_unless(
        paths > steps, f"`paths` must exceed `steps`, which is {steps}, to estimate the noise covariance, got {paths}."
    )
    require_memory(8 * steps * (7 * paths + 2 * steps), "Mean-field theory", "Lower `paths` or `steps`.")
    overrides: dict[str, Any] = {
        key: value for key, value in {"alpha": alpha, "noise": noise, "ridge": ridge}.items() if value is not None
    }
    stages, mixture_rows = {}, []
    for cluster_count in clusters:
        mixture = replace(DEFAULT_MIXTURES[cluster_count], **overrides)
        persistence_time = persistence or DEFAULT_PERSISTENCE[cluster_count]
        min_persistence = step_size * max(1, (1 - fraction) / fraction)
        raise_unless(
            persistence_time >= min_persistence * (1 - 1e-9),
            f"With `step_size={step_size:g}` and `fraction={fraction:g}`, a sample would have to join or leave the "
            f"batch more than once per step. Set `persistence` to at least "
            f"{math.ceil(min_persistence * 1000) / 1000:g}.",
        )
        required_bytes = 8 * len(seeds) * math.ceil(mixture.alpha * dimension) * dimension
        hint = "Lower `dimension` or `alpha`, or pass fewer `seeds`."
        require_memory(required_bytes, f"A simulation at dimension {dimension:,}", hint, device)
        samplers = {
            "full batch": MinibatchSampler(1, 1),
            "SGD": MinibatchSampler(fraction, fraction),
            "persistent SGD": MinibatchSampler(fraction, step_size / persistence_time),
        }
        rng = BatchedRNG(seeds, device)
        stages[f"simulation, {cluster_count} clusters"] = partial(
            _build_simulation_tables, mixture, samplers, rng, dimension, step_size, steps
        )
        stages[f"theory, {cluster_count} clusters"] = partial(
            _build_mean_field_tables, mixture, samplers, step_size, steps, paths, seeds[0]
        )
        mixture_rows.append(asdict(mixture) | {"persistence": persistence_time})
    tables = run_stages_and_merge_tables(context, "sgd", stages)
    tables |= {"agreement": _build_simulation_vs_theory_table(tables), "mixtures": pd.DataFrame(mixture_rows)}
    has_diverged = any(tables[name]["q"].isna().any() for name in ("simulation", "mean_field"))
    notes = ["Some runs diverged, so their later steps are missing. Lower `step_size`."] if has_diverged else []
    return Result(format_sgd_summary(tables["agreement"], dimension), tables, notes=notes)


def simulate_mixture_sgd(
    mixture: GaussianMixture,
    samplers: Sequence[MinibatchSampler],
    rng: BatchedRNG,
    dimension: int,
    step_size: float,
    steps: int,
) -> Tensor:
    """Returns m and q as (2, step, seed, run), with one run for each of `samplers`."""
    sample_count = max(1, round(mixture.alpha * dimension))
    center, y = mixture.assign_clusters(rng.sample_uniform(1, sample_count))
    x = rng.sample_normal(sample_count, dimension)
    x.mul_(math.sqrt(mixture.noise / dimension)).add_(center.mT / dimension)
    w = (mixture.start + math.sqrt(INITIAL_VARIANCE) * rng.sample_normal(1, dimension)).expand(-1, len(samplers), -1)
    previous_masks: Sequence[Tensor | None] = [None] * len(samplers)
    trajectory = []
    for _ in range(steps + 1):
        trajectory.append(torch.stack([w.mean(-1), w.square().mean(-1)]))
        uniform = rng.sample_uniform(1, sample_count)
        previous_masks = masks = [
            sampler.sample_minibatch_mask(mask, uniform) for sampler, mask in zip(samplers, previous_masks, strict=True)
        ]
        slopes, _ = mixture.compute_loss_derivatives(y, w @ x.mT)
        w = w - step_size * (mixture.ridge * w + (torch.cat(masks, 1) * slopes) @ x)
    return torch.stack(trajectory, 1)


def solve_mixture_mean_field(
    mixture: GaussianMixture, sampler: MinibatchSampler, step_size: float, steps: int, path_count: int, seed: int = 0
) -> Tensor:
    """Returns m and q as (2, step). Each expectation is a mean over `path_count` Monte Carlo trajectories."""
    rng, noise_std = BatchedRNG([seed]), math.sqrt(mixture.noise)
    center, y = mixture.assign_clusters((torch.arange(path_count, dtype=torch.float64) + 0.5) / path_count)
    a = center + noise_std * rng.sample_normal(path_count)[0]
    h, v, g, dg_dh, white_noise = torch.zeros(5, steps + 1, path_count, dtype=torch.float64)
    h[0], v[0] = math.sqrt(INITIAL_VARIANCE) * rng.sample_normal(2, path_count)[0]
    kernel, cholesky = torch.zeros(2, steps, steps, dtype=torch.float64)
    m = torch.full((steps + 1,), float(mixture.start), dtype=torch.float64)
    decay, mask = 1 - step_size * mixture.ridge, None
    for t in range(steps):
        past = slice(t + 1)
        mask = sampler.sample_minibatch_mask(mask, rng.sample_uniform(path_count)[0])
        slope, curvature = mixture.compute_loss_derivatives(y, noise_std * h[t] + m[t] * a)
        g[t], dg_dh[t] = noise_std * mask * slope, mixture.noise * mask * curvature
        kernel[t, past] = mixture.alpha * _compute_response_function(dg_dh[past], kernel, step_size, decay)
        _extend_cholesky(cholesky[past, past], mixture.alpha * (g[past] @ g[t]) / path_count)
        white_noise[t] = rng.sample_normal(path_count)[0]
        xi = cholesky[t, past] @ white_noise[past]
        h[t + 1] = decay * h[t] - step_size * (kernel[t, past] @ h[past] - xi + g[t])
        v[t + 1] = decay * v[t] - step_size * (kernel[t, past] @ v[past] - xi)
        m[t + 1] = decay * m[t] - step_size * mixture.alpha * (mask * a * slope).mean()
    return torch.stack([m, m**2 + v.square().mean(1)])


def _compute_response_function(dg_dh: Tensor, kernel: Tensor, step_size: float, decay: float) -> Tensor:
    """Computes the mean response of the latest g to each earlier step u. Row u of `dg_dh` is dg_u / dh_u.

    Reverse-mode differentiation stores one number per trajectory and step; forward mode would store steps^2.
    """
    t = len(dg_dh) - 1
    adjoint = dg_dh.clone()  # row u becomes dg_t / dh_u
    responses = dg_dh.mean(1)
    for u in reversed(range(t)):
        g_term = -step_size * dg_dh[u] * adjoint[u + 1]
        responses[u] = g_term.mean()
        adjoint[u] = decay * adjoint[u + 1] + g_term - (step_size * kernel[u:t, u]) @ adjoint[u + 1 :]
    return responses


def _extend_cholesky(factor: Tensor, covariance: Tensor) -> None:
    """Fills the last row of the Cholesky `factor` in place. `covariance` is the last row of the covariance matrix."""
    factor[-1, :-1] = torch.linalg.solve_triangular(factor[:-1, :-1], covariance[:-1, None], upper=False)[:, 0]
    factor[-1, -1] = ((covariance[-1] - factor[-1, :-1].square().sum()).clamp(min=0) + 1e-10).sqrt()


def _build_simulation_tables(
    mixture: GaussianMixture,
    samplers: dict[str, MinibatchSampler],
    rng: BatchedRNG,
    dimension: int,
    step_size: float,
    steps: int,
) -> Tables:
    trajectory = simulate_mixture_sgd(mixture, list(samplers.values()), rng, dimension, step_size, steps)
    return {
        "simulation": _build_trajectory_table(mixture, trajectory, step_size, seed=rng.seeds, method=list(samplers))
    }


def _build_mean_field_tables(
    mixture: GaussianMixture,
    samplers: dict[str, MinibatchSampler],
    step_size: float,
    steps: int,
    path_count: int,
    seed: int,
) -> Tables:
    solutions = [
        solve_mixture_mean_field(mixture, sampler, step_size, steps, path_count, seed) for sampler in samplers.values()
    ]
    return {
        "mean_field": _build_trajectory_table(mixture, torch.stack(solutions, -1), step_size, method=list(samplers))
    }


def _build_trajectory_table(
    mixture: GaussianMixture, trajectory: torch.Tensor, step_size: float, **axes: Sequence[object]
) -> pd.DataFrame:
    """Tabulates m, q and the test error from a `trajectory` of shape (2, step, *axes). Diverged steps become NaN."""
    m, q = trajectory.where(trajectory.isfinite().all(0), math.nan)
    table = build_grid_table(
        {"clusters": [mixture.clusters], "step": np.arange(len(m)), **axes},
        m=m,
        q=q,
        error=mixture.compute_test_error(m, q),
    )
    return table.assign(time=table["step"] * step_size)


def _build_simulation_vs_theory_table(tables: Tables) -> pd.DataFrame:
    """Tabulates, by mixture and method, the simulated and predicted final test errors and their largest gaps."""
    keys, metrics = ["clusters", "method"], ["m", "q", "error"]
    simulated, predicted = (
        aggregate_groups_propagating_nan(tables[name].groupby([*keys, "step"], sort=False)[metrics], "mean")
        for name in ("simulation", "mean_field")
    )
    errors = pd.DataFrame({"error": simulated["error"], "predicted_error": predicted["error"]})
    gaps = aggregate_groups_propagating_nan((simulated - predicted).abs().groupby(keys, sort=False), "max")
    final_errors = errors.groupby(keys, sort=False).agg(lambda column: column.iloc[-1])
    return final_errors.join(gaps.add_prefix("largest_gap_in_")).reset_index()
