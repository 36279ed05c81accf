"""Leaves padded tokens out of a batch: all work that is done token by token runs on the real ones alone.

That work is the products with constant weights, and what follows them until tokens meet, as in attention.
There the tokens are spread out again, with a copy of some real token in each padded place.
"""

import dataclasses
from collections.abc import Sequence

from tilework import expr
from tilework.graph import build
from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.products import MatMul
from tilework.graph.ops.views import Reshape, Slice
from tilework.layout import boolean, sizes


class _Packer:
    def __init__(self, tokens: Node, places: Node) -> None:
        self.tokens, self.places = tokens, places
        self.packed: dict[Node, Node] = {}  # [tokens, ...], for some of the old nodes
        self.spread: dict[Node, Node] = {}

    def leading(self, node: Node) -> int:
        """How many of its first axes run over the batch's places: 2, 1 if they are flattened, or none."""
        if sizes.same(node.shape[:2], self.places.shape):
            return 2
        return int(sizes.same(node.shape[:1], (self.places.size,)))

    def pack(self, old: Node, like: Node) -> Node:
        """An input of `like`."""
        if old in self.packed:
            return self.packed[old]
        x, count = self.spread[old], self.leading(like)
        rest = x.shape[count:]
        if sizes.same(x.shape[:count], (1,) * count):
            return build.reshape(x, (1, *rest))
        flat = build.reshape(build.expand(x, (*like.shape[:count], *rest)), (self.places.size, *rest))
        return build.take(flat, self.tokens)

    def on_tokens(self, old: Node) -> Node | None:
        op, count = old.op, self.leading(old)
        if not count:
            return None
        if (
            isinstance(op, MatMul)
            and old.inputs[1].is_constant
            and old.inputs[1].ndim == 2
            and old.ndim > count
        ):
            return op(self.pack(old.inputs[0], old), old.inputs[1])
        if not any(x in self.packed for x in old.inputs):
            return None
        if isinstance(op, Reshape):
            return build.reshape(self.packed[old.inputs[0]], (*self.tokens.shape, *old.shape[count:]))
        if isinstance(op, Slice) and op.axis >= count:
            return dataclasses.replace(op, axis=op.axis - count + 1)(self.packed[old.inputs[0]])
        if isinstance(op, Formula) and min(op.axes or [count]) >= count:
            axes = op.axes and tuple(axis - count + 1 for axis in op.axes)
            return dataclasses.replace(op, axes=axes)(*(self.pack(x, old) for x in old.inputs))
        return None

    def replace(self, old: Node, node: Node) -> Node:
        if (packed := self.on_tokens(old)) is not None:
            self.packed[old], node = packed, build.reshape(build.take(packed, self.places), old.shape)
        self.spread[old] = node
        return node

    def zeroed(self, old: Node) -> Node:
        x = self.spread[old]
        if old not in self.packed:
            return x
        shape = (*old.shape[: self.leading(old)], *[1] * (old.ndim - self.leading(old)))
        is_real = build.apply(lambda place: place >= 0, build.reshape(self.places, shape), dtype=boolean)
        return build.apply(lambda x, is_real: expr.where(is_real, x, 0), x, is_real, dtype=x.dtype)


def skip(graph: Graph, tokens: Node, places: Node) -> Graph:
    """Outputs get zeros in the padded places.

    `tokens` [count] holds the flat position of each real token, and `places` [batch, length] holds the number
    of the token in each place, or -1. They become the graph's last inputs.
    """
    packer = _Packer(tokens, places)
    updates: Sequence[tuple[Node, Node]] = graph.mapped(packer.replace).updates
    return Graph([*graph.inputs, tokens, places], [*map(packer.zeroed, graph.outputs)], updates)
