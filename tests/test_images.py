import io

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from cutaway.data.classification import open_classification_splits
from cutaway.data.image_sources import SAMPLE_IMAGE_FILES, decode_image, find_image_error
from cutaway.data.images import read_images
from cutaway.errors import CutawayError

GRADIENT = np.arange(0, 240, 5, dtype=np.uint8).reshape(6, 8)
GRAY_PIXELS = np.stack([GRADIENT] * 3, -1)
COLOR_PIXELS = np.stack([GRADIENT, 255 - GRADIENT, GRADIENT // 2], -1)


def to_small_tensor(image):
    return torch.tensor(np.asarray(image.resize((8, 8)))).permute(2, 0, 1) / 255


def encode_image(image, image_format="PNG"):
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return buffer.getvalue()


def write_images(directory, *names):
    for red_value, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 6), (red_value, 0, 0)).save(directory / name)
    return directory


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.fromarray(GRADIENT), GRAY_PIXELS),
        ("OPAQUE.PNG", Image.fromarray(COLOR_PIXELS).convert("RGBA"), COLOR_PIXELS),
        ("clear.png", Image.new("RGBA", (8, 6), (9, 9, 9, 0)), np.full_like(COLOR_PIXELS, 255)),
        ("print.tif", Image.fromarray(COLOR_PIXELS).convert("CMYK"), COLOR_PIXELS),
        ("palette.gif", Image.fromarray(GRADIENT).convert("P"), GRAY_PIXELS),
        ("sixteen.png", Image.fromarray(GRADIENT.astype(np.uint16) * 257), GRAY_PIXELS),
        ("sixteen.pgm", Image.fromarray(GRADIENT.astype(np.int32) * 257), GRAY_PIXELS),
        ("big-endian.tif", Image.fromarray((GRADIENT.astype(np.uint16) * 257).astype(">u2")), GRAY_PIXELS),
        ("dot.png", Image.new("1", (1, 1), 1), np.full((1, 1, 3), 255)),
        ("float.tif", Image.fromarray(GRADIENT.astype(np.float32) / 255), GRAY_PIXELS),
    ],
)
def test_every_pixel_format_decodes_to_expected_rgb(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    for source in (tmp_path / name, tmp_path, [image]):
        assert np.array_equal(read_images(source, to_small_tensor).load_image(0), expected)


def test_exif_orientation_is_applied(tmp_path):
    tags = Image.Exif()
    tags[0x0112] = 6
    Image.fromarray(np.rot90(COLOR_PIXELS)).save(tmp_path / "a.jpg", exif=tags, quality=100, subsampling=0)
    assert np.abs(np.asarray(read_images(tmp_path, to_small_tensor).load_image(0), int) - COLOR_PIXELS).max() <= 3


def test_subdirectories_are_classes_and_skipped_files_are_reported(tmp_path):
    write_images(
        tmp_path, "dog/1.JPG", "cat/deep/2.png", "cat/1.png", ".cache/x.png", "__MACOSX/cat/1.png", "@eaDir/1.png"
    )
    (tmp_path / "notes.txt").write_text("no image")
    (tmp_path / "cat/._1.png").write_text("a resource fork")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    images = read_images(tmp_path, to_small_tensor)
    assert images.names == ["cat/1.png", "cat/deep/2.png", "dog/1.JPG"]
    assert images.labels == ["cat", "cat", "dog"]
    assert len(images.notes) == 1 and "notes.txt" in images.notes[0]


def test_only_images_outside_class_directories_are_unlabeled(tmp_path):
    images = read_images(write_images(tmp_path, "cat/1.png", "loose.png"), to_small_tensor)
    assert len(images) == 2 and images.labels == ["cat", ""] and "loose.png" in images.notes[0]


@pytest.mark.parametrize(
    ("train", "test"),
    [("train", "test"), ("Train", "Test"), ("training", "testing"), ("train", "dev"), ("pets/train", "pets/val")],
)
def test_train_and_test_directories_are_splits_not_classes(tmp_path, train, test):
    write_images(
        tmp_path, f"{train}/cat/1.png", f"{train}/dog/1.png", f"{test}/dog/1.png", f"{train}/../samples/a/1.png"
    )
    assert read_images(tmp_path, to_small_tensor, split="train").labels == ["cat", "dog"]
    images = read_images(tmp_path, to_small_tensor)
    assert images.labels == ["dog"] and repr(test.removeprefix("pets/")) in images.notes[0]
    assert [split.labels for split in open_classification_splits(tmp_path, None, to_small_tensor)] == [
        ["cat", "dog"],
        ["dog"],
    ]
    with pytest.raises(CutawayError, match="no split 'other'"):
        read_images(tmp_path, to_small_tensor, split="other")


def test_class_directory_named_train_is_not_split(tmp_path):
    write_images(tmp_path, "tractor/1.png", "train/1.png")
    assert [split.labels for split in open_classification_splits(tmp_path, None, to_small_tensor)] == [
        ["tractor", "train"]
    ]


def test_archive_root_directory_is_not_class(tmp_path):
    write_images(tmp_path, "my pets [1]/猫/1.png", "my pets [1]/dog */é.png", "__MACOSX/x.png")
    assert read_images(tmp_path, to_small_tensor).labels == ["dog *", "猫"]
    assert read_images(write_images(tmp_path / "one", "cat/1.png"), to_small_tensor).labels == ["cat"]


def test_path_table_accepts_windows_paths_and_training_requires_all_labels(tmp_path):
    write_images(tmp_path, "a b/1.png", "a b/2.png")
    (tmp_path / "a.csv").write_bytes(b"\xef\xbb\xbfFile Name;Class\r\na b\\2.png;cat\r\na b\\1.png;\r\n")
    images = read_images(tmp_path / "a.csv", to_small_tensor)
    assert images.labels == ["cat", ""] and [images.load_image(index).getpixel((0, 0))[0] for index in (0, 1)] == [1, 0]
    with pytest.raises(CutawayError, match=r"no label: .*1\.png"):
        open_classification_splits(tmp_path / "a.csv", None, to_small_tensor)


def test_animation_decodes_to_first_frame(tmp_path):
    for name in ("a.gif", "a.png", "a.tif"):
        Image.fromarray(GRAY_PIXELS).save(
            tmp_path / name, save_all=True, append_images=[Image.fromarray(255 - GRAY_PIXELS)]
        )
        assert np.array_equal(read_images(tmp_path / name, to_small_tensor).load_image(0), GRAY_PIXELS)


def test_images_above_size_or_aspect_ratio_limit_are_skipped_and_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    for name, size in {"banner": (200, 1), "hair": (1, 201), "huge": (50, 50)}.items():
        Image.new("RGB", size).save(tmp_path / f"{name}.png")
    images = read_images(tmp_path, to_small_tensor)
    assert images.names == ["banner.png"]
    assert "hair.png (1 x 201 pixels, above" in images.notes[0] and "limit of 2,000" in images.notes[0]


def test_corrupt_images_are_skipped_and_reported_and_labels_stay_aligned(tmp_path):
    write_images(tmp_path, "a/good.png", "b/good.png")
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), dtype=np.uint8))
    corrupt_files = {
        "cut.jpg": encode_image(noise, "JPEG")[:-900],
        "cut.png": encode_image(noise)[:-900],
        "empty.jpg": b"",
    }
    for name, content in corrupt_files.items():
        (tmp_path / "a" / name).write_bytes(content)
    images = read_images(tmp_path, to_small_tensor)
    assert images.names == ["a/good.png", "b/good.png"] and images.labels == ["a", "b"]
    assert all(name in images.notes[0] for name in corrupt_files)
    with pytest.raises(CutawayError, match=r"cut\.jpg \(.*truncated"):
        read_images(tmp_path / "a/cut.jpg", to_small_tensor)


