"""Device-dependent decisions: TF32 settings, free memory, batch sizes, half-precision products and decoding."""

import subprocess
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import tiny_vision
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import cutaway
from cutaway.backends import memory
from cutaway.backends.devices import BACKENDS, GPU_BACKEND
from cutaway.data.images import read_images
from cutaway.probes.predictions import LazyLogits

TF32_SCRIPT = """
import torch
from cutaway.backends.precision import disable_tf32

backends = torch.backends
GETTERS = ["torch.get_float32_matmul_precision()", "backends.cuda.matmul.allow_tf32", "backends.cudnn.allow_tf32"]
OPERATIONS = ["cuda.matmul", "cudnn.conv", "mkldnn.matmul"] if hasattr(backends, "fp32_precision") else []

def read_setting(expression):
    try:
        return eval(expression)
    except RuntimeError:  # torch raises if its two interfaces disagree
        return None

def read_settings():
    return [read_setting(getter) for getter in GETTERS + [f"backends.{name}.fp32_precision" for name in OPERATIONS]]

statements = ["", "backends.cuda.matmul.allow_tf32 = True", "torch.set_float32_matmul_precision('medium')"]
if OPERATIONS:
    statements += ["torch.set_float32_matmul_precision('highest'); backends.cuda.matmul.fp32_precision = 'tf32'"]
    statements += ["backends.cudnn.conv.fp32_precision = 'ieee'", "backends.fp32_precision = 'tf32'"]
for index, statement in enumerate(statements):
    exec(statement)
    before = read_settings()
    try:
        with disable_tf32():
            inside = read_settings()
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        pass
    assert index > 2 or inside[:3] == ["highest", False, False], (statement, inside)
    assert set(inside[3:]) <= {"ieee", "none"}, (statement, inside)
    assert read_settings() == before, (statement, before, read_settings())
"""


def test_disable_tf32_restores_settings_made_through_either_api():
    process = subprocess.run([sys.executable, "-c", TF32_SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_tf32_is_disabled_in_forward_backward_and_metrics():
    model, settings = tiny.build_text_model("gpt2"), []

    def read_settings(*_):
        settings.append((torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32))

    torch.set_float32_matmul_precision("high")
    try:
        with model.hooks({"blocks.0.hook_mlp_out": read_settings}), model.record("*resid_pre", grad=True) as cache:
            logits = model(model.example)
        logits.register_hook(read_settings)
        cache.gradients(logits.sum())
        cutaway.knockout(model, count=1, heads=["0.0"], metric=lambda logits, _: read_settings() or logits[:, 0, 0])
        read_settings()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert len(settings) > 3 and set(settings[:-1]) == {(False, False)} and settings[-1] == (True, True)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": 900, "memory.current": 500, "memory.stat": "anon 400\ninactive_file 100"}, 500),
        ("0::/", {"memory.max": "max", "memory.current": 500, "memory.stat": ""}, 10**6),
        (  # a scheduler limits the job, and the process runs in a child cgroup
            "0::/job/step",
            {"job/memory.max": 700, "job/memory.current": 500, "job/memory.stat": "", "job/step/memory.max": "max"},
            200,
        ),
        (  # cgroup v1 in a container, whose cgroup is mounted as the root
            "3:cpu:/docker/a\n4:memory:/docker/a",
            {
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 800,
                "memory/memory.stat": "total_inactive_file 50\ntotal_active_file 20",
            },
            170,
        ),
    ],
)
def test_free_host_memory_respects_cgroup_limits(membership, files, expected, tmp_path, monkeypatch):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n" if content else "")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**6))
    assert memory.get_free_memory(torch.device("cpu")) == expected


