"""The `attribute_logits` analysis: direct logit attribution, the tokens that each head promotes, and the logit lens."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from cutaway.analyses.attribute_logits.decomposition import Component, LogitDecomposition, SegmentGraph
from cutaway.analyses.attribute_logits.lens import build_lens_tables
from cutaway.analyses.attribute_logits.prompts import load_prompts
from cutaway.analyses.attribute_logits.report import format_summary_lines, rank_components
from cutaway.data.batching import Batch
from cutaway.data.pairs import PairBatch, PairDataset
from cutaway.data.texts import TextDataset
from cutaway.errors import CutawayError, UnsupportedModelError, raise_unless
from cutaway.evaluation.answers import AnswerScorer
from cutaway.evaluation.attention_maps import record_attention
from cutaway.hooks.manager import freeze_parameters
from cutaway.models.loading import ModelSource
from cutaway.models.model import Model
from cutaway.probes.stats import compute_p_values, compute_q_values, estimate, tally
from cutaway.report.attention import build_attention_payload
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis
from cutaway.runtime.context import RunContext

VIEWED_HEAD_COUNT = 4


class LensOnlyTables(dict[str, pd.DataFrame]):
    """The tables of a model whose logits are not a sum. Asking for the contributions raises an error that says why."""

    def __init__(self, tables: dict[str, pd.DataFrame], reason: str) -> None:
        super().__init__(tables)
        self.reason = reason

    def __missing__(self, name: str) -> pd.DataFrame:
        raise UnsupportedModelError(self.reason) if name in ("contributions", "promoted", "totals") else KeyError(name)


@analysis
def attribute_logits(
    context: RunContext, model: ModelSource, data: str | Any = None, *, input_index: int = 0, top: int = 5
) -> Result:
    """Splits an answer's logit, or a logit difference, into what each head and MLP adds, and shows the logit lens.

    Args:
        model: A hub name, a directory or a weights file.
        data: A paired task (ioi by default), or a table with the columns clean, answer and optionally distractor. For
            other texts or images, the answer is the label, or else the model's top prediction.
        input_index: The input, counted from 0 among those used, for the logit lens and the promoted tokens.
        top: The number of promoted and of suppressed tokens to list for each head and MLP.

    Returns:
        A result with the tables "contributions", "totals", "promoted", "lens" and "output_lens". A post-norm model has
        only the last two; its finding says why, and so does the error that asking for the others raises.

    Raises:
        CutawayError: If an option is out of range, the model outputs no logits, or the data does not suit it.
    """
    raise_unless(top > 0, f"`top` must be at least 1, got {top}.")
    network = context.load_model(model)
    network.validate_no_added_registers()
    scorer = AnswerScorer(network, "logit_difference")
    prompts = load_prompts(context, network, scorer, data)
    raise_unless(
        0 <= input_index < len(prompts), f"`input_index` must be between 0 and {len(prompts) - 1}, got {input_index}."
    )
    example = prompts.load_batch([input_index]).to(network.device)
    network.validate_image_size(example.inputs)
    name_classes = partial(decode_classes, network, prompts)
    decomposition, tables, notes, reason = LogitDecomposition(network, scorer), {}, [], ""
    with freeze_parameters(network.module), torch.enable_grad():
        graph = decomposition.record_segments(example, records_streams=True)
        try:
            decomposition.validate_graph(graph)
        except UnsupportedModelError as error:
            reason = str(error)
        else:
            with context.time_stage("promoted tokens"):
                promoted = build_promoted_table(decomposition, graph, top, name_classes)
            with context.time_stage("attribution"):
                tables = measure_contributions(context, decomposition, prompts) | {"promoted": promoted}
            notes += decomposition.notes
    input_tokens = prompts.clean.decode_tokens(input_index) if isinstance(prompts.clean, TextDataset) else []
    try:
        with context.time_stage("lens"):
            tables |= build_lens_tables(network, scorer, example, input_tokens, name_classes)
    except UnsupportedModelError as error:
        raise_unless(not reason, f"{reason} {error}")
        notes.append(f"The logit lens cannot be computed. {error}")
    examples: dict[str, Any] = {
        "input": prompts.names[input_index],
        "answers": name_classes(prompts.answer_ids[input_index]),
        "input_count": len(prompts),
        "reason": reason,
    }
    if network.vision and "input_token" in tables.get("lens", ()):
        examples["grid"] = list(network.layout.grid)
    if not reason and (heads := rank_components(tables["contributions"]).query("component == 'head'")).size:
        with suppress(CutawayError):  # the view is optional, and a long text's patterns are too large for it
            viewed = heads[["layer", "head"]][:VIEWED_HEAD_COUNT].to_numpy(int).tolist()
            maps = record_attention(network, prompts.clean, input_index, list(map(tuple, viewed))).maps
            examples["attention"] = build_attention_payload([maps], viewed)
    finding = "\n".join(format_summary_lines(tables, examples))
    return Result(finding, LensOnlyTables(tables, reason) if reason else tables, examples, notes)


def decode_classes(model: Model, prompts: PairDataset, indices: Sequence[int]) -> list[str]:
    """Returns the text of each token id, or the name of each class."""
    if isinstance(prompts.clean, TextDataset) and (model.task in ("causal", "masked") or model.predicts_last_position):
        return prompts.clean.decode_token_ids(indices)
    return [
        model.labels[index] if index < len(model.labels or ()) and model.labels else str(index) for index in indices
    ]


def measure_contributions(
    context: RunContext, decomposition: LogitDecomposition, prompts: PairDataset
) -> dict[str, pd.DataFrame]:
    """Returns the tables "contributions" and "totals", from one forward pass over `prompts`."""
    is_difference = any(prompts.distractor_ids)

    def measure_batch(batch: Batch) -> dict[str, Any]:
        assert isinstance(batch, PairBatch)
        graph, sums = decomposition.record_segments(batch), {}
        for name in ["contribution"] if is_difference else ["contribution", "centered"]:
            scores = decomposition.compute_scores(graph, batch, is_centered=name == "centered")
            values = decomposition.split_scores(graph, scores)
            totals = torch.stack([values.sum(1), scores.detach().to(values)], 1)
            sums[name] = tally(torch.cat([values, totals], 1), clusters=batch.clusters)
        return sums

    sums = context.sum_batches(prompts, measure_batch, "attribution")
    table = build_component_table(decomposition.components)
    totals = []
    for name, tallies in sums.items():
        prefix, (mean, low, high) = "centered_" * (name == "centered"), (values.numpy() for values in estimate(tallies))
        table[name], table[f"{prefix}low"], table[f"{prefix}high"] = mean[:-2], low[:-2], high[:-2]
        # A bias of 0 is measured as rounding error, which a test would compare with other rounding errors.
        p_values = pd.Series(compute_p_values(tallies[:, :-2]).numpy()).mask(table.component == "bias")
        table[f"{prefix}q_value"] = compute_q_values(p_values.to_numpy())
        measure = "logit difference" if is_difference else "centered logit" if prefix else "logit"
        totals.append({"measure": measure, "model": mean[-1], "low": low[-1], "high": high[-1], "sum": mean[-2]})
    return {"contributions": table, "totals": pd.DataFrame(totals)}


def build_component_table(components: Sequence[Component]) -> pd.DataFrame:
    return pd.DataFrame(components, columns=Component._fields).astype({"layer": "Int64", "head": "Int64"})


def build_promoted_table(
    decomposition: LogitDecomposition, graph: SegmentGraph, top: int, name_classes: Callable[[Sequence[int]], list[str]]
) -> pd.DataFrame:
    """Returns the tokens whose logits each head and MLP raises and lowers most, relative to the mean logit."""
    components, values, indices = decomposition.last_stage_components, list[Tensor](), list[Tensor]()
    for updates in decomposition.iter_logit_updates(graph):
        updates, top = updates - updates.mean(1, keepdim=True), min(top, updates.shape[1])
        extremes = [updates.topk(top, largest=is_largest) for is_largest in (True, False)]
        values.append(torch.cat([extreme.values for extreme in extremes], 1).to(decomposition.model.device))
        indices.append(torch.cat([extreme.indices for extreme in extremes], 1).to(decomposition.model.device))
    token_ids = torch.cat(indices).flatten().tolist() if components else []
    return build_component_table([component for component in components for _ in range(2 * top)]).assign(
        direction=(["promoted"] * top + ["suppressed"] * top) * len(components),
        rank=list(range(1, top + 1)) * 2 * len(components),
        token=name_classes(token_ids),
        token_id=token_ids,
        logit=torch.cat(values).flatten().tolist() if components else [],
    )
