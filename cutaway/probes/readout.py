"""Cross-validated linear probes for classification and regression."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.errors import raise_unless
from cutaway.probes.logistic import compute_principal_components, predict_out_of_fold
from cutaway.probes.stats import Estimate, estimate_non_negative_mean, estimate_proportion, tally

RIDGE_PENALTIES = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)  # per training sample
# Samples in different folds are in each other's training set, so their errors are correlated. If the features have no
# signal, the variance of a cross-validated score is then up to twice that of independent errors.
CROSS_VALIDATION_VARIANCE_FACTOR = 2.0


@dataclass(frozen=True)
class ProbeResult:
    """The cross-validated score of a probe. Every sample is held out once.

    Attributes:
        score: The accuracy for `classify`, or the root-mean-square error for `regress`.
        low: The lower bound of the 95% confidence interval over groups.
        high: The upper bound of that interval.
        spread: The standard deviation of the score over folds.
        chance: The score of always predicting the majority class, or the training mean.
        samples: The number of scored samples.
        predictions: The out-of-fold prediction for each sample.
    """

    score: float
    low: float
    high: float
    spread: float
    chance: float
    samples: int
    predictions: np.ndarray = field(repr=False, compare=False)


@dataclass(frozen=True)
class LinearMap:
    """An affine map of (sample, width) features. For a classifier, the argmax of the output is the predicted class."""

    feature_mean: Tensor  # (width,)
    weight: Tensor  # (width, output)
    bias: Tensor  # (output,)

    def __call__(self, features: Tensor) -> Tensor:
        return (features.to(self.weight) - self.feature_mean) @ self.weight + self.bias


def classify(
    features: Any,
    labels: Any,
    *,
    groups: Any = None,
    method: Literal["linear", "centroid"] = "linear",
    penalty: float = 1.0,
    folds: int = 5,
    seed: int = 0,
) -> ProbeResult:
    """Cross-validates a linear probe that predicts `labels` from `features`.

    Args:
        features: A (sample, width) tensor or array.
        labels: One class per sample, as numbers or strings. Samples with a negative number, such as -100, are
            ignored, unless the only labels are -1 and 1.
        groups: Per sample, the id of the image or text that it came from. A group is never split between training
            and testing. By default each sample is a group.
        method: "linear" is logistic regression. "centroid" is the nearest class mean of the centered, normalized
            features.
        penalty: The L2 penalty of logistic regression, the inverse of scikit-learn's C.
        folds: The number of cross-validation folds.
        seed: The seed for assigning groups to folds.

    Returns:
        The held-out accuracy, with its confidence interval, chance level and predictions.

    Raises:
        CutawayError: If `method` or `penalty` is invalid, the shapes do not match, `features` is not finite, or there
            are fewer than two classes, groups or folds.
    """
    raise_unless(method in ("linear", "centroid"), f"`method` must be 'linear' or 'centroid', got {method!r}.")
    raise_unless(penalty > 0, f"`penalty` must be above 0, got {penalty}.")
    raise_unless(_to_numpy(labels).ndim == 1, "`labels` must be one-dimensional, with one label per sample.")
    predictions = _to_numpy(labels).copy()  # an ignored sample keeps its label
    features, groups = _validate_probe_inputs(features, len(predictions), groups)
    labeled_mask = find_labeled_samples(predictions)
    classes, class_indices = np.unique(predictions[labeled_mask], return_inverse=True)
    features, groups = features[labeled_mask], groups[labeled_mask]
    raise_unless(len(classes) > 1, f"`labels` must contain at least two classes, got {len(classes)}.")
    fold_indices = assign_folds(groups, folds, seed, strata=class_indices)
    if method == "linear":
        label_sets, fold_tensor = torch.as_tensor(class_indices)[None], torch.as_tensor(fold_indices)
        predicted_indices = _to_numpy(predict_out_of_fold(features, label_sets, fold_tensor, len(classes), penalty)[0])
    else:
        predicted_indices = np.empty_like(class_indices)
        for test_mask in (fold_indices == fold for fold in range(fold_indices.max() + 1)):
            train_labels = torch.as_tensor(class_indices[~test_mask], device=features.device)
            probe = fit_nearest_centroid_classifier(features[~test_mask], train_labels)
            predicted_indices[test_mask] = _to_numpy(probe(features[test_mask]).argmax(1))
    correct = (predicted_indices == class_indices).astype(float)
    low, high = compute_grouped_confidence_interval(correct, groups, estimate_proportion)
    fold_std, chance = (
        float(_compute_group_means(correct, fold_indices).std(ddof=1)),
        float(np.bincount(class_indices).max() / len(class_indices)),
    )
    predictions[labeled_mask] = classes[predicted_indices]
    return ProbeResult(float(correct.mean()), low, high, fold_std, chance, len(correct), predictions)


def regress(features: Any, targets: Any, *, groups: Any = None, folds: int = 5, seed: int = 0) -> ProbeResult:
    """Cross-validates a ridge regression probe. The penalty is selected within each fold's training set.

    Args:
        features: A (sample, width) tensor or array.
        targets: One or more numbers per sample.
        groups: Per sample, the id of the image or text that it came from. A group is never split between training
            and testing. By default each sample is a group.
        folds: The number of cross-validation folds.
        seed: The seed for assigning groups to folds.

    Returns:
        The held-out root-mean-square error, with its confidence interval, chance level and predictions.

    Raises:
        CutawayError: If the shapes do not match, `features` or `targets` is not finite, or there are fewer than two
            groups or folds.
    """
    target_array = _to_numpy(targets)
    features, groups = _validate_probe_inputs(features, len(target_array), groups)
    raise_unless(np.isfinite(target_array).all(), "`targets` contains NaN or infinite values.")
    expected = torch.tensor(target_array.reshape(len(target_array), -1)).to(features)
    fold_indices = assign_folds(groups, folds, seed)
    predicted, train_means = torch.empty_like(expected), torch.empty_like(expected)
    for test_mask in (fold_indices == fold for fold in range(fold_indices.max() + 1)):
        penalty = _select_ridge_penalty(features[~test_mask], expected[~test_mask], groups[~test_mask], seed)
        predicted[test_mask] = fit_ridge(features[~test_mask], expected[~test_mask], [penalty])[0](features[test_mask])
        train_means[test_mask] = expected[~test_mask].mean(0)
    squared_errors = (predicted - expected).square().mean(1).cpu().double().numpy()
    low, high = np.sqrt(
        compute_grouped_confidence_interval(squared_errors, groups, estimate_non_negative_mean)
    ).tolist()
    fold_std = float(np.sqrt(_compute_group_means(squared_errors, fold_indices)).std(ddof=1))
    chance = float((train_means - expected).square().mean().sqrt())
    predictions = predicted.cpu().numpy().reshape(target_array.shape)
    return ProbeResult(
        float(np.sqrt(squared_errors.mean())), low, high, fold_std, chance, len(target_array), predictions
    )


@torch.no_grad()
def fit_nearest_centroid_classifier(features: Tensor, labels: Tensor) -> LinearMap:
    """Fits a nearest-centroid classifier by cosine similarity, on centered and L2-normalized features."""
    features = features.float()
    feature_mean = features.mean(0)
    present_classes, labels = labels.unique(return_inverse=True)
    class_sums = features.new_zeros(len(present_classes), len(feature_mean)).index_add(
        0, labels, F.normalize(features - feature_mean)
    )
    return _expand_to_all_classes(
        LinearMap(feature_mean, F.normalize(class_sums).T, class_sums.new_zeros(len(present_classes))), present_classes
    )


@torch.no_grad()
def fit_ridge(features: Tensor, targets: Tensor, penalties: list[float]) -> list[LinearMap]:
    """Fits ridge regression of (sample, output) `targets` on standardized features, once for each of `penalties`."""
    feature_mean, scale, standardized, eigenvectors, eigenvalues = compute_principal_components(features)
    target_mean, projection = targets.float().mean(0), scale[:, None] * eigenvectors
    cross_products = eigenvectors.T @ (standardized.T @ (targets.float() - target_mean))
    return [
        LinearMap(feature_mean, projection @ (cross_products / (eigenvalues + penalty)[:, None]), target_mean)
        for penalty in penalties
    ]


def _select_ridge_penalty(features: Tensor, targets: Tensor, groups: np.ndarray, seed: int) -> float:
    """Returns the penalty with the lowest squared error on a validation set of a quarter of the groups."""
    if len(np.unique(groups)) < 2:
        return float(len(features))
    validation_mask = assign_folds(groups, 4, seed) == 0
    penalties = [penalty * len(features) for penalty in RIDGE_PENALTIES]
    probes = fit_ridge(features[~validation_mask], targets[~validation_mask], penalties)
    errors = [float((probe(features[validation_mask]) - targets[validation_mask]).square().sum()) for probe in probes]
    return penalties[np.argmin(errors)]


def find_labeled_samples(labels: np.ndarray) -> np.ndarray:
    """Returns a mask that is false on negative numbers, such as -100, unless the only labels are -1 and 1."""
    if np.issubdtype(labels.dtype, np.number) and set(labels.tolist()) != {-1, 1}:
        return ~(labels < 0)
    return np.ones(len(labels), bool)


def _to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return (values.float() if values.is_floating_point() else values).numpy(force=True)
    return np.asarray(values)


def _validate_probe_inputs(features: Any, sample_count: int, groups: Any) -> tuple[Tensor, np.ndarray]:
    """Returns `features` as a float tensor, and `groups` as zero-based indices."""
    features = features.detach().float() if isinstance(features, Tensor) else torch.tensor(_to_numpy(features)).float()
    groups = np.arange(sample_count) if groups is None else _to_numpy(groups)
    raise_unless(
        features.ndim == 2 and len(features) == len(groups) == sample_count,
        f"Expected (sample, width) features with a target and a group per sample, but got features of shape "
        f"{tuple(features.shape)}, {sample_count} targets and {len(groups)} groups.",
    )
    raise_unless(features.isfinite().all(), "The features contain NaN or infinite values.")
    return features, np.unique(groups, return_inverse=True)[1]


def assign_folds(groups: np.ndarray, fold_count: int, seed: int, strata: np.ndarray | None = None) -> np.ndarray:
    """Returns each sample's fold index. Shuffled groups are assigned round-robin, stratified by `strata`."""
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    raise_unless(
        fold_count > 1 and len(first_indices) > 1,
        f"A probe requires at least two folds and two groups, got {fold_count} and {len(first_indices)}.",
    )
    order = np.random.default_rng(seed).permutation(len(first_indices))
    if strata is not None:
        order = order[np.argsort(strata[first_indices][order], kind="stable")]
    return (np.argsort(order) % fold_count)[group_indices]


def _compute_group_means(values: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    return np.bincount(group_indices, values) / np.bincount(group_indices)


def compute_grouped_confidence_interval(
    values: np.ndarray, groups: np.ndarray, estimator: Callable[..., Estimate]
) -> tuple[float, float]:
    """Returns the confidence interval of the mean of `values`, with `groups` as the independent units."""
    group_totals, group_sizes = torch.tensor(np.bincount(groups, values)), torch.tensor(np.bincount(groups))
    _, low, high = estimator(tally(group_totals, group_sizes), CROSS_VALIDATION_VARIANCE_FACTOR)
    return float(low), float(high)


def _expand_to_all_classes(probe: LinearMap, present_classes: Tensor) -> LinearMap:
    """Moves the outputs of `probe` to the indices `present_classes`. Absent classes get a bias of -inf."""
    class_count = int(present_classes.max()) + 1
    weight = probe.weight.new_zeros(len(probe.weight), class_count).index_copy(1, present_classes, probe.weight)
    bias = probe.bias.new_full((class_count,), -torch.inf).index_copy(0, present_classes, probe.bias)
    return LinearMap(probe.feature_mean, weight, bias)
