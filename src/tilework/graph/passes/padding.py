"""Leaves padded tokens out of a batch: embeddings, products with constant weights, attention, and all that
is done token by token between them run on the real tokens alone, which lie end to end.

A packed tensor keeps its rank: its batch has length 1, and the tokens take the place of the positions. For
any other operation the tokens are spread out again, with a copy of some real token in each padded place.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilework import expr
from tilework.graph import build, passes
from tilework.graph.nodes import Graph, Node, Shape
from tilework.graph.ops.assembly import Concat
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.indexing import Gather
from tilework.graph.ops.products import Attention, MatMul, Rotary
from tilework.graph.ops.views import Expand, Permute, Reshape, Slice, unexpanded
from tilework.layout import boolean, s64, sizes


class Tokens(NamedTuple):
    """Where the real tokens are, as the graph's last inputs."""

    sequences: Node  # [count]: the one that each token is in,
    positions: Node  # [count]: and its position there
    places: Node  # [batch, length]: the number of the token in each place, or -1
    offsets: Node  # [batch + 1]: the number of each sequence's first token, and the count
    order: Node | None  # [batch, length]: each sequence's real positions first; None if they are so already

    @classmethod
    def inputs(cls, count: int, batch: int, length: int, is_scattered: bool) -> "Tokens":
        shapes = [count], [count], [batch, length], [batch + 1], [batch, length]
        *nodes, order = (
            build.input(name, shape, s64) for name, shape in zip(cls._fields, shapes, strict=True)
        )
        return cls._make([*nodes, order if is_scattered else None])


class _Packed(NamedTuple):
    node: Node
    axis: int  # of the positions. The batch is axis 0, so 0 stands for the two flattened into one


