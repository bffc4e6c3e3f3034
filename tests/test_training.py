"""Tests the training loop and the invariants of every command that trains or simulates."""

import copy
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import torch

import cutaway
from cutaway.training import loop
from cutaway.training.loop import compute_lr_factor, fork_seeded_rng, train_model

pytestmark = pytest.mark.slow

LEGO_OPTIONS = {"variables": 3, "width": 64, "heads": 4, "depth": 2, "test_count": 20, "batch_size": 4}
GPT_OPTIONS = {"width": 8, "depth": 1, "heads": 1, "context": 8, "length": 4, "batch_size": 256}
OPTIONS_BY_COMMAND = {
    "gpt": {"mixers": ["mean", "attention"], "steps": 3, "budget": 0, **GPT_OPTIONS},
    "depth": {"depths": [8, 10], "steps": 3, "width": 2, "init_depth": 8, "count": 40},
    "lego": {"arms": ["random", "plant"], "seeds": [0], "steps": 3, "save_models": True, **LEGO_OPTIONS},
    "toy": {"name": "sgd", "dimension": 20, "steps": 5, "paths": 50},
    "shatter": {"depths": [1, 3], "width": 8, "points": 16, "draws": 3},
}


def train_small_network(checkpoint=None, interrupt_step=None):
    with fork_seeded_rng(0):
        net = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
        )
    executed_steps = []

    def compute_loss(step):
        if step == interrupt_step:
            raise KeyboardInterrupt
        executed_steps.append(step)
        x = torch.randn(16, 4)
        return (net(x) - x[:, :1]).square().mean()

    history = train_model(
        net,
        torch.optim.AdamW(net.parameters(), 0.05),
        compute_loss,
        steps=25,
        evaluate=lambda step: [{"output": net(torch.randn(2, 4)).sum().item()}],
        eval_interval=10,
        checkpoint=checkpoint,
        checkpoint_seconds=0,
    )
    return net, history, executed_steps


def test_resumed_training_matches_uninterrupted_training(tmp_path):
    rng_state = torch.get_rng_state()
    net, history, _ = train_small_network()
    with pytest.raises(KeyboardInterrupt):
        train_small_network(tmp_path / "run.pt", interrupt_step=13)
    resumed_net, resumed_history, executed_steps = train_small_network(tmp_path / "run.pt")
    assert executed_steps == list(range(13, 25))
    assert (resumed_history.losses, resumed_history.rows) == (history.losses, history.rows)
    torch.testing.assert_close(resumed_net.state_dict(), net.state_dict(), rtol=0, atol=0)
    assert [row["step"] for row in history.rows] == [0, 10, 20, 25]
    assert sum(history.losses[-5:]) < sum(history.losses[:5]) / 2
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_training_loop_matches_reference_inside_outer_autocast():
    with fork_seeded_rng(0):
        net, x = torch.nn.Linear(4, 1), torch.randn(8, 4)
    reference_net, expected = copy.deepcopy(net), []
    optimizer = torch.optim.SGD(reference_net.parameters())
    for step in range(45):
        optimizer.param_groups[0]["lr"] = 0.1 * compute_lr_factor((step + 1) / 45)
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = reference_net(x).float().square().mean()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    with torch.autocast("cpu", enabled=False):
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        history = train_model(net, optimizer, lambda _: net(x).float().square().mean(), steps=45, dtype=torch.bfloat16)
    assert history.losses == expected


def assert_same_tables(actual, expected, **tolerance):
    assert list(actual.tables) == list(expected.tables)
    for name, table in expected.tables.items():
        tables_without_timing = (rows.drop(columns="seconds", errors="ignore") for rows in (actual.tables[name], table))
        pd.testing.assert_frame_equal(*tables_without_timing, **tolerance)


@pytest.fixture(scope="module")
def baseline_results():
    return {name: getattr(cutaway, name)(**options) for name, options in OPTIONS_BY_COMMAND.items()}


