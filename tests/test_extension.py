"""The interfaces for authors: new analyses and tasks, parameter names in errors, and the caller's process."""

import ctypes
import gc
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import cutaway

ROOT = Path(__file__).parents[1]
FILE_EXAMPLE = re.compile(r"^`(cutaway/[\w/.]+)`.*?^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


class MarkedTask:
    description = "marked texts"

    def generate_examples(self, count, seed):
        return [
            cutaway.Example("a b c a", target="long", masks={"first": [0], "last": [6]}),
            cutaway.Example("d d", target="short", masks={"last": [2]}),
        ]


@pytest.mark.slow
def test_contributing_examples_add_an_analysis_and_a_task(tmp_path):
    shutil.copytree(ROOT / "cutaway", tmp_path / "cutaway")
    examples = FILE_EXAMPLE.findall((ROOT / "CONTRIBUTING.md").read_text())
    assert [len(code.splitlines()) for path, code in examples if (tmp_path / path).exists()] == [1, 1]
    for path, code in examples:
        (tmp_path / path).parent.mkdir(exist_ok=True)
        with (tmp_path / path).open("a") as file:
            file.write(code)
    checkpoint = tiny.save_text_model(tmp_path / "model", "gpt2")
    command = [sys.executable, "-m", "cutaway", "entropy", checkpoint, "--data", "repeated", "--count", "3"]
    process = subprocess.run([*command, "--out", "run"], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

    namespace = {}
    exec(dict(examples)["cutaway/tasks/repeated.py"], namespace)
    texts = [example.text for example in namespace["RepeatedLettersTask"]().generate_examples(3, 0)]
    module, tokenizer = tiny.build_text_module("gpt2", attn_implementation="eager"), tiny.get_family_tokenizer("gpt2")
    outputs = [module(**tokenizer(text, return_tensors="pt"), output_attentions=True) for text in texts]
    entropies = torch.cat([torch.special.entr(torch.cat(output.attentions)).sum(-1) for output in outputs], -1)
    table = pd.read_csv(tmp_path / "run" / "entropy.csv")
    np.testing.assert_allclose(table.nats, entropies.mean(-1).flatten().detach(), rtol=1e-5)
    assert "Attention entropy" in (tmp_path / "run" / "report.html").read_text()


def test_task_targets_and_masks_reach_the_batch():
    model, context = tiny.build_text_model("bert"), cutaway.RunContext()
    data = context.load_data(model, MarkedTask())
    batch = data.load_batch([0, 1])
    marked_tokens = {
        name: model.tokenizer.decode(batch.inputs["input_ids"][mask]).strip() for name, mask in batch.masks.items()
    }
    assert marked_tokens == {"first": "a", "last": "a d"}
    assert batch.masks["last"].nonzero().tolist() == [[0, 4], [1, 2]]
    assert batch.select_rows(range(1, 2)).masks["last"].tolist() == [[False, False, True, False]]
    assert data.labels == ["long", "short"] and context.metadata["data"]["source"] == "marked texts"


def test_task_masks_reach_a_pattern():
    def last_to_first(tokens):
        return tokens.masks["last"][:, :, None] & tokens.masks["first"][:, None, :]

    model = tiny.build_text_model("bert")
    table = cutaway.heads(model, MarkedTask(), patterns=[last_to_first]).tables["heads"]
    with model.record("*.hook_pattern") as cache:
        model(model.tokenizer("a b c a", return_tensors="pt"))
    expected = torch.cat([pattern[0, :, 4, 1] for pattern in cache.values()])
    np.testing.assert_allclose(table[table.pattern == "last_to_first"].score, expected, rtol=1e-4)


def test_analysis_takes_only_the_selected_shared_options():
    @cutaway.analysis(options=["seed"])
    def echo_seed(context, offset=0):
        return cutaway.Result(str(context.seed + offset), {})

    assert list(inspect.signature(echo_seed).parameters) == ["offset", "out", "overwrite", "device", "seed"]
    assert [echo_seed().finding, echo_seed(1, seed=4).finding, echo_seed(seed=None).finding] == ["0", "5", "0"]
    with pytest.raises(TypeError, match="count"):
        echo_seed(count=3)


def test_analysis_without_a_context_parameter_is_rejected():
    with pytest.raises(TypeError, match="RunContext"):
        cutaway.analysis(lambda model, **options: None)


def test_errors_name_the_parameter_in_python_and_the_option_on_the_command_line(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(cutaway.CutawayError, match=r"`learning_rate`.*-1"):
        cutaway.depth(learning_rate=-1)
    status, _, error = cli("depth", "--learning-rate", "-1")
    assert status == 2 and re.search(r"--learning-rate .*-1", error) and "`" not in error
    status, _, error = cli("registers", "any", "--no-cure", "--neurons", "3")
    assert status == 2 and "--no-cure" in error and "--neurons" in error


def test_series_leaves_the_garbage_collector_and_allocator_alone(tmp_path, monkeypatch):
    checkpoints = [tiny.save_text_model(tmp_path / f"checkpoint-{step}", "gpt2", step) for step in (1, 2)]
    cutaway.heads(checkpoints[0], count=2)  # so that every import is done
    calls = []
    monkeypatch.setattr(gc, "unfreeze", lambda: calls.append("unfreeze"))
    monkeypatch.setattr(ctypes, "CDLL", calls.append)
    assert len(cutaway.heads(checkpoints, count=8, batch_size=1).tables["checkpoints"]) == 2
    assert calls == []


def test_series_of_directories_of_checkpoints_is_rejected(tmp_path):
    for name in ("first", "second"):
        tiny.save_text_model(tmp_path / name / "checkpoint-1", "gpt2")
    with pytest.raises(cutaway.CutawayError, match="checkpoint-1"):
        cutaway.heads([tmp_path / "first", tmp_path / "second"], count=2)


def test_pattern_gets_an_empty_variable_mask_outside_lego():
    def variables_only(tokens):
        return tokens.variable[:, :, None] & tokens.ordinary[:, None, :]

    table = cutaway.heads(tiny.build_text_model("bert"), ["a b a"], patterns=[variables_only]).tables["heads"]
    assert table[table.pattern == "variables_only"].score.isna().tolist() == [True] * 12
