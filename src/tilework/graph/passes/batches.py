"""Undoes the flattening of batch axes around a product, which PyTorch's `bmm` and `mm` need.

Flattening permuted heads would copy them, and the reshapes hide attention and norms from later passes.
"""

from tilework.graph import build
from tilework.graph.nodes import Graph, Node, Shape
from tilework.graph.ops.formula import Formula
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
    if not isinstance(node.op, MatMul):
        return None
    batch = next(filter(None, map(_batch_before, node.inputs)), None)
    if batch is None or not all(sizes.same(x.shape[:-2], node.shape[:-2]) for x in node.inputs):
        return None
    return Reshape(node.shape)(node.op(*(_with_batch(x, batch) for x in node.inputs)))


def _with_rows(x: Node, rows: Shape) -> Node | None:
    """A product of two matrices, perhaps with a bias, with its rows in the shape `rows`."""
    if isinstance(x.op, MatMul) and [source.ndim for source in x.inputs] == [2, 2]:
        a, b = x.inputs
        return x.op(Reshape((*rows, a.shape[1]))(a), b)
    if isinstance(x.op, Formula) and x.op.axes is None and x.ndim == len(x.inputs) == 2:
        product, bias = x.inputs
        if isinstance(product.op, MatMul) and sizes.same((product.shape, bias.shape[0]), (x.shape, 1)):
            shaped = _with_rows(product, rows)
            return shaped and x.op(shaped, build.with_rank(bias, shaped.ndim))
    return None


def unflatten(graph: Graph) -> Graph:
    def replace(old: Node, node: Node) -> Node | None:
        if isinstance(old.op, Reshape) and isinstance(node.op, Reshape) and node.ndim > 2:
            (source,), (x,) = old.inputs, node.inputs
            chain = [source, *(source.inputs[:1] if isinstance(source.op, Formula) else ())]
            if sizes.same(x.shape[1:], node.shape[-1:]) and all(graph.uses[link] == 1 for link in chain):
                return _with_rows(x, node.shape[:-1])
        return _unflatten(old, node)

    return graph.mapped(replace)
