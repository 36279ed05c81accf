"""The code for one flight of rows: a sweep for each pass, and between them the work done once a row."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tilework import expr, jit
from tilework.cpu.blocks import ROWS_AHEAD
from tilework.cpu.rows.accumulators import Accumulators, Known, accumulate
from tilework.cpu.rows.flights import Flight, Spot, Vector
from tilework.cpu.rows.method import Method, is_per_row
from tilework.cpu.rows.passes import Pass
from tilework.expr import Expr, rows
from tilework.jit import Int, Pointer, Value, Var, View
from tilework.layout import bf16, s32

_STEPS_PER_SUBTOTAL = 32  # so that a chain of a thousand steps is summed in two rounds of this many
_NARROW = 8  # steps in a run: two such runs pass before memory answers
_CHAIN = 8  # instructions

Steady = dict[Expr, list[Value]]  # for each slot, what stays the same from step to step


class Row(NamedTuple):
    """The shape of a row, and how it is walked."""

    runs: Int
    columns: Int
    chains: int  # independent accumulators for each slot, which take the steps in turn
    is_short: bool  # too short to need subtotals
    prefetches: int  # how many flights ahead it fetches inputs. From two on, it fetches results too
    looks_ahead: bool  # whether each move fetches what lies a fixed distance further on instead
    streams: bool  # whether results pass the caches by
    padded: int  # unless 0, the lanes of each result to store, with zeros after the elements

    @property
    def steps_per_subtotal(self) -> int:
        return _STEPS_PER_SUBTOTAL * self.chains


def _store(vectors: Sequence[Vector], values: Sequence[Value], streams: bool = False) -> None:
    """Last slot first: one that only repeats a row has no row values, and must not have the last word."""
    dtype, lanes = vectors[0].view.dtype, values[0].lanes
    if dtype is bf16 and lanes > 1:  # a power of two of registers are rounded as cheaply as one
        joined = 1 << len(values).bit_length() - 1
        values = [*jit.pieces(jit.convert(jit.join(values[:joined]), dtype), lanes), *values[joined:]]
    for (view, count), value in reversed(list(zip(vectors, values, strict=True))):
        view.store(jit.convert_wrapping(value, dtype), count, streams)


def _with_zeros(vector: Vector, value: Value) -> Value:
    length = value.lanes if vector.length is None else vector.length
    return jit.select(jit.first_lanes(length, value.lanes), value, 0)


def _is_chain(node: Expr) -> bool:
    """Whether the node's own operation is a long chain of instructions, as a polynomial is."""
    return jit.cost(Expr(node.op, value=node.value)) >= _CHAIN


