"""The direct method. It has one point, and a block's right operand is its share of the unfolded image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilework import jit
from tilework.cpu import blocks
from tilework.cpu.conv.direct import table
from tilework.cpu.conv.gradient import products
from tilework.cpu.conv.gradient.block import Block, Extent, Size, Span, Stage
from tilework.cpu.conv.problem import Problem
from tilework.cpu.tensors import product
from tilework.jit import Dot, Int, View, ceil_div, loop, select
from tilework.layout import DataType, f32, s32
from tilework.runtime.kernels import Kernel

_STEPS = 96  # in a block: a panel of the right operand then takes half of L1
_MOST_ROWS, _MOST_COLUMNS = 256, 768
_CYCLES_TO_MOVE = 5  # a vector into an operand
_CYCLES_PER_TAP = 3
_CLASHING_PITCH = 4096  # bytes: pixels so far apart all fall into one set of L1


@dataclass(frozen=True)
class Direct:
    target: jit.Target
    dot: Dot
    tile: Size
    in_place: tuple[bool, bool] = (False, False)  # whether diff_dst and src serve as operands where they lie
    name = "direct"

    @classmethod
    def of(cls, p: Problem, dot: Dot, target: jit.Target) -> Direct:
        size, may_spare = Size(p.outputs, p.taps * p.inputs), dot.depth == 1 and jit.known(p.taps) == 1
        return cls(target, dot, products.tile_for(target, size, prefers_whole=may_spare))

    def sparing_copies(self, p: Problem) -> Direct:
        """With single taps, an image in f32 is a matrix already, if its pixels lie evenly and tiles fit."""
        is_pointwise = all((a.kernel, a.stride, a.before, a.inputs) == (1, 1, 0, a.outputs) for a in p.axes)

        def serves(image: View, channels: Int, unit: Int) -> bool:
            sizes, pitch = (p.batch, *(axis.outputs for axis in p.axes)), image.strides[3]
            is_even = all(
                n == 1 or image.strides[i] == pitch * product(sizes[i + 1 :]) for i, n in enumerate(sizes)
            )
            return bool(
                image.dtype is f32 and is_even and channels % unit == 0 and pitch % _CLASHING_PITCH != 0
            )

        if not is_pointwise or self.depth > 1:
            return self
        in_place = serves(p.results[0], p.outputs, self.tile.rows), serves(p.src, p.inputs, self.tile.columns)
        return replace(self, in_place=in_place)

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

    def channels(self, block: Block) -> tuple[Span, Span]:
        return block.rows, inputs_read(block, block.problem.taps)

    def cycles(self, p: Problem) -> Int:
        size, (_, most), lanes = self.extent(p).size, self.largest(p), self.target.lanes
        moved = ceil_div(size.rows, lanes) * ceil_div(size.columns, most.columns)
        moved += p.taps * ceil_div(p.inputs, lanes) * ceil_div(size.rows, most.rows)
        vectors = products.padded_vectors(self.tile, size, lanes)
        step = vectors // 2 + moved * _CYCLES_TO_MOVE + p.taps * _CYCLES_PER_TAP
        return p.groups * (p.pixels * step // self.depth + vectors * _CYCLES_TO_MOVE)

    def stages(self, template: Block) -> Sequence[Kernel]:
        gather = [] if all(self.in_place) else [Gather(template, self.dot, self.in_place)]
        return [*gather, products.Multiply(template, self.dot, self.tile, 1, self.in_place)]

    def finish(self, template: Block, dtype: DataType) -> Kernel:
        return Store(template, dtype)


def inputs_read(block: Block, taps: Int) -> Span:
    """By columns that run through the channels of so many taps."""
    is_one = jit.as_value(taps) == 1
    return Span(
        select(is_one, block.columns.first, 0), select(is_one, block.columns.length, block.problem.inputs)
    )


@dataclass(frozen=True)
class Gather(Stage):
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
        first = image.last(1).at(channels.first)
        for step in loop(ceil_div(block.items.length, depth)):
            pixels = [
                first._replace(base=first.base + offsets.at(step * depth + i).load()) for i in range(depth)
            ]

            def move(channel: Int, count: Int | None) -> None:
                values = [jit.convert(pixel.at(channel).load(lanes, count), self.dot.a) for pixel in pixels]  # noqa: B023
                operand.at(step, channel).store(jit.interleave(values).bitcast(s32))  # noqa: B023

            blocks.spans(channels.length, lanes, move)


@dataclass(frozen=True)
class Store(Stage):
    dtype: DataType

    @property
    def name(self) -> str:
        return f"conv_gradient_store_{self.dtype}"

    def run(self, block: Block) -> None:
        p, size = block.problem, self.dtype.itemsize
        out = View(p.weights, self.dtype, (p.taps * p.inputs * size, size))
        out, totals = out.at(block.rows.first, block.columns.first), block.totals.last(2)
        blocks.map_matrix(blocks.COPY, out, [totals], block.rows.length, block.columns.length)
