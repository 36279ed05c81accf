"""The operations that know a channel axis. They work on [N, C, ...], a view of either format."""

import math
from typing import Literal, TypeAlias

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import rows
from tilework.graph import build
from tilework.graph.api.schema import Floats, Ints
from tilework.graph.nodes import Node, describe
from tilework.graph.ops.images import Conv, Pool, Resample
from tilework.layout import DataType, f32
from tilework.specs.window import Window, per_axis

Format: TypeAlias = Literal["NXC", "NCX"]
AutoPad: TypeAlias = Literal["none", "same_upper", "same_lower", "valid"]
Geometry: TypeAlias = tuple[Ints, Ints, Ints, Ints, AutoPad]  # strides, both paddings, dilations
Rounding: TypeAlias = Literal["floor", "ceil"]
Accumulation: TypeAlias = Literal[
    "strict", "relaxed", "any", "f32", "s32", "f16"
]  # a leave that is not taken


def channels_first(x: Node, data_format: Format) -> Node:
    if x.ndim < 2:
        raise InvalidArguments(f"expected the axes {data_format}, got the shape {describe(x.shape)}")
    return x if data_format == "NCX" else build.permute(x, (0, -1, *range(1, x.ndim - 1)))


def restored(x: Node, data_format: Format) -> Node:
    return x if data_format == "NCX" else build.permute(x, (0, *range(2, x.ndim), 1))


def _per_channel(x: Node, values: Node) -> Node:
    if values.shape != x.shape[1:2]:
        raise InvalidArguments(f"{x.shape[1]} channels need as many values, got {describe(values.shape)}")
    return build.reshape(values, (x.shape[1], *(1,) * (x.ndim - 2)))


def window_over(
    x: Node, kernel: Ints, strides: Ints, begin: Ints, end: Ints, dilations: Ints, auto_pad: AutoPad
) -> Window:
    if auto_pad == "none" and len(begin) != len(end):
        raise InvalidArguments(f"pads_begin {begin} and pads_end {end} differ in length")
    padding = [*zip(begin, end, strict=True)] if auto_pad == "none" else auto_pad.removesuffix("_upper")
    return Window.of("window", x.shape[2:], kernel, strides, padding, dilations)


def transposed_window(x: Node, kernel: Ints, geometry: Geometry, output_padding: Ints) -> Window:
    strides, pads_begin, pads_end, dilations, auto_pad = geometry
    is_same = auto_pad.startswith("same")
    window = window_over(
        x, kernel, strides, pads_begin, pads_end, dilations, "valid" if is_same else auto_pad
    )
    axes = []
    for axis, more in zip(
        window.axes, per_axis("window", "output_padding", output_padding, window.rank, 0), strict=True
    ):
        if is_same:  # the result is `stride` times as long
            total = max(axis.extent - axis.stride, 0)
            before = total // 2 if auto_pad == "same_upper" else total - total // 2
            axis = axis._replace(before=before, after=total - before)
        axes.append(axis._replace(after=axis.after - more))
    return Window(tuple(axes))


def convolved(
    dtype: DataType, x: Node, weights: Node, bias: Node | None, window: Window, groups: int, transposed: bool
) -> Node:
    if groups < 1:
        raise InvalidArguments(f"groups must be at least 1, got {groups}")
    y = Conv(f32 if bias else dtype, window, groups, transposed)(x, weights)
    return build.apply(lambda y, b: y + b, y, _per_channel(y, bias), dtype=dtype) if bias else y


def spatial_last(weights: Node, weights_format: str) -> Node:
    return build.permute(weights, (-1, -2, *range(weights.ndim - 2))) if weights_format[0] == "X" else weights


def convolution(
    dtype: DataType,
    src: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    strides: Ints = (1,),
    pads_begin: Ints = (0,),
    pads_end: Ints = (0,),
    dilations: Ints = (1,),
    auto_pad: AutoPad = "none",
    groups: int = 1,
    data_format: Format = "NXC",
    weights_format: Literal["XIO", "OIX"] = "XIO",
    accumulation_mode: Accumulation = "strict",
) -> Node:
    x, weights = channels_first(src, data_format), spatial_last(weights, weights_format)
    window = window_over(x, weights.shape[2:], strides, pads_begin, pads_end, dilations, auto_pad)
    return restored(convolved(dtype, x, weights, bias, window, groups, False), data_format)


def conv_transpose(
    dtype: DataType,
    src: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    strides: Ints = (1,),
    pads_begin: Ints = (0,),
    pads_end: Ints = (0,),
    dilations: Ints = (1,),
    auto_pad: AutoPad = "none",
    output_padding: Ints = (0,),
    groups: int = 1,
    data_format: Format = "NXC",
    weights_format: Literal["XOI", "IOX"] = "XOI",
    accumulation_mode: Accumulation = "strict",
) -> Node:
    x, weights = channels_first(src, data_format), spatial_last(weights, weights_format)
    geometry = strides, pads_begin, pads_end, dilations, auto_pad
    window = transposed_window(x, weights.shape[2:], geometry, output_padding)
    return restored(convolved(dtype, x, weights, bias, window, groups, True), data_format)


