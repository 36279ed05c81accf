"""The direct method. It has one point, and a block's right operand is its share of the unfolded image."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tilework import jit
from tilework.cpu.conv import table
from tilework.cpu.conv.gradient import products
from tilework.cpu.conv.gradient.block import Block, Extent, Size, Span
from tilework.cpu.conv.gradient.streams import Walker, is_worthwhile
from tilework.cpu.conv.problem import Problem
from tilework.cpu.conv.stage import Stage
from tilework.jit import Dot, Int, View, ceil_div, loop, select
from tilework.layout import f32, s32
from tilework.runtime.kernels import Kernel

_STEPS = 96  # in a block: a panel of the right operand then takes half of L1
_MOST_ROWS, _MOST_COLUMNS = 256, 768
_CYCLES_TO_MOVE = 5  # a vector into an operand
_CYCLES_PER_TAP = 3
_CLASHING_PITCH = 4096  # bytes: pixels so far apart all fall into one set of L1
_REPAYING_ROWS = 128  # so many repay the copy of a panel whose pixels fall into four sets


@dataclass(frozen=True)
class Direct:
    target: jit.Target
    dot: Dot
    tile: Size
    in_place: tuple[bool, bool] = (False, False)  # whether diff_dst and src serve as operands where they lie
    prefetches: bool = False
    name = "direct"
    is_by_tap = False

    @classmethod
    def of(cls, p: Problem, dot: Dot, target: jit.Target) -> Direct:
        size = Size(p.outputs, p.taps * p.inputs)
        return cls(target, dot, Size(*map(jit.minimum, products.tile_for(target, size), size)))

    def for_images(self, p: Problem) -> Direct:
        """With single taps, an image in f32 is a matrix already, if its pixels lie evenly."""

        def serves(image: View, clashing: int) -> bool:
            is_matrix = image.dtype is f32 and self.depth == 1 and p.is_pointwise() and p.lies_evenly(image)
            return bool(is_matrix and image.strides[3] % clashing != 0)

        clashing = _CLASHING_PITCH // (4 if p.outputs >= _REPAYING_ROWS else 1)
        in_place = serves(p.results[0], _CLASHING_PITCH), serves(p.src, clashing)
        return replace(self, in_place=in_place, prefetches=is_worthwhile(p))

    @property
    def depth(self) -> int:
        return self.dot.depth

    def extent(self, p: Problem) -> Extent:
        return Extent(p.pixels, p.groups, 1, Size(p.outputs, p.taps * p.inputs))

    def largest(self, p: Problem) -> tuple[Int, Size]:
        """The totals take three eighths of L2."""
        rows = jit.minimum(p.outputs, _MOST_ROWS)
        columns = jit.clamp(jit.cache_sizes().l2 * 3 // 8 // (4 * rows), self.tile.columns, _MOST_COLUMNS)
        return _STEPS * self.depth, Size(rows, columns)

    def table_lines(self, p: Problem) -> Int:
        return 1 + p.taps

    def channels_read(self, block: Block) -> tuple[Span, Span]:
        return block.rows, inputs_read(block, block.problem.taps)

    def cycles(self, p: Problem) -> Int:
        size, (_, most), lanes = self.extent(p).size, self.largest(p), self.target.lanes
        moved = ceil_div(size.rows, lanes) * ceil_div(size.columns, most.columns)
        moved += p.taps * ceil_div(p.inputs, lanes) * ceil_div(size.rows, most.rows)
        vectors = products.padded_vectors(self.tile, size, lanes)
        copying = select((p.taps * p.axes[-1].stride * self.depth == 1), 0, moved * _CYCLES_TO_MOVE)
        step = vectors // 2 + copying + p.taps * _CYCLES_PER_TAP
        return p.groups * (p.pixels * step // self.depth + vectors * _CYCLES_TO_MOVE)

    def stages(self, template: Block) -> Sequence[Kernel]:
        gather = [] if all(self.in_place) else [Gather(template, self.dot, self.in_place)]
        return [*gather, Multiply(template, self.dot, self.tile, self.in_place, self.prefetches)]


def inputs_read(block: Block, taps: Int) -> Span:
    """By columns that run through the channels of so many taps."""
    is_one = jit.as_value(taps) == 1
    return Span(
        select(is_one, block.columns.first, 0), select(is_one, block.columns.length, block.problem.inputs)
    )


@dataclass(frozen=True)
class Gather(Stage[Block]):
    dot: Dot
    spared: tuple[bool, bool]

    @property
    def name(self) -> str:
        return f"conv_gradient_gather_{self.template.problem.src.dtype}"

    def run(self, block: Block) -> None:
        p = block.problem
        table.fill(block.table, p, block.padding, *block.items)
        if not self.spared[0]:
            self._gather(block, p.results[0], 0, block.rows, block.left)
        for tap, channels, column in () if self.spared[1] else block.segments():
            self._gather(block, p.src, 1 + tap, channels, block.right.at(column))

    def _gather(self, block: Block, image: View, line: Int, channels: Span, operand: View) -> None:
        """A short vector writes zeros past its channels, where the next tap's come later."""
        lanes, depth, offsets = jit.target().lanes, self.dot.depth, block.table.at(line, 0)
        if depth > 1:  # an odd pixel's partner
            offsets.at(block.items.length).store(block.padding.address - image.base.address)
        first, whole = image.last(1).at(channels.first), channels.length // lanes * lanes

        def move(step: Int, starts: Iterable[Int], count: Int | None) -> None:
            places = [first.base + offsets.at(step * depth + i).load() for i in range(depth)]
            for channel in starts:
                loaded = (first._replace(base=place).at(channel).load(lanes, count) for place in places)
                values = [jit.convert(value, self.dot.a) for value in loaded]
                operand.at(step, channel).store(jit.interleave(values).bitcast(s32))

        steps, rest = ceil_div(block.items.length, depth), channels.length - whole
        for step in loop(select(whole > 0, steps, 0)):
            move(step, loop(0, whole, lanes), None)
        jit.first_lanes(rest, lanes)  # the loop then finds its mask made
        for step in loop(select(rest > 0, steps, 0)):
            move(step, [whole], rest)


