"""Values that run along a line: cumulative sums and products, and plain counting."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tilework import jit
from tilework.cpu.blocks import spans
from tilework.jit import Int, Pointer, Value, Var, View
from tilework.jit.vectors import shuffle
from tilework.layout import f64, s64

_COMBINATIONS = {"add": (operator.add, 0), "mul": (operator.mul, 1)}


def _shifted(vector: Value, lanes: int, filler: Value) -> Value:
    """Moved up by so many lanes, with `filler`'s coming in."""
    return shuffle(filler, vector, range(vector.lanes - lanes, 2 * vector.lanes - lanes))


@dataclass(frozen=True)
class Running:
    """The views are dst and src."""

    algorithm: str
    exclusive: bool

    def _identity(self, src: View, lanes: int) -> Value:
        return jit.constant(_COMBINATIONS[self.algorithm][1], f64 if src.dtype.is_float else s64, lanes)

    def along(self, views: Sequence[View], length: Int, numbers: Sequence[Int], scratch: Pointer) -> None:
        (dst, src), (combine, _), lanes = views, _COMBINATIONS[self.algorithm], jit.target().lanes // 2
        # Shifting in a known zero becomes an expand instruction, which on AMD waits for its last result.
        identity = self._identity(src, lanes)
        identity += (jit.as_value(length) >> 63).cast(identity.dtype)
        before = Var(identity)

        def advance(first: Int, width: Int | None) -> None:
            within = jit.convert_wrapping(src.at(first).load(lanes, width), identity.dtype)
            for doubling in range(lanes.bit_length() - 1):
                within = combine(within, _shifted(within, 1 << doubling, identity))
            totals = combine(before.value, _shifted(within, 1, identity) if self.exclusive else within)
            dst.at(first).store(jit.convert_wrapping(totals, dst.dtype), width)
            before.value = combine(before.value, jit.splat(jit.extract(within, lanes - 1), lanes))

        spans(length, lanes, advance)

    def across(self, views: Sequence[View], length: Int, count: Int) -> None:
        (dst, src), (combine, _), lanes = views, _COMBINATIONS[self.algorithm], jit.target().lanes
        total = Var(self._identity(src, lanes))
        for index in jit.loop(length):
            before, given = total.value, src.at(index, 0).load(lanes, count)
            total.value = combine(before, jit.convert_wrapping(given, before.dtype))
            result = before if self.exclusive else total.value
            dst.at(index, 0).store(jit.convert_wrapping(result, dst.dtype), count)


@dataclass(frozen=True)
class Count:
    """The numbers are the start and the step."""

    def along(self, views: Sequence[View], length: Int, numbers: Sequence[Int], scratch: Pointer) -> None:
        (dst,), (start, step), lanes = views, numbers, jit.target().lanes // 2
        for first, width in jit.blocks(0, length, lanes):
            values = (jit.constants(list(range(lanes)), s64) + first) * step + start
            dst.at(first).store(jit.convert_wrapping(values, dst.dtype), width)
