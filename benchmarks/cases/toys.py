"""Cases for `toy`, in which `scale` is the seed count.

Each lower bound runs only the matrix products or binary searches of the simulation and the theory.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from case_registry import Workload, register_case


def build_toy_workload(
    toy_name: str, seed_count: int, description: str, run_lower_bound: Callable[[], None], **options: Any
) -> Workload:
    options |= {"seeds": list(range(seed_count))}
    description += f", {seed_count} seed{'s' * (seed_count > 1)}"
    return Workload("toy", description, run_lower_bound, arguments=[toy_name], options=options)


def run_descent_matmuls(steps: int, seed_count: int, run_count: int, sample_count: int, dimension: int) -> None:
    """Runs the forward and the backward matrix product of each gradient descent step."""
    inputs, weights = torch.randn(seed_count, sample_count, dimension), torch.randn(seed_count, run_count, dimension)
    with torch._C.DisableTorchFunction():  # table.py's oneDNN mode does not apply to matmul, and would add overhead
        for _ in range(steps):
            weights @ inputs.mT @ inputs


@register_case("toy_threshold")
def build_toy_threshold_workload(scale: int) -> Workload:
    dimension, ratios, time = 200, (0.5, 0.75, 0.95, 1.05, 1.2, 1.5, 2, 3, 5, 8), 2.0
    breakpoints = torch.randn(scale, 2, 300, dimension).sort().values
    step_counts = [round(time * dimension**2 / (8 * math.pi * ratio)) for ratio in ratios]
    biases = [torch.zeros(scale, 2, 300, active_run_count) for active_run_count in range(len(ratios) + 1)]

    def run_lower_bound() -> None:
        for step in range(step_counts[0]):
            torch.searchsorted(breakpoints, biases[sum(step_count > step for step_count in step_counts)])

    return build_toy_workload("threshold", scale, f"d = {dimension}", run_lower_bound, ratios=ratios, time=time)


@register_case("toy_spiked")
def build_toy_spiked_workload(scale: int) -> Workload:
    dimension, steps = 200, 300
    noise, history = torch.randn(scale, dimension, math.comb(dimension, 2)), np.eye(800)

    def run_lower_bound() -> None:
        for iteration_count, run_count in [(steps, 6), (160, 12)]:  # gradient descent, then AMP
            states = torch.randn(run_count, noise.shape[-1])
            for _, seed_noise in product(range(iteration_count), noise):
                F.linear(seed_noise, states)
        for step_count in [steps] * 6 + [800] * 14:  # mean-field theory, then its growth rates
            for step, _ in product(range(step_count), range(3)):
                history[step, :step] @ history[:step, :step]

    return build_toy_workload("spiked", scale, f"N = {dimension}", run_lower_bound, steps=steps)


@register_case("toy_retrieval")
def build_toy_retrieval_workload(scale: int) -> Workload:
    alphas, descent_dimension, steps, wide_steps = (1, 2, 3, 4, 6, 8), 256, 1000, 2000

    def run_lower_bound() -> None:
        run_descent_matmuls(steps, scale, len(alphas), 8 * descent_dimension, descent_dimension)
        run_descent_matmuls(wide_steps, scale, 16 * len(alphas), 8 * 16, 16)

    options = {
        "alphas": alphas,
        "dimension": 32,
        "descent_dimensions": [descent_dimension],
        "steps": steps,
        "wide_steps": wide_steps,
    }
    return build_toy_workload("retrieval", scale, f"d = {descent_dimension}", run_lower_bound, **options)


@register_case("toy_sgd")
def build_toy_sgd_workload(scale: int) -> Workload:
    dimension, steps, path_count = 2000, 80, 10_000
    adjoint = torch.randn(steps, path_count, dtype=torch.float64)

    def run_lower_bound() -> None:
        run_descent_matmuls(steps, scale, 3, 2 * dimension, dimension)
        for _, step in product(range(3), range(steps)):  # mean-field response functions, for each batching scheme
            for lag in range(1, step + 1):
                adjoint[0, :lag] @ adjoint[:lag]

    return build_toy_workload("sgd", scale, f"d = {dimension:,}", run_lower_bound, clusters=[2], paths=path_count)
