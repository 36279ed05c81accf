"""Rows that are too long, too few or too scattered for one kernel, cut into parts by their shape alone.

The parts become rows of their own, whose partial results go to the arena. A second, small step
merges those and leaves each part a copy of what its row needs next. Both are formulas for the same
skeleton, so a sum that is long enough becomes a tree.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from tilework import expr, jit
from tilework.cpu.rows.flights import Along
from tilework.cpu.rows.nests import Place, Work, step_for
from tilework.cpu.rows.passes import Dependencies, rewrite
from tilework.expr import Expr, rows
from tilework.layout import Axis, f32
from tilework.runtime.calls import ARENA
from tilework.runtime.steps import Address, Step

_LONGEST_ROW = 1 << 14  # vectors in flight: a megabyte, beyond which later passes miss the second-level cache
_FEW_FLIGHTS = 16  # fewer cannot keep many threads evenly busy
_WORTH_SHARING = 1 << 12  # vectors in flight, in one of those few: more than pays for the extra steps
_PART = 1 << 8  # vectors in flight: 16 KB, which stay in the first-level cache for a variance's second pass
_SHORT_RUN = 4  # vectors


class Planner:
    """Collects steps, and hands out the arena from `arena` on."""

    def __init__(self, target: jit.Target, arena: int) -> None:
        self.target, self.arena = target, arena
        self.steps: list[Step] = []

    def add(self, work: Work) -> None:
        work = work.tidied()
        if (inner := self._part(work)) is None:
            self.steps.append(step_for(work, self.target))
        else:
            _Parts(self, work, inner).plan()

    def allocate(self, nbytes: int) -> Address:
        start, self.arena = self.arena, self.arena + nbytes + -nbytes % jit.CACHE_LINE
        return Address(ARENA, start)

    def _part(self, work: Work) -> dict[int, int] | None:
        """How far a part reaches along some of the reduced axes, if rows should be split."""
        lanes, reduced = self.target.lanes, work.reduced
        if not reduced or 0 in (axis.size for axis in reduced):
            return None
        height, width = work.flight.extent(1 if work.flight is Along else 4, lanes)
        if self._is_interleaved(work):
            return {len(reduced) - 2: _PART // 4}
        flights = -(-math.prod(axis.size for axis in work.kept) // height)
        slots = -(-min(height, work.kept[-1].size if work.kept else 1) // lanes)
        vectors = work.steps_per_row(lanes) * slots
        if len(reduced) <= 2 and vectors <= (_WORTH_SHARING if flights < _FEW_FLIGHTS else _LONGEST_ROW):
            return None
        last, columns = len(reduced) - 1, _PART // slots * width
        if last == 0 or 2 * reduced[last].size > columns:
            return {last: columns}
        return {last - 1: columns // reduced[last].size, last: reduced[last].size}

    def _is_interleaved(self, work: Work) -> bool:
        """Whether rows take turns in short runs, as the groups of a channels-last image do.

        Each column of such a run is better off as a row of its own, with the lanes across them all.
        """
        if work.flight is not Along or len(work.reduced) < 2 or not work.kept:
            return False
        *_, runs, columns = work.reduced
        adjacent = work.pitch(work.kept[-1]) == work.pitch(columns) * columns.size
        return adjacent and columns.size < _SHORT_RUN * self.target.lanes and runs.size >= _PART // 16


def _merged(node: Expr, partial: Callable[[Expr], Expr]) -> Expr:
    """A reduction over the row, as a formula over its parts. `partial` gives a formula's value in each."""
    if node.op != "row_variance":
        return expr.apply(node.op, partial(node))
    count, total = partial(rows.LENGTH), partial(rows.total(node.args[0]))
    distance = total / count - rows.total(total) / rows.total(count)
    return rows.total((partial(node) + distance * distance) * count) / rows.total(count)


