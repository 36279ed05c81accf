"""From a piece of work to the kernel that suits its layout, and that kernel's step."""

from __future__ import annotations

import math

from tilework import expr, jit
from tilework.cpu import sharing
from tilework.cpu.blocks import ROWS_AHEAD
from tilework.cpu.rows.flights import Across, Along
from tilework.cpu.rows.kernel import RowKernel, RowNest
from tilework.cpu.rows.passes import as_sums
from tilework.cpu.rows.sweeps import Row
from tilework.cpu.rows.work import Work
from tilework.jit import View
from tilework.layout import RUNTIME, Axis
from tilework.layout.sizes import example, is_symbolic, same
from tilework.runtime.steps import Step

_CHAINS = 4  # accumulators in all: as many as a multiply-add takes cycles
_HALF = 8  # lanes, of the widest vectors
_SHORT_ROW = 32  # steps: few enough to add up without subtotals
_SHORT_RUN = 12  # steps: one chain does for these, as the core overlaps it with the next run's
_PAGES_RUN = 2048  # elements: a page or two
_HUGE = 1 << 22  # elements: they come from memory, where one aligned stream does best
_SHARERS = 4  # of the last cache: operands that outgrow one share often come from memory
_FIRST_LEVEL = 48 << 10  # bytes of cache

# (steps, rows). Rows in flight share the cost of folding their lanes and hide the latency of a root or
# a division. That matters less the longer they are, and they must stay in the first-level cache.
_ROWS_IN_FLIGHT = ((6, 8), (12, 4), (128, 2))
_ROWS_MAPPED = ((6, 4),)  # with nothing to fold, one stream of addresses is best unless the loop would show


def registers(work: Work, target: jit.Target) -> tuple[int, int]:
    """The slots of a flight and the chains of each: enough to cover the latency of an addition."""
    rows, steps = work.kept[-1].size if work.kept else 1, work.steps_per_row(target.lanes)
    in_run = work.steps_per_run(target.lanes)
    chains = 1 if len(work.reduced) > 1 and in_run <= _SHORT_RUN else _CHAINS
    if work.flight is Across:
        slots = next((n for n in range(_CHAINS, 1, -1) if rows > (n - 1) * target.lanes), 1)
        # With several arrays a step outlasts an addition, and more chains would only take more addresses.
        arrays = sum(not same(stride, 0) for axis in work.reduced[-1:] for stride in axis.strides)
        return slots, max(min(chains // slots, 2 if arrays > 1 else _CHAINS), 1)
    table = _ROWS_IN_FLIGHT if work.reduces else _ROWS_MAPPED
    wanted = next((slots for longest, slots in table if steps <= longest), 1)
    slots = min(wanted, target.registers // 4, target.lanes)
    while slots > rows:
        slots //= 2
    if slots > 1 and steps > _SHORT_ROW:
        is_huge = math.prod(axis.size for axis in (*work.kept, *work.reduced)) > _HUGE
        slots = 1 if is_huge or not _fits_beside_the_next(work, slots, target.lanes) else slots
    return slots, 1 if steps < _CHAINS else max(chains // slots, 1)


def is_one_flight_wide(work: Work, lanes: int) -> bool:
    """Whether a flight across the rows takes all that lies between one step and the next."""
    size = work.in_lanes.size
    if work.flight is Along or len(work.reduced) != 1 or is_symbolic(size) or size > _CHAINS * lanes:
        return False
    return work.pitch(work.reduced[0]) <= max(size, lanes) * work.pitch(work.in_lanes)


def _fits_beside_the_next(work: Work, slots: int, lanes: int) -> bool:
    """Whether the first-level cache holds a flight, and the inputs of the next."""
    steps, per_step = work.steps_per_row(lanes), 0
    for index, place in enumerate(work.places):
        if any(axis.strides[index] for axis in work.reduced):
            is_shared = not (work.kept and work.kept[-1].strides[index])
            rows = 1 if is_shared else slots if index in work.results else 2 * slots
            per_step += rows * lanes * place.dtype.itemsize
    return steps * per_step <= _FIRST_LEVEL


def _row(work: Work, slots: int, chains: int, lanes: int) -> Row:
    """How to walk the rows, and how to keep memory busy meanwhile."""
    *runs, columns = [axis.size for axis in work.reduced] or [1]
    is_short = not runs and work.steps_per_row(lanes) <= _SHORT_ROW
    padded, length = work.padded_width(lanes), example(work.in_lanes.size)
    axes = [
        a._replace(size=padded) if padded and a is work.in_lanes else a for a in (*work.kept, *work.reduced)
    ]
    dtypes = [place.dtype for place in work.places]
    is_large = sharing.outgrows_the_cache(axes, dtypes)
    may_miss = work.flight is Along and sharing.outgrows_the_cache(axes, dtypes, _SHARERS)
    # Streaming pays only if nearly all vectors are aligned, as they are made to be in a single long row.
    is_aligned = (padded or length) % lanes == 0 or (work.flight is Along and slots == 1 and not is_short)
    # The hardware does not prefetch for masked moves, and short odd rows have many.
    in_runs = example(math.prod(runs)) >= ROWS_AHEAD  # with fewer, looking ahead would pass the row's end
    is_narrow = length < _CHAINS * lanes if work.flight is Across or in_runs else is_short and is_large
    # A run of a page or two ends before it has caught up.
    looks_ahead = (is_narrow and length % lanes != 0) or (in_runs and may_miss and length < _PAGES_RUN)
    is_brief = not work.reduces and slots > 1 and work.flight is Along  # then prefetching gains nothing
    prefetches = not (is_brief or looks_ahead) and _fits_beside_the_next(work, slots, lanes)
    # One flight passes before memory answers, and results are waited for as long as inputs.
    distance = prefetches * ((3 if is_short else 2) if may_miss else 1)
    streams = is_large and is_aligned
    return Row(math.prod(runs), columns, chains, is_short, distance, looks_ahead, streams, padded)


def _lanes_in_use(work: Work, lanes: int) -> int:
    """Half a vector takes fewer shuffles, straddles fewer cache lines, and fits one register in f64."""
    size = work.in_lanes.size
    if is_symbolic(size) or (work.flight is Along and len(work.reduced) != 1):
        return lanes
    return _HALF if max(size, work.padded_width(lanes)) <= _HALF < lanes else lanes


def step_for(work: Work, target: jit.Target, summed: tuple[int, ...] = ()) -> Step:
    """The step for tidied work with at most two reduced axes. `summed` is as `RowKernel` has it."""
    unit = Axis(1, (0,) * len(work.places))
    *outer, stack = work.kept or [unit]
    runs, columns = [unit, unit, *work.reduced][-2:]
    axes, (slots, chains) = [*outer, stack, runs, columns], registers(work, target)
    views = tuple(
        View(address, dtype, tuple(axis.strides[index] for axis in axes))
        for index, (address, dtype, _) in enumerate(work.places)
    )
    row = _row(work, slots, chains, target.lanes)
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
    lanes = _lanes_in_use(work, target.lanes)
    is_ragged = slots > 1 if work.flight is Along else not same(stack.size % (slots * lanes), 0)
    kernel = RowKernel(formulas, work.arithmetic, template, work.flight, slots, lanes, is_ragged, summed)
    return kernel.step(nest, target)
