"""Reads a donor: its heads' profiles and its embedding, their queries and keys for a regression, or their weights."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cutaway.data.batching import Batch
from cutaway.data.texts import TextDataset
from cutaway.errors import CutawayError
from cutaway.evaluation.attention import HeadIndex
from cutaway.hooks.head_weights import HeadWeights, apply_rotary_embedding, find_head_weights, measure_attention_scale
from cutaway.hooks.sites import K, Q
from cutaway.hooks.weight_rows import find_token_table
from cutaway.interventions.head_profiles import HeadProfile, measure_head_profiles
from cutaway.interventions.head_specs import HeadSpec
from cutaway.interventions.regression import QueryKeyPair, select_by_mask
from cutaway.models.model import Model


class DonorHeads:
    """The source heads of `head_specs` in a donor model. An instance is a `TargetFunction`.

    Args:
        model: The donor.
        head_specs: Specs with their `source` set.
        recipient_tokenizer: None if both models read the same token ids.
        texts: The donor's inputs on which `profiles` are measured.
    """

    def __init__(
        self, model: Model, head_specs: Sequence[HeadSpec], recipient_tokenizer: Any, texts: TextDataset
    ) -> None:
        self.model, self.head_specs, self.recipient_tokenizer, self.texts = (
            model,
            head_specs,
            recipient_tokenizer,
            texts,
        )
        self.source_heads = [spec.source for spec in head_specs if spec.source]
        self.mean_keys: dict[HeadIndex, Tensor] = {}
        # Every layer, and every seed of `lego`, requests the same few batches.
        self.read_cached_qk = lru_cache(4)(self._read_qk)

    @cached_property
    def profiles(self) -> list[HeadProfile]:
        return measure_head_profiles(self.model, self.head_specs, self.texts)

    @cached_property
    def shared_embedding(self) -> tuple[Tensor, dict[int, int]]:
        """The donor's token embedding, and the row in it of each recipient token id that has the same spelling."""
        embedding = read_token_embedding(self.model)
        if self.recipient_tokenizer is None or self.recipient_tokenizer is self.model.tokenizer:
            return embedding, {token_id: token_id for token_id in range(len(embedding))}
        vocabulary, donor_vocabulary = map(get_vocabulary, (self.recipient_tokenizer, self.model.tokenizer))
        shared_tokens = (token for token in vocabulary if donor_vocabulary.get(token, len(embedding)) < len(embedding))
        return embedding, dict(sorted((vocabulary[token], donor_vocabulary[token]) for token in shared_tokens))

    @cached_property
    def score_terms(self) -> dict[int, tuple[float, bool]]:
        """By source layer: the factor on q . k, and whether the scores have other terms."""
        return {layer: measure_attention_scale(self.model, layer) for layer, _ in sorted(self.source_heads)}

    @cached_property
    def align_tokens(self) -> Callable[[Sequence[int]], tuple[Tensor, Tensor]]:
        if self.recipient_tokenizer is None:
            return lambda token_ids: (torch.tensor(token_ids), torch.arange(len(token_ids)))
        return TokenAligner(self.recipient_tokenizer, self.model.tokenizer)

    def __call__(self, batch: Batch, recipient_weights: HeadWeights) -> list[QueryKeyPair]:
        """Returns each source head's queries and keys for a batch of the recipient's tokens."""
        token_ids, token_mask = batch.inputs["input_ids"], batch.inputs["attention_mask"].bool()
        qk_by_head = self.read_cached_qk(
            tuple(tuple(row[row_mask].tolist()) for row, row_mask in zip(token_ids, token_mask, strict=True))
        )
        pairs = []
        for spec, source in zip(self.head_specs, self.source_heads, strict=True):
            q, k = qk_by_head[source]
            if recipient_weights.is_rotary:
                q = apply_rotary_embedding(
                    apply_rotary_embedding(q, recipient_weights.rotation_step.T)
                    @ recipient_weights.rotation_step.matrix_power(spec.shift).to(q),
                    recipient_weights.rotation_step,
                )
            else:
                # Using the query of position i + shift at position i moves the pattern by `shift`.
                positions = (torch.arange(token_ids.shape[1]) + spec.shift).clamp(min=0)
                positions = positions.minimum(token_mask.sum(1, keepdim=True) - 1)
                q = q.take_along_dim(positions[..., None].to(q.device), 1)
                # The mean key does not affect the pattern, but would use one rank. All batches subtract the same mean.
                k = k - self.mean_keys.setdefault(source, select_by_mask(k, token_mask).mean(0))
            sqrt_scale = (spec.gain * self.score_terms[source[0]][0]) ** 0.5
            pairs.append((q * sqrt_scale, k * sqrt_scale))
        return pairs

    def _read_qk(self, token_rows: Sequence[Sequence[int]]) -> dict[HeadIndex, QueryKeyPair]:
        """Runs the donor, and returns each source head's queries and keys at the recipient's token positions."""
        donor_rows, position_rows = map(list, zip(*map(self.align_tokens, token_rows), strict=True))
        inputs = {
            "input_ids": pad_sequence(donor_rows, batch_first=True),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in donor_rows], batch_first=True),
        }
        positions = pad_sequence(position_rows, batch_first=True, padding_value=-1)
        aligned_mask, positions = positions >= 0, positions[..., None].to(self.model.device)
        with self.model.record(
            *(f"blocks.{layer}.{site}" for layer in self.score_terms for site in (Q, K))
        ) as activations:
            self.model(inputs, stop=max(self.score_terms))

        def gather_aligned(layer: int, head: int, site: str) -> Tensor:
            values = activations[f"blocks.{layer}.{site}"][:, :, head].float().take_along_dim(positions.clamp(min=0), 1)
            return values.where(positions >= 0, select_by_mask(values, aligned_mask).mean(0))  # unaligned: the mean

        return {source: (gather_aligned(*source, Q), gather_aligned(*source, K)) for source in self.source_heads}

    def copy_head_weights(self, weights_by_layer: dict[int, HeadWeights], head_indices: Sequence[int]) -> None:
        """Copies the query and key weights. This is the control, as the recipient's residual basis differs."""
        donor_weights = find_head_weights(self.model, list(self.score_terms))
        for spec, (layer, head), head_index in zip(self.head_specs, self.source_heads, head_indices, strict=True):
            for weights in weights_by_layer.values():
                weights.query_rows[head_index].write_weights(
                    donor_weights[layer].query_rows[head].read_weights() * spec.gain
                )
                weights.key_rows[head_index].write_weights(donor_weights[layer].key_rows[head].read_weights())


