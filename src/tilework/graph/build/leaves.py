"""Nodes that a graph starts from."""

from collections.abc import Sequence

import numpy as np

from tilework.graph.constants import SMALL
from tilework.graph.nodes import Node, Type, Values
from tilework.graph.ops.formula import IDENTITY, Formula
from tilework.graph.ops.leaves import Constant, Input, Literal, Number, Pick
from tilework.graph.ops.views import Expand, Reshape
from tilework.layout import DataType, data_type, sizes


def input(label: str, shape: Sequence[int], dtype: DataType) -> Node:
    return Input(label, Type(tuple(shape), dtype))()


def constant(array: Values) -> Node:
    """The graph takes the array over: nobody may write to it afterwards."""
    if array.size <= SMALL:
        return Literal(Type(array.shape, data_type(array.dtype)), array.tobytes())()
    return Constant(array)()


def number(size: int) -> Node:
    """An int or a symbolic size, as an s64 scalar."""
    return Number(size)() if sizes.is_symbolic(size) else constant(np.array(size, np.int64))


def scalar(value: float, dtype: DataType) -> Node:
    """`value`, converted as by a C cast."""
    if sizes.is_symbolic(value):
        return Formula(IDENTITY, dtype, is_integer=not dtype.is_float)(number(value))  # type: ignore[arg-type]
    with np.errstate(all="ignore"):
        return constant(np.array(value).astype(dtype.numpy))


def full(shape: Sequence[int], value: float, dtype: DataType) -> Node:
    return Expand(tuple(shape))(Reshape((1,) * len(shape))(scalar(value, dtype)))


def results(node: Node) -> list[Node]:
    """All those of its operation."""
    return [Pick(index)(node) for index in range(len(node.types))]
