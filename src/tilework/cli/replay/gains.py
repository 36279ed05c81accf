"""What a log's problems would take with Tilework, each and in all."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rich.console import Console
from rich.text import Text

from tilework.cli.bench.race import Settings, Timing
from tilework.cli.bench.report import duration, new_table, print_table
from tilework.cli.bench.run import measure
from tilework.cli.cases import Case
from tilework.cli.contenders.contender import Peer
from tilework.cli.contenders.ours import Tilework
from tilework.cli.outcome import Failure
from tilework.cli.replay.log import Log
from tilework.cli.replay.translation import case_of
from tilework.cli.words import BadInput


class Row(NamedTuple):
    """The times are those of one call."""

    arguments: str
    calls: int
    logged: float  # the median, since a first call also warms caches
    onednn: float | None  # as timed beside ours
    tilework: float
    is_disturbed: bool

    @property
    def before(self) -> float:
        return self.logged if self.onednn is None else self.onednn

    @property
    def saved(self) -> float:
        return self.calls * (self.before - self.tilework)


@dataclass
class Gains:
    rows: list[Row]
    unsupported: Counter[str]  # executions, by the reason
    unsupported_seconds: float
    threads: int
    logged_threads: int | None

    @classmethod
    def of(cls, log: Log, peers: Sequence[Peer], settings: Settings) -> Gains:
        gains = cls([], Counter(log.unread), 0.0, settings.threads, log.threads)
        cases: dict[str, tuple[Case, list[float]]] = {}
        for execution, seconds in log.seconds.items():
            try:
                case = case_of(execution)
            except BadInput as reason:
                gains._leave_out(f"{execution.kind}: {reason}", seconds)
            else:
                cases.setdefault(f"{case.driver} {case}", (case, []))[1].extend(seconds)
        if not cases:
            return gains
        report = measure(
            [case for case, _ in cases.values()], Tilework("primitive"), peers, settings, limits=()
        )
        for (label, (_, seconds)), result in zip(cases.items(), report.results, strict=True):
            if isinstance(ours := result.ours, Failure):
                gains._leave_out(f"{label}: {ours.status}: {ours.reason}", seconds)
                continue
            again = (
                timing.seconds for peer in peers if isinstance(timing := result.timings[peer.name], Timing)
            )
            times = statistics.median(seconds), next(again, None), ours.seconds
            if peers and times[1] is None:  # its logged time would not be comparable with the other rows
                gains._leave_out(f"{label}: the oneDNN here could not run it", seconds)
                continue
            gains.rows.append(Row(label, len(seconds), *times, result.is_disturbed))
        gains.rows.sort(key=lambda row: -row.saved)
        return gains

    def _leave_out(self, reason: str, seconds: Sequence[float]) -> None:
        self.unsupported[reason] += len(seconds)
        self.unsupported_seconds += len(seconds) * statistics.median(seconds)

    @property
    def totals(self) -> tuple[float, float]:
        """Before and after. What is not supported counts on both sides as it was logged."""
        before = sum(row.calls * row.before for row in self.rows) + self.unsupported_seconds
        return before, before - sum(row.saved for row in self.rows)

    def as_json(self) -> dict[str, Any]:
        return {
            "threads": self.threads,
            "logged_threads": self.logged_threads,
            "problems": [row._asdict() for row in self.rows],
            "unsupported": dict(self.unsupported),
            **dict(zip(("seconds_before", "seconds_after"), self.totals, strict=True)),
        }

    def print(self, console: Console) -> None:
        table = new_table(["Calls", "Logged", "oneDNN here", "Tilework", "Gain", "Saved"])
        for row in self.rows:
            times = (duration(each) if each is not None else "-" for each in row[2:5])
            gain = f"[{'green' if row.saved >= 0 else 'red'}]{row.before / row.tilework:.2f}x"
            saved = "-" * (row.saved < 0) + duration(abs(row.saved))
            table.add_row(
                Text(row.arguments + " *" * row.is_disturbed), f"{row.calls:,}", *times, gain, saved
            )
        print_table(console, table)
        notes = [f"Not supported ({count:,}): {reason}" for reason, count in self.unsupported.most_common()]
        if any(row.is_disturbed for row in self.rows):
            notes.append("* Threads had to wait for cores: do not trust these rows, or the total.")
        if any(row.onednn is None for row in self.rows):
            notes.append("oneDNN was not found, so the gains are over the log, which flatters Tilework.")
            if self.logged_threads not in (None, self.threads):
                notes.append(f"The log had {self.logged_threads} threads, and this run {self.threads}.")
        (before, after), calls = self.totals, sum(row.calls for row in self.rows)
        if after > 0:
            notes.append(
                f"In all: {duration(before)} would become {duration(after)} ({before / after:.2f}x), "
                f"with {calls:,} of {calls + self.unsupported.total():,} executions replayed"
            )
        for note in notes:
            console.print(Text(note), soft_wrap=True)
