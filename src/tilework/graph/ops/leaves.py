"""Operations that compute nothing: inputs, constants, sizes as data, and further results."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilework.cpu.tensors import Tensor
from tilework.graph.nodes import Node, Op, Type, Values
from tilework.layout import data_type, s64

if TYPE_CHECKING:
    from tilework.graph.lowering import Lowering


class Unique(Op):
    """Equal only to itself."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__


class Input(Unique):
    is_pure = False

    def __init__(self, label: str, type: Type) -> None:
        self.label, self.type = label, type

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [self.type]


class Stored(Op):
    """A leaf whose elements are known."""

    @property
    def array(self) -> Values:
        raise NotImplementedError

    def evaluate(self, node: Node, *arrays: Values) -> Sequence[Values]:
        return [self.array]


@dataclass(frozen=True)
class Literal(Stored):
    """A few elements. Equal literals are one node."""

    type: Type
    data: bytes

    @property
    def array(self) -> Values:
        return np.frombuffer(self.data, self.type.dtype.numpy).reshape(self.type.shape)

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [self.type]


class Constant(Unique, Stored):
    """Weights, which nobody else may write. They are held once: as given, or else in a packed form."""

    def __init__(self, array: Values) -> None:
        self.type = Type(array.shape, data_type(array.dtype))
        self._given = weakref.ref(array)
        self._restore: Callable[[], Values] = lambda: array

    @property
    def array(self) -> Values:
        if (array := self._given()) is None:
            array = self._restore()
            self._given = weakref.ref(array)
        return array

    def release(self, restore: Callable[[], Values]) -> None:
        """Lets go of the array, which `restore` can make again."""
        self._restore = restore

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [self.type]


@dataclass(frozen=True)
class Number(Op):
    """A symbolic size as an s64 scalar."""

    size: int

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [Type((), s64)]

    def evaluate(self, node: Node, *arrays: Values) -> Sequence[Values]:
        return [np.array(self.size, np.int64)]

    def lower(self, node: Node, at: Lowering) -> Sequence[Tensor]:
        return [at.number(self.size)]


@dataclass(frozen=True)
class Pick(Op):
    """A result, other than the first, of its input's operation."""

    index: int

    keeps_layout = True

    def simplify(self, *inputs: Node) -> Node | None:
        return None if self.index else inputs[0]

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return [inputs[0].types[self.index]]

    def lower(self, node: Node, at: Lowering) -> Sequence[Tensor]:
        return [at.tensor(node.inputs[0], self.index)]
