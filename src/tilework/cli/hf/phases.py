"""Splits the timing of a generation at its first token, into a row for each phase."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tilework.cli.bench.race import Timing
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
        shares = {
            Arithmetic.name: part.operations / whole.operations,
            Traffic.name: part.nbytes / whole.nbytes,
        }
        timings = {name: _part(timing, phase, shares.get(name)) for name, timing in result.timings.items()}
        yield Result(
            replace(case, descriptor=f"{case.descriptor} {phase}", name=phase, problem=part), timings
        )


def _part(timing: Timing | Failure, phase: str, share: float | None) -> Timing | Failure:
    """A limit has no phases, and gets the phase's `share` of the work."""
    if isinstance(timing, Failure):
        return timing
    seconds = _SECONDS[phase] if share is None else lambda turn: turn.seconds * share
    return timing._replace(turns=[Turn(seconds(turn), turn.waiting) for turn in timing.turns])
