"""`toy spiked`: simulates AMP, Langevin dynamics and gradient flow in the spiked matrix-tensor model at finite N.

For k = 2 and k = p, with c = sqrt((k - 1)!) / N^((k - 1) / 2) and sums over i1 < ... < ik:

    T = c x*_i1 ... x*_ik + N(0, Dk)          H = - sum_k (c / Dk) sum T x_i1 ... x_ik

States have shape (seed, run, N). All runs of one seed use the same noise, scaled to each run's variance, so they need
only one pass over the tensor. `spiked_theory` holds the predictions for infinite N.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.analyses.toy.report.spiked import format_spiked_summary
from cutaway.analyses.toy.simulation import (
    BatchedRNG,
    Tables,
    build_grid_table,
    project_to_sphere,
    run_stages_and_merge_tables,
)
from cutaway.analyses.toy.spiked_theory import (
    TEMPERATURES,
    SpikedModel,
    compute_bayes_optimal_overlap,
    compute_descent_threshold,
    compute_information_threshold,
    compute_kac_rice_complexity,
    compute_likelihood_amp_threshold,
    compute_overlap_growth_rate,
    compute_threshold_energy,
    compute_trivialization_threshold,
    extrapolate_limit,
    solve_spiked_mean_field,
    solve_spiked_state_evolution,
)
from cutaway.backends.kernels import enable_onednn_linear
from cutaway.backends.memory import require_memory
from cutaway.errors import raise_unless
from cutaway.report.result import Result
from cutaway.runtime.context import RunContext

INITIAL_OVERLAPS = {"warm start": 0.3, "cold start": 0.001, "no signal": 0.0}
AMP_GRID_SIZE, AMP_ITERATIONS = 12, 80
MAX_TENSOR_ORDER = 8  # the thresholds are roots of a polynomial of this degree


def run_spiked_toy(
    context: RunContext,
    device: torch.device,
    *,
    seeds: Sequence[int] = (0, 1, 2, 3),
    dimension: int = 200,
    snr: float = 3.0,
    tensor_noise: float = 1.0,
    order: int = 3,
    steps: int = 1000,
    step_size: float | None = None,
) -> Result:
    """Compares each algorithm's signal recovery with theory. `ToyOptions` documents the keyword-only parameters."""
    raise_unless(3 <= order <= MAX_TENSOR_ORDER, f"`order` must be between 3 and {MAX_TENSOR_ORDER}, got {order}.")
    raise_unless(dimension > order, f"`dimension` must be above `order`, which is {order}, got {dimension}.")
    raise_unless(steps >= 8, f"`steps` must be at least 8, got {steps}.")
    model = SpikedModel(snr, tensor_noise, order)
    step_size, max_step_size = step_size or _compute_step_size(model, 0.1), _compute_step_size(model, 0.4)
    raise_unless(
        step_size <= max_step_size,
        f"`step_size` must be at most {max_step_size:.3g} for Euler's method to be accurate, got {step_size:g}.",
    )
    combination_count = math.comb(dimension, order - 1)
    required_bytes = combination_count * (
        4 * len(seeds) * (dimension + 2 * dimension // order + 4 * AMP_GRID_SIZE) + 64 * order
    )
    description = f"A tensor of order {order} and dimension {dimension:,}, for {len(seeds)} seeds,"
    require_memory(required_bytes, description, "Lower `dimension`, or pass fewer `seeds`.", device)
    require_memory(16 * steps**2, f"Mean-field theory over {steps:,} steps", "Lower `steps`.")

    stages = {
        "simulation": partial(_build_simulation_tables, BatchedRNG(seeds, device), dimension, model, step_size, steps)
    }
    stages |= {name: partial(_build_mean_field_tables, model, name, step_size, steps) for name in TEMPERATURES}
    tables = run_stages_and_merge_tables(
        context, "spiked", stages | {"statics": partial(_build_static_theory_tables, model)}
    )
    return Result(format_spiked_summary(tables, model, dimension), tables)


class ObservationChannel:
    """One symmetric noisy observation of `signal`: the matrix at order 2, and a tensor at higher orders."""

    def __init__(self, rng: BatchedRNG, signal: Tensor, order: int) -> None:
        dimension, device = signal.shape[-1], signal.device
        self.signal, self.order = signal, order
        self.scale = math.sqrt(math.factorial(order - 1) / dimension ** (order - 1))
        self.index_combinations = torch.tensor(
            list(combinations(range(dimension), order - 1)), device=device
        ).T.contiguous()
        # Row i holds the noise of the entries whose index set contains i. An entry's position in `entries` is the
        # rank of its index set in the combinatorial number system.
        entries = rng.sample_normal(math.comb(dimension, order))
        ranks = torch.tensor([[math.comb(i, k + 1) for i in range(dimension)] for k in range(order)], device=device)
        self.noise = entries.new_zeros(len(signal), dimension, self.index_combinations.shape[1])
        for i in range(dimension):
            is_distinct = (self.index_combinations != i).all(0)
            index_sets = F.pad(self.index_combinations[:, is_distinct], (0, 0, 0, 1), value=i).sort(0).values
            self.noise[:, i, is_distinct] = entries[:, ranks.gather(1, index_sets).sum(0)]

    def compute_force(self, x: Tensor, snr: Tensor | float, planted: Tensor | float) -> Tensor:
        """Computes -dH/dx of this channel, at noise variance 1 / `snr`."""
        flat_states = x.flatten(0, 1)
        products = flat_states.index_select(1, self.index_combinations[0])
        for indices in self.index_combinations[1:]:
            products *= flat_states.index_select(1, indices)
        with enable_onednn_linear():  # twice as fast as one batched product, and this dominates the run time
            noise_term = torch.stack(list(map(F.linear, self.noise, products.unflatten(0, x.shape[:2])))).mT
        # The signal term has rank one: a symmetric polynomial of x* x in all coordinates except i.
        signal_products, polynomial = self.signal * x, torch.ones_like(x)
        for degree in range(1, self.order):
            terms = signal_products * polynomial
            polynomial = terms.sum(-1, keepdim=True) / degree - terms
        signal_term = planted * snr * self.scale * self.signal * polynomial
        return self.scale * (signal_term + snr**0.5 * noise_term)


class SpikedInstance:
    """One signal and its two observations for each seed."""

    def __init__(self, rng: BatchedRNG, dimension: int, order: int = 3) -> None:
        self.rng, self.dimension = rng, dimension
        self.signal = rng.sample_sphere(dimension)
        self.matrix_channel = ObservationChannel(rng, self.signal, 2)
        self.tensor_channel = ObservationChannel(rng, self.signal, order)

    def compute_overlap(self, x: Tensor) -> Tensor:
        return (x * self.signal).mean(-1)

    def compute_force_and_energy(
        self, model: SpikedModel, x: Tensor, planted: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Computes -dH/dx and H / N. `model.snr` is (run, 1). Where `planted` is 0, the data are pure noise."""
        matrix_force = self.matrix_channel.compute_force(x, model.snr, planted)
        tensor_force = self.tensor_channel.compute_force(x, 1 / model.tensor_noise, planted)
        return matrix_force + tensor_force, -(x * (matrix_force / 2 + tensor_force / model.order)).mean(-1)

    def sample_initial_state(self, overlap: Tensor) -> Tensor:
        """Samples points on the sphere whose overlap with the signal is `overlap`, of shape (run, 1)."""
        x = self.rng.sample_sphere(self.dimension)
        orthogonal = project_to_sphere(x - self.compute_overlap(x)[..., None] * self.signal)
        return overlap * self.signal + (1 - overlap**2).sqrt() * orthogonal


def run_spiked_amp(instance: SpikedInstance, model: SpikedModel, iterations: int) -> Tensor:
    """Returns the overlap of AMP's posterior-mean estimate as (seed, run), from a small random initialization.

    The matrix does not distinguish x* from -x*, and a run that approaches -x* stays there. AMP therefore runs again
    from its negated estimate, and the estimate with the lower energy is used.
    """
    first_estimate = _iterate_amp(instance, model, 0.1 * instance.rng.sample_sphere(instance.dimension), iterations)
    second_estimate = _iterate_amp(instance, model, -first_estimate / 2, iterations)
    is_first_lower = (
        instance.compute_force_and_energy(model, first_estimate)[1]
        <= instance.compute_force_and_energy(model, second_estimate)[1]
    )
    return torch.where(
        is_first_lower, instance.compute_overlap(first_estimate), instance.compute_overlap(second_estimate)
    )


def _iterate_amp(instance: SpikedInstance, model: SpikedModel, initial_state: Tensor, iterations: int) -> Tensor:
    x = initial_state.expand(-1, len(model.snr), -1)
    previous_x, variance = torch.zeros_like(x), torch.ones_like(model.snr)
    for _ in range(iterations):
        onsager_term = variance * model.compute_ddq((x * previous_x).mean(-1, keepdim=True)) * previous_x
        field = instance.compute_force_and_energy(model, x)[0] - onsager_term
        variance = 1 / (1 + model.compute_dq(x.square().mean(-1, keepdim=True)))
        # An estimate that decays to 0 is frozen before it becomes denormal, because denormal arithmetic is slow.
        previous_x, x = x, torch.where(x.abs().amax(-1, keepdim=True) > 1e-6, variance * field, x)
    return x


def run_langevin_dynamics(
    instance: SpikedInstance,
    model: SpikedModel,
    x: Tensor,
    temperature: Tensor,
    step_size: float,
    steps: int,
    planted: Tensor | float = 1.0,
) -> Tensor:
    """Returns the overlap and the energy per spin as (2, step, seed, run). `temperature` is (run, 1)."""
    noise_scale, trajectory = (2 * temperature * step_size).sqrt(), []
    for _ in range(steps + 1):
        force, energy = instance.compute_force_and_energy(model, x, planted)
        trajectory.append(torch.stack([instance.compute_overlap(x), energy]))
        # With the sphere's Lagrange multiplier subtracted, the projection corrects only second-order terms.
        multiplier = temperature + (x * force).mean(-1, keepdim=True)
        x = project_to_sphere(
            x + step_size * (force - multiplier * x) + noise_scale * instance.rng.sample_normal(1, instance.dimension)
        )
    return torch.stack(trajectory, 1)


def _compute_step_size(model: SpikedModel, fraction: float) -> float:
    """Returns `fraction` of the shortest time scale of the dynamics."""
    return fraction / max(model.compute_ddq(1), 2)


def _compute_snr_thresholds(noise: float, order: int) -> dict[str, float]:
    return {
        "information": compute_information_threshold(noise, order),
        "AMP": 1.0,
        **{name: compute_descent_threshold(noise, temperature, order) for name, temperature in TEMPERATURES.items()},
        "maximum-likelihood AMP": compute_likelihood_amp_threshold(noise),
        "trivialisation": compute_trivialization_threshold(noise, order),
    }


def _get_log_spaced_steps(steps: int) -> np.ndarray:
    return np.unique(np.r_[0, np.geomspace(1, steps, 100).round()].astype(int))


def _build_simulation_tables(
    rng: BatchedRNG, dimension: int, model: SpikedModel, step_size: float, steps: int
) -> Tables:
    """Runs AMP over a grid of snr values, and both dynamics from each of `INITIAL_OVERLAPS`."""
    instance = SpikedInstance(rng, dimension, model.order)

    def to_column_tensor(values: np.ndarray) -> torch.Tensor:
        return instance.signal.new_tensor(values).reshape(-1, 1)

    snrs = np.linspace(0, max(model.snr, 3), AMP_GRID_SIZE + 1)[1:]
    amp_table = build_grid_table(
        {"seed": rng.seeds, "snr": snrs},
        overlap=run_spiked_amp(instance, replace(model, snr=to_column_tensor(snrs)), AMP_ITERATIONS),
        predicted=solve_spiked_state_evolution(replace(model, snr=snrs)),
    )
    initial_overlap, temperature = map(
        to_column_tensor, np.meshgrid(list(INITIAL_OVERLAPS.values()), list(TEMPERATURES.values()))
    )
    initial_state = instance.sample_initial_state(initial_overlap)
    trajectory = run_langevin_dynamics(
        instance, model, initial_state, temperature, step_size, steps, initial_overlap > 0
    )
    logged_steps = _get_log_spaced_steps(steps)
    overlap, energy = trajectory[:, logged_steps].unflatten(-1, (len(TEMPERATURES), len(INITIAL_OVERLAPS)))
    axes = {
        "time": logged_steps * step_size,
        "seed": rng.seeds,
        "dynamics": list(TEMPERATURES),
        "start": list(INITIAL_OVERLAPS),
    }
    return {"amp": amp_table, "simulation": build_grid_table(axes, overlap=overlap, energy=energy)}


def _build_mean_field_tables(model: SpikedModel, dynamics: str, step_size: float, steps: int) -> Tables:
    """Solves the mean-field equations of `dynamics`: trajectories, asymptotic energy and overlap growth rates."""
    temperature, logged_steps = TEMPERATURES[dynamics], _get_log_spaced_steps(steps)
    trajectories = {
        name: solve_spiked_mean_field(model, temperature, initial_overlap, step_size, steps)
        for name, initial_overlap in INITIAL_OVERLAPS.items()
    }
    overlap, energy = np.stack(list(trajectories.values()), 1)[..., logged_steps]
    axes = {"dynamics": [dynamics], "start": list(INITIAL_OVERLAPS), "time": logged_steps * step_size}
    stall_table = build_grid_table(
        {"dynamics": [dynamics]},
        threshold_energy=compute_threshold_energy(model, temperature),
        last_energy=trajectories["no signal"][1, -1],
        extrapolated_energy=extrapolate_limit(trajectories["no signal"][1]),
    )
    critical_snr = compute_descent_threshold(model.tensor_noise, temperature, model.order)
    variants = [replace(model, snr=critical_snr * ratio) for ratio in (0.8, 0.9, 1, 1.1, 1.2, 1.3, 1.4)]
    rates = [
        compute_overlap_growth_rate(variant, temperature, _compute_step_size(variant, 0.25), 800)
        for variant in variants
    ]
    growth_table = build_grid_table(
        {"dynamics": [dynamics], "snr": [variant.snr for variant in variants]}, rate=rates, threshold=critical_snr
    )
    return {
        "mean_field": build_grid_table(axes, overlap=overlap, energy=energy),
        "stall": stall_table,
        "growth": growth_table,
    }


def _build_static_theory_tables(model: SpikedModel) -> Tables:
    """Computes the thresholds, the phase diagram, the state evolution and the Kac-Rice complexity."""
    noise, order = model.tensor_noise, model.order
    thresholds = _compute_snr_thresholds(noise, order)
    noise_grid = np.geomspace(min(0.1, noise), max(10, noise), 61)
    boundaries = [list(_compute_snr_thresholds(grid_noise, order).values()) for grid_noise in noise_grid]
    snrs = np.linspace(0, max(model.snr, 3), 301)[1:]
    state_evolution = build_grid_table(
        {"snr": snrs},
        amp=solve_spiked_state_evolution(replace(model, snr=snrs)),
        likelihood_amp=solve_spiked_state_evolution(replace(model, snr=snrs), bayes=False),
        best=[compute_bayes_optimal_overlap(replace(model, snr=snr)) for snr in snrs],
    )
    flow_snr, trivial_snr = thresholds["gradient flow"], thresholds["trivialisation"]
    regimes = {
        "flow stalls": 0.75 * flow_snr,
        "flow succeeds": (flow_snr + trivial_snr) / 2,
        "trivial": 1.25 * trivial_snr,
    }
    overlaps = np.linspace(-0.995, 0.995, 400)
    complexity = build_grid_table(
        {"regime": list(regimes), "overlap": overlaps},
        snr=[[snr] for snr in regimes.values()],
        complexity=[compute_kac_rice_complexity(replace(model, snr=snr), overlaps) for snr in regimes.values()],
    )
    return {
        "thresholds": pd.DataFrame({"line": list(thresholds), "snr": list(thresholds.values())}),
        "phase_diagram": build_grid_table({"tensor_noise": noise_grid, "line": list(thresholds)}, snr=boundaries),
        "state_evolution": state_evolution,
        "complexity": complexity,
    }
