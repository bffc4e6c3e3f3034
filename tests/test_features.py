import numpy as np
import pytest
import tiny
import tiny_resnets
import torch
from PIL import Image
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchvision import transforms

import cutaway
from cutaway.errors import CutawayError
from cutaway.tasks.prose import load_sample_prose

IMAGES = tiny_resnets.make_noise_images(7)


@pytest.fixture(scope="module")
def resnet():
    return tiny_resnets.build_resnet_model()


def record_module_output(module, path, inputs):
    outputs = []
    with torch.no_grad(), module.get_submodule(path).register_forward_hook(lambda *call: outputs.append(call[2])):
        module(inputs)
    return outputs[0]


def test_top_table_lists_max_activating_images_per_channel(resnet):
    tables = cutaway.features(resnet, IMAGES, layers=[1], channels=[0], top=3, batch_size=2).tables
    maps = record_module_output(
        resnet.module, "layer1", torch.stack([tiny_resnets.RESNET_TRANSFORM(image) for image in IMAGES])
    )
    top_examples, maps = tables["top"], maps.flatten(2).numpy()
    assert top_examples.activation.tolist() == pytest.approx(-np.sort(-maps.max(2).T)[:, :3].ravel(), abs=1e-5)
    assert top_examples.activation.tolist() == pytest.approx(
        maps[top_examples.input, top_examples.channel, top_examples.position], abs=1e-5
    )
    assert tables["channels"]["mean"].tolist() == pytest.approx(maps.mean((0, 2)), abs=1e-5)


def test_planted_detector_locates_square_in_wide_image():
    class PassThroughBlock(nn.Identity):
        def forward(self, maps):
            return maps * 1

    detector = nn.Conv2d(3, 1, 13, stride=2, padding=6, bias=False)
    detector.weight.data = torch.tensor([1.0, -1, -1]).view(1, 3, 1, 1).repeat(1, 1, 13, 13)
    module = nn.Sequential(detector, PassThroughBlock(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    transform = transforms.Compose([transforms.Resize((32, 64)), transforms.ToTensor()])
    images = [Image.new("RGB", (64, 32)) for _ in range(3)]
    images[1].paste("red", (40, 10, 53, 23))
    result = cutaway.features(cutaway.load(module, transform=transform, blocks=["1"]), images, layers=[0], top=1)
    assert result.tables["top"].loc[0, ["input", "left", "top", "right", "bottom"]].tolist() == [1, 40, 10, 53, 23]
    assert result.tables["layers"].region[0] == 13
    assert (result.examples["regions0"] == (255, 0, 0)).all()
    assert (result.examples["filters"][0, 0] == (255, 0, 0)).all()


def test_vit_positions_exclude_class_token_and_registers():
    torch.manual_seed(0)
    module = VisionTransformer(32, 8, num_classes=3, embed_dim=16, depth=2, num_heads=2, reg_tokens=2).eval()
    top_examples = cutaway.features(
        cutaway.load(module, transform=tiny_resnets.RESNET_TRANSFORM), IMAGES[:1], layers=[1]
    ).tables["top"]
    neurons = record_module_output(module, "blocks.1.mlp.act", tiny_resnets.RESNET_TRANSFORM(IMAGES[0])[None])[0, 3:]
    assert top_examples.position.tolist() == neurons.argmax(0).tolist()


def test_text_examples_exclude_padding_and_special_tokens_and_include_span():
    model, texts = (
        tiny.build_text_model("bert"),
        [text[: 20 + 9 * index] for index, text in enumerate(load_sample_prose()[:5])],
    )
    result = cutaway.features(model, texts, layers=[2], top=2, batch_size=3)
    rows = [torch.tensor([model.tokenizer.encode(text)]) for text in texts]
    neurons = [record_module_output(model.module, "bert.encoder.layer.2.intermediate", row)[0, 1:-1] for row in rows]
    peaks = torch.stack([values.amax(0) for values in neurons]).topk(2, dim=0)
    top_examples = result.tables["top"]
    assert top_examples.input.tolist() == peaks.indices.T.flatten().tolist()
    assert top_examples.token_id.tolist() == [
        rows[example.input][0, example.position] for example in top_examples.itertuples()
    ]
    for example, span in zip(result.tables["shown"].itertuples(), result.examples["hits"], strict=True):
        assert span["tokens"][span["peak"]] == example.token
        token_activations = [0, *neurons[example.input][:, example.channel].tolist(), 0]  # 0 for special tokens
        assert span["values"] == pytest.approx(
            token_activations[max(example.position - 10, 0) : example.position + 5], abs=1e-3
        )
    assert result.tables["channels"]["mean"].tolist() == pytest.approx(torch.cat(neurons).mean(0), abs=1e-5)
    is_single_token = top_examples.groupby("channel").token_id.nunique() == 1
    assert result.tables["layers"].purity[0] == pytest.approx(is_single_token.mean())
    word_ids = [row[0, 1:-1] for row in rows]
    chance = np.mean([(a[:, None] == b).double().mean() for a in word_ids for b in word_ids if a is not b])
    assert result.tables["layers"].chance[0] == pytest.approx(chance)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [6]}, "no layer 6"),
        ({"layers": [0], "channels": [32]}, "no channel 32"),
        ({"site": "neurons"}, "no MLP neurons"),
        ({"top": 10**9}, "`top`"),
        ({"example": 7}, "`example`"),
    ],
)
def test_invalid_options_raise(resnet, options, message):
    with pytest.raises(CutawayError, match=message):
        cutaway.features(resnet, IMAGES, **options)


def test_report_renders_image_or_span_per_example(resnet, open_report, tmp_path):
    cutaway.features(resnet, IMAGES, layers=[-1, 2], channels=[1, 2], top=4, out=tmp_path / "run")
    page = open_report(cutaway.open_run(tmp_path / "run"))
    assert page.locator(".channel img").count() == 8
    page = open_report(cutaway.features(tiny.build_text_model("gpt2"), ["a </script><img src=x>"], layers=[0]))
    assert page.locator(".channel").count() == 9 and page.locator("img").count() == 0
    assert "<img" in page.locator(".panes").inner_text()


def test_origin_column_indexes_source_text():
    model, texts = tiny.build_text_model("gpt2"), ["", *(text[:100] for text in load_sample_prose()[:4])]
    top_examples = cutaway.features(model, texts, layers=[0], count=2, top=1).tables["top"]
    assert set(top_examples.origin) == {3, 4}
    for example in top_examples.itertuples():
        assert example.name == texts[example.origin][:80]
        assert example.token_id == model.tokenizer.encode(texts[example.origin])[example.position]
