import re

import numpy as np
import pandas as pd
import plain_patching
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import cutaway
from cutaway.data.answers import attach_answer
from cutaway.errors import CutawayError
from cutaway.evaluation.answers import AnswerScorer, score_logits
from cutaway.runtime.config import DataConfig
from cutaway.runtime.pairs import read_pairs
from cutaway.tasks.paired import PromptConstraints
from cutaway.tasks.registry import PAIRED_TASKS, load_paired_task

ROW = {"clean": "a b c", "corrupted": "a d c", "answer": "e", "distractor": "f"}


@pytest.fixture(scope="module")
def gpt2():
    return tiny.build_text_model("gpt2")


def encode_word(model, word):
    (token_id,) = model.tokenizer.encode(word, add_special_tokens=False)
    return token_id


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ("gave it to", "Mary", " Mary"),
        ("gave it to", " Mary", " Mary"),
        ("Hello,", "Mary", " Mary"),
        ('He said "', "Mary", "Mary"),
        ('"Hello"', "said", " said"),
        ("first line\n", "Mary", "Mary"),
        ("the end", ".", "."),
        ("the year 17", "45", "45"),
        ("the year", "1745", " 1745"),
        ("\u4e2d\u56fd", "\u4eba", "\u4eba"),
    ],
)
def test_space_is_added_only_before_a_new_word(prompt, answer, expected):
    assert attach_answer(prompt, answer) == expected


def test_spellings_of_an_answer_give_the_same_pair(gpt2):
    rows = [ROW, ROW | {"answer": " e"}, ROW | {"clean": "a b c ", "corrupted": "a d c "}]
    pairs = read_pairs(gpt2, rows)
    assert (
        pairs.answer_ids == [[encode_word(gpt2, " e")]] * 3 and pairs.distractor_ids == [[encode_word(gpt2, " f")]] * 3
    )
    assert pairs.output_positions == [2] * 3 and "Moved the space" in pairs.notes[0]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_file_equals_data_frame_and_count_samples_whole_rows(gpt2, tmp_path, suffix):
    table, path = plain_patching.make_text_pairs(gpt2), tmp_path / f"pairs{suffix}"
    options = {"orient": "records", "lines": True} if suffix == ".jsonl" else {"index": False}
    getattr(table.rename(columns=str.title), f"to_{suffix[1:].removesuffix('l')}")(path, **options)
    full, sample = read_pairs(gpt2, table), read_pairs(gpt2, path, DataConfig(count=2, seed=1))
    assert len(sample) == 2
    for index, row in enumerate(sample.source_indices):
        assert (sample.source_keys[index], sample.answer_ids[index]) == (full.source_keys[row], full.answer_ids[row])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"corrupted": "a d c e"},
            "has 3 clean tokens, [' a', ' b', ' c'], but 4 corrupted ones, [' a', ' d', ' c', ' e']",
        ),
        ({"answer": "e f"}, "has the answer 'e f', which is 2 tokens: [' e', ' f']"),
        ({"distractor": " e"}, "has the same token or class twice"),
        ({"distractor": None}, "is blank in the column 'distractor'"),
        ({"clean": "  "}, "has a prompt that is not a text"),
    ],
)
def test_invalid_row_is_rejected_with_its_number(gpt2, changes, message):
    with pytest.raises(CutawayError, match=re.escape(f"Row 2 of the table given {message}")):
        read_pairs(gpt2, pd.DataFrame([ROW, ROW | changes]))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([{"clean": "a", "answer": "b"}], "has no column 'corrupted'"),
        (["a b"], "Cannot read pairs"),
        ("prose", "Cannot read pairs"),
        ("ioi", "needs 5 first names that are one token"),
        ("greater-than", "splits 1732 into"),
    ],
)
def test_unsuitable_source_is_rejected(gpt2, source, message):
    with pytest.raises(CutawayError, match=message):
        read_pairs(gpt2, source)


def test_masked_model_answers_at_its_one_mask():
    model, row = tiny.build_text_model("bert"), ROW | {"clean": "a b[MASK] c", "corrupted": "a d[MASK] c"}
    pairs = read_pairs(model, [row])
    assert pairs.clean.decode_tokens(0)[pairs.output_positions[0]] == "[MASK]"
    with pytest.raises(CutawayError, match=r"Row 1 .* must have one \[MASK\].* \[\] and \[\]"):
        read_pairs(model, [ROW])


def test_causal_model_answers_before_an_appended_special_token():
    model = cutaway.load(tiny.build_text_module("gpt2"), tokenizer=tiny.build_tokenizer("bert"))
    assert read_pairs(model, [ROW]).output_positions == [3]


