"""Sums across the rows, gathered during the work along them: the gradients of a layer norm's parameters.

On their own they would read everything again, and each thread would want columns of the rows that lie in
the others' caches. Instead, a few flights in turn add to one row of partial sums, and a last step adds those.
"""

import math
from collections.abc import Sequence

from tilework import expr, jit
from tilework.cpu.rows.cuts import reach
from tilework.cpu.rows.flights import Across, Along
from tilework.cpu.rows.kernel import ROWS_IN_A_SUM
from tilework.cpu.rows.nests import registers, step_for
from tilework.cpu.rows.passes import nodes
from tilework.cpu.rows.split import Planner
from tilework.cpu.rows.work import Place, Work
from tilework.expr import rows
from tilework.layout import Axis
from tilework.layout.sizes import example

_WIDE = 128  # elements: two flights
_LARGE = 1 << 17  # elements: more than a second-level cache holds of three arrays
_FEWEST_PARTS = 4  # for threads to share


def add_transposed(planner: Planner, work: Work) -> bool:
    """Plans a map with sums down many wide columns, as in PReLU's gradient. False for other work.

    Flights across the rows would take a few lines from each page at a time, which prefetchers cannot follow.
    """
    tidy = work.tidied()
    sums = {place: node.args[0] for place, node in tidy.results.items() if node.op == "row_sum"}
    turned = tidy._replace(kept=tidy.reduced, reduced=tidy.kept, results=tidy.results | sums)
    is_map = {*tidy.elementwise} == tidy.results.keys() - sums.keys() != set()
    if not (sums and is_map and tidy.flight is Across and len(tidy.kept) == 1):
        return False
    width, height = example(tidy.kept[0].size), math.prod(example(axis.size) for axis in tidy.reduced)
    is_plain = not any(node.op.startswith("row_") for node in nodes(turned.results.values()))
    is_large = width >= _WIDE and width * height >= _LARGE and not any(p.padding for p in tidy.places)
    is_tall = height >= _FEWEST_PARTS * ROWS_IN_A_SUM
    return is_plain and is_large and is_tall and add_with_column_sums(planner, turned, [*sums])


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
