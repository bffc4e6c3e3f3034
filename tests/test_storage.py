"""Saving replaces only the same request's files, is atomic under SIGKILL, and round-trips arbitrary text."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import stored
import tiny
import tiny_vision
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torchvision import transforms

import cutaway
from cutaway import CutawayError, Result, analysis
from cutaway.report.transaction import lock_directory
from cutaway.runtime import runner
from cutaway.runtime.output import DefaultOutput

TEXTS = ["the flour and the water", "a b a c b", "the harbour at seven", "c d d c d e"]


def write_model(content, directory):
    directory.mkdir()
    (directory / "weights").write_text(content)


@analysis(options=())
def echo_label(context, data=None, label="first", callback=None):
    if callback:
        callback()
    return Result(label, {label: pd.DataFrame({"value": [1, 2]})}, files={"model": partial(write_model, label)})


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_default_directory_is_unique_and_stable_per_request(cli):
    for index, name in enumerate(("a/model-ft", "b/model-ft")):
        tiny.save_text_model(name, "gpt2", seed=index)

    def get_report_path(*arguments):
        status, output, _ = cli("knockout", "--count", 2, "--heads", "0.0", *arguments)
        assert status == 0
        return output.splitlines()[-1]

    requests = [["a/model-ft"], ["b/model-ft"], ["a/model-ft", "--seed", 1]]
    report_paths = [get_report_path(*request) for request in requests]
    assert len(set(report_paths)) == 3 and report_paths[0].endswith("runs/knockout-a-model-ft/report.html")
    assert [get_report_path(*request, "--batch-size", 1) for request in requests] == report_paths
    tiny.save_text_model("a/model-ft", "gpt2", seed=5)  # retrained in place
    assert get_report_path("a/model-ft") not in report_paths


def test_default_directory_skips_locked_unfinished_and_untracked_directories():
    def run_with_default_output(name, **options):
        echo_label(**options, out=(out := DefaultOutput(Path(name))))
        return str(out.path)

    paths = [run_with_default_output("shared", label=label) for label in "ab"]
    assert (
        run_with_default_output("shared", label="b", overwrite=True) == paths[1]
        and cutaway.open_run(paths[0]).finding == "a"
    )
    with lock_directory("locked"):
        assert run_with_default_output("locked").startswith("locked-")
    Path("foreign").mkdir()
    Path("foreign/notes.txt").touch()
    assert run_with_default_output("foreign").startswith("foreign-")
    Path("unfinished/.unfinished/other-request").mkdir(parents=True)
    Path("unfinished/.unfinished/other-request/loop.pt").touch()
    assert run_with_default_output("unfinished").startswith("unfinished-")


def build_edited_module(index):
    module = tiny.build_text_module("gpt2")
    module.transformer.h[1].attn.c_proj.weight.data[3, 5] += index
    return module


@pytest.mark.parametrize(
    "build_data",
    [
        lambda index: [f"text {row + index}" for row in range(300)],
        lambda index: torch.full((2, 3), index, dtype=torch.bfloat16),
        lambda index: pd.DataFrame({"text": [str(index)]}),
        lambda index: [lambda logits: logits[0], lambda logits: logits[1]][index],
        lambda index: pd.DataFrame([["a", "b"]], columns=[["text", "other"], ["other", "text"]][index]),
        lambda index: lambda logits: logits[index],
        lambda index: lambda logits, token=index: logits[token],
        lambda index: eval("lambda logits: logits[TOKEN]", {"TOKEN": index}),
        lambda index: partial(torch.select, index=index),
        lambda index: transforms.Compose([transforms.Normalize([index], [1])]),
        lambda index: torch.utils.data.TensorDataset(torch.full((2, 3), index)),
        lambda index: torch.arange(1000).index_fill(0, torch.tensor(501), index),
        lambda index: cutaway.load(
            torch.manual_seed(0) and tiny_vision.build_vision_module("vit"), image_size=32 << index
        ),
        build_edited_module,
        lambda index: tiny.build_text_module("gpt2", seed=index),
        lambda index: tiny_vision.make_red_patch_images(2)[0][index],
    ],
)
def test_different_request_requires_overwrite_even_if_only_live_object_differs(build_data):
    echo_label(build_data(0), out="run")
    echo_label(build_data(0), out="run", device="cpu")
    original_files = read_files(Path("run"))
    with pytest.raises(CutawayError, match=r"another request.*`overwrite=True`"):
        echo_label(build_data(1), out="run")
    with pytest.raises(CutawayError, match="another request"):
        echo_label(build_data(1)).save("run")
    assert read_files(Path("run")) == original_files
    echo_label(build_data(1), label="second", out="run", overwrite=True)
    assert sorted(os.listdir("run")) == ["examples.npz", "model", "report.html", "run.json", "second.csv"]  # noqa: PTH208


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("name", ["weights", "README.md", "nested/notes.txt"])
def test_user_file_inside_saved_checkpoint_is_never_replaced(name, has_manifest):
    echo_label(out="run")
    if not has_manifest:  # as in format 1
        record = json.loads(Path("run/run.json").read_text())
        Path("run/run.json").write_text(json.dumps({key: record[key] for key in record.keys() - {"manifest"}}))
        os.utime("run/model/weights", (time.time() - 9,) * 2)
        os.utime("run/run.json", (time.time() - 5,) * 2)
    (file := Path("run/model", name)).parent.mkdir(exist_ok=True)
    file.write_text("other")
    for overwrite in (False, True):
        with pytest.raises(CutawayError, match=f"model/{name}, which no run wrote"):
            echo_label(out="run", overwrite=overwrite)
    assert file.read_text() == "other"
    file.unlink()
    echo_label(out="run")


def test_run_never_replaces_its_input_even_through_symlink():
    echo_label(out="run")
    Path("link").symlink_to("run/model")
    for data in ("run/model", "link/weights", "run/first.csv"):
        with pytest.raises(CutawayError, match="replace its own input"):
            echo_label(data, label="second", out="run", overwrite=True)
    assert Path("run/model/weights").read_text() == "first"


def test_text_that_resembles_path_is_not_treated_as_input_file(monkeypatch):
    monkeypatch.setattr("cutaway.runtime.request.list_input_files", lambda path: pytest.fail(f"listed {path}"))
    assert echo_label(["hello", ".", "/"], out="run").finding == "first"


def test_format_1_run_is_not_replaced_by_different_request_and_resaves_as_format_2():
    shutil.copytree(stored.get_run_directory("0.2.0/heads"), "run")
    with pytest.raises(CutawayError, match="differs in command"):
        echo_label(out="run")
    cutaway.open_run("run").save("run")
    assert json.loads(Path("run/run.json").read_text())["format"] == 2


def test_concurrent_writer_is_rejected_and_show_preserves_lock(cli):
    def run_concurrent_commands():
        with pytest.raises(CutawayError, match="Another command is writing to run"):
            echo_label(out="run", overwrite=True)
        assert cli("show", "run")[0] == 0 and Path("run/.lock").exists()

    echo_label(out="run")
    echo_label(label="second", callback=run_concurrent_commands, out="run", overwrite=True)
    assert cutaway.open_run("run").finding == "second" and not list(Path("run").glob(".*"))


def test_show_overwrites_only_report_files(cli):
    echo_label(out="run")
    Path("notes.html").write_text("<title>My notes</title>")
    assert cli("show", "run", "--out", "notes.html")[0] == 2 and "My notes" in Path("notes.html").read_text()
    assert [cli("show", "run", "--out", "page.html")[0] for _ in range(2)] == [0, 0]


KILL_SCRIPT = """
import itertools, os, shutil, signal, sys
from pathlib import Path
import cutaway
from test_storage import echo_label

