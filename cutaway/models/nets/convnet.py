"""A small convolutional network, plain or residual (He et al., arXiv 1512.03385, section 4.2)."""

import json
from collections import OrderedDict
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from safetensors.torch import save_file
from torch import Tensor, nn

from cutaway.errors import CutawayError, get_error_first_line, raise_unless
from cutaway.models.adapters.hub import Checkpoint
from cutaway.models.adapters.image_libraries import build_image_model_spec
from cutaway.models.adapters.state_dicts import StateDicts, load_weights_strict, read_state_dicts
from cutaway.models.model import ModelSpec
from cutaway.models.vision import ImagePreprocessor, ImageSize, format_preprocessing

CONVNET_MODEL_TYPE, WEIGHTS_FILENAME = "cutaway-convnet", "model.safetensors"
STAGE_COUNT = 3
INIT_GAINS = {"he": 2.0, "xavier": 1.0}  # a weight's variance, times its fan-in


@dataclass(frozen=True)
class ConvConfig:
    """The architecture and input format of a `ConvNet`, saved as config.json."""

    depth: int = 20  # weight layers: the stem, two per block, and the classifier head
    residual: bool = True
    batch_norm: bool = True
    init: str = "he"
    width: int = 16  # channels in the first stage; each later stage doubles them and halves the resolution
    labels: tuple[str, ...] = tuple("0123456789")
    image_size: ImageSize = (32, 32)
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.25, 0.25, 0.25)
    data: str | None = None  # the built-in data that it was trained on, if any

    def __post_init__(self) -> None:
        raise_unless(
            self.depth >= 8 and self.depth % 2 == 0,
            f"A depth must be even and at least 8, such as 8, 20 or 56, got {self.depth}.",
        )
        raise_unless(self.width > 0, f"`width` must be positive, got {self.width}.")
        raise_unless(self.init in INIT_GAINS, f"`init` must be one of {', '.join(INIT_GAINS)}, got {self.init!r}.")

    @property
    def block_widths(self) -> list[int]:
        """Returns each block's channel count. If the stages cannot be equally long, the earlier ones are longer."""
        return sorted(self.width << (block % STAGE_COUNT) for block in range(self.depth // 2 - 1))

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Converts pixel values from 0 to 255 into normalized network inputs."""
        mean, std = (torch.tensor(values, device=pixels.device)[:, None, None] for values in (self.mean, self.std))
        return (pixels / 255 - mean) / std


def image_to_uint8(image: Image.Image, size: ImageSize) -> Tensor:
    """Center-crops and resizes an RGB image to a (channel, height, width) uint8 tensor."""
    fitted = ImageOps.fit(image, (size[1], size[0]), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(fitted)).permute(2, 0, 1)


def _build_conv_layer(config: ConvConfig, in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    # Zero padding reduces the input variance at the border. Without BatchNorm to compensate, the activations of a
    # small image would vanish under any initialization.
    padding = "zeros" if config.batch_norm else "replicate"
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=not config.batch_norm, padding_mode=padding)  # type: ignore[arg-type]
    norm = {"norm": nn.BatchNorm2d(out_channels)} if config.batch_norm else {}
    return nn.Sequential(OrderedDict(conv=conv, **norm))


class ConvBlock(nn.Module):
    """Two convolutional layers. The shortcut has no weights, so plain and residual blocks have the same parameters."""

    def __init__(self, config: ConvConfig, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.is_residual, self.added_channels = config.residual, out_channels - in_channels
        self.first = _build_conv_layer(config, in_channels, out_channels, stride=out_channels // in_channels)
        self.second = _build_conv_layer(config, out_channels, out_channels)

    def forward(self, hidden_states: Tensor) -> Tensor:
        branch = self.second(self.first(hidden_states).relu_())
        if not self.is_residual:
            return branch.relu_()
        if self.added_channels:
            hidden_states = F.pad(hidden_states[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added_channels))
        return branch.add_(hidden_states).relu_()


class ConvNet(nn.Module):
    """Maps normalized images to class logits."""

    def __init__(self, config: ConvConfig) -> None:
        super().__init__()
        self.config, widths = config, [config.width, *config.block_widths]
        self.stem = _build_conv_layer(config, 3, config.width).append(nn.ReLU(inplace=True))
        self.blocks = nn.Sequential(
            *(ConvBlock(config, in_channels, out_channels) for in_channels, out_channels in pairwise(widths))
        )
        self.head = nn.Linear(widths[-1], len(config.labels))
        for layer in self.list_weight_layers():
            nn.init.normal_(layer.weight, std=(INIT_GAINS[config.init] / layer.weight[0].numel()) ** 0.5)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        # Scale the residual branches, or the activation variance grows with depth and a short run is spent undoing
        # that. A plain network needs no scaling: its next BatchNorm would cancel it.
        for name, weight in self.blocks.named_parameters():
            if config.residual and name.endswith("second.norm.weight"):
                nn.init.constant_(weight, len(self.blocks) ** -0.5)

    def list_weight_layers(self) -> list[nn.Conv2d | nn.Linear]:
        """Returns the layers that count toward the depth, from input to output."""
        return [layer for layer in self.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(pixels)).mean((2, 3)))

    def save(self, directory: str | Path) -> None:
        """Writes a checkpoint to `directory` that `cutaway.load` can load."""
        (directory := Path(directory)).mkdir(parents=True, exist_ok=True)
        config = {"model_type": CONVNET_MODEL_TYPE, **asdict(self.config)}
        (directory / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        save_file({name: value.contiguous() for name, value in self.state_dict().items()}, directory / WEIGHTS_FILENAME)


@torch.no_grad()
def pad_with_identity_layers(shallow: ConvNet, depth: int) -> ConvNet:
    """Returns a plain network of `depth` layers that is equivalent to `shallow`: each stage ends in identity layers."""
    raise_unless(not shallow.config.residual, "Only a plain network can be padded with identity layers.")
    raise_unless(
        depth >= shallow.config.depth, f"A network of {shallow.config.depth} layers cannot be padded to {depth}."
    )
    with torch.random.fork_rng([]):
        deep = ConvNet(replace(shallow.config, depth=depth))
    for layer in deep.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.dirac_(layer.weight)  # its input is non-negative, so the next ReLU is an identity too
        elif isinstance(layer, nn.BatchNorm2d):
            layer.get_buffer("running_var").fill_(1 - layer.eps)
    deep.stem.load_state_dict(shallow.stem.state_dict())
    deep.head.load_state_dict(shallow.head.state_dict())
    for index, (block, width) in enumerate(zip(shallow.blocks, shallow.config.block_widths, strict=True)):
        index_in_stage = index - shallow.config.block_widths.index(width)
        deep.blocks[deep.config.block_widths.index(width) + index_in_stage].load_state_dict(block.state_dict())
    return deep.eval()


def load_convnet(checkpoint: Checkpoint, weights: StateDicts | None) -> tuple[nn.Module, list[str]]:
    """Loads a saved `ConvNet`, from `weights` if given. Returns it and notes for the report."""
    config_fields = {
        name: tuple(value) if isinstance(value, list) else value for name, value in checkpoint.config.items()
    }
    del config_fields["model_type"]
    try:
        module = ConvNet(ConvConfig(**config_fields))  # type: ignore[arg-type]
    except TypeError as error:
        raise CutawayError(f"The config.json of {checkpoint.name} is invalid: {get_error_first_line(error)}") from error
    if weights is None:
        file = Path(checkpoint.name, WEIGHTS_FILENAME)
        if checkpoint.revision:
            from huggingface_hub import hf_hub_download

            file = Path(hf_hub_download(checkpoint.name, WEIGHTS_FILENAME, revision=checkpoint.revision))
        weights = read_state_dicts(str(file))
    return module, load_weights_strict(module, weights)


def build_convnet_model_spec(module: ConvNet, size: ImageSize | None, vision: ImagePreprocessor | None) -> ModelSpec:
    """Describes a `ConvNet`, by default with the preprocessing that it was trained with."""
    config, image_size = module.config, size or module.config.image_size
    vision = vision or ImagePreprocessor(
        lambda image: config.normalize_pixels(image_to_uint8(image, image_size)),
        format_preprocessing(image_size, config.mean, config.std, "its own training data"),
    )
    spec = build_image_model_spec(module, vision, list(config.labels))
    spec.name = f"{'residual' if config.residual else 'plain'}-{config.depth}"
    spec.blocks, spec.default_data = ["blocks"], config.data
    return spec
