"""The three stages of a task: transforming inputs, multiplying, and transforming the totals back."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.contraction import Term
from tilework.cpu.conv.finish import add_to, finish_pixel
from tilework.cpu.conv.lookahead import Lookahead, Prefetcher
from tilework.cpu.conv.panels import Width
from tilework.cpu.conv.problem import Problem, distance
from tilework.cpu.conv.stage import Stage
from tilework.cpu.conv.winograd import schemes
from tilework.cpu.conv.winograd.errands import Runner
from tilework.cpu.conv.winograd.patches import Grid, Patch
from tilework.cpu.conv.winograd.weights import transform_taps
from tilework.expr import Expr
from tilework.jit import FLOAT_DOT, WORD, Int, Pointer, Value, Var, View, loop, when
from tilework.layout import f32, s64, u8

# Channels that are summed by themselves before they join the total, which keeps long sums accurate.
_KC = 128


class Block(NamedTuple):
    """The arguments of every stage. The problem's images start at the channels of a group or panel."""

    problem: Problem
    top: Int
    rows: Int  # patches
    tiles: Int
    tall_rows: Int
    columns: Int
    padding: Pointer
    errands: tuple[Pointer, Int]  # the list and its length
    inputs: View  # transformed, by point, patch and channel
    weights: View  # transformed, by point, channel and column
    taps: View  # the weights as they were given, likewise
    totals: View  # by patch, point and column


@dataclass(frozen=True)
class _Stage(Stage[Block]):
    grid: Grid

    @property
    def _size(self) -> str:
        return f"{self.grid.height.outputs}x{self.grid.width.outputs}"


@dataclass(frozen=True)
class TransformInputs(_Stage):
    masked: bool

    @property
    def name(self) -> str:
        return f"winograd_inputs_{self._size}"

    def run(self, block: Block) -> None:
        matrices = self.grid.height.transforms.b, self.grid.width.transforms.b
        transform_patches(
            self.grid,
            matrices,
            block.problem,
            block.top,
            block.rows,
            block.padding,
            block.inputs,
            self.masked,
        )


def transform_patches(
    grid: Grid,
    matrices: tuple[schemes.Matrix, schemes.Matrix],
    p: Problem,
    top: Int,
    rows: Int,
    padding: Pointer,
    out: View,
    masked: bool,
) -> None:
    """Some patches of src, times a matrix down and one across, into `out` by point, patch and channel."""
    lanes, down, across = jit.target().lanes, len(matrices[0][0]), len(matrices[1][0])
    line = 1 << (across - 1).bit_length()
    offsets = View(jit.stack(down * line * WORD), s64, (line * WORD, WORD))
    for row, patch in grid.walk(p, top, rows):
        for tap in loop(p.axes[0].kernel):
            _locate(offsets, p, patch, tap, padding, down, line)
            for k, count in jit.blocks(0, p.inputs, lanes):
                src = p.src.last(1).at(k)

                def load(y: int, x: int) -> Value:
                    pixel = src._replace(base=src.base + offsets.at(y, x).load())  # noqa: B023
                    return jit.convert(pixel.load(lanes, count if masked else None), f32)  # noqa: B023

                place = out.at(row, tap * p.inputs + k)
                for values in schemes.transform(*matrices, load):
                    for value in values:
                        place.store(value)
                        place = place.at(1, 0, 0)


def _locate(
    offsets: View, p: Problem, patch: Patch, tap: Int, padding: Pointer, rows: int, line: int
) -> None:
    (depth, height, width), to_padding = p.axes, padding.address - p.src.base.address
    z, x = depth.reads(patch.z, tap), width.reads(patch.x, jit.constants(list(range(line)), s64))
    along = jit.as_value(distance(p.src, patch.image, z, 0, x))
    for row in loop(rows):
        y = height.reads(patch.y, row)
        is_inside = width.only_if(depth.holds(z) & height.holds(y)).holds(x)
        offsets.at(row, 0).store(jit.select(is_inside, along + y * p.src.strides[2], to_padding))


