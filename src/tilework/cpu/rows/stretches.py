"""Rows that several threads share, because there are more threads than rows.

They make one pass at a time, each over a stretch. A sweep adds its row up in subtotals anyway. Here those go
through memory, and each thread adds them in the usual order, so the bits are those that one thread gets.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilework import jit
from tilework.cpu.rows.accumulators import Accumulators
from tilework.cpu.rows.flights import Along
from tilework.cpu.rows.method import Method
from tilework.cpu.rows.passes import Pass
from tilework.cpu.rows.sweeps import Row, Sweeps
from tilework.jit import Int, Pointer, View


class Stretch(NamedTuple):
    """A thread's work on one row."""

    turn: Int  # the pass to make; after the last comes a turn in which the row values are stored
    first: Int  # counted in subtotals, through all the runs
    stop: Int
    subtotals: Pointer


def subtotals_in_run(row: Row, lanes: int) -> Int:
    return jit.ceil_div(row.columns, row.steps_per_subtotal * lanes)


def subtotal_bytes(method: Method, lanes: int) -> int:
    """For a vector of each reduction of each pass."""
    return sum(len(each.reductions) for each in method.passes) * lanes * method.arithmetic.itemsize


class StretchSweeps(Sweeps):
    """Traces every pass. At run time, all but one have nothing to sweep."""

    def __init__(
        self, method: Method, row: Row, views: Sequence[View], scratch: Pointer, stretch: Stretch
    ) -> None:
        super().__init__(method, Along(1, jit.target().lanes, None), row, views, scratch)
        self.stretch, self.in_run = stretch, subtotals_in_run(row, self.flight.lanes)
        self.length = row.steps_per_subtotal * self.flight.lanes
        self.nbytes = self.flight.lanes * method.arithmetic.itemsize

    def _ranges(self, each: Pass) -> Iterator[tuple[Int, Int, Int]]:
        turn, first, stop, _ = self.stretch
        end = jit.select(turn == self.method.passes.index(each), jit.ceil_div(stop, self.in_run), 0)
        for run in jit.loop(first // self.in_run, end):
            left, right = ((bound - run * self.in_run) * self.length for bound in (first, stop))
            yield run, jit.maximum(left, 0), jit.minimum(right, self.row.columns)

    def _totals(self, each: Pass) -> Accumulators:
        number, count = self.method.passes.index(each), self.row.runs * self.in_run
        earlier = sum(len(other.reductions) for other in self.method.passes[:number])
        place = self.stretch.subtotals + earlier * self.nbytes * count
        size = len(each.reductions) * self.nbytes
        for run, start, subtotal in self._subtotals(each):
            subtotal.store(place + (run * self.in_run + start // self.length) * size)
        totals = self._accumulators(each)
        for index in jit.loop(jit.select(self.stretch.turn > number, count, 0)):
            totals.add(self._accumulators(each).load(place + index * size))
        return totals

    def _store_row_values(self) -> None:
        with jit.when(self.stretch.turn == len(self.method.passes)):
            super()._store_row_values()
