"""What the kernels that read a block of a panel share, and the two that prepare it for tiles."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.contraction import Loader, Term, Totals
from tilework.cpu.quantized import codes, rows
from tilework.cpu.quantized.form import Form, Matrices, entry_at
from tilework.jit import ADDRESS, Dot, Int, Pointer, Value, Var, View, loop
from tilework.layout import RUNTIME, DataType, s32

# For each turn of a loop over words: its first k, and for each of its dot steps the vectors of B.
Steps = Iterator[tuple[Int, list[Callable[[int], Value]]]]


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
class PanelKernel:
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

    def _decoded(self, block: Block, first: Int, stop: Int) -> Steps:
        """Loops over the dot steps of a group."""
        form = self.form
        subtracts = block.views.b.zero_points is not None and not form.is_integer
        offsets = [self._zero_points(block, first, j) if subtracts else None for j in range(self.width)]
        decode = codes.decoder(form, offsets)
        panel = block.panel + block.start * -codes.nbytes(form.codes, form.nr)
        phases = range(codes.phases(form.dot, form.codes))

        def steps_of_word(k: Int) -> list[Callable[[int], Value]]:
            words = functools.cache(lambda j: codes.load_words(form, panel, k, j))  # late, or they spill
            return [functools.partial(lambda p, j: decode(words(j), j, p), phase) for phase in phases]

        return self._turns(first, stop, steps_of_word)

    def _turns(
        self, first: Int, stop: Int, steps_of_word: Callable[[Int], list[Callable[[int], Value]]]
    ) -> Steps:
        """A turn takes one word, or two where they share a row's load or a short tile's increments."""
        form, word = self.form, codes.per_word(self.form.codes)
        pairs_pay = form.target.multiplies_by_lane or (form.target.lanes == 8 and form.is_integer)
        if pairs_pay and form.dot.is_single and codes.phases(form.dot, form.codes) == 1:
            start, first = first, first + (stop - first) // (2 * word) * (2 * word)
            for k in loop(start, first, 2 * word):
                yield k, steps_of_word(k) + steps_of_word(k + word)
        for k in loop(first, stop, word):
            yield k, steps_of_word(k)

    def _expanded(self, block: Block, k: Int, vector: int) -> Pointer:
        row_bytes = self.form.nr * self.form.dot.b.itemsize
        return block.expanded + block.start * -row_bytes + k * row_bytes + vector * 4 * self.form.target.lanes

    def _across(self, place: Pointer, dtype: DataType, row: Int, vector: int) -> View:
        """A vector in a matrix of 32-bit elements that is as wide as a panel."""
        return View(place, dtype, (4 * self.form.nr, 4)).at(row, vector * self.form.target.lanes)

    @property
    def _dot(self) -> Dot:
        return self.form.dot if self.form.has_unsigned_rows else self.form.dot.swapped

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


def one_turn(dot: Dot, a: Loader, b: Sequence[Callable[[int], Value]]) -> Term:
    def load(k: Int, vector: int, count: Int | None) -> Value:
        return b[jit.known(k) // dot.depth](vector)

    return Term(a, load, 0, len(b) * dot.depth, dot.depth, unroll=len(b))


@dataclass(frozen=True)
class Expand(PanelKernel):
    """Decodes the block once, for many tiles to read."""

    @property
    def name(self) -> str:
        return f"expand_{self.form.codes}_{self.form.dot.b}"

    def _run(self, block: Block) -> None:
        for first, stop in self._groups(block):
            for k, steps in self._decoded(block, first, stop):
                for (step, vectors), j in itertools.product(enumerate(steps), range(self.width)):
                    self._expanded(block, k + step * self.form.dot.depth, j).store(vectors(j))


@dataclass(frozen=True)
class SumColumns(PanelKernel):
    """Fills in `column_terms`, which correct for the zero points of A."""

    @property
    def name(self) -> str:
        return f"sum_columns_{self.form.codes}"

    def _run(self, block: Block) -> None:
        form, lanes = self.form, self.form.target.lanes
        ones = jit.constant(1, form.row_type, lanes * form.dot.depth)

        def steps(first: Int, stop: Int) -> Iterator[Term]:
            return (one_turn(form.dot, lambda *_: ones, b) for _, b in self._decoded(block, first, stop))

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
