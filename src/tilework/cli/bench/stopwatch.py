"""Times calls as short as 100 ns, by compiling a loop that spells each call as a user would write it."""

import itertools
import statistics
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

BATCH_SECONDS = 2e-4  # long enough to hide the clock, short enough that most batches see no interrupt
WARM_UP = 0.25  # of each turn: the contenders before have cooled the caches and let the threads sleep


class Stopwatch:
    """Cycles through calls that differ only in their arguments."""

    def __init__(
        self,
        calls: Sequence[partial[Any]],
        clock: Callable[[], float] = perf_counter,
        batch_seconds: float = BATCH_SECONDS,
    ) -> None:
        # Calling a `partial` would cost a dictionary copy, so its arguments are unpacked into locals.
        positional = [f"argument_{index}" for index in range(len(calls[0].args))]
        keywords = list(calls[0].keywords)
        variables = ", ".join(["function", *positional, *keywords])
        arguments = ", ".join(positional + [f"{keyword}={keyword}" for keyword in keywords])
        rows = itertools.cycle([(call.func, *call.args, *call.keywords.values()) for call in calls])
        self._scope: dict[str, Any] = {"islice": itertools.islice, "rows": rows, "batch": 1}
        loop = f"for {variables}, in islice(rows, batch): function({arguments})"
        self._timer = timeit.Timer(loop, timer=clock, globals=self._scope)
        self._batch_seconds = batch_seconds

    def time(self, seconds: float) -> float:
        """Spend about `seconds`, and return the median time of a call."""
        start = perf_counter()
        self._sample_until(start + WARM_UP * seconds)
        return statistics.median(self._sample_until(start + seconds))

    def _sample_until(self, deadline: float) -> list[float]:
        samples: list[float] = []
        while not samples or perf_counter() < deadline:
            elapsed = self._timer.timeit(1)
            if elapsed < self._batch_seconds:
                self._scope["batch"] *= 2
            else:
                samples.append(elapsed / self._scope["batch"])
        return samples
