"""Elementwise work and row reductions: one operation, whatever has been fused into its formula."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilework import expr
from tilework.expr import Expr
from tilework.graph.nodes import Node, Order, Shape, Type, Values, broadcast_shape, long_axes
from tilework.graph.ops.primitive import Primitive
from tilework.graph.ops.views import unexpanded
from tilework.layout import DataType, MemoryDesc, u8
from tilework.specs.fused import FusedSpec
from tilework.specs.spec import Spec

IDENTITY = expr.operand(0)


def largest(inputs: Sequence[Node]) -> Node:
    """The input whose layout an elementwise result should follow."""

    def weight(x: Node) -> int:
        return len(long_axes(unexpanded(x).shape)) * 2 + (not x.is_constant)

    return max(inputs, key=weight)


def is_per_row(formula: Expr) -> bool:
    """Whether it has reductions, and reads its operands only through them."""
    ops = {part.op for part in expr.walk(formula, stop=lambda part: part.op in expr.REDUCTIONS)}
    return "operand" not in ops and not ops.isdisjoint(expr.REDUCTIONS)


@dataclass(frozen=True)
class Formula(Primitive):
    """`formula` of inputs that have one rank and broadcast, computed as `FusedSpec` says.

    Its reductions run over `axes`. If it `reduces`, the result has length 1 along those.
    """

    formula: Expr
    dtype: DataType
    is_integer: bool = False
    axes: tuple[int, ...] | None = None
    reduces: bool = False

    writes_any_layout = True

    @property
    def name(self) -> str:
        steps = dict.fromkeys(node.op for node in expr.walk(self.formula) if node.args)
        return "+".join(steps) or "cast"

    def simplify(self, *inputs: Node) -> Node | None:
        is_copy = self.formula is IDENTITY and len(inputs) == 1 and inputs[0].dtype is self.dtype
        return inputs[0] if is_copy and not self.reduces else None

    def domain(self, inputs: Sequence[Node]) -> Shape:
        """The shape before any reduction."""
        return broadcast_shape(self, [x.shape for x in inputs])

    def infer(self, *inputs: Node) -> Sequence[Type]:
        reduced = (self.axes or ()) if self.reduces else ()
        shape = tuple(1 if axis in reduced else size for axis, size in enumerate(self.domain(inputs)))
        return [Type(shape, self.dtype)]

    def order(self, node: Node, orders: Mapping[Node, Order]) -> Order:
        return orders[largest(node.inputs)]

    def arguments(self, node: Node) -> Sequence[str]:
        return [*(f"in{index}" for index in range(len(node.inputs))), "out0"]

    def spec(self, **descs: MemoryDesc) -> Spec:
        *inputs, output = descs.values()
        return FusedSpec([self.formula], inputs, [output], self.axes, self.is_integer)


@dataclass(frozen=True)
class BitFields(Formula):
    """Narrow codes from their bytes, along a last axis of length 1 that the second input's shifts fill."""

    @classmethod
    def of(cls, bits: int) -> BitFields:
        shifted = expr.apply("shift_right", expr.operand(0), expr.operand(1))
        return cls(expr.apply("bit_and", shifted, (1 << bits) - 1), u8, is_integer=True)

    @staticmethod
    def undo(codes: Values) -> Values:
        shifts = np.arange(0, 8, 8 // codes.shape[-1], dtype=np.uint8)
        return np.asarray(np.bitwise_or.reduce(codes << shifts, axis=-1, keepdims=True))


def operands(inputs: Sequence[Node]) -> tuple[list[Node], list[Expr]]:
    """The distinct nodes among `inputs`, and the operand that stands for each input."""
    distinct = list(dict.fromkeys(inputs))
    return distinct, [expr.operand(distinct.index(x)) for x in inputs]
