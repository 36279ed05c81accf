"""A product with weights that are quantised already."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tilework.graph.nodes import Node, Type, describe
from tilework.graph.ops.primitive import Primitive
from tilework.layout import DataType
from tilework.ops.quantized import QuantizedWeight
from tilework.runtime.memory import Memory
from tilework.specs.post_ops import PostOp
from tilework.specs.spec import Spec


@dataclass(frozen=True)
class QuantizedLinear(Primitive):
    """[..., M, in] times the transpose of `weight`."""

    weight: QuantizedWeight
    dtype: DataType
    origin: Node | None = field(default=None, compare=False)  # kept, so that other graphs find its `forms`

    takes_epilogue = True

    def infer(self, *inputs: Node) -> Sequence[Type]:
        shape, (outputs, depth) = inputs[0].shape, self.weight.shape
        if len(shape) < 2 or shape[-1] != depth:
            self.fail(f"{describe(shape)} cannot be multiplied by weights [out, in] of {self.weight.shape}")
        return [Type((*shape[:-1], outputs), self.dtype)]

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", "dst"

    def held(self) -> dict[str, Memory]:
        return self.weight.arguments

    def spec(self, post_ops: Sequence[PostOp] = (), **descs: Any) -> Spec:
        return self.weight.spec(descs["src"], descs["dst"], post_ops=post_ops)
