"""Exports patch features and outlier masks, with or without a test-time register, to memory or to disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import write_array_header_1_0
from tqdm.auto import tqdm

from cutaway.analyses.registers.extraction import NormExtractor
from cutaway.backends.memory import require_memory
from cutaway.data.batching import InputDataset
from cutaway.errors import raise_unless
from cutaway.models.loading import ModelSource
from cutaway.models.registers import RegisterNeurons, get_stream_width
from cutaway.probes.norms import OutlierRule
from cutaway.runtime.config import MODEL_AND_DATA_OPTIONS
from cutaway.runtime.context import RunContext


@dataclass(frozen=True)
class PatchFeatures:
    """The return value of `patch_features`.

    Attributes:
        features: A float32 array of shape (image, row, column, width).
        outliers: A mask of shape (image, row, column), true where the patch is an outlier at any layer.
        names: The name of each image.
        labels: The label of each image, or None if the data has no labels.
        notes: Notes from loading, such as skipped images or assumed preprocessing.
    """

    features: np.ndarray
    outliers: np.ndarray
    names: list[str]
    labels: list[str] | None
    notes: list[str]


def patch_features(
    model: ModelSource,
    data: Any = None,
    *,
    neurons: Any = None,
    layer: int | None = None,
    ratio: float = OutlierRule.ratio,
    norm: float | None = None,
    **options: Any,
) -> PatchFeatures:
    """Computes every image's patch features and outlier mask.

    Args:
        model: A vision transformer: a hub name, a path or a live module.
        data: Images; the built-in photographs by default.
        neurons: Register neurons to move to a test-time register: a `RegisterNeurons`, the path of a neurons.json, or
            a run of `registers`. By default, no register is added.
        layer: Read the residual stream after this block, instead of the final features.
        ratio: A patch is an outlier if its norm exceeds this multiple of the median norm in its image.
        norm: An absolute norm threshold for outliers, which replaces `ratio`.
        options: `device`, and the model and data options of `cutaway.registers`.

    Returns:
        The features and masks as arrays in memory, with the images' names and labels.

    Raises:
        TypeError: If `options` has an unknown key.
        CutawayError: If an argument is invalid, `model` is not a vision transformer, the activations are not finite,
            or the features do not fit in memory.
    """
    for name in sorted(options.keys() - {"device", *MODEL_AND_DATA_OPTIONS}):
        raise TypeError(f"patch_features() got an unexpected keyword argument {name!r}")
    context = RunContext.from_options(options)
    outlier_rule = OutlierRule(ratio, norm)
    register_neurons = None if neurons is None else RegisterNeurons.load(neurons)
    extractor = NormExtractor(context.load_model(model), outlier_rule, layer)
    raise_unless(extractor.model.vision, f"{extractor.model.name} is not an image model, so it has no patches.")
    images = context.load_data(extractor.model, data)
    shape = get_patch_feature_shape(extractor, images)
    hint = "Call cutaway.registers with `export`, which streams them to disk."
    require_memory(4 * int(np.prod(shape)), f"An array of {shape} features", hint)
    features, outliers = np.empty(shape, np.float32), np.empty(shape[:-1], bool)
    for indices, batch_features, mask in iter_patch_features(extractor, images, register_neurons, context.batch_size):
        features[indices], outliers[indices] = batch_features, mask
    return PatchFeatures(features, outliers, images.names, images.labels, extractor.model.notes + images.notes)


def write_patch_features(
    extractor: NormExtractor,
    data: InputDataset,
    register_neurons: RegisterNeurons | None,
    batch_size: int | None,
    output_directory: Path,
) -> None:
    """Writes features.npy and outliers.npy one batch at a time, so that they need not fit in memory."""
    shape = get_patch_feature_shape(extractor, data)
    output_directory.mkdir()
    with (
        (output_directory / "features.npy").open("wb") as feature_file,
        (output_directory / "outliers.npy").open("wb") as mask_file,
    ):
        write_array_header_1_0(
            feature_file, {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": shape}
        )
        write_array_header_1_0(mask_file, {"descr": np.dtype(bool).str, "fortran_order": False, "shape": shape[:-1]})
        for _, features, mask in iter_patch_features(extractor, data, register_neurons, batch_size):
            feature_file.write(features.tobytes())
            mask_file.write(mask.tobytes())


def get_patch_feature_shape(extractor: NormExtractor, data: InputDataset) -> tuple[int, ...]:
    """Returns the sizes of the axes (image, row, column, width)."""
    return (len(data), *extractor.model.layout.grid, get_stream_width(extractor.model))


def iter_patch_features(
    extractor: NormExtractor, data: InputDataset, register_neurons: RegisterNeurons | None, batch_size: int | None
) -> Iterator[tuple[list[int], np.ndarray, np.ndarray]]:
    """Yields each batch's image indices, patch features and outlier mask."""
    batch_indices, grid = data.make_batch_indices(batch_size), extractor.model.layout.grid
    for batch in tqdm(data.iter_batches(batch_indices), "features", len(batch_indices), leave=False, disable=None):
        record = extractor.run_forward(batch.to(extractor.model.device), register_neurons)
        tensors = record.features[:, extractor.prefix_length :].float(), record.outliers.any(1)
        features, mask = (tensor.unflatten(1, grid).cpu().numpy() for tensor in tensors)
        yield batch.index, features, mask