@dataclass(frozen=True)
class Multiply(Stage[Block]):
    dot: Dot
    tile: Size
    in_place: tuple[bool, bool]
    prefetches: bool

    @property
    def name(self) -> str:
        return f"conv_gradient_{self.dot.a}_{self.tile.rows}x{self.tile.columns}"

    def run(self, block: Block) -> None:
        (height, width), steps = map(jit.known, self.tile), ceil_div(block.items.length, self.dot.depth)
        (left, right), rows, columns = self._operands(block), block.rows, block.columns
        tiles = ceil_div(rows.length, height) * ceil_div(columns.length, width)
        walkers = [Walker(stream, tiles, steps) for stream in block.upcoming if self.prefetches]
        for column in loop(0, columns.length, width):
            for row in loop(0, rows.length, height):
                y, x = jit.minimum(row, rows.length - height), jit.minimum(column, columns.length - width)
                corner = block.result.at(rows.first + y, columns.first + x)
                results = [corner.at(i, 0) for i in range(height)]
                outlet = products.Outlet(
                    block.totals.at(row, column), results, width, block.adds, block.finishes
                )
                outlet.prefetch()
                prefetchers = [walker.next_tile() for walker in walkers]
                outlet.take(
                    products.multiply(self.dot, self.tile, left.at(y), right.at(x), steps, prefetchers)
                )

    def _operands(self, block: Block) -> tuple[View, View]:
        def pixels(image: View, channel: Int) -> View:
            return View(image.at(block.items.first, channel).base, s32, image.strides[-2:])

        p, (is_left, is_right) = block.problem, self.in_place
        left = pixels(p.results[0], block.rows.first) if is_left else block.left
        right = block.right._replace(strides=block.left.strides)  # they are equal, and this saves a register
        return left, pixels(p.src, block.columns.first) if is_right else right
