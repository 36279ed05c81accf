"""Finding the best elements of a line. Every type is compared as signed integers, the larger the better."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu.blocks import spans
from tilework.jit import WORD, Int, Pointer, Value, Var, View
from tilework.layout import f32, f64, s32, s64

_CHAINS = 4  # registers, to hide the latency of a comparison
_BLOCK = 32  # vectors: enough to hide the folding of their lanes, and few to search again


def _keys(x: Value, largest: bool, nan_wins: bool) -> Value:
    dtype = s64 if x.dtype.bits == 64 else s32
    least, most = dtype.limits
    if not x.dtype.is_float:
        keys = x.cast(dtype) if dtype.holds(x.dtype) else x.cast(dtype) ^ least
        return keys if largest else ~keys
    x = jit.convert(x, f64 if dtype is s64 else f32)
    magnitude = abs(x).bitcast(dtype)
    keys = jit.select(x < 0 if largest else x > 0, -magnitude, magnitude)
    return jit.select(x != x, most if nan_wins else least, keys)


@dataclass(frozen=True)
class Extreme:
    """The views are dst and src."""

    largest: bool
    last: bool

    def _load(self, view: View, count: Int | None) -> Value:
        return _keys(view.load(jit.target().lanes, count), self.largest, nan_wins=True)

    def _beats(self, key: Value, best: Value) -> Value:
        return key >= best if self.last else key > best

    def _peak(self, src: View, length: Int) -> Value:
        """The best key. Elements are compared as they are, which takes fewer instructions."""
        dtype = src.dtype if src.dtype.bits >= 32 else f32 if src.dtype.is_float else s32
        choose, lanes = jit.maximum_or_nan if self.largest else jit.minimum_or_nan, jit.target().lanes
        first = jit.convert(src.load(), dtype)
        peak, whole = Var(jit.splat(first, lanes)), length // (_CHAINS * lanes) * (_CHAINS * lanes)
        with jit.when(whole > 0):
            chains = Var(jit.splat(first, _CHAINS * lanes))
            for start in jit.loop(0, whole, _CHAINS * lanes):
                chains.value = choose(jit.convert(src.at(start).load(_CHAINS * lanes), dtype), chains.value)
            peak.value = functools.reduce(choose, jit.pieces(chains.value, lanes))
        for start, width in jit.blocks(whole, length, lanes):
            elements = jit.convert(src.at(start).load(lanes, width), dtype)
            peak.value = choose(peak.value, jit.select(jit.first_lanes(width, lanes), elements, first))
        return jit.reduce_lanes(_keys(peak.value, self.largest, nan_wins=True), jit.maximum)

    def along(self, views: Sequence[View], length: Int, numbers: Sequence[Int], scratch: Pointer) -> None:
        """Finds the best block, and then the place in it."""
        (dst, src), lanes = views, jit.target().lanes
        best, block = Var(_keys(src.load(), self.largest, nan_wins=True)), Var(0)
        # Shorter blocks for a short line, in which searching one again would be much of the work.
        most = jit.select(length < 8 * _BLOCK * lanes, _BLOCK // 4, _BLOCK) * lanes
        for start, size in jit.blocks(0, length, most):
            peak = self._peak(src.at(start), size)
            block.value = jit.select(self._beats(peak, best.value), start, block.value)
            best.value = jit.maximum(best.value, peak)
        size, choose = jit.minimum(length - block.value, most), jit.maximum if self.last else jit.minimum
        found = Var(jit.splat(jit.as_value(0 if self.last else size - 1).cast(s32), lanes))
        places = Var(jit.constants(list(range(lanes))))

        def search(start: Int, width: Int | None) -> None:
            is_best = self._load(src.at(block.value + start), width) == best.value
            is_best = is_best if width is None else is_best & jit.first_lanes(width, lanes)
            found.value = jit.select(is_best, choose(found.value, places.value), found.value)
            places.value += lanes

        spans(size, lanes, search)
        dst.store((block.value + jit.reduce_lanes(found.value, choose).cast(s64)).cast(dst.dtype))

    def across(self, views: Sequence[View], length: Int, count: Int) -> None:
        dst, src = views
        best, found = Var(self._load(src, count)), Var(jit.constant(0, dst.dtype, jit.target().lanes))
        for index in jit.loop(1, length):
            keys = self._load(src.at(index, 0), count)
            found.value = jit.select(self._beats(keys, best.value), index.cast(dst.dtype), found.value)
            best.value = jit.maximum(best.value, keys)
        dst.store(found.value, count)


class Entry(NamedTuple):
    key: Value
    column: Value

    def is_worse(self, other: "Entry") -> Value:
        return (self.key < other.key) | ((self.key == other.key) & (self.column > other.column))


class Entries:
    BYTES = 2 * WORD

    def __init__(self, words: Pointer) -> None:
        self.words = words

    def get(self, place: Int) -> Entry:
        return Entry(self.words.word(2 * place).load(), self.words.word(2 * place + 1).load())

    def put(self, place: Int, entry: Entry) -> None:
        self.words.word(2 * place).store(entry.key)
        self.words.word(2 * place + 1).store(entry.column)


class _Heap(Entries):
    """The worst is first."""

    def sink(self, entry: Entry, start: Int, size: Int) -> None:
        """Puts `entry` in the place of the one at `start`, and lets it fall to its level."""
        place = Var(start)
        with jit.repeat():
            left = 2 * place.value + 1
            jit.break_if(left >= size)
            right = jit.minimum(left + 1, size - 1)
            child = jit.select(self.get(right).is_worse(self.get(left)), right, left)
            worst = self.get(child)
            jit.break_if(entry.is_worse(worst))
            self.put(place.value, worst)
            place.value = child
        self.put(place.value, entry)


@dataclass(frozen=True)
class Top:
    """The views are dst, the indices and src, and the number is k.

    A heap holds the best so far. Few elements of a long line beat its worst, so the rest go by in vectors.
    """

    largest: bool
    CYCLES_PER_RESULT = 200

    def cycles(self, length: Int, k: Int) -> Int:
        return k * self.CYCLES_PER_RESULT

    def scratch(self, length: Int, k: Int) -> Int:
        return k * Entries.BYTES

    def _keys(self, elements: Value) -> Value:
        return _keys(elements, self.largest, nan_wins=self.largest)

    def along(self, views: Sequence[View], length: Int, numbers: Sequence[Int], scratch: Pointer) -> None:
        (dst, indices, src), (k,), heap, lanes = views, numbers, _Heap(scratch), jit.target().lanes

        def entry(index: Value) -> Entry:
            return Entry(self._keys(src.at(index).load()).cast(s64), index)

        for done in jit.loop(k):
            heap.sink(entry(k - 1 - done), k - 1 - done, k)
        for start, width in jit.blocks(k, length, lanes):
            keys = self._keys(src.at(start).load(lanes, width))
            with jit.when(jit.any_lane(keys > heap.get(0).key.cast(keys.dtype))):
                for index in jit.loop(start, start + width):
                    candidate = entry(index)
                    with jit.when(candidate.key > heap.get(0).key):
                        heap.sink(candidate, 0, k)
        for done in jit.loop(k):
            left, index = k - 1 - done, heap.get(0).column
            dst.at(left).store(src.at(index).load())
            indices.at(left).store(index.cast(indices.dtype))
            heap.sink(heap.get(left), 0, left)
