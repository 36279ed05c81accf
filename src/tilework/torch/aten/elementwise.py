"""Elementwise operators and conversions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from tilework import expr, jit
from tilework.expr import ACTIVATIONS, ELTWISE, Expr
from tilework.expr.derivatives import eltwise_gradient
from tilework.graph import build
from tilework.graph.build import Operand
from tilework.graph.nodes import Node
from tilework.layout import DataType, boolean, data_type, f64, sizes
from tilework.torch.aten.table import TRANSLATIONS, Call, require, translates
from tilework.torch.tensors import torch_type

_SAME_NAME = (
    *("abs", "neg", "floor", "ceil", "trunc", "mul", "fmod", "isnan", "isinf"),
    *("sqrt", "rsqrt", "pow", "exp", "expm1", "log", "log1p", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_RENAMED = {
    "round.default": "round",
    "sigmoid": "logistic",
    "fma": "multiply_add",
    "maximum": "max",
    "minimum": "min",
    "clamp_min": "max",
    "clamp_max": "min",
    "remainder": "mod",
    "floor_divide": "floor_div",
    "logical_and": "and",
    "logical_or": "or",
    "logical_xor": "xor",
    "logical_not": "not",
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), "shift_left"),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), "shift_right"),
}
_FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: partial(expr.apply, name) for name in _SAME_NAME},
    **{name: partial(expr.apply, op) for name, op in _RENAMED.items()},
    **{
        name: lambda x, formula=ACTIVATIONS[name]: expr.substitute(formula, [x])
        for name in ("relu", "silu", "mish", "hardsigmoid", "hardswish")
    },
    **dict.fromkeys(("sign", "sgn"), lambda x: expr.where(x > 0, 1, expr.where(x < 0, -1, 0))),  # 0 for NaN
    "fmax": lambda a, b: expr.where(expr.apply("or", a > b, expr.apply("isnan", b)), a, b),
    "fmin": lambda a, b: expr.where(expr.apply("or", a < b, expr.apply("isnan", b)), a, b),
    "reciprocal": lambda x: 1 / x,
    "log2": lambda x: expr.apply("log", x) * (1 / math.log(2)),
    "log10": lambda x: expr.apply("log", x) * (1 / math.log(10)),
    "exp2": lambda x: expr.apply("pow", 2, x),
    "where.self": expr.where,
    "masked_fill": lambda x, mask, fill: expr.where(mask, fill, x),
    "hardtanh": lambda x, low, high: expr.apply("min", expr.apply("max", x, low), high),
    "leaky_relu": expr.prelu,
    "_prelu_kernel": expr.prelu,
    "softplus": lambda x, beta, threshold: expr.where(
        x * beta > threshold, x, expr.apply("softplus", x * beta) / beta
    ),
}


def _within(dtype: DataType, x: Any) -> Operand:
    """A number takes the type of the result. So does a tensor with no axes, of f64 or among integers."""
    if isinstance(x, Node):
        follows = x.dtype is f64 or {x.dtype.kind, dtype.kind} <= {"int", "uint"}
        return build.cast(x, dtype) if follows and x.ndim == 0 and dtype is not boolean else x
    require(not isinstance(x, complex), "there are no complex numbers")
    is_whole = isinstance(x, bool) or (isinstance(x, float) and dtype.kind in ("int", "uint"))
    number: float = int(x) if is_whole else x
    return number


def _holds_in_f64(part: Expr) -> bool:
    """A formula's own constants have been rounded to f32, which only whole numbers survive."""
    return jit.can_evaluate(part.op, f64) if part.args else part.value % 1 == 0


def formula(call: Call, function: Callable[..., Expr], *operands: Any) -> Node:
    given: list[Any] = [_within(call.dtype, x) for x in operands]
    if call.dtype is f64:
        parts = expr.walk(function(*map(expr.operand, range(len(given)))))
        require(all(map(_holds_in_f64, parts)), "there is no kernel for f64")
    if not any(isinstance(x, Node) for x in given):
        given[0] = build.scalar(given[0], call.dtype)
    return build.apply(function, *given, dtype=call.dtype)


