"""Describes each attention head by its weights, its rotary embedding and its score scale."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cutaway.backends.precision import cast_to_accumulator_dtype
from cutaway.errors import UnsupportedModelError
from cutaway.hooks.network import Network
from cutaway.hooks.sites import RESID_PRE, SCORES, K, Q, Site, V
from cutaway.hooks.weight_rows import (
    WeightRows,
    find_owner_module,
    find_projection_rows,
    make_probe_inputs,
    record_on_random_streams,
)

PROBE_DOT_PRODUCT = 0.25  # small enough that soft-capping barely changes the score


@dataclass(frozen=True)
class HeadWeights:
    """Describes the attention heads of one layer.

    The score of a query at position i and a key at position j is the mask plus
    `scale * (q @ rotation_step^i) . (k @ rotation_step^j)`, where q and k are the outputs of the head's rows.
    """

    query_rows: list[WeightRows]  # by head
    key_rows: list[WeightRows]  # by head; with grouped-query attention, several heads have the same rows
    value_rows: list[WeightRows] | None  # None if the values are not an affine map of the input
    rotation_step: Tensor  # (head size, head size), on the host: the identity, or one position's rotation
    scale: float = 1.0
    is_sequence_first: bool = False  # the projections take (token, batch, width)

    @property
    def head_size(self) -> int:
        return len(self.rotation_step)

    @property
    def is_rotary(self) -> bool:
        return not torch.allclose(self.rotation_step, torch.eye(self.head_size).double(), atol=1e-4)

    def find_heads_sharing_key(self, head: int) -> list[int]:
        """Returns the other heads that use the same key rows as `head`."""
        return [other for other, rows in enumerate(self.key_rows) if other != head and rows is self.key_rows[head]]


def apply_rotary_embedding(vectors: Tensor, rotation_step: Tensor) -> Tensor:
    """Multiplies the vector at position p by `rotation_step` p times. The transposed step inverts the rotation."""
    powers = [torch.eye(len(rotation_step)).to(rotation_step)]
    for _ in range(vectors.shape[-2] - 1):
        powers.append(powers[-1] @ rotation_step)
    return torch.einsum("...ti,tij->...tj", vectors, torch.stack(powers).to(vectors))


def find_head_weights(network: Network, layers: list[int]) -> dict[int, HeadWeights]:
    """Returns the head weights of each of `layers` in a text model.

    Raises:
        UnsupportedModelError: If `HeadWeights` cannot describe a layer's attention.
    """
    validate_query_key_sites(network, layers)
    head_weights: dict[int, HeadWeights] = {}
    inputs: dict[int, Tensor] = {}
    with network.suspend_hooks():
        with record_on_random_streams(network, layers, (Q, K, V)) as cache:
            for layer in layers:
                width = network.blocks[layer].input_shape[-1]
                query_rows, key_rows, value_rows = (
                    find_projection_rows(network, cache[f"blocks.{layer}.{site}"], width) for site in (Q, K, V)
                )
                if not query_rows or not key_rows:
                    raise _build_head_weights_error(
                        network, layer, "normalizes q and k, or does not compute each with one linear map"
                    )
                identity = torch.eye(len(query_rows[0].row_indices)).double()
                head_weights[layer] = HeadWeights(query_rows, key_rows, value_rows, identity)
        # Enough rows to fit a rotation, and more than the tokens in a row, which tells the two axes apart.
        batch_size = max(
            make_probe_inputs(network, 1)["input_ids"].shape[1] + 1,
            *(3 * weights.head_size // len(weights.query_rows) for weights in head_weights.values()),
        )
        with (
            hook_attention_inputs(network, head_weights, inputs.__setitem__),
            record_on_random_streams(network, layers, (Q, K, SCORES), batch_size) as cache,
        ):
            activations = {name: value.detach().cpu().double() for name, value in cache.items()}
    return {
        layer: _measure_score_function(network, layer, weights, inputs.get(layer), activations)
        for layer, weights in head_weights.items()
    }


def _measure_score_function(
    network: Network, layer: int, weights: HeadWeights, inputs: Tensor | None, activations: Mapping[str, Tensor]
) -> HeadWeights:
    """Returns `weights` with the rotation and scale that map `inputs` to the layer's scores. Raises if none do."""
    hooked_q, hooked_k, scores = (activations[f"blocks.{layer}.{site}"] for site in (Q, K, SCORES))
    shape = (*hooked_q.shape[:2], weights.query_rows[0].width)
    if inputs is None or inputs.shape not in (shape, (shape[1], shape[0], shape[2])):
        raise _build_head_weights_error(network, layer, "does not pass its stream to the module that computes q and k")
    is_sequence_first = inputs.shape != shape
    inputs = F.pad(inputs.detach().transpose(0, int(is_sequence_first)).cpu().double(), (0, 1), value=1.0)
    q, k = (
        torch.einsum("btw,hsw->bths", inputs, torch.stack([rows.read_weights() for rows in head_rows]).to(inputs))
        for head_rows in (weights.query_rows, weights.key_rows)
    )
    unrotated = torch.cat([q[:, 1], k[:, 1]]).flatten(0, 1)
    rotated = torch.cat(  # some models scale q before its hook point
        [hooked[:, 1] * values[:, 0].norm() / hooked[:, 0].norm() for hooked, values in ((hooked_q, q), (hooked_k, k))]
    ).flatten(0, 1)
    rotation_step = weights.rotation_step
    if (rotated - unrotated).norm() > 1e-4 * unrotated.norm():
        left, _, right = torch.linalg.svd(torch.linalg.pinv(unrotated) @ rotated)
        rotation_step = left @ right
    q, k = (apply_rotary_embedding(values.transpose(1, 2), rotation_step) for values in (q, k))
    measured, predicted = _compute_last_score_difference(scores), _compute_last_score_difference(q @ k.mT)
    scale = (measured * predicted).sum() / predicted.square().sum()
    if not (measured - scale * predicted).norm() <= 0.02 * measured.norm():
        raise _build_head_weights_error(network, layer, "adds other terms to the dot product of q and k")
    return replace(weights, rotation_step=rotation_step, scale=float(scale), is_sequence_first=is_sequence_first)


