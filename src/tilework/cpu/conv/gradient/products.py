"""Tiles of outer products: their size, their operands, and where their sums go."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.contraction import Term, Totals
from tilework.cpu.conv.gradient.block import Size
from tilework.cpu.conv.lookahead import Prefetcher
from tilework.jit import Dot, Int, Value, Var, View, ceil_div, when
from tilework.layout import f32

_BUSY = 12  # dot steps under way at once


def tile_for(target: jit.Target, size: Size) -> Size:
    """The one tile that covers a matrix in the least time, counting what it computes twice at the edges."""

    def cost(tile: tuple[int, int]) -> int:
        height, width = tile
        step = 8 * max(height * width, height + width + 3, _BUSY) + 2 * width + height + 4
        return jit.known(ceil_div(size.rows, height) * ceil_div(size.columns, width * target.lanes)) * step

    widths = range(1, target.registers // 4)
    tiles = [(h, w) for w in widths for h in range(1, contraction.tile_height(target, w) + 1)]
    height, width = min(tiles, key=cost)
    return Size(height, width * target.lanes)


def padded_vectors(tile: Size, size: Size, lanes: int) -> Int:
    return (
        jit.round_up(size.rows, tile.rows)
        * ceil_div(size.columns, tile.columns)
        * ceil_div(tile.columns, lanes)
    )


def multiply(
    dot: Dot, tile: Size, left: View, right: View, steps: Int, prefetchers: Sequence[Prefetcher]
) -> Totals:
    """The sum of so many steps' outer products. Operands are words, by step and by row or column."""
    lanes, columns = jit.target().lanes, jit.known(tile.columns)

    def a(k: Int, row: int, count: Int | None) -> Value:
        return jit.splat(left.at(k, 0).at(row).load(), lanes).bitcast(dot.a)

    def b(k: Int, vector: int, count: Int | None) -> Value:
        return right.at(k, 0).at(vector * lanes).load(lanes, columns - vector * lanes).bitcast(dot.b)

    load: contraction.Loader = b
    for prefetcher in prefetchers:
        load = prefetcher.attached(load)
    zeros = contraction.zeros(dot, jit.known(tile.rows), -(-columns // lanes))
    return contraction.contract(dot, zeros, [Term(a, load, 0, steps, 1)])


def widened(pixel: View, channels: int, run: int = 0) -> list[Value]:
    """So many channels in f32, `run` of them to a vector if those are not to be full."""
    lanes = jit.target().lanes
    starts = range(0, channels, run or lanes)
    return [jit.convert(pixel.at(at).load(lanes, min(channels - at, starts.step)), f32) for at in starts]


def add_products(totals: Sequence[Var[Value]], left: Sequence[Value], right: Sequence[Value]) -> None:
    for total, a, b in zip(totals, left, right, strict=True):
        total.value = jit.multiply_add(a, b, total.value)


class Outlet(NamedTuple):
    """Where a tile's sums go. Each block's are taken by themselves, which is more accurate."""

    totals: View  # by row and column
    results: Sequence[View]  # one for each row
    columns: int
    adds: Int
    finishes: Int

    def prefetch(self) -> None:
        """The lines of the result arrive while the tile multiplies."""
        with when(self.finishes != 0):
            for row in self.results:
                for offset in range(0, self.columns * row.dtype.itemsize, jit.CACHE_LINE):
                    (row.base + offset).prefetch(write=True)

    def take(self, sums: Totals) -> None:
        lanes = jit.target().lanes
        cells = [(i, j * lanes, Var(value)) for i, row in enumerate(sums) for j, value in enumerate(row)]
        with when(self.adds != 0):
            for i, column, total in cells:
                total.value += self.totals.at(i, column).load(lanes)
        with when(self.finishes != 0):
            for i, column, total in cells:
                place = self.results[i].at(column)
                place.store(jit.convert(total.value, place.dtype), self.columns - column)
        with jit.otherwise():
            for i, column, total in cells:
                self.totals.at(i, column).store(total.value)
