"""Writes a run directory atomically, and reads it back without the model.

Tables are stored as CSV files in which a spreadsheet evaluates no formula, and from which every cell is restored
exactly.
"""

import csv
import json
import re
import shutil
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol, TypedDict
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from safetensors import SafetensorError

from cutaway.errors import CutawayError, get_error_first_line, raise_unless
from cutaway.files import expand_user_path, list_run_entries, read_run_record
from cutaway.report.ownership import (
    Manifest,
    build_file_hash_manifest,
    get_manifest,
    require_replaceable,
    require_same_request,
)
from cutaway.report.transaction import (
    STAGING_DIRECTORY,
    build_write_error,
    commit_save,
    lock_directory,
    open_staging_directory,
)

RUN_FORMAT_VERSION = 2
# The keys of run.json that are not part of `Result.run`. Format 1 lacks the last three, which are optional.
RECORD_KEYS = ("format", "finding", "notes", "tables", "files", "kept", "manifest", "row_counts", "exact_cells")

# CSV cannot distinguish an empty string from a missing value, pandas ends a cell at NUL, and UTF-8 has no surrogates.
UNREPRESENTABLE_CELL_PATTERN = re.compile("\\A\\Z|[\0\ud800-\udfff]")
ExactCell = tuple[int, int, str]  # row index, column index, text
# A spreadsheet would evaluate a cell with this prefix as a formula. A leading apostrophe escapes it.
FORMULA_PREFIX_PATTERN = r"'*[=+\-@\t\r]"
# The dtype that pandas infers for strings: `str` from pandas 3 on, `object` before. run.json records both as "str".
TEXT_DTYPE = pd.Series([""]).dtype
# pandas 2's default float parser can be wrong in the last digit. That of 3.1 is exact, and deprecates the option.
EXACT_FLOAT_OPTIONS = {"float_precision": "round_trip"} if pd.__version__.startswith(("2.", "3.0.")) else {}


class SavableResult(Protocol):
    """The members of `Result` that saving uses."""

    finding: str
    tables: dict[str, pd.DataFrame]
    examples: dict[str, Any]
    notes: list[str]
    files: dict[str, Callable[[Path], object]]
    run: dict[str, Any]

    @property
    def draw(self) -> object: ...

    def html(self) -> str: ...


class ResultFields(TypedDict):
    """The arguments of `Result` that a run directory stores."""

    finding: str
    tables: dict[str, pd.DataFrame]
    examples: dict[str, Any]
    notes: list[str]
    files: dict[str, Callable[[Path], object]]
    run: dict[str, Any]


def save_run(result: SavableResult, out: str | Path, overwrite: bool = False) -> Path:
    """Locks the directory `out` and saves `result` in it. See `Result.save`."""
    with lock_directory(out) as directory:
        if not overwrite:
            require_same_request(directory, read_run_record(directory), result.run)
        return replace_run(result, directory)


def replace_run(result: SavableResult, directory: Path, input_paths: Collection[Path] = ()) -> Path:
    """Replaces the run in `directory`, which the caller has locked, with `result`. Returns the report's path."""
    stored_record = read_run_record(directory)
    artifacts = [*stored_record.get("files", []), *stored_record.get("kept", [])]
    # An earlier run's checkpoints may be this run's input, so they are retained unless this run writes the same names.
    retained_names = [name for name in artifacts if name not in result.files]
    outdated_names = list_run_entries(stored_record).difference(artifacts)
    new_names = list_run_entries({"tables": result.tables, "files": list(result.files)})
    require_replaceable(directory, stored_record, sorted(new_names | outdated_names), input_paths)
    with open_staging_directory(directory) as new_directory:
        try:
            retained_manifest = get_manifest(directory, stored_record, retained_names)
            write_run_files(result, new_directory, retained_names, retained_manifest)
        except SafetensorError as error:
            raise build_write_error(directory, error) from error
        commit_save(directory, new_directory, outdated_names)
    return directory / "report.html"


