"""A dataset of clean and corrupted inputs with their answers, and the alignment of positions across its pairs."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cutaway.backends.devices import get_device_tuning_parameters
from cutaway.data.batching import Batch, InputDataset
from cutaway.data.texts import TextDataset
from cutaway.errors import raise_unless
from cutaway.tasks.paired import PairMetric

Alignment = Literal["auto", "names", "end"]
MIN_PAIRS_PER_LAYOUT = 8


@dataclass(frozen=True, kw_only=True)
class PairBatch(Batch):
    """A batch whose `inputs` are the clean ones.

    Attributes:
        corrupted: The model's keyword arguments for the corrupted inputs, of the same shapes as `inputs`.
        answer_ids: (batch, answer) token ids or class indices: the answers, then the distractors, then padding.
        answer_weights: (batch, answer) 1/n for each of n answers, -1/m for each of m distractors, and 0 for padding.
            The logit difference is `(logits.gather(1, answer_ids) * answer_weights).sum(1)`.
        output_positions: (batch,) the token whose output is the answer. None if each input has one output.
    """

    corrupted: dict[str, Tensor]
    answer_ids: Tensor
    answer_weights: Tensor
    output_positions: Tensor | None

    def select_rows(self, rows: range, length: int | None = None) -> "PairBatch":
        # `answer_ids` may have as many columns as there are tokens, and must not be truncated with them.
        selected = super().select_rows(rows, length)
        answers = {name: getattr(self, name)[rows.start : rows.stop] for name in ("answer_ids", "answer_weights")}
        return PairBatch(**vars(selected) | answers)


@dataclass(frozen=True)
class AlignedPositions:
    """The positions that pairs have in common.

    Attributes:
        token_indices: (pair, position) each pair's token index, or -1 if the pair is too short to have the position.
        example_index: The pair whose token indices number the positions. It has all of them.
        names: The task's name for each position; empty if the positions are not named.
    """

    token_indices: np.ndarray
    example_index: int
    names: Sequence[str] = ()


@dataclass
class PairDataset(InputDataset):
    """Pairs of inputs. The two inputs of a pair have equally many tokens; different pairs need not.

    Attributes:
        clean: The clean inputs.
        corrupted: The corrupted inputs. It is `clean` itself if the data has none.
        answer_ids: Each pair's correct token ids or class indices.
        distractor_ids: Those that they are compared with; empty lists if the metric is a log-probability.
        output_positions: The token whose output is each pair's answer. None if each input has one output.
        metric: How answers are scored.
    """

    source: str
    clean: InputDataset
    corrupted: InputDataset
    answer_ids: list[list[int]]
    distractor_ids: list[list[int]]
    output_positions: list[int] | None
    metric: PairMetric
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.names, self.source_indices = self.clean.names, self.clean.source_indices
        self.device, self.memory_estimator = self.clean.device, self.clean.memory_estimator

    @cached_property
    def source_keys(self) -> Sequence[Hashable]:
        return list(zip(self.clean.source_keys, self.corrupted.source_keys, strict=True))

    @cached_property
    def first_differences(self) -> list[int]:
        """The index of each pair's first token that differs. It is 0 for inputs other than text, and for equal ones."""
        if not (isinstance(self.clean, TextDataset) and isinstance(self.corrupted, TextDataset)):
            return [0] * len(self)
        row_pairs = zip(self.clean.token_rows, self.corrupted.token_rows, strict=True)
        return [int((clean[:2] != corrupted[:2]).any(0).argmax()) for clean, corrupted in row_pairs]

    def list_files(self) -> Iterable[Path]:
        return [*self.clean.list_files(), *self.corrupted.list_files()]

    def group_into_batches(self, indices: Sequence[int], batch_size: int | None) -> list[list[int]]:
        """Where arithmetic decides the time, pairs of equal length and first difference are batched apart.

        A causal model computes a batch from its earliest difference to its last token.
        """
        groups = defaultdict(list)
        if isinstance(self.clean, TextDataset) and not get_device_tuning_parameters(self.device).is_asynchronous:
            layouts = {index: (self.clean.get_token_count(index), self.first_differences[index]) for index in indices}
            counts = Counter(layouts.values())
            for index, layout in layouts.items():
                groups[layout if counts[layout] >= MIN_PAIRS_PER_LAYOUT else None].append(index)
        return [
            batch
            for group in groups.values() or [indices]
            for batch in self.clean.group_into_batches(group, batch_size)
        ]

    def load_answers(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Returns `PairBatch.answer_ids` and `PairBatch.answer_weights` for the pairs at `indices`."""
        ids, weights = [], []
        for index in indices:
            groups = {1: self.answer_ids[index], -1: self.distractor_ids[index]}
            ids.append(torch.tensor([*groups[1], *groups[-1]], dtype=torch.long))
            weights.append(torch.tensor([sign / len(group) for sign, group in groups.items() for _ in group]))
        return pad_sequence(ids, batch_first=True), pad_sequence(weights, batch_first=True)

    def load_batch(self, indices: Sequence[int]) -> PairBatch:
        answer_ids, answer_weights = self.load_answers(indices)
        positions = self.output_positions and [self.output_positions[index] for index in indices]
        return PairBatch(
            **vars(self.clean.load_batch(indices)),
            corrupted=self.corrupted.load_batch(indices).inputs,
            answer_ids=answer_ids,
            answer_weights=answer_weights,
            output_positions=torch.tensor(positions) if positions else None,
        )

    @cached_property
    def named_positions(self) -> dict[str, np.ndarray]:
        """Each pair's token index, by the name of each task mask that selects one token in every pair."""
        if not isinstance(self.clean, TextDataset):
            return {}
        masks = {
            name: [row[index] for row in self.clean.token_rows]
            for index, name in enumerate(self.clean.mask_names, -len(self.clean.mask_names))
        }
        return {
            name: np.array([row.argmax() for row in rows])
            for name, rows in masks.items()
            if all(row.sum() == 1 for row in rows)
        }

    def align_positions(self, alignment: Alignment, token_count: int) -> AlignedPositions:
        """Aligns the pairs by their named positions, or from their last token.

        Args:
            alignment: "auto" uses the names if the pairs have them at different distances from their ends.
            token_count: The number of tokens of an input other than text.

        Raises:
            CutawayError: If `alignment` is unknown, or is "names" and the data names no position.
        """
        raise_unless(
            alignment in ("auto", "names", "end"), f"`align` must be 'auto', 'names' or 'end', got {alignment!r}."
        )
        raise_unless(
            alignment != "names" or self.named_positions,
            f"`align='names'` needs a task with named positions, and {self.source} has none.",
        )
        lengths = np.full(len(self), token_count)
        if isinstance(self.clean, TextDataset):
            lengths = np.array([self.clean.get_token_count(index) for index in range(len(self))])
        example, named = int(lengths.argmax()), self.named_positions
        names_move = any(np.ptp(lengths - indices) for indices in named.values())
        if alignment == "names" or (alignment == "auto" and names_move):
            names = sorted(named, key=lambda name: named[name][example])
            return AlignedPositions(np.stack([named[name] for name in names], 1), example, names)
        return AlignedPositions((np.arange(-lengths.max(), 0) + lengths[:, None]).clip(min=-1), example)
