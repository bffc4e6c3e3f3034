"""Image preprocessing from transformers image processors or a user's transform, at any input size."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from PIL import Image, ImageOps
from torch import Tensor, nn

from cutaway.errors import CutawayError, raise_unless
from cutaway.models.adapters.transformers_files import suppress_transformers_logging
from cutaway.models.vision import ImagePreprocessor, ImageSize, format_preprocessing, parse_image_size

CONVNEXT_WARP_SIZE = 384  # from this size on, a processor with `crop_pct` resizes without cropping


def load_image_preprocessor(
    name: str, commits: Sequence[str], size: ImageSize | None, module: Any, notes: list[str]
) -> ImagePreprocessor:
    """Loads the image processor of the checkpoint `name`. `commits` are the hub commits that `module` may come from.

    If there is none, or the commits disagree, ImageNet's settings are used for tracing. Reading images with them is an
    error, unless `module` is untrained, in which case any preprocessing is valid.
    """
    processors = [load_saved_processor(name, commit) for commit in commits or [None]]  # type: ignore[list-item]
    is_ambiguous = len({processor and processor.to_json_string() for processor in processors}) > 1
    if processors[0] is not None and not is_ambiguous:
        return build_fixed_size_preprocessor(processors[0], size, type(processors[0]).__name__)
    vision = build_fixed_size_preprocessor(build_imagenet_processor(module), size, "assumed")
    cause = "has cached revisions whose image processors differ" if is_ambiguous else "comes with no image processor"
    if is_ambiguous or has_trained_normalization_layers(module):
        return replace(
            vision,
            error_message=f"{name or 'The model'} {cause}. Give `transform`: the name or directory of a processor, "
            "or 'imagenet' for ImageNet's mean and standard deviation.",
        )
    notes.append("The model is untrained and has no image processor, so ImageNet's normalization is assumed.")
    return vision


def has_trained_normalization_layers(module: nn.Module) -> bool:
    """Returns whether any normalization layer's parameters differ from a constant initialization."""
    norms = (layer for layer in module.modules() if "Norm" in type(layer).__name__)
    weights = (weight for layer in norms for weight in layer.parameters(recurse=False) if not weight.is_meta)
    return any(bool(weight.min() != weight.max()) for weight in weights)


def resolve_image_preprocessor(transform: Any, size: ImageSize | None, module: nn.Module) -> ImagePreprocessor:
    """Builds a preprocessor from a function, an image processor, its name or directory, or "imagenet"."""
    processor = getattr(transform, "image_processor", transform)  # a CLIPProcessor also holds a tokenizer
    origin = type(processor).__name__
    if transform == "imagenet":
        processor, origin = build_imagenet_processor(module), "ImageNet's"
    elif isinstance(transform, str | os.PathLike):
        name, _, revision = (
            os.fspath(transform).partition("@") if not os.path.exists(transform) else (transform, "", "")
        )
        processor, origin = load_saved_processor(str(name), revision or None), f"that of {transform}"
        raise_unless(processor, f"`transform='{transform}'` has no image processor.")
    if hasattr(processor, "image_mean"):
        return replace(build_fixed_size_preprocessor(processor, size, origin), source=transform)
    vision = ImagePreprocessor(transform, "the transform that was given", source=transform)
    if size and (actual := tuple(vision.make_example_inputs()["pixel_values"].shape[-2:])) != size:
        raise CutawayError(
            f"`transform` returns images of size {actual}, but `image_size` is {size}. Resize inside the transform."
        )
    return vision


def build_fixed_size_preprocessor(processor: Any, size: ImageSize | None, origin: str) -> ImagePreprocessor:
    """Wraps a transformers image processor so that all images get one size: `size`, or the processor's default."""

    def transform_image(image: Image.Image) -> Tensor:
        overrides = compute_resize_settings(processor, image, size) if size else {}
        if size and (crop_fraction := getattr(processor, "crop_pct", None)):  # it would crop to a square
            if dict(processor.size).get("shortest_edge", 0) >= CONVNEXT_WARP_SIZE:
                warped = image.resize(size[::-1], processor.resample)
                return processor(warped, return_tensors="pt", do_resize=False)["pixel_values"][0]
            fitted = ImageOps.fit(
                image, (round(size[1] / crop_fraction), round(size[0] / crop_fraction)), processor.resample
            )
            image, overrides["do_resize"] = fitted, False
        return processor(image, return_tensors="pt", **overrides)["pixel_values"][0]

    square_shape, wide_shape = (transform_image(Image.new("RGB", (width, 256))).shape[1:] for width in (256, 512))
    if square_shape != wide_shape:  # preserving aspect ratios would prevent batching and a fixed patch grid
        size = (square_shape[0], square_shape[1])
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (None, None)
    description = format_preprocessing(square_shape, mean, std, origin)
    return ImagePreprocessor(transform_image, description, processor=None if size else processor)


def load_saved_processor(name: str, revision: str | None) -> Any:
    """Returns the image processor of the checkpoint `name`, or None if it has none."""
    from transformers import AutoImageProcessor

    try:
        with suppress_transformers_logging():
            return (
                AutoImageProcessor.from_pretrained(name, revision=revision, trust_remote_code=False) if name else None
            )
    except (OSError, ValueError):
        return None


def build_imagenet_processor(module: Any) -> Any:
    """Builds a processor with ImageNet's normalization, at `module`'s input size or else 224 x 224."""
    from transformers import ViTImageProcessor
    from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

    config_size = getattr(getattr(module, "config", module), "image_size", None)  # transformers and torchvision
    timm_size = getattr(getattr(module, "patch_embed", None), "img_size", None)
    height, width = parse_image_size(config_size or timm_size) or (224, 224)
    return ViTImageProcessor(
        size={"height": height, "width": width}, image_mean=IMAGENET_DEFAULT_MEAN, image_std=IMAGENET_DEFAULT_STD
    )


def compute_resize_settings(processor: Any, image: Image.Image, size: ImageSize) -> dict[str, Any]:
    """Scales the processor's settings to `size`, preserving its resize mode and its ratio of resize to crop size."""
    default_size, crop_size = dict(processor.size), dict(processor.crop_size) if processor.do_center_crop else None
    target = {"height": size[0], "width": size[1]}
    if "height" in default_size:
        margins = {side: default_size[side] / crop_size[side] if crop_size else 1 for side in target}
        resize = {side: round(target[side] * margins[side]) for side in target}
    else:
        margin = default_size["shortest_edge"] / crop_size["height"] if crop_size else 1
        scale = margin * max(size[0] / image.height, size[1] / image.width)
        resize = {"shortest_edge": math.ceil(min(image.size) * scale - 1e-6)}
    return {"do_resize": True, "size": resize, "do_center_crop": True, "crop_size": target}
