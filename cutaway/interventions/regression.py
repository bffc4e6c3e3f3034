"""Fits query and key weights by ridge regression from the recipient's residual stream to target queries and keys.

This is how 'graft' and 'plant' initialize heads if the recipient's embeddings stay as they are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.backends.precision import to_float64
from cutaway.data.batching import Batch
from cutaway.data.texts import TextDataset
from cutaway.hooks.head_weights import HeadWeights, apply_rotary_embedding, hook_attention_inputs
from cutaway.hooks.weight_rows import WeightRows
from cutaway.models.model import Model

RIDGE_PENALTY = 1e-3  # relative to the mean variance of the inputs
TOKENS_PER_SOLVE = 4096

QueryKeyPair = tuple[Tensor, Tensor]
# Maps a host batch to each head's (batch, token, any width) queries and keys, whose dot products are its scores.
TargetFunction = Callable[[Batch, HeadWeights], list[QueryKeyPair]]


def fit_head_weights(
    recipient: Model,
    weights_by_layer: dict[int, HeadWeights],
    head_indices: Sequence[int],
    texts: TextDataset,
    compute_targets: TargetFunction,
) -> None:
    """Fits the heads `head_indices` of each layer in place, in one forward pass over `texts`.

    Each layer is solved immediately before it runs, so later layers are fitted to the residual stream that the new
    heads produce. Blocks that share weights get one solution for all their depths.
    """
    moments = {weights.key_rows[0].weight: RegressionMoments() for weights in weights_by_layer.values()}

    def solve_layer(layer: int, hidden_states: Tensor) -> None:
        weights = weights_by_layer[layer]
        targets = [target for pair in compute_targets(batch, weights) for target in pair]
        if weights.is_rotary:
            targets = [apply_rotary_embedding(target, weights.rotation_step.T) for target in targets]
        has_bias = weights.query_rows[0].bias is not None and weights.key_rows[0].bias is not None
        samples = (
            select_by_mask(values, batch.inputs["attention_mask"]) for values in (hidden_states, torch.cat(targets, -1))
        )
        solution, output_moment = moments[weights.key_rows[0].weight].update_and_solve(*samples, has_bias=has_bias)
        columns = torch.arange(len(output_moment)).split([target.shape[-1] for target in targets])
        for head, q_columns, k_columns in zip(head_indices, columns[::2], columns[1::2], strict=True):
            projections = solution[:, q_columns], solution[:, k_columns]
            if not weights.is_rotary:  # a rotary embedding assigns each coordinate a fixed frequency
                projections = truncate_qk_rank(
                    projections,
                    (output_moment[q_columns][:, q_columns], output_moment[k_columns][:, k_columns]),
                    weights.head_size,
                )
            write_head_weights(weights.query_rows[head], weights.key_rows[head], projections, weights.scale)

    with hook_attention_inputs(recipient, weights_by_layer, solve_layer):
        for batch in texts.iter_batches(plan_regression_batches(texts)):
            recipient(batch.inputs, stop=max(weights_by_layer))


@dataclass
class RegressionMoments:
    """Accumulates X^T X and X^T Y over tokens, for hidden states X with a bias column appended, and targets Y."""

    gram: Tensor | float = 0.0
    cross_moment: Tensor | float = 0.0

    def update_and_solve(self, hidden_states: Tensor, targets: Tensor, *, has_bias: bool) -> tuple[Tensor, Tensor]:
        """Returns the (width + 1, target) ridge solution over all tokens so far, and its outputs' second moments."""
        inputs = F.pad(hidden_states.float(), (0, 1), value=float(has_bias)).T.contiguous()
        self.gram = self.gram + F.linear(inputs, inputs)
        self.cross_moment = self.cross_moment + F.linear(inputs, targets.T)
        gram, cross_moment = to_float64(self.gram), to_float64(self.cross_moment)
        centered_squares = gram.diagonal()[:-1] - gram[-1, :-1] ** 2 / gram[-1, -1].clamp(min=1)
        gram.diagonal().add_(RIDGE_PENALTY * centered_squares.mean())
        solution = torch.cholesky_solve(cross_moment, torch.linalg.cholesky(gram))
        return solution, solution.T @ cross_moment


def select_by_mask(values: Tensor, mask: Tensor) -> Tensor:
    """Returns `values[mask]` for a (batch, token) mask on the host, without a device synchronization."""
    return values.flatten(0, 1)[mask.flatten().nonzero()[:, 0].to(values.device)]


def plan_regression_batches(texts: TextDataset) -> list[list[int]]:
    """Groups texts of similar length, then merges adjacent groups, because each batch costs one solve per layer.

    The fit depends slightly on the batches, so this does not use `make_batch_indices`, which varies with the device.
    """
    singletons = [[index] for index in sorted(range(len(texts)), key=texts.get_token_count, reverse=True)]
    return merge_batches(
        texts, merge_batches(texts, singletons, TOKENS_PER_SOLVE // 4, length_tolerance=1), TOKENS_PER_SOLVE
    )


def merge_batches(
    texts: TextDataset, groups: list[list[int]], max_tokens: int, length_tolerance: int = 0
) -> list[list[int]]:
    """Merges adjacent `groups` of similar length, longest first, into batches of at most `max_tokens` with padding."""
    batches: list[list[int]] = []
    for group in groups:
        padded_length = texts.get_token_count(batches[-1][0]) if batches else 0
        has_similar_length = texts.get_token_count(group[-1]) >= (
            0.8 * padded_length - length_tolerance if texts.allows_padding else padded_length
        )
        if batches and has_similar_length and (len(batches[-1]) + len(group)) * padded_length <= max_tokens:
            batches[-1] += group
        else:
            batches.append(group)
    return batches


def truncate_qk_rank(projections: QueryKeyPair, moments: QueryKeyPair, rank: int) -> QueryKeyPair:
    """Truncates both projections to the top `rank` singular directions of their score matrix, with equal norms."""
    moment_roots = []
    for moment in moments:
        eigenvalues, eigenvectors = torch.linalg.eigh(moment)
        moment_roots.append(eigenvectors * eigenvalues.clamp(min=0).sqrt())
    u, singular_values, vh = torch.linalg.svd(moment_roots[0].T @ moment_roots[1])
    scales = singular_values[:rank].clamp(min=1e-9 * singular_values[0] + 1e-30).rsqrt()
    return (
        projections[0] @ moment_roots[1] @ vh[:rank].T * scales,
        projections[1] @ moment_roots[0] @ u[:, :rank] * scales,
    )


def write_head_weights(query_rows: WeightRows, key_rows: WeightRows, projections: QueryKeyPair, scale: float) -> None:
    """Writes one head's projections, compensating for the attention `scale`.

    Unused coordinates get zero query weights and retain their key weights, so they add nothing to a score but still
    receive gradients.
    """
    rank = projections[0].shape[1]
    query_weights, key_weights = torch.zeros_like(query_rows.read_weights()), key_rows.read_weights()
    query_weights[:rank], key_weights[:rank] = (matrix.T.to(key_weights) / scale**0.5 for matrix in projections)
    query_rows.write_weights(query_weights)
    key_rows.write_weights(key_weights)
