"""Operations that are one primitive: its `Spec` gives their meaning and their steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from tilework.cpu.tensors import Tensor
from tilework.expr import Expr
from tilework.graph.layouts import dense
from tilework.graph.nodes import Node, Op, Order, Type, Values
from tilework.layout import Axis, DataType, MemoryDesc, f32, merge_axes, sizes
from tilework.ops.reorder import reorder
from tilework.runtime.memory import Memory
from tilework.specs import post_ops
from tilework.specs.reorder import ReorderSpec
from tilework.specs.spec import Spec, indexed

if TYPE_CHECKING:
    from tilework.graph.lowering import Lowering


_LONG_RUN = 96  # rows that hide the reading of the weights


class Primitive(Op):
    takes_epilogue: ClassVar[bool] = False  # whether `spec` takes `post_ops`

    def arguments(self, node: Node) -> Sequence[str]:
        """The spec's names for the inputs, and then for the results."""
        raise NotImplementedError

    def spec(self, **descs: Any) -> Spec:
        raise NotImplementedError

    def shares_weights(self, node: Node) -> bool:
        """Whether all the leading axes of src are just rows, which meet the same matrix."""
        return False

    def held(self) -> dict[str, Memory]:
        """The spec's arguments that belong to the operation itself, and are no node's values."""
        return {}

    def prepares(self, name: str) -> bool:
        """Whether a constant for this argument is worth copying into the layout that the kernel prefers."""
        return False

    def preparation(self, accepted: Spec, name: str, given: MemoryDesc) -> Spec:
        return ReorderSpec(src=given, dst=accepted[name])

    def readable(self, tensor: Tensor, at: Lowering) -> Tensor:
        """An input, or a copy of it if the primitive cannot take it as it lies."""
        return tensor

    def evaluate(self, node: Node, *arrays: Values) -> Sequence[Values]:
        names = self.arguments(node)
        descs = map(dense, sizes.pinned((*(x.type for x in node.inputs), *node.types)))
        spec = self.spec(**dict(zip(names, descs, strict=True)))
        held = {name: reorder(memory, out_dtype=f32) for name, memory in self.held().items()}
        results = spec.references(held | dict(zip(names, arrays, strict=False)))
        return [results[name] for name in names[len(arrays) :]]

    def lower(self, node: Node, at: Lowering) -> Sequence[Tensor]:
        names = self.arguments(node)
        inputs = dict(zip(names, node.inputs, strict=False))
        prepared = {name: x for name, x in inputs.items() if self.prepares(name) and at.is_folded(x)}
        results = [at.result(node, index) for index in range(len(node.types))]
        tensors = {
            name: self.readable(at.tensor(x), at) for name, x in inputs.items() if name not in prepared
        }
        if self.shares_weights(node):
            tensors["src"] = _with_even_rows(tensors["src"], at)
        tensors |= zip(names[len(inputs) :], results, strict=True)
        descs = {name: MemoryDesc(*x.type, "any") for name, x in prepared.items()}
        plan = at.plan(self.spec(**{name: descs.get(name) or tensors[name].desc for name in names}))
        for name, x in prepared.items():
            tensors[name] = at.constant(x, self.preparation(plan.spec, name, dense(x.type)))
        at.run(plan, tensors | {name: Tensor(memory, memory.desc) for name, memory in self.held().items()})
        return results


def _with_even_rows(src: Tensor, at: Lowering) -> Tensor:
    """Rows at several strides would be many short products, each reading all the weights."""
    rows = merge_axes(
        Axis(size, (stride,)) for size, stride in zip(src.desc.shape[:-1], src.desc.strides, strict=False)
    )
    if len(rows) < 2 or sizes.example(rows[-1].size) >= _LONG_RUN:
        return src
    copy = at.temporary(Type(src.desc.shape, src.desc.dtype))
    at.copy(src, copy)
    return copy


@dataclass(frozen=True)
class Fused(Primitive):
    """`formula` of the result of `core` and of the last `extra` inputs, applied before it is stored."""

    core: Primitive
    formula: Expr
    extra: int
    dtype: DataType

    @property
    def name(self) -> str:
        return f"{self.core.name}+epilogue"

    def unfused(self, inputs: Sequence[Node]) -> Node:
        return self.core(*inputs[: len(inputs) - self.extra])

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [Type(self.unfused(inputs).shape, self.dtype)]

    def order(self, node: Node, orders: Mapping[Node, Order]) -> Order:
        return self.core.order(self.unfused(node.inputs), orders)

    def shares_weights(self, node: Node) -> bool:
        return self.core.shares_weights(node)

    def held(self) -> dict[str, Memory]:
        return self.core.held()

    def prepares(self, name: str) -> bool:
        return self.core.prepares(name)

    def preparation(self, accepted: Spec, name: str, given: MemoryDesc) -> Spec:
        return self.core.preparation(accepted, name, given)

    def arguments(self, node: Node) -> Sequence[str]:
        *inputs, result = self.core.arguments(self.unfused(node.inputs))
        return [*inputs, *self._extra_names, result]

    @property
    def _extra_names(self) -> list[str]:
        return [indexed("post_op_0", index) for index in range(self.extra)]

    def spec(self, **descs: Any) -> Spec:
        operands = tuple(descs.pop(name) for name in self._extra_names)
        return self.core.spec(post_ops=[post_ops.Formula(self.formula, operands)], **descs)
