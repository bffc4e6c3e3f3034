"""Loaders, adapters and preprocessing for timm and torchvision models."""

import copy
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cutaway.errors import CutawayError, get_error_first_line, raise_unless
from cutaway.hooks.outputs import extract_output_tensor
from cutaway.models.adapters.hub import Checkpoint
from cutaway.models.adapters.state_dicts import StateDicts, load_weights_strict
from cutaway.models.model import ModelSpec
from cutaway.models.vision import ImagePreprocessor, ImageSize, format_preprocessing, parse_image_size


def build_image_model_spec(
    module: nn.Module, vision: ImagePreprocessor, labels: list[str] | None = None, has_head: bool = True
) -> ModelSpec:
    """Describes a module that takes one tensor of images."""

    def forward(inputs: dict[str, Tensor] | Tensor) -> Tensor:
        return extract_output_tensor(module(inputs if isinstance(inputs, Tensor) else inputs["pixel_values"]))

    return ModelSpec(module, vision.make_example_inputs(), forward, vision=vision, labels=labels, has_head=has_head)


def load_timm_model(checkpoint: Checkpoint, weights: StateDicts | None) -> tuple[nn.Module, list[str]]:
    """Loads a timm model, from `weights` if given. Returns it and notes for the report."""
    import timm

    is_local = Path(checkpoint.name).is_dir()
    name = f"local-dir:{checkpoint.name}" if is_local else f"hf-hub:{checkpoint.name}@{checkpoint.revision}"
    try:
        module = timm.create_model(name, pretrained=weights is None)
    except (OSError, RuntimeError, ValueError) as error:
        raise CutawayError(f"Cannot load {checkpoint.name}: {' '.join(str(error).split())[:240]}") from error
    return module, load_weights_strict(module, weights) if weights else []


def build_timm_model_spec(module: Any, size: ImageSize | None, vision: ImagePreprocessor | None) -> ModelSpec:
    """Describes a timm model. If its input size is fixed and differs from `size`, a resized copy is used."""
    from timm.data import resolve_model_data_config

    embedding: Any = getattr(module, "patch_embed", None)
    native_size = getattr(embedding, "img_size", None)
    if size and native_size and size != tuple(native_size) and getattr(embedding, "strict_img_size", True):
        raise_unless(
            hasattr(module, "set_input_size"), f"{type(module).__name__} does not support changing `image_size`."
        )
        raise_unless(min(size) >= min(embedding.patch_size), f"`image_size` must be at least one patch, got {size}.")
        module = copy.deepcopy(module)
        with torch.random.fork_rng([]):
            module.set_input_size(img_size=size)
    if vision is None:
        data_config = resolve_model_data_config(module)
        vision = build_center_crop_preprocessor(
            module, size or native_size or data_config["input_size"][1:], data_config, "timm's data config"
        )
    class_count = getattr(module, "num_classes", 0)
    labels = getattr(module, "pretrained_cfg", {}).get("label_names")
    spec = build_image_model_spec(module, vision, labels or get_imagenet_labels(class_count), has_head=class_count > 0)
    spec.name = getattr(module, "pretrained_cfg", {}).get("architecture", "")
    return spec


def load_torchvision_model(name: str, weights: StateDicts | None) -> tuple[nn.Module, list[str]]:
    """Loads a torchvision classifier, from `weights` or its default weights. Returns it and notes for the report."""
    import torchvision

    if name not in torchvision.models.list_models(torchvision.models):
        raise CutawayError(
            f"torchvision has no image classifier {name!r}. `torchvision.models.list_models()` lists them."
        )
    if weights:
        module = torchvision.models.get_model(name)
        return module, load_weights_strict(module, weights)
    try:
        module = torchvision.models.get_model(name, weights="DEFAULT")
    except OSError as error:
        raise CutawayError(
            f"Cannot download torchvision's weights for {name}: {get_error_first_line(error)}"
        ) from error
    module.preset = torchvision.models.get_model_weights(name).DEFAULT.transforms
    return module, []


