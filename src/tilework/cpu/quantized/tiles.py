"""The kernels that read a block of a panel: to multiply by it, to sum its columns, or to expand it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import blocks, contraction
from tilework.cpu.contraction import Loader, Term, Totals
from tilework.cpu.quantized import codes, rows
from tilework.cpu.quantized.form import Form, Matrices, entry_at
from tilework.cpu.quantized.rows import NOTE_BYTES, Note
from tilework.expr import Expr
from tilework.jit import ADDRESS, CACHE_LINE, Dot, Int, Pointer, Value, Var, View, loop, when
from tilework.layout import RUNTIME, DataType, f32, s32

GROUPS_AHEAD = 8  # of the one in use, for prefetching scales and zero points


class Block(NamedTuple):
    """Some rows, the columns of one panel, and the values of k from `start` to `stop`."""

    rows: Int
    columns: Int
    start: Int
    stop: Int
    k: Int  # of the whole product
    packed_rows: Pointer
    panel: Pointer  # from `start` on
    expanded: Pointer  # the same, as operands of the dot step
    column_terms: Pointer  # for each group: the sum of each column, less its zero points
    totals: Pointer
    totals_stride: Int  # from row to row, or 0 if each tile may reuse the same memory
    ahead: Pointer  # where to prefetch from
    pace: Int  # and by how many bytes for each word of k
    views: Matrices

    @staticmethod
    def template(form: Form) -> Block:
        sizes, places = [RUNTIME] * 5, [ADDRESS] * 5
        views = form.template.views.map(lambda view: view.last(2))
        return Block._make([*sizes, *places, RUNTIME, ADDRESS, RUNTIME, views])

    def below(self, form: Form, row: Int) -> Block:
        packed_rows = self.packed_rows + row * rows.row_bytes(form, self.k)
        totals = self.totals + row * self.totals_stride
        return self._replace(packed_rows=packed_rows, totals=totals, views=self.views.at(row=row))


@dataclass(frozen=True)
class _PanelKernel:
    form: Form
    width: int  # in registers
    masked: bool  # whether the last register is short of columns

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            self._run(jit.fetch(Block.template(self.form), arguments))

    def _run(self, block: Block) -> None:
        raise NotImplementedError

    def _count(self, block: Block, vector: int) -> Int | None:
        is_short = self.masked and vector == self.width - 1
        return block.columns - vector * self.form.target.lanes if is_short else None

    def _groups(self, block: Block) -> Iterator[tuple[Int, Int]]:
        if not self.form.group:
            yield block.start, block.stop
            return
        for first, length in jit.blocks(block.start, block.stop, self.form.group):
            yield first, first + length

    def _parameters(self, block: Block, view: View, entry: Int, vector: int) -> Value:
        """Scales or zero points of B. Within a panel, columns are neighbours."""
        lanes, step = self.form.target.lanes, 0 if view.is_broadcast else view.dtype.itemsize
        row = View(view.at(entry, 0).base, view.dtype, (step,))
        return row.at(vector * lanes).load(lanes, self._count(block, vector))

    def _zero_points(self, block: Block, k: Int, vector: int) -> Value:
        """Those of B as the dot step sees it."""
        form, view = self.form, block.views.b.zero_points
        if view is None:
            return jit.constant(form.code_shift, s32, form.target.lanes)
        entry = entry_at(k, form.spans.b_zero_points)
        return self._parameters(block, view, entry, vector).cast(s32) + form.code_shift

    def _decoded(
        self, block: Block, first: Int, stop: Int
    ) -> Iterator[tuple[Int, int, Callable[[int], Value]]]:
        """Loops over the dot steps of a group, giving each one's word, its phase, and its vectors of B."""
        form = self.form
        subtracts = block.views.b.zero_points is not None and not form.is_integer
        offsets = [self._zero_points(block, first, j) if subtracts else None for j in range(self.width)]
        decode = codes.decoder(form, offsets)
        panel = block.panel + block.start * -codes.nbytes(form.codes, form.nr)
        for k in loop(first, stop, codes.per_word(form.codes)):
            words = [codes.load_words(form, panel, k, j) for j in range(self.width)]
            for phase in range(codes.phases(form.dot, form.codes)):
                yield k, phase, lambda j: decode(words[j], j, phase)  # noqa: B023

    def _expanded(self, block: Block, k: Int, vector: int) -> Pointer:
        row_bytes = self.form.nr * self.form.dot.b.itemsize
        return block.expanded + block.start * -row_bytes + k * row_bytes + vector * 4 * self.form.target.lanes

    def _across(self, place: Pointer, dtype: DataType, row: Int, vector: int) -> View:
        """A vector in a matrix of 32-bit elements that is as wide as a panel."""
        return View(place, dtype, (4 * self.form.nr, 4)).at(row, vector * self.form.target.lanes)

    @property
    def _dot(self) -> Dot:
        dot = self.form.dot
        if self.form.is_integer and not self.form.has_unsigned_rows:
            return dot._replace(step=lambda total, a, b: dot.step(total, b, a))
        return dot

    def _contract(
        self, initial: Totals, first: Int, stop: Int, steps: Callable[[Int, Int], Iterator[Term]]
    ) -> Totals:
        """`initial` plus the steps of a group. Narrow sums are collected before they can overflow."""
        dot, longest = self._dot, jit.NARROW_STEPS * self._dot.depth
        if dot.collect is None:
            return contraction.contract(dot, initial, steps(first, stop))
        totals = [[Var(total) for total in row] for row in initial]
        is_short = 0 < self.form.group <= longest
        for start, length in [(first, stop - first)] if is_short else jit.blocks(first, stop, longest):
            zeros = contraction.zeros(dot, len(initial), self.width)
            sums = contraction.contract(dot, zeros, steps(start, start + length))
            for total, narrow in zip(itertools.chain(*totals), itertools.chain(*sums), strict=True):
                total.value += dot.collect(narrow)
        return [[total.value for total in row] for row in totals]


