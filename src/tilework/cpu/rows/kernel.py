"""The step that runs formulas over a nest of whole rows. A row belongs to one thread, so its bits
cannot depend on their number.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from tilework import forking, jit
from tilework.cpu import sharing
from tilework.cpu.rows.flights import Across, Flight
from tilework.cpu.rows.method import Method, is_per_row
from tilework.cpu.rows.sweeps import Row, Sweeps
from tilework.cpu.tensors import product
from tilework.expr import Expr
from tilework.jit import Int, Pointer, Value, View
from tilework.layout import RUNTIME, DataType
from tilework.runtime.steps import Frame, PlainKernel, Step, program

_CYCLES_PER_PASS = 8  # for each slot, to enter a sweep and fold its accumulator
_IN_STEP, _FLIGHTS_APART = 512, 2  # steps of a sweep, and the flights that each thread then has at least
ROWS_IN_A_SUM = 32  # their partial sums then add a few percent to the traffic

_method_for = functools.lru_cache(512)(Method)  # each new shape asks again


class RowNest(NamedTuple):
    """A stack of rows, each a few runs of columns. The views have these axes in turn; outputs come first."""

    outer: tuple[Int, ...]
    rows: Int
    row: Row
    views: tuple[View, ...]


class _Job(NamedTuple):
    nest: RowNest
    tasks: Int
    scratch: Pointer
    scratch_stride: Int


@dataclass(frozen=True)
class RowKernel(PlainKernel):
    formulas: tuple[Expr, ...]
    arithmetic: DataType
    template: RowNest
    flight: type[Flight]
    slots: int
    is_ragged: bool  # whether a flight may be short of rows
    summed: tuple[int, ...] = ()  # the outputs that have a row of sums for each `ROWS_IN_A_SUM` rows

    @property
    def name(self) -> str:
        types = (self.template.views[index].dtype.name for index in (-1, 0))
        return "_".join(
            ["rows", self.flight.__name__.lower(), *types, f"{self.slots}x{self.template.row.chains}"]
        )

    @forking.cached_property
    def _method(self) -> Method:
        views, is_short = self.template.views, self.template.row.is_short
        return _method_for(self.formulas, self.arithmetic, views, is_short, self.summed)

    @property
    def _together(self) -> int:
        """The flights that must stay with one thread."""
        return ROWS_IN_A_SUM // self.slots if self.summed else 1

    def _counts(self, nest: RowNest, lanes: int) -> tuple[Int, Int]:
        """The flights in the nest, and the steps in a sweep."""
        height, width = self.flight.extent(self.slots, lanes)
        flights = product((*nest.outer, jit.ceil_div(nest.rows, height)))
        return flights, nest.row.runs * jit.ceil_div(nest.row.columns, width)

    def _cycles(self, nest: RowNest, lanes: int) -> Int:
        flights, steps = self._counts(nest, lanes)
        moved = [view.dtype for view in self.template.views if not is_per_row(view)]
        per_step = sharing.cycles_per_vector(moved, self._method.instructions, lanes)
        return flights * self.slots * (steps * per_step + _CYCLES_PER_PASS * len(self._method.passes))

    def _threads(self, nest: RowNest, lanes: int, available: Int) -> Int:
        flights, steps = self._counts(nest, lanes)
        most = jit.ceil_div(flights, self._together)
        if self.flight is Across and not is_per_row(self.template.views[0]):
            # Neighbouring flights write to the same lines, and short ones do so at the same moment.
            stacks = product(nest.outer)
            most = jit.select(steps <= _IN_STEP, jit.maximum(most // _FLIGHTS_APART, stacks), most)
        return jit.minimum(sharing.threads_for(self._cycles(nest, lanes), available), most)

    def _kept_bytes(self, nest: RowNest, lanes: int, threads: Int) -> Int:
        """The room that one thread has for what it keeps from one pass for another."""
        _, steps = self._counts(nest, lanes)
        per_step = len(self._method.kept_in_scratch) * self.slots * lanes * self.arithmetic.itemsize
        return sharing.apart(jit.round_up(steps * per_step, jit.CACHE_LINE), threads) if per_step else 0

    def step(self, nest: RowNest, target: jit.Target) -> Step:
        lanes, passes = target.lanes, len(self._method.passes)

        def scratch(available: int) -> dict[str, int]:
            threads = self._threads(nest, lanes, available)
            return {"kept": jit.known(threads * self._kept_bytes(nest, lanes, threads))}

        def explain(available: int) -> str:
            return f"passes {passes}, threads {self._threads(nest, lanes, available)}"

        return Step(program(self, target), nest, jit.known(self._cycles(nest, lanes)), scratch, explain)

    def define(self, symbol: str) -> None:
        lanes = jit.target().lanes

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            nest, frame = jit.fetch(self.template, parameters), Frame(place)
            threads = self._threads(nest, lanes, frame.threads)
            tasks = sharing.tasks_for(self._cycles(nest, lanes), threads)
            kept = self._kept_bytes(nest, lanes, threads)
            job = _Job(nest, tasks, frame.book(threads * kept), kept)

            @frame.parallel(tasks, threads, _Job(self.template, RUNTIME, jit.ADDRESS, RUNTIME), job)
            def reduce_share(job: _Job, task: Value, thread: Value) -> None:
                flights, _ = self._counts(job.nest, lanes)
                scratch = job.scratch + thread * job.scratch_stride
                for index in jit.loop(*sharing.share(flights, self._together, task, job.tasks)):
                    self._fly(job.nest, index, scratch)
                if self.template.row.streams:
                    jit.fence()

    def _fly(self, nest: RowNest, index: Int, scratch: Pointer) -> None:
        height, _ = self.flight.extent(self.slots, jit.target().lanes)
        position, part, is_first = list[Int](), index // self._together, index % self._together == 0
        for size in reversed((*nest.outer, jit.ceil_div(nest.rows, height))[1:]):
            position.insert(0, index % size)
            index //= size
        *outer, flight = index, *position
        views = [view.at(*outer, flight * height, 0, 0).last(3) for view in nest.views]
        if self.summed:
            nbytes = jit.round_up(nest.row.columns * self.arithmetic.itemsize, jit.CACHE_LINE)
            for number in self.summed:
                views[number] = sums = views[number]._replace(base=views[number].base + part * nbytes)
                for column in jit.loop(0, jit.select(is_first, nest.row.columns, 0), jit.target().lanes):
                    zeros = jit.constant(0, self.arithmetic, jit.target().lanes)
                    sums.at(column).store(zeros, nest.row.columns - column)
        count = nest.rows - flight * height if self.is_ragged else None
        Sweeps(self._method, self.flight(self.slots, count), nest.row, views, scratch).trace()
