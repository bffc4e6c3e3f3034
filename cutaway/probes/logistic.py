"""Fits many logistic regressions on the same features at once, such as every fold of several sets of labels.

The problems share each matrix product and one preconditioner, and the host reads a value only to test convergence.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.backends.kernels import enable_onednn_linear

MAX_ITERATIONS, CONVERGENCE_TEST_INTERVAL = 1000, 5
TOLERANCE = 1e-5  # on the preconditioned squared norm of the gradient, which estimates the remaining loss in nats
LINE_SEARCH_STEP_COUNT = 3
CURVATURE_FACTOR = 0.25  # most samples have less than the mean curvature; this value takes the fewest iterations
MAX_LOGITS_PER_CHUNK = 1 << 24
MIN_LOG_PROBABILITY = -50  # denormal numbers are slow


class PrincipalComponents(NamedTuple):
    """The PCA of standardized features. A constant feature has a `scale` of 0."""

    mean: Tensor  # (width,)
    scale: Tensor  # (width,): the inverse standard deviation
    standardized: Tensor  # (sample, width)
    eigenvectors: Tensor  # (width, component)
    eigenvalues: Tensor  # (component,): each component's sum of squares


def compute_principal_components(features: Tensor) -> PrincipalComponents:
    features = features.float()
    mean, std = features.mean(0), features.std(0, correction=0)
    scale = torch.where(std > 1e-6 * mean.abs(), 1 / std, 0)
    standardized = (features - mean) * scale
    is_wide = standardized.shape[1] > len(standardized)  # decompose the smaller of the two Gram matrices
    eigenvalues, eigenvectors = torch.linalg.eigh(
        standardized @ standardized.T if is_wide else standardized.T @ standardized
    )
    nonzero_mask = eigenvalues > 1e-7 * eigenvalues[-1]
    eigenvalues, eigenvectors = eigenvalues[nonzero_mask], eigenvectors[:, nonzero_mask]
    if is_wide:
        eigenvectors = standardized.T @ eigenvectors / eigenvalues.sqrt()
    return PrincipalComponents(mean, scale, standardized, eigenvectors, eigenvalues)


class LogisticProblems:
    """Multinomial logistic regressions with scikit-learn's objective, each standardized on its own training samples.

    Parameters have the shape (problem, class, width + 1), and end in the bias. `components` cover all samples, but
    only precondition the solver: a problem's optimum depends on its training samples alone.

    Args:
        components: The PCA of the features.
        labels: (problem, sample) zero-based class indices.
        train_masks: (problem, sample) true on each problem's training samples.
        class_count: The number of classes. One that a problem's training samples lack is never predicted.
        penalty: The inverse of scikit-learn's C.
    """

    def __init__(
        self, components: PrincipalComponents, labels: Tensor, train_masks: Tensor, class_count: int, penalty: float
    ) -> None:
        self.components, self.features = components, components.standardized
        self.masks = train_masks[:, None].to(self.features)
        self.targets = (labels[:, None] == torch.arange(class_count, device=labels.device)[:, None]) * self.masks
        self.is_present = is_present = self.targets.sum(2, keepdim=True) > 0
        self.offsets = torch.where(is_present, 0.0, -torch.inf)
        # For two classes scikit-learn fits one vector, the difference of the two here, which doubles the penalty.
        self.penalties = penalty * (1.0 + (is_present.sum(1, keepdim=True) == 2))
        counts = self.masks.sum(2, keepdim=True)
        self.means = self.masks @ self.features / counts
        # Centering comes first: a held-out outlier makes the training mean large against the training variance.
        squares = [mask @ (self.features - mean).square_() for mask, mean in zip(self.masks, self.means, strict=True)]
        variances = torch.stack(squares) / counts
        self.scales = torch.where(variances > 1e-10 * self.means.square(), variances.rsqrt(), 0)

    def compute_logits(self, parameters: Tensor) -> Tensor:
        """Returns the (problem, class, sample) logits."""
        weights = parameters[..., :-1] * self.scales
        return F.linear(weights, self.features) + (parameters[..., -1:] - (weights * self.means).sum(2, keepdim=True))

    def compute_gradient(self, parameters: Tensor, probabilities: Tensor) -> Tensor:
        errors = (probabilities - self.targets) * self.is_present
        bias_gradient = errors.sum(2, keepdim=True)
        weight_gradient = (F.linear(errors, self.features.T) - bias_gradient * self.means) * self.scales
        return torch.cat([weight_gradient + self.penalties * parameters[..., :-1], bias_gradient], 2)

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Returns the class probabilities of the training samples, and 0 for the others."""
        return logits.log_softmax(1).clamp_(min=MIN_LOG_PROBABILITY).exp_().mul_(self.masks)

    def precondition(self, gradient: Tensor, probabilities: Tensor) -> Tensor:
        """Divides `gradient` by the Hessian that would result if every sample had the mean curvature."""
        curvature = CURVATURE_FACTOR * (probabilities * (1 - probabilities)).mean((1, 2), keepdim=True).clamp(min=1e-6)
        eigenvectors, eigenvalues = self.components.eigenvectors, self.components.eigenvalues
        shrinkage = curvature * eigenvalues / (curvature * eigenvalues + self.penalties)
        correction = F.linear(
            F.linear(gradient[..., :-1], eigenvectors.T) * shrinkage.clamp(max=1 - 1e-5), eigenvectors
        )
        weights = (gradient[..., :-1] - correction) / self.penalties
        return torch.cat([weights, gradient[..., -1:] / (curvature * len(self.features))], 2)

    def solve(self) -> Tensor:
        """Returns the optimal parameters, by preconditioned conjugate gradients with a Newton line search."""
        parameters = self.features.new_zeros(*self.targets.shape[:2], self.features.shape[1] + 1)
        logits = self.offsets + torch.zeros_like(self.targets)
        probabilities = self.compute_probabilities(logits)
        direction = previous_gradient = torch.zeros_like(parameters)
        previous_norm = torch.ones_like(self.penalties)
        for iteration in range(1, MAX_ITERATIONS + 1):
            gradient = self.compute_gradient(parameters, probabilities)
            scaled_gradient = self.precondition(gradient, probabilities)
            norm = sum_products(gradient, scaled_gradient)
            if iteration % CONVERGENCE_TEST_INTERVAL == 0 and not (norm > TOLERANCE).any():
                break
            momentum = (norm - sum_products(previous_gradient, scaled_gradient)) / previous_norm.clamp(min=1e-20)
            direction = (momentum.clamp(min=0) * direction - scaled_gradient) * (norm > TOLERANCE)
            previous_gradient, previous_norm = gradient, norm
            changes = self.compute_logits(direction) * self.masks
            spread = 2 * changes.abs().amax((1, 2), keepdim=True).clamp(min=1e-20)
            weights, target_slope = direction[..., :-1], sum_products(self.targets, changes)
            for _ in range(LINE_SEARCH_STEP_COUNT):
                weighted = probabilities * changes
                means = weighted.sum(1, keepdim=True)
                slope = means.sum(2, keepdim=True) - target_slope
                slope += self.penalties * sum_products(parameters[..., :-1], weights)
                curvature = (sum_products(weighted, changes) - sum_products(means, means)).clamp(min=0)
                newton_step = -slope / (curvature + self.penalties * sum_products(weights, weights)).clamp(min=1e-20)
                # The curvature grows by at most exp(spread * step), so this damped step always lowers the loss.
                step = newton_step.sign() * (spread * newton_step.abs()).log1p() / spread
                parameters, logits = parameters.addcmul(step, direction), logits.addcmul_(step, changes)
                probabilities = self.compute_probabilities(logits)
        return parameters


