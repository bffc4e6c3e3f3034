"""Static and dynamical theory of the spiked matrix-tensor model at infinite N (Sarao Mannelli et al.).

A signal x* on the sphere |x|^2 = N is observed twice: through a matrix x* x* with noise of variance D2, and through
a tensor of order p with noise of variance Dp. With the overlap m = x . x* / N, every result follows from

    Q(u) = u^2 / (2 D2) + u^p / (p Dp).

`snr` is 1 / D2 throughout, and every threshold is a value of `snr`.

Langevin dynamics and gradient flow obey mean-field equations. With the correlation C, the response R and
K(t,u) = R(t,u) Q''(C(t,u)), for t > s and integrals over u:

    dC(t,s)/dt = -mu C(t,s) + Q'(m(t)) m(s) + int K(t,u) C(u,s) + int Q'(C(t,u)) R(s,u)
    dR(t,s)/dt = -mu R(t,s) + int K(t,u) R(u,s)
    dm/dt      = -mu m + Q'(m) + int K(t,u) m(u)

where the Lagrange multiplier mu enforces C(t,t) = 1.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

TEMPERATURES = {"Langevin": 1.0, "gradient flow": 0.0}
OVERLAP_GRID = np.linspace(0, 1, 20001)[1:-1]


@dataclass(frozen=True)
class SpikedModel:
    """The model's parameters, with Q and its first two derivatives. An array `snr` represents a grid of models."""

    snr: Any
    tensor_noise: float
    order: int = 3

    def compute_q(self, u: Any) -> Any:
        return self.snr * u**2 / 2 + u**self.order / (self.order * self.tensor_noise)

    def compute_dq(self, u: Any) -> Any:
        return self.snr * u + u ** (self.order - 1) / self.tensor_noise

    def compute_ddq(self, u: Any) -> Any:
        return self.snr + (self.order - 1) * u ** (self.order - 2) / self.tensor_noise


def solve_spiked_state_evolution(
    model: SpikedModel, *, bayes: bool = True, initial_overlap: float = 1e-6, iterations: int = 5000
) -> Any:
    """Returns AMP's overlap at infinite N: for the posterior mean if `bayes`, otherwise for maximum likelihood."""
    m = initial_overlap
    for _ in range(iterations):
        field = model.compute_dq(m)
        m = field / (1 + field) if bayes else field / np.sqrt(model.compute_dq(1) + field**2)
    return m


def compute_bayes_optimal_overlap(model: SpikedModel) -> float:
    """Computes the overlap of the Bayes-optimal estimator, at any cost: the maximizer of the free entropy."""
    entropy = np.log1p(-OVERLAP_GRID) + OVERLAP_GRID + model.compute_q(OVERLAP_GRID)
    return float(OVERLAP_GRID[entropy.argmax()]) if entropy.max() > 0 else 0.0


def classify_phase(model: SpikedModel) -> str:
    return "easy" if model.snr > 1 else "hard" if compute_bayes_optimal_overlap(model) > 0 else "impossible"


def compute_information_threshold(tensor_noise: float, order: int = 3) -> float:
    """Computes the lowest snr at which the free entropy is positive at any overlap."""
    tensor_entropy = (
        np.log1p(-OVERLAP_GRID) + OVERLAP_GRID + SpikedModel(0, tensor_noise, order).compute_q(OVERLAP_GRID)
    )
    return float(np.clip((-2 * tensor_entropy / OVERLAP_GRID**2).min(), 0, 1))


def compute_likelihood_amp_threshold(tensor_noise: float) -> float:
    return 0.5 + math.sqrt(0.25 + 1 / tensor_noise)


def compute_descent_threshold(tensor_noise: float, temperature: float, order: int = 3) -> float:
    """Computes the snr at which the threshold states become unstable toward the signal.

    It is the largest root of snr^2 = snr + (p - 1) (1 - T / snr)^(p - 2) / Dp, with T = 0 for gradient flow and
    T = 1 for Langevin dynamics.
    """
    snr = np.polynomial.Polynomial([0, 1])
    polynomial = snr ** (order - 1) * (snr - 1) - (order - 1) * (snr - temperature) ** (order - 2) / tensor_noise
    return max([1.0, *(float(root.real) for root in polynomial.roots().astype(complex) if abs(root.imag) < 1e-9)])


def compute_threshold_energy(model: SpikedModel, temperature: float) -> float:
    """Computes the energy per spin of the marginal states in which descent stalls, or NaN if there are none."""
    if temperature == 0:
        return -(
            model.compute_dq(1) + model.compute_q(1) * (model.compute_ddq(1) / model.compute_dq(1) - 1)
        ) / math.sqrt(model.compute_ddq(1))
    glassy_overlaps = OVERLAP_GRID[model.compute_ddq(OVERLAP_GRID) * (1 - OVERLAP_GRID) ** 2 >= temperature**2]
    if not glassy_overlaps.size:
        return math.nan
    q = float(glassy_overlaps[-1])
    return (
        -(
            model.compute_q(1)
            - model.compute_q(q)
            + model.compute_q(q) * (1 - q) * (model.compute_ddq(q) / model.compute_dq(q) - 1 / q)
        )
        / temperature
    )


