"""The options that analyses share, as frozen dataclasses. Each field is declared once, with its help text.

The module also has the validators that several analyses apply to their options.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from cutaway.errors import raise_unless
from cutaway.formatting import quote_parameter
from cutaway.models.outputs import OutputTask

OUTPUT_OPTIONS = ("out", "overwrite")
TOKEN_ID_OPTIONS = ("special_ids", "token_labels")
TEXT_OPTIONS = ("text_column", "pair_column", "max_length", *TOKEN_ID_OPTIONS)
COLUMN_OPTIONS = ("text_column", "pair_column", "image_column", "label_column")


@dataclass(frozen=True, kw_only=True)
class Config:
    """A group of options. Each field is `Annotated[type, help]`, and becomes a keyword argument and a CLI option."""

    @classmethod
    def get_field_names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in fields(cls))

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Builds the config from the entries of `options` that are its fields. None selects a field's default."""
        return cls(**{name: options[name] for name in cls.get_field_names() if options.get(name) is not None})

    def to_kwargs(self, *names: str) -> dict[str, Any]:
        """Returns the fields `names` (by default all) that are not None."""
        return {name: value for name in names or self.get_field_names() if (value := getattr(self, name)) is not None}


@dataclass(frozen=True, kw_only=True)
class RunConfig(Config):
    """Where an analysis runs, and where its result is saved."""

    out: Annotated[str | Path | None, "Output directory for the report, the tables and run.json."] = None
    overwrite: Annotated[bool, "Replace a run of a different request in `out`."] = False
    device: Annotated[str | None, "cpu, cuda, cuda:1, or auto to shard a model over GPUs. CUDA if available."] = None


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Config):
    """How a model is loaded. These are arguments of `cutaway.load`."""

    dtype: Annotated[Literal["float32", "bfloat16", "float16"] | None, "Compute precision; float32 by default."] = None
    revision: Annotated[str | None, "Branch, tag or commit of a hub model."] = None
    architecture: Annotated[
        str | object | None, "For a bare state dict: its model's hub name or directory, a module, or file.py:function."
    ] = None
    tokenizer: Annotated[
        str | object | None, "Hub name or directory of the tokenizer, or file.py:function, if the model has none."
    ] = None
    transform: Annotated[
        str | object | None, "Hub name or directory of the image processor, or imagenet, if the model has none."
    ] = None
    image_size: Annotated[Sequence[int] | int | None, "Pixels, as SIDE or HEIGHT,WIDTH; the model's by default."] = None
    blocks: Annotated[Sequence[str] | None, "Module paths of the blocks or of their list, if tracing fails."] = None
    example: Annotated[object | None, "A small input to trace a plain module on; by default one from `data`."] = None
    task: Annotated[OutputTask | None, "What the output means, if the model does not show it."] = None


@dataclass(frozen=True, kw_only=True)
class DataConfig(Config):
    """How data is read, sampled and batched."""

    count: Annotated[int | None, "Use a seeded random sample of this many inputs; all by default."] = None
    batch_size: Annotated[int | None, "Inputs per batch; tuned for the device by default."] = None
    seed: Annotated[int, "Random seed; 0 by default."] = 0
    split: Annotated[str | None, "Dataset split; by default the first available of test, validation and train."] = None
    label_column: Annotated[str | None, "Column of labels."] = None
    image_column: Annotated[str | None, "Column of images."] = None
    text_column: Annotated[str | None, "Column of texts or of chat messages."] = None
    pair_column: Annotated[str | None, "Column of second sentences, for sentence pairs."] = None
    max_length: Annotated[int | None, "Truncate texts to this many tokens, or split them into windows this long."] = (
        None
    )
    special_ids: Annotated[Sequence[int] | None, "For token ids as `data`: the ids of special tokens."] = None
    token_labels: Annotated[object | None, "For token ids as `data`: a function or a list from id to text."] = None

    def __post_init__(self) -> None:
        raise_unless(self.seed >= 0, f"`seed` cannot be negative, got {self.seed}.")


MODEL_AND_DATA_OPTIONS = (*ModelConfig.get_field_names(), *DataConfig.get_field_names())


def check_positive(**options: float) -> None:
    """Raises CutawayError, naming the option, unless every value is positive and finite."""
    for name, value in options.items():
        raise_unless(0 < value < math.inf, f"{quote_parameter(name)} must be positive and finite, got {value}.")


def validate_seeds(seeds: Sequence[int]) -> list[int]:
    """Returns `seeds` without duplicates. Raises CutawayError if it is empty or has a negative value."""
    raise_unless(len(seeds) and min(seeds) >= 0, f"`seeds` must be one or more non-negative integers, got {seeds}.")
    return list(dict.fromkeys(map(int, seeds)))
