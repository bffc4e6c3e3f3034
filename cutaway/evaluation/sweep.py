"""Scores many variants of a model in one pass over the data, with confidence intervals over inputs and draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cutaway.errors import raise_unless
from cutaway.evaluation.scorer import Scorer
from cutaway.evaluation.targets import LabeledBatch
from cutaway.hooks.replay import ReplayPlan, Variant
from cutaway.probes.stats import (
    Estimate,
    apply_bonett_price_adjustment,
    compute_p_values,
    compute_q_values,
    estimate,
    estimate_non_negative_mean,
    estimate_proportion,
    estimate_proportion_change,
    tally,
    widen_interval_by_draw_variance,
)
from cutaway.report.measures import DISTANCE_MEASURES

MEASURE_COLUMNS = ("accuracy", "loss", "agreement", "kl")  # in every table; NaN where not applicable
MAX_DRAWS = 1000
PROPORTION_MEASURES = ("accuracy", "agreement")
Estimators = dict[str, Callable[[Tensor], Estimate]]  # by measure; the default is `estimate`, a plain mean
ESTIMATORS: Estimators = {
    "accuracy": estimate_proportion,
    "agreement": estimate_proportion,
    "kl": estimate_non_negative_mean,
    "deviation": estimate_non_negative_mean,
}
CHANGE_ESTIMATORS: Estimators = {
    **dict.fromkeys(PROPORTION_MEASURES, estimate_proportion_change),
    "kl": estimate_non_negative_mean,
    "deviation": estimate_non_negative_mean,
}
MEASURE_BOUNDS = {
    "accuracy": (0.0, 1.0),
    "agreement": (0.0, 1.0),
    "loss": (0.0, torch.inf),
    "kl": (0.0, torch.inf),
    "mse": (0.0, torch.inf),
    "deviation": (0.0, torch.inf),
    "cosine": (-1.0, 1.0),
}


@dataclass(frozen=True)
class Condition:
    """An experimental condition, which becomes one row of a table.

    Attributes:
        key_columns: The columns that identify the row.
        variants: One variant, or several random draws. Empty if the condition cannot be run.
    """

    key_columns: dict[str, Any]
    variants: Sequence[Variant]


def score_conditions(
    scorer: Scorer,
    conditions: Sequence[Condition],
    label: str,
    *,
    measure: str | None = None,
    input_indices: Sequence[int] | None = None,
    stacked: bool = True,
    prepare_batch: Callable[[LabeledBatch], None] = lambda batch: None,
) -> list[dict[str, Any]]:
    """Scores the variants of each condition against the baseline model. Equal variants run once.

    Args:
        scorer: The model, the data and the measures.
        conditions: The conditions to score.
        label: Text of the progress bar.
        measure: The measure whose difference from the baseline is the "change" column. See `Scorer.resolve_measure`.
        input_indices: The inputs to use; all by default.
        stacked: Let variants share a forward pass. Pass False if an edit has side effects.
        prepare_batch: Called before the variants run on a batch, for edits that depend on it.

    Returns:
        One row per condition: its key columns, every measure, and "change", each with a 95% confidence interval. The
        interval of "change" is paired by input.
    """
    measures = scorer.measures
    measure_index = measures.index(scorer.resolve_measure(measure))
    plans, plan_indices = list_distinct_plans(scorer, conditions)
    # The statistics have one row per plan, followed by one row per pooled set of random draws.
    draw_sets = list(dict.fromkeys(tuple(indices) for indices in plan_indices if len(indices) > 1))
    draw_indices = [torch.tensor(indices, device=scorer.model.device) for indices in draw_sets]

    def measure_batch(batch: LabeledBatch) -> Tensor:
        prepare_batch(batch)
        sums_by_measure = scorer.score_plans(batch, plans, stacked)
        sums = torch.stack([torch.stack(sums_by_measure[name], 1) for name in measures], 1)
        totals, counts = sums[:, measure_index].unbind(1)  # sums: (variant, measure, total or count, input)
        is_paired = (counts > 0) & (counts[0] > 0)
        change = torch.stack([totals - totals[0], counts], 1).where(is_paired[:, None], 0)
        sums = torch.cat([sums, change[:, None]], 1)
        pooled = torch.cat([sums, *(sums[indices].sum(0, keepdim=True) for indices in draw_indices)])
        return tally(pooled[:, :, 0].movedim(-1, 0), pooled[:, :, 1].movedim(-1, 0), batch.clusters)

    tallies = scorer.reduce_batches(measure_batch, label, input_indices)
    columns: dict[str, Tensor] = {}
    for name, sums in zip([*measures, "change"], tallies.unbind(-1), strict=True):
        estimator = (
            CHANGE_ESTIMATORS.get(measures[measure_index]) if name == "change" else ESTIMATORS.get(name)
        ) or estimate
        values = torch.stack(estimator(sums))  # (mean or low or high, row)
        if name in ("agreement", "change"):  # the baseline is compared with itself, which is exact
            values[1:, 0] = values[0, 0]
        for index, indices in enumerate(draw_sets, len(plans)):
            values[:, index] = torch.stack(
                widen_interval_by_draw_variance(Estimate(*values[:, index]), values[0, list(indices)])
            )
        low, high = values[1:].clamp(*MEASURE_BOUNDS.get(name, (-torch.inf, torch.inf)))
        columns |= {name: values[0], f"{name}_low": low, f"{name}_high": high}
    changes = tallies[..., -1]
    columns["change_p"] = compute_p_values(
        apply_bonett_price_adjustment(changes) if measures[measure_index] in PROPORTION_MEASURES else changes
    )
    if measures[measure_index] in DISTANCE_MEASURES:  # any difference moves these one way, so no test applies
        columns["change_p"][:] = torch.nan
    columns["change_p"][[0, *range(len(plans), changes.shape[1])]] = torch.nan  # only single variants are tested
    rows = [dict(zip(columns, row, strict=True)) for row in torch.stack(list(columns.values()), 1).tolist()]
    rows_by_plans = dict(zip([*((index,) for index in range(len(plans))), *draw_sets], rows, strict=True))
    return [
        condition.key_columns | rows_by_plans.get(tuple(indices), {})
        for condition, indices in zip(conditions, plan_indices, strict=True)
    ]


def list_distinct_plans(scorer: Scorer, conditions: Sequence[Condition]) -> tuple[list[ReplayPlan], list[list[int]]]:
    """Returns the distinct plans to run, and each condition's indices into them.

    The baseline is first. Plans with a common prefix are adjacent, so that few residual streams are cached at a time.

    Raises:
        CutawayError: If a variant has a block order that the model does not support.
    """
    baseline = scorer.model.plan_variant(Variant())
    condition_plans = [
        [scorer.model.plan_variant(variant) for variant in condition.variants] for condition in conditions
    ]
    other_plans = dict.fromkeys(plan for plans in condition_plans for plan in plans if plan != baseline)
    ordered_plans = [baseline, *sorted(other_plans, key=lambda plan: [(step.layer, len(step.edits)) for step in plan])]
    index_by_plan = {plan: index for index, plan in enumerate(ordered_plans)}
    plan_indices = [[index_by_plan[plan] for plan in plans] for plans in condition_plans]
    return ordered_plans, [draws if len(set(draws)) > 1 else draws[:1] for draws in plan_indices]


def build_effect_table(rows: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """Tabulates rows of `score_conditions`: key columns, measures, intervals, and the q-value of the change."""
    table = pd.DataFrame(rows)
    measures = [
        *MEASURE_COLUMNS,
        *(name for name in ("cosine", "mse", "deviation", "metric") if name in table),
        "change",
    ]
    interval_columns = [f"{name}_{bound}" for name in measures for bound in ("low", "high")]
    key_columns = [name for name in table if name not in (*measures, *interval_columns, "change_p")]
    q_values = compute_q_values(np.array([row.get("change_p", np.nan) for row in rows]))
    return table.reindex(columns=key_columns + measures + interval_columns).assign(change_q=q_values)


def list_report_measures(scorer: Scorer, measure: str | None) -> list[str]:
    """Returns the available measures in report order. The finding describes the first one."""
    default_order = (
        ["accuracy", "agreement", "kl", "loss"]
        if scorer.task == "classifier"
        else ["loss", "kl", "agreement", "accuracy"]
    )
    return [
        name
        for name in dict.fromkeys([measure or "metric", "metric", *default_order, "cosine", "mse", "deviation"])
        if name in scorer.measures
    ]


def check_draw_count(draws: int) -> None:
    raise_unless(2 <= draws <= MAX_DRAWS, f"`draws` must be between 2 and {MAX_DRAWS:,}, got {draws}.")
