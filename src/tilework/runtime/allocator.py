"""The pool behind outputs and scratchpads: repeated calls get warm pages and take no faults.

Freed blocks wait in a few slots for each size class. Slots change hands by one atomic exchange, so
the pool needs no lock and survives `fork` at any moment.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tilework import jit
from tilework.errors import OutOfMemory
from tilework.jit import IntField, Pointer, PointerField, Value, Words, loop, when
from tilework.layout import s64
from tilework.runtime import abi, container, system
from tilework.runtime.service import Service

HEADER = 128  # bytes before a block's data: room for a DLPack tensor, then what `malloc` gave, then the size
MAX_POOLED = 512 << 20

_SMALLEST = 256
_LARGEST = 1 << 46
_UNCOUNTED = 64 << 10  # all the blocks below this size add up to 4 MB, and counting costs an atomic
_SLOTS = 8
_CLASSES = 4 * _LARGEST.bit_length() + 8
HUGE_PAGE = 2 << 20
_LARGE = 1 << 20  # from here on, a block in every class would add up: six times the largest


class _Pool(jit.Record):
    slots = Words(_CLASSES * _SLOTS)
    pooled = Words()
    largest = IntField()
    huge_pages = IntField()  # madvise's advice for them, or 0
    malloc = PointerField()
    madvise = PointerField()
    free = PointerField()
    PyCapsule_GetPointer = PointerField()


def _class_of(pool: _Pool, nbytes: Value) -> tuple[Value, Pointer]:
    """The size that a request is rounded up to, four to each doubling, and the slots for that size."""
    last = jit.maximum(nbytes, _SMALLEST) - 1
    shift = jit.bit_length(last) - 3
    quarters = last >> shift
    return quarters + 1 << shift, pool.slots.word((4 * shift + quarters) * _SLOTS)


def _size(block: Pointer) -> Pointer:
    return block + (HEADER - jit.WORD)


def _origin(block: Pointer) -> Pointer:
    return block + (HEADER - 2 * jit.WORD)


def _free(pool: _Pool, block: Pointer) -> None:
    jit.call(pool.free, _origin(block).load_pointer())


def _count(pool: _Pool, block: Pointer, sign: int) -> None:
    size = _size(block).load()
    with when(size >= _UNCOUNTED):
        pool.pooled.atomic_add(size * sign)


def _replace(pool: _Pool, slot: Pointer, block: Pointer) -> None:
    evicted = slot.exchange_pointer(block)
    with when(~evicted.is_null):
        _count(pool, evicted, -1)
        _free(pool, evicted)


def _trace(symbol: str, pool: _Pool) -> None:
    @jit.function(symbol, s64, returns=Pointer)
    def take(nbytes: Value) -> Pointer:
        """A block with `nbytes` after its header, or null."""
        with when(nbytes > pool.largest):
            jit.return_(jit.NULL)
        size, slots = _class_of(pool, nbytes)
        neighbours = jit.select(size >= _LARGE, 3 * _SLOTS, 0)  # the classes within a doubling
        for index in loop(_SLOTS + neighbours):
            with when(slots.word(index).atomic_load() != 0):
                block = slots.word(index).exchange_pointer(jit.NULL)
                with when(~block.is_null):
                    _count(pool, block, -1)
                    jit.return_(block)
        for index in loop(-neighbours, 0):  # the new block will serve these sizes too
            _replace(pool, slots.word(index), jit.NULL)

        huge = (nbytes >= HUGE_PAGE) & (pool.huge_pages != 0)
        alignment = jit.select(huge, HUGE_PAGE, jit.CACHE_LINE)  # by hand: no aligned `malloc` is everywhere
        origin = jit.call_for_pointer(pool.malloc, HEADER + size + alignment)
        with when(origin.is_null):
            jit.return_(jit.NULL)
        block = origin + (-origin.address & alignment - 1)
        _origin(block).store(origin)
        with when(huge):  # whole pages only, so that a tail does not grow to a huge page
            jit.call(pool.madvise, block, nbytes & -HUGE_PAGE, pool.huge_pages)
        _size(block).store(size)
        return block

    @jit.function("drain", s64)
    def drain(_: Value) -> None:
        for index in loop(_CLASSES * _SLOTS):
            _replace(pool, pool.slots.word(index), jit.NULL)

    @jit.function("give_back", Pointer)
    def give_back(block: Pointer) -> None:
        size, slots = _class_of(pool, _size(block).load())
        with when(size <= MAX_POOLED):
            with when(pool.pooled.atomic_load() + size > MAX_POOLED):  # old sizes make room for this one
                jit.call(drain, 0)
            for index in loop(_SLOTS):
                with when(slots.word(index).atomic_load() == 0):
                    _count(pool, block, +1)
                    _replace(pool, slots.word(index), block)
                    jit.return_(0)
        _free(pool, block)

    @jit.function("release_capsule", Pointer)
    def release_capsule(capsule: Pointer) -> None:
        jit.call(give_back, jit.call_for_pointer(pool.PyCapsule_GetPointer, capsule, jit.NULL))


def _initial() -> dict[str, int]:
    advice = getattr(mmap, "MADV_HUGEPAGE", 0)
    names = ("malloc", "free", "madvise") if advice else ("malloc", "free")
    python = system.functions(ctypes.pythonapi, "PyCapsule_GetPointer")
    limits = {"largest": min(container.memory(), _LARGEST), "huge_pages": advice}
    return {**limits, **system.functions(system.c_library, *names), **python}


service = Service("allocator", _Pool, _trace, _initial)


@functools.cache
def _function(symbol: str) -> Callable[[int], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(service.address(symbol))


def drain() -> None:
    """Frees the waiting blocks, after work that will not come again."""
    _function("drain")(0)


class Block:
    """Owns a block for as long as an array is over it."""

    def __init__(self, nbytes: int) -> None:
        if nbytes > _LARGEST or not (start := _function("")(nbytes)):
            raise OutOfMemory(f"cannot allocate {nbytes:,} bytes")
        # Not `__del__`: Python drops a KeyboardInterrupt that it raises in one.
        self._owner = abi.new_capsule(start, None, service.address("release_capsule"))
        self.address, self.nbytes = start + HEADER, nbytes

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {"version": 3, "data": (self.address, False), "shape": (self.nbytes,), "typestr": "|u1"}


def allocate(nbytes: int) -> NDArray[np.uint8]:
    """Uninitialised bytes from the pool, aligned to a cache line."""
    return np.asarray(Block(nbytes))
