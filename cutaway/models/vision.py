"""Image preprocessing, and the token layout of a vision transformer."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cutaway.errors import UnsupportedModelError, raise_unless
from cutaway.hooks.network import Network
from cutaway.hooks.sites import RESID_PRE

ImageSize = tuple[int, int]  # height, width
REGISTER_NAME_PATTERN = r"\b(reg|register|storage)_tokens?$"


@dataclass(frozen=True)
class ImagePreprocessor:
    """A model's image transform, with a description for reports."""

    transform: Callable[[Image.Image], Tensor]  # maps an RGB image to (channel, height, width)
    description: str
    error_message: str = ""  # why `transform` is a placeholder that must not be applied to the user's images
    source: Any = None  # the `transform` argument that it was built from, if any
    processor: Any = None  # a transformers image processor whose defaults equal `transform`, if there is one

    def is_equivalent_to(self, transform: Callable[[Image.Image], Tensor]) -> bool:
        """Returns whether `transform` gives the same tensor on a test image that is not square."""
        image = Image.fromarray(np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8))
        return torch.equal(self.transform(image), transform(image))

    def make_example_inputs(self) -> dict[str, Tensor]:
        noise = np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8)
        return {"pixel_values": self.transform(Image.fromarray(noise).resize((256, 256)))[None]}

    def denormalize_image(self, pixels: Tensor) -> np.ndarray:
        """Inverts normalization, and returns the crop that the model received as (height, width, 3) uint8."""
        black, white = self._pixel_value_range
        colors = ((pixels.float().cpu() - black) / (white - black)).clamp(0, 1).expand(3, -1, -1)
        return (255 * colors).round().byte().permute(1, 2, 0).numpy()

    @cached_property
    def _pixel_value_range(self) -> list[Tensor]:
        solid_images = (Image.new("RGB", (256, 256), color) for color in ("black", "white"))
        return [self.transform(image).mean((1, 2), keepdim=True) for image in solid_images]


@dataclass(frozen=True)
class TokenLayout:
    """The token order: `prefix` non-patch tokens, ending in `registers` registers, then patches in row-major order."""

    prefix: int
    registers: int
    grid: ImageSize
    patch: ImageSize  # stride between patches, in pixels
    final_norm: str | None  # path of the module that normalizes all tokens after the last block

    @property
    def has_class_token(self) -> bool:
        return self.prefix > self.registers

    @property
    def prefix_names(self) -> list[str]:
        non_register_count = self.prefix - self.registers
        names = ["class token", "distillation token"][:non_register_count] + [
            f"token {position}" for position in range(2, non_register_count)
        ]
        return names + [f"register {index}" for index in range(self.registers)]

    def crop_to_patch_grid(self, pixels: Tensor) -> Tensor:
        """Crops (..., height, width) `pixels` to whole patches, dropping the remainder at the right and bottom."""
        return pixels[..., : self.grid[0] * self.patch[0], : self.grid[1] * self.patch[1]]


def infer_token_layout(network: Network, vision: ImagePreprocessor | None, model_name: str) -> TokenLayout:
    """Infers the token layout of a vision transformer.

    The grid is the output size of the last convolution before the blocks, or else follows from the token count.
    Perturbing pixels and observing which tokens change verifies that the patches come last, in row-major order.

    Raises:
        UnsupportedModelError: If `network` is not a vision transformer with one such grid in all blocks.
    """
    error_prefix = f"{model_name} is not a vision transformer with one grid of patches throughout"
    shapes = {block.input_shape for block in network.blocks} | {network.blocks[-1].output_shape}
    if not (vision and len(shapes) == 1 and len(shape := shapes.pop()) == 3):
        raise UnsupportedModelError(f"{error_prefix}.")
    pixels = vision.make_example_inputs()["pixel_values"]
    height, width = pixels.shape[-2:]
    corner_perturbed = pixels.clone()
    corner_perturbed[..., : max(height // 4, 1), width // 2 :] += 1 + pixels.std()
    hidden_states, convolutions = _record_patch_embedding(network, torch.cat([pixels, -1 - pixels, corner_perturbed]))
    if convolutions:
        patch_convolution, (rows, columns) = convolutions[-1]
    else:  # a linear layer embeds square patches: the smallest ones that the stream has room for
        sides = (side for side in range(1, height + 1) if height % side == width % side == 0)
        side = next((side for side in sides if height * width // side**2 <= shape[1]), height)
        rows, columns = height // side, width // side
    prefix = shape[1] - rows * columns
    full_change, corner_change = (hidden_states[1:] - hidden_states[0]).float().norm(dim=-1)
    row, column = divmod(int(corner_change.argmax()) - prefix, columns)
    is_row_major = 0 <= row <= rows // 3 and column >= (columns - 1) // 2
    if prefix < 0 or not (is_row_major and full_change[prefix:].all()):
        raise UnsupportedModelError(f"{error_prefix}: the patches are not its last tokens in row-major order.")
    register_weights = [
        weight for name, weight in network.module.named_parameters() if re.search(REGISTER_NAME_PATTERN, name)
    ]
    register_count = min(sum(weight.numel() for weight in register_weights) // shape[2], prefix)
    stride = patch_convolution.stride if len(convolutions) == 1 else (height // rows, width // columns)
    norm_paths = (
        call.path
        for call in network.readout_calls
        if "Norm" in type(call.module).__name__ and call.output.shape == shape
    )
    return TokenLayout(prefix, register_count, (rows, columns), (stride[0], stride[1]), next(norm_paths, None))


def _record_patch_embedding(network: Network, pixels: Tensor) -> tuple[Tensor, list[tuple[Any, ImageSize]]]:
    """Returns the first block's input, and each convolution before that block with its output size."""
    paths = [call.path for call in network.stem_calls if isinstance(call.module, nn.Conv2d)]
    with network.suspend_hooks(), network.record(*paths, f"blocks.0.{RESID_PRE}") as cache:
        network({"pixel_values": pixels}, stop=0)
    grids = [(network.module.get_submodule(path), (cache[path].shape[-2], cache[path].shape[-1])) for path in paths]
    return cache[f"blocks.0.{RESID_PRE}"], grids


def parse_image_size(image_size: Sequence[int] | int | None) -> ImageSize | None:
    """Converts a side length or (height, width) to (height, width). Passes None through."""
    if image_size is None:
        return None
    sides = [image_size] if isinstance(image_size, int) else list(image_size)
    raise_unless(len(sides) in (1, 2), f"`image_size` must be SIDE or HEIGHT,WIDTH, got {len(sides)} values.")
    raise_unless(
        all(1 <= side <= 4096 for side in sides),
        f"Each side of `image_size` must be 1 to 4096 pixels, got {image_size}.",
    )
    return sides[0], sides[-1]


def format_preprocessing(
    size: Sequence[int], mean: Sequence[float] | None, std: Sequence[float] | None, origin: str
) -> str:
    """Formats the description of a preprocessing for run.json. `origin` names the source of the settings."""
    normalization = (
        f"mean {format_channel_values(mean)}, deviation {format_channel_values(std)}"
        if mean and std
        else "not normalised"
    )
    return f"{size[0]} x {size[1]} pixels, {normalization} ({origin})"


def format_channel_values(values: Sequence[float]) -> str:
    return " ".join(f"{value:.3g}" for value in torch.tensor(values).flatten().tolist())
