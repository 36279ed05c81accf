"""Elementary functions of f32 vectors and scalars, in the tracing language: kernels cannot call libm.

A lane's bits depend on the target alone, never on its neighbours or their number. The error bounds
are in docs/numerics.md.
"""

from __future__ import annotations

import math

from tilework.jit.conversions import round_to_even
from tilework.jit.floats import (
    BIAS,
    ROUNDER,
    copy_sign,
    exact_product,
    fraction,
    has_tables,
    look_up,
    scale,
    split,
    with_exponent,
    with_sign,
)
from tilework.jit.polynomials import fit, fit_from_zero, horner, piecewise
from tilework.jit.values import (
    Value,
    constant,
    elementwise,
    has_fused_multiply_add,
    maximum,
    minimum,
    multiply_add,
    select,
)
from tilework.layout import f32, s32

_LN2 = math.log(2)
_LN2_HIGH = math.floor(_LN2 * 2**15) / 2**15  # short enough to multiply any exponent exactly
_LN2_LOW = _LN2 - _LN2_HIGH

# The logarithm of the normal distribution's upper tail. An error in it matters in proportion to the
# tail itself, so this is a minimax fit with that weight on [0, 6], by Lawson's iteration. It keeps
# falling beyond 6.
_LOG_TAIL = (
    -_LN2, -0.7978853, -0.31829888, -0.036387578, 0.004895992,
    -9.491889e-05, -0.00012904951, 2.729436e-05, -1.9649967e-06,
)  # fmt: skip


def sqrt(x: Value) -> Value:
    return elementwise("sqrt", x)


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def _reduce(x: Value, steps: int = 1, bias: int = 0, unit: float = _LN2) -> tuple[Value, Value, Value]:
    """Writes x as n `unit` + r, for n a multiple of 1 / `steps`. The unit is ln 2, or half of it.

    Gives n, r, and an index with the steps of n + `bias` in its low bits.
    """
    index = multiply_add(x, 1 / unit, ROUNDER / steps + bias)
    n = index - (ROUNDER / steps + bias)
    if has_fused_multiply_add():  # ln 2 happens to lie within 2e-9 of an f32, so one step will do
        return n, multiply_add(n, -unit, x), index
    return n, x - n * (_LN2_HIGH * (unit / _LN2)) - n * (_LN2_LOW * (unit / _LN2)), index


def _exp_slope(r: Value, factor: float = 1) -> Value:
    """(exp(r) - 1) / r, within half of ln 2 of zero. The `factor`, a power of two, costs nothing."""
    return horner(r, fit(lambda r: factor * math.expm1(r) / r, -_LN2 / 2, _LN2 / 2, 5))


def _exp_by_table(x: Value) -> Value:
    """No upper clamp is needed: a parabola stays positive, and scaling by infinity ignores NaN."""
    n, r, index = _reduce(x, steps=32)
    step = look_up([2 ** (i / 32) for i in range(32)], index)
    reach = math.sqrt(1.5) * _LN2 / 64  # so much wider than r's range levels the error of this fit
    return scale(step * horner(r, fit_from_zero(math.exp, -reach, reach, 2)), n)


def _exp_in_window(x: Value, shift: int = 0) -> Value:
    """For x whose n + `shift` is an exponent of f32. One below the lowest gives 0, and one above, inf."""
    _, r, index = _reduce(x, bias=BIAS + shift)
    return multiply_add(r, _exp_slope(r, 2.0**-shift), 2.0**-shift) * with_exponent(index)


def _normal_exp(x: Value) -> Value:
    """For x from -88 up. Both ends may saturate early."""
    return _exp_by_table(x) if has_tables() else _exp_in_window(minimum(x, 89))


def exp(x: Value) -> Value:
    # Products that underflow are slow. At -176 a factor is zero instead, so masked scores are not.
    if has_tables():
        return _exp_by_table(maximum(x, -176))
    n, r, _ = _reduce(minimum(maximum(x, -176), 89))
    return scale(multiply_add(r, _exp_slope(r), 1), n)


def exp_up_to_zero(x: Value) -> Value:
    """The bits of `exp` for x <= 0 or NaN. Without tables, one factor then reaches the subnormals."""
    shift = 64
    return exp(x) if has_tables() else _exp_in_window(maximum(x, -(BIAS + shift) * _LN2), shift)


def rough_exp(x: Value) -> Value:
    """exp(x) for x <= 0, within 2e-4, in half the instructions where there are tables. It is 1 at zero."""
    if not has_tables():
        return exp_up_to_zero(x)
    power = x * (1 / _LN2)
    return scale(horner(fraction(power), fit_from_zero(math.exp2, 0, 1, 3)), power)


def expm1(x: Value) -> Value:
    """exp(x) - 1, accurate near zero."""
    _, r, index = _reduce(minimum(maximum(x, -20), 89), bias=BIAS - 1)
    half = with_exponent(index)  # of 2^n, which itself may be infinite
    return multiply_add(half, r * _exp_slope(r, 2), -(0.5 - half)) - (0.5 - half)


def log(x: Value) -> Value:
    mantissa, exponent = split(x)
    f = mantissa - 1
    curve = horner(f, fit(lambda f: (math.log1p(f) - f) / f**2, -0.25, 0.5, 7))
    return multiply_add(exponent, _LN2, multiply_add(f * f, curve, f))


