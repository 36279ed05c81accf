"""Takes formulas apart, so that a pattern is found however a front end has grouped its steps."""

from collections.abc import Sequence

from tilework import expr
from tilework.expr import Expr
from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.graph.ops.formula import IDENTITY, Formula
from tilework.layout import DataType, bf16, f16, f32

FLOATS = (f32, bf16, f16)
TRUTHS = ("lt", "le", "eq", "ne", "and", "or", "xor", "not", "isnan", "isinf")


def computed(formula: Expr, inputs: Sequence[Node], dtype: DataType, is_integer: bool = False) -> Node:
    """An elementwise formula as a node, which reads only those of `inputs` that it needs."""
    used = [int(part.value) for part in expr.walk(formula) if part.op == "operand"]
    if not used:
        source = build.with_rank(build.scalar(0, dtype), inputs[0].ndim)
        return Formula(formula, dtype, is_integer)(source)
    leaves = {expr.operand(old): expr.operand(new) for new, old in enumerate(used)}
    return Formula(expr.rewrite(formula, leaves), dtype, is_integer)(*(inputs[index] for index in used))


def is_float_cast(node: Node) -> bool:
    is_copy = isinstance(node.op, Formula) and node.op.formula is IDENTITY and len(node.inputs) == 1
    return is_copy and node.dtype in FLOATS and node.inputs[0].dtype in FLOATS
