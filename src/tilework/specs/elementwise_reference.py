"""What the elementwise operations mean, in float64 NumPy.

This is the oracle for the kernels, so it follows the textbook definitions and shares no formula
with them. NaN and infinities pass through without a warning.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilework.expr import REDUCTIONS, Expr, fold, operand
from tilework.layout import WHOLE_BYTES, DataType

Array = NDArray[Any]

_ERF_STEP, _ERF_END = 1 / 256, 6  # beyond 6, erf is 1 in float64


@functools.cache
def _erf_grid() -> Array:
    return np.array([math.erf(i * _ERF_STEP) for i in range(round(_ERF_END / _ERF_STEP) + 1)])


def _erf(x: Array) -> Array:
    """`math.erf` at the nearest grid point, plus two-point Gauss quadrature of the rest of the way."""
    end = np.minimum(np.abs(x), _ERF_END)
    nearest = np.rint(np.fmin(end, _ERF_END) / _ERF_STEP)  # fmin keeps NaN out of the index
    rest = end - nearest * _ERF_STEP
    heights = sum(np.exp(-np.square(end - rest * (0.5 + side / math.sqrt(12)))) for side in (-1, 1))
    return np.asarray(
        np.copysign(_erf_grid()[nearest.astype(np.intp)] + rest * heights / math.sqrt(math.pi), x)
    )


def _normal_cdf(x: Array) -> Array:
    return np.asarray((1 + _erf(x / math.sqrt(2))) / 2)


def _logistic(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _gelu_tanh(x: Array) -> Array:
    return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2)


def _power(x: Array, exponent: float) -> Array:
    """As in PyTorch, a half is a square root: that differs from C's `pow` at -0 and -inf."""
    return np.asarray(np.sqrt(x) ** (2 * exponent) if abs(exponent) == 0.5 else np.power(x, exponent))


def _cast(dtype: DataType, x: Array) -> Array:
    if x.dtype.kind == "f" and dtype.kind in ("int", "uint"):
        low, high = map(float, dtype.limits)
        return np.asarray(np.clip(np.trunc(np.nan_to_num(x)), low, high))
    return x.astype(dtype.numpy)


def _in_float64(function: Callable[..., Any]) -> Callable[..., Array]:
    """Widens the arguments and the result, truth values too, and keeps NumPy quiet."""

    def widened(*args: Array | float) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(function(*(np.asarray(arg, np.float64) for arg in args)), np.float64)

    return widened


_ELTWISE: dict[str, Callable[[Array, float, float], Any]] = {
    "abs": lambda x, alpha, beta: np.abs(x),
    "clip": lambda x, alpha, beta: np.clip(x, alpha, beta),
    "clip_v2": lambda x, alpha, beta: np.clip(x, alpha, beta),
    "cos": lambda x, alpha, beta: np.cos(x),
    "elu": lambda x, alpha, beta: np.where(x > 0, x, alpha * np.expm1(x)),
    "erf": lambda x, alpha, beta: _erf(x),
    "exp": lambda x, alpha, beta: np.exp(x),
    "gelu_erf": lambda x, alpha, beta: x * _normal_cdf(x),
    "gelu_tanh": lambda x, alpha, beta: _gelu_tanh(x),
    "hardsigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "hardswish": lambda x, alpha, beta: x * np.clip(alpha * x + beta, 0, 1),
    "linear": lambda x, alpha, beta: alpha * x + beta,
    "log": lambda x, alpha, beta: np.log(x),
    "logistic": lambda x, alpha, beta: _logistic(x),
    "mish": lambda x, alpha, beta: x * np.tanh(np.logaddexp(0, x)),
    "pow": lambda x, alpha, beta: alpha * _power(x, beta),
    "relu": lambda x, alpha, beta: np.where(x > 0, x, alpha * x) if alpha else np.maximum(x, 0),
    "round": lambda x, alpha, beta: np.rint(x),
    "rsqrt": lambda x, alpha, beta: 1 / np.sqrt(x),
    "sin": lambda x, alpha, beta: np.sin(x),
    "soft_relu": lambda x, alpha, beta: np.logaddexp(0, alpha * x) / alpha,
    "sqrt": lambda x, alpha, beta: np.sqrt(x),
    "square": lambda x, alpha, beta: x * x,
    "swish": lambda x, alpha, beta: x * _logistic(alpha * x),
    "tanh": lambda x, alpha, beta: np.tanh(x),
}