def max_pool(
    dtype: DataType,
    src: Node,
    *,
    kernel: Ints,
    strides: Ints,
    pads_begin: Ints = (0,),
    pads_end: Ints = (0,),
    dilations: Ints = (1,),
    rounding_type: Rounding = "floor",
    auto_pad: AutoPad = "none",
    data_format: Format = "NXC",
) -> Node:
    x = channels_first(src, data_format)
    window = window_over(x, kernel, strides, pads_begin, pads_end, dilations, auto_pad)
    return restored(Pool("max", window._replace(ceil_mode=rounding_type == "ceil"))(x), data_format)


def avg_pool(
    dtype: DataType,
    src: Node,
    *,
    kernel: Ints,
    strides: Ints,
    exclude_pad: bool,
    pads_begin: Ints = (0,),
    pads_end: Ints = (0,),
    rounding_type: Rounding = "floor",
    auto_pad: AutoPad = "none",
    data_format: Format = "NXC",
) -> Node:
    x = channels_first(src, data_format)
    window = window_over(x, kernel, strides, pads_begin, pads_end, (1,), auto_pad)
    algorithm = "avg_exclude_padding" if exclude_pad else "avg_include_padding"
    return restored(Pool(algorithm, window._replace(ceil_mode=rounding_type == "ceil"))(x), data_format)


def interpolate(
    dtype: DataType,
    src: Node,
    *,
    mode: Literal["nearest", "linear", "bilinear", "trilinear"],
    coordinate_transformation_mode: Literal["half_pixel", "align_corners"] = "half_pixel",
    sizes: Ints = (),
    scales: Floats = (),
    data_format: Format = "NXC",
) -> Node:
    x = channels_first(src, data_format)
    return restored(resampling(x, mode, coordinate_transformation_mode, sizes, scales)(x), data_format)


def resampling(x: Node, mode: str, coordinates: str, sizes: Ints, scales: Floats) -> Resample:
    if len(sizes) + len(scales) != x.ndim - 2 or (sizes and scales) or not all(0 < s < 2**31 for s in scales):
        raise InvalidArguments(f"give {x.ndim - 2} sizes or as many scales above 0, got {sizes} and {scales}")
    size = (
        sizes
        or tuple(
            n * int(scale)
            if scale % 1 == 0
            else math.floor(n * scale)  # a whole factor leaves a size symbolic
            for n, scale in zip(x.shape[2:], scales, strict=True)
        )
    )
    return Resample(size, "nearest" if mode == "nearest" else "linear", coordinates)


def bias_add(dtype: DataType, src: Node, bias: Node, *, data_format: Format = "NXC") -> Node:
    x = channels_first(src, data_format)
    return restored(build.apply(lambda x, b: x + b, x, _per_channel(x, bias), dtype=dtype), data_format)


def aligned_slope(src: Node, slope: Node, data_format: Format) -> Node:
    """A slope with one axis has a value for each channel."""
    is_first = slope.ndim == 1 and src.ndim > 2 and data_format == "NCX"
    return build.reshape(slope, (slope.size, *(1,) * (src.ndim - 2))) if is_first else slope


def prelu(
    dtype: DataType,
    src: Node,
    slope: Node,
    *,
    data_format: Format = "NXC",
    per_channel_broadcast: bool = True,
) -> Node:
    slope = aligned_slope(src, slope, data_format) if per_channel_broadcast else slope
    return build.apply(expr.prelu, src, build.expand(slope, src.shape), dtype=dtype)


def batch_norm_inference(
    dtype: DataType,
    src: Node,
    gamma: Node,
    beta: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float,
    data_format: Format = "NXC",
) -> Node:
    x = channels_first(src, data_format)
    for values in (gamma, beta, mean, variance):
        _per_channel(x, values)
    return restored(build.batch_norm(x, mean, variance, gamma, beta, epsilon), data_format)


def batch_norm_training(
    dtype: DataType,
    src: Node,
    mean: Node,
    variance: Node,
    gamma: Node | None = None,
    beta: Node | None = None,
    *,
    epsilon: float,
    momentum: float = 0.1,
    data_format: Format = "NXC",
) -> list[Node]:
    """The result, the new running statistics, and the batch's. `momentum` is the share of the old ones."""
    x = channels_first(src, data_format)
    for values in filter(None, (mean, variance, gamma, beta)):
        _per_channel(x, values)
    batch = statistics(x, [0, *range(2, x.ndim)])
    running = [
        build.apply(lambda old, new: old * momentum + new * (1 - momentum), old, new)
        for old, new in zip((mean, variance), batch, strict=True)
    ]
    y = build.batch_norm(x, batch[0], batch[1], gamma, beta, epsilon)
    return [restored(y, data_format), *running, *batch]


def statistics(x: Node, axes: list[int]) -> list[Node]:
    return [build.reduce(function, x, axes, keep=False, dtype=f32) for function in (rows.mean, rows.variance)]


def group_norm(
    dtype: DataType,
    src: Node,
    gamma: Node | None = None,
    beta: Node | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    keep_stats: bool = True,
    use_affine: bool = True,
    data_format: Format = "NXC",
) -> list[Node]:
    x, (gamma, beta) = channels_first(src, data_format), (gamma, beta) if use_affine else (None, None)
    y = build.group_norm(x, groups, gamma, beta, epsilon)
    grouped = build.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return [restored(y, data_format), *statistics(grouped, [*range(2, grouped.ndim)])[: 2 * keep_stats]]