@pytest.mark.parametrize(("fraction", "expected"), [(1.0, 100 + 500 - 200), (0.25, 250 - 200)])
def test_free_cuda_memory_counts_cached_blocks_and_process_limit(fraction, expected, monkeypatch):
    return_values = {"mem_get_info": (100, 1000), "memory_reserved": 500, "memory_allocated": 200}
    for name, value in (return_values | {"get_per_process_memory_fraction": fraction}).items():
        monkeypatch.setattr(torch.cuda, name, lambda index, value=value: value, raising=False)
    assert memory.get_free_memory(torch.device("cuda:0")) == expected


@given(st.integers(1, 40), st.integers(1, 50), st.integers(1, 50))
def test_map_chunks_covers_each_index_once_with_logarithmic_retry_count(count, capacity, max_size):
    budget, failures = memory.MemoryBudget(torch.device("cpu")), []
    budget.max_bytes = 10 * capacity

    def list_indices(chunk):
        if len(chunk) > max_size:
            failures.append(chunk)
            raise RuntimeError("MPS backend out of memory")
        return list(chunk)

    chunks = list(budget.map_chunks_within_budget(list_indices, range(count), 10))
    assert [index for chunk in chunks for index in chunk] == list(range(count))
    assert max(map(len, chunks)) <= capacity and len(failures) < count.bit_length()


def test_map_chunks_does_not_retry_non_memory_errors():
    chunks = []
    with pytest.raises(RuntimeError, match="size of tensor"):
        budget = memory.MemoryBudget(torch.device("cpu"))
        list(
            budget.map_chunks_within_budget(
                lambda chunk: chunks.append(chunk) or torch.ones(2) + torch.ones(3), range(8), 1
            )
        )
    assert chunks == [range(8)]


def test_accelerator_uses_larger_image_batches_and_parallel_decoding(monkeypatch):
    monkeypatch.setattr("cutaway.backends.prefetch.choose_worker_thread_count", lambda: 4)
    barrier, thread_count = threading.Barrier(4, timeout=30), torch.get_num_threads()
    images = read_images(
        tiny_vision.make_red_patch_images(8)[0], lambda image: tiny_vision.preprocess_image(image).repeat(1, 7, 7)
    )
    expected = torch.cat([batch.inputs["pixel_values"] for batch in images.iter_batches(images.make_batch_indices())])
    assert len(images.make_batch_indices()) > 1
    images.device, transform = torch.device("xpu"), images.transform
    images.transform = lambda image: (barrier.wait(), transform(image))[1]  # times out unless 4 threads decode at once
    (batch,) = images.iter_batches(images.make_batch_indices())
    assert torch.equal(batch.inputs["pixel_values"], expected) and torch.get_num_threads() == thread_count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gpu_logit_reduction_matches_float64_reference(dtype, monkeypatch):
    monkeypatch.setitem(BACKENDS, "cpu", replace(GPU_BACKEND, logits_per_tile=1))
    torch.manual_seed(0)
    layer = nn.Linear(32, 1000, dtype=dtype).requires_grad_(False)
    layer.bias[256:512] = -torch.inf  # a whole tile
    baseline = (5 * torch.randn(20, 32)).to(dtype)
    variants, targets = (baseline + 0.5 * torch.randn(3, 20, 32)).to(dtype), torch.randint(256, (20,))
    reference, summary = (
        LazyLogits(baseline, layer).summarize_logits(True),
        LazyLogits(variants, layer).summarize_logits(),
    )
    baseline_log_probs, variant_log_probs = (
        F.linear(rows.double(), layer.weight.double(), layer.bias.double()).log_softmax(-1)
        for rows in (baseline, variants)
    )
    expected_kl = (baseline_log_probs.exp() * (baseline_log_probs - variant_log_probs)).nansum(-1)
    torch.testing.assert_close(
        summary.compute_losses(targets), -variant_log_probs[:, range(20), targets], atol=2e-4, rtol=0
    )
    torch.testing.assert_close(summary.compute_kl_divergence(reference), expected_kl, atol=1e-3, rtol=0)
    assert torch.equal(summary.top_class, variant_log_probs.argmax(-1))
