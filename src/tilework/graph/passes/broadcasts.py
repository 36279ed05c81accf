"""Moves broadcasts after the work that reads them, so that a padding mask stays as small as it began."""

from tilework.graph.nodes import Graph, Node, Shape, long_axes
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.views import Expand, Permute, Reshape, Slice, unexpanded
from tilework.layout import sizes


def kept_axes(before: Shape, after: Shape) -> dict[int, int] | None:
    """For a reshape that only adds and drops axes of length 1, where each other axis comes from."""
    old, new = long_axes(before), long_axes(after)
    is_same = sizes.same(tuple(before[axis] for axis in old), tuple(after[axis] for axis in new))
    return dict(zip(new, old, strict=True)) if is_same else None


def _before_broadcast(node: Node) -> Node | None:
    op, sources = node.op, [*map(unexpanded, node.inputs)]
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
        if (kept := kept_axes(x.shape, node.shape)) is not None:
            return Reshape(tuple(source.shape[kept[a]] if a in kept else 1 for a in range(node.ndim)))(source)
    return None


def delayed(node: Node) -> Node:
    if any(isinstance(x.op, Expand) for x in node.inputs) and (small := _before_broadcast(node)):
        return Expand(node.shape)(small)
    return node


def viewed(view: Node, x: Node) -> Node:
    """An operand that broadcasts to the input of `view`, as one that broadcasts to the view."""
    return unexpanded(delayed(view.op(Expand(view.inputs[0].shape)(x))))


def delay(graph: Graph) -> Graph:
    return graph.mapped(lambda old, node: delayed(node))
