"""The inputs of `transplant`: those that select and measure the donor's heads, and the held-out ones."""

from typing import Any

import numpy as np
import torch

from cutaway.data.batching import sample_indices
from cutaway.data.samples import load_array_file, read_samples
from cutaway.data.text_sources import open_text_source
from cutaway.data.texts import TextDataset, get_special_token_ids
from cutaway.errors import raise_unless
from cutaway.interventions.graft import get_special_token_affixes
from cutaway.models.model import Model
from cutaway.runtime.config import DataConfig
from cutaway.runtime.inputs import find_tokenizer, read_inputs, tokenize_for_model
from cutaway.tasks.lego import LegoSentence, sample_sentences

CALIBRATION_SPLIT, EVALUATION_SPLIT, SELECTION_SPLIT = range(3)
SENTENCE_COUNTS = {CALIBRATION_SPLIT: 48, EVALUATION_SPLIT: 32, SELECTION_SPLIT: 24}
LONG_TEXT_COUNTS = {CALIBRATION_SPLIT: 8, EVALUATION_SPLIT: 2}
MAX_LEGO_VARIABLES, MIN_CONTEXT, REPEATED_ROW_COUNT, REPEATED_ROW_LENGTH = 12, 8, 16, 64
MAX_REGRESSION_CONTEXT = 132  # tokens in a sentence of 26 variables; more positions degrade the fit for unseen tokens
MAX_CODE_CONTEXT = 1024  # a default only: evaluation is quadratic in it
REPEATED_TOKENS, TABLE_OPTIONS = "repeated tokens", ("text_column", "pair_column", "split")


def get_context_limit(model: Model) -> int:
    return (model.text and model.text.context_length) or 4096


def get_affixes(model: Model) -> tuple[list[int], list[int]]:
    return get_special_token_affixes(tokenizer) if (tokenizer := find_tokenizer(model)) else ([], [])


