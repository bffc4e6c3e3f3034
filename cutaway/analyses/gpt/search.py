"""Optimizes a model's weights at equal cost by random search, an evolution strategy or gradient descent.

Cost is counted in forward passes over one batch. A step of gradient descent counts as three.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from cutaway.training.loop import MetricsRow, compute_lr_factor, fork_seeded_rng, train_model

# Each method has one hyperparameter, and is tuned over the same number of values.
SCALES_BY_METHOD = {
    "random search": (0.1, 0.3, 1.0),
    "evolution": (0.03, 0.1, 0.3),
    "gradient descent": (0.01, 0.03, 0.1),
}
POPULATION_SIZE = 24
GRADIENT_STEP_COST = 3
SEARCH_EVALUATION_COUNT = 10  # evaluations are only logged: they do not affect the search or count toward its cost

LossFunction = Callable[[Callable[..., Any], Tensor], Tensor]  # (model, batch) -> scalar loss
PopulationScorer = Callable[[Tensor], Tensor]  # (candidate, weight) -> one loss per candidate


def run_gradient_free_search(
    method: str,
    model: nn.Module,
    compute_loss: LossFunction,
    sample_batch: Callable[[], Tensor],
    evaluate: Callable[[], MetricsRow],
    *,
    scale: float,
    budget: int,
    seed: int,
) -> list[MetricsRow]:
    """Optimizes `model` in place, and returns the rows that `evaluate` produced, each with its "cost".

    `scale` is the method's hyperparameter: the standard deviation of the candidates in random search, that of the
    mutations in evolution, or Adam's learning rate.
    """
    if method == "gradient descent":
        steps = budget // GRADIENT_STEP_COST
        history = train_model(
            model,
            torch.optim.Adam(model.parameters(), scale, fused=True),
            lambda _: compute_loss(model, sample_batch()),
            steps=steps,
            seed=seed,
            evaluate=lambda _: [evaluate()],
            eval_interval=max(1, steps // SEARCH_EVALUATION_COUNT),
            label=method,
        )
        return [{"cost": row.pop("step") * GRADIENT_STEP_COST, **row} for row in history.rows]

    def score_population(population: Tensor) -> Tensor:
        return compute_population_losses(model, compute_loss, population, sample_batch())

    run_generation = {"random search": _step_random_search, "evolution": _step_evolution_strategy}[method]
    generation_count = budget // POPULATION_SIZE
    with torch.no_grad(), fork_seeded_rng(seed):
        rows = [{"cost": 0, **evaluate()}]
        for generation in range(1, generation_count + 1):
            weights = nn.utils.parameters_to_vector(model.parameters())
            noise = scale * torch.randn(POPULATION_SIZE, len(weights)).to(weights)
            next_weights = run_generation(weights, noise, generation / generation_count, score_population)
            nn.utils.vector_to_parameters(next_weights, model.parameters())
            if generation % max(1, generation_count // SEARCH_EVALUATION_COUNT) == 0 or generation == generation_count:
                rows.append({"cost": generation * POPULATION_SIZE, **evaluate()})
    return rows


def compute_population_losses(
    model: nn.Module, compute_loss: LossFunction, population: Tensor, batch: Tensor
) -> Tensor:
    """Computes the loss of each row of `population`, a flattened set of all weights, in one batched forward pass."""
    names, parameters = zip(*model.named_parameters(), strict=True)
    chunks = population.split([parameter.numel() for parameter in parameters], 1)
    stacked_weights = {
        name: chunk.view(-1, *parameter.shape) for name, chunk, parameter in zip(names, chunks, parameters, strict=True)
    }

    def compute_candidate_loss(weights: dict[str, Tensor]) -> Tensor:
        return compute_loss(lambda *inputs: functional_call(model, weights, inputs), batch)

    return vmap(compute_candidate_loss)(stacked_weights)


def _step_random_search(weights: Tensor, noise: Tensor, progress: float, score_population: PopulationScorer) -> Tensor:
    """Returns the best of the current `weights` and independent random candidates."""
    population = torch.cat([weights[None], noise[1:]])
    return population[score_population(population).argmin()]


def _step_evolution_strategy(
    weights: Tensor, noise: Tensor, progress: float, score_population: PopulationScorer
) -> Tensor:
    """Returns the mean of the best quarter of the mutations, whose scale follows the learning rate schedule."""
    population = weights + compute_lr_factor(progress) * noise
    return population[score_population(population).argsort()[: POPULATION_SIZE // 4]].mean(0)