class _Parts:
    """One piece of work, with its rows cut up. Arrays with a value for each part join its places."""

    def __init__(self, planner: Planner, work: Work, reach: dict[int, int]) -> None:
        self.planner, self.work, self.places = planner, work, list(work.places)
        cut, *whole = (work.reduced[index] for index in reach)
        length = min(next(iter(reach.values())), cut.size)
        self.cut, self.length, self.whole = cut, length, whole
        chunks = Axis(-(-cut.size // length), tuple(stride * length for stride in cut.strides))
        others = [axis for index, axis in enumerate(work.reduced) if index not in reach]
        self.grid = [*work.kept, *others, chunks]  # the axes that tell one part from another

        self.grid_strides, self.nbytes = [0] * len(self.grid), f32.itemsize
        for index in sorted(range(len(self.grid)), key=lambda index: work.pitch(self.grid[index])):
            self.grid_strides[index], self.nbytes = self.nbytes, self.nbytes * self.grid[index].size

    def plan(self) -> None:
        work, places = self.work, range(len(self.work.places))
        varying = [place for place in places if any(axis.strides[place] for axis in work.reduced)]
        graph = Dependencies(work.results.values(), list(map(expr.operand, varying)))
        pending: dict[int, Expr] = {}
        partials: dict[Expr, Expr] = {}

        def partial(formula: Expr) -> Expr:
            if formula not in partials:
                partials[formula] = self._new_array(pending, formula)
            return partials[formula]

        def share(formulas: Sequence[Expr], results: dict[int, Expr]) -> dict[Expr, Expr]:
            """Merges the parts for `results`, and for the row values that `formulas` need."""
            needed = [node for node in graph.row_values(formulas) if node.op != "operand"]
            copies = {node: self._new_array(results, node) for node in needed}
            results = {place: rewrite(formula, merged) for place, formula in results.items()}
            if pending:
                self._for_parts(pending)
                pending.clear()
            if results:
                kept, grid = len(work.kept), self._axes(self.grid, self.grid_strides)
                self.planner.add(Work(grid[:kept], grid[kept:], self.places, results))
            return copies

        merged = {rows.LENGTH: rows.total(partial(rows.LENGTH))} if rows.LENGTH in graph.per_row else {}
        for level in graph.levels:
            terms = [node.args[0] for node in level]
            copies = share(terms, {}) if any(n.op != "operand" for n in graph.row_values(terms)) else {}
            for node in level:
                local = Expr(node.op, (rewrite(node.args[0], copies),))
                merged[node] = _merged(local, partial)
        elementwise = {place: formula for place, formula in work.results.items() if place in varying}
        copies = share(
            list(elementwise.values()), {p: f for p, f in work.results.items() if p not in varying}
        )
        if elementwise:
            self._for_elements({place: rewrite(formula, copies) for place, formula in elementwise.items()})

    def _new_array(self, results: dict[int, Expr], formula: Expr) -> Expr:
        """Adds to `results` an array for the formula's value in each part, and gives it as an operand."""
        results[len(self.places)] = formula
        self.places.append(Place(self.planner.allocate(self.nbytes), f32))
        return expr.operand(len(self.places) - 1)

    def _axes(self, axes: Sequence[Axis], array_strides: Sequence[int]) -> list[Axis]:
        arrays = len(self.places) - len(self.work.places)
        pairs = zip(axes, array_strides, strict=True)
        return [Axis(axis.size, axis.strides + (stride,) * arrays) for axis, stride in pairs]

    def _boxes(self, results: dict[int, Expr]) -> Iterator[Work]:
        """The parts of full length, then the shorter last ones."""
        *grid, chunks = self._axes(self.grid, self.grid_strides)
        cut, *whole = self._axes([self.cut, *self.whole], [0] * (1 + len(self.whole)))
        full, rest = divmod(cut.size, self.length)
        for first, count, length in [(0, full, self.length), (full, 1, rest)][: 1 + bool(rest)]:
            places = [
                Place(Address(address.name, address.offset + first * stride), dtype)
                for (address, dtype), stride in zip(self.places, chunks.strides, strict=True)
            ]
            yield Work(
                [*grid, chunks._replace(size=count)], [cut._replace(size=length), *whole], places, results
            )

    def _for_parts(self, results: dict[int, Expr]) -> None:
        self.planner.steps += [step_for(box.tidied(), self.planner.target) for box in self._boxes(results)]

    def _for_elements(self, results: dict[int, Expr]) -> None:
        """Nothing is left to reduce, so the contiguous axis may as well be the row."""
        for box in self._boxes(results):
            flat = box._replace(kept=[*box.kept, *box.reduced], reduced=[]).tidied()
            lines = flat._replace(kept=flat.kept[:-1], reduced=flat.kept[-1:])
            self.planner.steps.append(step_for(lines, self.planner.target))
