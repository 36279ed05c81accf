"""Reading the windows of a tile.

Taps along the columns are unrolled, so that a vector is loaded once for all the outputs that use it. Taps
along other axes are loops, which leave out padding. Each turn of those loops is a strip.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilework import jit
from tilework.cpu.window.axes import Axis, Repeat, Span, lane_numbers, narrow
from tilework.cpu.window.kernel import Nest, Tile
from tilework.jit import Int, Value, View
from tilework.layout import DataType, f32
from tilework.specs.window import Slide

LONGEST_UNROLLED = 32  # taps along the columns: the code of more would take long to compile
WIDEST_STRIDE = 8  # along the lanes: beyond it, sorting whole vectors costs more than a gather
_VECTORS = 4  # in a tile of one column, to hide the latency of its sums


class Reading(NamedTuple):
    """How inputs become numbers."""

    dtype: DataType = f32
    padding: float = 0
    zero_point: Value | None = None  # is subtracted


class Read(NamedTuple):
    """One vector of inputs."""

    value: Value
    inside: Value | None  # the lanes that are not padding, unless all are
    position: tuple[Int, ...]  # of the first lane, along each axis
    offset: int  # along the columns, from the tile's first tap
    uses: list[tuple[int, tuple[int, int]]]  # each column, and its tap along the last two axes in the strip


class Strip(NamedTuple):
    taps: tuple[Int, ...]  # the first, along each axis
    reads: Iterator[Read]


def unrolled(axis: Axis) -> Slide | None:
    """The window along the columns, if tiles unroll it."""
    return axis.rule if isinstance(axis.rule, Slide) and axis.rule.kernel <= LONGEST_UNROLLED else None


def tile_shape(nest: Nest, lanes: int, widest: int) -> tuple[int, int]:
    """Where columns cannot share their loads, a tile is several vectors deep instead."""
    if unrolled(nest.axes[-2]):
        return widest, lanes
    return 1, lanes * _VECTORS if nest.axes[-1].is_plain else lanes


def _turns(count: Int) -> Iterator[Int]:
    return iter(range(count)) if isinstance(count, int) and count <= 1 else jit.loop(count)


def _walk(spans: Sequence[Span]) -> Iterator[list[tuple[Int, Int]]]:
    """Nested loops, giving the input and the tap along each axis."""
    if not spans:
        yield []
        return
    for outer in _walk(spans[:-1]):
        first, count, tap, step = spans[-1]
        for turn in _turns(count):
            yield [*outer, (first + turn * step, tap + turn)]


def _between(low: Int, high: Int, lanes: int, step: int = 1) -> Value:
    """The lanes whose number, times `step`, lies in [low, high)."""
    numbers = lane_numbers(lanes, step)
    low, high = (narrow(jit.clamp(bound, 0, lanes * step)) for bound in (low, high))
    return (numbers >= low) & (numbers < high)


def inside_lanes(axis: Axis, start: Int, lanes: int, step: int = 1) -> Value:
    """Which of the inputs `start`, `start + step` and so on exist."""
    return _between(0 - start, axis.inputs - start, lanes, step)


def _lane_groups(axis: Axis) -> Iterator[tuple[Int, int]]:
    """The taps along the lanes in groups that the same loads serve: the first, and how many."""
    rule = axis.rule
    if not isinstance(rule, Slide):
        yield 0, 1
        return
    together = rule.stride if rule.dilation == 1 else 1
    for group in _turns(rule.kernel // together):
        yield group * together, together
    if rest := rule.kernel % together:
        yield rule.kernel - rest, rest


def spread(tile: Tile, line: View, rule: Repeat) -> Value:
    """In f32, the input of each lane where several lanes share one."""
    first, lanes = tile.lane // rule.times, tile.lanes
    loaded = line.at(first).load(lanes, tile.nest.axes[-1].inputs - first)
    ahead = narrow(jit.minimum(rule.times - tile.lane % rule.times, lanes))  # lanes that read the first
    times = min(rule.times, lanes)
    return jit.permute(jit.convert(loaded, f32), (lane_numbers(lanes) + (times - ahead)) // times)


def _load(tile: Tile, line: View, start: Int, taps: int) -> list[tuple[Value, Value | None]]:
    """A vector for each of a group of taps along the lanes, with the mask of those that are not padding."""
    axis, lanes = tile.nest.axes[-1], tile.lanes
    rule = axis.rule
    if axis.is_plain:
        return [(line.at(start).load(lanes, tile.count), None)]
    if isinstance(rule, Repeat):
        return [(spread(tile, line, rule), None)]
    assert isinstance(rule, Slide)

    def mask(first: Int, step: int = 1) -> Value | None:
        return None if tile.is_interior else inside_lanes(axis, first, lanes, step)

    starts = [start + vector * lanes for vector in range(rule.stride)]
    phases = jit.unweave([line.at(first).base.load(line.dtype, lanes, mask(first)) for first in starts])
    is_padded = rule.before > 0 or axis.overhang > 0
    return [(phases[tap], mask(start + tap, rule.stride) if is_padded else None) for tap in range(taps)]


class _Column(NamedTuple):
    """An input along the columns, and the (column, tap) pairs that read it."""

    offset: int
    uses: list[tuple[int, int]]
    safe_offset: Int  # that of the nearest input, if this is padding
    inside: Value | None


def _columns(tile: Tile, axis: Axis, rule: Slide, start: Int) -> list[_Column]:
    users: dict[int, list[tuple[int, int]]] = {}
    for column in range(tile.width):
        for tap in range(rule.kernel):
            users.setdefault(column * rule.stride + tap * rule.dilation, []).append((column, tap))
    found = []
    for offset, uses in sorted(users.items()):
        if rule.before <= offset <= max(users) - axis.overhang:  # wherever the tile lies
            found.append(_Column(offset, uses, offset, None))
        else:
            nearest = jit.as_value(jit.clamp(start + offset, 0, axis.inputs - 1))
            inside = jit.splat(narrow(jit.minimum(abs(start + offset - nearest), 1)), tile.lanes) == 0
            found.append(_Column(offset, uses, nearest - start, inside))
    return found


def strips(tile: Tile, reading: Reading) -> Iterator[Strip]:
    """Loops over the tile's windows. Each output meets its taps in an order that its place leaves alone."""
    *outer, across, along = tile.nest.axes
    spans = [axis.span(output) for axis, output in zip(outer, tile.row, strict=True)]
    if rule := unrolled(across):
        spans.append(Span(tile.column * rule.stride - rule.before, 1))
        columns = _columns(tile, across, rule, spans[-1].first)
    else:
        spans.append(across.span(tile.column))
        columns = [_Column(0, [(0, 0)], 0, None)]
    slide = along.rule if isinstance(along.rule, Slide) else Slide()

    def reads(inputs: Sequence[Int], start: Int, taps: int) -> Iterator[Read]:
        for offset, uses, safe_offset, exists in columns:
            line = tile.nest.src.at(*inputs, 0).at(safe_offset, 0)
            for tap, (loaded, in_row) in enumerate(_load(tile, line, start, taps)):
                value = jit.convert(loaded, reading.dtype)
                inside = exists if in_row is None else in_row if exists is None else exists & in_row
                if reading.zero_point is not None:
                    value -= reading.zero_point
                is_zero_filled = exists is None and reading.padding == 0 and reading.zero_point is None
                if inside is not None and not is_zero_filled:
                    value = jit.select(inside, value, reading.padding)
                position = *inputs[:-1], inputs[-1] + offset, start + tap
                yield Read(value, inside, position, offset, [(column, (k, tap)) for column, k in uses])

    for place in _walk(spans):
        inputs, taps = zip(*place, strict=True)
        for tap, count in _lane_groups(along):
            start = tile.lane * slide.stride + (tap * slide.dilation - slide.before)
            yield Strip((*taps, tap), reads(inputs, start, count))
