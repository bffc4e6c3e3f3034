"""Measures effective receptive fields from pixel gradients, and renders crops, activation maps and filters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, sqrt
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn

from cutaway.analyses.features.activations import LayerSpec, get_image_shape, visit_layer_activations
from cutaway.backends.precision import to_float64
from cutaway.data.batching import Batch, InputDataset
from cutaway.models.model import Model
from cutaway.report.page import encode_jpeg_data_url
from cutaway.runtime.context import RunContext

CROP_SIZE = 56
THUMBNAIL_SIZE = 112
MAPS_PER_LAYER = 8
MAX_FILTERS = 64
ENERGY_FRACTION = 0.95  # the fraction of the squared pixel gradient that an effective receptive field contains


@dataclass(frozen=True)
class ReceptiveField:
    """The effective receptive field of a layer: the square of an image on which one position mostly depends."""

    image_size: tuple[int, ...]
    grid: tuple[int, int]
    effective_size: float  # the side, in pixels, of the square that contains `ENERGY_FRACTION`
    center_offset: tuple[float, float] = (0, 0)  # from the center of the grid cell, caused by padding and strides
    max_cells: float = np.inf

    @property
    def crop_size(self) -> int:
        """The side of a crop in pixels. It spans at least three grid cells, to show a patch in context."""
        cell_size = self.image_size[0] / self.grid[0]
        return round(min(np.fmax(self.effective_size, 3 * cell_size), self.max_cells * cell_size, *self.image_size))

    def compute_center(self, position: Any) -> list[Any]:
        """Returns the [y, x] center, in pixels, for a flat grid index or an array of them."""
        cell = divmod(position, self.grid[1])
        return [
            (cell[axis] + 0.5) * self.image_size[axis] / self.grid[axis] + self.center_offset[axis] for axis in (0, 1)
        ]

    def compute_bounding_box(self, position: Any) -> dict[str, Any]:
        """Returns the crop's edges in pixels of the preprocessed image, shifted to lie within it."""
        top, left = (
            np.clip(np.round(center - self.crop_size / 2), 0, size - self.crop_size).astype(int)
            for center, size in zip(self.compute_center(position), self.image_size, strict=True)
        )
        return {"left": left, "top": top, "right": left + self.crop_size, "bottom": top + self.crop_size}


def measure_effective_receptive_field(
    model: Model, data: InputDataset, layer: LayerSpec, hits: pd.DataFrame, batch_size: int | None
) -> ReceptiveField:
    """Estimates the receptive field of `layer` from pixel gradients, as the median size and offset over `hits`."""
    assert layer.grid
    image_size, sizes, offsets = get_image_shape(model)[1:], [], []
    coordinates = np.indices(image_size) + 0.5
    for position, energy in zip(
        hits.position, compute_squared_pixel_gradients(model, data, layer, hits, batch_size), strict=True
    ):
        if energy.sum() > 0:
            center = (coordinates * energy).sum((1, 2)) / energy.sum()
            distances = np.abs(coordinates - center[:, None, None]).max(0)
            sizes.append(2 * compute_weighted_quantile(distances, energy, ENERGY_FRACTION) + 1)
            offsets.append(center - ReceptiveField(image_size, layer.grid, 0).compute_center(position))
    half_cell = image_size[0] / layer.grid[0] / 2
    size = float(np.minimum(np.median(sizes or [np.nan]), max(image_size)).round())
    offset = np.median(offsets or [(0, 0)], 0).clip(-half_cell, half_cell)
    # With attention, a position depends on the whole image after a few blocks, so an uncapped crop is uninformative.
    return ReceptiveField(
        image_size, layer.grid, size, tuple(offset), max_cells=5 if model.blocks[0].head_count else np.inf
    )


