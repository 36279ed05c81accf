"""The stage that multiplies a block's operands, at every point, into its totals."""

from __future__ import annotations

from dataclasses import dataclass

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.contraction import Term
from tilework.cpu.conv.finish import add_to
from tilework.cpu.conv.gradient.block import Block, Size, Stage
from tilework.cpu.conv.gradient.streams import Walker
from tilework.cpu.conv.lookahead import Lookahead, Prefetcher
from tilework.jit import Dot, Int, Value, View, ceil_div, loop
from tilework.layout import s32

_BUSY = 12  # dot steps under way at once
_RAGGED = 8  # what copying an operand adds to a step, which whole tiles can spare


def tile_for(target: jit.Target, size: Size, prefers_whole: bool = False) -> Size:
    """The one tile that covers a matrix in the least time, counting what it computes past the edges."""

    def cost(tile: tuple[int, int]) -> int:
        height, width = tile
        step = 8 * max(height * width, height + width + 3, _BUSY) + 2 * width + height + 4
        if prefers_whole:
            step += _RAGGED * (bool(size.rows % height) + bool(size.columns % (width * target.lanes)))
        return jit.known(ceil_div(size.rows, height) * ceil_div(size.columns, width * target.lanes)) * step

    widths = range(1, target.registers // 8 + 2)
    tiles = [(h, w) for w in widths for h in range(1, contraction.tile_height(target, w) + 1)]
    height, width = min(tiles, key=cost)
    return Size(height, width * target.lanes)


def padded_vectors(tile: Size, size: Size, lanes: int) -> Int:
    return jit.round_up(size.rows, tile.rows) * (jit.round_up(size.columns, tile.columns) // lanes)


@dataclass(frozen=True)
class Multiply(Stage):
    dot: Dot
    tile: Size
    points: int
    in_place: tuple[bool, bool] = (False, False)  # whether diff_dst and src are themselves the operands

    @property
    def name(self) -> str:
        return f"conv_gradient_{self.dot.a}_{self.tile.rows}x{self.tile.columns}"

    def run(self, block: Block) -> None:
        (height, width), steps = self.tile, ceil_div(block.items.length, self.dot.depth)
        block = self._with_operands(block)
        tiles = ceil_div(block.rows.length, height) * ceil_div(block.columns.length, width)
        walkers = [Walker(stream, self.points * tiles, steps) for stream in block.upcoming]
        # A point's two operands lie side by side, so the next point's are one run of bytes.
        following = Lookahead.spread(block.left.base, steps * block.left.strides[1], tiles * steps, 1)
        for point in loop(self.points):
            place = block.left.at(point + 1, 0, 0).base
            operands = [Prefetcher(following._replace(place=place), 1)] if self.points > 1 else []
            for column in loop(0, block.columns.length, width):
                for row in loop(0, block.rows.length, height):
                    prefetchers = [*operands, *(walker.next_tile() for walker in walkers)]
                    left, right = block.left.at(point, 0, row), block.right.at(point, 0, column)
                    term = self._term(left, right, steps, prefetchers)
                    self._tile(term, block.totals.at(point, row, column), block.adds != 0)

    def _with_operands(self, block: Block) -> Block:
        def pixels(image: View, channel: Int) -> View:
            return View(image.at(block.items.first, channel).base, s32, (0, *image.strides[-2:]))

        p, (is_left, is_right) = block.problem, self.in_place
        left = pixels(p.results[0], block.rows.first) if is_left else block.left
        right = block.right._replace(strides=block.left.strides)  # they are equal, and this saves a register
        return block._replace(left=left, right=pixels(p.src, block.columns.first) if is_right else right)

    def _term(self, left: View, right: View, steps: Int, prefetchers: list[Prefetcher]) -> Term:
        lanes = jit.target().lanes

        def a(k: Int, row: int, count: Int | None) -> Value:
            return jit.splat(left.at(k, 0).at(row).load(), lanes).bitcast(self.dot.a)

        def b(k: Int, vector: int, count: Int | None) -> Value:
            return right.at(k, 0).at(vector * lanes).load(lanes).bitcast(self.dot.b)

        load: contraction.Loader = b
        for prefetcher in prefetchers:
            load = prefetcher.attached(load)
        return Term(a, load, 0, steps, 1)

    def _tile(self, term: Term, totals: View, adds: jit.Truth) -> None:
        """A block's products are summed by themselves before they join the totals, which is more accurate."""
        lanes = jit.target().lanes
        height, width = jit.known(self.tile.rows), jit.known(self.tile.columns) // lanes
        for i in range(height if self.points > 1 else 0):  # so many totals do not stay in the cache
            for offset in range(0, 4 * width * lanes, jit.CACHE_LINE):
                (totals.at(i, 0).base + offset).prefetch(level=2)
        sums = contraction.contract(self.dot, contraction.zeros(self.dot, height, width), [term])
        add_to([(totals.at(i, j * lanes), sums[i][j]) for i in range(height) for j in range(width)], adds)
