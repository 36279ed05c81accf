"""The exponential and the logarithm of f64, from their plain series: for accuracy, not for speed."""

from __future__ import annotations

import math

from tilework.jit.polynomials import horner
from tilework.jit.values import Value, constant, maximum, minimum, multiply_add, select
from tilework.layout import f64, s64

_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # the first multiplies exponents exactly
_MANTISSA_BITS, _BIAS = 52, 1023
_ROUNDER = 1.5 * 2**_MANTISSA_BITS


def exp(x: Value) -> Value:
    x = minimum(maximum(x, -750), 710)
    shifted = x * (1 / math.log(2)) + _ROUNDER
    n, exponent = shifted - _ROUNDER, shifted.bitcast(s64) - constant(_ROUNDER, f64).bitcast(s64)
    result = horner(x - n * _LN2_HIGH - n * _LN2_LOW, [1 / math.factorial(k) for k in range(14)])
    for half in (exponent >> 1, exponent - (exponent >> 1)):  # two factors reach the subnormals and infinity
        result *= (half + _BIAS << _MANTISSA_BITS).bitcast(f64)
    return select(x == x, result, x)


def log(x: Value) -> Value:
    """From log(m) = 2 atanh(s), with s = (m - 1) / (m + 1)."""
    subnormal = x < 2.0 ** (1 - _BIAS)
    bits = select(subnormal, x * 2.0**_MANTISSA_BITS, x).bitcast(s64)
    whole = bits - constant(math.sqrt(0.5), f64).bitcast(s64) >> _MANTISSA_BITS
    mantissa = (bits - (whole << _MANTISSA_BITS)).bitcast(f64)
    n, s = select(subnormal, whole - _MANTISSA_BITS, whole).cast(f64), (mantissa - 1) / (mantissa + 1)
    series = s * horner(s * s, [2 / (2 * k + 1) for k in range(11)])
    result = multiply_add(n, _LN2_HIGH, multiply_add(n, _LN2_LOW, series))
    return select((x > 0) & (x < math.inf), result, select(x == 0, -math.inf, select(x < 0, math.nan, x)))


def log1p(x: Value) -> Value:
    """The quotient makes up for the rounding of 1 + x."""
    u = x + 1
    return select((u == 1) | (u == math.inf), x, log(u) * (x / (u - 1)))


def expm1(x: Value) -> Value:
    """Near zero, the quotient makes up for the rounding of exp(x)."""
    u = exp(x)
    return select(u == 1, x, select(abs(x) < 1, (u - 1) * (x / log(u)), u - 1))
