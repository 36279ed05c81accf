"""Copying runs of bytes whose length arrives at run time.

No move is masked: a run's last vector overlaps the one before it instead. Masked moves are slow where
they overlap each other, and prefetchers do not follow them.
"""

from collections.abc import Callable, Iterator
from functools import partial

from tilework import jit
from tilework.cpu.tensors import BITS
from tilework.jit import Int, Pointer, View

Copy = Callable[[Pointer, Pointer], None]  # to the first from the second

_UNROLL = 4  # vectors
_STRING = 3 << 10  # bytes: from here on a string move repays its start, as it never reads the destination


def is_plain_copy(destination: View, source: View) -> bool:
    return destination.dtype is source.dtype and destination.is_contiguous and source.is_contiguous


def by_length(count: Int, itemsize: int) -> Iterator[Copy]:
    """Branches on a number of elements, and gives in each branch the function that copies so many."""
    nbytes, size = count * itemsize, itemsize
    while size < _UNROLL * _vector_bytes():
        with jit.when((nbytes >= size) & (nbytes < 2 * size)):
            yield partial(_from_both_ends, nbytes, size)
        size *= 2
    with jit.when(nbytes >= size):
        yield partial(_long, nbytes)


def _vector_bytes() -> int:
    return jit.target().lanes * 4


def _move(destination: Pointer, source: Pointer, offset: Int, size: int) -> None:
    word, piece = BITS[min(size, jit.WORD)], min(size, _vector_bytes())
    for first in range(0, size, piece):
        (destination + offset + first).store((source + offset + first).load(word, piece // word.itemsize))


def _from_both_ends(nbytes: Int, size: int, destination: Pointer, source: Pointer) -> None:
    _move(destination, source, 0, size)
    _move(destination, source, nbytes - size, size)


def _long(nbytes: Int, destination: Pointer, source: Pointer) -> None:
    if not jit.has_string_moves():
        _by_vectors(nbytes, destination, source)
        return
    # Some of AMD's cores crawl if the destination lies just ahead of the source within their pages.
    is_clear = (destination.address - source.address - 1) & 0xFFF >= 31
    with jit.when(is_clear & (nbytes >= _STRING)):
        jit.move_string(destination, source, nbytes)
    with jit.otherwise():
        _by_vectors(nbytes, destination, source)


def _by_vectors(nbytes: Int, destination: Pointer, source: Pointer) -> None:
    """Between the first and the last, stores are aligned."""
    size = _vector_bytes()
    start, last = size - (destination.address & size - 1), nbytes - size
    unrolled = start + (nbytes - start & -_UNROLL * size)
    _move(destination, source, 0, size)
    for offset in jit.loop(start, unrolled, _UNROLL * size):
        _move(destination, source, offset, _UNROLL * size)
    for offset in jit.loop(unrolled, last, size):
        _move(destination, source, offset, size)
    _move(destination, source, last, size)
