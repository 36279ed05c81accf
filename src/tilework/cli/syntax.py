"""The values of benchdnn's options, as types that carry their own parser.

A driver declares an option by giving its `parse` function a keyword argument of one of these types.
"""

import math
import re
from collections.abc import Callable
from typing import Annotated, TypeVar

from tilework import layout
from tilework.errors import InvalidArguments

T = TypeVar("T")


def integer(text: str) -> int:
    if not re.fullmatch(r"[0-9]+", text):
        raise InvalidArguments(f"{text!r} is not a non-negative integer")
    return int(text)


def real(text: str) -> float:
    try:
        if not math.isnan(value := float(text)):
            return value
    except ValueError:
        pass
    raise InvalidArguments(f"{text!r} is not a number")


def dims(text: str) -> tuple[int, ...]:
    """A shape, such as `8x64x32`."""
    if not re.fullmatch(r"[0-9]+(x[0-9]+)*", text):
        raise InvalidArguments(f"{text!r} is not a shape such as 8x64x32")
    return tuple(map(int, text.split("x")))


def shapes(text: str) -> list[tuple[int, ...]]:
    return [*map(dims, text.split(":"))]


def sizes(text: str, keys: tuple[str, ...]) -> dict[str, int]:
    """Named sizes in any order, such as `mb2_ic768oc64`."""
    if not re.fullmatch(rf"(?:_?(?:{'|'.join(keys)})[0-9]+)+_?", text):
        raise InvalidArguments(f"{text!r} is not a run of sizes named {', '.join(keys)}")
    return {key: int(size) for key, size in re.findall(r"([a-z]+)([0-9]+)", text)}


def take_real(text: str, key: str, default: float) -> tuple[str, float]:
    """The text without a named number such as `beta0.75`, and that number."""
    found = re.search(rf"{key}([0-9.]+(?:e-?[0-9]+)?)", text)
    return (text.replace(found[0], "", 1), real(found[1])) if found else (text, default)


def fields(text: str, most: int, separator: str = ":") -> list[str]:
    """Exactly `most` fields, of which those left out are empty."""
    given = text.split(separator)
    if len(given) > most:
        raise InvalidArguments(f"{text!r} has more than {most} fields")
    return given + [""] * (most - len(given))


def one_of(*choices: str) -> Callable[[str], str]:
    def choose(text: str) -> str:
        if text not in choices:
            raise InvalidArguments(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return choose


def one_of_any_case(*choices: str) -> Callable[[str], str]:
    """benchdnn writes algorithms in capitals, and accepts them in small letters too."""
    return lambda text: one_of(*choices)(text.lower())


def each(parse: Callable[[str], T]) -> Callable[[str], tuple[T, ...]]:
    """A value for each of several arguments, joined by colons."""
    return lambda text: tuple(map(parse, text.split(":")))


def data_type(text: str) -> str:
    dtype = layout.data_type(text)
    if dtype.kind == "bool":
        raise InvalidArguments(f"there is no test data of type {dtype}")
    return dtype.name


def _three_types(text: str) -> tuple[str, ...]:
    names = each(data_type)(text)
    if len(names) not in (1, 3):
        raise InvalidArguments(f"{text!r} is neither one type nor src:weights:dst")
    return names if len(names) == 3 else names * 3


def _optional_type(text: str) -> str | None:
    return None if text == "undef" else data_type(text)


def _two_masks(text: str) -> tuple[int, ...]:
    return tuple(integer(mask or "0") for mask in fields(text, 2))


Integer = Annotated[int, integer]
Tag = Annotated[str, str]  # a tag means nothing until the rank is known
Type = Annotated[str, data_type]
Real = Annotated[float, real]
Reals = Annotated[tuple[float, ...], each(real)]
Tags = Annotated[tuple[str, ...], each(str)]
Types = Annotated[tuple[str, ...], each(data_type)]
OptionalType = Annotated[str | None, _optional_type]
ThreeTypes = Annotated[tuple[str, str, str], _three_types]
TwoMasks = Annotated[tuple[int, int], _two_masks]
