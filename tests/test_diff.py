import copy

import numpy as np
import pytest
import timm
import tiny
import torch
import torch.nn.functional as F

import cutaway

TEXTS = ["the flour and the water and the salt", "a b a c b", "the harbour at seven and the last of the islands"]


def build_model_pair(family="gpt2"):
    model_a = tiny.build_text_model(family)
    return model_a, copy.deepcopy(model_a.module)


def test_identical_models_have_no_difference():
    result = cutaway.diff(*build_model_pair(), TEXTS)
    assert result.finding.splitlines()[0] == "No difference was found: activations are equal at every hook point."
    assert result.tables["layers"][["layer", "relative_error", "cosine"]].to_numpy().tolist() == [
        [i, 0, 1] for i in range(3)
    ]
    assert not result.tables["heads"].changed.any()


@pytest.mark.parametrize(
    ("name", "perturb_weight", "location", "difference"),
    [
        ("h.1.attn.c_proj.weight", torch.t, "layer 1, in its attention", "transposed"),
        ("h.2.mlp.c_fc.weight", lambda weight: 1.001 * weight, "layer 2, in its MLP", "scaled by 1.001"),
        ("wpe.weight", lambda weight: weight.roll(1, 0), "the embedding", "changed"),
        ("ln_f.weight", lambda weight: 2 * weight, "the output, after the last block", "scaled by 2"),
        ("h.1.mlp.c_fc.bias", lambda bias: bias / 0, "layer 1, in its MLP", "not finite in B"),
    ],
)
def test_first_divergence_and_changed_weight_are_reported(name, perturb_weight, location, difference):
    model_a, model_b = build_model_pair()
    weight = model_b.transformer.get_parameter(name)
    weight.data = perturb_weight(weight.data).contiguous()
    result = cutaway.diff(model_a, model_b, TEXTS)
    lines = result.finding.splitlines()
    if difference == "not finite in B":
        assert "outputs NaN" in lines.pop(0)
    assert lines[0].startswith(f"The models first diverge at {location}")
    assert result.tables["weights"].query("difference != 'none'")[["tensor", "difference"]].to_numpy().tolist() == [
        [name, difference]
    ]


def test_errors_and_head_changes_match_reference_implementation(open_report):
    model_a, model_b = tiny.build_text_model("bert"), tiny.build_text_model("bert", seed=1)
    result, streams = cutaway.diff(model_a, model_b, TEXTS, batch_size=3, damage=["noise"]), []
    for model in (model_a, model_b):
        outputs = [
            model.module(**model.tokenizer(text, return_tensors="pt"), output_hidden_states=True) for text in TEXTS
        ]
        streams.append(torch.cat([torch.cat(output.hidden_states[1:]) for output in outputs], 1).detach())
    a, b = streams
    np.testing.assert_allclose(
        result.tables["layers"].relative_error, ((a - b).norm(dim=-1) / a.norm(dim=-1)).mean(1), atol=1e-5
    )
    np.testing.assert_allclose(result.tables["layers"].cosine, F.cosine_similarity(a, b, dim=-1).mean(1), atol=1e-5)
    before, after = (cutaway.heads(model, TEXTS).tables["heads"].score for model in (model_a, model_b))
    np.testing.assert_allclose(result.tables["heads"].change, after - before, atol=1e-5)
    assert not result.tables["heads"].changed.any()  # too few texts for significance after FDR correction
    result = cutaway.diff(model_a, model_b, "lego", count=16, damage=["noise"])
    assert {"Heads that changed", "Weight perturbation (damage)"} <= set(
        open_report(result).locator("h2").all_text_contents()
    )


def test_float16_rounding_is_tolerated_and_overflow_is_reported():
    model = tiny.build_text_model("gpt2", attn_implementation="eager")
    assert cutaway.diff(model, data=TEXTS, dtype_b="float16").finding.startswith("No difference was found: the largest")
    model.module.transformer.h[1].attn.c_attn.bias.data[:64] = 200
    finding = cutaway.diff(model, data=TEXTS, dtype_b="float16").finding
    assert "Model B first gives NaN or infinity at layer 1, in its attention" in finding


def test_single_model_is_checked_for_determinism_and_batch_invariance(open_report):
    module = tiny.build_text_module("bert")
    options = {"data": TEXTS, "tokenizer": tiny.build_tokenizer(), "batch_size": 3}
    assert cutaway.diff(module, **options).finding.startswith("Repeat runs and batch sizes agree")
    resnet = timm.create_model("test_resnet").eval()
    resnet.layer3[0].register_forward_pre_hook(lambda _, args: args[0] - args[0].mean(0))
    result = cutaway.diff(resnet, count=4, batch_size=4)
    assert result.finding.startswith("Batched and single inputs diverge at layer 2")
    assert open_report(result).locator(".js-plotly-plot").count() == 2


def test_perturbation_matches_manual_zeroing_and_restores_weights():
    model, reference_module = build_model_pair()
    before = copy.deepcopy(model.module.state_dict())
    table = cutaway.diff(model, data=TEXTS[:1], damage=["zeros"]).tables["damage"]
    generator = torch.Generator().manual_seed(1)
    for weight in (weight for weight in reference_module.transformer.h[1].parameters() if weight.ndim > 1):
        weight.data[torch.rand(weight.shape, generator=generator) < 0.5] = 0
    ids = model.tokenizer(TEXTS[0], return_tensors="pt").input_ids
    assert table.query("layer == 1 and level == 0.5").loss.item() == pytest.approx(
        reference_module(ids, labels=ids).loss.item(), abs=1e-4
    )
    torch.testing.assert_close(model.module.state_dict(), before, atol=0, rtol=0)


def test_models_with_different_widths_raise():
    with pytest.raises(cutaway.CutawayError, match="block 0 gives shape"):
        cutaway.diff(tiny.build_text_model("gpt2"), tiny.build_text_module("gpt2", hidden_size=16), TEXTS)
