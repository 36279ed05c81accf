"""Sampling at a grid of positions: each tap is one gather, and the taps' weighted sum is one formula."""

import itertools
import math
from collections.abc import Callable

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import BINARY, Expr
from tilework.graph.build.arithmetic import apply, cast
from tilework.graph.build.indexing import Indexed
from tilework.graph.build.leaves import scalar
from tilework.graph.build.shapes import reshape, select, unsqueeze
from tilework.graph.nodes import Node, describe
from tilework.layout import boolean, f32, f64, s32, s64

_CUBIC_A = -0.75


def _cubic(distance: Expr) -> Expr:
    d, a = abs(distance), _CUBIC_A
    return expr.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a)


# The rounding that finds the first tap, each tap's offset from there, and its weight by its distance.
_Mode = tuple[str, range, Callable[[Expr], Expr]]
_MODES: dict[str, _Mode] = {
    "nearest": ("round", range(1), lambda distance: expr.constant(1)),
    "linear": ("floor", range(2), lambda distance: 1 - abs(distance)),
    "cubic": ("floor", range(-1, 3), _cubic),
}


def _inside(x: Expr, size: Expr) -> Expr:
    return expr.apply("min", expr.apply("max", x, 0), size - 1)


def _reflected(x: Expr, size: Expr, align_corners: bool) -> Expr:
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    folded = abs(expr.apply("mod", x - low + span, 2 * span) - span) + low
    return _inside(expr.where(span > 0, folded, 0), size)


def _flattened(outer: Expr, size: Expr, inner: Expr) -> Expr:
    return expr.where(expr.apply("min", outer, inner) < 0, -1, outer * size + inner)


def _with_tap(total: Expr, pixel: Expr, is_inside: Expr, *shares: Expr) -> Expr:
    """A weight of 0 would not do for a tap that is outside: the pixel read in its place may not be finite."""
    return total + math.prod(shares, start=expr.where(is_inside, pixel, 0))


def grid_sample(x: Node, grid: Node, mode: str, padding: str, align_corners: bool) -> Node:
    """`x` is [N, C, ...]. `grid` is [N, ..., axes], with positions from -1 to 1, the last axis first."""
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.ndim - 2):
        raise InvalidArguments(f"the grid {describe(grid.shape)} does not fit the image {describe(x.shape)}")
    rounding, offsets, weight = _MODES[mode]
    paddings: dict[str, Callable[[Expr, Expr], Expr]] = {
        "zeros": lambda x, size: x,
        "border": _inside,
        "reflection": lambda x, size: _reflected(x, size, align_corners),
    }
    padded, pads_taps = paddings[padding], mode == "cubic"  # the other modes pad the position
    wide = f64 if x.dtype is f64 else f32

    def tap(axis: int, offset: int) -> tuple[Node, Node]:
        """Its index along a spatial axis, or -1 if it is outside, and its weight."""

        def position(g: Expr, size: Expr) -> Expr:
            exact = (g + 1) / 2 * (size - 1) if align_corners else ((g + 1) * size - 1) / 2
            return exact if pads_taps else padded(exact, size)

        def index(g: Expr, size: Expr) -> Expr:
            place = expr.apply(rounding, position(g, size)) + offset
            place = padded(place, size) if pads_taps else place
            return expr.where(BINARY["eq"](place, _inside(place, size)), place, -1)

        def share(g: Expr, size: Expr) -> Expr:
            return weight(position(g, size) - expr.apply(rounding, position(g, size)) - offset)

        operands = unsqueeze(select(grid, -1, -1 - axis), 1), scalar(x.shape[2 + axis], wide)
        return apply(index, *operands, dtype=s32), apply(share, *operands, dtype=wide)

    planes = reshape(x, (*x.shape[:2], math.prod(x.shape[2:])))
    axes = [2, 0, 1, *[None] * (x.ndim - 2)]
    total = scalar(0, wide)
    for taps in itertools.product(*([tap(axis, n) for n in offsets] for axis in range(x.ndim - 2))):
        indices, shares = zip(*taps, strict=True)
        flat = indices[0]
        for size, index in zip(x.shape[3:], indices[1:], strict=True):
            flat = apply(_flattened, flat, size, index, dtype=s64)
        pixels = Indexed(planes, planes, axes, [flat]).gather()
        is_inside = apply(lambda flat: flat >= 0, flat, dtype=boolean)
        total = apply(_with_tap, total, pixels, is_inside, *shares)
    return cast(total, x.dtype)
