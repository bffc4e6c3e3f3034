"""`toy retrieval`: the sample complexity of phase retrieval, which recovers w* from y = |X w*|.

There are alpha = n / d samples per dimension, X has entries N(0, 1 / d), and |w*|^2 = d. Estimates have shape
(seed, run, d). Each run of a seed uses the first alpha * d of the same samples, so one pass over X covers every alpha.

The Hessian at a random point w has a BBP transition. It is X^T diag(f) X, where f is the second derivative of the
loss with respect to h = X w; the spherical constraint only shifts its spectrum. With enough samples, its lowest
eigenvalue leaves the bulk, and that eigenvector aligns with w*. The theory requires f to be bounded below, so this
computation uses the normalized loss (h^2 - y^2)^2 / (0.01 + y^2).
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cutaway.analyses.toy.report.retrieval import (
    AMP_METHOD,
    DESCENT_METHOD,
    HESSIAN_METHOD,
    OVERPARAMETERIZED_METHOD,
    PUBLISHED_THRESHOLDS,
    format_retrieval_summary,
)
from cutaway.analyses.toy.simulation import (
    BatchedRNG,
    Tables,
    build_grid_table,
    project_to_sphere,
    run_stages_and_merge_tables,
)
from cutaway.backends.memory import require_memory
from cutaway.errors import raise_unless
from cutaway.report.result import Result
from cutaway.runtime.context import RunContext

RECOVERY_ERROR_THRESHOLD = 2 * (1 - 0.99**2)  # a lower error counts as recovery: a cosine of 0.99 with w*
CURVATURE_POLE = 4.0  # minus the infimum of f
DEFAULT_ALPHAS = {
    AMP_METHOD: (0.3, 0.5, 0.7, 0.9, 1.0, 1.1, 1.2, 1.3, 1.5, 2.0),
    DESCENT_METHOD: (1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0),
    OVERPARAMETERIZED_METHOD: (1.0, 1.5, 2.0, 2.5, 3.0, 4.0),
    HESSIAN_METHOD: (1.0, 2.0, 2.5, 3.0, 3.5, 4.0, 5.0, 6.0),
}


def run_retrieval_toy(
    context: RunContext,
    device: torch.device,
    *,
    seeds: Sequence[int] = tuple(range(12)),
    dimension: int = 500,
    alphas: Sequence[float] | None = None,
    descent_dimensions: Sequence[int] = (16, 64, 256),
    steps: int = 3000,
    width: int = 16,
    wide_steps: int = 50_000,
) -> Result:
    """Measures each method's recovery threshold in alpha. `ToyOptions` documents the keyword-only parameters."""
    min_dimension = min(dimension, width, *descent_dimensions)
    raise_unless(
        min_dimension >= 2, f"`dimension`, `descent_dimensions` and `width` must be at least 2, got {min_dimension}."
    )
    solvers: dict[str, Callable[[RetrievalInstance], Tensor]] = {
        AMP_METHOD: run_retrieval_amp,
        DESCENT_METHOD: partial(run_retrieval_descent, steps=steps),
        OVERPARAMETERIZED_METHOD: partial(run_overparameterized_descent, steps=wide_steps),
    }

    def simulate_method(method: str, d: int, unit_count: int) -> Tables:
        alpha_grid = alphas or DEFAULT_ALPHAS[method]
        instance = RetrievalInstance(BatchedRNG(seeds, device), d, alpha_grid, unit_count)
        if method == HESSIAN_METHOD:
            lowest, second_lowest, squared_cosine = compute_lowest_hessian_modes(instance)
            axes = {"dimension": [d], "seed": seeds, "alpha": alpha_grid}
            return {
                "hessian": build_grid_table(
                    axes, lowest=lowest, second_lowest=second_lowest, squared_cosine=squared_cosine
                )
            }
        student = solvers[method](instance)
        error = instance.compute_student_matrix_error(student)
        runs = build_grid_table(
            {"method": [method], "dimension": [d], "seed": seeds, "alpha": alpha_grid},
            squared_cosine=math.nan
            if method == OVERPARAMETERIZED_METHOD
            else instance.compute_teacher_cosine(student) ** 2,
            error=error,
            recovered=error < RECOVERY_ERROR_THRESHOLD,
        )
        return {"runs": runs}

    stage_specs = [(AMP_METHOD, dimension, 1), *((DESCENT_METHOD, d, 1) for d in descent_dimensions)]
    stage_specs += [(OVERPARAMETERIZED_METHOD, width, width), (HESSIAN_METHOD, dimension, 1)]
    for method, d, unit_count in stage_specs:
        alpha_grid = alphas or DEFAULT_ALPHAS[method]
        float_count = math.ceil(max(alpha_grid) * d) * (2 * d + 8 * len(alpha_grid) * unit_count) + 4 * d**2
        hint = "Lower that dimension or `alphas`, or pass fewer `seeds`."
        require_memory(4 * len(seeds) * float_count, f"{method} at dimension {d:,}", hint, device)
    tables = run_stages_and_merge_tables(
        context, "retrieval", {f"{spec[0]}, d = {spec[1]}": partial(simulate_method, *spec) for spec in stage_specs}
    )
    tables |= _build_theory_tables(
        max(alphas or DEFAULT_ALPHAS[AMP_METHOD]), max(alphas or DEFAULT_ALPHAS[HESSIAN_METHOD])
    )
    run_groups = tables["runs"].groupby(["method", "dimension", "alpha"], sort=False)
    tables["success"] = run_groups["recovered"].agg(success="mean", seeds="size").reset_index()
    tables["thresholds"] = _build_threshold_table(tables["success"])
    diverged_count = tables["runs"]["error"].isna().sum()
    notes = (
        [f"{diverged_count} runs diverged. Their error is missing, and they count as failures."]
        if diverged_count
        else []
    )
    return Result(format_retrieval_summary(tables["thresholds"]), tables, notes=notes)


