"""The ways to run a product, and which of them suits its sizes."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from tilework import jit
from tilework.cpu import blocks
from tilework.cpu.contraction import tile_height
from tilework.cpu.gemm.product import Panels, Product
from tilework.jit import Dot, Int, Truth, View, select

_WAYS = 8  # rows that collide in L1: so many it holds beside B
_LANE_SUM = 3  # instructions for each register, when several add up their lanes together


class Route(IntEnum):
    PANELS = 0  # outer products over panels of B, packed beforehand or as they are needed
    DIRECT = 1  # outer products over B where it lies: for few rows, or a small B
    DOTS = 2  # dot products along K: for few rows against a transposed B
    SWAPPED = 3  # PANELS on the transposed product, so that A and C are transposed instead of a large B
    NARROW = 4  # DOTS for so few columns that one tile takes them all
    WOVEN = 5  # NARROW for few rows, with the columns of a dense, narrow B taken apart in registers


def panel_vectors(target: jit.Target) -> int:
    """The tile's width. It and six rows fill three quarters of the registers."""
    return target.registers // 8


def _most_narrow(target: jit.Target) -> int:
    return target.lanes * 3 // 4


def is_narrow(target: jit.Target, dot: Dot, n: Int, k: Int) -> Truth:
    """Whether vectors along K take fewer instructions than a vector of columns that is partly empty."""
    steps = jit.ceil_div(k, dot.depth)
    # Beyond half a vector a tile has only two rows, which the second-level cache could not keep fed.
    is_fed = (n <= target.lanes // 2) | (4 * n * steps <= jit.cache_sizes().l1 * 2 // 3)
    along_k = n * (jit.ceil_div(steps, target.lanes) + _LANE_SUM)
    return (n <= _most_narrow(target)) & is_fed & (along_k < steps * 4 // 3)  # there, every step loads


class Method(NamedTuple):
    """What a route means for one class of product on one target."""

    route: Route
    target: jit.Target
    dot: Dot
    given: Product  # the class
    panels: Panels | None  # of B as it is given

    def orient(self, p: Product) -> Product:
        return p.transposed if self.route is Route.SWAPPED else p

    @property
    def template(self) -> Product:
        return self.orient(self.given)

    @property
    def along_k(self) -> bool:
        """Whether vectors run along K."""
        return self.route in (Route.DOTS, Route.NARROW, Route.WOVEN)

    @property
    def unit(self) -> int:
        """The columns of C in one register."""
        return 1 if self.along_k else self.target.lanes

    @property
    def nr(self) -> int:
        if self.route is Route.NARROW:
            return _most_narrow(self.target)
        if self.along_k:
            return min(2 * panel_vectors(self.target), self.target.lanes)
        return self.panels.width if self.panels else panel_vectors(self.target) * self.unit

    @property
    def mr(self) -> int:
        return tile_height(self.target, self.nr // self.unit)

    @property
    def stride(self) -> int:
        """The values of k that one step covers."""
        return self.dot.depth * self.target.lanes // self.unit

    @property
    def in_panels(self) -> bool:
        return self.route in (Route.PANELS, Route.SWAPPED)

    @property
    def packs_a(self) -> bool:
        a = self.template.views.a
        return not a.is_contiguous or (a.dtype is not self.dot.a and not self.along_k)

    @property
    def packs_b(self) -> bool:
        if self.route in (Route.DOTS, Route.NARROW):
            return not self.template.views.b.transposed.is_contiguous
        return self.in_panels and not self.panels

    @property
    def unpacks_c(self) -> bool:
        """Whether tiles leave their totals in scratch memory, for a pass that transposes them into C."""
        return self.route is Route.SWAPPED

    def height(self, registers: Int, p: Product) -> Int:
        """The rows of a tile that is `registers` wide. Two tiles share M evenly: a low one is slow."""
        height: Int = self.mr
        for width in reversed(range(1, self.nr // self.unit)):
            height = select(registers <= width, tile_height(self.target, width), height)
        if not (self.packs_a or self.along_k):
            height = select(
                rows_collide(p.views.a),
                jit.minimum(height, _WAYS),
                height,
            )
        return select((p.m > height) & (p.m < 2 * height), (p.m + 1) // 2, height)


def rows_collide(matrix: View) -> Truth:
    """Whether the rows of a matrix all fall into one or two sets of the first-level cache."""
    return matrix.strides[-2] % blocks.SAME_SETS == 0


def _for_plain_b(target: jit.Target, dot: Dot, p: Product) -> Int:
    """Reading B in place repeats any conversion for each tile, and its rows lie less well in the caches."""
    b, mr = p.views.b, tile_height(target, panel_vectors(target))
    in_place = p.m <= select(rows_collide(b), 2, 3) * mr
    if b.dtype is dot.b and dot.depth == 1:
        in_place = p.m <= select(rows_collide(b), 6, 12) * mr
        in_place |= jit.magnitude(b.strides[-2]) * p.k <= jit.cache_sizes().l2 // 4
    return select(in_place, int(Route.DIRECT), int(Route.PANELS))


def _for_narrow_b(target: jit.Target, p: Product) -> Int:
    """Dot products need B transposed, which few rows do not repay."""
    b = p.views.b
    is_dense = (b.strides[-2] == p.n * b.dtype.itemsize) & (p.n <= 2 * panel_vectors(target))
    in_place = select(is_dense, int(Route.WOVEN), int(Route.DIRECT))
    return select(p.m <= 6 * tile_height(target, panel_vectors(target)), in_place, int(Route.NARROW))


def _for_transposed_b(target: jit.Target, dot: Dot, template: Product, p: Product) -> Int:
    """Compares what the routes cost, in rows of plain multiplying."""
    steps = jit.ceil_div(p.k, dot.depth)
    transposing = 16  # one vector takes as long to transpose as 16 to multiply and add
    route: Int = int(Route.PANELS)
    padded = jit.round_up(p.m, target.lanes)
    turning_a = padded * transposing // jit.minimum(p.n, 512)  # for the route that wants it the other way
    is_turned = blocks.is_transposed(template.views.a)
    rows = p.m + transposing + (turning_a if is_turned else 0)
    if p.views.b.dtype is dot.a:  # else B would need a pass of its own all the same
        swapped = padded + padded * 2 * transposing // (steps + 1) + (0 if is_turned else turning_a)
        route, rows = select(swapped < rows, int(Route.SWAPPED), route), jit.minimum(swapped, rows)
    # Dot products load an operand for every other step, and end in a sum over the lanes.
    dots = p.m + p.m // 2 + p.m * 6 * target.lanes // (steps + 1)
    return select(dots <= rows, int(Route.DOTS), route)


def choose(target: jit.Target, dot: Dot, template: Product, p: Product) -> Int:
    """The route for a plain B of these sizes."""
    route: Int = int(Route.PANELS)
    narrow: Int = int(Route.NARROW)
    if template.views.b.is_contiguous:
        route, narrow = _for_plain_b(target, dot, p), _for_narrow_b(target, p)
    elif template.views.b.spacing:
        route = select(p.m <= 2 * tile_height(target, panel_vectors(target)), int(Route.DIRECT), route)
    elif blocks.is_transposed(template.views.b):
        route = _for_transposed_b(target, dot, template, p)
    return select(is_narrow(target, dot, p.n, p.k), narrow, route)
