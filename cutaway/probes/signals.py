"""Smoothness measures for sampled curves and surfaces."""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from cutaway.backends.precision import to_float64

CURVATURE_TOLERANCE = 1e-6  # a smaller relative second difference may be float32 rounding error


def compute_autocorrelation(signals: Tensor, max_lag: int) -> Tensor:
    """Maps (..., point) signals to their (..., lag) autocorrelation at lags 0 to `max_lag`.

    Each signal is centered on its mean. A constant signal gives NaN.
    """
    signals = to_float64(signals)
    centered = signals - signals.mean(-1, keepdim=True)
    point_count = signals.shape[-1]
    products = [(centered[..., lag:] * centered[..., : point_count - lag]).sum(-1) for lag in range(max_lag + 1)]
    return torch.stack(products, -1) / products[0][..., None]


def compute_cosine_by_lag(vectors: Tensor) -> Tensor:
    """Maps (point, width) vectors to the mean cosine similarity of the pairs at each lag 0, 1, 2 and so on."""
    vectors = to_float64(vectors)
    unit_vectors = vectors / vectors.norm(dim=1, keepdim=True)
    cosines = unit_vectors @ unit_vectors.T
    return torch.stack([cosines.diagonal(lag).mean() for lag in range(len(vectors))])


def find_first_downward_crossing(x: np.ndarray, y: np.ndarray, level: float) -> float:
    """Returns the interpolated x at which `y` first falls below `level`. NaN if it starts below or never crosses."""
    index = int(np.argmax(y < level))
    if index == 0:
        return math.nan
    return float(np.interp(level, y[[index, index - 1]], x[[index, index - 1]]))


def compute_roughness(values: np.ndarray) -> float:
    """Measures the non-convexity of a curve or surface on a uniform grid: 0 if it is convex, near 1 for noise.

    The curvature at a point is the second difference along a grid axis, divided by the summed magnitude of its three
    values, since a corner where the loss diverges would otherwise dominate. Roughness is twice the fraction of the
    total absolute curvature that is negative. NaN values are skipped, and zero curvature everywhere gives NaN.
    """
    triples = np.concatenate([sliding_window_view(values, 3, axis).reshape(-1, 3) for axis in range(values.ndim)])
    triples = triples[np.abs(triples).sum(1) > 0]
    curvatures = triples @ [1, -2, 1] / np.abs(triples).sum(1)
    curvatures = curvatures[np.abs(curvatures) > CURVATURE_TOLERANCE]
    return (
        float(2 * np.abs(curvatures[curvatures < 0]).sum() / np.abs(curvatures).sum()) if len(curvatures) else math.nan
    )


def count_local_minima(values: np.ndarray) -> int:
    """Counts the interior grid points that are lower than all their neighbors, including diagonal ones."""
    windows = sliding_window_view(values, (3,) * values.ndim).reshape(-1, 3**values.ndim)
    center_index = windows.shape[1] // 2
    return int((windows[:, [center_index]] < np.delete(windows, center_index, 1)).all(1).sum())
