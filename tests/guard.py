"""Arrays that end or start at a protected page, so that one stray byte kills the test."""

import ctypes
import mmap
import sys

import numpy as np


def _protect(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(*page, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0


def guarded_bytes(nbytes, side="end"):
    inner = max(-(-nbytes // mmap.PAGESIZE), 1) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + inner):
        _protect(pages.ctypes.data + offset)
    start = mmap.PAGESIZE + (inner - nbytes if side == "end" else 0)
    return pages[start : start + nbytes]


def guarded(array, side="end"):
    """A dense copy of `array`, flush against a protected page."""
    array = np.asarray(array)
    copy = guarded_bytes(array.nbytes, side).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def strided(array, strides, side="end"):
    """A copy of `array` with these byte strides, whose outermost byte is flush against a protected page."""
    array = np.asarray(array)
    reaches = [max(size - 1, 0) * stride for size, stride in zip(array.shape, strides, strict=True)]
    buffer = guarded_bytes(sum(map(abs, reaches)) + array.itemsize, side)
    buffer.fill(0xFF)  # NaN in every float type, so that reading a gap shows
    copy = np.ndarray(array.shape, array.dtype, buffer, -sum(min(reach, 0) for reach in reaches), strides)
    copy[...] = array
    return copy


def sparse(shape, dtype, strides):
    """Zeros with byte strides that may span gigabytes: only the touched pages ever exist."""
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
    nbytes = sum(size * stride for size, stride in zip(shape, strides, strict=True))
    return np.ndarray(shape, dtype, mmap.mmap(-1, nbytes, flags), 0, strides)


def _strides(array, order=None, spacing=None, row_gap=0):
    strides, step = [0] * array.ndim, spacing or array.itemsize
    for axis in reversed(range(array.ndim) if order is None else order):
        strides[axis] = step
        step = step * max(array.shape[axis], 1) + row_gap
    return strides


def _transposed(array):
    axes = list(range(array.ndim))
    return _strides(array, axes[:-2] + axes[-2:][::-1])


def _unaligned(array, side):
    buffer = guarded_bytes(array.nbytes + 1, side)
    copy = (buffer[:-1] if side == "end" else buffer[1:]).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _with(strides):
    return lambda array, side: strided(array, strides(array), side)


LAYOUTS = {  # each makes a guarded copy from (array, side)
    "dense": guarded,
    "transposed": _with(_transposed),
    "fortran": _with(lambda array: _strides(array, range(array.ndim)[::-1])),
    "padded": _with(lambda array: _strides(array, row_gap=3 * array.itemsize)),
    "spaced": _with(lambda array: _strides(array, spacing=2 * array.itemsize)),
    "reversed": _with(lambda array: [-stride for stride in _strides(array)]),
    "upside_down": _with(lambda array: [s if s == array.itemsize else -s for s in _strides(array)]),
    "unaligned": _unaligned,
    "odd_bytes": _with(lambda array: _strides(array, spacing=array.itemsize + 1)),
}
SIDES = ("end", "start")
