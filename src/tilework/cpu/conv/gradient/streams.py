"""Fetching the next block's pixels while this block's tiles multiply, one line in each step."""

from __future__ import annotations

from typing import NamedTuple

from tilework import jit
from tilework.cpu.conv.lookahead import Lookahead
from tilework.jit import ADDRESS, CACHE_LINE, Int, Pointer, select
from tilework.layout import RUNTIME


class Stream(NamedTuple):
    """So many pixels, `pitch` bytes apart, and so many lines of each."""

    place: Pointer
    pixels: Int
    pitch: Int
    lines: Int

    def share(self, tile: Int, tiles: Int, steps: Int) -> Lookahead:
        """Pixels that are mostly wanted are one run of bytes. Otherwise a tile takes one line of each."""
        is_run = 2 * self.lines * CACHE_LINE > self.pitch
        run = Lookahead.spread(self.place, self.pixels * self.pitch, tiles * steps, 1).after(tile * steps, 1)
        turn = tile * jit.minimum(self.lines * jit.ceil_div(self.pixels, steps), tiles) // tiles
        place = self.place + turn % self.lines * CACHE_LINE + turn // self.lines * steps * self.pitch
        return run.if_else(is_run, Lookahead(place, select(self.pixels > 0, self.pitch, 0)))


ANY_STREAM = Stream(ADDRESS, RUNTIME, RUNTIME, RUNTIME)
