"""Checks that saving replaces only a run of the same request, and only files that a run wrote.

In this module, `stored_record` is the content of a directory's run.json, and `run` is the new run's metadata.
"""

import hashlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from cutaway.errors import format_truncated_list, raise_unless
from cutaway.files import list_run_entries

Manifest = dict[str, str]  # SHA-256 by relative path
EXECUTION_OPTIONS = ("out", "overwrite", "device", "batch_size")  # not part of a request's identity


def require_same_request(directory: Path, stored_record: Mapping[str, Any], run: Mapping[str, Any]) -> None:
    """Raises CutawayError unless `stored_record` is empty or describes the same request as `run`."""
    raise_unless(
        not stored_record or is_same_request(stored_record, run),
        f"{directory} contains a run of another request ({format_request_difference(stored_record, run)}). "
        "Choose another output directory, or pass `overwrite=True` to replace it.",
    )


def require_replaceable(
    directory: Path, stored_record: Mapping[str, Any], names: Collection[str], input_paths: Collection[Path]
) -> None:
    """Raises CutawayError if replacing `names` in `directory` would delete an input, or a file that no run wrote."""
    run_entries = list_run_entries(stored_record)
    artifacts = {*stored_record.get("files", []), *stored_record.get("kept", [])}
    for name in filter(lambda name: os.path.lexists(directory / name), names):
        entry = directory.resolve() / name
        raise_unless(
            not any(path.is_relative_to(entry) for path in input_paths),
            f"This run would replace its own input {directory / name}. Choose another output directory.",
        )
        untracked_paths = [] if name in run_entries else [name]
        if name in artifacts:
            manifest = get_manifest(directory, stored_record, [name])
            files = {file.relative_to(directory).as_posix(): file for file in list_files(directory / name)}
            untracked_paths = [
                path for path, file in files.items() if file.is_symlink() or manifest.get(path) != hash_file(file)
            ]
        raise_unless(
            not untracked_paths,
            f"{directory} contains {format_truncated_list(untracked_paths)}, which no run wrote. "
            "Move that, or choose another output directory.",
        )


def is_same_request(stored_record: Mapping[str, Any], run: Mapping[str, Any]) -> bool:
    if "request" in stored_record and "request" in run:
        return bool(stored_record["request"] == run["request"])
    return not list_changed_options(stored_record, run)  # format 1 stores no request digest


def list_changed_options(stored_record: Mapping[str, Any], run: Mapping[str, Any]) -> list[str]:
    """Returns the names of the options that differ, except `EXECUTION_OPTIONS`; ["command"] if the commands differ."""
    if stored_record.get("command") != run.get("command"):
        return ["command"]
    old, new = stored_record.get("options", {}), run.get("options", {})
    return [name for name in new | old if old.get(name) != new.get(name) and name not in EXECUTION_OPTIONS]


def format_request_difference(stored_record: Mapping[str, Any], run: Mapping[str, Any]) -> str:
    return f"it differs in {format_truncated_list(list_changed_options(stored_record, run) or ['its model or data'])}"


def list_files(path: Path) -> list[Path]:
    """Returns `path` itself, or every file and symbolic link below it. Links are not followed."""
    if path.is_symlink() or not path.is_dir():
        return [path] if os.path.lexists(path) else []
    return [file for child in sorted(path.iterdir()) for file in list_files(child)]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def build_file_hash_manifest(directory: Path, names: Collection[str]) -> Manifest:
    """Hashes every regular file at or below the entries `names` of `directory`."""
    files = (file for name in names for file in list_files(directory / name) if not file.is_symlink())
    return {file.relative_to(directory).as_posix(): hash_file(file) for file in files}


def get_manifest(directory: Path, stored_record: Mapping[str, Any], names: Collection[str]) -> Manifest:
    """Returns the digests of the files that runs wrote under `names`, which are checkpoints and exports."""
    if "manifest" in stored_record:
        return {path: digest for path, digest in stored_record["manifest"].items() if path.split("/")[0] in names}
    if not stored_record:
        return {}
    # Format 1 has no manifest. run.json was written last, so any newer file is the user's.
    save_time = (directory / "run.json").stat().st_mtime_ns
    manifest = build_file_hash_manifest(directory, names)
    return {path: digest for path, digest in manifest.items() if (directory / path).stat().st_mtime_ns <= save_time}
