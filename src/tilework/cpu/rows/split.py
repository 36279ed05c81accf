"""Rows in parts, cut by their shape alone.

The parts become rows of their own, whose partial results go to the arena. A second, small step
merges those and leaves each part a copy of what its row needs next. Both are formulas for the same
skeleton, so a sum that is long enough becomes a tree.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

from tilework import expr, jit
from tilework.cpu.rows.cuts import even_length, reach
from tilework.cpu.rows.flights import Along
from tilework.cpu.rows.nests import is_one_flight_wide, step_for
from tilework.cpu.rows.passes import Dependencies
from tilework.cpu.rows.work import Place, Work
from tilework.expr import Expr, rewrite, rows
from tilework.layout import Axis
from tilework.layout.sizes import example, is_symbolic, same
from tilework.runtime.calls import ARENA
from tilework.runtime.steps import Address, Step

_SHORT_RUN = 4  # vectors
_REPEATS = 32  # of an operand: enough to repay a copy


class Planner:
    """Collects steps, and hands out the arena from `arena` on."""

    def __init__(self, target: jit.Target, arena: int) -> None:
        self.target, self.arena = target, arena
        self.steps: list[Step] = []
        self.left_padding = False  # whether a step could not store the padding that a place asks for

    def add(self, work: Work) -> None:
        if any(axis.size == 0 for axis in work.reduced):  # however many axes empty rows have, one will do
            moves = [any(axis.strides[p] for axis in work.reduced) for p in range(len(work.places))]
            strides = (place.dtype.itemsize * flag for place, flag in zip(work.places, moves, strict=True))
            work = work._replace(reduced=[Axis(0, tuple(strides))])
        work = self.widened(work.tidied())
        if (lengths := reach(work, self.target)) is None:
            self.add_step(work)
        else:
            _Parts(self, work, lengths).plan()

    def add_step(self, work: Work) -> None:
        """For tidy work that is not to be split."""
        self.steps.append(step_for(work, self.target))
        if any(work.places[place].padding for place in work.results):
            self.left_padding |= not work.padded_width(self.target.lanes)

    def widened(self, work: Work) -> Work:
        """Joins a short innermost axis to the next, if only small operands part them: a group's mean does.

        Those are first copied out along both axes. The work must be tidy, and stays so.
        """
        if len(work.kept) < 2 or (work.reduced and work.flight is Along):
            return work
        *others, outer, inner = axes = [*work.reduced, *work.kept]
        is_short = not is_symbolic(inner.size) and inner.size < _SHORT_RUN * self.target.lanes
        if not (is_short and all(example(axis.size) for axis in axes)):
            return work
        parting = [
            p for p, stride in enumerate(inner.strides) if not same(outer.strides[p], stride * inner.size)
        ]
        repeats = [math.prod(example(a.size) for a in others if same(a.strides[p], 0)) for p in parting]
        if any(place in work.results for place in parting) or min(repeats, default=0) < _REPEATS:
            return work
        places, strides = [*work.places], [[*axis.strides] for axis in axes]
        for place in parting:
            nbytes, copy = work.arithmetic.itemsize, []
            for index, axis in reversed([*enumerate(axes)]):
                if index >= len(others) or not same(axis.strides[place], 0):
                    copy.append(Axis(axis.size, (axis.strides[place], nbytes)))
                    strides[index][place], nbytes = nbytes, nbytes * axis.size
            places[place] = Place(self.allocate(nbytes), work.arithmetic)
            ends = [work.places[place], places[place]]
            self.add(Work(copy[1:], copy[:1], ends, {1: expr.operand(0)}, work.arithmetic))
        axes = [Axis(axis.size, tuple(each)) for axis, each in zip(axes, strides, strict=True)]
        count = len(work.reduced)
        return work._replace(kept=axes[count:], reduced=axes[:count], places=places).tidied()

    def allocate(self, nbytes: int) -> Address:
        start, self.arena = self.arena, self.arena + nbytes + -nbytes % jit.CACHE_LINE
        return Address(ARENA, start)


def _merged(node: Expr, partial: Callable[[Expr], Expr], is_even: bool) -> Expr:
    """A reduction over the row, as a formula over its parts. `partial` gives a formula's value in each."""
    if node.op not in expr.MOMENTS:
        return expr.apply(node.op, partial(node))
    (x,) = node.args

    def average(term: Expr) -> Expr:
        if is_even:
            return rows.mean(term)
        count = partial(rows.LENGTH)
        return rows.total(term * count) / rows.total(count)

    def distance(origin: Expr) -> Expr:
        return partial(rows.centre(x)) - origin + partial(rows.excess(x))

    rough = average(partial(rows.centre(x)))
    centre = rough + average(distance(rough))
    excess = average(distance(centre))
    if node.op == "row_variance":
        return abs(average(partial(node) + distance(centre) * distance(centre)) - excess * excess)
    return centre if node.op == "row_centre" else excess


