"""Checks of a caller's options. A refusal names the operation, the argument and the value."""

import math
import numbers
import sys
from collections.abc import Collection, Iterable
from typing import NoReturn, TypeVar

from tilework.errors import InvalidArguments
from tilework.layout import DataType, DataTypeLike, data_type

T = TypeVar("T")

SEQUENCES = list, tuple  # these need no check, whose call would show beside a small operation


def _between(least: float, most: float) -> str:
    if least == -math.inf:
        return ""
    return f" from {least} up" if most == math.inf else f" from {least} to {most}"


class Checking:
    """Each check gives back its value in a plain type, or calls `fail`."""

    def fail(self, reason: str) -> NoReturn:
        raise NotImplementedError

    def choice(self, name: str, value: str, known: Collection[str]) -> str:
        if not isinstance(value, str) or value not in known:
            self.fail(f"unknown {name} {value!r}: choose from {', '.join(known)}")
        return value

    def real(self, name: str, value: float, least: float = -math.inf, most: float = math.inf) -> float:
        overflows = isinstance(value, int) and abs(value) > sys.float_info.max
        if overflows or not isinstance(value, numbers.Real) or not least <= float(value) <= most:
            self.fail(f"{name} must be a number{_between(least, most)}, got {value!r}")
        return float(value)

    def integer(self, name: str, value: int, least: int, most: float = math.inf) -> int:
        if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
            self.fail(f"{name} must be an integer{_between(least, most)}, got {value!r}")
        return int(value)

    def dtype(self, name: str, value: DataTypeLike) -> DataType:
        try:
            return data_type(value)
        except InvalidArguments as reason:
            self.fail(f"{name}: {reason}")

    def sequence(self, name: str, value: Iterable[T]) -> tuple[T, ...]:
        try:
            items = iter(value)
        except TypeError:
            self.fail(f"{name} must be a sequence, got {value!r:.200}")
        return tuple(items)


class Checks(Checking):
    def __init__(self, operation: str) -> None:
        self.operation = operation

    def fail(self, reason: str) -> NoReturn:
        raise InvalidArguments(f"{self.operation}: {reason}")
