"""Conversions between data types, with the same bits on every target.

They follow NumPy: round to nearest even, keep subnormals, overflow to infinity. Floats saturate on
their way to integers, and NaN becomes 0.
"""

from __future__ import annotations

from tilework.jit.builder import body, target
from tilework.jit.values import Value, constant, elementwise, intrinsic, ir_type, maximum, minimum, select
from tilework.layout import DataType, bf16, boolean, f16, f32, s8, s16, s32, u8

CONVERTIBLE = frozenset({f32, bf16, f16, s32, s16, s8, u8, boolean})

_SIGN, _INFINITY = -(1 << 31), 0x7F80_0000


def convert(value: Value, dtype: DataType) -> Value:
    if value.dtype is dtype:
        return value
    if dtype is boolean:
        return convert(value, f32) != 0
    if not dtype.is_float:
        return _saturate(value, dtype)
    if dtype is not f32:
        return {bf16: _to_bf16, f16: _to_f16}[dtype](convert(value, f32))
    if value.dtype is bf16:
        return (value.cast(s32) << 16).bitcast(f32)
    return _from_f16(value) if value.dtype is f16 else value.cast(f32)


def round_to_even(value: Value) -> Value:
    """The nearest whole f32."""
    if target().has("avx2", "neon"):
        return elementwise("roundeven", value)
    magnitude = abs(value)  # adding 2^23 pushes its fraction out of the mantissa
    rounded = select(magnitude < 2.0**23, magnitude + 2.0**23 - 2.0**23, magnitude)
    return (rounded.bitcast(s32) | value.bitcast(s32) & _SIGN).bitcast(f32)


def _saturate(value: Value, dtype: DataType) -> Value:
    low = 0 if dtype.kind == "uint" else -(1 << dtype.bits - 1)
    high = low + (1 << dtype.bits) - 1
    if not value.dtype.is_float:
        return minimum(maximum(value.cast(s32), low), high).cast(dtype)
    real = convert(value, f32)
    largest = min(high, 2**31 - 128)  # the last f32 below 2^31
    inside = minimum(maximum(select(real == real, real, 0), low), largest)
    return select(real > largest, high, round_to_even(inside).cast(s32)).cast(dtype)


def convert_flushing(value: Value, dtype: DataType) -> Value:
    """`convert`, except that subnormal bf16 may become zero where one instruction then does the work."""
    if (value.dtype, dtype, value.lanes) == (f32, bf16, 16) and target().has("avx512bf16"):
        return intrinsic("x86.avx512bf16.cvtneps2bf16.512", bf16, 16, value)
    return convert(value, dtype)


def _to_bf16(value: Value) -> Value:
    bits = value.bitcast(s32)
    rounded = bits + select((bits & 0x1_0000) != 0, constant(0x8000, s32), 0x7FFF)
    return select(value == value, rounded, bits | 0x40_0000).logical_shift(16).cast(s16).bitcast(bf16)


def _half(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def _from_f16(value: Value) -> Value:
    lanes = value.lanes
    if target().has("f16c", "neon"):
        half = body().pure(f"bitcast {value} to {_half(lanes)}")
        return Value(body().pure(f"fpext {_half(lanes)} {half} to {ir_type(f32, lanes)}"), f32, lanes)
    bits = value.cast(s32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + select(magnitude >= 0x7C00, constant(224 << 23, s32), 112 << 23)
    subnormal = (magnitude.cast(f32) * 2.0**-24).bitcast(s32)
    return (select(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16).bitcast(f32)


def _to_f16(value: Value) -> Value:
    lanes = value.lanes
    if target().has("f16c", "neon"):
        half = body().pure(f"fptrunc {value} to {_half(lanes)}")
        return Value(body().pure(f"bitcast {_half(lanes)} {half} to {ir_type(f16, lanes)}"), f16, lanes)
    bits = abs(value).bitcast(s32)
    normal = minimum((bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13, 0x7C00)
    # Next to 0.5 an f32 counts in steps of 2^-24, as a subnormal f16 does: the addition rounds.
    subnormal = (abs(value) + 0.5).bitcast(s32) - 0x3F00_0000
    magnitude = select(bits > _INFINITY, 0x7E00, select(bits < 113 << 23, subnormal, normal))
    return (magnitude | value.bitcast(s32) >> 16 & 0x8000).cast(s16).bitcast(f16)
