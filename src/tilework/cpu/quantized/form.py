"""The parameters of a quantised product, and the class of product that one program serves."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilework import jit
from tilework.cpu.contraction import tile_height
from tilework.jit import Dot, Int, View
from tilework.layout import DataType, s8, u8


class Factor(NamedTuple):
    """A or B. The axis of K counts groups in `scales` and `zero_points`."""

    values: View
    scales: View | None  # only if they vary along K: others belong to the epilogue
    zero_points: View | None

    def map(self, change: Callable[[View], View]) -> Factor:
        return Factor(change(self.values), *(view and change(view) for view in self[1:]))


class Matrices(NamedTuple):
    a: Factor
    b: Factor  # the strides of what is in panels lead only to the corners of blocks
    c: View
    operands: tuple[View, ...]

    def map(self, change: Callable[[View], View]) -> Matrices:
        operands = tuple(map(change, self.operands))
        return Matrices(self.a.map(change), self.b.map(change), change(self.c), operands)

    def at(self, row: Int = 0, column: Int = 0) -> Matrices:
        a, b = self.a.map(lambda view: view.at(row, 0)), self.b.map(lambda view: view.at(column))
        return Matrices(a, b, self.c.at(row, column), tuple(view.at(row, column) for view in self.operands))


class Problem(NamedTuple):
    batch: tuple[Int, ...]
    m: Int
    n: Int
    k: Int
    views: Matrices


class Spans(NamedTuple):
    """How many values of k share each parameter: 0 for all of them."""

    a_scales: int = 0
    a_zero_points: int = 0
    b_scales: int = 0
    b_zero_points: int = 0


def entry_at(k: Int, span: int) -> Int:
    return k // span if span else 0


class Form(NamedTuple):
    target: jit.Target
    dot: Dot
    codes: DataType
    nr: int
    is_packed: bool  # or else B is plain, and packed a panel at a time
    quantizes: bool  # whether rows of floats become s8, with a scale for each `spans.a_scales`
    group: int  # values of k whose products are added before any is scaled: 0 for all of them
    spans: Spans
    template: Problem

    @property
    def mr(self) -> int:
        """With groups, an element of a tile takes two registers: the group's sum, and the total.

        Where that would leave too few sums to keep the multipliers busy, totals are left to be spilled.
        """
        keeps_totals = self.group and self.target.registers >= 32
        return tile_height(self.target, self.nr // self.target.lanes * (2 if keeps_totals else 1))

    @property
    def is_integer(self) -> bool:
        return not self.dot.total.is_float

    @property
    def has_unsigned_rows(self) -> bool:
        """Most integer dot steps take one unsigned operand and one signed. As a rule B is the first."""
        return self.template.views.a.values.dtype is u8 and self.codes is s8 and self.dot.a is u8

    @property
    def row_type(self) -> DataType:
        return s8 if self.dot.a is u8 and not self.has_unsigned_rows else self.dot.a

    @property
    def row_shift(self) -> int:
        """What is added to A, and to its zero points, to give it the sign that the dot step wants."""
        return -128 if self.template.views.a.values.dtype is u8 and self.row_type is s8 else 0

    @property
    def code_shift(self) -> int:
        """The same for B."""
        if self.dot.a is s8 and self.codes.bits == 8:
            return -128 if self.codes is u8 else 0
        flips = self.dot.a.bits == 8 and self.codes.kind == "int" and not self.has_unsigned_rows
        return 1 << self.codes.bits - 1 if flips else 0

    @property
    def sums_rows(self) -> bool:
        """Integer sums are corrected for B's zero points afterwards. Floats have them subtracted first."""
        return self.is_integer and bool(self.code_shift or self.template.views.b.zero_points)

    @property
    def sums_columns(self) -> bool:
        return bool(self.row_shift or self.template.views.a.zero_points)

    @property
    def has_one_zero_point(self) -> bool:
        """Whether all of B has the same."""
        zero_points = self.template.views.b.zero_points
        return zero_points is None or (zero_points.is_broadcast and not self.spans.b_zero_points)
