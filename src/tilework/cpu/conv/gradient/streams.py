"""Fetching the next block's pixels while this block's tiles multiply, one line in each step."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilework import jit
from tilework.cpu.conv.lookahead import Lookahead, Prefetcher
from tilework.cpu.conv.problem import Problem
from tilework.jit import ADDRESS, CACHE_LINE, Int, Pointer, Var, select
from tilework.layout import RUNTIME
from tilework.layout.sizes import example


class Stream(NamedTuple):
    """So many pixels, `pitch` bytes apart, and so many lines of each."""

    place: Pointer
    pixels: Int
    pitch: Int
    lines: Int


ANY_STREAM = Stream(ADDRESS, RUNTIME, RUNTIME, RUNTIME)


def footprint(p: Problem) -> int:
    """The bytes of both images."""
    src = p.batch * math.prod(axis.inputs for axis in p.axes) * p.inputs * p.src.dtype.itemsize
    return example(jit.known(p.groups * (src + p.pixels * p.outputs * p.results[0].dtype.itemsize)))


def is_worthwhile(p: Problem) -> bool:
    """Requests cost a tile some speed, which images that stay in the cache do not repay."""
    return footprint(p) > 4 * jit.cache_sizes().l2


class Walker:
    """Shares a stream out to tiles of so many steps.

    Pixels that are mostly wanted are one run of bytes. Otherwise a tile takes the same line of many pixels.
    """

    def __init__(self, stream: Stream, tiles: Int, steps: Int) -> None:
        place, pixels, pitch, lines = stream
        is_run, run = (
            2 * lines * CACHE_LINE > pitch,
            Lookahead.spread(place, pixels * pitch, tiles * steps, 1),
        )
        self._place, self._steps, self._end = place, steps, pixels * pitch
        self._pace, self._offset, self._line = select(is_run, run.pace, pitch), Var(0), Var(0)
        self._last_line = select(is_run, 0, (lines - 1) * CACHE_LINE)

    def next_tile(self) -> Prefetcher:
        offset, line = self._offset.value, self._line.value
        moves_on = (offset >= self._end) & (line < self._last_line)
        offset, self._line.value = select(moves_on, 0, offset), line + select(moves_on, CACHE_LINE, 0)
        pace = select(offset < self._end, self._pace, 0)
        self._offset.value = offset + pace * self._steps
        return Prefetcher(Lookahead(self._place + offset + self._line.value, pace), 1)
