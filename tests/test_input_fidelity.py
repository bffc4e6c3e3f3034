"""Texts, labels and images reach the model unchanged from every supported file format and container."""

import csv
import gzip
import json
import struct

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from PIL import Image, ImageOps

import cutaway
from cutaway.data.image_sources import decode_image
from cutaway.data.labels import map_labels_to_logit_indices
from cutaway.data.rows import load_private_csv_module, normalize_column_name
from cutaway.data.text_sources import open_text_source
from cutaway.models.adapters.image_libraries import get_imagenet_labels

PROMPTS = [" Mary went home", "a drink to ", "def f():\n    return 1\n", "\tindented"]
TEXTS = ["the cat sat", "a dog ran home", "it rained all day", "we like tea"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx", "csv.gz", "jsonl.gz", None])
def test_whitespace_is_preserved_in_every_table_format(suffix, tmp_path):
    frame, file = pd.DataFrame({"text": PROMPTS}), tmp_path / f"prompts.{suffix}"
    writers = {
        "csv": lambda: frame.to_csv(file, index=False),
        "tsv": lambda: frame.to_csv(file, index=False, sep="\t"),
        "jsonl": lambda: frame.to_json(file, orient="records", lines=True),
        "xlsx": lambda: frame.to_excel(file, index=False),
        "csv.gz": lambda: frame.to_csv(file, index=False),
        "jsonl.gz": lambda: frame.to_json(file, orient="records", lines=True),
        "parquet": lambda: frame.to_parquet(file),
    }
    assert open_text_source((writers[suffix](), file)[1] if suffix else frame, None, 0).items == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "Text\tlabel\r\ngood film\t1\r\nbad film\t0\r\n", ["good film", "bad film"]),
        ("a.txt", "name\tvalue\nprose with a tab", ["name\tvalue", "prose with a tab"]),
        ("a.tsv", 'text\n"first line\nsecond line"\nother\n', ["first line\nsecond line", "other"]),
        ("a.tsv", 'text\n"an open quote\nother\n', ['"an open quote', "other"]),
        ("a.csv", 'label,text\n1, "hello, world"\n', ["hello, world"]),
        ("a.csv", "label, text\n1, good film \n", ["good film"]),
        ("a.tsv", "index\tquestion\tsentence\tlabel\n0\twho?\tshe did\t1\n", [("who?", "she did")]),
        ("a.csv", "question1,question2\nwho?,whom?\n", [("who?", "whom?")]),
        (
            "a.jsonl",
            json.dumps({"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yes"}]}),
            [[{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}]],
        ),
    ],
)
def test_common_file_layouts_parse_to_expected_items(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert open_text_source(tmp_path / name, None, 0).items == expected


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_bom_is_decoded(encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufefftext\tlabel\r\nnaïve 中文\t1\r\n".encode(encoding))
    assert open_text_source(tmp_path / "a.txt", None, 0).items == ["naïve 中文"]


def test_workbook_requires_exactly_one_data_sheet(tmp_path):
    frame, file = pd.DataFrame({"Text": ["NA", "007", 1984], "label": [0, None, 1]}), tmp_path / "a.xlsx"
    with pd.ExcelWriter(file) as writer:
        pd.DataFrame({"about": ["collected in May"]}).to_excel(writer, sheet_name="notes", index=False)
        frame.to_excel(writer, sheet_name="data", index=False, startrow=2)
    text_source = open_text_source(file, None, 0)
    assert (text_source.items, text_source.labels) == (["NA", "007", "1984"], ["0", "", "1"])
    with pd.ExcelWriter(file, mode="a") as writer:
        frame.to_excel(writer, sheet_name="more", index=False)
    with pytest.raises(cutaway.CutawayError, match="several sheets of data: data, more"):
        open_text_source(file, None, 0)


def test_size_limit_applies_to_decompressed_size(tmp_path, monkeypatch):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a line\n" * 100))
    assert len(open_text_source(tmp_path, None, 0).items) == 100
    monkeypatch.setattr("cutaway.files.MAX_TEXT_BYTES", 200)
    with pytest.raises(cutaway.CutawayError, match="unpacks to more than the limit"):
        open_text_source(tmp_path / "a.txt.gz", None, 0)


def test_long_cell_is_read_without_changing_global_csv_field_size_limit(tmp_path, monkeypatch, request):
    original_limit, limits_during_parsing = csv.field_size_limit(1000), set()
    request.addfinalizer(lambda: csv.field_size_limit(original_limit))

    def record_limit(column):
        limits_during_parsing.add(csv.field_size_limit())
        return normalize_column_name(column)

    monkeypatch.setattr("cutaway.data.rows.normalize_column_name", record_limit)
    load_private_csv_module.cache_clear()  # so that this test also covers the module's initialization
    (tmp_path / "a.csv").write_text("text\n" + "a" * 200_000)
    assert len(open_text_source(tmp_path / "a.csv", None, 0).items[0]) == 200_000
    assert limits_during_parsing == {1000} and csv.field_size_limit() == 1000


def test_only_requested_split_is_prepared(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (directory := tmp_path / "data").mkdir()
    (directory / "README.md").write_text("---\nlicense: mit\n---\n")
    for split, label in (("train", 0), ("validation", 1), ("test", -1)):
        pd.DataFrame({"text": [split], "label": [label]}).to_parquet(directory / f"{split}.parquet")

    def list_prepared_splits():
        return sorted(file.stem.rpartition("-")[2] for file in (tmp_path / "cache").rglob("*.arrow"))

    assert open_text_source(directory, None, 0, split="dev").items == list_prepared_splits() == ["validation"]
    assert open_text_source(directory, None, 0).items == ["validation"] and "train" not in list_prepared_splits()


def test_classifier_rejects_ambiguous_text_columns():
    module = transformers.BertForSequenceClassification(transformers.BertConfig(**tiny.BASE_TEXT_CONFIG)).eval()
    model, data = cutaway.load(module, tokenizer=tiny.build_tokenizer()), {"query": TEXTS[::-1], "text": TEXTS}
    with pytest.raises(cutaway.CutawayError, match=r"additional text columns: query.*`pair_column`"):
        cutaway.lesion(model, data)
    assert cutaway.lesion(model, data, text_column="text", experiments=[]).run["data"]["inputs"] == 4


def test_unused_text_column_is_reported():
    text_source = open_text_source({"id": ["a1"], "query": ["who went home today"], "text": ["she did"]}, None, 0)
    assert text_source.notes == ["The text is read from 'text', and not from query. See `pair_column`."]


def test_loss_handles_missing_labels_class_names_and_hidden_test_labels():
    torch.manual_seed(0)
    module = transformers.BertForSequenceClassification(transformers.BertConfig(**tiny.BASE_TEXT_CONFIG)).eval()
    model = cutaway.load(module, tokenizer=tiny.build_tokenizer())

    def compute_loss(data):
        return cutaway.lesion(model, data, experiments=[]).tables["deletions"].loss[0]

    inputs = tiny.build_tokenizer()(TEXTS[:3], padding=True, return_tensors="pt")
    expected = pytest.approx(module(**inputs, labels=torch.tensor([0, 1, 1])).loss.item(), abs=1e-5)
    assert compute_loss({"text": TEXTS, "label": [0, 1, 1, -100]}) == expected
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["z", "a"])})
    labeled_split = datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1, 1, -1]}, features)
    unlabeled_split = datasets.Dataset.from_dict({"text": TEXTS, "label": [-1] * 4}, features)
    assert (
        compute_loss(labeled_split)
        == compute_loss(datasets.DatasetDict(validation=labeled_split, test=unlabeled_split))
        == expected
    )
    assert np.isnan(compute_loss({"text": TEXTS, "label": [-1, 1, 1, -1]}))  # -1 could be a class here