class DataSplits:
    """Disjoint calibration, selection and evaluation inputs.

    They are LEGO sentences and prose if both models read text, and otherwise token ids: the user's, or repeated random
    ones. A circuit is selected and evaluated on repeated random tokens in place of LEGO.
    """

    def __init__(
        self,
        data: Any,
        donor: Model,
        recipient: Model,
        config: DataConfig,
        *,
        has_codes: bool,
        is_circuit: bool = False,
    ) -> None:
        self.config, self.donor, self.recipient, self.variable_count = config, donor, recipient, MAX_LEGO_VARIABLES
        samples = read_samples(load_array_file(data), config.count, config.seed)
        self.reads_text = not samples and (data is not None or all(map(find_tokenizer, (donor, recipient))))
        self.uses_lego = self.reads_text and not is_circuit
        self.uses_repeats = is_circuit or not (self.reads_text or samples)
        self.context_length = self._choose_context_length(has_codes)
        while (
            self.uses_lego
            and self.variable_count > 2
            and (
                self.measure_max_sentence_length(recipient) > self.context_length
                or self.measure_max_sentence_length(donor) > get_context_limit(donor)
            )
        ):
            self.variable_count -= 1
        items: list[Any] = []
        self.source, self.notes = "repeated random tokens", []
        if samples:
            self.source, rows = "the token ids given", list(samples.main_input)
            rows = list(rows[0].split(self.context_length)) if len(rows) == 1 else rows
            items = list(dict.fromkeys(tuple(row[row >= 0].tolist()) for row in rows))
        elif self.reads_text:
            source = open_text_source(
                "prose" if data is None else data, config.count, config.seed, **config.to_kwargs(*TABLE_OPTIONS)
            )
            items = list(
                dict.fromkeys(map(source.get_text, sample_indices(len(source.items), config.count, config.seed)))
            )
            self.source, self.notes = "LEGO and " * self.uses_lego + source.source, source.notes
        raise_unless(
            len(items) >= 2 or not (samples or self.reads_text),
            f"`data` needs at least two distinct inputs, as half are held out for evaluation, got {len(items)}.",
        )
        items = [item if isinstance(item, str) else torch.tensor(item) for item in items]
        self.items = {CALIBRATION_SPLIT: items[::2], EVALUATION_SPLIT: items[1::2]}

    def _choose_context_length(self, has_codes: bool) -> int:
        """Returns `max_length` or its default. Without codes, each position uses up a dimension of the stream."""
        limit, default_length = get_context_limit(self.recipient), MAX_CODE_CONTEXT
        if not has_codes:  # the donor reads the recipient's inputs, with its own special tokens
            donor_count, recipient_count = (sum(map(len, get_affixes(model))) for model in (self.donor, self.recipient))
            limit = min(limit, get_context_limit(self.donor) - max(donor_count - recipient_count, 0))
            default_length = max(
                self.measure_max_sentence_length(self.recipient) if self.uses_lego else MIN_CONTEXT,
                min(self.recipient.blocks[0].input_shape[-1] // 4, MAX_REGRESSION_CONTEXT),
            )
        length = min(default_length, limit) if self.config.max_length is None else self.config.max_length
        raise_unless(
            MIN_CONTEXT <= length <= limit,
            f"`max_length` must be between {MIN_CONTEXT} and the models' context of {limit}, got {length}.",
        )
        return length

    def get_max_length(self, model: Model) -> int:
        return min(self.context_length, get_context_limit(model))

    def sample_sentences(self, split: int) -> list[LegoSentence]:
        # Three-element seeds are internal, so no sample that a user draws repeats these sentences.
        return sample_sentences(
            SENTENCE_COUNTS[split], variables=self.variable_count, seed=(self.config.seed, split, 1)
        )

    def measure_max_sentence_length(self, model: Model) -> int:
        """Returns the token count of the longest evaluation sentence."""
        texts = [sentence.text for sentence in self.sample_sentences(EVALUATION_SPLIT)]
        return max(map(len, model.tokenizer(texts, verbose=False)["input_ids"]))

    def sample_repeated_tokens(self, model: Model, split: int) -> list[torch.Tensor]:
        """Returns rows of distinct random tokens followed by the same tokens again, inside the special tokens."""
        (prefix, suffix), tokenizer = get_affixes(model), find_tokenizer(model)
        sizes = [
            item.text.vocabulary_size
            for item in ([model] if self.reads_text else [self.donor, self.recipient])
            if item.text
        ]
        sizes += [len(tokenizer)] if hasattr(tokenizer, "__len__") else []
        token_ids = np.setdiff1d(np.arange(min(sizes)), get_special_token_ids(tokenizer) if tokenizer else [])
        length = min(self.get_max_length(model) - len(prefix + suffix), REPEATED_ROW_LENGTH, 2 * len(token_ids)) // 2
        rng = np.random.default_rng((self.config.seed, split, 2))
        halves = (rng.choice(token_ids, length, replace=False).tolist() for _ in range(REPEATED_ROW_COUNT))
        return [torch.tensor(prefix + 2 * half + suffix) for half in halves]

    def load_items(self, model: Model, items: list[Any]) -> TextDataset:
        """Returns texts or token ids as inputs of at most `context_length` tokens."""
        options = {} if isinstance(items[0], str) else self.config.to_kwargs("special_ids", "token_labels")
        texts = read_inputs(model, items, DataConfig(max_length=self.get_max_length(model), **options), windows=True)
        assert isinstance(texts, TextDataset)
        return texts

    def concatenate_texts(self, model: Model, segments: list[str], split: int) -> TextDataset:
        """Returns shuffles of `segments` that fill the whole context. A segment repeats only once all are used."""
        rng, length = np.random.default_rng((self.config.seed, split)), self.get_max_length(model)
        texts = []
        for _ in range(LONG_TEXT_COUNTS[split]):
            words: list[str] = []
            while len(words) < length:  # a word is at least one token
                words += " ".join(segments[index] for index in rng.permutation(len(segments))[:length]).split(" ")
            texts.append(" ".join(words[:length]))
        dataset = read_inputs(model, texts, DataConfig(max_length=length))
        assert isinstance(dataset, TextDataset)
        return dataset

    def load_selection_data(self) -> TextDataset:
        """Returns the donor's inputs on which its heads are ranked, and their profiles measured."""
        if self.uses_lego:
            return tokenize_for_model(self.donor, self.sample_sentences(SELECTION_SPLIT))
        rows = (
            self.sample_repeated_tokens(self.donor, SELECTION_SPLIT)
            if self.uses_repeats
            else self.items[CALIBRATION_SPLIT]
        )
        return self.load_items(self.donor, rows)

    def load_calibration_data(self, model: Model) -> TextDataset:
        """Returns the inputs of a regression or of 'mimic'. A few of them cover the whole context."""
        if not self.reads_text:
            return self.load_items(
                model, self.items[CALIBRATION_SPLIT] or self.sample_repeated_tokens(model, CALIBRATION_SPLIT)
            )
        segments = [
            *(sentence.text for sentence in self.sample_sentences(CALIBRATION_SPLIT)),
            *self.items[CALIBRATION_SPLIT],
        ]
        texts = self.load_items(model, segments)
        if self.context_length > texts.get_token_count(0):
            long_texts = self.concatenate_texts(model, segments, CALIBRATION_SPLIT)
            texts.token_rows, texts.names = texts.token_rows + long_texts.token_rows, texts.names + long_texts.names
            texts.allows_padding = model.is_padding_invariant
        return texts

    def load_evaluation_data(self, model: Model) -> dict[str, TextDataset]:
        """Returns the held-out datasets by name. The first is the kind of data on which the heads were selected."""
        datasets, items = {}, self.items[EVALUATION_SPLIT]
        if self.uses_lego:
            datasets["LEGO"] = tokenize_for_model(model, self.sample_sentences(EVALUATION_SPLIT))
        if self.uses_repeats:
            datasets[REPEATED_TOKENS] = self.load_items(model, self.sample_repeated_tokens(model, EVALUATION_SPLIT))
        if items:
            datasets["prose" if self.reads_text else "token ids"] = self.load_items(model, items)
        if self.reads_text:
            prose = self.load_items(self.recipient, items)
            if max(map(prose.get_token_count, range(len(prose)))) < 0.9 * self.context_length:
                datasets["long prose"] = self.concatenate_texts(model, items, EVALUATION_SPLIT)
        return datasets
