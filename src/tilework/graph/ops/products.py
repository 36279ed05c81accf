"""Matrix products, attention and rotary embedding."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tilework.cpu.nibbles import BYTES
from tilework.cpu.tensors import Tensor
from tilework.graph.nodes import Node, Type, broadcast_shape, describe, long_axes
from tilework.graph.ops.primitive import Primitive
from tilework.layout import DataType
from tilework.specs.attention import AttentionSpec, Causal
from tilework.specs.attr import Attr
from tilework.specs.grouped import GroupedMatmulSpec
from tilework.specs.matmul import MatmulSpec
from tilework.specs.movement import RotarySpec
from tilework.specs.post_ops import PostOp
from tilework.specs.quantization import Scales, ZeroPoints
from tilework.specs.spec import Spec

if TYPE_CHECKING:
    from tilework.graph.lowering import Lowering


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

    def shares_weights(self, node: Node) -> bool:
        return node.inputs[1].ndim == 2

    def spec(self, post_ops: Sequence[PostOp] = (), **descs: Any) -> Spec:
        return MatmulSpec(Attr(post_ops), **descs)


@dataclass(frozen=True)
class GroupedMatMul(Primitive):
    """[M, K] times [groups, K, N], given the row at which each group ends."""

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [Type((inputs[0].shape[0], inputs[1].shape[2]), inputs[0].dtype)]

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", "weights", "offsets", "dst"

    def prepares(self, name: str) -> bool:
        return name == "weights"

    def spec(self, **descs: Any) -> Spec:
        return GroupedMatmulSpec(None, **descs)


@dataclass(frozen=True)
class Attention(Primitive):
    """`AttentionSpec` on query, key and value, and then the inputs that `extras` names.

    Scales and zero points broadcast to their tensor, except that along the depth they may serve equal groups.
    """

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

    def readable(self, tensor: Tensor, at: Lowering) -> Tensor:
        """Codes of 4 bits must lie along the depth, in rows of whole bytes."""
        desc = tensor.desc
        if desc.dtype not in BYTES or (desc.strides[-1] == 1 and not any(n % 2 for n in desc.strides[:-1])):
            return tensor
        at.copy(tensor, unpacked := at.temporary(Type(desc.shape, BYTES[desc.dtype])))
        return unpacked

    def named(self, node: Node) -> dict[str, Node]:
        return dict(zip(self.arguments(node), node.inputs, strict=False))

    def of(self, named: Mapping[str, Node]) -> Node:
        """The same operation on other inputs, the first three of which are query, key and value."""
        return replace(self, extras=tuple(named)[3:])(*named.values())

    def spec(self, **descs: Any) -> Spec:
        quantization, parameters = [], {}
        for name, kind in itertools.product(("query", "key", "value"), (Scales, ZeroPoints)):
            if given := descs.pop(f"{name}_{kind.field}", None):
                mask = sum(1 << axis for axis in long_axes(given.shape))
                groups = [descs[name].shape[-1] // given.shape[-1]] if mask >> 3 else []
                quantization.append((name, kind(mask, groups, given.dtype)))
                parameters[f"{name}_{kind.field}"] = given
        options = self.causal, self.scale, self.window, self.softcap, self.zero_if_masked
        return AttentionSpec(Attr.quantized(quantization), *options, **descs).replace(**parameters)


@dataclass(frozen=True)
class Rotary(Primitive):
    """`RotarySpec` on a tensor, and the cosine and sine of each pair's angle."""

    interleaved: bool = False

    keeps_layout = True

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [inputs[0].type]

    def arguments(self, node: Node) -> Sequence[str]:
        return "src", "cos", "sin", "dst"

    def spec(self, **descs: Any) -> Spec:
        return RotarySpec(None, self.interleaved, **descs)
