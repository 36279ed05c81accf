"""Shortens the epilogues of integer kernels, which can take longer than the sums that they follow.

A division by the output's scale becomes a product, which rounds no worse than scaling the sums did.
Codes that are dequantised again at once are never narrowed: they are only rounded and clamped.
"""

import dataclasses

from tilework import expr
from tilework.expr import Expr
from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.primitive import Fused
from tilework.graph.ops.quantized import Quantized
from tilework.graph.passes.parts import rewritten
from tilework.layout import s8, u8

_LIMITS = {f"as_{dtype}": dtype.limits for dtype in (s8, u8)}


def _offset(node: Expr, op: str) -> tuple[Expr, float]:
    """As something plus or minus a whole number."""
    is_offset = node.op == op and node.args[1].op == "constant" and node.args[1].value % 1 == 0
    return (node.args[0], node.args[1].value) if is_offset else (node, 0)


def _steps(node: Expr) -> Expr | None:
    """The code less its zero point. NaN gives the code 0, as it does in a store."""
    code, zero_point = _offset(node, "sub")
    if code.op not in _LIMITS or code.args[0].op != "round":
        return None
    steps, added = _offset(code.args[0].args[0], "add")
    if steps.op != "round" or added != zero_point:
        return None
    low, high = (limit - zero_point for limit in _LIMITS[code.op])
    if _LIMITS[code.op][0]:
        steps = expr.where(expr.apply("isnan", steps), -zero_point, steps)
    steps = expr.where(steps > low, steps, low)
    return expr.where(steps < high, steps, high)


def _scaling(node: Expr) -> Expr | None:
    if node.op == "round" and node.args[0].op == "div":
        x, scale = node.args[0].args
        if scale.op == "constant" and 1e-30 < scale.value < 1e30:
            return expr.apply("round", x * (1 / scale.value))
    return None


def _shortened(old: Node, node: Node) -> Node | None:
    op = node.op
    if not isinstance(op, Fused) or not isinstance(op.core, Quantized) or node.inputs[0].dtype.is_float:
        return None
    return dataclasses.replace(op, formula=rewritten(op.formula, _scaling, _steps))(*node.inputs)


def shorten(graph: Graph) -> Graph:
    return graph.mapped(_shortened)