def read_run(path: str | Path) -> ResultFields:
    """Reads the run in the directory `path`, or in the directory of the file `path`. See `open_run`."""
    directory = expand_user_path(path)
    directory = directory.parent if directory.is_file() else directory
    if not (directory / "run.json").exists() and any(directory.glob(f"{STAGING_DIRECTORY}*/old")):
        with lock_directory(directory):  # rolls back an interrupted save
            pass
    record = read_run_record(directory)
    raise_unless(record, f"{directory} contains no saved run: it has no readable run.json.")
    raise_unless(
        isinstance(record["format"], int),
        f"The run in {directory} is damaged: run.json has format {record['format']!r}, expected an integer.",
    )
    raise_unless(
        record["format"] <= RUN_FORMAT_VERSION,
        f"{directory} has run format {record['format']}, newer than the supported format {RUN_FORMAT_VERSION}. "
        "Upgrade cutaway.",
    )
    tables, current_file = {}, directory / "run.json"
    try:
        dtypes_by_table, notes, file_names = record["tables"].items(), record["notes"], record["files"]
        for name, dtypes in dtypes_by_table:
            current_file = directory / f"{name}.csv"
            tables[name] = read_table(current_file, dtypes, record.get("exact_cells", {}).get(name, ()))
            if len(tables[name]) != (row_count := record.get("row_counts", {}).get(name, len(tables[name]))):
                raise ValueError(f"it has {len(tables[name]):,} rows, and {row_count:,} were saved")
        with np.load(current_file := directory / "examples.npz") as arrays:
            examples = {
                name.removesuffix(".json"): json.loads(array.tobytes()) if name.endswith(".json") else array
                for name, array in arrays.items()
            }
    except (OSError, ValueError, LookupError, TypeError, AttributeError, EOFError, BadZipFile) as error:
        raise CutawayError(
            f"The run in {directory} is damaged: cannot read {current_file.name} ({get_error_first_line(error)}). "
            "Restore that file, or run the command again."
        ) from error
    return ResultFields(
        finding=record["finding"],
        tables=tables,
        examples=examples,
        notes=notes,
        files={name: partial(copy_path, directory / name) for name in file_names if (directory / name).exists()},
        run={key: value for key, value in record.items() if key not in RECORD_KEYS},
    )


def write_run_files(
    result: SavableResult, directory: Path, retained_names: list[str], retained_manifest: Manifest
) -> None:
    """Writes every file of `result` to the empty `directory`. run.json also lists the earlier run's retained files."""
    for name, write_file in result.files.items():
        write_file(directory / name)
    exact_cells = {name: write_table(table, directory / f"{name}.csv") for name, table in result.tables.items()}
    arrays: dict[str, Any] = {}
    for name, value in result.examples.items():
        if isinstance(value, np.ndarray):
            # Before NumPy 2.2, `savez` has no `allow_pickle` parameter, and would store it as one more array.
            raise_unless(
                not value.dtype.hasobject, f"examples[{name!r}] has dtype object, which requires pickle. Use a list."
            )
            arrays[name] = value
        else:
            arrays[f"{name}.json"] = np.frombuffer(serialize_json(value).encode(), np.uint8)
    np.savez(directory / "examples.npz", **arrays)
    (directory / "report.html").write_text(result.html(), encoding="utf-8", errors="backslashreplace")
    record = {
        "format": RUN_FORMAT_VERSION,
        "finding": result.finding,
        "notes": result.notes,
        "tables": {name: get_dtype_names(table) for name, table in result.tables.items()},
        "files": list(result.files),
        "kept": retained_names,
        "manifest": retained_manifest | build_file_hash_manifest(directory, result.files),
        "row_counts": {name: len(table) for name, table in result.tables.items() if len(table.columns)},
        "exact_cells": {name: cells for name, cells in exact_cells.items() if cells},
        "own_drawing": bool(result.draw or result.run.get("own_drawing")),
    }
    (directory / "run.json").write_text(serialize_json(result.run | record, indent=2), encoding="utf-8")


def serialize_json(value: Any, indent: int | None = None) -> str:
    """Returns `value` as JSON, converting NumPy scalars and arrays with `tolist`."""
    return json.dumps(value, indent=indent, default=lambda array: array.tolist())


