"""Tokenizes texts, truncates long ones or splits them into windows, and batches them by length."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch

from cutaway.backends.devices import HOST_DEVICE, get_device_tuning_parameters
from cutaway.data.batching import Batch, InputDataset, MemoryEstimator, sample_indices
from cutaway.data.text_sources import TextSource, open_text_source
from cutaway.errors import CutawayError, get_error_first_line, raise_unless
from cutaway.tasks.base import Example, find_token_positions

MAX_TEXT_CHARACTERS = 5 * 10**6  # per text and per tokenizer call, which allocates hundreds of bytes per character
DEFAULT_WINDOW_SIZE = 1024
SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")  # an unpaired surrogate, as left by truncating an emoji
TOKEN_FIELDS = ("input_ids", "token_type_ids", "special")  # the first rows of a text's array; its named masks follow


@dataclass
class TextDataset(InputDataset):
    """Tokenized texts. Each of `token_rows` is a (field, token) array: `TOKEN_FIELDS`, then the `mask_names` masks."""

    source: str
    names: list[str]
    token_rows: list[np.ndarray]
    tokenizer: Any
    pad_id: int = 0
    allows_padding: bool = True
    labels: list[str] | None = None
    notes: list[str] = field(default_factory=list)
    source_indices: list[int] = field(default_factory=list)
    all_labels: list[str] | None = None
    class_names: list[str] | None = None
    unused_columns: Sequence[str] = ()
    last_windows: dict[int, np.ndarray] = field(default_factory=dict)  # a split text's last tokens, by source index
    device: torch.device = HOST_DEVICE
    memory_estimator: MemoryEstimator | None = None
    mask_names: Sequence[str] = ()
    has_plain_texts: bool = False  # `names` are the strings that were tokenized

    @property
    def source_keys(self) -> list[str]:
        return self.names  # a window's name is the text of its whole document

    def select_last_windows(self) -> "TextDataset":
        """Returns a dataset with one row per text. A split text keeps the full window that ends at its last token."""
        last_indices = {source_index: index for index, source_index in enumerate(self.source_indices)}
        return replace(
            self,
            names=[self.names[index] for index in last_indices.values()],
            token_rows=[
                self.last_windows.get(source_index, self.token_rows[index])
                for source_index, index in last_indices.items()
            ],
            labels=self.labels and [self.labels[index] for index in last_indices.values()],
            source_indices=list(last_indices),
        )

    def decode_tokens(self, index: int) -> list[str]:
        """Returns the decoded tokens of one text."""
        return self.decode_token_ids(self.token_rows[index][0].tolist())

    def decode_token_ids(self, token_ids: Sequence[int]) -> list[str]:
        """Decodes each token. One that does not decode alone keeps its vocabulary entry, or else shows its id."""

        @cache
        def decode_token(token_id: int) -> str:
            try:
                text = self.tokenizer.decode([token_id])
            except (KeyError, IndexError):  # the model has more logits than the tokenizer has tokens
                return f"<id {token_id}>"
            if text and "\ufffd" not in text:
                return text
            return self.tokenizer.convert_ids_to_tokens([token_id])[0] or f"<id {token_id}>"

        return list(map(decode_token, token_ids))

    def group_into_batches(self, indices: Sequence[int], batch_size: int | None) -> list[list[int]]:
        """Groups texts by descending length, which minimizes padding and makes an out-of-memory error occur early."""
        backend = get_device_tuning_parameters(self.device)
        max_tokens = backend.tokens_per_batch
        max_padding = 0 if not self.allows_padding else math.inf if batch_size else backend.padding_per_batch
        batches: list[list[int]] = []
        padded_length = padding = 0
        for index in sorted(indices, key=lambda index: -self.get_token_count(index)):
            padding += padded_length - self.get_token_count(index)
            if not batches or len(batches[-1]) >= (batch_size or max_tokens // padded_length) or padding > max_padding:
                batches.append([])
                padded_length, padding = self.get_token_count(index), 0
            batches[-1].append(index)
        return batches

    def get_token_count(self, index: int) -> int:
        return self.token_rows[index].shape[1]

    def load_batch(self, indices: Sequence[int]) -> Batch:
        lengths = [self.get_token_count(index) for index in indices]
        padded = np.zeros((len(TOKEN_FIELDS) + len(self.mask_names), len(indices), max(lengths)), np.int64)
        padded[0] = self.pad_id
        for row, index in enumerate(indices):
            padded[:, row, : lengths[row]] = self.token_rows[index]
        input_ids, token_type_ids, special_mask, *mask_values = torch.from_numpy(padded)
        token_mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        inputs = {"input_ids": input_ids, "attention_mask": token_mask.long()}
        inputs |= {"token_type_ids": token_type_ids} if token_type_ids.any() else {}
        masks = {name: values.bool() for name, values in zip(self.mask_names, mask_values, strict=True)}
        return Batch(inputs, list(indices), token_mask, special_mask.bool(), masks)


def read_texts(
    source: Any,
    tokenizer: Any,
    *,
    context: int | None = None,
    max_length: int | None = None,
    windows: bool = False,
    count: int | None = None,
    seed: int = 0,
    **table_options: str | None,
) -> TextDataset:
    """Tokenizes `source` with the tokenizer's default settings.

    Args:
        source: A task or its name; a text file with one input per line; a table; or a list of texts, pairs, chats
            or task examples.
        tokenizer: A transformers tokenizer.
        context: The model's context length in tokens.
        max_length: Truncate texts to this many tokens. The notes report how many were truncated.
        windows: Split long texts into windows instead of truncating them. A window has `max_length` tokens, by default
            min(`context`, 1,024).
        count: The size of a random sample; all texts by default.
        seed: The seed of that sample.
        table_options: `text_column`, `pair_column`, `label_column` and `split`.

    Returns:
        The tokenized texts.

    Raises:
        CutawayError: If `source` cannot be read, `max_length` is out of range, or a text exceeds `context` and neither
            `max_length` nor `windows` is set.
    """
    text_source = open_text_source(source, count, seed, **table_options)
    has_pairs = isinstance(text_source.items[0], tuple)
    min_length = tokenizer.num_special_tokens_to_add(pair=has_pairs) + 2
    raise_unless(
        max_length is None or max_length >= min_length, f"`max_length` must be at least {min_length}, got {max_length}."
    )
    raise_unless(
        not (max_length and context) or max_length <= context,
        f"`max_length={max_length}` exceeds the model's context of {context} tokens.",
    )
    limit = max_length or (min(context or DEFAULT_WINDOW_SIZE, DEFAULT_WINDOW_SIZE) if windows else context)
    dataset = TextDataset(text_source.source, [], [], tokenizer, tokenizer.pad_token_id or 0, notes=text_source.notes)
    dataset.mask_names = sorted(
        {name for item in text_source.items if isinstance(item, Example) for name in item.masks}
    )
    indices, row_text_indices, long_text_count = sample_indices(len(text_source.items), count, seed), [], 0
    for index, row, added_mask in encode_texts(text_source, indices, tokenizer, dataset.mask_names):
        rows = [row]
        if limit and row.shape[1] > limit:
            raise_unless(
                windows or max_length,
                f"{text_source.format_location(index)} has {row.shape[1]:,} tokens, more than the model's context of "
                f"{limit:,}. Split it, or truncate texts with `max_length={limit}`.",
            )
            rows = split_into_windows(row, added_mask, limit)[: None if windows else 1]
            long_text_count += 1
            if has_pairs:  # the tokenizer's truncation keeps both sentences
                rows = [next(encode_texts(text_source, [index], tokenizer, (), truncation=True, max_length=limit))[1]]
            elif windows:
                last_window = split_into_windows(row, added_mask, limit, from_end=True)[0]
                dataset.last_windows[text_source.source_indices[index]] = last_window
        raise_unless(row.shape[1], f"{text_source.format_location(index)} has no tokens.")
        dataset.token_rows += rows
        row_text_indices += [index] * len(rows)
    dataset.names = [text_source.get_text(index) for index in row_text_indices]
    dataset.source_indices = [text_source.source_indices[index] for index in row_text_indices]
    dataset.all_labels, dataset.has_plain_texts = text_source.labels, isinstance(text_source.items[0], str | Example)
    dataset.class_names, dataset.unused_columns = text_source.class_names, text_source.unused_columns
    dataset.labels = text_source.labels and [text_source.labels[index] for index in row_text_indices]
    if long_text_count:
        verb, preposition = ("Split", "into windows of") if windows and not has_pairs else ("Truncated", "to")
        dataset.notes.append(f"{verb} {long_text_count} of {len(indices)} texts {preposition} {limit} tokens.")
    if (unknown_id := tokenizer.unk_token_id) not in (None, tokenizer.eos_token_id):
        unknown_count = sum(int((row[0] == unknown_id).sum()) for row in dataset.token_rows)
        unknown_fraction = unknown_count / sum(row.shape[1] for row in dataset.token_rows)
        if unknown_fraction >= 0.01:
            dataset.notes.append(f"{unknown_fraction:.0%} of the tokens are unknown to the tokenizer.")
    return dataset


def get_special_token_ids(tokenizer: Any) -> list[int]:
    """Returns the ids of all special tokens, including those missing from `all_special_ids`, such as chat markers."""
    added_ids = (token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special)
    return sorted({*added_ids, *tokenizer.all_special_ids})


def encode_texts(
    text_source: TextSource, indices: list[int], tokenizer: Any, mask_names: Sequence[str], **truncation: Any
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yields each text's index, its (field, token) array, and a mask of the tokens that the tokenizer added."""
    special_ids = get_special_token_ids(tokenizer)
    for chunk in chunk_text_indices(text_source, indices):
        items = [text_source.items[index] for index in chunk]
        is_chat, is_task = isinstance(items[0], list), isinstance(items[0], Example)
        encoded = tokenizer(
            [render_chat(item, tokenizer) if is_chat else item.text if is_task else item for item in items],
            add_special_tokens=not is_chat,  # a chat template inserts the special tokens
            return_special_tokens_mask=True,
            return_offsets_mapping=bool(mask_names),
            return_attention_mask=False,
            verbose=False,
            **truncation,
        )
        # One array per chunk: numpy's overhead per text would cost as much as the forward pass on a GPU.
        lengths = [len(token_ids) for token_ids in encoded["input_ids"]]
        fields = np.zeros((len(TOKEN_FIELDS) + len(mask_names), sum(lengths)), np.int32)
        for field_index, name in enumerate(("input_ids", "token_type_ids", "special_tokens_mask")):
            if name in encoded:
                fields[field_index] = np.fromiter(chain.from_iterable(encoded[name]), np.int32, fields.shape[1])
        added_mask = fields[2].astype(bool)
        fields[2] |= np.isin(fields[0], special_ids)
        for item_index, (start, end) in enumerate(pairwise([0, *accumulate(lengths)])):
            row = fields[:, start:end]
            for field_index, name in enumerate(mask_names, len(TOKEN_FIELDS)):
                character_offsets = items[item_index].masks.get(name, ())
                row[field_index, find_token_positions(encoded["offset_mapping"][item_index], character_offsets)] = 1
            yield chunk[item_index], row, added_mask[start:end]


