"""From formulas over a box of elements to the kernel that suits its layout, and that kernel's step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilework import expr, jit
from tilework.cpu import sharing
from tilework.cpu.rows.flights import Across, Along, Flight
from tilework.cpu.rows.kernel import RowKernel, RowNest
from tilework.cpu.rows.passes import as_sums, nodes
from tilework.cpu.rows.sweeps import Row
from tilework.expr import Expr, rewrite
from tilework.jit import View
from tilework.jit.views import SPACINGS
from tilework.layout import RUNTIME, Axis, DataType, merge_axes
from tilework.layout.sizes import example, same
from tilework.runtime.steps import Address, Step

_CHAINS = 4  # accumulators in all: as many as a multiply-add takes cycles
_SHORT_ROW = 32  # steps: few enough to add up without subtotals
_FIRST_LEVEL = 48 << 10  # bytes of cache

# (steps, rows). Rows in flight share the cost of folding their lanes and hide the latency of a root or
# a division. That matters less the longer they are, and they must stay in the first-level cache.
_ROWS_IN_FLIGHT = ((6, 8), (12, 4), (128, 2))
_ROWS_MAPPED = ((6, 4),)  # with nothing to fold, one stream of addresses is best unless the loop would show


class Place(NamedTuple):
    """Where an operand starts."""

    address: Address
    dtype: DataType


class Work(NamedTuple):
    """Formulas over a box. Each axis has a stride in bytes for each place, and operand i is place i."""

    kept: Sequence[Axis]
    reduced: Sequence[Axis]
    places: Sequence[Place]
    results: dict[int, Expr]  # by the place that each is stored in
    arithmetic: DataType

    def tidied(self) -> Work:
        """With the outputs first, no unused place, and the fewest axes, in the order of the main operand."""
        read = [int(node.value) for node in nodes(self.results.values()) if node.op == "operand"]
        used = [*self.results, *read]
        renamed = {expr.operand(old): expr.operand(len(self.results) + new) for new, old in enumerate(read)}
        results = {index: rewrite(formula, renamed) for index, formula in enumerate(self.results.values())}
        kept, reduced = (
            [Axis(size, tuple(strides[place] for place in used)) for size, strides in axes]
            for axes in (self.kept, self.reduced)
        )
        work = Work(kept, reduced, [self.places[place] for place in used], results, self.arithmetic)
        return work._replace(kept=work._ordered(kept), reduced=work._ordered(reduced))

    def _ordered(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return merge_axes(sorted(axes, key=self.pitch, reverse=True))

    @property
    def main(self) -> int:
        """The place that decides the order of the loops: the first of the largest, inputs before outputs."""
        axes, order = (
            [*self.kept, *self.reduced],
            sorted(range(len(self.places)), key=self.results.__contains__),
        )
        return max(order, key=lambda place: math.prod(axis.size for axis in axes if axis.strides[place]))

    def pitch(self, axis: Axis) -> float:
        """How far apart the main operand's elements are along an axis."""
        return abs(axis.strides[self.main]) or math.inf

    @property
    def flight(self) -> type[Flight]:
        """The lanes go along whichever axis is nearest to contiguous, unless rows would hardly fill any."""
        kept, reduced = (min(map(self.pitch, axes), default=math.inf) for axes in (self.kept, self.reduced))
        is_packed = any(same(kept, n * self.places[self.main].dtype.itemsize) for n in SPACINGS)
        return Across if kept < reduced or is_packed else Along

    @property
    def reduces(self) -> bool:
        return any(node.op in expr.REDUCTIONS for node in nodes(self.results.values()))

    def steps_per_row(self, lanes: int) -> int:
        _, width = self.flight.extent(1, lanes)
        *runs, columns = [axis.size for axis in self.reduced] or [1]
        return math.prod(runs) * -(-columns // width)


def registers(work: Work, target: jit.Target) -> tuple[int, int]:
    """The slots of a flight and the chains of each: enough to cover the latency of an addition."""
    rows, steps = work.kept[-1].size if work.kept else 1, work.steps_per_row(target.lanes)
    if work.flight is Across:
        slots = next((n for n in range(_CHAINS, 1, -1) if rows > (n - 1) * target.lanes), 1)
        return slots, max(_CHAINS // slots, 1)
    table = _ROWS_IN_FLIGHT if work.reduces else _ROWS_MAPPED
    wanted = next((slots for longest, slots in table if steps <= longest), 1)
    slots = min(wanted, target.registers // 4, target.lanes)
    while slots > rows:
        slots //= 2
    if steps > _SHORT_ROW and not _fits_beside_the_next(work, slots, target.lanes):
        slots = 1
    return slots, 1 if steps < _CHAINS else max(_CHAINS // slots, 1)


def _fits_beside_the_next(work: Work, slots: int, lanes: int) -> bool:
    """Whether the first-level cache holds a flight, and the inputs of the next."""
    steps, per_step = work.steps_per_row(lanes), 0
    for index, place in enumerate(work.places):
        if any(axis.strides[index] for axis in work.reduced):
            is_shared = not (work.kept and work.kept[-1].strides[index])
            per_step += (
                lanes
                * place.dtype.itemsize
                * (1 if is_shared else slots if index in work.results else 2 * slots)
            )
    return steps * per_step <= _FIRST_LEVEL


def _is_mostly_masked(work: Work, in_lanes: Axis, lanes: int) -> bool:
    """Whether the axis that the lanes lie along is so short, and so odd, that most moves are masked."""
    length = example(in_lanes.size)
    if work.flight is Across:
        return length % lanes != 0 and length < _CHAINS * lanes
    return length % lanes != 0 and length < 2 * lanes and not work.reduces


def step_for(work: Work, target: jit.Target, summed: tuple[int, ...] = ()) -> Step:
    """The step for tidied work with at most two reduced axes. `summed` is as `RowKernel` has it."""
    unit = Axis(1, (0,) * len(work.places))
    *outer, stack = work.kept or [unit]
    runs, columns = [unit, unit, *work.reduced][-2:]
    axes, (slots, chains) = [*outer, stack, runs, columns], registers(work, target)
    views = tuple(
        View(address, dtype, tuple(axis.strides[index] for axis in axes))
        for index, (address, dtype) in enumerate(work.places)
    )
    steps = work.steps_per_row(target.lanes)
    is_short = runs is unit and steps <= _SHORT_ROW
    is_brief = not work.reduces and slots > 1 and work.flight is Along  # then prefetching gains nothing
    prefetches = not is_brief and _fits_beside_the_next(work, slots, target.lanes)
    is_masked = _is_mostly_masked(work, stack if work.flight is Across else columns, target.lanes)
    streams = sharing.outgrows_the_cache(axes, [place.dtype for place in work.places])

    row = Row(runs.size, columns.size, chains, is_short, prefetches and not is_masked, is_masked, streams)
    nest = RowNest(tuple(axis.size for axis in outer), stack.size, row, views)

    def classify(view: View) -> View:
        """Only the strides that change the instructions are compiled in."""
        size = view.dtype.itemsize
        known = [stride if same(stride, 0) or same(stride, size) else RUNTIME for stride in view.strides[-3:]]
        in_lanes = -1 if work.flight is Along else -3
        if View(view.base, view.dtype, (view.strides[in_lanes],)).spacing:
            known[in_lanes] = view.strides[in_lanes]
        return View(jit.ADDRESS, view.dtype, (*[RUNTIME] * len(outer), *known))

    row = row._replace(runs=1 if runs is unit else RUNTIME, columns=RUNTIME)
    template = RowNest((RUNTIME,) * len(outer), RUNTIME, row, tuple(map(classify, views)))
    inputs = [expr.operand(index - len(work.results)) for index in range(len(views))]
    formulas = tuple(as_sums(expr.substitute(formula, inputs)) for formula in work.results.values())
    is_ragged = slots > 1 if work.flight is Along else not same(stack.size % (slots * target.lanes), 0)
    kernel = RowKernel(formulas, work.arithmetic, template, work.flight, slots, is_ragged, summed)
    return kernel.step(nest, target)
