"""Tiny random vision transformers, one of them with planted register neurons, and input images."""

import numpy as np
import timm
import torch
import torchvision
import transformers
from PIL import Image

import cutaway

IMAGE_SIZE, PATCH_SIZE, HIDDEN_SIZE = 32, 4, 32
BASE_VISION_CONFIG = {
    "hidden_size": HIDDEN_SIZE,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "image_size": IMAGE_SIZE,
    "patch_size": PATCH_SIZE,
    "intermediate_size": 64,
}
BASE_TIMM_CONFIG = {
    "img_size": IMAGE_SIZE,
    "patch_size": PATCH_SIZE,
    "embed_dim": HIDDEN_SIZE,
    "depth": 3,
    "num_heads": 4,
}


def build_transformers_vit(class_name, **overrides):
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**BASE_VISION_CONFIG | overrides))


def build_timm_vit(name, **overrides):
    return timm.create_model(name, num_classes=5, **BASE_TIMM_CONFIG | overrides)


def build_torchvision_vit():
    module = torchvision.models.VisionTransformer(IMAGE_SIZE, PATCH_SIZE, 3, 4, HIDDEN_SIZE, 64, num_classes=5)
    torch.nn.init.normal_(module.heads.head.weight)
    return module


# name -> (builder, prefix token count, register count among the prefix tokens)
VISION_FAMILIES = {
    "vit": (lambda: build_transformers_vit("ViTForImageClassification"), 1, 0),
    "deit": (lambda: build_transformers_vit("DeiTForImageClassificationWithTeacher"), 2, 0),
    "dinov2": (lambda: build_transformers_vit("Dinov2ForImageClassification"), 1, 0),
    "dinov2-gated": (lambda: build_transformers_vit("Dinov2Model", use_swiglu_ffn=True), 1, 0),
    "dinov2-registers": (lambda: build_transformers_vit("Dinov2WithRegistersModel", num_register_tokens=4), 5, 4),
    "dinov3": (lambda: build_transformers_vit("DINOv3ViTModel", num_register_tokens=2), 3, 2),
    "clip": (lambda: build_transformers_vit("CLIPVisionModel"), 1, 0),
    "siglip": (lambda: build_transformers_vit("SiglipVisionModel"), 0, 0),
    "ijepa": (lambda: build_transformers_vit("IJepaModel"), 0, 0),
    "mae": (lambda: build_transformers_vit("ViTMAEModel"), 1, 0),
    "beit": (lambda: build_transformers_vit("BeitModel", use_relative_position_bias=True), 1, 0),
    "timm": (lambda: build_timm_vit("vit_tiny_patch16_224"), 1, 0),
    "timm-distilled": (lambda: build_timm_vit("deit_tiny_distilled_patch16_224"), 2, 0),
    "timm-registers": (lambda: build_timm_vit("vit_small_patch14_reg4_dinov2"), 5, 4),
    "timm-pooled": (lambda: build_timm_vit("vit_wee_patch16_reg1_gap_256"), 1, 1),
    "timm-rotary": (lambda: build_timm_vit("eva02_tiny_patch14_224"), 1, 0),
    "torchvision": (build_torchvision_vit, 1, 0),
}


def build_vision_module(family):
    torch.manual_seed(0)
    return VISION_FAMILIES[family][0]().eval()


def preprocess_image(image):
    return torchvision.transforms.functional.to_tensor(image.resize((IMAGE_SIZE, IMAGE_SIZE)))


PLANTED_NEURONS = [(1, 7), (1, 20)]  # block, neuron
OUTLIER_DIMENSION = 5


@torch.no_grad()
def build_planted_module():
    """Builds a ViT in which red patches activate PLANTED_NEURONS, which write a large value to OUTLIER_DIMENSION.

    The neurons are inactive at all other tokens.
    """
    module = build_vision_module("timm")
    torch.manual_seed(1)
    for weight in module.parameters():  # timm's initialization differs between versions
        if weight.ndim == 2:
            weight.normal_(std=0.02)
    module.patch_embed.proj.reset_parameters()
    embedding = module.patch_embed.proj
    embedding.weight[:, 0], embedding.bias[:] = 0, 0
    embedding.weight[0] = 0
    embedding.weight *= 2
    embedding.weight[0, 0] = 4 / PATCH_SIZE**2  # dimension 0 reads only the red channel
    module.pos_embed.normal_(std=0.7).mul_(torch.arange(HIDDEN_SIZE) > 0)
    module.cls_token.normal_().mul_(torch.arange(HIDDEN_SIZE) > 0)
    for layer, neuron in PLANTED_NEURONS:
        mlp = module.blocks[layer].mlp
        mlp.fc1.weight[neuron], mlp.fc2.weight[:, neuron] = 0, 0
        mlp.fc1.weight[neuron, 0], mlp.fc1.bias[neuron] = 10, -15
        mlp.fc2.weight[OUTLIER_DIMENSION, neuron] = 5
    return module


def build_planted_model():
    return cutaway.load(build_planted_module(), transform=preprocess_image)


def make_red_patch_images(count, red_patch_count=2):
    """Generates images of green and blue noise, brighter at odd indices, with `red_patch_count` red patches each.

    Returns:
        The images, and a boolean mask of the red patches with shape (image, row, column).
    """
    rng, grid_size = np.random.default_rng(0), IMAGE_SIZE // PATCH_SIZE
    mask = rng.permuted(np.tile(np.arange(grid_size * grid_size) < red_patch_count, (count, 1)), axis=1).reshape(
        -1, grid_size, grid_size
    )
    pixels = rng.integers(100, size=(count, IMAGE_SIZE, IMAGE_SIZE, 3), dtype=np.uint8)
    pixels[1::2] += 150
    pixels[..., 0] = 255 * mask.repeat(PATCH_SIZE, 1).repeat(PATCH_SIZE, 2)
    return [Image.fromarray(array) for array in pixels], mask
