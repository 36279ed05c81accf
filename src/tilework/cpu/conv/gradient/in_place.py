"""The methods that multiply the images where they lie, finding each tap's pixels through a table.

Vectors run along the output channels. A tile holds them for a few taps, and a few input channels of each. The
matrix of totals is these tiles, laid edge to edge.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.contraction import Term, Totals
from tilework.cpu.conv import table
from tilework.cpu.conv.finish import values, variables
from tilework.cpu.conv.gradient.block import Block, Extent, Size, Span
from tilework.cpu.conv.gradient.products import Outlet, add_products, widened
from tilework.cpu.conv.gradient.streams import Walker, is_worthwhile
from tilework.cpu.conv.problem import Problem
from tilework.cpu.conv.stage import Stage
from tilework.cpu.implementation import require
from tilework.jit import FLOAT_DOT, Int, Value, Var, View, ceil_div, loop, minimum, when
from tilework.layout import s32
from tilework.runtime.kernels import Kernel

_MOST_COLUMNS = 1024
_BLOCK_ELEMENTS = 8 << 10  # of diff_dst, which then stays in L1
_PIXELS = 64, 256  # the fewest and the most in a block
_MOST_VECTORS, _MOST_REQUESTS = 4, 8
_CYCLES_PER_TOTAL = 2  # to put a vector away after a block


class _Tile(NamedTuple):
    """Where one starts, and what it does in each step besides multiplying."""

    block: Block
    member: Int  # among the input channels of a group
    output: Int  # among those of all groups
    lines: Sequence[View]  # of the table, for its taps
    prefetch: Callable[[], None]

    def offset(self, tap: int, pixel: Int) -> Value:
        return self.lines[tap].at(pixel).load()

    def src(self, channel: Int, tap: int, pixel: Int) -> View:
        first = self.block.problem.src.last(1).at(channel)
        return first._replace(base=first.base + self.offset(tap, pixel))

    def diff_dst(self, pixel: Int) -> View:
        first = self.block.problem.results[0].last(1).at(self.output)
        return first._replace(base=first.base + self.block.table.at(pixel).load())


@dataclass(frozen=True)
class InPlace:
    target: jit.Target
    taps: int  # of a tile
    members: int  # the input channels of a group that it holds for each
    columns: int
    requests: tuple[int, int] = (0, 0)  # lines of diff_dst and of src to fetch in each step
    depth = 0
    is_by_tap = True
    crowded = 256  # channels: pixels of a multiple share so few sets of L1 that a tile's do not stay there

    @property
    def name(self) -> str:
        raise NotImplementedError

    def band(self, p: Problem) -> Int:
        """The neighbouring output channels that tiles may not straddle."""
        raise NotImplementedError

    def step_cycles(self, p: Problem) -> Int:
        """Of a tile, in sixteenths."""
        raise NotImplementedError

    def sums(self, tile: _Tile) -> Totals:
        raise NotImplementedError

    @property
    def vectors(self) -> int:
        return -(-self.columns // self.target.lanes)

    @property
    def tile(self) -> Size:
        return Size(self.taps * self.members, self.vectors * self.target.lanes)

    def _tiles(self, p: Problem) -> Size:
        bands = p.groups * p.outputs // self.band(p)
        down = ceil_div(p.taps, self.taps) * ceil_div(p.inputs, self.members)
        return Size(down, bands * ceil_div(self.band(p), self.columns))

    def extent(self, p: Problem) -> Extent:
        down, across = self._tiles(p)
        return Extent(p.pixels, 1, 1, Size(down * self.tile.rows, across * self.tile.columns))

    def largest(self, p: Problem) -> tuple[Int, Size]:
        """The totals take three eighths of L2."""
        columns = minimum(self.extent(p).size.columns, _MOST_COLUMNS)
        rows = jit.maximum(jit.cache_sizes().l2 * 3 // 8 // (4 * columns), self.tile.rows)
        return jit.clamp(_BLOCK_ELEMENTS // columns, *_PIXELS), Size(rows, columns)

    def table_lines(self, p: Problem) -> Int:
        return 1 + p.taps

    def first_output(self, p: Problem, column: Int) -> Int:
        """That of the tile at a column of the totals."""
        band, number = self.band(p), column // self.tile.columns
        each = ceil_div(band, self.columns)
        return number // each * band + minimum(number % each * self.columns, band - self.columns)

    def channels_read(self, block: Block) -> tuple[Span, Span]:
        p = block.problem
        first = self.first_output(p, block.columns.first)
        stop = self.first_output(p, block.columns.stop - 1) + self.columns
        groups = ceil_div(stop, p.outputs) - first // p.outputs
        return Span(first, stop - first), Span(first // p.outputs * p.inputs, groups * p.inputs)

    def cycles(self, p: Problem) -> Int:
        tiles, blocks = math.prod(self._tiles(p)), ceil_div(p.pixels, self.largest(p)[0])
        cycles = p.pixels * (tiles * self.step_cycles(p) // 16 + p.taps)
        cycles += jit.select(self.band(p) % self.crowded == 0, cycles // 3, 0)
        cycles += jit.select(p.inputs % self.crowded == 0, cycles // 8, 0)
        return cycles + blocks * tiles * (self.tile.rows * self.vectors * _CYCLES_PER_TOTAL + 20)

    def stages(self, template: Block) -> Sequence[Kernel]:
        return [Accumulate(template, self)]

    def for_images(self, p: Problem) -> InPlace:
        if not is_worthwhile(p):
            return self
        inputs = p.inputs * p.axes[1].stride * p.axes[2].stride  # that are new with each pixel
        nbytes = math.prod(self._tiles(p)) * jit.CACHE_LINE
        dst, src = (jit.known(ceil_div(4 * p.groups * n, nbytes)) for n in (p.outputs, inputs))
        return replace(self, requests=(min(dst, _MOST_REQUESTS), min(src, _MOST_REQUESTS)))


def _even_sizes(size: int, most: int) -> list[int]:
    """For each number of tiles, the smallest that covers `size`."""
    return sorted({-(-size // -(-size // tile)) for tile in range(1, min(size, most) + 1)})


def _shapes(target: jit.Target, band: int) -> Iterator[tuple[int, int]]:
    """The columns that a tile may have, and the most rows that fit beside each."""
    for vectors in _even_sizes(-(-band // target.lanes), _MOST_VECTORS):
        yield min(vectors * target.lanes, band), target.registers * 3 // 4 // vectors


@dataclass(frozen=True)
class FewInputs(InPlace):
    """An element of src meets a vector of its group's output channels."""

    quarters: int = 4  # of the taps fall on the image. With fewer than all, it pays to test each for padding
    name = "few_inputs"

    @classmethod
    def all(cls, p: Problem, target: jit.Target) -> list[InPlace]:
        inputs, outputs, taps = map(jit.known, (p.inputs, p.outputs, p.taps))
        methods, quarters = list[InPlace](), max(round(4 * p.on_image()), 1)
        for columns, rows in _shapes(target, outputs):
            methods += [cls(target, 1, n, columns, quarters=quarters) for n in _even_sizes(inputs, rows)]
            methods += [
                cls(target, n, inputs, columns) for n in _even_sizes(taps, min(rows // inputs, 8))[1:]
            ]
        return methods

    def band(self, p: Problem) -> Int:
        return p.outputs

    def step_cycles(self, p: Problem) -> Int:
        """Two loads or two products start in a cycle, and a total is ready again after four."""
        rows = jit.known(self.tile.rows)
        cycles = 8 * max(rows * self.vectors, rows + self.vectors + self.taps + 2, 8) + 16
        return cycles * self.quarters // 4 + 24 * (self.quarters < 4)

    def sums(self, tile: _Tile) -> Totals:
        block, p, lanes = tile.block, tile.block.problem, self.target.lanes
        channel = tile.output // p.outputs * p.inputs + tile.member

        def terms() -> Iterator[Term]:
            to_padding = block.padding.address - p.src.base.address
            for pixel in loop(block.items.length):
                tile.prefetch()
                with when(self.quarters == 4 or tile.offset(0, pixel) != to_padding):
                    yield term(pixel)

        def term(pixel: Int) -> Term:
            src = functools.cache(lambda tap: tile.src(channel, tap, pixel))
            gradient = widened(tile.diff_dst(pixel), self.columns)

            def a(k: Int, row: int, count: Int | None) -> Value:
                return jit.splat(src(row // self.members).at(row % self.members).load(), lanes)

            return Term(a, lambda k, vector, count: gradient[vector], 0, 1, 1)

        zeros = contraction.zeros(FLOAT_DOT, self.taps * self.members, self.vectors)
        return contraction.contract(FLOAT_DOT, zeros, terms())


@dataclass(frozen=True)
class SmallGroups(InPlace):
    """A vector holds several whole groups, and a shuffle hands each lane an input of its own group."""

    inputs: int = 1
    outputs: int = 1
    # The taps whose inputs stay in registers from the pixel before, for which they lay `stride` taps on.
    kept: tuple[int, ...] = ()
    stride: int = 0
    name = "small_groups"
    crowded = 128

    @classmethod
    def all(cls, p: Problem, target: jit.Target) -> list[InPlace]:
        groups, inputs, outputs, taps = map(jit.known, (p.groups, p.inputs, p.outputs, p.taps))
        fits = target.lanes % outputs == 0 and inputs <= outputs < target.lanes
        require(groups > 1 and fits, "no vector holds several whole groups")
        row, methods = p.axes[-1], list[InPlace]()
        kernel, stride = jit.known(row.kernel), jit.known(row.stride)
        for columns, rows in _shapes(target, groups * outputs):
            for height in _even_sizes(taps, min(rows, target.registers * 3 // 8)):
                methods.append(plain := cls(target, height, 1, columns, inputs=inputs, outputs=outputs))
                kept = tuple(tap for tap in range(height) if tap % kernel + stride < kernel)
                registers = (height + len(kept) + 1) * plain.vectors + 2 + (outputs > 1)
                if row.dilation == 1 and height % kernel == 0 and registers <= target.registers:
                    methods.append(replace(plain, kept=kept, stride=stride))
        return methods

    def band(self, p: Problem) -> Int:
        return p.groups * p.outputs

    def step_cycles(self, p: Problem) -> Int:
        fresh = self.taps - len(self.kept)
        loads = (fresh * (1 + 2 * (self.outputs > 1)) + 1) * (4 * self.vectors + 1) // 4
        rows = fresh if self.kept else math.isqrt(self.taps)  # whose lines come from L2
        return 8 * (max(loads, self.taps * self.vectors, 8) + (rows + 1) * self.vectors) + 128

    def _input_of(self, output: Int) -> Int:
        """The first input channel of an output channel's group."""
        return output // self.outputs * self.inputs

    def sums(self, tile: _Tile) -> Totals:
        lanes, channel = self.target.lanes, self._input_of(tile.output)
        *firsts, run = (jit.known(self._input_of(lane)) for lane in range(lanes + 1))
        picks = jit.constants(firsts) + jit.as_value(tile.member).cast(s32)

        def factors(tap: int, pixel: Int) -> list[Value]:
            loaded = widened(tile.src(channel, tap, pixel), jit.known(self._input_of(self.columns)), run)
            return [jit.permute(value, picks) for value in loaded] if self.outputs > 1 else loaded

        sums = variables(contraction.zeros(FLOAT_DOT, self.taps, self.vectors))
        for start, stop in _rows(tile.block) if self.kept else [(0, tile.block.items.length)]:
            held = {tap: [*map(Var, factors(tap, start))] for tap in self.kept}
            for pixel in loop(start, stop):
                tile.prefetch()
                gradient = widened(tile.diff_dst(pixel), self.columns)
                for tap, totals in enumerate(sums):
                    inputs = [each.value for each in held[tap]] if tap in held else factors(tap, pixel)
                    add_products(totals, gradient, inputs)
                    for each, value in zip(held.get(tap - self.stride, ()), inputs, strict=False):
                        each.value = value
        return values(sums)


def _rows(block: Block) -> Iterator[tuple[Int, Int]]:
    """Loops over the block's pixels by rows of the image, giving where each starts and stops."""
    width, (first, count) = block.problem.axes[-1].outputs, block.items
    for start in loop(0 - first % width, count, width):
        yield jit.maximum(start, 0), minimum(start + width, count)


@dataclass(frozen=True)
class Accumulate(Stage[Block]):
    method: InPlace

    @property
    def name(self) -> str:
        return f"conv_gradient_{self.method.name}_{self.method.tile.rows}x{self.method.vectors}v"

    def run(self, block: Block) -> None:
        p, method, (height, width) = block.problem, self.method, self.method.tile
        table.fill(block.table, p, block.padding, *block.items)
        tiles = (block.rows.length // height) * (block.columns.length // width)
        streams = zip(block.upcoming, method.requests, strict=True)
        walkers = [Walker(stream, tiles, block.items.length * count) for stream, count in streams]
        for column in loop(0, block.columns.length, width):
            output = method.first_output(p, block.columns.first + column)
            for row in loop(0, block.rows.length, height):
                self._tile(block, row, column, output, walkers)

    def _tile(self, block: Block, row: Int, column: Int, output: Int, walkers: Sequence[Walker]) -> None:
        p, method, prefetchers = block.problem, self.method, [walker.next_tile() for walker in walkers]
        number, each = (block.rows.first + row) // method.tile.rows, ceil_div(p.inputs, method.members)
        tap = minimum(number // each * method.taps, p.taps - method.taps)
        member = minimum(number % each * method.members, p.inputs - method.members)

        def prefetch() -> None:
            for prefetcher, count in zip(prefetchers, method.requests, strict=True):
                for _ in range(count):
                    prefetcher.request()

        corner = block.result.at(tap * p.inputs + member, output)
        places = itertools.product(range(method.taps), range(method.members))
        results = [corner.at(i * p.inputs + j, 0) for i, j in places]
        outlet = Outlet(block.totals.at(row, column), results, method.columns, block.adds, block.finishes)
        outlet.prefetch()
        lines = [block.table.at(1 + tap + i, 0) for i in range(method.taps)]
        outlet.take(method.sums(_Tile(block, member, output, lines, prefetch)))
