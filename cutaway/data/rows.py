"""Parses CSV, Excel and JSON files into data frames, without converting the types of cells."""

import csv
import importlib.util
import json
import re
import unicodedata
import zipfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import ModuleType

import pandas as pd

from cutaway.errors import CutawayError, format_truncated_list, raise_unless
from cutaway.files import MAX_TEXT_BYTES, check_size_limit, get_format_suffix, read_text_file

MAX_HEADER_SEARCH_LINES = 30
DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
MULTILINE_CELL = re.compile(r'^"(?:[^"\n]++|"")*+\n(?:[^"]++|"")*+"$', re.MULTILINE)


def read_table_file_rows(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    """Reads a table file. A CSV header is the first row that names one of `columns`; title lines may precede it."""
    suffix = get_format_suffix(path)
    if suffix == ".xlsx":
        return read_matching_worksheet(path, columns)
    text = read_text_file(path)
    raise_unless(text and not text.isspace(), f"{path} is empty.")
    return parse_delimited_rows(path, text, columns) if suffix in DELIMITED_SUFFIXES else parse_json_rows(path, text)


def read_matching_worksheet(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    """Reads the sheet whose header names one of `columns`. There must be exactly one."""
    with zipfile.ZipFile(path) as archive:
        check_size_limit(sum(entry.file_size for entry in archive.infolist()), MAX_TEXT_BYTES, "unpacked bytes", path)
    tables, errors = {}, []
    for sheet_name, cells in pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False).items():
        if cells.size:
            try:
                tables[sheet_name] = parse_delimited_rows(
                    path, cells.to_csv(index=False, header=False, lineterminator="\n"), columns
                )
            except CutawayError as error:
                errors.append(error)
    if not tables:
        raise errors[0] if errors else CutawayError(f"{path} is empty.")
    raise_unless(
        len(tables) == 1,
        f"{path} has several sheets of data: {format_truncated_list(tables)}. Save one of them as a separate file.",
    )
    return tables.popitem()[1]


def normalize_column_name(column: str) -> str:
    """Normalizes case, whitespace and Unicode form, so that "File Name" equals "file_name"."""
    return "_".join(unicodedata.normalize("NFC", column).lower().split())


@cache
def load_private_csv_module() -> ModuleType:
    """Returns a separate instance of `_csv` that accepts cells of up to `MAX_TEXT_BYTES` characters.

    `csv.field_size_limit` is process-wide, but `_csv` keeps its state per module instance. The instance also has a
    separate `Error` class, which `csv.Error` does not catch.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_TEXT_BYTES)
    return module


def parse_delimited_rows(path: Path, text: str, columns: Sequence[str]) -> pd.DataFrame:
    """Parses CSV or TSV text. pandas is not used, as it pads a short row and reads a long row's start as an index."""
    private_csv = load_private_csv_module()
    lines = re.findall(r".*\n|.+", text)  # `splitlines` would also split at form feeds and similar characters
    header_index, separator = find_header(path, lines[:MAX_HEADER_SEARCH_LINES], columns)
    # TSV corpora are unquoted, and their texts may start with a quotation mark.
    is_unquoted = separator == "\t" and len({line.count("\t") for line in lines[header_index:] if line.strip()}) == 1
    is_unquoted = is_unquoted and ("\t" in lines[header_index] or not MULTILINE_CELL.search(text))
    # Spaces are significant, unless the header or a quoted cell shows that the file pads its cells with them.
    is_padded = any(cell != cell.strip() for cell in lines[header_index].removesuffix("\n").split(separator))
    is_padded = is_padded or (not is_unquoted and bool(re.search(f'{re.escape(separator)} +"[^",;|\\n]', text)))
    quoting = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
    reader = private_csv.reader(
        lines[header_index:], delimiter=separator, quoting=quoting, strict=True, skipinitialspace=is_padded
    )
    records = ([cell.strip() for cell in cells] if is_padded else cells for cells in reader)
    records = ([unquote_cell(cell) for cell in cells] if is_unquoted else cells for cells in records)
    try:
        header, flat_cells = next(records), []
        named_indices = [index for index, name in enumerate(header) if name]
        raise_unless(
            len({normalize_column_name(header[index]) for index in named_indices}) == len(named_indices),
            f"{path} has two columns of the same name: {', '.join(header)}.",
        )
        for cells in (cells for cells in records if "".join(cells).strip()):
            if len(cells) <= named_indices[-1] or "".join(cells[len(header) :]).strip():
                raise CutawayError(
                    f"Line {header_index + reader.line_num} of {path} has "
                    f"{'more' if cells[len(header) :] else 'fewer'} cells than the header. "
                    f"Quote any cell that contains {separator!r} or a line break."
                )
            if cells != header:  # concatenated files repeat the header
                flat_cells += [cells[index] for index in named_indices]
    except private_csv.Error as error:
        raise CutawayError(f"Line {header_index + reader.line_num} of {path} has a stray quote: {error}.") from error
    return pd.DataFrame(
        {header[index]: flat_cells[offset :: len(named_indices)] for offset, index in enumerate(named_indices)},
        dtype=object,
    )


def find_header(path: Path, lines: list[str], columns: Sequence[str]) -> tuple[int, str]:
    """Returns the line index of the header, and the separator that splits it into the most cells."""
    expected_names, candidates = set(map(normalize_column_name, columns)), []
    for separator in "\t,;|" if get_format_suffix(path) in (".tsv", ".txt") else ",\t;|":
        rows: list[list[str]] = [
            next(load_private_csv_module().reader([line], delimiter=separator), []) for line in lines
        ]
        nonblank_counts = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
        for index, cells in enumerate(rows):
            # Title lines end in a blank line or have fewer cells than the header. Otherwise this is a data row.
            follows_titles = index == 0 or nonblank_counts[index - 1] == 0 or max(nonblank_counts[:index]) < len(cells)
            if follows_titles and expected_names & set(map(normalize_column_name, cells)):
                candidates.append((index, -len(cells), separator))
    raise_unless(
        candidates,
        f"{path} has no column named {' or '.join(columns)}; it starts with {lines[0].strip()[:80]!r}. "
        "Name the column with `text_column` or `image_column`.",
    )
    header_index, _, separator = min(candidates, key=lambda candidate: candidate[:2])
    return header_index, separator


def unquote_cell(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]++|"")*+"', cell) else cell


def parse_json_rows(path: Path, text: str) -> pd.DataFrame:
    """Parses consecutive objects, a list of objects, or (in .json) one object of columns. Bare strings are texts."""
    decoder, value_start_pattern, rows, offset = json.JSONDecoder(), re.compile(r"\S"), [], 0
    try:
        while match := value_start_pattern.search(text, offset):
            value, offset = decoder.raw_decode(text, match.start())
            rows.append(value)
    except json.JSONDecodeError as error:
        raise CutawayError(f"Line {error.lineno} of {path} is not JSON: {error.msg}.") from error
    root = rows[0] if len(rows) == 1 else None
    if isinstance(root, list):
        rows = root
    elif isinstance(root, dict) and get_format_suffix(path) == ".json" and all(map(is_json_column, root.values())):
        return pd.DataFrame(root, dtype=object)
    return pd.DataFrame([row if isinstance(row, dict) else {"text": row} for row in rows], dtype=object)


def is_json_column(value: object) -> bool:
    """Returns whether `value` is a list of cells, or a dict of cells by row number (pandas' default format).

    A list of objects is not a column: it is the messages of one chat.
    """
    if isinstance(value, dict):
        return bool(value) and all(map(str.isdecimal, value))
    return isinstance(value, list) and not any(isinstance(cell, dict) for cell in value)
