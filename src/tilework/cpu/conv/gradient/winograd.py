"""Winograd's method, differentiated: taps = G' [sum over patches of (A' diff_dst) * (B src)].

Taps along the depth are further columns. All arithmetic is in f32.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilework import jit
from tilework.cpu.conv.gradient import products
from tilework.cpu.conv.gradient.block import Block, Extent, Size, Span, Stage
from tilework.cpu.conv.gradient.direct import inputs_read
from tilework.cpu.conv.problem import Problem, Sweep
from tilework.cpu.conv.winograd import schemes
from tilework.cpu.conv.winograd.kernels import transform_patches
from tilework.cpu.conv.winograd.method import expected_patches
from tilework.cpu.conv.winograd.patches import Grid
from tilework.jit import FLOAT_DOT, Int, Value, Var, View, ceil_div, loop
from tilework.layout import DataType, f32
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

    @classmethod
    def of(cls, p: Problem, grid: Grid, target: jit.Target) -> Winograd:
        tile = products.tile_for(target, Size(p.outputs, p.axes[0].kernel * p.inputs))
        return cls(target, grid, tile, jit.known(p.inputs) % target.lanes != 0)

    @property
    def name(self) -> str:
        return f"winograd_{max(scheme.outputs for scheme in self.grid)}"

    def extent(self, p: Problem) -> Extent:
        size = Size(p.outputs, p.axes[0].kernel * p.inputs)
        return Extent(self.grid.patches(p.batch, p.axes), p.groups, self.grid.points, size)

    def largest(self, p: Problem) -> tuple[Int, Size]:
        return _PATCHES, Size(*map(jit.round_up, _MOST, self.tile))

    def table_lines(self, p: Problem) -> Int:
        return 0

    def channels(self, block: Block) -> tuple[Span, Span]:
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
            products.Multiply(template, FLOAT_DOT, self.tile, self.grid.points),
        )

    def finish(self, template: Block, dtype: DataType) -> Kernel:
        return TransformTotals(template, self.grid, dtype)


def _transposed(matrix: schemes.Matrix) -> schemes.Matrix:
    rows: schemes.Matrix = np.transpose(matrix).tolist()
    return rows


@dataclass(frozen=True)
class TransformGradient(Stage):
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
class TransformSrc(Stage):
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
class TransformTotals(Stage):
    grid: Grid
    dtype: DataType
    name = "winograd_gradient_taps"

    def run(self, block: Block) -> None:
        """The transforms spread what is not finite to taps that never met it, so that spoils the result."""
        p, (height, width), lanes = block.problem, self.grid, jit.target().lanes
        tap_bytes, probe = p.inputs * self.dtype.itemsize, Var(jit.constant(0, f32, lanes))
        strides = p.taps * tap_bytes, height.kernel * width.kernel * tap_bytes, tap_bytes, self.dtype.itemsize
        matrices = [_transposed(each.transforms.g) for each in self.grid]
        for row in loop(block.rows.length):
            for tap, channels, column in block.segments():
                out = View(p.weights, self.dtype, strides).at(block.rows.first + row, tap, 0, channels.first)
                for channel, count in jit.blocks(0, channels.length, lanes):
                    totals, place = block.totals.at(row, column + channel), out.at(channel)

                    def load(y: int, x: int) -> Value:
                        return totals.at(y * width.points + x, 0, 0).load(lanes, count)  # noqa: B023

                    for values in schemes.transform(matrices[0], matrices[1], load):
                        probe.value += functools.reduce(operator.add, values) * 0
                        for value in values:
                            place.store(jit.convert(value, self.dtype), count)
                            place = place.at(1, 0)
        with jit.when(jit.any_lane(probe.value != 0)):
            block.is_spoilt.store(1)