def _elementwise(function: Callable[..., Expr], call: Call, *operands: Any) -> Node:
    return formula(call, function, *operands)


def _common_type(*nodes: Node) -> DataType:
    """PyTorch's promotion, in which a tensor with no axes counts for less."""
    examples = (torch.empty([0] * min(x.ndim, 1), dtype=torch_type(x.dtype), device="meta") for x in nodes)
    return data_type(torch.result_type(*examples))


def _comparison(name: str, call: Call, x: Node, other: Any) -> Node:
    """PyTorch first converts both sides to one type, which may round them or wrap them around."""
    if isinstance(other, Node):
        if x.dtype is not other.dtype:
            common = _common_type(x, other)
            x, other = (side if side.dtype is common else build.cast(side, common) for side in (x, other))
    elif x.dtype.is_float and not sizes.is_symbolic(other):
        with np.errstate(over="ignore"):
            other = float(np.array(other).astype(x.dtype.numpy))
    elif type(other) is int and x.dtype.kind in ("int", "uint"):
        other = int(np.array(other).astype(x.dtype.numpy))
    return formula(call, expr.BINARY[name], x, other)


def _bitwise(name: str, call: Call, *operands: Any) -> Node:
    return formula(call, partial(expr.apply, name if call.dtype is boolean else f"bit_{name}"), *operands)


TRANSLATIONS.update({name: partial(_elementwise, function) for name, function in _FORMULAS.items()})
TRANSLATIONS.update({name: partial(_comparison, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")})
TRANSLATIONS.update({f"bitwise_{name}": partial(_bitwise, name) for name in ("and", "or", "xor", "not")})


def _scaled_sum(call: Call, op: str, a: Any, b: Any, alpha: float) -> Node:
    if alpha == 1:
        return formula(call, partial(expr.apply, op), a, b)
    return formula(call, lambda a, b, alpha: expr.apply(op, a, b * alpha), a, b, alpha)


TRANSLATIONS["add"] = lambda call, a, b, alpha=1: _scaled_sum(call, "add", a, b, alpha)
TRANSLATIONS["sub"] = lambda call, a, b, alpha=1: _scaled_sum(call, "sub", a, b, alpha)
TRANSLATIONS["rsub"] = lambda call, a, b, alpha=1: _scaled_sum(call, "sub", b, a, alpha)


@translates("div", "true_divide")
def divide(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "trunc":
        return formula(call, lambda a, b: expr.apply("trunc", a / b), a, b)
    return formula(call, partial(expr.apply, "floor_div" if rounding_mode else "div"), a, b)


@translates("clamp")
def clamp(call: Call, x: Node, low: Any, high: Any) -> Node:
    for op, bound in (("max", low), ("min", high)):
        x = x if bound is None else formula(call, partial(expr.apply, op), x, bound)
    return x


@translates("gelu")
def gelu(call: Call, x: Node, approximate: str) -> Node:
    return formula(call, lambda x: ELTWISE["gelu_erf" if approximate == "none" else "gelu_tanh"](x, 0, 0), x)


def _activation_backward(algorithm: str, call: Call, diff: Node, x: Node) -> Node:
    return formula(call, partial(eltwise_gradient, algorithm, 1, 0), x, diff)


@translates("gelu_backward")
def gelu_backward(call: Call, diff: Node, x: Node, approximate: str) -> Node:
    return _activation_backward("gelu_erf" if approximate == "none" else "gelu_tanh", call, diff, x)


TRANSLATIONS["mish_backward"] = partial(_activation_backward, "mish")


@translates("elu")
def elu(call: Call, x: Node, alpha: float, scale: float, input_scale: float) -> Node:
    def scaled(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
        return expr.where(x > 0, x, expr.apply("expm1", x * input_scale) * alpha) * scale

    return formula(call, scaled, x, alpha, scale, input_scale)


@translates("_to_copy", "convert_element_type")
def convert(call: Call, x: Node, *options: Any, **more: Any) -> Node:
    return build.cast(x, call.dtype)
