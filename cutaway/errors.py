"""Errors that the user can correct, and helpers for their messages."""

from collections.abc import Collection


class CutawayError(ValueError):
    """An invalid or unsupported request. The message states the cause and how to correct it."""


class UnsupportedModelError(CutawayError):
    """A model or submodule that cannot be instrumented without changing its output."""


class NonFiniteError(CutawayError):
    """A model's activations are NaN or infinite, so nothing can be measured. A series records it and continues."""


def raise_unless(condition: object, message: str) -> None:
    """Raises `CutawayError(message)` if `condition` is false."""
    if not condition:
        raise CutawayError(message)


def get_error_first_line(error: BaseException) -> str:
    """Returns the first line of a third-party error, truncated to 240 characters, or its type name if it is empty."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:240]


def format_truncated_list(names: Collection[str], max_items: int = 3) -> str:
    """Joins the first `max_items` names and counts the remainder, as in "a, b, c and 2 more"."""
    return ", ".join(list(names)[:max_items]) + (
        f" and {len(names) - max_items:,} more" if len(names) > max_items else ""
    )
