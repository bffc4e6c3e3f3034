"""Scores the donor and the recipient, before and after the transfer, on the held-out inputs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch

from cutaway.analyses.heads.analysis import heads
from cutaway.analyses.transplant.splits import REPEATED_TOKENS, DataSplits, get_affixes
from cutaway.data.texts import TextDataset
from cutaway.evaluation.attention import HeadIndex, format_heads
from cutaway.interventions.head_specs import HeadSpec, get_scored_pattern
from cutaway.interventions.head_transfer import DONOR_METHODS, HeadInitializer
from cutaway.interventions.imitation import record_pattern_divergence
from cutaway.models.model import Model
from cutaway.probes.stats import estimate_proportion, tally
from cutaway.report.result import Result
from cutaway.runtime.analysis import run_nested_analysis
from cutaway.runtime.context import RunContext

MAX_EXAMPLE_TOKENS = 64
SCORE_COLUMNS = ["score", "low", "high", "chance"]


class HeadScores:
    """Looks up single heads in a result of `heads`."""

    def __init__(self, result: Result) -> None:
        self.result = result
        self.by_pattern, self.by_offset = (
            result.tables[name].set_index(["layer", "head", key_column]).to_dict("index")
            for name, key_column in (("heads", "pattern"), ("offsets", "offset"))
        )

    def get_score(self, spec: HeadSpec, head: HeadIndex) -> dict[str, Any]:
        """Returns the score of `head` on the pattern of `spec`, with its interval and chance level."""
        if spec.offset is not None:
            row = self.by_offset[*head, spec.offset]
            # Only queries that have a token at this offset count, so that a perfect head scores 1.
            score, low, high = (
                float(np.minimum(row[name] / row["query_fraction"], 1)) for name in ("mass", "low", "high")
            )
            return {"pattern": spec.role, "score": score, "low": low, "high": high, "chance": np.nan}
        pattern = get_scored_pattern(spec, self.result.tables["heads"])
        return {"pattern": pattern} | {name: self.by_pattern[*head, pattern][name] for name in SCORE_COLUMNS}

    def get_attention_example(self, head: HeadIndex) -> tuple[list[str], np.ndarray]:
        """Returns the first tokens of the first input, and the attention of `head` on them, quantized by `heads`."""
        all_heads = self.result.tables["roles"][["layer", "head"]].to_numpy().tolist()
        pattern = self.result.examples["attention0"][all_heads.index(list(head))]
        tokens = self.result.examples["inputs"][0]["tokens"]
        return tokens[:MAX_EXAMPLE_TOKENS], pattern[:MAX_EXAMPLE_TOKENS, :MAX_EXAMPLE_TOKENS]


class HeadEvaluation:
    """One model's measurements on the held-out inputs.

    Attributes:
        scores: By dataset.
        divergences: For the recipient of 'mimic': by dataset and layer, each head's KL divergence from its target.
        copying: For a circuit, if the model predicts tokens: its accuracy on the repeated half of random tokens.
    """

    def __init__(self, context: RunContext, model: Model, splits: DataSplits, initializer: HeadInitializer) -> None:
        datasets = splits.load_evaluation_data(model)
        self.scores = {
            name: HeadScores(run_nested_analysis(context, heads, model, texts, batch_size=context.batch_size))
            for name, texts in datasets.items()
        }
        is_mimic = initializer.method == "mimic" and model is initializer.recipient
        self.divergences = {
            name: compute_pattern_divergences(initializer, texts) for name, texts in datasets.items() if is_mimic
        }
        can_copy = initializer.is_circuit and model.task == "causal"
        self.copying = measure_copying(model, datasets[REPEATED_TOKENS]) if can_copy else None


def measure_copying(model: Model, texts: TextDataset) -> dict[str, float]:
    """Returns the top-1 accuracy on the second half of each row, after its first token, which nothing predicts."""
    prefix, suffix = get_affixes(model)
    end = texts.get_token_count(0) - len(suffix)
    start, correct_counts = (len(prefix) + end) // 2, []
    for batch in texts.iter_batches(texts.make_batch_indices(4)):
        predictions = model(batch.inputs)[:, start : end - 1].argmax(-1).cpu()
        correct_counts.append((predictions == batch.inputs["input_ids"][:, start + 1 : end]).sum(1))
    counts = torch.cat(correct_counts).double()
    accuracy, low, high = map(float, estimate_proportion(tally(counts, torch.full_like(counts, end - start - 1))))
    return {"accuracy": accuracy, "low": low, "high": high, "chance": 1 / model.output_shape[-1]}


def compute_pattern_divergences(initializer: HeadInitializer, texts: TextDataset) -> dict[int, list[float]]:
    """Returns, by layer, each head's mean KL(pattern || target) in nats."""
    model, batch_divergences = initializer.recipient, []
    for batch in texts.iter_batches(texts.make_batch_indices()):
        inputs = model.move_to_device(batch.inputs)
        with record_pattern_divergence(
            model, initializer.layers, initializer.head_indices, initializer.head_specs, inputs
        ) as divergences:
            model(inputs, stop=max(initializer.layers))
        batch_divergences.append(divergences)
    sums = {
        layer: torch.stack([torch.stack(by_layer[layer]) for by_layer in batch_divergences]).sum(0)
        for layer in initializer.layers
    }
    return {layer: (total / query_count).tolist() for layer, (total, query_count) in sums.items()}


