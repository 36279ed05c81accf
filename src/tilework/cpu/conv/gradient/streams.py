"""Fetching the next block's pixels while this block's tiles multiply, one line in each step."""

from __future__ import annotations

from typing import NamedTuple

from tilework.cpu.conv.lookahead import Lookahead, Prefetcher
from tilework.jit import ADDRESS, CACHE_LINE, Int, Pointer, Var, select
from tilework.layout import RUNTIME


class Stream(NamedTuple):
    """So many pixels, `pitch` bytes apart, and so many lines of each."""

    place: Pointer
    pixels: Int
    pitch: Int
    lines: Int


ANY_STREAM = Stream(ADDRESS, RUNTIME, RUNTIME, RUNTIME)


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
