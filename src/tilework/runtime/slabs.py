"""Memory for weights: neighbours share huge pages, which most of them are too small to fill alone.

Decoding reads every weight once for each token, and on small pages it waits for the page tables.
"""

import mmap
import threading
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from tilework.runtime import allocator

_HUGE_PAGE = 2 << 20
_SLAB = 16 * _HUGE_PAGE  # addresses only: pages are taken as they are written
_LEAST = 16 * mmap.PAGESIZE  # below this, rounding up to pages would waste too much


class _Piece:
    """Gives its pages back when the last array over it goes, so a slab holds only what is alive."""

    def __init__(self, slab: mmap.mmap, address: int, start: int, nbytes: int) -> None:
        self._slab, self._range = slab, (mmap.MADV_DONTNEED, start, nbytes)
        data = (address + start, False)
        self.__array_interface__ = {"version": 3, "data": data, "shape": (nbytes,), "typestr": "|u1"}

    def __del__(self) -> None:
        self._slab.madvise(*self._range)


class _Slab(threading.local):
    end = 0

    def open(self) -> None:
        self.memory = mmap.mmap(-1, _SLAB + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # the system has no huge pages
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        self.address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.next = -self.address % _HUGE_PAGE
        self.end = self.next + _SLAB

    def take(self, nbytes: int) -> _Piece:
        if not self.end or self.next + nbytes > self.end:
            self.open()
        self.next += nbytes
        return _Piece(self.memory, self.address, self.next - nbytes, nbytes)


_slab = _Slab()


def allocate(nbytes: int) -> NDArray[np.uint8]:
    """Zeros, aligned to a cache line."""
    if not _LEAST <= nbytes <= _SLAB // 2:
        block = allocator.allocate(nbytes)
        block.fill(0)
        return block
    return np.asarray(_slab.take(nbytes + -nbytes % mmap.PAGESIZE))[:nbytes]
