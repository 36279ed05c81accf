"""What an operation takes, read from the signature of the function that builds it.

That function's parameters are the result's type, then the inputs, then by keyword the attributes. Optional
ones that several kinds share are an unpacked `TypedDict`.
"""

from __future__ import annotations

import functools
import inspect
import numbers
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tilework.errors import InvalidArguments
from tilework.graph.nodes import Node

Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Builder: TypeAlias = Callable[..., Node | Sequence[Node]]

_LARGEST = 2**63 - 1


class Schema(NamedTuple):
    inputs: range  # how many there may be
    types: Mapping[str, Any]  # of the attributes
    required: frozenset[str]

    def attributes(self, given: Mapping[str, object]) -> dict[str, Any]:
        """Checked, and as plain Python values."""
        if unknown := given.keys() - self.types.keys():
            known = ", ".join(self.types) or "none"
            raise InvalidArguments(f"unknown attribute {min(unknown)!r:.200}: it takes {known}")
        if missing := self.required - given.keys():
            raise InvalidArguments(f"the attribute {min(missing)} is required")
        return {name: _converted(name, value, self.types[name]) for name, value in given.items()}


@functools.cache
def schema(builder: Builder) -> Schema:
    _, *parameters = inspect.signature(builder, eval_str=True).parameters.values()
    inputs = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    attributes = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
    most = _LARGEST - 1 if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(inputs)
    types = {p.name: p.annotation for p in attributes}
    if parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        types |= typing.get_type_hints(*typing.get_args(parameters[-1].annotation))
    return Schema(
        range(sum(p.default is p.empty for p in inputs), most + 1),
        types,
        frozenset(p.name for p in attributes if p.default is p.empty),
    )


def _converted(name: str, value: Any, wanted: Any) -> Any:
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if origin is tuple and (isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1):
        return tuple(_converted(f"each of {name}", item, arguments[0]) for item in value)
    if origin is Literal and isinstance(value, str):
        for choice in arguments:
            if choice.lower() == value.lower():  # oneDNN's own files vary in case
                return choice
    if wanted is bool and isinstance(value, numbers.Integral | np.bool_) and value in (0, 1):
        return bool(value)
    is_small_integer = isinstance(value, numbers.Integral) and abs(int(value)) <= _LARGEST
    if wanted in (int, float) and (
        is_small_integer or (wanted is float and isinstance(value, float | np.floating))
    ):
        return wanted(value)
    expected = {bool: "True or False", int: "an integer", float: "a number"}.get(wanted) or (
        "a list" if origin is tuple else f"one of {', '.join(arguments)}"
    )
    raise InvalidArguments(f"{name} must be {expected}, got {value!r:.200}")
