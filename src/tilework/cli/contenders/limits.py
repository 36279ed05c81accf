"""The hardware's limits, timed in the same rounds as the libraries because they drift with them."""

from functools import partial

import tilework as tw
from tilework.cli.bench.stopwatch import Stopwatch
from tilework.cli.contenders.contender import Contender, Entry
from tilework.cli.problem import Problem
from tilework.cpu import limits
from tilework.errors import Unimplemented


class Limit(Contender):
    def start(self, threads: int) -> str:
        return tw.__version__


class Arithmetic(Limit):
    """The time of the problem's operations at the peak rate for their type."""

    name = "peak"

    def enter(self, problem: Problem, copies: int) -> Entry:
        if not problem.operations:
            raise Unimplemented("the problem has no arithmetic")
        dtype = problem.tensors[problem.leading].dtype
        if dtype == "f32" and problem.attributes.fpmath in ("bf16", "any"):
            dtype = "bf16"
        if problem.attributes.quantize_src:
            dtype = "s8"
        run, operations = limits.arithmetic(dtype)
        return Entry(Stopwatch([partial(run)]), scale=problem.operations / operations)


class Traffic(Limit):
    """The time to read the problem's bytes, or to copy them if that is all it does."""

    name = "memory"

    def enter(self, problem: Problem, copies: int) -> Entry:
        if not problem.nbytes:
            raise Unimplemented("the problem is empty")
        if problem.operations:
            # Speed depends on which cache the data fits, so read as much as one cycle through the copies.
            footprint = problem.nbytes + (copies - 1) * problem.tensors[problem.streamed].nbytes
            return Entry(Stopwatch([partial(limits.read(footprint))]), scale=problem.nbytes / footprint)
        written = problem.written
        run = limits.copy(copies * (problem.nbytes - written), copies * written)
        return Entry(Stopwatch([partial(run)]), scale=1 / copies)


LIMITS = (Arithmetic(), Traffic())
