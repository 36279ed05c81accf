"""Sine and cosine of any f32. Nearly all of the work is taking whole half-turns off the angle."""

from __future__ import annotations

import math

from tilework.jit.control import Var, when
from tilework.jit.floats import ROUNDER, has_fused_multiply_add
from tilework.jit.polynomials import fit, horner
from tilework.jit.values import Value, constant, multiply_add, select
from tilework.jit.vectors import reduce_lanes
from tilework.layout import f32, s32, s64

_PI_BITS = 200
_PI = 0x3_243F6A88_85A308D3_13198A2E_03707344_A4093822_299F31D0_08  # pi * 2^200


def sin(x: Value) -> Value:
    return _sine(x, quarter_turns=0)


def cos(x: Value) -> Value:
    return _sine(x, quarter_turns=1)


def _sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns * pi / 2), from an angle within pi / 2 of zero that has the same sine."""
    # Unfused products are exact only if the pieces of pi and the count of half-turns share 24 bits.
    piece_bits, pieces, limit = (24, 3, 2.0**17) if has_fused_multiply_add() else (12, 5, 2.0**12)
    angle = Var(_reduce_small(x, quarter_turns, _pieces_of_pi(piece_bits, pieces)))
    large = abs(x) > limit
    with when(reduce_lanes(large, Value.__or__)):
        angle.value = select(large, _reduce_large(x, quarter_turns), angle.value)
    r = angle.value
    series = fit(lambda z: (math.sin(z**0.5) / z**0.5 - 1) / z, 0, 1.6**2, 4)
    return r * horner(r * r, [1, *series])


def _pieces_of_pi(bits: int, count: int) -> list[float]:
    """Floats of `bits` bits each that add up to pi."""
    shifts = (_PI.bit_length() - bits * (i + 1) for i in range(count))
    return [math.ldexp((_PI >> shift) % 2**bits, shift - _PI_BITS) for shift in shifts]


def _reduce_small(x: Value, quarter_turns: int, pi: list[float]) -> Value:
    """Cody and Waite's way: subtracts a multiple of pi, one piece at a time."""
    if quarter_turns:
        count = multiply_add(x, 1 / math.pi, 0.5) + ROUNDER
        half_turns = count - ROUNDER - 0.5
    else:
        count = multiply_add(x, 1 / math.pi, ROUNDER)
        half_turns = count - ROUNDER
    for piece in pi:
        x = multiply_add(half_turns, -piece, x)
    return (x.bitcast(s32) ^ count.bitcast(s32) << 31).bitcast(f32)


def _reduce_large(x: Value, quarter_turns: int) -> Value:
    """Payne and Hanek's way: counts turns in 64-bit fixed point, where whole ones overflow away."""
    bits = abs(x).bitcast(s32).cast(s64)
    mantissa = bits & 0x7F_FFFF | 0x80_0000
    # x is mantissa * 2^(skipped - 24), so it meets the 64 bits of 2^-24 / 2 pi that follow `skipped`.
    skipped = (bits >> 23) - 126
    inverse = (1 << _PI_BITS + 256 - 24) // (2 * _PI)
    words = [constant((inverse >> shift) % 2**64, s64, x.lanes) for shift in (192, 128, 64, 0)]
    first, second = (
        select(skipped < 64, words[i], select(skipped < 128, words[i + 1], words[i + 2])) for i in (0, 1)
    )
    window = first << (skipped & 63) | second.logical_shift(1).logical_shift(~skipped & 63)

    turns = select(x < 0, -mantissa, mantissa) * window + (quarter_turns << 62)
    mirrored = select((turns ^ turns << 1) < 0, -(1 << 63) - turns, turns)  # sin(a) = sin(pi - a)
    return select(abs(x) < math.inf, mirrored.cast(f32) * (math.tau / 2**64), math.nan)
