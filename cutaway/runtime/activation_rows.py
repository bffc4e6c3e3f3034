"""Reads activations as rows: one for each input, token or word of a data set."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cutaway.backends.devices import copy_to_device
from cutaway.data.batching import Batch, InputDataset
from cutaway.data.image_sources import IMAGE_COLUMNS
from cutaway.data.sources import BUILT_IN_DATASETS, TABLE_SUFFIXES, resolve_data_path
from cutaway.data.tabular import SourceTable, is_table, normalize_labels, open_table
from cutaway.data.text_sources import TEXT_COLUMNS, TextSource, read_text_lines
from cutaway.data.texts import TextDataset
from cutaway.data.words import WORD_LIST_COLUMNS, WordTable, align_words, locate_words
from cutaway.errors import CutawayError, UnsupportedModelError, raise_unless
from cutaway.files import get_format_suffix
from cutaway.hooks.sites import ATTENTION_SITES, EMBED, PATTERN, RESULT, SCORES, Site
from cutaway.models.model import Model
from cutaway.probes.pooling import Pooling, flatten_feature_map, pool_tokens
from cutaway.runtime.config import DataConfig
from cutaway.runtime.context import RunContext
from cutaway.runtime.inputs import read_inputs

Unit = Literal["auto", "input", "word"]


def open_source_table(
    model: Model, source: Any, config: DataConfig, header_columns: Sequence[str] = ()
) -> SourceTable | None:
    """Returns `source` as a table, or None if it is another kind of source, or holds token ids or tensors.

    A CSV header is recognized by a column of inputs, or by one of `header_columns`.
    """
    if isinstance(source, str | os.PathLike):
        if source in BUILT_IN_DATASETS and not os.path.isfile(source):
            return None
        if (path := resolve_data_path(source)) and get_format_suffix(path) not in TABLE_SUFFIXES:
            may_hold_text = model.text and (path.is_dir() or get_format_suffix(path) == ".txt")
            if not may_hold_text or read_text_lines(path, config.text_column):
                return None
    elif not is_table(source) or (
        isinstance(source, Mapping)
        and ("input_ids" in source or any(getattr(cells, "ndim", 0) > 1 for cells in source.values()))
    ):
        return None
    requested = config.text_column or config.image_column
    default_columns = (*TEXT_COLUMNS, *WORD_LIST_COLUMNS) if model.text else IMAGE_COLUMNS
    return open_table(source, config.split, [requested] if requested else [*header_columns, *default_columns])


def load_rows(
    context: RunContext, model: Model, source: Any, table: SourceTable | None, unit: Unit
) -> tuple[InputDataset, pd.DataFrame]:
    """Loads `source`, and lists its inputs or its words.

    Args:
        context: The running analysis.
        model: The model that will read the inputs.
        source: The user's `data`.
        table: The result of `open_source_table`.
        unit: "auto" selects words if `table` labels them.

    Returns:
        The inputs, and one row for each unit with its `input` (an index into them) and `label` ("" if it has none).
        Words also have `position`, `token_count` and `word`.

    Raises:
        CutawayError: If `unit` is invalid for the model or the data, or `source` cannot be read.
    """
    raise_unless(unit in get_args(Unit), f"`unit` must be 'auto', 'input' or 'word', got {unit!r}.")
    raise_unless(unit != "word" or model.text, f"`unit='word'` needs a model of text, and {model.name} is not one.")
    config = context.data_config
    word_table = WordTable(table, config.text_column, config.label_column) if table and model.text else None
    if word_table and (unit == "word" or (unit == "auto" and word_table.has_word_labels())):
        raise_unless(config.pair_column is None, "`pair_column` does not apply to labeled words.")
        texts, words = word_table.read_rows()
        text_source = TextSource(word_table.table.source, list(texts), "Row", notes=word_table.table.notes)
        text_config = replace(config, text_column=None, label_column=None, split=None)
        data = context.load_data(model, read_inputs(model, text_source, text_config))
        assert isinstance(data, TextDataset)
        return data, align_words(data, dict(enumerate(words)))
    data = context.load_data(model, source)
    if unit == "word":
        # Token ids, pairs and chats have names that are not what was tokenized.
        if not isinstance(data, TextDataset) or not data.has_plain_texts:
            raise CutawayError("`unit='word'` needs single texts as `data`, not token ids, pairs or chats.")
        spans = {
            index: [(*span, "") for span in locate_words(text)[1]]
            for index, text in zip(data.source_indices, data.names, strict=True)
        }
        return data, align_words(data, spans)
    has_class_targets = data.targets is not None and data.targets.shape in ((len(data),), (len(data), 1))
    labels = (
        normalize_labels(data.targets.flatten().tolist())
        if data.targets is not None and has_class_targets
        else data.labels
    )
    return data, pd.DataFrame({"input": np.arange(len(data)), "label": labels or ""})


def list_token_rows(data: TextDataset) -> pd.DataFrame:
    """Returns one row for each token of `data`, with its `input`, `position`, `token_id` and `is_special`."""
    lengths = [data.get_token_count(index) for index in range(len(data))]
    fields = np.hstack(data.token_rows)
    positions = np.concatenate([np.arange(length) for length in lengths])
    inputs = np.repeat(np.arange(len(data)), lengths)
    return pd.DataFrame({"input": inputs, "position": positions, "token_id": fields[0], "is_special": fields[2] > 0})


class ActivationReader:
    """Runs a model on a batch, as far as its last hook point, and returns the activations of the batch's rows.

    Args:
        model: The model.
        names: Hook points, which may contain `*`, or module paths.
        rows: From `load_rows` or `list_token_rows`, in the order of their inputs.
        pool: How the tokens of a row are reduced. None keeps every axis of an input.

    Raises:
        CutawayError: If `pool` is unknown.
    """

    def __init__(self, model: Model, names: Sequence[str], rows: pd.DataFrame, pool: Pooling | None) -> None:
        raise_unless(
            pool in (None, *get_args(Pooling)), f"`pool` must be one of {', '.join(get_args(Pooling))}, got {pool!r}."
        )
        self.model, self.pool, self.sites = model, pool, model.list_sites(*names)
        inputs = rows.input.to_numpy()
        self.row_offsets = np.r_[0, np.bincount(inputs).cumsum()]
        self.positions = rows.position.to_numpy() if "position" in rows else None
        self.token_counts = rows.token_count.to_numpy() if "token_count" in rows else np.ones_like(inputs)
        is_in_blocks = all(site.layer is not None or site.kind == EMBED for site in self.sites)
        self.last_layer = max(site.layer or 0 for site in self.sites) if is_in_blocks else None

    @cached_property
    def prefix_length(self) -> int:
        """The number of class and register tokens of a vision transformer."""
        with suppress(UnsupportedModelError):
            return self.model.layout.prefix
        return 0

    def list_row_indices(self, input_indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows of these inputs, and for each row the index of its input in `input_indices`."""
        starts, ends = (self.row_offsets.take(np.add(input_indices, shift), mode="clip") for shift in (0, 1))
        batch_rows = np.repeat(np.arange(len(starts)), ends - starts)
        return np.arange(len(batch_rows)) + (ends - np.cumsum(ends - starts))[batch_rows], batch_rows

    def read_batch(self, batch: Batch) -> dict[str, Tensor]:
        """Returns (row, ...) activations by hook point, in the order of `list_row_indices(batch.index)`."""
        prefix_length, activations = self.prefix_length if self.pool else 0, {}
        spans = None if self.positions is None else self._build_span_indices(batch, self.positions)

        def store_rows(value: Tensor, site: Site) -> None:
            raise_unless(
                site.name not in activations,
                f"Module {site.name} runs several times in a forward pass. Use a block's hook point.",
            )
            activations[site.name] = self._select_rows(value, site, batch, spans, prefix_length)

        with self.model.hooks({site.name: store_rows for site in self.sites}):
            self.model(batch.inputs, stop=self.last_layer)
        return activations

    def _build_span_indices(self, batch: Batch, positions: np.ndarray) -> list[Tensor]:
        """Returns each row's index in the batch, and its (row, token) positions and mask."""
        row_indices, batch_rows = self.list_row_indices(batch.index)
        counts = self.token_counts[row_indices, None]
        steps = np.arange(counts.max(initial=1))
        arrays = batch_rows[:, None], positions[row_indices, None] + np.minimum(steps, counts - 1), steps < counts
        return [copy_to_device(torch.from_numpy(array), self.model.device) for array in arrays]

    def _select_rows(
        self, value: Tensor, site: Site, batch: Batch, spans: Sequence[Tensor] | None, prefix_length: int
    ) -> Tensor:
        raise_unless(len(value) == len(batch), f"The output of {site.name} does not have the batch on axis 0.")
        if spans is None and (self.pool is None or value.ndim == 2):
            return value.clone()
        if site.kind in (SCORES, PATTERN):
            raise_unless(self.pool is None, f"`pool` does not apply to {site.name}, which has two token axes.")
            value = value.transpose(1, 2)
        if batch.real is not None:
            raise_unless(
                value.ndim > 2 and value.shape[1] == batch.real.shape[1],
                f"The output of {site.name} has shape {tuple(value.shape)}, which has no row for each token.",
            )
        if spans is not None:
            batch_rows, positions, mask = (tensor.to(value.device) for tensor in spans)
            return pool_tokens(value[batch_rows, positions], mask, self.pool or "first")
        assert self.pool
        skips_special = self.pool in ("mean", "max")
        if batch.real is not None and batch.special is not None:
            content = batch.real & ~batch.special
            mask = content.where(content.any(1, keepdim=True), batch.real) if skips_special else batch.real
            return pool_tokens(value, mask.to(value.device), self.pool)
        if value.ndim == 4 and site.kind not in (*ATTENTION_SITES, RESULT):
            value = flatten_feature_map(value, next(iter(batch.inputs.values())).shape[-2:])
        elif skips_special and site.layer is not None:
            value = value[:, prefix_length:]
        return pool_tokens(value, value.new_ones(value.shape[:2], dtype=torch.bool), self.pool)
