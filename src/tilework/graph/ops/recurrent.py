"""A whole recurrent network, or its backward pass, as one node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilework.graph.layouts import dense
from tilework.graph.nodes import Node, Order, Type
from tilework.graph.ops.primitive import Primitive
from tilework.layout import u8
from tilework.specs.rnn import MATRICES, Cell, RnnBackwardSpec, RnnSpec, role_of


@dataclass(frozen=True)
class Recurrent(Primitive):
    """`inputs` and `outputs` are the names that `RnnSpec` or `RnnBackwardSpec` has for them."""

    cell: Cell
    direction: str
    joins: bool
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def is_backward(self) -> bool:
        return "workspace" in self.inputs

    @property
    def name(self) -> str:
        return self.cell.algorithm + "_backward" * self.is_backward

    def spec(self, **descs: Any) -> RnnSpec:
        return (RnnBackwardSpec if self.is_backward else RnnSpec)(
            None, self.cell, self.direction, self.joins, **descs
        )

    def infer(self, *inputs: Node) -> Sequence[Type]:
        given = {name: x.type for name, x in zip(self.inputs, inputs, strict=True)}
        if self.is_backward:
            return [given[name.removeprefix("diff_")] for name in self.outputs]
        spec = self.spec(**{name: dense(type) for name, type in given.items()}, dst=dense(given["src"]))
        types = {name: Type(shape, given["src"].dtype) for name, shape in spec.shapes.items()}
        return [
            Type(spec.workspace_desc.shape, u8) if name == "workspace" else types[name]
            for name in self.outputs
        ]

    def order(self, node: Node, orders: Mapping[Node, Order]) -> Order:
        """A batch-first sequence stays so."""
        is_batch_first = not self.is_backward and orders[node.inputs[self.inputs.index("src")]] == (1, 0, 2)
        return (1, 0, 2) if is_batch_first else super().order(node, orders)

    def arguments(self, node: Node) -> Sequence[str]:
        return *self.inputs, *self.outputs

    def prepares(self, name: str) -> bool:
        return role_of(name) in MATRICES and not self.is_backward
