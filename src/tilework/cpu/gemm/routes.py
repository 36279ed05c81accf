"""The three ways to run a product, and which of them suits its sizes."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from tilework import jit
from tilework.cpu import blocks
from tilework.cpu.contraction import tile_height
from tilework.cpu.gemm.product import Panels, Product
from tilework.jit import Dot, Int, Truth


class Route(IntEnum):
    PANELS = 0  # outer products over panels of B, packed beforehand or as they are needed
    DIRECT = 1  # outer products over B where it lies: for few rows, or a small B
    DOTS = 2  # dot products along K: for few columns, or few rows against a transposed B


def panel_vectors(target: jit.Target) -> int:
    """The tile's width. It and six rows fill three quarters of the registers."""
    return target.registers // 8


def dot_columns(target: jit.Target) -> int:
    return min(2 * panel_vectors(target), target.lanes)


def is_narrow(target: jit.Target, dot: Dot, n: Int, k: Int) -> Truth:
    """Whether a vector of columns would be half empty, while a vector along K would be full."""
    return (n <= target.lanes // 2) & (k >= 2 * target.lanes * dot.depth)


class Method(NamedTuple):
    """What a route means for one class of product on one target."""

    route: Route
    target: jit.Target
    dot: Dot
    template: Product
    panels: Panels | None  # of B as it is given

    @property
    def unit(self) -> int:
        """The columns of C in one register."""
        return 1 if self.route is Route.DOTS else self.target.lanes

    @property
    def nr(self) -> int:
        if self.route is Route.DOTS:
            return dot_columns(self.target)
        return self.panels.width if self.panels else panel_vectors(self.target) * self.unit

    @property
    def mr(self) -> int:
        return tile_height(self.target, self.nr // self.unit)

    @property
    def stride(self) -> int:
        """The values of k that one step covers."""
        return self.dot.depth * self.target.lanes // self.unit

    @property
    def packs_a(self) -> bool:
        a = self.template.a
        return not a.is_contiguous or (a.dtype is not self.dot.a and self.route is not Route.DOTS)

    @property
    def packs_b(self) -> bool:
        if self.route is Route.DOTS:
            return not self.template.b.transposed.is_contiguous
        return self.route is Route.PANELS and not self.panels

    def height(self, registers: Int) -> Int:
        """The rows of a tile that is `registers` wide."""
        height: Int = self.mr
        for width in reversed(range(1, self.nr // self.unit)):
            height = jit.select(registers <= width, tile_height(self.target, width), height)
        return height


def choose(target: jit.Target, dot: Dot, template: Product, panels: Panels | None, p: Product) -> Int:
    """The route for these sizes. With packed weights it depends on N and K alone."""
    if panels:
        return int(Route.PANELS)
    mr = tile_height(target, panel_vectors(target))
    route: Int = int(Route.PANELS)
    if template.b.is_contiguous:
        # Reading in place repeats any conversion for each tile, and a B past the cache streams badly.
        as_stored = template.b.dtype is dot.b and dot.depth == 1
        cached = abs(p.b.strides[-2]) * p.k <= jit.cache_sizes().l2 // 4
        route = jit.select((p.m <= 2 * mr) | cached if as_stored else p.m <= mr, int(Route.DIRECT), route)
    elif blocks.is_transposed(template.b):
        # Summing the lanes costs as much as 60 steps for each row; transposing B costs about 6 rows.
        route = jit.select(p.m * 8 * dot.depth <= jit.minimum(p.k, 256 * dot.depth), int(Route.DOTS), route)
    return jit.select(is_narrow(target, dot, p.n, p.k), int(Route.DOTS), route)