class TokenAligner:
    """Maps a recipient's tokens to a donor's one to one, which preserves the offsets between tokens."""

    def __init__(self, recipient_tokenizer: Any, donor_tokenizer: Any) -> None:
        self.recipient_tokenizer, self.donor_tokenizer = recipient_tokenizer, donor_tokenizer
        self.has_same_vocabulary = recipient_tokenizer is donor_tokenizer or (
            get_vocabulary(recipient_tokenizer) == get_vocabulary(donor_tokenizer) != {}
        )
        self.recipient_affixes = get_special_token_affixes(recipient_tokenizer)
        self.donor_affixes = get_special_token_affixes(donor_tokenizer)
        self.map_token_cached = cache(self._map_token)

    def __call__(self, token_ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Returns the donor's ids, and the position in them of each of `token_ids`: -1 for a missing special token."""
        (prefix_length, suffix_length), (prefix, suffix) = map(len, self.recipient_affixes), self.donor_affixes
        content_ids = list(token_ids[prefix_length : len(token_ids) - suffix_length])
        if not self.has_same_vocabulary:
            content_ids = [self.map_token_cached(token_id) for token_id in content_ids]
        end = len(prefix) + len(content_ids)
        positions = (
            [0 if prefix else -1] * prefix_length + [*range(len(prefix), end)] + [end if suffix else -1] * suffix_length
        )
        return torch.tensor(prefix + content_ids + suffix), torch.tensor(positions)

    def _map_token(self, token_id: int) -> int:
        """Returns the longest of the donor's subword tokens for the text of `token_id`."""
        text = self.recipient_tokenizer.decode([token_id]).strip().removeprefix("##") or "_"
        subword_ids = self.donor_tokenizer.encode(f" {text}", add_special_tokens=False)
        return max(subword_ids, key=lambda subword: len(self.donor_tokenizer.decode([subword]).strip()), default=0)


def get_vocabulary(tokenizer: Any) -> dict[str, int]:
    """Returns the ids by token, or nothing for a tokenizer that can only encode and decode."""
    return getattr(tokenizer, "get_vocab", dict)()


def read_token_embedding(model: Model) -> Tensor:
    """Returns a (token, feature) view of the table in which `model` looks up its token ids."""
    if not (model.text and (table := find_token_table(model, model.text.vocabulary_size))):
        raise CutawayError(f"{model.name} has no parameter with one row for each token id.")
    return table.weight.detach().movedim(table.width_axis, -1).flatten(0, -2)


def get_special_token_affixes(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns the special token ids that `tokenizer` prepends to a text, and those that it appends."""
    if not tokenizer.num_special_tokens_to_add():
        return [], []
    encoded = tokenizer("a", return_special_tokens_mask=True)
    token_ids, special_mask = encoded["input_ids"], encoded["special_tokens_mask"]
    return token_ids[: special_mask.index(0)], token_ids[len(token_ids) - special_mask[::-1].index(0) :]
