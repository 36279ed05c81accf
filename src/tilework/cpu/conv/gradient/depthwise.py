"""The method for groups that are narrower than a vector, whose lanes hold the output channels of several.

Its points are the taps and the input channels of a group, and it has one row. The result has that order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilework import jit
from tilework.cpu import blocks
from tilework.cpu.conv.direct import table
from tilework.cpu.conv.finish import add_to
from tilework.cpu.conv.gradient.block import Block, Extent, Size, Span, Stage
from tilework.cpu.conv.lookahead import Prefetcher
from tilework.cpu.conv.problem import Problem
from tilework.cpu.implementation import require
from tilework.jit import Int, Value, Var, View, ceil_div, loop
from tilework.layout import DataType, f32, s32
from tilework.runtime.kernels import Kernel

_MOST_COLUMNS = 1024
_BLOCK_ELEMENTS = 16 << 10  # of diff_dst: with src and the next block, a fraction of L2
_PIXELS = 64, 256  # the fewest and the most in a block
_MOST_VECTORS = 4


@dataclass(frozen=True)
class Depthwise:
    target: jit.Target
    inputs: int  # in each group
    outputs: int
    taps: int  # that share a pass over the pixels
    vectors: int
    is_masked: bool
    name = "depthwise"
    depth = 0

    @classmethod
    def of(cls, p: Problem, target: jit.Target) -> Depthwise:
        groups, inputs, outputs, taps = map(jit.known, (p.groups, p.inputs, p.outputs, p.taps))
        fits = target.lanes % outputs == 0 and inputs <= outputs < target.lanes
        require(groups > 1 and fits, "no vector holds several whole groups")
        totals, needed = target.registers * 3 // 4, ceil_div(groups * outputs, target.lanes)

        def cost(shape: tuple[int, int]) -> Int:
            count, width = shape
            return taps // count * ceil_div(needed, width) * max((count + 1) * (2 * width + 1), 16)

        counts = [count for count in range(1, min(taps, totals // 2) + 1) if taps % count == 0]
        shapes = [(n, width) for n in counts for width in range(1, min(totals // n, _MOST_VECTORS) + 1)]
        count, width = min(shapes, key=lambda shape: jit.known(cost(shape)))
        is_masked = groups * outputs % (width * target.lanes) != 0
        return cls(target, inputs, outputs, count, width, is_masked)

    @property
    def tile(self) -> Size:
        return Size(1, self.vectors * self.target.lanes)

    def extent(self, p: Problem) -> Extent:
        return Extent(p.pixels, 1, p.taps * self.inputs, Size(1, p.groups * self.outputs))

    def largest(self, p: Problem) -> tuple[Int, Size]:
        columns = jit.minimum(p.groups * self.outputs, _MOST_COLUMNS)
        return jit.clamp(_BLOCK_ELEMENTS // columns, *_PIXELS), Size(1, columns)

    def table_lines(self, p: Problem) -> Int:
        return 1 + p.taps

    def channels(self, block: Block) -> tuple[Span, Span]:
        return block.columns, Span(*(self.input_of(channel) for channel in block.columns))

    def input_of(self, output: Int) -> Int:
        """The first input channel of an output channel's group."""
        return output // self.outputs * self.inputs

    def cycles(self, p: Problem) -> Int:
        vectors = ceil_div(p.groups * self.outputs, self.tile.columns) * self.vectors
        return p.pixels * p.taps * (vectors * self.inputs * 3 // 4 + 1)

    def stages(self, template: Block) -> Sequence[Kernel]:
        return [Accumulate(template, self)]

    def finish(self, template: Block, dtype: DataType) -> Kernel:
        return StoreByTap(template, dtype)


@dataclass(frozen=True)
class Accumulate(Stage):
    method: Depthwise

    @property
    def name(self) -> str:
        return f"depthwise_gradient_{self.method.taps}x{self.method.vectors}v"

    def run(self, block: Block) -> None:
        p, method, done = block.problem, self.method, Var(0)
        table.fill(block.table, p, block.padding, *block.items)
        tiles = ceil_div(block.columns.length, method.tile.columns) * (p.taps // method.taps) * method.inputs
        for column in loop(0, block.columns.length, method.tile.columns):
            for tap in loop(0, p.taps, method.taps):
                for member in loop(method.inputs):
                    shares = (each.share(done.value, tiles, block.items.length) for each in block.upcoming)
                    self._tile(block, column, tap, member, [Prefetcher(share, 1) for share in shares])
                    done.value += 1

    def _tile(
        self, block: Block, column: Int, tap: Int, member: Value, prefetchers: list[Prefetcher]
    ) -> None:
        """For some taps, and one input channel of each group."""
        p, method, lanes = block.problem, self.method, jit.target().lanes
        first, left = block.columns.first + column, block.columns.length - column
        gradient, src = p.results[0].last(1).at(first), p.src.last(1).at(method.input_of(first))
        picks = jit.constants([jit.known(method.input_of(lane)) for lane in range(lanes)]) + member.cast(s32)
        run = jit.known(method.input_of(lanes))

        def load(image: View, line: Int, pixel: Int, width: int, channels: Int) -> list[Value]:
            """Vectors that each hold `width` of so many channels."""
            place = image._replace(base=image.base + block.table.at(line, 0).at(pixel).load())
            counts = (
                jit.minimum(channels - j * width, width) if method.is_masked else width for j in columns
            )
            return [jit.convert(place.at(j * width).load(lanes, n), f32) for j, n in enumerate(counts)]

        columns = range(method.vectors)
        sums = [[Var(jit.constant(0, f32, lanes)) for _ in columns] for _ in range(method.taps)]
        for pixel in loop(block.items.length):
            for prefetcher in prefetchers:
                prefetcher.request()
            factors = load(gradient, 0, pixel, lanes, left)
            for index, row in enumerate(sums):
                values = load(src, 1 + tap + index, pixel, run, method.input_of(left))
                for total, factor, value in zip(row, factors, values, strict=True):
                    spread = jit.permute(value, picks) if method.outputs > 1 else value
                    total.value = jit.multiply_add(factor, spread, total.value)
        points = (
            block.totals.at((tap + index) * method.inputs + member, 0, column) for index in range(method.taps)
        )
        cells = [
            (at.at(j * lanes), row[j].value) for at, row in zip(points, sums, strict=True) for j in columns
        ]
        add_to(cells, block.adds != 0)


@dataclass(frozen=True)
class StoreByTap(Stage):
    dtype: DataType

    @property
    def name(self) -> str:
        return f"depthwise_gradient_store_{self.dtype}"

    def run(self, block: Block) -> None:
        p, size, (point, _, column) = block.problem, self.dtype.itemsize, block.totals.strides
        out = View(p.weights, self.dtype, (p.groups * p.outputs * size, size)).at(block.columns.first)
        totals = block.totals._replace(strides=(point, column))
        blocks.map_matrix(blocks.COPY, out, [totals], p.taps * p.inputs, block.columns.length)
