"""A dataset of images, which are validated up front and then decoded and preprocessed one batch at a time."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from cutaway.backends.devices import get_device_tuning_parameters, stack_for_device
from cutaway.backends.prefetch import Mapper, choose_worker_thread_count, open_decoder_pool, prefetch_items
from cutaway.data.batching import Batch, InputDataset, resolve_key_collisions, sample_indices, split_into_batches
from cutaway.data.image_sources import ImageSource, StoredImage, decode_image, find_image_error, open_image_source
from cutaway.errors import CutawayError, format_truncated_list, get_error_first_line, raise_unless

ImageTransform = Callable[[Image.Image], Tensor]


class ImageDataset(InputDataset):
    """The images at `source_indices` of `image_source`, preprocessed by `transform`."""

    def __init__(self, image_source: ImageSource, source_indices: list[int], transform: ImageTransform) -> None:
        self.source, self.notes, self.transform = image_source.source, image_source.notes, transform
        self.names = [image_source.names[index] for index in source_indices]
        self.labels = image_source.labels and [image_source.labels[index] for index in source_indices]
        self.class_names = image_source.class_names
        self.source_indices = source_indices
        self.all_labels = image_source.labels
        self._fetch_image = image_source.fetch_image

    def load_image(self, index: int) -> Image.Image:
        """Returns one upright RGB image, without the model's preprocessing."""
        try:
            return decode_image(self._fetch_image(self.source_indices[index]))
        except (OSError, SyntaxError, ValueError) as error:
            raise CutawayError(
                f"Cannot read the image {self.names[index]}: {get_error_first_line(error)}. Replace or remove it."
            ) from error

    @cached_property
    def source_keys(self) -> Sequence[Hashable]:
        def hash_image(index: int) -> bytes:
            stored_image = self._fetch_image(self.source_indices[index])
            content = stored_image.tobytes() if isinstance(stored_image, Image.Image) else stored_image
            return hashlib.sha256(content.read_bytes() if isinstance(content, Path) else content).digest()

        def get_cheap_key(stored_image: StoredImage) -> Hashable:
            if isinstance(stored_image, Image.Image):
                return stored_image.resize((4, 4), Image.Resampling.NEAREST).tobytes()
            return stored_image.stat().st_size if isinstance(stored_image, Path) else len(stored_image)

        return resolve_key_collisions(
            [get_cheap_key(self._fetch_image(index)) for index in self.source_indices], hash_image
        )

    def list_files(self) -> Iterable[Path]:
        return (image for image in map(self._fetch_image, self.source_indices) if isinstance(image, Path))

    def group_into_batches(self, indices: Sequence[int], batch_size: int | None) -> list[list[int]]:
        backend = get_device_tuning_parameters(self.device)
        return split_into_batches(
            indices, batch_size or min(backend.pixels_per_batch // self.pixel_count, backend.max_batch_size)
        )

    @cached_property
    def pixel_count(self) -> int:
        """The number of pixels in one preprocessed image."""
        return self.transform(self.load_image(0))[0].numel()

    def load_batch(self, indices: Sequence[int], map_images: Mapper = map) -> Batch:
        images = list(map_images(lambda index: self.transform(self.load_image(index)), indices))
        raise_unless(
            len({image.shape for image in images}) == 1,
            "The model's preprocessing returns these images at different sizes. Pass `image_size`.",
        )
        return Batch({"pixel_values": stack_for_device(images, self.device)}, list(indices))

    def iter_batches(self, batch_indices: Iterable[Sequence[int]]) -> Iterator[Batch]:
        with open_decoder_pool(self.device) as map_images:
            yield from prefetch_items(partial(self.load_batch, map_images=map_images), batch_indices)


def read_images(
    source: Any,
    transform: ImageTransform,
    *,
    count: int | None = None,
    seed: int = 0,
    image_column: str | None = None,
    label_column: str | None = None,
    split: str | None = None,
) -> ImageDataset:
    """Lists and validates the images of `source`.

    Args:
        source: None for the built-in photographs, or "digits"; an image file; a directory whose subdirectories are
            classes; a table, a hub dataset name or a `datasets.Dataset`; or a list of paths or PIL images.
        transform: Maps an RGB image to the model's (channel, height, width) tensor.
        count: The size of a random sample; all images by default.
        seed: The seed of that sample.
        image_column: A table's column of images.
        label_column: A table's column of labels.
        split: The split of a dataset, or of a directory with subdirectories such as "train" and "test".

    Returns:
        The readable images. The others are skipped, and listed in its `notes`.

    Raises:
        CutawayError: If `source` cannot be opened, or has no readable image.
    """
    image_source = open_image_source(source, split, image_column, label_column)
    return ImageDataset(
        image_source,
        filter_readable_images(image_source, sample_indices(len(image_source.names), count, seed)),
        transform,
    )


def filter_readable_images(image_source: ImageSource, indices: list[int]) -> list[int]:
    """Returns the `indices` of readable images, so that a corrupt file cannot abort a long run near its end."""

    def find_errors(chunk: list[int]) -> dict[int, str]:
        return {index: error for index in chunk if (error := find_image_error(image_source.fetch_image(index)))}

    with ThreadPoolExecutor(choose_worker_thread_count()) as pool:
        errors = {
            index: error
            for chunk_errors in pool.map(find_errors, split_into_batches(indices, 8))
            for index, error in chunk_errors.items()
        }
    descriptions = [f"{image_source.names[index]} ({error})" for index, error in errors.items()]
    raise_unless(
        len(errors) < len(indices),
        f"No image in {image_source.source} can be read: {format_truncated_list(descriptions, 5)}.",
    )
    if errors:
        image_source.notes.append(
            f"Skipped {len(errors)} that cannot be read: {format_truncated_list(descriptions, 50)}."
        )
    return [index for index in indices if index not in errors]