def _gelu_tanh_slope(x: Array) -> Array:
    rate = math.sqrt(2 / math.pi)
    t = np.tanh(rate * (x + 0.044715 * x**3))
    return np.asarray((1 + t + x * (1 - t * t) * rate * (1 + 3 * 0.044715 * x * x)) / 2)


def _mish_slope(x: Array) -> Array:
    t = np.tanh(np.logaddexp(0, x))
    return np.asarray(t + x * (1 - t * t) * _logistic(x))


def _swish_slope(x: Array) -> Array:
    result: Array = _logistic(x) * (1 + x * _logistic(-x))
    return result


def _finite(x: Array) -> Array:
    """A slope at an infinity is its limit, which is reached long before."""
    return np.clip(x, -1e50, 1e50)


def _is_between(x: Array, low: float, high: float) -> Array:
    """As in PyTorch, a gradient passes at NaN."""
    return np.asarray(~((x <= low) | (x >= high)))


def _hardswish_slope(x: Array, alpha: float, beta: float) -> Array:
    gate = alpha * x + beta
    return np.where(_is_between(gate, 0, 1), gate + alpha * x, gate >= 1)


_SLOPES: dict[str, Callable[[Array, float, float], Any]] = {
    "abs": lambda x, alpha, beta: np.nan_to_num(np.sign(x)),
    "clip": lambda x, alpha, beta: ~((x <= alpha) | (x > beta)),
    "clip_v2": _is_between,
    "cos": lambda x, alpha, beta: -np.sin(x),
    "elu": lambda x, alpha, beta: np.where(x > 0, 1, alpha * np.exp(x)),
    "erf": lambda x, alpha, beta: np.exp(-x * x) * 2 / math.sqrt(math.pi),
    "exp": lambda x, alpha, beta: np.exp(x),
    "gelu_erf": lambda x, alpha, beta: (
        _normal_cdf(x) + _finite(x) * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    ),
    "gelu_tanh": lambda x, alpha, beta: _gelu_tanh_slope(_finite(x)),
    "hardsigmoid": lambda x, alpha, beta: alpha * _is_between(alpha * x + beta, 0, 1),
    "hardswish": _hardswish_slope,
    "linear": lambda x, alpha, beta: np.full_like(x, alpha),
    "log": lambda x, alpha, beta: 1 / x,
    "logistic": lambda x, alpha, beta: _logistic(x) * _logistic(-x),
    "mish": lambda x, alpha, beta: _mish_slope(_finite(x)),
    "pow": lambda x, alpha, beta: alpha * beta * _power(x, beta - 1) if beta else np.zeros_like(x),
    "relu": lambda x, alpha, beta: np.where(x > 0, 1, alpha) if alpha else ~(x <= 0),
    "round": lambda x, alpha, beta: np.zeros_like(x),
    "rsqrt": lambda x, alpha, beta: -0.5 / np.sqrt(x) ** 3,
    "sin": lambda x, alpha, beta: np.cos(x),
    "soft_relu": lambda x, alpha, beta: _logistic(alpha * x),
    "sqrt": lambda x, alpha, beta: 0.5 / np.sqrt(x),
    "square": lambda x, alpha, beta: 2 * x,
    "swish": lambda x, alpha, beta: _swish_slope(_finite(alpha * x)),
    "tanh": lambda x, alpha, beta: 1 / np.cosh(x) ** 2,
}

_SLOPES_FROM_RESULT: dict[str, Callable[[Array, float, float], Any]] = {
    "clip_v2": _is_between,
    "elu": lambda y, alpha, beta: np.where(y > 0, 1, y + alpha),
    "exp": lambda y, alpha, beta: y,
    "logistic": lambda y, alpha, beta: y * (1 - y),
    "relu": _SLOPES["relu"],
    "sqrt": lambda y, alpha, beta: 0.5 / y,
    "tanh": lambda y, alpha, beta: 1 - y * y,
}

