"""Max pooling, and where the maxima lie."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tilework import jit
from tilework.cpu.window import taps
from tilework.cpu.window.axes import lane_numbers, narrow
from tilework.cpu.window.combining import TALLEST_ROLLED, pool, pooling_shape, shares_columns, tree
from tilework.cpu.window.shapes import BAND_ROWS, rolling, rows_under_way, unrolled, whole_vectors
from tilework.cpu.window.taps import Read, Reading, Windows
from tilework.cpu.window.tiles import Band, Nest, Shape, Tile
from tilework.jit import Int, Value, Var
from tilework.layout import DataType, bf16, f16, f32, s16, s32, u8
from tilework.specs.window import LIMIT, Slide

_TILES_AHEAD = 2  # of the prefetches
_SPILLING_COLUMNS = 10
_INFINITY = {bf16: 0x7F80, f16: 0x7C00}


def _flipped(bits: Value) -> Value:
    return bits ^ (bits >> 15 & 0x7FFF)


def _rank(value: Value, dtype: DataType) -> Value:
    """A float of 16 bits as an integer that compares alike. Negative NaNs wrap round to the top."""
    return _flipped(value.bitcast(dtype)) - (0x7FFF - _INFINITY[value.dtype])


def _unranked(rank: Value, dtype: DataType) -> Value:
    return _flipped(rank + (0x7FFF - _INFINITY[dtype])).bitcast(dtype)


_FLOATS = Reading(f32, -math.inf)
_RANKS = Reading(s16, -0x8000, convert=_rank)  # twice as many as f32s fit a register


@dataclass(frozen=True)
class Maximum:
    """With a view of its own, it stores there where each maximum lies."""

    is_by_rows: bool  # whether indices grow row by row
    name = "max_pool"

    def _carries_indices(self, nest: Nest) -> bool:
        """Whether one pass can do, in which the earlier of two equal inputs wins."""
        is_ordered = self.is_by_rows and taps.come_in_order(nest.axes[-1])
        return bool(nest.own) and is_ordered and nest.src.dtype.is_float

    def _reading(self, nest: Nest, target: jit.Target) -> Reading:
        dtype, pixel = nest.src.dtype, nest.src.strides[-2]
        if dtype.kind in ("int", "uint"):
            return Reading(dtype, 0 if dtype.kind == "uint" else -(1 << dtype.bits - 1))
        has_many = nest.axes[-1].is_plain and isinstance(pixel, int) and pixel > target.lanes * dtype.itemsize
        indices_fit = not nest.own or (nest.own[0].dtype is u8 and self._carries_indices(nest))
        return _RANKS if dtype in _INFINITY and has_many and indices_fit else _FLOATS

    def shape(self, template: Nest, target: jit.Target) -> Shape:
        reading = self._reading(template, target)
        if not template.own:
            return pooling_shape(template, target, target.lanes * 32 // reading.dtype.bits)
        lanes = target.lanes * (2 if reading is _RANKS else 1)
        if not (across := unrolled(template.axes[-2])):
            return Shape(1, lanes)
        if (
            self._carries_indices(template)
            and (down := rolling(template, TALLEST_ROLLED))
            and rows_under_way(down) > 2
        ):
            columns = target.registers * 3 // 4 // (2 * rows_under_way(down))
            return Shape(max(columns, 2), lanes, BAND_ROWS)
        if self._carries_indices(template) and shares_columns(across):
            # If the registers cannot hold a fair width anyway, a wide tile has the fewest totals to spill.
            fitting = (target.registers // 2 - 3 - across.kernel) // across.stride + 1
            return Shape(
                fitting if fitting > across.kernel // 2 + 1 else _SPILLING_COLUMNS,
                lanes,
                prefetches=True,
            )
        vectors = whole_vectors(template, target, lanes, 4 if across.extent <= across.stride else 2)
        return Shape(target.registers // 4 // vectors, lanes * vectors, prefetches=True)

    def compute(self, band: Band) -> None:
        windows, reading = Windows(band), self._reading(band.nest, jit.target())
        larger = jit.maximum_or_nan if reading.dtype is f32 else jit.maximum
        for tile in band.tiles():
            if self._carries_indices(band.nest):
                _with_indices(band, windows, tile, reading)
                continue
            for row, maxima in pool(windows, tile, reading, larger):
                if band.nest.own:
                    _record(row, _find(windows, row, reading, maxima))
                row.finish([_as_given(each, band.nest, reading) for each in maxima])


def _as_given(value: Value, nest: Nest, reading: Reading) -> Value:
    return _unranked(value, nest.src.dtype) if reading is _RANKS else value


def _record(tile: Tile, indices: Sequence[Value]) -> None:
    (view,) = tile.nest.own
    for column, index in enumerate(indices):
        tile.at(view, column).store(index.cast(view.dtype), tile.left)


def _indices(tile: Tile, read: Read, dtype: DataType = s32) -> Value:
    """Those of a vector of inputs, as a sum of parts that other vectors have too."""
    (*outer, column, lane), (*_, across, along), pitches = read.position, tile.nest.axes, tile.nest.pitches
    if slide := unrolled(across):
        column = tile.column * slide.stride - slide.before
    ramp = lane_numbers(tile.lanes, along.rule.stride if isinstance(along.rule, Slide) else 1)
    first = sum(map(operator.mul, (*outer, column, lane), pitches))
    pitch, start, offset = (narrow(n).cast(dtype) for n in (pitches[-1], first, read.offset * pitches[-2]))
    return ramp.cast(dtype) * pitch + start + offset


def _prefetch_ahead(tile: Tile, position: Sequence[Int]) -> None:
    """Asks for what a later tile reads there: hardware prefetchers lose track of so many short runs."""
    src, across, along = tile.nest.src, *(axis.rule for axis in tile.nest.axes[-2:])
    if isinstance(across, Slide) and isinstance(along, Slide):
        later = src.at(*position).at(_TILES_AHEAD * tile.width * across.stride, 0)
        for line in range(0, tile.lanes * along.stride * src.dtype.itemsize, jit.CACHE_LINE):
            (later.base + line).prefetch()


class _FloatDoubts:
    """Watches the inputs for what one pass gets wrong: a NaN, or a tie with the padding."""

    def __init__(self, lanes: int) -> None:
        self._sums = [Var(jit.constant(0, f32, lanes)) for _ in range(2)]
        self._turns = itertools.cycle(self._sums)

    def see(self, value: Value) -> None:
        next(self._turns).value += value

    def about(self, maxima: Sequence[Value]) -> Value:
        total = self._sums[0].value + self._sums[1].value
        return (tree(maxima, operator.add) == -math.inf) | (total != total)


class _RankDoubts:
    """The same for ranks, in which a NaN shows by itself, but -0 is less than the 0 that it should equal."""

    def __init__(self, lanes: int, dtype: DataType) -> None:
        self._zero = _INFINITY[dtype] - 0x7FFF
        self._infinity = self._zero + _INFINITY[dtype]
        self._nearest = Var(jit.constant(0, s16, lanes))

    @staticmethod
    def _distance(value: Value, rank: int) -> Value:
        """The least s16 if they are equal."""
        return value ^ (rank & 0x7FFF)

    def see(self, value: Value) -> None:
        self._nearest.value = jit.minimum(self._nearest.value, self._distance(value, self._zero - 1))

    def about(self, maxima: Sequence[Value]) -> Value:
        to_zero = tree([self._distance(each, self._zero) for each in maxima], jit.minimum)
        is_odd = tree([each - 1 for each in maxima], jit.maximum) >= self._infinity  # padding wraps round
        return is_odd | (jit.maximum(to_zero, self._nearest.value) == -0x8000)


def _with_indices(band: Band, windows: Windows, tile: Tile, reading: Reading) -> None:
    """Each value carries its index along. Doubts about the outcome call for two more passes."""
    nest, is_ranked = band.nest, reading is _RANKS
    doubts = _RankDoubts(tile.lanes, nest.src.dtype) if is_ranked else _FloatDoubts(tile.lanes)
    integer = s16 if is_ranked else s32

    def index(read: Read) -> Value:
        if band.shape.prefetches and read.uses[0][1][1] == 0:
            _prefetch_ahead(tile, read.position)
        doubts.see(read.value)
        return _indices(tile, read, integer).bitcast(reading.dtype)

    def larger(earlier: Value, later: Value) -> Value:
        (a, a_index), (b, b_index) = (jit.pieces(pair, tile.lanes) for pair in (earlier, later))
        return jit.join([jit.maximum(a, b), jit.select(b > a, b_index, a_index)])

    def larger_or_earlier(left: Value, right: Value) -> Value:
        (a, a_index), (b, b_index) = (jit.pieces(pair, tile.lanes) for pair in (left, right))
        wins = (b > a) | ((b == a) & (b_index.bitcast(integer) - a_index.bitcast(integer) < 0))
        return jit.join([jit.maximum(a, b), jit.select(wins, b_index, a_index)])

    is_one_row = all(axis.is_plain for axis in tile.nest.axes[:-2])
    for row, pairs in pool(
        windows, tile, reading, larger, index, larger if is_one_row else larger_or_earlier
    ):
        found, indices = zip(*(jit.pieces(pair, tile.lanes) for pair in pairs), strict=True)
        _record(row, [each.bitcast(integer) for each in indices])  # or they would be found after the branch
        maxima, is_doubtful = [Var(_as_given(each, nest, reading)) for each in found], doubts.about(found)
        if row.left is not None:
            is_doubtful &= jit.first_lanes(row.left, row.lanes)
        with jit.when(jit.rarely(jit.any_lane(is_doubtful))):
            alone = Windows(band._replace(shape=band.shape._replace(rows=1), row=row.row))
            for _, exact in pool(alone, row, _FLOATS, jit.maximum_or_nan):
                _record(row, _find(alone, row, _FLOATS, exact))
                for each, value in zip(maxima, exact, strict=True):
                    each.value = jit.convert(value, each.value.dtype)
        row.finish([each.value for each in maxima])


def _find(windows: Windows, tile: Tile, reading: Reading, maxima: Sequence[Value]) -> list[Value]:
    """A second pass takes the least index that fits, so the order of the taps does not matter."""
    along = tile.nest.axes[-1]
    stride = along.rule.stride if isinstance(along.rule, Slide) else 1
    found = [Var(jit.constant(LIMIT, s32, tile.lanes)) for _ in maxima]
    for _, reads in windows.strips(tile, reading):
        for read in reads:
            value, exists, position, _, uses = read
            index = _indices(tile, read)
            index = index if exists is None else jit.select(exists, index, LIMIT)
            if not along.is_plain:
                index = jit.select(taps.inside_lanes(along, position[-1], tile.lanes, stride), index, LIMIT)
            for column, _ in uses:
                fits, least = (value == maxima[column]) | (value != value), found[column]
                least.value = jit.select(fits, jit.minimum(least.value, index), least.value)
    return [jit.select(least.value == LIMIT, -1, least.value) for least in found]
