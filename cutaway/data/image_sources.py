"""Lists the images in files, directories, tables and the built-in datasets, and validates and decodes them."""

import io
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from cutaway.data.sources import (
    IMAGE_SUFFIXES,
    SPLIT_ALIASES,
    TABLE_SUFFIXES,
    choose_split,
    require_no_split,
    resolve_data_path,
)
from cutaway.data.tabular import has_dataset_card, is_table, open_table
from cutaway.errors import CutawayError, format_truncated_list, get_error_first_line, raise_unless
from cutaway.files import escape_invalid_utf8, expand_user_path, get_format_suffix, list_input_files

DIGITS_DATASET = "digits"  # a value of `data`
# These photographs are bundled in scikit-image's wheel, so they need no download.
SAMPLE_IMAGE_FILES = (
    *("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png", "camera.png"),
    *("coins.png", "clock_motion.png", "moon.png", "hubble_deep_field.jpg", "retina.jpg", "ihc.png"),
    *("brick.png", "grass.png", "gravel.png", "page.png"),
)
IMAGE_COLUMNS = ("image", "img", "file_name", "filename", "file", "path", "image_path")
# Pillow supports more formats, but decodes some of them with external programs (EPS with Ghostscript).
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
# Preprocessing upscales the short side before it crops, so a larger aspect ratio would allocate gigabytes.
MAX_ASPECT_RATIO = 200
# For the EXIF orientation values 2 to 8.
EXIF_TRANSPOSE_NAMES = (
    "FLIP_LEFT_RIGHT",
    "ROTATE_180",
    "FLIP_TOP_BOTTOM",
    "TRANSPOSE",
    "ROTATE_270",
    "TRANSVERSE",
    "ROTATE_90",
)
TRANSPOSE_BY_ORIENTATION = {value: Image.Transpose[name] for value, name in enumerate(EXIF_TRANSPOSE_NAMES, 2)}
WHITE_LEVEL_TOLERANCE = 1.25  # resampling and highlights leave float pixels above the white level

StoredImage = Path | bytes | Image.Image


@dataclass
class ImageSource:
    """The images of a data source, not yet decoded."""

    source: str
    names: list[str]
    fetch_image: Callable[[int], Any]  # maps an index to a `StoredImage`, or to None for an empty table cell
    labels: list[str] | None = None
    notes: list[str] = field(default_factory=list)
    class_names: list[str] | None = None


def open_image_source(
    source: Any, split: str | None, image_column: str | None, label_column: str | None
) -> ImageSource:
    """Lists the images of `source` without decoding them. See `read_images` for the accepted sources."""
    image_source: ImageSource | None
    if source is None:
        directory = Path(str(files("skimage"))) / "data"
        image_source = open_image_list(
            [directory / name for name in SAMPLE_IMAGE_FILES], "scikit-image's photographs", split
        )
    elif isinstance(source, Image.Image):
        image_source = open_image_list([source], "the image given", split)
    elif isinstance(source, list | tuple | Iterator):
        image_source = open_image_list(source, "the list given", split)
    elif isinstance(source, str) and source == DIGITS_DATASET:
        image_source = load_digit_images(split)
    elif isinstance(source, str | os.PathLike):
        path = resolve_data_path(source)
        image_source = (open_image_directory if path.is_dir() else open_image_file)(path, split) if path else None
    else:
        raise_unless(
            is_table(source),
            f"Cannot read images from a {type(source).__name__}. "
            "Pass a path, a datasets.Dataset, or a list of paths or PIL images.",
        )
        image_source = None
    if image_source is None:
        return open_image_table(source, split, image_column, label_column)
    raise_unless(
        image_column is None and label_column is None,
        f"{image_source.source} is not a table, so `image_column` and `label_column` do not apply. "
        "To label images, put each class in a separate subdirectory.",
    )
    raise_unless(image_source.names, f"There are no images in {image_source.source}.")
    return image_source


