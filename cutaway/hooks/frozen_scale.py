"""Makes normalization linear for autograd, by treating the scale that it divides by as a constant."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cutaway.backends.precision import upcast_to_float32

SCALE_OPERATIONS = frozenset({"rsqrt", "sqrt", "var", "std", "norm", "linalg_norm", "linalg_vector_norm"})
GATED_OPERATIONS = frozenset({"gelu", "silu", "tanh"})  # each is x * gate(x)


class FrozenScaleMode(TorchFunctionMode):
    """Keeps every output's value, but lets no gradient pass through a norm's scale or an activation function's gate.

    It affects only operations on a tensor that requires gradients.

    Args:
        skipped_operations: The names of operations that become the identity on logits, such as a soft cap's "tanh".
        logit_count: The size of the last axis of the logits.
    """

    def __init__(self, skipped_operations: Collection[str], logit_count: int) -> None:
        super().__init__()
        self.skipped_operations, self.logit_count = skipped_operations, logit_count

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if not (args and isinstance(value := args[0], Tensor) and value.requires_grad):
            return function(*args, **kwargs)
        if name in self.skipped_operations and value.shape[-1] == self.logit_count:
            return value
        if name in SCALE_OPERATIONS or (name in ("pow", "__pow__") and args[1:] in ((0.5,), (-0.5,))):
            return function(value.detach(), *args[1:], **kwargs)
        if name in GATED_OPERATIONS:
            constant = value.detach()
            return value * (function(constant.clone(), *args[1:], **kwargs) / constant).nan_to_num()
        if name == "layer_norm":
            return apply_layer_norm(*args, **kwargs)
        if name == "rms_norm":
            return apply_rms_norm(*args, **kwargs)
        return function(*args, **kwargs)


def apply_layer_norm(
    value: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    precise = upcast_to_float32(value)
    centered = precise - precise.mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    output = apply_rms_norm(centered, normalized_shape, weight, eps)
    return (output if bias is None else output + bias).to(value.dtype)


def apply_rms_norm(
    value: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    precise = upcast_to_float32(value)
    mean_square = precise.detach().square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    output = precise * (mean_square + (torch.finfo(precise.dtype).eps if eps is None else eps)).rsqrt()
    return (output if weight is None else output * weight).to(value.dtype)
