"""What a sweep computes, as data: stages, whose formulas read and write named arrays."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from tilework import expr
from tilework.expr import Expr, ExprLike

MOST_GATES = 4

# Two arrays belong to the sweep itself: a stage's totals, and the sums that the input's stage leaves.
TOTALS, SUMS = "totals", "sums"


class Place(NamedTuple):
    array: str
    gate: int = 0


class Product(NamedTuple):
    """`rows` of an array times some gates of `weights`."""

    rows: str
    weights: str
    depth: str  # a field of `Channels`
    first: int = 0
    gates: int = 1
    sums_gates: bool = False  # whether the gates lie along the sum, as in a backward pass, or side by side
    is_late: bool = False  # whether the rows are those of the turn before. In the first turn it gives zeros.

    @property
    def column_gates(self) -> int:
        return 1 if self.sums_gates else self.gates

    @property
    def terms(self) -> int:
        return self.gates if self.sums_gates else 1


class Stage(NamedTuple):
    width: str  # a field of `Channels`
    product: Product | None
    writes: tuple[tuple[Place, Expr], ...]


class Script(NamedTuple):
    """`places` has what each operand of the formulas stands for."""

    places: tuple[Place, ...]
    opening: tuple[Stage, ...]
    ahead: tuple[Stage, ...]  # at most one: it depends on no state, so it runs for many turns at once
    turn: tuple[Stage, ...]
    closing: tuple[Stage, ...]

    @property
    def stages(self) -> tuple[Stage, ...]:
        return *self.opening, *self.ahead, *self.turn, *self.closing


class Writer:
    """Writes a script for the arrays that are present. The others read as zero, and are not stored."""

    def __init__(self, present: Collection[str]) -> None:
        self._present, self._places = {*present, TOTALS, SUMS}, list[Place]()

    def has(self, array: str) -> bool:
        return array in self._present

    def read(self, array: str, gate: int = 0) -> Expr:
        if not self.has(array):
            return ZERO
        if Place(array, gate) not in self._places:
            self._places.append(Place(array, gate))
        return expr.operand(self._places.index(Place(array, gate)))

    def if_live(self, value: Expr, otherwise: ExprLike) -> Expr:
        """As an operand, `lengths` says whether the row's sequence reaches this turn."""
        return expr.where(self.read("lengths"), value, otherwise) if self.has("lengths") else value

    def stage(
        self, width: str, product: Product | None, **writes: Expr | Mapping[int, Expr]
    ) -> tuple[Stage, ...]:
        """The stage, unless it would store nothing. A mapping has a formula for some gates of an array."""
        stores = tuple(
            (Place(array, gate), formula)
            for array, formulas in writes.items()
            if self.has(array)
            for gate, formula in ({0: formulas} if isinstance(formulas, Expr) else formulas).items()
        )
        return (Stage(width, product, stores),) if stores else ()

    def script(self, *parts: Iterable[Stage]) -> Script:
        opening, ahead, turn, closing = map(tuple, parts)
        return Script(tuple(self._places), opening, ahead, turn, closing)


ZERO = expr.constant(0)


def plus(*terms: Expr) -> Expr:
    """A sum that spends nothing on absent arrays."""
    first, *others = [term for term in terms if term is not ZERO] or [ZERO]
    return sum(others, first)


def times(a: Expr, b: Expr) -> Expr:
    return ZERO if a is ZERO or b is ZERO else a * b
