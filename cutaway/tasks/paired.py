"""The `PairedTask` protocol: a seeded generator of clean and corrupted prompts, with their answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from string import Formatter
from typing import Literal

from cutaway.errors import raise_unless
from cutaway.tasks.base import Example

PairMetric = Literal["logit_difference", "log_probability", "probability_difference", "feature_projection"]
DEFAULT_PAIR_COUNT, MAX_PAIR_COUNT = 32, 10**6
QUERY_POSITION = "query"  # the named position at which a token classifier answers


@dataclass(frozen=True)
class PairedExample(Example):
    """A clean prompt (`text`) and its corrupted counterpart. Each of `masks` names one position of the clean prompt.

    Attributes:
        corrupted: A prompt of equally many tokens, on which the answer differs.
        answers: The correct continuations of the clean prompt, each one token; or the correct class.
        distractors: The continuations or classes that `answers` are compared with.
    """

    corrupted: str = field(kw_only=True)
    answers: Sequence[str] = field(kw_only=True)
    distractors: Sequence[str] = field(default=(), kw_only=True)


@dataclass(frozen=True)
class PromptConstraints:
    """What a task must know about a model to write prompts for it.

    Attributes:
        tokenize: Returns the tokens of a text, without special tokens and surrounding whitespace.
        max_tokens: The number of tokens that a prompt may have, if it is limited.
        classifies_tokens: The model outputs a class for each token, and does not continue a text.
    """

    tokenize: Callable[[str], list[str]] = str.split
    max_tokens: int | None = None
    classifies_tokens: bool = False

    def select_single_tokens(self, words: Sequence[str], min_count: int, description: str) -> list[str]:
        """Returns the `words` that are one token after a space. Raises CutawayError if fewer than `min_count` are."""
        selected = [word for word in words if len(self.tokenize(f"a {word}")) == len(self.tokenize("a")) + 1]
        raise_unless(
            len(selected) >= min_count,
            f"The task needs {min_count} {description} that are one token each, but the tokenizer has "
            f"{len(selected)} of its {len(words)}. Pass a table of pairs as `data`.",
        )
        return selected


class PairedTask(ABC):
    """A source of prompt pairs. As a `Task`, it yields the clean prompts.

    Attributes:
        description: The task's name in reports.
        metric: How the answers are compared with the distractors.
    """

    description: str
    metric: PairMetric = "logit_difference"

    @abstractmethod
    def generate_pairs(self, count: int, seed: int, constraints: PromptConstraints) -> Sequence[PairedExample]:
        """Returns `count` pairs that satisfy `constraints`."""

    def generate_examples(
        self, count: int | None, seed: int, constraints: PromptConstraints | None = None
    ) -> Sequence[PairedExample]:
        count = DEFAULT_PAIR_COUNT if count is None else count
        raise_unless(0 < count <= MAX_PAIR_COUNT, f"`count` must be between 1 and {MAX_PAIR_COUNT:,}, got {count:,}.")
        return self.generate_pairs(count, seed, constraints or PromptConstraints())


def fill_template(template: str, **values: str) -> tuple[str, dict[str, int]]:
    """Returns `template.format(**values)`, and the character offset at which each field's value starts."""
    text, offsets = "", {}
    for literal, name, _, _ in Formatter().parse(template):
        text += literal
        if name:
            offsets[name] = len(text)
            text += values[name]
    return text, offsets
