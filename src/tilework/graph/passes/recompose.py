"""Recognises GELU, SiLU, softmax and the norms in fused formulas, and restates them as the kernels like them.

Exporters spell these out in parts. Whole, they take fewer passes and divisions, and do not cancel.
"""

import dataclasses
import math

from tilework import expr
from tilework.expr import ACTIVATIONS, Expr, rows
from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.formula import Formula, is_per_row
from tilework.graph.ops.primitive import Fused
from tilework.graph.passes.parts import rewritten
from tilework.layout import f64


def _factors(node: Expr) -> tuple[float, list[Expr]]:
    """A product as a number and its other factors."""
    if node.op == "constant":
        return node.value, []
    if node.op == "mul":
        (a, left), (b, right) = map(_factors, node.args)
        return a * b, left + right
    if node.op == "div" and node.args[1].op == "constant" and node.args[1].value:
        number, factors = _factors(node.args[0])
        return number / node.args[1].value, factors
    return 1, [node]


def _is_multiple(node: Expr, number: float, *factors: Expr) -> bool:
    """To within the rounding of constants to f32."""
    (found, parts), split = _factors(node), [*map(_factors, factors)]
    wanted = [part for _, parts in split for part in parts]
    number *= math.prod(scale for scale, _ in split)
    return math.isclose(found, number, rel_tol=3e-7) and sorted(map(id, parts)) == sorted(map(id, wanted))


def _one_plus(node: Expr, op: str) -> Expr | None:
    """The u in 1 + op(u)."""
    for one, other in (node.args, node.args[::-1]) if node.op == "add" else ():
        if one is expr.constant(1) and other.op == op:
            return other.args[0]
    return None


def _is_gelu_argument(u: Expr, x: Expr) -> bool:
    number, factors = _factors(u)
    if not math.isclose(number, math.sqrt(2 / math.pi), rel_tol=3e-7):
        return False
    sums = [terms for f in factors if f.op == "add" for terms in (f.args, f.args[::-1])]
    if len(factors) == 1:
        return any(a is x and _is_multiple(b, 0.044715, x, x, x) for a, b in sums)
    is_inner = any(a is expr.constant(1) and _is_multiple(b, 0.044715, x, x) for a, b in sums)
    return len(factors) == 2 and x in factors and is_inner


def _gelu(node: Expr) -> Expr | None:
    factors = _factors(node)[1] if node.op == "mul" else []
    for gate, x in (
        (factors, factors[::-1]) if len(factors) == 2 and _is_multiple(node, 0.5, *factors) else ()
    ):
        if (u := _one_plus(gate, "erf")) is not None and _is_multiple(u, math.sqrt(0.5), x):
            return expr.substitute(ACTIVATIONS["gelu"], [x])
        if (u := _one_plus(gate, "tanh")) is not None and _is_gelu_argument(u, x):
            return expr.substitute(ACTIVATIONS["gelu_tanh"], [x])
    return None


def _logistic(node: Expr) -> Expr | None:
    u = _one_plus(node.args[1], "exp") if node.op == "div" else None
    if u is None or u.op != "neg":
        return None
    gate = expr.apply("logistic", u.args[0])
    return gate if node.args[0] is expr.constant(1) else node.args[0] * gate


def _variance(node: Expr) -> Expr | None:
    if node.op == "div" and node.args[0].op == "row_sum" and node.args[0].args[0].op == "mul":
        deviation = node.args[0].args[0].args[0]
        if deviation.op == "sub" and node is rows.mean_square((x := deviation.args[0]) - rows.mean(x)):
            return rows.variance(x)
    return None


def _inverse_root(node: Expr) -> Expr | None:
    """One root for the row, in place of a division for each element."""
    if node.op == "div" and node.args[1].op == "sqrt" and is_per_row(node.args[1]):
        root = expr.apply("rsqrt", node.args[1].args[0])
        return root if node.args[0] is expr.constant(1) else node.args[0] * root
    return None


def _softmax(node: Expr) -> Expr | None:
    if node.op == "div" and (weight := node.args[0]).op == "exp" and weight.args[0].op == "sub":
        x, peak = weight.args[0].args
        if peak is expr.apply("row_max", x) and node.args[1] is rows.total(weight):
            return rows.softmax(x)
    return None


def _log_sum(node: Expr) -> Expr | None:
    """The peak's weight of 1 is left out of the sum, in which it would swamp the others."""
    if node.op == "log" and node.args[0].op == "row_sum" and (weight := node.args[0].args[0]).op == "exp":
        gap = weight.args[0]
        if gap.op == "sub" and gap.args[1] in (expr.apply(op, gap.args[0]) for op in ("row_max", "row_fmax")):
            is_peak = expr.apply("eq", gap, 0)
            others, peaks = (rows.total(expr.where(is_peak, *pair)) for pair in ((0, weight), (1, 0)))
            return expr.apply("log1p", others + (peaks - 1))
    return None


_DOUBLE_RULES = (_log_sum,)  # the others know their constants only as well as f32 does
_RULES = (_gelu, _logistic, _variance, _inverse_root, _softmax, *_DOUBLE_RULES)


def _recompose(old: Node, node: Node) -> Node | None:
    op = node.op
    if not isinstance(op, Formula | Fused) or (isinstance(op, Formula) and op.is_integer):
        return None
    rules = _DOUBLE_RULES if any(x.dtype is f64 for x in (node, *node.inputs)) else _RULES
    return dataclasses.replace(op, formula=rewritten(op.formula, *rules))(*node.inputs)


def recompose(graph: Graph) -> Graph:
    return graph.mapped(_recompose)
