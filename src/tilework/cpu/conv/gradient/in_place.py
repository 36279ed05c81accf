"""The methods for few input channels in a group, which multiply the images where they lie.

Vectors run along the output channels. The points are the taps and the input channels of a group, and there is
one row, so the result has that order too.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilework import jit
from tilework.cpu import blocks
from tilework.cpu.conv.direct import table
from tilework.cpu.conv.finish import add_to
from tilework.cpu.conv.gradient.block import Block, Extent, Size, Span, Stage
from tilework.cpu.conv.gradient.streams import Walker
from tilework.cpu.conv.lookahead import Prefetcher
from tilework.cpu.conv.problem import Problem
from tilework.cpu.implementation import require
from tilework.jit import Int, Value, Var, View, ceil_div, loop
from tilework.layout import DataType, f32, s32
from tilework.runtime.kernels import Kernel

_MOST_COLUMNS = 1024
_BLOCK_ELEMENTS = 8 << 10  # of diff_dst, which then stays in L1
_PIXELS = 64, 256  # the fewest and the most in a block
_MOST_VECTORS, _MOST_REQUESTS = 4, 8
_CLASHING_CHANNELS = 256  # pixels of so many fall into few sets of L1
_FEW_CHANNELS = 64  # with more, making operands costs less than reading them far apart


@dataclass(frozen=True)
class InPlace:
    """A tile holds some vectors of totals for so many taps, and so many input channels of each."""

    target: jit.Target
    taps: int
    members: int
    vectors: int
    is_masked: bool
    requests: tuple[int, int]  # lines of diff_dst and of src to fetch in each step
    # The taps whose inputs stay in registers from the pixel before, for which they lay `stride` taps on.
    kept: tuple[int, ...]
    stride: int
    depth = 0

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def tile(self) -> Size:
        return Size(1, self.vectors * self.target.lanes)

    def extent(self, p: Problem) -> Extent:
        return Extent(p.pixels, 1, p.taps * p.inputs, Size(1, p.groups * p.outputs))

    def largest(self, p: Problem) -> tuple[Int, Size]:
        columns = jit.minimum(p.groups * p.outputs, _MOST_COLUMNS)
        return jit.clamp(_BLOCK_ELEMENTS // columns, *_PIXELS), Size(1, columns)

    def table_lines(self, p: Problem) -> Int:
        return 1 + p.taps

    def channels(self, block: Block) -> tuple[Span, Span]:
        return block.columns, Span(0, block.problem.inputs)

    def tiles(self, p: Problem, columns: Int) -> Int:
        return ceil_div(columns, self.tile.columns) * (p.taps // self.taps) * (p.inputs // self.members)

    def cycles(self, p: Problem) -> Int:
        cycles = p.pixels * (self.tiles(p, p.groups * p.outputs) * self._step_cycles + p.taps)
        return cycles + jit.select(p.outputs % _CLASHING_CHANNELS == 0, cycles // 3, 0)

    @property
    def _step_cycles(self) -> int:
        """Two loads or two products start in a cycle, and a total is ready again after four."""
        raise NotImplementedError

    def factors(self, pixel: View, first: Int, left: Int, member: Value) -> Iterable[Sequence[Value]]:
        """For each of the tile's input channels from `member` on, what meets each vector of diff_dst.

        Those start at the output channel `first`, and there are `left` channels from there on.
        """
        raise NotImplementedError

    def stages(self, template: Block) -> Sequence[Kernel]:
        return [Accumulate(template, self)]

    def finish(self, template: Block, dtype: DataType) -> Kernel:
        return StoreByTap(template, dtype)

    def load(self, pixel: View, run: int, channels: Int) -> list[Value]:
        """Vectors that each hold `run` of so many channels."""
        starts = range(0, self.vectors * run, run)
        counts = (jit.minimum(channels - start, run) if self.is_masked else run for start in starts)
        loaded = (pixel.at(start).load(self.target.lanes, n) for start, n in zip(starts, counts, strict=True))
        return [jit.convert(value, f32) for value in loaded]


def _shapes(target: jit.Target, p: Problem, rows: int) -> Iterator[tuple[int, int, bool, tuple[int, int]]]:
    """The heights that divide `rows`, the widths that fit beside each, and what follows from them."""
    totals, outputs = target.registers * 3 // 4, jit.known(p.groups * p.outputs)
    inputs = p.groups * p.inputs * p.axes[1].stride * p.axes[2].stride  # that are new with each pixel
    for height in range(1, min(rows, totals // 2) + 1):
        for width in range(1, min(totals // height, _MOST_VECTORS) + 1) if rows % height == 0 else ():
            steps = ceil_div(outputs, width * target.lanes) * (p.taps * p.inputs // height)  # for each pixel
            dst, src = (
                min(jit.known(ceil_div(4 * n, steps * jit.CACHE_LINE)), _MOST_REQUESTS)
                for n in (outputs, inputs)
            )
            yield height, width, outputs % (width * target.lanes) != 0, (dst, src)


@dataclass(frozen=True)
class FewInputs(InPlace):
    """An element of src meets every output channel."""

    name = "few_inputs"

    @classmethod
    def all(cls, p: Problem, target: jit.Target) -> list[FewInputs]:
        inputs = jit.known(p.inputs)
        require(p.groups == 1 and inputs <= _FEW_CHANNELS, "there are groups, or many input channels")
        return [cls(target, 1, *shape, (), 0) for shape in _shapes(target, p, inputs)]

    @property
    def _step_cycles(self) -> int:
        return max(self.members * self.vectors, self.members + self.vectors + 4, 8) // 2 + 1

    def factors(self, pixel: View, first: Int, left: Int, member: Value) -> Iterable[Sequence[Value]]:
        for index in range(self.members):
            element = jit.convert(pixel.at(member).at(index).load(), f32)
            yield [jit.splat(element, self.target.lanes)] * self.vectors


@dataclass(frozen=True)
class Depthwise(InPlace):
    """A vector holds several whole groups, and a shuffle hands each lane an input of its own group."""

    inputs: int
    outputs: int
    name = "depthwise"

    @classmethod
    def all(cls, p: Problem, target: jit.Target) -> list[Depthwise]:
        groups, inputs, outputs, taps = map(jit.known, (p.groups, p.inputs, p.outputs, p.taps))
        fits = target.lanes % outputs == 0 and inputs <= outputs < target.lanes
        require(groups > 1 and fits, "no vector holds several whole groups")
        row, methods = p.axes[-1], []
        kernel, stride = jit.known(row.kernel), jit.known(row.stride)
        for height, width, is_masked, requests in _shapes(target, p, taps):
            plain = cls(target, height, 1, width, is_masked, requests, (), 0, inputs, outputs)
            methods.append(plain)
            kept = tuple(tap for tap in range(height) if tap % kernel + stride < kernel)
            registers = (height + len(kept) + 1) * width + 2 + (outputs > 1)
            if row.dilation == 1 and height % kernel == 0 and registers <= target.registers:
                methods.append(replace(plain, kept=kept, stride=stride))
        return methods

    @property
    def _step_cycles(self) -> int:
        fresh = self.taps - len(self.kept)
        loads = (fresh * (1 + (self.outputs > 1)) + 1) * (4 * self.vectors + 1) // 4
        rows = fresh if self.kept else math.isqrt(self.taps)  # whose lines come from L2
        return (max(loads, self.taps * self.vectors, 8) + (rows + 1) * self.vectors) // 2 + 4

    def _input_of(self, output: Int) -> Int:
        """The first input channel of an output channel's group."""
        return output // self.outputs * self.inputs

    def channels(self, block: Block) -> tuple[Span, Span]:
        return block.columns, Span(*map(self._input_of, block.columns))

    def factors(self, pixel: View, first: Int, left: Int, member: Value) -> Iterable[Sequence[Value]]:
        *firsts, run = (jit.known(self._input_of(lane)) for lane in range(self.target.lanes + 1))
        values = self.load(pixel.at(self._input_of(first)), run, self._input_of(left))
        picks = jit.constants(firsts) + member.cast(s32)
        return [[jit.permute(value, picks) for value in values] if self.outputs > 1 else values]


