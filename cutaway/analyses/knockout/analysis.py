"""Head ablation: measures the effect of ablating single attention heads, or a group against random controls."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from cutaway.analyses.heads.analysis import heads as score_heads
from cutaway.analyses.knockout.report import format_summary
from cutaway.data.batching import InputDataset
from cutaway.data.pair_sources import is_paired_source
from cutaway.data.pairs import PairDataset
from cutaway.errors import raise_unless
from cutaway.evaluation.answers import build_pair_scorer
from cutaway.evaluation.attention import HeadIndex, format_heads, parse_heads
from cutaway.evaluation.scorer import Measure, Metric, Scorer
from cutaway.evaluation.sweep import (
    Condition,
    build_effect_table,
    check_draw_count,
    list_report_measures,
    score_conditions,
)
from cutaway.evaluation.targets import PredictionMode, TargetBuilder
from cutaway.hooks.replay import Variant
from cutaway.hooks.sites import Z
from cutaway.interventions.head_ablation import (
    MIN_INPUTS_PER_POSITION,
    HeadAblation,
    build_mean_replacements,
    record_donor_outputs,
    sample_control_head_groups,
    sample_donors,
)
from cutaway.models.loading import ModelSource
from cutaway.models.model import Model
from cutaway.probes.patterns import PATTERNS
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis, run_nested_analysis
from cutaway.runtime.config import COLUMN_OPTIONS, DataConfig
from cutaway.runtime.context import RunContext
from cutaway.runtime.pairs import load_pairs

REPLACEMENT_NAMES = {"zero": "zero", "mean": "their mean", "resample": "those on another input"}


@analysis
def knockout(
    context: RunContext,
    model: ModelSource,
    data: str | Any = None,
    *,
    heads: Sequence[str | HeadIndex] = (),
    together: bool = False,
    group: str | None = None,
    detect_on: str | Any = None,
    threshold: float = 0.5,
    keep: bool = False,
    ablation: Literal["zero", "mean", "resample"] = "zero",
    reference: str | Any = None,
    draws: int = 19,
    metric: str | Metric | None = None,
    measure: Measure | None = None,
    predict: PredictionMode = "all",
) -> Result:
    """Ablates attention heads, singly or as a group with random controls, and measures the effect.

    Args:
        model: A hub name, a directory or a weights file.
        data: A text file, a table, or images (subdirectories are classes); built-in prose or photographs by default.
            Paired data, such as 'ioi', is scored by its answers on the clean prompts.
        heads: The heads to ablate one at a time, as 3.0 or, for a layer, 3.*. By default all, or those of `group`.
        together: Also ablate all of `heads` at once, and compare with equally many random heads from the same layers.
        group: Like `together`, for the heads in which 'cutaway heads' detects this pattern, such as induction.
        detect_on: The data on which `group` is detected. By default LEGO for text, and `data` for images.
        threshold: The detection threshold for `group`, as in 'cutaway heads'.
        keep: Ablate every head except `heads` or `group`, and compare with keeping equally many random heads.
        ablation: What replaces a head's output: zero, its mean at each position, or its output on another input.
        reference: The inputs for 'mean' and 'resample'. By default `data`. Of paired data, the corrupted prompts.
        draws: The number of random control groups.
        metric: A custom function(logits, batch) that returns one number per input, or 'file.py:function'.
        measure: The measure of the column 'change'. By default the custom metric, or else the loss, or else kl.
        predict: For language models: score 'all' tokens, each text's 'last' token, or the 'next' one after its end.

    Returns:
        A result with the tables 'knockouts' and 'intact' (the baseline), and for a group 'group' and 'group_draws'.

    Raises:
        CutawayError: If an option is invalid, the model or data cannot be loaded, the head outputs cannot be edited,
            or no head is detected as `group`.
    """
    raise_unless(ablation in REPLACEMENT_NAMES, f"`ablation` must be 'zero', 'mean' or 'resample', got {ablation!r}.")
    raise_unless(
        not keep or bool(heads) != bool(group), "`keep` requires either `heads` or `group`: the heads to keep."
    )
    raise_unless(group is None or group in PATTERNS, f"`group` must be one of {', '.join(PATTERNS)}, got {group!r}.")
    raise_unless(
        not together or (heads and not group), "`together` requires `heads`, and cannot be combined with `group`."
    )
    raise_unless(group or detect_on is None, "`detect_on` requires `group`, the pattern to detect.")
    raise_unless(reference is None or ablation != "zero", "`reference` requires `ablation='mean'` or 'resample'.")
    check_draw_count(draws)
    network, seed = context.load_model(model), context.seed
    requested_heads = parse_editable_heads(network, heads)
    default_heads = requested_heads or parse_editable_heads(network, ["*.*"])
    reference_inputs = None if reference is None else load_reference(context, network, reference)
    if detect_on is not None:
        config = DataConfig(**context.data_config.to_kwargs("seed", *COLUMN_OPTIONS))
        detect_on = context.load_secondary_data(network, detect_on, config=config)
    pairs = load_pairs(context, network, data) if holds_pairs(context, data) else None
    raise_unless(predict == "all" or not pairs, "`predict` does not apply to paired data, which has its answers.")
    inputs = pairs.clean if pairs else context.load_data(network, data, windows=True)
    scorer = (
        build_pair_scorer(context, network, pairs, metric)
        if pairs
        else Scorer(context, network, inputs, metric=metric, predict=predict)
    )
    resolved_measure = scorer.resolve_measure(measure)
    group_heads = requested_heads if together or keep else []
    if group:
        group_heads = detect_pattern_heads(
            context, network, inputs if network.vision and detect_on is None else detect_on, group, threshold
        )
    single_heads = requested_heads or group_heads or default_heads
    controls, notes = sample_control_head_groups(network, group_heads, draws, seed)

    all_heads = parse_editable_heads(network, ["*.*"]) if keep else []
    raise_unless(not keep or all_heads != group_heads, "`keep` names every head, so there is nothing to ablate.")

    with context.time_stage("measuring"):
        layers = sorted({layer for layer, _ in [*single_heads, *group_heads, *all_heads]})
        ablate_heads = build_ablation(ablation, scorer, reference_inputs, pairs, layers)

        def ablate_group(members: Sequence[HeadIndex]) -> Variant:
            return ablate_heads([head for head in all_heads if head not in members] if keep else members)

        conditions = [Condition({}, [Variant()])]
        conditions += [
            Condition({"layer": layer, "head": head}, [ablate_heads([(layer, head)])]) for layer, head in single_heads
        ]
        if group_heads:
            conditions += [
                Condition({"group": group or "named", "heads": format_heads(group_heads)}, [ablate_group(group_heads)]),
                Condition({"group": "random"}, [ablate_group(control) for control in controls]),
                *(
                    Condition({"draw": draw, "heads": format_heads(control)}, [ablate_group(control)])
                    for draw, control in enumerate(controls)
                ),
            ]
        baseline, *rows = score_conditions(
            scorer, conditions, "knockouts", measure=resolved_measure, prepare_batch=ablate_heads.prepare_batch
        )
    head_count = len(single_heads)
    tables = {"knockouts": build_effect_table(rows[:head_count]), "intact": build_effect_table([baseline])}
    if group_heads:
        tables |= {
            "group": build_effect_table(rows[head_count : head_count + 2]),
            "group_draws": build_effect_table(rows[head_count + 2 :]),
        }
    examples: dict[str, Any] = {"measure": resolved_measure, "shown": list_report_measures(scorer, resolved_measure)}
    examples |= {"keep": keep, "pair_metric": pairs.metric if pairs and metric is None else None}
    method = f"Outputs are replaced by {REPLACEMENT_NAMES[ablation]}. Scored on {scorer.describe_targets()}."
    return Result("\n".join([*format_summary(tables, examples), method]), tables, examples, notes)


def holds_pairs(context: RunContext, source: Any) -> bool:
    """Returns whether `source` is paired data, of which no single column is requested."""
    config = context.data_config
    return not config.to_kwargs(*COLUMN_OPTIONS) and is_paired_source(source, config.split)


def load_reference(context: RunContext, model: Model, source: Any) -> InputDataset:
    """Returns the inputs of `source`; of paired data, the corrupted ones."""
    if holds_pairs(context, source):
        return load_pairs(context, model, source).corrupted
    return context.load_secondary_data(model, source, windows=True)


def build_ablation(
    ablation: str, scorer: Scorer, reference: InputDataset | None, pairs: PairDataset | None, layers: list[int]
) -> HeadAblation:
    """Returns the ablation of heads in `layers` on the data of `scorer`: with `pairs`, their clean inputs."""
    if ablation == "zero":
        return HeadAblation()
    source = reference or (pairs and pairs.corrupted)
    builder = TargetBuilder(scorer.context, scorer.model, source, scorer.prediction_mode) if source else scorer
    if ablation == "mean":
        min_count = 1 if source else MIN_INPUTS_PER_POSITION
        return HeadAblation(build_mean_replacements(scorer.data, builder, layers, min_count, bool(pairs)))
    donors = range(len(pairs)) if pairs and not reference else sample_donors(scorer.data, builder.data, scorer.seed)
    return HeadAblation(partial(record_donor_outputs, builder, donors, layers))


def parse_editable_heads(model: Model, names: Sequence[str | HeadIndex]) -> list[HeadIndex]:
    """Returns the distinct heads in `names`, sorted. Raises for architectures with no hook point for head outputs."""
    heads = sorted(set(parse_heads(model, names)))
    raise_unless(
        all(Z in model.blocks[layer].site_locators for layer, _ in heads),
        f"The head outputs of {model.name} cannot be edited: it lacks the hook point {Z!r}.",
    )
    return heads


def detect_pattern_heads(
    context: RunContext, model: Model, data: Any, pattern: str, threshold: float
) -> list[HeadIndex]:
    """Runs the `heads` analysis on `data`, and returns the heads in which it detects `pattern`."""
    with context.time_stage("detecting"):
        table = run_nested_analysis(context, score_heads, model, data, threshold=threshold, seed=context.seed).tables[
            "heads"
        ]
    rows = table[table.pattern == pattern].dropna(subset="score")
    raise_unless(
        len(rows), f"`group={pattern!r}` has no targets in the detection data. Pass other data as `detect_on`."
    )
    raise_unless(
        rows.detected.any(),
        f"No head is detected as {pattern} at `threshold={threshold}`: the best scores {rows.score.max():.2f}. "
        "Lower `threshold`.",
    )
    return parse_editable_heads(model, rows[rows.detected][["layer", "head"]].to_numpy().tolist())
