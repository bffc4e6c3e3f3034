"""Layer ablation: measures the effect of deleting, reordering and repeating blocks."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, Literal

import pandas as pd

from cutaway.analyses.lesion.pruning import GreedyBlockPruner
from cutaway.analyses.lesion.report import build_trend_rows, format_summary
from cutaway.errors import raise_unless
from cutaway.evaluation.scorer import Measure, Metric, Scorer
from cutaway.evaluation.sweep import (
    Condition,
    build_effect_table,
    check_draw_count,
    list_report_measures,
    score_conditions,
)
from cutaway.evaluation.targets import PredictionMode
from cutaway.hooks.replay import Variant
from cutaway.interventions.block_ablation import (
    EXPERIMENTS,
    BlockAblationPlanner,
    ConditionsByTable,
    format_block_order,
)
from cutaway.models.loading import ModelSource
from cutaway.models.model import Model
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis
from cutaway.runtime.context import RunContext
from cutaway.runtime.series import SeriesSpec

Experiment = Literal["delete", "random", "swap", "shuffle", "repeat", "runs", "sublayers", "all"]
MAX_REPEATS = 100


@analysis(series=SeriesSpec(build_trend_rows, file_options=["remove"]))
def lesion(
    context: RunContext,
    model: ModelSource,
    data: str | Any = None,
    *,
    experiments: Sequence[Experiment] | None = None,
    draws: int = 5,
    repeats: Sequence[int] = (2,),
    order: Sequence[int] | None = None,
    remove: int | None = None,
    spare: Sequence[int] = (),
    metric: str | Metric | None = None,
    measure: Measure | None = None,
    predict: PredictionMode = "all",
) -> Result:
    """Ablates layers: deletes, shuffles and repeats the blocks of a residual network, and measures the effect.

    Args:
        model: A hub name, a directory or a weights file. Several, or a directory of checkpoint-N, form a series.
        data: Images (subdirectories are classes), a text file or a table; built-in photographs or prose by default.
        experiments: Any of delete, random, swap, shuffle, repeat, runs (contiguous blocks) and sublayers, or all. By
            default delete and shuffle; with `order` or `remove`, only delete.
        draws: Random draws for each number of deletions or swaps.
        repeats: How many times a repeated block runs.
        order: Also score this order of blocks. Omitted blocks are deleted, and any block may repeat.
        remove: Search greedily for this many blocks to prune, and save the model without them.
        spare: Blocks to exclude from random ablations and from `remove`.
        metric: A custom function(logits, batch) that returns one number per input, or 'file.py:function'.
        measure: The measure of the column 'change' and of `remove`. By default the custom metric, or else the loss, or
            else kl.
        predict: For language models: score 'all' tokens, each text's 'last' token, or the 'next' one after its end.

    Returns:
        A result with the tables 'deletions' (block -1 is the baseline) and 'blocks', and those of each experiment.

    Raises:
        CutawayError: If an option is invalid, the model or data cannot be loaded, or `order` has mismatched shapes.
    """
    experiment_names = resolve_experiments(experiments, default_to_delete=order is not None or remove is not None)
    repeats = [repeats] if isinstance(repeats, int) else list(dict.fromkeys(repeats))
    check_draw_count(draws)
    raise_unless(
        all(1 <= count <= MAX_REPEATS for count in repeats),
        f"Each of `repeats` must be between 1 and {MAX_REPEATS}, got {repeats}.",
    )
    network, seed = context.load_model(model), context.seed
    for layer in spare:
        raise_unless(
            0 <= layer < network.depth, f"`spare` must list blocks between 0 and {network.depth - 1}, got {layer}."
        )
    planner = BlockAblationPlanner(network, draws, repeats, spare, seed)
    conditions_by_table, notes = plan_conditions(planner, experiment_names, order)
    inputs = context.load_data(network, data, windows=True)
    scorer = Scorer(context, network, inputs, metric=metric, predict=predict)
    resolved_measure = scorer.resolve_measure(measure)
    pruner = None if remove is None else GreedyBlockPruner(scorer, planner, remove, resolved_measure)

    with context.time_stage("measuring"):
        all_conditions = [condition for conditions in conditions_by_table.values() for condition in conditions]
        rows = score_conditions(scorer, all_conditions, "lesions", measure=resolved_measure)
    row_iterator = iter(rows)
    tables = {
        name: build_effect_table(list(islice(row_iterator, len(conditions))))
        for name, conditions in conditions_by_table.items()
    }
    if nan_count := sum(pd.isna(row.get(resolved_measure, 0)) for row in rows):
        notes.append(f"In {nan_count} conditions the model's output is not finite, so {resolved_measure} is missing.")
    if pruner:
        with context.time_stage("searching"):
            pruner.run_search()
        tables, notes = tables | pruner.tables, notes + pruner.notes
    tables["blocks"] = build_block_table(network)

    report_measures = list_report_measures(scorer, measure)
    chance = scorer.chance_accuracy if report_measures[0] in ("accuracy", "agreement") else None
    lines = [*format_summary(tables, report_measures[0], chance), f"Scored on {scorer.describe_targets()}."]
    lines += pruner.format_loading_instructions(context.run_config.out) if pruner else []
    examples = {"shown": report_measures, "chance": scorer.chance_accuracy, "measure": resolved_measure}
    return Result("\n".join(lines), tables, examples, notes, pruner.files if pruner else {})


def resolve_experiments(experiments: Sequence[str] | None, default_to_delete: bool) -> list[str]:
    """Validates `experiments`, expands 'all', and returns the names in the order of `EXPERIMENTS`."""
    if experiments is None:
        return ["delete"] if default_to_delete else ["delete", "shuffle"]
    requested_names = experiments.split(",") if isinstance(experiments, str) else experiments
    for name in requested_names:
        raise_unless(
            name in (*EXPERIMENTS, "all"),
            f"Unknown experiment {name!r} in `experiments`. Choose from: {', '.join(EXPERIMENTS)}, all.",
        )
    return [name for name in EXPERIMENTS if name in requested_names or "all" in requested_names]


def plan_conditions(
    planner: BlockAblationPlanner, experiment_names: Sequence[str], order: Sequence[int] | None
) -> tuple[ConditionsByTable, list[str]]:
    """Returns the conditions of each table, and notes on the ablations that the model does not support."""
    conditions_by_table: ConditionsByTable = {"deletions": [Condition({"block": -1}, [Variant()])]}
    notes = []
    if order is not None:
        planner.model.plan_variant(Variant(order))
        conditions_by_table["order"] = [Condition({"order": format_block_order(order)}, [Variant(order)])]
    for name in experiment_names:
        plan_experiment, skip_reason = EXPERIMENTS[name]
        plan = plan_experiment(planner)
        if any(condition.variants for conditions in plan.values() for condition in conditions):
            conditions_by_table |= {table: conditions_by_table.get(table, []) + plan[table] for table in plan}
        else:
            notes.append(f"The experiment {name!r} is skipped: {skip_reason}.")
    modules = {block.module for block in planner.model.blocks}
    if {"swap", "shuffle"} & set(experiment_names) and len(modules) < planner.model.depth:
        notes.append("Blocks that share one module are not swapped with each other, as that has no effect.")
    if undeletable_blocks := [
        condition.key_columns["block"] for condition in conditions_by_table["deletions"] if not condition.variants
    ]:
        notes.append(
            "Blocks that reshape the residual stream and have no skip connection cannot be deleted: "
            f"{format_block_order(undeletable_blocks)}."
        )
    return conditions_by_table, notes


def build_block_table(model: Model) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "block": layer,
            "path": block.path,
            "parameters": sum(weight.numel() for weight in block.module.parameters()),
            "reshapes": block.input_shape != block.output_shape,
        }
        for layer, block in enumerate(model.blocks)
    )
