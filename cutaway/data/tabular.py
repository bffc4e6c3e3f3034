"""Opens tabular data: files, directories of files, data frames, and any dataset that `datasets` loads."""

import glob
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

from cutaway.data.rows import normalize_column_name, read_table_file_rows
from cutaway.data.sources import (
    SPLIT_ALIASES,
    TABLE_SUFFIXES,
    call_hub_dataset_loader,
    choose_split,
    require_no_split,
    resolve_data_path,
)
from cutaway.errors import CutawayError, format_truncated_list, get_error_first_line, raise_unless
from cutaway.files import (
    MAX_INPUTS,
    MAX_TEXT_BYTES,
    check_size_limit,
    escape_invalid_utf8,
    get_format_suffix,
    list_input_files,
)

LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "category", "target")
METADATA_FILES = ("config.json", "dataset_info.json", "dataset_infos.json")


@dataclass(frozen=True)
class SourceTable:
    """The columns of one split of a table, independent of its file format."""

    source: str
    columns: Mapping[str, Any]  # sequences of cells; missing values are None, and images are not decoded
    class_names: Mapping[str, list[str] | None] = field(default_factory=dict)
    image_columns: Sequence[str] = ()
    column_bytes: Mapping[str, int] = field(default_factory=dict)  # sizes of the columns that may still be on disk
    item_class_names: Mapping[str, list[str] | None] = field(default_factory=dict)  # for columns of lists of classes
    notes: list[str] = field(default_factory=list)

    def select_column(self, requested: str | None, defaults: Sequence[str], parameter: str) -> str | None:
        """Returns the `requested` column, or else the first of `defaults` that exists, ignoring case.

        Raises:
            CutawayError: If `requested` does not exist. The message names `parameter`.
        """
        names = {normalize_column_name(name): name for name in self.columns}
        if requested is None:
            return next((names[name] for name in map(normalize_column_name, defaults) if name in names), None)
        raise_unless(
            normalize_column_name(requested) in names,
            f"The data has no column {requested!r}. Choose {parameter} from: {self.column_choices}.",
        )
        return requested if requested in self.columns else names[normalize_column_name(requested)]

    @property
    def column_choices(self) -> str:
        return format_truncated_list(self.columns, 30)

    def read_column(self, column: str) -> list[Any]:
        """Loads a column of at most max(`MAX_TEXT_BYTES`, 25% of available memory)."""
        max_bytes = max(MAX_TEXT_BYTES, psutil.virtual_memory().available // 4)
        check_size_limit(
            self.column_bytes.get(column, 0), max_bytes, "bytes", f"The column {column!r} of {self.source}"
        )
        return self.columns[column][:]

    def is_prose_column(self, column: str) -> bool:
        """Returns whether one of the first 8 cells is a text of more than two words."""
        return any(isinstance(cell, str) and len(cell.split()) > 2 for cell in self.columns[column][:8])

    def get_class_names(self, label_column: str | None) -> list[str] | None:
        return self.class_names.get(self.select_column(label_column, LABEL_COLUMNS, "`label_column`") or "")

    def read_labels(self, label_column: str | None) -> list[str] | None:
        """Returns each row's label as a string: its class name if the dataset has names, and "" if it is missing."""
        column = self.select_column(label_column, LABEL_COLUMNS, "`label_column`")
        cells = [] if column is None else self.read_column(column)
        labels = normalize_labels(cells, self.class_names.get(column or ""))
        return labels if any(labels) else None


def normalize_labels(cells: Sequence[Any], class_names: Sequence[str] | None = None) -> list[str]:
    """Returns each cell as a string: its entry in `class_names` if there are any, and "" if it is missing."""
    if class_names:
        cells = [class_names[cell] if cell is not None and cell >= 0 else None for cell in cells]
    raw_labels = ["" if cell is None or cell != cell else str(cell) for cell in cells]
    # Missing values make an integer column float, which turns the label 1 into 1.0.
    normalized = {
        label: re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", label.strip())) for label in {*raw_labels}
    }
    return [normalized[label] for label in raw_labels]


def open_table(source: Any, split: str | None, columns: Sequence[str]) -> SourceTable:
    """Opens a path, a hub dataset or an in-memory table. A CSV header is recognized by containing one of `columns`."""
    name = str(source) if isinstance(source, str | os.PathLike) else "the table given"
    notes: list[str] = []
    rows: Any
    try:
        if isinstance(source, str | os.PathLike):
            path = resolve_data_path(source)
            if path is None:
                rows = build_split_loaders(partial(call_hub_dataset_loader, name))
            else:
                rows = open_table_directory(path, columns, notes) if path.is_dir() else [path]
        elif isinstance(source, pd.DataFrame) or hasattr(source, "column_names"):
            rows = source
        else:  # align by position; pandas would align two series by index
            by_position = {key: list(cells) if isinstance(cells, pd.Series) else cells for key, cells in source.items()}
            rows = pd.DataFrame(by_position, dtype=object)
        if isinstance(rows, dict):
            split, rows = load_split(rows, split)
            name = f"{name} ({split})"
        else:
            require_no_split(name, split)
        rows = read_table_files(rows, columns) if isinstance(rows, list) else rows
        raise_unless(hasattr(rows, "__len__"), f"Cannot read data from a {type(rows).__name__}: it has no length.")
        raise_unless(len(rows), f"There are no rows in {name}.")
        check_size_limit(len(rows), MAX_INPUTS, "rows", name)
        return replace(
            (convert_dataframe_to_source_table if isinstance(rows, pd.DataFrame) else convert_dataset_to_source_table)(
                name, rows
            ),
            notes=notes,
        )
    except CutawayError:
        raise
    except Exception as error:  # the libraries for each format raise different exception types
        raise CutawayError(f"Cannot read {name}: {get_error_first_line(error)}") from error


def is_table(source: Any) -> bool:
    """Returns whether `source` is an in-memory table: a mapping of columns, a data frame or a dataset."""
    return isinstance(source, Mapping | pd.DataFrame) or hasattr(source, "column_names")


def build_split_loaders(call_loader: Callable[..., Any]) -> dict[str, Any]:
    """Returns, for each split of a dataset, a function that downloads and prepares only that split.

    `call_loader(name, **options)` must call the function `name` of `datasets` on the dataset.
    """
    builder = call_loader("load_dataset_builder")
    if not builder.config.data_files:  # offline, with an already prepared cache
        return dict(call_loader("load_dataset"))
    # With `data_files`, `datasets` does not read the features, which include the class names, from the dataset card.
    load_dataset = partial(call_loader, "load_dataset", features=builder.info.features, verification_mode="no_checks")
    return {
        str(split): partial(load_dataset, data_files={split: list(files)}, split=split)
        for split, files in builder.config.data_files.items()
    }


def load_split(splits: Mapping[str, Any], requested: str | None) -> tuple[str, Any]:
    """Returns the name and rows of the `requested` split.

    The default is the first split, in the order of `SPLIT_ALIASES`, whose labels are not hidden.
    """
    remaining, loaded = list(splits), []
    while remaining:
        name = choose_split(
            remaining, requested or next((key for key in SPLIT_ALIASES.values() if key in remaining), None)
        )
        loaded.append((name, splits[name]() if callable(splits[name]) else splits[name]))
        if requested or not has_only_placeholder_labels(loaded[-1][1]):
            return loaded[-1]
        remaining.remove(name)
    return loaded[0]


def call_local_dataset_loader(directory: Path, loader: str, **options: Any) -> Any:
    """Calls the function `loader` of `datasets` on `directory`, without progress bars."""
    import datasets

    with ExitStack() as stack:
        if datasets.is_progress_bar_enabled():
            stack.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        # The path must be absolute: `datasets` would read a relative "csv" as the name of a format.
        return getattr(datasets, loader)(str(directory.resolve()), **options)


def has_only_placeholder_labels(rows: Any) -> bool:
    """Returns whether all labels of a split are -1, as in the test splits of GLUE."""
    is_frame = isinstance(rows, pd.DataFrame)
    column_names = rows.columns if is_frame else getattr(rows, "column_names", ())
    column = next((name for name in LABEL_COLUMNS if name in column_names), None)
    return column is not None and all(
        str(label) == "-1" for label in (rows if is_frame else rows.with_format(None))[column]
    )


def has_dataset_card(directory: Path) -> bool:
    """Returns whether `directory` is a copy of a hub dataset, whose card assigns the files to splits."""
    return (directory / "README.md").is_file() and (directory / "README.md").read_bytes().startswith(b"---")


def choose_most_frequent_suffix(file_names: Sequence[str]) -> str:
    """Returns the most frequent format suffix. Ties are resolved in favor of a table format."""
    suffix_counts = Counter(map(get_format_suffix, file_names))
    return max([*TABLE_SUFFIXES, *suffix_counts], key=suffix_counts.__getitem__)


def open_table_directory(directory: Path, columns: Sequence[str], notes: list[str]) -> Any:
    """Returns a dataset written by `save_to_disk`, or else a loader function for each split. Appends to `notes`."""
    import datasets

    if (directory / "state.json").exists() or (directory / "dataset_dict.json").exists():
        return datasets.load_from_disk(str(directory))
    file_names = [name for name in list_input_files(directory) if Path(name).name not in METADATA_FILES]
    if not (file_names and choose_most_frequent_suffix(file_names) in TABLE_SUFFIXES) or has_dataset_card(directory):
        return build_split_loaders(partial(call_local_dataset_loader, directory))
    # `datasets` would read the directory name as a glob pattern, and the cell "007" as a number.
    files_by_split: dict[Any, list[str]] = defaultdict(list)
    for name in file_names:
        if get_format_suffix(name) in TABLE_SUFFIXES:
            files_by_split[infer_split(name)].append(name)
    unassigned_files = files_by_split.pop(None, [])
    if files_by_split and unassigned_files:
        notes.append(
            "Skipped the tables whose paths name no split: "
            f"{format_truncated_list([escape_invalid_utf8(name) for name in unassigned_files])}."
        )

    def read_split(split_files: list[str]) -> Any:
        suffix = choose_most_frequent_suffix(split_files)
        if skipped := [escape_invalid_utf8(name) for name in split_files if get_format_suffix(name) != suffix]:
            notes.append(f"Read the {suffix} files, and skipped {format_truncated_list(skipped)}.")
        return read_table_files(
            [directory / name for name in split_files if get_format_suffix(name) == suffix], columns
        )

    return {
        split: partial(read_split, split_files)
        for split, split_files in (files_by_split or {"train": unassigned_files}).items()
    }


def infer_split(relative_path: str) -> str | None:
    """Infers the split from a file's name or directory, following the hub's naming conventions."""
    if shard_match := re.match(r"data/(\w+)-\d{5}-of-\d{5}", relative_path):
        return shard_match[1]
    words = (
        word for component in reversed(relative_path.lower().split("/")) for word in re.findall("[a-z]+", component)
    )
    return next((SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES), None)


def read_table_files(files: list[Path], columns: Sequence[str]) -> Any:
    """Concatenates files of one format into a data frame, or into a `datasets.Dataset` if they are Parquet."""
    total_bytes = sum(file.stat().st_size for file in files)
    if files[0].suffix.lower() != ".parquet":
        check_size_limit(total_bytes, MAX_TEXT_BYTES, "bytes", os.path.commonpath(files))
        frames = [read_table_file_rows(file, columns) for file in files]
        # Column names may differ in case or whitespace between files. The first spelling is used.
        spellings = {normalize_column_name(name): name for name in frames[0]}
        return pd.concat(
            [
                frames[0],
                *(
                    frame.rename(columns=lambda name: spellings.setdefault(normalize_column_name(name), name))
                    for frame in frames[1:]
                ),
            ]
        )
    import datasets
    import pyarrow.parquet

    if total_bytes > MAX_TEXT_BYTES:  # keep the data on disk, as a copy in the cache of `datasets`
        return datasets.load_dataset("parquet", data_files=[glob.escape(str(file)) for file in files], split="train")
    # Without a fingerprint, `datasets` would hash every cell.
    return datasets.Dataset(pyarrow.parquet.read_table(files), fingerprint="unused")


def convert_dataframe_to_source_table(source: str, frame: pd.DataFrame) -> SourceTable:
    """Converts a data frame. Numbers in a column of strings, such as the title 1984, become strings."""

    def convert_column(column: pd.Series) -> list[Any]:
        values = column.astype(object).where(column.notna(), None).tolist()
        values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        has_text = any(isinstance(value, str) for value in values)
        return [str(value) if has_text and isinstance(value, int | float) else value for value in values]

    return SourceTable(source, {str(name): convert_column(column) for name, column in frame.items()})


def convert_dataset_to_source_table(source: str, dataset: Any) -> SourceTable:
    """Wraps a `datasets.Dataset` without decoding its images."""
    import datasets

    dataset = dataset.with_format(None)
    image_columns = [name for name, feature in dataset.features.items() if isinstance(feature, datasets.Image)]
    for name in image_columns:
        dataset = dataset.cast_column(name, datasets.Image(decode=False))
    row_fraction = len(dataset) / len(dataset.data)  # after `select`, `data` still has all the original rows
    return SourceTable(
        source,
        {name: dataset[name] for name in dataset.column_names},
        {name: getattr(feature, "names", None) for name, feature in dataset.features.items()},
        image_columns,
        {name: int(row_fraction * dataset.data.column(name).nbytes) for name in dataset.column_names},
        {name: getattr(getattr(feature, "feature", None), "names", None) for name, feature in dataset.features.items()},
    )
