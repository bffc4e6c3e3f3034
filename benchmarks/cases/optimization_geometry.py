"""Cases for `landscape`, with a loop that sets the weights and runs the model as the peer, and for `shatter`."""

import copy
from functools import cache
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from case_registry import Peer, Workload, load_cached_model, register_case
from inputs import TEMPORARY_DIRECTORY, load_image_batches, write_images
from torch.fx.experimental.optimization import fuse

import cutaway
from cutaway.analyses.landscape.surface import build_random_slice, parse_block_range
from cutaway.models.nets.convnet import ConvConfig, ConvNet

RESNET = "timm/resnet18.a1_in1k"
CLASS_NAMES = ("astronaut", "chelsea", "coffee", "rocket")
GRID_SIZE, BATCH_SIZE = 7, 32


@cache
def save_small_resnet() -> str:
    """Saves a ResNet of eight blocks for 32 x 32 images, and returns its directory."""
    torch.manual_seed(0)
    module = ConvNet(ConvConfig(depth=18, labels=CLASS_NAMES))
    torch.optim.swa_utils.update_bn([torch.randn(BATCH_SIZE, 3, 32, 32)], module)
    module.save(TEMPORARY_DIRECTORY / "resnet")
    return str(TEMPORARY_DIRECTORY / "resnet")


def build_landscape_workload(scale: int, block_spec: str) -> Workload:
    """Builds a workload that evaluates a 2D slice of the loss. `block_spec` is the value of the `over` option."""
    image_count = BATCH_SIZE * scale
    model, directory = cutaway.load(save_small_resnet()), write_images(image_count)
    batches = load_image_batches(model, directory, BATCH_SIZE)
    perturbed_layers = parse_block_range(block_spec, model.depth)  # None if all weights are perturbed
    labels = torch.arange(len(CLASS_NAMES), device=model.device).repeat_interleave(image_count // len(CLASS_NAMES))
    module, start_layer = copy.deepcopy(model.module), perturbed_layers[0] if perturbed_layers else 0
    prefix, suffix = (
        fuse(torch.nn.Sequential(*submodules).eval()).to(memory_format=torch.channels_last)
        for submodules in ([module.stem, *module.blocks[:start_layer]], module.blocks[start_layer:])
    )

    @torch.inference_mode()
    def run_lower_bound() -> None:
        """Runs the grid with BatchNorm fused in advance. An unperturbed prefix runs once per batch."""
        for batch in batches:
            hidden_states = None
            for _ in range(GRID_SIZE**2):
                if hidden_states is None or not perturbed_layers:
                    hidden_states = prefix(batch.contiguous(memory_format=torch.channels_last))
                suffix(hidden_states)

    directions = build_random_slice(model, perturbed_layers, axis_count=2, seed=0).directions
    original_weights = {weight: weight.detach().clone() for weight in directions}

    @torch.no_grad()
    def run_peer() -> list[float]:
        losses = []
        for x, y in product(np.linspace(-0.5, 0.5, GRID_SIZE), repeat=2):
            for weight, (x_direction, y_direction) in directions.items():
                weight.copy_(original_weights[weight] + x * x_direction + y * y_direction)
            losses.append(F.cross_entropy(torch.cat([model.module(batch) for batch in batches]), labels).item())
        return losses

    options = {"data": directory, "grid": GRID_SIZE, "radius": 0.5, "over": [block_spec]}
    peer = Peer("the usual loop", run_peer, lambda result: result.tables["surface"].loss)
    description = f"small ResNet, {block_spec} blocks, {GRID_SIZE} x {GRID_SIZE}, {image_count} images"
    return Workload(
        "landscape", description, run_lower_bound, arguments=[save_small_resnet()], options=options, peer=peer
    )


@register_case("landscape_all")
def build_landscape_all_workload(scale: int) -> Workload:
    return build_landscape_workload(scale, "all")


@register_case("landscape_late")
def build_landscape_late_workload(scale: int) -> Workload:
    return build_landscape_workload(scale, "late")


@register_case("shatter_untrained")
def build_shatter_untrained_workload(scale: int) -> Workload:
    draw_count, activations_and_derivatives = 6 * scale, torch.randn(2 * 256, 200)

    def run_lower_bound() -> None:
        for _ in range(draw_count * 50):
            weights = torch.randn(200, 200)
            for _architecture in range(4):
                F.linear(activations_and_derivatives, weights)

    return Workload("shatter", f"{4 * draw_count} nets of 50 layers", run_lower_bound, options={"draws": draw_count})


@register_case("shatter_images")
def build_shatter_images_workload(scale: int) -> Workload:
    model, directory, point_count = load_cached_model(RESNET), write_images(2 * scale, class_count=2), 15
    module = copy.deepcopy(model.module).requires_grad_(False).to(memory_format=torch.channels_last)
    pixels = torch.randn(4, 3, 224, 224, device=model.device).contiguous(memory_format=torch.channels_last)
    gradient_count = scale * (point_count + 1)

    def run_lower_bound() -> None:
        for _ in range(gradient_count // len(pixels)):
            torch.autograd.grad(module(pixels.requires_grad_()).sum(), pixels)

    options = {"data": directory, "draws": scale, "points": point_count}
    return Workload("shatter", f"ResNet-18, {gradient_count} points", run_lower_bound, [RESNET], options=options)