def _is_streamed(view: View) -> bool:
    """Whether each step of each row has elements of its own, unlike a weight or a mean."""
    return not (is_per_row(view) or jit.is_constant(view.strides[0], 0))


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
        self._store_row_values()

    def _store_row_values(self) -> None:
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
        for node, vectors in self._totals(each).results():
            self._learn(node, vectors)

    def _accumulators(self, each: Pass) -> Accumulators:
        return Accumulators(each.reductions, self.flight, self.method.arithmetic)

    def _totals(self, each: Pass) -> Accumulators:
        totals = self._accumulators(each)
        for _, _, subtotal in self._subtotals(each):
            totals = subtotal if self.row.is_short else totals.add(subtotal)
        return totals

    def _subtotals(self, each: Pass) -> Iterator[tuple[Int, Int, Accumulators]]:
        """Loops over the subtotals, giving the run and the column at which each starts."""
        length = self.row.steps_per_subtotal * self.flight.width
        for run, left, right, steady in self._runs(each):
            for start, count in [(left, right)] if self.row.is_short else jit.blocks(left, right, length):
                chains = [self._accumulators(each) for _ in range(self.row.chains)]
                for spots in self._steps(run, start, start + count):
                    steps = []
                    for chain, spot, slots in zip(
                        chains, spots, self._steps_at(each, steady, spots), strict=False
                    ):
                        steps.append(slots)
                        chain.add_elements(slots, spot.width)
                    if each.stores:
                        self._store_results(spots, steps)
                yield run, start, chains[0].add(*chains[1:])

    def _reduce_if_needed(self, each: Pass) -> None:
        needed = [jit.any_lane(vector != 0) for node in each.conditions for vector in self._per_row(node)]
        results = {node: list(map(Var, self._per_row(node.args[2]))) for node in self.method.choices(each)}
        with jit.when(functools.reduce(operator.or_, needed)):
            self._reduce(each)
            for node, registers in results.items():
                for register, vector in zip(registers, self._per_row(node), strict=True):
                    register.value = vector
        for node, registers in results.items():
            self._learn(node, [register.value for register in registers])

    def _write(self, each: Pass) -> None:
        for run, left, right, steady in self._runs(each):
            for spots in self._aligned_steps(run, left, right):
                self._store_results(spots, [*self._steps_at(each, steady, spots)])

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
                if self.row.padded:
                    values = list(map(_with_zeros, vectors, values))
                    vectors = [Vector(vector.view, self.row.padded) for vector in vectors]
                _store(vectors, values, self.row.streams and not self.method.kept_in_outputs)

    def _add_rows(self, view: View, spot: Spot, term: Expr, slots: Sequence[Known]) -> None:
        """Adds one step of each row that exists to the sums of its columns."""
        place, width = self.flight.vectors(view, spot)[0]
        lanes, count = self.flight.lanes, self.flight.count
        total = place.load(lanes, width)
        for row, known in enumerate(slots):
            grown = accumulate(rows.total(term), total, known)
            if count is None or not row:
                total = grown
            else:
                rows_left = jit.splat(jit.as_value(jit.minimum(count, lanes)).cast(s32), lanes)
                total = jit.select(rows_left > row, grown, total)
        place.store(total, width)

    def _ranges(self, each: Pass) -> Iterator[tuple[Int, Int, Int]]:
        """Loops over the runs to sweep, giving each with its first column and its end."""
        for run in [0] if jit.is_constant(self.row.runs, 1) else jit.loop(self.row.runs):
            yield run, 0, self.row.columns

    def _runs(self, each: Pass) -> Iterator[tuple[Int, Int, Int, Steady]]:
        needed = self.method.graph.row_values(each.formulas)
        steady = {node: self.flight.spread(self._per_row(node)) for node in needed}
        views = {node: self.inputs[node] for node in self.method.computed(each) if node in self.inputs}
        for run, left, right in self._ranges(each):
            start = Spot(run, 0, None)
            for view in (*views.values(), *self.kept.values(), *(view for view, _ in self.outputs)):
                self.flight.vectors(view, start)  # made here, each slot's address serves every step
            repeated = {node: self._load(view, start) for node, view in views.items() if view.is_broadcast}
            yield run, left, right, steady | repeated

    def _steps(self, run: Int, start: Int, stop: Int) -> Iterator[list[Spot]]:
        """Loops over some columns of a run, giving a step for each chain, and at the end single ones."""
        width, chains = self.flight.width, self.row.chains
        unrolled = start + (stop - start) // (width * chains) * (width * chains)
        for column in jit.loop(start, unrolled, width * chains):
            yield [Spot(run, column + chain * width, None) for chain in range(chains)]
        for column in jit.loop(unrolled, stop, width) if width * chains > 1 else ():
            yield [Spot(run, column, stop - column if width > 1 else None)]

    def _aligned_steps(self, run: Int, start: Int, stop: Int) -> Iterator[list[Spot]]:
        """`_steps`, after a short one that lets the others store to whole cache lines, if the row is long."""
        view = next(view for view, _ in self.outputs if not is_per_row(view))
        is_long = self.flight.height == 1 and not self.row.is_short
        if is_long and view.is_contiguous and not self.method.kept_in_scratch:
            head = jit.minimum(view.at(run, start).elements_to_alignment(self.flight.lanes), stop - start)
            with jit.when(head > 0):
                yield [Spot(run, start, head)]
            start += head
        yield from self._steps(run, start, stop)

    def _steps_at(self, each: Pass, steady: Steady, spots: Sequence[Spot]) -> Iterator[list[Known]]:
        """What each slot knows at each of these steps."""
        steps: Iterable[list[Known]] = (self._elements(each, steady, spot) for spot in spots)
        costly = [
            node for node in self.method.computed(each) if node not in each.recalled and _is_chain(node)
        ]
        if costly and self.flight.lanes > 1 and jit.target().has_short_queues:
            steps = list(steps)
            self._interleave(costly, [known for slots in steps for known in slots])
        for spot, slots in zip(spots, steps, strict=True):
            self._keep_and_fetch(each, spot, slots)
            yield slots

    def _interleave(self, costly: Sequence[Expr], slots: Sequence[Known]) -> None:
        """Works these nodes out for all slots as one wide vector, so that their instructions alternate."""
        lanes = self.flight.lanes
        wide = {node: jit.join([jit.splat(known[node], lanes) for known in slots]) for node in slots[0]}
        for node in costly:
            wide[node] = self.evaluate(node, wide, lanes * len(slots))
            for known, piece in zip(slots, jit.pieces(wide[node], lanes), strict=True):
                known[node] = piece

    def _elements(self, each: Pass, steady: Steady, spot: Spot) -> list[Known]:
        """What each slot is given, loads or recalls at one step."""
        values = dict(steady)
        for node in self.method.computed(each):
            if node in each.recalled:
                values[node] = self._load(*self._keeping(node, spot))
            elif node in self.inputs and node not in steady:
                values[node] = self._load(self.inputs[node], spot)
        return [{node: vectors[slot] for node, vectors in values.items()} for slot in range(self.flight.size)]

    def _keep_and_fetch(self, each: Pass, spot: Spot, slots: Sequence[Known]) -> None:
        """Keeps what later passes will recall, and asks for what later steps will load."""
        for node in self.method.computed(each):
            if node in self.kept and node not in each.recalled:
                for known in slots:
                    known[node] = self.evaluate(node, known, self.flight.lanes)
                _store(self.flight.vectors(*self._keeping(node, spot)), [known[node] for known in slots])
        if each is self.method.prefetching and self.row.prefetches:
            self._prefetch(spot)
        if self.row.looks_ahead:
            self._look_ahead(each, spot)

    def _keeping(self, node: Expr, spot: Spot) -> tuple[View, Spot]:
        """Scratch has room for whole vectors, and a load gets those sooner from the store before it."""
        return self.kept[node], spot._replace(width=None) if node in self.method.kept_in_scratch else spot

    def _load(self, view: View, spot: Spot) -> list[Value]:
        vectors = self.flight.vectors(view, spot)
        if jit.is_constant(view.strides[0], 0):  # weights, say: one load serves every slot
            return [vectors[0].view.load(self.flight.lanes, vectors[0].length)] * len(vectors)
        return [place.load(self.flight.lanes, count) for place, count in vectors]

    def _look_ahead(self, each: Pass, spot: Spot) -> None:
        views = [*self.inputs.values()] if each is self.method.passes[0] else []
        views += [view for view, _ in self.outputs if each.stores and not self.row.streams]
        for view in filter(_is_streamed, views):
            for place, _ in self.flight.vectors(view, spot):
                if self.flight.width == 1 or jit.is_constant(self.row.runs, 1):
                    place.prefetch_ahead()
                else:
                    runs = jit.select(self.row.columns < _NARROW * self.flight.width, ROWS_AHEAD, 2)
                    for column in (0,) if spot.width is None else (0, spot.width - 1):
                        place.at(runs, column).base.prefetch()

    def _prefetch(self, spot: Spot) -> None:
        outputs = [view for view, _ in self.outputs if self.row.prefetches > 1 and not self.row.streams]
        for view in filter(_is_streamed, (*self.inputs.values(), *outputs)):
            later = view.at(self.row.prefetches * self.flight.height, 0, 0)
            for place, _ in self.flight.vectors(later, spot):
                place.base.prefetch()
