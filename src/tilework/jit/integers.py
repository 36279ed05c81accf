"""Powers and shifts of integers, defined for every operand. Results wrap."""

from __future__ import annotations

from tilework.jit.control import Var, repeat
from tilework.jit.values import Value, constant, select
from tilework.jit.vectors import any_lane


def power(base: Value, exponent: Value) -> Value:
    """As in PyTorch, a negative exponent gives zero unless the base is 1 or -1."""
    result, square, bits = Var(constant(1, base.dtype, base.lanes)), Var(base), Var(abs(exponent))
    with repeat(until=lambda: ~any_lane(bits.value != 0)):
        result.value = select((bits.value & 1) != 0, result.value * square.value, result.value)
        square.value *= square.value
        bits.value = bits.value.logical_shift(1)
    return select((exponent < 0) & (abs(base) != 1), 0, result.value)


def _is_within(x: Value, count: Value) -> Value:
    return (count >= 0) & (count < x.dtype.bits)


def shift_left(x: Value, count: Value) -> Value:
    """As in NumPy, a count that is negative or too large shifts everything out."""
    return select(_is_within(x, count), x << count, 0)


def shift_right(x: Value, count: Value) -> Value:
    return select(_is_within(x, count), x >> count, x >> x.dtype.bits - 1 >> 1)
