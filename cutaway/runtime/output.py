"""Selects and locks an analysis's output directory."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cutaway.errors import CutawayError
from cutaway.files import read_run_record
from cutaway.report.ownership import require_replaceable, require_same_request
from cutaway.report.transaction import (
    LOCK_FILE,
    UNFINISHED_DIRECTORY,
    DirectoryInUseError,
    lock_directory,
    open_output_directory,
)
from cutaway.runtime import distributed
from cutaway.runtime.request import compute_digest


@dataclass
class DefaultOutput:
    """The CLI's default `out`. If `path` belongs to another request, the analysis adds a suffix to it."""

    path: Path


def compute_run_id(run: Mapping[str, Any]) -> str:
    """Returns a digest of the request and of the state of its input files."""
    return compute_digest([run.get("request"), run.get("input_files")])[:8]


@contextmanager
def acquire_output_directory(
    out: str | Path | DefaultOutput, run: Mapping[str, Any], input_paths: Collection[Path], overwrite: bool
) -> Iterator[Path]:
    """Yields the output directory of `run`, which rank 0 keeps locked. Every process must enter this context.

    Raises:
        CutawayError: If the directory is in use, or if saving would destroy another request's run or a user's file.
    """
    with ExitStack() as stack:
        directory, error_message = "", ""
        if distributed.get_rank() == 0:
            try:
                directory = str(stack.enter_context(_lock_output(out, run, input_paths, overwrite)))
            except CutawayError as error:
                if distributed.get_world_size() == 1:
                    raise
                error_message = str(error)
        directory, error_message = distributed.all_gather((directory, error_message))[0]
        if error_message:
            raise CutawayError(error_message)
        if isinstance(out, DefaultOutput):
            out.path = Path(directory)
        yield stack.enter_context(open_output_directory(directory)) if distributed.get_rank() else Path(directory)


@contextmanager
def _lock_output(
    out: str | Path | DefaultOutput, run: Mapping[str, Any], input_paths: Collection[Path], overwrite: bool
) -> Iterator[Path]:
    """Locks and yields the output directory, after checking that `run` may replace its contents."""
    with ExitStack() as stack:
        if isinstance(out, DefaultOutput):
            directory = _lock_default_output(stack, out.path, compute_run_id(run), overwrite)
        else:
            directory = stack.enter_context(lock_directory(out))
        stored_record = read_run_record(directory)
        if not overwrite:
            require_same_request(directory, stored_record, run)
        # The same command writes the same files, so a conflict can be reported before the analysis runs.
        if stored_record.get("command") == run["command"] and not overwrite:
            require_replaceable(directory, stored_record, stored_record.get("files", []), input_paths)
        yield directory


def _lock_default_output(stack: ExitStack, default_path: Path, run_id: str, overwrite: bool) -> Path:
    """Locks `default_path`, or that path with `run_id` as a suffix if that exists or `default_path` is unavailable."""
    suffixed_path = default_path.with_name(f"{default_path.name}-{run_id}")
    if overwrite and not suffixed_path.exists():
        return stack.enter_context(lock_directory(default_path))
    if not suffixed_path.exists():
        with ExitStack() as lock_stack:
            try:
                lock_stack.enter_context(lock_directory(default_path))
            except DirectoryInUseError:
                pass
            else:
                if _is_directory_available(default_path, run_id):
                    stack.push(lock_stack.pop_all())
                    return default_path
    return stack.enter_context(lock_directory(suffixed_path))


def _is_directory_available(directory: Path, run_id: str) -> bool:
    """Returns whether `directory` is empty, or contains the finished or unfinished work of the run `run_id`."""
    if stored_record := read_run_record(directory):
        return compute_run_id(stored_record) == run_id
    has_resume_state = any(directory.glob(f"{UNFINISHED_DIRECTORY}/{run_id}-*"))
    return has_resume_state or all(entry.name == LOCK_FILE for entry in directory.iterdir())
