"""Work that a front end does itself, in Python. It ends one native segment and begins the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilework.cpu.tensors import Tensor
from tilework.graph.nodes import Node, Type, Values
from tilework.graph.ops.leaves import Unique
from tilework.layout import sizes

if TYPE_CHECKING:
    from tilework.graph.lowering import Lowering

# Reads the inputs and fills the outputs, which are valid only during the call. The last argument gives the
# value of a symbolic size.
Function = Callable[[Sequence[Values], Sequence[Values], Callable[[int], int]], None]


class Host(Unique):
    is_pure = False

    def __init__(self, label: str, reason: str, function: Function, types: Sequence[Type]) -> None:
        self.label, self.reason, self.function, self.types = label, reason, function, types

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *inputs: Node) -> Sequence[Type]:
        return self.types

    def evaluate(self, node: Node, *arrays: Values) -> Sequence[Values]:
        results = [np.empty(sizes.pinned(shape), dtype.numpy) for shape, dtype in self.types]
        self.function(
            [a.astype(x.dtype.numpy) for a, x in zip(arrays, node.inputs, strict=True)], results, int
        )
        return results

    def lower(self, node: Node, at: Lowering) -> Sequence[Tensor]:
        results = [at.result(node, index) for index in range(len(self.types))]
        at.call(self.function, [at.tensor(x) for x in node.inputs], results)
        return results