class RetrievalInstance:
    """A teacher w*, random initial weights and the samples, for each seed."""

    def __init__(self, rng: BatchedRNG, dimension: int, alphas: Sequence[float], width: int = 1) -> None:
        sample_counts = [max(1, round(alpha * dimension)) for alpha in alphas]
        self.dimension = dimension
        self.teacher = rng.sample_sphere(dimension)
        self.initial_weights = rng.sample_normal(width, dimension)
        self.x = rng.sample_normal(max(sample_counts), dimension).div_(math.sqrt(dimension))
        self.y = (self.teacher @ self.x.mT).abs()
        # (run, sample): 1 for the samples that a run uses.
        self.sample_mask = (torch.arange(max(sample_counts)) < torch.tensor(sample_counts)[:, None]).to(self.x)

    def compute_teacher_cosine(self, w: Tensor) -> Tensor:
        return (project_to_sphere(w) * self.teacher).mean(-1).abs()

    def compute_student_matrix_error(self, student: Tensor) -> Tensor:
        """Computes |A - w* w*^T|^2 for unit-norm w*. `student` holds matrices A, or vectors w with A = w w^T."""
        if student.ndim == 3:
            return (2 - 2 * self.compute_teacher_cosine(student) ** 2).clamp(min=0)
        return (student - (self.teacher.mT @ self.teacher)[:, None] / self.dimension).square().sum((2, 3))


def run_retrieval_amp(instance: RetrievalInstance, iterations: int = 400) -> Tensor:
    """Returns the estimates of generalized AMP, which converges only if g, A, w and V are all damped."""
    x, y, mask = instance.x, instance.y, instance.sample_mask
    w = 0.1 * instance.initial_weights.expand(-1, len(mask), -1)
    variance = torch.ones_like(w[..., :1])
    g, precision, w_damped = torch.zeros_like(y), torch.zeros_like(variance), w
    for iteration in range(iterations):
        update_weight = 0.5 if iteration else 1.0
        omega = w @ x.mT - variance * g
        sign = torch.tanh(y * omega / variance)  # the posterior mean of the unobserved sign
        g = g.lerp(mask * (y * sign - omega) / variance, update_weight)
        curvature = mask * (1 - y**2 * (1 - sign**2) / variance) / variance
        precision = precision.lerp(curvature.sum(-1, keepdim=True) / instance.dimension, update_weight)
        w_damped = w_damped.lerp(w, update_weight)
        # A run stops when it has converged, or when its estimate has collapsed to 0.
        is_active = (variance >= 1e-6) & (w.square().mean(-1, keepdim=True) >= 1e-12)
        if not is_active.any():
            break
        w = torch.where(is_active, (g @ x + precision * w_damped) / (1 + precision), w)
        variance = torch.where(is_active, variance.lerp(1 / (1 + precision), update_weight), variance)
    return w


def run_retrieval_descent(instance: RetrievalInstance, steps: int = 3000, step_size: float = 0.006) -> Tensor:
    """Returns the estimates of gradient descent on the sphere, for the loss sum (h^2 - y^2)^2 / 2 with h = X w."""
    x, targets = instance.x, instance.y**2
    alphas = instance.sample_mask.sum(-1, keepdim=True) / instance.dimension
    # The curvature grows with alpha, so the loss is scaled down to keep the step size stable.
    sample_weights = instance.sample_mask * (10 / alphas).clamp(max=1)
    w = project_to_sphere(instance.initial_weights).expand(-1, len(sample_weights), -1)
    for _ in range(steps):
        h = w @ x.mT
        w = project_to_sphere(w.baddbmm(h.square().sub_(targets).mul_(h).mul_(sample_weights), x, alpha=-2 * step_size))
    return w


