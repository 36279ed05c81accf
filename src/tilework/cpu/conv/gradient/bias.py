"""The bias's gradient: diff_dst summed over its pixels, a block at a time while they are in the cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu.conv.gradient.block import Span
from tilework.cpu.conv.gradient.products import Outlet, widened
from tilework.cpu.conv.stage import Stage
from tilework.jit import ADDRESS, Int, Var, View, loop
from tilework.layout import RUNTIME, DataType, f32

VECTORS = 4  # side by side: enough to hide the latency of a sum


class Pixels(NamedTuple):
    """The arguments of the stage. Views start at the group."""

    diff_dst: View  # by pixel and channel
    pixels: Span
    channels: Span
    totals: View
    result: View
    adds: Int
    finishes: Int

    @classmethod
    def of(cls, diff_dst: DataType, result: DataType) -> Pixels:
        span, image = Span(RUNTIME, RUNTIME), View(ADDRESS, diff_dst, (RUNTIME, diff_dst.itemsize))
        totals, sums = View(ADDRESS, f32, (0, 4)), View(ADDRESS, result, (result.itemsize,))
        return cls(image, span, span, totals, sums, RUNTIME, RUNTIME)


@dataclass(frozen=True)
class SumPixels(Stage[Pixels]):
    columns: int  # of a tile
    name = "conv_gradient_bias"

    def run(self, block: Pixels) -> None:
        lanes, (first, length) = jit.target().lanes, block.channels
        for column in loop(0, length, self.columns):
            channel = first + jit.minimum(column, length - self.columns)
            sums = [Var(jit.constant(0, f32, lanes)) for _ in range(0, self.columns, lanes)]
            for pixel in loop(block.pixels.first, block.pixels.stop):
                for total, value in zip(
                    sums, widened(block.diff_dst.at(pixel, channel), self.columns), strict=True
                ):
                    total.value += value
            results = [block.result.at(channel)]
            outlet = Outlet(block.totals.at(column), results, self.columns, block.adds, block.finishes)
            outlet.take([[total.value for total in sums]])
