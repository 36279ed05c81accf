"""Gradients of elementwise formulas, derived from the formulas themselves.

The gradient of the result is carried forward as the operand's tangent, which for one number in and one out
is the same product. A branch that is not taken then drops out with all its infinities, where a pass in
reverse would multiply them by zero.
"""

import math
from collections.abc import Callable

from tilework.expr.formulas import ELTWISE, power
from tilework.expr.graph import Expr, apply, constant, fold, operand, rewrite, substitute, where

_ZERO, _ONE = constant(0), constant(1)
_X, _DIFF, _Y = operand(0), operand(1), operand(2)

# oneDNN's algorithms whose gradient can be found from dst. Those with a slope need it to be 0 or more.
FROM_RESULT = ("relu", "elu", "tanh", "sqrt", "logistic", "exp", "clip_v2")

# These are x times a gate. Beyond the bound its slope is exactly zero, which must not meet an infinity.
_GATED, _GATE_BOUND = ("gelu_erf", "gelu_tanh", "mish", "swish"), 128


def _bell(x: Expr, width: float, height: float) -> Expr:
    return apply("exp", x * x * (-1 / width)) * height


# A function's slope, from its argument and its value.
_SLOPES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "abs": lambda x, y: where(x > 0, 1, where(x < 0, -1, 0)),
    "cos": lambda x, y: -apply("sin", x),
    "erf": lambda x, y: _bell(x, 1, 2 / math.sqrt(math.pi)),
    "exp": lambda x, y: y,
    "expm1": lambda x, y: apply("exp", x),
    "log": lambda x, y: 1 / x,
    "logistic": lambda x, y: apply("multiply_add", -y, y, y),
    "normal_cdf": lambda x, y: _bell(x, 2, 1 / math.sqrt(2 * math.pi)),
    "rsqrt": lambda x, y: y * -0.5 * y * y,
    "sin": lambda x, y: apply("cos", x),
    "softplus": lambda x, y: apply("logistic", x),
    "sqrt": lambda x, y: 0.5 / y,
    "tanh": lambda x, y: apply("multiply_add", -y, y, 1),
}


def _plus(a: Expr, b: Expr) -> Expr:
    return b if a is _ZERO else a if b is _ZERO else a + b


def _times(tangent: Expr, factor: Expr, addend: Expr = _ZERO) -> Expr:
    if tangent is _ZERO:
        return addend
    if tangent is _ONE:
        return _plus(factor, addend)
    return tangent * factor if addend is _ZERO else apply("multiply_add", tangent, factor, addend)


# The other operations' tangents, from their value, their arguments and those arguments' tangents. At a tie,
# `max` and `min` follow their second argument: so ReLU has no slope at 0.
_TANGENTS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("lt", "le", "eq", "ne", "round"), lambda *_: _ZERO),
    "neg": lambda y, x, dx: -dx,
    "add": lambda y, a, b, da, db: _plus(da, db),
    "sub": lambda y, a, b, da, db: da if db is _ZERO else da - db,
    "mul": lambda y, a, b, da, db: _times(da, b, _times(db, a)),
    "multiply_add": lambda y, a, b, c, da, db, dc: _times(da, b, _times(db, a, dc)),
    "div": lambda y, a, b, da, db: _times(db, -y, da) / b,
    "pow": lambda y, a, b, da, db: _times(db, y * apply("log", a), _times(da, b * _power_below(a, b))),
    "max": lambda y, a, b, da, db: where(a <= b, db, da),
    "min": lambda y, a, b, da, db: where(a >= b, db, da),
    "where": lambda y, condition, a, b, _, da, db: where(condition, da, db),
}


def _power_below(x: Expr, exponent: Expr) -> Expr:
    return power(x, exponent.value - 1) if exponent.op == "constant" else apply("pow", x, exponent - 1)


def _tangent(node: Expr, tangents: list[Expr]) -> Expr:
    if all(tangent is _ZERO for tangent in tangents):
        return _ZERO
    if node.op in _SLOPES:
        return _times(tangents[0], _SLOPES[node.op](node.args[0], node))
    return _TANGENTS[node.op](node, *node.args, *tangents)


def gradient(formula: Expr, x: Expr, diff: Expr) -> Expr:
    """`diff` times the derivative of `formula` by its node `x`."""
    return fold(formula, _tangent, {x: diff})


def _differentiable(algorithm: str, alpha: float, beta: float) -> Expr:
    if algorithm == "clip":  # unlike clip_v2, it passes the gradient at its upper bound
        return where(beta < _X, beta, apply("max", _X, alpha))
    if algorithm == "hardswish":  # beyond its bounds, an infinite x would meet the gate's slope of zero
        gate = ELTWISE["linear"](_X, alpha, beta)
        return where(gate <= 0, 0, where(gate >= 1, _X, _X * gate))
    return ELTWISE[algorithm](_X, alpha, beta)


def _whole_slope(algorithm: str, alpha: float, beta: float, src: Expr) -> Expr | None:
    """For the functions in which a tangent could overflow on its way to a finite gradient."""
    if algorithm in _GATED:
        x = ELTWISE["linear"](src, alpha, 0) if algorithm == "swish" else src
        slope = gradient(ELTWISE[algorithm](_X, 1, 0), _X, _ONE)
        return substitute(slope, [ELTWISE["clip"](x, -_GATE_BOUND, _GATE_BOUND)])
    if algorithm == "pow" and beta:
        return ELTWISE["pow"](src, alpha * beta, beta - 1)
    return apply("logistic", ELTWISE["linear"](src, alpha, 0)) if algorithm == "soft_relu" else None


def eltwise_gradient(algorithm: str, alpha: float, beta: float, src: Expr, diff: Expr) -> Expr:
    if (slope := _whole_slope(algorithm, alpha, beta, src)) is not None:
        return diff * slope
    return substitute(gradient(_differentiable(algorithm, alpha, beta), _X, _DIFF), [src, diff])


def eltwise_gradient_from_result(algorithm: str, alpha: float, beta: float, dst: Expr, diff: Expr) -> Expr:
    """For `FROM_RESULT`. Where these still read src, they compare it with a bound that dst is beyond too."""
    forward = ELTWISE[algorithm](_X, alpha, beta)
    exponential = apply("multiply_add", _Y, 1 / alpha if alpha else 0, 1)  # ELU's, below zero
    known = {apply("exp", _X): exponential, forward: _Y, _X: _Y}
    return substitute(rewrite(gradient(forward, _X, _DIFF), known), [dst, diff, dst])
