import pandas as pd
import plain_models
import pytest
import timm
import tiny
import tiny_resnets
import tiny_vision
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import cutaway
from cutaway.errors import UnsupportedModelError

PROMPTS = ["a b a c", "the flour and the water and the", "c d d c d b"]
TABLE = {"clean": PROMPTS, "answer": ["a", "b", "c"], "distractor": ["d", "e", "a"]}
IMAGES = tiny_resnets.make_noise_images(3)
IMAGE_TABLE = {"clean": IMAGES, "answer": [0, 1, 0], "distractor": [1, 0, 1]}
PIXELS = torch.stack(list(map(tiny_vision.preprocess_image, IMAGES)))


def perturb_weights(module, std=0.1):
    """Makes the biases, the norms' gains and any zero-initialized layer matter."""
    generator = torch.Generator().manual_seed(0)
    for weight in module.parameters():
        weight.data += std * torch.randn(weight.shape, generator=generator)
    return module.eval()


def load_text_model(family, **overrides):
    module = perturb_weights(tiny.build_text_module(family, **overrides))
    return cutaway.load(module, tokenizer=tiny.get_family_tokenizer(family))


@pytest.fixture(scope="module")
def gpt2():
    return load_text_model("gpt2")


def get_answer_ids(model, row):
    return [
        model.tokenizer.encode(f" {TABLE[name][row]}", add_special_tokens=False)[0] for name in ("answer", "distractor")
    ]


@torch.no_grad()
def compute_logit_difference(model, suffix=""):
    """Returns the mean over `TABLE`, from the module's own forward pass on one prompt at a time."""
    differences = []
    for row, prompt in enumerate(PROMPTS):
        ids = torch.tensor([model.tokenizer(prompt + suffix).input_ids])
        answer, distractor = model.module(ids).logits[0, -2 if suffix else -1, get_answer_ids(model, row)]
        differences.append(answer - distractor)
    return torch.stack(differences).mean().item()


@torch.no_grad()
def compute_gpt2_head_logits(model, prompt, layer, head):
    """Returns what one head adds to every logit, from the weights, with the final LayerNorm's scale held fixed."""
    transformer, values = model.module.transformer, {}
    projection, norm, rows = transformer.h[layer].attn.c_proj, transformer.ln_f, slice(8 * head, 8 * head + 8)
    with (
        projection.register_forward_pre_hook(lambda _, args: values.update(z=args[0][0, -1])),
        norm.register_forward_pre_hook(lambda _, args: values.update(stream=args[0][0, -1])),
    ):
        model.module(torch.tensor([model.tokenizer(prompt).input_ids]))
    output = values["z"][rows] @ projection.weight[rows]
    scale = (values["stream"].var(correction=0) + norm.eps).sqrt()
    return model.module.lm_head.weight @ ((output - output.mean()) / scale * norm.weight)


@settings(max_examples=5)
@given(layer=st.integers(0, 2), head=st.integers(0, 3), input_index=st.integers(0, 2), batch_size=st.integers(1, 3))
def test_a_head_and_its_tokens_match_a_computation_from_the_weights(gpt2, layer, head, input_index, batch_size):
    tables = cutaway.attribute_logits(gpt2, TABLE, input_index=input_index, batch_size=batch_size, top=3).tables
    updates = [compute_gpt2_head_logits(gpt2, prompt, layer, head) for prompt in PROMPTS]
    differences = [-logits[get_answer_ids(gpt2, row)].diff().item() for row, logits in enumerate(updates)]
    selection = f"component == 'head' and layer == {layer} and head == {head}"
    assert tables["contributions"].query(selection).contribution.item() == pytest.approx(sum(differences) / 3, abs=1e-4)
    centered, promoted = updates[input_index] - updates[input_index].mean(), tables["promoted"].query(selection)
    expected_ids = [*centered.topk(3).indices.tolist(), *centered.topk(3, largest=False).indices.tolist()]
    assert promoted.token_id.tolist() == expected_ids
    assert_allclose(promoted.logit, centered[expected_ids], atol=1e-4)


