"""Scalar formulas as a hashable graph that names no target.

Every value is a truth value or a number, and all the numbers of a formula have one type: f32, unless
whoever evaluates it chooses another. Nodes are interned, so two equal formulas are one object: they
hash in constant time and share their common parts.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from tilework import forking
from tilework.layout import DataType

T = TypeVar("T")

MOMENTS = ("row_centre", "row_excess", "row_variance")
REDUCTIONS = frozenset({"row_sum", "row_product", "row_max", "row_fmax", "row_min", *MOMENTS})

_nodes: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_interning = forking.renewed(threading.RLock())


class Expr:
    """One node: `op` applied to `args`. A leaf holds an operand's index or a constant in `value`."""

    __slots__ = ("__weakref__", "args", "op", "value")
    op: str
    args: tuple[Expr, ...]
    value: float

    def __new__(cls, op: str, args: tuple[Expr, ...] = (), value: float = 0) -> Expr:
        key = (op, args, repr(value))  # repr tells -0.0 from 0.0, and finds NaN equal to itself
        with _interning:
            node = _nodes.get(key)
            if node is None:
                node = _nodes[key] = super().__new__(cls)
                node.op, node.args, node.value = op, args, value
        return node

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.args, self.value)

    def __repr__(self) -> str:
        """The whole graph, a node at a time: the same text in every process."""
        numbers = {node: number for number, node in enumerate(walk(self))}
        return "; ".join(
            f"{node.op}({', '.join(f'#{numbers[arg]}' for arg in node.args) or node.value})"
            for node in numbers
        )

    def __bool__(self) -> bool:
        raise TypeError("a formula has no truth value while it is traced: use where()")

    def __add__(self, other: ExprLike) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: ExprLike) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: ExprLike) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: ExprLike) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __abs__(self) -> Expr:
        return apply("abs", self)

    def __lt__(self, other: ExprLike) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: ExprLike) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: ExprLike) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: ExprLike) -> Expr:
        return apply("le", other, self)


ExprLike = Expr | float


def operand(index: int) -> Expr:
    """The element of the `index`th input that lies at the position being computed."""
    return Expr("operand", value=index)


def constant(value: float) -> Expr:
    """The nearest f32, except that a whole number of up to 64 bits keeps all its digits."""
    with np.errstate(over="ignore"):
        rounded = float(np.float32(value))
    return exact(value if abs(rounded) <= 2**64 and value % 1 == 0 else rounded)


def exact(value: float) -> Expr:
    """A constant that is not rounded, for arithmetic in f64."""
    is_long = isinstance(value, int | np.integer) and float(value) != int(value)
    return Expr("constant", value=int(value) if is_long else float(value))


def apply(op: str, *args: ExprLike) -> Expr:
    """A node for one of the operations that the back ends define."""
    return Expr(op, tuple(arg if isinstance(arg, Expr) else constant(arg) for arg in args))


def where(condition: Expr, chosen: ExprLike, otherwise: ExprLike) -> Expr:
    return apply("where", condition, chosen, otherwise)


def cast(x: Expr, dtype: DataType) -> Expr:
    """The value that `x` has after a C cast to `dtype`. Floats truncate and saturate, and integers wrap."""
    return apply(f"as_{dtype}", x)


def walk(root: Expr, stop: Callable[[Expr], bool] = lambda node: False) -> list[Expr]:
    """Each node once, after its arguments. The arguments of a `stop` node are left out."""
    order: dict[Expr, None] = {}
    pending = [root]
    while pending:
        node = pending[-1]
        unseen = [] if stop(node) else [arg for arg in reversed(node.args) if arg not in order]
        if unseen:
            pending += unseen
        else:
            order[pending.pop()] = None
    return list(order)


def fold(root: Expr, visit: Callable[[Expr, list[T]], T], known: dict[Expr, T]) -> T:
    """Interprets a formula bottom-up, starting from the nodes whose results are `known`."""
    results = dict(known)
    for node in walk(root, stop=known.__contains__):
        if node not in results:
            results[node] = visit(node, [results[arg] for arg in node.args])
    return results[root]


def rewrite(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return fold(root, lambda node, args: Expr(node.op, tuple(args), node.value), dict(replacements))


def substitute(root: Expr, operands: Sequence[Expr]) -> Expr:
    """The formula with each operand replaced by the formula at its index."""
    return rewrite(root, {operand(index): formula for index, formula in enumerate(operands)})
