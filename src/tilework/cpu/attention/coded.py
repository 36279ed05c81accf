"""Arguments whose elements are codes, with scales and zero points. They load and store like plain views."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tilework import jit
from tilework.jit import Int, Pointer, Value, View, floats
from tilework.layout import DataType, f32, s4, s16, s32, u8


class Nibbles(NamedTuple):
    """A view of 4-bit integers, two in a byte with the first in its low half."""

    base: Pointer
    dtype: DataType
    strides: tuple[Int, ...]  # in elements, as is the offset
    offset: Int

    def at(self, *indices: Int) -> Nibbles:
        steps = zip(indices, self.strides[len(self.strides) - len(indices) :], strict=True)
        return self._replace(offset=sum((index * stride for index, stride in steps), start=self.offset))

    def last(self, axes: int) -> Nibbles:
        return self._replace(strides=self.strides[-axes:])

    @property
    def bytes(self) -> View:
        return View(self.base + (self.offset >> 1), u8, (1,))

    def load(self, lanes: int = 1, count: Int | None = None, dtype: DataType = s32) -> Value:
        """A vector is contiguous, and starts with a byte."""
        if lanes == 1:
            low = self.bytes.load().cast(s32) >> jit.as_value(self.offset & 1).cast(s32) * 4
        else:
            pairs = self.bytes.load(lanes // 2, None if count is None else count + 1 >> 1)
            words = (
                pairs.bitcast(s32) if lanes >= 8 else (pairs.bitcast(s16) if lanes == 4 else pairs).cast(s32)
            )
            spread = (
                jit.splat(words, lanes) if lanes <= 8 else jit.pick([words], [i // 8 for i in range(lanes)])
            )
            low = spread.logical_shift(jit.constants([i % 8 * 4 for i in range(lanes)]))
        if dtype is f32 and floats.has_tables():
            return floats.look_up([(code ^ 8) - 8 if self.dtype is s4 else code for code in range(16)], low)
        return (low << 28 >> 28 if self.dtype is s4 else low & 15).cast(dtype)


class Parameter(NamedTuple):
    """Scales or zero points. Along the depth, `span` neighbours share each value, or all if it is zero."""

    values: View | Nibbles
    span: int

    def load(self, column: Int, lanes: int, count: Int | None) -> Value:
        """Those of one vector. A span is whole vectors, or a vector is whole spans."""
        span = self.span
        place = self.values.at(column // span) if span else self.values
        if not 0 < span < lanes:
            return jit.splat(place.load(), lanes)
        few = place.load(lanes // span, None if count is None else jit.maximum(count + span - 1, 0) // span)
        return jit.pick([few], [lane // span for lane in range(lanes)])


class Coded(NamedTuple):
    codes: View | Nibbles
    scales: Parameter | None
    zero_points: Parameter | None
    column: Int = 0
    dtype: DataType = f32  # of what is loaded and stored

    def map(self, change: Callable[[Any], View | Nibbles]) -> Coded:
        codes = change(self.codes)
        scales, zero_points = (
            None if each is None else each._replace(values=change(each.values))
            for each in (self.scales, self.zero_points)
        )
        return self._replace(codes=codes, scales=scales, zero_points=zero_points)

    def at(self, *indices: Int) -> Coded:
        moved = self.map(lambda view: view.at(*indices[:-1], 0))
        return moved._replace(column=self.column + indices[-1])

    def last(self, axes: int) -> Coded:
        return self.map(lambda view: view.last(axes))

    def load(self, lanes: int, count: Int | None = None) -> Value:
        """One register, or two of f32 that make one of 16-bit elements. Lanes past `count` are zero."""
        width = jit.target().lanes
        halves = [jit.convert_flushing(self._real(0, count), self.dtype)]
        if lanes > width:  # a half with no elements must not read their parameters
            second = jit.Var(jit.constant(0, self.dtype, width))
            with jit.when(True if count is None else count > width):
                real = self._real(width, None if count is None else count - width)
                second.value = jit.convert_flushing(real, self.dtype)
            halves.append(second.value)
        return jit.pick(halves, range(lanes))

    def _real(self, offset: int, count: Int | None) -> Value:
        lanes, column = jit.target().lanes, self.column + offset
        place = self.codes.at(column)
        if self.zero_points is not None:
            codes = place.load(lanes, count).cast(s32) - self.zero_points.load(column, lanes, count).cast(s32)
        else:
            codes = place.load(lanes, count, f32) if isinstance(place, Nibbles) else place.load(lanes, count)
        real = jit.convert(codes, f32)
        if self.scales is not None:
            real *= jit.convert(self.scales.load(column, lanes, count), f32)
        is_whole = count is None or (isinstance(count, int) and count >= lanes)
        return real if is_whole or count is None else jit.select(jit.first_lanes(count, lanes), real, 0.0)

    def store(self, real: Value, count: Int | None = None) -> None:
        assert isinstance(self.codes, View)
        if self.scales is not None:
            real /= jit.convert(self.scales.load(self.column, real.lanes, count), f32)
        if self.zero_points is not None:
            real += self.zero_points.load(self.column, real.lanes, count).cast(f32)
        self.codes.at(self.column).store(jit.convert(real, self.codes.dtype), count)


Matrix = View | Coded


def map_views(matrix: Matrix, change: Callable[[Any], Any]) -> Matrix:
    changed: Matrix = matrix.map(change) if isinstance(matrix, Coded) else change(matrix)
    return changed


def decoded_as(matrix: Matrix, dtype: DataType) -> Matrix:
    return matrix._replace(dtype=dtype) if isinstance(matrix, Coded) else matrix


def stored(matrix: Matrix) -> View | Nibbles:
    return matrix.codes if isinstance(matrix, Coded) else matrix
