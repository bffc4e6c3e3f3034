"""Reads texts whose words are labeled, and aligns the words with a tokenizer's tokens."""

import ast
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from cutaway.data.batching import split_into_batches
from cutaway.data.tabular import LABEL_COLUMNS, SourceTable, normalize_labels
from cutaway.data.text_sources import TEXT_COLUMNS
from cutaway.data.texts import TextDataset
from cutaway.errors import CutawayError, raise_unless

WORD_LIST_COLUMNS = ("tokens", "words")
TAG_COLUMNS = ("tags", "upos", "xpos", "pos", "pos_tags", "ner_tags", "chunk_tags")
TARGET_COLUMNS = ("word", "word_index")  # each selects one word of its row's text
WORD_PATTERN = re.compile(r"\S+")

LabeledWord = tuple[int, int, str]  # its start and end offsets in the text, and its label


def parse_list_cell(cell: Any) -> list[Any] | None:
    """Returns a cell that is a list, or the text of one as pandas and JSON write it. Otherwise returns None."""
    if isinstance(cell, str) and cell.lstrip().startswith("[") and not re.search(r"""\w['"]\s+['"]\w""", cell):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell.strip())
    return list(cell) if isinstance(cell, list | tuple) else None


def split_cell(cell: Any) -> list[Any]:
    """Returns the items of a list, or the whitespace-separated parts of a text."""
    items = parse_list_cell(cell)
    return items if items is not None else [] if cell is None else str(cell).split()


class WordTable:
    """A table with a label for each word, or for one selected word of each row.

    Raises:
        CutawayError: If `text_column` or `label_column` does not exist.
    """

    def __init__(self, table: SourceTable, text_column: str | None, label_column: str | None) -> None:
        self.table = table
        self.text_column = table.select_column(text_column, (*WORD_LIST_COLUMNS, *TEXT_COLUMNS), "`text_column`")
        self.target_column = table.select_column(None, TARGET_COLUMNS, "")
        self.tag_columns = [name for tag in TAG_COLUMNS if (name := table.select_column(None, [tag], ""))]
        self.label_column = table.select_column(label_column, LABEL_COLUMNS, "`label_column`")
        if self.label_column is None and len(self.tag_columns) == 1:
            self.label_column = self.tag_columns[0]
        if self.target_column in (self.text_column, self.label_column):
            self.target_column = None

    def has_word_labels(self) -> bool:
        """Returns whether a column selects a word, or most of the first rows have as many labels as words."""
        label_column = self.label_column or next(iter(self.tag_columns), None)
        if self.text_column is None or label_column is None:
            return False
        if self.target_column:
            return True
        counts = np.array(
            [
                [len(split_cell(cell)) for cell in self.table.columns[name][:256]]
                for name in (self.text_column, label_column)
            ]
        )
        has_several = counts[0] > 1
        return bool(2 * (has_several & (counts[0] == counts[1])).sum() > has_several.sum())

    def read_rows(self) -> tuple[list[str], list[list[LabeledWord]]]:
        """Returns each row's text and its labeled words. A list of words is joined with spaces.

        Raises:
            CutawayError: If a column is ambiguous or missing, or a row's labels do not match its words.
        """
        table = self.table
        if self.text_column is None:
            raise CutawayError(
                f"Cannot detect the words of {table.source}. Choose `text_column` from: {table.column_choices}."
            )
        raise_unless(
            self.label_column or not self.tag_columns,
            f"{table.source} has several sets of labels. Choose `label_column` from: {', '.join(self.tag_columns)}.",
        )
        cells = table.read_column(self.text_column)
        label_cells = table.read_column(self.label_column) if self.label_column else [None] * len(cells)
        targets = table.read_column(self.target_column) if self.target_column else None
        texts, words = [], []
        for row, (cell, label_cell) in enumerate(zip(cells, label_cells, strict=True)):
            text, spans = locate_words(cell)
            location = f"Row {row + 1} of {table.source}"
            if targets is not None and spans:
                spans = [select_target_word(text, spans, targets[row], str(self.target_column), location)]
                labels = normalize_labels([label_cell], table.class_names.get(self.label_column or ""))
            else:
                class_names = table.item_class_names.get(self.label_column or "")
                labels = normalize_labels(split_cell(label_cell), class_names) or [""] * len(spans)
            raise_unless(
                len(labels) == len(spans) or not spans,
                f"{location} has {len(spans)} words but {len(labels)} labels. Words are separated by whitespace: "
                f"{[text[start:end] for start, end in spans]!r:.200}",
            )
            texts.append(text)
            words.append([(*span, label) for span, label in zip(spans, labels, strict=False)])
        return texts, words


