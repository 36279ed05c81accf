"""Totals on their way from registers to memory."""

from collections.abc import Sequence

from tilework import jit
from tilework.cpu import blocks
from tilework.cpu.totals import Totals
from tilework.expr import Expr
from tilework.jit import Dot, Int, Value, Var, View
from tilework.layout import bf16

Variables = list[list[Var[Value]]]


def variables(totals: Totals) -> Variables:
    return [[Var(total) for total in row] for row in totals]


def values(totals: Variables) -> Totals:
    return [[total.value for total in row] for row in totals]


def finish_pixel(
    epilogue: Expr, dot: Dot, totals: Sequence[Value], results: Sequence[View], last_count: Int | None
) -> None:
    """Stores neighbouring vectors of channels. `last_count` gives the channels of a short last one."""
    dst, *operands = results
    lanes = totals[0].lanes
    narrow = jit.convert_flushing if dot.a is bf16 else jit.convert  # as that dot step itself does
    for j, total in enumerate(totals):
        count = last_count if j == len(totals) - 1 else None
        loaded = [view.at(j * lanes).load(lanes, count) for view in operands]
        result = (
            total
            if epilogue is blocks.COPY
            else jit.evaluate(epilogue, blocks.leaves([total, *loaded]), lanes)
        )
        dst.at(j * lanes).store(narrow(result, dst.dtype), count)


def add_to(cells: list[tuple[View, Value]], adds: jit.Truth) -> None:
    """Stores each value, after adding what is there if `adds`."""
    with jit.when(adds):
        for place, value in cells:
            place.store(place.load(value.lanes) + value)
    with jit.otherwise():
        for place, value in cells:
            place.store(value)
