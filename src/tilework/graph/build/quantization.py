"""Between real numbers and codes: a code q stands for `scale * (q - zero_point)`.

A scale and its zero point broadcast to the tensor. With an `axis` they are instead a vector along it, and
with a `block` too they have the tensor's rank and one entry for each `block` elements along that axis.
"""

from typing import NamedTuple

import numpy as np

from tilework import expr
from tilework.cpu.nibbles import BYTES
from tilework.errors import InvalidArguments
from tilework.expr import Expr
from tilework.graph import constants
from tilework.graph.build.arithmetic import apply
from tilework.graph.build.leaves import constant, results
from tilework.graph.build.shapes import axis_of, expand, narrow, reshape, squeeze, unsqueeze, with_rank
from tilework.graph.nodes import Node, describe
from tilework.graph.ops.formula import BitFields
from tilework.graph.ops.images import Conv
from tilework.graph.ops.products import MatMul
from tilework.graph.ops.quantized import Quantized, QuantizeDynamically
from tilework.layout import DataType, f8_e4m3, f8_e5m2, f32, s4, sizes, u4
from tilework.specs.window import Window

_LIMITS = {s4: s4.limits, u4: u4.limits, f8_e4m3: (-448, 448), f8_e5m2: (-57344, 57344)}


def dequantized(code: Expr, scale: Expr, zero_point: Expr | None = None) -> Expr:
    """The formula of `dequantize`, by which passes know it."""
    return (code if zero_point is None else code - zero_point) * scale


def quantized(x: Expr, scale: Expr, zero_point: Expr | None = None, *, rounds: bool = True) -> Expr:
    code = expr.apply("round", x / scale) if rounds else x / scale
    return code if zero_point is None else code + zero_point


def saturated(x: Expr, dtype: DataType) -> Expr:
    """Within the range of a type whose stores do not see to that."""
    return expr.ELTWISE["clip"](x, *_LIMITS[dtype]) if dtype in _LIMITS else x


def dequantize(
    codes: Node,
    scale: Node,
    zero_point: Node | None = None,
    dtype: DataType = f32,
    axis: int | None = None,
    block: int = 0,
) -> Node:
    return apply(dequantized, codes, *_spread(codes, axis, block, scale, zero_point), dtype=dtype)


def quantize(
    x: Node, scale: Node, zero_point: Node | None, dtype: DataType, axis: int | None = None, block: int = 0
) -> Node:
    """Rounds to even, adds the zero point, and saturates. Codes of 4 bits take a byte each."""

    def formula(*operands: Expr) -> Expr:
        return saturated(quantized(*operands, rounds=not dtype.is_float), dtype)

    return apply(formula, x, *_spread(x, axis, block, scale, zero_point), dtype=BYTES.get(dtype, dtype))


def quantize_dynamically(x: Node) -> list[Node]:
    """Codes of u8, with the one scale and zero point that make them span the tensor's range and zero."""
    codes, scale, zero_point = results(QuantizeDynamically()(with_rank(x, max(x.ndim, 1))))
    return [reshape(codes, x.shape), reshape(scale, ()), reshape(zero_point, ())]


def unpack(packed: Node, bits: int) -> Node:
    """The unsigned codes in the bytes of the last axis, lowest bits first, with a byte for each."""
    if bits == 8:
        return packed
    shifts = with_rank(constant(np.arange(0, 8, bits, dtype=np.uint8)), packed.ndim + 1)
    codes = BitFields.of(bits)(unsqueeze(packed, -1), shifts)
    return reshape(codes, (*packed.shape[:-1], packed.shape[-1] * 8 // bits))


class Coded(NamedTuple):
    """An operand of a product. Its scale and zero point broadcast to it, or cover a `group` of rows each."""

    codes: Node
    scale: Node | None = None
    zero_point: Node | None = None
    group: int = 0
    stored: DataType | None = None  # a type of 4 bits that holds every code

    def parameters(self, operand: str) -> dict[str, Node]:
        given = {f"{operand}_scales": self.scale, f"{operand}_zero_points": _simplest(self.zero_point)}
        return {name: with_rank(values, self.codes.ndim) for name, values in given.items() if values}


def _simplest(zero_points: Node | None) -> Node | None:
    """Kernels have less to correct if all are equal, and nothing if they are zero."""
    if zero_points and zero_points.is_constant and zero_points.size:
        values = constants.value(zero_points)
        if (values == values.flat[0]).all():
            return constant(values.ravel()[:1].reshape(())) if values.flat[0] else None
    return zero_points


def _on_codes(core: MatMul | Conv, a: Coded, b: Coded, rounds_rows: bool = False) -> Node:
    if a.scale and b.scale and a.scale.is_constant and sizes.same(a.scale.size, 1) and not b.group:
        # One product less for each sum.
        both = apply(lambda x, y: x * y, b.scale, reshape(a.scale, ()), dtype=f32)
        a, b = a._replace(scale=None), b._replace(scale=both)
    parameters = a.parameters("src") | b.parameters("weights")
    op = Quantized(core, tuple(parameters), b.group, b.stored, rounds_rows)
    return op(a.codes, b.codes, *parameters.values())


def quantized_matmul(a: Coded, b: Coded, dtype: DataType, rounds_rows: bool = False) -> Node:
    """`matmul` of the numbers that they stand for. The codes of `a` may be plain floats."""
    if a.codes.ndim == 1:
        rows = a._replace(codes=unsqueeze(a.codes, 0))
        return squeeze(quantized_matmul(rows, b, dtype, rounds_rows), -min(b.codes.ndim, 2))
    if b.codes.ndim == 1:
        return squeeze(quantized_matmul(a, b._replace(codes=unsqueeze(b.codes, 1)), dtype, rounds_rows), -1)
    return _on_codes(MatMul(dtype), a, b, rounds_rows)


def quantized_conv(image: Coded, weights: Coded, dtype: DataType, window: Window, groups: int = 1) -> Node:
    return _on_codes(Conv(dtype, window, groups), image, weights)


def _spread(x: Node, axis: int | None, block: int, *parameters: Node | None) -> list[Node]:
    """The parameters that are given, in shapes that broadcast to `x`."""

    def spread(values: Node) -> Node:
        if sizes.same(values.size, 1):
            return reshape(values, ())
        if axis is None:
            return values
        along = axis_of(x, axis)
        before, length, after = x.shape[:along], x.shape[along], x.shape[along + 1 :]
        wanted = (*before, -(-length // block), *after) if block else (length,)
        if values.shape != wanted:
            raise InvalidArguments(
                f"{describe(x.shape)} needs scales and zero points of the shape {describe(wanted)} "
                f"along axis {axis}, got {describe(values.shape)}"
            )
        if not block:
            return reshape(values, (length, *(1,) * len(after)))
        repeated = expand(unsqueeze(values, along + 1), (*before, wanted[along], block, *after))
        return narrow(reshape(repeated, (*before, wanted[along] * block, *after)), along, 0, length)

    return [spread(values) for values in parameters if values is not None]
