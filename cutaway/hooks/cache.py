"""Stores the activations of `Network.record` and `Network.record_sweep`, and computes their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutaway.backends.precision import disable_tf32
from cutaway.errors import raise_unless
from cutaway.hooks.sites import Site
from cutaway.hooks.sweep import split_outputs


class Cache(dict[str, Tensor]):
    """Maps hook point names to recorded activations.

    Args:
        grad: Keep the activations in the autograd graph, for `gradients`.
    """

    def __init__(self, grad: bool = False) -> None:
        super().__init__()
        self.requires_grad = grad

    def store_activation(self, value: Tensor, site: Site) -> Tensor | None:
        """Stores `value` under `site.name`. This is the hook callback that `Network.record` registers."""
        if not self.requires_grad:
            self[site.name] = value.detach().clone()  # the model may later modify it in place
            return None
        # Returning the recorded tensor makes the loss depend on it; the model receives a copy.
        # A separate view excludes gradients from the tensor's other consumers, which a shortcut's input has.
        self[site.name] = value.view_as(value) if value.requires_grad else value.detach().requires_grad_()
        return self[site.name]

    def make_recorder(self) -> Callable[[Tensor, Site], Tensor | None]:
        """Wraps `store_activation` in a unique callable, so that a sweep never reuses a recorded step."""
        return partial(self.store_activation)

    def gradients(self, loss: Tensor) -> dict[str, Tensor]:
        """Computes the gradient of `loss` with respect to every recorded activation.

        The parameters' `.grad` attributes are not modified, and the graph is retained for further calls.

        Args:
            loss: A scalar computed from the recorded forward pass.

        Returns:
            The gradients by hook point name. A gradient is zero if `loss` does not depend on the activation.

        Raises:
            CutawayError: If the cache was recorded without `grad=True`.
        """
        raise_unless(self.requires_grad, "Gradients need a cache that was recorded with `grad=True`.")
        return compute_gradients(loss, [self], retain_graph=True)[0]

    def to_activation_cache(self, bridge: Any = None) -> Any:
        """Converts the cache to TransformerLens's format.

        Args:
            bridge: The model's `TransformerBridge`. Only the `ActivationCache` methods that read weights need it.

        Returns:
            A `transformer_lens.ActivationCache` of the same tensors.

        Raises:
            CutawayError: If TransformerLens is not installed.
        """
        raise_unless(
            find_spec("transformer_lens"),
            "to_activation_cache() needs TransformerLens, an optional dependency. Run 'pip install transformer-lens'.",
        )
        from transformer_lens import ActivationCache

        return ActivationCache(dict(self), bridge)


class RecordedRun(NamedTuple):
    """Holds one variant's results from `Network.record_sweep`.

    Attributes:
        output: The model's output, detached from the autograd graph.
        cache: The activations by hook point name.
        gradients: The gradients by hook point name. Empty unless `loss` was given.
    """

    output: Tensor
    cache: Cache
    gradients: dict[str, Tensor]


def compute_gradients(loss: Tensor, caches: Sequence[Cache], retain_graph: bool) -> list[dict[str, Tensor]]:
    """Returns the gradient of `loss` with respect to each cache's activations, from one backward pass."""
    activations = [activation for cache in caches for activation in cache.values()]
    if not activations:
        return [{} for _ in caches]
    with disable_tf32():
        gradients = iter(torch.autograd.grad(loss, activations, retain_graph=retain_graph, materialize_grads=True))
    return [{name: next(gradients) for name in cache} for cache in caches]


def collect_recorded_runs(
    caches: Sequence[Cache], loss: Callable[[Tensor], Tensor] | None, indices: range, output: Tensor
) -> list[RecordedRun]:
    """Returns the results of the stack of variants at `indices`, and clears their `caches` to bound memory use."""
    stack_caches = [caches[index] for index in indices]
    gradients: list[dict[str, Tensor]] = [{} for _ in indices]
    if loss is not None:
        with torch.enable_grad():
            losses = [loss(rows) for rows in split_outputs(indices, output)]
            for variant_loss in losses:
                raise_unless(
                    variant_loss.numel() == 1, f"`loss` must return a scalar, got shape {tuple(variant_loss.shape)}."
                )
            # No variant's loss depends on another's rows, so the gradient of the sum separates by variant.
            gradients = compute_gradients(torch.stack(losses).sum(), stack_caches, retain_graph=False)
    runs = []
    for rows, cache, site_gradients in zip(
        split_outputs(indices, output.detach()), stack_caches, gradients, strict=True
    ):
        runs.append(RecordedRun(rows, Cache(), site_gradients))
        runs[-1].cache.update((name, value.detach()) for name, value in cache.items())
        cache.clear()
    return runs
