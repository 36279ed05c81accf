"""The table of ATen operators that have a translation.

A translation takes the call and then the operator's arguments, with their defaults filled in: tensors as
nodes, and sizes as ints that may be symbolic. It raises `Unimplemented` to leave the call to PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tilework.errors import Unimplemented
from tilework.graph.nodes import Node, Shape, Type
from tilework.layout import DataType, bf16, f16, f32

Translate = TypeVar("Translate", bound=Callable[..., Any])

# By "name" for all overloads, or by "name.overload". Those from outside ATen start with their namespace.
TRANSLATIONS: dict[str, Callable[..., Any]] = {}


class Call(NamedTuple):
    """What PyTorch has inferred about a call's results."""

    types: Sequence[Type | None]
    used: frozenset[int]  # which of several results are read

    @property
    def type(self) -> Type:
        assert self.types[0] is not None
        return self.types[0]

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DataType:
        return self.type.dtype


def translates(*names: str) -> Callable[[Translate], Translate]:
    def register(function: Translate) -> Translate:
        TRANSLATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unimplemented(reason)


def require_floats(*nodes: Node) -> None:
    for node in nodes:
        require(node.dtype in (f32, bf16, f16), f"there is no kernel for {node.dtype}")
