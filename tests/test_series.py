import gc

import pandas as pd
import pytest
import tiny
import torch
import transformers

import cutaway
from cutaway.runtime import context
from cutaway.runtime.series import parse_steps_from_names


def train_model(output_directory, *callbacks, resume=None):
    rows = [{"input_ids": [5 + row, 9, 5 + row, 9, 7], "labels": [5 + row, 9, 5 + row, 9, 7]} for row in range(8)]
    arguments = transformers.TrainingArguments(
        output_directory,
        max_steps=12,
        save_steps=4,
        learning_rate=0.02,
        per_device_train_batch_size=4,
        use_cpu=True,
        disable_tqdm=True,
    )
    module = tiny.build_text_module("gpt2")
    trainer = transformers.Trainer(
        module, arguments, train_dataset=rows, processing_class=tiny.build_tokenizer("gpt2"), callbacks=list(callbacks)
    )
    trainer.train(resume_from_checkpoint=resume)
    return module


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("trained")
    return output_directory, train_model(output_directory)


def test_trainer_output_directory_gives_one_report_in_step_order(training_run, cli, open_report, tmp_path):
    output_directory, _ = training_run
    status, output, _ = cli("heads", output_directory, "--count", 4, "--out", tmp_path)
    assert status == 0 and output.startswith("Over 3 checkpoints, steps 4 to 12")
    result = cutaway.open_run(tmp_path)
    table = result.tables["heads"]
    assert table.step.unique().tolist() == [4, 8, 12]
    expected = cutaway.heads(output_directory / "checkpoint-8", count=4).tables["heads"]
    pd.testing.assert_frame_equal(table[table.step == 8].iloc[:, 2:].reset_index(drop=True), expected)
    assert result.figures["local score"].data[1].y[1] == expected.query("pattern == 'local'").score.max()
    assert open_report(result).locator(".js-plotly-plot").count() == 12  # a causal model has no `next` pattern


def test_series_keeps_one_model_in_memory(training_run, monkeypatch):
    original_load, live_model_counts = context.load, []

    def count_models_and_load(*args, **options):
        live_model_counts.append(
            sum(type(instance) is cutaway.Model and "checkpoint-" in instance.name for instance in gc.get_objects())
        )
        return original_load(*args, **options)

    gc.collect()
    monkeypatch.setattr(context, "load", count_models_and_load)
    result = cutaway.lesion(sorted(training_run[0].glob("checkpoint-*")), count=2)
    assert live_model_counts == [0, 0, 0]
    baseline = result.tables["trends"].query("measure == 'intact loss'")
    assert baseline.value.tolist() == result.tables["deletions"].query("block == -1").loss.tolist()


def test_registers_supports_checkpoint_series(training_run):
    result = cutaway.registers(training_run[0], count=2)
    assert result.figures["largest norm / median by layer"].data[0].z.shape == (3, 3)


def test_tracker_callback_matches_checkpoint_series_and_preserves_weights(training_run, tmp_path):
    output_directory, untracked_module = training_run
    tracker = cutaway.Tracker(cutaway.heads, every=4, count=4, out=tmp_path / "run")
    tracked_module = train_model(tmp_path / "model", tracker.callback())
    torch.testing.assert_close(tracked_module.state_dict(), untracked_module.state_dict(), atol=0, rtol=0)
    table = tracker.result.tables["heads"]
    rows_after_step_0 = table[table.step > 0].reset_index(drop=True)
    pd.testing.assert_series_equal(
        rows_after_step_0.score, cutaway.heads(output_directory, count=4).tables["heads"].score, atol=1e-5
    )

    resumed_tracker = cutaway.Tracker(cutaway.heads, every=4, count=4, out=tmp_path / "run")
    train_model(tmp_path / "model", resumed_tracker.callback(), resume=str(tmp_path / "model" / "checkpoint-8"))
    pd.testing.assert_frame_equal(cutaway.open_run(tmp_path / "run").tables["heads"], table, atol=1e-5)


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (["run2/checkpoint-1000", "run2/checkpoint-200"], [1000, 200]),
        (["epoch=1-step=40.ckpt", "epoch=0-step=20.ckpt"], [40, 20]),
        (["gpt2/model_10.pt", "gpt2/model_9.pt"], [10, 9]),
        (["org/model-70m@step512", "org/model-70m@step64"], [512, 64]),
        (["step500", "step1k"], [500, 1000]),
        (["before", "after"], None),
        (["org/pythia-70m", "org/pythia-160m"], None),
        (["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"], None),
        (["org/vit-base-patch16-224", "org/vit-base-patch32-384"], None),
        (["bert-seed_0", "bert-seed_1"], None),
        (["resnet18/30.pt", "resnet18/10.pt"], [30, 10]),
    ],
)
def test_steps_are_parsed_from_checkpoint_names(names, steps):
    assert parse_steps_from_names(names) == steps


@pytest.mark.parametrize(
    "names", [["checkpoint-10", "checkpoint-5", "final"], ["step=5.ckpt", "step=5-v1.ckpt", "step=9.ckpt"]]
)
def test_checkpoint_with_ambiguous_step_is_rejected(names):
    with pytest.raises(cutaway.CutawayError, match="Cannot tell at which step"):
        parse_steps_from_names(names)


def test_tracker_rejects_different_request_and_keeps_existing_steps(tmp_path):
    model = tiny.build_text_model("bert")
    cutaway.Tracker(cutaway.heads, count=2, out=tmp_path)(model, 1)
    cutaway.Tracker(cutaway.heads, count=2, batch_size=1, out=tmp_path)(model, 2)
    with pytest.raises(cutaway.CutawayError, match="a different count"):
        cutaway.Tracker(cutaway.heads, count=3, out=tmp_path)(model, 3)
    assert cutaway.open_run(tmp_path).tables["checkpoints"].step.tolist() == [1, 2]
