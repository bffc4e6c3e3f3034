"""Reads the user's paths, directories and text files, within the size limits in docs/data.md."""

import codecs
import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from cutaway.errors import CutawayError, raise_unless

MAX_TEXT_BYTES = 10**9  # a text file is read into memory at once
MAX_INPUTS = 10**7
MAX_FILES = 2 * 10**6
# "~$" is the prefix of Excel's lock files, and "@eaDir" is a Synology drive's thumbnail directory.
HIDDEN_PREFIXES = (".", "__MACOSX", "~$", "@eaDir")


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (`Path.expanduser` raises for an unknown `~user`)


def check_size_limit(size: int, limit: int, unit: str, source: object) -> None:
    raise_unless(size <= limit, f"{source} has {size:,} {unit}, and the limit is {limit:,}. Pass a subset of it.")


def get_format_suffix(path: str | Path) -> str:
    """Returns the lowercase suffix that identifies a file's format: ".csv" for both a.CSV and a.csv.gz."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def read_text_file(path: str | Path) -> str:
    """Reads a file, optionally gzipped, as UTF-8 or as UTF-16 with a byte-order mark. Line endings become line feeds.

    Raises:
        CutawayError: If the file is unreadable, is not text, is a Git LFS pointer, or exceeds a size limit.
    """
    file = expand_user_path(path)
    try:
        check_size_limit(file.stat().st_size, MAX_TEXT_BYTES, "bytes", path)
        with (gzip.open if file.suffix.lower() == ".gz" else open)(file, "rb") as stream:
            content = stream.read(MAX_TEXT_BYTES + 1)
        raise_unless(
            len(content) <= MAX_TEXT_BYTES, f"{path} unpacks to more than the limit of {MAX_TEXT_BYTES:,} bytes."
        )
        encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeDecodeError as error:
        raise CutawayError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise CutawayError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    raise_unless("\0" not in text, f"{path} is not UTF-8 text: it contains NUL bytes. Save it as UTF-8.")
    raise_unless(not text.startswith("version https://git-lfs"), f"{path} is a Git LFS pointer. Run 'git lfs pull'.")
    check_size_limit(text.count("\n"), MAX_INPUTS, "lines", path)
    return text.replace("\n\ufeff", "\n")  # concatenated files each retain their byte-order mark


def list_input_files(directory: Path) -> list[str]:
    """Returns the sorted relative paths of the files below `directory`, except hidden files and outputs of runs.

    Raises:
        CutawayError: If a directory cannot be listed, or there are more than `MAX_FILES` files.
    """
    try:
        relative_paths = list(islice(_walk_directory(directory), MAX_FILES + 1))
    except OSError as error:
        raise CutawayError(f"Cannot list {error.filename}: {error.strerror}.") from error
    raise_unless(
        len(relative_paths) <= MAX_FILES,
        f"{directory} has more files than the limit of {MAX_FILES:,}. Pass a subset of it.",
    )
    return relative_paths


def _walk_directory(directory: Path) -> Iterator[str]:
    """Yields relative file paths. Follows symbolic links, except those that point to an ancestor directory."""
    run_entries = list_run_entries(read_run_record(directory))
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.startswith(HIDDEN_PREFIXES) or entry.name in run_entries:
            continue
        if not entry.is_dir():
            yield entry.name
        elif not (entry.is_symlink() and any(ancestor.samefile(entry) for ancestor in Path(entry).parents)):
            yield from (f"{entry.name}/{name}" for name in _walk_directory(Path(entry)))


def read_run_record(directory: Path) -> dict[str, Any]:
    """Returns the content of run.json in `directory`, or an empty dict if it contains no run."""
    with suppress(OSError, ValueError):
        record = json.loads((directory / "run.json").read_bytes())
        if isinstance(record, dict) and {"format", "finding", "tables"} <= record.keys():
            return record
    return {}


def list_run_entries(record: Mapping[str, Any]) -> set[str]:
    """Returns the names of the files and directories that belong to the run whose run.json is `record`."""
    if not record:
        return set()
    csv_names = (f"{name}.csv" for name in record["tables"])
    return {"run.json", "report.html", "examples.npz", *csv_names, *record.get("files", []), *record.get("kept", [])}


def escape_invalid_utf8(text: str) -> str:
    """Backslash-escapes undecodable bytes. A file name may contain them, but tables and reports must be UTF-8."""
    return os.fsencode(text).decode(errors="backslashreplace")
