"""The kernel that multiplies: it covers some pixels and one panel with tiles of one size."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.contraction import Term, Totals
from tilework.cpu.conv import table
from tilework.cpu.conv.direct.lanes import Outputs
from tilework.cpu.conv.finish import Variables, finish_pixel, values, variables
from tilework.cpu.conv.lookahead import Lookahead, Prefetcher
from tilework.cpu.conv.panels import Width
from tilework.cpu.conv.problem import varies_by_pixel
from tilework.cpu.conv.stage import Stage
from tilework.expr import Expr
from tilework.jit import Dot, Int, Value, View, loop, when
from tilework.layout import s32

_INLINE_EPILOGUE = 6  # instructions; a longer one runs in a loop, as unrolling it only slows compiling


class Block(NamedTuple):
    """The arguments of a tile kernel. Views start at the panel's channels."""

    rows: Int
    columns: Int
    taps: tuple[Int, Int]  # this block of K: from and to
    channels: tuple[Int, Int]
    resumes: Int  # whether earlier blocks of K left their totals in `partial`
    finishes: Int  # whether to apply the epilogue, or else to leave the totals there
    table: View
    to_padding: Int | None  # its entry for padding, if tiles should skip the taps that are all padding
    src: View
    weights: View  # by tap, channel and element
    lookahead: Lookahead
    partial: View
    results: tuple[View, ...]
    baseline: View | None  # the totals of a window that holds only padding, if those are not zero
    weights_zero_points: View | None

    def from_row(self, row: Int) -> Block:
        return self._replace(table=self.table.at(row), partial=self.partial.at(row, 0))


@dataclass(frozen=True)
class Tiles(Stage[Block]):
    dot: Dot
    lanes: Outputs
    epilogue: Expr
    height: int
    width: Width
    ragged: bool  # whether a tap's channels end in a short step
    prefetches: bool

    @property
    def name(self) -> str:
        kind = type(self.lanes).__name__.lower()
        return f"conv_{kind}_{self.template.src.dtype}_{self.height}x{self.width.vectors}v"

    @property
    def _registers(self) -> int:
        """In a row. A further one sums the window, to multiply the weights' zero points with."""
        return self.width.vectors + (self.template.weights_zero_points is not None)

    def run(self, block: Block) -> None:
        prefetcher = Prefetcher(block.lookahead, self.width.vectors)
        for row in loop(0, block.rows, self.height):
            self._tile(block.from_row(row), prefetcher)

    def _tile(self, block: Block, prefetcher: Prefetcher) -> None:
        with when(block.finishes != 0):
            self._prefetch_results(block)
        totals = self._multiply(block, prefetcher)
        if block.to_padding is not None and self.height > 1 and self.dot.total.is_float:
            totals = self._mended(block, totals, prefetcher)
        with when(block.finishes != 0):
            self._finish(block, totals)
        with jit.otherwise():
            _store(block.partial, totals)

    def _multiply(self, block: Block, prefetcher: Prefetcher) -> Totals:
        start = variables(contraction.zeros(self.dot, self.height, self._registers))
        with when(block.resumes != 0):
            self._reload(start, block.partial)
        return contraction.contract(self.dot, values(start), self._taps(block, prefetcher))

    def _mended(self, block: Block, totals: Totals, prefetcher: Prefetcher) -> Totals:
        """A weight that is not finite spoils every row, also those in which it meets only padding.

        Which pixels share a tile depends on the threads, so each is then done again on its own.
        """
        mended, single = variables(totals), replace(self, height=1)
        probe = functools.reduce(operator.add, totals[0])
        with when(jit.rarely(jit.any_lane(probe - probe != 0))):
            for row in loop(self.height):
                pixel = block.from_row(row)
                _store(pixel.partial, single._multiply(pixel, prefetcher))
            self._reload(mended, block.partial)
        return values(mended)

    def _reload(self, totals: Variables, view: View) -> None:
        for i, row in enumerate(totals):
            for total, value in zip(row, self._load(view.at(i, 0)), strict=True):
                total.value = value

    def _taps(self, block: Block, prefetcher: Prefetcher) -> Iterator[Term]:
        lines = block.table.at(table.result_lines(block.results), 0)
        for tap in loop(*block.taps):
            line, skipped = lines.at(tap, 0), block.to_padding
            with when(True if skipped is None else table.reaches_image(line, self.height, skipped)):
                yield from self._tap(block, line, block.weights.at(tap, 0, 0), prefetcher)

    def _tap(self, block: Block, line: View, panel: View, prefetcher: Prefetcher) -> list[Term]:
        dot, src = self.dot, block.src
        pixels = [src._replace(base=src.base + line.at(i).load()) for i in range(self.height)]
        weights = contraction.packed_columns(dot, panel, dot.depth)
        weights = prefetcher.attached(weights) if self.prefetches else weights

        def b(k: Int, vector: int, count: Int | None) -> Value:
            if vector == self.width.vectors:
                ones = [int(not isinstance(count, int) or i < count) for i in range(dot.depth)]
                return jit.constants(ones * jit.target().lanes, dot.b)
            return weights(k, vector, count)

        return self.lanes.terms(dot, pixels, b, *block.channels, self.ragged)

    def _prefetch_results(self, block: Block) -> None:
        """The lines that the epilogue will touch arrive while the tile multiplies."""
        columns = self.width.vectors * self.lanes.columns_per_vector(jit.target())
        for i in range(self.height):
            for view in filter(varies_by_pixel, table.results_of(block.table, block.results, i)):
                for offset in range(0, columns * jit.known(view.strides[-1]), jit.CACHE_LINE):
                    (view.base + offset).prefetch()

    def _finish(self, block: Block, totals: Totals) -> None:
        if self.height == 1 or (
            jit.cost(self.epilogue) <= _INLINE_EPILOGUE and not block.weights_zero_points
        ):
            for i, vectors in enumerate(totals):
                self._finish_row(block, i, vectors)
            return
        vector_bytes = 4 * jit.target().lanes
        row_bytes = vector_bytes * self._registers
        spilled = View(jit.stack(self.height * row_bytes), self.dot.total, (row_bytes, 4))
        _store(spilled, totals)
        for row in loop(self.height):
            self._finish_row(block, row, self._load(spilled.at(row, 0)))

    def _finish_row(self, block: Block, row: Int, totals: Sequence[Value]) -> None:
        lanes = jit.target().lanes
        if block.baseline:
            totals = [total - base for total, base in zip(totals, self._load(block.baseline), strict=True)]
        vectors = self.lanes.channels(totals[: self.width.vectors])
        is_short = self.width.masked or self.lanes.columns_per_vector(jit.target()) < lanes
        count = block.columns - (len(vectors) - 1) * lanes if is_short else None
        if offsets := block.weights_zero_points:
            for j in range(len(vectors)):
                zero_points = offsets.at(j * lanes).load(lanes, count if j == len(vectors) - 1 else None)
                vectors[j] -= zero_points.cast(s32) * totals[-1]
        finish_pixel(
            self.epilogue, self.dot, vectors, table.results_of(block.table, block.results, row), count
        )

    def _load(self, row: View) -> list[Value]:
        lanes = jit.target().lanes
        return [row.at(j * lanes).load(lanes) for j in range(self._registers)]


def _store(view: View, totals: Totals) -> None:
    for i, row in enumerate(totals):
        for j, total in enumerate(row):
            view.at(i, j * total.lanes).store(total)
