"""Dropout, and attention as training needs it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilework.graph.nodes import Node, Order, Shape, Type
from tilework.graph.ops.primitive import Primitive
from tilework.layout import boolean, f32
from tilework.specs.attention import AttentionSpec, Causal
from tilework.specs.attention_backward import DIFFERENTIATED, AttentionBackwardSpec
from tilework.specs.attr import Attr
from tilework.specs.draws import Dropout
from tilework.specs.masks import MaskSpec
from tilework.specs.spec import Spec


@dataclass(frozen=True)
class DropoutMask(Primitive):
    """True for the elements that a dropout keeps, given its seed and perhaps an offset."""

    shape: Shape
    probability: float

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [Type(self.shape, boolean)]

    def arguments(self, node: Node) -> Sequence[str]:
        return *("dropout_seed", "dropout_offset")[: len(node.inputs)], "dst"

    def spec(self, **descs: Any) -> Spec:
        return MaskSpec(Dropout(self.probability, offset="dropout_offset" in descs), descs["dst"]).replace(
            **descs
        )


@dataclass(frozen=True)
class _AttentionPass(Primitive):
    """Its inputs start with query, key and value, and end with those that `extras` names."""

    scale: float | None = None
    causal: Causal = False
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0
    extras: tuple[str, ...] = ()  # of "mask", "lengths" and "dropout_seed"

    @property
    def names(self) -> Sequence[str]:
        raise NotImplementedError

    def arguments(self, node: Node) -> Sequence[str]:
        return self.names

    def order(self, node: Node, orders: Mapping[Node, Order]) -> Order:
        """Heads side by side, as the products before and after it have them."""
        return 0, 2, 1, 3

    def _spec(self, kind: type[AttentionSpec], descs: Mapping[str, Any]) -> Spec:
        attr = Attr(dropout=self.dropout or None)
        return kind(attr, self.causal, self.scale, self.window, self.softcap, **descs).replace(**descs)


@dataclass(frozen=True)
class AttentionForward(_AttentionPass):
    """The result, and each query's log-sum-exp."""

    def infer(self, *inputs: Node) -> Sequence[Type]:
        query, _, value = inputs[:3]
        return [Type((*query.shape[:-1], value.shape[-1]), query.dtype), Type(query.shape[:-1], f32)]

    @property
    def names(self) -> Sequence[str]:
        return *DIFFERENTIATED, *self.extras, "dst", "lse"

    def spec(self, **descs: Any) -> Spec:
        return self._spec(AttentionSpec, descs)


@dataclass(frozen=True)
class AttentionBackward(_AttentionPass):
    """The gradients of query, key and value, given also lse and the result's gradient."""

    of_mask: bool = False  # whether the mask's gradient follows them

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [inputs[self.names.index(name)].type for name in self._differentiated]

    @property
    def _differentiated(self) -> Sequence[str]:
        return (*DIFFERENTIATED, "mask") if self.of_mask else DIFFERENTIATED

    @property
    def names(self) -> Sequence[str]:
        return *DIFFERENTIATED, "lse", "diff_dst", *self.extras, *(f"diff_{x}" for x in self._differentiated)

    def spec(self, **descs: Any) -> Spec:
        return self._spec(AttentionBackwardSpec, descs)
