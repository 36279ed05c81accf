"""Toom-Cook's minimal filtering along one axis: outputs = A [(G taps) * (B inputs)]."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilework import jit
from tilework.jit import Value

Matrix = Sequence[Sequence[float]]

# By the number of points: the positive ones. Each has its negative; infinity is one more, and zero makes
# up an even number. These eighths, which keep A and B exact, amplify rounding errors least: for six
# points in two dimensions 4.8 times, against 10.8 with the usual 1 and 2.
_POINTS = {
    3: (1.0,),
    4: (1.0,),
    5: (0.375, 1.25),
    6: (0.625, 1.5),
    7: (0.25, 0.875, 1.75),
    8: (0.5, 1.0, 2.0),
}


class Transforms(NamedTuple):
    a: Matrix
    g: Matrix
    b: Matrix


class Scheme(NamedTuple):
    """F(outputs, kernel). With a stride, it is the sum of one such for each class of taps."""

    outputs: int
    kernel: int
    stride: int

    @property
    def inputs(self) -> int:
        return (self.outputs - 1) * self.stride + self.kernel

    @property
    def points(self) -> int:
        return self.kernel + min(self.stride, self.kernel) * (self.outputs - 1)

    @property
    def weights(self) -> Matrix:
        """The distinct rows of G. The points of a class with a single tap all share one."""
        return list(dict.fromkeys(map(tuple, self.transforms.g)))

    @property
    def distinct_weights(self) -> int:
        """Their number, which the cost model asks of schemes that are never worked out."""
        classes = (
            len(range(first, self.kernel, self.stride)) for first in range(min(self.stride, self.kernel))
        )
        return sum(taps + (self.outputs - 1) * (taps > 1) for taps in classes)

    @property
    def weight_of_point(self) -> list[int]:
        return [self.weights.index(tuple(row)) for row in self.transforms.g]

    @property
    def transforms(self) -> Transforms:
        return _strided(self)


@functools.cache
def _strided(scheme: Scheme) -> Transforms:
    outputs, kernel, stride = scheme
    a, g, b = (np.zeros((scheme.points, size)) for size in (outputs, kernel, scheme.inputs))
    done = 0
    for first in range(min(stride, kernel)):
        part = _toom_cook(outputs, len(range(first, kernel, stride)))
        points = slice(done, done := done + len(part.g))
        a[points], g[points, first::stride] = np.transpose(part.a), part.g
        b[points, first::stride][:, : len(part.b)] = part.b
    return Transforms(a.T.tolist(), g.tolist(), b.tolist())


def _toom_cook(outputs: int, kernel: int) -> Transforms:
    count = outputs + kernel - 1
    if kernel == 1:  # nothing to save
        return Transforms(np.eye(count).tolist(), [[1.0]] * count, np.eye(count).tolist())
    points = [0.0] * (1 - count % 2) + [sign * point for point in _POINTS[count] for sign in (1, -1)]
    others = [[other for other in points if other != point] for point in points]
    scales = [math.prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)]
    a = [[point**power for point in points] + [float(power == outputs - 1)] for power in range(outputs)]
    g = [
        [point**power / scale for power in range(kernel)] for point, scale in zip(points, scales, strict=True)
    ]
    b = [[*np.poly(rest)[::-1], 0.0] for rest in others]
    return Transforms(a, [*g, np.eye(kernel)[-1].tolist()], [*b, list(np.poly(points)[::-1])])


def transform(rows: Matrix, columns: Matrix, load: Callable[[int, int], Value]) -> Iterator[list[Value]]:
    """The rows of `rows @ values @ columns.T`. Each value is loaded, and each row made, as late as can be."""
    halfway = [apply(rows, [load(y, x) for y in range(len(rows[0]))]) for x in range(len(columns[0]))]
    return (apply(columns, row) for row in zip(*halfway, strict=True))


def apply(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """matrix @ values. The rows or columns of opposite points differ only in signs, and share their work."""
    weights, terms = np.array(matrix), list(values)
    for j in range(len(terms) - 1):
        if _are_mirrored(left := weights[:, j].copy(), right := weights[:, j + 1].copy()):
            weights[:, j], weights[:, j + 1] = (left + right) / 2, (left - right) / 2
            terms[j : j + 2] = terms[j] + terms[j + 1], terms[j] - terms[j + 1]
    results: list[Value] = []
    while (i := len(results)) < len(weights):
        if i + 1 < len(weights) and _are_mirrored(upper := weights[i], lower := weights[i + 1]):
            (scale, even), (factor, odd) = (_factored((upper + sign * lower) / 2, terms) for sign in (1, -1))
            results += [_scaled(*_factored([scale, sign * factor], [even, odd])) for sign in (1, -1)]
        else:
            results.append(_scaled(*_factored(weights[i], terms)))
    return results


def _are_mirrored(a: NDArray[np.float64], b: NDArray[np.float64]) -> bool:
    return np.allclose(abs(a), abs(b)) and not np.allclose(a, b) and not np.allclose(a, -b)


def _factored(weights: Sequence[float], terms: Sequence[Value]) -> tuple[float, Value]:
    """The weighted sum as a factor and a value, with one instruction for each term after the first."""
    used = [(float(weight), term) for weight, term in zip(weights, terms, strict=True) if abs(weight) > 1e-12]
    (factor, total), *rest = sorted(used, key=lambda pair: (pair[0] != 1, math.frexp(abs(pair[0]))[0] != 0.5))
    for weight, term in rest:
        ratio = weight / factor
        total = (
            total + term
            if ratio == 1
            else total - term
            if ratio == -1
            else jit.multiply_add(term, ratio, total)
        )
    return factor, total


def _scaled(factor: float, value: Value) -> Value:
    return value if factor == 1 else value * factor
