"""Measures free memory, and splits work into chunks that fit in it."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from cutaway.errors import raise_unless

Item = TypeVar("Item")
CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller name, which is empty in cgroup v2: the files of the limit and the usage, and the page cache's prefix.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
OUT_OF_MEMORY_PATTERN = re.compile("out of memory|can't allocate memory|ALLOC_FAILED")


def get_free_memory(device: torch.device) -> int:
    """Returns the bytes that this process can still allocate on `device`, including torch's cached blocks."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        (free, total), allocated = torch.cuda.mem_get_info(index), torch.cuda.memory_allocated(index)
        fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda index: 1.0)(index)
        return min(free + torch.cuda.memory_reserved(index), int(fraction * total)) - allocated
    free = min([psutil.virtual_memory().available, *read_cgroup_headroom()])
    if device.type == "mps":
        return min(free, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return free


def read_cgroup_headroom() -> Iterator[int]:
    """Yields the bytes left under each cgroup limit on this process, such as a container's or a cluster job's."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit_file, usage_file, prefix = CGROUP_FILES[controller]
        group = Path(path.lstrip("/"))
        for directory in (CGROUP_ROOT / controller / ancestor for ancestor in (group, *group.parents)):
            with suppress(OSError, ValueError):  # the group is not mounted here, or its limit is "max"
                limit, usage = (int((directory / name).read_text()) for name in (limit_file, usage_file))
                counters = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                page_cache = sum(int(counters.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                yield limit - usage + page_cache


def require_memory(required_bytes: int, description: str, hint: str, device: torch.device | str = "cpu") -> None:
    """Checks that `required_bytes` are free on `device`.

    Raises:
        CutawayError: If they are not. The message starts with `description` and ends with `hint`.
    """
    free_bytes = get_free_memory(torch.device(device))
    raise_unless(
        required_bytes <= free_bytes,
        f"{description} needs about {_format_gigabytes(required_bytes)}, "
        f"and {_format_gigabytes(free_bytes)} is free. {hint}",
    )


def is_out_of_memory(error: BaseException | None) -> bool:
    """Returns whether `error`, or any error in its `__cause__` chain, is a failed allocation on any device."""
    if error is None:
        return False
    message_match = isinstance(error, RuntimeError) and OUT_OF_MEMORY_PATTERN.search(str(error))
    return isinstance(error, torch.OutOfMemoryError) or bool(message_match) or is_out_of_memory(error.__cause__)


class MemoryBudget:
    """Limits the bytes of one forward pass to half of the free memory, halved after each out-of-memory error."""

    def __init__(self, device: torch.device) -> None:
        self.max_bytes = get_free_memory(device) // 2

    def map_chunks_within_budget(
        self, function: Callable[[range], Item], indices: range, item_bytes: int, max_size: int | None = None
    ) -> Iterator[Item]:
        """Yields `function(chunk)` for consecutive chunks of `indices` that fit the budget, at `item_bytes` per index.

        A chunk that runs out of memory is retried at half its size. If it has a single index, the error is raised.
        """
        item_bytes = max(item_bytes, 1)
        while indices:
            chunk, capacity = indices[:max_size], max(self.max_bytes // item_bytes, 1)
            if capacity < len(chunk):  # a power of two, so that small changes in free memory change no result
                chunk = chunk[: 1 << (capacity.bit_length() - 1)]
            try:
                result = function(chunk)
            except Exception as error:
                if len(chunk) == 1 or not is_out_of_memory(error):
                    raise
                self.max_bytes = item_bytes * (len(chunk) // 2)
            else:
                indices = indices[len(chunk) :]
                yield result
                del result
                continue
            gc.collect()  # the traceback's frames held the failed pass's tensors
            torch.cuda.empty_cache()


def _format_gigabytes(byte_count: int) -> str:
    gigabytes = Decimal(byte_count) / 10**9  # the size of a high-order tensor can overflow a float
    return f"{gigabytes:,.1f} GB" if gigabytes < 10**9 else f"{gigabytes:.1e} GB"
