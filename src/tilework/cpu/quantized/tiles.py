"""The kernel that multiplies packed rows by a block of a panel."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilework import jit
from tilework.cpu import blocks, contraction
from tilework.cpu.contraction import Term, Totals
from tilework.cpu.quantized import codes, rows
from tilework.cpu.quantized.form import entry_at
from tilework.cpu.quantized.panels import Block, PanelKernel, one_turn
from tilework.cpu.quantized.rows import NOTE_BYTES, Note
from tilework.expr import Expr
from tilework.jit import CACHE_LINE, Int, Pointer, Value, Var, View, loop, when
from tilework.layout import f32, s32

GROUPS_AHEAD = 8  # of the one in use, for prefetching scales and zero points


@dataclass(frozen=True)
class Tiles(PanelKernel):
    """Covers the block with tiles of one height."""

    epilogue: Expr
    height: int
    is_expanded: bool
    streams: bool  # whether the weights come from memory, and are read once

    @property
    def name(self) -> str:
        source = self.form.dot.b if self.is_expanded else self.form.codes
        return f"gemm_{self.form.row_type}_{source}_{self.height}x{self.width}v"

    def _run(self, block: Block) -> None:
        ahead = Var(block.ahead)
        for row in loop(0, block.rows, self.height):
            tile = block.below(self.form, row)
            self._add(tile, ahead)
            with when(block.stop >= block.k):
                for i in loop(self.height):
                    self._finish_row(tile, i)

    def _note(self, tile: Block, row: Int, k: Int) -> Note:
        form = self.form
        first = tile.packed_rows + row * rows.row_bytes(form, tile.k)
        return Note(first + (rows.notes_offset(form, tile.k) + entry_at(k, form.group) * NOTE_BYTES))

    def _total(self, tile: Block, row: Int, vector: int) -> View:
        return self._across(tile.totals, f32 if self.form.group else self.form.dot.total, row, vector)

    def _products(self, tile: Block, initial: Totals, first: Int, stop: Int, ahead: Var[Pointer]) -> Totals:
        form, dot = self.form, self.form.dot
        word, itemsize = codes.per_word(form.codes), form.row_type.itemsize
        a = View(tile.packed_rows, dot.a, (rows.row_bytes(form, tile.k), itemsize))
        starts = [a.at(i, 0) for i in range(self.height)]
        lines = jit.ceil_div(codes.nbytes(form.codes, word * form.nr), CACHE_LINE)

        def expanded(k: Int) -> list[Callable[[int], Value]]:
            def load(at: Int, j: int) -> Value:
                return self._expanded(tile, at, j).load(dot.total, form.target.lanes)

            return [functools.partial(load, k + offset) for offset in range(0, word, dot.depth)]

        def steps(first: Int, stop: Int) -> Iterator[Term]:
            turns = (
                self._turns(first, stop, expanded) if self.is_expanded else self._decoded(tile, first, stop)
            )
            for k, b in turns:
                for _ in range(len(b) * dot.depth // word):
                    for line in range(1 if self.is_expanded else jit.known(lines)):
                        (ahead.value + line * CACHE_LINE).prefetch("passing" if self.streams else 2)
                    ahead.value += tile.pace

                def read(offset: Int, i: int, size: int, count: Int | None) -> Value:
                    return starts[i].at(k).at(offset).load(size)  # noqa: B023

                yield one_turn(dot, contraction.Broadcast(dot.depth, read), b)

        return self._contract(initial, first, stop, steps)

    def _initial(self, tile: Block, k: Int) -> Totals:
        """Zeros, or else the correction for B's one zero point, which is then free."""
        form = self.form
        if not (form.sums_rows and form.has_one_zero_point):
            return contraction.zeros(form.dot, self.height, self.width)
        corrections = (self._note(tile, i, k).correction for i in range(self.height))
        return [[correction.load(form.target.lanes)] * self.width for correction in corrections]

    def _corrected(self, tile: Block, total: Value, row: Int, vector: int, k: Int) -> Value:
        """The sum of (a - za)(b - zb), from that of ab. It is exact, even if a term overflows."""
        form, note = self.form, self._note(tile, row, k)
        if form.sums_rows and not form.has_one_zero_point:
            total += note.correction.load(total.lanes) * self._zero_points(tile, k, vector)
        if form.sums_columns:
            terms = self._across(tile.column_terms, s32, entry_at(k, form.group), vector)
            total -= note.zero_point.load(total.lanes) * terms.load(total.lanes)
        return total

    def _add(self, tile: Block, ahead: Var[Pointer]) -> None:
        """Adds the block's products to the totals, which wait in memory between blocks."""
        form, places = self.form, list(itertools.product(range(self.height), range(self.width)))
        zeros = contraction.zeros(jit.FLOAT_DOT, self.height, self.width)
        totals = [[Var(total) for total in row] for row in (zeros if form.group else self._initial(tile, 0))]
        with when(tile.start != 0):
            for i, j in places:
                totals[i][j].value = self._total(tile, i, j).load(form.target.lanes)
        if form.group:
            for first, stop in self._groups(tile):
                self._add_group(tile, totals, first, stop, ahead)
        sums = [[total.value for total in row] for row in totals]
        if not form.group:
            sums = self._products(tile, sums, tile.start, tile.stop, ahead)
        for i, j in places:
            self._total(tile, i, j).store(sums[i][j])

    def _add_group(
        self, tile: Block, totals: list[list[Var[Value]]], first: Int, stop: Int, ahead: Var[Pointer]
    ) -> None:
        b, spans = tile.views.b, self.form.spans
        for view, span in ((b.scales, spans.b_scales), (b.zero_points, spans.b_zero_points)):
            if view and span:
                view.at(entry_at(first, span) + GROUPS_AHEAD, 0).base.prefetch(
                    "passing" if self.streams else 1
                )
        sums = self._products(tile, self._initial(tile, first), first, stop, ahead)
        scale = self._scales(tile, first)
        for i, j in itertools.product(range(self.height), range(self.width)):
            value = jit.convert(self._corrected(tile, sums[i][j], i, j, first), f32)
            totals[i][j].value = jit.multiply_add(value, scale(i, j), totals[i][j].value)

    def _scales(self, tile: Block, k: Int) -> Callable[[int, int], Value | float]:
        """A group's scale for each row and vector. Each factor is loaded once."""
        form, b_scales = self.form, tile.views.b.scales

        @functools.cache
        def of_row(row: int) -> Value:
            return self._note(tile, row, k).scale.load(form.target.lanes)

        @functools.cache
        def of_columns(vector: int) -> Value | float:
            entry = entry_at(k, form.spans.b_scales)
            return jit.convert(self._parameters(tile, b_scales, entry, vector), f32) if b_scales else 1.0

        return lambda i, j: of_row(i) * of_columns(j) if form.spans.a_scales else of_columns(j)

    def _finish_row(self, tile: Block, row: Int) -> None:
        form, lanes, views = self.form, self.form.target.lanes, tile.views
        for j in range(self.width):
            total, count = self._total(tile, row, j).load(lanes), self._count(tile, j)
            if not form.group:
                total = self._corrected(tile, total, row, j, 0)
            if form.quantizes and not form.spans.a_scales:
                total = jit.convert(total, f32) * self._note(tile, row, 0).scale.load(lanes)
            operands = [view.at(row, j * lanes).load(lanes, count) for view in views.operands]
            result = blocks.compute(self.epilogue, [total, *operands], views.c.dtype, lanes)
            views.c.at(row, j * lanes).store(result, count)