cutaway.Result.html = lambda result: result.finding
EVENTS = {"open", "os.rename", "os.mkdir", "os.rmdir", "os.remove"}
EXPECTED = ["examples.npz", "model", "model/weights", "report.html", "run.json", "second.csv"]

def run_killed(function, operation_index):
    if (pid := os.fork()) == 0:
        counter = itertools.count()
        def kill(event, arguments):
            if event in EVENTS and "site-packages" not in str(arguments[0]) and next(counter) == operation_index:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill)
        function()
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0

echo_label(out="earlier")
for has_earlier_run in (True, False):
    save = lambda: echo_label(label="second", out="run", overwrite=has_earlier_run)
    for index in itertools.count():
        shutil.rmtree("run", ignore_errors=True)
        if has_earlier_run:
            shutil.copytree("earlier", "run")
        if not run_killed(save, index):
            break
        run_killed(save, index * 7 % 23)  # the recovery is killed too
        if has_earlier_run:
            result = cutaway.open_run("run")
            assert list(result.tables) == [result.finding] == [Path("run/model/weights").read_text()], index
        save()
        assert cutaway.open_run("run").tables["second"].value.tolist() == [1, 2], index
        assert sorted(path.relative_to("run").as_posix() for path in Path("run").rglob("*")) == EXPECTED, index
    assert index > 20
"""


@pytest.mark.slow
def test_kill_at_any_file_operation_leaves_complete_run_and_rerun_cleans_up():
    paths = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    process = subprocess.run(
        [sys.executable, "-c", KILL_SCRIPT], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths}
    )
    assert process.returncode == 0, process.stderr


TRAINING_SCRIPT = """
import os, signal, sys, cutaway
from cutaway.training import loop

