import math
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cutaway.analyses.toy import spiked, spiked_theory
from cutaway.analyses.toy.simulation import BatchedRNG
from cutaway.analyses.toy.spiked_theory import SpikedModel

pytestmark = pytest.mark.slow

EASY_MODEL = SpikedModel(snr=3, tensor_noise=1)


@pytest.mark.parametrize(
    ("noise", "langevin_threshold", "flow_threshold", "trivialization_threshold"),
    [(0.5, 2, 2.562, 3.268), (1, 1.414, 2, 2.463), (2, 1, 1.618, 1.916), (4, 1, 1.366, 1.552)],
)
def test_thresholds_match_known_values(noise, langevin_threshold, flow_threshold, trivialization_threshold):
    assert spiked_theory.compute_descent_threshold(noise, 1) == pytest.approx(langevin_threshold, abs=6e-4)
    assert spiked_theory.compute_descent_threshold(noise, 0) == pytest.approx(flow_threshold, abs=6e-4)
    assert spiked_theory.compute_trivialization_threshold(noise) == pytest.approx(trivialization_threshold, abs=6e-4)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.floats(0.1, 10), st.integers(3, 8))
def test_thresholds_are_ordered_and_match_algorithm_transitions(noise, order):
    information_threshold, flow_threshold = (
        spiked_theory.compute_information_threshold(noise, order),
        spiked_theory.compute_descent_threshold(noise, 0, order),
    )
    assert flow_threshold == pytest.approx(0.5 + math.sqrt(0.25 + (order - 1) / noise))
    assert information_threshold <= 1 <= spiked_theory.compute_descent_threshold(noise, 1, order) < flow_threshold
    assert flow_threshold < spiked_theory.compute_trivialization_threshold(noise, order)
    for threshold, bayes in ((1, True), (spiked_theory.compute_likelihood_amp_threshold(noise), False)):
        below, above = (SpikedModel(threshold * factor, noise, order) for factor in (0.98, 1.02))
        assert (
            spiked_theory.solve_spiked_state_evolution(below, bayes=bayes)
            < 1e-6
            < 0.01
            < spiked_theory.solve_spiked_state_evolution(above, bayes=bayes)
        )
    assert spiked_theory.compute_bayes_optimal_overlap(SpikedModel(information_threshold + 0.01, noise, order)) > 0
    assert (
        information_threshold < 0.01
        or spiked_theory.compute_bayes_optimal_overlap(SpikedModel(information_threshold - 0.01, noise, order)) == 0
    )


def test_classify_phase_returns_all_three_phases():
    phases = [spiked_theory.classify_phase(SpikedModel(*point)) for point in ((0.5, 2), (0.5, 0.2), (1.1, 2))]
    assert phases == ["impossible", "hard", "easy"]


@pytest.mark.parametrize(("temperature", "expected_overlap"), [(0, 0.8549), (1, 0.732)])
def test_mean_field_converges_to_state_evolution_fixed_point(temperature, expected_overlap):
    assert spiked_theory.solve_spiked_state_evolution(EASY_MODEL, bayes=bool(temperature)) == pytest.approx(
        expected_overlap, abs=1e-4
    )
    assert spiked_theory.solve_spiked_mean_field(EASY_MODEL, temperature, 0.3, 0.02, 500)[0, -1] == pytest.approx(
        expected_overlap, abs=0.002
    )


@pytest.mark.parametrize("temperature", [0, 1])
def test_energy_without_signal_converges_to_threshold_energy(temperature):
    _, energy = spiked_theory.solve_spiked_mean_field(EASY_MODEL, temperature, 0, 0.06, 1000)
    threshold_energy = spiked_theory.compute_threshold_energy(EASY_MODEL, temperature)
    assert energy.min() > threshold_energy + 0.01
    assert spiked_theory.extrapolate_limit(energy) == pytest.approx(threshold_energy, abs=0.004)


def test_extrapolated_limit_is_exact_for_power_law_and_nan_for_divergent_series():
    t = np.arange(401.0).clip(min=1)
    assert spiked_theory.extrapolate_limit(3 + t ** (-2 / 3)) == pytest.approx(3)
    assert math.isnan(spiked_theory.extrapolate_limit(t))


