"""The program that runs in a contender's process: it does as it is told, and replies once each time."""

import ctypes
import gc
import math
import signal
import statistics
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from tilework.cli.bench.stopwatch import WARM_UP
from tilework.cli.contenders.contender import Contender, Entry
from tilework.cli.outcome import attempt
from tilework.cli.problem import Problem

_PR_SET_PDEATHSIG = 1


class Turn(NamedTuple):
    seconds: float
    waiting: float  # how many of the contender's threads, on average, were kept from a core
    lap: float = 0  # the part of `seconds` that a call's first phase takes


class Worker:
    """The methods that the parent may ask for."""

    _contender: Contender
    _entry: Entry | None = None

    def start(self, contender: Contender, threads: int) -> str:
        self._contender = contender
        version = contender.start(threads)
        gc.freeze()  # `leave` need not search the library's own objects
        return version

    def enter(self, problem: Problem, copies: int) -> str:
        self._entry = self._contender.enter(problem, copies)
        return self._entry.implementation

    def time(self, seconds: float) -> Turn:
        assert self._entry
        start, waited = perf_counter(), _seconds_waited()
        per_call = self._entry.stopwatch.time(seconds)
        waiting = (_seconds_waited() - waited) / (perf_counter() - start)
        return Turn(per_call * self._entry.scale, waiting, _take_median(self._entry.laps or [0, 0]))

    def leave(self) -> None:
        self._entry = None
        gc.collect()


def _take_median(laps: list[float]) -> float:
    """Of the calls that followed the warm-up."""
    median = statistics.median(laps[math.ceil(WARM_UP * len(laps)) :])
    laps.clear()
    return median


def _seconds_waited() -> float:
    """The time that this process's threads have spent ready to run but not running. Only Linux tells."""
    nanoseconds = 0
    for thread in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):
            nanoseconds += int(thread.read_text().split()[1])
    return nanoseconds / 1e9


def serve(descriptor: int) -> None:
    if sys.platform == "linux":  # a stopped process cannot notice that its parent was killed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    worker, connection = Worker(), Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        while True:
            method: Callable[..., Any]
            method, arguments = connection.recv()
            connection.send(attempt(partial(method, worker, *arguments)))
