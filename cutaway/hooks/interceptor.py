"""Runs hooks inside one block call by intercepting its torch operations."""

from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cutaway.backends.precision import upcast_to_float32
from cutaway.errors import UnsupportedModelError
from cutaway.hooks.attention import (
    HookRunner,
    PatternMode,
    run_head_major_hooks,
    run_hooked_attention,
    run_per_head_hooks,
)
from cutaway.hooks.blocks import Block
from cutaway.hooks.graph import (
    CallArguments,
    copy_without_dispatch_check,
    get_operation_kind,
    get_tensor_shape,
    is_residual_addition,
)
from cutaway.hooks.sites import ATTENTION_SITES, NEURONS, OUTPUT_OPERAND, PATTERN, OperandLocator, Q, V


class OperationInterceptor(TorchFunctionMode):
    """Counts the operations of one block call by kind, and runs hooks on those that `block.site_locators` selects."""

    def __init__(
        self,
        block: Block,
        hooked_sites: Collection[str],
        pattern_mode: PatternMode,
        run_hooks: HookRunner,
        stream: Tensor,
    ) -> None:
        super().__init__()
        self.block, self.stream_shape = block, tuple(stream.shape)
        self.run_hooks: HookRunner = partial(run_head_major_hooks, run_hooks) if block.is_head_major else run_hooks
        self.changes_shape = block.input_shape != block.output_shape
        self.pattern_mode = pattern_mode
        self.operation_counts: Counter[str] = Counter()
        # Scores are upcast at one operation and downcast at another, so all attention sites are intercepted together.
        intercepted_sites = {
            *hooked_sites,
            *(ATTENTION_SITES if any(site in hooked_sites for site in ATTENTION_SITES) else ()),
        }
        self.sites_by_operation: dict[tuple[str, int], dict[str, OperandLocator]] = {}
        for locators in (block.site_locators, *block.head_locators):
            for site, locator in locators.items():
                if site in intercepted_sites:
                    self.sites_by_operation.setdefault((locator.kind, locator.ordinal), {})[site] = locator

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = get_operation_kind(function)
        call = CallArguments.from_operation(kind, args, kwargs)
        if kind in (None, "weights"):
            return function(*args, **call.kwargs)
        if kind == "composite":
            with self:
                return copy_without_dispatch_check(function)(*args, **call.kwargs)
        operand_keys = call.get_operand_keys(function)
        if kind == "add" and not is_residual_addition(
            [get_tensor_shape(call.get(key)) for key in operand_keys], self.stream_shape, self.changes_shape
        ):
            return function(*args, **call.kwargs)
        sites = self.sites_by_operation.get((kind, self.operation_counts[kind]), {})
        self.operation_counts[kind] += 1
        if sites and kind == "fused":
            return self.run_fused_attention(function, call, operand_keys)
        for site, locator in sites.items():
            if locator.operand_index != OUTPUT_OPERAND:
                key = operand_keys[locator.operand_index]
                call = call.replace_argument(key, self.run_site_hooks(site, call.get(key), locator.axes))
        if Q in sites:
            for key in {0, *operand_keys} if call.args and kind == "matmul" else operand_keys:
                call = call.replace_argument(key, upcast_to_float32(call.get(key)))
        if V in sites:
            value_key, pattern_key = (operand_keys[sites[site].operand_index] for site in (V, PATTERN))
            call = call.replace_argument(pattern_key, call.get(pattern_key).to(call.get(value_key).dtype))
        output = function(*call.args, **call.kwargs)
        for site, locator in sites.items():
            if locator.operand_index == OUTPUT_OPERAND:
                output = self.run_site_hooks(site, output, locator.axes)
        return output

    def run_fused_attention(self, kernel: Any, call: CallArguments, operand_keys: list[int | str]) -> Tensor:
        """Runs `scaled_dot_product_attention` with hooks. Operands of shape (batch x head, token, size) are split."""
        if call.get(operand_keys[0]).ndim == 4:
            return run_hooked_attention(kernel, self.run_hooks, self.pattern_mode, *call.args, **call.kwargs)
        for key in (*operand_keys, 3 if len(call.args) > 3 else "attn_mask"):
            if isinstance(operand := call.get(key), Tensor) and operand.ndim == 3 and len(operand) > 1:
                call = call.replace_argument(key, operand.unflatten(0, (self.stream_shape[0], -1)))
            elif key in operand_keys:
                call = call.replace_argument(key, operand[None])
        return run_hooked_attention(kernel, self.run_hooks, self.pattern_mode, *call.args, **call.kwargs).flatten(0, 1)

    def validate_addition_count(self) -> None:
        """Checks, after the block returns, that it ran as many residual additions as it did when traced.

        Raises:
            UnsupportedModelError: If the counts differ, because a hook may then have received the wrong tensor.
        """
        if (
            any(kind == "add" for kind, _ in self.sites_by_operation)
            and self.operation_counts["add"] != self.block.addition_count
        ):
            raise UnsupportedModelError(
                f"The branches of {self.block.path} change with its input, so hooks cannot locate them: "
                f"it ran {self.operation_counts['add']} residual additions, expected {self.block.addition_count}."
            )

    def run_site_hooks(self, site: str, value: Tensor, axes: tuple[int, ...] = ()) -> Tensor:
        """Runs the hooks of `site` on `value`, converted to the documented layout and back."""
        if site in ATTENTION_SITES:
            head_count = 1 if self.block.head_locators else self.block.head_count
            value = value.permute(axes) if axes else value
            value = run_per_head_hooks(self.run_hooks, site, value, self.stream_shape[0], head_count)
            return value.movedim(tuple(range(len(axes))), axes) if axes else value
        if self.block.is_sequence_first:
            activation = value.reshape(self.stream_shape[1], self.stream_shape[0], -1).transpose(0, 1)
            return self.run_hooks(site, activation).transpose(0, 1).reshape(value.shape)
        if value.ndim < len(self.stream_shape):  # the branch flattened the batch and token axes
            return self.run_hooks(site, value.reshape(*self.stream_shape[:-1], -1)).reshape(value.shape)
        return self.run_hooks(site, value)

    def run_neuron_hooks(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        with disable_interception():
            return (self.run_site_hooks(NEURONS, args[0]), *args[1:])


def disable_interception() -> Any:
    """Disables interception, so that a user hook's operations are not counted as the block's."""
    return torch._C.DisableTorchFunction()
