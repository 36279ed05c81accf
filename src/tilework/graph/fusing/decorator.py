"""The function that `tw.fuse` returns. On a repeated call it runs a few checks, and then the gate."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from tilework.errors import InvalidArguments
from tilework.graph import drawing
from tilework.graph.fusing import environment, results, trace
from tilework.graph.fusing.environment import MISS, Environment
from tilework.graph.fusing.program import Bound, Program, Untraceable, bind_live
from tilework.graph.profile import Profile
from tilework.runtime.lru import LruCache

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

_MOST_STRUCTURES = 64  # of environments, for one function's code


class Fused(Protocol[P, R]):
    def __call__(self, *args: P.args, **keywords: P.kwargs) -> R: ...

    def profile(self, *args: P.args, **keywords: P.kwargs) -> Profile:
        """Calls it several times, and gives the time of each step."""

    def draw(self, *args: Any, after: str | None = None, **keywords: Any) -> str:
        """Graphviz source for the graph of this call as it runs, or `after` a pass, or for its "source"."""


class _Programs:
    """Those of all the functions that share one code, such as a closure that is made in a loop."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.latest: list[Program] = []  # the most recently made comes first

    def find(self, function: Callable[..., Any], args: Any, keywords: Any) -> tuple[Program, Any]:
        for program in self.latest:
            if (leaves := program.leaves(function, args, keywords)) is not MISS:
                return program, leaves
        program = Program(self.name, Environment(function, args, keywords))
        leaves = program.leaves(function, args, keywords)
        if leaves is MISS:  # a property never gives the same twice
            program.is_live = True
        else:
            self.latest = [program, *self.latest[: _MOST_STRUCTURES - 1]]
        return program, leaves

    def bind(self, function: Callable[..., Any], args: Any, keywords: Any) -> Bound:
        program, leaves = self.find(function, args, keywords)
        try:
            return program.bind(leaves)
        except Untraceable:
            pass
        return bind_live(self.name, function, args, keywords)

    def call(self, function: Callable[..., Any], args: Any, keywords: Any, failed: Program | None) -> Any:
        """For a new structure, or for a program that has `failed` to trace."""
        if trace.is_active():
            return function(*args, **keywords)
        if failed is None:
            failed, _ = self.find(function, args, keywords)
            try:
                if (result := failed.read(function, args, keywords)) is not MISS:
                    return result
            except Untraceable:
                pass
        bound = bind_live(self.name, function, args, keywords)
        failed.is_live = True
        return results.filled(bound.form, bound.binding.run())


_programs: LruCache[_Programs] = LruCache(512)


def fuse(function: Callable[P, R]) -> Fused[P, R]:
    """Traces a function of arrays into a graph, which then runs as one native call for any batch and length.

    It may use Tilework's array functions, operators, NumPy's ufuncs, reductions, views and slices. The arrays
    and floats that it captures are operands, read afresh on every call.
    """
    if not callable(function):
        raise InvalidArguments(f"fuse: expected a function, got {function!r:.200}")
    code: CodeType | type = getattr(function, "__code__", type(function))
    name = getattr(function, "__name__", "fuse")
    programs = _programs.get(code) or _programs.put(code, _Programs(name))

    @functools.wraps(function, updated=())
    def fused(*args: Any, **keywords: Any) -> Any:
        failed = None
        try:
            for program in programs.latest:
                if (result := program.read(function, args, keywords)) is not MISS:
                    return result
        except Untraceable as refusal:
            failed = refusal.program
        return programs.call(function, args, keywords, failed)

    def profile(*args: Any, **keywords: Any) -> Profile:
        binding = programs.bind(function, args, keywords).binding
        return Profile.of(lambda timings: binding.run(timings=timings))

    def draw(*args: Any, after: str | None = None, **keywords: Any) -> str:
        return drawing.draw(programs.bind(function, args, keywords).translation, after)

    environment.wrappers.add(cast(Any, fused).__code__)
    vars(fused).update(profile=profile, draw=draw)
    return cast(Fused[P, R], fused)
