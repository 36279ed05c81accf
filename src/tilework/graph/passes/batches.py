"""Undoes the flattening of batch axes around a product, which PyTorch's `bmm` needs and ours does not.

Flattening permuted heads would copy them, and it hides the attention pattern.
"""

from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.products import MatMul
from tilework.graph.ops.views import Reshape
from tilework.layout import sizes


def _unflattened(x: Node) -> Node | None:
    if isinstance(x.op, Reshape) and x.inputs[0].ndim > x.ndim == 3:
        return x.inputs[0] if sizes.same(x.inputs[0].shape[-2:], x.shape[-2:]) else None
    return None


def _unflatten(old: Node, node: Node) -> Node | None:
    if not isinstance(node.op, MatMul) or len(node.inputs) != 2:
        return None
    model = next(filter(None, map(_unflattened, node.inputs)), None)
    if model is None or not all(sizes.same(x.shape[:-2], node.shape[:-2]) for x in node.inputs):
        return None
    return Reshape(node.shape)(
        node.op(*(Reshape((*model.shape[:-2], *x.shape[-2:]))(x) for x in node.inputs))
    )


def unflatten(graph: Graph) -> Graph:
    return graph.mapped(_unflatten)
