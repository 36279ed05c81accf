"""Pooling on the window skeleton."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilework import expr, jit
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    arena_end,
    dense_where_open,
    require,
    require_types,
)
from tilework.cpu.mapping import padding_steps
from tilework.cpu.rows import row_schedule
from tilework.cpu.window import plan, taps
from tilework.cpu.window.axes import Axis, Bins, lane_numbers, narrow
from tilework.cpu.window.plan import Rules, Work
from tilework.cpu.window.shapes import tile_shape, unrolled
from tilework.cpu.window.taps import Read, Reading, Sums, Windows
from tilework.cpu.window.tiles import Band, Nest, Shape, Tile
from tilework.expr import Expr, rows
from tilework.expr.formulas import power
from tilework.jit import Int, Value, Var
from tilework.layout import DataType, f32, s32
from tilework.specs.pooling import PoolingSpec
from tilework.specs.spec import Spec
from tilework.specs.window import LIMIT, Slide

Combine = Callable[[Value, Value], Value]

_VALUE = expr.operand(0)
_SQUARE = _VALUE * _VALUE
_TALLEST_ROLLED = 7
_LARGEST_EVEN_BIN = 4  # equal bins of adaptive pooling up to this size are compiled in, as a sliding window


def _widest(nest: Nest, target: jit.Target) -> int:
    """Half of the registers hold totals. Wider tiles share few more loads, and take longer to compile."""
    rule = unrolled(nest.axes[-2])
    return target.registers // 2 - 2 if rule and rule.stride == 1 else target.registers // 4


def _tree(values: Sequence[Value], combine: Combine) -> Value:
    """Powers of two first, so that overlapping windows share their partial results."""
    if len(values) == 1:
        return values[0]
    half = 1 << (len(values) - 1).bit_length() - 1
    return combine(_tree(values[:half], combine), _tree(values[half:], combine))


def pool(
    windows: Windows, tile: Tile, reading: Reading, combine: Combine, term: Expr = _VALUE
) -> Iterator[tuple[Tile, list[Value]]]:
    """For each row, combines `term` of each input of each window. `reading.padding` must be neutral."""
    rule = unrolled(tile.nest.axes[-2])
    shared = rule.kernel if rule and rule.stride == rule.dilation == 1 and not windows.rolls else 1
    neutral = jit.constant(reading.padding, reading.dtype, tile.lanes)

    def add(reads: Iterator[Read], sums: Sequence[Sums]) -> None:
        """Overlapping windows share a total for each column of inputs, and combine those at the end."""
        for read in reads:
            value = _evaluate(term, read.value)
            for slot in [read.offset] if shared > 1 else [column for column, _ in read.uses]:
                total = sums[0].totals[slot]
                if total.value.name == neutral.name:
                    total.value = value
                elif term is _SQUARE:
                    total.value = jit.multiply_add(read.value, read.value, total.value)
                else:
                    total.value = combine(total.value, value)

    def add_rolling(reads: Iterator[Read], sums: Sequence[Sums]) -> None:
        """Each column's part of the strip is combined once, for all the rows that it belongs to."""
        terms: list[list[Value]] = [[] for _ in range(tile.width)]
        for read in reads:
            for column, _ in read.uses:
                terms[column].append(_evaluate(term, read.value))
                if rule and len(terms[column]) == rule.kernel:
                    part = _tree(terms[column], combine)
                    for totals, first_taps in sums:
                        is_first = jit.is_constant(first_taps[-3], 0)
                        totals[column].value = part if is_first else combine(totals[column].value, part)

    for row, totals in windows.fold(
        tile, reading, add_rolling if windows.rolls else add, neutral, tile.width + shared - 1
    ):
        yield row, [_tree(totals[column : column + shared], combine) for column in range(tile.width)]


def _evaluate(formula: Expr, value: Value) -> Value:
    return value if formula is _VALUE else jit.evaluate(formula, {_VALUE: value}, value.lanes)


