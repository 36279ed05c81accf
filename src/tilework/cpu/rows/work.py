"""Formulas over a box of elements, and what follows from its layout."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilework import expr
from tilework.cpu.rows.flights import Across, Along, Flight
from tilework.cpu.rows.passes import nodes
from tilework.expr import Expr, rewrite
from tilework.jit.views import SPACINGS
from tilework.layout import Axis, DataType, merge_axes
from tilework.layout.sizes import is_symbolic, same
from tilework.runtime.steps import Address

_FEW_DENSE, _FEW_APART = 3, 12  # elements: gathering a lane takes a cycle, and a step several


class Place(NamedTuple):
    """Where an operand starts."""

    address: Address
    dtype: DataType
    padding: int = 0  # the zeros that should follow each run of an output's neighbouring elements

    def moved(self, nbytes: int) -> Place:
        return self._replace(address=Address(self.address.name, self.address.offset + nbytes))


class Work(NamedTuple):
    """Formulas over a box. Each axis has a stride in bytes for each place, and operand i is place i."""

    kept: Sequence[Axis]
    reduced: Sequence[Axis]
    places: Sequence[Place]
    results: dict[int, Expr]  # by the place that each is stored in
    arithmetic: DataType

    def tidied(self) -> Work:
        """With the outputs first, no unused place, and the fewest axes, in the order of the main operand."""
        read = [int(node.value) for node in nodes(self.results.values()) if node.op == "operand"]
        used = [*self.results, *read]
        renamed = {expr.operand(old): expr.operand(len(self.results) + new) for new, old in enumerate(read)}
        results = {index: rewrite(formula, renamed) for index, formula in enumerate(self.results.values())}
        kept, reduced = (
            [Axis(size, tuple(strides[place] for place in used)) for size, strides in axes]
            for axes in (self.kept, self.reduced)
        )
        work = Work(kept, reduced, [self.places[place] for place in used], results, self.arithmetic)
        work = work._forwards()
        work = work._replace(kept=work._ordered(kept), reduced=work._long_last(work._ordered(work.reduced)))
        return work._replace(kept=work._lanes_last())

    def _lanes_last(self) -> Sequence[Axis]:
        """The kept axes, ending in the one that lanes across the rows should lie along."""
        sizes = tuple(place.dtype.itemsize for place in self.places)
        is_padded = any(self.places[place].padding for place in self.results)
        if is_padded and all(self.pitch(axis) > sizes[self.main] for axis in (*self.kept, *self.reduced)):
            return *self.kept, Axis(1, sizes)  # a block's only channel, which is stored with its padding
        if len(self.kept) >= 2 and self._is_tiny_block(*self.kept[-2:]):
            return *self.kept[:-2], self.kept[-1], self.kept[-2]
        return self.kept

    def _is_tiny_block(self, outer: Axis, inner: Axis) -> bool:
        """Whether a few short rows lie woven into each other, in a long line of such blocks."""
        if len(self.reduced) != 1 or any(is_symbolic(axis.size) for axis in (outer, inner, *self.reduced)):
            return False
        (row,) = self.reduced
        is_woven = self.pitch(inner) * inner.size == self.pitch(row) < self.pitch(outer)
        return is_woven and inner.size <= _FEW_DENSE and row.size <= _FEW_APART < outer.size

    def _forwards(self) -> Work:
        """Rows are walked from their ends along the axes that no operand holds forwards."""
        places, reduced = list(self.places), list(self.reduced)
        for index, (size, strides) in enumerate(self.reduced):
            if not any(map(is_symbolic, strides)) and max(strides) <= 0 and min(strides) < 0 < size:
                places = [
                    place.moved((size - 1) * stride) for place, stride in zip(places, strides, strict=True)
                ]
                reduced[index] = Axis(size, tuple(-stride for stride in strides))
        return self._replace(places=places, reduced=reduced)

    def _long_last(self, axes: Sequence[Axis]) -> Sequence[Axis]:
        if len(axes) < 2 or not self._is_too_short(axes[-1], axes[-2]):
            return axes
        *others, runs, columns = axes
        is_nearest = all(self.pitch(columns) <= self.pitch(axis) for axis in self.kept)
        return (*others, columns, runs) if is_nearest else axes

    def _is_too_short(self, nearest: Axis, other: Axis) -> bool:
        """Whether lanes had better be gathered along the `other` axis than lie idle along the `nearest`."""
        if is_symbolic(nearest.size) or is_symbolic(other.size) or self.elementwise:
            return False
        is_dense = same(self.pitch(nearest), self.places[self.main].dtype.itemsize)
        return nearest.size <= (_FEW_DENSE if is_dense else _FEW_APART) and other.size >= 4 * nearest.size

    def _ordered(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return merge_axes(sorted(axes, key=self.pitch, reverse=True))

    @property
    def main(self) -> int:
        """The place that decides the order of the loops: the first of the largest, inputs before outputs."""
        axes = [*self.kept, *self.reduced]
        order = sorted(range(len(self.places)), key=self.results.__contains__)
        return max(order, key=lambda place: math.prod(axis.size for axis in axes if axis.strides[place]))

    def pitch(self, axis: Axis) -> float:
        """How far apart the main operand's elements are along an axis."""
        return abs(axis.strides[self.main]) or math.inf

    @property
    def flight(self) -> type[Flight]:
        """The lanes go along whichever axis is nearest to contiguous, unless rows would hardly fill any."""
        kept, reduced = (min(map(self.pitch, axes), default=math.inf) for axes in (self.kept, self.reduced))
        is_packed = any(same(kept, n * self.places[self.main].dtype.itemsize) for n in SPACINGS)
        if is_packed or not (self.kept and self.reduced):
            return Across if is_packed or kept < reduced else Along
        rows, columns = min(self.kept, key=self.pitch), self.reduced[-1]
        if kept >= reduced:
            return Across if len(self.reduced) == 1 and self._is_too_short(columns, rows) else Along
        is_dense = same(kept, self.places[self.main].dtype.itemsize)
        return Along if not is_dense and self._is_too_short(rows, columns) else Across

    @property
    def reduces(self) -> bool:
        return any(node.op in expr.REDUCTIONS for node in nodes(self.results.values()))

    @property
    def in_lanes(self) -> Axis:
        """The axis that the lanes lie along, once the work is tidy."""
        axes = self.kept if self.flight is Across else self.reduced
        return axes[-1] if axes else Axis(1, (0,) * len(self.places))

    @property
    def elementwise(self) -> list[int]:
        """The places of the results that vary along the row."""
        return [p for p in self.results if any(not same(axis.strides[p], 0) for axis in self.reduced)]

    def padded_width(self, lanes: int) -> int:
        """If the elementwise results can be stored with their padding, as one vector: its length."""
        paddings, (size, strides) = {self.places[p].padding for p in self.elementwise}, self.in_lanes
        if len(paddings) != 1 or not (padding := paddings.pop()):
            return 0
        is_dense = all(strides[p] == self.places[p].dtype.itemsize for p in self.elementwise)
        return size + padding if is_dense and size + padding <= lanes else 0

    def steps_per_run(self, lanes: int) -> int:
        _, width = self.flight.extent(1, lanes)
        return -(-self.reduced[-1].size // width) if self.reduced else 1

    def steps_per_row(self, lanes: int) -> int:
        return math.prod(axis.size for axis in self.reduced[:-1]) * self.steps_per_run(lanes)
