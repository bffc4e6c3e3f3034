import copy

import pytest

import cutaway

GPT2 = "openai-community/gpt2"


@pytest.fixture(scope="module")
def model():
    return cutaway.load(GPT2, device="cpu")


def test_all_hook_points_match_transformer_lens(model, boot_bridge):
    ids = model.tokenizer("The cat sat on the mat, and the cat slept.", return_tensors="pt").input_ids
    with model.record("*") as actual:
        model(ids)
    _, expected = boot_bridge(GPT2, device="cpu").run_with_cache(ids)
    assert len(actual) == 1 + 12 * 13
    for name, value in actual.items():
        unmasked = value > -1e30
        assert (value - expected[name])[unmasked].abs().max() <= 1e-4 * value[unmasked].abs().max(), name


def test_diff_detects_transposed_and_scaled_weights_and_no_difference_in_copy(model):
    edited_module = copy.deepcopy(model.module)
    assert cutaway.diff(model, edited_module, count=2).finding.startswith("No difference was found")
    edited_module.transformer.h[9].mlp.c_proj.weight.data *= 1.01
    assert cutaway.diff(model, edited_module, count=2).finding.startswith(
        "The models first diverge at layer 9, in its MLP"
    )
    weight = edited_module.transformer.h[5].attn.c_proj.weight
    weight.data = weight.data.T.contiguous()
    finding = cutaway.diff(model, edited_module, count=2).finding
    assert finding.startswith("The models first diverge at layer 5, in its attention")
    assert "h.5.attn.c_proj.weight (transposed), h.9.mlp.c_proj.weight (scaled by 1.01)" in finding
