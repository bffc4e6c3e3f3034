"""Provides faster linear and convolution kernels for cases in which torch's default is slow.

On x86, torch dispatches float32 matrix products to MKL, which runs at half speed on AMD processors. oneDNN, which
torch also includes, does not. Both compute in full float32, so results differ only by rounding.
"""

import platform
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cutaway.backends.devices import get_device_tuning_parameters

MIN_ONEDNN_MULTIPLICATIONS = 1 << 21  # below this, oneDNN's setup costs more than it saves
# oneDNN compiles and caches 0.5 MB of code per input shape, and texts of mixed lengths produce hundreds of shapes.
# After MAX_UNPADDED_ROW_COUNTS distinct row counts, new ones are padded to an aligned size, which costs a copy.
MAX_UNPADDED_ROW_COUNTS, ROW_PADDING_MULTIPLE = 96, 64
_unpadded_row_counts: set[int] = set()


@cache
def is_onednn_faster() -> bool:
    has_libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_libraries and torch.backends.cpu.get_cpu_capability() == "AVX512" and is_amd_processor()


def is_amd_processor() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return "AuthenticAMD" in (cpuinfo.read_text() if cpuinfo.exists() else platform.processor())


def enable_onednn_linear() -> AbstractContextManager[Any]:
    """Returns a context manager that runs linear layers with oneDNN, if that is faster on this processor.

    `torch.backends.mkldnn.enabled = False` disables it.
    """
    return _OneDnnLinearMode() if is_onednn_faster() and torch.backends.mkldnn.enabled else nullcontext()


def _run_onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    row_count = input.shape[:-1].numel()
    if len(_unpadded_row_counts) < MAX_UNPADDED_ROW_COUNTS:
        _unpadded_row_counts.add(row_count)
    padding_count = -row_count % min(ROW_PADDING_MULTIPLE, 1 << (row_count - 1).bit_length())
    if padding_count and row_count not in _unpadded_row_counts:
        padded = torch.cat([input.flatten(0, -2), input.new_zeros(padding_count, input.shape[-1])])
        return _run_onednn_linear(padded, weight, bias)[:row_count].unflatten(0, input.shape[:-1])
    is_dense = weight.is_contiguous() or weight.T.is_contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(input, weight if is_dense else weight.contiguous(), bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input, weight)
        return _run_onednn_linear(input, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = context.saved_tensors
        needs_input_grad, needs_weight_grad, needs_bias_grad = context.needs_input_grad
        # Second derivatives need a differentiable backward pass.
        linear: Any = torch.nn.functional.linear if torch.is_grad_enabled() else _run_onednn_linear
        return (
            linear(gradient, weight.T) if needs_input_grad else None,
            linear(gradient.T, input.T) if needs_weight_grad else None,
            gradient.sum(0) if needs_bias_grad else None,
        )


def _try_onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Returns `F.linear(input, weight, bias)` from oneDNN, or None if the operands are unsupported or too small."""
    tensors = (input, weight) if bias is None else (input, weight, bias)
    is_supported = all(
        type(tensor) in (Tensor, torch.nn.Parameter)
        and (tensor.dtype, tensor.layout, tensor.is_cpu) == (torch.float32, torch.strided, True)
        for tensor in tensors
    )
    if not is_supported or input.ndim < 2 or weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    if input.numel() * len(weight) < MIN_ONEDNN_MULTIPLICATIONS or torch.is_autocast_enabled("cpu"):
        return None
    if torch._C._are_functorch_transforms_active():
        return None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _OneDnnLinear.apply(input.flatten(0, -2), weight, bias).unflatten(0, input.shape[:-1])
    return _run_onednn_linear(input, weight, bias)


class _OneDnnLinearMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, kwargs = None, kwargs or {}
        if function is torch.nn.functional.linear:
            output = _try_onednn_linear(*args, **kwargs)
        elif function is torch.addmm and not kwargs:  # GPT-2's Conv1D
            output = _try_onednn_linear(args[1], args[2].T, args[0])
        return function(*args, **kwargs) if output is None else output


class TunedConvolution:
    """Applies a fixed `weight` and `bias` with the stride, padding, dilation and groups of `layer`.

    Uses the memory format and the kernel that are fastest on the device of `weight`.
    """

    def __init__(self, layer: nn.Conv2d, weight: Tensor, bias: Tensor) -> None:
        self.memory_format = get_device_tuning_parameters(weight.device).convolution_layout
        self.layer, self.weight, self.bias = layer, weight.contiguous(memory_format=self.memory_format), bias
        self.geometry = (layer.padding, layer.stride, layer.dilation, layer.groups)
        self._last_shape, self._packed_weight = torch.Size(), self.weight

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs, layer = inputs.contiguous(memory_format=self.memory_format), self.layer
        use_onednn = inputs.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        if not use_onednn or inputs.requires_grad or inputs.dtype != torch.float32:
            return F.conv2d(inputs, self.weight, self.bias, layer.stride, layer.padding, layer.dilation, layer.groups)
        return torch.ops.mkldnn._convolution_pointwise(
            inputs, self._pack_weight(inputs.shape), self.bias, *self.geometry, "none", [], ""
        )

    def _pack_weight(self, shape: torch.Size) -> Tensor:
        """Returns the weight, prepacked once the input `shape` repeats. oneDNN otherwise reorders it in every call."""
        if shape != self._last_shape:
            self._last_shape, self._packed_weight = shape, self.weight
        elif self._packed_weight is self.weight:
            self._packed_weight = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self.geometry, shape)
        return self._packed_weight
