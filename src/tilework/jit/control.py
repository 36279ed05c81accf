"""Control flow that runs in the kernel. Python's own `for` and `if` run while tracing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple, Protocol, Self, TypeVar, overload

from tilework.jit.builder import Edge, body
from tilework.jit.values import Int, Truth, Value, as_value, constant, minimum
from tilework.layout import boolean


class Register(Protocol):
    """What a variable can hold: a value or a pointer."""

    name: str

    @property
    def type(self) -> str: ...

    def renamed(self, name: str) -> Self: ...


R = TypeVar("R", bound=Register)


class Var(Generic[R]):
    """A register that loops and branches may assign. It lives until the end of its block."""

    @overload
    def __init__(self: Var[Value], initial: Int) -> None: ...
    @overload
    def __init__(self, initial: R) -> None: ...
    def __init__(self, initial: R | Int) -> None:
        body().variables[self] = constant(initial) if isinstance(initial, int) else initial

    @property
    def value(self) -> R:
        current: R = body().variables[self]
        return current

    @value.setter
    def value(self, new: R | int) -> None:
        old = body().variables[self]
        register = constant(new, old.dtype, old.lanes) if isinstance(new, int) else new
        if register.type != old.type:
            raise TypeError(f"a variable of {old.type} cannot take {register.type}")
        body().variables[self] = register


def _phi(variable: object, edges: list[Edge]) -> str:
    sources = ", ".join(f"[{edge.variables[variable].name}, %{edge.block}]" for edge in edges)
    return f"phi {edges[0].variables[variable].type} {sources}"


class _Scope(NamedTuple):
    """What was known where a construct began, and is all that outlives it."""

    variables: dict[object, Register]
    computed: dict[str, str]

    @classmethod
    def here(cls) -> _Scope:
        return cls(dict(body().variables), dict(body().computed))

    def resume(self, block: str, edges: list[Edge]) -> None:
        """Continues in `block`, where `edges` meet."""
        function = body()
        function.begin(block, reachable=bool(edges))
        function.variables, function.computed = dict(self.variables), dict(self.computed)
        for variable in self.variables if edges else ():
            merged = edges[0].variables[variable]
            if any(edge.variables[variable].name != merged.name for edge in edges):
                merged = merged.renamed(function.result(_phi(variable, edges)))
            function.variables[variable] = merged


class _Rare(Value):
    """A condition that seldom holds."""


def rarely(condition: Value) -> Value:
    """Marks a condition, so that the block that it guards is laid out away from the usual path."""
    return _Rare(condition.name, boolean)


def _branch(condition: Truth, taken: str, skipped: str) -> list[Edge]:
    weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if isinstance(condition, _Rare) else ""
    return body().leave(f"br {as_value(condition, boolean)}, label %{taken}, label %{skipped}{weights}")


def _jump(block: str) -> list[Edge]:
    return body().leave(f"br label %{block}")


class _Branch(NamedTuple):
    """A finished `when`, kept so that an `otherwise` can reopen its empty second arm."""

    scope: _Scope
    second_arm: str
    entries: list[Edge]
    end: str
    first_arm_exits: list[Edge]
    lines: slice


@contextmanager
def when(condition: Truth) -> Iterator[None]:
    """Runs the block if `condition` holds."""
    if condition is True:
        yield
        return
    function, scope = body(), _Scope.here()
    first, second, end = (function.fresh(name) for name in ("then", "else", "end"))
    entries = _branch(condition, first, second)
    scope.resume(first, entries)
    yield
    exits, start = _jump(end), len(function.lines)
    scope.resume(second, entries)
    scope.resume(end, exits + _jump(end))
    function.last_branch = _Branch(scope, second, entries, end, exits, slice(start, len(function.lines)))


@contextmanager
def otherwise() -> Iterator[None]:
    """Runs the block if the `when` just before it did not."""
    function = body()
    branch: _Branch | None = function.last_branch
    if branch is None or branch.lines.stop != len(function.lines):
        raise SyntaxError("otherwise() must directly follow a when() block")
    del function.lines[branch.lines]
    branch.scope.resume(branch.second_arm, branch.entries)
    yield
    branch.scope.resume(branch.end, branch.first_arm_exits + _jump(branch.end))
    function.last_branch = None


@contextmanager
def repeat(until: Callable[[], Truth] | None = None) -> Iterator[None]:
    """Runs the block again and again: until a `break_if` or `return_`, or `until()` holds at its end."""
    function, scope = body(), _Scope.here()
    header, end = function.fresh("loop"), function.fresh("end")
    entries, exits = _jump(header), list[Edge]()
    function.begin(header, reachable=bool(entries))
    position = len(function.lines)
    carried = {var: value.renamed(function.fresh()) for var, value in scope.variables.items() if entries}
    function.variables.update(carried)
    function.loop_exits.append((end, exits))
    yield
    function.loop_exits.pop()
    last = _jump(header) if until is None else _branch(until(), end, header)
    phis = [f"  {phi.name} = {_phi(var, entries + last)}" for var, phi in carried.items()]
    function.lines[position:position] = phis
    scope.resume(end, exits if until is None else exits + last)


def break_if(condition: Truth) -> None:
    """Leaves the innermost loop if `condition` holds."""
    function = body()
    (end, exits), onward = function.loop_exits[-1], function.fresh("next")
    exits += _branch(condition, end, onward)
    function.begin(onward, function.reachable)


def loop(start: Int, stop: Int | None = None, step: Int = 1) -> Iterator[Value]:
    """Like `range` with a positive step. The body is traced once."""
    if stop is None:
        start, stop = 0, start
    with when(start < stop):
        index = Var(start)
        with repeat(until=lambda: index.value >= stop):
            yield index.value
            index.value += step


def blocks(start: Int, stop: Int, size: Int) -> Iterator[tuple[Value, Value]]:
    """Loops over a range in blocks of `size`, giving where each begins and its length."""
    for first in loop(start, stop, size):
        yield first, minimum(stop - first, size)


def return_(result: Register | int) -> None:
    """Leaves the function."""
    function = body()
    function.leave(f"ret {constant(result) if isinstance(result, int) else result}")
    function.begin(function.fresh("dead"), reachable=False)