@dataclass(frozen=True)
class Multiply(_Stage):
    height: int
    vectors: int

    @property
    def name(self) -> str:
        return f"winograd_multiply_{self.height}x{self.vectors}v"

    def run(self, block: Block) -> None:
        depth, products = block.problem.axes[0].kernel * block.problem.inputs, self.grid.points
        parts, vector_bytes = jit.ceil_div(depth, _KC), 4 * jit.target().lanes
        errands = Runner(*block.errands, products * parts * block.tiles, self.vectors * vector_bytes)
        panel = jit.known(block.weights.strides[1]) // vector_bytes  # in vectors
        for _, matrix, point, following in self._products():
            inputs, point_bytes = block.inputs.at(following, 0, 0).base, block.inputs.strides[0]
            next_inputs = Prefetcher(Lookahead.spread(inputs, point_bytes, block.tiles * depth, 1), 1)
            for k, length in jit.blocks(0, depth, jit.ceil_div(depth, parts)):
                weights = block.weights.at(matrix, k, 0)
                next_weights = Prefetcher(
                    Lookahead.over(weights.at(length, 0).base, panel, block.tiles), panel
                )
                b = next_weights.attached(contraction.packed_columns(FLOAT_DOT, weights, 1))
                for row, height in self._tiles(block):
                    errands.turn()
                    a = next_inputs.attached(
                        contraction.broadcast_rows(FLOAT_DOT, block.inputs.at(point, row, k))
                    )
                    self._tile(height, Term(a, b, 0, length, 1), block.totals.at(row, point, 0), k != 0)

    def _products(self) -> Iterator[tuple[Value, ...]]:
        """Loops over the products, giving each one's number, matrix and point, and the next one's point."""
        products = self.grid.products()
        order = View(jit.stack(2 * len(products) + 2), u8, (2, 1))
        order.store(jit.constants([*itertools.chain(*products, products[0])], u8))
        for product in loop(len(products)):
            yield product, *(order.at(product, i).load().cast(s64) for i in (0, 1, 3))

    def _tiles(self, block: Block) -> Iterator[tuple[Value, int]]:
        for row in loop(0, block.tall_rows, self.height):
            yield row, self.height
        if self.height > 1:
            for row in loop(block.tall_rows, block.rows, self.height - 1):
                yield row, self.height - 1

    def _tile(self, height: int, term: Term, totals: View, adds: Value) -> None:
        lanes = jit.target().lanes
        sums = contraction.contract(FLOAT_DOT, contraction.zeros(FLOAT_DOT, height, self.vectors), [term])
        cells = [(totals.at(i, 0, j * lanes), sums[i][j]) for i in range(height) for j in range(self.vectors)]
        add_to(cells, adds)


