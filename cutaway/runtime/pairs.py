"""Reading paired data in the form that a given model takes, with its answers as indices into the model's output."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from cutaway.data.answers import AnswerEncoder, resolve_class_index
from cutaway.data.batching import InputDataset
from cutaway.data.pair_sources import PairSource, open_pair_source
from cutaway.data.pairs import PairDataset
from cutaway.data.texts import TextDataset
from cutaway.errors import CutawayError, UnsupportedModelError, raise_unless
from cutaway.models.model import Model
from cutaway.runtime.config import DataConfig
from cutaway.runtime.context import RunContext
from cutaway.runtime.inputs import read_inputs
from cutaway.tasks.base import Example
from cutaway.tasks.paired import QUERY_POSITION, PromptConstraints

PAIR_OPTIONS = ("count", "batch_size", "seed", "split", "token_labels")  # the data options that apply to pairs
READOUT_FILE = "readout.safetensors"  # the classifier head beside a model that `lego` saved


def load_pairs(context: RunContext, model: Model, source: Any, *, requires_corrupted: bool = True) -> PairDataset:
    """Like `RunContext.load_data`, for paired data. `context.sum_batches` then yields a `PairBatch`."""
    with context.time_stage("reading"):
        pairs = read_pairs(model, source, context.data_config, requires_corrupted=requires_corrupted)
    context.runner.add_resume_dependency(lambda: (pairs.corrupted.names, pairs.answer_ids, pairs.distractor_ids))
    context.load_data(model, pairs)
    return pairs


def read_pairs(
    model: Model, source: Any, config: DataConfig | None = None, *, requires_corrupted: bool = True
) -> PairDataset:
    """Reads pairs of inputs for `model`.

    Args:
        model: A causal or masked language model, or a classifier of texts, tokens, images or tensors. Any other
            model takes a table without answers, and gets the metric "feature_projection".
        source: A paired task or its name, or a table with the columns clean, corrupted, answer and optionally
            distractor. For a language model, None means "ioi".
        config: `count`, `seed` and `split`.
        requires_corrupted: If false, a table may lack the column "corrupted".

    Raises:
        CutawayError: If `source` cannot be read or does not suit `model`. An error in a row names that row.
    """
    return PairReader(model, config or DataConfig()).read_source(source, requires_corrupted)


def load_saved_readout(model: Model) -> dict[str, Tensor] | None:
    """Returns the weight and bias of the token classifier that `lego` saved beside `model`, if there is one."""
    path = Path(model.name, READOUT_FILE)
    return load_file(path) if model.task == "features" and path.is_file() else None


@dataclass
class FixedTask:
    """A `Task` with a fixed list of examples, so that the text reader's errors carry `description`."""

    description: str
    examples: Sequence[Example]

    def generate_examples(self, count: int | None, seed: int) -> Sequence[Example]:
        return self.examples


@contextmanager
def locate_errors(rows: PairSource, row: int) -> Iterator[None]:
    """Prefixes the message of a `CutawayError` with the location of `row`."""
    try:
        yield
    except CutawayError as error:
        raise CutawayError(f"{rows.format_location(row)} {error}") from error


