"""The method for one channel in each group. An item is a few neighbouring pixels of a row.

A tile holds a total for each of some taps, and walks down a narrow strip of the image. It thus loads each
input once for all the taps of a row, and finds it in L1 for the rows below.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.contraction import Totals
from tilework.cpu.conv.finish import Variables, values, variables
from tilework.cpu.conv.gradient.block import Block, Extent, Size, Span
from tilework.cpu.conv.gradient.products import Outlet, add_products, widened
from tilework.cpu.conv.gradient.streams import footprint
from tilework.cpu.conv.problem import Problem
from tilework.cpu.conv.stage import Stage
from tilework.cpu.implementation import require
from tilework.cpu.tensors import product, runs
from tilework.jit import FLOAT_DOT, Int, Value, Var, View, ceil_div, loop, minimum, select, when
from tilework.runtime.kernels import Kernel
from tilework.specs.window import Slide

_ROWS = 16  # in a block
_WIDEST = 8  # of a strip: a wider one shares few more loads
_CYCLES_PER_ROW, _CYCLES_PER_WALK = 4, 40
_CROWDED = 128  # channels. Pixels of a multiple share few sets of L1, and a tile of one vector the fewest


@dataclass(frozen=True)
class Depthwise:
    target: jit.Target
    across: Slide
    width: int  # of the first strips. The others are one narrower
    height: int  # the rows of the kernel that a tile holds
    channels: int
    kept: int = 0  # rows of inputs that stay in registers for the next row of outputs
    pitches: tuple[int, int] | None = None  # of the pixels of diff_dst and src, if they are compiled in
    prefetches: bool = False
    name = "depthwise"
    depth = 0
    is_by_tap = True

    @classmethod
    def all(cls, p: Problem, across: Slide, target: jit.Target) -> list[Depthwise]:
        require(p.groups > 1 and p.inputs == p.outputs == 1, "there is one group, or it has several channels")
        (kernel, stride, dilation), columns = map(jit.known, p.axes[1][2:5]), p.axes[2].outputs

        def widest(vectors: int, height: int, kept: int = 0) -> list[Depthwise]:
            channels, room = min(jit.known(p.groups), vectors * target.lanes), target.registers // vectors - 2
            if height * across.kernel > room:  # before counting registers, which visits every tap
                return []
            tiles = (cls(target, across, width, height, channels, kept) for width in range(1, _WIDEST + 1))
            return [tile for tile in tiles if tile.registers <= room and tile.cuts(columns)][-2:]

        is_far = 4 * p.groups * p.pixels * stride * across.stride > jit.cache_sizes().l3 // 4
        require(stride == 1 or not is_far, "a large image is better read in order if windows share little")
        # In several passes, two vectors would overflow L1.
        methods = [*widest(1, kernel), *widest(2, kernel), *widest(1, 1)]
        methods += widest(1, kernel, kept=kernel - 1) if stride == dilation == 1 < kernel else []
        require(methods, "the registers cannot hold a row of the kernel")
        return methods

    @property
    def registers(self) -> int:
        """For each vector of channels."""
        return self.height * self.across.kernel + self.kept * len(self.readers(self.width)) + self.width

    def cuts(self, columns: Int) -> jit.Truth:
        """Whether strips of this width, and of one less, can make up the row."""
        return ceil_div(columns, self.width) * (self.width - 1) < columns

    def for_images(self, p: Problem) -> Depthwise:
        dst, src = (jit.known(image.strides[3]) for image in (p.results[0], p.src))
        pitches = (dst, src) if type(dst) is type(src) is int else None
        return replace(self, pitches=pitches, prefetches=footprint(p) > jit.cache_sizes().l3 // 4)

    @property
    def tile(self) -> Size:
        return Size(self.height * self.across.kernel, self.channels)

    def sizes(self, p: Problem) -> tuple[Int, ...]:
        """The axes of the items: images, planes, strips and rows."""
        depth, height, width = (axis.outputs for axis in p.axes)
        return p.batch, depth, ceil_div(width, self.width), height

    def wide_strips(self, p: Problem) -> Int:
        return p.axes[2].outputs - self.sizes(p)[2] * (self.width - 1)

    @property
    def vectors(self) -> int:
        return -(-self.channels // self.target.lanes)

    def extent(self, p: Problem) -> Extent:
        return Extent(product(self.sizes(p)), 1, 1, Size(p.taps, p.groups))

    def largest(self, p: Problem) -> tuple[Int, Size]:
        return _ROWS, self.extent(p).size

    def table_lines(self, p: Problem) -> Int:
        return 0

    def channels_read(self, block: Block) -> tuple[Span, Span]:
        return block.columns, block.columns

    def readers(self, width: int) -> dict[int, list[tuple[int, int]]]:
        """For each input of a strip's row, the pixels that read it and by which tap."""
        found: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(width):
            for tap in range(self.across.kernel):
                found.setdefault(pixel * self.across.stride + tap * self.across.dilation, []).append(
                    (pixel, tap)
                )
        return dict(sorted(found.items()))

    def cycles(self, p: Problem) -> Int:
        (batch, depth, strips, height), kernel = self.sizes(p), self.across.kernel

        def row(width: int) -> int:
            """Two loads or two products start in a cycle, and a total is ready again after four."""
            loads = width + (self.height - self.kept) * len(self.readers(width))
            steps = width * max(self.height * kernel * self.vectors, 8) + loads * self.vectors
            return steps // 2 + 2 * width * self.vectors + self.height * _CYCLES_PER_ROW  # with what L2 sends

        wide = self.wide_strips(p)
        plane = (
            height * (wide * row(self.width) + (strips - wide) * row(self.width - 1))
            + strips * _CYCLES_PER_WALK
        )
        plane += select(p.groups % _CROWDED == 0, plane // (3 * (self.vectors + self.kept)), 0)
        return batch * depth * plane * (p.taps // self.tile.rows) * ceil_div(p.groups, self.channels)

    def stages(self, template: Block) -> Sequence[Kernel]:
        return [Accumulate(template, self)]


class _Strip(NamedTuple):
    """Some rows of one, from a tile's first channel on."""

    image: Int
    z: Int
    rows: Span
    x: Int
    channel: Int


def _assign(held: Sequence[Var[Value]], vectors: Sequence[Value]) -> None:
    for variable, vector in zip(held, vectors, strict=True):
        variable.value = vector


@dataclass(frozen=True)
class Accumulate(Stage[Block]):
    method: Depthwise

    @property
    def name(self) -> str:
        return f"conv_gradient_depthwise_{self.method.tile.rows}x{self.method.width}"

    def run(self, block: Block) -> None:
        method, items, columns, done = self.method, block.items, block.columns, Var(0)
        sizes, wide = method.sizes(block.problem), method.wide_strips(block.problem)
        for (image, z, number, top), length in runs(sizes, items.first, items.stop, sizes[-1]):
            adds, done.value = block.adds + done.value, done.value + length
            finishes = select(done.value == items.length, block.finishes, 0)
            x = number * (method.width - 1) + minimum(number, wide)
            for column in loop(0, columns.length, method.channels):
                channel = columns.first + minimum(column, columns.length - method.channels)
                strip = _Strip(image, z, Span(top, length), x, channel)
                for row in loop(0, block.rows.length, method.tile.rows):
                    tap = block.rows.first + row
                    results = [block.result.at(tap + i, channel) for i in range(jit.known(method.tile.rows))]
                    outlet = Outlet(block.totals.at(row, column), results, method.channels, adds, finishes)
                    outlet.take(self._sums(block, strip, number < wide, tap))

    def _sums(self, block: Block, strip: _Strip, is_wide: jit.Truth, tap: Int) -> Totals:
        method = self.method
        sums = variables(contraction.zeros(FLOAT_DOT, jit.known(method.tile.rows), method.vectors))
        with when(is_wide):
            self._walk(block, strip, method.width, tap, sums)
        if method.width > 1:
            with jit.otherwise():
                self._walk(block, strip, method.width - 1, tap, sums)
        return values(sums)

    def _walk(self, block: Block, strip: _Strip, width: int, first_tap: Int, sums: Variables) -> None:
        p, method, (image, z, rows, x, channel) = block.problem, self.method, strip
        (depth, height, row), slide, readers = p.axes, method.across, method.readers(width)
        tap_z, tap_y = first_tap // slide.kernel // height.kernel, first_tap // slide.kernel % height.kernel
        from_z, from_x = depth.reads(z, tap_z), row.reads(x)
        images = p.results[0].at(image, z, 0, x, channel), p.src.at(image, from_z, 0, from_x, channel)
        diff_dst, src = (
            view._replace(strides=(view.strides[2], pitch, view.strides[4]))
            for view, pitch in zip(
                images, method.pitches or [each.strides[3] for each in images], strict=True
            )
        )
        certain = range(slide.before, max(readers) - slide.after + 1)  # wherever the strip lies
        exists = {offset: row.holds(from_x + offset) for offset in readers if offset not in certain}

        def read(from_y: Int, offset: int) -> list[Value]:
            pixel = src.at(from_y, offset, 0)
            if offset in exists:
                pixel = pixel._replace(base=pixel.base.if_else(exists[offset], block.padding))
            return widened(pixel, method.channels)

        def read_or_zeros(from_y: Int) -> Variables:
            line = variables(contraction.zeros(FLOAT_DOT, len(readers), method.vectors))
            with when(depth.holds(from_z) & height.holds(from_y)):
                for offset, held in zip(readers, line, strict=True):
                    _assign(held, read(from_y, offset))
            return line

        kept = [read_or_zeros(height.reads(rows.first, i)) for i in range(method.kept)]
        for y in loop(rows.first, select(depth.holds(from_z), rows.stop, 0)):
            lines = [height.reads(y, tap_y + i) for i in range(method.height)]
            if method.prefetches:
                with when(tap_y + method.height == height.kernel):
                    self._fetch_beside(diff_dst.at(y, 0, 0), width, channel)
                    for from_y in lines[-slide.stride :] if slide.stride <= slide.kernel else ():
                        fresh = src.at(from_y, slide.extent - slide.stride, 0)
                        self._fetch_beside(fresh, width * slide.stride, channel)
            gradient = [widened(diff_dst.at(y, 0, 0).at(pixel, 0), method.channels) for pixel in range(width)]
            for i, from_y in enumerate(lines):
                held = kept and values(kept[i] if i < method.kept else read_or_zeros(from_y))
                with when(bool(held) or height.holds(from_y)):
                    for number, (offset, uses) in enumerate(readers.items()):
                        inputs = held[number] if held else read(from_y, offset)
                        for reader, j in uses:
                            add_products(sums[i * slide.kernel + j], gradient[reader], inputs)
                        if kept and i:
                            _assign(kept[i - 1][number], inputs)

    def _fetch_beside(self, line: View, pixels: int, channel: Int) -> None:
        """No hardware prefetcher follows the walk. Each tile asks for a share of the next strip's row."""
        share = line.at(pixels, channel * (pixels - 1)).base
        for offset in range(0, pixels * self.method.channels * line.dtype.itemsize, jit.CACHE_LINE):
            (share + offset).prefetch(level=2)
