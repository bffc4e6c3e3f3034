"""Applies a deferred unembedding to many vectors, in chunks of bounded size."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from cutaway.backends.precision import apply_linear_with_float32_output, upcast_to_float32

MAX_LOGITS_PER_CHUNK = 1 << 24


def iter_logit_chunks(outputs: Iterable[Tensor], weight: Tensor | None, bias: Tensor | None = None) -> Iterator[Tensor]:
    """Yields the float32 logits of the rows of all `outputs`, in order. If `weight` is None, the rows are logits."""
    if weight is None:
        yield from map(upcast_to_float32, outputs)
    elif rows := [output.to(weight.device) for output in outputs]:  # one product reads the weight only once
        for chunk in torch.cat(rows).split(max(MAX_LOGITS_PER_CHUNK // len(weight), 1)):
            yield apply_linear_with_float32_output(chunk, weight, bias)
