"""The method of measurement: check every contender, then time them in alternating rounds."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tilework import jit
from tilework.cli.bench.process import Process
from tilework.cli.bench.worker import Turn, Worker
from tilework.cli.contenders.contender import Contender
from tilework.cli.outcome import Failure, attempt, footprint, require_memory
from tilework.cli.problem import Problem

COLD_CACHES = 4  # a cache with adaptive replacement keeps a good part of a cycle only twice its size
MOST_COPIES = 4096
CROWDED = 0.2  # threads waiting for a core; a quiet machine gives a few hundredths


@dataclass(frozen=True)
class Settings:
    threads: int
    seconds: float  # for each contender on each case
    rounds: int
    cold: bool


class Timing(NamedTuple):
    implementation: str
    turns: list[Turn]

    @property
    def seconds(self) -> float:
        return statistics.median(turn.seconds for turn in self.turns)

    @property
    def is_disturbed(self) -> bool:
        """Spinning threads that share a core can be a hundred times slower, which must not pass as a lead."""
        return statistics.median(turn.waiting for turn in self.turns) > CROWDED


Timings = dict[str, Timing | Failure]  # by contender


class Race(ExitStack):
    """Holds one process for each contender. The first contender is the one that the others are timed for."""

    def __init__(self, contenders: Sequence[Contender], settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._processes = {each.name: Process(each, settings.threads) for each in contenders}
        self._started: dict[str, str | Failure] = {}
        for process in self._processes.values():
            self.callback(process.close)

    @property
    def versions(self) -> dict[str, str]:
        return {name: version for name, version in self._started.items() if isinstance(version, str)}

    def run(self, problem: Problem) -> Timings:
        timings: Timings = {}
        for name in self._processes:
            entered = self._enter(name, problem)
            timings[name] = entered if isinstance(entered, Failure) else Timing(entered, [])
            if isinstance(entered, Failure) and len(timings) == 1:
                break

        seconds = self._settings.seconds / self._settings.rounds
        for _ in range(self._settings.rounds):
            for name, timing in timings.items():
                if isinstance(timing, Timing):
                    turn = self._processes[name].ask(Worker.time, seconds)
                    if isinstance(turn, Failure):
                        timings[name] = turn
                    else:
                        timing.turns.append(turn)

        for name in timings:
            if self._processes[name].is_alive:
                self._processes[name].ask(Worker.leave)
        return timings

    def _enter(self, name: str, problem: Problem) -> str | Failure:
        process, started = self._processes[name], self._started.get(name)
        if not process.is_alive and not isinstance(started, Failure):
            started = self._started[name] = process.start()
        if isinstance(started, Failure):
            return started
        copies = attempt(partial(self._copies, problem))
        return copies if isinstance(copies, Failure) else process.ask(Worker.enter, problem, copies)

    def _copies(self, problem: Problem) -> int:
        """How many of the streamed operand to cycle through, if one more contender has room for them."""
        streamed, copies = max(problem.tensors[problem.streamed].nbytes, 1), 1
        if self._settings.cold:
            caches = jit.cache_sizes()
            copies = -(-COLD_CACHES * max(caches.l3, caches.l2 * self._settings.threads) // streamed)
            if copies > MOST_COPIES:
                raise MemoryError(f"--cold would take {copies:,} copies of {problem.streamed}")
        # Libraries allocate their own result, and hold a few packed forms while the fastest is chosen.
        require_memory(footprint(problem) + problem.written + 3 * (copies - 1) * streamed)
        return copies
