import math

import numpy as np
import pytest
import torch

from cutaway.analyses.toy import retrieval
from cutaway.analyses.toy.retrieval import RetrievalInstance, find_half_success_alpha
from cutaway.analyses.toy.simulation import BatchedRNG, project_to_sphere


def test_state_evolution_matches_known_thresholds_and_overlaps():
    assert retrieval.compute_amp_thresholds() == pytest.approx((0.5, 1.1285), abs=1e-4)
    overlaps = retrieval.solve_retrieval_state_evolution([0.49, 0.7, 1.0, 1.1, 1.13])
    assert overlaps == pytest.approx([0, 0.124, 0.476, 0.691, 1], abs=6e-4)


@pytest.mark.slow
def test_amp_matches_state_evolution_and_recovers_signal_above_threshold():
    alphas = [0.3, 0.7, 1.0, 1.1, 1.2]
    instance = RetrievalInstance(BatchedRNG(range(5)), 1000, alphas)
    squared_cosines = instance.compute_teacher_cosine(retrieval.run_retrieval_amp(instance)) ** 2
    assert squared_cosines.mean(0).numpy() == pytest.approx(retrieval.solve_retrieval_state_evolution(alphas), abs=0.07)
    assert squared_cosines[:, -1].min() > 0.9999


@pytest.mark.slow
def test_gradient_descent_matches_known_success_rates_at_small_dimension():
    instance = RetrievalInstance(BatchedRNG(range(24)), 64, [1.5, 3, 4, 5, 6, 7, 8])
    success_rates = (
        (
            instance.compute_student_matrix_error(retrieval.run_retrieval_descent(instance))
            < retrieval.RECOVERY_ERROR_THRESHOLD
        )
        .float()
        .mean(0)
    )
    # Both rows are success rates over 24 runs, so a difference has a standard error of up to 0.14.
    assert success_rates.tolist() == pytest.approx([0, 0.17, 0.62, 0.88, 0.83, 1, 1], abs=0.25)


def test_gradient_descent_is_stable_at_large_sample_count():
    instance = RetrievalInstance(BatchedRNG(range(3)), 8, [200])
    assert instance.compute_student_matrix_error(retrieval.run_retrieval_descent(instance, 300)).max() < 1e-4


@pytest.mark.slow
def test_overparameterized_student_converges_above_two_samples_per_dimension():
    instance = RetrievalInstance(BatchedRNG(range(7)), 16, [1.5, 2, 2.5, 3], width=16)
    median_errors = (
        instance.compute_student_matrix_error(retrieval.run_overparameterized_descent(instance)).median(0).values
    )
    assert median_errors.log10().numpy() == pytest.approx(np.log10([0.4, 0.15, 0.004, 0.0004]), abs=0.5)


def test_batched_descents_match_autograd_on_single_seed():
    batched, single = (
        RetrievalInstance(BatchedRNG([4, 9]), 6, [2, 5], width=3),
        RetrievalInstance(BatchedRNG([9]), 6, [2], width=3),
    )
    x, y = single.x[0], single.y[0, 0]
    w = single.initial_weights[0] / math.sqrt(6)
    for _ in range(5):
        w = w - 0.02 * torch.func.grad(lambda w: (6 * (x @ w.T).square().mean(1) - y**2).square().mean() * 3 / 4)(w)
    torch.testing.assert_close(retrieval.run_overparameterized_descent(batched, 5)[1, 0], w.T @ w / 3)

    batched, single = RetrievalInstance(BatchedRNG([4, 9]), 6, [2, 5]), RetrievalInstance(BatchedRNG([9]), 6, [2])
    x, y, w = single.x[0], single.y[0, 0], project_to_sphere(single.initial_weights[0, 0])
    for _ in range(5):
        w = project_to_sphere(w - 0.006 * torch.func.grad(lambda w: ((x @ w) ** 2 - y**2).square().sum() / 2)(w))
    torch.testing.assert_close(retrieval.run_retrieval_descent(batched, 5)[1, 0], w)


def test_vector_and_its_outer_product_have_same_error():
    instance, w = RetrievalInstance(BatchedRNG([0]), 5, [1]), BatchedRNG([1]).sample_sphere(5)
    torch.testing.assert_close(
        instance.compute_student_matrix_error(w), instance.compute_student_matrix_error((w.mT @ w / 5)[:, None])
    )
    assert instance.compute_student_matrix_error(-instance.teacher) < 1e-6


def test_lowest_hessian_eigenvector_aligns_with_signal_only_above_bbp_threshold():
    assert retrieval.compute_bbp_threshold() == pytest.approx(2.85, abs=0.005)
    alphas = [1.5, 5.7]
    simulated = (
        retrieval.compute_lowest_hessian_modes(RetrievalInstance(BatchedRNG(range(4)), 400, alphas)).mean(1).numpy()
    )
    predicted = np.transpose([retrieval.predict_lowest_hessian_modes(alpha) for alpha in alphas])
    assert predicted[2] == pytest.approx([0, 0.82], abs=0.04)
    assert simulated[2] == pytest.approx(predicted[2], abs=0.06)
    assert simulated[:2] == pytest.approx(predicted[:2], rel=0.1, abs=0.6)


def test_half_success_alpha_is_interpolated_and_nan_outside_grid():
    alphas = np.array([1.0, 2, 3, 4])
    assert find_half_success_alpha(alphas, np.array([0, 0.25, 0.75, 1])) == 2.5
    assert find_half_success_alpha(alphas, np.array([0, 0.6, 0.2, 0.9])) == pytest.approx(3.2)
    assert math.isnan(find_half_success_alpha(alphas, np.full(4, 0.2)))
    assert math.isnan(find_half_success_alpha(alphas, np.ones(4)))
