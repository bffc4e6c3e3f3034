"""Run directories, the command line, and the runner that shards and resumes work."""

import errno
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny

import cutaway
from cutaway import CutawayError, Result, analysis
from cutaway.backends.devices import BACKENDS, CPU_BACKEND
from cutaway.data import texts
from cutaway.registry import ANALYSES

TABLE = pd.DataFrame(
    {
        "token": ["=1+1", "'=x", "NA", "3.0", "'s", "-", "a,\nb", None],
        "value": [0.1 + 0.2, -1, np.nan, np.inf, 1e-300, 1 / 3, 2, 3],
        "layer": pd.array([0, 1, 2, None, 4, 5, 6, 7], "Int64"),
        "found": [True, False] * 4,
    }
)


def build_result(finding="First.", **files):
    return Result(finding, {"table": TABLE}, {"array": np.arange(3), "list": [{"a": 1}]}, ["A note."], files)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_saved_run_round_trips_and_csv_escapes_formulas(tmp_path):
    build_result().save(tmp_path)
    loaded = cutaway.open_run(tmp_path)
    pd.testing.assert_frame_equal(loaded.tables["table"], TABLE, check_exact=True)
    assert (loaded.finding, loaded.notes, loaded.examples["list"]) == ("First.", ["A note."], [{"a": 1}])
    assert loaded.examples["array"].tolist() == [0, 1, 2]
    lines = (tmp_path / "table.csv").read_text().splitlines()
    assert lines[1].startswith("'=1+1,") and lines[2].startswith("''=x,-1")


def test_numeric_and_missing_strings_round_trip_in_every_pandas_version(tmp_path):
    table = pd.DataFrame({"head": ["3.10", "007", np.nan], "count": pd.array([1, 2, 3], dtype=object)})
    Result("Found.", {"table": table}).save(tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["tables"]["table"] == {"head": "str", "count": "object"}
    pd.testing.assert_frame_equal(cutaway.open_run(tmp_path).tables["table"], table, check_exact=True)


def test_examples_are_saved_without_pickle_or_extra_arrays(tmp_path):
    build_result().save(tmp_path)
    assert set(cutaway.open_run(tmp_path).examples) == {"array", "list"}
    with pytest.raises(CutawayError, match=r"examples\['cells'\] has dtype object"):
        Result("Found.", {}, {"cells": np.array([{}, None])}).save(tmp_path)


def test_cli_without_arguments_prints_help(cli):
    status, output, _ = cli()
    assert status == 0 and output == cli("--help")[1]


def test_newer_run_format_is_rejected(tmp_path):
    build_result().save(tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record | {"format": record["format"] + 1}))
    with pytest.raises(CutawayError, match="Upgrade cutaway"):
        cutaway.open_run(tmp_path)


def test_full_disk_or_interrupt_leaves_previous_run_unchanged(tmp_path, monkeypatch):
    build_result().save(tmp_path)
    original_files, original_rename, renamed_paths = read_files(tmp_path), Path.rename, []

    def raise_disk_full(path):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(CutawayError, match="No space left on device"):
        build_result("Second.", model=raise_disk_full).save(tmp_path)
    assert read_files(tmp_path) == original_files

    def interrupt_sixth_rename(source, target):
        renamed_paths.append(source)
        if len(renamed_paths) == 6:
            raise KeyboardInterrupt
        return original_rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupt_sixth_rename)
    with pytest.raises(KeyboardInterrupt):
        build_result("Second.").save(tmp_path)
    assert read_files(tmp_path) == original_files


def test_save_replaces_only_files_of_previous_run(tmp_path):
    build_result(model=lambda path: path.write_text("weights")).save(tmp_path)
    (tmp_path / "mine.csv").write_text("precious")
    Result("Second.", {"other": TABLE}).save(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "other.csv",
        "mine.csv",
        "model",
        "report.html",
        "run.json",
        "examples.npz",
    }
    with pytest.raises(CutawayError, match=r"mine\.csv, which no run wrote"):
        Result("Third.", {"mine": TABLE}).save(tmp_path)
    assert (tmp_path / "mine.csv").read_text() == "precious"


def test_unwritable_output_directory_is_rejected_before_model_loads(cli, tmp_path):
    (tmp_path / "file").touch()
    status, _, errors = cli("heads", "nobody/nothing", "--out", tmp_path / "file" / "run")
    assert status == 2 and "Cannot write to" in errors


def test_saved_runs_render_side_by_side_without_models(cli, open_report, tmp_path):
    findings = []
    for family in ("bert", "gpt2"):
        findings.append(
            cutaway.heads(tiny.build_text_model(family), count=3, out=tmp_path / family).finding.splitlines()[0]
        )
    assert cli("show", tmp_path / "bert", tmp_path / "gpt2", "--out", tmp_path / "both.html")[0] == 0
    page = open_report((tmp_path / "both.html").read_text())
    assert page.locator("h1").all_text_contents() == findings
    assert page.locator(".matrix-cells").count() == 2
    assert cli("show", tmp_path / "bert", tmp_path / "gpt2", "--brief", "--out", tmp_path / "index.html")[0] == 0
    page = open_report((tmp_path / "index.html").read_text())
    assert [link.get_attribute("href") for link in page.locator("a").all()] == ["bert/report.html", "gpt2/report.html"]


