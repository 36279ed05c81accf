"""Folds small constants, and writes those that are one number into the formulas that read them."""

import dataclasses

from tilework import expr
from tilework.expr import Expr
from tilework.expr.formulas import power
from tilework.graph import build, constants
from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.formula import Formula, operands
from tilework.graph.ops.leaves import Literal
from tilework.graph.ops.views import Expand
from tilework.layout import sizes


def number_in(node: Node) -> float | None:
    """The value of a constant that has one element, or that repeats one."""
    node = node.inputs[0] if isinstance(node.op, Expand) else node
    if not (node.is_constant and node.size == 1):
        return None
    array = constants.value(node)
    return float(array.item()) if node.dtype.is_float else int(array.item())


def _simple_powers(node: Expr, args: list[Expr]) -> Expr:
    if node.op == "pow" and args[1].op == "constant":
        return power(args[0], args[1].value)
    return Expr(node.op, tuple(args), node.value)


def _inline(old: Node, node: Node) -> Node | None:
    op = node.op
    if not isinstance(op, Literal) and len(node.types) == 1 and constants.is_small(node):
        return build.constant(constants.value(node))
    if not isinstance(op, Formula) or op.is_integer:
        return None
    # An f64 operand must stay, since it is what makes the arithmetic f64.
    numbers = {x: number_in(x) if sizes.same(x.size, 1) and x.dtype.bits <= 32 else None for x in node.inputs}
    inputs, leaves = operands([x for x in node.inputs if numbers[x] is None])
    if not inputs:
        return None
    unused = iter(leaves)
    leaves = [next(unused) if (number := numbers[x]) is None else expr.exact(number) for x in node.inputs]
    formula = expr.fold(expr.substitute(op.formula, leaves), _simple_powers, {})
    return dataclasses.replace(op, formula=formula)(*inputs)


def inline(graph: Graph) -> Graph:
    return graph.mapped(_inline)
