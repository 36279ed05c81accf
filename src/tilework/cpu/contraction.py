"""The contraction skeleton: one batch-reduce register tile.

Matrix products, convolutions and attention are loops and packing around `contract`. It knows no
instruction set, layout or fusion: those arrive as the dot step, the loaders and the epilogue.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol, Self

from tilework import jit
from tilework.cpu import blocks
from tilework.jit import Dot, Int, Value, Var, View
from tilework.layout import DataType, f32, s32

# (k, row or column, count): the register for the products from k on. `count` is None for a whole
# step. In the short step at the end it is the number of products left; the others must read as zero.
Loader = Callable[[Int, int, Int | None], Value]

Totals = list[list[Value]]


class Readable(Protocol):
    """A view, or a matrix that computes its elements as they are loaded."""

    def at(self, *indices: Int) -> Self: ...
    def load(self, lanes: int, count: Int | None) -> Value: ...


class Term(NamedTuple):
    """One product of the batch: the values of k from `start` to `stop`, `stride` of them in a step."""

    a: Loader
    b: Loader
    start: Int
    stop: Int
    stride: int
    ragged: bool = False  # whether it may end in a short step
    unroll: int = 1


def zeros(dot: Dot, rows: int, columns: int) -> Totals:
    return [[jit.constant(0, dot.total, jit.target().lanes)] * columns for _ in range(rows)]


def contract(
    dot: Dot, initial: Totals, batch: Iterable[Term], after_term: Callable[[Totals], Totals] = lambda t: t
) -> Totals:
    """`initial` plus the batch's products, in registers throughout.

    `batch` may be a generator around `jit.loop`, and then runs in the kernel. `after_term` sees the
    totals after each term, to scale or drain them. Each total receives its products in the order of
    k, whatever the tile's shape.
    """
    totals = [[Var(total) for total in row] for row in initial]
    rows, columns = len(totals), len(totals[0])
    # The shorter side waits in registers while the longer one streams past it.
    order = sorted(itertools.product(range(rows), range(columns)), key=lambda at: at[rows < columns])

    def current() -> Totals:
        return [[total.value for total in row] for row in totals]

    def step(term: Term, k: Int, count: Int | None) -> None:
        load_a = functools.cache(lambda i: term.a(k, i, count))
        load_b = functools.cache(lambda j: term.b(k, j, count))
        for i, j in order:
            totals[i][j].value = dot.step(totals[i][j].value, load_a(i), load_b(j))

    def steps(term: Term) -> None:
        if isinstance(term.start, int) and jit.is_constant(term.stop, term.start + term.stride):
            step(term, term.start, None)
            return
        start, unrolled = term.start, term.stride * term.unroll
        if term.unroll > 1:
            start += (term.stop - start) // unrolled * unrolled
            for k in jit.loop(term.start, start, unrolled):
                for offset in range(0, unrolled, term.stride):
                    step(term, k + offset, None)
        left = (term.stop - start) % term.stride if term.ragged else 0
        for k in jit.loop(start, term.stop - left if term.ragged else term.stop, term.stride):
            step(term, k, None)
        if term.ragged:
            with jit.when(left != 0):
                step(term, term.stop - left, left)

    for term in batch:
        steps(term)
        for row, values in zip(totals, after_term(current()), strict=True):
            for total, value in zip(row, values, strict=True):
                total.value = value
    return current()


def tile_height(target: jit.Target, columns: int) -> int:
    """Rows that fit beside `columns` vectors. A quarter of the registers hold operands."""
    most = 12  # two dot steps start in each cycle, and the slowest take six
    return min(target.registers * 3 // 4 // columns, most)


def broadcast_rows(dot: Dot, a: Readable) -> Loader:
    """Each row's next `dot.depth` elements, in every lane. `a` is contiguous along k."""

    def load(k: Int, row: int, count: Int | None) -> Value:
        group = jit.convert(a.at(row, k).load(dot.depth, count), dot.a)
        return jit.splat(group.bitcast(s32), jit.target().lanes).bitcast(dot.a)

    return load


def packed_columns(dot: Dot, panel: View, depth: int) -> Loader:
    """Vectors of a zero-padded panel in which `depth` values of k are neighbours in each column."""
    elements = jit.target().lanes * depth

    def load(k: Int, vector: int, count: Int | None) -> Value:
        return jit.convert(panel.at(k, vector * elements).load(elements), dot.b)

    def load_half(k: Int, vector: int, count: Int | None) -> Value:
        """One bf16 of each pair, as the upper half of an f32."""
        pairs = panel.at(k & -2, vector * elements).load(elements).bitcast(s32)
        return (pairs << jit.as_value(~k & 1).cast(s32) * 16 & -0x1_0000).bitcast(f32)

    return load if depth == dot.depth else load_half


def plain_columns(dot: Dot, b: Readable, width: Callable[[int], Int | None] = lambda vector: None) -> Loader:
    """Vectors of a plain matrix, interleaved on the way. `width` gives the columns in a short vector."""
    lanes = jit.target().lanes

    def load(k: Int, vector: int, count: Int | None) -> Value:
        rows = []
        for offset in range(dot.depth):
            row = k + (offset if count is None else jit.minimum(count - 1, offset))
            values = jit.convert(b.at(row, vector * lanes).load(lanes, width(vector)), dot.b)
            rows.append(values if count is None else jit.select(jit.as_value(count) > offset, values, 0))
        return jit.interleave(rows)

    return load


def woven_columns(dot: Dot, b: View, width: int) -> Loader:
    """As `runs_along_k`, for the columns of a dense row-major matrix that has only `width` of them."""
    elements, itemsize = jit.target().lanes * dot.depth, b.dtype.itemsize
    columns, loaded = b._replace(strides=(itemsize, width * itemsize)), list[Value]()

    def load(k: Int, column: int, count: Int | None) -> Value:
        if column == 0:  # which every step asks for first
            loaded[:] = blocks.load_block(columns.at(k), width, elements, None, count)
        return jit.convert(loaded[column], dot.b)

    return load


def runs_along_k(dot: Dot, matrix: Readable, dtype: DataType) -> Loader:
    """A whole vector of each row, so that the lanes of a total hold parts of one dot product."""
    elements = jit.target().lanes * dot.depth
    return lambda k, row, count: jit.convert(matrix.at(row, k).load(elements, count), dtype)
