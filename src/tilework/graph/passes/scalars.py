"""Folds small constants, and writes those that are one number into the formulas that read them."""

import dataclasses

from tilework import expr
from tilework.expr import Expr
from tilework.expr.formulas import power
from tilework.graph import build, constants
from tilework.graph.constants import number_in
from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.formula import Formula, operands
from tilework.graph.ops.leaves import Literal
from tilework.graph.passes.parts import rewritten
from tilework.layout import sizes


def _simple_power(node: Expr) -> Expr | None:
    is_simple = node.op == "pow" and node.args[1].op == "constant"
    return power(node.args[0], node.args[1].value) if is_simple else None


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
    formula = rewritten(expr.substitute(op.formula, leaves), _simple_power)
    return dataclasses.replace(op, formula=formula)(*inputs)


def inline(graph: Graph) -> Graph:
    return graph.mapped(_inline)
