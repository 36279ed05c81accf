"""Rounding to whole numbers, and the quotients and remainders built on it, for floats and integers.

The results are NumPy's. Nothing traps: an integer divided by zero gives zero, and so does its remainder.
"""

from __future__ import annotations

import math

from tilework.jit.builder import target
from tilework.jit.control import Var, repeat
from tilework.jit.conversions import round_to_even
from tilework.jit.floats import copy_sign
from tilework.jit.values import Value, elementwise, select
from tilework.jit.vectors import any_lane


def floor(x: Value) -> Value:
    if target().has("avx2", "neon"):
        return elementwise("floor", x)
    nearest = round_to_even(x)
    return select(nearest > x, nearest - 1, nearest)


def ceil(x: Value) -> Value:
    return -floor(-x)


def trunc(x: Value) -> Value:
    return elementwise("trunc", x) if target().has("avx2", "neon") else copy_sign(floor(abs(x)), x)


def truncated_quotient(a: Value, b: Value) -> Value:
    """Of integers. Magnitudes are divided, so the least integer over -1 wraps like any other overflow."""
    magnitude = select(b == 0, 0, abs(a) // select(b == 0, 1, abs(b)))
    return select((a < 0) ^ (b < 0), -magnitude, magnitude)


def truncated_remainder(a: Value, b: Value) -> Value:
    """C's `%` and `fmod`: exact, and with the sign of `a`."""
    if not a.dtype.is_float:
        return select(b == 0, 0, a - truncated_quotient(a, b) * b)
    is_defined = (abs(a) < math.inf) & (abs(b) > 0)
    rest = _long_division(select(is_defined, abs(a), 0), select(is_defined, abs(b), 1))
    return select(is_defined, copy_sign(rest, a), math.nan)


def _long_division(dividend: Value, divisor: Value) -> Value:
    """What is left, a bit of the quotient at a time. Every subtraction is exact."""
    rest, multiple = Var(dividend), Var(divisor)
    with repeat(until=lambda: ~any_lane(multiple.value * 2 <= dividend)):
        multiple.value = select(multiple.value * 2 <= dividend, multiple.value * 2, multiple.value)
    with repeat(until=lambda: ~any_lane(rest.value >= divisor)):
        fits = (rest.value >= multiple.value) & (rest.value >= divisor)
        rest.value = select(fits, rest.value - multiple.value, rest.value)
        multiple.value *= 0.5
    return rest.value


def _rounds_up(remainder: Value, b: Value) -> Value:
    """Whether the truncated quotient lies above the true one."""
    return (remainder != 0) & ((remainder < 0) ^ (b < 0))


def floored_remainder(a: Value, b: Value) -> Value:
    """Python's `%`, which has the sign of `b`."""
    rest = truncated_remainder(a, b)
    rest = select(_rounds_up(rest, b), rest + b, rest)
    return copy_sign(rest, b) if a.dtype.is_float else rest


def floored_quotient(a: Value, b: Value) -> Value:
    """Python's `//`. The floor of a rounded a / b would be one too large just below a whole number."""
    rest = truncated_remainder(a, b)
    truncated = (a - rest) / b if a.dtype.is_float else truncated_quotient(a, b)
    floored = select(_rounds_up(rest, b), truncated - 1, truncated)
    return select(b == 0, a / b, copy_sign(round_to_even(floored), a / b)) if a.dtype.is_float else floored
