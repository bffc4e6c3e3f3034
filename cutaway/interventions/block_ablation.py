"""Plans layer ablations. Each experiment yields a list of conditions for each of its tables."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations, groupby

import numpy as np

from cutaway.errors import CutawayError
from cutaway.evaluation.sweep import Condition
from cutaway.hooks.replay import Variant, zero_branch
from cutaway.hooks.sites import ATTN_OUT, MLP_OUT
from cutaway.models.model import Model

ConditionsByTable = dict[str, list[Condition]]
MAX_DELETION_LEVELS = 8  # distinct numbers of blocks that are deleted at random


def list_logit_lens_layers(model: Model) -> list[int]:
    """Returns the blocks whose output the head can read, as the stream keeps its shape. -1 is the first one's input."""
    is_skippable = [block.is_skippable and block.stage == model.blocks[-1].stage for block in model.blocks]
    return [layer for layer in range(-1, model.depth) if all(is_skippable[layer + 1 :])]


@dataclass(frozen=True)
class BlockAblationPlanner:
    """Plans the block ablations of one model. Random ablations do not affect `excluded_blocks`."""

    model: Model
    draw_count: int = 5
    repeat_counts: Sequence[int] = (2,)
    excluded_blocks: Sequence[int] = ()
    seed: int = 0

    @property
    def layers(self) -> range:
        return range(self.model.depth)

    def build_order_variants(self, order: Sequence[int]) -> list[Variant]:
        """Returns the one variant that runs the blocks in `order`, or an empty list if their shapes do not match."""
        try:
            self.model.plan_variant(Variant(order))
        except CutawayError:
            return []
        return [Variant(order)]

    def build_deletion_variants(self, deleted_blocks: Iterable[int]) -> list[Variant]:
        return self.build_order_variants(sorted(set(self.layers) - set(deleted_blocks)))

    def plan_single_deletions(self) -> ConditionsByTable:
        return {
            "deletions": [Condition({"block": layer}, self.build_deletion_variants([layer])) for layer in self.layers]
        }

    def plan_random_deletions(self) -> ConditionsByTable:
        """Plans random deletions of up to two thirds of the deletable blocks."""
        candidates = [
            layer
            for layer in self.layers
            if layer not in self.excluded_blocks and self.build_deletion_variants([layer])
        ]
        counts = np.unique(np.linspace(1, max(len(candidates) * 2 // 3, 1), MAX_DELETION_LEVELS).round().astype(int))
        pooled_conditions, draw_conditions = self.sample_deletions(candidates, counts.tolist() if candidates else [])
        return {"random": pooled_conditions, "random_draws": draw_conditions}

    def sample_deletions(
        self, candidates: Sequence[int], counts: Sequence[int]
    ) -> tuple[list[Condition], list[Condition]]:
        """Returns one pooled condition per count, and one per count and draw. The deletions of a draw are nested."""
        permutations = [self.create_rng(0, draw).permutation(candidates).tolist() for draw in range(self.draw_count)]
        draw_conditions = [
            Condition(
                {"deleted": count, "draw": draw, "blocks": format_block_order(sorted(blocks[:count]))},
                self.build_deletion_variants(blocks[:count]),
            )
            for count in counts
            for draw, blocks in enumerate(permutations)
        ]
        return merge_conditions_by_level(draw_conditions, "deleted"), draw_conditions

    def plan_swaps(self) -> ConditionsByTable:
        pairs = self.list_swappable_pairs(self.layers)
        return {
            "swaps": [
                Condition({"first": first, "second": second}, [Variant(swap_positions(self.layers, first, second))])
                for first, second in pairs
            ]
        }

    def plan_shuffles(self) -> ConditionsByTable:
        """Plans, for each draw, the order after 1, 2, 4, ... cumulative random swaps."""
        pairs = self.list_swappable_pairs([layer for layer in self.layers if layer not in self.excluded_blocks])
        movable_count = len({layer for pair in pairs for layer in pair})
        swap_counts = [2**power for power in range(movable_count.bit_length()) if 2**power <= len(pairs)]
        draw_conditions = []
        for draw in range(self.draw_count if pairs else 0):
            rng, order = self.create_rng(1, draw), list(self.layers)
            for swap_count in range(1, swap_counts[-1] + 1):
                order = swap_positions(order, *pairs[rng.integers(len(pairs))])
                if swap_count in swap_counts:
                    key_columns = {
                        "swaps": swap_count,
                        "draw": draw,
                        "tau": compute_kendall_tau(order),
                        "order": format_block_order(order),
                    }
                    draw_conditions.append(Condition(key_columns, [Variant(order)]))
        draw_conditions.sort(key=lambda condition: condition.key_columns["swaps"])
        return {
            "shuffles": merge_conditions_by_level(draw_conditions, "swaps", "tau"),
            "shuffle_draws": draw_conditions,
        }

    def plan_repeats(self) -> ConditionsByTable:
        return {
            "repeats": [
                Condition(
                    {"block": layer, "times": repeat_count},
                    self.build_order_variants(sorted([*self.layers, *[layer] * (repeat_count - 1)])),
                )
                for repeat_count in self.repeat_counts
                for layer in self.layers
            ]
        }

    def plan_contiguous_deletions(self) -> ConditionsByTable:
        spans = combinations(range(self.model.depth + 1), 2)
        return {
            "runs": [
                Condition({"start": start, "length": end - start}, self.build_deletion_variants(range(start, end)))
                for start, end in spans
            ]
        }

    def plan_sublayer_deletions(self) -> ConditionsByTable:
        return {
            "sublayers": [
                Condition({"block": layer, "part": sublayer}, [Variant(edits={f"blocks.{layer}.{site}": zero_branch})])
                for sublayer, site in (("attention", ATTN_OUT), ("mlp", MLP_OUT))
                for layer, block in enumerate(self.model.blocks)
                if {ATTN_OUT, MLP_OUT} <= block.site_locators.keys()
            ]
        }

    def list_swappable_pairs(self, layers: Sequence[int]) -> list[tuple[int, int]]:
        """Returns the pairs of `layers` that are distinct modules with the same stage, input shape and output shape."""
        blocks = self.model.blocks
        signatures = [(block.stage, block.input_shape, block.output_shape) for block in blocks]
        return [
            (first, second)
            for first, second in combinations(layers, 2)
            if signatures[first] == signatures[second] and blocks[first].module is not blocks[second].module
        ]

    def create_rng(self, experiment_index: int, draw: int) -> np.random.Generator:
        """Returns a generator that depends neither on `draw_count` nor on which other experiments run."""
        return np.random.default_rng([self.seed, experiment_index, draw])


# By name: the planning method, and the reason to report if it yields no variant.
EXPERIMENTS: dict[str, tuple[Callable[[BlockAblationPlanner], ConditionsByTable], str]] = {
    "delete": (BlockAblationPlanner.plan_single_deletions, "no block can be deleted"),
    "random": (BlockAblationPlanner.plan_random_deletions, "no block can be deleted"),
    "swap": (BlockAblationPlanner.plan_swaps, "no two blocks have the same shape and separate weights"),
    "shuffle": (BlockAblationPlanner.plan_shuffles, "no two blocks have the same shape and separate weights"),
    "repeat": (BlockAblationPlanner.plan_repeats, "no block preserves the shape of the residual stream"),
    "runs": (BlockAblationPlanner.plan_contiguous_deletions, "no block can be deleted"),
    "sublayers": (BlockAblationPlanner.plan_sublayer_deletions, "no block has both attention and an MLP"),
}


def merge_conditions_by_level(
    draw_conditions: Sequence[Condition], level_column: str, *mean_columns: str
) -> list[Condition]:
    """Merges consecutive conditions with the same value in `level_column`, and averages their `mean_columns`."""
    draws_by_level = {
        level: list(draws)
        for level, draws in groupby(draw_conditions, lambda condition: condition.key_columns[level_column])
    }
    return [
        Condition(
            {level_column: level, "draws": len(draws)}
            | {column: float(np.mean([draw.key_columns[column] for draw in draws])) for column in mean_columns},
            [variant for draw in draws for variant in draw.variants],
        )
        for level, draws in draws_by_level.items()
    ]


def swap_positions(order: Sequence[int], first: int, second: int) -> list[int]:
    order = list(order)
    order[first], order[second] = order[second], order[first]
    return order


def compute_kendall_tau(order: Sequence[int]) -> float:
    """Returns the rank correlation of `order` with the original order: 1 if unchanged, and -1 if reversed."""
    return float(np.mean([np.sign(later - earlier) for earlier, later in combinations(order, 2)]))


def format_block_order(blocks: Iterable[int]) -> str:
    """Formats block indices as the command line's `order` option accepts them."""
    return ",".join(map(str, blocks))
