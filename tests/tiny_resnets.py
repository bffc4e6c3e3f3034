"""Tiny ResNets with non-identity BatchNorm statistics, and a reference implementation of their forward pass."""

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

import cutaway

RESNET_LIBRARIES = ("timm", "torchvision", "transformers")
RESNET_TRANSFORM = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])


def build_resnet_module(library, class_count=5):
    """Builds a ResNet with the blocks 0-1, 2-3, 4 and 5 in four stages. Blocks 2, 4 and 5 downsample."""
    torch.manual_seed(0)
    if library == "timm":
        from timm.models.resnet import Bottleneck, ResNet

        module = ResNet(
            Bottleneck, (2, 2, 1, 1), num_classes=class_count, channels=(8, 8, 16, 16), zero_init_last=False
        )
    elif library == "torchvision":
        from torchvision.models.resnet import Bottleneck, ResNet

        module = ResNet(Bottleneck, [2, 2, 1, 1], num_classes=class_count, width_per_group=4)
    else:
        from transformers import ResNetConfig, ResNetForImageClassification

        sizes = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [2, 2, 1, 1]}
        module = ResNetForImageClassification(ResNetConfig(**sizes, num_labels=class_count))
    for submodule in module.modules():
        if isinstance(submodule, nn.BatchNorm2d):
            submodule.running_mean.normal_(0, 0.1), submodule.running_var.uniform_(0.5, 1.5)
            submodule.weight.data.uniform_(0.5, 1), submodule.bias.data.normal_(0, 0.1)
    return module.eval()


def build_resnet_model(library="timm"):
    return cutaway.load(build_resnet_module(library), transform=RESNET_TRANSFORM)


def make_noise_images(count, seed=0):
    noise = np.random.default_rng(seed).integers(256, size=(count, 4, 4, 3), dtype=np.uint8)
    return [Image.fromarray(pixels).resize((32, 32)) for pixels in noise]


def compute_reference_logits(module, pixels, deleted=(), order=range(6)):
    """Runs the blocks in `order` without cutaway. A block in `deleted` is reduced to its shortcut."""
    if hasattr(module, "resnet"):
        blocks = [block for stage in module.resnet.encoder.stages for block in stage.layers]
        stream = module.resnet.embedder(pixels)
    else:
        blocks = [*module.layer1, *module.layer2, *module.layer3, *module.layer4]
        stream = module.maxpool(module.bn1(module.conv1(pixels)).relu())
    for layer in order:
        block = blocks[layer]
        shortcut = getattr(block, "shortcut", None) or getattr(block, "downsample", None) or nn.Identity()
        stream = shortcut(stream).relu() if layer in deleted else block(stream)
    return (module.classifier if hasattr(module, "resnet") else module.fc)(stream.mean((2, 3)))


class CustomResidualNet(nn.Module):
    """A user-defined residual network whose blocks are attributes, not items of a ModuleList."""

    def __init__(self, shortcuts=True):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = nn.Linear(6, 12), nn.Linear(12, 3)
        self.a, self.b, self.c = (CustomResidualBlock(shortcuts) for _ in range(3))

    def forward(self, points):
        return self.head(self.c(self.b(self.a(self.stem(points)))))


class CustomResidualBlock(nn.Module):
    def __init__(self, shortcut):
        super().__init__()
        self.shortcut, self.linear = shortcut, nn.Linear(12, 12)

    def forward(self, stream):
        update = self.linear(stream).tanh()
        return stream + update if self.shortcut else update
