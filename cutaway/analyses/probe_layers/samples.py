"""Selects the labeled samples of `probe_layers`, and gives them groups and the labels of the control task."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from cutaway.data.batching import InputDataset
from cutaway.data.tabular import SourceTable
from cutaway.errors import raise_unless
from cutaway.probes.readout import find_labeled_samples


def convert_to_table(source: Any, input_column: str) -> Any:
    """Returns a list of rows, or a tuple of texts or images and their labels, as a table. Others are unchanged."""
    if (
        isinstance(source, list)
        and source
        and all(isinstance(row, Mapping) and "input_ids" not in row for row in source)
    ):
        return pd.DataFrame(source, dtype=object)
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], list | tuple) and source[0]:
        first = source[0][0][0] if isinstance(source[0][0], list) and source[0][0] else source[0][0]
        if isinstance(first, str | os.PathLike | Image.Image):
            labels = source[1].tolist() if hasattr(source[1], "tolist") else list(source[1])
            return {input_column: list(source[0]), "label": labels}
    return source


def select_labeled_rows(rows: pd.DataFrame, source: str) -> tuple[pd.DataFrame, list[str]]:
    """Returns the rows whose label is neither blank nor a negative integer, and notes.

    Raises:
        CutawayError: If there are fewer than two classes, or most samples have a class of their own.
    """
    labeled = rows[rows.label != ""]
    raise_unless(
        len(labeled),
        f"There is no class label for each input or word in {source}. Pass a table with the column 'label', name the "
        "column with `label_column`, or put each class of images in a subdirectory.",
    )
    if labeled.label.str.fullmatch(r"-?\d{1,18}").all():
        labeled = labeled[find_labeled_samples(labeled.label.to_numpy().astype(np.int64))]
    else:
        labeled = labeled[labeled.label != "-100"]
    counts = labeled.label.value_counts()
    raise_unless(len(counts) > 1, f"A probe needs at least two classes, but {source} has {list(counts.index)}.")
    single_count = int((counts == 1).sum())
    raise_unless(
        2 * single_count < len(labeled),
        f"{single_count:,} of the {len(labeled):,} samples in {source} have a label that no other has, such as "
        f"{counts.index[-1]!r:.60}. A probe needs classes with several samples each; bin continuous values first.",
    )
    notes = []
    if len(labeled) < len(rows):
        notes.append(f"Skipped {len(rows) - len(labeled):,} of {len(rows):,} samples whose label is blank or negative.")
    if single_count:
        notes.append(f"{single_count:,} of {len(counts):,} classes have one sample, which no probe can predict.")
    return labeled.reset_index(drop=True), notes


def number_identical_inputs(data: InputDataset) -> np.ndarray:
    """Returns an index for each input, which is equal for identical inputs."""
    indices: dict[object, int] = {}
    return np.array([indices.setdefault(key, len(indices)) for key in data.source_keys])


def assign_groups(data: InputDataset, table: SourceTable | None, group_column: str | None) -> np.ndarray:
    """Returns each input's group. Inputs that are identical, or have the same value in `group_column`, share one."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    raise_unless(table or group_column is None, f"{data.source} is not a table, so `group_column` does not apply.")
    identities = number_identical_inputs(data)
    column = table.select_column(group_column, ["group"], "`group_column`") if table else None
    if table is None or column is None:
        return identities
    names = np.array(table.read_labels(column) or [""] * len(table.columns[column]))[data.source_indices]
    raise_unless(
        (names != "").all(),
        f"Row {data.source_indices[(names == '').argmax()] + 1} of {data.source} has no {column!r}.",
    )
    group_nodes = len(data) + np.unique(names, return_inverse=True)[1]
    edges = coo_array((np.ones(len(data)), (identities, group_nodes)), shape=(2 * len(data),) * 2)
    groups = connected_components(edges, directed=False)[1][identities]
    raise_unless(
        np.ptp(groups),
        f"The column {column!r} and identical inputs put all of {data.source} in one group, so none can be held out.",
    )
    return groups


def draw_control_labels(data: InputDataset, rows: pd.DataFrame, labels: np.ndarray, seed: int) -> np.ndarray:
    """Returns Hewitt and Liang's control task: each word type, or distinct input, gets one random label.

    The labels are drawn without replacement from `labels`, so for distinct inputs they are a permutation.
    """
    types = pd.factorize(rows.word)[0] if "word" in rows else number_identical_inputs(data)[rows.input]
    _, first_indices, type_indices = np.unique(types, return_index=True, return_inverse=True)
    return np.random.default_rng([seed, 1]).permutation(labels)[first_indices][type_indices]