def run_overparameterized_descent(instance: RetrievalInstance, steps: int = 50_000, step_size: float = 0.02) -> Tensor:
    """Trains a student that predicts y^2 by x^T A x, and returns A = W^T W / width as (seed, run, d, d).

    Here the inputs have unit-variance entries and w* has unit norm, so a perfect student has A = w* w*^T.
    """
    (seed_count, width, dimension), run_count = instance.initial_weights.shape, len(instance.sample_mask)
    x, targets = instance.x * math.sqrt(dimension), instance.y**2
    x_transposed, sample_weights = x.mT.contiguous(), instance.sample_mask / instance.sample_mask.sum(-1, keepdim=True)
    w = instance.initial_weights.repeat(1, run_count, 1) / math.sqrt(dimension)  # (seed, run * width, d)
    for _ in range(steps):
        h = (w @ x_transposed).view(seed_count, run_count, width, -1)
        residual = h.square().mean(2).sub_(targets).mul_(sample_weights)
        w.baddbmm_(h.mul_(residual[:, :, None]).flatten(1, 2), x, alpha=-step_size)
    w = w.view(seed_count, run_count, width, dimension)
    return w.mT @ w / width


@cache
def compute_state_evolution_fixed_points() -> tuple[np.ndarray, np.ndarray]:
    """Returns overlaps q, and for each the alpha at which it is a fixed point of AMP's state evolution.

    With V = 1 - q, the map is q / V <- alpha E[g^2], and V E[g^2] = 1 - E[y^2 sech^2(y omega / V)] / V.
    """
    q = np.sin(np.linspace(0, np.pi / 2, 302)[1:-1, None, None]) ** 2
    grid = np.linspace(-8, 8, 129)
    omega_std = np.sqrt(q / (1 - q))  # of omega / sqrt(V)
    grid_scale = np.minimum(omega_std, 1)  # beyond a few units the sign is certain, and the integrand vanishes
    omega = grid_scale * grid[:, None]
    y = omega + grid
    density = np.exp(-((omega / omega_std) ** 2 + grid**2) / 2) * grid_scale / omega_std * (grid[1] - grid[0]) ** 2
    posterior_variance = (density * (y / np.cosh(y * omega)) ** 2).sum((1, 2)) / (2 * np.pi)
    return q.ravel(), q.ravel() / (1 - posterior_variance)


def compute_amp_thresholds() -> tuple[float, float]:
    """Returns AMP's thresholds in alpha for weak recovery (better than chance) and for exact recovery."""
    _, alphas = compute_state_evolution_fixed_points()
    return float(alphas[0]), float(alphas.max())


def solve_retrieval_state_evolution(alphas: ArrayLike) -> np.ndarray:
    """Returns AMP's squared cosine with w* at infinite d: the first fixed point above overlap 0."""
    q, fixed_point_alphas = compute_state_evolution_fixed_points()
    stable_branch = slice(fixed_point_alphas.argmax() + 1)
    return np.interp(np.asarray(alphas, float), fixed_point_alphas[stable_branch], q[stable_branch], left=0, right=1)


def compute_loss_curvature(h: Any, y: Any) -> Any:
    """Computes f, the second derivative of the normalized loss with respect to `h`."""
    return (12 * h**2 - 4 * y**2) / (0.01 + y**2)


def compute_lowest_hessian_modes(instance: RetrievalInstance) -> Tensor:
    """Returns (3, seed, run): the two lowest eigenvalues, and the lowest eigenvector's squared cosine with w*."""
    x = instance.x
    f = compute_loss_curvature(project_to_sphere(instance.initial_weights) @ x.mT, instance.y)
    modes = []
    for count in instance.sample_mask.sum(-1).long().tolist():
        eigenvalues, eigenvectors = torch.linalg.eigh(x[:, :count].mT * f[..., :count] @ x[:, :count])
        squared_cosine = instance.compute_teacher_cosine(eigenvectors.mT[:, :1])[:, 0] ** 2
        modes.append(torch.stack([eigenvalues[:, 0], eigenvalues[:, 1], squared_cosine]))
    return torch.stack(modes, -1)


def compute_bbp_threshold() -> float:
    """Computes the alpha above which there is an outlier eigenvalue: where it and the bulk edge have the same z."""
    z = _find_root(lambda z: np.diff(_compute_resolvent_moments(z)[2:0:-1])[0])
    return 1 / _compute_resolvent_moments(z)[1]


