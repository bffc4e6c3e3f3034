import csv
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import datasets
import pandas as pd
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from cutaway import CutawayError
from cutaway.data.labels import map_labels_to_logit_indices
from cutaway.data.sources import validate_data_source
from cutaway.data.text_sources import open_text_source
from cutaway.data.texts import read_texts

TEXTS = ["NA", "007", 'she said "no, thanks"; twice', "naïve 中文"]
CSV = 'id,text,label\n1,NA,a\n2,007,b\n3,"she said ""no, thanks""; twice",a\n4,naïve 中文,b\n'
LINES = "\n".join(TEXTS) + "\n"
JSONL = "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in zip(TEXTS, "abab", strict=True))
FILES = {
    "plain.txt": LINES,
    "windows.TXT": "\ufeff" + LINES.replace("\n", "\r\n"),
    "spaced": "\n \n" + LINES.replace("\n", " \n\n").rstrip(),
    "plain.csv": CSV,
    "excel.CSV": "\ufeff" + CSV.replace("\n", "\r\n") + ",,\r\n",
    "titled.csv": "My sentences\n\n" + CSV.replace("id,text,label", "Id, Text ,LABEL"),
    "semicolons.csv": 'id;text;label\n1;NA;a\n2;007;b\n3;"she said ""no, thanks""; twice";a\n4;naïve 中文;b\n',
    "tabs.tsv": "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in zip(TEXTS, "abab", strict=True)),
    "plain.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "joined.txt": "".join(f"\ufeff{text}\n" for text in TEXTS),
    "joined.csv": "\ufeff" + CSV.replace("\n3,", "\n\ufeffid,text,label\n3,"),
    "joined.jsonl": "\ufeff" + JSONL.replace("\n{", "\n\ufeff{"),
    "odd ids [1] *é.jsonl": JSONL.replace("}", f', "id": {10**30}}}', 1).replace('"b"}', '"b", "id": [{}]}'),
    "columns.json": json.dumps({"text": TEXTS, "label": list("abab")}),
    "list.json": "[" + JSONL.strip().replace("\n", ",\n") + "]",
}


