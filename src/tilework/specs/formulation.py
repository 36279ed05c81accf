"""Operations that are nothing but formulas, stated so that any back end can run them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from tilework import expr
from tilework.expr import Expr
from tilework.layout import MemoryDesc
from tilework.specs.spec import Spec, agree

Reindex = Callable[[MemoryDesc], MemoryDesc]


class Term(NamedTuple):
    """An argument, or a part of one, indexed as the formulas need it."""

    name: str
    desc: MemoryDesc


class Formulation:
    """Results as formulas of inputs. All of them broadcast to `shape`.

    With `row_axes` the formulas may reduce along those axes, and there may be several results.
    """

    def __init__(self, shape: tuple[int, ...], row_axes: Collection[int] | None = None) -> None:
        self.shape, self.row_axes = shape, row_axes
        self.inputs: list[Term] = []
        self.results: list[tuple[Term, Expr]] = []

    def read(self, name: str, desc: MemoryDesc) -> Expr:
        self.inputs.append(Term(name, desc.broadcast_to(self.shape)))
        return expr.operand(len(self.inputs) - 1)

    def write(self, name: str, desc: MemoryDesc, formula: Expr) -> Formulation:
        self.results.append((Term(name, desc), formula))
        return self


class FormulaSpec(Spec):
    def formulate(self) -> Iterator[Formulation]:
        """The operation, in parts that are independent. A layout that cannot be reindexed raises."""
        raise NotImplementedError

    def finish(self, form: Formulation, value: Expr, reindex: Reindex = lambda desc: desc) -> Formulation:
        """Writes `value` to dst, through the post-ops."""
        epilogue, names = self.epilogue()
        operands = [form.read(name, reindex(self[name].broadcast_to(self["dst"].shape))) for name in names]
        return form.write("dst", reindex(self["dst"]), expr.substitute(epilogue, [value, *operands]))

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if name in self.descs and not (
            self[name].ndim == len(shape) and all(map(agree, self[name].shape, shape))
        ):
            self.fail(f"{name} must have the shape {shape}, got {self[name]}")

    def check_no_post_ops(self) -> None:
        if self.attr.post_ops:
            self.fail(f"there can be no post-ops, got {self.attr}")

    def choice(self, name: str, value: str, known: Collection[str]) -> str:
        if not isinstance(value, str) or value not in known:
            self.fail(f"unknown {name} {value!r}: choose from {', '.join(known)}")
        return value

    def real(self, name: str, value: float, least: float = -math.inf) -> float:
        if not isinstance(value, numbers.Real) or not float(value) >= least:
            self.fail(f"{name} must be a number{f' from {least} up' * (least > -math.inf)}, got {value!r}")
        return float(value)

    def integer(self, name: str, value: int, least: int, most: float = math.inf) -> int:
        if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
            bound = "up" if most == math.inf else f"to {most}"
            self.fail(f"{name} must be an integer from {least} {bound}, got {value!r}")
        return int(value)

    def axis_of(self, name: str, axis: int) -> int:
        """An axis of an argument, which may be counted from the end."""
        ndim = self[name].ndim
        if not ndim:
            self.fail(f"{name} {self[name]} has no axis")
        return self.integer("axis", axis, -ndim, ndim - 1) % ndim
