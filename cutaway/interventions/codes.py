"""Token and position codes: embeddings that occupy residual dimensions of their own, so that heads can read them.

Heads that are fitted to a random embedding read every dimension, and lose their patterns as soon as training writes to
the stream. Heads that read reserved dimensions keep them.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.hooks.head_weights import HeadWeights, apply_rotary_embedding
from cutaway.hooks.weight_rows import EmbeddingTables, WeightRows

ROTARY_CONSTANT_SIZE = 4  # a rotary model has no position code, and reads a constant instead
MAX_CODE_ROTATION = 2.0  # radians over the whole context, in the rotary coordinates that match token codes
WHITENING_SAMPLE_SIZE = 8192


@dataclass(frozen=True)
class CodeLayout:
    """Divides a code vector into position, token and previous-token entries. Each entry has unit mean square.

    Attributes:
        width: The size of the residual stream.
        context_length: The number of positions that the position code tells apart.
        position_size: The number of Fourier features, or of constant entries if `is_rotary`.
        token_size: The length of a token's code.
        match_size: The leading entries of that code, which queries and keys compare.
        previous_size: The entries that a previous-token head fills: `match_size` for a circuit, or else 0.
        is_rotary: The model rotates queries and keys by position.
    """

    width: int
    context_length: int
    position_size: int
    token_size: int
    match_size: int
    previous_size: int
    is_rotary: bool

    @classmethod
    def from_heads(cls, layers: Iterable[HeadWeights], context_length: int, has_circuit: bool) -> "CodeLayout":
        """Returns the largest codes that the heads of `layers` can read, leaving at least a sixth of the width free."""
        layers = list(layers)
        width, head_size = layers[0].query_rows[0].width, min(weights.head_size for weights in layers)
        is_rotary = all(weights.is_rotary for weights in layers)
        # A duplicate-token head needs the rest of its coordinates to tell its own position from the others.
        token_size = match_size = min(head_size if has_circuit else head_size * 5 // 16 * 2, width // 6 * 2)
        for weights in (weights for weights in layers if weights.is_rotary):
            slow_count = int((measure_rotation_angles(weights) * context_length <= MAX_CODE_ROTATION).sum())
            match_size = min(match_size, max(slow_count // 2, head_size * 3 // 16, 1) * 2)
        frequency_count = min(head_size // 2, width // (12 if has_circuit else 8), 1.6 * math.log2(context_length))
        position_size = ROTARY_CONSTANT_SIZE if is_rotary else 2 * max(math.ceil(frequency_count), 1)
        token_size = token_size if has_circuit else match_size
        return cls(width, context_length, position_size, token_size, match_size, match_size * has_circuit, is_rotary)

    @property
    def size(self) -> int:
        return self.position_size + self.token_size + self.previous_size

    def split_entries(self, values: Tensor) -> tuple[Tensor, ...]:
        """Splits the first axis of `values` into its position, token and previous-token parts."""
        return values[: self.size].split([self.position_size, self.token_size, self.previous_size])

    @cached_property
    def basis(self) -> Tensor:
        """(width - 1, width) orthonormal directions in the stream. The first `size` hold the code; the rest are free.

        They are close to the coordinate axes, and orthogonal to the mean that LayerNorm subtracts.
        """
        identity = torch.eye(self.width)
        normal = F.normalize(identity[-1] - self.width**-0.5, dim=0)
        return (identity - 2 * normal.outer(normal))[:-1]

    @cached_property
    def position_rotation(self) -> Tensor:
        """Maps a position's code to the next one's. The periods are log-spaced from 2.5 tokens to twice the context."""
        if self.is_rotary:
            return torch.eye(self.position_size).double()
        lowest = math.pi / max(self.context_length, 4)
        angles = torch.logspace(math.log10(2.5), math.log10(lowest), self.position_size // 2).double()
        return build_pair_rotations(angles.cos(), angles.sin())

    def compute_position_codes(self, position_count: int) -> Tensor:
        return apply_rotary_embedding(torch.ones(position_count, self.position_size), self.position_rotation)

    def compute_token_codes(self, features: Tensor, seed: int) -> Tensor:
        """Projects (..., feature) `features` to token codes at random, which roughly preserves similarities."""
        projection = torch.randn(features.shape[-1], self.token_size, generator=torch.Generator().manual_seed(seed))
        parts = (features @ projection.to(features)).split([self.match_size, self.token_size - self.match_size], -1)
        return torch.cat([F.normalize(part, dim=-1) * part.shape[-1] ** 0.5 for part in parts], -1)

    def compute_logit_amplitude(self, vocabulary_size: int) -> float:
        """Returns the size of an unembedding entry at which a stream that holds only a token's code gives it 1 / 2."""
        return math.log(vocabulary_size) / (self.width * self.token_size) ** 0.5


