"""Loads a function that the user specifies as file.py:function."""

import os
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

from cutaway.errors import CutawayError, get_error_first_line, raise_unless
from cutaway.files import expand_user_path


def load_user_function(reference: str) -> Callable[..., Any]:
    """Executes the file in `reference`, which has the form file.py:function, and returns that function.

    Raises:
        CutawayError: If `reference` is malformed, or if the file is missing, raises, or lacks the function.
    """
    file, _, name = reference.rpartition(":")
    raise_unless(file, f"{reference} names no function. Use the form file.py:function.")
    path = str(expand_user_path(file))
    raise_unless(os.path.isfile(path), f"There is no file {file}. Specify a function as file.py:function.")
    try:
        # As when Python runs the file, it can import its neighbors.
        with patch.object(sys, "path", [str(Path(path).resolve().parent), *sys.path]):
            function = runpy.run_path(path).get(name)
    except Exception as error:
        locations = [
            f", line {frame.lineno}" for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path
        ]
        raise CutawayError(
            f"Cannot run {file}{''.join(locations[-1:])}: {type(error).__name__}: {get_error_first_line(error)}"
        ) from error
    raise_unless(callable(function), f"{file} has no function {name!r}.")
    return function  # type: ignore[return-value]
