"""Engines, streams and events. On the CPU, work is complete when the call that started it returns."""

from __future__ import annotations

from tilework import jit
from tilework.errors import InvalidArguments, Unimplemented
from tilework.runtime import gate, log


class Engine:
    """A device that primitives run on."""

    __slots__ = ("index", "kind")

    def __init__(self, kind: str = "cpu", index: int = 0) -> None:
        if kind == "gpu":
            raise Unimplemented("there is no GPU engine")
        if (kind, index) != ("cpu", 0):
            raise InvalidArguments(f"unknown engine {kind!r} with index {index!r}: there is only 'cpu', 0")
        self.kind, self.index = kind, index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Engine) and (self.kind, self.index) == (other.kind, other.index)

    def __hash__(self) -> int:
        return hash((self.kind, self.index))

    def __repr__(self) -> str:
        return f"Engine({self.kind!r})"


CPU = Engine()


class Event:
    """The completion of one execution."""

    __slots__ = ()

    @property
    def done(self) -> bool:
        return True

    def wait(self) -> None:
        """Returns when the work is complete."""


class Stream:
    """A queue of executions on one engine, which run in order."""

    __slots__ = ("engine",)

    def __init__(self, engine: Engine = CPU) -> None:
        if not isinstance(engine, Engine):
            raise InvalidArguments(f"a stream needs an Engine, got {engine!r}")
        self.engine = engine

    def wait(self) -> None:
        """Returns when all the work submitted so far is complete."""


def set_max_isa(name: str) -> None:
    """Caps the instruction set of all that is planned from now on, as `TILEWORK_MAX_ISA` does."""
    jit.cap_target(str(name))
    gate.forget_recipes()


def set_verbose(topics: str | int) -> None:
    """Chooses what is logged to standard error, as `TILEWORK_VERBOSE` does."""
    log.choose(str(topics))
    gate.forget_recipes()
