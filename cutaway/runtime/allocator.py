"""Allocator tuning for a process that cutaway owns. Only the command line uses it."""

import ctypes
import gc
import platform

import psutil

from cutaway.runtime.runner import MemoryPolicy

TRIM_SLACK_BYTES = 16 << 20


class OwnedProcessMemoryPolicy(MemoryPolicy):
    """Returns freed memory to the system whenever it accumulates between steps.

    Each new batch shape leaves a few small allocations behind, and glibc cannot reuse the holes around them.
    """

    def __init__(self) -> None:
        self.process, self.has_glibc = psutil.Process(), platform.libc_ver()[0] == "glibc"
        self.max_resident_bytes: int | None = None
        # glibc retains freed memory up to twice the largest block freed so far, which counts up to 32 MB. With less
        # retained, every layer's tensors are paged in again, which costs a fifth of a forward pass.
        bytes(31 << 20)

    def on_step_end(self, step: int) -> None:
        resident_bytes = self.process.memory_info().rss
        if step == 0 or self.max_resident_bytes is None:
            self.max_resident_bytes = resident_bytes + TRIM_SLACK_BYTES
        elif resident_bytes > self.max_resident_bytes and self.has_glibc:
            ctypes.CDLL(None).malloc_trim(0)
            self.max_resident_bytes = None

    def on_model_release(self) -> None:
        gc.unfreeze()  # the command line freezes objects after each import, which may include the model