def chunk_text_indices(text_source: TextSource, indices: list[int]) -> list[list[int]]:
    """Validates the texts, and splits `indices` into chunks of at most 256 texts and `MAX_TEXT_CHARACTERS`."""
    chunks: list[list[int]] = []
    remaining_characters = 0
    for index in indices:
        text = text_source.get_text(index)
        if len(text) > MAX_TEXT_CHARACTERS:
            raise CutawayError(
                f"{text_source.format_location(index)} has {len(text):,} characters, and the limit is "
                f"{MAX_TEXT_CHARACTERS:,}. Split it."
            )
        if surrogate := SURROGATE_PATTERN.search(text):
            raise CutawayError(
                f"{text_source.format_location(index)} contains the unpaired surrogate {surrogate[0]!a} at offset "
                f"{surrogate.start()}. Re-encode or remove this text."
            )
        if not chunks or len(chunks[-1]) == 256 or len(text) > remaining_characters:
            chunks.append([])
            remaining_characters = MAX_TEXT_CHARACTERS
        chunks[-1].append(index)
        remaining_characters -= len(text)
    return chunks


def render_chat(messages: list[Mapping[str, Any]], tokenizer: Any) -> str:
    raise_unless(tokenizer.chat_template, "The data contains chat messages, but the tokenizer has no chat template.")
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # a template can raise any exception type
        raise CutawayError(f"The chat template failed on these messages: {get_error_first_line(error)}") from error


def split_into_windows(row: np.ndarray, added_mask: np.ndarray, limit: int, from_end: bool = False) -> list[np.ndarray]:
    """Splits `row` into windows of at most `limit` tokens, each with the tokenizer's added prefix and suffix."""
    start, end = int(added_mask.argmin()), len(added_mask) - int(added_mask[::-1].argmin())
    step = limit - start - (len(added_mask) - end)
    window_starts = range(end - step, start - step, -step) if from_end else range(start, end, step)
    return [
        np.hstack([row[:, :start], row[:, max(window_start, start) : min(window_start + step, end)], row[:, end:]])
        for window_start in window_starts
    ]