def measure_attention_scale(network: Network, layer: int) -> tuple[float, bool]:
    """Returns the factor that scales q . k, as read at their hook points, and whether the scores have other terms."""

    def measure_score_difference(dot_product: float) -> Tensor:
        def set_last_token(value: Tensor, site: Site) -> Tensor:
            edited = torch.zeros_like(value)
            edited[:, -1] = (dot_product / value.shape[-1]) ** 0.5
            return edited

        edits, scores_name = {f"blocks.{layer}.{site}": set_last_token for site in (Q, K)}, f"blocks.{layer}.{SCORES}"
        with network.suspend_hooks(), network.hooks(edits), network.record(scores_name) as cache:
            network(make_probe_inputs(network, 1), stop=layer)
        return _compute_last_score_difference(cast_to_accumulator_dtype(cache[scores_name]))

    other_terms = measure_score_difference(0)
    return float((measure_score_difference(PROBE_DOT_PRODUCT) - other_terms).mean() / PROBE_DOT_PRODUCT), bool(
        other_terms.any()
    )


def validate_query_key_sites(network: Network, layers: list[int]) -> None:
    """Raises `UnsupportedModelError` if any of `layers` has no query and key hook points."""
    for layer in layers:
        if Q not in network.blocks[layer].site_locators:
            raise _build_head_weights_error(network, layer, "has no query and key hook points")


@contextmanager
def hook_attention_inputs(
    network: Network, weights_by_layer: Mapping[int, HeadWeights], callback: Callable[[int, Tensor], object]
) -> Iterator[None]:
    """Calls `callback(layer, input)` with the (batch, token, width) input of q and k, before either is computed."""
    pending_layer: int | None = None

    def start_layer(stream: Tensor, site: Site) -> None:
        nonlocal pending_layer
        pending_layer = site.layer

    def read_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal pending_layer
        if pending_layer is not None and pending_layer in weights_by_layer:
            layer, pending_layer = pending_layer, None
            inputs = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
            callback(layer, inputs.transpose(0, 1) if weights_by_layer[layer].is_sequence_first else inputs)

    parameters = {rows.weight for item in weights_by_layer.values() for rows in (*item.query_rows, *item.key_rows)}
    with ExitStack() as stack:
        stack.enter_context(network.hooks({f"*.{RESID_PRE}": start_layer}, optional=True))
        for module in {find_owner_module(network, weight) for weight in parameters}:
            stack.enter_context(module.register_forward_pre_hook(read_input, with_kwargs=True))
        yield


def _compute_last_score_difference(scores: Tensor) -> Tensor:
    """Returns the difference between the last query's scores for the last two keys.

    Every mask leaves these two keys visible, and the difference cancels a constant offset in the row.
    """
    last = scores.shape[-2] - 1  # a further column is an attention sink
    return scores[..., last, last] - scores[..., last, last - 1]


def _build_head_weights_error(network: Network, layer: int, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Block {layer} of {type(network.module).__name__} {cause}, so its heads cannot be read or written "
        "as weights. The method 'mimic' trains them instead, and needs no donor."
    )
