"""Temporarily replaces a model's weights with a random initialization, as a control for what training contributes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from cutaway.backends.memory import require_memory
from cutaway.errors import raise_unless

DEFAULT_STANDARD_DEVIATION = 0.02
POOL_SIZE = 4_194_319  # a prime, so that any stride visits every element, and no row length divides it


@contextmanager
def randomize_weights(module: nn.Module, seed: int) -> Iterator[None]:
    """Gives `module` random weights inside a `with` block. The original tensors are kept, and restored on exit.

    Matrices and embeddings are normal with the config's `initializer_range`, or 0.02. Convolutions are normal with
    He's variance. Biases and running means are 0, and other vectors and running variances are 1. The values are drawn
    from one pool, which is made on the host, so that a seed gives the same weights on every device.

    Raises:
        CutawayError: If the weights are quantized or offloaded, or a second set does not fit in memory.
    """
    weights: dict[str, Tensor] = dict(module.named_parameters())
    raise_unless(
        all(weight.is_floating_point() and weight.itemsize > 1 and not weight.is_meta for weight in weights.values()),
        "The model has quantized or offloaded weights.",
    )
    weights |= {
        name: buffer for name, buffer in module.named_buffers() if name.endswith(("running_mean", "running_var"))
    }
    generator = torch.Generator().manual_seed(seed)
    pool, pools = torch.randn(POOL_SIZE, generator=generator), {}
    for device in {weight.device for weight in weights.values()}:
        byte_count = sum(weight.nbytes for weight in weights.values() if weight.device == device)
        require_memory(byte_count, "A second set of weights", "", device)
        pools[device] = pool.to(device)
    matrix_std = getattr(getattr(module, "config", None), "initializer_range", None) or DEFAULT_STANDARD_DEVIATION
    convolution_weights = {id(layer.weight) for layer in module.modules() if isinstance(layer, nn.Conv2d)}

    def draw_values(name: str, weight: Tensor) -> Tensor:
        if weight.ndim < 2:
            return torch.full_like(weight, 0 if name.endswith(("bias", "running_mean")) else 1)
        offset, stride = torch.randint(1, POOL_SIZE, (2,), generator=generator).tolist()
        indices = (offset + stride * torch.arange(min(weight.numel(), POOL_SIZE), device=weight.device)) % POOL_SIZE
        std = (2 / prod(weight.shape[1:])) ** 0.5 if id(weight) in convolution_weights else matrix_std
        values = (pools[weight.device][indices] * std).to(weight.dtype)
        return values.repeat(-(-weight.numel() // POOL_SIZE))[: weight.numel()].view(weight.shape)

    replacements = {id(weight): draw_values(name, weight) for name, weight in weights.items()}  # ties are preserved
    with ExitStack() as stack:
        for layer in module.modules():
            tables: tuple[dict[str, Any], ...] = (layer._parameters, layer._buffers)
            for tensors in tables:
                stack.callback(tensors.update, dict(tensors))
                tensors.update({name: replacements.get(id(tensor), tensor) for name, tensor in tensors.items()})
        yield
