"""The LLVM IR text under construction.

No optimisation pass runs on it, so the builder writes SSA form directly and shares repeated pure
instructions itself.
"""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from tilework.jit.platforms import platform_of
from tilework.jit.targets import Target


class Module:
    """The functions of one compilation unit, and the intrinsics that they call."""

    def __init__(self, target: Target, system: str) -> None:
        self.target, self.platform = target, platform_of(target.architecture, system)
        self.declarations: dict[str, str] = {}
        self.definitions: list[str] = []

    def text(self) -> str:
        # Without the width, LLVM splits 512-bit vectors on CPUs that prefer narrower ones.
        attributes = f'nounwind "min-legal-vector-width"="{32 * self.target.lanes}"'
        if self.target.has("neon"):  # scheduling for the default core, an in-order one, spills totals
            attributes += ' "tune-cpu"="neoverse-v2"'
        group = f"attributes #0 = {{ {attributes} {self.platform.attributes} }}"
        return "\n".join([*self.declarations.values(), *self.definitions, group, ""])


class Edge(NamedTuple):
    """A jump out of `block`, with the value that each variable had there."""

    block: str
    variables: dict[object, Any]


class Body:
    """The instructions of one function."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines: list[str] = []
        self.stack_slots: list[str] = []
        self.block = "entry"
        self.reachable = True
        self.variables: dict[object, Any] = {}
        self.computed: dict[str, str] = {}  # pure instructions that dominate this point
        self.loop_exits: list[tuple[str, list[Edge]]] = []
        self.last_branch: Any = None
        self._numbers = itertools.count()

    def fresh(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def effect(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def result(self, instruction: str) -> str:
        name = self.fresh()
        self.effect(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        if instruction not in self.computed:
            self.computed[instruction] = self.result(instruction)
        return self.computed[instruction]

    def begin(self, block: str, reachable: bool = True) -> None:
        self.lines.append(f"{block}:")
        self.block, self.reachable = block, reachable

    def leave(self, terminator: str) -> list[Edge]:
        """Ends the block. Returns the edge out of it, or none if nothing leads here."""
        self.effect(terminator if self.reachable else "unreachable")
        return [Edge(self.block, dict(self.variables))] if self.reachable else []

    def declare(self, name: str, returns: str, parameters: Sequence[str]) -> None:
        self.module.declarations[name] = f"declare {returns} @{name}({', '.join(parameters)})"


_module: ContextVar[Module] = ContextVar("module")
_body: ContextVar[Body] = ContextVar("body")


def body() -> Body:
    return _body.get()


def module() -> Module:
    return _module.get()


def target() -> Target:
    """The target of the code being traced."""
    return _module.get().target


@contextmanager
def tracing(cpu: Target, system: str = sys.platform) -> Iterator[Module]:
    """Collects the functions that are defined inside into a module."""
    token = _module.set(Module(cpu, system))
    try:
        yield _module.get()
    finally:
        _module.reset(token)


@contextmanager
def defining(name: str, returns: str, parameters: Sequence[str]) -> Iterator[Body]:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"{name!r} cannot name a function")
    function = Body(_module.get())
    token = _body.set(function)
    try:
        yield function
    finally:
        _body.reset(token)
    header = f"define {function.module.platform.convention} {returns} @{name}({', '.join(parameters)}) #0 {{"
    function.module.definitions += [header, "entry:", *function.stack_slots, *function.lines, "}"]
