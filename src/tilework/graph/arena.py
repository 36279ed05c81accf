"""The memory plan: temporaries whose lives do not overlap share a place in one arena."""

from collections.abc import Iterable, Sequence

from tilework import jit
from tilework.graph.lowering import Temporary
from tilework.layout import sizes


def plan(touched: Sequence[Iterable[Temporary]]) -> tuple[dict[Temporary, int], int]:
    """The offset of each temporary, and the arena's size, given those that each step touches.

    Places are chosen by the example sizes. Each is as large as its largest tenant, as an expression, so
    the plan is right for any other sizes too.
    """
    last_use = {buffer: index for index, buffers in enumerate(touched) for buffer in buffers}
    place_of: dict[Temporary, int] = {}
    capacities: list[int] = []
    free: list[int] = []  # the most recently freed, which is warmest, comes first

    def misfit(place: int, nbytes: int) -> tuple[bool, int]:
        spare = sizes.example(capacities[place]) - sizes.example(nbytes)
        return spare < 0, abs(spare)

    for index, buffers in enumerate(touched):
        for buffer in buffers:
            if buffer not in place_of:
                if not free:
                    free.append(len(capacities))
                    capacities.append(0)
                place = place_of[buffer] = min(free, key=lambda place: misfit(place, buffer.nbytes))
                free.remove(place)
                capacities[place] = sizes.maximum(capacities[place], buffer.nbytes)
        free[:0] = {place_of[buffer]: None for buffer in buffers if last_use[buffer] == index}

    starts = [0]
    for capacity in capacities:
        starts.append(starts[-1] + jit.known(jit.round_up(capacity, jit.CACHE_LINE)))
    return {buffer: starts[place] for buffer, place in place_of.items()}, starts[-1]
