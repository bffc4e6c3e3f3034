"""The `stream` analysis: measures whether a network refines one residual representation iteratively."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cutaway.analyses.stream.paths import (
    build_path_gradient_tables,
    compute_loss_scaled_gradient,
    compute_path_gradient_norms,
    has_shortcuts,
)
from cutaway.analyses.stream.report import format_summary_lines
from cutaway.analyses.stream.updates import (
    UPDATE_METRICS,
    get_first_content_position,
    get_recorded_site_names,
    tally_layer_pair_cosines,
    tally_residual_update_metrics,
)
from cutaway.errors import UnsupportedModelError, get_error_first_line
from cutaway.evaluation.scorer import Scorer
from cutaway.evaluation.sweep import (
    Condition,
    build_effect_table,
    check_draw_count,
    list_report_measures,
    score_conditions,
)
from cutaway.evaluation.targets import DENSE_TASKS, LabeledBatch
from cutaway.hooks.manager import freeze_parameters
from cutaway.hooks.replay import Variant
from cutaway.hooks.sites import RESID_POST, RESID_PRE
from cutaway.interventions.block_ablation import list_logit_lens_layers
from cutaway.models.loading import ModelSource
from cutaway.models.model import Model
from cutaway.probes.predictions import LazyLogits
from cutaway.probes.stats import estimate, tally
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis
from cutaway.runtime.context import RunContext


@analysis
def stream(
    context: RunContext, model: ModelSource, data: str | Any = None, *, paths: bool = True, draws: int = 5
) -> Result:
    """Measures the residual stream: each block's update, the logit lens, and the gradient by path length.

    Args:
        model: A hub name, a directory or a weights file.
        data: Images (subdirectories are classes), a text file or a table; built-in photographs or prose by default.
        paths: Measure the gradient norm along paths of each length. This takes most of the run time.
        draws: The number of random paths of each length.

    Returns:
        A result with the tables "updates" and "similarity". Where they apply, it also has "readout" (the logit lens),
        "paths" and "path_draws".

    Raises:
        CutawayError: If `draws` is out of range, if the model or data cannot be loaded, or if the weights were created
            in inference mode.
    """
    check_draw_count(draws)
    network = context.load_model(model)
    network.validate_no_added_registers()
    scorer = Scorer(context, network, context.load_data(network, data, windows=True))
    has_loss, notes = scorer.has_targets if scorer.task in DENSE_TASKS else "kl" in scorer.measures, []
    if scorer.task == "unknown":
        notes.append("Nothing shows what the output means, so no gradients or logit lens are measured. Pass `task`.")
    elif not has_loss:
        notes.append("The model predicts no classes or tokens, so it has no loss, and no gradients are measured.")
    elif needs_pseudo_labels(scorer):
        notes.append("The data has no labels, so gradients use the model's top class as a pseudo-label.")
    if has_loss and network.is_plain and (cause := find_backward_error(network)):
        has_loss, notes = False, [f"No gradients are measured, because the model's backward pass fails: {cause}"]
    branch_orders = []
    if paths and has_loss and has_shortcuts(network):
        branch_orders = [
            np.random.default_rng([context.seed, draw]).permutation(network.depth).tolist() for draw in range(draws)
        ]
    elif paths and has_loss:
        notes.append("Not every block has a shortcut connection, so there are no paths of different lengths.")

    with context.time_stage("measuring"), freeze_parameters(network.module):
        measure = partial(measure_batch, scorer, has_loss, branch_orders, get_first_content_position(network))
        sums = scorer.reduce_batches(measure, "stream")
    tables = {
        "updates": build_estimate_table(sums["updates"], ["layer", "tokens"], UPDATE_METRICS),
        "similarity": build_estimate_table(sums["similarity"], ["first", "second"], ["streams", "updates"]),
    }
    if len(non_finite_rows := tables["updates"].query("tokens != 'first' and norm.isna()")):
        notes.append(
            f"The residual stream is not finite from block {non_finite_rows.layer.min()} on; "
            'run "cutaway diff" to locate the cause.'
        )
    if branch_orders:
        tables |= build_path_gradient_tables(sums["paths"], sums["pooled"])
    if scorer.measures:
        try:
            with context.time_stage("read-out"):
                rows = score_conditions(scorer, build_logit_lens_conditions(scorer), "logit lens")
            tables["readout"] = build_effect_table(rows)
        except UnsupportedModelError as error:
            notes.append(f"The logit lens cannot be computed. {error}")
    report_measures = list_report_measures(scorer, None)
    lines = [*format_summary_lines(tables, report_measures), f"Measured on {scorer.describe_targets()}."]
    return Result("\n".join(lines), tables, {"shown": report_measures, "chance": scorer.chance_accuracy}, notes)


def find_backward_error(model: Model) -> str:
    """Returns why gradients cannot pass through `model`, as in inference mode, or "" if they can."""
    try:
        with model.record(f"blocks.0.{RESID_PRE}", grad=True) as cache:
            output = model(model.example)
        cache.gradients(output.sum())
    except RuntimeError as error:
        return get_error_first_line(error)
    return ""


def measure_batch(
    scorer: Scorer, has_loss: bool, branch_orders: list[list[int]], content_start: int, batch: LabeledBatch
) -> dict[str, Any]:
    """Returns one batch's tallies of block updates, layer similarities and path gradients."""
    model, block_sites = scorer.model, get_recorded_site_names(scorer.model)
    site_names = [name for sites in block_sites for name in sites.values()]
    with (
        scorer.conv_bn_fusion.apply_fusion(),
        scorer.defer_unembedding(),
        model.record(*site_names, grad=has_loss) as cache,
    ):
        output = model(batch.inputs)
    blocks = [{kind: cache[name] for kind, name in sites.items()} for sites in block_sites]
    gradients: Sequence[Tensor | None] = [None] * len(blocks)
    sums: dict[str, Any] = {}
    if has_loss:
        batch = fill_pseudo_labels(scorer, output, batch) if needs_pseudo_labels(scorer) else batch
        losses, target_counts = scorer.compute_losses(output, batch)
        # Losses are summed, not averaged, so that an input's gradient does not depend on its batch.
        output_gradient = compute_loss_scaled_gradient(losses.sum(), blocks[-1][RESID_POST])
        block_inputs = [activations[RESID_PRE] for activations in blocks]
        gradients = torch.autograd.grad(
            blocks[-1][RESID_POST], block_inputs, output_gradient[0], retain_graph=bool(branch_orders)
        )
        if branch_orders:
            norms = torch.stack(
                [compute_path_gradient_norms(model, blocks, output_gradient, order) for order in branch_orders], 1
            )
            has_targets = (target_counts > 0)[:, None]
            sums = {
                "paths": tally(norms, has_targets[:, None]),
                "pooled": tally(norms.mean(1), has_targets, batch.clusters),
            }
    with torch.no_grad():
        sums["updates"] = tally_residual_update_metrics(blocks, gradients, batch, content_start)
        sums["similarity"] = tally_layer_pair_cosines(blocks, batch, content_start)
    return sums