def test_minus_one_among_three_classes_is_not_treated_as_missing_label():
    assert map_labels_to_logit_indices(["-1", "0", "1"], None, 3)[0] == [-1, -1, -1]


def test_imagenet_21k_head_matches_wordnet_ids_but_not_imagenet_1k_indices():
    names = get_imagenet_labels(21843)
    (index,), _ = map_labels_to_logit_indices(["n01440764"], names, 21843)
    assert "tench" in names[index] and map_labels_to_logit_indices(["0", "999"], names, 21843)[0] == [-1, -1]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_despite_malformed_tag(orientation, tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8))
    # XResolution (0x011A) has the type ASCII instead of RATIONAL.
    tags = [struct.pack("<HHIHH", 0x0112, 3, 1, orientation, 0), struct.pack("<HHI4s", 0x011A, 2, 3, b"72")]
    for count in (1, 2):
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, count) + b"".join(tags[:count]) + bytes(4)
        image.save(tmp_path / f"{count}.png", exif=exif)
    with Image.open(tmp_path / "1.png") as valid_image:
        assert decode_image(tmp_path / "2.png").tobytes() == ImageOps.exif_transpose(valid_image).tobytes()


def test_invalid_exif_is_ignored_and_out_of_range_float_pixel_is_clipped(tmp_path):
    Image.new("RGB", (4, 4), "red").save(tmp_path / "a.png", exif=b"Exif\0\0invalid")
    assert decode_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 0, 0)
    pixels = np.full((16, 16), 0.5, np.float32)
    pixels[0, 0] = 3
    assert np.asarray(decode_image(Image.fromarray(pixels)))[0, :2, 0].tolist() == [255, 128]


