"""Brings a formula of attention's scores, with its steps in any order, into the form that the kernel has."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tilework import expr
from tilework.expr import Expr, rows
from tilework.graph.build.arithmetic import masked_softmax

PRODUCT = expr.operand(0)
ONE = expr.constant(1)
SWAMPS = -1e20  # in f32, adding a score to a number this low leaves it as it is


def _times(a: Expr, b: Expr, op: str = "mul") -> Expr:
    if a.op == b.op == "constant" and (op == "mul" or b.value):
        return expr.exact(a.value * b.value if op == "mul" else a.value / b.value)
    return a if b is ONE else b if a is ONE and op == "mul" else expr.apply(op, a, b)


def _number(formula: Expr) -> float:
    return formula.value if formula.op == "constant" else math.nan


@dataclass(frozen=True)
class Scores:
    """where(keep, gain * f(product) + bias, fill), where f(x) is tanh(inner * x), or x with no `inner`."""

    gain: Expr = ONE
    inner: Expr | None = None
    bias: Expr | None = None
    keep: Expr | None = None
    fill: Expr = ONE  # it means nothing without `keep`
    ceiling: float = -math.inf  # of the numbers that `fill` began as: NaN if one is not known

    def scaled(self, factor: Expr, op: str = "mul") -> Scores:
        gain, fill = (_times(x, factor, op) for x in (self.gain, self.fill))
        bias = None if self.bias is None else _times(self.bias, factor, op)
        ceiling = (
            _number(_times(expr.exact(self.ceiling), factor, op)) if self.keep is not None else -math.inf
        )
        return replace(self, gain=gain, bias=bias, fill=fill, ceiling=ceiling)

    def plus(self, term: Expr) -> Scores:
        return replace(self, bias=term if self.bias is None else self.bias + term, fill=self.fill + term)

    def selected(self, keep: Expr, fill: Expr) -> Scores:
        if self.keep is None:
            return replace(self, keep=keep, fill=fill, ceiling=_number(fill))
        both = expr.apply("and", self.keep, keep)
        ceiling = float(np.maximum(self.ceiling, _number(fill)))
        fill = fill if fill is self.fill else expr.where(keep, self.fill, fill)
        return replace(self, keep=both, fill=fill, ceiling=ceiling)

    def followed_by(self, op: str, args: tuple[Expr, ...], position: int) -> Scores | None:
        """The operation `op` of `args`, among which these scores are at `position`."""
        other = args[1 - position] if len(args) == 2 else args[0]
        is_bare = self.bias is None and self.keep is None
        match op, position:
            case ("mul", _) | ("div", 0):
                return self.scaled(other, op)
            case "add", _:
                return self.plus(other)
            case "sub", 0:
                return self.plus(-other)
            case "multiply_add", 0 | 1:
                return self.scaled(args[1 - position]).plus(args[2])
            case "multiply_add", 2:
                return self.plus(args[0] * args[1])
            case "where", 1 | 2:
                return self.selected(
                    args[0] if position == 1 else expr.apply("not", args[0]), args[3 - position]
                )
            case "tanh", 0 if is_bare and self.inner is None:
                return Scores(inner=self.gain)
            case "max", _ if self.bias is not None and self.keep is None and _number(other) <= SWAMPS:
                return replace(self, bias=expr.apply("max", self.bias, other))
        return None


def depends_on_product(formula: Expr) -> bool:
    return PRODUCT in expr.walk(formula)


def parse(formula: Expr) -> Scores | None:
    if formula is PRODUCT:
        return Scores()
    positions = [index for index, arg in enumerate(formula.args) if depends_on_product(arg)]
    if len(positions) != 1 or (before := parse(formula.args[positions[0]])) is None:
        return None
    return before.followed_by(formula.op, formula.args, positions[0])


def before_row_factors(formula: Expr, is_per_row: Callable[[Expr], bool]) -> Expr:
    """The weights as they were before whole rows of them were scaled or zeroed, which can wait."""
    match formula.op, formula.args:
        case "where", (keep, a, b) if is_per_row(keep) and 0 in (_number(a), _number(b)):
            return before_row_factors(b if _number(a) == 0 else a, is_per_row)
        case "mul", (a, b) if is_per_row(a) != is_per_row(b):
            return before_row_factors(b if is_per_row(a) else a, is_per_row)
    return formula


def softmax_argument(formula: Expr) -> tuple[Expr, bool] | None:
    """The x in softmax(x), and whether a row that is all -inf gives zeros."""
    for x in (part.args[0] for part in expr.walk(formula) if part.op in ("row_max", "row_fmax")):
        weight = expr.apply("exp", x - expr.apply("row_max", x))
        if formula in (rows.softmax(x), weight / rows.total(weight), weight * (1 / rows.total(weight))):
            return x, False
        if formula is masked_softmax(x):
            return x, True
    return None
