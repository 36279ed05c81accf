"""The step that runs formulas over a nest of whole rows."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilework import forking, jit
from tilework.cpu import sharing
from tilework.cpu.rows.flights import Across, Along, Flight
from tilework.cpu.rows.method import Method, is_per_row
from tilework.cpu.rows.stretches import Stretch, StretchSweeps, subtotal_bytes, subtotals_in_run
from tilework.cpu.rows.sweeps import Row, Sweeps
from tilework.cpu.tensors import product, runs
from tilework.expr import Expr
from tilework.jit import Int, Pointer, Value, Var, View
from tilework.layout import RUNTIME, DataType, s64
from tilework.runtime.kernels import Kernel
from tilework.runtime.steps import Frame, Step, program

_CYCLES_PER_PASS = 8  # for each slot, to enter a sweep and fold its accumulator
_IN_STEP, _FLIGHTS_APART = 512, 2  # steps of a sweep, and the flights that each thread then has at least
_MOST_ROUNDS = 4  # of whole rows: from so many on, threads idle for a fifth of the time at most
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
    threads: Int
    scratch: Pointer


class _Visit(NamedTuple):
    number: Value  # of the flight, among all in the nest
    views: list[View]
    rows_left: Int  # from its first to the end of the stack


class _Division(NamedTuple):
    is_shared: jit.Truth  # whether threads share rows
    threads: Int
    scratch: Int  # bytes


@dataclass(frozen=True)
class RowKernel:
    formulas: tuple[Expr, ...]
    arithmetic: DataType
    template: RowNest
    flight: type[Flight]
    slots: int
    lanes: int  # fewer than the target's where one such vector holds the whole axis that they lie along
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

    @property
    def variants(self) -> int:
        """Long rows can be shared."""
        is_long = self.flight is Along and self.slots == 1 and not self.template.row.is_short
        return int(is_long and not self.summed)

    def variant(self, index: int) -> Kernel:
        return _SharedRows(self)

    def _division(self, nest: RowNest, lanes: int, available: Int) -> _Division:
        threads = self._threads(nest, lanes, available)
        whole = threads * self._kept_bytes(nest, lanes, threads)
        if not self.variants:
            return _Division(False, threads, whole)
        rows, _ = self._counts(nest, lanes)
        turns = sum(not each.conditions for each in self._method.passes)
        team = sharing.threads_for(self._cycles(nest, lanes) // max(turns, 1), available)
        rounds = jit.ceil_div(rows, jit.maximum(threads, 1))
        is_shared = (team > 1) & (rows * (_MOST_ROUNDS + 1) < team * rounds * _MOST_ROUNDS)
        # The same scratch memory must do for fewer threads, which may share where these do not.
        could_share = (team > 1) & (rows < team * _MOST_ROUNDS)
        shared = jit.select(could_share, rows * self._shared_bytes(nest, lanes), 0)
        return _Division(is_shared, jit.select(is_shared, team, threads), jit.maximum(shared, whole))

    def _shared_bytes(self, nest: RowNest, lanes: int) -> Int:
        """What one row keeps, and then its subtotals."""
        subtotals = nest.row.runs * subtotals_in_run(nest.row, lanes) * subtotal_bytes(self._method, lanes)
        return self._kept_bytes(nest, lanes, 1) + jit.round_up(subtotals, jit.CACHE_LINE)

    def step(self, nest: RowNest, target: jit.Target) -> Step:
        lanes, passes = target.lanes, len(self._method.passes)

        def scratch(available: int) -> dict[str, int]:
            return {"kept": jit.known(self._division(nest, lanes, available).scratch)}

        def explain(available: int) -> str:
            is_shared, threads, _ = self._division(nest, lanes, available)
            return f"passes {passes}, threads {threads}{', which share rows' if is_shared else ''}"

        return Step(program(self, target), nest, jit.known(self._cycles(nest, lanes)), scratch, explain)

    def define(self, symbol: str) -> None:
        lanes = jit.target().lanes

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            nest, frame = jit.fetch(self.template, parameters), Frame(place)
            is_shared, threads, nbytes = self._division(nest, lanes, frame.threads)
            scratch = frame.book(nbytes)
            if self.variants:
                with jit.when(is_shared):
                    jit.return_(jit.call(frame.kernel(0), parameters, place, threads))
            tasks = sharing.tasks_for(self._cycles(nest, lanes), threads)
            job = _Job(nest, tasks, threads, scratch)

            @frame.parallel(tasks, threads, _Job(self.template, RUNTIME, RUNTIME, jit.ADDRESS), job)
            def reduce_share(job: _Job, task: Value, thread: Value) -> None:
                flights, _ = self._counts(job.nest, lanes)
                scratch = job.scratch + thread * self._kept_bytes(job.nest, lanes, job.threads)
                first, stop = sharing.share(flights, self._together, task, job.tasks)
                for visit in self._flights(job.nest, first, stop):
                    self._fly(job.nest.row, visit, scratch)
                if self.template.row.streams:
                    jit.fence()

    def _flights(self, nest: RowNest, first: Int, stop: Int) -> Iterator[_Visit]:
        height, _ = self.flight.extent(self.slots, jit.target().lanes)
        in_stack, number = jit.ceil_div(nest.rows, height), Var(first)
        for (*outer, start), length in runs((*nest.outer, in_stack), first, stop, longest=in_stack):
            stacks = [view.at(*outer, 0, 0, 0).last(3) for view in nest.views]
            for top in jit.loop(start * height, (start + length) * height, height):
                yield _Visit(number.value, [view.at(top, 0, 0) for view in stacks], nest.rows - top)
                number.value += 1

    def _fly(self, row: Row, visit: _Visit, scratch: Pointer) -> None:
        index, views, count = visit
        part, is_first = index // self._together, index % self._together == 0
        if self.summed:
            nbytes = jit.round_up(row.columns * self.arithmetic.itemsize, jit.CACHE_LINE)
            for number in self.summed:
                views[number] = sums = views[number]._replace(base=views[number].base + part * nbytes)
                for column in jit.loop(0, jit.select(is_first, row.columns, 0), jit.target().lanes):
                    zeros = jit.constant(0, self.arithmetic, jit.target().lanes)
                    sums.at(column).store(zeros, row.columns - column)
        flight = self.flight(self.slots, self.lanes, count if self.is_ragged else None)
        Sweeps(self._method, flight, row, views, scratch).trace()


@dataclass(frozen=True)
class _SharedRows:
    """The variant in which each thread takes an even stretch of all the rows end to end, pass by pass."""

    rows: RowKernel

    @property
    def name(self) -> str:
        return f"shared_{self.rows.name}"

    def define(self, symbol: str) -> None:
        kernel, method = self.rows, self.rows._method
        stores_row_values = any(map(is_per_row, kernel.template.views[: len(kernel.formulas)]))

        @jit.function(symbol, Pointer, Pointer, s64)
        def entry(parameters: Pointer, place: Pointer, team: Value) -> None:
            nest, frame = jit.fetch(kernel.template, parameters), Frame(place)
            template: tuple[_Job, Int] = _Job(kernel.template, RUNTIME, RUNTIME, jit.ADDRESS), RUNTIME
            for turn in jit.loop(len(method.passes) + stores_row_values):
                threads = jit.select(turn < len(method.passes), team, 1)
                job = _Job(nest, threads, threads, frame.scratch), turn
                frame.parallel(threads, threads, template, job)(self._take_turn)

    def _take_turn(self, shared: tuple[_Job, Int], task: Value, thread: Value) -> None:
        ((nest, tasks, _, scratch), turn), kernel, lanes = shared, self.rows, jit.target().lanes
        in_row = nest.row.runs * subtotals_in_run(nest.row, lanes)
        first, stop = sharing.share(kernel._counts(nest, lanes)[0] * in_row, 1, task, tasks)
        for index, views, _ in kernel._flights(nest, first // in_row, jit.ceil_div(stop, in_row)):
            kept = scratch + index * kernel._shared_bytes(nest, lanes)
            bounds = jit.maximum(first - index * in_row, 0), jit.minimum(stop - index * in_row, in_row)
            stretch = Stretch(turn, *bounds, kept + kernel._kept_bytes(nest, lanes, 1))
            StretchSweeps(kernel._method, nest.row, views, kept, stretch).trace()
        if nest.row.streams:
            jit.fence()
