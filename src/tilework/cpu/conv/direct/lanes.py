"""The three things that the lanes of a register can hold, and the products that go with each."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tilework import jit
from tilework.cpu.contraction import Broadcast, Loader, Term
from tilework.jit import Dot, Int, Value, View
from tilework.layout import s8, s32, u8


def _operand(dot: Dot, elements: Value) -> Value:
    """Signed bytes move up by 128. So does the padding, whose products are taken off every total."""
    return elements.bitcast(u8) ^ 0x80 if elements.dtype is s8 else jit.convert(elements, dot.a)


@dataclass(frozen=True)
class Outputs:
    """Neighbouring output channels: an element of a pixel meets a vector of weights."""

    closing_steps: ClassVar[int] = 2  # as long as these many steps, a register takes to reach dst

    @property
    def groups_per_vector(self) -> int:
        return 1

    def columns_per_vector(self, target: jit.Target) -> int:
        return target.lanes

    def stride(self, target: jit.Target, dot: Dot) -> int:
        """The input channels that one step covers."""
        return dot.depth

    def terms(
        self, dot: Dot, pixels: Sequence[View], b: Loader, start: Int, stop: Int, ragged: bool
    ) -> list[Term]:
        def read(k: Int, row: int, size: int, count: Int | None) -> Value:
            place = pixels[row].at(k)
            if place.dtype.is_float:
                return jit.convert(place.load(size, count), dot.a)
            if count is not None and jit.is_constant(count, 1):
                # Its copies meet weights of zero, and need no mask.
                return jit.splat(place.load(), size)
            return place.load(size, count)

        a = Broadcast(dot.depth, read, functools.partial(_operand, dot))
        return [Term(a, b, start, stop, dot.depth, ragged)]

    def channels(self, totals: Sequence[Value]) -> list[Value]:
        """A pixel's totals as vectors of output channels."""
        return list(totals)


@dataclass(frozen=True)
class Groups(Outputs):
    """The output channels of several small groups: a shuffle hands each lane an input of its own group."""

    groups: int
    inputs: int
    outputs: int

    @property
    def groups_per_vector(self) -> int:
        return self.groups

    def terms(
        self, dot: Dot, pixels: Sequence[View], b: Loader, start: Int, stop: Int, ragged: bool
    ) -> list[Term]:
        steps, channels = self.inputs // dot.depth, self.groups * self.inputs
        group_of = [min(lane // self.outputs, self.groups - 1) for lane in range(jit.target().lanes)]

        @functools.cache
        def words(row: int) -> Value:
            return _operand(dot, pixels[row].load(1 << (channels - 1).bit_length(), channels)).bitcast(s32)

        def a(k: Int, row: int, count: Int | None) -> Value:
            picks = [group * steps + jit.known(k) // dot.depth for group in group_of]
            return jit.pick([words(row)], picks).bitcast(dot.a)

        return [Term(a, b, k, k + dot.depth, dot.depth) for k in range(0, self.inputs, dot.depth)]


@dataclass(frozen=True)
class Inputs(Outputs):
    """Parts of the sum for one output channel, where there are too few of those to fill a vector."""

    closing_steps = 12

    def columns_per_vector(self, target: jit.Target) -> int:
        return 1

    def stride(self, target: jit.Target, dot: Dot) -> int:
        return target.lanes * dot.depth

    def terms(
        self, dot: Dot, pixels: Sequence[View], b: Loader, start: Int, stop: Int, ragged: bool
    ) -> list[Term]:
        stride = self.stride(jit.target(), dot)

        def a(k: Int, row: int, count: Int | None) -> Value:
            return _operand(dot, pixels[row].at(k).load(stride, count))

        return [Term(a, b, start, stop, stride, ragged)]

    def channels(self, totals: Sequence[Value]) -> list[Value]:
        return [jit.sum_each(totals)]
