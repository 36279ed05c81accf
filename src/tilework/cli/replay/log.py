"""Reads the executions out of a program's output. Any other line is passed over."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tilework.cli.words import BadInput

# Before the operation come, in some versions, a version, a timestamp and a component.
_EXECUTION = re.compile(
    r"(?:onednn|dnnl)_verbose,(?:v\d+,)?(?:[\d.]+,)?(?:([a-z]+),)?exec(?::\w+)?,(\w+),(.*)"
)
_THREADS = re.compile(r"_verbose,(?:[\w.]+,){0,3}info,cpu,runtime:\w+,nthr:(\d{1,5})\b")
_MILLISECONDS = re.compile(r"\d{1,12}(?:\.\d+)?(?:e[-+]?\d{1,2})?")
_FIELDS = 8


class Execution(NamedTuple):
    """The fields of a line that say what was computed."""

    kind: str
    propagation: str
    tensors: str
    attributes: str
    auxiliary: str
    problem: str


@dataclass
class Log:
    seconds: dict[Execution, list[float]] = field(default_factory=lambda: defaultdict(list))
    unread: Counter[str] = field(default_factory=Counter)  # executions, by the reason
    threads: int | None = None

    @classmethod
    def read(cls, path: Path) -> Log:
        log = cls()
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as lines:
                for line in lines:
                    log._add(line)
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from None
        if not (log.seconds or log.unread):
            raise BadInput(f"{path} has no execution by oneDNN: save a run with ONEDNN_VERBOSE=1, in UTF-8")
        return log

    def _add(self, line: str) -> None:
        if not (found := _EXECUTION.search(line)):
            self.threads = int(threads[1]) if (threads := _THREADS.search(line)) else self.threads
            return
        component, engine, fields = found[1] or "primitive", found[2], found[3].split(",")
        if component != "primitive":
            self.unread[f"a {component} line does not describe one primitive"] += 1
        elif engine != "cpu":
            self.unread[f"it ran on the engine {engine}"] += 1
        elif len(fields) != _FIELDS or not _MILLISECONDS.fullmatch(fields[-1].strip()):
            self.unread["the line is cut short, or mixed with other output"] += 1
        else:
            kind, _, *rest, milliseconds = map(str.strip, fields)
            self.seconds[Execution(kind, *rest)].append(float(milliseconds) / 1000)
