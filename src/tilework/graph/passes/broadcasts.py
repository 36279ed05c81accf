"""Moves broadcasts after the work that reads them, so that a padding mask stays as small as it began."""

from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.views import Expand, Permute, Reshape, Slice
from tilework.layout import sizes


def _source(x: Node) -> Node:
    return x.inputs[0] if isinstance(x.op, Expand) else x


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if not sizes.same(size, 1)]


def _before_broadcast(node: Node) -> Node | None:
    op, sources = node.op, [*map(_source, node.inputs)]
    if isinstance(op, Permute) or (isinstance(op, Formula) and op.axes is None):
        return op(*sources)
    if isinstance(op, Slice):
        (source,), (x,) = sources, node.inputs
        if sizes.same(source.shape[op.axis], x.shape[op.axis]):
            return op(source)
        return source if sizes.same(source.shape[op.axis], 1) else None
    if isinstance(op, Reshape):
        (source,), (x,) = sources, node.inputs
        if sizes.same(source.size, 1):
            return Reshape((1,) * node.ndim)(source)
        old, new = _long_axes(x.shape), _long_axes(node.shape)
        if sizes.same(tuple(x.shape[a] for a in old), tuple(node.shape[a] for a in new)):
            lengths = dict(zip(new, (source.shape[axis] for axis in old), strict=True))
            return Reshape(tuple(lengths.get(axis, 1) for axis in range(node.ndim)))(source)
    return None


def _delay(old: Node, node: Node) -> Node | None:
    if any(isinstance(x.op, Expand) for x in node.inputs) and (small := _before_broadcast(node)):
        return Expand(node.shape)(small)
    return None


def delay(graph: Graph) -> Graph:
    return graph.mapped(_delay)
