"""Token norms in the residual stream, high-norm outlier detection, and the similarity of neighboring patches."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.errors import raise_unless

HISTOGRAM_RANGE = (-12, 28)  # log2 of the norm
BINS_PER_OCTAVE = 1024


@dataclass(frozen=True)
class OutlierRule:
    """A threshold that classifies tokens as high-norm outliers.

    Attributes:
        ratio: The threshold as a multiple of the median token norm of the same input.
        norm: An absolute threshold, which overrides `ratio`.

    Raises:
        CutawayError: If `ratio` is not finite and above 1, or `norm` is not finite and above 0.
    """

    ratio: float = 5.0
    norm: float | None = None

    def __post_init__(self) -> None:
        raise_unless(1 < self.ratio < torch.inf, f"`ratio` must be a finite number above 1, got {self.ratio}.")
        raise_unless(
            self.norm is None or 0 < self.norm < torch.inf, f"`norm` must be above 0 and finite, got {self.norm}."
        )

    def __call__(self, norms: Tensor) -> Tensor:
        """Detects outliers.

        Args:
            norms: (..., token) norms. NaN denotes padding, which is never an outlier.

        Returns:
            A (..., token) mask that is true on outliers.
        """
        return norms > self.threshold(norms)

    def threshold(self, norms: Tensor) -> Tensor:
        """Computes each input's outlier threshold.

        Args:
            norms: (..., token) norms. NaN denotes padding.

        Returns:
            The (..., 1) norm above which a token is an outlier.
        """
        if self.norm is None:
            return self.ratio * compute_median_norm(norms)
        return torch.full_like(norms[..., :1], self.norm)

    def __str__(self) -> str:
        return f"over {self.ratio:g} times the median norm" if self.norm is None else f"a norm over {self.norm:g}"


def token_norms(stream: Tensor) -> Tensor:
    """Computes the L2 norm of each token.

    Args:
        stream: (..., token, width) residual stream.

    Returns:
        The (..., token) norms, in at least float32 precision.
    """
    return torch.linalg.vector_norm(stream, dim=-1, dtype=torch.promote_types(stream.dtype, torch.float32))


def neighbour_similarity(patches: Tensor) -> Tensor:
    """Computes each patch's mean cosine similarity to its horizontal and vertical neighbors.

    Args:
        patches: (..., row, column, width) patch embeddings.

    Returns:
        The (..., row, column) similarities. Border patches average over fewer neighbors, and a 1 x 1 grid gives NaN.
    """
    unit_vectors = F.normalize(patches.float(), dim=-1)
    vertical = (unit_vectors[..., 1:, :, :] * unit_vectors[..., :-1, :, :]).sum(-1)
    horizontal = (unit_vectors[..., 1:, :] * unit_vectors[..., :-1, :]).sum(-1)

    def sum_incident_edges(vertical: Tensor, horizontal: Tensor) -> Tensor:
        return (
            F.pad(vertical, (0, 0, 1, 0))
            + F.pad(vertical, (0, 0, 0, 1))
            + F.pad(horizontal, (1, 0))
            + F.pad(horizontal, (0, 1))
        )

    return sum_incident_edges(vertical, horizontal) / sum_incident_edges(
        torch.ones_like(vertical), torch.ones_like(horizontal)
    )


def reshape_to_tokens(hidden_states: Tensor) -> Tensor:
    """Returns a (batch, token, width) tensor. Any other rank, such as a feature map, is flattened to one token."""
    return hidden_states if hidden_states.ndim == 3 else hidden_states.reshape(len(hidden_states), 1, -1)


def compute_median_norm(norms: Tensor) -> Tensor:
    """Returns each input's median as (..., 1), ignoring NaN.

    For an even token count this is the lower median, since averaging would hide the outlier of a two-token text.
    """
    return norms.nanmedian(-1, keepdim=True).values


def compute_max_norm_ratio(norms: Tensor) -> Tensor:
    """Returns each input's maximum norm divided by its median, reducing the last axis."""
    return norms.nan_to_num().amax(-1) / compute_median_norm(norms)[..., 0]


def compute_norm_histogram(norms: Tensor) -> Tensor:
    """Counts (row, token) norms in logarithmic bins over `HISTOGRAM_RANGE`, ignoring NaN.

    Histograms are additive across batches, so the median of any number of tokens takes constant memory.
    """
    low, high = HISTOGRAM_RANGE
    bin_count = (high - low) * BINS_PER_OCTAVE
    bin_indices = ((norms.log2() - low) * BINS_PER_OCTAVE).nan_to_num().clamp(0, bin_count - 1).long()
    return bin_indices.new_zeros(len(norms), bin_count).scatter_add_(1, bin_indices, (~norms.isnan()).long())


def compute_histogram_median(counts: Tensor) -> Tensor:
    """Returns each row's median. The error is at most one bin width (0.07%), and typically a tenth of that."""
    cumulative_counts = counts.cumsum(1)
    median_rank = (cumulative_counts[:, -1:] + 1) // 2
    bin_index = torch.searchsorted(cumulative_counts, median_rank)
    bin_fraction = 1 - (cumulative_counts.gather(1, bin_index) - median_rank + 0.5).double() / counts.gather(
        1, bin_index
    )
    return (2 ** (HISTOGRAM_RANGE[0] + (bin_index + bin_fraction) / BINS_PER_OCTAVE))[:, 0]
