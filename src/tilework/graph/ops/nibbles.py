"""Codes that lie two to a byte."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilework.cpu.nibbles import BYTES
from tilework.graph.nodes import Node, Type
from tilework.graph.ops.primitive import Primitive
from tilework.specs.reorder import ReorderSpec
from tilework.specs.spec import Spec


@dataclass(frozen=True)
class Unpack(Primitive):
    """Codes of 4 bits in a byte each, which is how other operations read them."""

    keeps_layout = True

    def simplify(self, *inputs: Node) -> Node | None:
        return None if inputs[0].dtype in BYTES else inputs[0]

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [Type(inputs[0].shape, BYTES[inputs[0].dtype])]

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", "dst"

    def spec(self, **descs: Any) -> Spec:
        return ReorderSpec(**descs)
