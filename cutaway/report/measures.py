"""Reading the measures in result tables: their display names, significance level, aggregates and rankings."""

from collections.abc import Mapping
from typing import Any, Literal

import pandas as pd

FALSE_DISCOVERY_RATE = 0.05
DISTANCE_MEASURES = ("kl", "cosine", "deviation")  # these compare with the baseline, and need no targets
# For use in a sentence.
METRIC_NAMES = {
    "accuracy": "accuracy",
    "loss": "loss",
    "agreement": "top-1 agreement",
    "kl": "KL divergence",
    "cosine": "feature cosine similarity",
    "mse": "mean squared error",
    "deviation": "mean squared deviation",
    "metric": "the metric",
}
METRIC_AXIS_TITLES = METRIC_NAMES | {
    "loss": "loss (nats)",
    "agreement": "top-1 agreement with baseline",
    "kl": "KL from baseline (nats)",
    "cosine": "cosine to baseline features",
    "deviation": "squared deviation from baseline",
    "metric": "custom metric",
}


def get_metric_names(run: Mapping[str, Any]) -> dict[str, str]:
    """Returns `METRIC_NAMES`, in which the custom metric of `run` has the name of its function."""
    name = str(run.get("options", {}).get("metric") or "").rpartition(":")[2].strip("<>")
    return METRIC_NAMES | {"metric": "custom metric" if name in ("", "lambda", "partial") else name}


def get_metric_axis_titles(run: Mapping[str, Any]) -> dict[str, str]:
    """Returns `METRIC_AXIS_TITLES`, in which the custom metric of `run` has the name of its function."""
    return METRIC_AXIS_TITLES | {"metric": get_metric_names(run)["metric"]}


def aggregate_groups_propagating_nan(groups: Any, statistic: Literal["mean", "max"]) -> Any:
    """Returns `statistic` of each group of a GroupBy, or NaN for a group with a missing value (a diverged seed).

    GroupBy reductions accept `skipna=False` only from pandas 3 on.
    """
    return groups.agg(statistic).where(groups.count().eq(groups.size(), axis=0))


def compute_degradation(rows: pd.DataFrame, measure: str) -> pd.Series:
    """Returns `rows.change`, signed so that larger is worse. A custom metric has no known sign, so it uses `abs`."""
    return (
        rows.change.abs()
        if measure == "metric"
        else rows.change * (1 if measure in ("loss", "kl", "mse", "deviation") else -1)
    )


def select_association_pattern(table: pd.DataFrame) -> str:
    """Returns the pattern that identifies duplicate-token heads: "variable" on LEGO, otherwise "association".

    Most repeated tokens in LEGO are punctuation, so only its variables are scored.
    """
    return "variable" if table.query("pattern == 'variable'").queries.any() else "association"


def rank_heads(table: pd.DataFrame, pattern: str) -> pd.DataFrame:
    """Returns the scored rows of `pattern` by descending score, with a column "name" of the form LAYER.HEAD."""
    rows = table[table.pattern == pattern].dropna(subset="score").sort_values("score", ascending=False, kind="stable")
    return rows.assign(name=rows.layer.astype(str) + "." + rows["head"].astype(str))
