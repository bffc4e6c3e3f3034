"""Seeded text and image files for the analyses, and preprocessed batches of them for the lower bounds."""

import random
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import torch
from PIL import Image
from skimage import data as sample_images
from torch import Tensor

import cutaway
from cutaway.data.images import read_images

_temporary_directory = tempfile.TemporaryDirectory()
TEMPORARY_DIRECTORY = Path(_temporary_directory.name)
CORPUS_WORDS = re.findall(r"[A-Za-z][a-z]*[.,]?", " ".join(topics.values()))  # from Python's reference manual


@cache
def write_texts(text_count: int, word_count: int, vary_lengths: bool = True) -> str:
    """Writes one text per line, and returns the path. With `vary_lengths`, `word_count` is about the median length."""
    rng, path = random.Random(0), TEMPORARY_DIRECTORY / f"{text_count}-texts-of-{word_count}-{vary_lengths}.txt"
    lengths = [
        round(word_count * min(rng.lognormvariate(0, 0.6), 5)) + 2 if vary_lengths else word_count
        for _ in range(text_count)
    ]
    texts = (CORPUS_WORDS[(start := rng.randrange(len(CORPUS_WORDS) - length)) : start + length] for length in lengths)
    path.write_text("\n".join(map(" ".join, texts)))
    return str(path)


@cache
def write_images(image_count: int, class_count: int = 4) -> str:
    """Writes random crops of sample images as JPEGs of ImageNet's typical size, and returns their directory.

    Each source image is a class, with its own subdirectory.
    """
    rng, directory = random.Random(0), TEMPORARY_DIRECTORY / f"{image_count}-images-of-{class_count}"
    class_names = ("astronaut", "coffee", "chelsea", "rocket")[:class_count]
    source_images = {name: Image.fromarray(getattr(sample_images, name)()) for name in class_names}

    def save_crop(image: Image.Image, box: tuple[int, int, int, int], path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        image.resize((500, 375), box=box).save(path)

    crops = []
    for index in range(image_count):
        image = source_images[class_name := class_names[index % class_count]]
        crop_fraction = rng.uniform(0.4, 0.9)
        width, height = (round(side * crop_fraction) for side in image.size)
        left, top = rng.randrange(image.width - width), rng.randrange(image.height - height)
        crops.append((image, (left, top, left + width, top + height), directory / class_name / f"{index}.jpg"))
    with ThreadPoolExecutor() as pool:
        list(pool.map(save_crop, *zip(*crops, strict=True)))
    return str(directory)


def tokenize_file(model: cutaway.Model, path: str) -> list[list[int]]:
    """Returns the token ids of each line of `path`."""
    return model.tokenizer(Path(path).read_text().splitlines()).input_ids


def load_token_batches(model: cutaway.Model, path: str, max_batch_tokens: int = 1024) -> list[Tensor]:
    """Returns the tokens of `path` in unpadded batches. Each batch is reshaped to the mean length of its texts."""
    groups: list[list[list[int]]] = [[]]
    for row in sorted(tokenize_file(model, path), key=len):
        if groups[-1] and sum(map(len, groups[-1])) + len(row) > max_batch_tokens:
            groups.append([])
        groups[-1].append(row)
    flat_groups = ((torch.tensor(sum(group, [])), len(group)) for group in groups)  # noqa: RUF017
    return [
        input_ids[: len(input_ids) // row_count * row_count].view(row_count, -1).to(model.device)
        for input_ids, row_count in flat_groups
    ]


def load_image_batches(model: cutaway.Model, directory: str, batch_size: int = 4) -> list[Tensor]:
    """Returns the images in `directory`, decoded and preprocessed, on the model's device."""
    images = read_images(directory, model.vision.transform)
    return [
        batch.inputs["pixel_values"].to(model.device)
        for batch in images.iter_batches(images.make_batch_indices(batch_size))
    ]