def needs_pseudo_labels(scorer: Scorer) -> bool:
    return not scorer.has_targets or bool(scorer.premasked_sources)


@torch.no_grad()
def fill_pseudo_labels(scorer: Scorer, output: Tensor, batch: LabeledBatch) -> LabeledBatch:
    """Replaces each missing target with the model's top class."""
    logits = LazyLogits(batch.select_scored(output), scorer.output_layer)
    top_classes = logits.summarize_logits().top_class.to(batch.targets)
    pseudo_labels = batch.targets.flatten().index_copy(0, batch.scored_indices, top_classes).view_as(batch.targets)
    return replace(batch, targets=batch.targets.where(batch.targets >= 0, pseudo_labels))


def build_logit_lens_conditions(scorer: Scorer) -> list[Condition]:
    """Builds one condition per layer, which applies the output head to that layer's output.

    A condition has no variant if a later block or stage changes the shape of the residual stream.
    """
    readable_layers = list_logit_lens_layers(scorer.model)
    return [
        Condition({"layer": layer}, [Variant(range(layer + 1))] if layer in readable_layers else [])
        for layer in range(-1, scorer.model.depth)
    ]


def build_estimate_table(
    sums: Mapping[tuple[Any, ...], Tensor], key_columns: list[str], measures: Sequence[str]
) -> pd.DataFrame:
    """Converts tallies keyed by (*key_columns, measure) to a table with each measure's mean and interval."""
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    estimates = torch.stack(estimate(torch.stack(list(sums.values()), 1)), 1).tolist()
    for (*row_key, measure), values in zip(sums, estimates, strict=True):
        row = rows.setdefault(tuple(row_key), dict(zip(key_columns, row_key, strict=True)))
        row |= dict(zip([measure, f"{measure}_low", f"{measure}_high"], values, strict=True))
    columns = [*key_columns, *measures, *(f"{measure}_{bound}" for measure in measures for bound in ("low", "high"))]
    return pd.DataFrame(rows.values()).reindex(columns=columns).sort_values(key_columns, ignore_index=True)