def _indices(tile: Tile, position: Sequence[Int]) -> Value:
    """Those of a vector of inputs."""
    rule, pitches = tile.nest.axes[-1].rule, tile.nest.pitches
    ramp = lane_numbers(tile.lanes, rule.stride if isinstance(rule, Slide) else 1) * narrow(pitches[-1])
    return ramp + narrow(sum(map(operator.mul, position, pitches)))


def _prefetch_ahead(tile: Tile, position: Sequence[Int]) -> None:
    """Asks for what a later tile reads there: hardware prefetchers lose track of so many short runs."""
    src, across, along = tile.nest.src, *(axis.rule for axis in tile.nest.axes[-2:])
    if isinstance(across, Slide) and isinstance(along, Slide):
        later = src.at(*position).at(2 * tile.width * across.stride, 0)
        for line in range(0, tile.lanes * along.stride * src.dtype.itemsize, jit.CACHE_LINE):
            (later.base + line).prefetch()


@dataclass(frozen=True)
class _Maximum:
    """With a view of its own, it stores there where each maximum lies."""

    name = "max_pool"
    is_in_order: bool = True  # whether indices grow row by row

    def _reading(self, dtype: DataType) -> Reading:
        if dtype.kind in ("int", "uint"):
            return Reading(dtype, 0 if dtype.kind == "uint" else -(1 << dtype.bits - 1))
        return Reading(f32, -math.inf)

    def shape(self, template: Nest, target: jit.Target) -> Shape:
        if template.own:
            columns = target.registers // (4 if template.axes[-1].is_plain else 8)
            return Shape(columns if unrolled(template.axes[-2]) else 1, target.lanes)
        lanes = target.lanes * 32 // self._reading(template.src.dtype).dtype.bits
        return tile_shape(template, target, lanes, _widest(template, target), _TALLEST_ROLLED)

    def compute(self, band: Band) -> None:
        windows, reading = Windows(band), self._reading(band.nest.src.dtype)
        for tile in band.tiles():
            if not (band.nest.own and self.is_in_order and taps.come_in_order(band.nest.axes[-1])):
                self._carefully(windows, tile, reading)
                continue
            maxima, indices, is_doubtful = self._scan(windows, tile, reading)
            with jit.when(jit.rarely(is_doubtful)):
                self._carefully(windows, tile, reading)
            with jit.otherwise():
                self._record(tile, indices)
                tile.finish(maxima)

    def _record(self, tile: Tile, indices: Sequence[Value]) -> None:
        (view,) = tile.nest.own
        for column, index in enumerate(indices):
            tile.at(view, column).store(index.cast(view.dtype), tile.left)

    def _carefully(self, windows: Windows, tile: Tile, reading: Reading) -> None:
        larger = jit.maximum_or_nan if reading.dtype is f32 else jit.maximum
        for row, maxima in pool(windows, tile, reading, larger):
            if tile.nest.own:
                self._record(row, self._find(windows, row, reading, maxima))
            row.finish(maxima)

    def _scan(self, windows: Windows, tile: Tile, reading: Reading) -> tuple[list[Value], list[Value], Value]:
        """The maxima and their indices in one pass. It is in doubt after a NaN, or where nothing has won."""
        nest, lanes = tile.nest, tile.lanes
        maxima = [Var(jit.constant(reading.padding, reading.dtype, lanes)) for _ in range(tile.width)]
        found = [Var(jit.constant(0, s32, lanes)) for _ in maxima]
        sums = [Var(jit.constant(0, f32, lanes)) for _ in range(2)]  # only to show a NaN
        for _, reads in windows.strips(tile, reading):
            first = None
            for number, (value, _, position, offset, uses) in enumerate(reads):
                tap = uses[0][1][1]
                if first is None:
                    first = _indices(tile, position)
                index = first + narrow(offset * nest.pitches[-2] + tap * nest.pitches[-1])
                if tap == 0:
                    _prefetch_ahead(tile, position)
                if reading.dtype is f32:
                    sums[number % len(sums)].value += value
                for column, _ in uses:
                    found[column].value = jit.select(value > maxima[column].value, index, found[column].value)
                    maxima[column].value = jit.maximum(maxima[column].value, value)
        results, total = [each.value for each in maxima], sums[0].value + sums[1].value
        is_doubtful = (_tree(results, jit.minimum) == reading.padding) | (total != total)
        is_doubtful &= jit.first_lanes(lanes if tile.left is None else tile.left, lanes)
        return results, [each.value for each in found], jit.any_lane(is_doubtful)

    def _find(self, windows: Windows, tile: Tile, reading: Reading, maxima: Sequence[Value]) -> list[Value]:
        """A second pass takes the least index that fits, so the order of the taps does not matter."""
        along = tile.nest.axes[-1]
        stride = along.rule.stride if isinstance(along.rule, Slide) else 1
        found = [Var(jit.constant(LIMIT, s32, tile.lanes)) for _ in maxima]
        for _, reads in windows.strips(tile, reading):
            for value, exists, position, _, uses in reads:
                index = _indices(tile, position)
                index = index if exists is None else jit.select(exists, index, LIMIT)
                if not along.is_plain:
                    index = jit.select(
                        taps.inside_lanes(along, position[-1], tile.lanes, stride), index, LIMIT
                    )
                for column, _ in uses:
                    fits, least = (value == maxima[column]) | (value != value), found[column]
                    least.value = jit.select(fits, jit.minimum(least.value, index), least.value)
        return [jit.select(least.value == LIMIT, -1, least.value) for least in found]


