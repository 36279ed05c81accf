"""oneDNN Graph's backward operations, other than those of the convolutions and their bias."""

from collections.abc import Callable
from typing import Literal, Unpack

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import Expr, derivatives, rows
from tilework.graph import build
from tilework.graph.api import images, norms
from tilework.graph.api.convolution_gradients import stand_in
from tilework.graph.api.images import DilatedPadding, Format, Padding, channels_first, restored
from tilework.graph.api.schema import Builder, Floats, Ints
from tilework.graph.nodes import Node, describe
from tilework.graph.ops.images import ImageBackward, Pool
from tilework.graph.ops.leaves import Pick
from tilework.layout import DataType, f32
from tilework.specs.window import Window


def _check_alike(data: Node, diff: Node) -> None:
    if data.shape != diff.shape:
        raise InvalidArguments(
            f"diff_dst must have the shape {describe(data.shape)}, got {describe(diff.shape)}"
        )


def _eltwise(
    dtype: DataType, data: Node, diff: Node, use_dst: bool, algorithm: str, alpha: float = 0, beta: float = 0
) -> Node:
    _check_alike(data, diff)
    derive = derivatives.eltwise_gradient_from_result if use_dst else derivatives.eltwise_gradient
    return build.apply(lambda *operands: derive(algorithm, alpha, beta, *operands), data, diff, dtype=dtype)


def _from_src(algorithm: str, alpha: float = 0, beta: float = 0) -> Builder:
    return lambda dtype, src, diff_dst: _eltwise(dtype, src, diff_dst, False, algorithm, alpha, beta)


def _from_either(algorithm: str) -> Builder:
    def builder(dtype: DataType, data: Node, diff_dst: Node, *, use_dst: bool = True) -> Node:
        return _eltwise(dtype, data, diff_dst, use_dst, algorithm)

    return builder


def _clamp(
    dtype: DataType, data: Node, diff_dst: Node, *, min: float, max: float, use_dst: bool = True
) -> Node:
    return _eltwise(dtype, data, diff_dst, use_dst, "clip_v2", min, max)


def _elu(dtype: DataType, data: Node, diff_dst: Node, *, alpha: float, use_dst: bool = True) -> Node:
    if use_dst and alpha < 0:
        raise InvalidArguments(f"use_dst needs an alpha from 0 up, got {alpha}")
    return _eltwise(dtype, data, diff_dst, use_dst, "elu", alpha)


def _gelu(
    dtype: DataType, src: Node, diff_dst: Node, *, mode: Literal["gelu_erf", "gelu_tanh"] = "gelu_erf"
) -> Node:
    return _eltwise(dtype, src, diff_dst, False, mode)


def _hard_sigmoid(dtype: DataType, src: Node, diff_dst: Node, *, alpha: float, beta: float) -> Node:
    return _eltwise(dtype, src, diff_dst, False, "hardsigmoid", alpha, beta)


def _soft_plus(dtype: DataType, src: Node, diff_dst: Node, *, beta: float = 1.0) -> Node:
    return _eltwise(dtype, src, diff_dst, False, "soft_relu", beta)


def _prelu(
    dtype: DataType, src: Node, slope: Node, diff_dst: Node, *, data_format: Format = "NXC"
) -> list[Node]:
    _check_alike(src, diff_dst)
    aligned = build.with_rank(images.aligned_slope(src, slope, data_format), src.ndim)
    operands = src, build.expand(aligned, src.shape), diff_dst

    def by(index: int) -> Callable[..., Expr]:
        leaves = [*map(expr.operand, range(3))]
        gradient = derivatives.gradient(expr.prelu(*leaves[:2]), leaves[index], leaves[2])
        return lambda *given: expr.substitute(gradient, given)

    shared = [axis for axis, size in enumerate(aligned.shape) if size == 1]
    diff_slope = build.reduce(rows.total, build.apply(by(1), *operands, dtype=f32), shared)
    return [build.apply(by(0), *operands, dtype=dtype), build.reshape(diff_slope, slope.shape)]


