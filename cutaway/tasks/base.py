"""The `Task` protocol: a seeded generator of text inputs, with their targets and named token masks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from cutaway.errors import raise_unless


@dataclass(frozen=True)
class Example:
    """One input of a task.

    Attributes:
        text: The input text.
        target: The class label, for a classification task.
        masks: Character offsets into `text`, by mask name. The tokens that contain these characters are true in
            `batch.masks[name]`, for any tokenizer.
    """

    text: str
    target: str | None = field(default=None, kw_only=True)
    masks: Mapping[str, Sequence[int]] = field(default_factory=dict, kw_only=True)


@runtime_checkable
class Task(Protocol):
    """A source of examples. Pass an instance as `data`, or the name under which it is registered.

    Attributes:
        description: The task's name in reports.
    """

    description: str

    def generate_examples(self, count: int | None, seed: int) -> Sequence[Example]:
        """Generates examples.

        Args:
            count: The number of examples, or None for the task's default.
            seed: The random seed.

        Returns:
            `count` examples. A task with a fixed list may return all of it, and the caller draws a seeded sample.
        """


def find_token_positions(token_offsets: Any, character_offsets: Sequence[int]) -> list[int]:
    """Returns the position of the token that contains each character.

    Args:
        token_offsets: The tokenizer's (start, end) offsets for one text.
        character_offsets: Offsets into that text.

    Raises:
        CutawayError: If no token contains one of the characters.
    """
    starts, ends = np.asarray(token_offsets).T
    characters = np.asarray(character_offsets, dtype=np.int64)[:, None]
    contains = (starts <= characters) & (characters < ends)
    raise_unless(
        contains.any(1).all(),
        "The tokenizer drops a character that a task mask refers to, so it cannot encode the task.",
    )
    # Take the last match: SentencePiece may give a standalone word boundary the offsets of the next letter.
    return (contains * np.arange(len(starts))).argmax(1).tolist()