def load_digit_images(split: str | None) -> ImageSource:
    """Loads scikit-learn's 1,797 handwritten digits of 8 x 8 pixels. Every fifth image is in the test split."""
    from sklearn.datasets import load_digits

    split, digits = choose_split(("train", "test"), split), load_digits()
    rows = [row for row in range(len(digits.target)) if (row % 5 == 0) == (split == "test")]
    pixels = (digits.images[rows] * 255 / digits.images.max()).round().astype(np.uint8)
    names, labels = [f"digit {row}" for row in rows], [str(label) for label in digits.target[rows]]
    return ImageSource(f"scikit-learn's digits ({split})", names, lambda index: Image.fromarray(pixels[index]), labels)


def open_image_file(path: Path, split: str | None) -> ImageSource | None:
    """Returns a source of one image, or None if `path` is a table."""
    return (
        None
        if get_format_suffix(path) in TABLE_SUFFIXES
        else open_image_list([path], escape_invalid_utf8(str(path)), split)
    )


def open_image_list(items: Any, source: str, split: str | None) -> ImageSource:
    """Lists paths or PIL images. Files are named by base name, or by full path if base names collide."""
    require_no_split(source, split)
    images: list[StoredImage] = []
    for item in items:
        if not isinstance(item, Image.Image):
            raise_unless(
                isinstance(item, str | os.PathLike),
                f"Cannot read an image from a {type(item).__name__}. Pass paths or PIL images.",
            )
            item = expand_user_path(item)
            raise_unless(os.path.isfile(item), f"There is no image file at {item}.")
        images.append(item)
    names = [item.name if isinstance(item, Path) else f"image {index}" for index, item in enumerate(images)]
    if len(set(names)) < len(names):
        names = [str(item) if isinstance(item, Path) else name for item, name in zip(images, names, strict=True)]
    return ImageSource(source, [escape_invalid_utf8(name) for name in names], images.__getitem__)


def open_image_directory(directory: Path, split: str | None) -> ImageSource | None:
    """Lists a directory whose subdirectories are splits or classes. Returns None if it contains a table instead."""
    file_names = list_input_files(directory)
    image_files = [name for name in file_names if name.lower().endswith(IMAGE_SUFFIXES)]
    other_files = [escape_invalid_utf8(name) for name in file_names if not name.lower().endswith(IMAGE_SUFFIXES)]
    if any(name.lower().endswith((".parquet", ".arrow")) for name in other_files) and (
        not image_files or has_dataset_card(directory)
    ):
        return None
    subdirectories = sorted({name.partition("/")[0] for name in image_files if "/" in name})
    splits = [name for name in subdirectories if name.lower() in SPLIT_ALIASES]
    # Subdirectories such as "train" and "test" are splits, not classes.
    if split in subdirectories or (splits and splits == subdirectories) or len(splits) > 1:
        split_name = choose_split(subdirectories, split)
        note = (
            f"Read only the split {split_name!r} of {format_truncated_list(subdirectories, 5)}; "
            "`split` selects another."
        )
        return open_image_directory_with_notes(directory / split_name, None, [] if split else [note])
    if len(subdirectories) == 1 and all(name.count("/") > 1 for name in image_files):  # an extracted archive's root
        return open_image_directory_with_notes(
            directory / subdirectories[0],
            split,
            [f"Read {escape_invalid_utf8(subdirectories[0])}, which contains all the images."],
        )
    require_no_split(directory, split)

    image_source = ImageSource(
        escape_invalid_utf8(str(directory)),
        list(map(escape_invalid_utf8, image_files)),
        lambda index: directory / image_files[index],
    )
    if other_files:
        image_source.notes.append(
            f"Skipped {len(other_files)} that are not image files: {format_truncated_list(other_files, 5)}."
        )
    if subdirectories:
        image_source.labels = [name.partition("/")[0] if "/" in name else "" for name in image_source.names]
    if subdirectories and (unlabeled_names := [name for name in image_source.names if "/" not in name]):
        image_source.notes.append(
            "These images are outside the class subdirectories, so they have no label: "
            f"{format_truncated_list(unlabeled_names, 5)}."
        )
    return image_source


def open_image_directory_with_notes(directory: Path, split: str | None, notes: list[str]) -> ImageSource | None:
    """Calls `open_image_directory`, and appends `notes` to the result."""
    if image_source := open_image_directory(directory, split):
        image_source.notes += notes
    return image_source