@dataclass(frozen=True)
class Sum:
    name: str
    term: Expr = _VALUE

    def shape(self, template: Nest, target: jit.Target) -> Shape:
        if jit.cost(self.term) > 4:
            return Shape(1, target.lanes)
        return tile_shape(template, target, target.lanes, _widest(template, target), _TALLEST_ROLLED)

    def compute(self, band: Band) -> None:
        windows = Windows(band)
        for tile in band.tiles():
            for row, totals in pool(windows, tile, Reading(), operator.add, self.term):
                row.finish(totals)


@dataclass(frozen=True)
class _Mean(Sum):
    with_padding: bool = False

    def compute(self, band: Band) -> None:
        (*outer, across, _), windows = band.nest.axes, Windows(band)
        widths = [self._count(across, band.column + column) for column in range(band.shape.columns)]
        for tile in band.tiles():
            along = self._along_lanes(tile)
            for row, totals in pool(windows, tile, Reading(), operator.add):
                count = math.prod(map(self._count, outer, row.row), start=along)
                row.finish([total / (count * width) for total, width in zip(totals, widths, strict=True)])

    def _count(self, axis: Axis, output: Int) -> Value:
        """A window that is all padding has the mean 0."""
        return jit.as_value(jit.maximum(axis.counted(output, self.with_padding), 1)).cast(f32)

    def _along_lanes(self, tile: Tile) -> Value:
        axis = tile.nest.axes[-1]
        rule = axis.rule
        assert isinstance(rule, Slide)
        if self.with_padding:
            axis = axis._replace(inputs=axis.inputs + rule.before + rule.after)
            rule = rule._replace(before=0, after=0)
        if tile.is_interior or (rule.before <= 0 and axis._replace(rule=rule).overhang <= 0):
            return jit.constant(rule.kernel, f32)
        count = Var(jit.constant(0, f32, tile.lanes))
        for tap in jit.loop(rule.kernel):
            start = tile.lane * rule.stride + tap * rule.dilation - rule.before
            count.value += jit.select(taps.inside_lanes(axis, start, tile.lanes, rule.stride), 1.0, 0.0)
        return jit.maximum(count.value, 1)


def followed_by(first: Expr, count: int, epilogue: Expr, operands: int) -> Expr:
    """The epilogue of `first`, which reads `count` operands of its own after the result."""
    return expr.substitute(epilogue, [first, *(expr.operand(1 + count + i) for i in range(operands))])


