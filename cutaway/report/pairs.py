"""Describes the baseline of an analysis of paired data, from its tables."""

import pandas as pd

from cutaway.formatting import format_count

PAIR_METRIC_NAMES = {
    "logit_difference": "logit difference",
    "log_probability": "log-probability of the answer",
    "probability_difference": "probability difference",
    "feature_projection": "projection of the features on the line from corrupted to clean",
}


def format_estimate(value: float, low: float, high: float, format_spec: str = ".2f") -> str:
    """Formats a value with its interval, as in "0.29 (0.25 to 0.33)". A missing interval is omitted."""
    return format(value, format_spec) + f" ({low:{format_spec}} to {high:{format_spec}})" * bool(low <= high)


def add_baseline_lines(lines: list[str], baseline: pd.DataFrame, metric: str, pair_count: int) -> str:
    """Returns a finding of `lines` and the baseline. It starts with a warning unless the clean inputs score higher."""
    values = baseline.set_index("input")
    gap, low, high = values.loc["difference"]
    description = (
        f"The {PAIR_METRIC_NAMES[metric]} is {values.value['clean']:.3g} on the clean inputs and "
        f"{values.value['corrupted']:.3g} on the corrupted ones, over {format_count(pair_count, 'pair')}: "
        f"a difference of {format_estimate(gap, low, high, '.3g')}."
    )
    warnings = []
    if gap == 0 or low <= 0 <= high:
        warnings = ["The model does not do this task: it scores about the same on the clean and the corrupted inputs."]
        description += " Every result is a fraction of that difference, so none is meaningful."
    elif gap < 0:
        warnings = ["The model does not do this task: it scores higher on the corrupted inputs than on the clean ones."]
    elif not low <= high:
        description += " One distinct pair gives no interval, so this may not hold for others."
    return "\n".join([*warnings, description, *lines] if warnings else [*lines, description])
