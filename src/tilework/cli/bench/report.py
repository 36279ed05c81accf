"""A run's results, as a table for people and as JSON for programs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilework import jit
from tilework.cli.bench.race import Settings, Timing
from tilework.cli.bench.result import Result, against_fastest, geometric_mean
from tilework.cli.contenders.contender import Peer
from tilework.cli.outcome import Failure

_TIME_UNITS = ((1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns"))
_UNBOUNDED = 1000  # columns, when the output is a file or a pipe


@dataclass(frozen=True)
class Report:
    results: Sequence[Result]
    peers: Sequence[Peer]
    versions: Mapping[str, str]
    settings: Settings
    gpu: str = ""  # its name, if the problems ran on one

    def as_json(self) -> dict[str, Any]:
        return {
            "cpu": jit.host_cpu_name(),
            "target": jit.current_target().name,
            **({"gpu": self.gpu} if self.gpu else {}),
            "settings": asdict(self.settings),
            "versions": dict(self.versions),
            "cases": [_case_json(result) for result in self.results],
            "geometric_mean": geometric_mean(self.results),
        }

    def print(self, console: Console, heading: str, labels: Sequence[str]) -> None:
        threads = f"{self.settings.threads} thread{'s' * (self.settings.threads > 1)}"
        machine = [jit.host_cpu_name(), jit.current_target().name, threads, *["cold"] * self.settings.cold]
        machine = [self.gpu] if self.gpu else machine
        console.print(Text.assemble((heading, "bold"), f" ({', '.join(machine)})"), soft_wrap=True)

        rate = "Gop/s" if any(result.case.problem.operations for result in self.results) else "GB/s"
        table = new_table(["Tilework", rate, "Of limit"])
        for peer in self.peers:
            table.add_column(peer.title, justify="right", overflow="fold")
        for label, result in zip(labels, self.results, strict=True):
            table.add_row(Text(label + " *" * result.is_disturbed), *self._cells(result))
        print_table(console, table)

        for label, result in zip(labels, self.results, strict=True):
            for name, timing in result.timings.items():
                is_ours = timing is result.ours
                if isinstance(timing, Failure) and (is_ours or timing.status != "unimplemented"):
                    console.print(Text(f"{label}: {name}: {timing.status}: {timing.reason}"), soft_wrap=True)
        if any(result.is_disturbed for result in self.results):
            console.print("[yellow]* Threads had to wait for cores: do not trust these rows, or the mean.")
        if mean := geometric_mean(self.results):
            worst = min(against_fastest(self.results))
            console.print(
                f"Against the fastest peer: [bold]{mean:.2f}x[/] (geometric mean), lowest {worst:.2f}x"
            )

    def _cells(self, result: Result) -> list[str]:
        ours, problem = result.ours, result.case.problem
        if isinstance(ours, Failure):
            return [f"[red]{ours.status}"]
        rate = (problem.operations or problem.nbytes) / ours.seconds / 1e9
        limit = f"{result.limit[1]:.0%} {result.limit[0]}" if result.limit else "-"
        peers = (_peer_cell(result, peer.name) for peer in self.peers)
        return [_speed(result, ours), _figure(rate), limit, *peers]


def new_table(figures: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Problem", overflow="fold")
    for title in figures:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def print_table(console: Console, table: Table) -> None:
    (console if console.is_terminal else Console(file=console.file, width=_UNBOUNDED)).print(table)


def _peer_cell(result: Result, name: str) -> str:
    timing = result.timings[name]
    if isinstance(timing, Failure):
        return "-" if timing.status == "unimplemented" else f"[yellow]{timing.status}"
    ratio = result.ratios[name]
    return f"{_speed(result, timing)} [{'green' if ratio >= 1 else 'red'}]{ratio:.2f}x"


def _speed(result: Result, timing: Timing) -> str:
    tokens = result.case.problem.rated_tokens
    return f"{_figure(tokens / timing.seconds)} tok/s" if tokens else duration(timing.seconds)


def duration(seconds: float) -> str:
    scale, unit = next((each for each in _TIME_UNITS if seconds >= each[0]), _TIME_UNITS[-1])
    return f"{_figure(seconds / scale)} {unit}"


def _figure(value: float) -> str:
    """About three significant digits, and never an exponent."""
    return f"{value:.{(value < 10) + (value < 100)}f}"


def _case_json(result: Result) -> dict[str, Any]:
    case = result.case
    limit, share = result.limit or (None, None)
    return {
        "driver": case.driver,
        "arguments": str(case),
        "name": case.name,
        "operations": case.problem.operations,
        "bytes": case.problem.nbytes,
        "tokens": case.problem.rated_tokens or None,
        "limit": limit,
        "share_of_limit": share,
        "ratios": result.ratios,
        "disturbed": result.is_disturbed,
        "contenders": {name: _timing_json(timing) for name, timing in result.timings.items()},
    }


def _timing_json(timing: Timing | Failure) -> dict[str, Any]:
    if isinstance(timing, Failure):
        return timing._asdict()
    rounds = [turn.seconds for turn in timing.turns]
    return {
        "status": "ok",
        "implementation": timing.implementation,
        "seconds": timing.seconds,
        "rounds": rounds,
    }
