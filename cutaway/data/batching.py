"""The dataset and batch interfaces that analyses use, with sampling and the clustering of dependent inputs.

Windows of one document, and identical inputs, are not statistically independent. They form a cluster.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from cutaway.backends.devices import HOST_DEVICE, copy_to_device
from cutaway.backends.prefetch import prefetch_items
from cutaway.errors import raise_unless

MAX_CLUSTERS = 128  # further clusters are merged, which preserves independence and bounds the size of a tally


@dataclass(frozen=True)
class Batch:
    """A batch of model inputs. Text is always padded on the right.

    Attributes:
        inputs: The model's keyword arguments: `input_ids` and related tensors, or `pixel_values`.
        index: Each row's index in its dataset.
        real: (batch, token) mask that is false on padding. None for images.
        special: (batch, token) mask of special tokens, such as [CLS] and <s>. None for images.
        masks: The task's (batch, token) masks, by name.
        cluster_indices: (batch,) index of each row's cluster, or -1 for an independent input.
        cluster_count: The number of clusters in the dataset.
    """

    inputs: dict[str, Tensor]
    index: list[int]
    real: Tensor | None = None
    special: Tensor | None = None
    masks: dict[str, Tensor] = field(default_factory=dict)
    cluster_indices: Tensor | None = None
    cluster_count: int = 0

    @property
    def clusters(self) -> tuple[Tensor, int] | None:
        """The `clusters` argument of `tally`, or None if all inputs are independent."""
        return None if self.cluster_indices is None else (self.cluster_indices, self.cluster_count)

    def __len__(self) -> int:
        return len(self.index)

    def to(self, device: torch.device) -> Self:
        """Returns the batch with all tensors on `device`."""
        return self.map_tensors(lambda tensor: copy_to_device(tensor, device))

    def select_rows(self, rows: range, length: int | None = None) -> Self:
        """Selects consecutive rows.

        Args:
            rows: The row indices.
            length: Truncate text to this many tokens; by default to the longest selected row.

        Returns:
            A batch of these rows.
        """
        row_slice, padded_length = slice(rows.start, rows.stop), None if self.real is None else self.real.shape[1]
        if length is None and self.real is not None and len(rows) < len(self):
            length = int(self.real[row_slice].sum(1).max())

        def slice_tensor(tensor: Tensor) -> Tensor:
            return tensor[row_slice, :length] if tensor.shape[1:2] == (padded_length,) else tensor[row_slice]

        return replace(self.map_tensors(slice_tensor), index=self.index[row_slice])

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Returns a batch with `function` applied to each tensor."""
        changes: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                changes[name] = function(value)
            elif isinstance(value, dict):
                changes[name] = {key: function(tensor) for key, tensor in value.items()}
        return replace(self, **changes)


class MemoryEstimator(Protocol):
    def estimate_bytes(self, inputs: Mapping[str, Tensor]) -> int:
        """Returns the peak memory of a forward pass on `inputs`."""


class InputDataset(ABC):
    """A fixed list of inputs, loaded one batch at a time.

    Attributes:
        source: Describes the data source in the report.
        names: Each input's text or file name.
        source_indices: Each input's index in the source, before sampling, filtering and splitting into windows.
        labels: Each input's label, as written in the data.
        all_labels: The labels of the whole source, of which this dataset may be a sample.
        class_names: The names by class index, if the source has integer labels with names.
        targets: (input, ...) targets that came as numbers.
        token_targets: The same as (input, token, ...), padded, if each token has one.
        notes: Notes for the report on skipped or truncated inputs.
        device: The target device, which determines the default batch size.
        memory_estimator: Estimates the memory that the model needs for a batch.
    """

    source: str
    names: list[str]
    source_indices: list[int]
    labels: list[str] | None = None
    all_labels: list[str] | None = None
    class_names: list[str] | None = None
    targets: Tensor | None = None
    token_targets: Tensor | None = None
    notes: list[str]
    device: torch.device = HOST_DEVICE
    memory_estimator: MemoryEstimator | None = None

    def __len__(self) -> int:
        return len(self.names)

    @property
    @abstractmethod
    def source_keys(self) -> Sequence[Hashable]:
        """One key per input. Keys are equal for windows of the same document and for identical inputs."""

    def list_files(self) -> Iterable[Path]:
        """Returns the files that `load_batch` reads while the analysis runs."""
        return []

    def make_batch_indices(
        self, batch_size: int | None = None, indices: Sequence[int] | None = None
    ) -> list[list[int]]:
        """Groups `indices` (by default all) into batches. The default `batch_size` is tuned for the device."""
        raise_unless(batch_size is None or batch_size > 0, f"`batch_size` must be at least 1, got {batch_size}.")
        return self.group_into_batches(range(len(self)) if indices is None else indices, batch_size)

    @abstractmethod
    def group_into_batches(self, indices: Sequence[int], batch_size: int | None) -> list[list[int]]:
        """Returns the input indices of each batch."""

    @abstractmethod
    def load_batch(self, indices: Sequence[int]) -> Batch:
        """Loads the inputs at `indices` on the CPU."""

    def iter_batches(self, batch_indices: Iterable[Sequence[int]]) -> Iterator[Batch]:
        """Yields one batch per entry of `batch_indices`, prefetched so that loading overlaps the forward pass."""
        return prefetch_items(self.load_batch, batch_indices)


def sample_indices(total: int, count: int | None, seed: int) -> list[int]:
    """Returns a sorted random sample of `count` indices below `total`, or all of them if `count` is None or larger."""
    raise_unless(count is None or count > 0, f"`count` must be at least 1, got {count}.")
    if count is None or count >= total:
        return list(range(total))
    return sorted(np.random.default_rng(seed).choice(total, count, replace=False).tolist())


def split_into_batches(indices: Sequence[int], batch_size: int) -> list[list[int]]:
    """Splits `indices` into consecutive batches of max(`batch_size`, 1)."""
    step = max(batch_size, 1)
    return [list(indices[start : start + step]) for start in range(0, len(indices), step)]


def assign_clusters_by_key(keys: Sequence[Hashable]) -> tuple[Tensor, int] | None:
    """Returns each input's cluster index (-1 for a unique key) and the cluster count, or None if no key repeats."""
    repeated_keys = [key for key, count in Counter(keys).items() if count > 1]
    cluster_by_key = {key: index % MAX_CLUSTERS for index, key in enumerate(repeated_keys)}
    return (
        (torch.tensor([cluster_by_key.get(key, -1) for key in keys]), min(len(repeated_keys), MAX_CLUSTERS))
        if cluster_by_key
        else None
    )


def resolve_key_collisions(
    cheap_keys: Sequence[Hashable], compute_exact_key: Callable[[int], Hashable]
) -> list[Hashable]:
    """Returns keys that are equal only for identical inputs. Calls `compute_exact_key(index)` only on a collision."""
    counts = Counter(cheap_keys)
    return [(key, compute_exact_key(index) if counts[key] > 1 else None) for index, key in enumerate(cheap_keys)]
