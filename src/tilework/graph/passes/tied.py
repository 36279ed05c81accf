"""Looks rows up in the packed weights of a product, so that a tied embedding table is held only once."""

import numpy as np

from tilework import expr
from tilework.graph import build, constants
from tilework.graph.build.quantization import dequantize, unpack
from tilework.graph.layouts import dense
from tilework.graph.nodes import Graph, Node, Type
from tilework.graph.ops.indexing import Gather
from tilework.graph.ops.products import MatMul
from tilework.graph.ops.quantized import QuantizedLinear
from tilework.graph.ops.views import Reshape
from tilework.layout import MemoryDesc, s4, s8, s32, sizes, u8
from tilework.primitives import dispatch
from tilework.runtime.memory import Memory


def _columns(matrix: Memory, numbers: Node) -> Node:
    """[..., K] from a matrix [K, N] in panels, or from a plain one, which may have one column for all."""
    desc, (k, n) = matrix.desc, matrix.desc.shape
    if desc.is_plain:
        table = build.constant(matrix.numpy().T)
        return (
            build.take(table, numbers)
            if n > 1
            else build.expand(build.select(table, 0, 0), (*numbers.shape, k))
        )
    depth, width = (dict(desc.blocks).get(axis, 1) for axis in (0, 1))
    dtype = u8 if desc.dtype.bits < 8 else desc.dtype
    shape = -(-n // width), -(-k // depth), width, depth * desc.dtype.bits // dtype.bits
    words = MemoryDesc(shape, dtype, offset=desc.offset * desc.dtype.bits // dtype.bits)
    panels = build.permute(build.constant(Memory(words, matrix.data).numpy()), (0, 2, 1, 3))
    panel = build.apply(lambda number: expr.apply("floor_div", number, width), numbers)
    column = build.apply(lambda number, panel: number - panel * width, numbers, panel)
    found = build.reshape(
        build.index(panels, [panel, column]).gather(), (*numbers.shape, shape[1] * shape[3])
    )
    if desc.dtype.bits < 8:
        found = unpack(found, 4)
    if desc.dtype is s4:
        found = build.apply(lambda code: expr.apply("bit_xor", code, 8) - 8, found, dtype=s8)
    return build.narrow(found, -1, 0, k)


def _rows(product: Node, numbers: Node, table: Node) -> Node | None:
    op = product.op
    if isinstance(op, QuantizedLinear):
        codes, *parameters = (_columns(part, numbers) for part in op.held().values())
        scales, zero_points, *_ = *parameters, None
        return dequantize(codes, scales, zero_points, table.dtype, -1, op.weight.group_size or table.shape[1])
    assert isinstance(op, MatMul)
    src, weights = product.inputs
    rows = (dense(Type((1, x.shape[-1]), x.dtype)) for x in (src, product))
    spec = op.spec(src=next(rows), weights=MemoryDesc(*weights.type, "any"), dst=next(rows))
    preparation = op.preparation(dispatch.plan(spec).spec, "weights", dense(weights.type))
    if preparation["dst"].dtype is not table.dtype or 1 not in dict(preparation["dst"].blocks):
        return None
    return _columns(constants.memory(weights, preparation), numbers)


def _table_of(node: Node) -> Node | None:
    """A product's constant weights, as [outputs, inputs]."""
    if isinstance(node.op, QuantizedLinear):
        return node.op.origin
    if type(node.op) is MatMul and not node.is_constant and node.inputs[1].is_constant:
        return build.transpose(node.inputs[1]) if node.inputs[1].ndim == 2 else None
    return None


def looked_up(node: Node) -> Node | None:
    """The constant matrix, if the node is whole rows of one."""
    if not isinstance(node.op, Gather) or node.is_constant or len(node.inputs) != 2:
        return None
    view, indices = node.inputs
    table = view.inputs[0] if isinstance(view.op, Reshape) else view
    is_matrix = table.is_constant and table.ndim == 2 and table.shape == (view.shape[0], view.shape[-1])
    return table if is_matrix and sizes.same(indices.shape[-1:], (1,)) and table.size else None


def share(graph: Graph) -> Graph:
    if not (tables := {*filter(None, map(looked_up, graph.nodes))}):
        return graph
    products = {table: node for node in graph.nodes if (table := _table_of(node)) in tables}

    def replace(old: Node, node: Node) -> Node | None:
        if (table := looked_up(old)) is None or table not in products:
            return None
        # The look-up itself runs on the rows' numbers, so it wraps and refuses indices as before.
        numbers = build.constant(np.arange(table.shape[0], dtype=s32.numpy))
        numbers = node.op(build.reshape(numbers, (*old.inputs[0].shape[:-1], 1)), node.inputs[1])
        return _rows(products[table], build.squeeze(numbers, -1), table)

    return graph.mapped(replace) if products else graph