def compute_squared_pixel_gradients(
    model: Model, data: InputDataset, layer: LayerSpec, hits: pd.DataFrame, batch_size: int | None
) -> np.ndarray:
    """Returns the squared gradient of each hit's activation with respect to the pixels, as (hit, row, column)."""
    energies: list[Tensor] = []
    activations: list[Tensor] = []
    for batch in data.iter_batches(data.make_batch_indices(batch_size, hits.input.tolist())):
        batch_hits = hits[len(energies) :][: len(batch)]
        pixels = model.move_to_device(batch.inputs["pixel_values"]).clone().requires_grad_()
        visit_layer_activations(
            model, [layer], {"pixel_values": pixels}, lambda _, values: activations.append(values.clone()), grad=True
        )
        peaks = activations.pop()[range(len(batch_hits)), batch_hits.position.tolist(), batch_hits.channel.tolist()]
        energies.extend(to_float64(torch.autograd.grad(peaks.sum(), pixels)[0]).square().sum(1))
    return torch.stack(energies).cpu().numpy() if energies else np.empty(0)


def compute_weighted_quantile(values: np.ndarray, weights: np.ndarray, quantile: float) -> float:
    """Returns the inverted CDF at `quantile`. `np.quantile` accepts `weights` only from NumPy 2 on."""
    order = values.argsort(axis=None)
    cumulative = weights.ravel()[order].cumsum()
    return float(values.ravel()[order[np.searchsorted(cumulative / cumulative[-1], quantile)]])


def render_activation_maps_and_crops(
    context: RunContext, model: Model, data: InputDataset, layers: Sequence[LayerSpec], report_hits: pd.DataFrame
) -> dict[str, Any]:
    """Renders an activation map for each of `report_hits`, and for each layer a mosaic of its hits' crops."""
    assert model.vision
    activation_maps = compute_activation_maps(context, model, data, layers, report_hits)
    grids, crops, overlay_urls = {layer.index: layer.grid for layer in layers}, {}, {}
    for batch in data.iter_batches(data.make_batch_indices(indices=report_hits.input.unique().tolist())):
        for index, pixels in zip(batch.index, batch.inputs["pixel_values"], strict=True):
            image = Image.fromarray(model.vision.denormalize_image(pixels))
            thumbnail, scale = make_thumbnail(image), THUMBNAIL_SIZE / max(image.size)
            for hit in report_hits[report_hits.input == index].itertuples():
                box = hit.left, hit.top, hit.right, hit.bottom
                crops[hit.Index] = np.array(image.crop(box).resize((CROP_SIZE, CROP_SIZE), Image.Resampling.BICUBIC))
                scaled_box = [edge * scale for edge in box]
                overlay_urls[hit.Index] = encode_jpeg_data_url(
                    overlay_activation_map(thumbnail, activation_maps[hit.Index], grids[hit.layer], scaled_box)
                )
    examples: dict[str, Any] = {"hits": [{"map": overlay_urls[row]} for row in report_hits.index]}
    for layer_index, layer_hits in report_hits.groupby("layer"):
        tiles = [
            tile_images([crops[row] for row in channel_hits.index], 1)
            for _, channel_hits in layer_hits.groupby("channel", sort=False)
        ]
        examples[f"regions{layer_index}"] = tile_images(tiles, 8)
    return examples


def compute_activation_maps(
    context: RunContext, model: Model, data: InputDataset, layers: Sequence[LayerSpec], report_hits: pd.DataFrame
) -> dict[int, Tensor]:
    """Returns, by row of `report_hits`, the channel's activation at each position of the image.

    This is a second pass over those images, which stops at the deepest layer that each batch needs.
    """

    def measure_batch(batch: Batch) -> dict[int, Tensor]:
        hits, activation_maps = report_hits[report_hits.input.isin(batch.index)], {}

        def record_maps(layer: LayerSpec, activations: Tensor) -> None:
            for hit in hits[hits.layer == layer.index].itertuples():
                activation_maps[hit.Index] = activations[batch.index.index(hit.input), :, hit.channel].clone()

        visit_layer_activations(
            model, [layer for layer in layers if layer.index in hits.layer.array], batch.inputs, record_maps
        )
        return activation_maps

    input_indices = report_hits.groupby("input").layer.max().sort_values(kind="stable").index.tolist()
    return context.sum_batches(data, measure_batch, "activation maps", input_indices=input_indices)


