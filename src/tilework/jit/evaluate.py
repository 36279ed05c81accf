"""From formulas to vector instructions: what each operation of `expr` means on a CPU."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tilework.expr import Expr, fold, walk
from tilework.jit import division, doubles, integers, maths, trigonometry
from tilework.jit.conversions import convert_wrapping, round_to_even
from tilework.jit.floats import maximum_or_nan, minimum_or_nan
from tilework.jit.values import Value, constant, multiply_add, select, splat
from tilework.layout import WHOLE_BYTES, DataType, boolean, f32, f64, s32


class _Operation(NamedTuple):
    lower: Callable[..., Value]
    cost: int = 1  # in vector instructions, on the widest target
    conditions: int = 0  # how many of its first arguments are truth values; the others are numbers


def _sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, select(x == 0, 0, x)))


def _cast(dtype: DataType, x: Value) -> Value:
    truncates = x.dtype.is_float and dtype.kind in ("int", "uint")
    return convert_wrapping(division.trunc(x) if truncates else x, dtype)


_ANY = {
    "add": _Operation(operator.add),
    "sub": _Operation(operator.sub),
    "mul": _Operation(operator.mul),
    "multiply_add": _Operation(multiply_add),
    "floor_div": _Operation(division.floored_quotient, cost=100),
    "mod": _Operation(division.floored_remainder, cost=100),
    "fmod": _Operation(division.truncated_remainder, cost=100),
    "neg": _Operation(operator.neg),
    "abs": _Operation(operator.abs),
    "sign": _Operation(_sign, cost=6),
    "max": _Operation(maximum_or_nan, cost=2),
    "min": _Operation(minimum_or_nan, cost=2),
    "lt": _Operation(operator.lt),
    "le": _Operation(operator.le),
    "eq": _Operation(operator.eq),
    "ne": _Operation(operator.ne),
    "isnan": _Operation(lambda x: x != x),
    "and": _Operation(operator.and_, conditions=2),
    "or": _Operation(operator.or_, conditions=2),
    "xor": _Operation(operator.xor, conditions=2),
    "not": _Operation(operator.invert, conditions=1),
    "where": _Operation(select, conditions=1),
    **{f"as_{dtype}": _Operation(partial(_cast, dtype), cost=3) for dtype in WHOLE_BYTES},
}
_INTEGER = _ANY | {
    **dict.fromkeys(("round", "trunc", "floor", "ceil"), _Operation(lambda x: x)),
    "isinf": _Operation(lambda x: x != x),
    "div": _Operation(division.truncated_quotient, cost=100),
    "pow": _Operation(integers.power, cost=40),
    "bit_and": _Operation(operator.and_),
    "bit_or": _Operation(operator.or_),
    "bit_xor": _Operation(operator.xor),
    "bit_not": _Operation(operator.invert),
    "shift_left": _Operation(integers.shift_left, cost=2),
    "shift_right": _Operation(integers.shift_right, cost=2),
}
_REAL = _ANY | {
    "div": _Operation(operator.truediv, cost=4),
    "round": _Operation(round_to_even),
    "trunc": _Operation(division.trunc),
    "floor": _Operation(division.floor),
    "ceil": _Operation(division.ceil, cost=3),
    "isinf": _Operation(lambda x: abs(x) == math.inf, cost=2),
    "sqrt": _Operation(maths.sqrt, cost=6),
    "rsqrt": _Operation(maths.rsqrt, cost=10),
}
_DOUBLE = _REAL | {op: _Operation(getattr(doubles, op)) for op in ("exp", "expm1", "log", "log1p")}
_SINGLE = _REAL | {
    "binade": _Operation(lambda x: (x.bitcast(s32) & 0x7F80_0000).bitcast(f32)),  # the power of two below |x|
    "exp": _Operation(maths.exp, cost=9),
    "expm1": _Operation(maths.expm1, cost=15),
    "log": _Operation(maths.log, cost=15),
    "log1p": _Operation(maths.log1p, cost=26),
    "pow": _Operation(maths.power, cost=75),
    "logistic": _Operation(maths.logistic, cost=14),
    "softplus": _Operation(maths.softplus, cost=20),
    "erf": _Operation(maths.erf, cost=17),
    "normal_cdf": _Operation(maths.normal_cdf, cost=14),
    "sinh": _Operation(maths.sinh, cost=30),
    "cosh": _Operation(maths.cosh, cost=20),
    "tanh": _Operation(maths.tanh, cost=17),
    "asinh": _Operation(maths.asinh, cost=45),
    "acosh": _Operation(maths.acosh, cost=45),
    "atanh": _Operation(maths.atanh, cost=35),
    "sin": _Operation(trigonometry.sin, cost=25),
    "cos": _Operation(trigonometry.cos, cost=25),
    "tan": _Operation(trigonometry.tan, cost=35),
    "asin": _Operation(trigonometry.asin, cost=25),
    "acos": _Operation(trigonometry.acos, cost=25),
    "atan": _Operation(trigonometry.atan, cost=30),
    "atan2": _Operation(trigonometry.atan2, cost=30),
}
_WEIGHT = _Operation(maths.exp_up_to_zero)
_COSTS = {op: operation.cost for op, operation in (_INTEGER | _SINGLE).items()}


def _operations(arithmetic: DataType) -> dict[str, _Operation]:
    return _SINGLE if arithmetic is f32 else _DOUBLE if arithmetic is f64 else _INTEGER


def _is_weight(node: Expr) -> bool:
    """Whether it is the exponential of a row's distance below its peak, as in a softmax."""
    return node.op == "exp" and node.args[0].op == "sub" and _is_never_above(*node.args[0].args)


def _is_never_above(x: Expr, peak: Expr) -> bool:
    if peak.op == "max":
        return any(_is_never_above(x, either) for either in peak.args)
    return peak.op in ("row_max", "row_fmax") and peak.args == (x,)


def _within(arithmetic: DataType, number: float) -> float:
    """Among integers, a constant beyond the limits stands for the nearest. So does an infinity."""
    return number if arithmetic.is_float else min(max(number, arithmetic.limits[0]), arithmetic.limits[1])


def can_evaluate(op: str, arithmetic: DataType) -> bool:
    return op in _operations(arithmetic)


def evaluate(formula: Expr, known: dict[Expr, Value], lanes: int, arithmetic: DataType = f32) -> Value:
    """The formula in `lanes` lanes of `arithmetic`: f32, f64, or integers of 32 or 64 bits.

    `known` holds its operands and row reductions, and any other node that is already computed, as
    vectors or scalars. Truth counts as 1 or 0, and a number is true unless it is zero.
    """
    operations = _operations(arithmetic)

    def lower(node: Expr, args: list[Value]) -> Value:
        if node.op == "constant":
            return constant(_within(arithmetic, node.value), arithmetic, lanes)
        if node.op not in operations:
            raise KeyError(f"no value is known for {node!r}")
        operation = _WEIGHT if arithmetic is f32 and _is_weight(node) else operations[node.op]
        types = (boolean if index < operation.conditions else arithmetic for index in range(len(args)))
        return operation.lower(*(splat(arg, lanes) for arg in map(convert_wrapping, args, types)))

    return splat(convert_wrapping(fold(formula, lower, known), arithmetic), lanes)


def cost(formula: Expr) -> int:
    """Roughly how many vector instructions the formula takes."""
    return sum(_COSTS.get(node.op, 0) for node in walk(formula))
