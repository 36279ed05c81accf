"""Backward passes on the window skeleton: each input of the forward pass sums the outputs that read it.

Nothing is scattered, so no two threads meet, and no index is trusted with an address. Along a sliding
window, inputs a stride apart have the same readers, one further on. Tiles therefore span whole strides, in
which each vector of readers is loaded once and added to the few phases that it has read.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu.window.axes import Axis, Bins, narrow
from tilework.cpu.window.shapes import whole_vectors
from tilework.cpu.window.taps import inside_lanes
from tilework.cpu.window.tiles import Band, Nest, Shape, Tile
from tilework.jit import Int, Value, Var, View
from tilework.layout import f32, s64
from tilework.specs.window import Slide

_LONGEST_PERIOD = 8  # columns
_MOST_TAPS = 64  # unrolled along the columns and the lanes together: more would take long to compile
_MOST_VECTORS = 4  # side by side


class Reader(NamedTuple):
    """An output of the forward pass along one axis, or along the lanes a vector of them."""

    position: Int
    weight: Value | None = None
    users: Sequence[int] = (0,)  # the columns of the tile, or the phases of its lanes, that it has read
    exists: Value | None = None  # unless that is certain
    taps: Sequence[Int] = (0,)  # by which it has read each of them, if it is a sliding window


def _slide(axis: Axis) -> Slide | None:
    rule = axis.forward.rule
    return rule if isinstance(rule, Slide) else None


def _phases(slide: Slide, periods: int) -> dict[int, dict[int, int]]:
    """For so many strides of inputs from 0 on: each output that reads any, and its tap for each of those."""
    users: dict[int, dict[int, int]] = {}
    for phase in range(periods * slide.stride):
        for tap in range(slide.kernel):
            output, rest = divmod(phase + slide.before - tap * slide.dilation, slide.stride)
            if not rest:
                users.setdefault(output, {})[phase] = tap
    return dict(sorted(users.items()))


def _outputs_over(forward: Axis, position: Int) -> Iterator[Int]:
    """Loops over the outputs whose windows hold an input."""
    rule = forward.rule
    if isinstance(rule, Bins):  # which are the bins of the opposite pooling
        first, count, *_ = Axis(forward.outputs, forward.inputs, rule).span(position)
        yield from jit.loop(first, first + count)
        return
    assert isinstance(rule, Slide)
    padded = position + rule.before
    if rule.dilation == 1:
        first, stop = (jit.ceil_div(jit.maximum(padded + 1 - n, 0), rule.stride) for n in (rule.kernel, 0))
        yield from jit.loop(first, jit.minimum(stop, forward.outputs))
        return
    for start in jit.loop(padded + 1 - rule.extent, padded + 1, rule.dilation):
        output = start // rule.stride
        with jit.when((start >= 0) & (start % rule.stride == 0) & (output < forward.outputs)):
            yield output


@dataclass(frozen=True)
class Gather:
    """The sum over the readers. A subclass gives them weights, or says which of them count."""

    name: str

    def weight(self, forward: Axis, output: Int) -> Value | None:
        return None

    def readers(self, nest: Nest, axis: int, position: Int) -> Iterator[Reader]:
        """Loops over those of one input."""
        forward, slide = nest.axes[axis].forward, _slide(nest.axes[axis])
        for output in [position] if forward.is_plain else _outputs_over(forward, position):
            tap = (position + slide.before - output * slide.stride) // slide.dilation if slide else 0
            yield Reader(output, self.weight(forward, output), taps=[tap])

    def factor(self, tile: Tile, readers: Sequence[Reader], column: int, taps: Sequence[Int]) -> Value | None:
        """What multiplies the readers' vector, for a column of the tile that they have read by these taps."""
        weights = [reader.weight for reader in readers if reader.weight is not None]
        return math.prod(weights[1:], start=weights[0]) if weights else None

    def choices(self, tile: Tile, readers: Sequence[Reader]) -> Value | None:
        """If each reader adds to one input only: its index, less that of its lane's first in the tile."""
        return None

    def shape(self, template: Nest, target: jit.Target) -> Shape:
        across, along = map(_slide, template.axes[-2:])
        assert along
        budget, is_plain = target.registers // 2, template.axes[-1].is_plain
        if not across or across.stride > _LONGEST_PERIOD or across.kernel * along.kernel > _MOST_TAPS:
            vectors = (
                whole_vectors(template, target, target.lanes, 2 * _MOST_VECTORS) if is_plain else along.stride
            )
            return Shape(1, target.lanes * (max(vectors, _MOST_VECTORS) if is_plain else vectors), period=0)
        # The deeper a tile is, the longer the runs that it writes.
        most = next((n for n in (2 * _MOST_VECTORS, _MOST_VECTORS) if across.stride * n <= budget), 1)
        vectors = whole_vectors(template, target, target.lanes, most) if is_plain else along.stride
        periods = max(min(budget // vectors, _MOST_TAPS // along.kernel // 2) // across.stride, 1)
        return Shape(periods, target.lanes * vectors, period=across.stride)

    def compute(self, band: Band) -> None:
        nest, period = band.nest, band.shape.period
        along = _slide(nest.axes[-1])
        assert along
        columns = self._unrolled_columns(band, band.shape.lanes // along.stride) if period else None
        for tile in band.tiles():
            tile = tile._replace(column=tile.column * (period or 1), width=tile.width * (period or 1))
            vector = tile._replace(lanes=tile.lanes // along.stride)
            lanes = self._lanes(vector, along)
            zero = jit.constant(0, f32, vector.lanes)
            totals = [[Var(zero) for _ in range(along.stride)] for _ in range(tile.width)]
            for rows in self._rows(nest, tile.row):
                for column in self.readers(nest, -2, tile.column) if columns is None else columns:
                    for lane in lanes:
                        self._add(vector, [*rows, column, lane], totals)
            _finish(tile, [jit.weave([total.value for total in phases]) for phases in totals], period)

    def _rows(self, nest: Nest, row: Sequence[Int]) -> Iterator[list[Reader]]:
        if not row:
            yield []
            return
        for outer in self._rows(nest, row[:-1]):
            for reader in self.readers(nest, len(row) - 1, row[-1]):
                yield [*outer, reader]

    def _unrolled_columns(self, band: Band, lanes: int) -> list[Reader]:
        """One that does not exist stands at the nearest that does, which costs less than a branch."""
        axis, found = band.nest.axes[-2], []
        forward, slide = axis.forward, _slide(axis)
        assert slide
        spare = (1 + slide.before + min(slide.after, slide.extent - 1) - slide.extent) // slide.stride
        for offset, users in _phases(slide, band.shape.columns).items():
            output, exists = band.column + offset, None
            if not 0 <= offset < band.shape.columns + spare:  # the others exist wherever the tile lies
                nearest = jit.as_value(jit.clamp(output, 0, forward.outputs - 1))
                distance = narrow(jit.minimum(abs(nearest - output), 1))
                output, exists = nearest, jit.splat(distance, lanes) == 0
            found.append(Reader(output, self.weight(forward, output), [*users], exists, [*users.values()]))
        return found

    def _lanes(self, tile: Tile, slide: Slide) -> list[Reader]:
        axis, found = tile.nest.axes[-1], []
        if axis.is_plain:
            return [Reader(tile.lane)]
        for offset, users in _phases(slide, 1).items():
            first = tile.lane // slide.stride + offset
            weight = self.weight(axis.forward, jit.constants([*range(tile.lanes)], s64) + first)
            exists = None if tile.is_interior else inside_lanes(axis, first, tile.lanes)
            found.append(Reader(first, weight, [*users], exists, [*users.values()]))
        return found

    def _add(self, tile: Tile, readers: Sequence[Reader], totals: Sequence[Sequence[Var[Value]]]) -> None:
        *rows, column, lane = readers
        value = jit.convert(load(tile.nest.src, tile, readers), f32)
        if column.exists is not None:
            value = jit.select(column.exists, value, 0.0)
        choices, pitches = self.choices(tile, readers), tile.nest.pitches
        for user, across in zip(column.users, column.taps, strict=True):
            for phase, along in zip(lane.users, lane.taps, strict=True):
                total = totals[user][phase]
                weight = self.factor(tile, readers, user, [*(row.taps[0] for row in rows), across, along])
                grown = (
                    total.value + value if weight is None else jit.multiply_add(value, weight, total.value)
                )
                if choices is not None:
                    index = narrow(user * pitches[-2] + phase * pitches[-1]).cast(choices.dtype)
                    grown = jit.select(choices == index, grown, total.value)
                total.value = grown


def load(view: View, tile: Tile, readers: Sequence[Reader]) -> Value:
    """The vector at the readers, with zeros where they do not exist."""
    place = view.at(*(reader.position for reader in readers))
    if tile.nest.axes[-1].is_plain:
        return place.load(tile.lanes, tile.left)
    return place.base.load(view.dtype, tile.lanes, readers[-1].exists)


def _finish(tile: Tile, results: Sequence[Sequence[Value]], period: int) -> None:
    """Stores the vectors of each column. The last stride of columns may be cut short."""
    for column, vectors in enumerate(results):
        is_certain = column <= tile.width - max(period, 1)
        with jit.when(is_certain or tile.column + column < tile.nest.axes[-2].outputs):
            for number, vector in enumerate(vectors):
                start = number * vector.lanes
                left = None if tile.left is None else tile.left - start
                place = tile._replace(column=tile.column + column, lane=tile.lane + start, left=left)
                place._replace(width=1, lanes=vector.lanes).finish([vector])
