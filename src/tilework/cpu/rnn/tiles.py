"""The kernel that multiplies, and the layout in which it reads weights.

Each vector of columns is a stream of its own along the sum. A tile can so take the same hidden units from
every gate, and as many more of them as its height leaves registers for.
"""

import itertools
import string
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.rnn.stages import MOST_GATES, Product
from tilework.jit import ADDRESS, Dot, Int, Pointer, Value, View
from tilework.layout import RUNTIME, DataType, MemoryDesc, s8, u8

MOST_ROWS, MOST_BLOCKS = 12, 8  # of a tile. A block is one vector of hidden units, in each gate.
TILE_KINDS = (MOST_GATES, MOST_GATES, MOST_ROWS, MOST_BLOCKS)  # gates, terms, height and blocks
PREFETCHING_ROWS = 3  # a lower tile has no load to spare


def tile_number(product: Product, height: Int, blocks: Int) -> Int:
    number: Int = 0
    for digit, base in zip((product.column_gates, product.terms, height, blocks), TILE_KINDS, strict=True):
        number = number * base + digit - 1
    return number


def packed_depth(target: jit.Target, dtype: DataType) -> int:
    return jit.choose_dot(target, u8 if dtype is s8 else dtype, dtype).depth


def packed_layout(
    target: jit.Target, weights: MemoryDesc, has_gates: bool, transposed: bool = False
) -> MemoryDesc:
    """For weights [..., in, gates, out] or [..., in, out]. A `transposed` product sums over `out`."""
    *outer, out = list(string.ascii_lowercase[: weights.ndim])
    inputs = outer.pop(-2 if has_gates else -1)
    summed, columns = (out, inputs) if transposed else (inputs, out)
    blocks = f"{target.lanes}{columns}{packed_depth(target, weights.dtype)}{summed}"
    return weights.with_layout(f"{''.join(outer)}{columns.upper()}{summed.upper()}{blocks}")


def totals_view(base: Pointer, dtype: DataType) -> View:
    """By row, gate and block. The rows are an odd number of lines apart, to fall into different sets."""
    vector = 4 * jit.target().lanes
    return View(
        base, dtype, (MOST_BLOCKS * MOST_GATES * vector + jit.CACHE_LINE, MOST_BLOCKS * vector, vector)
    )


class Operands(NamedTuple):
    """The arguments of a tile."""

    rows: Pointer  # a table of their addresses
    term_stride: Int  # within a row
    weights: View  # by gate and block
    depth: Int
    totals: Pointer
    ahead: Pointer  # a stream to prefetch

    @staticmethod
    def template(weights: DataType) -> "Operands":
        return Operands(
            ADDRESS, RUNTIME, View(ADDRESS, weights, (RUNTIME, RUNTIME)), RUNTIME, ADDRESS, ADDRESS
        )


class _Rows(NamedTuple):
    """A matrix whose rows lie anywhere."""

    views: list[View]

    def at(self, *indices: Int) -> "_Rows":
        row, k = indices
        return _Rows([self.views[jit.known(row)].at(k)])

    def load(self, lanes: int, count: Int | None) -> Value:
        return self.views[0].load(lanes, count)


@dataclass(frozen=True)
class Tile:
    dot: Dot
    dtype: DataType  # of the weights
    gates: int  # side by side
    terms: int  # gates along the sum
    height: int
    blocks: int
    ragged: bool

    @property
    def name(self) -> str:
        return f"rnn_tile_{self.dtype}_{self.height}x{self.gates}x{self.blocks}v"

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            given, dot = jit.fetch(Operands.template(self.dtype), arguments), self.dot
            columns = [*itertools.product(range(self.gates), range(self.blocks))]
            terms = (
                self._term(given, columns, term) for term in (jit.loop(self.terms) if self.terms > 1 else [0])
            )
            totals = contraction.contract(dot, contraction.zeros(dot, self.height, len(columns)), terms)
            for row, values in enumerate(totals):
                for column, value in zip(columns, values, strict=True):
                    totals_view(given.totals, dot.total).at(row, *column).base.store(value)

    def _term(self, given: Operands, columns: list[tuple[int, int]], term: Int) -> contraction.Term:
        dot, target, itemsize = self.dot, jit.target(), self.dtype.itemsize
        starts = (
            given.rows.word(row).load_pointer() + term * given.term_stride for row in range(self.height)
        )
        rows = _Rows([View(start, dot.a, (dot.a.itemsize,)) for start in starts])
        streams = [
            View(given.weights.at(term + gate, block).base, self.dtype, (target.lanes * itemsize, itemsize))
            for gate, block in columns
        ]
        ahead = streams[0]._replace(base=given.ahead + term * given.weights.strides[0])

        def load(k: Int, column: int, count: Int | None) -> Value:
            if column == 0 and self.height >= PREFETCHING_ROWS:
                ahead.at(k, 0).base.prefetch(level=2)
            return contraction.packed_columns(dot, streams[column], packed_depth(target, self.dtype))(
                k, 0, count
            )

        return contraction.Term(
            contraction.broadcast_rows(dot, rows), load, 0, given.depth, dot.depth, self.ragged
        )