def sum_products(first: Tensor, second: Tensor) -> Tensor:
    """Returns each problem's dot product, of shape (problem, 1, 1)."""
    return (first * second).sum((1, 2), keepdim=True)


@torch.no_grad()
def predict_out_of_fold(
    features: Tensor, label_sets: Tensor, fold_indices: Tensor, class_count: int, penalty: float
) -> Tensor:
    """Predicts each sample's class with a probe that was fitted on the other folds, for each set of labels.

    Args:
        features: (sample, width) finite values.
        label_sets: (set, sample) zero-based class indices, on the host.
        fold_indices: (sample,) each sample's fold, on the host.
        class_count: The number of classes.
        penalty: The inverse of scikit-learn's C.

    Returns:
        (set, sample) class indices, on the device of `features`.
    """
    components, fold_count = compute_principal_components(features), int(fold_indices.max()) + 1
    labels = label_sets.repeat_interleave(fold_count, 0).to(features.device)
    train_masks = (fold_indices != torch.arange(fold_count)[:, None]).repeat(len(label_sets), 1).to(features.device)
    chunk_size, predictions = max(MAX_LOGITS_PER_CHUNK // (class_count * len(features)), 1), []
    with enable_onednn_linear():
        for chunk_labels, masks in zip(labels.split(chunk_size), train_masks.split(chunk_size), strict=True):
            problems = LogisticProblems(components, chunk_labels, masks, class_count, penalty)
            predictions.append((problems.compute_logits(problems.solve()) + problems.offsets).argmax(1) * ~masks)
    return torch.cat(predictions).unflatten(0, (len(label_sets), fold_count)).sum(1)
