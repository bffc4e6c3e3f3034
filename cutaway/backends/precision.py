"""Controls floating-point precision: float32 without TF32, half-precision products, and float64 where supported."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutaway.backends.devices import get_device_tuning_parameters
from cutaway.backends.kernels import enable_onednn_linear

HALF_DTYPES = (torch.bfloat16, torch.float16)


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """Returns `tensor` in float32, or unchanged if it is float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@cache
def get_accumulator_dtype(device: torch.device) -> torch.dtype:
    """Returns float64, or float32 on a device without float64, such as MPS."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def cast_to_accumulator_dtype(tensor: Tensor) -> Tensor:
    """Returns `tensor` in the widest floating-point dtype that its device supports."""
    return tensor.to(get_accumulator_dtype(tensor.device))


def to_float64(tensor: Tensor) -> Tensor:
    """Returns `tensor` in float64: on its device if that supports float64, and otherwise on the host."""
    return (tensor if get_accumulator_dtype(tensor.device) == torch.float64 else tensor.cpu()).to(torch.float64)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Computes float32 products and convolutions in full float32, and restores the caller's settings on exit.

    From version 2.9 torch has per-operation settings beside the two global ones. Its getters raise if the two
    kinds disagree, so both are set.
    """
    precisions = [(setting, setting.fp32_precision) for setting in _list_fp32_precision_settings()]
    with ExitStack() as stack:
        stack.callback(_restore_fp32_precision_settings, precisions)
        _override_setting(stack, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest")
        _override_setting(stack, torch._C._get_cudnn_allow_tf32, torch._C._set_cudnn_allow_tf32, False)
        for setting, _ in precisions:
            if setting.fp32_precision not in ("ieee", "none"):
                setting.fp32_precision = "ieee"
        yield


@cache
def _list_fp32_precision_settings() -> list[Any]:
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return []
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    return [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]


def _override_setting(
    stack: ExitStack, get_value: Callable[[], Any], set_value: Callable[[Any], Any], value: Any
) -> None:
    with suppress(RuntimeError):  # the caller uses the per-operation settings
        if (previous := get_value()) != value:
            stack.callback(set_value, previous)
            set_value(value)


def _restore_fp32_precision_settings(precisions: list[tuple[Any, str]]) -> None:
    for setting, precision in precisions:
        for candidate in ("none", precision):  # "none" inherits, which the getter cannot tell from an explicit value
            if setting.fp32_precision != precision:
                setting.fp32_precision = candidate


def uses_half_matmul(weight: Tensor) -> bool:
    """Returns whether `weight` is in half precision and its device multiplies that faster than float32."""
    return weight.dtype in HALF_DTYPES and get_device_tuning_parameters(weight.device).has_tensor_cores


def apply_linear_with_float32_output(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Applies a linear layer with a float32 result, because half-precision logits would hide a small KL divergence.

    Tensor cores multiply in the precision of `weight` and accumulate in float32. Other devices upcast the operands.
    """
    if not uses_half_matmul(weight):
        with enable_onednn_linear():
            return F.linear(
                upcast_to_float32(rows), upcast_to_float32(weight), None if bias is None else upcast_to_float32(bias)
            )
    rows = rows.to(weight.dtype)
    if torch.is_grad_enabled() and (rows.requires_grad or weight.requires_grad):
        return F.linear(rows, weight, bias).float()  # `out_dtype` has no derivative
    product = _select_half_matmul(weight.device, weight.dtype)(rows.flatten(0, -2), weight.T)
    return (product if bias is None else product.add_(bias)).unflatten(0, rows.shape[:-1])


@cache
def _select_half_matmul(device: torch.device, dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor]:
    multiply = partial(torch.mm, out_dtype=torch.float32)  # CUDA, from torch 2.8
    try:
        multiply(*torch.ones(2, 8, 8, dtype=dtype, device=device))
    except (TypeError, RuntimeError):
        return matmul_with_error_compensation
    return multiply


def matmul_with_error_compensation(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies half-precision matrices into float32. A second product recovers the rounding error of the first."""
    rounded = left @ right
    return rounded.float().add_(torch.addmm(rounded, left, right, beta=-1))


def get_training_dtype(device: torch.device) -> torch.dtype:
    """Returns bfloat16 if `device` multiplies it natively, and otherwise float32."""
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_native_bfloat16 else torch.float32
