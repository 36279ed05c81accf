"""The operations that know a channel axis. They work on [N, C, ...], a view of either format."""

import math
from typing import Literal, TypeAlias, TypedDict, Unpack

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.graph import build
from tilework.graph.api.schema import Floats, Ints
from tilework.graph.nodes import Node, describe
from tilework.graph.ops.images import Conv, Pool, Resample
from tilework.layout import DataType, f32
from tilework.specs.window import Slide, Window, per_axis

Format: TypeAlias = Literal["NXC", "NCX"]
AutoPad: TypeAlias = Literal["none", "same_upper", "same_lower", "valid"]
Rounding: TypeAlias = Literal["floor", "ceil"]
# Leave to sum less exactly, which is never taken.
Accumulation: TypeAlias = Literal["strict", "relaxed", "any", "f32", "s32", "f16"]


class Padding(TypedDict, total=False):
    pads_begin: Ints
    pads_end: Ints
    auto_pad: AutoPad


class DilatedPadding(Padding, total=False):
    dilations: Ints


class Geometry(DilatedPadding, total=False):
    strides: Ints


def channels_first(x: Node, data_format: Format) -> Node:
    if x.ndim < 2:
        raise InvalidArguments(f"expected the axes {data_format}, got the shape {describe(x.shape)}")
    return x if data_format == "NCX" else build.moveaxis(x, -1, 1)


def restored(x: Node, data_format: Format) -> Node:
    return x if data_format == "NCX" else build.moveaxis(x, 1, -1)


def per_channel(x: Node, values: Node) -> Node:
    if values.shape != x.shape[1:2]:
        raise InvalidArguments(f"{x.shape[1]} channels need as many values, got {describe(values.shape)}")
    return build.per_channel(x, values)


def window_over(x: Node, kernel: Ints, **geometry: Unpack[Geometry]) -> Window:
    begin, end = geometry.get("pads_begin", (0,)), geometry.get("pads_end", (0,))
    auto_pad = geometry.get("auto_pad", "none")
    if auto_pad == "none" and len(begin) != len(end):
        raise InvalidArguments(f"pads_begin {begin} and pads_end {end} differ in length")
    padding = [*zip(begin, end, strict=True)] if auto_pad == "none" else auto_pad.removesuffix("_upper")
    strides, dilations = geometry.get("strides", 1), geometry.get("dilations", 1)
    return Window.of("window", x.shape[2:], kernel, strides, padding, dilations)


def transposed_window(x: Node, kernel: Ints, output_padding: Ints, **geometry: Unpack[Geometry]) -> Window:
    if (auto_pad := geometry.get("auto_pad", "none")).startswith("same"):
        geometry["auto_pad"] = "valid"  # a convolution's "same" would pin the image's size
        window = Window(tuple(_cropped(axis, auto_pad) for axis in window_over(x, kernel, **geometry).axes))
    else:
        window = window_over(x, kernel, **geometry)
    return window.with_output_padding(per_axis("window", "output_padding", output_padding, window.rank, 0))


def _cropped(axis: Slide, auto_pad: AutoPad) -> Slide:
    """So that a deconvolution's result is `stride` times as long."""
    total = max(axis.extent - axis.stride, 0)
    before = total // 2 if auto_pad == "same_upper" else total - total // 2
    return axis._replace(before=before, after=total - before)


def convolved(
    dtype: DataType, x: Node, weights: Node, bias: Node | None, window: Window, groups: int, transposed: bool
) -> Node:
    if groups < 1:
        raise InvalidArguments(f"groups must be at least 1, got {groups}")
    y = Conv(f32 if bias else dtype, window, groups, transposed)(x, weights)
    return build.biased(y, bias and per_channel(y, bias), dtype)


def spatial_last(weights: Node, weights_format: str) -> Node:
    return build.permute(weights, (-1, -2, *range(weights.ndim - 2))) if weights_format[0] == "X" else weights


def convolution(
    dtype: DataType,
    src: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    groups: int = 1,
    data_format: Format = "NXC",
    weights_format: Literal["XIO", "OIX"] = "XIO",
    accumulation_mode: Accumulation = "strict",
    **geometry: Unpack[Geometry],
) -> Node:
    x, weights = channels_first(src, data_format), spatial_last(weights, weights_format)
    window = window_over(x, weights.shape[2:], **geometry)
    return restored(convolved(dtype, x, weights, bias, window, groups, False), data_format)


def conv_transpose(
    dtype: DataType,
    src: Node,
    weights: Node,
    bias: Node | None = None,
    *,
    output_padding: Ints = (0,),
    groups: int = 1,
    data_format: Format = "NXC",
    weights_format: Literal["XOI", "IOX"] = "XOI",
    accumulation_mode: Accumulation = "strict",
    **geometry: Unpack[Geometry],
) -> Node:
    x, weights = channels_first(src, data_format), spatial_last(weights, weights_format)
    window = transposed_window(x, weights.shape[2:], output_padding, **geometry)
    return restored(convolved(dtype, x, weights, bias, window, groups, True), data_format)


def max_pool(
    dtype: DataType,
    src: Node,
    *,
    kernel: Ints,
    strides: Ints,
    rounding_type: Rounding = "floor",
    data_format: Format = "NXC",
    **geometry: Unpack[DilatedPadding],
) -> Node:
    x = channels_first(src, data_format)
    window = window_over(x, kernel, strides=strides, **geometry)
    return restored(Pool("max", window._replace(ceil_mode=rounding_type == "ceil"))(x), data_format)


def avg_pool(
    dtype: DataType,
    src: Node,
    *,
    kernel: Ints,
    strides: Ints,
    exclude_pad: bool,
    rounding_type: Rounding = "floor",
    data_format: Format = "NXC",
    **geometry: Unpack[Padding],
) -> Node:
    x = channels_first(src, data_format)
    window = window_over(x, kernel, strides=strides, **geometry)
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


def _scaled(size: int, scale: float) -> int:
    """A whole factor leaves a size symbolic."""
    return size * int(scale) if scale % 1 == 0 else math.floor(size * scale)


def resampling(x: Node, mode: str, coordinates: str, sizes: Ints, scales: Floats) -> Resample:
    if len(sizes) + len(scales) != x.ndim - 2 or (sizes and scales) or not all(0 < s < 2**31 for s in scales):
        raise InvalidArguments(f"give {x.ndim - 2} sizes or as many scales above 0, got {sizes} and {scales}")
    size = sizes or tuple(map(_scaled, x.shape[2:], scales))
    return Resample(size, "nearest" if mode == "nearest" else "linear", coordinates)


def bias_add(dtype: DataType, src: Node, bias: Node, *, data_format: Format = "NXC") -> Node:
    x = channels_first(src, data_format)
    return restored(build.biased(x, per_channel(x, bias), dtype), data_format)


def aligned_slope(src: Node, slope: Node, data_format: Format) -> Node:
    """A slope with one axis has a value for each channel."""
    is_first = slope.ndim == 1 and src.ndim > 2 and data_format == "NCX"
    return build.per_channel(src, slope) if is_first else slope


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
