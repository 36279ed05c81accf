"""How the rows of a product, be they pixels or Winograd's patches, are cut into blocks and tiles.

Tiles have two neighbouring heights, so that none is too low to keep the multipliers busy.
"""

from __future__ import annotations

from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.jit import Int, ceil_div, minimum, select
from tilework.layout import RUNTIME


class RowBlock(NamedTuple):
    """Its tall tiles come first."""

    top: Int
    rows: Int
    tiles: Int
    tall_rows: Int


class Rows(NamedTuple):
    count: Int  # type: ignore[assignment]
    blocks: Int
    tiles: Int
    height: Int  # of the tall tiles

    @classmethod
    def cut(cls, count: Int, tallest: int, per_block: Int, threads: Int) -> Rows:
        """Blocks of about `per_block` rows. If there are several, the threads get equal shares."""
        tiles, blocks = ceil_div(count, tallest), jit.maximum((count + per_block // 2) // per_block, 1)
        evens_out = (blocks > 1) & (2 * blocks > threads)
        tiles = minimum(select(evens_out, jit.round_up(tiles, threads), tiles), count)
        blocks = minimum(select(evens_out, jit.round_up(blocks, threads), blocks), tiles)
        return cls(count, blocks, tiles, ceil_div(count, tiles))

    @property
    def low_tiles(self) -> Int:
        return self.tiles * self.height - self.count

    @property
    def most_rows(self) -> Int:
        return sharing.largest_share(self.tiles, 1, self.blocks) * self.height

    def block(self, number: Int) -> RowBlock:
        first, stop = sharing.share(self.tiles, 1, number, self.blocks)
        low_before, low_by_end = (tile * self.low_tiles // self.tiles for tile in (first, stop))
        tiles, low = stop - first, low_by_end - low_before
        rows = tiles * self.height - low
        return RowBlock(first * self.height - low_before, rows, tiles, (tiles - low) * self.height)


def most_per_block(count: Int, panels: Int, threads: Int) -> Int:
    """Threads that cannot share the panels evenly share the rows too, even if blocks get short."""
    is_uneven = (panels % threads != 0) & (panels < 4 * threads)
    return select(is_uneven, ceil_div(count, jit.maximum(threads // panels, 2)), count)


def odd_lines(nbytes: Int) -> Int:
    """So that rows this far apart fall into different sets of the cache."""
    return ceil_div(nbytes, 2 * jit.CACHE_LINE) * 2 * jit.CACHE_LINE + jit.CACHE_LINE


ANY_ROWS = Rows(RUNTIME, RUNTIME, RUNTIME, RUNTIME)
