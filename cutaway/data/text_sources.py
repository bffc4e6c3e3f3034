"""Reads untokenized texts from tasks, files, directories, tables and lists."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from cutaway.data.rows import normalize_column_name
from cutaway.data.sources import TABLE_SUFFIXES, resolve_data_path
from cutaway.data.tabular import LABEL_COLUMNS, is_table, open_table
from cutaway.errors import CutawayError, format_truncated_list, raise_unless
from cutaway.files import (
    MAX_INPUTS,
    MAX_TEXT_BYTES,
    check_size_limit,
    escape_invalid_utf8,
    get_format_suffix,
    list_input_files,
    read_text_file,
)
from cutaway.formatting import quote_parameter
from cutaway.tasks.base import Example, Task
from cutaway.tasks.registry import TASKS, load_task

TEXT_COLUMNS = (
    "text",
    "sentence",
    "content",
    "messages",
    "conversation",
    "conversations",
    "prompt",
    "sentence1",
    "premise",
    "question1",
)
# GLUE's names for the first and second columns of sentence pairs.
PAIR_COLUMNS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
)
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
# Text files at the top level of a directory, except its readme and license.
TEXT_FILE_PATTERN = re.compile(r"(?!(readme|licen[cs]e)\.txt$)[^/]+\.txt(\.gz)?", re.IGNORECASE)


@dataclass
class TextSource:
    """Items of one kind: texts, pairs of texts (tuples), chats (lists of messages) or task examples."""

    source: str
    items: list[Any]
    location_unit: str = "Input"  # what error messages call an item: "Input", "Line" or "Row"
    labels: list[str] | None = None
    notes: list[str] = field(default_factory=list)
    class_names: list[str] | None = None  # by class index, if the dataset has integer labels with names
    unused_columns: Sequence[str] = ()  # other columns of prose, if `text_column` was not given
    source_indices: list[int] = field(init=False)  # each item's zero-based line or row

    def __post_init__(self) -> None:
        """Drops blank items, and raises CutawayError unless the rest are all of one kind."""
        item_count = len(self.items)
        self.source_indices = [index for index, item in enumerate(self.items) if not is_blank(item)]
        raise_unless(self.source_indices, f"There is no text in {self.source}.")
        if len(self.source_indices) < item_count and self.location_unit != "Line":
            self.notes.append(f"Skipped {item_count - len(self.source_indices)} of {item_count} inputs that are blank.")
        self.items = [self.items[index] for index in self.source_indices]
        self.labels = self.labels and [self.labels[index] for index in self.source_indices]
        kind = get_item_kind(self.items[0])
        for index, item in enumerate(self.items):
            if kind is None or get_item_kind(item) != kind:
                expected = kind or "text, a pair of texts or a chat"
                raise CutawayError(f"{self.format_location(index)} is not a {expected}: {item!r:.60}")
        if kind in ("pair", "chat"):
            self.items = list(map(tuple if kind == "pair" else list, self.items))

    def format_location(self, index: int) -> str:
        return f"{self.location_unit} {self.source_indices[index] + 1} of {self.source}"

    def get_text(self, index: int) -> str:
        """Returns an item as one string. The sentences of a pair and the messages of a chat are joined with " | "."""
        item = self.items[index]
        if isinstance(item, list | tuple):
            return " | ".join(element if isinstance(element, str) else str(element.get("content")) for element in item)
        return item.text if isinstance(item, Example) else item


def open_text_source(source: Any, count: int | None, seed: int, **table_options: str | None) -> TextSource:
    """Reads the items of `source`; see `read_texts`. `count` and `seed` are used only to generate a task's examples."""
    text_source: TextSource | None
    if isinstance(source, TextSource):
        return source
    if isinstance(source, str) and source in TASKS and not os.path.isfile(source):
        source = load_task(source)
    if isinstance(source, Task):
        examples = list(source.generate_examples(count, seed))
        targets = [example.target or "" for example in examples]
        text_source = TextSource(source.description, examples, labels=targets if any(targets) else None)
    elif isinstance(source, str | os.PathLike):
        path = resolve_data_path(source)
        text_source = read_text_lines(path, table_options.get("text_column")) if path else None
    elif is_table(source):
        text_source = None
    else:
        raise_unless(isinstance(source, Iterable), f"Cannot read texts from a {type(source).__name__}.")
        items = list(map(convert_sharegpt, islice(source, MAX_INPUTS + 1)))
        raise_unless(len(items) <= MAX_INPUTS, f"The list has more texts than the limit of {MAX_INPUTS:,}.")
        text_source = TextSource("the list given", items)
    if text_source is None:
        return open_text_table(source, **table_options)
    for option, value in table_options.items():
        raise_unless(
            value is None, f"{text_source.source} is not a table, so {quote_parameter(option)} does not apply."
        )
    return text_source


