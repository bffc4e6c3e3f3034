"""Tests that require a real GPU: tensor cores, TF32, synchronization and out-of-memory errors."""

import warnings
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import tiny
import tiny_resnets
import tiny_vision
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

import cutaway
from cutaway.backends import memory, precision
from cutaway.hooks.fusion import ConvBatchNormFusion
from cutaway.probes.predictions import LazyLogits

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
PACKAGE_DIRECTORY = str(Path(cutaway.__file__).parent)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_out_dtype", [True, False])
def test_half_precision_logits_match_float64_loss_and_kl_divergence(dtype, has_out_dtype, monkeypatch):
    if not has_out_dtype:
        monkeypatch.setattr(precision, "_select_half_matmul", lambda *_: precision.matmul_with_error_compensation)
    torch.manual_seed(0)
    layer = nn.Linear(2048, 128256, device="cuda", dtype=dtype).requires_grad_(False)
    baseline = (8 * torch.randn(256, 2048, device="cuda")).to(dtype)
    edited = (baseline + 0.3 * torch.randn_like(baseline)).to(dtype)
    targets = torch.randint(128256, (256,), device="cuda")
    reference, summary = (
        LazyLogits(baseline, layer).summarize_logits(True),
        LazyLogits(edited, layer).summarize_logits(),
    )
    baseline_log_probs, edited_log_probs = (
        F.linear(rows.double(), layer.weight.double(), layer.bias.double()).log_softmax(1)
        for rows in (baseline, edited)
    )
    divergence = (baseline_log_probs.exp() * (baseline_log_probs - edited_log_probs)).sum(1)
    torch.testing.assert_close(
        summary.compute_losses(targets), F.nll_loss(edited_log_probs, targets, reduction="none"), atol=3e-4, rtol=0
    )
    torch.testing.assert_close(summary.compute_kl_divergence(reference), divergence, atol=1e-3, rtol=0)
    assert summary.compute_kl_divergence(reference).mean().item() == pytest.approx(divergence.mean().item(), rel=3e-3)
    assert torch.equal(summary.top_class, edited_log_probs.argmax(1))


def test_tf32_is_disabled_during_forward_and_restored_afterwards():
    torch.manual_seed(0)
    module, pixels = torchvision.models.resnet50().eval(), torch.randn(2, 3, 224, 224)
    expected = module(pixels).detach()
    torch.set_float32_matmul_precision("high")
    try:
        model = cutaway.load(module, device="cuda")
        errors = [
            ((logits.cpu() - expected).norm() / expected.norm()).item()
            for logits in (model(pixels), model.module(pixels.cuda()))
        ]
        assert errors[0] < 1e-5 < errors[1]
        assert len(ConvBatchNormFusion(model).fused_forwards) == 2 * 53
        assert cutaway.diff(module, model, count=2).tables["sites"].relative_error.max() < 1e-4
        assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("name", "family", "options"),
    [
        ("heads", "bert", {}),
        ("heads", "vit", {}),
        ("knockout", "gpt2", {"ablation": "mean"}),
        ("lesion", "llama", {}),
        ("lesion", "resnet", {}),
        ("registers", "gpt2", {}),
        ("registers", "vit", {"cure": False, "probes": False}),
    ],
)
def test_synchronization_count_is_independent_of_batch_count(name, family, options):
    if family in tiny.TEXT_CONFIGS:
        model = cutaway.load(tiny.build_text_module(family), tokenizer=tiny.get_family_tokenizer(family), device="cuda")
        data = [f"the flour and the water {index}" for index in range(8)]
    else:
        module = tiny_vision.build_planted_module() if family == "vit" else tiny_resnets.build_resnet_module("timm")
        model = cutaway.load(module, transform=tiny_vision.preprocess_image, device="cuda")
        data = tiny_vision.make_red_patch_images(8)[0]

    def count_synchronizations(batch_size):
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                getattr(cutaway, name)(model, data, batch_size=batch_size, **options)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return Counter(
            (warning.filename, warning.lineno) for warning in caught_warnings if "synchroniz" in str(warning.message)
        )

    single_batch_counts, multi_batch_counts = count_synchronizations(8), count_synchronizations(2)
    # runner.py copies the totals after the last batch. The other two files only forward transformers' mask check.
    exempt_files = ("runner.py", "interceptor.py", "kernels.py")
    assert single_batch_counts
    assert [
        location
        for location in multi_batch_counts - single_batch_counts
        if location[0].startswith(PACKAGE_DIRECTORY) and not location[0].endswith(exempt_files)
    ] == []


def test_out_of_memory_error_halves_batch_and_preserves_tables(monkeypatch):
    torch.manual_seed(0)
    module = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2)).eval()
    model, ids = (
        cutaway.load(module, tokenizer=tiny.build_tokenizer("gpt2"), device="cuda"),
        torch.randint(400, (64, 256)),
    )
    expected = cutaway.knockout(model, ids).tables["knockouts"]
    monkeypatch.setattr(memory, "get_free_memory", lambda device: 1 << 50)  # disables the memory estimate
    torch.cuda.empty_cache()
    error_count = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 3e8) / torch.cuda.mem_get_info()[1])
    try:
        actual = cutaway.knockout(model, ids).tables["knockouts"]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > error_count
    pd.testing.assert_frame_equal(actual.drop(columns="change_q"), expected.drop(columns="change_q"), atol=3e-4)


def test_cached_allocator_blocks_count_as_free_memory():
    device = torch.device("cuda")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2e9) / torch.cuda.mem_get_info()[1])
    try:
        initial_free_bytes = memory.get_free_memory(device)
        block = torch.empty(1 << 30, dtype=torch.uint8, device=device)
        assert memory.get_free_memory(device) == initial_free_bytes - (1 << 30)
        del block
        assert memory.get_free_memory(device) == initial_free_bytes
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("device_option", [[], ["--device", "auto"], ["--dtype", "bfloat16"]])
def test_cli_uses_cuda_by_default(device_option, cli, tmp_path):
    directory = tiny.save_text_model(tmp_path / "model", "llama")
    assert cli("lesion", directory, "--count", 4, "--out", tmp_path / "run", *device_option)[0] == 0
    actual, expected = cutaway.open_run(tmp_path / "run"), cutaway.lesion(directory, count=4, device="cpu")
    assert actual.run["model"]["device"] == "cuda:0"
    tolerance = 0.05 if "bfloat16" in device_option else 1e-4
    assert actual.tables["deletions"].kl.tolist() == pytest.approx(
        expected.tables["deletions"].kl.tolist(), abs=tolerance
    )
