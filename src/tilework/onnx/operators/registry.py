"""The table of operators.

An operator is a function of a `Site`, its inputs in order, and its attributes by name, with the standard's
defaults filled in. So one parameter serves both where an opset has turned an attribute into an input. It
returns a value, a list of values, a list of instructions to run instead, or NotImplemented to be expanded
from its body.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from tilework.onnx import schemas
from tilework.onnx.loops import LOOPS
from tilework.onnx.program import Instruction

F = TypeVar("F", bound=Callable[..., Any])

MICROSOFT = "com.microsoft."
_READS_NIBBLES = ("DequantizeLinear",)


class Operator(NamedTuple):
    function: Callable[..., Any]
    parameters: frozenset[str]

    def strangers(self, instruction: Instruction) -> list[str]:
        """The attributes that it does not know, and so must not pass over."""
        return sorted(instruction.attributes.keys() - self.parameters)


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, like: Callable[..., Any] | None = None) -> Callable[[F], F]:
    """Its attributes are the parameters of the function, and of `like`, to which it passes the rest."""

    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, _described(function, like or function)))
        return function

    return register


def _described(*functions: Callable[..., Any]) -> Operator:
    return Operator(
        functions[0], frozenset(name for f in functions for name in inspect.signature(f).parameters)
    )


def objections(instruction: Instruction) -> Iterator[str]:
    """Why it cannot run, as far as that shows before the types of its inputs are known."""
    name, schema = instruction.operator, instruction.schema
    if any(x and x.is_nibbles for x in instruction.inputs) and name not in _READS_NIBBLES:
        yield f"{name} on 4-bit integers"
    if schema and schemas.has_body(schema):
        return
    if (found := _described(LOOPS[name]) if name in LOOPS else OPERATORS.get(name)) is None:
        yield name
    elif name == "Scan" and schema and schema.since_version < 9:
        yield "Scan before opset 9"
    else:
        yield from (f"{name} with the attribute {attribute}" for attribute in found.strangers(instruction))
