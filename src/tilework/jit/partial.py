"""Moving only the first lanes of a vector.

Where a target has no masks for a type, LLVM would branch on every lane. Here the count's bits choose
pieces whose sizes are powers of two instead.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilework.jit.builder import target
from tilework.jit.control import Var, otherwise, when
from tilework.jit.pointers import Pointer, zero_word
from tilework.jit.values import Int, Value, constant, constants, maximum, minimum, select, splat
from tilework.jit.vectors import extract, first_lanes, join, pick, shuffle
from tilework.layout import DataType, bf16, s16, s32


def _is_whole(count: Int, lanes: int) -> bool:
    return lanes == 1 or (isinstance(count, int) and count >= lanes)


def _sizes(lanes: int) -> list[int]:
    return [1 << bit for bit in range((lanes - 1).bit_length())]


def _pieces(count: Int, sizes: Iterable[int]) -> Iterator[tuple[Int, int]]:
    """The first lane and the size of each piece that `count` has. Larger ones lie first."""
    count = maximum(count, 0)
    for size in sizes:
        if (is_present := count & size != 0) is not False:
            with when(is_present):
                yield count & -2 * size, size


def _load_whole(place: Pointer, dtype: DataType, lanes: int) -> Value:
    """AVX2 widens bf16 fastest when each register's worth has a load of its own."""
    if dtype is bf16 and target().lanes == 8 and lanes % 16 == 0:
        return join([(place + first * dtype.itemsize).load(dtype, 8) for first in range(0, lanes, 8)])
    return place.load(dtype, lanes)


def load_first(place: Pointer, dtype: DataType, lanes: int, count: Int | None) -> Value:
    """Lanes from `count` on are not read, and come back as zero."""
    if count is None or _is_whole(count, lanes):
        return _load_whole(place, dtype, lanes)
    if target().has_masks or (target().has("avx2") and dtype.itemsize >= 4):
        return place.load(dtype, lanes, first_lanes(count, lanes))
    if target().has("avx2") and dtype.itemsize == 2 and lanes % 8 == 0 and isinstance(count, Value):
        return _load_pairs(place, dtype, lanes, count)
    result = Var(constant(0, dtype, lanes))
    with when(count < lanes):
        for first, size in _pieces(count, _sizes(lanes)):
            piece = (place + first * dtype.itemsize).load(dtype, size)
            front = pick([piece], [lane % size for lane in range(lanes)]) if size > 1 else splat(piece, lanes)
            result.value = shuffle(front, result.value, [*range(size), *range(lanes, 2 * lanes - size)])
    if isinstance(count, Value):
        with otherwise():
            result.value = place.load(dtype, lanes)
    return result.value


def _load_pairs(place: Pointer, dtype: DataType, lanes: int, count: Value) -> Value:
    """16-bit elements without a branch: whole pairs under a mask, and the last element by itself."""
    count = minimum(count, lanes)
    pairs = place.load(s32, lanes // 2, first_lanes(count >> 1, lanes // 2)).bitcast(dtype)
    last = (place + (2 * count - 2)).if_else(count > 0, zero_word()).load(dtype)
    return select(constants(list(range(1, lanes + 1)), s16) == maximum(count, 0).cast(s16), last, pairs)


def store_first(place: Pointer, value: Value, count: Int | None) -> None:
    """AVX2's masked store is not used: AMD's cores take as long over it as over a dozen plain ones."""
    lanes = value.lanes
    if count is None or _is_whole(count, lanes):
        place.store(value)
        return
    if target().has_masks:
        place.store(value, first_lanes(count, lanes))
        return
    rest = Var(value)
    with when(count < lanes):
        for first, size in _pieces(count, reversed(_sizes(lanes))):
            (place + first * value.dtype.itemsize).store(extract(rest.value, 0, size))
            rest.value = pick([rest.value], [size + lane % min(size, lanes - size) for lane in range(lanes)])
    if isinstance(count, Value):
        with otherwise():
            place.store(value)
