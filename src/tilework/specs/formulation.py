"""Operations that are nothing but formulas, stated so that any back end can run them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from tilework import expr
from tilework.expr import Expr
from tilework.layout import MemoryDesc
from tilework.specs.spec import Spec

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
