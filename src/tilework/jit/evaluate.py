"""From formulas to vector instructions: what each operation of `expr` means on a CPU."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

from tilework.expr import Expr, fold, walk
from tilework.jit import maths, trigonometry
from tilework.jit.conversions import convert, round_to_even
from tilework.jit.floats import maximum_or_nan, minimum_or_nan
from tilework.jit.values import Value, constant, multiply_add, select, splat
from tilework.layout import boolean, f32


class _Operation(NamedTuple):
    lower: Callable[..., Value]
    cost: int = 1  # in vector instructions, on the widest target
    conditions: int = 0  # how many of its first arguments are truth values; the others are numbers


_OPERATIONS = {
    "add": _Operation(operator.add),
    "sub": _Operation(operator.sub),
    "mul": _Operation(operator.mul),
    "div": _Operation(operator.truediv, cost=4),
    "multiply_add": _Operation(multiply_add),
    "neg": _Operation(operator.neg),
    "abs": _Operation(operator.abs),
    "max": _Operation(maximum_or_nan, cost=2),
    "min": _Operation(minimum_or_nan, cost=2),
    "round": _Operation(round_to_even),
    "lt": _Operation(operator.lt),
    "le": _Operation(operator.le),
    "eq": _Operation(operator.eq),
    "ne": _Operation(operator.ne),
    "and": _Operation(operator.and_, conditions=2),
    "or": _Operation(operator.or_, conditions=2),
    "not": _Operation(operator.invert, conditions=1),
    "where": _Operation(select, conditions=1),
    "sqrt": _Operation(maths.sqrt, cost=6),
    "rsqrt": _Operation(maths.rsqrt, cost=10),
    "exp": _Operation(maths.exp, cost=9),
    "expm1": _Operation(maths.expm1, cost=17),
    "log": _Operation(maths.log, cost=15),
    "log1p": _Operation(maths.log1p, cost=26),
    "pow": _Operation(maths.power, cost=75),
    "logistic": _Operation(maths.logistic, cost=14),
    "softplus": _Operation(maths.softplus, cost=20),
    "tanh": _Operation(maths.tanh, cost=17),
    "erf": _Operation(maths.erf, cost=17),
    "normal_cdf": _Operation(maths.normal_cdf, cost=14),
    "sin": _Operation(trigonometry.sin, cost=25),
    "cos": _Operation(trigonometry.cos, cost=25),
}


def evaluate(formula: Expr, known: dict[Expr, Value], lanes: int) -> Value:
    """The formula in `lanes` lanes of f32.

    `known` holds its operands and row reductions, and any other node that is already computed, as
    vectors or scalars. Truth counts as 1 or 0, and a number is true unless it is zero.
    """

    def lower(node: Expr, args: list[Value]) -> Value:
        if node.op == "constant":
            return constant(node.value, f32, lanes)
        if node.op not in _OPERATIONS:
            raise KeyError(f"no value is known for {node!r}")
        operation = _OPERATIONS[node.op]
        typed = (convert(arg, boolean if i < operation.conditions else f32) for i, arg in enumerate(args))
        return operation.lower(*(splat(arg, lanes) for arg in typed))

    return splat(convert(fold(formula, lower, known), f32), lanes)


def cost(formula: Expr) -> int:
    """Roughly how many vector instructions the formula takes."""
    return sum(_OPERATIONS[node.op].cost for node in walk(formula) if node.op in _OPERATIONS)
