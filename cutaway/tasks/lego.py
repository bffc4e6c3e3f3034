"""LEGO (Zhang et al., arXiv 2206.04301): chains of variables, written as shuffled clauses.

In `c = not a , a = val 1 , f = val c ,` the chain is a, c, f. Variable #k is the k-th in the chain.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from string import ascii_lowercase
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cutaway.errors import raise_unless
from cutaway.tasks.base import Example, find_token_positions

DEFAULT_SENTENCE_COUNT, MAX_SENTENCE_COUNT = 64, 10**6
WORDS_PER_CLAUSE = 5  # name, "=", operator, argument, ","


@dataclass(frozen=True)
class FiniteGroup:
    """A group that acts on its own elements. Element 0 is the identity."""

    operators: tuple[str, ...]  # each element's name as an operator; as a value it is written as a digit
    cayley_table: np.ndarray  # cayley_table[operator, value] is the resulting value

    def __len__(self) -> int:
        return len(self.operators)


def _build_symmetric_group(degree: int, operators: str) -> FiniteGroup:
    elements = list(permutations(range(degree)))
    cayley_table = [[elements.index(tuple(g[i] for i in h)) for h in elements] for g in elements]
    return FiniteGroup(tuple(operators.split()), np.array(cayley_table))


LEGO_GROUPS = {
    "Z2": _build_symmetric_group(2, "val not"),
    "D3": _build_symmetric_group(3, "val flip mirror turn spin reflect"),
}
LEGO_VOCABULARY = (
    *ascii_lowercase,
    *"012345=,",
    *dict.fromkeys(name for group in LEGO_GROUPS.values() for name in group.operators),
)


@dataclass(frozen=True)
class LegoSentence(Example):
    labels: list[int]  # the value of variable #k
    definition_offsets: list[int]  # the character offset of variable #k in the clause that defines it


@dataclass(frozen=True)
class ChainBatch:
    """A batch of sentences as arrays."""

    word_ids: np.ndarray  # (batch, word): indices into LEGO_VOCABULARY
    labels: np.ndarray  # (batch, variable): the value of variable #k
    definition_positions: np.ndarray  # (batch, variable): the word position of variable #k in its defining clause

    def __getitem__(self, rows: slice | np.ndarray) -> "ChainBatch":
        return ChainBatch(self.word_ids[rows], self.labels[rows], self.definition_positions[rows])

    def to_sentences(self) -> list[LegoSentence]:
        word_lengths = np.array([len(word) + 1 for word in LEGO_VOCABULARY])[self.word_ids]
        word_offsets = word_lengths.cumsum(1) - word_lengths
        return [
            LegoSentence(
                text=" ".join(LEGO_VOCABULARY[word_id] for word_id in word_ids),
                labels=labels.tolist(),
                definition_offsets=offsets[positions].tolist(),
                masks={"variable": offsets[word_ids < len(ascii_lowercase)].tolist()},
            )
            for word_ids, labels, positions, offsets in zip(
                self.word_ids, self.labels, self.definition_positions, word_offsets, strict=True
            )
        ]


def validate_lego_task(variables: int, group: str) -> None:
    """Raises CutawayError if `group` is unknown or `variables` is out of range."""
    raise_unless(group in LEGO_GROUPS, f"`group` must be {' or '.join(LEGO_GROUPS)}, got {group!r}.")
    raise_unless(
        1 <= variables <= len(ascii_lowercase),
        f"`variables` must be 1 to 26, since variables have one-letter names, got {variables}.",
    )


def sample_chains(
    count: int, *, variables: int = 12, group: str = "Z2", seed: int | Sequence[int] = 0, skew: float = 0.0
) -> ChainBatch:
    """Samples `count` chains. A fraction `skew` of the operators is set to the identity; the rest are uniform."""
    validate_lego_task(variables, group)
    raise_unless(count >= 1, f"`count` must be at least 1, got {count}.")
    rng, finite_group = np.random.default_rng(seed), LEGO_GROUPS[group]
    name_ids = rng.random((count, len(ascii_lowercase))).argsort(1)[:, :variables]
    operators = rng.integers(len(finite_group), size=name_ids.shape) * (rng.random(name_ids.shape) >= skew)
    operators[:, 0] = 0
    labels = np.empty_like(name_ids)
    labels[:, 0] = rng.integers(len(finite_group), size=count)
    for k in range(1, variables):
        labels[:, k] = finite_group.cayley_table[operators[:, k], labels[:, k - 1]]

    clauses = np.empty((count, variables, WORDS_PER_CLAUSE), dtype=np.int64)
    clauses[..., 0] = name_ids
    clauses[..., 1] = LEGO_VOCABULARY.index("=")
    clauses[..., 2] = np.array([LEGO_VOCABULARY.index(name) for name in finite_group.operators])[operators]
    clauses[..., 3] = np.column_stack([LEGO_VOCABULARY.index("0") + labels[:, 0], name_ids[:, :-1]])
    clauses[..., 4] = LEGO_VOCABULARY.index(",")
    clause_order = rng.random(name_ids.shape).argsort(1)
    word_ids = np.take_along_axis(clauses, clause_order[..., None], axis=1).reshape(count, -1)
    return ChainBatch(word_ids, labels, WORDS_PER_CLAUSE * clause_order.argsort(1))


def sample_sentences(
    count: int, *, variables: int = 12, group: str = "Z2", seed: int | Sequence[int] = 0, skew: float = 0.0
) -> list[LegoSentence]:
    """Samples `count` sentences, each with the values and character offsets of its variables."""
    return sample_chains(count, variables=variables, group=group, seed=seed, skew=skew).to_sentences()


class LegoTask:
    """Chains of 12 variables over Z2. The mask "variable" selects the variable names."""

    description = "LEGO (Z2, 12 variables)"

    def generate_examples(self, count: int | None, seed: int) -> list[LegoSentence]:
        count = DEFAULT_SENTENCE_COUNT if count is None else count
        raise_unless(
            0 < count <= MAX_SENTENCE_COUNT,
            f"`count` must be at least 1, and for LEGO at most {MAX_SENTENCE_COUNT:,}, got {count:,}.",
        )
        return sample_sentences(count, seed=seed)


@dataclass(frozen=True)
class EncodedChains:
    """Tokenized chains, padded on the right."""

    input_ids: Tensor  # (batch, token)
    attention_mask: Tensor | None  # (batch, token); None stands for no padding
    variable_positions: Tensor  # (batch, variable): the token position at which variable #k is predicted
    labels: Tensor  # (batch, variable)


class ChainEncoder:
    """Tokenizes chains with a lookup table if every word is one token, and otherwise with the tokenizer."""

    def __init__(self, tokenizer: Any, group: str = "Z2") -> None:
        self.tokenizer = tokenizer
        self.token_id_table: np.ndarray | None = None
        chains = sample_chains(64, variables=26, group=group)  # covers every word in every position of a clause
        expected = self._encode_with_tokenizer(chains)
        ids = expected.input_ids.numpy()
        letter_ids = np.take_along_axis(ids, expected.variable_positions.numpy(), axis=1)
        raise_unless(
            len(np.unique(letter_ids)) >= len(ascii_lowercase),
            "The tokenizer does not map the letters a to z to distinct tokens, so it cannot encode LEGO.",
        )
        start = int(expected.variable_positions[0].min())
        end = start + chains.word_ids.shape[1]
        if expected.attention_mask is not None and expected.attention_mask.all() and end <= ids.shape[1]:
            self.token_id_table, self.prefix_ids, self.suffix_ids = (
                np.zeros(len(LEGO_VOCABULARY), np.int64),
                ids[0, :start],
                ids[0, end:],
            )
            self.token_id_table[chains.word_ids] = ids[:, start:end]
            if not torch.equal(self(chains).input_ids, expected.input_ids):
                self.token_id_table = None

    def __call__(self, chains: ChainBatch) -> EncodedChains:
        if self.token_id_table is None:
            return self._encode_with_tokenizer(chains)
        prefix, suffix = (np.tile(ids, (len(chains.word_ids), 1)) for ids in (self.prefix_ids, self.suffix_ids))
        ids = torch.from_numpy(np.hstack([prefix, self.token_id_table[chains.word_ids], suffix]))
        positions = torch.from_numpy(chains.definition_positions + len(self.prefix_ids))
        return EncodedChains(ids, torch.ones_like(ids), positions, torch.from_numpy(chains.labels))

    def _encode_with_tokenizer(self, chains: ChainBatch) -> EncodedChains:
        sentences = chains.to_sentences()
        encoded = self.tokenizer([sentence.text for sentence in sentences], return_offsets_mapping=True)
        raise_unless("offset_mapping" in encoded, "LEGO requires a fast tokenizer, which returns token offsets.")
        rows = [torch.tensor(ids) for ids in encoded["input_ids"]]
        pad_sequence = torch.nn.utils.rnn.pad_sequence
        positions = map(
            find_token_positions, encoded["offset_mapping"], (sentence.definition_offsets for sentence in sentences)
        )
        return EncodedChains(
            input_ids=pad_sequence(rows, batch_first=True, padding_value=self.tokenizer.pad_token_id or 0),
            attention_mask=pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
            variable_positions=torch.tensor(list(positions)),
            labels=torch.from_numpy(chains.labels),
        )
