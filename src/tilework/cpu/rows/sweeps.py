"""The code for one flight of rows: a sweep for each pass, and between them the work done once a row."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tilework import expr, jit
from tilework.cpu.rows.flights import Flight
from tilework.cpu.rows.passes import Dependencies, Pass, nodes
from tilework.expr import Expr, rows
from tilework.jit import Int, Pointer, Value, Var, View
from tilework.jit.vectors import Combine
from tilework.layout import f32

Known = dict[Expr, Value]
Visit = Callable[[int, list[Known], Int, Int, Int | None], None]  # chain, slots, run, column, width

_STEPS_PER_SUBTOTAL = 32  # so that a row of a thousand steps is summed in two rounds of this many


class _Reducer(NamedTuple):
    identity: float
    combine: Combine


_REDUCERS = {
    "row_sum": _Reducer(0, operator.add),
    "row_product": _Reducer(1, operator.mul),
    "row_max": _Reducer(-math.inf, jit.maximum_or_nan),
    "row_fmax": _Reducer(-math.inf, jit.maximum),
    "row_min": _Reducer(math.inf, jit.minimum_or_nan),
}


def is_per_row(view: View) -> bool:
    return all(jit.is_constant(stride, 0) for stride in view.strides[-2:])


class Method:
    """The passes for some formulas, of which the first views are the outputs and the rest the operands."""

    def __init__(self, formulas: Sequence[Expr], views: Sequence[View]) -> None:
        outputs, inputs = views[: len(formulas)], views[len(formulas) :]
        varying = [expr.operand(index) for index, view in enumerate(inputs) if not is_per_row(view)]
        self.formulas, self.graph = formulas, Dependencies(formulas, varying)
        self.passes = self.graph.passes(
            [f for f, v in zip(formulas, outputs, strict=True) if not is_per_row(v)]
        )
        self.kept = list(dict.fromkeys(node for each in self.passes for node in each.recalled))

    def cost(self, each: Pass) -> int:
        """Instructions for each vector of the row."""
        return sum(1 + self.graph.cost(formula, each.recalled) for formula in each.formulas)


class _Accumulators:
    """For each of some reductions, a register for each slot."""

    def __init__(self, reductions: Sequence[Expr], flight: Flight) -> None:
        self.registers = {
            node: [
                Var(jit.constant(_REDUCERS[node.op].identity, f32, flight.lanes)) for _ in range(flight.size)
            ]
            for node in reductions
        }

    def add_elements(self, slots: Sequence[Known], mask: Value | None) -> None:
        for node, registers in self.registers.items():
            for known, register in zip(slots, registers, strict=True):
                grown = _accumulate(node, register.value, known)
                register.value = grown if mask is None else jit.select(mask, grown, register.value)

    def add(self, other: "_Accumulators") -> None:
        for node, registers in self.registers.items():
            for register, addend in zip(registers, other.registers[node], strict=True):
                register.value = _REDUCERS[node.op].combine(register.value, addend.value)


def _accumulate(reduction: Expr, total: Value, known: Known) -> Value:
    (term,) = reduction.args
    if reduction.op == "row_sum" and term.op == "mul" and term not in known:
        a, b = (jit.evaluate(factor, known, total.lanes) for factor in term.args)
        return jit.multiply_add(a, b, total)
    return _REDUCERS[reduction.op].combine(total, jit.evaluate(term, known, total.lanes))


class Row(NamedTuple):
    """The shape of a row, and how it is walked."""

    runs: Int
    columns: Int
    chains: int  # independent accumulators for each slot, which take the steps in turn
    is_short: bool  # too short to need subtotals


class Sweeps:
    """Traces a method over one flight."""

    def __init__(
        self, method: Method, flight: Flight, row: Row, views: Sequence[View], scratch: Pointer
    ) -> None:
        self.method, self.flight, self.row, self.scratch = method, flight, row, scratch
        self.height, self.step = flight.extent(flight.size, flight.lanes)
        self.outputs = list(zip(views, method.formulas, strict=False))
        self.inputs = {expr.operand(i): view for i, view in enumerate(views[len(self.outputs) :])}
        length = jit.as_value(row.runs * row.columns).cast(f32)
        self.row_values: list[Known] = [{rows.LENGTH: length} for _ in flight.row_lanes]

    def trace(self) -> None:
        for node, view in self.inputs.items():
            if is_per_row(view):
                places = zip(self.flight.row_vectors(view), self.flight.row_lanes, strict=True)
                self._learn(node, [place.load(lanes, count) for (place, count), lanes in places])
        for each in self.method.passes:
            (self._reduce if each.reductions else self._store)(each)
        for view, formula in self.outputs:
            if is_per_row(view):
                _store(self.flight.row_vectors(view), self._per_row(formula))

    def _learn(self, node: Expr, vectors: Sequence[Value]) -> None:
        for known, vector in zip(self.row_values, vectors, strict=True):
            known[node] = vector

    def _per_row(self, formula: Expr) -> list[Value]:
        return [
            jit.evaluate(formula, *each) for each in zip(self.row_values, self.flight.row_lanes, strict=True)
        ]

    def _reduce(self, each: Pass) -> None:
        totals = _Accumulators(each.reductions, self.flight)
        for stretch in self._stretches(each):
            chains = [_Accumulators(each.reductions, self.flight) for _ in range(self.row.chains)]

            def visit(chain: int, slots: list[Known], run: Int, column: Int, width: Int | None) -> None:
                mask = None if width is None else jit.first_lanes(width, self.flight.lanes)
                chains[chain].add_elements(slots, mask)  # noqa: B023 (it is called at once)

            stretch(visit)
            for chain in chains[1:]:
                chains[0].add(chain)
            if self.row.is_short:
                totals = chains[0]
            else:
                totals.add(chains[0])
        for node, registers in totals.registers.items():
            self._learn(node, self.flight.collect([r.value for r in registers], _REDUCERS[node.op].combine))

    def _store(self, each: Pass) -> None:
        def visit(chain: int, slots: list[Known], run: Int, column: Int, width: Int | None) -> None:
            for view, formula in self.outputs:
                if not is_per_row(view):
                    values = [jit.evaluate(formula, known, self.flight.lanes) for known in slots]
                    _store(self.flight.vectors(view, run, column, width), values)

        for stretch in self._stretches(each):
            stretch(visit)

    def _stretches(self, each: Pass) -> Iterator[Callable[[Visit], None]]:
        """Loops over the row, a subtotal's worth at a time. A stretch is a function to visit its steps."""
        flight, row, graph = self.flight, self.row, self.method.graph
        used = nodes(each.formulas, stop={*graph.per_row, *each.recalled})
        operands = [node for node in used if node in self.inputs and node not in graph.per_row]
        steady = {node: flight.spread(self._per_row(node)) for node in graph.row_values(each.formulas)}
        kept = [node for node in self.method.kept if node in used]
        cursor = Var(self.scratch)

        def load(node: Expr, run: Int, column: Int, width: Int | None) -> list[Value]:
            places = flight.vectors(self.inputs[node], run, column, width)
            shared = {(place.base.name): (place, count) for place, count in places}  # weights serve every row
            loaded = {name: place.load(flight.lanes, count) for name, (place, count) in shared.items()}
            return [loaded[place.base.name] for place, _ in places]

        def step(visit: Visit, chain: int, run: Int, column: Int, width: Int | None) -> None:
            values = {
                node: load(node, run, column, width) for node in operands if node not in steady
            } | steady
            slots = [{node: vectors[slot] for node, vectors in values.items()} for slot in range(flight.size)]
            for slot, known in enumerate(slots):
                for node in kept:
                    place = (
                        cursor.value + (self.method.kept.index(node) * flight.size + slot) * flight.lanes * 4
                    )
                    if node in each.recalled:
                        known[node] = place.load(f32, flight.lanes)
                    else:
                        known[node] = jit.evaluate(node, known, flight.lanes)
                        place.store(known[node])
            cursor.value += len(self.method.kept) * flight.size * flight.lanes * 4
            visit(chain, slots, run, column, width)

        def walk(visit: Visit, run: Int, start: Int, stop: Int) -> None:
            stride = self.step * row.chains
            unrolled = start + (stop - start) // stride * stride
            for column in jit.loop(start, unrolled, stride):
                for chain in range(row.chains):
                    step(visit, chain, run, column + chain * self.step, None)
            for column in jit.loop(unrolled, stop, self.step) if stride > 1 else ():
                step(visit, 0, run, column, stop - column if self.step > 1 else None)

        for run in [0] if jit.is_constant(row.runs, 1) else jit.loop(row.runs):
            steady |= {node: load(node, run, 0, None) for node in operands if self.inputs[node].is_broadcast}
            if row.is_short or not each.reductions:
                yield lambda visit: walk(visit, run, 0, row.columns)  # noqa: B023
            else:
                for start, length in jit.blocks(0, row.columns, _STEPS_PER_SUBTOTAL * self.step * row.chains):
                    yield lambda visit: walk(visit, run, start, start + length)  # noqa: B023


def _store(places: Sequence[tuple[View, Int | None]], values: Sequence[Value]) -> None:
    """Last slot first: one that only repeats a row has no row values, and must not have the last word."""
    for (place, count), value in reversed(list(zip(places, values, strict=True))):
        place.store(jit.convert(value, place.dtype), count)
