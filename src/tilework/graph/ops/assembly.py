"""Operations that put tensors side by side. Where they can, their inputs are computed in place."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilework.cpu.tensors import Tensor
from tilework.graph.layouts import sliced, window
from tilework.graph.nodes import Node, Op, Order, Type, Values, describe
from tilework.graph.ops.leaves import Input
from tilework.layout import sizes

if TYPE_CHECKING:
    from tilework.graph.lowering import Lowering


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    writes_any_layout = True

    def simplify(self, *inputs: Node) -> Node | None:
        self.infer(*inputs)
        filled = [x for x in inputs if not sizes.same(x.shape[self.axis], 0)] or [inputs[0]]
        return filled[0] if len(filled) == 1 else None if len(filled) == len(inputs) else self(*filled)

    def infer(self, *inputs: Node) -> Sequence[Type]:
        first, axis = inputs[0], self.axis
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for x in inputs:
            if (x.dtype, x.ndim, x.shape[:axis], x.shape[axis + 1 :]) != (
                first.dtype,
                first.ndim,
                before,
                after,
            ):
                self.fail(
                    f"{first.dtype} {describe(first.shape)} and {x.dtype} {describe(x.shape)} "
                    f"must differ only in axis {axis}"
                )
        return [Type((*before, sum(x.shape[axis] for x in inputs), *after), first.dtype)]

    def starts(self, node: Node) -> list[int]:
        return [0, *itertools.accumulate(x.shape[self.axis] for x in node.inputs[:-1])]

    def evaluate(self, node: Node, *arrays: Values) -> Sequence[Values]:
        return [np.concatenate(arrays, self.axis)]

    def order(self, node: Node, orders: Mapping[Node, Order]) -> Order:
        return orders[max(node.inputs, key=lambda x: sizes.example(x.size))]

    def assembles(self, node: Node, orders: Mapping[Node, Order]) -> bool:
        return True

    def places(self, node: Node, result: Tensor) -> Iterable[tuple[Node, Tensor]]:
        for x, start in zip(node.inputs, self.starts(node), strict=True):
            yield x, sliced(result, self.axis, start, x.shape[self.axis])

    def lower(self, node: Node, at: Lowering) -> Sequence[Tensor]:
        result = at.result(node)
        for x, place in self.places(node, result):
            at.copy(at.tensor(x), place)
        return [result]


class Overwrite(Op):
    """Its first input with some elements replaced: in place, if nothing else reads that input."""

    writes_any_layout = True
    keeps_layout = True

    def assembles(self, node: Node, orders: Mapping[Node, Order]) -> bool:
        return True

    def places(self, node: Node, result: Tensor) -> Iterable[tuple[Node, Tensor]]:
        yield node.inputs[0], result

    def lower(self, node: Node, at: Lowering) -> Sequence[Tensor]:
        result = at.result(node)
        at.copy(at.tensor(node.inputs[0]), result)
        self.overwrite(node, result, at)
        return [result]

    def overwrite(self, node: Node, result: Tensor, at: Lowering) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Update(Overwrite):
    """The first input, with the second written at `starts`."""

    starts: tuple[int, ...]

    def infer(self, *inputs: Node) -> Sequence[Type]:
        whole, part = inputs
        spans = zip(self.starts, part.shape, whole.shape, strict=False)
        if (part.dtype, part.ndim, len(self.starts)) != (whole.dtype, whole.ndim, whole.ndim) or not all(
            0 <= start <= size - length for start, length, size in spans
        ):
            self.fail(
                f"{part.dtype} {describe(part.shape)} at {describe(self.starts)} "
                f"does not fit into {whole.dtype} {describe(whole.shape)}"
            )
        return [whole.type]

    def evaluate(self, node: Node, *arrays: Values) -> Sequence[Values]:
        whole, part = arrays[0].copy(), arrays[1]
        whole[*(slice(start, start + n) for start, n in zip(self.starts, part.shape, strict=True))] = part
        return [whole]

    def places(self, node: Node, result: Tensor) -> Iterable[tuple[Node, Tensor]]:
        whole, part = node.inputs
        yield whole, result
        # Anywhere else, the whole would be written after the part, and over it.
        if isinstance(whole.op, Input) and result.buffer is whole:
            yield part, window(result, self.starts, part.shape)

    def overwrite(self, node: Node, result: Tensor, at: Lowering) -> None:
        part = node.inputs[1]
        at.copy(at.tensor(part), window(result, self.starts, part.shape))
