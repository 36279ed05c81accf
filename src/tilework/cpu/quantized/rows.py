"""Packing rows of A. A packed row is its values, padded with zeros, and then a note for each group."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu.quantized import codes
from tilework.cpu.quantized.form import Factor, Form, entry_at
from tilework.jit import ADDRESS, Int, Pointer, Value, Var, View, loop, when
from tilework.layout import RUNTIME, f32, s8, s32
from tilework.specs.quantization import LEAST_PEAK, ROW_LEVELS

_WIDEST = 64  # values that are moved at once, so also the most that a row's end may be overrun by
_ZERO = jit.constant(0, s32)


class Note(NamedTuple):
    """What tiles need to know of one group of one row."""

    place: Pointer

    @property
    def scale(self) -> View:
        return View(self.place, f32, (0,))

    @property
    def correction(self) -> View:
        """Minus the sum of the values. If B has one zero point, times that."""
        return View(self.place + 4, s32, (0,))

    @property
    def zero_point(self) -> View:
        return View(self.place + 8, s32, (0,))


NOTE_BYTES = 12


def notes_offset(form: Form, k: Int) -> Int:
    return (k + _WIDEST) * form.row_type.itemsize


def row_bytes(form: Form, k: Int) -> Int:
    """An odd number of cache lines, so that neighbouring rows fall into different sets."""
    notes = NOTE_BYTES * (entry_at(k, form.group) + 1)
    return jit.round_up(notes_offset(form, k) + notes, jit.CACHE_LINE) | jit.CACHE_LINE


class Rows(NamedTuple):
    """The arguments of the kernel."""

    rows: Int
    k: Int
    a: Factor
    b_zero_points: View | None
    packed: Pointer


@dataclass(frozen=True)
class PackRows:
    form: Form

    @property
    def name(self) -> str:
        return f"pack_rows_{self.template.a.values.dtype}_{self.form.row_type}"

    @property
    def template(self) -> Rows:
        views = self.form.template.views.map(lambda view: view.last(2))
        return Rows(RUNTIME, RUNTIME, views.a, views.b.zero_points, ADDRESS)

    @property
    def _width(self) -> int:
        form, lanes = self.form, self.form.target.lanes
        widest = lanes * (4 if form.is_integer else 2)
        return min(widest, form.group & -form.group) if form.group else widest

    def define(self, symbol: str) -> None:
        form = self.form

        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            count, k, a, b_zero_points, packed = jit.fetch(self.template, arguments)
            factor = jit.constant(-1, s32)
            if form.has_one_zero_point:
                factor *= (b_zero_points.load().cast(s32) if b_zero_points else 0) + form.code_shift
            for row in loop(count):
                self._row(a.map(lambda view: view.at(row, 0)), k, packed + row * row_bytes(form, k), factor)  # noqa: B023

    def _row(self, a: Factor, k: Int, packed: Pointer, factor: Value) -> None:
        form = self.form
        values = View(packed, form.row_type, (form.row_type.itemsize,))
        scales_once = form.quantizes and not form.spans.a_scales
        row_peak = self._peak(a.values, k) if scales_once else None

        def pack_group(first: Int, length: Int) -> None:
            note = Note(packed + notes_offset(form, k) + entry_at(first, form.group) * NOTE_BYTES)
            source, gain = a.values.at(first), None
            if form.quantizes:
                peak = self._peak(source, length) if row_peak is None else row_peak
                gain = ROW_LEVELS / peak
                note.scale.store(peak * (1 / ROW_LEVELS) + peak * 0)  # NaN if the peak is infinite
            if a.scales:
                note.scale.store(jit.convert(a.scales.at(entry_at(first, form.spans.a_scales)).load(), f32))
            if form.sums_columns:
                given = a.zero_points and a.zero_points.at(entry_at(first, form.spans.a_zero_points))
                note.zero_point.store((given.load().cast(s32) if given else _ZERO) + form.row_shift)
            total = self._move(source, values.at(first), length, gain)
            if form.sums_rows:
                note.correction.store(total * factor)

        if form.group:
            _runs(
                k, form.group, lambda first, short: pack_group(first, form.group if short is None else short)
            )
        else:
            pack_group(0, k)

    def _narrowed(self, wide: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Folds several registers into one."""
        lanes = min(self._width, self.form.target.lanes)
        return functools.reduce(combine, (jit.extract(wide, at, lanes) for at in range(0, wide.lanes, lanes)))

    def _zeros(self) -> Var[Value]:
        return Var(jit.constant(0, s32, min(self._width, self.form.target.lanes)))

    def _peak(self, source: View, length: Int) -> Value:
        """The largest magnitude. Compared as integers, NaN is larger than any, and so reaches the result."""
        peaks = self._zeros()

        def visit(first: Int, count: Int | None) -> None:
            bits = jit.convert(source.at(first).load(self._width, count), f32).bitcast(s32)
            peaks.value = jit.maximum(peaks.value, self._narrowed(bits & 0x7FFF_FFFF, jit.maximum))

        _runs(length, self._width, visit)
        return jit.maximum(jit.reduce_lanes(peaks.value, jit.maximum).bitcast(f32), LEAST_PEAK)

    def _move(self, source: View, packed: View, length: Int, gain: Value | None) -> Value:
        """Packs the values, and gives their sum if it is needed."""
        form, width, sums = self.form, self._width, self._zeros()

        def visit(first: Int, count: Int | None) -> None:
            values = source.at(first).load(width, count)
            if gain is not None:
                whole = jit.nearest_integer(jit.convert(values, f32) * gain)
                values = whole.cast(s8).cast(form.row_type)
            else:
                values = (values ^ 0x80).bitcast(s8) if form.row_shift else jit.convert(values, form.row_type)
                if count is not None:
                    values = jit.select(jit.first_lanes(count, width), values, 0)
                whole = values.cast(s32)
            if form.sums_rows and gain is None and form.dot.is_single and width == 4 * form.target.lanes:
                ones = jit.constant(1, s8, width)
                sums.value = form.dot.step(
                    sums.value, *(values, ones) if form.has_unsigned_rows else (ones, values)
                )
            elif form.sums_rows:
                sums.value += self._narrowed(whole, operator.add)
            packed.at(first).store(jit.pick([values], codes.row_order(form.dot, form.codes, width)))

        _runs(length, width, visit)
        return jit.reduce_lanes(sums.value, operator.add)


def _runs(length: Int, size: int, visit: Callable[[Int, Int | None], None]) -> None:
    """Visits runs of `size`, giving each one's start, and its length if that is short."""
    left = length % size
    for first in [0] if jit.is_constant(length, size) else loop(0, length - left, size):
        visit(first, None)
    if not jit.is_constant(left, 0):
        with when(left != 0):
            visit(length - left, left)
