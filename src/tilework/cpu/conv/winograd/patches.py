"""The grid of patches that covers a convolution's outputs.

With a dilation, a patch takes outputs that lie as far apart as the taps, and neighbouring patches interleave.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tilework import jit
from tilework.cpu.conv.problem import Problem, Sweep
from tilework.cpu.conv.winograd.schemes import Scheme
from tilework.cpu.tensors import product, runs
from tilework.jit import Int, Value


class Patch(NamedTuple):
    """Its first output."""

    image: Int
    z: Int
    y: Int
    x: Int


class Grid(NamedTuple):
    height: Scheme
    width: Scheme

    @property
    def points(self) -> int:
        return self.height.points * self.width.points

    @property
    def weights(self) -> int:
        """The matrices that the points are multiplied with."""
        return self.height.distinct_weights * self.width.distinct_weights

    def products(self) -> list[tuple[int, int]]:
        """Each matrix in turn with each of its points."""
        pairs = itertools.product(self.height.weight_of_point, self.width.weight_of_point)
        return sorted((y * self.width.distinct_weights + x, point) for point, (y, x) in enumerate(pairs))

    def sizes(self, batch: Int, axes: tuple[Sweep, ...]) -> tuple[Int, ...]:
        return batch, axes[0].outputs, *map(patches_along, self, axes[1:])

    def patches(self, batch: Int, axes: tuple[Sweep, ...]) -> Int:
        return product(self.sizes(batch, axes))

    def walk(self, p: Problem, top: Int, count: Int) -> Iterator[tuple[Value, Patch]]:
        """Loops over a block of patches, and counts them."""
        sizes, done = self.sizes(p.batch, p.axes), jit.Var(0)
        for (image, z, row, first), length in runs(sizes, top, top + count, sizes[-1]):
            y = _start(row, self.height, p.axes[1])
            for column in jit.loop(first, first + length):
                yield done.value, Patch(image, z, y, _start(column, self.width, p.axes[2]))
                done.value += 1


def patches_along(scheme: Scheme, axis: Sweep) -> Int:
    span = scheme.outputs * axis.dilation
    return axis.outputs // span * axis.dilation + jit.minimum(axis.outputs % span, axis.dilation)


def _start(number: Int, scheme: Scheme, axis: Sweep) -> Int:
    return number * scheme.outputs - number % axis.dilation * (scheme.outputs - 1)
