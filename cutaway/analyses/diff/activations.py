"""Compares two forward passes at each hook point and attention head, and builds tables from the summed results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import pandas as pd
import torch
from torch import Tensor

from cutaway.backends.precision import to_float64
from cutaway.data.batching import Batch
from cutaway.evaluation.attention import build_attention_reader_hooks
from cutaway.hooks.sites import ATTN_OUT, BRANCH_OUT, MLP_OUT, RESID_POST, RESID_PRE, Site
from cutaway.models.model import Model
from cutaway.probes.heads import AttentionChunk, HeadScorer
from cutaway.probes.norms import reshape_to_tokens
from cutaway.probes.patterns import PATTERNS
from cutaway.probes.stats import (
    compute_p_values,
    compute_q_values,
    estimate,
    estimate_non_negative_mean,
    tally,
)
from cutaway.report.measures import FALSE_DISCOVERY_RATE
from cutaway.runtime.runner import add_nested

EMBEDDING_SITE, OUTPUT_SITE = f"blocks.0.{RESID_PRE}", "output"
SITE_LABELS = {ATTN_OUT: "attention", MLP_OUT: "MLP", BRANCH_OUT: "branch", RESID_POST: "stream"}
MIN_SCORE_CHANGE = 0.01  # minimum effect size for a head's score; among a thousand intervals, a few exclude 0 by chance


@dataclass
class ForwardRecord:
    """One forward pass's activations, as (batch, token, width). An image's feature map counts as one token."""

    activations: dict[str, Tensor] = field(default_factory=dict)
    head_score_sums: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # a `HeadScorer`'s sums, by layer


def find_common_sites(model_a: Model, model_b: Model) -> list[str]:
    """Returns the names of the hook points to compare, which both models have, in execution order."""
    names = [
        f"blocks.{layer}.{kind}"
        for layer, block in enumerate(model_a.blocks)
        for kind in (ATTN_OUT, BRANCH_OUT if BRANCH_OUT in block.site_locators else MLP_OUT, RESID_POST)
    ]
    return [EMBEDDING_SITE, *(name for name in names if name in model_a.sites and name in model_b.sites)]


def record_activations_and_scores(
    model: Model, inputs: Mapping[str, Tensor], sites: Sequence[str], scorer: HeadScorer | None = None
) -> ForwardRecord:
    """Records the activations at `sites` and the model's output, and the head scores if `scorer` is given."""
    model.validate_no_added_registers()
    record = ForwardRecord()

    def record_activation(value: Tensor, site: Site) -> None:
        record.activations[site.name] = reshape_to_tokens(value).clone()

    def score_heads(layer: int, chunk: AttentionChunk) -> None:
        if scorer:
            record.head_score_sums[layer] = add_nested(record.head_score_sums.get(layer, {}), scorer(chunk))

    pattern_hooks = build_attention_reader_hooks(score_heads) if scorer else {}
    if pattern_hooks and model.dtype != torch.float32:
        # Pattern hooks upcast the attention scores, which would hide an overflow, so they run in a separate pass.
        with model.hooks(pattern_hooks):
            model(inputs, stop=model.depth - 1)
        pattern_hooks = {}
    with model.hooks(dict.fromkeys(sites, record_activation) | pattern_hooks):
        record.activations[OUTPUT_SITE] = reshape_to_tokens(model(inputs))
    return record


def record_each_input_separately(model: Model, batch: Batch, sites: Sequence[str]) -> ForwardRecord:
    """Runs `record_activations_and_scores` on each input separately and without padding, and stacks the results."""
    records = []
    for row in range(len(batch)):
        token_count = None if batch.real is None else int(batch.real[row].sum())
        records.append(
            record_activations_and_scores(
                model, {name: value[row : row + 1, :token_count] for name, value in batch.inputs.items()}, sites
            )
        )
    pad_sequence = torch.nn.utils.rnn.pad_sequence
    return ForwardRecord(
        {
            name: pad_sequence([record.activations[name][0] for record in records], batch_first=True)
            for name in records[0].activations
        }
    )


def compare_records(record_a: ForwardRecord, record_b: ForwardRecord, batch: Batch) -> dict[str, dict]:
    """Returns sums for each hook point and each layer's heads, which `merge_comparison_sums` combines over batches."""
    site_sums = {
        name: compare_activations(value, record_b.activations[name], batch)
        for name, value in record_a.activations.items()
        if value.shape == record_b.activations[name].shape
    }
    head_sums = {}
    for layer in record_a.head_score_sums.keys() & record_b.head_score_sums.keys():
        mass_a, queries_a, mass_b, queries_b = (
            record.head_score_sums[layer][name].to(record_a.head_score_sums[layer]["mass"].device)
            for record in (record_a, record_b)
            for name in ("mass", "queries")
        )
        if mass_a.shape == mass_b.shape:
            is_paired = queries_a == queries_b  # the two attention masks may give an input different query counts
            head_sums[layer] = torch.stack(
                [
                    tally(mass * is_paired, queries_a * is_paired, batch.clusters)
                    for mass in (mass_a, mass_b, mass_b - mass_a)
                ]
            )
    return {"sites": site_sums, "heads": head_sums}


