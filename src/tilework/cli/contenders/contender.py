"""What a contender must provide, and how a library's calls are checked and the best of them chosen."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

from tilework.cli.bench.stopwatch import Stopwatch
from tilework.cli.operand import Operand, Operands
from tilework.cli.problem import Problem, Results
from tilework.cli.verify import Tolerance, verify

TRIAL_SECONDS = 0.02  # enough to tell apart a library's ways of doing one problem


class Entry(NamedTuple):
    """A contender ready to be timed on one problem."""

    stopwatch: Stopwatch
    implementation: str = ""
    scale: float = 1.0  # the problem's time over one call's
    owner: object = None  # keeps alive the memory that a foreign call knows only by address
    laps: list[float] | None = None  # to which each call adds the time of its first phase


class Call(NamedTuple):
    run: partial[Any]  # all that is timed
    read: Callable[[Any], Results]  # from what `run` returns to the results
    implementation: str

    def once(self) -> Results:
        return self.read(self.run())


class Contender(ABC):
    """Made by the parent, and sent to a process of its own, where all but `environment` runs."""

    name: ClassVar[str]

    def environment(self, threads: int) -> dict[str, str | None]:
        """Variables to set, or with None to remove, before the process starts."""
        # The reference runs on OpenBLAS, whose idle threads would spin into the time being measured.
        pools = ("TILEWORK_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")
        return {"OPENBLAS_NUM_THREADS": "1", **dict.fromkeys(pools, str(threads))}

    @abstractmethod
    def start(self, threads: int) -> str:
        """Load the library, and return its version."""

    @abstractmethod
    def enter(self, problem: Problem, copies: int) -> Entry:
        """Get ready to cycle through `copies` of the streamed operand, or raise Unimplemented."""


class Library(Contender):
    """A contender that computes the result."""

    @abstractmethod
    def calls(self, problem: Problem, operands: Operands) -> Iterator[Call]:
        """Each way to do the problem that might be the fastest."""

    def tolerance(self, problem: Problem) -> Tolerance:
        return Tolerance.lenient(problem)

    def stopwatch(self, runs: Sequence[partial[Any]]) -> Stopwatch:
        return Stopwatch(runs)

    def enter(self, problem: Problem, copies: int) -> Entry:
        operands, name = problem.operands(), problem.streamed
        spares = (operands | {name: Operand(name, problem.tensors[name]).fill()} for _ in range(copies - 1))
        ways: Iterator[Sequence[Call]] = zip(
            *(self.calls(problem, each) for each in (operands, *spares)), strict=True
        )
        entries = []
        for calls in ways:
            verify(problem, operands, calls[0].once, self.tolerance(problem))
            entries.append(
                Entry(self.stopwatch([call.run for call in calls]), calls[0].implementation, owner=calls)
            )
        if len(entries) == 1:
            return entries[0]
        return min(entries, key=lambda entry: entry.stopwatch.time(TRIAL_SECONDS))


class Peer(Library):
    """Another library, which may not be installed."""

    title: ClassVar[str]

    def locate(self) -> str | None:
        """Where it is, found without starting it."""
        spec = importlib.util.find_spec(self.name)
        return spec.submodule_search_locations[0] if spec and spec.submodule_search_locations else None
