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

KEPT_BYTES = int(7.5 * 2**30)
"""It holds a ResNet-50's step of 64 images. Tensors fit a heap loosely, so keeping all of a larger
step's would raise its peak by a third."""
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # From malloc.h.
_DEFAULT_MMAP_MAX = 65536
_PASSES_TO_SETTLE = 6
_MOST_GROWTH = 1.2


class _Heap:
    def __init__(self) -> None:
        self._libc = libc = ctypes.CDLL(None)
        libc.malloc.argtypes = libc.malloc_trim.argtypes = [ctypes.c_size_t]
        libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
        self._passes = self._needed = 0

    def reserve(self) -> None:
        """Lengthen the heap, which costs nothing until it is used. glibc looks there first, and
        maps only the tensors that do not fit."""
        libc = self._libc
        libc.mallopt(_TRIM_THRESHOLD, -1)
        libc.mallopt(_MMAP_THRESHOLD, 2**22)
        libc.mallopt(_MMAP_MAX, 0)
        libc.free(room := libc.malloc(KEPT_BYTES))
        libc.mallopt(_MMAP_MAX, _DEFAULT_MMAP_MAX)
        if not room:  # The machine is too small to spare it.
            self.release()

    def release(self) -> None:
        # Any mallopt ends glibc's own tuning, so these are the values at which that stops.
        self._libc.mallopt(_TRIM_THRESHOLD, 2**26)
        self._libc.mallopt(_MMAP_THRESHOLD, 2**25)
        self._libc.malloc_trim(0)

    def check(self) -> None:
        """The first passes show what the work needs. Growth past that may be gaps."""
        resident = int(Path("/proc/self/statm").read_bytes().split()[1])
        self._passes += 1
        if self._passes <= _PASSES_TO_SETTLE:
            self._needed = max(self._needed, resident)
        elif resident > _MOST_GROWTH * self._needed:
            self._libc.malloc_trim(KEPT_BYTES)  # Empties the gaps, and leaves the heap's length.
            self._passes = self._needed = 0


_kept: ContextVar[_Heap | None] = ContextVar("heap", default=None)


_owned = ContextVar("owns_process", default=False)


def own_process() -> None:
    """Say that no caller's code shares this process, so that its allocator may be set."""
    _owned.set(True)


@contextmanager
def reusing_memory(device: str) -> Iterator[None]:
    if device != "cpu" or not _owned.get() or platform.libc_ver()[0] != "glibc":
        yield
        return
    heap = _Heap()
    token = _kept.set(heap)
    heap.reserve()
    try:
        yield
    finally:
        heap.release()
        _kept.reset(token)


def release_gaps() -> None:
    """Call before each pass. A small object that stays beside a freed tensor leaves a gap just too
    short for the next one, so a loop that collects such objects would keep growing."""
    if heap := _kept.get():
        heap.check()
