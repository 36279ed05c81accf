"""Tiles of outer products."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum

from tilework import jit
from tilework.cpu import contraction, prefetch
from tilework.cpu.contraction import Loader, Term
from tilework.cpu.gemm.tiles import Block, Tiles, finish, keep, within_panel
from tilework.jit import Int, Var, View, loop, when

# A lone tile reads a wide B several steps at a time, unrolled. Each load then walks along one row, which
# the hardware's prefetcher follows. In a loop it would walk down, and fetch rows that are not yet wanted.
_STREAMED_STEPS, STREAMED_ROWS = 8, 16


class Fetch(IntEnum):
    """How a tile helps B on its way from memory."""

    NOTHING = 0
    STREAM = 1  # it alone reads B: panels, whose lines it asks for a little ahead, or wide rows
    NEXT = 2  # at each step it asks for a piece of the next panel
    NEXT_PASSING = 3  # the same, for weights that are to pass the last cache by


def side_by_side(target: jit.Target, rows: Int) -> Int:
    """The panels that a tile takes at once, so that a low one of short vectors has enough sums under way."""
    if 4 * target.lanes >= jit.CACHE_LINE:
        return 1
    return jit.select(rows <= 1, 4, jit.select(rows <= 3, 2, 1))


def _streamed(load: Loader, panel: View, depth: int) -> Loader:
    """It also asks for the lines that it will load a little later."""
    elements = jit.target().lanes * depth

    def load_and_ask(k: Int, vector: int, count: Int | None) -> jit.Value:
        if vector * elements * panel.dtype.itemsize % jit.CACHE_LINE == 0:
            (panel.at(k, vector * elements).base + prefetch.STREAM_AHEAD).prefetch("passing")
        return load(k, vector, count)

    return load_and_ask


@dataclass(frozen=True)
class OuterTiles(Tiles):
    """Each register holds neighbouring columns of C: an element of A meets a vector of B."""

    panel_depth: int | None  # None if B is read where it lies
    fetch: Fetch
    takes_turns: bool  # at a cursor, which walks over an operand that is not packed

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

        if self.fetch >= Fetch.NEXT:
            b = self._fetching(block, b)
        a = contraction.broadcast_rows(dot, block.views.a)
        initial = [[total.value for total in row] for row in start]
        totals = contraction.contract(dot, initial, self._terms(block, a, b))

        def keep_all() -> None:
            for index, partial in enumerate(partials):
                keep(partial, [row[index * width :][:width] for row in totals])

        if self.epilogue is None:
            keep_all()
            return
        with when(block.finishes != 0):
            finish(dot, self.epilogue, block.views, totals, count)
        with jit.otherwise():
            keep_all()

    def _fetching(self, block: Block, load: Loader) -> Loader:
        """Requests go out evenly, since even a burst of a few lines stalls the core."""
        ahead = Var(block.ahead.place + block.top * block.ahead.share)
        depth, b = self.dot.depth, block.views.b
        pace = jit.ceil_div(block.ahead.share * (self.height * depth), jit.maximum(block.depth, 1))
        rows, half = 1, self._columns * depth * b.dtype.itemsize // 2  # so that two tiles can fetch it all
        if not self.panel_depth:
            pace, rows, half = depth * b.strides[-2], depth, half // depth

        def load_and_ask(k: Int, vector: int, count: Int | None) -> jit.Value:
            if vector == 0:
                for row, offset in itertools.product(range(rows), range(0, half, jit.CACHE_LINE)):
                    line = ahead.value + row * b.strides[-2] + offset
                    line.prefetch(2 if self.fetch is Fetch.NEXT else "passing")
                ahead.value += pace
            return load(k, vector, count)

        return load_and_ask

    def _terms(self, block: Block, a: Loader, b: Loader) -> Iterator[Term]:
        if not self.takes_turns:
            is_wide = self.fetch is Fetch.STREAM and not self.panel_depth
            unroll = min(_STREAMED_STEPS, STREAMED_ROWS // self.dot.depth) if is_wide else 1
            yield Term(a, b, 0, block.depth, self.dot.depth, self.ragged, unroll)
            return
        for first, length in jit.blocks(0, block.depth, block.ahead.share):
            prefetch.Cursor(block.ahead.place).advance()
            yield Term(a, b, first, first + length, self.dot.depth, self.ragged)

    def _vectors(self, b: View, count: Callable[[int], Int | None]) -> Loader:
        if not self.panel_depth:
            return contraction.plain_columns(self.dot, b, count, self.width)
        load = contraction.packed_columns(self.dot, within_panel(b), self.panel_depth)
        return _streamed(load, within_panel(b), self.panel_depth) if self.fetch is Fetch.STREAM else load
