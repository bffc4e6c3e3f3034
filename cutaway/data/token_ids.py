"""Builds a text dataset from token ids, with no tokenizer."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cutaway.data.labels import NO_TARGET
from cutaway.data.samples import UNNAMED, Samples
from cutaway.data.texts import DEFAULT_WINDOW_SIZE, TextDataset
from cutaway.errors import CutawayError, raise_unless

TOKEN_KEYS = (UNNAMED, "input_ids", "attention_mask", "token_type_ids", "special_tokens_mask")


@dataclass(frozen=True)
class TokenLabeler:
    """Stands in for a tokenizer where tokens are only displayed. `label_token` maps an id to its text."""

    label_token: Callable[[int], object]

    def convert_ids_to_tokens(self, token_ids: Sequence[int]) -> list[str]:
        return [str(self.label_token(int(token_id))) for token_id in token_ids]

    def decode(self, token_ids: Sequence[int]) -> str:
        return "".join(f" {label}" for label in self.convert_ids_to_tokens(token_ids))


def build_token_dataset(
    samples: Samples,
    tokenizer: object,
    special_ids: Collection[int],
    context_length: int | None,
    max_length: int | None,
) -> TextDataset:
    """Removes the padding from `samples`, which is marked by "attention_mask" or by negative ids.

    Args:
        samples: Token ids, optionally with "attention_mask", "token_type_ids" and targets.
        tokenizer: Displays the tokens.
        special_ids: The ids that attention patterns treat as special tokens.
        context_length: The model's context length.
        max_length: Truncate each input to this many tokens. A single input without targets is split into windows.

    Raises:
        CutawayError: If the ids are not integers, or an input is empty or exceeds `context_length`.
    """
    raise_unless(max_length is None or max_length >= 2, f"`max_length` must be at least 2, got {max_length}.")
    id_rows = samples.main_input
    dataset = TextDataset("the token ids given", [], [], tokenizer)
    targets, truncated_count = [], 0
    for row, (ids, source_index) in enumerate(zip(id_rows, samples.source_indices, strict=True)):
        location = f"Input {source_index} of `data`"
        if ids.ndim != 1 or (len(ids) and (ids.is_floating_point() or ids.dtype == torch.bool)):
            raise CutawayError(
                f"{location} must be a sequence of integer token ids, got {ids.dtype} of shape {tuple(ids.shape)}."
            )
        fields = {name: rows[row].cpu().numpy() for name, rows in samples.inputs.items() if name in TOKEN_KEYS}
        token_ids = ids.cpu().numpy()
        raise_unless(
            all(field.shape == token_ids.shape for field in fields.values()),
            f"{location} has fields of different lengths.",
        )
        positions = np.flatnonzero((token_ids >= 0) & (fields.get("attention_mask", 1) != 0))
        raise_unless(len(positions), f"{location} has no tokens.")
        raise_unless(positions[-1] - positions[0] < len(positions), f"{location} has padding between its tokens.")
        is_special = np.isin(token_ids, list(special_ids)) | (fields.get("special_tokens_mask", 0) != 0)
        tokens = np.stack([token_ids, fields.get("token_type_ids", np.zeros_like(token_ids)), is_special])[:, positions]
        if len(id_rows) == 1 and samples.targets is None and not samples.labels:
            size = max_length or min(context_length or DEFAULT_WINDOW_SIZE, DEFAULT_WINDOW_SIZE)
            windows = [tokens[:, start : start + size] for start in range(0, len(positions), size)]
            if len(windows) > 1:
                dataset.notes.append(f"Split the sequence into windows of {size} tokens.")
                dataset.last_windows[source_index] = tokens[:, -size:]
        else:
            windows = [tokens[:, :max_length]]
            truncated_count += windows[0].shape != tokens.shape
        raise_unless(
            windows[0].shape[1] <= (context_length or len(positions)),
            f"{location} has {windows[0].shape[1]:,} tokens, more than the model's context of {context_length or 0:,}. "
            f"Split it, or truncate inputs with `max_length={context_length}`.",
        )
        dataset.token_rows += windows
        dataset.names += [" ".join(map(str, tokens[0].tolist()))] * len(windows)
        dataset.source_indices += [source_index] * len(windows)
        if samples.targets is not None:
            target = samples.targets[row].cpu()
            is_per_token = target.shape[:1] == ids.shape
            targets.append((target, target[positions[:max_length]] if is_per_token else None))
    if truncated_count:
        dataset.notes.append(f"Truncated {truncated_count} of {len(id_rows)} inputs to {max_length} tokens.")
    if targets:
        dataset.targets, dataset.token_targets = _stack_targets(targets)
    return dataset


def _stack_targets(targets: Sequence[tuple[Tensor, Tensor | None]]) -> tuple[Tensor | None, Tensor | None]:
    """Returns the targets as they were given, and aligned with the tokens and padded. Either is None if it cannot be.

    Only the model's output can tell which is meant, if the number of labels equals the number of tokens.
    """
    given, aligned = zip(*targets, strict=True)
    per_input = torch.stack(given) if len({target.shape for target in given}) == 1 else None
    if any(target is None for target in aligned):
        raise_unless(per_input is not None, "Each target in `data` must have one value for each token of its input.")
        return per_input, None
    padding = torch.nan if given[0].is_floating_point() else NO_TARGET
    rows = [target if target.is_floating_point() else target.long() for target in aligned]
    return per_input, torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=padding)


def shift_labels(dataset: TextDataset) -> Tensor | None:
    """Returns the targets of a causal model. Labels that repeat the ids, as transformers' do, are shifted by one."""
    labels = dataset.token_targets
    assert labels is not None
    for row, tokens in zip(labels.numpy(), dataset.token_rows, strict=True):
        if ((row[: tokens.shape[1]] >= 0) & (row[: tokens.shape[1]] != tokens[0])).any():
            return labels
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=NO_TARGET)
