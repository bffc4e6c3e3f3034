"""`collect_activations`, which gathers hook points over a whole data set, in memory or in memory-mapped files."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cutaway.backends.devices import HOST_DEVICE
from cutaway.backends.memory import get_free_memory
from cutaway.data.batching import Batch
from cutaway.data.texts import TextDataset
from cutaway.errors import CutawayError, get_error_first_line, raise_unless
from cutaway.files import expand_user_path
from cutaway.hooks.sites import PATTERN, SCORES
from cutaway.models.loading import ModelSource
from cutaway.probes.pooling import Pooling
from cutaway.runtime import distributed
from cutaway.runtime.activation_rows import ActivationReader, list_token_rows, load_rows, open_source_table
from cutaway.runtime.analysis import reset_torch_modes
from cutaway.runtime.config import MODEL_AND_DATA_OPTIONS
from cutaway.runtime.context import RunContext

ROWS_FILE = "rows.jsonl"


class Activations(dict[str, Tensor]):
    """Maps hook point names to (row, ...) tensors on the host.

    Attributes:
        rows: One row for each row of the tensors. `input` is the index in the user's data.
        notes: What was skipped or truncated.
        is_memory_mapped: Whether the tensors are backed by files.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor], rows: pd.DataFrame, notes: list[str], is_memory_mapped: bool
    ) -> None:
        super().__init__(tensors)
        self.rows, self.notes, self.is_memory_mapped = rows, notes, is_memory_mapped

    def __repr__(self) -> str:
        shapes = (f"{name}: {tuple(tensor.shape)}" for name, tensor in self.items())
        return "\n".join(
            [f"<Activations of {len(self.rows):,} rows>", *shapes, *(f"Note: {note}" for note in self.notes)]
        )


class ActivationStore:
    """Allocates one array per hook point at the first batch, in memory if they fit in `max_bytes`, else as files.

    Args:
        row_count: The number of rows of each array.
        key_counts: For attention scores and patterns of text, the length to which the key axis is padded.
        max_bytes: The memory limit.
        directory: Where to write NAME.npy.
    """

    def __init__(self, row_count: int, key_counts: Mapping[str, int], max_bytes: int, directory: Path) -> None:
        self.row_count, self.key_counts, self.max_bytes, self.directory = row_count, key_counts, max_bytes, directory
        self.arrays: dict[str, np.ndarray | Path] = {}

    def allocate_arrays(self, rows_by_name: Mapping[str, np.ndarray]) -> None:
        shapes = {name: (self.row_count, *rows.shape[1:]) for name, rows in rows_by_name.items()}
        shapes |= {name: (*shapes[name][:-1], max(count, shapes[name][-1])) for name, count in self.key_counts.items()}
        byte_count = sum(int(np.prod(shapes[name])) * rows.itemsize for name, rows in rows_by_name.items())
        is_in_memory, free_bytes = byte_count <= self.max_bytes, shutil.disk_usage(self.directory).free
        raise_unless(
            is_in_memory or byte_count < free_bytes,
            f"The activations need {byte_count / 1e9:,.1f} GB, and {self.directory.parents[1]} has "
            f"{free_bytes / 1e9:,.1f} GB free. Pass `out` on a larger disk, `pool`, or a lower `count`.",
        )
        for name, rows in rows_by_name.items():
            if is_in_memory:
                self.arrays[name] = np.zeros(shapes[name], rows.dtype)
            else:
                path = self.arrays[name] = self.directory / f"{name}.npy"
                np.lib.format.open_memmap(path, "w+", rows.dtype, shapes[name])

    def open_array(self, name: str) -> np.ndarray:
        array = self.arrays[name]
        return np.load(array, mmap_mode="r+") if isinstance(array, Path) else array

    def write_rows(self, row_indices: np.ndarray, activations: Mapping[str, Tensor]) -> None:
        """Stores one batch. A file is mapped only while it is written, so that its pages leave this process."""
        rows_by_name = {
            name: (rows.float() if rows.dtype == torch.bfloat16 else rows).numpy(force=True)  # NumPy has no bfloat16
            for name, rows in activations.items()
        }
        if not self.arrays:
            self.allocate_arrays(rows_by_name)
        for name, rows in rows_by_name.items():
            array = self.open_array(name)
            if name in self.key_counts:
                padding = [(0, 0), (0, 0), (0, array.shape[-1] - rows.shape[-1])]
                rows = np.pad(rows, padding, constant_values=-np.inf if name.endswith(SCORES) else 0)
            raise_unless(
                array.shape[1:] == rows.shape[1:], f"The shape of {name} differs between batches. Pass `pool`."
            )
            array[row_indices] = rows