def _softmax(gradient: Callable[[Expr, Expr], Expr], default_axis: int) -> Builder:
    def builder(dtype: DataType, diff_dst: Node, dst: Node, *, axis: int = default_axis) -> Node:
        _check_alike(dst, diff_dst)
        return build.apply(gradient, dst, diff_dst, dtype=dtype, axes=[axis])

    return builder


def _rounded_like(window: Window, size: Ints, diff: Node) -> Window:
    """These operations have no `rounding_type`: the shape of diff_dst tells it."""
    return window._replace(ceil_mode=window.output_shape("window", size) != diff.shape[2:])


def _max_pool(
    dtype: DataType,
    src: Node,
    diff_dst: Node,
    *,
    kernel: Ints,
    strides: Ints,
    data_format: Format = "NXC",
    **geometry: Unpack[DilatedPadding],
) -> Node:
    x, diff = (channels_first(image, data_format) for image in (src, diff_dst))
    window = images.window_over(x, kernel, strides=strides, **geometry)
    pool = Pool("max", _rounded_like(window, x.shape[2:], diff), numbering="image")
    _check_alike(pool(x), diff)
    return restored(ImageBackward(pool, x.shape[2:])(diff, Pick(1)(pool(x))), data_format)


def _avg_pool(
    dtype: DataType,
    diff_dst: Node,
    *,
    src_shape: Ints = (),
    kernel: Ints,
    strides: Ints,
    exclude_pad: bool,
    data_format: Format = "NXC",
    **geometry: Unpack[Padding],
) -> Node:
    x, diff = (channels_first(t, data_format) for t in (stand_in("src_shape", src_shape, diff_dst), diff_dst))
    window = _rounded_like(images.window_over(x, kernel, strides=strides, **geometry), x.shape[2:], diff)
    pool = Pool("avg_exclude_padding" if exclude_pad else "avg_include_padding", window)
    result = restored(ImageBackward(pool, x.shape[2:])(diff), data_format)
    if result.shape != src_shape:
        raise InvalidArguments(f"src_shape {src_shape} does not fit diff_dst {describe(diff_dst.shape)}")
    return result


def _interpolate(
    dtype: DataType,
    src: Node,
    diff_dst: Node,
    *,
    mode: Literal["nearest", "linear", "bilinear", "trilinear"],
    coordinate_transformation_mode: Literal["half_pixel", "align_corners"] = "half_pixel",
    sizes: Ints = (),
    scales: Floats = (),
    data_format: Format = "NXC",
) -> Node:
    x, diff = (channels_first(image, data_format) for image in (src, diff_dst))
    sizes = sizes if sizes or scales else diff.shape[2:]
    resample = images.resampling(x, mode, coordinate_transformation_mode, sizes, scales)
    _check_alike(resample(x), diff)
    return restored(ImageBackward(resample, x.shape[2:])(diff), data_format)


BUILDERS: dict[str, Builder] = {
    f"{kind}Backward": builder
    for kind, builder in {
        **{kind: _from_src(kind.lower()) for kind in ("Abs", "Mish")},
        **{kind: _from_either(kind.lower()) for kind in ("ReLU", "Sqrt", "Tanh")},
        "Sigmoid": _from_either("logistic"),
        "HardSwish": _from_src("hardswish", 1 / 6, 0.5),
        "Clamp": _clamp,
        "Elu": _elu,
        "GELU": _gelu,
        "HardSigmoid": _hard_sigmoid,
        "SoftPlus": _soft_plus,
        "PReLU": _prelu,
        "SoftMax": _softmax(rows.softmax_gradient, 1),
        "LogSoftmax": _softmax(rows.log_softmax_gradient, -1),
        "LayerNorm": norms.layer_norm_backward,
        "BatchNormTraining": norms.batch_norm_backward,
        "MaxPool": _max_pool,
        "AvgPool": _avg_pool,
        "Interpolate": _interpolate,
    }.items()
}