def locate_words(cell: Any) -> tuple[str, list[tuple[int, int]]]:
    """Returns the text of a cell, and the (start, end) offsets of its words."""
    items = parse_list_cell(cell)
    if items is None:
        text = "" if cell is None else str(cell)
        return text, [match.span() for match in WORD_PATTERN.finditer(text)]
    words = ["" if item is None else str(item) for item in items]
    ends = np.cumsum([len(word) + 1 for word in words]) - 1
    return " ".join(words), [(int(end) - len(word), int(end)) for word, end in zip(words, ends, strict=True)]


def select_target_word(
    text: str, spans: Sequence[tuple[int, int]], target: Any, column: str, location: str
) -> tuple[int, int]:
    """Returns the offsets of the word that a cell of `TARGET_COLUMNS` selects."""
    (name,) = normalize_labels([target])
    if column.lower() != "word":
        raise_unless(
            name.isdecimal() and int(name) < len(spans),
            f"{location} has the {column} {target!r}, but its words are numbered 0 to {len(spans) - 1}.",
        )
        return spans[int(name)]
    matches = list(re.finditer(rf"(?<!\w){re.escape(str(target).strip())}(?!\w)", text)) if name else []
    raise_unless(
        len(matches) == 1,
        f"{location} contains the word {target!r:.60} {len(matches)} times, expected once. "
        "To select by position, replace the column 'word' with 'word_index', which counts from 0.",
    )
    return matches[0].span()


def align_words(texts: TextDataset, words: Mapping[int, Sequence[LabeledWord]]) -> pd.DataFrame:
    """Finds the tokens of each word. A word that was truncated or has no token is omitted, with a note in `texts`.

    Args:
        texts: The tokenized texts.
        words: The words of each text, by its entry in `texts.source_indices`.

    Returns:
        One row for each word: `input` (the index into `texts`), `position` (its first token), `token_count`, `word`
        and `label`.

    Raises:
        CutawayError: If the tokenizer does not report the offsets of its tokens.
    """
    raise_unless(
        getattr(texts.tokenizer, "is_fast", True),
        "Aligning words needs the character offsets of tokens, which this tokenizer lacks. Pass a fast `tokenizer`.",
    )
    rows, omitted_count = [], 0
    for indices in split_into_batches(range(len(texts)), 256):
        encoded = texts.tokenizer([texts.names[index] for index in indices], return_offsets_mapping=True, verbose=False)
        for index, token_ids, offsets in zip(indices, encoded["input_ids"], encoded["offset_mapping"], strict=True):
            text, text_words = texts.names[index], words[texts.source_indices[index]]
            token_starts, token_ends = np.array(offsets).T
            starts, ends = np.array([word[:2] for word in text_words]).T[:, :, None]
            overlaps = (token_starts < ends) & (starts < token_ends) & (token_starts < token_ends) & (starts < ends)
            first_tokens, end_tokens = overlaps.argmax(1), len(token_ids) - overlaps[:, ::-1].argmax(1)
            suffix_length = int((token_starts < token_ends)[::-1].argmax())
            token_limit = texts.get_token_count(index) - suffix_length
            for (start, end, label), first, stop, has_tokens in zip(
                text_words, first_tokens, end_tokens, overlaps.any(1), strict=True
            ):
                if has_tokens and stop <= token_limit:
                    rows.append((index, int(first), int(stop - first), text[start:end], label))
                else:
                    omitted_count += 1
    raise_unless(rows, f"No word of {texts.source} has a token.")
    if omitted_count:
        texts.notes.append(f"Skipped {omitted_count:,} words that are truncated or have no token.")
    return pd.DataFrame(rows, columns=["input", "position", "token_count", "word", "label"])
