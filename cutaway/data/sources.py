"""Resolves and validates the `data` and `split` options, as far as possible without a model."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cutaway.errors import CutawayError, format_truncated_list, get_error_first_line, raise_unless
from cutaway.files import expand_user_path, get_format_suffix, read_text_file
from cutaway.hub_connection import is_hub_reachable
from cutaway.tasks.registry import TASKS

BUILT_IN_DATASETS = (*TASKS, "digits")
TABLE_SUFFIXES = (".parquet", ".xlsx", ".jsonl", ".ndjson", ".csv", ".tsv", ".json")
TEXT_SUFFIXES = (".txt", *TABLE_SUFFIXES[2:])
# Pillow cannot read HEIC. It is listed so that such files are reported instead of silently skipped.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".heic", ".heif"),
)
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
DOCUMENT_SUFFIXES = (".xls", ".ods", ".docx", ".doc", ".odt", ".rtf", ".pdf")
HUB_DATASET_PATTERN = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:[^\\/].*)?", re.ASCII)
# Maps each split name to its canonical name, in order of preference.
SPLIT_ALIASES = {
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys(("validation", "val", "valid", "dev"), "validation"),
    **dict.fromkeys(("train", "training"), "train"),
}


class NoSuchSplitError(CutawayError):
    """The data does not have the requested split."""


def validate_data_source(source: Any) -> None:
    """Raises CutawayError if no model could read `source`. Needs no torch, so it can run before a model loads."""
    if not isinstance(source, str | os.PathLike) or source in BUILT_IN_DATASETS:
        return
    path = resolve_data_path(source)
    if path is None:
        call_hub_dataset_loader(str(source), "load_dataset_builder")
    elif path.is_file() and get_format_suffix(path) in TEXT_SUFFIXES:
        read_text_file(path)


def resolve_data_path(source: str | os.PathLike[str]) -> Path | None:
    """Returns the file or directory that `source` names, or None for a dataset on the hub.

    Raises:
        CutawayError: If the path is missing or empty, or is a pipe, a device, an archive or a formatted document.
    """
    name, path = os.fspath(source), expand_user_path(source)
    raise_unless(name, "`data` is empty.")
    if not os.path.exists(path):
        has_file_suffix = get_format_suffix(name) in TABLE_SUFFIXES + TEXT_SUFFIXES + IMAGE_SUFFIXES
        # A mistyped path below a local directory must not be sent to the hub or loaded from it.
        is_local = has_file_suffix or ("/" in name and os.path.isdir(name.partition("/")[0]))
        raise_unless(
            isinstance(source, str)
            and HUB_DATASET_PATTERN.fullmatch(name)
            and not is_local
            and name not in BUILT_IN_DATASETS,
            f"There is no file or directory {name:.300}."
            + " To pass a literal text, put it in a list." * (" " in name),
        )
        return None
    if not path.is_dir():
        raise_unless(path.is_file(), f"{name} is a pipe or a device, which can be read only once. Save it to a file.")
        raise_unless(path.stat().st_size, f"{name} is empty.")
        is_text = get_format_suffix(path) in TEXT_SUFFIXES
        raise_unless(is_text or path.suffix.lower() not in ARCHIVE_SUFFIXES, f"{name} is an archive. Unpack it first.")
        raise_unless(
            path.suffix.lower() not in DOCUMENT_SUFFIXES,
            f"{name} is a formatted document. Save it as UTF-8 text or CSV.",
        )
    return path


def call_hub_dataset_loader(source: str, loader: str, **options: Any) -> Any:
    """Calls the function `loader` of `datasets` on a hub dataset, or reads the cache if the hub is unreachable.

    Args:
        source: `NAME` or `NAME:SUBSET`.
        loader: "load_dataset_builder" or "load_dataset".
        options: Keyword arguments of `loader`.

    Raises:
        CutawayError: If the dataset cannot be read.
    """
    import datasets

    name, _, subset = source.partition(":")
    try:
        if os.path.isdir(name) or is_hub_reachable(name, "dataset"):
            return getattr(datasets, loader)(name, subset or None, **options)
        return _load_cached_dataset(name, subset or None, loader, **options)
    except Exception as error:  # the hub client and each file format raise different exception types
        raise CutawayError(
            f"There is no file or directory {source}, and it cannot be read as a hub dataset: "
            f"{get_error_first_line(error)}"
        ) from error


def _load_cached_dataset(
    name: str,
    subset: str | None,
    loader: str,
    *,
    split: str | None = None,
    verification_mode: str | None = None,
    **builder_options: Any,
) -> Any:
    """Returns what `loader` returns in offline mode, without sending a request.

    `datasets` ignores `DownloadConfig.local_files_only`, and its offline mode is process-wide. So this constructs the
    cache builder that the library itself falls back to. That builder verifies nothing: `verification_mode` is ignored.
    """
    from datasets.load import CachedDatasetModuleFactory, get_dataset_builder_class

    try:
        module = CachedDatasetModuleFactory(name).get_module()
    except FileNotFoundError as error:
        raise ConnectionError(f"Cannot reach the hub, and {name} is not in the cache.") from error
    builder_class = get_dataset_builder_class(module)
    builder = builder_class(config_name=subset, hash=module.hash, **module.builder_kwargs, **builder_options)
    return builder if loader == "load_dataset_builder" else builder.as_dataset(split=split)


def choose_split(available: Collection[str], requested: str | None) -> str:
    """Returns the `available` split that is `requested` or an alias of it; by default test, validation, then train."""
    if requested is not None and requested in available:
        return requested
    standard_names = [name for alias in SPLIT_ALIASES for name in available if name.lower() == alias]
    for name in standard_names or available:
        if requested is None or SPLIT_ALIASES.get(name.lower(), name) == SPLIT_ALIASES.get(
            requested.lower(), requested
        ):
            return name
    raise NoSuchSplitError(
        f"The data has no split {requested!r}. Choose `split` from: {format_truncated_list(available, 10)}."
    )


def require_no_split(source: object, requested: str | None) -> None:
    """Raises NoSuchSplitError if a split is `requested` from `source`, which has none."""
    if requested is not None:
        raise NoSuchSplitError(f"There is no split {requested!r}, as {source} is not divided into splits.")
