"""`tw.conv` and `tw.conv_transpose`."""

from collections.abc import Callable
from typing import Any, cast

from tilework.expr import Expr
from tilework.layout import DataTypeLike, MemoryDesc
from tilework.ops.arguments import Arguments, result_type, trace_epilogue
from tilework.ops.packed import PackedFilter
from tilework.primitives import dispatch
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.specs.attr import Attr
from tilework.specs.convolution import ConvolutionSpec, DeconvolutionSpec
from tilework.specs.window import Padding, PerAxis, Window, per_axis

_NAMES = {ConvolutionSpec: "conv", DeconvolutionSpec: "conv_transpose"}


@gated
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Array | None = None,
    epilogue: Callable[[Any], Any] | None = None,
    algorithm: str = "auto",
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """`epilogue(activation(conv(x, w) + bias) + residual)` over images [N, C, ...] of one to three axes.

    `w` is [out, in / groups, *kernel], as an array or from `pack`. `padding` is a number, "same" or
    "valid", or for each axis a number or a pair (before, after). The result keeps the layout of `x`, and
    channels-last is the faster. `algorithm` is "auto", "direct" or "winograd". `out` may be `residual`.
    """
    options = stride, padding, 0, dilation, groups, algorithm, activation, out_dtype
    return _run(ConvolutionSpec, epilogue, x, w, bias, residual, out, *options)


@gated
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: str | None = None,
    residual: Array | None = None,
    epilogue: Callable[[Any], Any] | None = None,
    algorithm: str = "auto",
    out: Array | None = None,
    out_dtype: DataTypeLike | None = None,
) -> Array:
    """The transpose of `conv`, also called deconvolution. `w` is [in, out / groups, *kernel].

    `padding` crops the result, and `output_padding` lengthens it at the end. The rest is as in `conv`.
    """
    options = stride, padding, output_padding, dilation, groups, algorithm, activation, out_dtype
    return _run(DeconvolutionSpec, epilogue, x, w, bias, residual, out, *options)


def _run(kind: type[ConvolutionSpec], epilogue: Callable[[Any], Any] | None, *arguments: Any) -> Call | Array:
    """The call; or its result by way of a second gate, since the first can read no function."""
    plan: Callable[..., Any] = _gated_plan if epilogue else _plan
    return plan(kind, *arguments, *trace_epilogue(_NAMES[kind], epilogue))


def _layout_like(src: MemoryDesc) -> str | None:
    """Channels-last if src is. One that is both, having one channel or one pixel, counts as row-major."""
    strides = [abs(stride) for size, stride in zip(src.shape[1:], src.strides[1:], strict=True) if size > 1]
    return "axb" if src.shape[1] > 1 and len(strides) > 1 and strides[0] < min(strides[1:]) else None


def _plan(
    kind: type[ConvolutionSpec],
    x: Array,
    w: Array,
    bias: Array | None,
    residual: Array | None,
    out: Array | None,
    stride: PerAxis,
    padding: Padding,
    output_padding: PerAxis,
    dilation: PerAxis,
    groups: int,
    algorithm: str,
    activation: str | None,
    out_dtype: DataTypeLike | None,
    epilogue: Expr,
    *captured: Array,
) -> Call:
    arguments, transposed = Arguments(name := _NAMES[kind]), kind is DeconvolutionSpec
    src, weights = arguments.read("src", "x", x), arguments.read("weights", "w", w)
    channels = _output_channels(arguments, transposed, src.shape, weights.shape, groups)
    if transposed and isinstance(padding, str):
        arguments.fail(f"the padding must be given in numbers, got {padding!r}")
    window = Window.of(name, src.shape[2:], weights.shape[2:], stride, padding, dilation)
    window = window.with_output_padding(per_axis(name, "output_padding", output_padding, window.rank, 0))
    image = (window.transposed_shape if transposed else window.output_shape)(name, src.shape[2:])
    shape = (src.shape[0], channels, *image)

    bias_desc = None if bias is None else arguments.read("bias", "bias", bias)
    if bias_desc and bias_desc.shape != (channels,):
        arguments.fail(f"bias must have the shape ({channels},), got {bias_desc.shape}")
    post_ops = arguments.read_fused(shape, activation, residual, epilogue, captured)
    is_whole = not (post_ops or (bias_desc and bias_desc.dtype.is_float))
    dst = arguments.output(shape, out, result_type(src, out, out_dtype, is_whole), _layout_like(src))
    spec = kind(Attr(post_ops), window, groups, algorithm, src=src, weights=weights, bias=bias_desc, dst=dst)
    if isinstance(w, PackedFilter):
        chosen = cast(ConvolutionSpec, dispatch.plan(spec.replace(weights=weights.with_layout("any"))).spec)
        arguments.read_parts("w", w, {"weights": (prepared := w.prepared_for(chosen))})
        spec = chosen.replace(weights=prepared.desc)
    return arguments.call(spec)


def _output_channels(
    arguments: Arguments, transposed: bool, x: tuple[int, ...], w: tuple[int, ...], groups: int
) -> int:
    form = "[in, out / groups, *kernel]" if transposed else "[out, in / groups, *kernel]"
    if not 3 <= len(x) == len(w) <= 5:
        arguments.fail(
            f"expected x [N, in, ...] with 1 to 3 spatial axes and w {form}, got the shapes {x} and {w}"
        )
    groups = arguments.integer("groups", groups, least=1)
    inputs, outputs = (w[0], w[1] * groups) if transposed else (w[1] * groups, w[0])
    for side, count in (("input", x[1]), ("output", outputs)):
        if count % groups:
            arguments.fail(f"{count} {side} channels are not divisible by {groups} groups")
    if inputs != x[1]:
        arguments.fail(f"x has {x[1]} channels, but w {form} of shape {w} takes {inputs} in {groups} groups")
    return outputs


_gated_plan = gated(_plan)