@pytest.mark.parametrize("side", [224, 384])
def test_convnext_preprocessing_is_unchanged_at_native_image_size(side, tmp_path):
    config = transformers.ConvNextConfig(hidden_sizes=[8] * 4, depths=[1] * 4)
    transformers.ConvNextModel(config).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": side}).save_pretrained(tmp_path)
    image = Image.linear_gradient("L").rotate(90).resize((600, 400)).convert("RGB")
    expected, actual = (cutaway.load(tmp_path, image_size=size).vision.transform(image) for size in (None, side))
    torch.testing.assert_close(actual, expected, atol=0.04, rtol=0)


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(content)


def test_dataset_card_gives_class_names_in_directory_named_like_format(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.chdir(tmp_path)
    features = [{"name": "text", "dtype": "string"}, {"name": "label", "dtype": {"class_label": {"names": ["n", "p"]}}}]
    card = f"---\ndataset_info:\n  features: {json.dumps(features)}\n---\n"
    files = {"csv/README.md": card, "csv/test.csv": "text,label\nown,1\n", "other/test.csv": "text,label\nforeign,0\n"}
    write_files(tmp_path, files)
    text_source = open_text_source("./csv", None, 0)
    assert (text_source.items, text_source.labels) == (["own"], ["p"])


@pytest.mark.parametrize(
    "contents",
    [
        {"test.csv": "text\nexpected\n", "train.jsonl": '{"text": "other"}'},
        {"test.csv": "text,label\nother,-1\n", "dev.csv": "text,label\nexpected,1\n"},
        {"a.csv": "text\nexpected\n", "~$a.xlsx": "lock"},
        {"a.json": '{"text": {"0": "expected"}, "label": {"0": 1}}'},
    ],
)
def test_directory_reads_first_labeled_split_in_any_format(contents, tmp_path):
    write_files(tmp_path, contents)
    assert open_text_source(tmp_path, None, 0).items == ["expected"]


def test_tab_delimited_txt_file_is_never_read_as_plain_text(tmp_path):
    write_files(tmp_path, {"a.txt": "review\tlabel\ngood film\t1\n"})
    with pytest.raises(cutaway.CutawayError, match="tab-delimited table"):
        open_text_source(tmp_path, None, 0)
    with pytest.raises(cutaway.CutawayError, match="`text_column`"):
        open_text_source(tmp_path / "a.txt", None, 0)


def test_pair_column_is_never_selected_as_text_column():
    assert open_text_source({"question": ["who?"], "sentence": ["she"]}, None, 0, pair_column="sentence").items == [
        ("who?", "she")
    ]


def test_sharegpt_chat_list_is_converted_to_messages():
    assert open_text_source([[{"from": "human", "value": "hi"}]], None, 0).items == [
        [{"role": "user", "content": "hi"}]
    ]
