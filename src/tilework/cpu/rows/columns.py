"""Sums across the rows, gathered during the work along them: the gradients of a layer norm's parameters.

On their own they would read everything again, and each thread would want columns of the rows that lie in
the others' caches. Instead, a few flights in turn add to one row of partial sums, and a last step adds those.
"""

import math
from collections.abc import Sequence

from tilework import expr, jit
from tilework.cpu.rows.cuts import reach
from tilework.cpu.rows.flights import Along
from tilework.cpu.rows.kernel import ROWS_IN_A_SUM
from tilework.cpu.rows.nests import registers, step_for
from tilework.cpu.rows.split import Planner
from tilework.cpu.rows.work import Place, Work
from tilework.expr import rows
from tilework.layout import Axis


def add_with_column_sums(planner: Planner, work: Work, summed: Sequence[int]) -> bool:
    """Plans work whose results at the places `summed` are terms to add up. False if its layout is unfit."""
    target, size = planner.target, work.arithmetic.itemsize
    tidy = work.tidied()
    if tidy.flight is not Along or len(tidy.reduced) != 1 or not tidy.kept or reach(tidy, target):
        return False
    (columns,), slots = tidy.reduced, registers(tidy, target)[0]
    *outer, stack = (axis.size for axis in tidy.kept)
    parts = jit.known(jit.ceil_div(math.prod(outer) * jit.ceil_div(stack, slots), ROWS_IN_A_SUM // slots))
    pitch = jit.known(jit.round_up(columns.size * size, jit.CACHE_LINE))

    numbers = tuple(number for number, place in enumerate(work.results) if place in summed)
    places, strides = [*tidy.places], [*columns.strides]
    for number in numbers:
        places[number], strides[number] = Place(planner.allocate(parts * pitch), work.arithmetic), size
    partial = tidy._replace(places=places, reduced=[Axis(columns.size, tuple(strides))])
    planner.steps.append(step_for(partial, target, numbers))

    count = len(numbers)
    planner.add(
        Work(
            [Axis(columns.size, (*[size] * count, *(columns.strides[number] for number in numbers)))],
            [Axis(parts, (*[pitch] * count, *[0] * count))],
            [each[number] for each in (places, tidy.places) for number in numbers],
            {count + index: rows.total(expr.operand(index)) for index in range(count)},
            work.arithmetic,
        )
    )
    return True