@pytest.mark.parametrize("name", FILES)
def test_file_format_variants_give_same_texts_and_labels(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode())
    texts = read_texts(tmp_path / name, tiny.build_tokenizer())
    assert texts.names == TEXTS
    assert texts.labels == (list("abab") if "." in name and "txt" not in name.lower() else None)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", "cafe".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", b"review,stars\ngood,5\n", "`text_column`"),
        ("a.csv", b"text,label\ngood, really,1\n", "Line 2 .* more cells"),
        ("a.csv", b"id,text,label\n1,two\nlines,1\n", "Line 2 .* fewer cells"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.txt.gz", b"\x1f\x8b", "Cannot read"),
        ("a.tar.gz", b"\x1f\x8b", "Unpack it"),
        ("a.rtf", b"{\\rtf1 hello}", "formatted document"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\\ud83d"}\n', "Row 2 .* unpaired surrogate"),
        ("a.csv", b'text,label\n"good,1\nbad,0\n', "stray quote"),
        ("a.csv", b"question,type\nwhy,text\nhow,code\n", "`text_column`"),
        ("a.csv", b"text,label\n", "no rows"),
        ("a.jsonl", b'{"text": "a"}\n{"text": }\n', "Line 2 .* not JSON"),
        ("a.jsonl", b'{"review": "a"}\n', "`text_column` from: review"),
        ("a.jsonl", b'{"text": 5}\n', "Row 1 .* not a text"),
    ],
)
def test_malformed_or_ambiguous_file_is_rejected_with_cause(name, contents, message, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(CutawayError, match=message):
        read_texts(tmp_path / name, tiny.build_tokenizer())


@given(st.lists(st.text('ab ,;|"\n中ع👩', min_size=1).map(str.strip).filter(bool), min_size=1), st.sampled_from(",;|"))
def test_csv_writer_output_round_trips(tmp_path_factory, texts, separator):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    assert open_text_source(path, None, 0).items == texts


def test_texts_are_unchanged_but_column_and_class_names_are_normalized(tmp_path):
    texts = ["cafe\u0301", "a\u00a0b\u2028c", "שלום مرحبا", "👩\u200d💻"]
    rows = zip(texts, ["cafe\u0301", "café", "v2.0", "1.0"], strict=True)
    (tmp_path / "a.csv").write_bytes(("re\u0301sume\u0301,label\n" + "\n".join(map(",".join, rows))).encode())
    text_source = open_text_source(tmp_path / "a.csv", None, 0, text_column="résumé")
    assert text_source.items == texts and text_source.labels == ["café", "café", "v2.0", "1"]
    assert map_labels_to_logit_indices(["cafe\u0301"], ["tea", "café"], 2) == ([1], [])


def test_missing_values_are_skipped(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": NaN}\n{"text": 1984}\n')
    for source in (tmp_path / "a.jsonl", pd.Series(["a", None, "1984"]), pd.DataFrame({"text": ["a", None, 1984]})):
        assert open_text_source(source, None, 0).items == ["a", "1984"]


def test_directory_reads_only_top_level_text_files(tmp_path):
    (tmp_path / "old").mkdir()
    files = {"a.txt": "a", "b.TXT": "b\n", "c.txt": "", "._a.txt": "\0\5", "LICENSE.txt": "MIT", "old/a.txt": "old"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    text_source = open_text_source(tmp_path, None, 0)
    assert text_source.items == ["a", "b"] and text_source.notes == ["Skipped 2 other files: LICENSE.txt, old/a.txt."]


@pytest.mark.parametrize("pattern", ["{}.csv", "{}/part.csv", "data/{}-00000-of-00001.parquet"])
def test_table_directory_is_read_by_split_with_same_parsing_as_single_file(pattern, tmp_path, capfd):
    directory = tmp_path / "my data [1] *é"
    for split, texts in {"train": ["a"], "test": ["NA", "007"]}.items():
        file = directory / pattern.format(split)
        file.parent.mkdir(parents=True, exist_ok=True)
        getattr(pd.DataFrame({"text": texts}), f"to_{file.suffix[1:]}")(file)
    (directory / "README.txt").write_text("About these files")
    assert open_text_source(directory, None, 0).items == ["NA", "007"]
    assert open_text_source(directory, None, 0, split="train").items == ["a"]
    assert capfd.readouterr().err == ""


def test_parquet_above_memory_limit_is_read_from_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("cutaway.data.tabular.MAX_TEXT_BYTES", 200)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    pd.DataFrame({"text": TEXTS}).to_parquet(tmp_path / "a [1].parquet")
    assert open_text_source(tmp_path / "a [1].parquet", None, 0).items == TEXTS
    assert any((tmp_path / "cache").rglob("*.arrow"))


def test_cached_hub_dataset_loads_when_hub_is_unreachable(tmp_path, monkeypatch):
    cache_directory = tmp_path / "cache"
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", cache_directory)
    (tmp_path / "notes").mkdir()
    for split, texts in {"train": ["first", "second"], "test": ["third"]}.items():
        pd.DataFrame({"text": texts}).to_parquet(tmp_path / "notes" / f"{split}.parquet")
    datasets.load_dataset(str(tmp_path / "notes"))
    (cache_directory / "notes").rename(cache_directory / "somebody___notes")  # the cache name of "somebody/notes"

    monkeypatch.setattr("cutaway.data.sources.is_hub_reachable", lambda *_: False)
    # The tests run in offline mode, where these loaders would also fall back to the cache.
    for loader in ("load_dataset", "load_dataset_builder"):
        monkeypatch.setattr(datasets, loader, lambda *_, **__: pytest.fail("a loader that sends requests was called"))
    validate_data_source("somebody/notes")
    assert open_text_source("somebody/notes", None, 0).items == ["third"]
    assert open_text_source("somebody/notes", None, 0, split="train").items == ["first", "second"]
    with pytest.raises(CutawayError, match="Cannot reach the hub, and somebody/missing is not in the cache"):
        validate_data_source("somebody/missing")


def test_invalid_data_source_is_rejected_without_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "latin.csv").write_bytes(b"caf\xe9")
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(10**9 + 1)
    expected_messages = dict.fromkeys(
        ["a.txt", "photos/", "./photos", "~photos/a", "a/b/c", "a" * 5000 + "/"], "or directory [^,]*$"
    )
    expected_messages |= {
        "photos": "hub dataset",
        "a cat sat": "put it in a list",
        "": "is empty",
        os.devnull: "a device",
    }
    expected_messages |= {"latin.csv": "not UTF-8", "huge.txt": "1,000,000,001 bytes, and the limit"}
    for source, message in expected_messages.items():
        with pytest.raises(CutawayError, match=message):
            validate_data_source(source)
    code = "import sys, cutaway.data.sources; sys.exit(bool({'torch', 'pandas', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("limit", "source", "message"),
    [
        ("files.MAX_INPUTS", "a.txt", "4 lines"),
        ("files.MAX_FILES", ".", "more files"),
        ("data.text_sources.MAX_TEXT_BYTES", ".", "bytes of text"),
        ("data.text_sources.MAX_INPUTS", iter(lambda: "endless", None), "more texts"),
        ("tasks.lego.MAX_SENTENCE_COUNT", "lego", "at most 3"),
        ("data.tabular.MAX_INPUTS", {"text": TEXTS}, "4 rows"),
        ("data.tabular.MAX_TEXT_BYTES", datasets.Dataset.from_dict({"text": TEXTS}), "column 'text'"),
        ("data.texts.MAX_TEXT_CHARACTERS", "a.txt", "Line 3 .* 28 characters"),
    ],
)
def test_data_above_limit_is_rejected(limit, source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abcd":
        (tmp_path / f"{name}.txt").write_bytes(LINES.encode())
    monkeypatch.setattr(f"cutaway.{limit}", 3)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=0))
    with pytest.raises(CutawayError, match=message):
        read_texts(source, tiny.build_tokenizer())