def build_tables_and_examples(
    evaluations: dict[str, HeadEvaluation], initializer: HeadInitializer
) -> tuple[dict[str, pd.DataFrame], dict[str, Any]]:
    """Builds the result's data from the evaluations named 'donor', 'fresh' and 'transplanted'."""
    comparison = pd.DataFrame(iter_comparison_rows(evaluations, initializer))
    first_scores = {model: next(iter(evaluation.scores.values())) for model, evaluation in evaluations.items()}
    recipient_tables = first_scores["transplanted"].result.tables
    uses_donor = initializer.method in DONOR_METHODS
    weights = initializer.head_weights.get(initializer.layers[0])
    spec_table = pd.DataFrame(
        {
            "head": index,
            "role": spec.role,
            "donor_head": spec.source_name if uses_donor else None,
            "gain": spec.gain if uses_donor else np.nan,
            "shares_keys_with": ", ".join(map(str, weights.find_heads_sharing_key(index))) or None if weights else None,
        }
        for spec, index in zip(initializer.head_specs, initializer.head_indices, strict=True)
    )
    examples: dict[str, Any] = {"pictures": []}
    for kind in dict.fromkeys(spec.kind for spec in initializer.head_specs):
        spec, index = next(
            pair for pair in zip(initializer.head_specs, initializer.head_indices, strict=True) if pair[0].kind == kind
        )
        for model, scores in first_scores.items():
            head = spec.source if model == "donor" and spec.source else (initializer.get_layers(spec)[-1], index)
            tokens, examples[f"{model} {kind}"] = scores.get_attention_example(head)
            examples["pictures"].append({"model": model, "kind": kind, "head": format_heads([head]), "tokens": tokens})
    tables = {
        "heads": recipient_tables["heads"],
        "offsets": recipient_tables["offsets"],
        "comparison": comparison,
        "given": spec_table,
    }
    if copying_rows := [{"model": model, **item.copying} for model, item in evaluations.items() if item.copying]:
        tables["copying"] = pd.DataFrame(copying_rows)
    return tables, examples


def iter_comparison_rows(
    evaluations: dict[str, HeadEvaluation], initializer: HeadInitializer
) -> Iterator[dict[str, Any]]:
    """Yields one row for each spec, model, dataset and layer."""
    for spec_index, (spec, head_index) in enumerate(zip(initializer.head_specs, initializer.head_indices, strict=True)):
        for model, evaluation in evaluations.items():
            if model == "donor" and spec.source:  # the donor's head is scored at its unshifted peak offset
                donor_spec = HeadSpec(spec.kind, offset=spec.offset and spec.offset - spec.shift)
                scored_heads = [(donor_spec, spec.source)]
            else:
                scored_heads = [(spec, (layer, head_index)) for layer in initializer.get_layers(spec)]
            for dataset, scores in evaluation.scores.items():
                for target_spec, (layer, head) in scored_heads:
                    row = {
                        "model": model,
                        "data": dataset,
                        "role": spec.role,
                        "slot": head_index,
                        "layer": layer,
                        "head": head,
                    }
                    row |= scores.get_score(target_spec, (layer, head))
                    yield row | (
                        {"kl": evaluation.divergences[dataset][layer][spec_index]} if evaluation.divergences else {}
                    )