@pytest.mark.parametrize("family", ["gemma2", "olmo2"])
@torch.no_grad()
def test_heads_pass_through_their_output_norm_at_its_measured_scale(family):
    model, values = load_text_model(family), {}
    decoder, block = model.module.model, model.module.model.layers[1]
    modules = {"z": block.self_attn.o_proj, "attention": block.post_attention_layernorm, "stream": decoder.norm}
    handles = [
        module.register_forward_pre_hook(lambda _, args, name=name: values.update({name: args[0][0, -1]}))
        for name, module in modules.items()
    ]
    model.module(torch.tensor([model.tokenizer(PROMPTS[0]).input_ids]))
    for handle in handles:
        handle.remove()
    output = block.self_attn.o_proj.weight[:, 16:24] @ values["z"][16:24]
    for name in ("attention", "stream"):
        output = output * (modules[name].weight + (family == "gemma2")) / values[name].square().mean().sqrt()
    answer, distractor = model.module.lm_head.weight[get_answer_ids(model, 0)] @ output
    table = cutaway.attribute_logits(model, pd.DataFrame(TABLE)[:1]).tables["contributions"]
    assert table.query("layer == 1 and head == 2").contribution.item() == pytest.approx(
        (answer - distractor).item(), abs=1e-4
    )
    assert table.query("component == 'bias'").contribution.abs().max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("family", [*tiny.CAUSAL_LM_CONFIGS, "modernbert", "mamba"])
def test_contributions_sum_to_the_logit_difference_of_each_text_family(family):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tiny.CAUSAL_LM_CONFIGS, "mamba", {})
        model = load_text_model(family, **{"final_logit_softcapping": 2.0} if family == "gemma2" else {})
    suffix = " [MASK]" * (family == "modernbert")
    result = cutaway.attribute_logits(model, TABLE | {"clean": [prompt + suffix for prompt in PROMPTS]})
    if family == "gemma2":
        assert "before the model's soft cap" in repr(result)
        model.module.config.final_logit_softcapping = None
    table = result.tables["contributions"]
    assert table.contribution.sum() == pytest.approx(compute_logit_difference(model, suffix), abs=1e-4)
    for name, weight in model.module.named_parameters():  # without biases, the other components must give the sum
        weight.data *= not name.endswith("bias")
    table = cutaway.attribute_logits(model, TABLE | {"clean": [prompt + suffix for prompt in PROMPTS]}).tables[
        "contributions"
    ]
    assert table.query("component == 'bias'").contribution.abs().max() < 1e-4