def test_result_renders_in_notebook(open_report):
    page = open_report(f"<body data-ready>{build_result('<i>Found</i>')._repr_html_()}</body>")
    assert page.frame_locator("iframe").locator("h1").text_content() == "<i>Found</i>"
    assert page.frame_locator("iframe").locator("td").first.text_content() == "=1+1"


@pytest.mark.parametrize("name", ANALYSES)
def test_every_analysis_has_cli_command_with_help(name, cli):
    status, output, _ = cli(name, "--help")
    assert status == 0 and "--out" in output


def test_help_imports_no_torch_and_heads_imports_no_other_analysis():
    code = """
import sys, cutaway.cli
cutaway.cli.main(["--help"])
assert "torch" not in sys.modules
cutaway.heads
print([name for name in sys.modules if "toy" in name or name in ("transformers", "timm", "transformer_lens")])
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    # --help reads each description from the analysis's `__init__.py`, which contains only a docstring.
    assert "Score attention heads" in output and output.endswith("['cutaway.analyses.toy']\n")


def test_resume_state_is_reused_only_for_same_request_and_files(tmp_path):
    completed_items, interrupting_items, data = [], {3}, tmp_path / "data.txt"

    def compute_square(number):
        if number in interrupting_items:
            raise KeyboardInterrupt
        completed_items.append(number)
        return number**2

    @analysis(options=())
    def compute_squares(context, data: str) -> Result:
        return Result(str(context.runner.map_items(range(5), compute_square, "squares")), {})

    for version in ("old", "newer"):
        data.write_text(version)
        with pytest.raises(KeyboardInterrupt):
            compute_squares(str(data), out=tmp_path / "run")
    interrupting_items.clear()
    assert compute_squares(str(data), out=tmp_path / "run").finding == "[0, 1, 4, 9, 16]"
    assert completed_items == [0, 1, 2, 0, 1, 2, 3, 4]
    assert len(list((tmp_path / "run" / ".unfinished").iterdir())) == 1  # the resume state of the old data file


def test_completed_batches_are_not_reused_with_different_batching(tmp_path, monkeypatch):
    model, load_batch = tiny.save_text_model(tmp_path / "model", "bert"), texts.TextDataset.load_batch
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setitem(BACKENDS, "cpu", replace(CPU_BACKEND, tokens_per_batch=130))
        patch.setattr(
            texts.TextDataset, "load_batch", lambda self, index: 1 / 0 if 4 in index else load_batch(self, index)
        )
        cutaway.heads(model, count=6, out=tmp_path / "run")
    resumed = cutaway.heads(model, count=6, out=tmp_path / "run")
    pd.testing.assert_frame_equal(resumed.tables["heads"], cutaway.heads(model, count=6).tables["heads"])
    assert not (tmp_path / "run" / ".unfinished").exists()


def run_torchrun(*arguments):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    return subprocess.run([*launcher, *map(str, arguments)], capture_output=True, text=True, timeout=600)


WORKER_SCRIPT = """
import os, sys, time, cutaway
from pathlib import Path
from cutaway import analysis

directory, model = Path(sys.argv[1]), sys.argv[2]

def compute_square(number):
    if number == 3 and not (directory / "crashed").exists():
        (directory / "crashed").touch()
        os._exit(1)
    time.sleep(1.1 * (number == 1))  # long enough to trigger a resume checkpoint
    with open(directory / "log", "a") as log:
        print(number, file=log)
    return number**2

@analysis(options=())
def compute_squares(context):
    return cutaway.Result(str(context.runner.map_items(range(5), compute_square, "squares")), {})

with cutaway.across_processes():
    compute_squares(out=directory / "squares")
    for count in (5, 1):
        cutaway.heads(model, count=count, batch_size=2, out=directory / f"heads{count}")
    cutaway.lesion(model, count=3, batch_size=1, out=directory / "lesion")
"""


@pytest.mark.slow
def test_two_processes_match_single_process_and_resume_after_crash(tmp_path):
    model = tiny.save_text_model(tmp_path / "model", "gpt2")
    (tmp_path / "worker.py").write_text(WORKER_SCRIPT)
    assert run_torchrun(tmp_path / "worker.py", tmp_path, model).returncode != 0
    assert not (tmp_path / "squares" / "run.json").exists()
    process = run_torchrun(tmp_path / "worker.py", tmp_path, model)
    assert process.returncode == 0, process.stderr
    assert cutaway.open_run(tmp_path / "squares").finding == "[0, 1, 4, 9, 16]"
    assert (tmp_path / "log").read_text().split().count("1") == 1
    for name, expected_input_counts, expected in [
        ("heads5", [3, 2], cutaway.heads(model, count=5)),
        ("heads1", [1, 0], cutaway.heads(model, count=1)),
        ("lesion", [2, 1], cutaway.lesion(model, count=3)),
    ]:
        actual = cutaway.open_run(tmp_path / name)
        assert actual.run["inputs_per_process"] == expected_input_counts
        for table_name, table in expected.tables.items():
            pd.testing.assert_frame_equal(actual.tables[table_name], table, atol=1e-5)


def test_mistyped_data_path_is_rejected_before_model_loads(tmp_path):
    with pytest.raises(CutawayError, match=r"no file or directory .*sentenses.txt"):
        cutaway.heads(tmp_path / "no model either", tmp_path / "sentenses.txt")


def test_custom_analysis_accepts_arbitrary_data():
    @analysis(options=())
    def echo_data(context, data: str) -> Result:
        return Result(data, {})

    assert echo_data("The cat sat").finding == "The cat sat"
