"""Coverage of each confidence interval in seeded simulations, and clustering of dependent inputs."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import tiny
import tiny_vision
import torch
from hypothesis import given
from hypothesis import strategies as st

import cutaway
from cutaway.probes import classify, stats

TRIAL_COUNT = 4000
SAMPLE_SIZES = [8, 32, 200]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def tally_arrays(totals, counts=None, clusters=None):
    return stats.tally(torch.as_tensor(totals), None if counts is None else torch.as_tensor(counts), clusters)


def assert_coverage(interval, expected):
    coverage = ((interval.low <= expected) & (expected <= interval.high)).double().mean()
    assert coverage >= 0.92


def draw_lengths(rng, size):
    return np.ceil(rng.lognormal(3, 0.7, (size, TRIAL_COUNT))).astype(int)


@pytest.mark.parametrize("size", SAMPLE_SIZES)
def test_mean_interval_coverage_with_unequal_text_lengths(size, rng):
    lengths = draw_lengths(rng, size)
    totals = lengths * rng.normal(3, 0.5, lengths.shape) + rng.normal(0, 2 * lengths**0.5)
    assert_coverage(stats.estimate(tally_arrays(totals, lengths)), 3)


@pytest.mark.parametrize("size", SAMPLE_SIZES)
def test_positive_mean_interval_coverage_with_skewed_data(size, rng):
    assert_coverage(stats.estimate_non_negative_mean(tally_arrays(rng.exponential(2, (size, TRIAL_COUNT)))), 2)


@pytest.mark.parametrize("size", SAMPLE_SIZES)
@pytest.mark.parametrize("accuracy", [0.01, 0.5, 0.9, 0.97, 0.99])
def test_proportion_interval_coverage_with_inputs_and_correlated_tokens(size, accuracy, rng):
    assert_coverage(stats.estimate_proportion(tally_arrays(rng.random((size, TRIAL_COUNT)) < accuracy)), accuracy)
    lengths = draw_lengths(rng, size)
    hits = rng.binomial(lengths, rng.beta(20 * accuracy, 20 * (1 - accuracy), lengths.shape))
    assert_coverage(stats.estimate_proportion(tally_arrays(hits, lengths)), accuracy)


@pytest.mark.parametrize("size", SAMPLE_SIZES)
@pytest.mark.parametrize(("loss_rate", "gain_rate"), [(0.01, 0), (0.05, 0), (0.15, 0.01), (0.3, 0.2), (0.9, 0)])
def test_paired_accuracy_change_interval_coverage(size, loss_rate, gain_rate, rng):
    changes = rng.choice([-1, 1, 0], (size, TRIAL_COUNT), p=[loss_rate, gain_rate, 1 - loss_rate - gain_rate])
    interval = stats.estimate_proportion_change(tally_arrays(changes))
    assert_coverage(interval, gain_rate - loss_rate)
    assert (interval.high > interval.low).all()


@pytest.mark.parametrize("window_counts", [[10, 10, 10, 10], [30, 10, 5, 1]])
def test_clustered_interval_coverage_with_windows_of_four_documents(window_counts, rng):
    documents = np.repeat(range(4), window_counts)
    clusters, shape = (torch.as_tensor(documents), 4), (len(documents), TRIAL_COUNT)
    losses = rng.normal(3, 0.5, (4, TRIAL_COUNT))[documents] + rng.normal(0, 0.3, shape)
    assert_coverage(stats.estimate(tally_arrays(losses, clusters=clusters)), 3)
    hits = rng.binomial(32, rng.beta(9, 1, (4, TRIAL_COUNT))[documents])
    assert_coverage(stats.estimate_proportion(tally_arrays(hits, np.full(shape, 32), clusters)), 0.9)


@pytest.mark.slow
@pytest.mark.parametrize("size", SAMPLE_SIZES)
def test_probe_interval_coverage_with_shuffled_labels(size, rng):
    labels = np.arange(size) % 2
    readouts = [classify(rng.normal(size=(size, 16)), rng.permutation(labels), method="centroid") for _ in range(300)]
    assert np.mean([readout.low <= 0.5 <= readout.high for readout in readouts]) >= 0.92
    assert np.mean([readout.low > readout.chance for readout in readouts]) <= 0.025


@pytest.mark.parametrize(("hit_count", "size"), [(0, 9), (1, 9), (30, 32), (32, 32)])
def test_proportion_interval_matches_clopper_pearson_for_independent_hits(hit_count, size):
    _, low, high = stats.estimate_proportion(tally_arrays(np.arange(size) < hit_count))
    assert (float(low), float(high)) == pytest.approx(scipy.stats.binomtest(hit_count, size).proportion_ci())


def test_p_and_q_values_match_scipy(rng):
    values = rng.normal(np.linspace(0, 1, 30), 1, (12, 30))
    p_values = stats.compute_p_values(tally_arrays(values)).numpy()
    np.testing.assert_allclose(p_values, scipy.stats.ttest_1samp(values, 0).pvalue)
    expected = [np.nan, *scipy.stats.false_discovery_control(p_values)]
    np.testing.assert_allclose(stats.compute_q_values(np.array([np.nan, *p_values])), expected)


@given(st.lists(st.integers(-1, 2), min_size=4, max_size=12), st.integers(1, 3))
def test_cluster_spanning_batches_counts_as_one_input(indices, split):
    indices, values = torch.tensor([-1, *indices]), torch.arange(len(indices) + 1.0).square()
    sums = sum(stats.tally(values[rows], clusters=(indices[rows], 3)) for rows in (slice(split), slice(split, None)))
    units = pd.Series(values.numpy()).groupby(
        [int(index) if index >= 0 else -1 - row for row, index in enumerate(indices)]
    )
    expected = stats.estimate(tally_arrays(units.sum().to_numpy(copy=True), units.size().to_numpy(copy=True)))
    torch.testing.assert_close(stats.estimate(sums), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["heads", "knockout", "registers", "stream", "diff"])
@pytest.mark.parametrize("kind", ["texts", "ids"])
def test_duplicate_inputs_do_not_narrow_intervals(name, kind):
    model, texts = tiny.build_text_model("gpt2"), ["the flour and the water", "a b a c b", "the harbour at the seven"]
    ids = torch.tensor([[5, 9, 5, 30], [7, 8, 8, 12], [6, 6, 40, 6]])
    once, repeated = (texts, texts * 3) if kind == "texts" else (ids, ids.repeat(3, 1))
    options = {"model_b": tiny.build_text_model("gpt2", seed=1)} if name == "diff" else {}
    expected, actual = (getattr(cutaway, name)(model, data=data, batch_size=2, **options) for data in (once, repeated))
    table_name, column = {
        "heads": ("heads", "low"),
        "knockout": ("knockouts", "change_low"),
        "registers": ("attention", "low"),
        "stream": ("updates", "norm_high"),
        "diff": ("layers", "high"),
    }[name]
    assert expected.tables[table_name][column].gt(0).any() or name == "knockout"
    pd.testing.assert_series_equal(actual.tables[table_name][column], expected.tables[table_name][column], atol=1e-3)


def test_duplicate_image_files_count_once(tmp_path):
    model = tiny_vision.build_planted_model()
    for index, image in enumerate(tiny_vision.make_red_patch_images(3)[0]):
        for directory, name in (("once", "a"), ("twice", "a"), ("twice", "b")):
            (tmp_path / directory).mkdir(exist_ok=True)
            image.save(tmp_path / directory / f"{name}{index}.bmp")
    once, twice = (cutaway.lesion(model, tmp_path / name).tables["deletions"].kl_high for name in ("once", "twice"))
    pd.testing.assert_series_equal(twice, once, atol=1e-4)


def test_single_long_text_has_no_interval_and_is_pruned_on_disjoint_halves():
    result = cutaway.lesion(tiny.build_text_model("gpt2"), ["the flour and the water " * 12], max_length=16, remove=1)
    roles = result.tables["split"].role.tolist()
    assert result.tables["deletions"].loss_low.isna().all() and f"1 text in {len(roles)} windows" in result.finding
    assert roles == sorted(roles) and roles.count("choosing") == len(roles) // 2
    with pytest.raises(cutaway.CutawayError, match="at least two distinct inputs"):
        cutaway.lesion(tiny.build_text_model("gpt2"), ["the flour"] * 4, remove=1)


def test_register_is_not_evaluated_without_held_out_images():
    result = cutaway.registers(
        tiny_vision.build_planted_model(), tiny_vision.make_red_patch_images(1)[0] * 2, probes=False
    )
    assert "neurons" in result.tables and "cure" not in result.tables and result.html()


def test_null_effect_ablations_are_not_significant_after_fdr_correction():
    def draw_noise(logits, batch):
        return torch.randn(len(batch), generator=generator)

    generator, model = torch.Generator().manual_seed(0), tiny.build_text_model("gpt2", num_attention_heads=32)
    result = cutaway.knockout(model, torch.arange(10, 90).view(20, 4), metric=draw_noise)
    table = result.tables["knockouts"]
    assert (table.change_low * table.change_high > 0).any() and table.change_q.min() > 0.05
    assert "0 ablations raise it and 0 lower it" in result.finding


def test_offset_masses_sum_to_at_most_one_per_head():
    offsets = cutaway.heads(tiny.build_text_model("gpt2"), ["a b c", "the flour and"]).tables["offsets"]
    sums = offsets.groupby(["layer", "head"]).mass.sum()
    assert sums.between(0.9, 1 + 1e-6).all() and offsets.query("offset > 0").mass.isna().all()


def test_probe_ignores_negative_labels(rng):
    features, labels = rng.normal(size=(60, 4)), np.arange(60) % 3
    expected = classify(features[labels < 2], labels[labels < 2])
    assert classify(features, np.where(labels == 2, -100, labels)) == expected
    assert classify(features[labels < 2], 2 * labels[labels < 2] - 1) == expected
