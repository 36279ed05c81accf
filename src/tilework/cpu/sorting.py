"""Ordering a whole line, for when much of it is wanted. Equal elements keep their order."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilework import jit
from tilework.cpu.ranking import Entries, Entry, Top
from tilework.jit import WORD, Int, Pointer, Value, Var, View
from tilework.layout import s32, s64

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_SHORT = 8  # vectors: up to here, comparing all pairs costs less than passing over the digits


@dataclass(frozen=True)
class Sort(Top):
    CYCLES_PER_ELEMENT = 24

    @staticmethod
    def suits(length: int, k: int) -> bool:
        """A result costs a heap as much as many elements cost here."""
        return k > 1 and 32 * k >= length

    def cycles(self, length: Int, k: Int) -> Int:
        return length * self.CYCLES_PER_ELEMENT

    def scratch(self, length: Int, k: Int) -> Int:
        return 2 * length * Entries.BYTES + _DIGITS * WORD

    def along(self, views: Sequence[View], length: Int, numbers: Sequence[Int], scratch: Pointer) -> None:
        (dst, indices, src), (k,), order = views, numbers, Var(scratch)
        with jit.when(length <= _SHORT * jit.target().lanes):
            self._by_ranks(src, length, scratch)
        with jit.otherwise():
            order.value = self._by_digits(src, length, scratch)
        for place in jit.loop(k):
            index = Entries(order.value).get(place).column
            dst.at(place).store(src.at(index).load())
            indices.at(place).store(index.cast(indices.dtype))

    def _by_ranks(self, src: View, length: Int, scratch: Pointer) -> None:
        """An element's place is the number of those that beat it."""
        lanes, kept = jit.target().lanes, scratch + length * Entries.BYTES
        for start, width in jit.blocks(0, length, lanes):
            keys = self._keys(src.at(start).load(lanes, width))
            (kept + start * keys.dtype.itemsize).store(keys)
        spilled = jit.stack(lanes * s32.itemsize)
        for start, width in jit.blocks(0, length, lanes):
            own = (kept + start * keys.dtype.itemsize).load(keys.dtype, lanes)
            columns = jit.constants(list(range(lanes))) + start.cast(s32)
            ranks = Var(jit.constant(0, s32, lanes))
            for other in jit.loop(length):
                key = (kept + other * keys.dtype.itemsize).load(keys.dtype)
                is_beaten = (own < key) | ((own == key) & (columns > other.cast(s32)))
                ranks.value = jit.select(is_beaten, ranks.value + 1, ranks.value)
            spilled.store(ranks.value)
            for lane in jit.loop(width):
                rank = (spilled + lane * s32.itemsize).load(s32).cast(s64)
                Entries(scratch).put(rank, Entry(rank, start + lane))

    def _by_digits(self, src: View, length: Int, scratch: Pointer) -> Pointer:
        """From the least significant on. Gives the half of the scratch memory that has the last order."""
        source, target = Var(scratch), Var(scratch + length * Entries.BYTES)
        counts = scratch + 2 * length * Entries.BYTES
        for index in jit.loop(length):
            key = self._keys(src.at(index).load())
            Entries(scratch).put(index, Entry((key ^ key.dtype.limits[1]).cast(s64), index))  # the best is 0

        def count_of(entry: Entry, shift: Value) -> Pointer:
            return counts.word(entry.key >> shift & _DIGITS - 1)

        for shift in jit.loop(0, key.dtype.bits, _DIGIT_BITS):
            entries, before = Entries(source.value), Var(0)
            for digit in jit.loop(_DIGITS):
                counts.word(digit).store(0)
            for index in jit.loop(length):
                count = count_of(entries.get(index), shift)
                count.store(count.load() + 1)
            with jit.when(count_of(entries.get(0), shift).load() < length):  # else all have this digit
                for digit in jit.loop(_DIGITS):
                    found = counts.word(digit).load()
                    counts.word(digit).store(before.value)
                    before.value += found
                for index in jit.loop(length):
                    count = count_of(entry := entries.get(index), shift)
                    Entries(target.value).put(place := count.load(), entry)
                    count.store(place + 1)
                source.value, target.value = target.value, source.value
        return source.value
