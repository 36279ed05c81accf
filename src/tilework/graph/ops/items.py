"""A graph that runs on one matrix of each input at a time, so that its temporaries stay in the cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilework.cpu.nested import Batched, for_each_item
from tilework.cpu.tensors import Tensor
from tilework.graph import constants, reference
from tilework.graph.executable import Executable, Segment
from tilework.graph.lowering import Lowering
from tilework.graph.nodes import Graph, Node, Op, Type, Values, broadcast_shape
from tilework.layout import MemoryDesc, sizes
from tilework.runtime.steps import Address


@dataclass(frozen=True)
class PerItem(Op):
    """`body`, of products and formulas, maps matrices to a matrix. The inputs' leading axes broadcast."""

    body: Graph

    @property
    def name(self) -> str:
        return "per_item"

    def infer(self, *inputs: Node) -> Sequence[Type]:
        (result,) = self.body.outputs
        return [Type(broadcast_shape(self, [x.shape[:-2] for x in inputs]) + result.shape, result.dtype)]

    def evaluate(self, node: Node, *arrays: Values) -> Sequence[Values]:
        shape = sizes.pinned(node.shape)
        arrays, result = tuple(np.broadcast_to(a, shape[:-2] + a.shape[-2:]) for a in arrays), np.empty(shape)
        for item in np.ndindex(shape[:-2]):
            feeds = {x: array[item] for x, array in zip(self.body.inputs, arrays, strict=True)}
            (result[item],) = reference.evaluate(self.body.outputs, feeds)
        return [result]

    def lower(self, node: Node, at: Lowering) -> Sequence[Tensor]:
        batch, result = node.shape[:-2], at.result(node)
        tensors = [x.broadcast_to(batch + x.desc.shape[-2:]) for x in (*map(at.tensor, node.inputs), result)]
        *inputs, output = (MemoryDesc(d.shape[-2:], d.dtype, d.strides[-2:]) for _, d, _ in tensors)
        inner = Executable(self.name, Lowering(self.body, inputs, [output], constants.memory))
        (segment,) = inner.segments
        assert isinstance(segment, Segment)
        named = {f"buffer{index}": tensor for index, tensor in enumerate(tensors)}
        buffers = [
            Batched(Address(name, desc.offset * desc.dtype.itemsize), desc.byte_strides[:-2])
            for name, (_, desc, _) in named.items()
        ]
        steps = [item.step for item in segment.work]
        at.add(for_each_item(steps, segment.table, batch, buffers, inner.wanted, inner), named)
        return [result]