def open_image_table(source: Any, split: str | None, image_column: str | None, label_column: str | None) -> ImageSource:
    """Lists a table column of images, encoded bytes, or paths relative to the table's directory."""
    table = open_table(source, split, [image_column] if image_column else IMAGE_COLUMNS)
    column = table.select_column(image_column, [*table.image_columns, *IMAGE_COLUMNS], "`image_column`")
    if column is None:
        raise CutawayError(f"None of the columns {table.column_choices} contains images. Pass `image_column`.")
    cells = table.columns[column]
    base_directory = expand_user_path(source).parent if isinstance(source, str | os.PathLike) else Path()

    def fetch_image(row: int) -> StoredImage | None:
        cell = cells[row]
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, str | os.PathLike):  # the path may have Windows separators
            return base_directory / expand_user_path(str(cell).strip().replace("\\", "/")) if cell else None
        return cell if isinstance(cell, bytes | Image.Image) else None

    has_paths = any(isinstance(cell, str) for cell in cells[:8])
    names = [str(path or f"row {row}") for row, path in enumerate(cells[:] if has_paths else [None] * len(cells))]
    return ImageSource(
        table.source,
        names,
        fetch_image,
        table.read_labels(label_column),
        table.notes,
        table.get_class_names(label_column),
    )


def decode_image(stored_image: StoredImage) -> Image.Image:
    """Decodes the first frame to 8-bit RGB, applies its EXIF orientation, and composites transparency over white."""
    with _open_image(stored_image) as raw_image:
        image = _apply_exif_orientation(raw_image)
    if image.mode.startswith(("I", "F")):
        image = _convert_to_uint8(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def find_image_error(stored_image: StoredImage | None) -> str | None:
    """Returns why the image cannot be read, or None if it can. Much faster than fully decoding a JPEG or a PNG."""
    if stored_image is None:
        return "no image"
    try:
        with _open_image(stored_image) as image:
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                return f"{image.width} x {image.height} pixels, above the aspect ratio limit of {MAX_ASPECT_RATIO} to 1"
            if image is stored_image:
                image.load()
            elif image.format == "PNG":
                image.verify()
            else:
                image.draft(None, (1, 1))
                image.load()
    except UnidentifiedImageError:
        return "not an image in a format that can be read"
    except Image.DecompressionBombError:
        return f"more pixels than the limit of {2 * (Image.MAX_IMAGE_PIXELS or 0):,}"
    except Exception as error:  # Pillow's decoders raise different exception types
        return getattr(error, "strerror", None) or get_error_first_line(error)
    return None


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    """Returns an upright copy. `ImageOps.exif_transpose` also rewrites the other tags, and fails on a malformed one."""
    image.load()
    try:
        method = TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):  # image viewers also ignore a malformed EXIF block
        method = None
    return image.copy() if method is None else image.transpose(method)


def _open_image(stored_image: StoredImage) -> AbstractContextManager[Image.Image]:
    if isinstance(stored_image, Image.Image):
        return nullcontext(stored_image)  # the caller owns this image, so it must stay open
    Image.init()
    # `Image.open` raises KeyError for a format with no plugin, such as AVIF before Pillow 11.2.
    formats = [name for name in IMAGE_FORMATS if name in Image.OPEN]
    return Image.open(io.BytesIO(stored_image) if isinstance(stored_image, bytes) else stored_image, formats=formats)


def _convert_to_uint8(image: Image.Image) -> Image.Image:
    """Rescales a 16-bit or 32-bit image. Pillow's conversion clips at 255, which saturates a 16-bit photograph."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    black_level, max_value = min(values.min(), 0), values.max()
    # 32-bit images do not specify a white level, so use the smallest conventional one that covers their values.
    levels = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    robust_max = np.percentile(values, 99) / WHITE_LEVEL_TOLERANCE if image.mode == "F" else max_value
    white_level = next((level for level in levels if robust_max <= level), max_value)
    return Image.fromarray(
        ((values - black_level) * (255 / (white_level - black_level))).clip(0, 255).round().astype(np.uint8)
    )
