"""The code for one flight of rows: a sweep for each pass, and between them the work done once a row."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilework import expr, jit
from tilework.cpu.rows.accumulators import Accumulators, Known, accumulate
from tilework.cpu.rows.flights import Flight, Spot, Vector
from tilework.cpu.rows.method import Method, is_per_row
from tilework.cpu.rows.passes import Pass
from tilework.expr import Expr, rows
from tilework.jit import Int, Pointer, Value, Var, View
from tilework.layout import bf16, s32

_STEPS_PER_SUBTOTAL = 32  # so that a chain of a thousand steps is summed in two rounds of this many

Steady = dict[Expr, list[Value]]  # for each slot, what stays the same from step to step


class Row(NamedTuple):
    """The shape of a row, and how it is walked."""

    runs: Int
    columns: Int
    chains: int  # independent accumulators for each slot, which take the steps in turn
    is_short: bool  # too short to need subtotals
    prefetches: bool  # whether the next flight is fetched during this one
    streams: bool = False  # whether results pass the caches by


def _store(vectors: Sequence[Vector], values: Sequence[Value], streams: bool = False) -> None:
    """Last slot first: one that only repeats a row has no row values, and must not have the last word."""
    dtype, lanes = vectors[0].view.dtype, values[0].lanes
    if dtype is bf16 and lanes > 1:  # several registers are rounded as cheaply as one
        values = jit.pieces(jit.convert(jit.join(values), dtype), lanes)
    for (view, count), value in reversed(list(zip(vectors, values, strict=True))):
        if streams and view.is_contiguous and lanes > 1:
            view.stream(jit.convert_wrapping(value, dtype), count)
        else:
            view.store(jit.convert_wrapping(value, dtype), count)


class Sweeps:
    """Traces a method over one flight."""

    def __init__(
        self, method: Method, flight: Flight, row: Row, views: Sequence[View], scratch: Pointer
    ) -> None:
        self.method, self.flight, self.row = method, flight, row
        self.evaluate = functools.partial(jit.evaluate, arithmetic=method.arithmetic)
        self.outputs = list(zip(views, method.formulas, strict=False))
        self.inputs = {expr.operand(index): view for index, view in enumerate(views[len(self.outputs) :])}
        self.kept = {node: views[index] for node, index in method.kept_in_outputs.items()}
        arrays = flight.arrays(scratch, method.arithmetic, row.runs, row.columns)
        self.kept |= zip(method.kept_in_scratch, arrays, strict=False)
        length = jit.as_value(row.runs * row.columns).cast(method.arithmetic)
        self.row_values: list[Known] = [{rows.LENGTH: length} for _ in flight.row_lanes]

    def trace(self) -> None:
        for node, view in self.inputs.items():
            if is_per_row(view):
                vectors = zip(self.flight.row_vectors(view), self.flight.row_lanes, strict=True)
                self._learn(node, [place.load(lanes, count) for (place, count), lanes in vectors])
        for each in self.method.passes:
            if each.conditions:
                self._reduce_if_needed(each)
            elif each.reductions:
                self._reduce(each)
            else:
                self._write(each)
        for view, formula in self.outputs:
            if is_per_row(view):
                _store(self.flight.row_vectors(view), self._per_row(formula))

    def _learn(self, node: Expr, vectors: Sequence[Value]) -> None:
        for known, vector in zip(self.row_values, vectors, strict=True):
            known[node] = vector

    def _per_row(self, formula: Expr) -> list[Value]:
        pairs = zip(self.row_values, self.flight.row_lanes, strict=True)
        return [self.evaluate(formula, known, lanes) for known, lanes in pairs]

    def _reduce(self, each: Pass) -> None:
        fresh = functools.partial(Accumulators, each.reductions, self.flight, self.method.arithmetic)
        row, totals = self.row, fresh()

        def subtotal(run: Int, steady: Steady, start: Int, stop: Int) -> Accumulators:
            chains = [fresh() for _ in range(row.chains)]
            for spots in self._steps(run, start, stop):
                steps = []
                for chain, spot in zip(chains, spots, strict=False):
                    steps.append(self._elements(each, steady, spot))
                    chain.add_elements(steps[-1], spot.width)
                if each.stores:
                    self._store_results(spots, steps)
            return chains[0].add(*chains[1:])

        for run, steady in self._runs(each):
            if row.is_short:
                totals = subtotal(run, steady, 0, row.columns)
                continue
            for start, length in jit.blocks(
                0, row.columns, _STEPS_PER_SUBTOTAL * row.chains * self.flight.width
            ):
                totals.add(subtotal(run, steady, start, start + length))
        for node, vectors in totals.results():
            self._learn(node, vectors)

    def _reduce_if_needed(self, each: Pass) -> None:
        needed = [jit.any_lane(vector != 0) for node in each.conditions for vector in self._per_row(node)]
        results = {node: list(map(Var, self._per_row(expr.constant(0)))) for node in each.reductions}
        with jit.when(functools.reduce(operator.or_, needed)):
            self._reduce(each)
            for node, registers in results.items():
                for register, known in zip(registers, self.row_values, strict=True):
                    register.value = known[node]
        for node, registers in results.items():
            self._learn(node, [register.value for register in registers])

    def _write(self, each: Pass) -> None:
        for run, steady in self._runs(each):
            for spots in self._steps(run, 0, self.row.columns):
                self._store_results(spots, [self._elements(each, steady, spot) for spot in spots])

    def _store_results(self, spots: Sequence[Spot], steps: Sequence[Sequence[Known]]) -> None:
        for number, (view, formula) in enumerate(self.outputs):
            if number in self.method.summed:
                for spot, slots in zip(spots, steps, strict=True):
                    self._add_rows(view, spot, formula, slots)
            elif not is_per_row(view):
                values = [
                    self.evaluate(formula, known, self.flight.lanes) for slots in steps for known in slots
                ]
                vectors = [vector for spot in spots for vector in self.flight.vectors(view, spot)]
                _store(vectors, values, self.row.streams and not self.method.kept_in_outputs)

    def _add_rows(self, view: View, spot: Spot, term: Expr, slots: Sequence[Known]) -> None:
        """Adds one step of each row that exists to the sums of its columns."""
        (place, width), lanes, count = (
            self.flight.vectors(view, spot)[0],
            self.flight.lanes,
            self.flight.count,
        )
        total = place.load(lanes, width)
        for row, known in enumerate(slots):
            grown = accumulate(rows.total(term), total, known)
            if count is None or not row:
                total = grown
            else:
                rows_left = jit.splat(jit.as_value(jit.minimum(count, lanes)).cast(s32), lanes)
                total = jit.select(rows_left > row, grown, total)
        place.store(total, width)

    def _runs(self, each: Pass) -> Iterator[tuple[Int, Steady]]:
        """Loops over the runs of the row."""
        needed = self.method.graph.row_values(each.formulas)
        steady = {node: self.flight.spread(self._per_row(node)) for node in needed}
        views = {node: self.inputs[node] for node in self.method.computed(each) if node in self.inputs}
        for run in [0] if jit.is_constant(self.row.runs, 1) else jit.loop(self.row.runs):
            start = Spot(run, 0, None)
            for view in (*views.values(), *self.kept.values(), *(view for view, _ in self.outputs)):
                self.flight.vectors(view, start)  # made here, each slot's address serves every step
            yield (
                run,
                steady | {node: self._load(view, start) for node, view in views.items() if view.is_broadcast},
            )

    def _steps(self, run: Int, start: Int, stop: Int) -> Iterator[list[Spot]]:
        """Loops over some columns of a run, giving a step for each chain, and at the end single ones."""
        width, chains = self.flight.width, self.row.chains
        unrolled = start + (stop - start) // (width * chains) * (width * chains)
        for column in jit.loop(start, unrolled, width * chains):
            yield [Spot(run, column + chain * width, None) for chain in range(chains)]
        for column in jit.loop(unrolled, stop, width) if width * chains > 1 else ():
            yield [Spot(run, column, stop - column if width > 1 else None)]

    def _elements(self, each: Pass, steady: Steady, spot: Spot) -> list[Known]:
        """What each slot knows at one step. What later passes will recall is kept for them now."""
        values, computed = dict(steady), self.method.computed(each)
        for node in computed:
            if node in each.recalled:
                values[node] = self._load(*self._keeping(node, spot))
            elif node in self.inputs and node not in steady:
                values[node] = self._load(self.inputs[node], spot)
        slots = [
            {node: vectors[slot] for node, vectors in values.items()} for slot in range(self.flight.size)
        ]
        for node in computed:
            if node in self.kept and node not in each.recalled:
                for known in slots:
                    known[node] = self.evaluate(node, known, self.flight.lanes)
                _store(self.flight.vectors(*self._keeping(node, spot)), [known[node] for known in slots])
        if each is self.method.prefetching and self.row.prefetches:
            self._prefetch(spot)
        return slots

    def _keeping(self, node: Expr, spot: Spot) -> tuple[View, Spot]:
        """Scratch has room for whole vectors, and a load gets those sooner from the store before it."""
        return self.kept[node], spot._replace(width=None) if node in self.method.kept_in_scratch else spot

    def _load(self, view: View, spot: Spot) -> list[Value]:
        vectors = self.flight.vectors(view, spot)
        if jit.is_constant(view.strides[0], 0):  # weights, say: one load serves every slot
            return [vectors[0].view.load(self.flight.lanes, vectors[0].length)] * len(vectors)
        return [place.load(self.flight.lanes, count) for place, count in vectors]

    def _prefetch(self, spot: Spot) -> None:
        for view in self.inputs.values():
            if not (is_per_row(view) or jit.is_constant(view.strides[0], 0)):
                for place, _ in self.flight.vectors(view.at(self.flight.height, 0, 0), spot):
                    place.base.prefetch()
