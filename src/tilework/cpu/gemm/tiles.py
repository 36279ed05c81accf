"""The kernels that multiply: each runs a column of equal tiles down one panel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import blocks, contraction
from tilework.cpu.contraction import Term, Totals
from tilework.expr import Expr
from tilework.jit import Dot, Int, Pointer, Value, Var, View, loop, when

_INLINE_EPILOGUE = 6  # instructions; a longer one runs in a loop, as unrolling it only slows compiling


class Strip(NamedTuple):
    """The arguments of a tile kernel."""

    rows: Int
    columns: Int
    depth: Int
    resumes: Int  # whether earlier blocks of K left their totals in `partial`
    finishes: Int  # whether this is the last block of K
    ahead: Pointer  # memory to prefetch, `ahead_step` bytes of it in each step
    ahead_step: Int
    partial: View
    a: View
    b: View
    c: View
    operands: tuple[View, ...]

    def from_row(self, row: Int) -> "Strip":
        partial, a, c, *operands = (
            view.at(row, 0) for view in (self.partial, self.a, self.c, *self.operands)
        )
        return self._replace(partial=partial, a=a, c=c, operands=tuple(operands))


@dataclass(frozen=True)
class _Tiles:
    dot: Dot
    epilogue: Expr
    template: Strip
    height: int
    width: int  # in registers
    masked: bool  # whether the last register is short of columns
    ragged: bool  # whether the depth ends in a short step

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            strip = jit.fetch(self.template, arguments)
            ahead = Var(strip.ahead)

            def prefetch() -> None:
                ahead.value.prefetch(level=2)
                ahead.value += strip.ahead_step

            for row in loop(0, strip.rows, self.height):
                self._tile(strip.from_row(row), prefetch)

    def _tile(self, strip: Strip, prefetch: Callable[[], None]) -> None:
        raise NotImplementedError

    def _finish(self, strip: Strip, totals: Totals, count: Callable[[int], Int | None]) -> None:
        """Applies the epilogue and stores the tile."""
        lanes = totals[0][0].lanes

        def finish_row(row: Int, values: Sequence[Value]) -> None:
            for j, total in enumerate(values):
                operands = [view.at(row, j * lanes).load(lanes, count(j)) for view in strip.operands]
                result = blocks.compute(self.epilogue, [total, *operands], strip.c.dtype, lanes)
                strip.c.at(row, j * lanes).store(result, count(j))

        if self.height == 1 or (jit.cost(self.epilogue) <= _INLINE_EPILOGUE and strip.c.is_contiguous):
            for i, values in enumerate(totals):
                finish_row(i, values)
            return
        row_bytes = 4 * lanes * len(totals[0])
        spilled = View(jit.stack(self.height * row_bytes), self.dot.total, (row_bytes, 4))
        _store(spilled, totals)
        for row in loop(self.height):
            finish_row(row, [spilled.at(row, j * lanes).load(lanes) for j in range(len(totals[0]))])


def _store(view: View, totals: Totals) -> None:
    for i, values in enumerate(totals):
        for j, total in enumerate(values):
            view.at(i, j * total.lanes).store(total)


@dataclass(frozen=True)
class OuterTiles(_Tiles):
    """Each register holds neighbouring columns of C: an element of A meets a vector of B."""

    panel_depth: int | None  # None if B is read where it lies

    @property
    def name(self) -> str:
        kind = "gemm" if self.panel_depth else "gemm_direct"
        return f"{kind}_{self.template.b.dtype}_{self.height}x{self.width}v"

    def _tile(self, strip: Strip, prefetch: Callable[[], None]) -> None:
        dot, lanes = self.dot, jit.target().lanes

        def count(vector: int) -> Int | None:
            return strip.columns - vector * lanes if self.masked and vector == self.width - 1 else None

        start = [[Var(zero) for zero in row] for row in contraction.zeros(dot, self.height, self.width)]
        with when(strip.resumes != 0):
            for i, row in enumerate(start):
                for j, total in enumerate(row):
                    total.value = strip.partial.at(i, j * lanes).load(lanes)

        a = contraction.broadcast_rows(dot, strip.a)
        b = (
            contraction.packed_columns(dot, strip.b, self.panel_depth)
            if self.panel_depth
            else contraction.plain_columns(dot, strip.b, count)
        )
        term = Term(a, b, strip.depth, dot.depth, self.ragged, prefetch)
        totals = contraction.contract(dot, [[total.value for total in row] for row in start], [term])

        with when(strip.finishes != 0):
            self._finish(strip, totals, count)
        with jit.otherwise():
            _store(strip.partial, totals)


@dataclass(frozen=True)
class InnerTiles(_Tiles):
    """Each register holds the parts of one element of C: vectors of A and B both run along K."""

    @property
    def name(self) -> str:
        return f"gemm_dots_{self.template.b.dtype}_{self.height}x{self.width}"

    def _tile(self, strip: Strip, prefetch: Callable[[], None]) -> None:
        dot = self.dot
        a = contraction.runs_along_k(dot, strip.a, dot.a)
        b = contraction.runs_along_k(dot, strip.b.transposed, dot.b)
        term = Term(a, b, strip.depth, jit.target().lanes * dot.depth, self.ragged, prefetch)
        parts = contraction.contract(dot, contraction.zeros(dot, self.height, self.width), [term])

        lanes = 1 << (self.width - 1).bit_length()
        totals = [[jit.extract(jit.sum_each(row), 0, lanes)] for row in parts]
        self._finish(strip, totals, lambda vector: self.width)