def collect_activations(
    model: ModelSource,
    data: Any = None,
    names: str | Sequence[str] = "blocks.*.hook_resid_post",
    *,
    pool: Pooling | None = None,
    unit: Literal["input", "word"] = "input",
    out: str | os.PathLike[str] | None = None,
    max_memory: int | None = None,
    **options: Any,
) -> Activations:
    """Records hook points over a whole data set, in one pass that ends at the last block needed.

    Args:
        model: A hub name, a path or a live model.
        data: Texts, images or tensors, as for an analysis.
        names: Hook points, which may contain `*`, or module paths.
        pool: Reduces each input or word to one row: "mean" or "max" over its tokens or positions, without special,
            class and register tokens, or its "first" or "last" token. By default, text has one row for each token,
            without padding, and any other input has one row with all its axes.
        unit: "word" gives one row for each word, aligned as in `probe_layers`. `pool` then defaults to "mean".
        out: A new or empty directory, to which NAME.npy and rows.jsonl are written.
        max_memory: In bytes; half of the free memory by default. Larger activations go to temporary files.
        options: `device`, and the model and data options of analyses, such as `count`, `batch_size` and `dtype`.

    Returns:
        A dict of (row, ...) tensors on the host, in the order of the data. Its attribute `rows` describes the rows.

    Raises:
        CutawayError: If an argument is invalid, the model or the data cannot be loaded, or the disk is too small.
    """
    for name in options.keys() - {*MODEL_AND_DATA_OPTIONS, "device"}:
        raise TypeError(f"collect_activations() got an unexpected keyword argument {name!r}")
    names = [names] if isinstance(names, str) else list(names)
    raise_unless(names, "`names` is empty.")
    output_directory = None if out is None else expand_user_path(out).resolve()
    if output_directory and output_directory.exists():
        is_empty = output_directory.is_dir() and not any(output_directory.iterdir())
        raise_unless(is_empty, f"`out` must be a new or empty directory, but {out} is not.")
    context = RunContext.from_options({**options, "data": data})
    with reset_torch_modes(), distributed.suspend_process_group(), ExitStack() as stack:
        loaded = context.load_model(model)
        table = open_source_table(loaded, data, context.data_config) if unit == "word" else None
        dataset, rows = load_rows(context, loaded, data, table, unit)
        pool, key_count = pool or ("mean" if unit == "word" else None), 0
        if pool is None and isinstance(dataset, TextDataset):
            rows = list_token_rows(dataset).join(rows.label, on="input")
            key_count = int(rows.position.max()) + 1
        if pool:
            loaded.validate_no_added_registers()
        reader = ActivationReader(loaded, names, rows, pool)
        key_counts = {site.name: key_count for site in reader.sites if key_count and site.kind in (SCORES, PATTERN)}
        max_bytes = 0 if output_directory else get_free_memory(HOST_DEVICE) // 2 if max_memory is None else max_memory
        staging = create_staging_directory(stack, output_directory)
        store = ActivationStore(len(rows), key_counts, max_bytes, staging)

        def store_batch(batch: Batch) -> int:
            store.write_rows(reader.list_row_indices(batch.index)[0], reader.read_batch(batch))
            return len(batch)

        context.sum_batches(dataset, store_batch, "activations")
        rows = rows.assign(input=np.asarray(dataset.source_indices)[rows.input])
        rows = rows if rows.label.ne("").any() else rows.drop(columns="label")
        tensors = {name: torch.from_numpy(store.open_array(name)) for name in store.arrays}
        is_memory_mapped = any(isinstance(array, Path) for array in store.arrays.values())
        if output_directory:
            rows.to_json(staging / ROWS_FILE, orient="records", lines=True)
            staging.replace(output_directory)
    return Activations(tensors, rows, [note for notes in context.note_lists for note in notes], is_memory_mapped)


def create_staging_directory(stack: ExitStack, output_directory: Path | None) -> Path:
    """Returns a directory beside `output_directory` that `stack` removes, so that a failed run leaves no output."""
    try:
        if output_directory:
            output_directory.parent.mkdir(parents=True, exist_ok=True)
        parent = tempfile.TemporaryDirectory(
            prefix=".activations-", dir=output_directory and output_directory.parent, ignore_cleanup_errors=True
        )
    except OSError as error:
        raise CutawayError(f"Cannot write to `out`: {get_error_first_line(error)}") from error
    staging = Path(stack.enter_context(parent)) / "arrays"
    staging.mkdir()
    return staging
