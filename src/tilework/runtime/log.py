"""`TILEWORK_VERBOSE`: one dial for everything that the library can tell about itself."""

import os
import sys

from tilework.errors import InvalidArguments

TOPICS = ("create", "exec", "dispatch", "compile", "ir", "asm", "perf")
_SHORTHANDS = {"": (), "0": (), "none": (), "1": ("exec",), "2": ("create", "exec"), "all": TOPICS[:4]}

topics: set[str] = set()


def choose(setting: str, name: str = "set_verbose") -> None:
    chosen: set[str] = set()
    for word in map(str.strip, setting.lower().split(",")):
        if word not in TOPICS and word not in _SHORTHANDS:
            raise InvalidArguments(
                f"{name}: unknown verbose topic {word!r}: choose from {', '.join(TOPICS)} or all"
            )
        chosen.update(_SHORTHANDS.get(word, (word,)))
    topics.clear()
    topics.update(chosen)


def write(*fields: object, seconds: float | None = None) -> None:
    timing = () if seconds is None else (f"{seconds * 1e3:.4g}",)
    sys.stderr.write(",".join(map(str, ("tilework_verbose", *fields, *timing))) + "\n")


choose(os.environ.get("TILEWORK_VERBOSE", ""), "TILEWORK_VERBOSE")
