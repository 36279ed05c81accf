"""Follows sizes through small tensors, so that Shape, Gather, Concat and arithmetic leave no steps behind."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilework import expr
from tilework.expr import Expr
from tilework.graph import build, constants, reference
from tilework.graph.nodes import Node, Values, ancestry
from tilework.graph.ops.assembly import Concat
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.indexing import Gather
from tilework.graph.ops.leaves import Literal, Number
from tilework.graph.ops.views import View
from tilework.layout import DataType, boolean, f32, f64, s32, s64, sizes


def _truncated_quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


_WHOLE: dict[str, Callable[..., Any]] = {  # these keep floats whole, too
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "eq", "ne")},
    **dict.fromkeys(("round", "trunc", "floor", "ceil"), lambda x: x),
    "min": min,
    "max": max,
    "and": lambda a, b: bool(a and b),
    "or": lambda a, b: bool(a or b),
    "not": operator.not_,
    "where": lambda condition, a, b: a if condition else b,
}
_INTEGER = _WHOLE | {
    "div": _truncated_quotient,
    "mod": operator.mod,
    "fmod": lambda a, b: a - _truncated_quotient(a, b) * b,
}
_REDUCTIONS = {"row_sum": np.add, "row_product": np.multiply}
_TYPES = (s64, s32, boolean, f32, f64)


def objects(items: Sequence[Any], shape: Sequence[int]) -> Values:
    """NumPy would ask a size for its value if it were given a list."""
    return np.fromiter(items, object, len(items)).reshape(shape)


def tensor(items: Sequence[int], shape: Sequence[int], dtype: DataType = s64) -> Node:
    """Of whole numbers, which may be symbolic."""
    if not any(map(sizes.is_symbolic, items)):
        return build.constant(np.array(items, dtype.numpy).reshape(shape))
    parts = [build.reshape(build.scalar(item, dtype), [1]) for item in items]
    return build.reshape(build.concat(parts, 0), shape)


def _is_small(node: Node) -> bool:
    return not sizes.mentions_symbols(node.shape) and node.size <= constants.SMALL


class Folder:
    def __init__(self) -> None:
        self._elements: dict[Node, Values | None] = {}

    def folded(self, node: Node) -> Node:
        """The simplest node with the same value."""
        if node.is_constant:
            is_computed = not isinstance(node.op, Literal) and constants.is_small(node)
            return build.constant(constants.value(node)) if is_computed else node
        if (found := self.elements(node)) is None:
            return node
        simple = tensor([*found.flat], found.shape, node.dtype)
        self._elements[simple] = found
        return simple

    def elements(self, node: Node) -> Values | None:
        """As ints and symbolic sizes, if they are that."""
        if node not in self._elements:
            self._elements[node] = self._evaluate(node) if _is_small(node) and node.dtype in _TYPES else None
        return self._elements[node]

    def _evaluate(self, node: Node) -> Values | None:
        op = node.op
        if isinstance(op, Number):
            return objects([op.size], ())
        if node.is_constant:
            items = constants.value(node).ravel().tolist()
            is_whole = all(math.isfinite(item) and item % 1 == 0 and repr(item) != "-0.0" for item in items)
            return objects([*map(int, items)], node.shape) if is_whole else None
        if not isinstance(op, View | Concat | Gather | Formula):
            return None
        arrays = []
        for x in node.inputs:
            if (found := self.elements(x)) is None:
                return None
            arrays.append(found)
        if isinstance(op, Formula):
            return _formula(op, arrays, node)
        if isinstance(op, Gather):
            table, *indices = arrays
            places = np.arange(table.size).reshape(table.shape)
            chosen = op.evaluate(node, places, *(index.astype(np.int64) for index in indices))[0]
            return objects([table.flat[place] for place in chosen.flat], node.shape)
        return sizes.pinned(op).evaluate(node, *arrays)[0]

    def pinned(self, node: Node) -> Values | None:
        """The value of a node that depends only on sizes, which are fixed at their present values."""
        if node.is_constant:
            return constants.value(node)
        nodes = ancestry([node])
        if not all(x.op.is_pure and _is_small(x) for x in nodes):
            return None
        values: dict[Node, Values] = {}
        for x in nodes:  # one at a time, so that each rounds to its type as it would in a kernel
            if len(x.types) == 1:
                values[x] = np.asarray(reference.evaluate([x], values)[0]).astype(x.dtype.numpy)
        return np.asarray(reference.evaluate([node], values)[0]).astype(node.dtype.numpy)


def _formula(op: Formula, arrays: Sequence[Values], node: Node) -> Values | None:
    functions = _INTEGER if op.is_integer else _WHOLE

    def is_known(part: Expr) -> bool:
        return part.op in functions or part.op in _REDUCTIONS if part.args else part.value % 1 == 0

    def visit(part: Expr, args: list[Values]) -> Values:
        if not args:
            return objects([int(part.value)], ())
        if part.op in _REDUCTIONS:
            return np.asarray(_REDUCTIONS[part.op].reduce(args[0], op.axes, keepdims=True))
        spread = np.broadcast_arrays(*args)
        return objects([*map(functions[part.op], *(array.flat for array in spread))], spread[0].shape)

    if not all(map(is_known, expr.walk(op.formula))) or (not node.ndim and op.axes is not None):
        return None
    known = {expr.operand(index): array for index, array in enumerate(arrays)}
    return np.broadcast_to(expr.fold(op.formula, visit, known), node.shape)