def test_explicit_columns_give_sentence_pairs_and_class_names(tmp_path):
    frame = pd.DataFrame({"q": ["a b", "c"], "a": ["d", "e f"], "y": [1, 0]})
    table = datasets.Dataset.from_pandas(frame).cast_column("y", datasets.ClassLabel(names=["no", "yes"]))
    datasets.DatasetDict(train=table.select([0]), test=table).save_to_disk(tmp_path)
    texts = read_texts(tmp_path, tiny.build_tokenizer(), text_column="q", pair_column="a", label_column="y")
    expected = tiny.build_tokenizer()(["a b", "c"], ["d", "e f"], return_tensors="pt")
    assert texts.labels == ["yes", "no"]
    assert {name: value.tolist() for name, value in texts.load_batch([0, 1]).inputs.items()} == {
        name: value.tolist() for name, value in expected.items()
    }


def test_null_or_nan_label_is_missing(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"text": "a", "label": {label}}}\n' for label in ("NaN", "null", 1)))
    assert read_texts(tmp_path / "a.jsonl", tiny.build_tokenizer()).labels == ["", "", "1"]


def test_chat_template_is_applied_with_single_start_token(tmp_path):
    tokenizer = tiny.build_tokenizer.__wrapped__("llama")
    chat = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    with pytest.raises(CutawayError, match="no chat template"):
        read_texts([chat], tokenizer)
    tokenizer.chat_template = "[CLS]{% for message in messages %}{{ message.content }}[SEP]{% endfor %}"
    texts = read_texts(tmp_path / "chats.jsonl", tokenizer)
    assert texts.decode_tokens(0) == ["[CLS]", " a", " b", "[SEP]", " c", "[SEP]"]
    assert texts.load_batch([0]).special[0].tolist() == [True, False, False, True, False, True]


def test_truncation_keeps_special_tokens_and_is_reported():
    texts = read_texts(["a b c d e f", "a", " "], tiny.build_tokenizer(), max_length=5)
    assert texts.decode_tokens(0) == ["[CLS]", " a", " b", " c", "[SEP]"]
    assert texts.notes == ["Skipped 1 of 3 inputs that are blank.", "Truncated 1 of 2 texts to 5 tokens."]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(4, 20), st.sampled_from([None, 1, 3]))