_BINARY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "eq": np.equal,
    "ne": np.not_equal,
}

_NODES: dict[str, Callable[..., Any]] = {
    **_BINARY,
    "multiply_add": lambda a, b, c: a * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "round": np.rint,
    "trunc": np.trunc,
    "floor": np.floor,
    "ceil": np.ceil,
    "floor_div": np.floor_divide,
    "mod": np.mod,
    "fmod": np.fmod,
    "isnan": np.isnan,
    "isinf": np.isinf,
    "xor": np.logical_xor,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "where": np.where,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "pow": np.power,
    "logistic": _logistic,
    "softplus": lambda x: np.logaddexp(0, x),
    "tanh": np.tanh,
    "erf": _erf,
    "normal_cdf": _normal_cdf,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    **{f"a{op}": getattr(np, f"arc{op}") for op in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{f"as_{dtype}": functools.partial(_cast, dtype) for dtype in WHOLE_BYTES},
}

_INTEGER_NODES: dict[str, Callable[..., Any]] = {
    **_NODES,
    **dict.fromkeys(("round", "trunc", "floor", "ceil"), np.positive),
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "pow": lambda a, b: np.where(b < 0, np.isin(a, (1, -1)) * a ** (b & 1), a ** np.maximum(b, 0)),
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "bit_not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}

_MOMENTS: dict[str, Callable[..., Any]] = {
    "row_centre": np.mean,
    "row_excess": lambda *args, **options: np.zeros_like(np.mean(*args, **options)),
    "row_variance": np.var,
}
_REDUCTIONS: dict[str, tuple[np.ufunc, float]] = {
    "row_sum": (np.add, 0),
    "row_product": (np.multiply, 1),
    "row_fmax": (np.fmax, -math.inf),
    "row_max": (np.maximum, -math.inf),
    "row_min": (np.minimum, math.inf),
}

ELTWISE: dict[str, Callable[[Array, float, float], Array]] = {
    name: _in_float64(function) for name, function in _ELTWISE.items()
}
SLOPES, SLOPES_FROM_RESULT = (
    {name: _in_float64(function) for name, function in table.items()}
    for table in (_SLOPES, _SLOPES_FROM_RESULT)
)
BINARY: dict[str, Callable[[Array, Array], Array]] = {
    name: _in_float64(function) for name, function in _BINARY.items()
}


def evaluate_over(
    formula: Expr,
    operands: Sequence[Array],
    shape: tuple[int, ...],
    axes: tuple[int, ...],
    dtype: DTypeLike = np.float64,
) -> Array:
    """The formula of operands that broadcast to `shape`, with rows along `axes`. It is not broadcast."""
    is_integer = np.issubdtype(dtype, np.integer)

    def number(value: float) -> Array:
        limits = np.iinfo(dtype) if is_integer else None
        return np.asarray(int(min(max(value, limits.min), limits.max)) if limits else value, dtype)

    def visit(node: Expr, args: list[Array]) -> Array:
        if node.op == "constant":
            return number(node.value)
        if node.op == "row_length":
            return number(math.prod(shape[axis] for axis in axes))
        if moment := _MOMENTS.get(node.op):
            return np.asarray(moment(np.broadcast_to(args[0], shape), axes, keepdims=True))
        if node.op in REDUCTIONS:
            (ufunc, identity), whole = _REDUCTIONS[node.op], np.broadcast_to(args[0], shape)
            return np.asarray(ufunc.reduce(whole, axes, dtype, keepdims=True, initial=number(identity)))
        return np.asarray((_INTEGER_NODES if is_integer else _NODES)[node.op](*args)).astype(dtype)

    with np.errstate(all="ignore"):
        known = {operand(index): np.asarray(array).astype(dtype) for index, array in enumerate(operands)}
        return fold(formula, visit, known)


def evaluate(formula: Expr, operands: Sequence[Array]) -> Array:
    """The formula at each position of the broadcast operands. Rows lie along the last axis."""
    shape = np.broadcast_shapes(*map(np.shape, operands))
    return np.broadcast_to(evaluate_over(formula, operands, shape, (-1,)), shape).astype(np.float64)
