"""Convolution, pooling and resizing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilework.errors import InvalidArguments, Unimplemented
from tilework.graph import build
from tilework.graph.nodes import Node, describe
from tilework.graph.ops.images import Lrn, Pool, Resample
from tilework.onnx.operators.registry import operator
from tilework.onnx.operators.site import Site, choose
from tilework.specs import resampling
from tilework.specs.window import MAX_RANK, Window

_PADDINGS = {"NOTSET": None, "VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def window(
    x: Node,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
) -> Window:
    if (rank := x.ndim - 2) > MAX_RANK:
        raise Unimplemented(f"{rank} spatial axes")
    named = choose("auto_pad", auto_pad, _PADDINGS)
    padding = named or [*zip(pads[:rank], pads[rank:], strict=True)] or 0
    is_ceil = bool(ceil_mode) and not named
    return Window.of("window", x.shape[2:], kernel_shape, strides or 1, padding, dilations or 1, is_ceil)


def conv_window(x: Node, weights: Node, kernel_shape: Sequence[int] = (), **options: Any) -> Window:
    if kernel_shape and tuple(kernel_shape) != weights.shape[2:]:
        raise InvalidArguments(
            f"kernel_shape {kernel_shape} differs from the weights' {describe(weights.shape)}"
        )
    return window(x, weights.shape[2:], **options)


@operator("Conv", like=window)
def conv(at: Site, x: Node, weights: Node, bias: Node | None = None, *, group: int, **options: Any) -> Node:
    return build.conv(x, weights, bias, conv_window(x, weights, **options), group)


@operator("ConvTranspose", like=window)
def conv_transpose(
    at: Site,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    group: int,
    auto_pad: str,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **options: Any,
) -> Node:
    given, slides = conv_window(x, weights, **options), []
    for axis, (slide, size) in enumerate(zip(given.axes, x.shape[2:], strict=True)):
        extra = output_padding[axis] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - given.rank] if output_shape else size * slide.stride
            total = (size - 1) * slide.stride + slide.extent + extra - wanted
            before = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
            slide = slide._replace(before=before, after=total - before)
        slides.append(slide._replace(after=slide.after - extra))
    return build.conv(x, weights, bias, Window(tuple(slides)), group, transposed=True)


@operator("MaxPool", like=window)
def max_pool(at: Site, x: Node, *, storage_order: int = 0, **options: Any) -> list[Node]:
    numbering = "tensor_by_columns" if storage_order else "tensor"
    return build.results(Pool("max", window(x, **options), numbering=numbering if at.wants(1) else None)(x))


def _overhangs(slides: Window, x: Node) -> bool:
    """Whether `ceil_mode` adds a window that reaches beyond the padding."""
    pairs = zip(slides.axes, x.shape[2:], strict=True)
    return slides.ceil_mode and any(axis.output_size(n, True) > axis.output_size(n) for axis, n in pairs)


@operator("AveragePool", like=window)
def average_pool(at: Site, x: Node, *, count_include_pad: int = 0, **options: Any) -> Node:
    slides = window(x, **options)
    if count_include_pad and any(axis.dilation > 1 for axis in slides.axes) and _overhangs(slides, x):
        # The standard counts a window's overhang and ONNX Runtime does not. PyTorch, whose exports show
        # which is meant, has no dilated windows.
        raise Unimplemented("count_include_pad for a dilated window that overhangs: its divisor is disputed")
    return Pool(f"avg_{'include' if count_include_pad else 'exclude'}_padding", slides)(x)


@operator("LpPool", like=window)
def lp_pool(at: Site, x: Node, *, p: float, **options: Any) -> Node:
    return Pool("lp", window(x, **options), p=p)(x)


@operator("LRN")
def lrn(at: Site, x: Node, *, size: int, alpha: float, beta: float, bias: float) -> Node:
    return Lrn(size, alpha, beta, bias, (size - 1) // 2)(x)


def _scaled(size: int, scale: float) -> int:
    """A whole scale, or the inverse of a power of two, leaves a size symbolic."""
    if not 0 < scale < math.inf:
        raise InvalidArguments(f"scales must be positive, got {scale}")
    numerator, denominator = scale.as_integer_ratio()
    return (
        size * numerator // denominator
        if denominator <= 1024
        else int(np.float32(scale) * np.float32(int(size)))
    )


@operator("Resize")
def resize(
    at: Site,
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    size: Node | None = None,
    *,
    mode: str,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "floor",
    cubic_coeff_a: float = -0.75,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Node:
    if antialias or (exclude_outside and mode == "cubic"):
        raise Unimplemented("antialias and exclude_outside")
    rules = (
        choose("mode", mode, {name: name for name in resampling.TAPS}),
        choose(
            "coordinate_transformation_mode",
            coordinate_transformation_mode,
            {n: n for n in resampling.COORDINATES},
        ),
        nearest_mode,
    )
    along = [build.axis_of(x, axis) for axis in axes] or range(x.ndim)
    factors: dict[int, float] = {}
    if size and size.size:
        lengths = dict(zip(along, at.numbers(size), strict=True))
        policies = {"stretch": None, "not_larger": min, "not_smaller": max}
        if pick := choose("keep_aspect_ratio_policy", keep_aspect_ratio_policy, policies):
            factors = dict.fromkeys(along, pick(lengths[axis] / x.shape[axis] for axis in along))
            lengths = {axis: int(factors[axis] * x.shape[axis] + 0.5) for axis in along}
    else:
        factors = dict(zip(along, at.array((roi if at.version < 11 else scales) or ()).tolist(), strict=True))
        lengths = {axis: _scaled(x.shape[axis], factors[axis]) for axis in along}
    if rules[1] == "align_corners" and any(n % 1 and n * x.shape[a] % 1 for a, n in factors.items()):
        raise Unimplemented("align_corners with a scale that gives no whole size")
    return _resampled(x, lengths, factors, rules, cubic_coeff_a)


def _resampled(
    x: Node, lengths: dict[int, int], factors: dict[int, float], rules: tuple[str, str, str], cubic_a: float
) -> Node:
    """The kernel resizes the axes after N and C, so any others are brought there."""
    changed = [a for a, n in sorted(lengths.items()) if factors.get(a, 1) != 1 or n != x.shape[a]]
    if not changed:
        return x
    if 0 in (shape := [lengths.get(axis, n) for axis, n in enumerate(x.shape)]):
        return build.full(shape, 0, x.dtype)
    if len(changed) > MAX_RANK:
        raise Unimplemented(f"resizing {len(changed)} axes")
    is_image = changed[0] >= 2 and x.ndim - 2 <= MAX_RANK
    spatial = [*range(2, x.ndim)] if is_image else changed
    order = [*(axis for axis in range(x.ndim) if axis not in spatial), *spatial]
    moved, size = build.permute(x, order), tuple(lengths.get(axis, x.shape[axis]) for axis in spatial)
    image = moved if is_image else build.reshape(moved, (1, -1, *moved.shape[-len(spatial) :]))
    scales = tuple(factors.get(axis, 1.0) for axis in spatial) if factors else None
    result = build.reshape(
        Resample(size, *rules, scales, cubic_a)(image), (*moved.shape[: -len(size)], *size)
    )
    return build.permute(result, map(order.index, range(x.ndim)))


@operator("Upsample")
def upsample(at: Site, x: Node, scales: Node | Sequence[float], *, mode: str) -> Node:
    factors = dict(zip(range(x.ndim), at.array(scales).tolist(), strict=True))
    lengths = {axis: _scaled(x.shape[axis], factor) for axis, factor in factors.items()}
    return _resampled(x, lengths, factors, (mode, "asymmetric", "floor"), -0.75)


@operator("GridSample")
def grid_sample(at: Site, x: Node, grid: Node, *, mode: str, padding_mode: str, align_corners: int) -> Node:
    modes = {name: name.removeprefix("bi") for name in ("nearest", "linear", "bilinear", "cubic", "bicubic")}
    padding = choose("padding_mode", padding_mode, {name: name for name in ("zeros", "border", "reflection")})
    return build.grid_sample(x, grid, choose("mode", mode, modes), padding, bool(align_corners))
