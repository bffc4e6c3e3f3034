import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from cutaway.analyses.toy import threshold
from cutaway.analyses.toy.simulation import BatchedRNG

pytestmark = pytest.mark.slow

RATIOS = [0.5, 0.95, 1.05, 1.2, 2, 8]
STEP_SIZES = threshold.compute_critical_step_size(200) * torch.tensor(RATIOS)


def compute_reference_loss(weights, x, y):
    f = weights[0] * (x + weights[2]).relu().sum(1) + weights[1] * (weights[2] - x).relu().sum(1)
    return F.softplus(-y * f).mean()


def train_network(seeds, step_sizes, time):
    rng = BatchedRNG(seeds)
    samples = threshold.PresortedSamples.from_tensors(*threshold.sample_sparse_coding_data(rng, 200, 300, 3.0))
    return threshold.train_threshold_network(
        samples, threshold.sample_initial_weights(rng, 200), step_sizes, time
    ), samples


def test_predicted_bias_becomes_nonzero_at_critical_step_size():
    assert threshold.compute_critical_step_size(200) == pytest.approx(6.283e-4, rel=1e-3)
    assert threshold.predict_final_bias(RATIOS) == pytest.approx([0, 0, -0.019, -0.072, -0.261, -0.708], abs=6e-4)


def test_mean_model_converges_to_known_biases():
    bias = threshold.simulate_mean_model_bias(torch.tensor(1.0).double(), STEP_SIZES.double(), 200, 3000)[-1]
    assert bias.tolist() == pytest.approx([0, 0, -0.020, -0.072, -0.262, -0.714], abs=6e-4)


def test_network_matches_theory_at_time_one_and_reaches_edge_of_stability():
    trajectory, samples = train_network(range(5), STEP_SIZES, 1.0)
    final_weights = torch.stack(
        [trajectory[round(1 / step_size), ..., run_index] for run_index, step_size in enumerate(STEP_SIZES.tolist())],
        -1,
    )
    assert final_weights[:, 2].mean(0).tolist() == pytest.approx([-0.03, -0.03, -0.03, -0.08, -0.27, -0.74], abs=0.015)
    relative_sharpness = (threshold.compute_sharpness(samples, final_weights) * STEP_SIZES / 2).mean(0)
    assert relative_sharpness[0] == pytest.approx(0.5, abs=0.05)
    assert (
        0.85 < relative_sharpness[3:].min() <= relative_sharpness.max() < 1
    )  # the bias drift lowers it slightly below 1


def test_bias_drift_below_critical_step_size_is_independent_of_step_size():
    trajectory, _ = train_network([0], STEP_SIZES[:2], 2.0)
    small_step_bias, large_step_bias = (
        trajectory[round(2 / step_size), 0, 2, run_index].item()
        for run_index, step_size in enumerate(STEP_SIZES[:2].tolist())
    )
    assert small_step_bias < -0.02
    assert large_step_bias == pytest.approx(small_step_bias, abs=0.003)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(0, 1000), st.integers(1, 9), st.floats(-4, 4))
def test_descent_step_and_sharpness_match_autograd_reference(seed, dimension, bias):
    x, y = (tensor.double() for tensor in threshold.sample_sparse_coding_data(BatchedRNG([seed]), dimension, 7, 3.0))
    weights = torch.tensor([0.3, -0.2, bias], dtype=torch.float64)
    samples, initial_weights = threshold.PresortedSamples.from_tensors(x, y), weights[None, :, None]

    def compute_loss(weights):
        return compute_reference_loss(weights, x[0], y[0, :, 0])

    updated_weights = threshold.train_threshold_network(samples, initial_weights, weights.new_tensor([0.1]), 0.1)[
        1, 0, :, 0
    ]
    torch.testing.assert_close(
        updated_weights, weights - 0.1 * torch.autograd.functional.jacobian(compute_loss, weights)
    )
    max_eigenvalue = torch.linalg.eigvalsh(torch.autograd.functional.hessian(compute_loss, weights))[-1]
    torch.testing.assert_close(threshold.compute_sharpness(samples, initial_weights)[0, 0], max_eigenvalue)


def test_batched_run_matches_single_run_and_is_nan_after_last_step():
    batched, _ = train_network([3, 5], STEP_SIZES[[0, 3]], 0.02)
    single, _ = train_network([5], STEP_SIZES[[3]], 0.02)
    torch.testing.assert_close(batched[: len(single), 1, :, 1], single[:, 0, :, 0], atol=1e-5, rtol=1e-3)
    assert math.isnan(batched[len(single), 1, 2, 1])


def test_single_neuron_converges_to_known_sharpness():
    x, y = threshold.run_single_neuron_descent([6, 12, 3], [8, 16, 4], [0.1, 0.02, 0.1], 20_000)[:, -1]
    assert y**2 == pytest.approx([19.899, 99.98, 6.418], abs=1e-3)
    assert np.abs(x).max() < 1e-4
    assert threshold.predict_final_sharpness(6, 8, [0.01, 0.1]) == pytest.approx([28, 20])
