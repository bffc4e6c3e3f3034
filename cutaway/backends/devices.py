"""Selects devices, defines the tuning parameters of each device type, and copies tensors without blocking."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cutaway.errors import CutawayError, get_error_first_line

HOST_DEVICE = torch.device("cpu")


@dataclass(frozen=True)
class Backend:
    """Holds the tuning parameters of one device type. Sizes are upper limits; `MemoryBudget` lowers them to fit."""

    is_asynchronous: bool  # kernels are queued, so reading a value on the host stalls the device
    has_tensor_cores: bool  # half-precision matrix products are several times as fast as float32 ones
    convolution_layout: torch.memory_format  # for float32
    tokens_per_batch: int
    padding_per_batch: int  # padding tokens that cost as much as one more batch
    pixels_per_batch: int
    max_batch_size: int  # for small images and tensors
    max_stack_elements: int  # elements of the residual stream in one stack of variants
    max_circuit_elements: int  # elements of all sources' outputs in one stack of circuits
    min_stack_size: int  # smaller stacks save less time than `is_stacking_equivalent` takes
    logits_per_tile: int
    max_differentiable_logits: int  # per chunk of a loss that is backpropagated
    attention_cells_per_chunk: int


# Each size keeps the working set in the cache: larger batches run no faster, and larger image batches run slower.
CPU_BACKEND = Backend(
    is_asynchronous=False,
    has_tensor_cores=False,
    convolution_layout=torch.channels_last,
    tokens_per_batch=1024,
    padding_per_batch=64,
    pixels_per_batch=4 * 224 * 224,
    max_batch_size=64,
    max_stack_elements=1024 * 768,
    max_circuit_elements=1 << 26,
    min_stack_size=8,
    logits_per_tile=1 << 21,
    max_differentiable_logits=1 << 23,
    attention_cells_per_chunk=1 << 20,
)
# Each size makes a kernel run for longer than Python needs to launch the next one.
GPU_BACKEND = Backend(
    is_asynchronous=True,
    has_tensor_cores=True,
    convolution_layout=torch.contiguous_format,  # channels last is for tensor cores, which true float32 does not use
    tokens_per_batch=16384,
    padding_per_batch=2048,
    pixels_per_batch=128 * 224 * 224,
    max_batch_size=1024,
    max_stack_elements=1 << 24,
    max_circuit_elements=1 << 31,
    min_stack_size=2,
    logits_per_tile=1 << 28,
    max_differentiable_logits=1 << 26,
    attention_cells_per_chunk=1 << 27,
)
BACKENDS = {"cpu": CPU_BACKEND, "mps": replace(GPU_BACKEND, has_tensor_cores=False)}


def get_device_tuning_parameters(device: torch.device) -> Backend:
    """Returns the tuning parameters for `device`. An unlisted device type uses `GPU_BACKEND`."""
    return BACKENDS.get(device.type, GPU_BACKEND)


def resolve_device(device: str | torch.device | None = None) -> torch.device:
    """Returns the requested device. None or "auto" selects CUDA if it is available, and otherwise the CPU.

    Raises:
        CutawayError: If `device` does not exist.
    """
    if device is None or device == "auto":
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else HOST_DEVICE
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise CutawayError(f"Cannot use the device {device}: {get_error_first_line(error)}") from error


def select_local_gpu() -> None:
    """Sets the current CUDA device from this process's `LOCAL_RANK`."""
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def stack_for_device(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stacks `tensors`, directly into pinned memory if `device` can copy from it asynchronously."""
    first_tensor = tensors[0]
    if device.type != "cuda" or not first_tensor.is_cpu:
        return torch.stack(list(tensors))
    with torch.cuda.device(device):  # a new thread would otherwise create a context on GPU 0
        pinned_buffer = torch.empty(len(tensors), *first_tensor.shape, dtype=first_tensor.dtype, pin_memory=True)
    return torch.stack(list(tensors), out=pinned_buffer)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns `tensor.to(device)`, without waiting for the kernels that are queued on a CUDA device."""
    if device.type != "cuda" or not tensor.is_cpu or tensor.requires_grad:
        return tensor.to(device)
    with torch.cuda.device(device):
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
