"""Which rows are too long, too few or too scattered for one kernel, and how long their parts should be."""

import math

from tilework import jit
from tilework.cpu.rows.flights import Across, Along
from tilework.cpu.rows.nests import registers
from tilework.cpu.rows.work import Work
from tilework.layout.sizes import common_factor, example, is_symbolic, same

# These fix the order of summation, so they are constants and not the sizes of this machine's caches.
_CACHE = 1 << 20  # bytes: a second-level cache, which later passes should find their rows in
_FEW_FLIGHTS = 4  # fewer cannot keep even two threads evenly busy, unless they can share rows
_PART = 1 << 16  # bytes in flight: its partial results are then too few to matter
_STREAMS = 32  # far-apart lines that prefetchers can follow at once
_PAGE = 4 << 10
_MOST_RUNS = 256  # their subtotals are added one after the other
_RUNS_IN_A_PART = 128  # where rows are interleaved: with fewer, merging shows in the time
_GATHERED_STEPS = 4  # in a part at least, to repay folding its lanes
_INTERLEAVED_RUN = 16  # vectors: a shorter run ends before prefetchers have caught up with it


def reach(work: Work, target: jit.Target) -> dict[int, int] | None:
    """If the rows should be split, how far a part reaches along one or two of the reduced axes."""
    sizes, last = [axis.size for axis in work.reduced], len(work.reduced) - 1
    if not sizes or 0 in sizes:
        return None
    if _is_interleaved(work, target.lanes):
        return {last - 1: _RUNS_IN_A_PART}
    if length := _shared_stretch(work, target.lanes):
        return {last: length}
    if _is_scattered(work):
        return {last: _STREAMS * min(_PAGE // min(abs(work.reduced[-1].strides[work.main]), _PAGE), 4)}
    slots = 1 if work.flight is Along else registers(work, target)[0]
    height, width = work.flight.extent(slots, target.lanes)
    is_few = work.flight is Across and math.prod(a.size for a in work.kept) <= (_FEW_FLIGHTS - 1) * height
    step_bytes = height * width * work.arithmetic.itemsize
    fits = work.steps_per_row(target.lanes) * step_bytes <= _CACHE // (4 if is_few else 1)
    if fits and len(sizes) <= 2 and math.prod(sizes[:-1]) <= _MOST_RUNS:
        return None
    columns = _PART // step_bytes * width
    if last == 0 or 2 * sizes[last] > columns:
        return {last: columns}
    return {last - 1: min(columns // example(sizes[last]), _MOST_RUNS), last: sizes[last]}


def _is_interleaved(work: Work, lanes: int) -> bool:
    """Whether rows take turns in many short runs, as the groups of a channels-last image do.

    Each column of such a run is better off as a row of its own, with the lanes across them all.
    """
    if work.flight is not Along or len(work.reduced) < 2 or not work.kept:
        return False
    *_, runs, columns = work.reduced
    adjacent = work.pitch(work.kept[-1]) == work.pitch(columns) * columns.size
    return adjacent and columns.size < _INTERLEAVED_RUN * lanes and runs.size >= _STREAMS // 2


def _shared_stretch(work: Work, lanes: int) -> int:
    """If long rows are gathered from the same lines: the columns whose lines a first-level cache holds."""
    columns = work.reduced[-1]
    pitch = abs(columns.strides[work.main])
    if work.flight is Across or all(work.pitch(axis) >= pitch for axis in (*work.kept, *work.reduced)):
        return 0
    length = max(_PART // 2 // example(pitch) // lanes, _GATHERED_STEPS) * lanes
    return length if columns.size > 4 * length else 0


def _is_scattered(work: Work) -> bool:
    """Whether a flight's steps lie so far apart that they crowd a few cache sets, or span many pages."""
    steps, pitch = work.reduced[-1].size, abs(work.reduced[-1].strides[work.main])
    if work.flight is Along or steps <= 2 * _STREAMS or pitch * _STREAMS * 2 < _PART:
        return False
    arrays = sum(not same(stride, 0) for stride in work.reduced[-1].strides)
    return steps * arrays * common_factor(pitch, _CACHE) > _CACHE or steps * pitch > 8 * _CACHE


def even_length(size: int, most: int) -> int:
    """A length near `most` that divides `size`, if there is one: a shorter last part takes its own step."""
    lengths = () if is_symbolic(size) else range(most, most // 2, -1)
    return next((length for length in lengths if size % length == 0), min(most, size))
