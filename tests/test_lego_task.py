from itertools import permutations, product

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from cutaway.errors import CutawayError
from cutaway.models.nets.transformer import build_character_tokenizer, build_word_tokenizer
from cutaway.tasks import lego

CORNER_PERMUTATIONS = list(permutations(range(3)))
D3_OPERATORS = dict(zip(["val", "flip", "mirror", "turn", "spin", "reflect"], CORNER_PERMUTATIONS, strict=True))


def solve_chain(text, group):
    """Returns the chain's (variable, value) pairs, computed from `text` alone."""
    clauses = {words[3]: words for words in (clause.split() for clause in text.split(",")[:-1])}
    argument = next(word for word in clauses if word.isdigit())
    value, chain = int(argument), []
    while argument in clauses:
        argument, _, operator, _ = clauses[argument]
        if group == "Z2":
            value ^= operator == "not"
        else:
            value = CORNER_PERMUTATIONS.index(
                tuple(D3_OPERATORS[operator][corner] for corner in CORNER_PERMUTATIONS[value])
            )
        chain.append((argument, value))
    return chain


@given(st.integers(1, 26), st.sampled_from(["Z2", "D3"]), st.integers(0, 999), st.floats(0, 1))
def test_labels_and_offsets_match_sentence_text(variables, group, seed, skew):
    for sentence in lego.sample_sentences(3, variables=variables, group=group, seed=seed, skew=skew):
        text = sentence.text
        assert solve_chain(text, group) == [
            (text[offset], value) for offset, value in zip(sentence.definition_offsets, sentence.labels, strict=True)
        ]
        assert all(text[offset + 1 : offset + 3] == " =" for offset in sentence.definition_offsets)
        variable_offsets = [
            offset
            for offset, letter in enumerate(text)
            if f" {text}"[offset : offset + 3] == f" {letter} " and letter.isalpha()
        ]
        assert sentence.masks["variable"] == variable_offsets


def test_d3_is_non_abelian_group():
    table = lego.LEGO_GROUPS["D3"].cayley_table
    assert all(table[table[a, b], c] == table[a, table[b, c]] for a, b, c in product(range(6), repeat=3))
    assert (np.sort(table) == np.arange(6)).all() and (table != table.T).any()


def test_sampling_is_deterministic_per_seed():
    assert lego.sample_sentences(4, seed=1) == lego.sample_sentences(4, seed=1) != lego.sample_sentences(4, seed=2)


@pytest.mark.parametrize(("skew", "expected_fraction"), [(0, 0.5), (0.7, 0.15)])
def test_skew_reduces_not_operators_and_keeps_labels_balanced(skew, expected_fraction):
    chains = lego.sample_chains(4000, variables=6, skew=skew)
    assert (np.diff(chains.labels) != 0).mean() == pytest.approx(expected_fraction, abs=0.015)
    assert chains.labels.mean(0) == pytest.approx(0.5, abs=0.03)
    assert (chains.definition_positions[:, 0] == 0).mean() == pytest.approx(1 / 6, abs=0.03)


def build_unigram_tokenizer():
    """Returns a tokenizer that, like ALBERT's, encodes a letter as one token or as a word boundary plus the letter."""
    pieces = ["▁", *lego.LEGO_VOCABULARY, *(f"▁{word}" for word in lego.LEGO_VOCABULARY[::2])]
    backend_tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces]))
    backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=backend_tokenizer)


@pytest.mark.parametrize("group", ["Z2", "D3"])
@pytest.mark.parametrize(
    "build_tokenizer",
    [
        lambda: build_word_tokenizer(lego.LEGO_VOCABULARY),
        lambda: build_character_tokenizer(" ".join(lego.LEGO_VOCABULARY)),
        lambda: tiny.build_tokenizer("gpt2"),
        lambda: tiny.build_tokenizer("bert", "left"),
        build_unigram_tokenizer,
    ],
)
def test_variable_positions_index_variable_tokens(build_tokenizer, group):
    tokenizer, chains = build_tokenizer(), lego.sample_chains(12, variables=9, group=group, seed=5)
    batch = lego.ChainEncoder(tokenizer, group)(chains)
    for row, sentence in enumerate(chains.to_sentences()):
        ids = batch.input_ids[row][batch.attention_mask[row].bool()].tolist()
        assert ids == tokenizer(sentence.text)["input_ids"]
        variable_tokens = [
            tokenizer.convert_ids_to_tokens(ids[position]).lstrip("Ġ▁") for position in batch.variable_positions[row]
        ]
        assert variable_tokens == [sentence.text[start] for start in sentence.definition_offsets]


def test_invalid_task_parameters_and_tokenizer_raise():
    with pytest.raises(CutawayError, match="1 to 26"):
        lego.sample_sentences(1, variables=27)
    with pytest.raises(CutawayError, match="Z2 or D3"):
        lego.sample_sentences(1, group="S5")
    with pytest.raises(CutawayError, match="letters a to z"):
        lego.ChainEncoder(build_word_tokenizer(["a", "b"]))
