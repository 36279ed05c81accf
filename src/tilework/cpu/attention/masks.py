"""What causality, windows and masks mean for one block of keys: skip it, bias it, or neither."""

import functools
from typing import NamedTuple

from tilework import jit
from tilework.cpu import blocks
from tilework.cpu.attention import softmax
from tilework.cpu.attention.problem import Rows, as_float
from tilework.cpu.attention.softmax import MASKED
from tilework.cpu.attention.workspace import KEYS, Sums, Workspace
from tilework.jit import Int, Value, Var, View, select, when
from tilework.layout import boolean, f32, s32


class Reach(NamedTuple):
    """The keys that some row of a task sees, and those that all of them see."""

    length: Int
    start: Int
    stop: Int
    common_start: Int
    common_stop: Int

    @staticmethod
    def of(rows: Rows) -> "Reach":
        length, group = rows.problem.length(rows.batch), rows.problem.group
        start, common_stop = rows.visible(rows.top // group, length)
        common_start, stop = rows.visible((rows.top + rows.size - 1) // group, length)
        return Reach(length, start, jit.maximum(stop, start), common_start, common_stop)


class Bias(NamedTuple):
    """What to add to a block's scores, [row, key]. Keys before `first` need nothing."""

    values: View
    first: Int
    largest: Value


def block_bias(rows: Rows, reach: Reach, space: Workspace, start: Int, count: Int) -> Bias:
    p, lanes = rows.problem, jit.target().lanes
    common = jit.clamp(reach.common_stop - start, 0, count)
    inside = (start >= reach.common_start) & (common == count)
    first: Int = 0
    alike: jit.Truth = False  # whether one row of bias serves them all, as with padding
    if p.mask is None:
        first = select(inside, count, select(start < reach.common_start, 0, common // lanes * lanes))
    else:
        alike = inside & ((p.mask.strides[1] == 0) | (p.group == 1)) & (p.mask.strides[2] == 0)
    values = space.bias._replace(strides=(select(alike, 0, space.bias.strides[0]), f32.itemsize))
    largest, matters = Var(jit.constant(MASKED, f32, lanes)), Var(jit.constant(False, boolean, lanes))

    def write_row(row: Int, head: Int, query: Int) -> None:
        low, high = (jit.clamp(key - start, 0, KEYS) for key in rows.visible(query, reach.length))

        def write(key: Int, width: Int | None) -> None:
            key += first
            bias = jit.constant(0, f32, lanes)
            if p.mask is not None:
                given = p.mask.at(rows.batch, head, query, start + key).load(lanes, width)
                bias = select(given, bias, MASKED) if given.dtype is boolean else jit.convert(given, f32)
            index = jit.constants(list(range(lanes))) + jit.as_value(key).cast(s32)
            exists = index < jit.as_value(count).cast(s32)
            seen = (index >= jit.as_value(low).cast(s32)) & (index < jit.as_value(high).cast(s32)) & exists
            bias = select(seen, bias, MASKED)
            values.at(row, key).store(bias)
            if p.mask is not None:
                largest.value = jit.maximum_or_nan(largest.value, bias)
                matters.value |= (bias != 0) & exists

        blocks.spans(count - first, lanes, write)

    for row in rows.each(select(first == count, 0, select(alike, 1, rows.size))):
        write_row(*row)
    if p.mask is None:
        return Bias(values, first, jit.constant(0, f32))
    first = select(jit.any_lane(matters.value), first, count)
    return Bias(values, first, jit.reduce_lanes(largest.value, jit.maximum_or_nan))


def _largest_magnitude(matrix: View, rows: Int, columns: int) -> Value:
    lanes = jit.target().lanes
    largest = Var(jit.constant(0, f32, lanes))

    def visit(row: Int, column: Int, width: Int | None) -> None:
        magnitude = abs(jit.convert(matrix.at(row, column).load(lanes, width), f32))
        largest.value = jit.maximum_or_nan(largest.value, magnitude)

    for row in jit.loop(rows):
        blocks.spans(columns, lanes, functools.partial(visit, row))
    return jit.reduce_lanes(largest.value, jit.maximum_or_nan)


class Skipper:
    """Finds the blocks whose every weight is zero: masked, or so far below earlier scores that it underflows."""

    def __init__(self, rows: Rows, space: Workspace, sums: Sums) -> None:
        self.rows, self.space, self.sums = rows, space, sums
        self.query_bound = Var(jit.constant(-1, f32))  # found when it is first needed

    def skips(self, bias: Bias, keys: View, count: Int) -> Value:
        p, lanes = self.rows.problem, jit.target().lanes
        skip = Var(bias.largest == MASKED)
        if p.mask is None or p.mask.dtype is boolean:
            return skip.value
        with when(~skip.value & (bias.largest < -softmax.UNDERFLOW)):
            floor = Var(jit.constant(-MASKED, f32, lanes))
            for row, size in jit.blocks(0, self.rows.size, lanes):
                lower = jit.minimum(floor.value, self.sums.largest.at(row).load(lanes))
                floor.value = select(jit.first_lanes(size, lanes), lower, floor.value)
            with when(self.query_bound.value < 0):
                largest = _largest_magnitude(self.space.queries, self.rows.size, p.depth)
                self.query_bound.value = (
                    largest * abs(as_float(p.scale)) * (2.0 * p.depth)
                )  # twice, for rounding
            score = bias.largest + self.query_bound.value * _largest_magnitude(keys, count, p.depth)
            skip.value = score < jit.reduce_lanes(floor.value, jit.minimum) - softmax.UNDERFLOW
        return skip.value