def predict_lowest_hessian_modes(alpha: float) -> tuple[float, float, float]:
    """Predicts the lowest eigenvalue, the lower edge of the bulk and the squared cosine with w*, at infinite d."""

    def compute_eigenvalue(z: float) -> float:
        return z * (alpha * _compute_resolvent_moments(z)[0] - 1)

    edge_z = _find_root(lambda z: alpha * _compute_resolvent_moments(z)[1] - 1)
    if alpha * _compute_resolvent_moments(edge_z)[2] <= 1:
        return compute_eigenvalue(edge_z), compute_eigenvalue(edge_z), 0.0
    outlier_z = _find_root(lambda z: alpha * _compute_resolvent_moments(z)[2] - 1, lower_bound=edge_z)
    _, second_moment, _, signal_moment = _compute_resolvent_moments(outlier_z)
    return (
        compute_eigenvalue(outlier_z),
        compute_eigenvalue(edge_z),
        (1 - alpha * second_moment) / (1 - alpha * (second_moment - signal_moment)),
    )


def find_half_success_alpha(alphas: np.ndarray, success: np.ndarray) -> float:
    """Returns the alpha at which an isotonic fit of `success` crosses 0.5, or NaN if `alphas` do not bracket it."""
    from scipy.optimize import isotonic_regression

    fitted = isotonic_regression(success).x
    if not fitted[0] < 0.5 <= fitted[-1]:
        return math.nan
    index = int(np.argmax(fitted >= 0.5))
    return float(np.interp(0.5, fitted[index - 1 : index + 1], alphas[index - 1 : index + 1]))


def _compute_resolvent_moments(z: float) -> list[float]:
    """Computes E[r], E[r^2], E[r (1 - y^2)] and E[r^2 y^2], for r = f / (z + f) and independent normal h and y."""
    h, y, weights = _build_quadrature_grid()
    f = compute_loss_curvature(h, y)
    r = f / (z + f)
    return [float((weights * term).sum()) for term in (r, r**2, r * (1 - y**2), r**2 * y**2)]


@cache
def _build_quadrature_grid() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the nodes in h and in y, and their weights. The nodes are densest near 0, where f changes fastest."""
    uniform_grid = (np.arange(150) + 0.5) / 25
    nodes = 0.04 * np.sinh(uniform_grid)
    weights = np.cosh(uniform_grid) * np.exp(-(nodes**2) / 2)
    return nodes[:, None], nodes, np.outer(weights, weights) / weights.sum() ** 2


def _find_root(function: Any, lower_bound: float = CURVATURE_POLE) -> float:
    from scipy.optimize import brentq

    return brentq(function, lower_bound, 1e9)


def _build_theory_tables(max_amp_alpha: float, max_hessian_alpha: float) -> Tables:
    exact_threshold = compute_amp_thresholds()[1]
    amp_alphas = np.union1d(np.linspace(0, max(max_amp_alpha, 1.5), 200), [exact_threshold, exact_threshold + 1e-6])
    hessian_alphas = np.linspace(1, max(max_hessian_alpha, 4), 101)
    lowest, bulk_edge, squared_cosine = np.transpose([predict_lowest_hessian_modes(alpha) for alpha in hessian_alphas])
    return {
        "state_evolution": build_grid_table(
            {"alpha": amp_alphas}, squared_cosine=solve_retrieval_state_evolution(amp_alphas)
        ),
        "hessian_theory": build_grid_table(
            {"alpha": hessian_alphas}, lowest=lowest, bulk_edge=bulk_edge, squared_cosine=squared_cosine
        ),
    }


def _build_threshold_table(success: pd.DataFrame) -> pd.DataFrame:
    """Tabulates the computed, simulated and quoted thresholds. The dimension is missing where it is infinite."""
    weak_threshold, exact_threshold = compute_amp_thresholds()
    computed_thresholds = {
        "AMP beats a guess": weak_threshold,
        AMP_METHOD: exact_threshold,
        HESSIAN_METHOD: compute_bbp_threshold(),
    }
    rows = [(method, "computed", math.inf, alpha) for method, alpha in computed_thresholds.items()]
    rows += [
        (method, "simulated", d, find_half_success_alpha(curve["alpha"].to_numpy(), curve["success"].to_numpy()))
        for (method, d), curve in success.groupby(["method", "dimension"], sort=False)
    ]
    rows += [(method, "quoted", math.inf, alpha) for method, alpha in PUBLISHED_THRESHOLDS.items()]
    table = pd.DataFrame(rows, columns=["method", "source", "dimension", "alpha"])
    return table.assign(dimension=table["dimension"].replace(math.inf, math.nan).astype("Int64"))