def build_pair_rotations(cosines: Tensor, sines: Tensor) -> Tensor:
    """Returns the block-diagonal matrix that multiplies each pair of adjacent coordinates by cosine + i sine."""
    return torch.block_diag(*torch.stack([cosines, sines, -sines, cosines], 1).view(-1, 2, 2))


def measure_rotation_angles(weights: HeadWeights) -> Tensor:
    """Returns the rotation of each coordinate of a head, in radians per position."""
    cosines = weights.rotation_step.diagonal()
    return (weights.rotation_step - cosines.diag()).norm(dim=1).atan2(cosines)


def build_token_codes(
    layout: CodeLayout, token_count: int, seed: int, donor_embedding: Tensor | None, donor_ids: Mapping[int, int]
) -> Tensor:
    """Returns a (token, entry) code for each token id, on the host.

    A token in `donor_ids`, which maps it to a row of `donor_embedding`, gets a projection of that row. The rows are
    whitened first, or else the direction that all letters or digits share would make them look alike. Other tokens get
    random codes.
    """
    generator = torch.Generator().manual_seed(seed)
    codes = layout.compute_token_codes(torch.randn(token_count, 4 * layout.token_size, generator=generator), seed + 1)
    if donor_embedding is not None and donor_ids:
        sample = donor_embedding[:: -(-len(donor_embedding) // WHITENING_SAMPLE_SIZE)].float()
        variances, directions = torch.linalg.eigh(sample.T.cov().cpu().double())
        whitening = (directions / (variances + 1e-2 * variances.mean()).sqrt()) @ directions.T
        rows = donor_embedding[list(donor_ids.values())].float() - sample.mean(0)
        codes[list(donor_ids)] = layout.compute_token_codes(rows @ whitening.to(rows), seed).cpu()
    return codes


def write_embeddings(
    layout: CodeLayout, token_codes: Tensor, tables: EmbeddingTables, unembedding: WeightRows | None
) -> None:
    """Overwrites the embedding tables with the codes, and an untied `unembedding` with the token codes.

    The embedding keeps its norm, or grows to the amplitude that a tied unembedding needs.
    """
    position_basis, token_basis, _ = layout.split_entries(layout.basis)
    logit_amplitude = layout.compute_logit_amplitude(len(token_codes))
    amplitude = float(tables.tokens.weight.detach().std()) * (layout.width / layout.size) ** 0.5
    is_tied_circuit = layout.previous_size and not unembedding
    amplitude = logit_amplitude if is_tied_circuit else max(amplitude, logit_amplitude)
    token_rows = token_codes @ token_basis
    if unembedding:
        unembedding.write_weights(logit_amplitude * token_rows[: len(unembedding.row_indices)])
    tables.tokens.write_weights(amplitude * (token_rows + layout.is_rotary * position_basis.sum(0)))
    if tables.positions:
        position_rows = layout.compute_position_codes(len(tables.positions.row_indices)) @ position_basis
        tables.positions.write_weights(amplitude * tables.token_gain * (not layout.is_rotary) * position_rows)
    for rows in tables.constants:
        rows.weight.detach().zero_()


def reserve_code_dimensions(layout: CodeLayout, writers: Iterable[WeightRows]) -> None:
    """Removes the directions of the code from `writers`, so that no branch adds noise to it before training."""
    for weight, axis in {rows.weight: rows.width_axis for rows in writers}.items():
        vectors, basis = weight.detach().movedim(axis, -1), layout.basis[: layout.size].to(weight)
        vectors -= vectors @ basis.T @ basis
