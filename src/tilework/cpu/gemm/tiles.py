"""The kernels that multiply: each covers a block of C with tiles of one size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import blocks, contraction, prefetch
from tilework.cpu.contraction import Loader, Term, Totals
from tilework.cpu.gemm.product import Matrices
from tilework.expr import Expr
from tilework.jit import Dot, Int, Pointer, Var, View, loop, when
from tilework.layout import bf16, f32

# A wide B is read this many steps at a time, unrolled. Each load then walks along one row, which the
# hardware's prefetcher follows. In a loop it would walk down, and fetch rows that are not yet wanted.
STREAMED_STEPS = 8

_INLINE_EPILOGUE = 6  # instructions; a longer one runs in a loop, as unrolling it only slows compiling


class Block(NamedTuple):
    """The arguments of a tile kernel. The views have three axes: items, rows and columns."""

    items: Int
    rows: Int
    columns: Int
    depth: Int
    resumes: Int  # whether earlier blocks of K left their totals in `partial`
    finishes: Int  # whether to apply the epilogue, or else to leave the totals there
    turn: Int  # the values of k from one turn of `cursor` to the next
    cursor: Pointer
    partial: View  # in panels, like B
    views: Matrices

    def at(self, row: Int = 0, column: Int = 0) -> "Block":
        return self._replace(partial=self.partial.at(row, column), views=self.views.at(row, column))


@dataclass(frozen=True)
class _Tiles:
    dot: Dot
    epilogue: Expr | None  # None if the totals always stay in `partial`
    template: Block
    height: int
    width: int  # in registers
    masked: bool  # whether the last register is short of columns
    ragged: bool  # whether the depth may end in a short step

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            block = jit.fetch(self.template, arguments)
            for item in loop(block.items):
                matrices = block._replace(views=block.views.map(lambda view: view.at(item, 0, 0)))  # noqa: B023
                self._cover(matrices)

    def _cover(self, block: Block, first: Int = 0) -> None:
        for column in loop(first, block.columns, self._columns):
            for row in loop(0, block.rows, self.height):
                self._tile(block.at(row, column))

    @property
    def _columns(self) -> int:
        raise NotImplementedError

    def _tile(self, block: Block) -> None:
        raise NotImplementedError


def finish(
    dot: Dot, epilogue: Expr, views: Matrices, totals: Totals, count: Callable[[int], Int | None]
) -> None:
    """Stores a tile's totals in C, through the epilogue. `count` gives the columns in a short vector."""
    lanes = totals[0][0].lanes
    narrow = jit.convert_flushing if dot.a is bf16 else jit.convert  # as that dot step itself does
    computed = dot.total if epilogue is blocks.COPY else f32

    def finish_row(row: Int, values: Sequence[jit.Value]) -> None:
        for j, total in enumerate(values):
            operands = [view.at(row, j * lanes).load(lanes, count(j)) for view in views.operands]
            result = blocks.compute(epilogue, [total, *operands], computed, lanes)
            views.c.at(row, j * lanes).store(narrow(result, views.c.dtype), count(j))

    if len(totals) == 1 or (jit.cost(epilogue) <= _INLINE_EPILOGUE and views.c.is_contiguous):
        for i, values in enumerate(totals):
            finish_row(i, values)
        return
    row_bytes = 4 * lanes * len(totals[0])
    spilled = View(jit.stack(len(totals) * row_bytes), dot.total, (row_bytes, 4))
    _store(spilled, totals)
    for row in loop(len(totals)):
        finish_row(row, [spilled.at(row, j * lanes).load(lanes) for j in range(len(totals[0]))])


def side_by_side(target: jit.Target, rows: Int) -> Int:
    """The panels that a tile takes at once, so that a low one of short vectors has enough sums under way."""
    if 4 * target.lanes >= jit.CACHE_LINE:
        return 1
    return jit.select(rows <= 1, 4, jit.select(rows <= 3, 2, 1))


def within_panel(panel: View) -> View:
    """Within one panel, columns are neighbours."""
    return panel._replace(strides=(panel.strides[-2], panel.dtype.itemsize))


def _streamed(load: Loader, panel: View, depth: int) -> Loader:
    """It also asks for the lines that it will load a little later."""
    elements = jit.target().lanes * depth

    def load_and_ask(k: Int, vector: int, count: Int | None) -> jit.Value:
        if vector * elements * panel.dtype.itemsize % jit.CACHE_LINE == 0:
            (panel.at(k, vector * elements).base + prefetch.STREAM_AHEAD).prefetch("passing")
        return load(k, vector, count)

    return load_and_ask


def _store(view: View, totals: Totals) -> None:
    for i, values in enumerate(totals):
        for j, total in enumerate(values):
            view.at(i, j * total.lanes).store(total)


