"""A character-level language modeling dataset, with n-gram baselines."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cutaway.errors import raise_unless

HELD_OUT_FRACTION = 0.1
MAX_HELD_OUT_CHARACTERS = 200_000  # more would only slow down evaluation


@dataclass(frozen=True)
class CharacterDataset:
    """The character ids of a text, whose end is held out.

    A window has `context_length` + 1 ids: the inputs and, shifted by one, their targets.
    """

    train_ids: Tensor
    held_out_ids: Tensor
    vocabulary_size: int

    @classmethod
    def from_text(cls, text: str, vocabulary: dict[str, int], context_length: int) -> "CharacterDataset":
        held_out_length = min(int(HELD_OUT_FRACTION * len(text)), MAX_HELD_OUT_CHARACTERS)
        min_length = round((2 * context_length + 1) / HELD_OUT_FRACTION)
        raise_unless(
            len(text) >= min_length and held_out_length > 2 * context_length,
            f"The text has {len(text):,} characters, but context length {context_length} needs at least "
            f"{min_length:,}. Pass a longer text or a smaller `context`.",
        )
        ids = torch.from_numpy(np.fromiter(map(vocabulary.__getitem__, text), np.int32, len(text)))
        return cls(ids[:-held_out_length], ids[-held_out_length:], len(vocabulary))

    def sample_windows(self, count: int, context_length: int) -> Tensor:
        """Returns (count, context_length + 1) random training windows, drawn with torch's global generator."""
        windows = self.train_ids.unfold(0, context_length + 1, 1)
        return windows[torch.randint(len(windows), (count,))].long()

    def get_held_out_windows(self, context_length: int) -> Tensor:
        """Returns (window, context_length + 1) held-out windows whose targets do not overlap."""
        return self.held_out_ids.unfold(0, context_length + 1, context_length).long()

    def compute_ngram_losses(self, order: int, context_length: int) -> Tensor:
        """Returns an n-gram model's (window, context_length) losses on the targets of `get_held_out_windows`."""
        evaluation_ids = torch.cat([self.train_ids[len(self.train_ids) - order :], self.held_out_ids])
        probabilities = compute_ngram_probabilities(
            self.train_ids.numpy(), evaluation_ids.numpy(), order, self.vocabulary_size
        )[2:]
        window_count = len(self.get_held_out_windows(context_length))
        return (
            -torch.from_numpy(probabilities[: window_count * context_length]).log().view(window_count, context_length)
        )


def load_default_corpus() -> str:
    """Returns the language reference that ships with Python, one paragraph per line.

    Its topics repeat long passages, so paragraphs are deduplicated to keep held-out text out of the training set.
    """
    from pydoc_data.topics import topics

    paragraphs = (" ".join(paragraph.split()) for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return "\n".join(dict.fromkeys(filter(None, paragraphs)))


def compute_ngram_probabilities(
    train_ids: np.ndarray, evaluation_ids: np.ndarray, order: int, vocabulary_size: int
) -> np.ndarray:
    """Returns the Witten-Bell probability of each of `evaluation_ids` that has `order` - 1 predecessors.

    A history that occurred N times, followed by T distinct characters, gives the weight T / (N + T) to the next
    shorter history. Order 0 is the uniform distribution.
    """
    probabilities = np.full(len(evaluation_ids) - order + 1, 1 / vocabulary_size)
    for length in range(1, order + 1):
        ngrams, counts = np.unique(_encode_ngrams(train_ids, length, vocabulary_size), return_counts=True)
        histories, starts, type_counts = np.unique(ngrams // vocabulary_size, return_index=True, return_counts=True)
        queries = _encode_ngrams(evaluation_ids, length, vocabulary_size)[order - length :]
        history_counts = _look_up_counts(histories, np.add.reduceat(counts, starts), queries // vocabulary_size)
        backoff_counts = np.maximum(_look_up_counts(histories, type_counts, queries // vocabulary_size), 1)
        probabilities = (_look_up_counts(ngrams, counts, queries) + backoff_counts * probabilities) / (
            history_counts + backoff_counts
        )
    return probabilities


def _encode_ngrams(ids: np.ndarray, length: int, vocabulary_size: int) -> np.ndarray:
    """Encodes each sequence of `length` consecutive ids as one integer."""
    windows = np.lib.stride_tricks.sliding_window_view(ids, length).T
    return np.ravel_multi_index(tuple(windows), (vocabulary_size,) * length)


def _look_up_counts(sorted_keys: np.ndarray, counts: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Returns the count of each query, or 0 if it is not in `sorted_keys`."""
    indices = np.searchsorted(sorted_keys, queries).clip(max=len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == queries, counts[indices], 0)
