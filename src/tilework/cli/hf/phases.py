"""Splits the timing of a generation at its first token, into a row for each phase."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tilework.cli.bench.race import Timing, Timings
from tilework.cli.bench.result import Result
from tilework.cli.bench.worker import Turn
from tilework.cli.contenders.limits import Arithmetic, Traffic
from tilework.cli.hf.problems import Generation
from tilework.cli.outcome import Failure

_SECONDS: dict[str, Callable[[Turn], float]] = {
    "prefill": lambda turn: turn.lap,
    "decode": lambda turn: turn.seconds - turn.lap,
    "total": lambda turn: turn.seconds,
}


def by_phase(result: Result) -> Iterator[Result]:
    case, whole = result.case, result.case.problem
    if not isinstance(whole, Generation) or isinstance(result.ours, Failure):
        yield result
        return
    for phase, part in whole.phases().items():
        scales = {
            Arithmetic.name: part.operations / whole.operations,
            Traffic.name: part.nbytes / whole.nbytes,
        }
        timings: Timings = {}
        for name, timing in result.timings.items():
            if isinstance(timing, Timing):
                turns = [
                    Turn(
                        turn.seconds * scales[name] if name in scales else _SECONDS[phase](turn), turn.waiting
                    )
                    for turn in timing.turns
                ]
                timing = timing._replace(turns=turns)
            timings[name] = timing
        yield Result(
            replace(case, descriptor=f"{case.descriptor} {phase}", name=phase, problem=part), timings
        )
