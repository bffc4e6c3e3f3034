"""The `depth` analysis: trains the same convolutional network with and without skip connections at several depths."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from cutaway.analyses.depth.report import NETWORK_TYPES, format_summary
from cutaway.analyses.depth.training import ConvNetRunSpec, ConvNetTrainer
from cutaway.backends.devices import resolve_device
from cutaway.backends.memory import require_memory
from cutaway.backends.precision import get_training_dtype
from cutaway.data.classification import ClassificationDataset, load_classification_dataset, open_classification_splits
from cutaway.data.image_sources import DIGITS_DATASET
from cutaway.errors import raise_unless
from cutaway.models.nets.convnet import INIT_GAINS, ConvConfig, image_to_uint8
from cutaway.models.vision import ImageSize, parse_image_size
from cutaway.report.result import Result
from cutaway.runtime.analysis import analysis
from cutaway.runtime.arms import build_arm_table, format_arm_name, train_arms
from cutaway.runtime.config import check_positive, validate_seeds
from cutaway.runtime.context import RunContext

MAX_DEFAULT_IMAGE_SIZE = 16


@analysis(options=["count", "label_column", "image_column"])
def depth(
    context: RunContext,
    data: str | Path | object | None = None,
    *,
    depths: Sequence[int] = (8, 20, 38, 74),
    seeds: Sequence[int] = (0,),
    steps: int = 400,
    batch_size: int = 64,
    learning_rate: float = 0.1,
    width: int = 16,
    image_size: Sequence[int] | int | None = None,
    init_depth: int = 30,
    test_data: str | Path | object | None = None,
) -> Result:
    """Trains plain and residual convolutional networks at several depths, and compares He and Xavier initialization.

    Args:
        data: Labeled images: a directory with one subdirectory per class, or a dataset. By default, built-in digits.
        depths: Layer counts of the networks; each must be even and at least 8.
        seeds: Random seeds; every network is trained once per seed.
        steps: Training steps of each network.
        batch_size: Images per training step.
        learning_rate: Peak learning rate of SGD. Networks without BatchNorm use 1/20 of it.
        width: Channels in the first of the three stages.
        image_size: Pixels, as SIDE or HEIGHT,WIDTH. By default the images' size, up to 16.
        init_depth: Layer count of the networks that compare He and Xavier initialization; 0 skips them.
        test_data: Test images. By default the test split of `data`, or 20% of it if it has none.

    Returns:
        The tables "training" and "layers"; "control" if there are several `depths`; and "initialisation" and
        "initialisation_layers" unless `init_depth` is 0. A saved run also holds a checkpoint of every network.

    Raises:
        CutawayError: If an option is out of range, the images cannot be read or have no labels, or training does not
            fit in memory.
    """
    depths, seeds, device = sorted(set(depths)), validate_seeds(seeds), resolve_device(context.run_config.device)
    raise_unless(depths, "`depths` must contain at least one value.")
    check_positive(steps=steps, learning_rate=learning_rate)
    raise_unless(batch_size > 1, f"`batch_size` must be at least 2 for BatchNorm, got {batch_size}.")
    arms = [
        ConvNetRunSpec(network_type, layer_count, seed)
        for seed in seeds
        for layer_count in depths
        for network_type in NETWORK_TYPES
    ]
    arms += [ConvNetRunSpec(init, init_depth, seed) for seed in seeds for init in INIT_GAINS if init_depth]
    max_depth = max(arm.build_config(ConvConfig(width=width)).depth for arm in arms)
    weight_bytes = 4 * 63 * width**2 * (sum(arm.depth for arm in arms) + 4 * max_depth)
    require_memory(weight_bytes, "Storing these networks", "Lower `width`, or pass fewer `depths` or `seeds`.")

    with context.time_stage("reading"):
        dataset, base_config = _load_training_images(
            context, DIGITS_DATASET if data is None else data, test_data, parse_image_size(image_size), width
        )
    pixel_count = max(min(batch_size, len(dataset.train.class_indices)), 64) * math.prod(base_config.image_size)
    hint = "Lower `image_size`, `batch_size` or `depths`."
    require_memory(16 * pixel_count * width * max_depth, "A training step", hint, device)
    trainer = ConvNetTrainer(base_config, dataset, steps, batch_size, learning_rate, device)
    arm_results = train_arms(context, arms, trainer.fit, get_training_dtype(device), len(dataset.train.class_indices))

    depth_results = {arm: arm_result for arm, arm_result in arm_results.items() if arm.network in NETWORK_TYPES}
    tables = {key: build_arm_table(depth_results, key) for key in ("training", "layers")}
    if len(depths) > 1:
        shallow_arms = [ConvNetRunSpec("plain", depths[0], seed) for seed in seeds]
        with context.time_stage("control"):
            rows = context.runner.map_items(
                shallow_arms,
                lambda arm: trainer.evaluate_identity_padded_network(arm, arm_results[arm]["weights"], depths[-1]),
                "control",
            )
        tables["control"] = pd.DataFrame(rows)
    if init_results := {arm: arm_result for arm, arm_result in arm_results.items() if arm.network in INIT_GAINS}:
        for table_name, key in {"initialisation": "training", "initialisation_layers": "layers"}.items():
            tables[table_name] = build_arm_table(init_results, key).rename(columns={"network": "init"})

    def save_checkpoints(directory: Path) -> None:
        for arm, arm_result in arm_results.items():
            trainer.build_network(arm, arm_result["weights"]).save(directory / format_arm_name(arm))

    class_frequencies = dataset.train.class_indices.bincount() / len(dataset.train.class_indices)
    chance = {"error": 1 - class_frequencies.max().item(), "loss": torch.special.entr(class_frequencies).sum().item()}
    if diverged_names := [
        format_arm_name(arm) for arm in arms if math.isnan(arm_results[arm]["training"][-1]["train_error"])
    ]:
        dataset.notes.append(
            f"Diverged, so their errors are missing: {', '.join(diverged_names)}. Lower `learning_rate`."
        )
    return Result(
        format_summary(tables, chance), tables, {"chance": chance}, dataset.notes, {"checkpoints": save_checkpoints}
    )


def _load_training_images(
    context: RunContext, source: Any, test_source: Any, requested_size: ImageSize | None, width: int
) -> tuple[ClassificationDataset, ConvConfig]:
    """Loads the images into memory, and returns them with the config that all networks trained on them extend."""
    data_options = context.data_config.to_kwargs("count", "label_column", "image_column")
    splits = open_classification_splits(
        source, test_source, lambda image: image_to_uint8(image, image_size), **data_options
    )
    native_size = min(splits[0].load_image(0).size)
    image_size = requested_size or (min(native_size, MAX_DEFAULT_IMAGE_SIZE),) * 2
    required_bytes = 6 * math.prod(image_size) * sum(map(len, splits))
    require_memory(required_bytes, "Storing these images", "Lower `image_size`, or set `count`.")
    dataset = load_classification_dataset(splits)
    if requested_size is None and native_size > MAX_DEFAULT_IMAGE_SIZE:
        dataset.notes.append(
            f"Images are scaled to {image_size[0]} x {image_size[1]} pixels. Set `image_size` to change that."
        )
    context.metadata["data"] = {
        "source": splits[0].source,
        "inputs": len(dataset.train.class_indices),
        "test_inputs": len(dataset.test.class_indices),
        "pixels": list(image_size),
    }
    std, mean = torch.std_mean(dataset.train.sample_images(2048).pixels / 255, (0, 2, 3))
    return dataset, ConvConfig(
        width=width,
        labels=dataset.class_names,
        image_size=image_size,
        mean=tuple(round(value, 4) for value in mean.tolist()),
        std=tuple(round(value, 4) for value in std.clamp(min=0.01).tolist()),
        data=DIGITS_DATASET if isinstance(source, str) and source == DIGITS_DATASET else None,
    )