def _bins(inputs: int, outputs: int) -> Slide | Bins:
    if type(inputs) is int and inputs % outputs == 0 and (size := inputs // outputs) <= _LARGEST_EVEN_BIN:
        return Slide(size, size)
    return Bins()


def _covers(slide: Slide, size: int) -> bool:
    """Whether the one window is the whole axis. Comparing a symbolic size would pin it."""
    return type(size) is int and slide == Slide(size, slide.stride)


def pooling_rules(spec: Spec) -> Rules:
    assert isinstance(spec, PoolingSpec)
    is_blocked = spec["src"].blocks or spec["dst"].blocks
    require(spec.numbering == "image" or not is_blocked, "indices cannot count the channels of blocks")
    inputs, outputs = spec["src"].shape[2:], spec["dst"].shape[2:]
    if spec.window is None or all(map(_covers, spec.window.axes, inputs)):
        return dict(enumerate(map(_bins, inputs, outputs), start=2))
    return dict(enumerate(spec.window.axes, start=2))


def _pooling_work(spec: PoolingSpec, tensors: Tensors) -> Work:
    epilogue, names = spec.epilogue()
    work = Work(
        _Maximum(spec.numbering != "tensor_by_columns"),
        pooling_rules(spec),
        tensors["src"],
        tensors["dst"],
        epilogue,
        [tensors[name] for name in names],
        ceil_mode=bool(spec.window and spec.window.ceil_mode),
    )
    if spec.algorithm == "max":
        return work._replace(own=[tensors[spec.record]], pitches=spec.pitches) if spec.record else work
    if spec.algorithm == "lp":
        total, finish = Sum("lp_pool", power(abs(_VALUE), spec.p)), power(_VALUE, 1 / spec.p)
    elif spec.divisor:
        total, finish = Sum("sum_pool"), _VALUE / spec.divisor
    else:
        total, finish = _Mean("avg_pool", with_padding=spec.algorithm == "avg_include_padding"), _VALUE
    return work._replace(operator=total, formula=followed_by(finish, 0, epilogue, len(names)))


def _schedule_pooling(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, PoolingSpec)
    padding = padding_steps(tensors[spec.record], target) if spec.record else []
    return Schedule(plan.window_steps(_pooling_work(spec, tensors), target) + padding)


def is_global(spec: PoolingSpec) -> bool:
    return all(size == 1 for size in spec["dst"].shape[2:]) and (
        spec.window is None or all(map(_covers, spec.window.axes, spec["src"].shape[2:]))
    )


def _accept_global(spec: Spec, target: jit.Target) -> Spec:
    assert isinstance(spec, PoolingSpec)
    src, dst = spec["src"], spec["dst"]
    require(
        not spec.is_runtime and all(desc.is_plain for desc in spec.descs.values() if desc is not dst),
        "a layout is open or blocked",
    )
    require(is_global(spec), "the window is not the whole image")
    require(not spec.record and src.dtype is not s32, "only f32 values can be reduced")
    require(src.shape[1] < target.lanes or not plan.is_contiguous(src, 1), "channels fill the vectors")
    require(not dst.blocks, "dst is blocked")
    require_types(spec, spec.descs, jit.CONVERTIBLE)
    return dense_where_open(spec)


def _schedule_global(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    """An image that lies in one piece is a row to reduce."""
    assert isinstance(spec, PoolingSpec)
    (epilogue, names), src = spec.epilogue(), spec["src"]
    if spec.algorithm == "lp":
        pooled = power(rows.total(power(abs(_VALUE), spec.p)), 1 / spec.p)
    elif spec.algorithm == "max":
        pooled = expr.apply("row_max", _VALUE)
    else:
        pooled = rows.total(_VALUE) / (spec.divisor or rows.LENGTH)
    result, inputs = (
        (tensors["dst"], followed_by(pooled, 0, epilogue, len(names))),
        [tensors[name] for name in ("src", *names)],
    )
    return row_schedule([result], inputs, src.shape, range(2, src.ndim), target, arena_end(tensors))


POOLING = (
    Implementation("rows", _accept_global, _schedule_global),
    *plan.implementations("window", pooling_rules, _schedule_pooling),
)
