"""Tiles of dot products."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.contraction import Loader, Term, Totals
from tilework.cpu.gemm.tiles import Block, Fetch, Tiles, finish
from tilework.expr import Expr
from tilework.jit import Int, View, when
from tilework.layout import DataType


@dataclass(frozen=True)
class InnerTiles(Tiles):
    """Each register holds the parts of one element of C: vectors of A and B both run along K."""

    epilogue: Expr
    is_woven: bool  # whether B is dense and as wide as the tile, and not contiguous along K
    is_short: bool = False  # whether all of K fits into half a register

    @property
    def name(self) -> str:
        kind = "woven" if self.is_woven else "dots"
        return f"gemm_{kind}_{self.template.views.b.dtype}_{self.height}x{self.width}"

    @property
    def _columns(self) -> int:
        return self.width

    def _cover(self, block: Block, first: Int = 0) -> None:
        stride = jit.target().lanes * self.dot.depth
        if self.ragged:  # made here, the mask serves every tile
            jit.first_lanes(block.depth % stride, stride)
        if not (self.ragged and self.height == 1) or self.is_woven:
            super()._cover(block, first)
            return
        with when(block.depth <= stride // 2):
            Tiles._cover(replace(self, is_short=True), block, first)
        with jit.otherwise():
            super()._cover(block, first)

    def _tile(self, block: Block) -> None:
        dot, views = self.dot, block.views
        a = contraction.runs_along_k(dot, views.a, dot.a)
        b = contraction.runs_along_k(dot, views.b.transposed, dot.b)
        if self.is_woven:
            b = contraction.woven_columns(dot, views.b, self.width)
        term = Term(a, b, 0, block.depth, jit.target().lanes * dot.depth, self.ragged)
        if self.fetch is Fetch.ROWS:
            term = term._replace(prefetches=[functools.partial(self._ask_below, views.a)])
        if self.is_short:
            a, b = (
                self._halves(*side, block.depth) for side in ((views.a, dot.a), (views.b.transposed, dot.b))
            )
            term = Term(a, b, 0, term.stride, term.stride)
        parts = contraction.contract(dot, contraction.zeros(dot, self.height, self.width), [term])

        finish(dot, self.epilogue, views, [[row] for row in self._summed(parts)], lambda vector: self.width)

    def _ask_below(self, a: View, k: Int, steps: int) -> None:
        for row in range(self.height, 2 * self.height):
            a.at(row, k).base.prefetch(level=2)

    def _halves(self, matrix: View, dtype: DataType, depth: Int) -> Loader:
        """Whole registers would straddle two cache lines twice as often, masked or not."""
        half = jit.target().lanes * self.dot.depth // 2
        zeros = jit.constant(0, dtype, half)
        return lambda k, row, count: jit.join(
            [jit.convert(matrix.at(row, 0).load(half, depth), dtype), zeros]
        )

    def _summed(self, parts: Totals) -> Iterator[jit.Value]:
        """A vector for each row. As many rows as fill a register share the shuffles that add up lanes."""
        together, lanes = jit.target().lanes // self.width, 1 << (self.width - 1).bit_length()
        for first in range(0, self.height, together):
            registers = [part for row in parts[first : first + together] for part in row]
            sums = jit.sum_each(registers)
            for start in range(0, len(registers), self.width):
                yield jit.pick([sums], [(start + lane) % sums.lanes for lane in range(lanes)])