VISION_CONFIG = tiny_vision.BASE_VISION_CONFIG
IMAGE_CLASSIFIERS = {
    **{
        name: build
        for name, (build, *_) in tiny_vision.VISION_FAMILIES.items()
        if name.startswith(("timm", "torchvision"))
    },
    **{
        name: lambda name=name: tiny_vision.build_transformers_vit(name)
        for name in (
            *(
                f"{prefix}ForImageClassification"
                for prefix in ("ViT", "Dinov2", "Dinov2WithRegisters", "IJepa", "Beit")
            ),
            "DeiTForImageClassificationWithTeacher",
        )
    },
    "clip": lambda: transformers.CLIPForImageClassification(transformers.CLIPConfig(vision_config=VISION_CONFIG)),
    "siglip": lambda: transformers.SiglipForImageClassification(transformers.SiglipConfig(vision_config=VISION_CONFIG)),
    "swin": lambda: timm.models.SwinTransformer(32, embed_dim=12, depths=(2, 2), num_heads=(2, 2), window_size=2),
    "convnext": lambda: timm.models.ConvNeXt(depths=(1, 2, 1, 1), dims=(8, 8, 16, 16)),
    "mlp-mixer": lambda: timm.models.MlpMixer(img_size=32, patch_size=8, num_blocks=3, embed_dim=16),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", IMAGE_CLASSIFIERS)
@torch.no_grad()
def test_contributions_sum_to_the_logit_difference_of_each_image_classifier(family):
    module = perturb_weights(IMAGE_CLASSIFIERS[family]())
    model = cutaway.load(module, transform=tiny_vision.preprocess_image)
    tables, logits = cutaway.attribute_logits(model, IMAGE_TABLE).tables, model.forward({"pixel_values": PIXELS})
    expected = ((logits[:, 0] - logits[:, 1]) * torch.tensor([1, -1, 1])).mean().item()
    assert tables["contributions"].contribution.sum() == pytest.approx(expected, abs=1e-4)
    assert tables["output_lens"].probability.iloc[-1] == pytest.approx(logits[0].softmax(0).max().item(), abs=1e-5)
    for name, weight in module.named_parameters():
        weight.data *= not name.endswith("bias")
    table = cutaway.attribute_logits(model, IMAGE_TABLE).tables["contributions"]
    assert table.query("component == 'bias'").contribution.abs().max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("style", sorted(plain_models.TEXT_STYLES.keys() - {"post_norm_lists"}))
@torch.no_grad()
def test_hand_written_styles_match_the_reference(style):
    (module, weights), ids = plain_models.build_style(style), [3, 7, 1, 3, 7]
    result = cutaway.attribute_logits(module, {"clean": [ids], "answer": [4], "distractor": [9]})
    logits, activations = plain_models.run_reference(weights, torch.tensor(ids))
    output = weights.layers[1].out.weight[:, 8:] @ activations["blocks.1.attn.hook_z"][-1, 1]
    output = (output - output.mean()) / activations["blocks.2.hook_resid_post"][-1].std(correction=0)
    table = result.tables["contributions"]
    expected = (weights.head.weight[4] - weights.head.weight[9]) @ output
    assert table.query("layer == 1 and head == 1").contribution.item() == pytest.approx(expected.item(), abs=1e-4)
    assert table.contribution.sum() == pytest.approx((logits[-1, 4] - logits[-1, 9]).item(), abs=1e-4)


@torch.no_grad()
def test_lens_applies_the_head_at_every_token_and_plain_prompts_use_the_top_prediction(gpt2):
    result = cutaway.attribute_logits(gpt2, PROMPTS[1:2])
    output = gpt2.module(torch.tensor([gpt2.tokenizer(PROMPTS[1]).input_ids]), output_hidden_states=True)
    probabilities = gpt2.module.lm_head(gpt2.module.transformer.ln_f(output.hidden_states[2][0])).softmax(1)
    lens, logits, table = (
        result.tables["lens"].query("layer == 1"),
        output.logits[0, -1],
        result.tables["contributions"],
    )
    assert lens.token_id.tolist() == probabilities.argmax(1).tolist() and lens.input_token.iloc[0] == " the"
    assert_allclose(lens.probability, probabilities.amax(1), atol=1e-5)
    assert_allclose(lens.answer_probability, probabilities[:, logits.argmax()], atol=1e-5)
    assert_allclose(
        [table.contribution.sum(), table.centered.sum()], [logits.max(), logits.max() - logits.mean()], atol=1e-4
    )
    assert result.tables["output_lens"].answer_rank.iloc[-1] == 1 and "top prediction for 1 of 1" in repr(result)


@torch.no_grad()
def test_image_lens_reads_each_token_and_labels_are_the_answers(tmp_path):
    module = perturb_weights(tiny_vision.build_vision_module("timm-registers"))
    model, classes = cutaway.load(module, transform=tiny_vision.preprocess_image), torch.tensor([4, 0, 2])
    result = cutaway.attribute_logits(model, (PIXELS, classes), input_index=1, out=tmp_path)
    with model.record("blocks.1.hook_resid_post") as cache:
        logits = model(PIXELS)
    probabilities = module.head(module.norm(cache["blocks.1.hook_resid_post"][1])).softmax(1)
    lens = result.tables["lens"].query("layer == 1")
    assert_allclose(lens.answer_probability, probabilities[:, 0], atol=1e-5)
    assert lens.input_token.iloc[[0, 4, 5]].tolist() == ["class token", "register 3", "patch 0, 0"]
    assert result.tables["contributions"].contribution.sum() == pytest.approx(
        logits[range(3), classes].mean().item(), abs=1e-4
    )
    assert cutaway.open_run(tmp_path).figures.keys() == result.figures.keys() >= {"heads", "patches 2"}


@torch.no_grad()
def test_post_norm_model_gets_the_lens_and_an_error_for_the_sum(tmp_path):
    model = load_text_model("bert")
    result = cutaway.attribute_logits(model, {"clean": ["a [MASK] c"], "answer": ["b"]}, out=tmp_path)
    output = model.module(torch.tensor([model.tokenizer("a [MASK] c").input_ids]), output_hidden_states=True)
    expected = model.module.cls(output.hidden_states[1][0]).softmax(1).amax(1)
    assert_allclose(result.tables["lens"].query("layer == 0").probability, expected, atol=1e-5)
    assert "post-norm" in result.finding and cutaway.open_run(tmp_path).figures.keys() == {"lens", "ranks", "answer"}
    with pytest.raises(UnsupportedModelError, match=r"block 0 does not only add .* post-norm"):
        result.tables["contributions"]


def test_nonlinear_head_has_no_sum():
    module = tiny_vision.build_timm_vit("vit_tiny_patch16_224", global_pool="map")
    result = cutaway.attribute_logits(perturb_weights(module), IMAGE_TABLE, transform=tiny_vision.preprocess_image)
    assert "what follows block 2 is not a linear function" in result.finding and "contributions" not in result.tables


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (TABLE, {"input_index": 3}, "between 0 and 2"),
        (TABLE, {"top": 0}, "`top`"),
        ({"prompt": PROMPTS, "answer": TABLE["answer"]}, {}, "no column 'clean'"),
    ],
)
def test_invalid_requests_name_their_cause(gpt2, data, options, message):
    with pytest.raises(cutaway.CutawayError, match=message):
        cutaway.attribute_logits(gpt2, data, **options)
