"""Prepares batches on host threads while the device computes."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from cutaway.backends.devices import get_device_tuning_parameters

Item = TypeVar("Item")
Value = TypeVar("Value")
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
PREFETCH_COUNT, MAX_THREADS = 2, 16


def choose_worker_thread_count() -> int:
    """Returns the number of cores that this process may use, up to `MAX_THREADS`."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count, MAX_THREADS)


def prefetch_items(function: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
    """Yields `function(item)` for each of `items`, computed on worker threads up to `PREFETCH_COUNT` items ahead."""
    with ThreadPoolExecutor(PREFETCH_COUNT) as pool:
        pending: deque[Future[Value]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > PREFETCH_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def open_decoder_pool(device: torch.device) -> Iterator[Mapper]:
    """Yields a `map` function for decoding a batch's inputs. It is parallel unless the model runs on the CPU."""
    if not get_device_tuning_parameters(device).is_asynchronous:
        yield map
        return
    thread_count = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(choose_worker_thread_count(), initializer=_disable_intra_op_threads) as pool:
            yield pool.map
    finally:
        torch.set_num_threads(thread_count)  # the workers also changed the default for new threads


def _disable_intra_op_threads() -> None:
    """Prevents each decoder thread from starting a separate OpenMP team on all cores."""
    torch.get_num_threads()  # runs the thread's lazy initialization, which would undo the next line
    torch.set_num_threads(1)
