"""The parts of an f32: sign, exponent and mantissa, and the few instructions that maths is built on.

Each has a portable definition, which a target's own instruction replaces where there is one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from tilework.jit.builder import target
from tilework.jit.values import (
    Number,
    Value,
    constant,
    constants,
    elementwise,
    has_fused_multiply_add,
    intrinsic,
    maximum,
    minimum,
    multiply_add,
    select,
    splat,
    unify,
)
from tilework.jit.vectors import extract, join, pieces, repeated
from tilework.layout import f32, s16, s32

# Adding this rounds an f32 below 2^22 to a whole number, and leaves that number in the low bits.
ROUNDER = 1.5 * 2**23

_MANTISSA_BITS, BIAS = 23, 127


def has_tables() -> bool:
    """Whether `look_up` exists."""
    return target().has("avx512f")


def maximum_or_nan(a: Value, b: Number) -> Value:
    """NaN if either is. With a constant `b` it costs no more than `maximum`."""
    a, b = unify(a, b)
    if b.dtype is f32 and b.lanes > 1 and target().has("avx2") and not target().has("avx512f"):
        # All ones are a NaN, and an `or` is cheaper than a blend.
        return (maximum(a, b).bitcast(s32) | select(b != b, constant(-1, s32), 0)).bitcast(f32)
    return select(b == b, maximum(a, b), b)


def minimum_or_nan(a: Value, b: Number) -> Value:
    a, b = unify(a, b)
    return select(b != b, b, minimum(a, b))


def copy_sign(magnitude: Value, sign: Value) -> Value:
    return elementwise("copysign", magnitude, sign)


def with_sign(positive: Value, sign: Value) -> Value:
    """`copy_sign` for an f32 whose own sign is clear, or that is NaN."""
    return (positive.bitcast(s32) | sign.bitcast(s32) & -(1 << 31)).bitcast(f32)


def exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded product, and what the rounding lost."""
    product = a * b
    if has_fused_multiply_add():
        return product, multiply_add(a, b, -product)
    # Dekker's way: halves of 12 bits multiply exactly.
    a_high, b_high = ((factor.bitcast(s32) & -(1 << 12)).bitcast(f32) for factor in (a, b))
    a_low, b_low = a - a_high, b - b_high
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def with_exponent(index: Value) -> Value:
    """The power of two whose biased exponent is in the low bits. 0 and 255 give zero and infinity."""
    return (index.bitcast(s32) << _MANTISSA_BITS).bitcast(f32)


def scale(x: Value, n: Value) -> Value:
    """x * 2^n for whole n from -254 to 254. Where there are tables n may be anything, and is floored."""
    if has_tables():
        return _avx512_masked("scalef", x, n)
    # Two factors, each with half of the exponent, reach the subnormals and infinity.
    exponents = (n + (ROUNDER + 2 * BIAS)).bitcast(s32)
    first = exponents >> 1 << _MANTISSA_BITS
    second = (exponents << _MANTISSA_BITS) - first
    return x * first.bitcast(f32) * second.bitcast(f32)


def fraction(x: Value) -> Value:
    """x - floor(x), and zero for the infinities. Needs `has_tables`."""
    return _avx512_masked("reduce", x, 0b1_001)  # quietly, and rounding down


def split(x: Value) -> tuple[Value, Value]:
    """The m in [0.75, 1.5) and the whole e for which x = m * 2^e.

    Zero and infinity have an infinite e. For a negative x or NaN, e is NaN.
    """
    if has_tables():
        mantissa = _avx512_masked("getmant", x, 0b11_11)  # NaN if negative; the interval around 1
        return mantissa, _avx512_masked("getexp", x) - _avx512_masked("getexp", mantissa)
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**_MANTISSA_BITS, x).bitcast(s32)
    whole = bits - constant(0.75, f32).bitcast(s32) >> _MANTISSA_BITS
    exponent = whole.cast(f32) - select(subnormal, float(_MANTISSA_BITS), 0.0)
    special = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    mantissa = (bits - (whole << _MANTISSA_BITS)).bitcast(f32)
    return mantissa, select((x > 0) & (x < math.inf), exponent, special)


def rough_rsqrt(x: Value) -> Value:
    """1 / sqrt(x) to 14 bits, without the divider. It exists where tables do."""
    wide, every_lane = _widen(x), constant(-1, s16)
    return extract(intrinsic("x86.avx512.rsqrt14.ps.512", f32, 16, wide, wide, every_lane), 0, x.lanes)


def look_up(table: Sequence[float], index: Value) -> Value:
    """The entry, of 16 or 32, that the low bits of `index` name: one permutation of registers."""
    if index.lanes > 16:
        return join([look_up(table, piece) for piece in pieces(index, 16)])
    first, *second = (constants(list(table[start : start + 16]), f32) for start in range(0, len(table), 16))
    name = "vpermi2var.ps" if second else "permvar.sf"
    found = intrinsic(f"x86.avx512.{name}.512", f32, 16, first, _widen(index.bitcast(s32)), *second)
    return extract(found, 0, index.lanes)


def nearest_integer(x: Value) -> Value:
    """As an s32, for magnitudes below 2^22. Ties go to even."""
    return (x + ROUNDER).bitcast(s32) - constant(ROUNDER, f32).bitcast(s32)


def _widen(x: Value) -> Value:
    """Short vectors and scalars borrow a whole register, so that their bits are those of long ones."""
    return splat(x, 16) if x.lanes == 1 else repeated(x, 16)


def _avx512_masked(instruction: str, x: Value, *others: Value | int) -> Value:
    """An instruction that LLVM offers only with a mask and a rounding mode."""
    if x.lanes > 16:
        cut = [pieces(arg, 16) if isinstance(arg, Value) else itertools.repeat(arg) for arg in others]
        return join([_avx512_masked(instruction, *args) for args in zip(pieces(x, 16), *cut, strict=False)])
    args = [_widen(arg) if isinstance(arg, Value) else constant(arg, s32) for arg in (x, *others)]
    every_lane, current_rounding = constant(-1, s16), constant(4, s32)
    name = f"x86.avx512.mask.{instruction}.ps.512"
    return extract(intrinsic(name, f32, 16, *args, args[0], every_lane, current_rounding), 0, x.lanes)
