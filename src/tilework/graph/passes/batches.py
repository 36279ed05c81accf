"""Undoes the flattening of batch axes around a product, which PyTorch's `bmm` needs and ours does not.

Flattening permuted heads would copy them, and it hides the attention pattern.
"""

from tilework.graph import build
from tilework.graph.nodes import Graph, Node, Shape
from tilework.graph.ops.products import MatMul
from tilework.graph.ops.views import Permute, Reshape
from tilework.layout import sizes

_TRANSPOSE = Permute((0, 2, 1))


def _batch_before(x: Node) -> Shape | None:
    """The axes that were flattened into the first of three."""
    x = x.inputs[0] if x.op == _TRANSPOSE else x
    if isinstance(x.op, Reshape) and x.inputs[0].ndim > x.ndim == 3:
        return x.inputs[0].shape[:-2] if sizes.same(x.inputs[0].shape[-2:], x.shape[-2:]) else None
    return None


def _with_batch(x: Node, batch: Shape) -> Node:
    if x.op == _TRANSPOSE:
        return build.transpose(_with_batch(x.inputs[0], batch))
    return Reshape((*batch, *x.shape[-2:]))(x)


def _unflatten(old: Node, node: Node) -> Node | None:
    if isinstance(node.op, Reshape) and (x := node.inputs[0]).op == _TRANSPOSE:  # flattened just to transpose
        batch = _batch_before(x)
        return _with_batch(x, batch) if batch and sizes.same(node.shape, batch + x.shape[1:]) else None
    if not isinstance(node.op, MatMul) or len(node.inputs) != 2:
        return None
    batch = next(filter(None, map(_batch_before, node.inputs)), None)
    if batch is None or not all(sizes.same(x.shape[:-2], node.shape[:-2]) for x in node.inputs):
        return None
    return Reshape(node.shape)(node.op(*(_with_batch(x, batch) for x in node.inputs)))


def unflatten(graph: Graph) -> Graph:
    return graph.mapped(_unflatten)
