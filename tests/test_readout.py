import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cutaway.errors import CutawayError
from cutaway.probes.logistic import LogisticProblems, compute_principal_components
from cutaway.probes.norms import OutlierRule, neighbour_similarity, token_norms
from cutaway.probes.readout import classify, fit_nearest_centroid_classifier, fit_ridge, regress


def make_blobs(samples, width, classes=4, noise=1.0, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(samples) % classes
    features = rng.normal(size=(classes, width))[labels] + noise * rng.normal(size=(samples, width))
    return features * rng.uniform(0.1, 30, width) + 50, labels


@settings(max_examples=10)
@given(
    samples=st.integers(20, 120),
    width=st.integers(1, 100),
    classes=st.integers(2, 5),
    noise=st.sampled_from([0.1, 3]),
    penalty=st.sampled_from([0.01, 1, 30]),
)
def test_logistic_fits_match_scikit_learn_on_each_training_set(samples, width, classes, noise, penalty):
    features, labels = make_blobs(samples, width, classes, noise)
    features[0, 0] += 3000  # an outlier, which only the second problem trains on
    masks = np.stack([np.arange(samples) >= samples // 3, (labels != 1) | (classes == 2)])
    components = compute_principal_components(torch.tensor(features))
    problems = LogisticProblems(components, torch.tensor(labels).expand(2, -1), torch.tensor(masks), classes, penalty)
    probabilities = (problems.compute_logits(problems.solve()) + problems.offsets).softmax(1)
    for actual, mask in zip(probabilities, masks, strict=True):
        expected = make_pipeline(StandardScaler(), LogisticRegression(C=1 / penalty, tol=1e-9, max_iter=5000))
        expected.fit(features[mask], labels[mask])
        np.testing.assert_allclose(
            actual.T[mask][:, expected.classes_], expected.predict_proba(features[mask]), atol=0.01
        )


@pytest.mark.parametrize(("samples", "width"), [(200, 6), (40, 120)])
def test_ridge_fits_match_scikit_learn(samples, width):
    train_features, test_features = np.split(make_blobs(2 * samples, width, noise=3)[0], 2)
    features, targets = torch.tensor(train_features), np.sin(train_features[:, :2])
    ridge = make_pipeline(StandardScaler(), Ridge(3.0)).fit(train_features, targets)
    actual = fit_ridge(features, torch.tensor(targets), [3.0])[0](torch.tensor(test_features))
    np.testing.assert_allclose(actual, ridge.predict(test_features), atol=1e-3)


def test_nearest_centroid_uses_cosine_after_centering():
    features = torch.tensor([[90.0, 0], [-90, 0], [0, 1], [0, -1]]) + 1000
    predict_scores = fit_nearest_centroid_classifier(features, torch.tensor([0, 1, 2, 4]))
    assert predict_scores(torch.tensor([[2.0, 1], [-1, -300]]) + 1000).argmax(1).tolist() == [0, 4]


@pytest.mark.parametrize("method", ["linear", "centroid"])
def test_true_labels_are_decoded_and_shuffled_labels_score_chance(method):
    features, labels = make_blobs(200, 30)
    names = np.array(list("wxyz"))[labels]
    unshuffled = classify(features, names, method=method)
    assert unshuffled.score > 0.9 and unshuffled.low < unshuffled.high and unshuffled.chance == 0.25
    assert (unshuffled.predictions == names).mean() == unshuffled.score
    shuffled = classify(features, np.random.default_rng(0).permutation(labels), method=method)
    assert shuffled.low < shuffled.chance < shuffled.high


def test_groups_prevent_leakage_of_near_duplicates():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), 5)
    features = rng.normal(size=(60, 100))[groups] + 0.01 * rng.normal(size=(300, 100))
    labels = groups % 2
    assert classify(features, labels).score == 1
    grouped = classify(features, labels, groups=groups)
    assert grouped.low < 0.5 < grouped.high and grouped.high - grouped.low > 0.2  # 60 groups, not 300 samples
    random_targets_readout = regress(features, rng.normal(size=60)[groups], groups=groups)
    assert random_targets_readout.score == pytest.approx(random_targets_readout.chance, rel=0.15)


def test_regression_error_reaches_noise_floor():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 5))
    readout = regress(features, features[:, :3] * 2 + 0.1 * rng.normal(size=(400, 3)))
    assert readout.low < readout.score < readout.high
    assert readout.score == pytest.approx(0.1, rel=0.1) and readout.chance == pytest.approx(2, rel=0.1)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(samples=st.integers(4, 20), width=st.integers(1, 30), scale=st.sampled_from([0, 1e-3, 1e4]))
def test_degenerate_inputs_give_finite_scores_in_inference_mode(samples, width, scale):
    features, labels = make_blobs(samples, width, classes=3)
    with torch.inference_mode():
        readouts = [classify(features * scale, labels), regress(features * scale, labels)]
    assert all(
        np.isfinite([readout.score, readout.spread]).all() and readout.low <= readout.score <= readout.high
        for readout in readouts
    )


def test_invalid_probe_inputs_raise():
    features, labels = make_blobs(8, 3)
    invalid_calls = {
        "two classes": lambda: classify(features, [0] * 8),
        r"shape \(8, 3\), 7 targets": lambda: classify(features, labels[:7]),
        "NaN": lambda: regress(features * np.nan, labels),
        "two groups": lambda: classify(features, labels, groups=[0] * 8),
    }
    for message, invalid_call in invalid_calls.items():
        with pytest.raises(CutawayError, match=message):
            invalid_call()


def test_outlier_rule_is_relative_to_each_input_and_ignores_padding():
    norms = torch.tensor([[1, 1, 1, 5.1, 5], [9, 9, 9, 9, 9], [100, 2, 2, torch.nan, torch.nan]])
    assert OutlierRule()(norms).nonzero().tolist() == [[0, 3], [2, 0]]
    assert OutlierRule(norm=8)(norms).sum(1).tolist() == [0, 5, 1]


def test_half_precision_norms_do_not_overflow():
    assert token_norms(torch.full((1, 16), 30000, dtype=torch.float16)).item() == pytest.approx(120000)


def test_neighbour_similarity_matches_reference_on_non_square_grid():
    patches = torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0))
    for (row, column), actual in np.ndenumerate(neighbour_similarity(patches[None])[0].numpy()):
        neighbors = [patches[r, c] for r, c in np.ndindex(3, 5) if abs(r - row) + abs(c - column) == 1]
        expected = torch.cosine_similarity(torch.stack(neighbors), patches[row, column][None]).mean()
        assert actual == pytest.approx(expected.item(), abs=1e-6)
