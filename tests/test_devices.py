"""Runs the GPU code path on the fake device, in a subprocess that executes this file as a script."""

import json
import subprocess
import sys

import pytest

TEXTS = ["the flour and the water and the salt", "a b a c b", "the harbour at seven and the last", "c d d c d e"]
ANALYSIS_OPTIONS = {
    "heads": {},
    "knockout": {"ablation": "mean", "heads": ["0.1", "1.1"]},
    "lesion": {"experiments": ["delete"]},
    "stream": {"draws": 2},
    # If `top` covers all inputs, all channels of a 1 x 1 layer tie, and rounding selects those that `region` measures.
    "features": {"top": 2},
    "registers": {},
    "diff": {"dtype_b": "bfloat16", "damage": ["noise"]},
    "landscape": {"grid": 3},
}
CASES = [(name, family) for name in ANALYSIS_OPTIONS for family in ("gpt2", "vit")]
CASES += [(name, "bert") for name in ("heads", "knockout", "lesion")]
PAIRS = {
    "clean": ["a b a", "c d c", "b c b", "d a d"] * 2,
    "corrupted": ["a b c", "c d a", "b c d", "d a b"] * 2,
    "answer": list("bdca") * 2,
}
LABELED_OPTIONS = {
    "patch_activations": {"data": PAIRS, "components": ["residual", "head"]},
    "find_circuit": {"data": PAIRS, "methods": ["eap-ig"], "steps": 2, "draws": 2, "faithfulness": 0.5},
    "attribute_logits": {"data": PAIRS},
    "probe_layers": {"data": {"text": TEXTS, "label": [0, 1, 1, 0]}, "folds": 2, "random_model": False},
}
ANALYSIS_OPTIONS |= LABELED_OPTIONS
CASES += [(name, "gpt2") for name in LABELED_OPTIONS]
CASES += [("lesion", "resnet"), ("features", "resnet")]


@pytest.fixture(scope="module")
def case_results(require_python_backend):
    process = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


@pytest.mark.parametrize(("name", "family"), CASES)
def test_fake_device_tables_match_cpu(case_results, name, family):
    assert case_results[f"{name} {family}"]["difference"] is None


@pytest.mark.parametrize(("name", "family"), CASES)
def test_fake_device_tables_match_cpu_without_float64(case_results, name, family):
    assert case_results[f"{name} {family}"]["float32_difference"] is None


def test_bfloat16_unembedding_uses_bfloat16_matmul_with_float32_accuracy(case_results):
    assert case_results["unembedding"]["dtypes"] == ["torch.bfloat16"]
    assert case_results["unembedding"]["kl"][0] == pytest.approx(
        case_results["unembedding"]["kl"][1], rel=2e-3, abs=1e-5
    )


@pytest.mark.parametrize(("name", "family"), CASES)
def test_host_sync_count_does_not_grow_with_batch_count(case_results, name, family):
    assert case_results[f"{name} {family}"]["per_batch_syncs"] == []


def run_case(name, family):
    import fake_device
    import pandas as pd
    import tiny
    import tiny_resnets
    import tiny_vision
    import torch

    import cutaway
    from cutaway.backends.precision import get_accumulator_dtype

    def run_analysis(device, batch_size):
        if family in ("gpt2", "bert"):
            module, options = tiny.build_text_module(family), {"tokenizer": tiny.get_family_tokenizer(family)}
        else:
            module = tiny_vision.build_planted_module() if family == "vit" else tiny_resnets.build_resnet_module("timm")
            options = {"transform": tiny_vision.preprocess_image}
        module.to(device)
        getattr(module, "tie_weights", lambda: None)()  # unlike on a GPU, moving to the fake device unties weights
        model = cutaway.load(module, **options)
        data = TEXTS if model.text else tiny_vision.make_red_patch_images(4)[0]
        fake_device.host_sync_counts.clear()
        tables = getattr(cutaway, name)(model, batch_size=batch_size, **{"data": data} | ANALYSIS_OPTIONS[name]).tables
        return tables, fake_device.host_sync_counts.copy()

    def find_difference(actual):
        try:
            # Rounding breaks the ties in `shown`, and the bfloat16 errors that diff measures are rounding errors.
            for table_name in {"damage", "weights"} if name == "diff" else expected.keys() - {"shown"}:
                pd.testing.assert_frame_equal(actual[table_name], expected[table_name], atol=1e-3, rtol=1e-3)
        except AssertionError as error:
            return f"{table_name}: {error}"

    expected, _ = run_analysis("cpu", 4)
    actual, one_batch_syncs = run_analysis("fake", 4)
    _, two_batch_syncs = run_analysis("fake", 2)
    # The runner copies its totals to the host at the end, and transformers reads the mask in every forward pass.
    per_batch_syncs = [
        line
        for line in two_batch_syncs - one_batch_syncs
        if not line.startswith(("runtime/runner", "models/adapters/transformers_adapter"))
    ]
    fake_device.unsupported_dtypes.add(torch.float64)
    get_accumulator_dtype.cache_clear()
    float32_difference = find_difference(run_analysis("fake", 4)[0])
    fake_device.unsupported_dtypes.clear()
    get_accumulator_dtype.cache_clear()
    return {
        "difference": find_difference(actual),
        "float32_difference": float32_difference,
        "per_batch_syncs": per_batch_syncs,
    }


def run_half_precision_case():
    import fake_device
    import tiny

    import cutaway

    divergences = []
    for device in ("cpu", "fake"):
        module = tiny.build_text_module("llama", attn_implementation="eager").bfloat16().to(device)
        model = cutaway.load(module, tokenizer=tiny.build_tokenizer("llama"))
        divergences.append(cutaway.lesion(model, TEXTS, experiments=["delete"]).tables["deletions"].kl.tolist())
    dtypes = {str(dtype) for dtype, shape in fake_device.matmul_counts if tiny.VOCABULARY_SIZE in shape}
    return {"dtypes": sorted(dtypes), "kl": divergences}


if __name__ == "__main__":
    results = {"unembedding": run_half_precision_case()}
    print(json.dumps(results | {f"{name} {family}": run_case(name, family) for name, family in CASES}))
