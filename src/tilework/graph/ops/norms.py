"""The norms in training, whose several results come from one reading of the data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilework.expr import Expr
from tilework.graph.nodes import Node, Order, Type, broadcast_shape
from tilework.graph.ops.formula import is_per_row, largest
from tilework.graph.ops.primitive import Primitive
from tilework.layout import DataType, MemoryDesc
from tilework.specs.fused import FusedSpec
from tilework.specs.norm_gradients import NormBackwardSpec
from tilework.specs.norms import BatchNormSpec, GroupNormSpec, LayerNormSpec, NormSpec
from tilework.specs.spec import Spec


@dataclass(frozen=True)
class RowFormulas(Primitive):
    """Several formulas over the rows along `axes`. One that reduces all its operands has length 1 there."""

    formulas: tuple[Expr, ...]
    dtypes: tuple[DataType, ...]
    axes: tuple[int, ...]

    def infer(self, *inputs: Node) -> Sequence[Type]:
        full = broadcast_shape(self, [x.shape for x in inputs])
        per_row = tuple(1 if axis in self.axes else size for axis, size in enumerate(full))

        shapes = (per_row if is_per_row(formula) else full for formula in self.formulas)
        return [*map(Type, shapes, self.dtypes)]

    def order(self, node: Node, orders: Mapping[Node, Order]) -> Order:
        return orders[largest(node.inputs)]

    def arguments(self, node: Node) -> Sequence[str]:
        return [*(f"in{i}" for i in range(len(node.inputs))), *(f"out{i}" for i in range(len(node.types)))]

    def spec(self, **descs: MemoryDesc) -> Spec:
        given, count = [*descs.values()], len(self.formulas)
        return FusedSpec(self.formulas, given[:-count], given[-count:], self.axes)


@dataclass(frozen=True)
class NormBackward(Primitive):
    """`NormBackwardSpec`, with its inputs and results named. The first two inputs are src and diff_dst."""

    kind: str  # "layer_norm", "group_norm" or "batch_norm"
    inputs: tuple[str, ...]
    results: tuple[tuple[str, DataType], ...]
    eps: float = 0.0
    axis: int = -1
    groups: int = 1
    global_stats: bool = False

    keeps_layout = True

    @property
    def name(self) -> str:
        return f"{self.kind}_backward"

    def infer(self, *inputs: Node) -> Sequence[Type]:
        shape = inputs[0].shape
        channels = shape[self.axis :] if self.kind == "layer_norm" else shape[1:2]
        return [Type(shape if name == "diff_src" else channels, dtype) for name, dtype in self.results]

    def arguments(self, node: Node) -> Sequence[str]:
        return [*self.inputs, *(name for name, _ in self.results)]

    def _forward(self, src: MemoryDesc) -> NormSpec:
        if self.kind == "batch_norm":
            return BatchNormSpec(None, 0, self.eps, self.global_stats, src=src, dst=src)
        if self.kind == "group_norm":
            return GroupNormSpec(None, self.groups, self.eps, self.global_stats, src=src, dst=src)
        return LayerNormSpec(None, self.axis, self.eps, self.global_stats, src=src, dst=src)

    def spec(self, **descs: Any) -> Spec:
        return NormBackwardSpec(None, self._forward(descs["src"]), **descs)
