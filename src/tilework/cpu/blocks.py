"""Elementwise formulas over matrices, a block of registers at a time.

A block is a few rows of one vector each. However a matrix lies in memory, `load_block` and
`store_block` move it by whole vectors along its contiguous axis and rearrange them in registers.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilework import expr, jit
from tilework.expr import Expr
from tilework.jit import Int, Value, View
from tilework.layout import DataType, bf16, boolean, f32

COPY, ZERO = expr.operand(0), expr.constant(0)

_CHOOSING = ("where", "max", "min", "abs", "neg")
LONG_ROW = 256  # elements: enough to repay a short vector at the start, which aligns the others
ROWS_AHEAD = 16  # short ones: as many as pass while a line comes from memory
SAME_SETS = 2048  # bytes between rows that collide in the first-level cache
_SMALL_MATRIX = 128  # columns: a few rows of them fill a page
_JOINED = 4  # registers
_CHEAP = 8  # instructions: so few that the loop around them shows


def compute(
    formula: Expr, operands: Sequence[Value], dtype: DataType, lanes: int, arithmetic: DataType = f32
) -> Value:
    """The formula as `dtype`. Copies and zeros take no detour through floats, so they suit any type."""
    if formula is ZERO:
        return jit.constant(0, dtype, lanes)
    if formula is COPY and arithmetic.is_float:
        return jit.convert(operands[0], dtype)
    result = jit.evaluate(formula, leaves(operands, arithmetic), lanes, arithmetic)
    if arithmetic is f32 and dtype is bf16 and lanes > 1 and _is_exact_in_bf16(formula, operands):
        return jit.pick([result.bitcast(bf16)], range(1, 2 * lanes, 2))
    return jit.convert_wrapping(result, dtype)


def _is_exact_in_bf16(node: Expr, operands: Sequence[Value]) -> bool:
    """Whether the formula only chooses among such values, as ReLU does. Rounding would cost more than it."""
    if node.op == "operand":
        return operands[int(node.value)].dtype is bf16
    if node.op == "constant":
        return not np.float32(node.value).view(np.uint32) & 0xFFFF
    choices = node.args[1:] if node.op == "where" else node.args
    return node.op in _CHOOSING and all(_is_exact_in_bf16(choice, operands) for choice in choices)


def leaves(operands: Sequence[Value], arithmetic: DataType = f32) -> dict[Expr, Value]:
    return {
        expr.operand(index): value if value.dtype is boolean else jit.convert_wrapping(value, arithmetic)
        for index, value in enumerate(operands)
    }


def is_transposed(view: View) -> bool:
    return view.transposed.is_contiguous and not (view.is_contiguous or view.is_broadcast)


def _is_woven(view: View, rows: int) -> bool:
    """Whether the matrix is one dense run, with its few rows interleaved."""
    return is_transposed(view) and jit.is_constant(view.strides[-1], rows * view.dtype.itemsize)


def _pieces(view: View, rows: int, lanes: int, width: Int | None) -> list[tuple[View, Int | None]]:
    """The vectors of a woven block, and the elements in each."""
    run = view.transposed
    return [(run.at(i * lanes), None if width is None else width * rows - i * lanes) for i in range(rows)]


def _row(index: int, count: Int | None) -> Int:
    """Rows past the end repeat the last one, which costs less than a branch."""
    return index if count is None else jit.minimum(count - 1, index)


def load_block(view: View, rows: int, lanes: int, height: Int | None, width: Int | None) -> list[Value]:
    """A vector for each row. `height` and `width` cut the block short; None leaves it whole."""
    if _is_woven(view, rows):
        return jit.unweave([piece.load(lanes, count) for piece, count in _pieces(view, rows, lanes, width)])
    if is_transposed(view) and rows == lanes:
        return jit.transpose(load_block(view.transposed, lanes, rows, width, height))
    return [view.at(_row(i, height), 0).load(lanes, width) for i in range(rows)]


def store_block(
    view: View, block: Sequence[Value], height: Int | None, width: Int | None, streams: bool = False
) -> None:
    rows, lanes = len(block), block[0].lanes
    if _is_woven(view, rows):
        for (piece, count), value in zip(_pieces(view, rows, lanes, width), jit.weave(block), strict=True):
            piece.store(value, count, streams)
        return
    for i, value in enumerate(block):
        with jit.when(True if height is None else height > i):
            view.at(i, 0).store(value, width, streams)


def spans(size: Int, lanes: int, visit: Callable[[Int, Int | None], None], unroll: int = 1) -> None:
    """Visits a range by vectors, giving each one's start, and its length if that is short."""
    unrolled = size // (lanes * unroll) * (lanes * unroll)
    for first in jit.loop(0, unrolled, lanes * unroll):
        for vector in range(unroll):
            visit(first + vector * lanes, None)
    if lanes * unroll > 1 and not (isinstance(size, int) and size == unrolled):
        for first in jit.loop(unrolled, size, lanes):
            visit(first, size - first)