@dataclass(frozen=True)
class OuterTiles(_Tiles):
    """Each register holds neighbouring columns of C: an element of A meets a vector of B."""

    panel_depth: int | None  # None if B is read where it lies
    streams: bool  # whether B comes from memory: as panels that are read once, or as wide rows

    @property
    def name(self) -> str:
        kind = "gemm" if self.panel_depth else "gemm_direct"
        return f"{kind}_{self.template.views.b.dtype}_{self.height}x{self.width}v"

    @property
    def _columns(self) -> int:
        return self.width * jit.target().lanes

    def _cover(self, block: Block, first: Int = 0) -> None:
        if self.masked:  # made here, the mask serves every step
            jit.first_lanes(block.columns - (self.width - 1) * jit.target().lanes, jit.target().lanes)
        is_whole = not self.masked and jit.is_constant(block.partial.strides[-2], 4 * self._columns)
        if is_whole and (panels := jit.known(side_by_side(jit.target(), self.height))) > 1:
            first = block.columns // (panels * self._columns) * (panels * self._columns)
            for column in loop(0, first, panels * self._columns):
                for row in loop(0, block.rows, self.height):
                    self._tile(*(block.at(row, column + i * self._columns) for i in range(panels)))
        super()._cover(block, first)

    def _tile(self, block: Block, *neighbours: Block) -> None:
        dot, lanes, width, panels = self.dot, jit.target().lanes, self.width, (block, *neighbours)
        partials = [within_panel(panel.partial) for panel in panels]

        def count(vector: int) -> Int | None:
            return block.columns - vector * lanes if self.masked and vector == width - 1 else None

        start = [
            [Var(zero) for zero in row] for row in contraction.zeros(dot, self.height, width * len(panels))
        ]
        with when(block.resumes != 0):
            for i, row in enumerate(start):
                for j, total in enumerate(row):
                    total.value = partials[j // width].at(i, j % width * lanes).load(lanes)

        loaders = [self._vectors(panel.views.b, count) for panel in panels]

        def b(k: Int, vector: int, left: Int | None) -> jit.Value:
            return loaders[vector // width](k, vector % width, left)

        a = contraction.broadcast_rows(dot, block.views.a)
        initial = [[total.value for total in row] for row in start]
        totals = contraction.contract(dot, initial, self._terms(block, a, b))

        def keep() -> None:
            for index, partial in enumerate(partials):
                _store(partial, [row[index * width :][:width] for row in totals])

        if self.epilogue is None:
            keep()
            return
        with when(block.finishes != 0):
            finish(dot, self.epilogue, block.views, totals, count)
        with jit.otherwise():
            keep()

    def _terms(self, block: Block, a: Loader, b: Loader) -> Iterator[Term]:
        """Panels are taken in short turns, with some prefetching before each."""
        if not self.panel_depth:
            yield Term(
                a, b, 0, block.depth, self.dot.depth, self.ragged, STREAMED_STEPS if self.streams else 1
            )
            return
        for first, length in jit.blocks(0, block.depth, block.turn):
            prefetch.Cursor(block.cursor).advance()
            yield Term(a, b, first, first + length, self.dot.depth, self.ragged)

    def _vectors(self, b: View, count: Callable[[int], Int | None]) -> Loader:
        if not self.panel_depth:
            return contraction.plain_columns(self.dot, b, count, self.width)
        load = contraction.packed_columns(self.dot, within_panel(b), self.panel_depth)
        return _streamed(load, within_panel(b), self.panel_depth) if self.streams else load


@dataclass(frozen=True)
class InnerTiles(_Tiles):
    """Each register holds the parts of one element of C: vectors of A and B both run along K."""

    epilogue: Expr
    is_woven: bool  # whether B is dense and as wide as the tile, and not contiguous along K

    @property
    def name(self) -> str:
        kind = "woven" if self.is_woven else "dots"
        return f"gemm_{kind}_{self.template.views.b.dtype}_{self.height}x{self.width}"

    @property
    def _columns(self) -> int:
        return self.width

    def _tile(self, block: Block) -> None:
        dot, views = self.dot, block.views
        a = contraction.runs_along_k(dot, views.a, dot.a)
        b = contraction.runs_along_k(dot, views.b.transposed, dot.b)
        if self.is_woven:
            b = contraction.woven_columns(dot, views.b, self.width)
        term = Term(a, b, 0, block.depth, jit.target().lanes * dot.depth, self.ragged)
        parts = contraction.contract(dot, contraction.zeros(dot, self.height, self.width), [term])

        lanes = 1 << (self.width - 1).bit_length()
        totals = [[jit.extract(jit.sum_each(row), 0, lanes)] for row in parts]
        finish(dot, self.epilogue, views, totals, lambda vector: self.width)
