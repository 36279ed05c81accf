"""Views: other ways to index a tensor. They cost nothing, except a reshape that the layout cannot follow."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilework.cpu.tensors import Tensor
from tilework.errors import InvalidArguments
from tilework.graph.layouts import dense, order_of, sliced
from tilework.graph.nodes import Node, Op, Order, Shape, Type, Values, describe
from tilework.layout import MemoryDesc, sizes

if TYPE_CHECKING:
    from tilework.graph.lowering import Lowering


class View(Op):
    keeps_layout = True

    def view(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def index(self, array: Values) -> Values:
        """The same view in NumPy."""
        raise NotImplementedError

    def evaluate(self, node: Node, *arrays: Values) -> Sequence[Values]:
        return [self.index(arrays[0])]

    def lower(self, node: Node, at: Lowering) -> Sequence[Tensor]:
        return [self.view(at.tensor(node.inputs[0]))]


class Rearrangement(View):
    """A view that shows each element once."""

    def inverse(self, source: Node) -> Rearrangement:
        raise NotImplementedError

    def places(self, node: Node, result: Tensor) -> Iterable[tuple[Node, Tensor]]:
        with suppress(InvalidArguments):
            yield node.inputs[0], self.inverse(node.inputs[0]).view(result)


@dataclass(frozen=True)
class Reshape(Rearrangement):
    shape: Shape

    def simplify(self, *inputs: Node) -> Node | None:
        (x,) = inputs
        if sizes.same(x.shape, self.shape):
            return x
        return self(*x.inputs) if isinstance(x.op, Reshape) else None

    def infer(self, *inputs: Node) -> Sequence[Type]:
        if math.prod(self.shape) != inputs[0].size:
            self.fail(f"{describe(inputs[0].shape)} cannot become {describe(self.shape)}")
        return [Type(self.shape, inputs[0].dtype)]

    def inverse(self, source: Node) -> Rearrangement:
        return Reshape(source.shape)

    def view(self, tensor: Tensor) -> Tensor:
        return tensor._replace(desc=tensor.desc.reshape(self.shape))

    def index(self, array: Values) -> Values:
        return array.reshape(self.shape)

    def _order(self, source: Node, order: Order) -> Order | None:
        if order == tuple(range(source.ndim)):
            return tuple(range(len(self.shape)))
        try:
            return order_of(dense(source.type, order).reshape(self.shape))
        except InvalidArguments:
            return None

    def order(self, node: Node, orders: Mapping[Node, Order]) -> Order:
        return self._order(node.inputs[0], orders[node.inputs[0]]) or tuple(range(node.ndim))

    def assembles(self, node: Node, orders: Mapping[Node, Order]) -> bool:
        return self._order(node.inputs[0], orders[node.inputs[0]]) is None

    def lower(self, node: Node, at: Lowering) -> Sequence[Tensor]:
        (x,) = node.inputs
        with suppress(InvalidArguments):
            return [self.view(at.tensor(x))]
        result = at.result(node)
        if not (places := [*self.places(node, result)]):
            result = at.temporary(node.type)
            places = [*self.places(node, result)]
        at.copy(at.tensor(x), places[0][1])
        return [result]


@dataclass(frozen=True)
class Permute(Rearrangement):
    """Axis i of the result is axis `axes[i]` of the input."""

    axes: tuple[int, ...]

    def simplify(self, *inputs: Node) -> Node | None:
        (x,) = inputs
        if sorted(self.axes) != list(range(x.ndim)):
            self.fail(f"{self.axes} does not name each of {x.ndim} axes once")
        if isinstance(x.op, Permute):
            return Permute(tuple(x.op.axes[axis] for axis in self.axes))(*x.inputs)
        return x if self.axes == tuple(range(x.ndim)) else None

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [Type(tuple(inputs[0].shape[axis] for axis in self.axes), inputs[0].dtype)]

    def inverse(self, source: Node) -> Rearrangement:
        return Permute(tuple(map(self.axes.index, range(len(self.axes)))))

    def view(self, tensor: Tensor) -> Tensor:
        return tensor._replace(desc=tensor.desc.permute(self.axes))

    def index(self, array: Values) -> Values:
        return array.transpose(self.axes)

    def order(self, node: Node, orders: Mapping[Node, Order]) -> Order:
        return tuple(map(self.axes.index, orders[node.inputs[0]]))


@dataclass(frozen=True)
class Slice(View):
    """`length` elements of one axis, from `start` on and `step` apart. The step may be negative."""

    axis: int
    start: int
    length: int
    step: int = 1

    def simplify(self, *inputs: Node) -> Node | None:
        (x,) = inputs
        if sizes.same((self.start, self.length, self.step), (0, x.shape[self.axis], 1)):
            return x
        if isinstance(x.op, Slice) and x.op.axis == self.axis:
            self.infer(x)
            start = x.op.start + self.start * x.op.step
            return Slice(self.axis, start, self.length, self.step * x.op.step)(*x.inputs)
        return None

    def infer(self, *inputs: Node) -> Sequence[Type]:
        shape, ends = inputs[0].shape, (self.start, self.start + (self.length - 1) * self.step)
        if (
            not sizes.same(self.length, 0)
            and not all(0 <= end < shape[self.axis] for end in ends)
            and self.length
        ):
            self.fail(f"{describe(ends)} is out of range for axis {self.axis} of {describe(shape)}")
        return [Type((*shape[: self.axis], self.length, *shape[self.axis + 1 :]), inputs[0].dtype)]

    def view(self, tensor: Tensor) -> Tensor:
        return sliced(tensor, self.axis, self.start, self.length, self.step)

    def index(self, array: Values) -> Values:
        leading = (slice(None),) * self.axis
        return array[*leading, self.start :: self.step][*leading, : self.length]


@dataclass(frozen=True)
class Expand(View):
    """Repeats axes of length 1. The rank stays."""

    shape: Shape

    def simplify(self, *inputs: Node) -> Node | None:
        (x,) = inputs
        if sizes.same(x.shape, self.shape):
            return x
        if isinstance(x.op, Expand):
            self.infer(x)
            return self(*x.inputs)
        return None

    def infer(self, *inputs: Node) -> Sequence[Type]:
        shape = inputs[0].shape
        pairs = zip(shape, self.shape, strict=False)
        if len(shape) != len(self.shape) or not all(sizes.same(a, 1) or a == b or a == 1 for a, b in pairs):
            self.fail(f"{describe(shape)} does not broadcast to {describe(self.shape)}")
        return [Type(self.shape, inputs[0].dtype)]

    def view(self, tensor: Tensor) -> Tensor:
        desc = tensor.desc
        strides = [
            0 if sizes.same(size, 1) or size != full else stride
            for size, full, stride in zip(desc.shape, self.shape, desc.strides, strict=True)
        ]
        return tensor._replace(desc=MemoryDesc(self.shape, desc.dtype, strides))

    def index(self, array: Values) -> Values:
        return np.broadcast_to(array, self.shape)


def beneath_rearrangements(node: Node) -> Node:
    while isinstance(node.op, Rearrangement):
        (node,) = node.inputs
    return node


def unexpanded(x: Node) -> Node:
    return x.inputs[0] if isinstance(x.op, Expand) else x
