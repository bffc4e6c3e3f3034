import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from tiny_vision import (
    IMAGE_SIZE,
    PATCH_SIZE,
    VISION_FAMILIES,
    build_timm_vit,
    build_transformers_vit,
    build_vision_module,
    make_red_patch_images,
)

import cutaway
from cutaway.errors import CutawayError, UnsupportedModelError

WIDE_IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 90, 3), dtype=np.uint8))


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_every_family_has_correct_prefix_and_non_square_patch_grid(family):
    module = build_vision_module(family)
    original_weights = {name: weight.clone() for name, weight in module.state_dict().items()}
    model = cutaway.load(module, image_size=(16, 64))
    layout, pixels = model.layout, model.vision.transform(WIDE_IMAGE)[None]
    assert (layout.prefix, layout.registers) == VISION_FAMILIES[family][1:]
    assert (layout.grid, layout.patch, pixels.shape) == ((4, 16), (PATCH_SIZE, PATCH_SIZE), (1, 3, 16, 64))

    perturbed_pixels = pixels.clone()
    perturbed_pixels[..., 2 * PATCH_SIZE : 3 * PATCH_SIZE, 5 * PATCH_SIZE : 6 * PATCH_SIZE] += 1
    with model.record("blocks.0.hook_resid_pre") as cache:
        model(torch.cat([pixels, perturbed_pixels]))
    (first, second) = cache["blocks.0.hook_resid_pre"]
    assert ((first - second).norm(dim=-1) > 1e-4).nonzero().flatten().tolist() == [layout.prefix + 2 * 16 + 5]
    assert all(torch.equal(weight, original_weights[name]) for name, weight in module.state_dict().items())


def test_pixels_outside_complete_patches_are_cropped():
    layout = cutaway.load(build_vision_module("dinov2"), image_size=(11, 18)).layout
    assert layout.grid == (2, 4) and layout.crop_to_patch_grid(torch.zeros(3, 11, 18)).shape == (3, 8, 16)


def test_hybrid_model_uses_grid_of_last_convolution():
    module = timm.create_model("vit_tiny_r_s16_p8_224", img_size=128, embed_dim=24, depth=2)
    layout = cutaway.load(module).layout
    assert (layout.grid, layout.patch) == ((4, 4), (32, 32))


@pytest.mark.parametrize(
    "build_module",
    [
        lambda: build_transformers_vit("YolosModel", image_size=[IMAGE_SIZE, IMAGE_SIZE], num_detection_tokens=3),
        lambda: timm.create_model("test_resnet"),
    ],
)
def test_model_without_trailing_patch_tokens_is_rejected(build_module):
    with pytest.raises(UnsupportedModelError, match="not a vision transformer with one grid"):
        _ = cutaway.load(build_module()).layout


def save_with_processor(directory, processor):
    build_vision_module("dinov2").save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)


def test_checkpoint_normalization_mean_is_applied_and_recorded(tmp_path):
    for mean, expected_white in ((0.5, 1.0), (0.25, 1.5)):
        processor = transformers.ViTImageProcessor(size=IMAGE_SIZE, image_mean=[mean] * 3, image_std=[0.5] * 3)
        model = cutaway.load(save_with_processor(tmp_path / str(mean), processor))
        assert model.vision.transform(Image.new("RGB", (3, 3), "white")).unique().tolist() == pytest.approx(
            [expected_white]
        )
        assert f"mean {mean}" in model.get_metadata()["preprocessing"] and not model.notes


@pytest.mark.parametrize(
    "build_processor",
    [
        lambda side: transformers.ViTImageProcessor(size=side),
        lambda side: transformers.DeiTImageProcessor(size=side * 5 // 4, crop_size=side),
        lambda side: transformers.BitImageProcessor(size={"shortest_edge": side * 5 // 4}, crop_size=side),
    ],
)
def test_image_size_rescales_checkpoint_preprocessing(tmp_path, build_processor):
    directory = save_with_processor(tmp_path, build_processor(IMAGE_SIZE))
    for size in (None, 48):
        expected = build_processor(size or IMAGE_SIZE)(WIDE_IMAGE, return_tensors="pt")["pixel_values"][0]
        assert torch.equal(cutaway.load(directory, image_size=size).vision.transform(WIDE_IMAGE), expected)


@pytest.mark.parametrize("processor_family", ["ViT", "DeiT", "Bit", "CLIP", "ConvNext"])
def test_wide_image_size_adds_no_padding(tmp_path, processor_family):
    module, processor = build_vision_module("dinov2"), getattr(transformers, f"{processor_family}ImageProcessor")()
    module.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    pixels = cutaway.load(tmp_path, image_size=(16, 48)).vision.transform(Image.new("RGB", (64, 48), "white"))
    assert pixels.shape == (3, 16, 48) and (pixels == pixels[:, :1, :1]).all() and pixels.min() > 0


def test_aspect_preserving_processor_outputs_fixed_size(tmp_path):
    processor = transformers.BitImageProcessor(size={"shortest_edge": IMAGE_SIZE}, do_center_crop=False)
    assert cutaway.load(save_with_processor(tmp_path, processor)).vision.transform(WIDE_IMAGE).shape == (
        3,
        IMAGE_SIZE,
        IMAGE_SIZE,
    )


def test_assumed_preprocessing_is_reported():
    model = cutaway.load(build_vision_module("vit"))
    assert "assumed" in model.notes[0] and "assumed" in model.vision.description


def test_torchvision_preset_is_reproduced():
    module = torchvision.models.VisionTransformer(224, 56, 2, 2, 8, 16)
    module.preset = torchvision.models.ViT_L_16_Weights.IMAGENET1K_V1.transforms
    assert torch.allclose(cutaway.load(module).vision.transform(WIDE_IMAGE), module.preset()(WIDE_IMAGE), atol=1e-6)


def test_single_channel_model_receives_grayscale():
    model = cutaway.load(build_timm_vit("vit_tiny_patch16_224", in_chans=1))
    assert model.vision.transform(WIDE_IMAGE).shape == (1, IMAGE_SIZE, IMAGE_SIZE)


def test_denormalize_image_inverts_transform():
    vision, image = cutaway.load(build_vision_module("vit")).vision, make_red_patch_images(1)[0][0]
    assert np.array_equal(vision.denormalize_image(vision.transform(image)), image)


@pytest.mark.parametrize("family", ["vit", "timm", "torchvision"])
def test_image_size_below_patch_size_is_rejected(family):
    with pytest.raises(CutawayError):
        cutaway.load(build_vision_module(family), image_size=2)