@dataclass(frozen=True)
class TransformAndMultiply(Multiply):
    """For weights that are not transformed beforehand. `weights` is room for a few channels of them."""

    channels: int

    @property
    def name(self) -> str:
        return f"winograd_transform_multiply_{self.height}x{self.vectors}v"

    def run(self, block: Block) -> None:
        p, taps, (height, width) = block.problem, block.taps, self.grid
        count, row_bytes = height.kernel * width.kernel, jit.known(taps.strides[1])
        turns = self.grid.points * p.axes[0].kernel * jit.ceil_div(p.inputs, self.channels) * block.tiles
        errands = Runner(*block.errands, turns, self.vectors * 4 * jit.target().lanes)
        for plane in loop(p.axes[0].kernel):
            for k, length in jit.blocks(0, p.inputs, self.channels):
                by_tap = View(
                    taps.at(plane * count, k, 0).base,
                    f32,
                    (width.kernel * taps.strides[0], taps.strides[0], 4),
                )
                points = block.weights._replace(strides=(block.weights.strides[0], 4))
                transform_taps(self.grid, by_tap, points, 0, length * row_bytes // 4)
                is_last = k + length == p.inputs
                later = taps.at(
                    (plane + jit.select(is_last, 1, 0)) * count, jit.select(is_last, 0, k + length), 0
                )
                share = jit.ceil_div(self.channels * row_bytes, self.grid.points // count)
                lookahead, first = (
                    Lookahead.spread(later.base, share, block.tiles * length, 1),
                    plane * p.inputs + k,
                )
                for product, matrix, point, following in self._products():
                    place = later.at(product % count, 0, 0).base + product // count * share
                    next_taps = Prefetcher(lookahead._replace(place=place), 1)
                    b = next_taps.attached(
                        contraction.packed_columns(FLOAT_DOT, block.weights.at(matrix, 0, 0), 1)
                    )
                    ahead = block.inputs.at(
                        following, 0, first + jit.select(product == self.grid.points - 1, length, 0)
                    )
                    for row, rows in self._tiles(block):
                        errands.turn()
                        for i, offset in itertools.product(
                            range(rows), range(0, 4 * self.channels, jit.CACHE_LINE)
                        ):
                            (ahead.at(row + i, 0).base + offset).prefetch(level=2)
                        a = contraction.broadcast_rows(FLOAT_DOT, block.inputs.at(point, row, first))
                        self._tile(rows, Term(a, b, 0, length, 1), block.totals.at(row, point, 0), first != 0)


@dataclass(frozen=True)
class TransformTotals(_Stage):
    epilogue: Expr
    width: Width

    @property
    def name(self) -> str:
        return f"winograd_outputs_{self._size}x{self.width.vectors}v"

    def run(self, block: Block) -> None:
        height, width = self.grid
        pixel_bytes = 4 * jit.target().lanes * self.width.vectors
        strides = (width.outputs * pixel_bytes, pixel_bytes, 4)
        outputs = View(jit.stack(height.outputs * strides[0]), f32, strides)
        for row, patch in self.grid.walk(block.problem, block.top, block.rows):
            is_spoilt = self._transform(block.totals.at(row, 0, 0), outputs)
            with when(jit.rarely(is_spoilt)):
                self._convolve(block, patch, outputs)
            self._finish(block, patch, outputs)

    def _transform(self, totals: View, outputs: View) -> Value:
        """Tells whether any output is not finite. The transforms spread that to all of them."""
        (height, width), lanes = self.grid, jit.target().lanes
        probe = Var(jit.constant(0, f32, lanes))
        for column in loop(0, self.width.vectors * lanes, lanes):

            def load(y: int, x: int) -> Value:
                return totals.at(y * width.points + x, column).load(lanes)  # noqa: B023

            for y, values in enumerate(schemes.transform(height.transforms.a, width.transforms.a, load)):
                for x, value in enumerate(values):
                    outputs.at(y, x, column).store(value)
                probe.value += functools.reduce(operator.add, values)
        return jit.any_lane(probe.value - probe.value != 0)

    def _convolve(self, block: Block, patch: Patch, outputs: View) -> None:
        """The patch again, directly."""
        p, lanes = block.problem, jit.target().lanes
        for y in loop(self.grid.height.outputs):
            row = patch._replace(y=patch.y + y * p.axes[1].dilation)
            zeros = contraction.zeros(FLOAT_DOT, self.grid.width.outputs, self.width.vectors)
            taps = (self._tap(block, row, tap) for tap in loop(p.taps))
            for x, values in enumerate(contraction.contract(FLOAT_DOT, zeros, taps)):
                for j, value in enumerate(values):
                    outputs.at(y, x, j * lanes).store(value)

    def _tap(self, block: Block, row: Patch, tap: Value) -> Term:
        p, (depth, height, width) = block.problem, block.problem.axes
        tap_z, tap_y, tap_x = (
            tap // width.kernel // height.kernel,
            tap // width.kernel % height.kernel,
            tap % width.kernel,
        )
        z, y, channels = depth.reads(row.z, tap_z), height.reads(row.y, tap_y), p.inputs
        columns, pixels = width.only_if(depth.holds(z) & height.holds(y)), []
        for i in range(self.grid.width.outputs):
            x = width.reads(row.x + i * width.dilation, tap_x)
            start = p.src.at(row.image, z, y, x, 0).base.if_else(columns.holds(x), block.padding)
            pixels.append(contraction.broadcast_rows(FLOAT_DOT, p.src._replace(base=start)))
        if p.true_kernel:  # the zeros that fill it up must not meet a NaN
            rows, elements = p.true_kernel
            left = jit.minimum(elements - tap_x * channels, channels)
            channels = jit.select(tap_y * depth.kernel + tap_z < rows, left, 0)
        b = contraction.packed_columns(FLOAT_DOT, block.taps.at(tap, 0, 0), 1)
        return Term(lambda k, i, count: pixels[i](k, 0, count), b, 0, channels, 1)

    def _finish(self, block: Block, patch: Patch, outputs: View) -> None:
        p, lanes = block.problem, jit.target().lanes
        _, height, width = p.axes
        count = block.columns - (self.width.vectors - 1) * lanes if self.width.masked else None
        for i in loop(self.grid.height.outputs):
            y = patch.y + i * height.dilation
            jit.break_if(y >= height.outputs)
            for j in loop(self.grid.width.outputs):
                x = patch.x + j * width.dilation
                jit.break_if(x >= width.outputs)
                totals = [
                    outputs.at(i, j, vector * lanes).load(lanes) for vector in range(self.width.vectors)
                ]
                results = [view.at(patch.image, patch.z, y, x, 0) for view in p.results]
                finish_pixel(self.epilogue, FLOAT_DOT, totals, results, count)