def compare_activations(a: Tensor, b: Tensor, batch: Batch) -> dict[str, Tensor]:
    """Returns tallies of relative error and cosine, and each tensor's non-finite token count and largest magnitude.

    Errors are computed per token, because a few high-norm tokens would dominate a pooled norm.
    """
    a, b, token_mask = a.float(), b.to(a.device).float(), batch.real
    valid_mask = (
        torch.ones_like(a[..., 0], dtype=torch.bool)
        if token_mask is None or token_mask.shape != a.shape[:2]
        else token_mask.to(a.device)
    )
    peaks = torch.stack([torch.maximum(value.amax(-1), -value.amin(-1)) for value in (a, b)])
    norm_a, norm_b, distance = (to_float64(torch.linalg.vector_norm(value, dim=-1)) for value in (a, b, a - b))
    error = torch.where(distance == 0, 0, distance / torch.where(norm_a > 0, norm_a, norm_b))
    cosine = torch.where(
        distance == 0, 1, (norm_a**2 + norm_b**2 - distance**2) / (2 * norm_a * norm_b).clamp(min=1e-300)
    )
    finite_mask = (valid_mask & peaks.isfinite().all(0)).to(error.device)
    metrics = torch.stack([error, cosine.clamp(-1, 1)], dim=-1).where(finite_mask[..., None], 0)
    return {
        "errors": tally(metrics.sum(1), finite_mask.sum(1, keepdim=True), batch.clusters),
        "broken": (valid_mask & ~peaks.isfinite()).sum((1, 2)),
        "peaks": peaks.where(valid_mask & peaks.isfinite(), 0).amax((1, 2)),
    }


def merge_comparison_sums(total: dict, batch_sums: dict) -> dict:
    """Adds the sums recursively, except for "peaks", which is reduced by maximum."""
    return {
        key: merge_comparison_sums(value, batch_sums[key])
        if isinstance(value, dict)
        else (torch.maximum if key == "peaks" else torch.add)(value, batch_sums[key])
        for key, value in total.items()
    }


def build_site_comparison_table(sums: Mapping[str, Mapping[str, Tensor]], site_names: list[str]) -> pd.DataFrame:
    """Returns one row for each compared hook point, in the order of `site_names`, and then one for the output."""
    rows = []
    for name in (name for name in [*site_names, OUTPUT_SITE] if name in sums):
        error, low, high = map(float, estimate_non_negative_mean(sums[name]["errors"][:, 0]))
        cosine = float(estimate(sums[name]["errors"][:, 1]).mean)
        endpoint = {EMBEDDING_SITE: "embedding", OUTPUT_SITE: "output"}.get(name)
        _, layer, kind = (None, None, None) if endpoint else name.split(".")
        row = {"layer": layer and int(layer), "part": endpoint or SITE_LABELS[str(kind)], "relative_error": error}
        row |= {"low": low, "high": high, "cosine": cosine}
        row |= zip(("not_finite_a", "not_finite_b"), sums[name]["broken"].tolist(), strict=True)
        row |= zip(("largest_a", "largest_b"), sums[name]["peaks"].tolist(), strict=True)
        rows.append(row)
    return pd.DataFrame(rows).astype({"layer": "Int64"})


def build_layer_table(sites: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows of `sites` for the residual stream after each block."""
    rows = sites[sites.part == "stream"].astype({"layer": int}).reset_index(drop=True)
    return rows[["layer", "relative_error", "cosine", "low", "high"]]


def build_head_change_table(sums: Mapping[int, Tensor]) -> pd.DataFrame:
    """Returns each head's pattern scores in both models, with their paired change and its q-value."""
    layer_tables = []
    for layer, (sums_a, sums_b, change_sums) in sorted(sums.items()):
        change, low, high = estimate(change_sums)
        columns = {
            "score_a": estimate(sums_a).mean,
            "score_b": estimate(sums_b).mean,
            "change": change,
            "low": low,
            "high": high,
        }
        columns["q"] = compute_p_values(change_sums)
        rows = pd.DataFrame(product([layer], range(len(change)), PATTERNS), columns=["layer", "head", "pattern"])
        layer_tables.append(rows.assign(**{name: values.flatten().numpy() for name, values in columns.items()}))
    table = pd.concat(layer_tables, ignore_index=True)
    table["q"] = compute_q_values(table.q.to_numpy())
    return table.assign(changed=(table.q <= FALSE_DISCOVERY_RATE) & (table.change.abs() >= MIN_SCORE_CHANGE))