def read_text_lines(path: Path, text_column: str | None = None) -> TextSource | None:
    """Reads the lines of a text file, or of a directory's text files. Returns None if `path` contains tables."""
    source, text_files, notes = (
        escape_invalid_utf8(str(path)),
        [] if get_format_suffix(path) in TABLE_SUFFIXES else [path],
        [],
    )
    if path.is_dir():
        file_names = list_input_files(path)
        text_files = [path / name for name in file_names if TEXT_FILE_PATTERN.fullmatch(name)]
        check_size_limit(sum(file.stat().st_size for file in text_files), MAX_TEXT_BYTES, "bytes of text", source)
        source = f"the {len(text_files)} text files in {source}"
        if other_files := [escape_invalid_utf8(name) for name in file_names if not TEXT_FILE_PATTERN.fullmatch(name)]:
            notes = [f"Skipped {len(other_files)} other files: {format_truncated_list(other_files, 5)}."]
    if not text_files:
        return None
    contents = [read_text_file(file).removesuffix("\n") for file in text_files]
    for file, content in zip(text_files, contents, strict=True):
        if has_table_header(content, text_column):
            raise_unless(
                file == path, f"{file} is a tab-delimited table. Pass that file as `data`, or rename it to .tsv."
            )
            return None
    text = "\n".join(contents)
    check_size_limit(text.count("\n") + 1, MAX_INPUTS, "lines", path)
    raise_unless(text and not text.isspace(), f"{path} is empty.")
    return TextSource(source, [line.strip() for line in text.split("\n")], "Line", notes=notes)


def has_table_header(text: str, text_column: str | None) -> bool:
    """Returns whether `text` is a tab-delimited table, whose first line names a column of texts or labels."""
    header = [normalize_column_name(cell.strip('" ')) for cell in text.lstrip("\n").partition("\n")[0].split("\t")]
    expected_names = [normalize_column_name(text_column)] if text_column else (*TEXT_COLUMNS, "label")
    return len(header) > 1 and not set(header).isdisjoint(expected_names)


def open_text_table(
    source: Any,
    text_column: str | None = None,
    pair_column: str | None = None,
    label_column: str | None = None,
    split: str | None = None,
) -> TextSource:
    """Reads texts, pairs or chats from a table. Columns that are not specified are detected by conventional name."""
    table = open_table(source, split, [text_column] if text_column else TEXT_COLUMNS)
    second_column = table.select_column(pair_column, [], "`pair_column`")
    paired_names = [names[0] for names in PAIR_COLUMNS if names[1] == normalize_column_name(second_column or "")]
    defaults = [name for name in (*paired_names, *TEXT_COLUMNS) if name != normalize_column_name(second_column or "")]
    first_column = table.select_column(text_column, defaults, "`text_column`")
    if first_column is None:
        raise CutawayError(
            f"Cannot detect the text column of {table.source}. Choose `text_column` from: {table.column_choices}."
        )
    for names in PAIR_COLUMNS if second_column is None else ():
        pair = [table.select_column(None, [name], "") for name in names]
        if all(pair) and first_column in (pair if text_column is None else pair[:1]):
            first_column, second_column = map(str, pair)
    items = list(map(convert_sharegpt, table.read_column(first_column)))
    if second_column:
        items = [
            (first or "", second or "") for first, second in zip(items, table.read_column(second_column), strict=True)
        ]
    used_columns = (first_column, second_column, table.select_column(label_column, LABEL_COLUMNS, "`label_column`"))
    unused_columns = [
        name
        for name in table.columns
        if text_column is None and name not in used_columns and table.is_prose_column(name)
    ]
    if unused_columns:
        table.notes.append(
            f"The text is read from {first_column!r}, and not from {format_truncated_list(unused_columns)}. "
            "See `pair_column`."
        )
    labels, class_names = table.read_labels(label_column), table.get_class_names(label_column)
    return TextSource(table.source, items, "Row", labels, table.notes, class_names, unused_columns)


def convert_sharegpt(cell: Any) -> Any:
    """Converts a chat's "from" and "value" keys to "role" and "content". Returns any other cell unchanged."""
    if isinstance(cell, list) and all(
        isinstance(message, Mapping) and {"from", "value"} <= message.keys() for message in cell
    ):
        return [
            {"role": SHAREGPT_ROLES.get(message["from"], message["from"]), "content": message["value"]}
            for message in cell
        ]
    return cell


def is_blank(item: Any) -> bool:
    if isinstance(item, str):
        return not item.strip()
    if isinstance(item, float):
        return item != item  # NaN is pandas' missing value
    return item is None or (
        isinstance(item, list | tuple) and all(isinstance(element, str) and is_blank(element) for element in item)
    )


def get_item_kind(item: Any) -> str | None:
    """Returns "text", "task example", "pair" or "chat", or None for an unsupported item."""
    if isinstance(item, str | Example):
        return "text" if isinstance(item, str) else "task example"
    if isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(element, str) for element in item):
        return "pair"
    if isinstance(item, list | tuple) and all(isinstance(element, Mapping) and "role" in element for element in item):
        return "chat"
    return None
