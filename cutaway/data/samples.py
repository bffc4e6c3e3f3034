"""Reads inputs that are already numbers: arrays, lists of token ids, their files, datasets and data loaders."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, RandomSampler

from cutaway.data.batching import sample_indices
from cutaway.errors import CutawayError, get_error_first_line, raise_unless
from cutaway.files import expand_user_path, get_format_suffix

ARRAY_SUFFIXES = (".npy", ".pt", ".pth")
TARGET_KEYS = ("labels", "label", "targets", "target")
UNNAMED = "input"  # the key of an input that has no name
Rows = list[Tensor] | Tensor  # one array for each input
MAX_STREAMED_INPUTS = 10**5  # from a source of unknown length, without `count`


@dataclass
class Samples:
    """Numeric inputs, one array per input, whose lengths may differ.

    Attributes:
        inputs: The arrays by keyword, or under `UNNAMED`.
        targets: An array or a scalar for each input, if the source has targets.
        target_key: The name that the targets had, if any.
        source_indices: Each input's index in the source.
        labels: Each input's class name, if the targets are strings.
    """

    inputs: dict[str, Rows]
    targets: Rows | None
    target_key: str | None
    source_indices: list[int]
    labels: list[str] | None

    @property
    def main_input(self) -> Rows:
        return self.inputs.get("input_ids", next(iter(self.inputs.values())))

    def stack_inputs(self) -> Tensor | dict[str, Tensor]:
        stacked = {name: stack_rows(name, rows) for name, rows in self.inputs.items()}
        return stacked.get(UNNAMED, stacked)


def stack_rows(name: str, rows: Rows) -> Tensor:
    if isinstance(rows, Tensor):
        return rows
    shapes = sorted({tuple(row.shape) for row in rows})
    raise_unless(len(shapes) == 1, f"Every {name} in `data` must have the same shape, got {shapes[:3]}.")
    return torch.stack(rows)


def load_array_file(source: Any) -> Any:
    """Returns the content of a .npy or .pt file, without running code from it. Any other `source` is returned as is."""
    if not isinstance(source, str | os.PathLike) or get_format_suffix(os.fspath(source)) not in ARRAY_SUFFIXES:
        return source
    path = expand_user_path(source)
    try:
        if path.suffix.lower() == ".npy":
            return np.load(path, mmap_mode="r", allow_pickle=False)
        return torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # each format fails in its own way
        raise CutawayError(f"Cannot read an array from {source}: {get_error_first_line(error)}") from error


def read_samples(source: Any, count: int | None = None, seed: int = 0) -> Samples | None:
    """Returns a seeded sample of `count` inputs, or all. Returns None if `source` does not hold numeric inputs.

    Raises:
        CutawayError: If `source` is empty or endless, or its inputs and targets differ in number.
    """
    stacked: dict[str | None, Tensor] = {}
    with torch.random.fork_rng([]):  # a dataset may augment at random, and a sampler shuffles
        torch.default_generator.manual_seed(seed)
        if isinstance(source, DataLoader):
            indices, items = _read_loader(source, count, seed)
        elif "input_ids" in (getattr(source, "column_names", None) or ()):  # a `datasets.Dataset`
            indices, items = _read_items(source, count, seed)
        elif isinstance(source, Dataset):
            first_item = next(iter(source)) if isinstance(source, IterableDataset) else source[0]
            if not _is_numeric(first_item):
                return None
            indices, items = _read_items(source, count, seed)
        elif _is_numeric(source):
            rows = _split_batch(source)
            indices, items = _read_items(rows, count, seed)
            stacked = rows.select_tensors(indices) if isinstance(rows, _BatchRows) else {}
        else:
            return None
    raise_unless(items, "`data` is empty.")
    records = list(map(_to_record, items))
    target_keys = (None, *TARGET_KEYS, *["y"] * (records[0].keys() == {"x", "y"}))
    target_key = next((key for key in target_keys if key in records[0]), "")
    labels = [str(record[target_key]) for record in records] if isinstance(records[0].get(target_key), str) else None
    try:
        columns: dict[str | None, Rows] = {
            key: stacked[key] if key in stacked else [_to_tensor(record[key]) for record in records]
            for key, value in records[0].items()
            if _is_numeric(value) or isinstance(value, int | float)
        }
    except (TypeError, ValueError, KeyError, RuntimeError) as error:
        raise CutawayError(
            f"The inputs in `data` are not all arrays of numbers: {get_error_first_line(error)}"
        ) from error
    targets = columns.pop(target_key, None)
    raise_unless(columns, "`data` holds no arrays of numbers.")
    # The name of a lone input, such as "image" or "x", need not be that of the model's parameter.
    return Samples(
        {UNNAMED if len(columns) == 1 else str(key): rows for key, rows in columns.items()},
        targets,
        target_key or None,
        indices,
        labels,
    )


def _is_numeric(value: Any) -> bool:
    """Returns whether `value` is an array, a list of numbers, or a container whose first input is one."""
    if isinstance(value, Mapping):
        has_tensors = any(isinstance(item, Tensor) and item.ndim for item in value.values())
        return "input_ids" in value or (has_tensors and not any(isinstance(item, list) for item in value.values()))
    if isinstance(value, list | tuple) and value:
        return isinstance(value[0], int | np.integer) or _is_numeric(value[0])
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf")


def _count_axes(value: Any) -> int:
    if isinstance(value, Mapping):
        return _count_axes(value["input_ids"] if "input_ids" in value else next(iter(value.values())))
    return 1 + _count_axes(value[0]) if isinstance(value, list | tuple) and value else getattr(value, "ndim", 0)


class _BatchRows(Sequence[dict[str | None, Any]]):
    """The rows of equally long `columns`, which are indexed only on demand."""

    def __init__(self, columns: Mapping[str | None, Any]) -> None:
        lengths = {str(key or "targets"): len(column) for key, column in columns.items()}
        raise_unless(
            len(set(lengths.values())) == 1, f"The parts of `data` differ in their number of inputs: {lengths}."
        )
        self.columns, self.row_count = columns, next(iter(lengths.values()))

    def __len__(self) -> int:
        return self.row_count

    def __getitem__(self, index: Any) -> Any:
        return {key: column[index] for key, column in self.columns.items()}

    def select_tensors(self, indices: list[int]) -> dict[str | None, Tensor]:
        """Returns the rows `indices` of the columns that are tensors, on their device and without a copy if all."""
        selection = slice(None) if len(indices) == self.row_count else indices
        return {key: column.detach()[selection] for key, column in self.columns.items() if isinstance(column, Tensor)}


def _split_batch(batch: Any, is_collated: bool = False) -> Sequence[Any]:
    """Returns the rows of inputs, or of an (inputs, targets) pair. A flat list of ids is one row."""
    if isinstance(batch, list) and isinstance(batch[0], Mapping) and _count_axes(batch[0]) == 1:
        return batch
    if isinstance(batch, list) and isinstance(batch[0], tuple) and _count_axes(batch[0][0]) and not is_collated:
        return batch  # of (input, target) pairs
    is_pair = isinstance(batch, list | tuple) and (
        is_collated
        or (len(batch) == 2 and _count_axes(batch[0]) > 1)
        or (isinstance(batch, tuple) and len(batch) == 3 and _count_axes(batch[0]) > 1)
    )
    columns = _to_record(tuple(batch) if is_pair else batch if isinstance(batch, Mapping) else (batch,))
    if _count_axes(next(iter(columns.values()))) == 1 and not is_collated:
        return [columns]
    return _BatchRows({key: column for key, column in columns.items() if hasattr(column, "__len__")})


def _to_record(item: Any) -> dict[str | None, Any]:
    """Returns an input, or an (input, target) pair, as a dict. A target without a name has the key None."""
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, tuple) and not isinstance(item[0], int):
        if len(item) == 3 and _is_mask_of(item[1], item[0]):
            return {"input_ids": item[0], "attention_mask": item[1], None: item[2]}
        raise_unless(
            len(item) <= 2,
            f"An item of `data` must be an input, (input, target) or (ids, mask, target), got {len(item)} values.",
        )
        record: dict[str | None, Any] = _to_record(item[0]) if isinstance(item[0], Mapping) else {UNNAMED: item[0]}
        return record | {None: item[1]} if len(item) == 2 else record
    return {UNNAMED: item}


def _is_mask_of(mask: Any, ids: Any) -> bool:
    is_aligned = isinstance(mask, Tensor) and isinstance(ids, Tensor) and mask.shape == ids.shape
    return is_aligned and bool(((mask == 0) | (mask == 1)).all())


def _to_tensor(value: Any) -> Tensor:
    if isinstance(value, np.ndarray | np.generic):  # a copy, since it may be a read-only map, or of unsigned integers
        value = np.array(value, np.int64 if value.dtype.kind in "iu" else None)
    return torch.as_tensor(value).detach().cpu()


def _read_items(source: Any, count: int | None, seed: int) -> tuple[list[int], list[Any]]:
    if not hasattr(source, "__len__") or isinstance(source, IterableDataset):
        return _take_first_items(iter(source), count)
    indices = sample_indices(len(source), count, seed)
    return indices, [source[index] for index in indices]


def _take_first_items(items: Iterator[Any], count: int | None) -> tuple[list[int], list[Any]]:
    """Returns the first `count` of `items`, since a stream cannot be sampled without reading all of it."""
    first_items = list(islice(items, count or MAX_STREAMED_INPUTS + 1))
    raise_unless(
        count or len(first_items) <= MAX_STREAMED_INPUTS,
        f"`data` is a stream of more than {MAX_STREAMED_INPUTS:,} inputs. Pass `count`.",
    )
    return list(range(len(first_items))), first_items


def _read_loader(loader: DataLoader[Any], count: int | None, seed: int) -> tuple[list[int], list[Any]]:
    """Reads through the loader's `collate_fn` in the dataset's order, so that shuffling does not change the inputs."""
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset) or loader.batch_sampler is None:
        return _take_first_items((row for batch in loader for row in _split_batch(batch, is_collated=True)), count)
    covers_dataset = isinstance(loader.sampler, RandomSampler | DistributedSampler)
    available = (
        range(len(dataset))
        if covers_dataset
        else sorted({int(index) for batch in loader.batch_sampler for index in batch})
    )
    indices = [available[position] for position in sample_indices(len(available), count, seed)]
    # One item at a time, so that the function pads nothing.
    return indices, [_extract_row(loader.collate_fn([dataset[index]])) for index in indices]


def _extract_row(batch: Any) -> Any:
    """Returns the input in a collated batch of one, whose batch axis is 0 or, after `pad_sequence`, 1."""
    if isinstance(batch, Mapping):
        return {key: _extract_row(value) for key, value in batch.items()}
    if isinstance(batch, Tensor) and batch.ndim:
        raise_unless(
            1 in batch.shape[:2], f"The DataLoader turned one item into a batch of shape {tuple(batch.shape)}."
        )
        return batch[0] if len(batch) == 1 else batch[:, 0]
    if not isinstance(batch, list | tuple):
        return batch
    if len(batch) == 1 and not isinstance(batch[0], Tensor | Mapping):
        return batch[0]
    if len(batch) > 1 and all(isinstance(value, Tensor) and value.shape == (1,) for value in batch):
        return torch.cat(list(batch))  # `default_collate` makes one tensor for each element of a list
    return tuple(map(_extract_row, batch))
