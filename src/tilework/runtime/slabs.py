"""Memory for weights. Unlike the pool and `malloc`, it goes back to the system when it is freed.

Packed weights share huge pages, which most of them are too small to fill alone: decoding reads every weight
once for each token, and on small pages it waits for the page tables.
"""

import mmap
import threading
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.errors import OutOfMemory
from tilework.runtime import allocator, system
from tilework.runtime.allocator import HUGE_PAGE

_SLAB = 16 * HUGE_PAGE  # addresses only: pages are taken as they are written
_LEAST = 16 * mmap.PAGESIZE  # below this, rounding up to pages would waste too much


def _map(nbytes: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise OutOfMemory(f"cannot allocate {nbytes:,} bytes") from None
    with suppress(AttributeError, OSError):  # the system has no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class _Piece:
    """Gives its pages back when the last array over it goes, so a slab holds only what is alive."""

    def __init__(self, slab: mmap.mmap, address: int, start: int, nbytes: int) -> None:
        self._slab, self._range = slab, (mmap.MADV_DONTNEED, start, nbytes)
        data = (address + start, False)
        self.__array_interface__ = {"version": 3, "data": data, "shape": (nbytes,), "typestr": "|u1"}

    def __del__(self) -> None:
        self._slab.madvise(*self._range)


class _Slab(threading.local):
    next = end = 0

    def take(self, nbytes: int) -> _Piece:
        if self.next + nbytes > self.end:
            self.memory = _map(_SLAB + HUGE_PAGE)
            self.address = np.frombuffer(self.memory, np.uint8).ctypes.data
            self.next = -self.address % HUGE_PAGE
            self.end = self.next + _SLAB
        self.next += nbytes
        return _Piece(self.memory, self.address, self.next - nbytes, nbytes)


_slab = _Slab()


def allocate(nbytes: int, *, briefly: bool = False) -> NDArray[np.uint8]:
    """Zeros, aligned to a cache line. What is needed `briefly` lies apart, since a gap splits a huge page."""
    nbytes = int(nbytes)  # a size with symbols would spoil the slab for all that follows
    if nbytes < _LEAST:
        block = allocator.allocate(nbytes)
        block.fill(0)
        return block
    if briefly or nbytes > _SLAB // 2 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.frombuffer(_map(nbytes), np.uint8)
    return np.asarray(_slab.take(nbytes + -nbytes % mmap.PAGESIZE))[:nbytes]


def trim() -> None:
    """Gives the system back what the pool and `malloc` have kept, after work that will not come again."""
    allocator.drain()
    with suppress(AttributeError):  # only glibc has it, or needs it
        system.c_library.malloc_trim(0)


def copy_of(array: NDArray[Any]) -> NDArray[Any]:
    """Row-major, and kept until it is packed."""
    copy = np.ndarray(array.shape, array.dtype, allocate(array.nbytes, briefly=True))
    copy[...] = array
    return copy
