"""95% confidence intervals, computed from sufficient statistics that are additive across batches and processes.

The independent units are inputs, or clusters of inputs with a common source. The estimator depends on the quantity:
`estimate` for a mean, `estimate_non_negative_mean` for a skewed non-negative mean, `estimate_proportion` for a
proportion, and `estimate_proportion_change` for a paired difference of proportions.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cutaway.backends.precision import to_float64

MOMENT_COUNT = 6  # the leading rows of a tally; a total and a count for each cluster follow
UPPER_QUANTILE, NORMAL_QUANTILE = 0.975, 1.959963984540054

Clusters = tuple[Tensor, int]  # each input's cluster index, or -1 if it is independent; and the number of clusters


class Estimate(NamedTuple):
    """A mean and the bounds of its 95% confidence interval."""

    mean: Tensor
    low: Tensor
    high: Tensor


class Moments(NamedTuple):
    mean: Tensor
    item_count: Tensor
    unit_count: Tensor  # Kish's effective number of independent units, which is lower if their sizes differ
    standard_error: Tensor  # the standard error of the mean; NaN for a single unit

    @property
    def degrees_of_freedom(self) -> np.ndarray:
        return (self.unit_count - 1).clamp(min=1).numpy()

    @property
    def t_quantile(self) -> Tensor:
        from scipy.special import stdtrit

        return torch.as_tensor(stdtrit(self.degrees_of_freedom, UPPER_QUANTILE))


def tally(total: Tensor, count: Tensor | None = None, clusters: Clusters | None = None) -> Tensor:
    """Computes the sufficient statistics of a pooled mean and its confidence interval.

    Args:
        total: (input, ...) sum of each input's values over its items, such as tokens.
        count: The number of items per input, broadcastable to `total`; 1 by default.
        clusters: `batch.clusters`. The inputs of one cluster count as one independent unit, even across batches.

    Returns:
        A (statistic, ...) tensor. Add the tensors of all batches, and pass the sum to `estimate`.
    """
    total = to_float64(total)
    count = torch.ones_like(total) if count is None else count.to(total.device).to(total.dtype).expand_as(total)
    if clusters is None:
        return _sum_moments(total, count)
    cluster_indices = clusters[0].to(total.device)
    pairs, is_clustered = torch.stack([total, count], 1), (cluster_indices >= 0).view(-1, *[1] * total.ndim)
    cluster_sums = pairs.new_zeros(clusters[1], *pairs.shape[1:])
    cluster_sums.index_add_(0, cluster_indices.clamp(min=0), pairs.where(is_clustered, 0))
    moments = _sum_moments(*pairs.where(~is_clustered, 0).unbind(1))
    return torch.cat([pairs.sum(0), moments[2:], cluster_sums.flatten(0, 1)])


def _sum_moments(total: Tensor, count: Tensor) -> Tensor:
    return torch.stack([total, count, total * total, total * count, count * count, (count > 0).to(total)]).sum(1)


def compute_mean_and_standard_error(sums: Tensor, variance_factor: float = 1.0) -> Moments:
    """Computes the pooled mean and its cluster-robust standard error, with the variance times `variance_factor`."""
    sums = sums.cpu()
    (total, count), cluster_sums = sums[:2], sums[MOMENT_COUNT:]
    second_moments = sums[2:MOMENT_COUNT] + _sum_moments(cluster_sums[::2], cluster_sums[1::2])[2:]
    total_squared, product, count_squared, nonempty_count = second_moments
    mean, unit_count = total / count, count**2 / count_squared
    squared_residuals = (total_squared - 2 * mean * product + mean**2 * count_squared).clamp(min=0)
    standard_error = (variance_factor * squared_residuals * unit_count / (unit_count - 1)).sqrt() / count
    return Moments(mean, count, unit_count, standard_error.where(nonempty_count > 1, torch.nan))


def estimate(sums: Tensor, bounds: tuple[float, float] | None = None, variance_factor: float = 1.0) -> Estimate:
    """Estimates the mean over all items, with a 95% Student's t interval over inputs or their clusters.

    Args:
        sums: The sum of the results of `tally`.
        bounds: The (minimum, maximum) to which the interval is clamped.
        variance_factor: Multiplies the variance, for units whose errors are correlated.

    Returns:
        The named tuple (mean, low, high). The mean is NaN if there are no items, and the interval is NaN for a single
        input.
    """
    moments = compute_mean_and_standard_error(sums, variance_factor)
    low, high = (moments.mean + sign * moments.t_quantile * moments.standard_error for sign in (-1, 1))
    return Estimate(moments.mean, *((low.clamp(*bounds), high.clamp(*bounds)) if bounds else (low, high)))


def estimate_non_negative_mean(sums: Tensor, variance_factor: float = 1.0) -> Estimate:
    """Estimates a non-negative mean, such as a KL divergence, with a gamma interval.

    For skewed values, the upper bound of Student's t interval is too low.
    """
    from scipy.special import gammaincinv

    moments = compute_mean_and_standard_error(sums, variance_factor)
    mean, shape = moments.mean, (NORMAL_QUANTILE * moments.mean / (moments.t_quantile * moments.standard_error)) ** 2
    low = mean * torch.as_tensor(gammaincinv(shape.numpy(), 1 - UPPER_QUANTILE)) / shape
    high = mean * torch.as_tensor(gammaincinv(shape.numpy() + 1, UPPER_QUANTILE)) / shape
    return Estimate(mean, *(bound.where(moments.standard_error != 0, mean) for bound in (low, high)))


def estimate_proportion(sums: Tensor, variance_factor: float = 1.0) -> Estimate:
    """Estimates a proportion with the exact Clopper-Pearson interval, at the Korn-Graubard effective sample size.

    At a proportion of 0 or 1 the items of a unit may be fully dependent, so each unit counts once.
    """
    from scipy.special import betaincinv

    moments = compute_mean_and_standard_error(sums)
    mean = moments.mean
    item_moments = moments._replace(unit_count=moments.item_count)
    sample_size = mean * (1 - mean) / moments.standard_error**2 * (item_moments.t_quantile / moments.t_quantile) ** 2
    # For independent items this is one less than their number, because of Bessel's correction.
    sample_size = (sample_size * moments.item_count / (moments.item_count - 1)).minimum(moments.item_count)
    sample_size = sample_size.where((mean != 0) & (mean != 1), moments.unit_count) / variance_factor
    successes, failures = (mean * sample_size).numpy(), ((1 - mean) * sample_size).numpy()
    low = torch.as_tensor(betaincinv(successes, failures + 1, 1 - UPPER_QUANTILE)).where(mean != 0, 0)
    high = torch.as_tensor(betaincinv(successes + 1, failures, UPPER_QUANTILE)).where(mean != 1, 1)
    return Estimate(mean, low, high)


def apply_bonett_price_adjustment(sums: Tensor) -> Tensor:
    """Applies the Bonett-Price adjustment to a paired difference of proportions: one extra item each at +1 and -1."""
    adjusted = sums.cpu().clone()
    adjusted[:MOMENT_COUNT] += tally(torch.tensor([1.0, -1.0])).view(-1, *[1] * (sums.ndim - 1))
    return adjusted.where(~compute_mean_and_standard_error(sums).standard_error.isnan(), torch.nan)


def estimate_proportion_change(sums: Tensor, variance_factor: float = 1.0) -> Estimate:
    """Estimates the mean of paired differences of -1, 0 or 1. The interval has nonzero width even if all are 0."""
    mean, (_, low, high) = (
        compute_mean_and_standard_error(sums).mean,
        estimate(apply_bonett_price_adjustment(sums), (-1, 1), variance_factor),
    )
    return Estimate(mean, low.minimum(mean), high.maximum(mean))


def estimate_mean(values: Tensor, bounds: tuple[float, float] | None = None) -> Estimate:
    """Estimates the mean over the first axis (inputs, seeds or draws)."""
    return estimate(tally(values), bounds)


def estimate_autocorrelated_mean(values: Tensor, block_count: int = 16) -> Estimate:
    """Estimates the mean of an autocorrelated sequence, with contiguous blocks as the independent units."""
    block_indices = torch.arange(len(values)) * block_count // len(values)
    return estimate(tally(values, clusters=(block_indices, block_count)))


def widen_interval_by_draw_variance(over_inputs: Estimate, draw_means: Tensor) -> Estimate:
    """Widens an interval over inputs by the independent variance between random draws (axis 0 of `draw_means`)."""
    mean, over_draws = over_inputs.mean, estimate_mean(draw_means)
    lower_margin, upper_margin = ((bound - mean).hypot(over_draws.high - over_draws.mean) for bound in over_inputs[1:])
    return Estimate(mean, mean - lower_margin, mean + upper_margin)


def compute_p_values(sums: Tensor) -> Tensor:
    """Computes two-sided p-values of Student's t-test that the mean is 0."""
    from scipy.special import stdtr

    moments = compute_mean_and_standard_error(sums)
    statistic = (moments.mean / moments.standard_error).where((moments.mean != 0) | (moments.standard_error != 0), 0)
    return 2 * torch.as_tensor(stdtr(moments.degrees_of_freedom, -statistic.abs().numpy()))


def compute_q_values(p_values: np.ndarray) -> np.ndarray:
    """Applies the Benjamini-Hochberg correction for multiple tests. NaN p-values do not count as tests.

    `scipy.stats.false_discovery_control` is equivalent, but importing it takes longer than a small analysis.
    """
    q_values, order = np.full(len(p_values), np.nan), np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    scaled = p_values[order] * len(order) / np.arange(1, len(order) + 1)
    q_values[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return q_values
