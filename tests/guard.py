"""Arrays that end or start at a protected page, so that one stray byte kills the test."""

import ctypes
import mmap

import numpy as np

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def guarded_bytes(nbytes, side="end"):
    inner = max(-(-nbytes // mmap.PAGESIZE), 1) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + inner):
        assert _libc.mprotect(pages.ctypes.data + offset, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner - nbytes if side == "end" else 0)
    return pages[start : start + nbytes]


def guarded(array, side="end"):
    """A dense copy of `array`, flush against a protected page."""
    array = np.asarray(array)
    copy = guarded_bytes(array.nbytes, side).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
