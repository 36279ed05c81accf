"""The step that transforms weights, from panels of taps to panels of points."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu.conv.stage import Pieces
from tilework.cpu.conv.winograd import schemes
from tilework.cpu.conv.winograd.patches import Grid
from tilework.jit import ADDRESS, Int, Pointer, Value, View
from tilework.layout import RUNTIME, f32

_CYCLES_PER_VECTOR = 4  # that is written


class Slabs(NamedTuple):
    """A slab is the input channels by columns that one panel has for one tap."""

    panels: Int
    depth: Int  # the taps along it
    elements: Int  # in a slab
    taps: Pointer  # by panel, depth, height, width and element
    points: Pointer  # by panel, point, depth and element


ANY_SLABS = Slabs(RUNTIME, RUNTIME, RUNTIME, ADDRESS, ADDRESS)


@dataclass(frozen=True)
class TransformWeights(Pieces[Slabs]):
    grid: Grid
    per_task = 2048  # elements of each tap
    name = "winograd_weights"

    def cycles(self, slabs: Slabs, lanes: int) -> Int:
        return slabs.panels * slabs.depth * slabs.elements // lanes * self.grid.weights * _CYCLES_PER_VECTOR

    def extent(self, slabs: Slabs) -> tuple[Int, Int]:
        return slabs.panels * slabs.depth, slabs.elements

    def run(self, slabs: Slabs, plane: Value, first: Value, stop: Int) -> None:
        (height, width), slab = self.grid, slabs.elements * 4
        taps = View(
            slabs.taps + plane * height.kernel * width.kernel * slab, f32, (width.kernel * slab, slab, 4)
        )
        panel = slabs.points + plane // slabs.depth * self.grid.weights * slabs.depth * slab
        points = View(panel + plane % slabs.depth * slab, f32, (slabs.depth * slab, 4))
        transform_taps(self.grid, taps, points, first, stop)


def transform_taps(grid: Grid, taps: View, points: View, first: Int, stop: Int) -> None:
    """Some elements of `taps` by height, width and element, into `points` by point and element."""
    lanes = jit.target().lanes
    for element in jit.loop(first, stop, lanes):
        place = points.at(element)

        def load(y: int, x: int) -> Value:
            return taps.at(y, x, element).load(lanes)  # noqa: B023

        for values in schemes.transform(grid.height.weights, grid.width.weights, load):
            for value in values:
                place.store(value)
                place = place.at(1, 0)
