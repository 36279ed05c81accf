"""Winograd's method, differentiated: taps = G' [sum over patches of (A' diff_dst) * (B src)].

Taps along the depth are further columns. All arithmetic is in f32.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilework import jit
from tilework.cpu.conv.finish import add_to
from tilework.cpu.conv.gradient import products
from tilework.cpu.conv.gradient.block import Block, Extent, Size, Span
from tilework.cpu.conv.gradient.direct import inputs_read
from tilework.cpu.conv.gradient.streams import Walker
from tilework.cpu.conv.lookahead import Lookahead, Prefetcher
from tilework.cpu.conv.problem import Problem, Sweep
from tilework.cpu.conv.stage import Stage
from tilework.cpu.conv.winograd import schemes
from tilework.cpu.conv.winograd.kernels import transform_patches
from tilework.cpu.conv.winograd.method import expected_patches
from tilework.cpu.conv.winograd.patches import Grid
from tilework.jit import FLOAT_DOT, Int, Value, Var, ceil_div, loop
from tilework.layout import f32, s32
from tilework.runtime.kernels import Kernel

_PATCHES = 64  # in a block
_MOST = Size(128, 128)  # transforms are repeated for each block, which at this size adds a sixth
_CYCLES_TO_TRANSFORM, _CYCLES_TO_FINISH = 6, 12  # for each point and vector
_WORTH_ROUNDING = 10_000  # cycles that it must save, as it is inexact even on small integers


@dataclass(frozen=True)
class Winograd:
    target: jit.Target
    grid: Grid
    tile: Size
    is_masked: bool  # whether some channels end in a short vector
    depth = 1
    is_by_tap = False

    @classmethod
    def of(cls, p: Problem, grid: Grid, target: jit.Target) -> Winograd:
        tile = products.tile_for(target, Size(p.outputs, p.axes[0].kernel * p.inputs))
        return cls(target, grid, tile, jit.known(p.inputs) % target.lanes != 0)

    @property
    def name(self) -> str:
        return f"winograd_{max(scheme.outputs for scheme in self.grid)}"

    def for_images(self, p: Problem) -> Winograd:
        return self

    def extent(self, p: Problem) -> Extent:
        size = Size(p.outputs, p.axes[0].kernel * p.inputs)
        return Extent(self.grid.patches(p.batch, p.axes), p.groups, self.grid.points, size)

    def largest(self, p: Problem) -> tuple[Int, Size]:
        return _PATCHES, Size(*map(jit.round_up, _MOST, self.tile))

    def table_lines(self, p: Problem) -> Int:
        return 0

    def channels_read(self, block: Block) -> tuple[Span, Span]:
        return block.rows, inputs_read(block, block.problem.axes[0].kernel)

    def cycles(self, p: Problem) -> Int:
        size, (_, most), lanes = self.extent(p).size, self.largest(p), self.target.lanes
        moved = ceil_div(size.rows, lanes) * ceil_div(size.columns, most.columns)
        moved += p.axes[0].kernel * ceil_div(p.inputs, lanes) * ceil_div(size.rows, most.rows)
        vectors = products.padded_vectors(self.tile, size, lanes)
        patch = vectors // 2 + moved * _CYCLES_TO_TRANSFORM
        point = expected_patches(self.grid, p.batch, p.axes) * patch + vectors * _CYCLES_TO_FINISH
        return p.groups * self.grid.points * point + _WORTH_ROUNDING

    def stages(self, template: Block) -> Sequence[Kernel]:
        return (
            TransformGradient(template, self.grid),
            TransformSrc(template, self.grid, self.is_masked),
            Multiply(template, self.tile, self.grid.points),
            TransformTotals(template, self.grid),
        )


def _transposed(matrix: schemes.Matrix) -> schemes.Matrix:
    rows: schemes.Matrix = np.transpose(matrix).tolist()
    return rows


@dataclass(frozen=True)
class TransformGradient(Stage[Block]):
    grid: Grid
    name = "winograd_gradient_rows"

    def run(self, block: Block) -> None:
        """diff_dst is the image of a convolution of single taps, whose patches are the same."""
        p, (height, width) = block.problem, (_transposed(each.transforms.a) for each in self.grid)
        axes = tuple(Sweep(axis.outputs, axis.outputs, 1, 1, axis.dilation, 0) for axis in p.axes)
        image = p._replace(axes=axes, src=p.results[0].at(block.rows.first), inputs=block.rows.length)
        out = block.left._replace(dtype=f32)
        transform_patches(self.grid, (height, width), image, *block.items, block.padding, out, masked=True)


@dataclass(frozen=True)
class TransformSrc(Stage[Block]):
    grid: Grid
    is_masked: bool
    name = "winograd_gradient_columns"

    def run(self, block: Block) -> None:
        p, (height, width) = block.problem, (each.transforms.b for each in self.grid)
        depth, *others = p.axes
        for tap, channels, column in block.segments():
            plane = depth._replace(kernel=1, before=depth.before - tap * depth.dilation)
            image = p._replace(axes=(plane, *others), src=p.src.at(channels.first), inputs=channels.length)
            out = block.right.at(column)._replace(dtype=f32)
            transform_patches(
                self.grid, (height, width), image, *block.items, block.padding, out, self.is_masked
            )


@dataclass(frozen=True)
class Multiply(Stage[Block]):
    tile: Size
    points: int

    @property
    def name(self) -> str:
        return f"winograd_gradient_{self.tile.rows}x{self.tile.columns}"

    def run(self, block: Block) -> None:
        (height, width), steps = self.tile, block.items.length
        block = block._replace(right=block.right._replace(strides=block.left.strides))  # saves a register
        self._clear_edges(block)
        tiles = ceil_div(block.rows.length, height) * ceil_div(block.columns.length, width)
        walkers = [Walker(stream, self.points * tiles, steps) for stream in block.upcoming]
        # A point's two operands lie side by side, so the next point's are one run of bytes.
        following = Lookahead.spread(block.left.base, steps * block.left.strides[1], tiles * steps, 1)
        for point in loop(self.points):
            operands = Prefetcher(following._replace(place=block.left.at(point + 1, 0, 0).base), 1)
            for column in loop(0, block.columns.length, width):
                for row in loop(0, block.rows.length, height):
                    self._tile(block, point, row, column, [operands, *(each.next_tile() for each in walkers)])

    def _clear_edges(self, block: Block) -> None:
        """What tiles read past the operands' edges is never used, but denormals there would be slow."""
        lanes, edges = jit.target().lanes, ((block.left, block.rows), (block.right, block.columns))
        steps = jit.select(block.adds == 0, jit.minimum(block.items.length + 1, _PATCHES), 0)  # of any block
        for (operand, (_, length)), unit in zip(edges, self.tile, strict=True):
            for first, count in jit.blocks(length, jit.round_up(length, unit), lanes):
                for step in loop(steps):
                    for point in loop(self.points):
                        operand.at(point, step, first).store(jit.constant(0, s32, lanes), count)

    def _tile(self, block: Block, point: Int, row: Int, column: Int, prefetchers: list[Prefetcher]) -> None:
        lanes, totals = jit.target().lanes, block.totals.at(point, row, column)
        height, width = map(jit.known, self.tile)
        cells = [totals.at(i, j) for i in range(height) for j in range(0, width, lanes)]
        for cell in cells[
            :: max(jit.CACHE_LINE // (4 * lanes), 1)
        ]:  # so many totals do not stay in the cache
            cell.base.prefetch(level=2)
        left, right = block.left.at(point, 0, row), block.right.at(point, 0, column)
        sums = products.multiply(FLOAT_DOT, self.tile, left, right, block.items.length, prefetchers)
        add_to([*zip(cells, itertools.chain(*sums), strict=True)], block.adds != 0)


@dataclass(frozen=True)
class TransformTotals(Stage[Block]):
    grid: Grid
    name = "winograd_gradient_taps"

    def run(self, block: Block) -> None:
        """The transforms spread what is not finite to taps that never met it, so that spoils the result."""
        p, (height, width), lanes, dtype = block.problem, self.grid, jit.target().lanes, block.result.dtype
        tap_bytes, probe = p.inputs * dtype.itemsize, Var(jit.constant(0, f32, lanes))
        strides = block.result.strides[0], height.kernel * width.kernel * tap_bytes, tap_bytes, dtype.itemsize
        matrices = [_transposed(each.transforms.g) for each in self.grid]
        for row in loop(jit.select(block.finishes != 0, block.rows.length, 0)):
            for tap, channels, column in block.segments():
                out = block.result._replace(strides=strides).at(
                    block.rows.first + row, tap, 0, channels.first
                )
                for channel, count in jit.blocks(0, channels.length, lanes):
                    totals, place = block.totals.at(row, column + channel), out.at(channel)

                    def load(y: int, x: int) -> Value:
                        return totals.at(y * width.points + x, 0, 0).load(lanes, count)  # noqa: B023

                    for values in schemes.transform(matrices[0], matrices[1], load):
                        probe.value += functools.reduce(operator.add, values) * 0
                        for value in values:
                            place.store(jit.convert(value, dtype), count)
                            place = place.at(1, 0)
        with jit.when(jit.any_lane(probe.value != 0)):
            block.is_spoilt.store(1)