def test_windows_and_batches_cover_every_token(lengths, limit, batch_size):
    tokenizer = tiny.build_tokenizer()
    texts = read_texts(
        [" ".join("abc"[i % 3] for i in range(n)) for n in lengths], tokenizer, context=limit, windows=True
    )
    batches = list(texts.iter_batches(texts.make_batch_indices(batch_size)))
    assert sorted(index for batch in batches for index in batch.index) == list(range(len(texts)))
    assert sum(int((batch.real & ~batch.special).sum()) for batch in batches) == sum(lengths)
    assert max(batch.real.shape[1] for batch in batches) <= limit


def test_long_text_is_batched_separately_from_short_texts():
    texts = read_texts(["a " * 200, *["a " * length for length in range(1, 9)]], tiny.build_tokenizer())
    assert texts.make_batch_indices() == [[0], [8, 7, 6, 5, 4, 3, 2, 1]]
    with pytest.raises(CutawayError, match="`batch_size` must be at least 1"):
        texts.make_batch_indices(0)


def test_count_selects_seeded_random_sample():
    names = [
        read_texts(list(map(str, range(50))), tiny.build_tokenizer(), count=5, seed=seed).names for seed in (0, 0, 1)
    ]
    assert names[0] == names[1] != names[2] and names[0] != list("01234")


@pytest.mark.parametrize("style", ["bert", "gpt2", "llama"])
def test_lego_variable_mask_selects_exactly_variable_tokens(style):
    texts = read_texts("lego", tiny.build_tokenizer(style), count=3)
    for index in range(3):
        masked_tokens = [
            token.strip()
            for token, is_variable in zip(
                texts.decode_tokens(index), texts.load_batch([index]).masks["variable"][0], strict=True
            )
            if is_variable
        ]
        assert masked_tokens == [word for word in texts.names[index].split() if len(word) == 1 and word.isalpha()]


def test_quotation_marks_in_tsv_are_literal(tmp_path):
    texts = ['"Jaws" is fine', '"it opens here', 'and closes here"', "a, b"]
    (tmp_path / "a.tsv").write_text("sentence\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert read_texts(tmp_path / "a.tsv", tiny.build_tokenizer()).names == texts


def test_dict_is_read_as_table_and_truncation_keeps_both_sentences():
    table = {"sentence1": ["a b c d e f g h"], "sentence2": ["x y"], "id": [1]}
    texts = read_texts(table, tiny.build_tokenizer(), max_length=7, text_column="sentence1")
    assert texts.decode_tokens(0) == ["[CLS]", " a", " b", "[SEP]", " x", " y", "[SEP]"]
    assert read_texts(pd.DataFrame({"id": [1, "a"], "text": ["b", "c"]}), tiny.build_tokenizer()).names == ["b", "c"]


def test_table_directory_handles_header_case_metadata_files_and_split_like_names(tmp_path):
    files = {"a.csv": "text,label\none,x\n", "b.csv": "Text,Label\ntwo,y\n"}
    for name, text in (files | dict.fromkeys(("config.json", "dataset_info.json", "dataset_infos.json"), "{}")).items():
        (tmp_path / name).write_text(text)
    text_source = open_text_source(tmp_path, None, 0)
    assert (text_source.items, text_source.labels, text_source.notes) == (["one", "two"], ["x", "y"], [])
    (tmp_path / "train_test_split").mkdir()
    for split in ("train", "test"):
        (tmp_path / "train_test_split" / f"{split}.csv").write_text(f"text\nof {split}\n")
    text_source = open_text_source(tmp_path, None, 0)
    assert text_source.items == ["of test"] and "a.csv, b.csv" in text_source.notes[0]


def test_pandas_series_are_aligned_by_position_not_index():
    text_source = open_text_source({"text": pd.Series(["one", "two"], [1, 0]), "label": pd.Series(["x", "y"])}, None, 0)
    assert (text_source.items, text_source.labels) == (["one", "two"], ["x", "y"])
