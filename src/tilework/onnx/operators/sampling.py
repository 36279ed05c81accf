"""GridSample: each tap is one gather of all channels, and the taps' weighted sum is one formula."""

import itertools
import math
from collections.abc import Callable

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import BINARY, Expr
from tilework.graph import build
from tilework.graph.nodes import Node, describe
from tilework.layout import f32, s32
from tilework.onnx.operators.registry import operator
from tilework.onnx.operators.site import Site, choose

_CUBIC_A = -0.75


def _cubic(distance: Expr) -> Expr:
    d, a = abs(distance), _CUBIC_A
    return expr.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a)


# The rounding that finds the first tap, each tap's offset from there, and its weight by its distance.
_Mode = tuple[str, range, Callable[[Expr], Expr]]
_LINEAR: _Mode = ("floor", range(2), lambda distance: 1 - abs(distance))
_CUBIC: _Mode = ("floor", range(-1, 3), _cubic)
_MODES: dict[object, _Mode] = {
    "nearest": ("round", range(1), lambda distance: distance * 0 + 1),
    **dict.fromkeys(("linear", "bilinear"), _LINEAR),
    **dict.fromkeys(("cubic", "bicubic"), _CUBIC),
}


def _inside(x: Expr, size: Expr) -> Expr:
    return expr.apply("min", expr.apply("max", x, 0), size - 1)


def _reflected(x: Expr, size: Expr, align_corners: int) -> Expr:
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    folded = abs(expr.apply("mod", x - low + span, 2 * span) - span) + low
    return _inside(expr.where(span > 0, folded, 0), size)


@operator("GridSample")
def grid_sample(at: Site, x: Node, grid: Node, *, mode: str, padding_mode: str, align_corners: int) -> Node:
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.ndim - 2):
        raise InvalidArguments(f"the grid {describe(grid.shape)} does not fit the image {describe(x.shape)}")
    rounding, offsets, weight = choose("mode", mode, _MODES)
    paddings: dict[object, Callable[[Expr, Expr], Expr]] = {
        "zeros": lambda x, size: x,
        "border": _inside,
        "reflection": lambda x, size: _reflected(x, size, align_corners),
    }
    padded = choose("padding_mode", padding_mode, paddings)

    def tap(axis: int, offset: int) -> tuple[Node, Node]:
        """Its index along a spatial axis, and its weight."""

        def position(g: Expr, size: Expr) -> Expr:
            exact = (g + 1) / 2 * (size - 1) if align_corners else ((g + 1) * size - 1) / 2
            return exact if len(offsets) > 2 else padded(exact, size)

        def place(g: Expr, size: Expr) -> Expr:
            return expr.apply(rounding, position(g, size)) + offset

        def share(g: Expr, size: Expr) -> Expr:
            at = padded(place(g, size), size)
            return expr.where(
                BINARY["eq"](at, _inside(at, size)), weight(position(g, size) - place(g, size)), 0
            )

        operands = build.select(grid, -1, -1 - axis), build.scalar(x.shape[2 + axis], f32)
        index = build.apply(lambda g, size: _inside(padded(place(g, size), size), size), *operands, dtype=s32)
        return index, build.unsqueeze(build.apply(share, *operands, dtype=f32), -1)

    images = build.reshape(build.iota(x.shape[0], s32), (x.shape[0], *(1,) * (x.ndim - 2)))
    total = build.scalar(0, f32)
    for taps in itertools.product(*([tap(axis, n) for n in offsets] for axis in range(x.ndim - 2))):
        indices, shares = zip(*taps, strict=True)
        pixels = build.index(x, [images, None, *indices]).gather()
        total = build.apply(
            lambda total, pixel, *shares: total + math.prod(shares, start=pixel), total, pixels, *shares
        )
    return build.cast(build.permute(total, (0, -1, *range(1, x.ndim - 1))), x.dtype)