def test_threshold_energy_is_nan_in_liquid_phase():
    assert math.isnan(spiked_theory.compute_threshold_energy(SpikedModel(0.5, 4), 1))


@pytest.mark.parametrize(("temperature", "noise"), [(0, 1), (1, 0.5)])
def test_overlap_grows_only_above_predicted_snr_of_two(temperature, noise):
    def compute_overlap_growth_rate(snr, steps):
        return spiked_theory.compute_overlap_growth_rate(SpikedModel(snr, noise), temperature, 0.0625, steps)

    assert abs(compute_overlap_growth_rate(2.0, 1600)) < 0.001
    assert abs(compute_overlap_growth_rate(1.7, 800)) < 0.003  # extrapolation is less accurate with half the steps
    assert compute_overlap_growth_rate(2.3, 800) > 0.005


def test_complexity_peaks_at_zero_at_maximum_likelihood_overlap():
    overlaps = np.linspace(0.7, 0.95, 251)
    complexity = spiked_theory.compute_kac_rice_complexity(EASY_MODEL, overlaps)
    assert overlaps[complexity.argmax()] == pytest.approx(0.8549, abs=0.001)
    assert complexity.max() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("order", [2, 3, 4])
def test_force_matches_negative_gradient_of_elementwise_energy(order):
    dimension, variance = 7, 0.4
    signal, x = BatchedRNG([1]).sample_sphere(dimension), BatchedRNG([2]).sample_sphere(dimension)
    noise_entries = BatchedRNG([3]).sample_normal(math.comb(dimension, order))[0]
    index_tuples = torch.tensor(sorted(combinations(range(dimension), order), key=lambda indices: indices[::-1]))
    scale = math.sqrt(math.factorial(order - 1)) / dimension ** ((order - 1) / 2)
    observed = scale * signal[0, 0][index_tuples].prod(1) + math.sqrt(variance) * noise_entries
    gradient = torch.autograd.functional.jacobian(
        lambda x: -scale / variance * observed @ x[index_tuples].prod(1), x[0, 0]
    )
    force = spiked.ObservationChannel(BatchedRNG([3]), signal, order).compute_force(x, 1 / variance, 1.0)
    torch.testing.assert_close(force[0, 0], -gradient)


def test_amp_is_within_sampling_error_of_state_evolution():
    snrs = torch.tensor([0.5, 2, 2.5, 3])
    instance = spiked.SpikedInstance(BatchedRNG(range(4)), 200)
    overlap = spiked.run_spiked_amp(instance, SpikedModel(snrs[:, None], 1), 50)
    assert overlap.mean(0).numpy() == pytest.approx(
        spiked_theory.solve_spiked_state_evolution(SpikedModel(snrs.numpy(), 1)), abs=0.06
    )


def test_simulated_langevin_dynamics_match_mean_field():
    instance, temperatures = spiked.SpikedInstance(BatchedRNG(range(4)), 200), torch.tensor([[0.0], [1.0]])
    initial_state = instance.sample_initial_state(torch.full((2, 1), 0.3))
    simulated = spiked.run_langevin_dynamics(instance, EASY_MODEL, initial_state, temperatures, 0.02, 300).numpy()
    predicted = np.stack(
        [spiked_theory.solve_spiked_mean_field(EASY_MODEL, temperature, 0.3, 0.02, 300) for temperature in (0, 1)], -1
    )
    overlap_gap, energy_gap = simulated.mean(2) - predicted
    assert np.abs(overlap_gap[:, 0]).max() < 0.04
    assert np.abs(overlap_gap[150:].mean(0)).max() < 0.04
    assert np.abs(energy_gap[150:].mean(0)).max() < 0.06
    # While the Langevin overlap rises it varies by 0.1 between seeds, so the tolerance includes its standard error.
    standard_error = simulated[0, :, :, 1].std(1, ddof=1) / math.sqrt(4)
    assert (np.abs(overlap_gap[:, 1]) < 0.04 + 2 * standard_error).all()