class _Packer:
    def __init__(self, tokens: Tokens) -> None:
        self.tokens, (self.batch, self.length) = tokens, tokens.places.shape
        self.packed: dict[Node, _Packed] = {}  # for some of the old nodes
        self.masked: set[Node] = set()  # those of them whose padded places may matter
        self.spread: dict[Node, Node] = {}

    def has_positions(self, shape: Shape, axis: int) -> bool:
        if not axis:
            return sizes.same(shape[:1], (self.batch * self.length,))
        return axis < len(shape) and sizes.same((shape[0], shape[axis]), (self.batch, self.length))

    def packed_shape(self, shape: Shape, axis: int) -> Shape:
        return *(1, *shape[1:])[:axis], *self.tokens.positions.shape, *shape[axis + 1 :]

    def pack(self, old: Node, axis: int) -> Node:
        """It may be broadcast along the batch or the positions."""
        if old in self.packed and self.packed[old].axis == axis:
            return self.packed[old].node
        x = self.spread[old]
        if sizes.same((x.shape[0], x.shape[axis]), (1, 1)):
            return x
        grid = (
            build.moveaxis(x, axis, 1) if axis else build.reshape(x, (self.batch, self.length, *x.shape[1:]))
        )
        if sizes.same(grid.shape[0], 1):
            rows = build.take(build.select(grid, 0, 0), self.tokens.positions)
        elif sizes.same(grid.shape[1], 1):
            rows = build.take(build.select(grid, 1, 0), self.tokens.sequences)
        else:
            rows = build.index(grid, [self.tokens.sequences, self.tokens.positions]).gather()
        return build.moveaxis(build.with_rank(rows, x.ndim), 1, axis) if axis else rows

    def unpack(self, packed: _Packed, shape: Shape) -> Node:
        x, axis = packed
        grid = build.take(build.select(build.moveaxis(x, axis, 1), 0, 0) if axis else x, self.tokens.places)
        return build.moveaxis(grid, 1, axis) if axis else build.reshape(grid, shape)

    def _in_order(self, mask: Node) -> Node:
        """The kernel counts a mask's queries and keys among a sequence's real tokens."""
        mask = unexpanded(mask)
        for axis in (2, 3):
            if self.tokens.order is not None and not sizes.same(mask.shape[axis], 1):
                order = build.moveaxis(
                    build.reshape(self.tokens.order, (self.batch, 1, 1, self.length)), 3, axis
                )
                mask = build.expand(mask, (self.batch, *mask.shape[1:]))
                mask = build.along(mask, build.expand(order, mask.shape), axis).gather()
        return mask

    def _attention(self, op: Attention, old: Node) -> _Packed | None:
        inputs = op.named(old)
        if not all(self.has_positions(inputs[name].shape, 2) for name in ("query", "key")) or (
            "lengths" in inputs or (op.window and self.tokens.order)  # a window counts padded places too
        ):
            return None
        packed = {
            name: self._in_order(self.spread[x]) if name == "mask" else self.pack(x, 2)
            for name, x in inputs.items()
        }
        return _Packed(op.of(packed | {"offsets": self.tokens.offsets}), 2)

    def _started(self, old: Node) -> _Packed | None:
        """Work that is worth packing its inputs for."""
        op, inputs = old.op, old.inputs
        if isinstance(op, Attention):
            return self._attention(op, old)
        if isinstance(op, MatMul) and inputs[1].is_constant and inputs[1].ndim == 2:
            for axis in range(old.ndim - 1):
                if self.has_positions(old.shape, axis):
                    return _Packed(op(self.pack(inputs[0], axis), inputs[1]), axis)
        is_look_up = isinstance(op, Gather) and inputs[0].is_constant and inputs[0].shape[1:-1] == (1, 1)
        if is_look_up and [x.ndim for x in inputs] == [4, 3] and self.has_positions(old.shape, 1):
            return _Packed(op(inputs[0], self.pack(inputs[1], 1)), 1)
        return None

    def _continued(self, old: Node, source: Node) -> _Packed | None:
        op, (x, axis) = old.op, self.packed[source]
        if isinstance(op, Reshape):
            for axis_now in range(old.ndim):
                rests = old.shape[axis_now + 1 :], source.shape[axis + 1 :]
                if self.has_positions(old.shape, axis_now) and sizes.same(*map(math.prod, rests)):
                    return _Packed(build.reshape(x, self.packed_shape(old.shape, axis_now)), axis_now)
        if isinstance(op, Permute) and op.axes[0] == 0:
            return _Packed(op(x), op.axes.index(axis))
        if isinstance(op, Expand) and self.has_positions(old.shape, axis):
            return _Packed(Expand(self.packed_shape(old.shape, axis))(x), axis)
        if isinstance(op, Formula | Rotary | Slice | Concat):
            along = op.axes if isinstance(op, Formula) else [getattr(op, "axis", old.ndim - 1)]
            is_alike = all(each.ndim == old.ndim for each in old.inputs)
            if is_alike and self.has_positions(old.shape, axis) and {0, axis}.isdisjoint(along or ()):
                return _Packed(op(*(self.pack(each, axis) for each in old.inputs)), axis)
        return None

    def _may_mask(self, old: Node, axis: int) -> bool:
        """Pooling counts on what a mask has put in the padded places, so that is also done spread out."""
        if any(self.has_positions(x.shape, axis) for x in old.inputs if x not in self.packed):
            return True
        return all(x in self.masked for x in old.inputs if x in self.packed)

    def replace(self, old: Node, node: Node) -> Node:
        source = next(filter(self.packed.__contains__, old.inputs), None)
        started = self._started(old)
        if packed := started or (source and self._continued(old, source)):
            self.packed[old] = packed
            # Padded places get their own embeddings too, for a model that mixes those of neighbours.
            if isinstance(old.op, Gather) if started else self._may_mask(old, packed.axis):
                self.masked.add(old)
            else:
                node = self.unpack(packed, old.shape)
        self.spread[old] = node
        return node

    def zeroed(self, old: Node) -> Node:
        x = self.spread[old]
        if old not in self.packed:
            return x
        shape = [size if axis in (0, self.packed[old].axis) else 1 for axis, size in enumerate(old.shape)]
        is_real = build.apply(
            lambda place: place >= 0, build.reshape(self.tokens.places, shape), dtype=boolean
        )
        return build.apply(lambda x, is_real: expr.where(is_real, x, 0), x, is_real, dtype=x.dtype)


def skip(graph: Graph, tokens: Tokens) -> Graph:
    """Outputs get zeros in the padded places."""
    graph = passes.optimise(graph, last="rotary")  # attention is whole by then
    packer = _Packer(tokens)
    updates: Sequence[tuple[Node, Node]] = graph.mapped(packer.replace).updates
    return Graph([*graph.inputs, *filter(None, tokens)], [*map(packer.zeroed, graph.outputs)], updates)
