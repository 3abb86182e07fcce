"""Keeping freed memory for the next batch, while a job runs.

glibc hands each large tensor back to the kernel, and faults it in again page by page in the next
step. On a CPU that is over a third of a ResNet's training time.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # From malloc.h.
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Any mallopt ends glibc's own tuning, so these are the values at which that would have stopped.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}
_PASSES_TO_SETTLE = 6
_MOST_GROWTH = 1.2


class _Heap:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._passes = self._needed = 0

    def configure(self, settings: dict[int, int]) -> None:
        for setting in settings.items():
            self._libc.mallopt(*setting)

    def trim(self) -> None:
        self._libc.malloc_trim(ctypes.c_size_t(0))
        self._passes = self._needed = 0

    def check(self) -> None:
        """The first passes after a trim show what the work needs. Growth past that may be gaps."""
        resident = int(Path("/proc/self/statm").read_bytes().split()[1])
        self._passes += 1
        if self._passes <= _PASSES_TO_SETTLE:
            self._needed = max(self._needed, resident)
        elif resident > _MOST_GROWTH * self._needed:
            self.trim()


_kept: ContextVar[_Heap | None] = ContextVar("heap", default=None)


@contextmanager
def reusing_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    heap = _Heap()
    token = _kept.set(heap)
    heap.configure(_KEEPING)
    try:
        yield
    finally:
        heap.configure(_USUAL)
        heap.trim()
        _kept.reset(token)


def release_gaps() -> None:
    """Call before each pass. A small object that stays beside a freed tensor leaves a gap just too
    short for the next one, so a loop that collects such objects would grow without end."""
    if heap := _kept.get():
        heap.check()
