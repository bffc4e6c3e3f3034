"""Attention patterns: functions from `Tokens` to a mask of the (query, key) pairs that a type of head attends to.

The docstring of each pattern function is a noun phrase that findings and captions insert verbatim.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """The token metadata of a batch, which is the argument of a pattern. Tensors are (batch, token).

    Attributes:
        real: False on padding.
        special: True on special tokens, such as [CLS] and <s>, and on an image's class and register tokens.
        ids: The token ids. None for images.
        variable: True on LEGO's variable names.
        grid: The (rows, columns) of an image's patches, which are the last tokens, in row-major order. None for text.
        masks: The task's token masks, by name.
    """

    real: Tensor
    special: Tensor
    ids: Tensor | None = None
    variable: Tensor | None = None
    grid: tuple[int, int] | None = None
    masks: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def ordinary(self) -> Tensor:
        """(batch, token) mask of the tokens that are neither padding nor special."""
        return self.real & ~self.special

    @property
    def position(self) -> tuple[Tensor, Tensor]:
        """Each token's row and column. A text is one row."""
        token_count = self.real.shape[1]
        row_count, column_count = self.grid or (1, token_count)
        positions = torch.arange(token_count, device=self.real.device) - (token_count - row_count * column_count)
        return positions // column_count, positions % column_count

    @property
    def offset(self) -> Tensor:
        """(query, key): the key's column minus the query's. For text, the column is the position."""
        return self.position[1] - self.position[1][:, None]

    @property
    def rows_down(self) -> Tensor:
        """(query, key): the key's row minus the query's."""
        return self.position[0] - self.position[0][:, None]


# Returns a target mask that broadcasts to (batch, query, key), or None if the pattern does not apply to the input.
Pattern = Callable[[Tokens], Tensor | None]


def match_duplicate_tokens(tokens: Tokens) -> Tensor | None:
    """other copies of the same token"""
    if tokens.ids is None:
        return None
    return (tokens.ids[:, :, None] == tokens.ids[:, None, :]) & (tokens.offset != 0)


def match_same_variable(tokens: Tokens) -> Tensor | None:
    """the other mention of the same variable"""
    if tokens.variable is None or (duplicate_mask := match_duplicate_tokens(tokens)) is None:
        return None
    return duplicate_mask & tokens.variable[:, :, None] & tokens.variable[:, None, :]


def match_local_neighbors(tokens: Tokens) -> Tensor:
    """its nearest neighbors"""
    distance = torch.maximum(tokens.offset.abs(), tokens.rows_down.abs())
    return (distance >= 1) & (distance <= (1 if tokens.grid else 2))


def match_previous_token(tokens: Tokens) -> Tensor:
    """the previous token"""
    return (tokens.offset == -1) & (tokens.rows_down == 0)


def match_next_token(tokens: Tokens) -> Tensor:
    """the next token"""
    return (tokens.offset == 1) & (tokens.rows_down == 0)


def match_induction_targets(tokens: Tokens) -> Tensor | None:
    """the tokens that followed earlier copies of the same token"""
    if (duplicate_mask := match_duplicate_tokens(tokens)) is None:
        return None
    return torch.nn.functional.pad((duplicate_mask.tril() & tokens.real[:, None, :])[..., :-1], (1, 0))


def match_attention_sinks(tokens: Tokens) -> Tensor:
    """the special tokens (the first token, where there are none)"""
    special_mask = tokens.special & tokens.real
    first_token_mask = tokens.real & (tokens.real.cumsum(1) == 1)
    sink_mask = torch.where(special_mask.any(1, keepdim=True), special_mask, first_token_mask)
    return sink_mask[:, None, :] & ~sink_mask[:, :, None]


PATTERNS: dict[str, Pattern] = {
    "association": match_duplicate_tokens,  # duplicate-token heads
    "variable": match_same_variable,
    "local": match_local_neighbors,
    "previous": match_previous_token,
    "next": match_next_token,
    "induction": match_induction_targets,
    "broadcast": match_attention_sinks,  # attention sinks
}