schedule, steps = loop.compute_lr_factor, []
def count_step(progress):
    steps.append(progress)
    if len(set(steps)) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
    return schedule(progress)

loop.compute_lr_factor, loop.train_model.__kwdefaults__["checkpoint_seconds"] = count_step, 0
for out in sys.argv[2:]:
    steps.clear()
    sizes = dict(width=8, depth=1, heads=1, context=8, length=4)
    cutaway.gpt(mixers=["attention"], seeds=[0], steps=6, budget=0, out=out, **sizes)
    print(len(set(steps)))
"""


@pytest.mark.slow
def test_training_resumes_after_sigkill():
    def run_training(*arguments):
        return subprocess.run([sys.executable, "-c", TRAINING_SCRIPT, *arguments], capture_output=True, text=True)

    assert run_training("5", "killed").returncode == -signal.SIGKILL
    assert run_training("0", "killed", "uninterrupted").stdout.split() == ["2", "6"]
    weights = [Path(name, "model/model.safetensors").read_bytes() for name in ("killed", "uninterrupted")]
    assert weights[0] == weights[1] and not list(Path("killed").glob(".*"))


def test_file_locked_by_other_program_loses_neither_saved_run_nor_new_results(monkeypatch):
    computed_items, original_rename = [], Path.rename

    @analysis(options=())
    def count_items(context):
        return Result(
            "Done.",
            {
                "table": pd.DataFrame(
                    {"value": context.runner.map_items([1], lambda _: computed_items.append(1) or 1, "")}
                )
            },
        )

    def deny_csv_rename(source, target):
        if source == Path("run/table.csv"):
            raise PermissionError(13, "The file is being used by another process", str(source))
        return original_rename(source, target)

    count_items(out="run")
    with monkeypatch.context() as patch, pytest.raises(CutawayError, match=r"table\.csv.*close that"):
        patch.setattr(Path, "rename", deny_csv_rename)
        count_items(out="run")
    assert cutaway.open_run("run").finding == "Done."
    count_items(out="run")
    assert len(computed_items) == 2


@given(
    st.lists(st.text(st.sampled_from("a1 \r\n\t\0\"',=\\\ufeff\x85\u2028\x1a#"), max_size=4), min_size=1, max_size=6)
)
@example(["\r", "", "\0", "a\r\nb", "\\x00", " "])
def test_arbitrary_text_round_trips(tmp_path_factory, texts):
    column = pd.Series([*texts, np.nan])
    tables = {"single": pd.DataFrame({"text": column}), "mixed": pd.DataFrame({"text": column, "value": 0.1})}
    directory = tmp_path_factory.mktemp("run")
    Result("Found.", tables, draw=lambda result: []).save(directory)
    for name, table in cutaway.open_run(directory).tables.items():
        pd.testing.assert_frame_equal(table, tables[name], check_exact=True)


def test_non_utf8_file_name_round_trips(cli):
    name = os.fsdecode(b"caf\xe9.txt")
    Path(name).write_text("\n".join(TEXTS))
    assert cli("heads", tiny.save_text_model("model", "gpt2"), "--data", name, "--out", "run")[0] == 0
    assert cutaway.open_run("run").run["options"]["data"] == name


@pytest.mark.parametrize(
    ("name", "corrupt_content"),
    [
        ("examples.npz", lambda content: content[:9]),
        ("examples.npz", lambda content: b""),
        ("first.csv", lambda content: content[:-2]),
        ("first.csv", lambda content: content.replace(b"value", b"renamed")),
        ("run.json", lambda content: content.replace(b'"notes"', b'"other"')),
    ],
)
def test_corrupt_run_raises_error_that_names_file_and_can_be_rerun(name, corrupt_content):
    echo_label(out="run")
    Path("run", name).write_bytes(corrupt_content(Path("run", name).read_bytes()))
    with pytest.raises(CutawayError, match=f"damaged: cannot read {name}"):
        cutaway.open_run("run")
    echo_label(out="run")
    assert cutaway.open_run("run").finding == "first"


@pytest.mark.parametrize("out", ["data/results", "data"])
def test_run_output_is_never_read_as_data(out):
    Path("data").mkdir()
    pd.DataFrame({"text": TEXTS}).to_csv("data/texts.csv", index=False)
    model = tiny.build_text_model("gpt2")
    first, second = (cutaway.lesion(model, "data", out=out).tables["deletions"] for _ in range(2))
    pd.testing.assert_frame_equal(first, second)


def test_text_list_is_not_stored_in_metadata_or_report():
    cutaway.knockout(tiny.build_text_model("gpt2"), ["a private sentence", "a private note"], heads=["0.0"], out="run")
    assert not any(b"private sentence" in content for content in read_files(Path("run")).values())
    assert cutaway.open_run("run").run["options"]["data"].startswith("<list of 2 items")


def test_mistyped_path_in_local_directory_is_not_sent_to_hub(monkeypatch):
    Path("client").mkdir()
    monkeypatch.setattr(
        "cutaway.data.sources.call_hub_dataset_loader", lambda *_: pytest.fail("call_hub_dataset_loader was called")
    )
    with pytest.raises(CutawayError, match=r"no file or directory client/notes\.$"):
        cutaway.heads(tiny.build_text_model("gpt2"), "client/notes")


@pytest.mark.parametrize("changed_file", ["image", "metric"])
def test_resume_state_is_discarded_when_referenced_file_changes(changed_file, monkeypatch):
    tiny_vision.build_vision_module("vit").save_pretrained("model")
    images = tiny_vision.make_red_patch_images(4)[0]
    for index in range(3):
        images[index].save(f"{index}.png")
    Path("paths.csv").write_text("path\n0.png\n1.png\n2.png")
    Path("metric.py").write_text("def score(logits, batch): return logits.flatten(1)[:, 0]")
    run_lesion = partial(
        cutaway.lesion, "model", "paths.csv", experiments=["delete"], metric="metric.py:score", batch_size=1
    )
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(runner.ResumeCheckpoint, "write_if_due", lambda checkpoint, state: 1 / (2 - len(state[0])))
        run_lesion(out="run")
    if changed_file == "image":
        images[3].save("0.png")
    else:
        Path("metric.py").write_text("def score(logits, batch): return logits.flatten(1)[:, 1]")
    pd.testing.assert_frame_equal(run_lesion(out="run").tables["deletions"], run_lesion().tables["deletions"])


def test_series_rejects_options_that_write_files():
    with pytest.raises(CutawayError, match="`remove` writes files for one checkpoint"):
        cutaway.lesion(["step1", "step2"], remove=1)
    with pytest.raises(CutawayError, match="`export` writes files for one checkpoint"):
        cutaway.Tracker(cutaway.registers, export=["original"])


@pytest.mark.parametrize("first_step", [0, 1])
def test_restarted_tracker_preserves_existing_series(first_step):
    model, start_tracker = (
        tiny.build_text_model("gpt2"),
        partial(cutaway.Tracker, cutaway.heads, data=TEXTS, out="live"),
    )
    tracker = start_tracker()
    for step in (first_step, 2):
        tracker(model, step)
    with pytest.raises(CutawayError, match=f"steps {first_step} to 2"):
        start_tracker()(model, first_step)
    start_tracker()(model, 3)
    assert cutaway.open_run("live").tables["checkpoints"].step.tolist() == [first_step, 2, 3]
    start_tracker(overwrite=True)(model, 0)
    assert cutaway.open_run("live").tables["checkpoints"].step.tolist() == [0]


def test_tracker_does_not_replace_non_series_run():
    echo_label(out="live")
    with pytest.raises(CutawayError, match="not a series"):
        cutaway.Tracker(cutaway.heads, data=TEXTS, out="live")(tiny.build_text_model("gpt2"), 0)


def test_generator_input_never_matches_saved_request():
    echo_label(iter(TEXTS[:2]), out="run")
    with pytest.raises(CutawayError, match="another request"):
        echo_label(iter(TEXTS[2:]), out="run")


def test_tracker_rejects_series_with_different_dataframe():
    model, frame = tiny.build_text_model("gpt2"), pd.DataFrame({"text": TEXTS})
    cutaway.Tracker(cutaway.heads, data=frame[:2], out="live")(model, 0)
    cutaway.Tracker(cutaway.heads, data=frame[:2], out="live")(model, 1)
    with pytest.raises(CutawayError, match="series with a different data"):
        cutaway.Tracker(cutaway.heads, data=frame[2:], out="live")(model, 2)


def test_tracker_resumed_at_diverged_step_warns_and_continues():
    module, diverged = tiny.build_text_module("gpt2"), tiny.build_text_module("gpt2")
    diverged.transformer.h[1].mlp.c_fc.weight.data[0, 0] = torch.nan
    start_tracker = partial(
        cutaway.Tracker, cutaway.registers, data=TEXTS, tokenizer=tiny.build_tokenizer("gpt2"), out="a"
    )
    start_tracker()(module, 0)
    tracker = start_tracker()
    with pytest.warns(UserWarning, match="Step 1 cannot be measured.*NaN"):
        tracker(diverged, 1)
    tracker(module, 2)
    assert cutaway.open_run("a").tables["checkpoints"].step.tolist() == [0, 1, 2]
