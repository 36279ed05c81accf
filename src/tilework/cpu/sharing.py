"""How much work is worth a thread, and how it is cut into even shares."""

import math
from collections.abc import Mapping, Sequence

from tilework import jit
from tilework.jit import Int
from tilework.layout import Axis, DataType
from tilework.layout.sizes import example, same

BYTES_PER_CYCLE = 32  # what one core moves to and from its second-level cache
_INSTRUCTIONS_PER_CYCLE = 3
_CYCLES_PER_THREAD = 6_000  # a few times the cost of handing work to a spinning thread
CYCLES_FOR_TWO = 2 * _CYCLES_PER_THREAD  # less work than this stays on one
_CYCLES_PER_TASK = 16_000  # a hundred times the cost of starting one
_PREFETCH_REACH = 16 << 10  # past the end of a buffer, where prefetchers would take a neighbour's lines
_TASKS_PER_THREAD = 32  # so that the last task leaves the others idle for 3% of the time at most


def cycles_per_vector(moved: Sequence[DataType], instructions: int, lanes: int) -> int:
    """For a formula that streams through arrays of these types. Narrow ones trade bytes for conversions."""
    nbytes = sum(max(dtype.itemsize, 4) for dtype in moved) * lanes
    return max(nbytes // BYTES_PER_CYCLE + instructions // _INSTRUCTIONS_PER_CYCLE, 1)


def outgrows_the_cache(axes: Sequence[Axis], dtypes: Sequence[DataType], sharers: int = 1) -> bool:
    """For the operands of a loop nest. Results had then better go straight to memory."""
    counts = (
        math.prod(example(axis.size) for axis in axes if not same(axis.strides[index], 0))
        for index in range(len(dtypes))
    )
    nbytes = sum(count * dtype.itemsize for count, dtype in zip(counts, dtypes, strict=True))
    return nbytes * sharers > jit.cache_sizes().l3


def threads_for(cycles: Int, available: Int) -> Int:
    return jit.clamp(cycles // _CYCLES_PER_THREAD, 1, available)


def tasks_for(cycles: Int, threads: Int) -> Int:
    each = jit.clamp(cycles // (_CYCLES_PER_TASK * threads), 1, _TASKS_PER_THREAD)
    return jit.select(threads > 1, each * threads, 1)


def is_even(tasks: Int, threads: Int) -> jit.Truth:
    """Whether that many equal tasks leave the threads idle for an eighth of the time at most."""
    return 8 * tasks >= 7 * jit.round_up(tasks, threads)


def share(size: Int, unit: Int, part: Int, parts: Int) -> tuple[Int, Int]:
    """Where one of `parts` nearly equal shares of `size` starts and stops. Cuts fall on whole units."""
    units = jit.ceil_div(size, unit)
    return part * units // parts * unit, jit.minimum((part + 1) * units // parts * unit, size)


def largest_share(size: Int, unit: Int, parts: Int) -> Int:
    return jit.ceil_div(jit.ceil_div(size, unit), parts) * unit


def apart(nbytes: Int, threads: Int) -> Int:
    """The distance from one thread's scratch memory to the next one's."""
    return nbytes + jit.select((nbytes > 0) & (threads > 1), _PREFETCH_REACH, 0)


def for_all_threads(each: Mapping[str, Int], threads: Int) -> dict[str, int]:
    """A step's scratch memory by purpose, from that of `each` thread."""
    own = sum(each.values())
    return {
        name: jit.known(threads * size) for name, size in {**each, "gaps": apart(own, threads) - own}.items()
    }