def build_torchvision_model_spec(module: Any, size: ImageSize | None, vision: ImagePreprocessor | None) -> ModelSpec:
    """Describes a torchvision model. If it is a ViT whose input size differs from `size`, a resized copy is used."""
    from torchvision import models

    notes = []
    if size and isinstance(module, models.VisionTransformer) and size != parse_image_size(module.image_size):
        module = resize_torchvision_vit(module, size)
    if vision is None:
        preset = getattr(module, "preset", None)
        if preset is None:
            notes.append("A torchvision module does not store its preprocessing, so ImageNet's standard one is used.")
        preset_transform = (preset or models.ResNet50_Weights.IMAGENET1K_V1.transforms)()
        data_config = {
            "mean": preset_transform.mean,
            "std": preset_transform.std,
            "interpolation": preset_transform.interpolation.value,
        }
        data_config["crop_pct"] = preset_transform.crop_size[0] / (
            preset_transform.resize_size[0] + 1e-6
        )  # timm rounds the side down
        crop_size: Any = size or parse_image_size(getattr(module, "image_size", preset_transform.crop_size))
        vision = build_center_crop_preprocessor(module, crop_size, data_config, "torchvision's preset")
    output_widths = [layer.out_features for layer in module.modules() if isinstance(layer, nn.Linear)]
    has_head = not isinstance(getattr(module, "fc", getattr(module, "heads", None)), nn.Identity)
    spec = build_image_model_spec(
        module, vision, get_imagenet_labels(output_widths[-1]) if output_widths else None, has_head
    )
    spec.notes = notes
    return spec


def resize_torchvision_vit(module: Any, size: ImageSize) -> nn.Module:
    """Returns a copy with an interpolated position embedding, and without the check for a fixed square input size."""
    from timm.layers import resample_abs_pos_embed

    module = copy.deepcopy(module)
    old_grid, new_grid = (
        [side // module.patch_size for side in sides] for sides in (parse_image_size(module.image_size) or (), size)
    )
    raise_unless(min(new_grid), f"`image_size` must be at least one patch, got {size}.")
    position_embedding = module.encoder.pos_embedding
    position_embedding.data = resample_abs_pos_embed(position_embedding.data, new_grid, old_grid, num_prefix_tokens=1)
    module.image_size, module._process_input = size, partial(embed_patches, module.conv_proj)
    return module


def embed_patches(convolution: nn.Module, pixels: Tensor) -> Tensor:
    return convolution(pixels).flatten(2).mT


def build_center_crop_preprocessor(
    module: nn.Module, size: Sequence[int], data_config: dict[str, Any], origin: str
) -> ImagePreprocessor:
    """Builds a resize, center crop and normalization from `data_config`, which has the format of timm's."""
    from timm.data import create_transform
    from torchvision import transforms

    first_convolution = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    is_grayscale = first_convolution is not None and first_convolution.in_channels == 1
    if is_grayscale:
        data_config = data_config | {name: [float(np.mean(data_config[name]))] for name in ("mean", "std")}
    transform = create_transform(**data_config | {"input_size": (3, *size)})
    transform = transforms.Compose([transforms.Grayscale(), transform]) if is_grayscale else transform
    return ImagePreprocessor(transform, format_preprocessing(size, data_config["mean"], data_config["std"], origin))


def get_imagenet_labels(class_count: int) -> list[str] | None:
    """Returns the names of the ImageNet label set with `class_count` classes, or None if there is no such set.

    timm and torchvision store no class names, so a head of that size is assumed to predict that set.
    """
    if class_count < 1000:
        return None
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if (subset := infer_imagenet_subset({"num_classes": class_count})) is None:
        return None
    imagenet = ImageNetInfo(subset)
    descriptions = list(imagenet.label_descriptions())
    # The larger sets repeat descriptions, so each name starts with its WordNet id.
    return (
        descriptions
        if class_count == 1000
        else list(map(", ".join, zip(imagenet.label_names(), descriptions, strict=True)))
    )