def log1p(x: Value) -> Value:
    """log(1 + x), accurate near zero."""
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded
    return select(rounded == 1, x, log(rounded) + minimum(constant(1, f32), lost))  # drops 0 / 0


def _long_log(x: Value) -> tuple[Value, Value]:
    """log(x) as the sum of two floats, from log(m) = 2 atanh(s) with s = (m - 1) / (m + 1)."""
    mantissa, exponent = split(x)
    above, below = mantissa - 1, mantissa + 1
    s = above / below
    product, lost = exact_product(s, below)
    s_low = (above - product - lost - s * (mantissa - (below - 1))) / below
    square = s * s
    series = horner(square, fit(lambda z: 2 * (math.atanh(z**0.5) / z**0.5 - 1) / z, 0, 0.2**2, 3))
    rest = multiply_add(square, multiply_add(s, series, 2 * s_low), 2 * s_low)

    whole = exponent * _LN2_HIGH
    high = whole + 2 * s
    low = whole - high + 2 * s + multiply_add(exponent, _LN2_LOW, rest)
    total = select(low == low, high + low, high)
    return total, low - (total - high)


def power(x: Value, y: Value) -> Value:
    """x to the y, with the special cases of C's `pow`."""
    high, low = _long_log(abs(x))  # exp magnifies the logarithm's error up to a hundredfold
    exponent, lost = exact_product(y, high)
    correction = select(abs(exponent) < 128, multiply_add(y, low, lost), 0)
    magnitude = select((abs(x) == 1) | (y == 0), 1, exp(exponent) * (1 + correction))

    whole = round_to_even(y) == y
    odd = whole & (round_to_even(y * 0.5) != y * 0.5)
    signed = select(odd & (x.bitcast(s32) < 0), -magnitude, magnitude)
    return select(~whole & (x < 0) & (x > -math.inf), math.nan, signed)


def logistic(x: Value) -> Value:
    return 1 / (1 + _normal_exp(-minimum(x, 20)))


def softplus(x: Value) -> Value:
    """log(1 + exp(x)), from the side on which the exponential is at most 1."""
    small = exp_up_to_zero(-abs(x))
    return multiply_add(small, horner(small, fit(lambda e: math.log1p(e) / e, 0, 1, 8)), maximum(x, 0))


def tanh(x: Value) -> Value:
    if has_tables():
        return copy_sign(piecewise(math.tanh, abs(x), flat_from=9.0, pieces=32, degree=5, centred=True), x)
    # With h = r / (1 - exp(-2r)), exp(2r) is h / (h - r). That spares a polynomial its odd powers.
    _, r, index = _reduce(minimum(abs(x), 10), bias=BIAS, unit=_LN2 / 2)
    step = with_exponent(index)
    curve = fit(lambda z: (z**0.5 / math.tanh(z**0.5) - 1) / (2 * z), 0, (_LN2 / 4) ** 2, 1)
    h = horner(r, [0.5, 0.5, horner(r * r, curve)])
    return with_sign(multiply_add(step - 1, h, r) / multiply_add(step, h, h - r), x)


def _exact_tail(x: float) -> float:
    return math.erfc(x / math.sqrt(2)) / 2


def _tail(x: Value) -> Value:
    """The normal distribution's mass above x >= 0, to within an absolute error. It ends at exactly 0."""
    if has_tables():
        return piecewise(_exact_tail, x, flat_from=5.4, pieces=16, degree=4, centred=False)
    return _normal_exp(maximum(horner(x, _LOG_TAIL), -88))


def normal_cdf(x: Value) -> Value:
    tail = _tail(abs(x))
    return select(x > 0, 1 - tail, tail)


def erf(x: Value) -> Value:
    if has_tables():
        return copy_sign(piecewise(math.erf, abs(x), flat_from=3.92, pieces=16, degree=5, centred=True), x)
    near_zero = x * horner(x * x, fit(lambda z: math.erf(z**0.5) / z**0.5, 0, 1, 5))
    far = multiply_add(_tail(abs(x) * math.sqrt(2)), -2, 1)
    return select(abs(x) < 1, near_zero, copy_sign(far, x))


def _half_exp(x: Value) -> Value:
    """exp(x) / 2 for x >= 0, which is finite a little longer than exp(x)."""
    return select(x > 88, constant(math.e / 2, f32), 0.5) * exp(select(x > 88, x - 1, x))


def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def sinh(x: Value) -> Value:
    half, square = _half_exp(abs(x)), x * x
    series = horner(square, fit(lambda z: (math.sinh(z**0.5) / z**0.5 - 1) / z, 0, 4, 4))
    return copy_sign(select(abs(x) < 2, multiply_add(x * square, series, x), half - 0.25 / half), x)


def _log_of_one_plus_or_twice(small: Value, x: Value) -> Value:
    """log1p(small), where `small` tends to 2x. For a large x its squares may have overflowed."""
    is_large = x > 2**13
    return log1p(select(is_large, x - 1, small)) + select(is_large, _LN2, 0.0)


def asinh(x: Value) -> Value:
    return copy_sign(_log_of_one_plus_or_twice(abs(x) + x * x / (1 + sqrt(1 + x * x)), abs(x)), x)


def acosh(x: Value) -> Value:
    return select(x < 1, math.nan, _log_of_one_plus_or_twice(x - 1 + sqrt((x - 1) * (x + 1)), x))


def atanh(x: Value) -> Value:
    return copy_sign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)
