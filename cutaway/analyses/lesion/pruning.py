"""Greedy block pruning: selects blocks on half of the inputs, and evaluates them on the held-out half."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cutaway.data.batching import InputDataset
from cutaway.errors import CutawayError, raise_unless
from cutaway.evaluation.scorer import Scorer
from cutaway.evaluation.sweep import Condition, build_effect_table, score_conditions
from cutaway.hooks.replay import Variant
from cutaway.interventions.block_ablation import BlockAblationPlanner, format_block_order
from cutaway.models.pruned_checkpoints import build_pruned_checkpoint
from cutaway.report.measures import compute_degradation
from cutaway.runtime.output import DefaultOutput

MAX_NAME_LENGTH = 200
MAX_VALIDATION_TOKENS = 128
MODEL_DIRECTORY = "model"


@dataclass
class GreedyBlockPruner:
    """Prunes `removal_count` blocks. Construction validates the request; `run_search` fills the other fields."""

    scorer: Scorer
    planner: BlockAblationPlanner
    removal_count: int
    measure: str
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    files: dict[str, Callable[[Path], object]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    loading_lines: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        model = self.scorer.model
        # Deleting a block that reshapes the residual stream retains its projection, so it cannot be pruned entirely.
        self.candidate_blocks = [
            layer
            for layer, block in enumerate(model.blocks)
            if block.is_skippable and layer not in self.planner.excluded_blocks
        ]
        max_count = min(len(self.candidate_blocks), model.depth - 1)
        raise_unless(
            1 <= self.removal_count <= max_count,
            f"`remove` must be at least 1 and at most {max_count} of the {model.depth} blocks of {model.name}, "
            f"got {self.removal_count}.",
        )
        self.selection_indices, self.held_out_indices = split_selection_and_held_out(
            self.scorer.data, self.planner.seed
        )

    def run_search(self) -> None:
        """Removes, in each round, the block whose deletion degrades `measure` least on the selection half."""
        removed_blocks: list[int] = []
        search_rows = []
        for round_number in range(1, self.removal_count + 1):
            conditions = [
                Condition(
                    {"round": round_number, "block": layer},
                    self.planner.build_deletion_variants([*removed_blocks, layer]),
                )
                for layer in self.candidate_blocks
                if layer not in removed_blocks
            ]
            rows = self.evaluate_conditions(
                conditions, f"remove {round_number} of {self.removal_count}", self.selection_indices
            )
            degradation = compute_degradation(pd.DataFrame(rows), self.measure)
            raise_unless(
                degradation.notna().any(),
                f"`measure={self.measure!r}` is undefined on the inputs that select blocks. Use another `measure`.",
            )
            removed_blocks.append(rows[degradation.idxmin()]["block"])
            search_rows += [row | {"chosen": row["block"] == removed_blocks[-1]} for row in rows]
        self.tables["search"] = build_effect_table(search_rows)
        self.compare_pruning_strategies(removed_blocks)
        self.add_pruned_checkpoint_writer([layer for layer in self.planner.layers if layer not in removed_blocks])

    def evaluate_conditions(
        self, conditions: Sequence[Condition], label: str, input_indices: Sequence[int] | None
    ) -> list[dict[str, Any]]:
        return score_conditions(self.scorer, conditions, label, measure=self.measure, input_indices=input_indices)

    def compare_pruning_strategies(self, removed_blocks: list[int]) -> None:
        """Scores greedy, last-block and random removal of each number of blocks on the held-out half."""
        counts, data = range(1, self.removal_count + 1), self.scorer.data
        conditions = [Condition({"strategy": "intact", "deleted": 0}, [Variant()])]
        for strategy, blocks in (("greedy", removed_blocks), ("last", self.candidate_blocks[::-1])):
            for count in counts:
                keys = {"strategy": strategy, "deleted": count, "blocks": format_block_order(sorted(blocks[:count]))}
                conditions.append(Condition(keys, self.planner.build_deletion_variants(blocks[:count])))
        pooled_conditions, draw_conditions = self.planner.sample_deletions(self.candidate_blocks, counts)
        conditions += [
            Condition({"strategy": "random", **condition.key_columns}, condition.variants)
            for condition in pooled_conditions
        ]
        rows = self.evaluate_conditions([*conditions, *draw_conditions], "held-out inputs", self.held_out_indices)
        self.tables["removals"] = build_effect_table(rows[: len(conditions)]).drop(columns="draws")
        self.tables["removal_draws"] = build_effect_table(rows[len(conditions) :])
        self.tables["pruned"] = build_effect_table(
            self.evaluate_conditions([conditions[0], conditions[self.removal_count]], "all inputs", None)
        )
        roles = np.where(np.isin(range(len(data)), self.held_out_indices), "held-out", "choosing")
        names = [name[:MAX_NAME_LENGTH] for name in data.names]  # a window's name is that of its whole document
        self.tables["split"] = pd.DataFrame({"input": range(len(data)), "role": roles, "name": names})

    def add_pruned_checkpoint_writer(self, remaining_blocks: list[int]) -> None:
        """Adds a writer of the pruned model to `files`, if its checkpoint format can represent it."""
        model, data = self.scorer.model, self.scorer.data
        inputs = data.load_batch(data.make_batch_indices(1)[0]).inputs
        if model.text and not model.is_plain:
            inputs = {name: values[:, :MAX_VALIDATION_TOKENS] for name, values in inputs.items()}
        try:
            checkpoint = build_pruned_checkpoint(model, remaining_blocks, inputs)
        except CutawayError as error:
            hint = f"cutaway.reorder(model, {remaining_blocks}) runs the pruned model."
            self.notes.append(f"No checkpoint is saved. {str(error).rstrip('.')}. {hint}")
            return
        self.files[MODEL_DIRECTORY], self.loading_lines = checkpoint.write, checkpoint.loading_lines
        self.notes += checkpoint.notes

    def format_loading_instructions(self, out: str | Path | DefaultOutput | None) -> list[str]:
        """Returns the lines that say how to load the pruned model from the run directory `out`."""
        if not self.loading_lines:
            return []
        path = Path(out.path if isinstance(out, DefaultOutput) else out or "RUN").expanduser() / MODEL_DIRECTORY
        introduction = (
            "The pruned model loads with:" if out else "After result.save('RUN'), the pruned model loads with:"
        )
        imports, *statements = self.loading_lines
        return [introduction, imports, f"path = {str(path)!r}", *statements]


def split_selection_and_held_out(data: InputDataset, seed: int) -> tuple[list[int], list[int]]:
    """Returns the selection and held-out input indices: seeded halves with no source in common.

    The windows of a single document are split into its first and its second half.
    """
    index_by_key: dict[Hashable, int] = {}
    sources = np.array([index_by_key.setdefault(key, len(index_by_key)) for key in data.source_keys])
    if sources.any():
        selection_mask = np.random.default_rng([seed, 2]).permutation(sources.max() + 1)[sources] % 2 == 0
    else:
        window_count = len(data) // len(set(data.source_indices))  # the document may occur several times
        raise_unless(
            window_count > 1,
            "`remove` evaluates on held-out inputs, so `data` needs at least two distinct inputs, got 1.",
        )
        selection_mask = np.arange(len(data)) % window_count < window_count // 2
    return np.flatnonzero(selection_mask).tolist(), np.flatnonzero(~selection_mask).tolist()
