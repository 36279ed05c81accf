"""Conversions between data types, with the same bits on every target, except within a NaN.

They follow NumPy: round to nearest even, keep subnormals, overflow to infinity (or to NaN if there
is none). Floats saturate on their way to integers, and NaN becomes 0.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import numpy as np

from tilework.jit.builder import body, target
from tilework.jit.control import Var, rarely, when
from tilework.jit.floats import ROUNDER
from tilework.jit.values import (
    Value,
    constant,
    constants,
    elementwise,
    intrinsic,
    ir_type,
    maximum,
    minimum,
    select,
)
from tilework.jit.vectors import any_lane, join, pick, pieces
from tilework.layout import (
    DataType,
    bf16,
    boolean,
    e8m0,
    f4_in_byte,
    f8_e4m3,
    f8_e5m2,
    f16,
    f32,
    f64,
    s8,
    s16,
    s32,
    u8,
)

CONVERTIBLE = frozenset({f32, bf16, f16, f8_e4m3, f8_e5m2, e8m0, s32, s16, s8, u8, boolean})

_INFINITY = 0x7F80_0000


def convert(value: Value, dtype: DataType) -> Value:
    if value.dtype is dtype:
        return value
    if dtype is boolean:
        return _computable(value) != 0
    if not dtype.is_float:
        return _saturate(_computable(value), dtype)
    if dtype in (f32, f64):
        return _computable(value).cast(dtype)
    single = _round_to_odd(value) if value.dtype is f64 else convert(value, f32)
    if dtype is e8m0:  # which has no zero and no sign
        exponent = (single.bitcast(s32) + 0x40_0000).logical_shift(23)
        return select(single > 0, minimum(exponent, 0xFF), 0xFF).cast(dtype)
    return _to_bf16(single) if dtype is bf16 else _narrow(single, dtype)


def convert_wrapping(value: Value, dtype: DataType) -> Value:
    """`convert`, except that an integer wraps on its way to another, as in NumPy's casts."""
    wraps = not (value.dtype.is_float or dtype.is_float or dtype is boolean)
    return value.cast(dtype) if wraps else convert(value, dtype)


def _computable(value: Value) -> Value:
    """The value in a type that has arithmetic."""
    if value.dtype is bf16:
        return _widen_bf16(value)
    if value.dtype is e8m0:  # the least is subnormal, and the greatest NaN
        exponent = value.cast(s32)
        return select((exponent - 1 & 0xFF) > 0xFD, exponent << 23 | 0x40_0000, exponent << 23).bitcast(f32)
    return _widen(value) if value.dtype.is_float and value.dtype.bits < 32 else value


def _fills_avx2(value: Value) -> bool:
    return target().has("avx2") and target().lanes == 8 and value.lanes % 8 == 0


