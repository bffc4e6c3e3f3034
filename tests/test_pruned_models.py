"""Tests the checkpoints that `lesion(remove=...)` saves, and the modules that `reorder` returns."""

import copy
import io

import plain_models
import pytest
import timm
import tiny
import tiny_resnets
import tiny_vision
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import cutaway

IMAGES = tiny_resnets.make_noise_images(4)
PIXELS = torch.stack(list(map(tiny_vision.preprocess_image, IMAGES)))
IDS = torch.tensor([[5, 9, 5, 3, 11, 9, 4, 4, 2, 7], [7, 8, 8, 12, 6, 3, 5, 6, 7, 8]])
TIMM_CONFIG = {"input_size": (3, 32, 32)}
BUILDERS = {
    "transformers-resnet": lambda: tiny_resnets.build_resnet_module("transformers", 2),
    "transformers-vit": lambda: tiny_vision.build_vision_module("vit"),
    "transformers-dinov2": lambda: tiny_vision.build_vision_module("dinov2"),
    "timm-resnet": lambda: timm.create_model(
        "resnet18",
        layers=(2, 3, 1, 1),
        channels=(8, 8, 16, 16),
        num_classes=2,
        zero_init_last=False,
        pretrained_cfg_overlay=TIMM_CONFIG,
    ),
    "timm-vit": lambda: tiny_vision.build_timm_vit("vit_tiny_patch16_224", pretrained_cfg_overlay=TIMM_CONFIG),
    "torchvision-resnet": lambda: tiny_resnets.build_resnet_module("torchvision", 2),
    "torchvision-vit": lambda: tiny_vision.build_vision_module("torchvision"),
}


def count_parameters(module):
    return sum(weight.numel() for weight in module.parameters())


@pytest.mark.parametrize("name", BUILDERS)
def test_printed_lines_load_a_smaller_model_with_the_reported_loss(name, tmp_path):
    torch.manual_seed(0)
    module, library, options = BUILDERS[name]().eval(), name.partition("-")[0], {}
    if library == "transformers":
        options["transform"] = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_mean=[0.3] * 3)
    elif library == "torchvision":
        options["transform"] = tiny_vision.preprocess_image
    spare, classes = [2] if "vit" in name or "dinov2" in name else [0, 1, 4][: 3 * (library == "timm")], [0, 1, 1, 0]
    table = {"image": IMAGES, "label": classes}
    result = cutaway.lesion(module, table, remove=1, spare=spare, experiments=[], draws=2, out=tmp_path, **options)
    code = result.finding.partition("loads with:\n")[2]
    assert "cutaway" not in code.replace(str(tmp_path), "") and len(code.splitlines()) <= 5
    namespace = {"build_module": BUILDERS[name], "transform": options.get("transform")}
    # An older timm does not record constructor arguments, so it cannot rebuild these custom sizes from a config.
    needs_constructor = library == "torchvision" or (
        library == "timm" and not hasattr(timm.models._hub, "get_model_args")
    )
    if needs_constructor and library == "timm":
        namespace["transform"] = cutaway.load(module).vision.transform
    exec(code.replace("model = ...", "model = build_module()"), namespace)
    if library == "transformers":
        logits = namespace["model"](**namespace["processor"](IMAGES, return_tensors="pt")).logits
    else:
        logits = namespace["model"](torch.stack(list(map(namespace["transform"], IMAGES))))
    assert ("model = ..." in code) == needs_constructor
    baseline, expected = result.tables["pruned"].loss
    assert F.cross_entropy(logits, torch.tensor(classes)).item() == pytest.approx(expected, abs=1e-5) != baseline
    assert count_parameters(namespace["model"]) < count_parameters(module)


@pytest.fixture(scope="module")
def gemma():
    return tiny.build_text_model("gemma2")


@settings(max_examples=6)
@given(order=st.lists(st.integers(0, 2), min_size=1, max_size=4))
def test_reordered_language_model_equals_a_replay_and_generates(gemma, order):
    reordered = cutaway.reorder(gemma, order)
    assert_close(reordered(IDS), gemma(IDS, order=order), atol=1e-4, rtol=1e-4)
    block_size = count_parameters(gemma.blocks[0].module)
    assert count_parameters(reordered) == count_parameters(gemma.module) - (3 - len(set(order))) * block_size
    assert torch.equal(*(reordered.module.generate(IDS, max_new_tokens=3, use_cache=cache) for cache in (True, False)))


@pytest.mark.parametrize(("order", "is_replayed"), [([0, 1, 1, 2, 4, 5], False), ([0, 1, 3, 4, 5], True)])
def test_reordered_module_trains_moves_and_pickles_without_changing_the_original(order, is_replayed):
    module = tiny_resnets.build_resnet_module("timm")
    before = copy.deepcopy(module.state_dict())
    reordered = cutaway.reorder(module, order, transform=tiny_resnets.RESNET_TRANSFORM)
    expected = tiny_resnets.compute_reference_logits(
        module, PIXELS, [2] * is_replayed, sorted({*order, 2}) if is_replayed else order
    )
    assert isinstance(reordered, nn.Module) and reordered.is_replayed == is_replayed
    torch.save(reordered, file := io.BytesIO())
    optimizer, losses = torch.optim.SGD(reordered.train().double().parameters(), 1e-5), []
    for _ in range(3):
        losses.append(F.cross_entropy(reordered(PIXELS.double()), torch.arange(4)))
        optimizer.zero_grad(), losses[-1].backward(), optimizer.step()
    assert losses[-1] < losses[0] and reordered.module.bn1.num_batches_tracked == 3
    assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert_close(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(PIXELS), expected)


def test_shared_weights_use_the_same_memory_and_can_be_analyzed(gemma):
    reordered = cutaway.reorder(gemma, [2, 0], share_weights=True)
    first_weights = (next(block.parameters()) for block in (reordered.module.model.layers[0], gemma.blocks[2].module))
    assert len({weight.data_ptr() for weight in first_weights}) == 1 and gemma.module.config.num_hidden_layers == 3
    table = cutaway.lesion(reordered.module, IDS, experiments=["delete"]).tables["deletions"]
    assert table.loss[0] == pytest.approx(cutaway.lesion(gemma, IDS, order=[2, 0]).tables["order"].loss[0], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["albert", "t5", "gpt_neo", "modernbert", "parent_residual", "named_blocks", "torch_encoder"]
)
def test_reorder_equals_a_replay_for_other_structures(family):
    model = (
        cutaway.load(plain_models.build_style(family)[0])
        if family in plain_models.STYLES
        else tiny.build_text_model(family)
    )
    assert_close(
        copy.deepcopy(cutaway.reorder(model, [2, 1, 1]))(IDS), model(IDS, order=[2, 1, 1]), atol=1e-4, rtol=1e-4
    )
