"""Selects the outputs of a model that are scored on a dataset, and builds their targets."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from cutaway.data.batching import Batch, InputDataset
from cutaway.data.labels import NO_TARGET, map_labels_to_logit_indices, parse_label_sets, parse_values
from cutaway.data.texts import TextDataset
from cutaway.errors import CutawayError, raise_unless
from cutaway.formatting import format_count
from cutaway.models.model import Model
from cutaway.runtime.context import RunContext
from cutaway.runtime.runner import Value

PredictionMode = Literal["all", "last", "next"]
DENSE_TASKS = ("multi_label", "regression")  # each element of the output has its own target
MASKED_FRACTION = 0.15


@dataclass(frozen=True, kw_only=True)
class LabeledBatch(Batch):
    """A batch with `scored` and `targets` of shape (batch,), or (batch, token) if each token has an output."""

    scored: Tensor  # boolean mask of the outputs to score
    targets: (
        Tensor  # the correct class or token, or NO_TARGET (-1); for labels or values, floats like the output, or NaN
    )
    scored_indices: Tensor  # flat indices of `scored`; indexing by the mask would force a GPU synchronization

    @property
    def has_target(self) -> Tensor:
        """The mask of the outputs that have a target, of the shape of `scored`."""
        if not self.targets.is_floating_point():
            return self.targets >= 0
        return ~self.targets.isnan().reshape(*self.scored.shape, -1).any(-1)

    def select_scored(self, values: Tensor, batch_axis: int = 0) -> Tensor:
        """Returns `values[scored]`, for `values` whose batch axis is `batch_axis`."""
        flat_values = values.flatten(batch_axis, batch_axis + self.scored.ndim - 1)
        return flat_values.index_select(batch_axis, self.scored_indices.to(values.device))

    @cached_property
    def unpadded_chunks(self) -> list[tuple[slice, "LabeledBatch"]]:
        """Each group of consecutive rows of equal length, as its slice and a batch without padding."""
        if self.real is None:
            return [(slice(None), self)]
        chunks, start = [], 0
        for length, group in groupby(self.real.sum(1).tolist()):
            rows = range(start, start := start + len(list(group)))
            chunk = self.select_rows(rows, length)
            chunks.append(
                (slice(rows.start, rows.stop), replace(chunk, scored_indices=chunk.scored.flatten().nonzero()[:, 0]))
            )
        return chunks


class TargetBuilder:
    """Builds targets: next tokens, masked tokens, class labels or the user's tensors. A feature extractor has none.

    Args:
        context: Its seed selects the tokens that are masked for a masked language model.
        model: Its task determines the kind of target.
        data: The inputs, with their labels if any.
        predict: For language models: score "all" tokens, each text's "last" token, or the "next" one after its end.

    Raises:
        CutawayError: If `predict` or the targets do not suit `model`, or if no input has a position to score.
    """

    def __init__(self, context: RunContext, model: Model, data: InputDataset, predict: PredictionMode = "all") -> None:
        self.context, self.model, self.data = context, model, data
        self.prediction_mode, self.seed = predict, context.seed
        self.task: str = model.task or "unknown"
        self.notes: list[str] = []
        self.dataset_targets = self._build_dataset_targets()
        if predict == "next" and model.predicts_last_position:
            self.prediction_mode = predict = "all"  # the one output is already the prediction of the next token
        valid_modes = {"causal": ("all", "last", "next"), "masked": ("all", "last")}.get(self.task, ("all",))
        raise_unless(
            predict in valid_modes,
            f"For {model.name} on this data, `predict` can only be {' or '.join(valid_modes)}, got {predict!r}.",
        )
        self.mask_token_id = self._get_mask_token_id() if self.task == "masked" else NO_TARGET
        self.premasked_sources = self._find_premasked_sources() if self.task == "masked" else set()
        if predict != "all" and isinstance(data, TextDataset) and data.last_windows:
            self.notes.append("A text that was split into windows is scored only in a window of its last tokens.")
            self.data = data = data.select_last_windows()
            self.dataset_targets = self._build_dataset_targets()
        has_token_targets = self.task in ("causal", "masked") and predict != "next"
        has_token_targets = has_token_targets and not self.premasked_sources.issuperset(data.source_indices)
        targets = self.dataset_targets
        is_given = ~targets.isnan() if targets.is_floating_point() else targets >= 0
        self.has_targets = has_token_targets or bool(is_given.any())
        if self.task == "classifier" and model.task_evidence and not self.has_targets:
            self.notes.append(
                f"The output is read as class logits because of the name {model.task_evidence!r}. If not, pass `task`."
            )
        raise_unless(
            any(self.add_targets_to_batch(data.load_batch([index])).scored.any() for index in range(len(data))),
            f"No text's last window in {data.source} contains its mask token. Use `predict='all'`."
            if self.premasked_sources
            else f"The inputs in {data.source} are too short: none has a position to predict.",
        )

    def _get_mask_token_id(self) -> int:
        model, mask_token_id = self.model, None
        assert model.text
        with suppress(CutawayError):
            mask_token_id = model.tokenizer.mask_token_id
        hint = "Pass a `tokenizer` that has one, or targets as `data=(ids, targets)`."
        if mask_token_id is None:
            raise CutawayError(f"{model.name} attends in both directions, but has no mask token to predict. {hint}")
        raise_unless(
            0 <= mask_token_id < model.text.vocabulary_size,
            f"The mask token has id {mask_token_id}, but {model.name} has {model.text.vocabulary_size} tokens. {hint}",
        )
        return mask_token_id

    def _find_premasked_sources(self) -> set[int]:
        """Returns the source indices of the texts that already contain a mask token."""
        data, source_indices = self.data, set()
        for batch in map(data.load_batch, data.make_batch_indices()):
            row_has_mask = self._find_mask_tokens(batch).any(1).tolist()
            source_indices |= {
                data.source_indices[index]
                for index, has_mask in zip(batch.index, row_has_mask, strict=True)
                if has_mask
            }
        if source_indices:
            self.notes.append(
                f"The mask token is already in {len(source_indices):,} of {len(set(data.source_indices)):,} texts. "
                "Those are scored only at their mask tokens, which have no target, so they have no accuracy or loss."
            )
        return source_indices

    def _find_mask_tokens(self, batch: Batch) -> Tensor:
        assert batch.real is not None
        return (batch.inputs["input_ids"] == self.mask_token_id) & batch.real

    def _build_dataset_targets(self) -> Tensor:
        """Returns the targets from the dataset's labels or target tensor, or `NO_TARGET` for each input."""
        model, data, shape = self.model, self.data, self.model.output_shape[1:]
        has_token_outputs = bool(model.text) and len(shape) == 2
        targets = data.token_targets if has_token_outputs and data.token_targets is not None else data.targets
        if targets is None and data.token_targets is not None:
            raise CutawayError(f"`data` has a target for each token, but the output has shape (batch, {shape[0]}).")
        if targets is not None and (targets.is_floating_point() or self.task in DENSE_TASKS):
            return self._build_dense_targets(targets, has_token_outputs)
        if targets is not None:
            return self._build_class_targets(targets.long())
        if data.labels and len(shape) < 2 and self.task in DENSE_TASKS:
            parse = parse_label_sets if self.task == "multi_label" else parse_values
            targets, self.notes = parse(data, model.labels, shape[0] if shape else 1)
            return targets
        if data.labels and len(shape) == 1 and self.task in ("classifier", "unknown"):
            self.task = "classifier"
            classes, self.notes = map_labels_to_logit_indices(
                data.labels, model.labels, shape[0], data.all_labels, data.class_names
            )
            return torch.tensor(classes)
        return torch.full((len(data),), NO_TARGET)

    def _build_class_targets(self, targets: Tensor) -> Tensor:
        """Validates class indices: one per input or per token. A causal model's one is that of its last token."""
        shape = self.model.output_shape[1:]
        if targets.shape[1:] == (1,) and len(shape) == 1:
            targets = targets[:, 0]
        # Other tensors may differ in length from the example, so only token ids can be checked here.
        is_aligned = targets.ndim == 1 or not isinstance(self.data, TextDataset) or self.data.token_targets is not None
        if self.task in ("causal", "masked") and targets.ndim == 2:
            raise_unless(
                not ((targets[:, 0] == 1).all() and (targets.diff() <= 0).all()),
                "The targets in `data` look like an attention mask. Pass a dict of input_ids and attention_mask.",
            )
        if len(shape) == 2 and targets.ndim == 1 and isinstance(self.data, TextDataset) and self.model.is_causal:
            lengths = torch.tensor([row.shape[1] for row in self.data.token_rows])
            targets = targets[:, None].where(torch.arange(int(lengths.max())) == lengths[:, None] - 1, NO_TARGET)
        raise_unless(
            targets.ndim == len(shape) <= 2 and is_aligned and targets.max() < shape[-1],
            f"Targets of shape {tuple(targets.shape)} with maximum {int(targets.max())} do not fit an output of shape "
            f"(batch, {', '.join(map(str, shape))}) as class indices. "
            "To score one position, give -1 for the others. For other kinds of target, pass `task`.",
        )
        self.task = "classifier" if targets.ndim == 1 else "tagger"
        return targets.clamp(min=NO_TARGET)

    def _build_dense_targets(self, targets: Tensor, has_token_outputs: bool) -> Tensor:
        """Validates targets that have a value for each element of the output. A class index becomes a one-hot row."""
        shape = self.model.output_shape[1:]
        if self.task == "multi_label" and targets.ndim == 1 and not targets.is_floating_point() and sum(shape) > 1:
            targets = (targets[:, None] == torch.arange(shape[0])).float().where(targets[:, None] >= 0, torch.nan)
        targets, is_probability = targets.float(), not ((targets < 0) | (targets > 1)).any()
        if self.task not in DENSE_TASKS:
            # Values between 0 and 1 could also be soft classes or independent labels.
            is_regression = not is_probability and not self.model.stated_task and self.model.is_plain
            self.task = "regression" if is_regression else "unknown"
        axis = 1 + has_token_outputs
        raise_unless(
            self.task == "unknown" or targets.shape[axis:].numel() == torch.Size(shape[axis - 1 :]).numel(),
            f"Targets of shape {tuple(targets.shape)} do not fit an output of shape "
            f"(batch, {', '.join(map(str, shape))}).",
        )
        raise_unless(is_probability or self.task != "multi_label", "Multi-label targets must be between 0 and 1.")
        return targets

    def describe_targets(self) -> str:
        """Describes the scored outputs for a finding, as in "every next token of 64 texts"."""
        noun = "text" if self.model.text else "image" if self.model.vision else "input"
        description = {
            "classifier": "the class predicted for each of",
            "multi_label": "the labels predicted for each of",
            "regression": "the values predicted for each of",
            "unknown": "the outputs for",
            "features": "the features of",
            "tagger": "the tokens with targets in",
            "causal": "every next token of",
            "masked": f"a masked {MASKED_FRACTION:.0%} of the tokens of",
        }[self.task]
        description = {"all": description, "last": "the last token of", "next": "the token after"}[self.prediction_mode]
        if self.premasked_sources:
            description = (
                f"the given masks, or else {description.removesuffix(' of')}, of"
                if self.has_targets
                else "the given masks of"
            )
        source_count, input_summary = len(set(self.data.source_indices)), format_count(len(self.data), noun)
        if source_count < len(self.data):
            input_summary = f"{format_count(source_count, noun)} in {format_count(len(self.data), 'window')}"
        return f"{description} {input_summary}"

    def add_targets_to_batch(self, batch: Batch) -> LabeledBatch:
        """Adds the targets to `batch`. For a masked language model, also replaces them by the mask token."""
        inputs = batch.inputs
        targets = self.dataset_targets[batch.index].to(next(iter(inputs.values())).device)
        has_token_outputs = batch.real is not None and len(self.model.output_shape) == 3
        if batch.real is not None and has_token_outputs and targets.ndim > 1:
            targets = targets[:, : batch.real.shape[1]]
        scored = targets >= 0 if self.task == "tagger" else targets.new_ones(len(batch), dtype=torch.bool)
        if self.task == "causal":
            scored = self._select_causal_positions(batch)
            targets = inputs["input_ids"].roll(-1, 1).where(scored & (self.prediction_mode != "next"), NO_TARGET)
            targets = targets.where(targets < self.model.output_shape[-1], NO_TARGET)  # a token that is only an input
        elif self.task == "masked":
            scored = self._select_masked_positions(batch)
            targets = inputs["input_ids"].where(scored & ~self._find_mask_tokens(batch), NO_TARGET)
            inputs = inputs | {"input_ids": inputs["input_ids"].where(~scored, self.mask_token_id)}
        elif self.task != "tagger" and batch.real is not None and has_token_outputs:
            scored, targets = batch.real, targets if targets.ndim > 1 else targets[:, None].expand_as(batch.real)
        fields: dict[str, Any] = {**vars(batch), "inputs": inputs, "scored": scored, "targets": targets}
        return LabeledBatch(**fields, scored_indices=scored.flatten().nonzero()[:, 0])

    def reduce_batches(
        self,
        measure: Callable[[LabeledBatch], Value],
        label: str,
        input_indices: Sequence[int] | None = None,
    ) -> Value:
        """Sums `measure` over the batches, which are labeled on the host and then moved to the model's device."""

        def measure_batch(batch: Batch) -> Value:
            return measure(self.add_targets_to_batch(batch).to(self.model.device))

        return self.context.runner.reduce_batches(
            self.data, self.data.make_batch_indices(self.context.batch_size, input_indices), measure_batch, label
        )

    def _select_causal_positions(self, batch: Batch) -> Tensor:
        """Returns the (batch, token) mask of the positions whose next-token prediction is scored."""
        assert batch.real is not None
        positions = torch.arange(batch.real.shape[1], device=batch.real.device)
        remaining_counts = batch.real.sum(1, keepdim=True) - 1 - positions
        return (
            remaining_counts > 0
            if self.prediction_mode == "all"
            else remaining_counts == int(self.prediction_mode == "last")
        )

    def _select_masked_positions(self, batch: Batch) -> Tensor:
        """Returns the (batch, token) mask of the tokens to mask and score.

        Each text's token ids seed its sample, so that the sample depends on neither its batch nor its index.
        """
        assert batch.real is not None and batch.special is not None
        token_ids, is_maskable = batch.inputs["input_ids"].cpu().numpy(), (batch.real & ~batch.special).cpu().numpy()
        is_selected, is_mask_token = np.zeros_like(is_maskable), self._find_mask_tokens(batch).cpu().numpy()
        for row, positions in enumerate(map(np.flatnonzero, is_maskable)):
            if self.data.source_indices[batch.index[row]] in self.premasked_sources:
                sampled_positions = positions = np.flatnonzero(is_mask_token[row])
            else:
                shuffled = np.random.default_rng([self.seed, *token_ids[row, positions]]).permutation(positions)
                sampled_positions = shuffled[: max(1, round(MASKED_FRACTION * len(positions)))]
            is_selected[row, sampled_positions if self.prediction_mode == "all" else positions[-1:]] = True
        return torch.from_numpy(is_selected).to(batch.real.device)
