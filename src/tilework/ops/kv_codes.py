"""A compressed cache's codes: from tokens to int8 or int4 with a scale for each group, and back."""

from __future__ import annotations

from tilework import expr
from tilework.expr import Expr, apply
from tilework.layout import MemoryDesc, s8
from tilework.ops.arguments import Arguments
from tilework.runtime.calls import Call
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.specs.fused import FusedSpec


def _groups(desc: MemoryDesc, groups: int) -> MemoryDesc:
    return desc.reshape((*desc.shape[:3], groups, desc.shape[3] // groups))


def _halves(desc: MemoryDesc) -> list[MemoryDesc]:
    """The even and the odd elements of each group."""
    shape, (*outer, step) = (*desc.shape[:-1], desc.shape[-1] // 2), desc.strides
    return [
        MemoryDesc(shape, desc.dtype, (*outer, 2 * step), offset=desc.offset + odd * step) for odd in (0, 1)
    ]


def _nibble(x: Expr) -> Expr:
    code = apply("min", apply("max", apply("round", x), -8), 7)
    return expr.where(code < 0, code + 16, code)


@gated
def compress(tokens: Array, codes: Array, scales: Array) -> Call:
    """Unsigned `codes` take two elements in each byte."""
    arguments, groups = Arguments("KVCache.append"), scales.shape[-1]
    source = _groups(arguments.read("in0", "k or v", tokens), groups)
    outputs = [
        _groups(arguments.read(name, "the cache", a), groups)
        for name, a in (("out0", codes), ("out1", scales))
    ]
    x, y = expr.operand(0), expr.operand(1)
    if outputs[0].dtype is s8:
        scale = apply("row_max", abs(x)) / 127
        return arguments.call(FusedSpec([x / scale, scale], [source], outputs, row_axes=[4]))
    # The extreme element becomes -8, whatever its sign, so that all sixteen codes are in use.
    arguments.read("in1", "k or v", tokens)
    high, low = apply("row_max", apply("max", x, y)), apply("row_min", apply("min", x, y))
    scale = expr.where(-low > high, low, high) / -8
    pair = _nibble(x / scale) + 16 * _nibble(y / scale)
    return arguments.call(FusedSpec([pair, scale], _halves(source), outputs, row_axes=[4]))


@gated
def expand(codes: Array, scales: Array, *parts: Array) -> Call:
    """Unsigned `codes` fill two parts: the even elements and the odd."""
    arguments = Arguments("KVCache")
    named = zip(("in0", "in1", "out0", "out1"), (codes, scales, *parts), strict=False)
    descs = [_groups(arguments.read(name, "the cache", array), scales.shape[-1]) for name, array in named]
    code, scale = expr.operand(0), expr.operand(1)
    high = apply("floor", code / 16)
    nibbles = [expr.where(half > 7, half - 16, half) for half in (code - 16 * high, high)]
    formulas = [each * scale for each in ([code] if len(parts) == 1 else nibbles)]
    return arguments.call(FusedSpec(formulas, descs[:2], descs[2:]))