def render_single_image_activation_maps(
    model: Model, data: InputDataset, layers: Sequence[LayerSpec], image_index: int, means: Mapping[int, Tensor]
) -> dict[str, Any]:
    """Renders, for each layer, the activation maps of the channels that most exceed their mean on one image."""
    assert model.vision
    inputs = data.load_batch([image_index]).inputs
    thumbnail = make_thumbnail(Image.fromarray(model.vision.denormalize_image(inputs["pixel_values"][0])))
    rows, layer_channels = [], []

    def render_layer(layer: LayerSpec, activations: Tensor) -> None:
        activations = activations[0].cpu()
        channels = (activations.amax(0) - means[layer.index]).argsort(descending=True)[:MAPS_PER_LAYER].tolist()
        overlays = [overlay_activation_map(thumbnail, activations[:, channel], layer.grid) for channel in channels]
        rows.append(tile_images([np.array(thumbnail), *overlays], 4, MAPS_PER_LAYER + 1))
        layer_channels.append(channels)

    visit_layer_activations(model, layers, inputs, render_layer)
    metadata = {"name": data.names[image_index], "channels": layer_channels, "columns": MAPS_PER_LAYER + 1}
    return {"maps": tile_images(rows, 4, 1), "maps_about": metadata}


def render_first_layer_filters(model: Model) -> dict[str, Any]:
    """Renders the largest-norm filters of the input convolution, each scaled separately with zero as gray."""
    channel_count = get_image_shape(model)[0]
    candidates = (
        module
        for module in model.module.modules()
        if isinstance(module, nn.Conv2d) and module.weight.shape[1] == channel_count
    )
    if channel_count not in (1, 3) or (convolution := next(candidates, None)) is None or convolution.weight.is_meta:
        return {}
    weights = convolution.weight.detach().float().cpu()
    weights = weights[weights.flatten(1).norm(dim=1).argsort(descending=True)[:MAX_FILTERS]]
    scaled = 127.5 + 127.5 * weights / weights.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-12)
    tiles = scaled.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).round().byte().numpy()
    zoom = ceil(CROP_SIZE / tiles.shape[1])
    mosaic = tile_images([tile.repeat(zoom, 0).repeat(zoom, 1) for tile in tiles], 4, min(len(tiles), 16))
    return {"filters": mosaic, "filter_counts": [len(tiles), len(convolution.weight)]}


def make_thumbnail(image: Image.Image) -> Image.Image:
    return image.resize([max(round(side * THUMBNAIL_SIZE / max(image.size)), 1) for side in image.size])


def overlay_activation_map(
    thumbnail: Image.Image, activations: Tensor, grid: Any, box: Sequence[float] = ()
) -> np.ndarray:
    """Blends a heatmap of `activations`, scaled from their median to their maximum, over `thumbnail` in grayscale."""
    values = activations.view(grid).nan_to_num(0, 0, 0).float()
    intensity = ((values - values.median()) / (values.max() - values.median()).clamp(min=1e-12)).clamp(0, 1)
    alpha = np.asarray(Image.fromarray(intensity.numpy()).resize(thumbnail.size, Image.Resampling.BILINEAR))[..., None]
    grayscale = 20 + 0.6 * np.asarray(thumbnail.convert("L"))[..., None]
    heatmap = np.concatenate([np.full_like(alpha, 255), 70 + 170 * alpha**2, 90 * alpha**4], -1)
    overlay = Image.fromarray((grayscale + 0.85 * alpha**0.8 * (heatmap - grayscale)).astype(np.uint8))
    if box:
        clipped_box = [min(edge, side - 1) for edge, side in zip(box, 2 * thumbnail.size, strict=True)]
        ImageDraw.Draw(overlay).rectangle(clipped_box, outline="white")
    return np.array(overlay)


def tile_images(tiles: Sequence[np.ndarray], gap: int, column_count: int | None = None) -> np.ndarray:
    """Arranges `tiles` in a row-major grid, separated by `gap` white pixels."""
    column_count = column_count or ceil(sqrt(len(tiles)))
    height, width = (max(tile.shape[axis] for tile in tiles) + gap for axis in (0, 1))
    mosaic = np.full((ceil(len(tiles) / column_count) * height - gap, column_count * width - gap, 3), 255, np.uint8)
    for index, tile in enumerate(tiles):
        row, column = divmod(index, column_count)
        mosaic[row * height :, column * width :][: tile.shape[0], : tile.shape[1]] = tile
    return mosaic
