"""Reading the windows of a tile.

Taps along the columns are unrolled, so that a vector is loaded once for all the outputs that use it. Taps
along other axes are loops, which leave out padding. Each turn of those loops is a strip.

Where the registers can hold the totals of all the rows that a strip belongs to, a tile rolls down its band
and reads each strip once. Caches cannot do that for it: pixels often lie a power of two apart.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tilework import jit
from tilework.cpu.blocks import leaves
from tilework.cpu.window.axes import Axis, Repeat, Span, lane_numbers, narrow
from tilework.cpu.window.shapes import rows_under_way, unrolled
from tilework.cpu.window.tiles import Band, Convert, Shape, Tile
from tilework.expr import Expr
from tilework.jit import Int, Value, Var, View
from tilework.layout import DataType, f32
from tilework.specs.window import Slide

_MOST_UNROLLED = 2  # turns of a loop over taps, of which the first then has no total to join
_MOST_SHIFTS = 5  # taps along the lanes that are shifted out of the same vectors, and not loaded anew


class Reading(NamedTuple):
    """How inputs become numbers."""

    dtype: DataType = f32
    padding: float = 0
    zero_points: Sequence[Value] = ()  # are subtracted: one for each column of outputs
    formula: Expr | None = None  # of src and the further sources
    convert: Convert = jit.convert


class Read(NamedTuple):
    """One vector of inputs."""

    value: Value
    exists: Value | None  # false in all lanes if its column is padding
    position: tuple[Int, ...]  # of the first lane, along each axis
    offset: int  # along the columns, from the tile's first tap
    uses: list[tuple[int, tuple[int, int]]]  # each column, and its tap along the last two axes in the strip


class Sums(NamedTuple):
    """The totals of one row of outputs, and the first tap along each axis that a strip is to them."""

    totals: list[Var[Value]]
    taps: tuple[Int, ...]


Add = Callable[[Iterator[Read], Sequence[Sums]], None]


def _turns(count: Int) -> Iterator[Int]:
    return iter(range(count)) if isinstance(count, int) and count <= _MOST_UNROLLED else jit.loop(count)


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
    together = 1 if rule.dilation > 1 else rule.kernel if rule.kernel <= _MOST_SHIFTS else rule.stride
    for group in _turns(rule.kernel // together):
        yield group * together, together
    if rest := rule.kernel % together:
        yield rule.kernel - rest, rest


def come_in_order(along: Axis) -> bool:
    """Whether a window meets its taps row by row, given the axis of the lanes."""
    rule = along.rule
    return (
        not isinstance(rule, Slide)
        or rule.kernel == 1
        or (rule.dilation == 1 and rule.kernel <= _MOST_SHIFTS)
    )


def _spread(tile: Tile, line: View, rule: Repeat) -> Value:
    """In f32, the input of each lane where several lanes share one."""
    first, lanes = tile.lane // rule.times, tile.lanes
    loaded = line.at(first).load(lanes, tile.nest.axes[-1].inputs - first)
    ahead = narrow(jit.minimum(rule.times - tile.lane % rule.times, lanes))  # lanes that read the first
    times = min(rule.times, lanes)
    return jit.permute(jit.convert(loaded, f32), (lane_numbers(lanes) + (times - ahead)) // times)


class _Column(NamedTuple):
    """An input along the columns, and the (column, tap) pairs that read it."""

    offset: int
    uses: list[tuple[int, int]]
    safe_offset: Int  # that of an input at the edge, if this is padding
    exists: Value | None  # unless that is certain


def _load(
    tile: Tile, reading: Reading, lines: Sequence[View], start: Int, taps: int, column: _Column
) -> list[Value]:
    """A vector for each of a group of taps along the lanes."""
    axis, lanes = tile.nest.axes[-1], tile.lanes
    rule, exists = axis.rule, column.exists

    def prepared(loaded: Sequence[Value], mask: Value | None = None) -> Value:
        if reading.formula is not None:
            loaded = [jit.evaluate(reading.formula, leaves(loaded), lanes)]
        value = reading.convert(loaded[0], reading.dtype)
        if reading.zero_points:
            value -= reading.zero_points[column.uses[0][0]]
        is_as_stored = not reading.zero_points and reading.formula is None
        is_zero_filled = exists is None and reading.padding == 0 and is_as_stored
        inside = _both(exists, mask)
        return value if inside is None or is_zero_filled else jit.select(inside, value, reading.padding)

    if axis.is_plain:
        return [prepared([line.at(start).load(lanes, tile.left) for line in lines])]
    if isinstance(rule, Repeat):
        return [prepared([_spread(tile, line, rule) for line in lines])]
    assert isinstance(rule, Slide)
    vectors = []
    for offset in range(0, (lanes - 1) * rule.stride + taps, lanes):
        mask = None if tile.is_interior else inside_lanes(axis, start + offset, lanes)
        loaded = [line.at(start + offset).base.load(line.dtype, lanes, mask) for line in lines]
        vectors.append(prepared(loaded, mask))
    return [jit.pick(vectors, range(tap, tap + lanes * rule.stride, rule.stride)) for tap in range(taps)]


def _both(a: Value | None, b: Value | None) -> Value | None:
    return b if a is None else a if b is None else a & b


def _columns(shape: Shape, axis: Axis, rule: Slide, start: Int) -> list[_Column]:
    users: dict[int, list[tuple[int, int]]] = {}
    for column in range(shape.columns):
        for tap in range(rule.kernel):
            users.setdefault(column * rule.stride + tap * rule.dilation, []).append((column, tap))
    found = []
    for offset, uses in sorted(users.items()):
        if rule.before <= offset <= max(users) - axis.overhang:  # wherever the tile lies
            found.append(_Column(offset, uses, offset, None))
        else:
            inside, edge = axis.holds(start + offset), 0 if offset < rule.before else axis.inputs - 1
            exists = jit.splat(narrow(jit.select(inside, 0, 1)), shape.lanes) == 0
            found.append(_Column(offset, uses, jit.select(inside, offset, edge - start), exists))
    return found


class Windows:
    """The windows of a band. Each output meets its taps in an order that its place leaves alone."""

    def __init__(self, band: Band) -> None:
        *outer, across, _ = band.nest.axes
        self._band, self.rolls = band, band.shape.rows > 1
        self._spans = [axis.span(output) for axis, output in zip(outer, band.row, strict=True)]
        if rule := unrolled(across):
            self._spans.append(Span(band.column * rule.stride - rule.before, 1))
            self._columns = _columns(band.shape, across, rule, self._spans[-1].first)
        else:
            self._spans.append(across.span(band.column))
            self._columns = [_Column(0, [(0, 0)], 0, None)]

    def fold(
        self, tile: Tile, reading: Reading, add: Add, neutral: Value, totals: int
    ) -> Iterator[tuple[Tile, list[Value]]]:
        """For each row, so many totals: from `neutral`, after `add` has seen each strip."""
        if self.rolls:
            yield from self._roll(tile, reading, add, neutral)
            return
        variables = [Var(neutral) for _ in range(totals)]
        for taps, reads in self.strips(tile, reading):
            add(reads, [Sums(variables, taps)])
        yield tile, [variable.value for variable in variables]

    def strips(self, tile: Tile, reading: Reading) -> Iterator[tuple[tuple[Int, ...], Iterator[Read]]]:
        """Loops over one row's strips, giving the first tap along each axis."""
        along = tile.nest.axes[-1]
        slide = along.rule if isinstance(along.rule, Slide) else Slide()
        for place in _walk(self._spans):
            inputs, taps = zip(*place, strict=True)
            for tap, count in _lane_groups(along):
                start = tile.lane * slide.stride + (tap * slide.dilation - slide.before)
                yield (*taps, tap), self._reads(tile, reading, inputs, start, count)

    def _roll(
        self, tile: Tile, reading: Reading, add: Add, neutral: Value
    ) -> Iterator[tuple[Tile, list[Value]]]:
        """Each turn reads the inputs that complete one row, and begin or continue the next few."""
        down, (*outer, top) = tile.nest.axes[-3], tile.row
        assert isinstance(down.rule, Slide)
        (kernel, stride, _, before, _), under_way = down.rule, rows_under_way(down.rule)
        rows = [[Var(neutral) for _ in range(tile.width)] for _ in range(under_way)]
        first_input = jit.maximum(top * stride - before, 0)
        for row in jit.loop(top - (under_way - 1), top + self._band.height):
            for last_tap in range(kernel - stride, kernel):
                y, taps = row * stride + (last_tap - before), range(last_tap, -1, -stride)
                sums = [
                    Sums(totals, (*[0] * len(outer), tap, 0, 0))
                    for totals, tap in zip(rows, taps, strict=False)
                ]
                with jit.when((y >= first_input) & (y < down.inputs)):
                    if self._band.shape.prefetches:
                        self._prefetch_beside(tile, (*outer, y))
                    add(self._reads(tile, reading, (*outer, y, self._spans[-1].first), tile.lane, 1), sums)
            with jit.when(row >= top):
                yield tile._replace(row=(*outer, row)), [total.value for total in rows[0]]
            for totals, below in zip(rows, [*rows[1:], None], strict=True):
                for column, total in enumerate(totals):
                    total.value = below[column].value if below else neutral

    def _prefetch_beside(self, tile: Tile, row: Sequence[Int]) -> None:
        """Asks for the next band's inputs: no hardware prefetcher follows a walk down so many rows."""
        src, columns = tile.nest.src, [column.offset for column in self._columns]
        across = unrolled(tile.nest.axes[-2])
        assert across
        advance = tile.width * across.stride
        beside = src.at(*row, self._spans[-1].first + advance, tile.lane)
        for offset in (offset for offset in columns if offset + advance not in columns):
            for line in range(0, tile.lanes * src.dtype.itemsize, jit.CACHE_LINE):
                (beside.at(offset, 0).base + line).prefetch(level=2)

    def _reads(
        self, tile: Tile, reading: Reading, inputs: Sequence[Int], start: Int, taps: int
    ) -> Iterator[Read]:
        for column in self._columns:
            offset, uses, safe_offset, exists = column
            lines = [view.at(*inputs, 0).at(safe_offset, 0) for view in (tile.nest.src, *tile.nest.sources)]
            for tap, value in enumerate(_load(tile, reading, lines, start, taps, column)):
                position = *inputs[:-1], inputs[-1] + offset, start + tap
                yield Read(value, exists, position, offset, [(user, (k, tap)) for user, k in uses])