class _Parts:
    """One piece of work, with its rows cut up. Arrays with a value for each part join its places."""

    def __init__(self, planner: Planner, work: Work, reach: dict[int, int]) -> None:
        self.planner, self.work, self.places = planner, work, list(work.places)
        self.cut, *self.whole = (work.reduced[index] for index in reach)
        self.length = even_length(self.cut.size, reach[min(reach)])
        chunks = Axis(-(-self.cut.size // self.length), tuple(s * self.length for s in self.cut.strides))
        others = [axis for index, axis in enumerate(work.reduced) if index not in reach]
        self.grid = [*work.kept, *others, chunks]  # the axes that tell one part from another

        self.array_strides: list[list[int]] = []  # along the grid

        self.varying = [p for p in range(len(work.places)) if any(axis.strides[p] for axis in work.reduced)]
        self.graph = Dependencies(work.results.values(), list(map(expr.operand, self.varying)))
        in_part = [p for p in self.varying if any(axis.strides[p] for axis in (self.cut, *self.whole))]
        self.part_graph = Dependencies(work.results.values(), list(map(expr.operand, in_part)))
        self.merged: dict[Expr, Expr] = {}  # each reduction, in terms of partial results
        self.partials: dict[Expr, Expr] = {}  # the operand that holds each of those
        self.pending: dict[int, Expr] = {}  # those that no step works out yet, by place

    def plan(self) -> None:
        """For each level of reductions a step over the parts, and between those the merges."""
        work, graph = self.work, self.graph
        if rows.LENGTH in graph.per_row:
            self.merged[rows.LENGTH] = rows.total(self._partial(rows.LENGTH))
        for level in graph.levels:
            copies = self._merge([node.args[0] for node in level], {})
            for node in level:
                in_part = Expr(node.op, (rewrite(node.args[0], copies),))
                self.merged[node] = _merged(in_part, self._partial, same(self.cut.size % self.length, 0))
        elementwise = {place: formula for place, formula in work.results.items() if place in self.varying}
        per_row = {place: formula for place, formula in work.results.items() if place not in self.varying}
        if graph.can_store_at_once(elementwise.values()):
            self.pending, elementwise = self.pending | elementwise, {}
        copies = self._merge(elementwise.values(), per_row)
        if elementwise:
            self._for_elements({place: rewrite(formula, copies) for place, formula in elementwise.items()})

    def _partial(self, formula: Expr) -> Expr:
        """The formula's value in each part. It is worked out just before the next merge."""
        if formula not in self.partials:
            self.partials[formula] = self._new_array(self.pending, formula, len(self.grid))
        return self.partials[formula]

    def _merge(self, formulas: Iterable[Expr], results: dict[int, Expr]) -> dict[Expr, Expr]:
        """Stores per-row `results`, and gives each part what stays the same in it of `formulas`."""
        needed = [node for node in self.part_graph.row_values(formulas) if node.op != "operand"]
        # Parts along the cut share a copy. Along other axes it is repeated, as the lanes may lie there.
        copies = {node: self._new_array(results, node, len(self.grid) - 1) for node in needed}
        if results:
            for box in self._boxes(self.pending) if self.pending else ():
                self.planner.add_step(self.planner.widened(box.tidied()))
            self.pending = {}
            kept, grid = len(self.work.kept), self._grid()
            merged = {place: rewrite(formula, self.merged) for place, formula in results.items()}
            self.planner.add(Work(grid[:kept], grid[kept:], self.places, merged, self.work.arithmetic))
        return copies

    def _new_array(self, results: dict[int, Expr], formula: Expr, axes: int) -> Expr:
        """Adds to `results` an array for the formula's values along so many axes of the grid: an operand."""
        strides, nbytes = [0] * len(self.grid), self.work.arithmetic.itemsize
        for index in sorted(range(axes), key=lambda index: self.work.pitch(self.grid[index])):
            strides[index], nbytes = nbytes, nbytes * self.grid[index].size
        results[len(self.places)] = formula
        self.places.append(Place(self.planner.allocate(nbytes), self.work.arithmetic))
        self.array_strides.append(strides)
        return expr.operand(len(self.places) - 1)

    def _grid(self) -> list[Axis]:
        return [
            Axis(size, (*strides, *(array[index] for array in self.array_strides)))
            for index, (size, strides) in enumerate(self.grid)
        ]

    def _boxes(self, results: dict[int, Expr]) -> Iterator[Work]:
        """The parts of full length, then the shorter last ones."""
        *grid, chunks = self._grid()
        unmoved = (0,) * len(self.array_strides)
        cut, *whole = (Axis(size, strides + unmoved) for size, strides in (self.cut, *self.whole))
        full, rest = divmod(cut.size, self.length)
        for first, count, length in [(0, full, self.length), (full, 1, rest)][: 1 + bool(rest)]:
            places = [
                place.moved(first * step) for place, step in zip(self.places, chunks.strides, strict=True)
            ]
            kept, reduced = [*grid, chunks._replace(size=count)], [cut._replace(size=length), *whole]
            yield Work(kept, reduced, places, results, self.work.arithmetic)

    def _for_elements(self, results: dict[int, Expr]) -> None:
        """Nothing is left to reduce, so a contiguous axis wider than a flight may as well be the row."""
        for box in self._boxes(results):
            if is_one_flight_wide(tidy := box.tidied(), self.planner.target.lanes):
                self.planner.add_step(tidy)
                continue
            flat = box._replace(kept=[*box.kept, *box.reduced], reduced=[]).tidied()
            flat = self.planner.widened(flat)
            lines = flat._replace(kept=flat.kept[:-1], reduced=flat.kept[-1:])
            self.planner.add_step(lines)
