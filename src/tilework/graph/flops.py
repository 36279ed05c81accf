"""How much arithmetic a graph's products and convolutions take, as rates are quoted."""

import math

from tilework.graph.nodes import Node
from tilework.graph.ops.images import Conv
from tilework.graph.ops.products import Attention, MatMul
from tilework.graph.ops.quantized import Quantized


def operations(node: Node) -> int:
    """The multiplications and additions of a node as it was built, before any fusion."""
    op = node.op.core if isinstance(node.op, Quantized) else node.op
    if isinstance(op, Conv):
        taps = node.inputs[1].size // max(node.shape[1], 1)
        return 2 * node.size * (taps // math.prod(a.stride if op.transposed else 1 for a in op.window.axes))
    if isinstance(op, Attention):
        return 2 * (node.inputs[0].size + node.size) * node.inputs[1].shape[2]
    return 2 * node.size * node.inputs[0].shape[-1] if isinstance(op, MatMul) else 0
