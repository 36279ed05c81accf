"""The named formulas: oneDNN's eltwise and binary algorithms, and PyTorch's activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tilework.expr.graph import Expr, ExprLike, apply, constant, operand, where

# The exponents that `power` turns into a few products and roots.
SIMPLE_EXPONENTS = frozenset({-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4})


def power(x: Expr, exponent: float) -> Expr:
    if exponent not in SIMPLE_EXPONENTS:
        return apply("pow", x, exponent)
    if abs(exponent) == 0.5:
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent < 0:
        return 1 / power(x, -exponent)
    if exponent < 2:
        return x if exponent else constant(1)
    return power(x, exponent - exponent // 2) * power(x, exponent // 2)


def prelu(x: Expr, slope: ExprLike) -> Expr:
    return where(x > 0, x, x * slope)


def _times(factor: float, x: Expr) -> Expr:
    return x if factor == 1 else x * factor


def _linear(x: Expr, alpha: float, beta: float) -> Expr:
    return apply("multiply_add", x, alpha, beta) if beta else _times(alpha, x)


def _clip(x: Expr, low: float, high: float) -> Expr:
    return apply("min", apply("max", x, low), high)


def _hardsigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return _clip(_linear(x, alpha, beta), 0, 1)


def _gelu_tanh(x: Expr) -> Expr:
    """(1 + tanh(u)) / 2 is logistic(2u), which is cheaper and does not cancel below zero."""
    slope = 2 * math.sqrt(2 / math.pi)
    return x * apply("logistic", x * _linear(x * x, 0.044715 * slope, slope))


def _soft_relu(x: Expr, alpha: float) -> Expr:
    return _times(1 / alpha if alpha else math.inf, apply("softplus", _times(alpha, x)))


def _mish(x: Expr) -> Expr:
    """tanh(log(1 + e)) is a ratio of quadratics in e, so one exponential is enough."""
    e = apply("exp", apply("min", x, 20))
    grown = e * (e + 2)
    return x * (grown / (grown + 2))


def _plain(op: str) -> Callable[[Expr, float, float], Expr]:
    return lambda x, alpha, beta: apply(op, x)


ELTWISE: dict[str, Callable[[Expr, float, float], Expr]] = {
    **{op: _plain(op) for op in ("abs", "exp", "log", "logistic", "round", "sqrt", "tanh")},
    **{op: _plain(op) for op in ("cos", "erf", "rsqrt", "sin")},  # these four are not oneDNN's
    "clip": _clip,
    "clip_v2": _clip,  # differs in its gradient only
    "elu": lambda x, alpha, beta: where(x > 0, x, _times(alpha, apply("expm1", x))),
    "gelu_erf": lambda x, alpha, beta: x * apply("normal_cdf", x),
    "gelu_tanh": lambda x, alpha, beta: _gelu_tanh(x),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x, alpha, beta: x * _hardsigmoid(x, alpha, beta),
    "linear": _linear,
    "mish": lambda x, alpha, beta: _mish(x),
    "pow": lambda x, alpha, beta: _times(alpha, power(x, beta)),
    "relu": lambda x, alpha, beta: prelu(x, alpha) if alpha else apply("max", x, 0),
    "soft_relu": lambda x, alpha, beta: _soft_relu(x, alpha),
    "square": lambda x, alpha, beta: x * x,
    "swish": lambda x, alpha, beta: x * apply("logistic", _times(alpha, x)),
}

BINARY: dict[str, Callable[[Expr, Expr], Expr]] = {
    **{op: partial(apply, op) for op in ("add", "sub", "mul", "div", "max", "min", "le", "lt", "eq", "ne")},
    "ge": lambda a, b: a >= b,
    "gt": lambda a, b: a > b,
}


def _activation(algorithm: str, alpha: float = 0, beta: float = 0) -> Expr:
    return ELTWISE[algorithm](operand(0), alpha, beta)


ACTIVATIONS: dict[str, Expr] = {
    "elu": _activation("elu", 1),
    "gelu": _activation("gelu_erf"),
    "gelu_tanh": _activation("gelu_tanh"),
    "hardsigmoid": _activation("hardsigmoid", 1 / 6, 0.5),
    "hardswish": _activation("hardswish", 1 / 6, 0.5),
    "leaky_relu": _activation("relu", 0.01),
    "mish": _activation("mish"),
    "relu": _activation("relu"),
    "relu6": _activation("clip", 0, 6),
    "sigmoid": _activation("logistic"),
    "silu": _activation("swish", 1),
    "softplus": _activation("soft_relu", 1),
    "tanh": _activation("tanh"),
}
