"""The circular functions of any f32, and their inverses."""

from __future__ import annotations

import math

from tilework.jit.control import Var, rarely, when
from tilework.jit.floats import ROUNDER, copy_sign
from tilework.jit.polynomials import fit, horner
from tilework.jit.values import Value, constant, elementwise, has_fused_multiply_add, multiply_add, select
from tilework.jit.vectors import any_lane
from tilework.layout import f32, s32, s64

_PI_BITS = 200
_PI = 0x3_243F6A88_85A308D3_13198A2E_03707344_A4093822_299F31D0_08  # pi * 2^200


def sin(x: Value) -> Value:
    quarters, rest = _reduce(abs(x))
    return _flip(_sine(quarters, rest), x.bitcast(s32))


def cos(x: Value) -> Value:
    quarters, rest = _reduce(abs(x))
    return _sine(quarters + 1, rest)


def tan(x: Value) -> Value:
    quarters, rest = _reduce(abs(x))
    return _flip(_sine(quarters, rest) / _sine(quarters + 1, rest), x.bitcast(s32))


def _small_asin(x: Value) -> Value:
    """The arcsine of x up to a half. Of a larger |x| it is half the arccosine."""
    is_small = abs(x) <= 0.5
    square = select(is_small, x * x, (1 - abs(x)) * 0.5)
    root = select(is_small, x, elementwise("sqrt", square))
    series = horner(square, fit(lambda z: (math.asin(z**0.5) / z**0.5 - 1) / z, 0, 0.25, 4))
    return multiply_add(root * square, series, root)


def asin(x: Value) -> Value:
    angle = _small_asin(x)
    return copy_sign(select(abs(x) <= 0.5, angle, math.pi / 2 - 2 * angle), x)


def acos(x: Value) -> Value:
    angle = _small_asin(x)
    return select(abs(x) <= 0.5, math.pi / 2 - angle, select(x < 0, math.pi - 2 * angle, 2 * angle))


def atan(x: Value) -> Value:
    return atan2(x, constant(1, f32, x.lanes))


def atan2(y: Value, x: Value) -> Value:
    """With the special cases of C's, from the slope of whichever axis is nearer."""
    is_steep = abs(y) > abs(x)
    slope = select(is_steep, abs(x), abs(y)) / select(is_steep, abs(y), abs(x))
    slope = select(abs(x) == abs(y), (x != 0).cast(f32), slope)  # two zeros, or two infinities
    series = horner(slope * slope, fit(lambda z: (math.atan(z**0.5) / z**0.5 - 1) / z, 0, 1, 8))
    angle = multiply_add(slope * (slope * slope), series, slope)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return copy_sign(select(x.bitcast(s32) < 0, math.pi - angle, angle), y)


def _flip(x: Value, sign_bit: Value) -> Value:
    return (x.bitcast(s32) ^ sign_bit & -(1 << 31)).bitcast(f32)


def _sine(quarters: Value, rest: Value) -> Value:
    """The sine of so many quarter turns plus `rest`."""
    square, reach = rest * rest, 0.8**2  # a little over pi / 4, since the count of quarters is rounded
    odd = horner(square, fit(lambda z: (math.sin(z**0.5) / z**0.5 - 1) / z, 0, reach, 2))
    even = horner(square, [1, *fit(lambda z: (math.cos(z**0.5) - 1) / z, 0, reach, 3)])
    return _flip(select((quarters & 1) == 0, multiply_add(rest * square, odd, rest), even), quarters << 30)


def _reduce(x: Value) -> tuple[Value, Value]:
    """For x >= 0: the nearest count of quarter turns, right in its low two bits, and the angle left."""
    # Unfused products are exact only if the count and each piece of pi share 24 bits between them.
    piece_bits, pieces, limit = (24, 3, 2.0**16) if has_fused_multiply_add() else (12, 5, 2.0**12)
    quarters, rest = map(Var, _reduce_small(x, _quarter_turn(piece_bits, pieces)))
    large = x > limit
    with when(rarely(any_lane(large))):
        for variable, value in zip((quarters, rest), _reduce_large(x), strict=True):
            variable.value = select(large, value, variable.value)
    return quarters.value, rest.value


def _quarter_turn(bits: int, pieces: int) -> list[float]:
    """Floats of `bits` bits each that add up to pi / 2."""
    shifts = (_PI.bit_length() - bits * (i + 1) for i in range(pieces))
    return [math.ldexp((_PI >> shift) % 2**bits, shift - _PI_BITS - 1) for shift in shifts]


def _reduce_small(x: Value, quarter_turn: list[float]) -> tuple[Value, Value]:
    """Cody and Waite's way: subtracts the quarter turns one piece at a time."""
    count = multiply_add(x, 2 / math.pi, ROUNDER)
    for piece in quarter_turn:
        x = multiply_add(count - ROUNDER, -piece, x)
    return count.bitcast(s32), x


def _reduce_large(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's way: counts turns in 64-bit fixed point, where whole ones overflow away."""
    bits = x.bitcast(s32).cast(s64)
    mantissa = bits & 0x7F_FFFF | 0x80_0000
    # x is mantissa * 2^(skipped - 24), so it meets the 64 bits of 2^-24 / 2 pi that follow `skipped`.
    skipped = (bits >> 23) - 126
    inverse = (1 << _PI_BITS + 256 - 24) // (2 * _PI)
    words = [constant((inverse >> shift) % 2**64, s64, x.lanes) for shift in (192, 128, 64, 0)]
    first, second = (
        select(skipped < 64, words[i], select(skipped < 128, words[i + 1], words[i + 2])) for i in (0, 1)
    )
    window = first << (skipped & 63) | second.logical_shift(1).logical_shift(~skipped & 63)

    turns = mantissa * window
    quarters = turns + (1 << 61) >> 62
    rest = (turns - (quarters << 62)).cast(f32) * (math.tau / 2**64)
    return quarters.cast(s32), select(x < math.inf, rest, math.nan)
