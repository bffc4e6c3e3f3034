"""Formats numbers, lists and parameter names for messages and findings."""

import math
from collections.abc import Iterable


def format_count(count: int, noun: str) -> str:
    """Returns `count` with a singular or plural `noun`, as in "1 head" or "1,024 heads"."""
    return f"{count:,} {noun}{'s' * int(count != 1)}"


def format_percent(fraction: float) -> str:
    """Returns an integer percentage, or two significant digits below 10%."""
    return f"{100 * fraction:.2g}%" if 0 < fraction < 0.0995 else f"{fraction:.0%}"


def format_number(value: float) -> str:
    """Returns three decimals for zero and for magnitudes from 0.01 to 10, else three significant digits."""
    return f"{value:.3f}" if 0.01 <= abs(value) < 10 or value == 0 else f"{value:.3g}"


def format_list(items: Iterable[object]) -> str:
    """Joins one or more `items`, as in "a, b and c"."""
    *leading, last = map(str, items)
    return f"{', '.join(leading)} and {last}" if leading else last


def quote_parameter(name: str) -> str:
    """Quotes a parameter's name for a message. The CLI rewrites it as a command-line option."""
    return f"`{name}`"


def format_unless_nan(value: float, format_spec: str, placeholder: str = "missing") -> str:
    """Formats `value` with `format_spec`, or returns `placeholder` if it is NaN."""
    return placeholder if math.isnan(value) else format(value, format_spec)


def format_block_range(block_range: str) -> str:
    """Returns the label of a `block_range` such as "all", "early", "late", "3" or "3-5"."""
    if block_range in ("all", "early", "late"):
        return "all weights" if block_range == "all" else f"{block_range} blocks"
    return f"block{'s' * ('-' in block_range)} {block_range}"
