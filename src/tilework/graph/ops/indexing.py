"""Operations that find elements by index, or indices by element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilework.cpu.tensors import Tensor
from tilework.graph.layouts import dense
from tilework.graph.nodes import Node, Type, Values, broadcast_shape
from tilework.graph.ops.assembly import Overwrite
from tilework.graph.ops.primitive import Primitive
from tilework.layout import DataType, MemoryDesc, s64, sizes
from tilework.specs.indexing import GatherSpec, IotaSpec, ScatterSpec
from tilework.specs.lines import ArgExtremeSpec, CumulativeSpec, TopKSpec
from tilework.specs.movement import EmbeddingSpec
from tilework.specs.spec import Spec

if TYPE_CHECKING:
    from tilework.graph.lowering import Lowering


def _index_names(count: int) -> list[str]:
    return [f"index{index}" for index in range(count)]


@dataclass(frozen=True)
class Gather(Primitive):
    """`GatherSpec` on a table and its indices."""

    wraps: bool = True

    def infer(self, *inputs: Node) -> Sequence[Type]:
        table, *indices = inputs
        shapes = [table.shape[len(indices) :], *(index.shape for index in indices)]
        return [Type(broadcast_shape(self, shapes), table.dtype)]

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", *_index_names(len(node.inputs) - 1), "dst"

    def spec(self, **descs: Any) -> Spec:
        src, *indices, dst = descs.values()
        return GatherSpec(src, indices, dst, self.wraps)


@dataclass(frozen=True)
class Embedding(Primitive):
    """`EmbeddingSpec` on indices and a table. Unlike a gather, it refuses a negative index."""

    def infer(self, *inputs: Node) -> Sequence[Type]:
        indices, table = inputs
        return [Type((*indices.shape, *table.shape[1:]), table.dtype)]

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", "weights", "dst"

    def spec(self, **descs: Any) -> Spec:
        return EmbeddingSpec(**descs)


@dataclass(frozen=True)
class Scatter(Overwrite):
    """`ScatterSpec` on a table, the values, and their indices."""

    algorithm: str = "replace"

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [inputs[0].type]

    def _spec(self, dst: MemoryDesc, src: MemoryDesc, *indices: MemoryDesc) -> Spec:
        return ScatterSpec(src, indices, dst, self.algorithm)

    def _names(self, node: Node) -> list[str]:
        return ["dst", "src", *_index_names(len(node.inputs) - 2)]

    def evaluate(self, node: Node, *arrays: Values) -> Sequence[Values]:
        spec = self._spec(*(dense(sizes.pinned(x.type)) for x in node.inputs))
        return [spec.references(dict(zip(self._names(node), arrays, strict=True)))["dst"]]

    def overwrite(self, node: Node, result: Tensor, at: Lowering) -> None:
        tensors = [result, *map(at.tensor, node.inputs[1:])]
        plan = at.plan(self._spec(*(tensor.desc for tensor in tensors)))
        at.run(plan, dict(zip(self._names(node), tensors, strict=True)))


@dataclass(frozen=True)
class Iota(Primitive):
    """`length` whole numbers from `start` on."""

    length: int
    dtype: DataType
    start: int = 0
    step: int = 1

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [Type((self.length,), self.dtype)]

    def arguments(self, node: Node) -> Sequence[str]:
        return ["dst"]

    def spec(self, **descs: Any) -> Spec:
        return IotaSpec(descs["dst"], 0, self.start, self.step)


@dataclass(frozen=True)
class _AlongLines(Primitive):
    axis: int

    def _shape(self, x: Node, length: int) -> tuple[int, ...]:
        return *x.shape[: self.axis], length, *x.shape[self.axis + 1 :]

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", *("dst", "indices")[: len(node.types)]


@dataclass(frozen=True)
class ArgExtreme(_AlongLines):
    algorithm: str
    last: bool = False

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [Type(self._shape(inputs[0], 1), s64)]

    def spec(self, **descs: Any) -> Spec:
        return ArgExtremeSpec(axis=self.axis, algorithm=self.algorithm, last=self.last, **descs)


@dataclass(frozen=True)
class TopK(_AlongLines):
    """The values, and then their indices."""

    k: int
    largest: bool = True

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [Type(self._shape(inputs[0], self.k), dtype) for dtype in (inputs[0].dtype, s64)]

    def spec(self, **descs: Any) -> Spec:
        return TopKSpec(axis=self.axis, largest=self.largest, **descs)


@dataclass(frozen=True)
class Cumulative(_AlongLines):
    dtype: DataType
    algorithm: str = "add"
    exclusive: bool = False
    reverse: bool = False

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [Type(inputs[0].shape, self.dtype)]

    def spec(self, **descs: Any) -> Spec:
        return CumulativeSpec(
            descs["src"], descs["dst"], self.axis, self.algorithm, self.exclusive, self.reverse
        )
