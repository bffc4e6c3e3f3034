"""Validates that hooking, replaying and stacking preserve the output of a model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor, nn

from cutaway.backends.memory import is_out_of_memory
from cutaway.backends.precision import to_float64
from cutaway.errors import CutawayError, UnsupportedModelError, get_error_first_line
from cutaway.hooks.blocks import Block
from cutaway.hooks.manager import HookCallback
from cutaway.hooks.replay import ReplayPlan, Variant, zero_branch
from cutaway.hooks.sites import BRANCH_OUT, RESID_POST, RESID_PRE, Site
from cutaway.hooks.stacking import Inputs
from cutaway.hooks.sweep import SweepRunner

DEFAULT_TOLERANCE = 1e-3
HALF_PRECISION_TOLERANCES = {torch.bfloat16: 0.2, torch.float16: 0.03}


class HookedNetwork(Protocol):
    """The members of `Network` that validation uses."""

    module: nn.Module
    example: Inputs
    blocks: list[Block]

    @property
    def dtype(self) -> torch.dtype: ...

    def __call__(self, inputs: Inputs) -> Tensor: ...

    def hooks(self, callbacks: Mapping[str, HookCallback]) -> AbstractContextManager[None]: ...

    def sweep(self, inputs: Inputs, variants: Sequence[Variant], *, stack_size: int | None) -> Iterator[Tensor]: ...

    def plan_variant(self, variant: Variant) -> ReplayPlan: ...


def outputs_match(actual: Tensor, expected: Tensor, dtype: torch.dtype, tolerance: float = DEFAULT_TOLERANCE) -> bool:
    """Returns whether the relative L2 error of `actual` is at most `tolerance`, over the finite elements of `expected`.

    For a half-precision `dtype`, its entry in `HALF_PRECISION_TOLERANCES` replaces `tolerance`.
    """
    if actual.shape != expected.shape:
        return False
    is_finite = expected.isfinite()
    actual, expected = to_float64(actual[is_finite]), to_float64(expected[is_finite])
    tolerance = HALF_PRECISION_TOLERANCES.get(dtype, tolerance)
    return bool((actual - expected).norm() <= tolerance * expected.norm())


def validate_identity_hooks(network: HookedNetwork, expected: Tensor) -> None:
    """Raises `UnsupportedModelError` unless identity hooks at all hook points reproduce the unhooked output."""
    model_name = type(network.module).__name__
    try:
        with network.hooks({"*": lambda value, site: value}):
            actual = network(network.example)
    except (RuntimeError, CutawayError) as error:
        raise UnsupportedModelError(f"{model_name} cannot be instrumented: {get_error_first_line(error)}") from error
    # The fused kernel can mask a NaN that hooked attention propagates. Such a model must load, so `diff` can report it.
    if not outputs_match(actual, expected, network.dtype) and all(
        weight.isfinite().all() for weight in network.module.parameters()
    ):
        raise UnsupportedModelError(
            f"{model_name} gives a different output with identity hooks, or is random in evaluation mode."
        )


def validate_block_replay(network: HookedNetwork) -> None:
    """Compares replays with native forward passes: of the unmodified model, and with one block deleted by hooks.

    Deletions detect stale side inputs, such as keys that one block passes to another. Only the first, middle and last
    deletable blocks are tested, as representatives of the rest.

    Raises:
        UnsupportedModelError: If a replay fails or its output differs.
    """
    model_name, blocks = type(network.module).__name__, network.blocks
    deletable_layers = [
        layer for layer, block in enumerate(blocks) if block.is_skippable or BRANCH_OUT in block.site_locators
    ]
    tested_layers = (
        sorted({deletable_layers[index] for index in (0, len(deletable_layers) // 2, -1)}) if deletable_layers else []
    )
    expected_outputs = [network(network.example)]
    for layer in tested_layers:
        with network.hooks(build_deletion_hooks(layer, blocks[layer].is_skippable)):
            expected_outputs.append(network(network.example))
    variants = [
        Variant(),
        *(
            Variant([other_layer for other_layer in range(len(blocks)) if other_layer != layer])
            for layer in tested_layers
        ),
    ]
    try:
        outputs = list(network.sweep(network.example, variants, stack_size=1))
    except (RuntimeError, TypeError, KeyError, IndexError, AttributeError) as error:
        raise UnsupportedModelError(
            f"{model_name}'s blocks cannot be replayed: {get_error_first_line(error)}"
        ) from error
    conditions = ["with no block deleted", *(f"with block {layer} deleted" for layer in tested_layers)]
    for condition, actual, expected in zip(conditions, outputs, expected_outputs, strict=True):
        if not outputs_match(actual, expected, network.dtype):
            raise UnsupportedModelError(
                f"{model_name}'s blocks cannot be replayed: {condition}, "
                f"{_format_mismatch(actual, expected, network.dtype)}. "
                "The blocks share state other than the residual stream."
            )


def is_stacking_equivalent(
    network: HookedNetwork, build_sweep: Callable[[Sequence[ReplayPlan]], SweepRunner[Sequence[Tensor]]]
) -> bool:
    """Returns whether variants give the same outputs stacked as unstacked.

    They do not if the model mixes the rows of a batch, or if an activation's batch axis is not axis 0. The test
    variants join the stack at different blocks, and edit every hook point of the first and the last block.
    """
    last_layer = len(network.blocks) - 1
    edited_sites = [f"blocks.{last_layer}.*", f"blocks.{last_layer // 2}.{RESID_POST}", "blocks.0.*"]
    variants = [Variant(), *(Variant(edits={name: _perturb_activation}) for name in edited_sites)]
    plans = [network.plan_variant(variant) for variant in variants]
    try:
        expected_outputs = list(chain.from_iterable(build_sweep(plans).run_unstacked()))
        sweep = build_sweep(plans)
        stacked_outputs = [*sweep.run_stack(range(1)), *sweep.run_stack(range(1, len(plans)))]
    except (RuntimeError, CutawayError) as error:
        if is_out_of_memory(error):
            raise
        return False
    output_pairs = zip(chain.from_iterable(stacked_outputs), expected_outputs, strict=True)
    return not sweep.stacking_failed and all(
        outputs_match(actual, expected, network.dtype) for actual, expected in output_pairs
    )


def _perturb_activation(value: Tensor, site: Site) -> Tensor:
    """Halves every second element of the last axis. A normalization layer would undo a uniform scale."""
    value = value.clone()
    value[..., ::2] *= 0.5
    return value


def build_deletion_hooks(layer: int, is_skippable: bool) -> dict[str, HookCallback]:
    """Returns hooks that delete block `layer`: they output its input if `is_skippable`, else zero its branch."""
    if not is_skippable:
        return {f"blocks.{layer}.{BRANCH_OUT}": zero_branch}
    block_inputs: list[Tensor] = []

    def store_input(value: Tensor, site: Site) -> None:
        block_inputs.append(value.clone())

    return {
        f"blocks.{layer}.{RESID_PRE}": store_input,
        f"blocks.{layer}.{RESID_POST}": lambda value, site: block_inputs.pop(),
    }


def _format_mismatch(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> str:
    """Describes why `outputs_match` is false at its default tolerance."""
    if actual.shape != expected.shape:
        return f"the output has shape {tuple(actual.shape)} instead of {tuple(expected.shape)}"
    is_finite = expected.isfinite()
    actual, expected = to_float64(actual[is_finite]), to_float64(expected[is_finite])
    relative_error = float((actual - expected).norm() / expected.norm())
    tolerance = HALF_PRECISION_TOLERANCES.get(dtype, DEFAULT_TOLERANCE)
    return f"the relative error {relative_error:.1e} exceeds the tolerance {tolerance:.0e}"
