"""Reads the inputs of `attribute_logits`: paired data, or plain texts and images with their labels or predictions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cutaway.analyses.attribute_logits.decomposition import select_positions
from cutaway.analyses.attribute_logits.logits import iter_logit_chunks
from cutaway.data.batching import Batch
from cutaway.data.labels import NO_TARGET, map_labels_to_logit_indices
from cutaway.data.pair_sources import PAIR_COLUMNS, resolve_paired_task
from cutaway.data.pairs import PairBatch, PairDataset
from cutaway.data.texts import TextDataset
from cutaway.errors import raise_unless
from cutaway.evaluation.answers import AnswerScorer
from cutaway.models.model import Model
from cutaway.runtime.activation_rows import open_source_table
from cutaway.runtime.context import RunContext
from cutaway.runtime.pairs import PairReader, load_pairs


def is_paired_source(context: RunContext, model: Model, source: Any) -> bool:
    """Returns whether `source` is a paired task, or has any column of paired data. For text, None means IOI."""
    if source is None:
        return model.text is not None
    if resolve_paired_task(source):
        return True
    keys = source[0] if isinstance(source, list | tuple) and source else source
    if isinstance(keys, Mapping) and not keys.keys().isdisjoint(PAIR_COLUMNS):
        return True
    table = open_source_table(model, source, context.data_config, PAIR_COLUMNS)
    return bool(table and table.select_column(None, PAIR_COLUMNS, ""))


def load_prompts(context: RunContext, model: Model, scorer: AnswerScorer, source: Any) -> PairDataset:
    """Reads `source`. Without a column of answers, the answer is a classifier's label, or else the top prediction.

    Raises:
        CutawayError: If `source` cannot be read, or the model outputs no logits.
    """
    if is_paired_source(context, model, source):
        return load_pairs(context, model, source, requires_corrupted=False)
    has_token_outputs = PairReader(model, context.data_config).has_token_outputs
    data = context.load_data(model, source)
    positions = None
    if has_token_outputs:
        assert isinstance(data, TextDataset)
        positions = [find_output_position(model, data, index) for index in range(len(data))]
    answers, notes = [NO_TARGET] * len(data), list[str]()
    if data.labels and model.task == "classifier":
        class_count = model.output_shape[-1]
        answers, notes = map_labels_to_logit_indices(
            data.labels, model.labels, class_count, data.all_labels, data.class_names
        )
        notes = notes if NO_TARGET not in answers else []  # the others are about accuracy
    elif data.targets is not None and data.targets.ndim == 1 and model.task == "classifier":
        answers = data.targets.long().clamp(min=NO_TARGET).tolist()
        raise_unless(
            max(answers) < model.output_shape[-1],
            f"`data` has the class {max(answers)}, for which {model.name} has no logit.",
        )
    answer_ids = [[max(answer, 0)] for answer in answers]
    prompts = PairDataset(data.source, data, data, answer_ids, [[]] * len(data), positions, "log_probability", notes)
    context.note_lists.append(notes)
    if not (unlabeled := [index for index, answer in enumerate(answers) if answer == NO_TARGET]):
        return prompts

    def predict_answers(batch: Batch) -> dict[str, list[Any]]:
        assert isinstance(batch, PairBatch)
        with scorer.defer_unembedding():
            output = model(batch.inputs)
        if batch.output_positions is not None:
            output = select_positions(output, batch.output_positions)
        classes = [logits.argmax(1) for logits in iter_logit_chunks([output], scorer.weight, scorer.bias)]
        return {"indices": list(batch.index), "classes": classes}

    predictions = context.sum_batches(prompts, predict_answers, "predictions", input_indices=unlabeled)
    for index, answer in zip(predictions["indices"], torch.cat(predictions["classes"]).tolist(), strict=True):
        answer_ids[index] = [answer]
    notes.append(
        f"Used the model's top prediction for {len(unlabeled):,} of {len(data):,} inputs, which have no answer."
    )
    return replace(prompts, answer_ids=answer_ids)


def find_output_position(model: Model, data: TextDataset, index: int) -> int:
    """Returns the position of a masked model's mask, and otherwise that of the last token."""
    if model.task != "masked":
        return data.get_token_count(index) - 1
    positions = np.flatnonzero(data.token_rows[index][0] == model.tokenizer.mask_token_id)
    raise_unless(
        len(positions) == 1,
        f"Input {data.source_indices[index] + 1} of {data.source} must have one "
        f"{model.tokenizer.mask_token}, but has {len(positions)}.",
    )
    return int(positions[0])
