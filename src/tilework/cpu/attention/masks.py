"""What causality, windows and masks mean for one block of keys: skip it, bias it, or neither."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilework import jit
from tilework.cpu import blocks
from tilework.cpu.attention import softmax
from tilework.cpu.attention.problem import Rows
from tilework.cpu.attention.softmax import MASKED
from tilework.cpu.attention.workspace import MOST_KEYS, Sums, Workspace
from tilework.jit import Dot, Int, Pointer, Value, Var, View, select, when
from tilework.layout import boolean, f32, s32, s64

# A block's summary is a word: these flags, under the bits of its largest bias. Zero means not yet known.
_KNOWN, _MATTERS = 1, 2


class Bias(NamedTuple):
    """What to add to a block's scores, [row, key]. Keys before `first` need nothing."""

    values: View
    first: Int


def _narrow(number: Int) -> Value:
    return jit.as_value(number).cast(s32)


def _largest_magnitude(matrix: View, rows: Int, columns: int) -> Value:
    """As integers, magnitudes compare the same way and NaN is the largest."""
    lanes = jit.target().lanes
    largest = Var(jit.constant(0, s32, lanes))

    def visit(row: Int, column: Int, width: Int | None) -> None:
        magnitude = abs(jit.convert(matrix.at(row, column).load(lanes, width), f32))
        largest.value = jit.maximum(largest.value, magnitude.bitcast(s32))

    for row in jit.loop(rows):
        blocks.spans(columns, lanes, functools.partial(visit, row))
    return jit.reduce_lanes(largest.value, jit.maximum).bitcast(f32)


class Masking:
    """Traces the masks of one task. Some row sees each key from `start` to `stop`."""

    def __init__(self, dot: Dot, rows: Rows, space: Workspace, sums: Sums) -> None:
        self.dot, self.rows, self.space, self.sums = dot, rows, space, sums
        self.problem, self.lanes = rows.problem, jit.target().lanes
        self.length, group = self.problem.length(rows.batch), self.problem.group
        self.start, self.all_see_until = rows.visible(rows.top // group, self.length)
        self.all_see_from, stop = rows.visible((rows.top + rows.size - 1) // group, self.length)
        self.stop = jit.maximum(stop, self.start)
        self.query_bound = Var(jit.constant(-1, f32))  # found when it is first needed

    @contextmanager
    def unless_skipped(
        self, keys: View, start: Int, count: Int, summaries: Pointer, block: Int
    ) -> Iterator[Bias]:
        """Runs the `with` block unless every weight of these keys is zero.

        Tasks that differ only in their head share `summaries`, if it is not null, so that one of them
        reads a mask's uneventful blocks for all.
        """
        p, common = self.problem, jit.clamp(self.all_see_until - start, 0, count)
        past_start = start >= self.all_see_from
        inside = past_start & (common == count)
        if p.mask is None:
            first = select(inside, count, select(past_start, common // self.lanes * self.lanes, 0))
            bias = Bias(self.space.bias, first)
            with when(~jit.as_value(inside, boolean)):
                self._write(bias, self.rows.size, start, count)
            yield bias
            return

        # With a mask of padding, one row of bias serves them all.
        alike = inside & ((p.mask.strides[1] == 0) | (p.group == 1)) & (p.mask.strides[2] == 0)
        row_bytes = select(alike, 0, self.space.bias.strides[0])
        bias = Bias(self.space.bias._replace(strides=(row_bytes, f32.itemsize)), 0)
        write = functools.partial(self._write, bias, select(alike, 1, self.rows.size), start, count)

        place = jit.stash(jit.ADDRESS, jit.NULL).if_else(summaries.is_null, summaries.word(block))
        summary = Var(place.atomic_load())
        was_known = summary.value != 0
        with when(~was_known):
            summary.value = write()
            place.atomic_store(summary.value)
        matters = summary.value & _MATTERS != 0
        with when(~self._underflows((summary.value >> 32).cast(s32).bitcast(f32), keys, count)):
            with when(was_known & matters):
                write()
            yield bias._replace(first=select(matters, 0, count))

    def _write(self, bias: Bias, rows: Int, start: Int, count: Int) -> Value:
        """Fills in the bias, and gives its summary."""
        mask, lanes = self.problem.mask, self.lanes
        largest, matters = Var(jit.constant(MASKED, f32, lanes)), Var(jit.constant(False, boolean, lanes))

        def write(row: Int, head: Int, query: Int, key: Int, width: Int | None) -> None:
            key += bias.first
            values = jit.constant(0, f32, lanes)
            if mask is not None:
                given = mask.at(self.rows.batch, head, query, start + key).load(lanes, width)
                values = select(given, values, MASKED) if given.dtype is boolean else jit.convert(given, f32)
            low, high = (
                jit.clamp(edge - start, 0, MOST_KEYS) for edge in self.rows.visible(query, self.length)
            )
            index = jit.constants(list(range(lanes))) + _narrow(key)
            exists = index < _narrow(count)
            values = select((index >= _narrow(low)) & (index < _narrow(high)) & exists, values, MASKED)
            bias.values.at(row, key).store(values)
            largest.value = jit.maximum_or_nan(largest.value, values)
            matters.value |= (values != 0) & exists

        for row in self.rows.each(rows):
            blocks.spans(count - bias.first, lanes, functools.partial(write, *row))
        bits = jit.reduce_lanes(largest.value, jit.maximum_or_nan).bitcast(s32).cast(s64)
        return bits << 32 | select(jit.any_lane(matters.value), _KNOWN | _MATTERS, _KNOWN)

    def _underflows(self, largest_bias: Value, keys: View, count: Int) -> Value:
        """Whether the keys are masked, or no score can come near enough to the earlier ones to count."""
        p, lanes, negligible = self.problem, self.lanes, Var(largest_bias == MASKED)
        if p.mask is None or p.mask.dtype is boolean:
            return negligible.value
        with when(~negligible.value & (largest_bias < -softmax.UNDERFLOW)):
            floor = Var(jit.constant(-MASKED, f32, lanes))
            for row, size in jit.blocks(0, self.rows.size, lanes):
                lower = jit.minimum(floor.value, self.sums.largest.at(row).load(lanes))
                floor.value = select(jit.first_lanes(size, lanes), lower, floor.value)
            with when(self.query_bound.value < 0):
                largest = _largest_magnitude(self.space.queries, self.rows.size, p.depth)
                terms = 2.0 * p.depth  # twice their number, to cover rounding
                self.query_bound.value = abs(softmax.scaled(p, self.dot, largest)) * terms
            score = largest_bias + self.query_bound.value * _largest_magnitude(keys, count, p.depth)
            negligible.value = score < jit.reduce_lanes(floor.value, jit.minimum) - softmax.UNDERFLOW
        return negligible.value
