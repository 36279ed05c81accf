"""Elementwise formulas over matrices, a block of registers at a time.

A block is a few rows of one vector each. However a matrix lies in memory, `load_block` and
`store_block` move it by whole vectors along its contiguous axis and rearrange them in registers.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from tilework import expr, jit
from tilework.expr import Expr
from tilework.jit import Int, Value, View
from tilework.layout import DataType, boolean, f32

COPY, ZERO = expr.operand(0), expr.constant(0)

_CHEAP = 8  # instructions: so few that the loop around them shows


def compute(
    formula: Expr, operands: Sequence[Value], dtype: DataType, lanes: int, arithmetic: DataType = f32
) -> Value:
    """The formula as `dtype`. Copies and zeros take no detour through floats, so they suit any type."""
    if formula is ZERO:
        return jit.constant(0, dtype, lanes)
    if formula is COPY and arithmetic.is_float:
        return jit.convert(operands[0], dtype)
    return jit.convert_wrapping(jit.evaluate(formula, leaves(operands, arithmetic), lanes, arithmetic), dtype)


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


def store_block(view: View, block: Sequence[Value], height: Int | None, width: Int | None) -> None:
    rows, lanes = len(block), block[0].lanes
    if _is_woven(view, rows):
        for (piece, count), value in zip(_pieces(view, rows, lanes, width), jit.weave(block), strict=True):
            piece.store(value, count)
        return
    for i, value in enumerate(block):
        with jit.when(True if height is None else height > i):
            view.at(i, 0).store(value, width)


def spans(size: Int, lanes: int, visit: Callable[[Int, Int | None], None], unroll: int = 1) -> None:
    """Visits a range by vectors, giving each one's start, and its length if that is short."""
    unrolled = size // (lanes * unroll) * (lanes * unroll)
    for first in jit.loop(0, unrolled, lanes * unroll):
        for vector in range(unroll):
            visit(first + vector * lanes, None)
    if lanes * unroll > 1 and not (isinstance(size, int) and size == unrolled):
        for first in jit.loop(unrolled, size, lanes):
            visit(first, size - first)


def _squares(rows: Int, columns: Int, side: int) -> Iterator[tuple[Value, Value, Value, Value]]:
    """The order in which to transpose: down bands of columns, and across each band.

    Scattered writes cost more than scattered reads, so bands are as wide as the TLB allows. But short
    output rows lie close together anyway, and then a band is as many input rows as prefetchers track.
    """
    for left, band in jit.blocks(0, columns, jit.select(columns <= 128, 32, 512)):
        for row, height in jit.blocks(0, rows, side):
            for column, width in jit.blocks(left, left + band, side):
                yield row, column, height, width


def map_matrix(
    formula: Expr, output: View, inputs: Sequence[View], rows: Int, columns: Int, arithmetic: DataType = f32
) -> None:
    """output = formula(inputs), for matrices of any layout."""
    views = [output, *inputs]
    lanes = jit.target().lanes * 32 // max(arithmetic.bits, *(view.dtype.bits for view in views))

    def block(height: int, row: Int, column: Int, rows_left: Int | None, width: Int | None) -> None:
        loaded = [load_block(view.at(row, column), height, lanes, rows_left, width) for view in inputs]
        results = [
            compute(formula, [each[i] for each in loaded], output.dtype, lanes, arithmetic)
            for i in range(height)
        ]
        store_block(output.at(row, column), results, rows_left, width)

    if isinstance(rows, int):  # a few channels, against many pixels
        spans(columns, lanes, lambda column, width: block(rows, 0, column, None, width))
    elif any(map(is_transposed, inputs)):
        for row, column, height, width in _squares(rows, columns, lanes):
            with jit.when((height == lanes) & (width == lanes)):
                for view, line in itertools.product(filter(is_transposed, inputs), range(lanes)):
                    (view.at(row, column + line).base + jit.CACHE_LINE).prefetch()
                block(lanes, row, column, None, None)
            with jit.otherwise():
                block(lanes, row, column, height, width)
    else:
        _map_rows(formula, output, inputs, rows, columns, arithmetic, lanes)


def _map_rows(
    formula: Expr,
    output: View,
    inputs: Sequence[View],
    rows: Int,
    columns: Int,
    arithmetic: DataType,
    lanes: int,
) -> None:
    """Several registers at a time, as one wide vector, and what is left of each row by single ones."""

    def run(row: Int, column: Int, count: int, width: Int | None = None) -> None:
        loaded = [view.at(row, column).load(count, width) for view in inputs]
        output.at(row, column).store(compute(formula, loaded, output.dtype, count, arithmetic), width)

    if isinstance(columns, int):
        for row in jit.loop(rows):
            for first in range(0, columns, 2 * lanes):
                run(row, first, min(columns, 2 * lanes))
        return
    cost, is_dense = (
        jit.cost(formula),
        all(view.is_contiguous or view.is_broadcast for view in (output, *inputs)),
    )
    several = 4 if cost < _CHEAP or jit.target().lanes == 8 else 2  # AVX2's formulas are long chains
    wide = lanes * (several if is_dense and cost < 2 * jit.target().registers else 1)
    wide_end, whole_end, rest = columns // wide * wide, columns // lanes * lanes, columns % lanes
    jit.first_lanes(rest, lanes)  # made here, the mask serves every row
    for row in jit.loop(rows):
        for column in jit.loop(0, wide_end, wide):
            run(row, column, wide)
        if cost < _CHEAP:
            for column in jit.loop(wide_end, whole_end, lanes) if wide > lanes else ():
                run(row, column, lanes)
            with jit.when(rest > 0):
                run(row, whole_end, lanes, rest)
        else:  # less code, and the masks cost little beside the formula
            for column in jit.loop(wide_end, columns, lanes):
                run(row, column, lanes, columns - column)
