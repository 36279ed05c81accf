"""Between real numbers and codes: a code q stands for `scale * (q - zero_point)`.

A scale and its zero point broadcast to the tensor. With an `axis` they are instead a vector along it, and
with a `block` too they have the tensor's rank and one entry for each `block` elements along that axis.
"""

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import Expr
from tilework.graph.build.arithmetic import apply
from tilework.graph.build.shapes import axis_of, expand, narrow, reshape, unsqueeze
from tilework.graph.nodes import Node, describe
from tilework.layout import DataType, f8_e4m3, f8_e5m2, f32, s4, s8, sizes, u4, u8

_IN_BYTES = {s4: s8, u4: u8}
_LIMITS = {s4: s4.limits, u4: u4.limits, f8_e4m3: (-448, 448), f8_e5m2: (-57344, 57344)}


def dequantized(code: Expr, scale: Expr, zero_point: Expr | None = None) -> Expr:
    """The formula of `dequantize`, by which passes know it."""
    return (code if zero_point is None else code - zero_point) * scale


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

    def formula(x: Expr, scale: Expr, zero_point: Expr | None = None) -> Expr:
        code = x / scale if dtype.is_float else expr.apply("round", x / scale)
        code = code if zero_point is None else code + zero_point
        return expr.ELTWISE["clip"](code, *_LIMITS[dtype]) if dtype in _LIMITS else code

    return apply(formula, x, *_spread(x, axis, block, scale, zero_point), dtype=_IN_BYTES.get(dtype, dtype))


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
