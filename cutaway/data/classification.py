"""In-memory image classification datasets, with a training split and a test split."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutaway.data.batching import sample_indices
from cutaway.data.images import ImageDataset, ImageTransform, read_images
from cutaway.data.sources import NoSuchSplitError
from cutaway.errors import format_truncated_list, raise_unless

HELD_OUT_DIVISOR = 5  # without a test split, one image in this many is held out


class LabeledImages(NamedTuple):
    pixels: Tensor  # (image, channel, height, width), uint8
    class_indices: Tensor

    def select_images(self, indices: Tensor | list[int]) -> "LabeledImages":
        return LabeledImages(self.pixels[indices], self.class_indices[indices])

    def sample_images(self, count: int) -> "LabeledImages":
        """Returns a fixed-seed random sample of `count` images, or all images if there are fewer."""
        return self.select_images(sample_indices(len(self.class_indices), count, 0))


@dataclass(frozen=True)
class ClassificationDataset:
    train: LabeledImages
    test: LabeledImages
    class_names: tuple[str, ...]  # by class index
    notes: list[str]


def open_classification_splits(
    source: Any, test_source: Any, transform: ImageTransform, **read_options: Any
) -> list[ImageDataset]:
    """Returns the training split and, if there is one, the test split. `read_options` are passed to `read_images`."""

    def read_split(split: str) -> ImageDataset | None:
        try:
            images = read_images(source, transform, split=split, **read_options)
        except NoSuchSplitError:
            return None
        # An unlabeled "train" directory is a class, like "tractor". An unlabeled "test" split has withheld labels.
        return images if images.labels else None

    train = read_split("train")
    if test_source is not None:
        test: ImageDataset | None = read_images(test_source, transform, **read_options)
    else:
        test = train and (read_split("test") or read_split("validation"))
    splits = [train or read_images(source, transform, **read_options), *([test] if test else [])]
    for images in splits:
        raise_unless(
            images.labels,
            f"{images.source} has no labels. Put each class in a separate subdirectory, or pass `label_column`.",
        )
        unlabeled_names = [name for name, label in zip(images.names, images.labels or (), strict=True) if not label]
        raise_unless(
            not unlabeled_names,
            f"Some images of {images.source} have no label: {format_truncated_list(unlabeled_names)}. "
            "Label or remove them.",
        )
    return splits


def load_classification_dataset(splits: list[ImageDataset]) -> ClassificationDataset:
    """Decodes all images once, so that training is not I/O-bound. Holds out a test split if `splits` has none."""
    class_names = tuple(sorted(set(splits[0].labels or ()), key=lambda name: (name.isdigit() * len(name), name)))
    raise_unless(len(class_names) > 1, f"Training requires at least two classes, but {splits[0].source} has one.")
    unknown_classes = sorted(set(splits[-1].labels or ()) - set(class_names))
    raise_unless(
        not unknown_classes, f"The test images have classes with no training image: {', '.join(unknown_classes[:5])}."
    )
    index_by_class = {name: index for index, name in enumerate(class_names)}
    train, *test_splits = (
        LabeledImages(
            torch.cat([batch.inputs["pixel_values"] for batch in split.iter_batches(split.make_batch_indices(256))]),
            torch.tensor([index_by_class[name] for name in split.labels or ()]),
        )
        for split in splits
    )
    notes, image_count = [note for split in splits for note in split.notes], len(train.class_indices)
    if test_splits:
        return ClassificationDataset(train, test_splits[0], class_names, notes)
    raise_unless(
        image_count >= HELD_OUT_DIVISOR,
        f"{image_count} images are too few to hold out a test split; the minimum is {HELD_OUT_DIVISOR}. "
        "Add images, or pass `test_data`.",
    )
    test_indices = sample_indices(image_count, image_count // HELD_OUT_DIVISOR, 0)
    notes.append(f"The data has no test split, so a random {len(test_indices):,} of its images are held out.")
    return ClassificationDataset(
        train.select_images(sorted({*range(image_count)} - {*test_indices})),
        train.select_images(test_indices),
        class_names,
        notes,
    )