@dataclass(frozen=True)
class Accumulate(Stage):
    method: InPlace

    @property
    def name(self) -> str:
        method = self.method
        return f"conv_gradient_{method.name}_{method.taps * method.members}x{method.vectors}v"

    def run(self, block: Block) -> None:
        p, method = block.problem, self.method
        table.fill(block.table, p, block.padding, *block.items)
        tiles = method.tiles(p, block.columns.length)
        walkers = [
            Walker(stream, tiles, block.items.length * n)
            for stream, n in zip(block.upcoming, method.requests, strict=True)
        ]
        for column in loop(0, block.columns.length, method.tile.columns):
            for tap in loop(0, p.taps, method.taps):
                for member in loop(0, p.inputs, method.members):
                    self._tile(block, column, tap, member, [walker.next_tile() for walker in walkers])

    def _tile(
        self, block: Block, column: Int, tap: Int, member: Value, prefetchers: list[Prefetcher]
    ) -> None:
        p, method, lanes = block.problem, self.method, jit.target().lanes
        first, left = block.columns.first + column, block.columns.length - column
        places = [(index, channel) for index in range(method.taps) for channel in range(method.members)]
        sums = {place: [Var(jit.constant(0, f32, lanes)) for _ in range(method.vectors)] for place in places}

        def pixel_of(image: View, line: Int, pixel: Int) -> View:
            return image.last(1)._replace(base=image.base + block.table.at(line, 0).at(pixel).load())

        def factors(index: int, pixel: Int) -> Iterable[Sequence[Value]]:
            return method.factors(pixel_of(p.src, 1 + tap + index, pixel), first, left, member)

        for start, stop in self._rows(block) if method.kept else [(0, block.items.length)]:
            held = {index: [*map(Var, *factors(index, start))] for index in method.kept}
            for pixel in loop(start, stop):
                for prefetcher, count in zip(prefetchers, method.requests, strict=True):
                    for _ in range(count):
                        prefetcher.request()
                gradient = method.load(pixel_of(p.results[0].at(first), 0, pixel), lanes, left)
                for index in range(method.taps):
                    channels = (
                        [[each.value for each in held[index]]] if index in held else factors(index, pixel)
                    )
                    for channel, values in enumerate(channels):
                        for total, a, b in zip(sums[index, channel], gradient, values, strict=True):
                            total.value = jit.multiply_add(a, b, total.value)
                        for each, value in zip(held.get(index - method.stride, ()), values, strict=False):
                            each.value = value
        cells = [
            (block.totals.at((tap + index) * p.inputs + member + channel, 0, column + j * lanes), total.value)
            for (index, channel), row in sums.items()
            for j, total in enumerate(row)
        ]
        add_to(cells, block.adds != 0)

    def _rows(self, block: Block) -> Iterator[tuple[Int, Int]]:
        """Loops over the block's pixels by rows of the image, giving where each starts and stops."""
        width, (first, count) = block.problem.axes[-1].outputs, block.items
        for start in loop(0 - first % width, count, width):
            yield jit.maximum(start, 0), jit.minimum(start + width, count)


@dataclass(frozen=True)
class StoreByTap(Stage):
    dtype: DataType

    @property
    def name(self) -> str:
        return f"conv_gradient_store_by_tap_{self.dtype}"

    def run(self, block: Block) -> None:
        p, size, (point, _, column) = block.problem, self.dtype.itemsize, block.totals.strides
        out = View(p.weights, self.dtype, (p.groups * p.outputs * size, size)).at(block.columns.first)
        totals = block.totals._replace(strides=(point, column))
        blocks.map_matrix(blocks.COPY, out, [totals], p.taps * p.inputs, block.columns.length)
