"""Constructs heads that read token and position codes: queries and keys from a profile, and values and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.data.batching import Batch
from cutaway.hooks.head_weights import HeadWeights, apply_rotary_embedding, hook_attention_inputs
from cutaway.hooks.sites import ATTN_OUT, RESID_PRE
from cutaway.hooks.weight_rows import WeightRows, make_probe_inputs
from cutaway.interventions.codes import CodeLayout, build_pair_rotations, measure_rotation_angles
from cutaway.interventions.head_profiles import HeadProfile
from cutaway.interventions.head_specs import HeadSpec
from cutaway.interventions.regression import QueryKeyPair, write_head_weights
from cutaway.models.model import Model

COPY_GAIN = 3.0  # the copied token's code relative to the current token's, which it has to outweigh in the logits
VALUE_GAIN = 0.5  # what a duplicate-token or local head writes, relative to what it reads


class CodeHeadBuilder:
    """Builds the query and key projections of heads, as (code entry, head coordinate) matrices.

    A positional term is the product of a query and an all-ones key that are both rotated by position, so it depends
    only on their offset. A rotary model applies that rotation itself; in any other it is that of the position code.
    """

    def __init__(self, layout: CodeLayout, is_causal: bool) -> None:
        self.layout = layout
        self.offsets = torch.arange(1 - layout.context_length, 1 if is_causal else layout.context_length)
        self.cache: dict[tuple[bytes, str], QueryKeyPair] = {}

    def build_projections(self, spec: HeadSpec, profile: HeadProfile, weights: HeadWeights) -> QueryKeyPair:
        key = (weights.rotation_step.numpy().round(4) + 0.0).tobytes(), repr((spec.kind, profile))
        if key not in self.cache:
            self.cache[key] = self._compute_projections(spec, profile, weights)
        return self.cache[key]

    def _compute_projections(self, spec: HeadSpec, profile: HeadProfile, weights: HeadWeights) -> QueryKeyPair:
        layout, match_size = self.layout, self.layout.match_size * spec.is_matching
        position_size = weights.head_size - match_size
        if weights.is_rotary:
            order = measure_rotation_angles(weights).argsort(descending=True, stable=True)
            rotation = weights.rotation_step[order[:position_size]][:, order[:position_size]]
        else:
            position_size = min(position_size // 2 * 2, layout.position_size) * (spec.kind != "induction")
            order = torch.arange(position_size + match_size)
            rotation = layout.position_rotation[:position_size, :position_size]
        q, k = torch.zeros(2, layout.size, len(order))
        (q_position, q_token, _), (k_position, k_token, k_previous) = layout.split_entries(q), layout.split_entries(k)
        if spec.kind != "induction":
            keys = self.compute_keys_by_offset(rotation)
            query = profile.gain * (
                profile.self_score * self.solve_self_query(keys)
                if spec.is_matching
                else self.fit_offset_query(keys, profile.offset_weights)
            )
            balance = query.square().mean().clamp(min=1e-8) ** 0.25  # gives queries and keys equal norms
            if weights.is_rotary:
                q_position[:, order[:position_size]] = query / balance / layout.position_size
                k_position[:, order[:position_size]] = balance / layout.position_size
            else:
                q_position[:position_size, :position_size] = build_commuting_map(query) / balance
                k_position[:position_size, :position_size] = balance * torch.eye(position_size)
        if spec.is_matching:
            score = profile.gain * profile.match_score / match_size
            diagonal = torch.arange(match_size), order[position_size:]
            q_token[diagonal] = abs(score) ** 0.5 * (1 if score > 0 else -1)
            (k_previous if spec.kind == "induction" else k_token)[diagonal] = abs(score) ** 0.5
        return q, k

    def compute_keys_by_offset(self, rotation: Tensor) -> Tensor:
        """Returns an all-ones key rotated by each of `offsets`, with shape (offset, coordinate)."""
        ones = torch.ones(self.layout.context_length, len(rotation))
        keys = torch.cat([apply_rotary_embedding(ones, rotation.T).flip(0), apply_rotary_embedding(ones, rotation)[1:]])
        return keys[: len(self.offsets)]

    def solve_self_query(self, keys: Tensor) -> Tensor:
        """Returns a low-norm query that scores 1 higher at offset 0, and near-uniformly at all others."""
        keys = keys - keys[self.offsets != 0].mean(0)
        other_keys, [self_key] = keys[self.offsets != 0], keys[self.offsets == 0]
        covariance = other_keys.T @ other_keys / len(other_keys)
        query = torch.linalg.solve(covariance + 0.01 * torch.eye(len(covariance)), self_key)
        return query / (query @ self_key)

    def fit_offset_query(self, keys: Tensor, offset_weights: Mapping[int, float]) -> Tensor:
        """Fits an L2-regularized query whose attention to `keys` is proportional to `offset_weights`."""
        target = F.normalize(torch.tensor([offset_weights.get(offset, 0.0) for offset in self.offsets.tolist()]), 1, 0)
        keys, target, query = keys.double(), target.double(), torch.zeros(keys.shape[1]).double()

        def compute_loss_and_gradient() -> Tensor:
            log_attention = (keys @ query).log_softmax(0)
            query.grad = keys.T @ (target.sum() * log_attention.exp() - target) + 1e-3 * query
            return 5e-4 * query.square().sum() - target @ log_attention

        torch.optim.LBFGS([query], max_iter=200, line_search_fn="strong_wolfe").step(compute_loss_and_gradient)
        return query.detach().float()


def build_commuting_map(query: Tensor) -> Tensor:
    """Returns the matrix that maps the all-ones vector to `query`, and commutes with rotations of adjacent pairs."""
    first, second = query.view(-1, 2).T
    return build_pair_rotations((first + second) / 2, (second - first) / 2)


@dataclass(frozen=True)
class CodeTargets:
    """Computes the queries and keys that code heads would have, as a `TargetFunction` for a model without codes.

    The token codes are projections of `embedding`, so a linear fit to them generalizes to unseen tokens.
    """

    builder: CodeHeadBuilder
    heads: Sequence[tuple[HeadSpec, HeadProfile]]
    embedding: Tensor
    seed: int

    def __call__(self, batch: Batch, weights: HeadWeights) -> list[QueryKeyPair]:
        layout, token_ids = self.builder.layout, batch.inputs["input_ids"].to(self.embedding.device)
        token_codes = layout.compute_token_codes(self.embedding[token_ids].float(), self.seed)
        position_codes = layout.compute_position_codes(token_ids.shape[1]).to(token_codes)
        codes = torch.cat([position_codes.expand(len(token_ids), -1, -1), token_codes], -1)
        pairs = []
        for spec, profile in self.heads:
            q, k = (codes @ matrix.to(codes) for matrix in self.builder.build_projections(spec, profile, weights))
            if weights.is_rotary:
                q, k = (apply_rotary_embedding(values, weights.rotation_step) for values in (q, k))
            pairs.append((q, k))
        return pairs


def write_code_heads(
    recipient: Model,
    builder: CodeHeadBuilder,
    weights_by_layer: Mapping[int, HeadWeights],
    heads_by_layer: Mapping[int, Sequence[tuple[int, HeadSpec, HeadProfile]]],
    writers: Mapping[str, list[WeightRows]] | None,
    seed: int,
) -> None:
    """Writes each (head index, spec, profile) into its layer. With `writers`, sets the values and outputs too.

    Normalization and earlier heads change the size of the code from layer to layer. So one forward pass measures it,
    and writes each layer immediately before it runs. Layers that share weights are written once.
    """
    layout, inputs, generator = builder.layout, make_probe_inputs(recipient, 2), torch.Generator().manual_seed(seed)
    position_rows = layout.compute_position_codes(inputs["input_ids"].shape[1]) @ layout.basis[: layout.position_size]
    written_weights: set[Tensor] = set()

    def measure_code_size(states: Tensor) -> float:
        return float((states.float().cpu().mean(0) * position_rows).sum() / position_rows.square().sum())

    def write_layer(layer: int, attention_input: Tensor) -> None:
        weights = weights_by_layer[layer]
        if weights.key_rows[0].weight in written_weights:
            return
        written_weights.add(weights.key_rows[0].weight)
        input_size, stream_size = map(measure_code_size, (attention_input, streams[f"blocks.{layer}.{RESID_PRE}"]))
        reader = F.pad(layout.basis[: layout.size] / input_size, (0, 1)).T
        for head, spec, profile in heads_by_layer[layer]:
            q, k = builder.build_projections(spec, profile, weights)
            write_head_weights(
                weights.query_rows[head], weights.key_rows[head], (reader @ q, reader @ k), weights.scale
            )
            if writers and weights.value_rows:
                values, outputs = build_value_circuit(spec, layout, weights.head_size, generator)
                scale = (stream_size / input_size) ** 0.5  # values and outputs each undo half of the normalization
                weights.value_rows[head].write_weights(scale * values)
                output_rows = split_output_rows(writers[f"blocks.{layer}.{ATTN_OUT}"], weights.head_size)[head]
                output_rows.write_weights(scale * outputs)

    with (
        recipient.record(*(f"blocks.{layer}.{RESID_PRE}" for layer in weights_by_layer)) as streams,
        hook_attention_inputs(recipient, weights_by_layer, write_layer),
    ):
        recipient(inputs, stop=max(weights_by_layer))


def split_output_rows(writers: Sequence[WeightRows], head_size: int) -> list[WeightRows]:
    """Returns the rows of an attention's output matrices that each head writes with."""
    matrices = [rows for rows in writers if rows.weight.ndim > 1]
    return [replace(rows, row_indices=indices) for rows in matrices for indices in rows.row_indices.split(head_size)]


def build_value_circuit(
    spec: HeadSpec, layout: CodeLayout, head_size: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Returns a head's (coordinate, width) value and output rows, which have equal norms.

    A previous-token head copies the token code to the previous-token entries, and an induction head adds it to the
    token code, which the unembedding reads. Any other head copies a random projection to the free dimensions.
    """
    _, token_basis, previous_basis = layout.split_entries(layout.basis)
    if spec.kind == "previous":
        values, outputs, gain = token_basis[: layout.previous_size], previous_basis, 1.0
    elif spec.kind == "induction":
        values, outputs, gain = token_basis, token_basis, COPY_GAIN
    else:
        rank, gain = min(head_size, len(layout.basis) - layout.size), VALUE_GAIN
        values, outputs = (
            torch.linalg.qr(torch.randn(len(basis), rank, generator=generator)).Q.T @ basis
            for basis in (layout.basis[layout.position_size :], layout.basis[layout.size :])
        )
    padding = (0, 0, 0, head_size - len(values))
    return F.pad(values, padding) * gain**0.5, F.pad(outputs, padding) * gain**0.5
