"""Moves an elementwise formula into the product or convolution whose result only it reads."""

from tilework import expr
from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.primitive import Fused, Primitive
from tilework.graph.passes.parts import FLOATS
from tilework.layout import boolean, s8, s32, sizes, u8

_MOST_OPERANDS = 6
_STORED = (*FLOATS, s8, u8)
_LOADED = (*_STORED, s32, boolean)


def fuse(graph: Graph) -> Graph:
    position = {node: index for index, node in enumerate(graph.nodes)}

    def can_take(x: Node, formula: Node) -> bool:
        return (
            isinstance(x.op, Primitive)
            and x.op.takes_epilogue
            and graph.uses[x] == 1
            and x.is_constant == formula.is_constant
            and sizes.same(x.shape, formula.shape)
        )

    def replace(old: Node, node: Node) -> Node | None:
        if not isinstance(old.op, Formula):  # a view may have simplified to a formula that has had its turn
            return None
        op = node.op
        if not isinstance(op, Formula) or op.axes is not None or op.is_integer or node.dtype not in _STORED:
            return None
        if len(node.inputs) > 1 + _MOST_OPERANDS or any(x.dtype not in _LOADED for x in node.inputs):
            return None
        takers = [index for index, x in enumerate(old.inputs) if can_take(x, old)]
        if not takers:
            return None
        chosen = max(takers, key=lambda index: position[old.inputs[index]])
        core, others = node.inputs[chosen], [*node.inputs[:chosen], *node.inputs[chosen + 1 :]]
        assert isinstance(core.op, Primitive)
        leaves = [expr.operand(0 if i == chosen else i + (i < chosen)) for i in range(len(node.inputs))]
        return Fused(core.op, expr.substitute(op.formula, leaves), len(others), op.dtype)(
            *core.inputs, *others
        )

    return graph.mapped(replace)