def compute_kac_rice_complexity(model: SpikedModel, overlaps: np.ndarray) -> np.ndarray:
    """Computes log E[number of minima] / N at each of `overlaps`, by the Kac-Rice formula."""
    a, b, m = model.compute_dq(1), model.compute_ddq(1), overlaps[:, None]
    # t is the shift of the Hessian's semicircle spectrum, in units in which a minimum requires t >= 2.
    t = 2 + np.linspace(0, 1, 2000) ** 2 * (2 + (a + b) / math.sqrt(b))
    volume = np.log(b * (1 - m**2) / a) / 2 - model.compute_dq(m) ** 2 * (1 - m**2) / (2 * a)
    energy = -((t * math.sqrt(b) - m * model.compute_dq(m)) ** 2) / (2 * (a + b))
    determinant = t**2 / 4 - _integrate_semicircle_tail(t) / 2
    # The signal creates an outlier eigenvalue at v. Where v > t, a minimum requires a large deviation that cancels it.
    theta = np.maximum(model.compute_ddq(m) * (1 - m**2) / math.sqrt(b), 1)
    v = np.maximum(theta + 1 / theta, t)
    large_deviation_rate = (
        (_integrate_semicircle_tail(t) - _integrate_semicircle_tail(v)) / 4 - theta * (t - v) / 2 + (t**2 - v**2) / 8
    )
    return (volume + energy + determinant - large_deviation_rate).max(1)


def compute_trivialization_threshold(tensor_noise: float, order: int = 3) -> float:
    """Computes the snr above which no minima remain at overlap 0."""
    from scipy.optimize import brentq

    def compute_equator_complexity(snr: float) -> float:
        return compute_kac_rice_complexity(SpikedModel(snr, tensor_noise, order), np.zeros(1))[0]

    lower_bound = compute_descent_threshold(tensor_noise, 0, order)
    return brentq(compute_equator_complexity, lower_bound, 10 * lower_bound, xtol=1e-6)


def _integrate_semicircle_tail(t: np.ndarray) -> np.ndarray:
    """Integrates sqrt(y^2 - 4) from 2 to t."""
    return t * np.sqrt(t**2 - 4) / 2 - 2 * np.arccosh(t / 2)


def solve_spiked_mean_field(
    model: SpikedModel, temperature: float, initial_overlap: float, step_size: float, steps: int
) -> np.ndarray:
    """Returns the overlap and the energy per spin as (2, step), by Euler's method. The cost is cubic in `steps`."""
    correlation, response = np.eye(steps + 2), np.eye(steps + 2, k=-1)
    overlap, energy = np.full(steps + 2, float(initial_overlap)), np.empty(steps + 1)
    for t in range(steps + 1):
        past = slice(t + 1)
        c, r, m = correlation[past, past], response[past, past], overlap[past]
        memory_kernel = step_size * r[t] * model.compute_ddq(c[t])
        response_term = step_size * r @ model.compute_dq(c[t])
        force = model.compute_dq(m[t]) * m + memory_kernel @ c + response_term
        decay = 1 - step_size * (temperature + force[t])
        energy[t] = -model.compute_q(m[t]) - response_term[t]
        correlation[t + 1, past] = correlation[past, t + 1] = decay * c[t] + step_size * force
        response[t + 1, :t] = (decay * r[t] + step_size * memory_kernel @ r)[:t]
        overlap[t + 1] = decay * m[t] + step_size * (model.compute_dq(m[t]) + memory_kernel @ m)
    return np.stack([overlap[:-1], energy])


def compute_overlap_growth_rate(model: SpikedModel, temperature: float, step_size: float, steps: int) -> float:
    """Computes the asymptotic exponential growth rate of a tiny overlap: 0 below the threshold, positive above it.

    Growth alone does not locate the threshold, because below it the overlap still grows as a power of t.
    """
    overlap, _ = solve_spiked_mean_field(model, temperature, 1e-100, step_size, steps)
    return extrapolate_limit(np.diff(np.log(overlap)) / step_size)


def extrapolate_limit(series: np.ndarray) -> float:
    """Extrapolates the limit of a constant plus a decaying power of t, or returns NaN if `series` is not converging.

    It applies Aitken's method to the values at 1/4, 1/2 and the end of `series`.
    """
    early, middle, late = series[(len(series) - 1) // np.array([4, 2, 1])]
    early_change, late_change = middle - early, late - middle
    if 0 < early_change * late_change < early_change**2:
        return float(late + late_change**2 / (early_change - late_change))
    return float(late if abs(late_change) < 1e-3 else np.nan)