class PairReader:
    """Builds a `PairDataset` for one model."""

    def __init__(self, model: Model, config: DataConfig) -> None:
        self.model, self.config = model, config
        readout = load_saved_readout(model)
        self.class_count = len(readout["weight"]) if readout else model.output_shape[-1]
        self.has_token_outputs = len(model.output_shape) == 3 and model.text is not None
        self.predicts_tokens = model.task in ("causal", "masked") or model.predicts_last_position
        has_token_classes = self.has_token_outputs and (readout or model.task is None or model.labels)
        has_classes = len(model.output_shape) == 2 and model.task not in ("features", "regression")
        self.has_logits = bool(self.predicts_tokens or has_token_classes or has_classes)

    @cached_property
    def encoder(self) -> AnswerEncoder:
        return AnswerEncoder(self.model.tokenizer)

    def read_source(self, source: Any, requires_corrupted: bool) -> PairDataset:
        config = self.config
        for name in config.to_kwargs().keys() - {*PAIR_OPTIONS, "special_ids"}:
            raise CutawayError(f"`{name}` does not apply to paired data.")
        source = "ioi" if source is None and self.model.text else source
        required_columns = ["clean", *["corrupted"] * requires_corrupted, *["answer"] * self.has_logits]
        rows = open_pair_source(
            source, config.count, config.seed, config.split, self._get_constraints, required_columns
        )
        if not self.has_logits:
            if rows.answers[0] or rows.corrupted is None:
                raise self._build_missing_logits_error()
            rows.metric = "feature_projection"
        has_texts = bool(self.model.text) and isinstance(rows.clean[0], str | Example)
        if has_texts:
            rows = self._prepare_prompts(rows)
        clean = self._read_column(rows, "clean", source)
        corrupted = clean if rows.corrupted is None else self._read_column(rows, "corrupted", source)
        answer_ids, distractor_ids, positions = [], [], []
        for index, row in enumerate(clean.source_indices):
            prompt = rows.clean[row].text if has_texts else None
            with locate_errors(rows, row):
                if isinstance(clean, TextDataset) and isinstance(corrupted, TextDataset):
                    positions.append(self._find_output_position(clean, corrupted, index))
                answer_ids.append([self._encode_answer(prompt, answer) for answer in rows.answers[row]])
                distractor_ids.append([self._encode_answer(prompt, answer) for answer in rows.distractors[row]])
                raise_unless(
                    len({*answer_ids[-1], *distractor_ids[-1]}) == len(answer_ids[-1]) + len(distractor_ids[-1]),
                    f"has the same token or class twice in {[*rows.answers[row], *rows.distractors[row]]!r:.80}.",
                )
        notes = list(dict.fromkeys([*rows.notes, *clean.notes]))
        output_positions = positions if self.has_token_outputs and self.has_logits else None
        return PairDataset(
            rows.source, clean, corrupted, answer_ids, distractor_ids, output_positions, rows.metric, notes
        )

    def _build_missing_logits_error(self) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"An answer needs logits, but {self.model.name} outputs {self.model.task or 'values'} of shape "
            f"(batch, {', '.join(map(str, self.model.output_shape[1:]))}). Load it with its output head. To patch "
            "towards its features, pass a table with only the columns clean and corrupted."
        )

    def _get_constraints(self) -> PromptConstraints:
        model = self.model
        if not self.has_logits:
            raise self._build_missing_logits_error()
        raise_unless(
            self.predicts_tokens or self.has_token_outputs,
            f"The built-in paired tasks need a language model, and {model.name} is a classifier. Pass a table.",
        )
        assert model.text

        @lru_cache
        def tokenize(text: str) -> list[str]:
            return [token.strip() for token in self.encoder.decode_tokens(self.encoder.encode_text(text))]

        context_length = model.text.context_length
        max_tokens = context_length and context_length - model.tokenizer.num_special_tokens_to_add()
        return PromptConstraints(tokenize, max_tokens, classifies_tokens=not self.predicts_tokens)

    def _prepare_prompts(self, rows: PairSource) -> PairSource:
        """Returns `rows` with each prompt as an `Example` that ends where its answer starts, or has a mask there."""
        columns: list[list[Example]] = [[] for _ in range(1 if rows.corrupted is None else 2)]
        mask_suffix, trimmed_count = "", 0
        if self.model.task == "masked":
            raise_unless(self.model.tokenizer.mask_token, f"The tokenizer of {self.model.name} has no mask token.")
            mask_suffix = f" {self.model.tokenizer.mask_token}." * rows.is_task
        for row, cells in enumerate(zip(rows.clean, *filter(None, [rows.corrupted]), strict=True)):
            for cell in cells:
                raise_unless(
                    isinstance(cell, Example) or (isinstance(cell, str) and cell.strip()),
                    f"{rows.format_location(row)} has a prompt that is not a text: {cell!r:.60}",
                )
            examples = [cell if isinstance(cell, Example) else Example(cell) for cell in cells]
            is_trimmed = self.predicts_tokens and self.encoder.merges_with_trailing_space(
                examples[0].text, str(rows.answers[row][0])
            )
            trimmed_count += is_trimmed
            for column, example in zip(columns, examples, strict=True):
                text = (example.text.rstrip(" ") if is_trimmed else example.text) + mask_suffix
                masks = {**example.masks, **({"END": [len(text) - 2]} if mask_suffix and example.masks else {})}
                column.append(replace(example, text=text, masks=masks))
            if is_trimmed:
                for answers in (rows.answers, rows.distractors):
                    answers[row] = [f" {str(answer).lstrip(' ')}" for answer in answers[row]]
        if trimmed_count:
            rows.notes.append(f"Moved the space at the end of {trimmed_count:,} prompts to the start of their answers.")
        return replace(rows, clean=columns[0], corrupted=columns[1] if columns[1:] else None)

    def _read_column(self, rows: PairSource, column: str, source: Any) -> InputDataset:
        cells = getattr(rows, column)
        config = DataConfig(**self.config.to_kwargs("count", "seed", "token_labels", "special_ids"))
        if isinstance(cells[0], Example):
            return read_inputs(self.model, FixedTask(rows.source, cells), config)
        if isinstance(cells[0], list | Tensor | np.ndarray):
            inputs = [torch.as_tensor(cell) for cell in cells] if isinstance(cells, list) else cells
            return read_inputs(self.model, inputs, config)
        raise_unless(self.model.vision, f"{rows.format_location(0)} is no input of {self.model.name}: {cells[0]!r:.60}")
        table = {column: cells} if isinstance(source, list | tuple) else source
        images = read_inputs(self.model, table, replace(config, image_column=column, split=self.config.split))
        raise_unless(
            len(images) == min(len(cells), config.count or len(cells)),
            f"Every image in the column {column!r} of {rows.source} must be readable. {' '.join(images.notes[-1:])}",
        )
        return images

    def _find_output_position(self, clean: TextDataset, corrupted: TextDataset, index: int) -> int:
        """Checks that the prompts of pair `index` can be aligned, and returns the token whose output is the answer."""
        token_ids = [texts.token_rows[index][0] for texts in (clean, corrupted)]
        if len(token_ids[0]) != len(token_ids[1]):
            raise CutawayError(
                f"has {len(token_ids[0])} clean tokens, {clean.decode_tokens(index)!r:.600}, but {len(token_ids[1])} "
                f"corrupted ones, {corrupted.decode_tokens(index)!r:.600}. Reword one, so that the counts are equal."
            )
        if self.model.task == "masked":
            tokenizer = self.model.tokenizer
            first, second = (np.flatnonzero(ids == tokenizer.mask_token_id).tolist() for ids in token_ids)
            raise_unless(
                len(first) == 1 and first == second,
                f"must have one {tokenizer.mask_token}, at the same position in both prompts, but has the positions "
                f"{first} and {second}.",
            )
            return first[0]
        if self.predicts_tokens or not (self.has_token_outputs and self.has_logits):
            ends_in_special_token = clean.token_rows[index][2, -1]
            return len(token_ids[0]) - 1 - (self._appended_token_count if ends_in_special_token else 0)
        raise_unless(
            QUERY_POSITION in clean.mask_names,
            f"names no position {QUERY_POSITION!r}, at which the token classifier {self.model.name} would answer.",
        )
        return int(clean.token_rows[index][clean.mask_names.index(QUERY_POSITION) - len(clean.mask_names)].argmax())

    @cached_property
    def _appended_token_count(self) -> int:
        """The number of special tokens, such as an end-of-text token, that the tokenizer adds after a prompt."""
        try:
            added_mask = self.model.tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        except CutawayError:
            return 0
        return added_mask[::-1].index(0)

    def _encode_answer(self, prompt: str | None, answer: Any) -> int:
        if prompt is None or not self.predicts_tokens:
            return resolve_class_index(answer, None if self.predicts_tokens else self.model.labels, self.class_count)
        encode = self.encoder.encode_mask_filler if self.model.task == "masked" else self.encoder.encode_continuation
        token_id = encode(prompt, str(answer))
        raise_unless(token_id < self.class_count, f"has the answer {answer!r}, for which the model has no logit.")
        return token_id
