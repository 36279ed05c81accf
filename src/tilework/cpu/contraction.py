"""The contraction skeleton: one batch-reduce register tile.

Matrix products, convolutions and attention are loops and packing around `contract`. It knows no
instruction set, layout or fusion: those arrive as the dot step, the loaders and the epilogue.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, Self

from tilework import jit
from tilework.cpu import blocks
from tilework.cpu.totals import Broadcast as Broadcast
from tilework.cpu.totals import Loader as Loader
from tilework.cpu.totals import Registers, Squares
from tilework.cpu.totals import Totals as Totals
from tilework.jit import Dot, Int, Value, View
from tilework.layout import DataType, f32, s32

# (k, steps): asks for lines at the start of a turn of the loop. A prefetch between the turn's loads would
# keep the arithmetic from following them, and spill their values.
Prefetch = Callable[[Int, int], None]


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
    prefetches: Sequence[Prefetch] = ()


def zeros(dot: Dot, rows: int, columns: int) -> Totals:
    return [[jit.constant(0, dot.total, jit.target().lanes)] * columns for _ in range(rows)]


def contract(
    dot: Dot, initial: Totals, batch: Iterable[Term], after_term: Callable[[Totals], Totals] | None = None
) -> Totals:
    """`initial` plus the batch's products, in registers throughout.

    `batch` may be a generator around `jit.loop`, and then runs in the kernel. `after_term` sees the
    totals after each term, to scale or drain them. Each total receives its products in the order of
    k, whatever the tile's shape.
    """
    # Both must exist before the batch's loop begins. The first term picks one, and the other is dead code.
    plain, tile = Registers(dot, initial), None
    squares = Squares(dot, initial) if dot.square and len(initial) > 1 else plain
    for term in batch:
        tile = tile or (squares if isinstance(term.a, Broadcast) else plain)
        _add_term(tile, term)
        if after_term:
            tile.assign(after_term(tile.values()))
    return (tile or plain).values()


def _add_term(tile: Registers, term: Term) -> None:
    a, b, start, stop, stride, ragged, unroll, prefetches = term

    def add(ks: Sequence[Int]) -> None:
        for prefetch in prefetches:
            prefetch(ks[0], len(ks))
        tile.add(a, b, ks)

    if isinstance(start, int) and isinstance(stop, int) and stop - start in (stride, stride * unroll):
        add(range(start, stop, stride))
        return
    unroll = max(unroll, tile.unroll(a))
    if unroll > 1:
        start += (stop - start) // (stride * unroll) * (stride * unroll)
        for k in jit.loop(term.start, start, stride * unroll):
            add([k + offset for offset in range(0, stride * unroll, stride)])
    left = (stop - start) % stride if ragged else 0
    for k in jit.loop(start, stop - left if ragged else stop, stride):
        add([k])
    if ragged:
        with jit.when(left != 0):
            tile.step(a, b, stop - left, left)


def tile_height(target: jit.Target, columns: int) -> int:
    """Rows that fit beside `columns` vectors. A quarter of the registers hold operands."""
    most = 12  # two dot steps start in each cycle, and the slowest take six
    return min(target.registers * 3 // 4 // columns, most)


def broadcast_rows(dot: Dot, a: Readable) -> Broadcast:
    """Each row's next `dot.depth` elements, in every lane. `a` is contiguous along k."""
    return Broadcast(
        dot.depth, lambda k, row, size, count: jit.convert(a.at(row, k).load(size, count), dot.a)
    )


def stacked(rows: Sequence[Loader]) -> Loader:
    """One loader from a loader for each row."""
    if len(alike := [row for row in rows if isinstance(row, Broadcast)]) == len(rows):
        return replace(alike[0], read=lambda k, row, size, count: alike[row].read(k, 0, size, count))
    return lambda k, row, count: rows[row](k, 0, count)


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


def plain_columns(
    dot: Dot, b: Readable, width: Callable[[int], Int | None] = lambda vector: None, vectors: int = 0
) -> Loader:
    """Vectors of a plain matrix, interleaved on the way. `width` gives the columns in a short vector.

    A caller that asks for `vectors` of them in order gets narrow types from loads of whole registers.
    """
    lanes, woven = jit.target().lanes, dict[str, list[Value]]()  # by k, since two steps may take turns

    def rows(k: Int, first: int, spanned: int, count: Int | None) -> Iterator[Value]:
        last = width(first + spanned - 1)
        columns = None if last is None else last + (spanned - 1) * lanes
        for offset in range(dot.depth):
            row = k + (offset if count is None else jit.minimum(count - 1, offset))
            values = jit.convert(b.at(row, first * lanes).load(spanned * lanes, columns), dot.b)
            yield values if count is None else jit.select(jit.as_value(count) > offset, values, 0)

    def load(k: Int, vector: int, count: Int | None) -> Value:
        if vector >= vectors // dot.depth * dot.depth:
            return jit.interleave([*rows(k, vector, 1, count)])
        if vector % dot.depth == 0:
            weave = jit.weave_bytes if dot.depth == 4 else jit.weave
            woven[str(k)] = weave([*rows(k, vector, dot.depth, count)])
        return woven[str(k)][vector % dot.depth]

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
