"""The process group over which `torchrun` or `accelerate launch` distributes an analysis."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as distributed

from cutaway.backends.devices import select_local_gpu

_group: Any = None


@contextmanager
def across_processes() -> Iterator[int]:
    """Distributes the analyses in the `with` block over the launched processes, all of which must enter it.

    Python callers opt in, because a training script often runs an analysis on one rank only, which would deadlock.

    Yields:
        The rank of this process.
    """
    global _group
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield 0
        return
    select_local_gpu()
    creates_default_group = not distributed.is_initialized()
    if creates_default_group:
        distributed.init_process_group("gloo")
    # Only small totals are exchanged, and one training arm may take hours longer than another.
    _group = distributed.new_group(backend="gloo", timeout=timedelta(days=7))
    try:
        yield get_rank()
        # torch 2.6 holds the GIL while it joins gloo's threads, and they need it to free the last collective's tensors.
        # A barrier releases the GIL and has no Python tensors, so they finish before the group is destroyed.
        distributed.barrier(_group)
    finally:
        distributed.destroy_process_group(None if creates_default_group else _group)
        _group = None


@contextmanager
def suspend_process_group() -> Iterator[None]:
    """Runs the `with` block as a single process. Other ranks are doing other work, so a collective would deadlock."""
    global _group
    if (group := _group) is None:
        yield
        return
    _group = None
    try:
        yield
    finally:
        _group = group


def get_rank() -> int:
    return 0 if _group is None else distributed.get_rank(_group)


def get_world_size() -> int:
    return 1 if _group is None else distributed.get_world_size(_group)


def all_gather(value: Any) -> list[Any]:
    """Returns every process's `value`, by rank."""
    if _group is None:
        return [value]
    values = [None] * get_world_size()
    distributed.all_gather_object(values, value, _group)
    return values
