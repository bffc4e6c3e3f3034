"""Token mixers of the small transformer: attention, and simpler alternatives to it."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class MixerContext:
    """The inputs that every block receives in addition to the residual stream."""

    token_ids: Tensor  # (batch, token)
    embedding: Tensor  # (batch, token, width)
    attention_mask: Tensor | None  # (batch, 1, query, key), or None where every key is visible
    pattern: Tensor | None = None  # a precomputed attention pattern, if it is the same at every depth


class Mixer(nn.Module):
    """Averages the values of the visible tokens in each head, weighted by the softmax of `compute_scores`."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.head_count = config.num_attention_heads
        self.value = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.output = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def compute_scores(self, hidden_states: Tensor, context: MixerContext) -> Tensor:
        """Returns (batch, head, query, key) scores. Here they are all zero, which gives an unweighted mean."""
        batch_size, token_count, _ = hidden_states.shape
        return hidden_states.new_zeros(batch_size, self.head_count, token_count, token_count)

    def compute_pattern(self, hidden_states: Tensor, context: MixerContext) -> Tensor:
        scores = self.compute_scores(hidden_states, context)
        if context.attention_mask is not None:
            scores = scores + (~context.attention_mask).to(scores.dtype) * torch.finfo(scores.dtype).min
        return scores.softmax(-1)

    def split_heads(self, projections: Tensor) -> Tensor:
        return projections.unflatten(-1, (self.head_count, -1)).transpose(1, 2)

    def mix_values(self, pattern: Tensor, values: Tensor, context: MixerContext) -> Tensor:
        return (pattern @ self.split_heads(values)).transpose(1, 2).flatten(2)

    def forward(self, hidden_states: Tensor, context: MixerContext) -> Tensor:
        pattern = self.compute_pattern(hidden_states, context) if context.pattern is None else context.pattern
        return self.output(self.mix_values(pattern, self.value(hidden_states), context))


class PositionMatrixMixer(Mixer):
    """Mixes with a learned score for each pair of positions, independent of the tokens."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        position_count = config.max_position_embeddings
        self.matrix = nn.Parameter(torch.zeros(self.head_count, position_count, position_count))
        self.gain = config.hidden_size**0.5  # so that Adam moves these scores as fast as a dot product's

    def compute_scores(self, hidden_states: Tensor, context: MixerContext) -> Tensor:
        batch_size, token_count, _ = hidden_states.shape
        return (self.gain * self.matrix[:, :token_count, :token_count]).expand(batch_size, -1, -1, -1)


class DotProductAttention(Mixer):
    """Dot-product attention, with queries and keys computed from the residual stream or from the embedding."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.qk_from_embedding = config.qk_from == "embedding"

    def compute_scores(self, hidden_states: Tensor, context: MixerContext) -> Tensor:
        source = context.embedding if self.qk_from_embedding else hidden_states
        q, k = self.split_heads(self.query(source)), self.split_heads(self.key(source))
        return q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5


class LegoAttention(DotProductAttention):
    """The LEGO paper's hard-coded attention patterns, alongside ordinary heads.

    Head 0 is a fixed duplicate-token head ("association"), and head 1 is an attention sink on the first token
    ("broadcast"). A depthwise convolution of the values mixes neighboring tokens.
    """

    KERNEL_HALF_WIDTH = 3  # a clause's name is three tokens from its argument

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width, self.is_causal_convolution = config.hidden_size, config.causal
        self.convolution = nn.Conv1d(width, width, 2 * self.KERNEL_HALF_WIDTH + 1, groups=width, bias=False)

    def compute_scores(self, hidden_states: Tensor, context: MixerContext) -> Tensor:
        scores = super().compute_scores(hidden_states, context)
        identity = torch.eye(scores.shape[-1], dtype=torch.bool, device=scores.device)
        is_same_token = context.token_ids[:, :, None] == context.token_ids[:, None, :]
        duplicate_scores = 60.0 * is_same_token - 30.0 * identity  # a unique token attends to itself
        sink_scores = (60.0 * identity[0]).expand_as(duplicate_scores)
        fixed_scores = torch.stack([duplicate_scores, sink_scores], dim=1).to(scores.dtype)
        return torch.cat([fixed_scores, scores[:, 2:]], dim=1)

    def mix_values(self, pattern: Tensor, values: Tensor, context: MixerContext) -> Tensor:
        if context.attention_mask is not None:
            values = values * context.attention_mask[:, 0, -1, :, None]  # keep padding out of the convolution
        padding = (
            (2 * self.KERNEL_HALF_WIDTH, 0)
            if self.is_causal_convolution
            else (self.KERNEL_HALF_WIDTH, self.KERNEL_HALF_WIDTH)
        )
        convolved = self.convolution(F.pad(values.transpose(1, 2), padding)).transpose(1, 2)
        return super().mix_values(pattern, values, context) + convolved


MIXER_CLASSES: dict[str, type[Mixer] | None] = {
    "none": None,
    "mean": Mixer,
    "matrix": PositionMatrixMixer,
    "attention": DotProductAttention,
    "lego": LegoAttention,
}
