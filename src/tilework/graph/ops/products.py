"""Matrix products, attention and rotary embedding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilework.graph.nodes import Node, Order, Type, broadcast_shape, describe
from tilework.graph.ops.primitive import Primitive
from tilework.layout import DataType
from tilework.specs.attention import AttentionSpec, Causal
from tilework.specs.attr import Attr
from tilework.specs.matmul import MatmulSpec
from tilework.specs.movement import RotarySpec
from tilework.specs.post_ops import PostOp
from tilework.specs.spec import Spec


@dataclass(frozen=True)
class MatMul(Primitive):
    """[..., M, K] times [..., K, N]. The leading axes broadcast."""

    dtype: DataType

    takes_epilogue = True

    def infer(self, *inputs: Node) -> Sequence[Type]:
        a, b = (x.shape for x in inputs[:2])
        if min(len(a), len(b)) < 2 or a[-1] != b[-2]:
            self.fail(f"{describe(a)} cannot be multiplied by {describe(b)}")
        return [Type((*broadcast_shape(self, [a[:-2], b[:-2]]), a[-2], b[-1]), self.dtype)]

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", "weights", "dst"

    def prepares(self, name: str) -> bool:
        return name == "weights"

    def spec(self, post_ops: Sequence[PostOp] = (), **descs: Any) -> Spec:
        return MatmulSpec(Attr(post_ops), **descs)


@dataclass(frozen=True)
class Attention(Primitive):
    """`AttentionSpec` on query, key and value, and then the inputs that `extras` names."""

    dtype: DataType
    scale: float | None = None
    causal: Causal = False
    window: int | None = None
    softcap: float | None = None
    extras: tuple[str, ...] = ()
    zero_if_masked: bool = True

    def infer(self, *inputs: Node) -> Sequence[Type]:
        query, _, value = inputs[:3]
        return [Type((*query.shape[:-1], value.shape[-1]), self.dtype)]

    def arguments(self, node: Node) -> Sequence[str]:
        return "query", "key", "value", *self.extras, "dst"

    def spec(self, **descs: Any) -> Spec:
        attr = Attr(scales={"query": 0} if descs.pop("query_scales", None) else {})
        options = self.causal, self.scale, self.window, self.softcap, self.zero_if_masked
        return AttentionSpec(attr, *options, **descs)


@dataclass(frozen=True)
class Rotary(Primitive):
    """`RotarySpec` on a tensor, and the cosine and sine of each pair's angle."""

    interleaved: bool = False

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [inputs[0].type]

    def order(self, node: Node, orders: Mapping[Node, Order]) -> Order:
        return orders[node.inputs[0]]

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", "cos", "sin", "dst"

    def spec(self, **descs: Any) -> Spec:
        return RotarySpec(None, self.interleaved, **descs)
