"""Concatenations that extend each other, as in DenseNet, become nested, so that one buffer can hold all."""

from tilework.graph.nodes import Graph, Node, Op
from tilework.graph.ops.assembly import Concat


def nest(graph: Graph) -> Graph:
    earlier: dict[tuple[Op, tuple[Node, ...]], Node] = {}

    def replace(old: Node, node: Node) -> Node | None:
        if not isinstance(node.op, Concat):
            return None
        op, parts = node.op, node.inputs
        if start := earlier.get((op, parts[:-1])):
            node = op(start, parts[-1])
        earlier[op, parts] = node
        return node

    return graph.mapped(replace)
