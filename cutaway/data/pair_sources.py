"""Reads the untokenized rows of paired data, from a built-in task or from the user's table."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from cutaway.data.sources import TABLE_SUFFIXES, require_no_split, resolve_data_path
from cutaway.data.tabular import SourceTable, is_table, open_table
from cutaway.errors import CutawayError, raise_unless
from cutaway.files import expand_user_path, get_format_suffix
from cutaway.tasks.paired import PairedExample, PairedTask, PairMetric, PromptConstraints
from cutaway.tasks.registry import PAIRED_TASKS, TASKS, load_paired_task

PAIR_COLUMNS = ("clean", "corrupted", "answer", "distractor")
EXPECTED_PAIR_DATA = (
    f"Paired data is one of {', '.join(PAIRED_TASKS)}, or a table with the columns clean, corrupted, answer and "
    "optionally distractor."
)


@dataclass
class PairSource:
    """The columns of paired data.

    Attributes:
        clean: Texts, task examples, token ids, tensors, or a table's cells of images.
        corrupted: The same, or None if the data has no such column.
        answers: Each row's correct texts, classes or token ids.
        distractors: Each row's incorrect ones; empty lists if there are none.
    """

    source: str
    clean: Sequence[Any]
    corrupted: Sequence[Any] | None
    answers: list[Sequence[Any]]
    distractors: list[Sequence[Any]]
    metric: PairMetric
    notes: list[str] = field(default_factory=list)

    @property
    def is_task(self) -> bool:
        return isinstance(self.clean[0], PairedExample)

    def format_location(self, row: int) -> str:
        return f"Row {row + 1} of {self.source}"


def resolve_paired_task(source: Any) -> PairedTask | None:
    """Returns the paired task that `source` is or names, or None."""
    if isinstance(source, str) and source in PAIRED_TASKS and not os.path.isfile(source):
        return load_paired_task(source)
    return source if isinstance(source, PairedTask) else None


def open_pair_source(
    source: Any,
    count: int | None,
    seed: int,
    split: str | None,
    get_constraints: Callable[[], PromptConstraints],
    required_columns: Collection[str],
) -> PairSource:
    """Reads the rows of `source`. `count`, `seed` and `get_constraints` are used only to generate a task's pairs.

    Raises:
        CutawayError: If `source` is neither a paired task nor a table, lacks a column, or has a blank cell.
    """
    if task := resolve_paired_task(source):
        require_no_split(task.description, split)
        pairs = task.generate_examples(count, seed, get_constraints())
        answers, distractors = [pair.answers for pair in pairs], [pair.distractors for pair in pairs]
        return PairSource(
            task.description, pairs, [pair.corrupted for pair in pairs], answers, distractors, task.metric
        )
    table, columns = open_pair_table(source, split), {}
    for name in PAIR_COLUMNS:
        if column := table.select_column(None, [name], name):
            columns[name] = table.read_column(column)
        elif name in required_columns:
            raise CutawayError(
                f"{table.source} has no column {name!r}, only {table.column_choices}. {EXPECTED_PAIR_DATA}"
            )
    if all(map(is_blank_cell, columns.get("distractor", ()))):
        columns.pop("distractor", None)
    row_count = len(columns["clean"])
    pair_source = PairSource(
        table.source,
        columns["clean"],
        columns.get("corrupted"),
        [list_answers(cell) for cell in columns.get("answer", [[]] * row_count)],
        [list_answers(cell) for cell in columns.get("distractor", [[]] * row_count)],
        "logit_difference" if "distractor" in columns else "log_probability",
        table.notes,
    )
    for name, cells in columns.items():
        raise_unless(len(cells) == row_count, f"{table.source} has {row_count} clean inputs, but {len(cells)} {name}.")
        for row, cell in enumerate(cells):
            raise_unless(
                not is_blank_cell(cell), f"{pair_source.format_location(row)} is blank in the column {name!r}."
            )
    return pair_source


def is_paired_source(source: Any, split: str | None) -> bool:
    """Returns whether `source` is a task that exists only in pairs, or a local table with the columns of pairs."""
    if resolve_paired_task(source):
        return not isinstance(source, str) or TASKS[source] == PAIRED_TASKS[source]
    if isinstance(source, str | os.PathLike) and not expand_user_path(source).is_file():
        return False
    try:
        table = open_pair_table(source, split)
    except CutawayError:
        return False
    return all(table.select_column(None, [name], name) for name in PAIR_COLUMNS[:2])


def open_pair_table(source: Any, split: str | None) -> SourceTable:
    """Opens a table, a list of rows as mappings, or a mapping of stacked tensors."""
    if isinstance(source, list | tuple) and source and all(isinstance(row, Mapping) for row in source):
        source = {name: [row.get(name) for row in source] for name in {name: None for row in source for name in row}}
    if isinstance(source, Mapping) and isinstance(source.get("clean"), Tensor | np.ndarray):
        require_no_split("the tensors given", split)
        raise_unless(len(source["clean"]), "There are no rows in the tensors given.")
        return SourceTable("the tensors given", source)
    path = resolve_data_path(source) if isinstance(source, str | os.PathLike) and source != "prose" else None
    is_readable = is_table(source) or (isinstance(source, str) and source != "prose")
    if path:
        is_readable = path.is_dir() or get_format_suffix(path) in (*TABLE_SUFFIXES, ".txt")
    raise_unless(is_readable, f"Cannot read pairs from {source!r:.80}. {EXPECTED_PAIR_DATA}")
    try:
        return open_table(source, split, PAIR_COLUMNS[:3])
    except CutawayError as error:  # the reader's hint names options that paired data does not have
        raise CutawayError(re.sub(r"Name the column with `.*", EXPECTED_PAIR_DATA, str(error))) from error


def is_blank_cell(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str | list) and not cell)


def list_answers(cell: Any) -> list[Any]:
    """Returns the answers in a cell, which holds one or a list of them."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    answers = cell if isinstance(cell, list | tuple) else [cell]
    # A missing value elsewhere in a column of integers turns them into floats.
    return [int(answer) if isinstance(answer, float) and answer.is_integer() else answer for answer in answers]