def copy_path(source: Path, target: Path) -> None:
    (shutil.copytree if source.is_dir() else shutil.copy2)(source, target)


def write_table(table: pd.DataFrame, path: Path) -> list[ExactCell]:
    """Writes `table` as CSV. Returns the cells that CSV cannot represent, to be passed to `read_table`."""
    exact_cells: list[ExactCell] = []
    quoting: Any = csv.QUOTE_MINIMAL
    for column_index, (_, column) in enumerate(table.items()):
        if not pd.api.types.is_numeric_dtype(column):
            texts = {text for text in column.tolist() if isinstance(text, str)}
            if any("\r" in text for text in texts):  # the csv module quotes only the line terminator's characters
                quoting = csv.QUOTE_NONNUMERIC
            if unrepresentable := set(filter(UNREPRESENTABLE_CELL_PATTERN.search, texts)):
                exact_cells += [
                    (row_index, column_index, text)
                    for row_index, text in enumerate(column.tolist())
                    if isinstance(text, str) and text in unrepresentable
                ]
    escaped_table = replace_in_string_cells(
        replace_in_string_cells(table, "\\x00", r"\\x00") if exact_cells else table,
        f"^({FORMULA_PREFIX_PATTERN})",
        r"'\1",
    )
    escaped_table.to_csv(path, index=False, quoting=quoting, lineterminator="\n", errors="backslashreplace")
    return exact_cells


def read_table(path: Path, dtype_names: dict[str, str], exact_cells: Sequence[ExactCell] = ()) -> pd.DataFrame:
    """Reads a file from `write_table`, and restores its dtypes, escaped formulas and `exact_cells`."""
    if not dtype_names:
        return pd.DataFrame()
    # Only an empty cell is a missing value: "NA" and "null" are valid tokens.
    table = pd.read_csv(
        path,
        dtype={column: dtype for column, dtype in dtype_names.items() if dtype != "object"},
        keep_default_na=False,
        na_values=[""],
        skip_blank_lines=False,
        encoding="utf-8-sig",
        **EXACT_FLOAT_OPTIONS,
    )
    # Under pandas 2, `astype("str")` would convert a missing value to "nan".
    dtypes = {column: TEXT_DTYPE if dtype == "str" else dtype for column, dtype in dtype_names.items()}
    table = replace_in_string_cells(table, f"^'({FORMULA_PREFIX_PATTERN})", r"\1")
    for column_index, cells in groupby(exact_cells, itemgetter(1)):
        column = table.iloc[:, column_index].tolist()
        for row_index, _, text in cells:
            column[row_index] = text
        table.isetitem(column_index, pd.Series(column, dtype=object))
    return table.astype(dtypes)


def get_dtype_names(table: pd.DataFrame) -> dict[Any, str]:
    """Returns each column's dtype name for run.json. The names are independent of the pandas version."""
    return {name: "str" if is_text_column(column) else str(column.dtype) for name, column in table.items()}


def is_text_column(column: pd.Series) -> bool:
    """Returns whether `column` has `TEXT_DTYPE` and contains only strings and missing values."""
    return column.dtype == TEXT_DTYPE and pd.api.types.infer_dtype(column.dropna()) in ("string", "empty")


def replace_in_string_cells(table: pd.DataFrame, pattern: str, replacement: str) -> pd.DataFrame:
    """Returns a copy of `table` with the regular expression `pattern` replaced in every string cell."""
    new_table = table.copy()
    substitute = partial(re.compile(pattern).sub, replacement)
    for name, column in table.select_dtypes(["object", "string", "category"]).items():
        if isinstance(column.dtype, pd.StringDtype):  # much faster than the per-cell loop below
            new_table[name] = column.str.replace(pattern, replacement, regex=True)
        else:  # pandas 2's `Series.replace` would downcast an object column
            cells = [substitute(cell) if isinstance(cell, str) else cell for cell in column.tolist()]
            new_table[name] = pd.Series(cells, column.index, dtype=object)
    return new_table
