"""Modifies a run directory under a lock, and atomically even if the process is killed."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from cutaway.errors import CutawayError, get_error_first_line
from cutaway.files import expand_user_path, list_run_entries, read_run_record

LOCK_FILE, STAGING_DIRECTORY, UNFINISHED_DIRECTORY = ".lock", ".saving", ".unfinished"


class DirectoryInUseError(CutawayError):
    """Another command holds the lock on a run directory."""


@contextmanager
def open_output_directory(out: str | Path) -> Iterator[Path]:
    """Creates and yields the directory `out`. On exit, removes the directories that it created if they are empty.

    Raises:
        CutawayError: On entry if `out` is not writable, or later if its file system becomes full or read-only.
    """
    directory = expand_user_path(out)
    created_paths = [path for path in (directory, *directory.parents) if not os.path.lexists(path)]
    try:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=directory, buffering=0) as test_file:
                test_file.write(b" ")
        except OSError as error:
            raise build_write_error(directory, error) from error
        yield directory
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG):
            raise
        raise build_write_error(directory, error) from error
    finally:
        for path in created_paths:
            with suppress(OSError):
                path.rmdir()


def build_write_error(directory: Path, error: Exception) -> CutawayError:
    cause = "it is a file" if isinstance(error, FileExistsError) else getattr(error, "strerror", None)
    return CutawayError(
        f"Cannot write to {directory}: {cause or get_error_first_line(error)}. "
        "Nothing there was changed; choose another output directory."
    )


@contextmanager
def lock_directory(out: str | Path) -> Iterator[Path]:
    """Like `open_output_directory`, with an exclusive lock. First rolls back any interrupted save.

    Raises:
        DirectoryInUseError: If another process or thread holds the lock.
    """
    with open_output_directory(out) as directory:
        lock = filelock.FileLock(directory / LOCK_FILE, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise DirectoryInUseError(
                f"Another command is writing to {directory}. Wait for it to finish, or choose another output directory."
            ) from error
        try:
            roll_back_saves(directory)
            yield directory
        finally:
            for path in [
                *directory.glob(f"{UNFINISHED_DIRECTORY}/*/*"),
                *directory.glob(f"{UNFINISHED_DIRECTORY}/*"),
                directory / UNFINISHED_DIRECTORY,
            ]:
                with suppress(OSError):
                    path.rmdir()
            with suppress(OSError):  # Windows cannot delete an open file; there, `release` deletes it
                (directory / LOCK_FILE).unlink()
            lock.release()


@contextmanager
def open_staging_directory(directory: Path) -> Iterator[Path]:
    """Yields an empty directory for a new run's files. The locked `directory` changes only if `commit_save` ends."""
    new_directory = directory / STAGING_DIRECTORY / "new"
    try:
        new_directory.mkdir(parents=True)  # unlike a temporary directory, it inherits its parent's permissions
        yield new_directory
    except PermissionError as error:
        raise CutawayError(
            f"Cannot replace {error.filename or directory}: {error.strerror}. "
            "If another program has it open, close that program and run the command again."
        ) from error
    finally:
        roll_back_saves(directory)


def commit_save(directory: Path, new_directory: Path, outdated_names: Iterable[str]) -> None:
    """Moves the entries of `new_directory` into `directory`, replacing `outdated_names` and entries of the same name.

    The presence of run.json means that a run is complete, so that file is moved out first and moved in last.
    """
    backup_directory, new_names = new_directory.with_name("old"), [path.name for path in new_directory.iterdir()]
    backup_directory.mkdir()
    for name in sorted({*outdated_names, *new_names}, key="run.json".__ne__):
        if os.path.lexists(directory / name):
            (directory / name).rename(backup_directory / name)
    for name in sorted(new_names, key="run.json".__eq__):
        (new_directory / name).rename(directory / name)


def roll_back_saves(directory: Path) -> None:
    """Reverts an incomplete `commit_save` and removes its staging directory. Idempotent, even if it is interrupted."""
    # A staging directory that version 0.2.0 wrote has a random suffix.
    for staging_directory in [directory / STAGING_DIRECTORY, *directory.glob(f"{STAGING_DIRECTORY}-*")]:
        new_directory, backup_directory = staging_directory / "new", staging_directory / "old"
        if backup_directory.is_dir() and not (directory / "run.json").exists():
            record = read_run_record(new_directory)
            for name in list_run_entries(record).difference(record.get("kept", [])):
                if not os.path.lexists(new_directory / name) and os.path.lexists(directory / name):
                    (directory / name).rename(new_directory / name)
            for path in sorted(backup_directory.iterdir(), key=lambda path: path.name == "run.json"):
                path.rename(directory / path.name)
        shutil.rmtree(staging_directory, ignore_errors=True)
