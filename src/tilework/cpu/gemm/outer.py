"""Tiles of outer products."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilework import jit
from tilework.cpu import contraction, prefetch
from tilework.cpu.contraction import Loader, Prefetch, Term
from tilework.cpu.gemm.tiles import Block, Fetch, Tiles, finish, keep, within_panel
from tilework.jit import CACHE_LINE, Int, Var, View, loop, when

# A single row streams a wide B several steps at a time, unrolled. Each load then walks along one row of B,
# which the hardware's prefetcher follows. With more arithmetic between the loads, it falls behind.
_STREAMED_STEPS, STREAMED_ROWS = 8, 16
_ALONG_ROW = 512  # bytes by which a taller tile prefetches ahead of itself in each of those rows


def side_by_side(target: jit.Target, rows: Int) -> Int:
    """The panels that a tile takes at once, so that a low one of short vectors has enough sums under way."""
    if 4 * target.lanes >= jit.CACHE_LINE:
        return 1
    return jit.select(rows <= 1, 4, jit.select(rows <= 3, 2, 1))


@dataclass(frozen=True)
class OuterTiles(Tiles):
    """Each register holds neighbouring columns of C: an element of A meets a vector of B."""

    panel_depth: int | None  # None if B is read where it lies
    packs: bool  # whether panels are packed as they are needed
    takes_turns: bool  # at a cursor, which walks over the source of the next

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
        prefetches = [each for panel in panels for each in self._prefetches(panel)]
        initial = [[total.value for total in row] for row in start]
        totals = contraction.contract(dot, initial, self._terms(block, a, b, prefetches))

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

    def _prefetches(self, block: Block) -> Iterator[Prefetch]:
        if self.fetch is Fetch.STREAM and self.panel_depth:
            yield self._own_panel(within_panel(block.views.b), self.panel_depth)
        elif self.fetch is Fetch.STREAM and self.height > 1:
            yield self._own_rows(block)
        if self.fetch is Fetch.ROWS:
            yield self._next_rows(block.views.a)
        if self.fetch >= Fetch.NEXT and not self.packs:
            yield self._next_panel(block)

    def _own_panel(self, panel: View, depth: int) -> Prefetch:
        def ask(k: Int, steps: int) -> None:
            for line in range(0, steps * self._columns * depth * panel.dtype.itemsize, CACHE_LINE):
                (panel.at(k, 0).base + (prefetch.STREAM_AHEAD + line)).prefetch("passing")

        return ask

    def _own_rows(self, block: Block) -> Prefetch:
        """Past their end come those of the next block of K."""
        b = block.views.b
        column = block.left + _ALONG_ROW // b.dtype.itemsize
        ahead = b.at(column // block.columns * block.depth, column % block.columns - block.left)

        def ask(k: Int, steps: int) -> None:
            for row in range(steps * self.dot.depth):
                for line in range(0, self._columns * b.dtype.itemsize, CACHE_LINE):
                    (ahead.at(k, 0).at(row, 0).base + line).prefetch()

        return ask

    def _next_panel(self, block: Block) -> Prefetch:
        """Two tiles can fetch all of it. Those that fetch rows too are never so few."""
        (place, share), depth, b = block.ahead, self.dot.depth, block.views.b
        ahead, half = Var(place + block.top * share), self._columns * b.dtype.itemsize // 2
        pace = jit.ceil_div(share * (self.height * depth), jit.maximum(block.depth, 1))
        is_strided = not self.panel_depth and self.fetch is not Fetch.ROWS

        def ask(k: Int, steps: int) -> None:
            rows, nbytes = (steps * depth, half) if is_strided else (1, steps * depth * half)
            for row in range(rows):
                for offset in range(0, 1 if self.fetch is Fetch.ROWS else nbytes, CACHE_LINE):
                    line = ahead.value + row * b.strides[-2] + offset
                    line.prefetch("passing" if self.fetch is Fetch.NEXT_PASSING else 2)
            ahead.value += rows * b.strides[-2] if is_strided else steps * pace

        return ask

    def _next_rows(self, a: View) -> Prefetch:
        """The rows take turns. A line lasts sixteen steps, so each has its turn at every line."""
        first, stop = a.at(self.height, 0).base, a.at(2 * self.height, 0).base
        row = Var(first)

        def ask(k: Int, steps: int) -> None:
            for _ in range(steps):
                (row.value + k * a.dtype.itemsize).prefetch(level=2)
                below = row.value + a.strides[-2]
                row.value = first.if_else(below.address == stop.address, below)

        return ask

    def _terms(self, block: Block, a: Loader, b: Loader, prefetches: list[Prefetch]) -> Iterator[Term]:
        is_followed = self.fetch is Fetch.STREAM and not self.panel_depth and self.height == 1
        unroll = min(_STREAMED_STEPS, STREAMED_ROWS // self.dot.depth) if is_followed else 1
        whole = Term(a, b, 0, block.depth, self.dot.depth, self.ragged, unroll, prefetches)
        if not self.takes_turns:
            yield whole
            return
        for first, length in jit.blocks(0, block.depth, block.ahead.share):
            prefetch.Cursor(block.ahead.place).advance()
            yield whole._replace(start=first, stop=first + length)

    def _vectors(self, b: View, count: Callable[[int], Int | None]) -> Loader:
        if not self.panel_depth:
            return contraction.plain_columns(self.dot, b, count, self.width)
        return contraction.packed_columns(self.dot, within_panel(b), self.panel_depth)