def test_image_deleted_during_run_raises_error_that_names_it(tmp_path):
    images = read_images(write_images(tmp_path, "a.png"), to_small_tensor)
    (tmp_path / "a.png").unlink()
    with pytest.raises(CutawayError, match=r"a\.png"):
        list(images.iter_batches([[0]]))


@pytest.mark.parametrize("has_image_feature", [True, False])
def test_parquet_gives_same_pixels_as_image_files(tmp_path, has_image_feature, monkeypatch, capfd):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / ".cache")
    source_images = [Image.fromarray(COLOR_PIXELS), Image.fromarray(GRADIENT.astype(np.uint16) * 257)]
    cells = [{"bytes": encode_image(image), "path": None} for image in source_images]
    table = datasets.Dataset.from_dict({"img": [cells[0], None, cells[1]], "label": [1, 1, 0]})
    table = table.cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))
    table = table.cast_column("img", datasets.Image()) if has_image_feature else table
    table.to_parquet(tmp_path / "test.parquet")
    expected = read_images(source_images, to_small_tensor).load_batch([0, 1]).inputs["pixel_values"]
    (write_images(tmp_path, "preview.png") / "README.md").write_text("---\npretty_name: pets\n---\n")
    capfd.readouterr()
    for source in (table, tmp_path / "test.parquet", tmp_path):
        images = read_images(source, to_small_tensor)
        assert images.labels == ["dog", "cat"] and "row 1" in images.notes[0]
        assert torch.equal(images.load_batch([0, 1]).inputs["pixel_values"], expected)
    assert capfd.readouterr().err == ""


def test_sample_is_seeded_and_batches_preserve_order(tmp_path):
    write_images(tmp_path, *(f"{index}.png" for index in range(9)))
    images = read_images(tmp_path, to_small_tensor, count=5, seed=1)
    assert images.names == read_images(tmp_path, to_small_tensor, count=5, seed=1).names
    assert images.names != read_images(tmp_path, to_small_tensor, count=5, seed=2).names
    pixels = torch.cat([batch.inputs["pixel_values"] for batch in images.iter_batches(images.make_batch_indices(2))])
    assert [f"{round(255 * red)}.png" for red in pixels[:, 0, 0, 0].tolist()] == images.names


def test_built_in_sample_images_load_offline():
    images = read_images(None, to_small_tensor)
    assert images.names == list(SAMPLE_IMAGE_FILES) and not images.notes


def test_source_without_images_is_rejected_with_cause(tmp_path):
    (tmp_path / "notes.txt").write_text("no image")
    invalid_sources = {
        "no images in": tmp_path,
        "no image file at": [tmp_path / "gone.png"],
        "from a ndarray": [COLOR_PIXELS],
        "contains images": datasets.Dataset.from_dict({"text": ["a"], "other": ["b"]}),
    }
    for message, source in invalid_sources.items():
        with pytest.raises(CutawayError, match=message):
            read_images(source, to_small_tensor)


def test_missing_pillow_plugin_does_not_disable_later_formats(monkeypatch):
    image = encode_image(Image.fromarray(COLOR_PIXELS), "JPEG2000")
    Image.init()
    monkeypatch.delitem(Image.OPEN, "AVIF", raising=False)
    assert np.array_equal(decode_image(image), COLOR_PIXELS)
    assert find_image_error(b"plain text") == "not an image in a format that can be read"
