"""Where a graph's time goes: each step of one run, as a table or as a Chrome trace."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from tilework.errors import InvalidArguments
from tilework.graph.executable import Timing


def printable(text: object) -> str:
    """A user's name, with line breaks and a terminal's control characters spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def _aligned(rows: Sequence[Sequence[str]], numeric: int) -> str:
    """The first `numeric` columns are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{'>' if index < numeric else '<'}{width}" for index, width in enumerate(widths)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)


class Profile:
    """The steps of one run."""

    def __init__(self, steps: Sequence[Timing]) -> None:
        self.steps = steps

    @classmethod
    def of(cls, run: Callable[[list[Timing]], object], repeats: int = 5) -> Profile:
        """The median of some runs that fill the list they are given, after one that loads the kernels."""
        runs: list[list[Timing]] = [[] for _ in range(1 + max(repeats, 1))]
        for timings in runs:
            run(timings)
        profiles = sorted(map(cls, runs[1:]), key=lambda profile: profile.seconds)
        return profiles[len(profiles) // 2]

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def table(self, by: str = "step") -> str:
        """A row for each "step" in order, or for each "operation" or "kernel" with the slowest first."""
        columns = {
            "step": ("operation", "result", "kernel"),
            "operation": ("operation",),
            "kernel": ("kernel",),
        }
        if by not in columns:
            raise InvalidArguments(f"table: by={by!r} must be one of {', '.join(columns)}")
        steps = [([_fields(step)[column] for column in columns[by]], step.seconds) for step in self.steps]
        rows = [(index, seconds, names) for index, (names, seconds) in enumerate(steps)]
        if by != "step":
            groups = defaultdict(list)
            for (name,), seconds in steps:
                groups[name].append(seconds)
            rows = sorted(((len(g), sum(g), [name]) for name, g in groups.items()), key=lambda row: -row[1])
        total = self.seconds
        rows.append((len(steps), total, ["total", *[""] * (len(columns[by]) - 1)]))
        cells = [
            [str(number), f"{seconds * 1e6:,.1f}", f"{seconds / (total or 1):.1%}", *map(printable, names)]
            for number, seconds, names in rows
        ]
        return _aligned([["step" if by == "step" else "steps", "us", "share", *columns[by]], *cells], 3)

    def __str__(self) -> str:
        return self.table()

    def chrome_trace(self, path: str | os.PathLike[str] | None = None) -> str:
        """JSON for Perfetto or chrome://tracing, which is also written to `path` if that is given."""
        origin = self.steps[0].start if self.steps else 0
        events = [
            {"name": step.node.op.name, "ph": "X", "pid": 0, "tid": 0, "args": _fields(step)}
            | {"ts": (step.start - origin) * 1e6, "dur": step.seconds * 1e6}
            for step in self.steps
        ]
        text = json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
        if path is not None:
            Path(path).write_text(text)
        return text


def _fields(step: Timing) -> dict[str, str]:
    return {"operation": step.node.op.name, "result": str(step.node.type), "kernel": step.kernel or "python"}