def _widen_bf16(value: Value) -> Value:
    if target().has("avx512bw") and value.lanes % 32 == 0:  # a shuffle for each half, and no shift
        zeros = constant(0, s16, 32)
        orders = [
            constants([first + at // 2 if at % 2 else 32 for at in range(32)], s16) for first in (0, 16)
        ]
        halves = (
            intrinsic("x86.avx512.vpermi2var.hi.512", s16, 32, words, order, zeros)
            for words in pieces(value.bitcast(s16), 32)
            for order in orders
        )
        return join(list(halves)).bitcast(f32)
    if not _fills_avx2(value):
        return (value.cast(s32) << 16).bitcast(f32)
    # A load can fill both halves of a register for free, and then one shuffle of bytes does the rest.
    places = constants([at // 4 * 2 + at % 2 if at % 4 > 1 else -1 for at in range(32)], s8)
    doubled = (join([piece, piece]).bitcast(s8) for piece in pieces(value, 8))
    return join([intrinsic("x86.avx2.pshuf.b", s8, 32, both, places).bitcast(f32) for both in doubled])


def _round_to_odd(value: Value) -> Value:
    """An f64 as the f32 that rounds to any narrower type as it would itself."""
    nearest = value.cast(f32)
    kept, bits = abs(nearest.cast(f64)), nearest.bitcast(s32)
    return select(kept > abs(value), bits - 1 | 1, select(kept < abs(value), bits | 1, bits)).bitcast(f32)


def round_to_even(value: Value) -> Value:
    """The nearest whole f32 or f64."""
    if target().has("avx2", "neon"):
        return elementwise("roundeven", value)
    magnitude, large = abs(value), 2.0 ** np.finfo(value.dtype.numpy).nmant
    # Adding so much pushes the fraction out of the mantissa.
    return elementwise("copysign", select(magnitude < large, magnitude + large - large, magnitude), value)


def _saturate(value: Value, dtype: DataType) -> Value:
    low, high = dtype.limits
    if not value.dtype.is_float:
        value = value.cast(s32) if s32.holds(value.dtype) else value
        least, most = value.dtype.limits
        return minimum(maximum(value, max(low, least)), min(high, most)).cast(dtype)
    if value.dtype is f32 and dtype.bits <= 16:
        # NaN fails the comparison, and the addition leaves the rounded number in the low bits.
        number = select(value == value, value, 0) if low else value
        if dtype.bits == 8 and value.lanes % 64 == 0 and target().has("avx512bw"):
            return join([_pack_bytes(piece, dtype) for piece in pieces(number, 64)])
        return (minimum(select(number > low, number, low), high) + ROUNDER).bitcast(s32).cast(dtype)
    dropped = max(high.bit_length() - np.finfo(value.dtype.numpy).nmant - 1, 0)
    largest = high >> dropped << dropped  # the last float within the range
    inside = minimum(maximum(select(value == value, value, 0), low), largest)
    whole = round_to_even(inside).cast(s32 if s32.holds(dtype) else dtype)
    return select(value > largest, high, whole).cast(dtype)


def _pack_bytes(value: Value, dtype: DataType) -> Value:
    """Four registers. NaN and very low numbers convert to the least integer, and packing saturates."""
    high, every, as_set = dtype.limits[1], constant(-1, s16), constant(4, s32)
    a, b, c, d = (
        intrinsic("x86.avx512.mask.cvtps2dq.512", s32, 16, piece, constant(0, s32, 16), every, as_set)
        for piece in pieces(select(value > high, high, value), 16)
    )
    halves = (intrinsic("x86.avx512.packssdw.512", s16, 32, *pair) for pair in ((a, b), (c, d)))
    packed = intrinsic(f"x86.avx512.pack{'us' if dtype is u8 else 'ss'}wb.512", dtype, 64, *halves)
    return pick([packed.bitcast(s32)], [at % 4 * 4 + at // 4 for at in range(16)]).bitcast(dtype)


def _rounds_to_bf16(value: Value) -> bool:
    """Whether an instruction rounds this value to bf16. It flushes subnormals to zero."""
    return value.dtype is f32 and value.lanes % 16 == 0 and target().has("avx512bf16")


def convert_flushing(value: Value, dtype: DataType) -> Value:
    """`convert`, except that subnormal bf16 may become zero where that is faster."""
    if not (dtype is bf16 and _rounds_to_bf16(value)):
        return convert(value, dtype)
    name, lanes = ("cvtneps2bf16", 16) if value.lanes % 32 else ("cvtne2ps2bf16", 32)
    operands = [pieces(piece, 16)[::-1] for piece in pieces(value, lanes)]
    return join([intrinsic(f"x86.avx512bf16.{name}.512", bf16, lanes, *each) for each in operands])


def _to_bf16(value: Value) -> Value:
    if target().has("bf16"):
        return _truncated(value, bf16)
    if not _rounds_to_bf16(value):
        return _round_off_low_half(value)
    result = Var(convert_flushing(value, bf16))
    subnormal = (
        intrinsic("x86.avx512.fpclass.ps.512", boolean, 16, piece, constant(0x20, s32))
        for piece in pieces(value, 16)
    )
    with when(rarely(any_lane(functools.reduce(operator.or_, subnormal)))):
        result.value = _round_off_low_half(value)
    return result.value


def _round_off_low_half(value: Value) -> Value:
    """The carry could turn a NaN into a number, so a NaN becomes all ones."""
    bits = value.bitcast(s32)
    upper = bits.logical_shift(16)
    if _fills_avx2(value):  # one instruction picks by the lowest bit
        halves = constants([0x7FFF, 0x8000] * 4).bitcast(f32)
        picked = [intrinsic("x86.avx.vpermilvar.ps.256", f32, 8, halves, part) for part in pieces(upper, 8)]
        half = join(picked).bitcast(s32)
    else:
        half = (upper & 1) + 0x7FFF
    rounded = bits + half | select(value != value, constant(-1, s32), 0)
    return rounded.logical_shift(16).cast(s16).bitcast(bf16)


class _Minifloat(NamedTuple):
    """A narrow IEEE-like format. Magnitudes from `special` up are not finite."""

    mantissa: int
    bias: int
    special: int
    nan: int
    bits: int = 8


_MINIFLOATS = {
    f16: _Minifloat(mantissa=10, bias=15, special=0x7C00, nan=0x7E00, bits=16),
    f8_e5m2: _Minifloat(mantissa=2, bias=15, special=0x7C, nan=0x7E),
    f8_e4m3: _Minifloat(mantissa=3, bias=7, special=0x7F, nan=0x7F),
    f4_in_byte: _Minifloat(mantissa=1, bias=1, special=8, nan=0, bits=4),  # all finite, so it saturates
}


def _as_float(dtype: DataType, lanes: int) -> str:
    """LLVM's own type for a 16-bit float, which values otherwise carry as its bits."""
    name = "half" if dtype is f16 else "bfloat"
    return name if lanes == 1 else f"<{lanes} x {name}>"


def _truncated(value: Value, dtype: DataType) -> Value:
    """An f32 rounded to 16 bits, on a target that has an instruction for it."""
    narrow = _as_float(dtype, value.lanes)
    rounded = body().pure(f"fptrunc {value} to {narrow}")
    bits = body().pure(f"bitcast {narrow} {rounded} to {ir_type(dtype, value.lanes)}")
    return Value(bits, dtype, value.lanes)


def _widen(value: Value) -> Value:
    lanes, form = value.lanes, _MINIFLOATS[value.dtype]
    sign = 1 << form.bits - 1
    if value.dtype is f16 and target().has("f16c", "neon"):
        half = body().pure(f"bitcast {value} to {_as_float(f16, lanes)}")
        single = body().pure(f"fpext {_as_float(f16, lanes)} {half} to {ir_type(f32, lanes)}")
        return Value(single, f32, lanes)
    if target().has("f16c", "neon"):
        return _widen_through_f16(value)
    bits = value.cast(s32)
    magnitude = bits & sign - 1
    shifted = magnitude << 23 - form.mantissa
    normal = select(magnitude >= form.special, shifted | _INFINITY, shifted + (127 - form.bias << 23))
    subnormal = (magnitude.cast(f32) * 2.0 ** (1 - form.bias - form.mantissa)).bitcast(s32)
    widened = select(magnitude < 1 << form.mantissa, subnormal, normal)
    return (widened | (bits & sign) << 32 - form.bits).bitcast(f32)


def _widen_through_f16(value: Value) -> Value:
    """e5m2 is the upper half of an f16. The others fit in one that is too small by a power of two."""
    upper = value.cast(s16) << 8
    if value.dtype is f8_e5m2:
        return _widen(upper.bitcast(f16))
    if value.dtype is f4_in_byte:
        return _widen((upper << 4 >> 3 & ~0x7000).bitcast(f16)) * 2.0**14
    small = upper >> 1 & ~0x4000
    with_nan = small | (small + 0x80) & 0x4000  # a magnitude of all ones carries into the exponent's top bit
    return _widen(with_nan.bitcast(f16)) * 256.0


def _narrow(value: Value, dtype: DataType) -> Value:
    if dtype is f16 and target().has("f16c", "neon"):
        return _truncated(value, f16)
    form = _MINIFLOATS[dtype]
    bits, dropped = abs(value).bitcast(s32), 23 - form.mantissa
    rounded = bits - (127 - form.bias << 23) + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)
    normal = minimum(rounded >> dropped, min(form.special, (1 << form.bits - 1) - 1))
    # Next to this power of two an f32 counts in the format's smallest steps, so the addition rounds.
    anchor = constant(2.0 ** (24 - form.bias - form.mantissa), f32)
    subnormal = (abs(value) + anchor).bitcast(s32) - anchor.bitcast(s32)
    magnitude = select(bits > _INFINITY, form.nan, select(bits < 128 - form.bias << 23, subnormal, normal))
    sign = value.bitcast(s32) >> 32 - form.bits & 1 << form.bits - 1
    return (magnitude | sign).cast(dtype)
