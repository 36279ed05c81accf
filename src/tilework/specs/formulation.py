"""Operations that are nothing but formulas, stated so that any back end can run them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, Self

from tilework import expr
from tilework.expr import Expr
from tilework.layout import DataType, MemoryDesc, f32, f64, s32, s64, u64
from tilework.specs.spec import Spec

Reindex = Callable[[MemoryDesc], MemoryDesc]

_WIDENING = ("row_sum", "row_product", "as_u32", "as_s64", "as_u64")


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
        self.cancels = False  # whether results may be so far below their terms that f64 is worth its time
        self.inputs: list[Term] = []
        self.results: list[tuple[Term, Expr]] = []

    def read(self, name: str, desc: MemoryDesc) -> Expr:
        self.inputs.append(Term(name, desc.broadcast_to(self.shape)))
        return expr.operand(len(self.inputs) - 1)

    def write(self, name: str, desc: MemoryDesc, formula: Expr) -> Formulation:
        self.results.append((Term(name, desc), formula))
        return self

    @property
    def terms(self) -> list[Term]:
        return [*self.inputs, *(term for term, _ in self.results)]

    @property
    def nodes(self) -> list[Expr]:
        return [node for _, formula in self.results for node in expr.walk(formula)]

    def arithmetic(self, is_integer: bool) -> DataType:
        """The narrowest type to compute in that loses nothing of any tensor's, nor of a constant."""
        dtypes = [term.desc.dtype for term in self.terms]
        if not is_integer:
            return f64 if f64 in dtypes else f32
        if u64 in dtypes and not any(term.desc.dtype.kind == "int" for term in self.inputs):
            return u64
        is_narrow = all(not dtype.is_float and s32.holds(dtype) for dtype in dtypes) and not any(
            node.op in _WIDENING or (node.op == "constant" and 2**31 <= abs(node.value) < math.inf)
            for node in self.nodes
        )
        return s32 if is_narrow else s64


class FormulaSpec(Spec):
    is_integer = False  # whether the arithmetic is exact, and stores wrap; else they round and saturate

    def in_integers(self) -> Self:
        return self.with_parameters(is_integer=True)

    def validate(self) -> None:
        for name, how in self.attr.quantization:
            if how.mask:
                self.fail(f"{name} takes one scale for all its elements, got the mask {how.mask}")
        super().validate()

    def scaled(self, form: Formulation, name: str, value: Expr) -> Expr:
        """An input's element times its scale, if it has one."""
        scales = self.descs.get(f"{name}_scales")
        return value if scales is None else value * form.read(f"{name}_scales", scales)

    def formulate(self) -> Iterator[Formulation]:
        """The operation, in parts that are independent. A layout that cannot be reindexed raises."""
        raise NotImplementedError

    def finish(self, form: Formulation, value: Expr, reindex: Reindex = lambda desc: desc) -> Formulation:
        """Writes `value` to dst, through the post-ops."""
        epilogue, names = self.epilogue(["src_scales"] * (self.scales_result and "src_scales" in self.descs))
        operands = [form.read(name, reindex(self[name].broadcast_to(self["dst"].shape))) for name in names]
        return form.write("dst", reindex(self["dst"]), expr.substitute(epilogue, [value, *operands]))