def _one_step(a: Loader, b: Callable[[int], Value]) -> Term:
    return Term(a, lambda k, vector, count: b(vector), 0, 1, 1)


@dataclass(frozen=True)
class Expand(_PanelKernel):
    """Decodes the block once, for many tiles to read."""

    @property
    def name(self) -> str:
        return f"expand_{self.form.codes}_{self.form.dot.b}"

    def _run(self, block: Block) -> None:
        for first, stop in self._groups(block):
            for k, phase, vectors in self._decoded(block, first, stop):
                for j in range(self.width):
                    self._expanded(block, k + phase * self.form.dot.depth, j).store(vectors(j))


@dataclass(frozen=True)
class SumColumns(_PanelKernel):
    """Fills in `column_terms`, which correct for the zero points of A."""

    @property
    def name(self) -> str:
        return f"sum_columns_{self.form.codes}"

    def _run(self, block: Block) -> None:
        form, lanes = self.form, self.form.target.lanes
        ones = jit.constant(0x0101_0101, s32, lanes)

        def steps(first: Int, stop: Int) -> Iterator[Term]:
            return (_one_step(lambda *_: ones, b) for _, _, b in self._decoded(block, first, stop))

        for first, stop in self._groups(block):
            (sums,) = self._contract(contraction.zeros(form.dot, 1, self.width), first, stop, steps)
            length = jit.as_value(stop - first).cast(s32)
            padding = -length & codes.per_word(form.codes) - 1  # zeros, which were shifted like any code
            for j, total in enumerate(sums):
                total -= self._zero_points(block, first, j) * length + padding * form.code_shift
                place = self._across(block.column_terms, s32, entry_at(first, form.group), j)
                if not form.group:
                    total += jit.select(jit.as_value(first) != 0, place.load(lanes), 0)
                place.store(total)


@dataclass(frozen=True)
class Tiles(_PanelKernel):
    """Covers the block with tiles of one height."""

    epilogue: Expr
    height: int
    is_expanded: bool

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

        def expanded(first: Int, stop: Int) -> Iterator[tuple[Int, int, Callable[[int], Value]]]:
            for k in loop(first, stop, word):
                for phase in range(codes.phases(dot, form.codes)):
                    at = k + phase * dot.depth
                    yield k, phase, lambda j: self._expanded(tile, at, j).load(dot.total, form.target.lanes)  # noqa: B023

        def steps(first: Int, stop: Int) -> Iterator[Term]:
            for k, phase, b in (
                expanded(first, stop) if self.is_expanded else self._decoded(tile, first, stop)
            ):
                if phase == 0:
                    for line in range(1 if self.is_expanded else jit.known(lines)):
                        (ahead.value + line * CACHE_LINE).prefetch(level=2)
                    ahead.value += tile.pace

                def broadcast(_: Int, i: int, count: Int | None) -> Value:
                    return contraction.broadcast_rows(dot, starts[i].at(k))(phase * dot.depth, 0, None)  # noqa: B023

                yield _one_step(broadcast, b)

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
        form, lanes = self.form, self.form.target.lanes
        first = (
            contraction.zeros(jit.FLOAT_DOT, self.height, self.width)
            if form.group
            else self._initial(tile, 0)
        )
        totals = {(i, j): Var(first[i][j]) for i in range(self.height) for j in range(self.width)}
        with when(tile.start != 0):
            for (i, j), total in totals.items():
                total.value = self._total(tile, i, j).load(lanes)
        for start, stop in self._groups(tile):
            for view, span in zip(tile.views.b[1:], form.spans[2:], strict=True):
                if view and span:
                    view.at(entry_at(start, span) + GROUPS_AHEAD, 0).base.prefetch()
            so_far = [[totals[i, j].value for j in range(self.width)] for i in range(self.height)]
            sums = self._products(
                tile, self._initial(tile, start) if form.group else so_far, start, stop, ahead
            )
            scales = self._scales(tile, start)
            for (i, j), total in totals.items():
                if form.group:
                    value = jit.convert(self._corrected(tile, sums[i][j], i, j, start), f32)
                    total.value = jit.multiply_add(value, scales(i, j), total.value)
                else:
                    total.value = sums[i][j]
        for (i, j), total in totals.items():
            self._total(tile, i, j).store(total.value)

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
