"""Tensors whose elements are a linear function of their position, as the indices behind masks are."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilework.graph.nodes import Node, Shape, long_axes
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.indexing import Iota
from tilework.graph.ops.leaves import Number, Stored
from tilework.graph.ops.views import Expand, Permute, Reshape, Slice, View
from tilework.graph.passes.broadcasts import kept_axes
from tilework.graph.passes.parts import operation
from tilework.layout import f32, s32, s64, sizes

_EXACT = {s64: 2**62, s32: 2**31, f32: 2**24}  # whole numbers below this neither wrap nor round
_MOST_STORED = 1 << 17  # elements that are worth looking at: the positions of a long context
_DEEPEST = 24  # nodes between an index and its source


class Ramp(NamedTuple):
    """The element at a position is `start` plus the sum of each coordinate times its axis's step."""

    shape: Shape
    start: int
    steps: tuple[int, ...]  # never symbolic

    def stretched(self, shape: Shape) -> Ramp:
        triples = zip(self.steps, self.shape, shape, strict=True)
        steps = (step if step and not sizes.same(old, 1) and old == new else 0 for step, old, new in triples)
        return Ramp(shape, self.start, tuple(steps))

    def times(self, factor: int, plus: int = 0) -> Ramp:
        return Ramp(self.shape, self.start * factor + plus, tuple(step * factor for step in self.steps))

    def plus(self, other: Ramp) -> Ramp:
        steps = (a + b for a, b in zip(self.steps, other.steps, strict=True))
        return Ramp(self.shape, self.start + other.start, tuple(steps))

    @property
    def least(self) -> int:
        return self.start + sum(
            min(step, 0) * (n - 1) for step, n in zip(self.steps, self.shape, strict=True)
        )

    @property
    def most(self) -> int:
        return -self.times(-1).least

    def is_below(self, limit: int) -> bool:
        return -limit < self.least and self.most < limit

    def viewed(self, view: Node) -> Ramp | None:
        op, (_, start, steps) = view.op, self.stretched(view.inputs[0].shape)
        if isinstance(op, Expand):
            return self.stretched(view.inputs[0].shape).stretched(view.shape)
        if isinstance(op, Permute):
            steps = tuple(steps[axis] for axis in op.axes)
        elif isinstance(op, Slice) and not sizes.is_symbolic(op.step):
            start += op.start * steps[op.axis]
            steps = (*steps[: op.axis], steps[op.axis] * op.step, *steps[op.axis + 1 :])
        elif isinstance(op, Reshape) and (kept := kept_axes(view.inputs[0].shape, view.shape)) is not None:
            steps = tuple(steps[kept[axis]] if axis in kept else 0 for axis in range(view.ndim))
        else:
            return None
        return Ramp(view.shape, start, steps).stretched(view.shape)


def _stored(node: Node) -> Ramp | None:
    assert isinstance(node.op, Stored)
    axes = long_axes(node.shape)
    if len(axes) > 1 or not 0 < node.size <= _MOST_STORED:
        return None
    line = node.op.array.ravel()
    if not (abs(line[:2].astype(float)) < 2**31).all():
        return None
    start, step = int(line[0]), int(line[:2][-1]) - int(line[0])
    steps = tuple(step if axis in axes else 0 for axis in range(node.ndim))
    return (
        Ramp(node.shape, start, steps) if np.array_equal(line, start + step * np.arange(len(line))) else None
    )


def _arguments(node: Node, args: list[Node], depth: int) -> list[Ramp]:
    """The ramps that a formula reads, if all of them are ramps which its arithmetic holds exactly."""
    assert isinstance(node.op, Formula)
    found = []
    for x in args:
        if (part := ramp(x, depth + 1)) is None or not (node.op.is_integer or part.is_below(_EXACT[f32])):
            return []
        found.append(part.stretched(node.shape))
    return found


def _computed(node: Node, depth: int) -> Ramp | None:
    name, args = operation(node)
    match name, _arguments(node, args, depth) if name in ("operand", "neg", "add", "sub", "mul") else []:
        case "operand" | "neg", [a]:
            found = a.times(-1) if name == "neg" else a
        case "add" | "sub", [a, b]:
            found = a.plus(b.times(-1) if name == "sub" else b)
        case "mul", [a, b] if any(map(_is_number, (a, b))):
            found = a.times(b.start) if _is_number(b) else b.times(a.start)
        case _:
            return None
    return found if getattr(node.op, "is_integer", False) or found.is_below(_EXACT[f32]) else None


def _is_number(x: Ramp) -> bool:
    return not any(x.steps) and not sizes.is_symbolic(x.start)


def ramp(node: Node, depth: int = 0) -> Ramp | None:
    op, found = node.op, None
    if node.dtype not in _EXACT or depth > _DEEPEST:
        return None
    if isinstance(op, Iota) and not sizes.is_symbolic(op.step):
        found = Ramp(node.shape, op.start, (op.step,)).stretched(node.shape)
    elif isinstance(op, Number):
        found = Ramp((), op.size, ())
    elif isinstance(op, Stored):
        found = _stored(node)
    elif isinstance(op, View):
        found = (source := ramp(node.inputs[0], depth + 1)) and source.viewed(node)
    elif isinstance(op, Formula):
        found = _computed(node, depth)
    return found if found and found.is_below(_EXACT[node.dtype]) else None


def margin(node: Node) -> Ramp | None:
    """For a comparison of ramps, one that is at least zero just where the comparison holds."""
    name, args = operation(node)
    match _arguments(node, args, 0) if name in ("lt", "le") else []:
        case [a, b]:
            return b.plus(a.times(-1, plus=-(name == "lt")))
    return None
