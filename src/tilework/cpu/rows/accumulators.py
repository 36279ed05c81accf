"""The registers in which a sweep gathers its reductions."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilework import jit
from tilework.cpu.rows.flights import Flight
from tilework.expr import Expr, constant
from tilework.jit import Pointer, Value, Var
from tilework.jit.vectors import Combine
from tilework.layout import DataType

Known = dict[Expr, Value]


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


def accumulate(reduction: Expr, total: Value, known: Known) -> Value:
    term = reduction.args[0]
    if reduction.op == "row_sum" and term.op == "mul" and term not in known:
        a, b = (jit.evaluate(factor, known, total.lanes, total.dtype) for factor in term.args)
        return jit.multiply_add(a, b, total)
    return _REDUCERS[reduction.op].combine(total, jit.evaluate(term, known, total.lanes, total.dtype))


class Accumulators:
    """For each of some reductions, a register for each slot of a flight."""

    def __init__(self, reductions: Sequence[Expr], flight: Flight, arithmetic: DataType) -> None:
        self._flight = flight
        identities = {
            node: jit.evaluate(constant(_REDUCERS[node.op].identity), {}, flight.lanes, arithmetic)
            for node in reductions
        }
        self._registers = {
            node: [Var(start) for _ in range(flight.size)] for node, start in identities.items()
        }

    def add_elements(self, slots: Sequence[Known], width: jit.Int | None) -> None:
        """Takes in one step. If it has a `width`, only so many lanes count."""
        mask = None if width is None else jit.first_lanes(width, self._flight.lanes)
        for node, registers in self._registers.items():
            for known, register in zip(slots, registers, strict=True):
                grown = accumulate(node, register.value, known)
                register.value = grown if mask is None else jit.select(mask, grown, register.value)

    def add(self, *others: Accumulators) -> Accumulators:
        for other in others:
            for node, registers in self._registers.items():
                for register, addend in zip(registers, other._registers[node], strict=True):
                    register.value = _REDUCERS[node.op].combine(register.value, addend.value)
        return self

    def store(self, place: Pointer) -> None:
        for register, address in self._laid_out(place):
            address.store(register.value)

    def load(self, place: Pointer) -> Accumulators:
        for register, address in self._laid_out(place):
            register.value = address.load(register.value.dtype, register.value.lanes)
        return self

    def _laid_out(self, place: Pointer) -> Iterator[tuple[Var[Value], Pointer]]:
        for index, register in enumerate(itertools.chain(*self._registers.values())):
            yield register, place + index * register.value.lanes * register.value.dtype.itemsize

    def results(self) -> Iterator[tuple[Expr, list[Value]]]:
        """Each reduction, with its row values."""
        for node, registers in self._registers.items():
            yield node, self._flight.collect([each.value for each in registers], _REDUCERS[node.op].combine)
