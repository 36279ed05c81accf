"""Counts that users set, in a call or in the environment."""

import operator
import os

from tilework.errors import InvalidArguments


def count(name: str, value: int | str, low: int, high: int) -> int:
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
        if low <= number <= high:
            return number
    except (TypeError, ValueError):
        pass
    raise InvalidArguments(f"{name} must be a whole number from {low} to {high}, not {value!r}")


def count_from_environment(variable: str, default: int, low: int, high: int) -> int:
    return count(variable, os.environ.get(variable) or default, low, high)