def _zero_padded(rows: Value, columns: int, length: int) -> Value:
    """Rows of `length` lanes, end to end, with zeros after each one's columns."""
    if columns == length:
        return rows
    picks = [lane if lane % length < columns else rows.lanes + lane for lane in range(rows.lanes)]
    return jit.pick([rows, jit.constant(0, rows.dtype, rows.lanes)], picks)


def _squares(rows: Int, columns: Int, pitch: Int, side: int) -> Iterator[tuple[Int, Int, Int, Int]]:
    """The order in which to transpose: down bands of columns, which lie `pitch` apart, and across each band.

    Scattered writes cost more than scattered reads, so bands are as wide as the TLB allows. But short
    output rows lie close together anyway, and then a band is as many input rows as prefetchers track.
    Short input rows share cache lines, so the first-level cache must hold a band of those.
    """
    tracked = jit.select(pitch % SAME_SETS == 0, 32, 64)
    widest = jit.select(columns <= 128, tracked, jit.select(rows < 64, 128, 512))
    for left, band in jit.blocks(0, columns, widest):
        for row, height in jit.blocks(0, rows, side):
            for column, width in jit.blocks(left, left + band, side):
                yield row, column, height, width


class Mapper(NamedTuple):
    """Traces output = formula(inputs), for matrices of any layout."""

    formula: Expr
    output: View
    inputs: Sequence[View]
    arithmetic: DataType = f32
    streams: bool = False  # whether whole lines of the output pass the caches by
    padding: int = 0  # zeros to store after the rows or the columns, whichever are a plain int

    @property
    def lanes(self) -> int:
        widest = max(self.arithmetic.bits, *(view.dtype.bits for view in (self.output, *self.inputs)))
        return jit.target().lanes * 32 // widest

    def trace(self, rows: Int, columns: Int) -> None:
        if isinstance(rows, int):  # a few channels, against many pixels
            spans(columns, self.lanes, functools.partial(self._woven, rows, columns))
        elif any(map(is_transposed, self.inputs)):
            self._transpose(rows, columns)
        elif isinstance(columns, int):
            self._short_rows(rows, columns)
        else:
            self._rows(rows, columns)

    def _woven(self, rows: int, columns: Int, column: Int, width: Int | None) -> None:
        # Small matrices lie end to end, but their lines are touched in no order that prefetchers follow.
        with jit.when(columns <= _SMALL_MATRIX):
            for view in (*self.inputs, self.output):
                size = rows * view.dtype.itemsize
                for line in range(0, self.lanes * size, jit.CACHE_LINE):
                    view._replace(base=view.base + column * size + line).prefetch_ahead()
        self._block(rows, 0, column, None, width)

    def _compute(self, operands: Sequence[Value], lanes: int) -> Value:
        return compute(self.formula, operands, self.output.dtype, lanes, self.arithmetic)

    def _block(self, height: int, row: Int, column: Int, rows_left: Int | None, width: Int | None) -> None:
        lanes, place = self.lanes, self.output.at(row, column)
        loaded = [load_block(view.at(row, column), height, lanes, rows_left, width) for view in self.inputs]
        results = [self._compute([each[i] for each in loaded], lanes) for i in range(height)]
        results += [jit.constant(0, place.dtype, lanes)] * self.padding
        store_block(place, results, rows_left, width, self.streams and width is None)

    def _transpose(self, rows: Int, columns: Int) -> None:
        lanes, turned = self.lanes, [*filter(is_transposed, self.inputs)]
        for row, column, height, width in _squares(rows, columns, turned[0].strides[-1], lanes):
            if len(self.inputs) == 1 and self.output.is_contiguous:  # never in place, so squares may overlap
                column, width = jit.clamp(columns - lanes, 0, column), jit.minimum(columns, lanes)
            with jit.when((height == lanes) & (width == lanes)):
                for view, line in itertools.product(turned, range(lanes)):
                    (view.at(row, column).at(line).base + jit.CACHE_LINE).prefetch()
                self._block(lanes, row, column, None, None)
            with jit.otherwise():
                self._block(lanes, row, column, height, width)

    def _short_rows(self, rows: Int, columns: int) -> None:
        length = columns + self.padding
        lanes = min(length, self.lanes * (1 if self.padding else 2))
        for row in jit.loop(self._joined_rows(rows, columns), rows):
            for first in range(0, length, lanes):
                count = min(length - first, lanes)
                value = self._filled_up([view.at(row, first) for view in self.inputs], count, columns - first)
                self.output.at(row, first).store(value, streams=self.streams)

    def _joined_rows(self, rows: Int, columns: int) -> Int:
        """Takes rows that lie end to end, with any padding, as one wide vector. Gives how many it took."""
        lanes = self.lanes * (_JOINED if jit.cost(self.formula) < _CHEAP else 1)
        length = columns + self.padding
        count = lanes // length

        def is_dense(view: View) -> bool:
            return view.is_contiguous and jit.is_constant(view.strides[-2], length * view.dtype.itemsize)

        def load(view: View, row: Int) -> Value:
            if is_dense(view):
                return view.at(row, 0).load(lanes)
            return jit.join([view.at(row + index, 0).load(length, columns) for index in range(count)])

        if count < 2 or lanes % length or not is_dense(self.output):
            return 0
        same = {
            i: load(view, 0) for i, view in enumerate(self.inputs) if jit.is_constant(view.strides[-2], 0)
        }
        end = (rows - bool(self.padding)) // count * count  # an input may end where its last row does
        for row in jit.loop(0, end, count):
            operands = [same[i] if i in same else load(view, row) for i, view in enumerate(self.inputs)]
            results = _zero_padded(self._compute(operands, lanes), columns, length)
            self.output.at(row, 0).store(results, streams=self.streams)
        return end

    def _filled_up(self, inputs: Sequence[View], lanes: int, count: int) -> Value:
        """A vector of results, with zeros from lane `count` on."""
        if count >= lanes:
            return self._compute([view.load(lanes) for view in inputs], lanes)
        if count <= 0:
            return jit.constant(0, self.output.dtype, lanes)
        for view in inputs:
            view.prefetch_ahead()
        return _zero_padded(self._compute([view.load(lanes, count) for view in inputs], lanes), count, lanes)

    def _rows(self, rows: Int, columns: Int) -> None:
        """Several registers at a time, as one wide vector, and what is left of each row by single ones."""
        lanes, cost = self.lanes, jit.cost(self.formula)
        is_dense = all(view.is_contiguous or view.is_broadcast for view in (self.output, *self.inputs))
        several = 4 if cost < _CHEAP or jit.target().has_short_queues else 2
        wide = lanes * (several if is_dense and cost < 2 * jit.target().registers else 1)

        def run(column: Int, count: int, width: Int | None = None) -> None:
            value = self._compute([view.at(column).load(count, width) for view in inputs], count)
            output.at(column).store(value, width, self.streams and width is None)

        def ends(head: Int) -> tuple[Int, Int]:
            """Where the wide vectors end, and the length of the last short one."""
            return columns - (columns - head & wide - 1), columns - head & lanes - 1

        jit.first_lanes(ends(0)[1], lanes)  # made here, the mask serves every row
        for row in jit.loop(rows):
            output, *inputs = (view.at(row, 0) for view in (self.output, *self.inputs))
            head: Int = 0
            if self.streams and output.is_contiguous:  # which only aligned vectors can
                head = jit.select(columns >= LONG_ROW, output.elements_to_alignment(lanes), 0)
                with jit.when(head > 0):
                    run(0, lanes, head)
            wide_end, rest = ends(head)
            for column in jit.loop(head, wide_end, wide):
                run(column, wide)
            if cost < _CHEAP:
                for column in jit.loop(wide_end, columns - rest, lanes) if wide > lanes else ():
                    run(column, lanes)
                with jit.when(rest > 0):
                    # Prefetchers do not follow masked loads, which may be all that a row has.
                    for view in inputs:
                        view.at(ROWS_AHEAD, 0).base.prefetch()
                    run(columns - rest, lanes, rest)
            else:  # less code, and the masks cost little beside the formula
                for column in jit.loop(wide_end, columns, lanes):
                    run(column, lanes, columns - column)


def map_matrix(formula: Expr, output: View, inputs: Sequence[View], rows: Int, columns: Int) -> None:
    Mapper(formula, output, inputs).trace(rows, columns)