def test_token_ids_need_no_tokenizer():
    model, ids = cutaway.load(tiny.build_text_module("gpt2")), torch.tensor([[5, 6, 7], [8, 9, 10]])
    pairs = read_pairs(model, {"clean": ids, "corrupted": ids.flip(0), "answer": torch.tensor([11, 12])})
    batch = pairs.load_batch([0, 1])
    expected = model({"input_ids": ids})[:, -1].log_softmax(-1)[[0, 1], [11, 12]]
    torch.testing.assert_close(AnswerScorer(model, pairs.metric).score_inputs(batch.inputs, batch), expected)


def test_plain_module_is_traced_on_the_clean_tensors():
    torch.manual_seed(0)
    layers = (torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=True) for _ in range(2))
    module = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(24, 4))
    data = {"clean": torch.randn(5, 3, 8), "corrupted": torch.randn(5, 3, 8), "answer": torch.arange(5) % 4}
    tables = cutaway.patch_activations(module, data, components=["residual"], by_position=False).tables
    expected = module.eval()(data["clean"]).log_softmax(1)[range(5), data["answer"]].mean().item()
    assert tables["baseline"].value[0] == pytest.approx(expected, abs=1e-5)
    assert tables["effects"].effect.tolist() == pytest.approx([1, 1], abs=1e-4)


def test_saved_lego_readout_is_applied_at_the_queried_variable(tmp_path):
    module = tiny.build_text_module("bert", max_position_embeddings=27).bert
    module.save_pretrained(tmp_path)
    tiny.build_tokenizer("bert").save_pretrained(tmp_path)
    save_file((readout := torch.nn.Linear(32, 2)).state_dict(), tmp_path / "readout.safetensors")
    model = cutaway.load(tmp_path)
    pairs = read_pairs(model, "lego", DataConfig(count=1))
    batch, value = pairs.load_batch([0]), pairs.answer_ids[0][0]
    logits = readout(module(**batch.inputs).last_hidden_state[0, pairs.named_positions["query"][0]])
    assert pairs.names[0].count("=") == 5
    actual = AnswerScorer(model, pairs.metric).score_inputs(batch.inputs, batch).item()
    assert actual == pytest.approx((logits[value] - logits[1 - value]).item(), abs=1e-5)


def test_metrics_have_known_values():
    logits, ids = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log(), torch.tensor([[3, 2, 1, 0]])
    weights = torch.tensor([[0.5, 0.5, -1.0, 0.0]])
    expected = {
        "logit_difference": np.log(0.12**0.5 / 0.2),
        "log_probability": np.log(0.7),
        "probability_difference": 0.5,
    }
    assert {name: score_logits(logits, ids, weights, name).item() for name in expected} == pytest.approx(expected)


def solve_task(name, text):
    """Returns the correct continuations of a prompt, from its text alone."""
    words = text.replace(",", " ").split()
    if name.startswith("ioi"):
        names = [word for word in words[1:] if word.istitle()]
        return [word for word in names if names.count(word) == 1]
    if name == "greater-than":
        return [f"{year:02}" for year in range(int(words[7][2:]) + 1, 100)]
    if name == "induction":
        return [words[words.index(words[-1]) + 1]]
    clauses = {clause[0]: clause[2:] for clause in map(str.split, text.split(",")[:-1])}
    variable, flip_count = words[-2], 0
    while variable in clauses:
        operator, variable = clauses[variable]
        flip_count += operator == "not"
    return [str((int(variable) + flip_count) % 2)]


@pytest.mark.parametrize("name", PAIRED_TASKS)
@given(st.integers(0, 10**6))
def test_task_answers_are_correct_and_the_corruption_changes_them(name, seed):
    task = load_paired_task(name)
    pairs = task.generate_examples(4, seed, PromptConstraints())
    assert pairs == task.generate_examples(4, seed) != task.generate_examples(4, seed + 1)
    for pair in pairs:
        assert solve_task(name, pair.text) == list(pair.answers) != solve_task(name, pair.corrupted)
        assert len(pair.text.split()) == len(pair.corrupted.split())
        if name in ("ioi", "induction", "lego"):
            assert solve_task(name, pair.corrupted) == list(pair.distractors)
        if name == "ioi":
            assert pair.text[pair.masks["IO"][0] :].startswith(pair.answers[0])
            assert pair.text[pair.masks["S2"][0] :].startswith(pair.distractors[0])
