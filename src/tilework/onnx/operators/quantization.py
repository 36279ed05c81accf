"""Quantised operators. Those on codes are stated in real numbers, and a pass finds the integer kernels."""

from typing import Any

from tilework.errors import InvalidArguments, Unimplemented
from tilework.expr import rows
from tilework.graph import build
from tilework.graph.build import Coded
from tilework.graph.nodes import Node
from tilework.layout import f32, s32, u4, u8
from tilework.onnx.operators import elementwise, images, products
from tilework.onnx.operators.registry import MICROSOFT, operator
from tilework.onnx.operators.site import Site, choose
from tilework.onnx.tensors import element_type


@operator("QuantizeLinear")
def quantize(
    at: Site,
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Node:
    dtype = zero_point.dtype if zero_point else element_type(output_dtype) if output_dtype else u8
    if dtype.is_float and not saturate:
        raise Unimplemented("saturate=0")
    return build.quantize(x, scale, zero_point, dtype, axis, block_size)


@operator("DequantizeLinear")
def dequantize(
    at: Site,
    x: Node,
    scale: Node,
    zero_point: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    return build.dequantize(x, scale, zero_point, dtype, axis, block_size)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(at: Site, x: Node) -> list[Node]:
    return build.quantize_dynamically(x)


def _per_row(a: Node, values: Node | None) -> Node | None:
    return build.unsqueeze(values, 1) if values and values.ndim == 1 and a.ndim > 1 else values


@operator("MatMulInteger")
def matmul_integer(
    at: Site, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    return build.quantized_matmul(Coded(a, None, _per_row(a, a_zero)), Coded(b, None, b_zero), s32)


@operator(MICROSOFT + "MatMulIntegerToFloat")
def matmul_to_float(
    at: Site,
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    left = Coded(a, _per_row(a, a_scale), _per_row(a, a_zero))
    return build.biased(build.quantized_matmul(left, Coded(b, b_scale, b_zero), a_scale.dtype), bias)


@operator(MICROSOFT + "DynamicQuantizeMatMul")
def dynamic_matmul(
    at: Site, a: Node, b: Node, b_scale: Node, b_zero: Node | None = None, bias: Node | None = None
) -> Node:
    codes, scale, zero_point = build.quantize_dynamically(a)
    return matmul_to_float(at, codes, b, scale, b_scale, zero_point, b_zero, bias)


def _requantized(x: Node, scale: Node | None, zero_point: Node | None, like: Node) -> Node:
    return build.quantize(x, scale, zero_point, (zero_point or like).dtype) if scale else x


@operator("QLinearMatMul")
def qlinear_matmul(
    at: Site,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    scale: Node,
    zero_point: Node,
) -> Node:
    if a.dtype.is_float or b.dtype.is_float:
        raise Unimplemented("8-bit floats here")
    left = Coded(a, _per_row(a, a_scale), _per_row(a, a_zero))
    return _requantized(build.quantized_matmul(left, Coded(b, b_scale, b_zero), f32), scale, zero_point, a)


def _real_bias(bias: Node, a_scale: Node, b_scale: Node) -> Node:
    return build.apply(lambda bias, a, b: bias * (a * b), bias, a_scale, b_scale, dtype=f32)


@operator(MICROSOFT + "QGemm")
def qgemm(
    at: Site,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero_point: Node | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    left, right = build.dequantize(a, a_scale, a_zero), build.dequantize(b, b_scale, b_zero, axis=1 - transB)
    real = bias and _real_bias(bias, a_scale, b_scale)
    result = products.gemm(at, left, right, real, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _requantized(result, scale, zero_point, a)


def _per_output(weights: Node, values: Node | None) -> Node | None:
    return values and build.reshape(values, (-1, *(1,) * (weights.ndim - 1)))


@operator("ConvInteger", like=images.window)
def conv_integer(
    at: Site,
    x: Node,
    w: Node,
    x_zero: Node | None = None,
    w_zero: Node | None = None,
    *,
    group: int,
    **options: Any,
) -> Node:
    window = images.conv_window(x, w, **options)
    return build.quantized_conv(
        Coded(x, None, x_zero), Coded(w, None, _per_output(w, w_zero)), s32, window, group
    )


@operator("QLinearConv", like=images.window)
def qlinear_conv(
    at: Site,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    w: Node,
    w_scale: Node,
    w_zero: Node,
    scale: Node,
    zero_point: Node,
    bias: Node | None = None,
    *,
    group: int,
    **options: Any,
) -> Node:
    image, weights = build.dequantize(x, x_scale, x_zero), build.dequantize(w, w_scale, w_zero, axis=0)
    result = images.conv(
        at, image, weights, bias and _real_bias(bias, x_scale, w_scale), group=group, **options
    )
    return _requantized(result, scale, zero_point, x)


def _on_codes(name: str, inputs: int) -> None:
    """Registers the QLinear form of a formula: each input comes with a scale and a zero point."""
    formula = elementwise.FORMULAS[name]

    def translate(at: Site, *given: Any, **attributes: Any) -> Node:
        coded, (scale, zero_point, *_) = given[: 3 * inputs], (*given[3 * inputs :], None)
        reals = [build.dequantize(*coded[start : start + 3]) for start in range(0, len(coded), 3)]
        result = build.apply(lambda *xs: formula(*xs, **attributes), *reals)
        return _requantized(result, scale, zero_point, coded[0])

    operator(f"{MICROSOFT}QLinear{name}", like=formula)(translate)


for _name, _inputs in {"Add": 2, "Mul": 2, "LeakyRelu": 1, "Sigmoid": 1}.items():
    _on_codes(_name, _inputs)


@operator(MICROSOFT + "QLinearGlobalAveragePool")
def qlinear_global_pool(
    at: Site, x: Node, x_scale: Node, x_zero: Node, scale: Node, zero_point: Node, *, channels_last: int = 0
) -> Node:
    axes = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    return _requantized(
        build.reduce(rows.mean, build.dequantize(x, x_scale, x_zero), axes), scale, zero_point, x
    )


@operator(MICROSOFT + "QLinearAveragePool", like=images.window)
def qlinear_average_pool(
    at: Site,
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero_point: Node | None = None,
    *,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **options: Any,
) -> Node:
    choose("channels_last", channels_last, {0: None})
    real = build.dequantize(x, x_scale, x_zero)
    return _requantized(
        images.average_pool(at, real, count_include_pad=count_include_pad, **options), scale, zero_point, x
    )


@operator(MICROSOFT + "QLinearSoftmax")
def qlinear_softmax(
    at: Site,
    x: Node,
    x_scale: Node,
    x_zero: Node | None,
    scale: Node,
    zero_point: Node,
    *,
    opset: int,
    axis: int = -1,
) -> Node:
    real = build.dequantize(x, x_scale, x_zero)
    result = build.apply(rows.softmax, real, axes=[axis] if opset >= 13 else build.axes_from(x, axis))
    return _requantized(result, scale, zero_point, x)


@operator(MICROSOFT + "QLinearConcat")
def qlinear_concat(at: Site, scale: Node, zero_point: Node, *coded: Any, axis: int) -> Node:
    reals = (build.dequantize(*coded[start : start + 3]) for start in range(0, len(coded), 3))
    return build.concat([_requantized(real, scale, zero_point, coded[0]) for real in reals], axis)


def _unpacked(packed: Node, bits: int, outputs: int, length: int) -> Node:
    """As [length, outputs], from a row of bytes for each output."""
    return build.transpose(
        build.narrow(build.unpack(build.reshape(packed, (outputs, -1)), bits), 1, 0, length)
    )


@operator(MICROSOFT + "MatMulNBits")
def matmul_n_bits(
    at: Site,
    a: Node,
    b: Node,
    scales: Node,
    zero_points: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Node:
    """With `accuracy_level` 4 the model allows its rows to be rounded to int8, block by block."""
    if groups or (zero_points and zero_points.dtype is not u8):
        raise Unimplemented("g_idx and floating zero points")
    stored, blocks = choose("bits", bits, {2: u4, 4: u4, 8: u8}), -(-K // block_size)
    if b.dtype is not u8 or b.size * 8 != N * blocks * block_size * bits:
        raise InvalidArguments(f"B of {b.type} does not hold {N} x {K} codes of {bits} bits")
    codes = _unpacked(b, bits, N, K)
    offsets = _unpacked(zero_points, bits, N, blocks) if zero_points else build.scalar(1 << bits - 1, u8)
    weights = Coded(codes, build.transpose(build.reshape(scales, (N, blocks))), offsets, block_size, stored)
    return build.biased(
        build.quantized_matmul(Coded(a), weights, a.dtype, rounds_rows=accuracy_level == 4), bias
    )
