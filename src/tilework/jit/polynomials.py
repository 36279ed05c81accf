"""Polynomials that stand in for functions, fitted while the kernel is traced.

A fit interpolates at Chebyshev nodes, which is within a bit of the best possible and takes
microseconds. So the source names functions and intervals, and holds no tables of coefficients.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tilework.jit.floats import ROUNDER, look_up
from tilework.jit.values import Number, Value, minimum, multiply_add

Function = Callable[[float], float]


def fit(function: Function, low: float, high: float, degree: int) -> list[float]:
    """The f32 coefficients, constant first, of a polynomial near `function` between `low` and `high`."""
    angles = (math.pi * (i + 0.5) / (degree + 1) for i in range(degree + 1))
    nodes = [low + (high - low) * (1 + math.cos(angle)) / 2 for angle in angles]
    rest = {x: function(x) for x in nodes}
    coefficients: list[float] = []
    # From the highest power down, so that the lower ones make up for each coefficient's rounding.
    for power in reversed(range(degree + 1)):
        leading = sum(y / math.prod(x - other for other in rest if other != x) for x, y in rest.items())
        coefficients.insert(0, float(np.float32(leading)))
        rest = {x: rest[x] - coefficients[0] * x**power for x in nodes[:power]}
    return coefficients


def fit_from_zero(function: Function, low: float, high: float, degree: int) -> list[float]:
    """Like `fit`, but exact at zero."""
    start = function(0)
    return [start, *fit(lambda x: (function(x) - start) / x, low, high, degree - 1)]


def horner(x: Value, coefficients: Sequence[Number]) -> Value:
    """The polynomial with two or more `coefficients`, constant first."""
    *lower, second, highest = coefficients
    total = multiply_add(x, highest, second)
    for coefficient in reversed(lower):
        total = multiply_add(total, x, coefficient)
    return total


def piecewise(
    function: Function, x: Value, flat_from: float, pieces: int, degree: int, centred: bool
) -> Value:
    """`function` of x >= 0, taken to have reached its limit at `flat_from`. Needs `has_tables`.

    Each lane looks up the coefficients of its own piece. Measuring x from the centre of the piece
    takes two more instructions, and keeps large terms from cancelling.
    """
    width = float(np.float32(flat_from / (pieces - 1.5)))  # half a piece at zero, and one for the limit
    x = minimum(x, width * (pieces - 1))
    piece = multiply_add(x, 1 / width, ROUNDER)
    if centred:
        x = multiply_add(piece - ROUNDER, -width, x)
    return horner(x, [look_up(table, piece) for table in _tables(function, width, pieces, degree, centred)])


@functools.cache
def _tables(
    function: Function, width: float, pieces: int, degree: int, centred: bool
) -> list[Sequence[float]]:
    """For each power, its coefficient in every piece."""

    def around(centre: float) -> list[float]:
        origin = centre if centred else 0
        low = centre - origin - width / 2
        return fit(lambda x: function(origin + x), low, low + width, degree)

    first = fit_from_zero(function, 0, width / 2, degree)
    last = [function(math.inf)] + [0.0] * degree
    return list(zip(first, *(around(i * width) for i in range(1, pieces - 1)), last, strict=True))
