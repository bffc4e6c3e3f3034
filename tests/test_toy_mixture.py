import math

import pytest
import torch

from cutaway.analyses.toy import sgd
from cutaway.analyses.toy.sgd import DECISION_BOUNDARY, GaussianMixture, MinibatchSampler, simulate_mixture_sgd
from cutaway.analyses.toy.simulation import BatchedRNG

TWO_CLUSTERS = GaussianMixture(2, alpha=2, noise=0.5, ridge=0, start=0)
THREE_CLUSTERS = GaussianMixture(3, alpha=3, noise=0.05, ridge=0.1, start=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mixture", "persistence", "expected"),
    [(TWO_CLUSTERS, 1 / 0.6, (1.190, 1.895, 0.111)), (THREE_CLUSTERS, 1, (1.270, 1.678, 0.020))],
)
def test_mean_field_matches_known_values_and_simulation_for_each_sampler(mixture, persistence, expected):
    samplers = [MinibatchSampler(0.3, 0.2 / persistence), MinibatchSampler(0.3, 0.3), MinibatchSampler(1, 1)]
    predicted = torch.stack(
        [sgd.solve_mixture_mean_field(mixture, sampler, 0.2, 40, 20_000) for sampler in samplers], -1
    )
    m, q = predicted[:, -1, 0]
    assert (m, q) == pytest.approx(expected[:2], rel=0.015)
    assert mixture.compute_test_error(m, q) == pytest.approx(expected[2], abs=0.002)
    simulated = simulate_mixture_sgd(mixture, samplers, BatchedRNG(range(3)), 2000, 0.2, 40).mean(2).double()
    torch.testing.assert_close(simulated, predicted, rtol=0.04, atol=0.01)
    torch.testing.assert_close(
        mixture.compute_test_error(*simulated[:, -1]), mixture.compute_test_error(*predicted[:, -1]), rtol=0, atol=0.003
    )


def test_reverse_mode_responses_match_forward_recursion():
    steps, step_size, decay = 6, 0.2, 0.97
    dg_dh, kernel = (
        BatchedRNG([0]).sample_normal(steps, 5)[0].double(),
        BatchedRNG([1]).sample_normal(steps, steps)[0].double(),
    )
    response, impulse = torch.zeros(steps, steps, 5).double(), torch.eye(steps)[..., None]  # (t, u, path)
    for t in range(steps - 1):
        memory_term = torch.einsum("k,kup->up", kernel[t, : t + 1], response[: t + 1])
        response[t + 1] = decay * response[t] - step_size * (dg_dh[t] * (response[t] + impulse[t]) + memory_term)
    expected = (dg_dh[-1] * (response[-1] + impulse[-1])).mean(1)
    torch.testing.assert_close(sgd._compute_response_function(dg_dh, kernel, step_size, decay), expected)


@pytest.mark.parametrize("mixture", [TWO_CLUSTERS, THREE_CLUSTERS])
def test_error_and_derivative_formulas_match_sampled_data(mixture):
    rng, dimension = BatchedRNG([0]), 10
    w = 0.9 + 0.8 * rng.sample_normal(dimension)[0]
    center, y = mixture.assign_clusters(rng.sample_uniform(100_000)[0])
    x = center[:, None] / math.sqrt(dimension) + math.sqrt(mixture.noise) * rng.sample_normal(100_000, dimension)[0]
    r = (x @ w / math.sqrt(dimension)).requires_grad_()
    margin = y * (r if mixture.clusters == 2 else r**2 - DECISION_BOUNDARY**2)
    assert (margin < 0).float().mean() == pytest.approx(
        mixture.compute_test_error(w.mean(), w.square().mean()).item(), abs=0.004
    )
    (first_derivative,) = torch.autograd.grad(torch.nn.functional.softplus(-margin).sum(), r, create_graph=True)
    torch.testing.assert_close(
        mixture.compute_loss_derivatives(y, r), (first_derivative, torch.autograd.grad(first_derivative.sum(), r)[0])
    )


@pytest.mark.parametrize(("join_probability", "retention_probability"), [(0.3, 0.3), (0.06, 0.86)])
def test_sampler_has_expected_batch_fraction_and_retention_probability(join_probability, retention_probability):
    sampler, rng = MinibatchSampler(0.3, join_probability), BatchedRNG([0])
    first_mask = sampler.sample_minibatch_mask(None, rng.sample_uniform(100_000))
    second_mask = sampler.sample_minibatch_mask(first_mask, rng.sample_uniform(100_000))
    assert second_mask.float().mean() == pytest.approx(0.3, abs=0.01)
    assert second_mask[first_mask].float().mean() == pytest.approx(retention_probability, abs=0.01)