@pytest.mark.parametrize("name", OPTIONS_BY_COMMAND)
def test_tables_are_independent_of_caller_modes_and_global_rng_is_unchanged(baseline_results, name):
    with fork_seeded_rng(5), torch.inference_mode(), torch.autocast("cpu"):
        rng_state = torch.get_rng_state()
        result = getattr(cutaway, name)(**OPTIONS_BY_COMMAND[name])
        assert torch.equal(torch.get_rng_state(), rng_state)
    assert_same_tables(result, baseline_results[name], check_exact=True)


@pytest.mark.parametrize(("name", "total_steps"), [("gpt", 6), ("depth", 18), ("lego", 6)])
def test_keyboard_interrupt_repeats_one_step_and_preserves_tables(
    baseline_results, name, total_steps, tmp_path, monkeypatch
):
    progress_values = []

    def compute_lr_factor_or_interrupt(progress):
        progress_values.append(progress)
        if len(progress_values) == 5:  # in the middle of the second arm
            raise KeyboardInterrupt
        return compute_lr_factor(progress)

    monkeypatch.setattr(loop, "compute_lr_factor", compute_lr_factor_or_interrupt)
    monkeypatch.setitem(train_model.__kwdefaults__, "checkpoint_seconds", 0)
    with pytest.raises(KeyboardInterrupt):
        getattr(cutaway, name)(**OPTIONS_BY_COMMAND[name], out=tmp_path)
    resumed = getattr(cutaway, name)(**OPTIONS_BY_COMMAND[name], out=tmp_path)
    assert len(progress_values) == total_steps + 1
    assert_same_tables(resumed, baseline_results[name], check_exact=True)


@pytest.fixture(scope="module")
def two_processes_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("torchrun")
    torchrun_arguments = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    completed_process = subprocess.run(
        [sys.executable, *torchrun_arguments, __file__, output_directory], capture_output=True, text=True, timeout=600
    )
    assert completed_process.returncode == 0, completed_process.stderr
    return output_directory


@pytest.mark.parametrize("name", OPTIONS_BY_COMMAND)
def test_two_processes_match_single_process_tables_and_files(baseline_results, two_processes_directory, name):
    distributed_result = cutaway.open_run(two_processes_directory / name)
    assert_same_tables(
        distributed_result, baseline_results[name], atol=0.03
    )  # bfloat16 rounding depends on the thread count
    assert list(distributed_result.files) == list(baseline_results[name].files)
    assert len(distributed_result.run["inputs_per_process"]) == 2


@pytest.fixture(scope="module")
def device_runs_directory(require_python_backend, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("devices")
    completed_process = subprocess.run(
        [sys.executable, __file__, output_directory, "fake"], capture_output=True, text=True
    )
    assert completed_process.returncode == 0, completed_process.stderr
    return output_directory


@pytest.mark.parametrize("name", OPTIONS_BY_COMMAND)
def test_fake_device_tables_match_cpu(device_runs_directory, name):
    actual, expected = (cutaway.open_run(device_runs_directory / device / name) for device in ("fake", "cpu"))
    assert_same_tables(actual, expected, atol=1e-3, rtol=1e-2)


def run_on_two_processes(output_directory):
    with cutaway.across_processes():
        for name, options in OPTIONS_BY_COMMAND.items():
            getattr(cutaway, name)(**options, out=Path(output_directory, name))


def run_on_two_devices(output_directory):
    import fake_device  # noqa: F401

    def disable_fused_kernels(function):
        return lambda *args, fused=None, foreach=None, **kwargs: function(*args, **kwargs)

    # The fake device supports neither fused kernels nor bfloat16.
    torch.optim.SGD, torch.optim.AdamW = (
        disable_fused_kernels(torch.optim.SGD),
        disable_fused_kernels(torch.optim.AdamW),
    )
    torch.nn.utils.clip_grad_norm_ = disable_fused_kernels(torch.nn.utils.clip_grad_norm_)
    torch.cpu._is_avx512_bf16_supported = lambda: False
    for device, (name, options) in product(("fake", "cpu"), OPTIONS_BY_COMMAND.items()):
        result = getattr(cutaway, name)(**options, device=device)
        replace(result, files={}).save(
            Path(output_directory, device, name)
        )  # safetensors cannot serialize fake tensors


if __name__ == "__main__":
    (run_on_two_devices if sys.argv[2:] else run_on_two_processes)(sys.argv[1])
