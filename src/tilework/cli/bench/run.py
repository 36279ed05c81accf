"""One run of `bench`, from its cases to its report."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console
from rich.progress import track

from tilework.cli.bench.race import Race, Settings
from tilework.cli.bench.report import Report
from tilework.cli.bench.result import Result
from tilework.cli.cases import Case
from tilework.cli.contenders.contender import Contender, Peer
from tilework.cli.contenders.limits import LIMITS


class Lineup(NamedTuple):
    cases: list[Case]
    ours: Contender
    peers: list[Peer]


def measure(
    cases: Sequence[Case],
    ours: Contender,
    peers: Sequence[Peer],
    settings: Settings,
    limits: Sequence[Contender] = LIMITS,
) -> Report:
    errors = Console(stderr=True)
    with Race([ours, *limits, *peers], settings) as race:
        # The bar is redrawn only between cases: a refreshing thread would compete for the cores.
        progress = track(
            cases,
            "Timing",
            auto_refresh=False,
            console=errors,
            transient=True,
            disable=not errors.is_terminal,
        )
        results = [Result(case, race.run(case.problem)) for case in progress]
    return Report(results, peers, race.versions, settings)


def captions(cases: Sequence[Case]) -> tuple[str, list[str]]:
    """A heading with the options that all cases share, and a label for each with the rest."""
    shared = [option for option in cases[0].options if all(option in case.options for case in cases)]
    labels = [" ".join([*(o for o in case.options if o not in shared), case.descriptor]) for case in cases]
    return " ".join([cases[0].driver, *shared]), labels
