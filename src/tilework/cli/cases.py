"""Turns benchdnn's arguments into problems: options hold until changed, and comma lists multiply out."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, get_type_hints

from tilework.cli.drivers import DRIVERS
from tilework.cli.problem import Problem
from tilework.cli.words import BadInput, Word, expand
from tilework.errors import InvalidArguments, Unimplemented

_ENDLESS_NUMBER = re.compile(r"\d{80}")  # `int` and `float` raise errors of their own on longer ones


@dataclass(frozen=True)
class Case:
    """A problem, and the arguments that would run it alone."""

    driver: str
    options: tuple[str, ...]
    descriptor: str
    name: str
    problem: Problem

    def __str__(self) -> str:
        return " ".join((*self.options, self.descriptor))


class _Choice(NamedTuple):
    """One entry of an option's comma list. An empty entry has no text, and leaves the default."""

    keyword: str
    text: str
    value: Any


def read_cases(arguments: Sequence[str]) -> list[Case]:
    """All the cases of a driver and its arguments, so that every mistake is found before anything runs."""
    driver, *rest = arguments or [""]
    if driver not in DRIVERS:
        raise BadInput(f"expected a driver ({', '.join(DRIVERS)}), not {driver!r}")
    settings: dict[str, list[_Choice]] = {}
    cases: list[Case] = []
    for word in expand(map(Word, _options_first(rest))):
        with word.blamed():
            if _ENDLESS_NUMBER.search(word.text):
                raise InvalidArguments("a number has too many digits")
            if word.text == "--reset":
                settings.clear()
            elif driver == "graph" and _keyword(word.text) == "case":  # a file is named from its batch file
                name, equals, path = word.text.partition("=")
                path = str(word.file.parent / path) if word.file and path else path
                cases += _multiply(driver, name + equals + path, settings)
            elif not word.text.startswith("-"):
                cases += _multiply(driver, word.text, settings)
            elif word.text != f"--{driver}":  # benchdnn's batch files may name their driver
                choices = _choices(driver, word.text)
                settings[choices[0].keyword] = choices
    if not cases:
        raise BadInput(f"no {driver} problem given; name one, or a list of them with --batch=FILE")
    return cases


def options_of(driver: str) -> dict[str, Callable[[str], Any]]:
    """A driver's options are the keyword arguments of its `parse`, annotated with their parsers."""
    hints = get_type_hints(DRIVERS[driver], include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}


def _keyword(option: str) -> str:
    return option.partition("=")[0].removeprefix("--").replace("-", "_")


def _options_first(arguments: Sequence[str]) -> list[str]:
    """Options after the last problem would do nothing in benchdnn; here they apply to every problem."""
    leading, trailing = list(arguments), list[str]()
    while leading and leading[-1].startswith("-") and _keyword(leading[-1]) not in ("batch", "case"):
        trailing.insert(0, leading.pop())
    for option in trailing:
        if _keyword(option) in map(_keyword, leading):
            raise BadInput(f"{option}: no problem follows this option")
    return trailing + leading


def _choices(driver: str, option: str) -> list[_Choice]:
    name, equals, values = option.partition("=")
    keyword, parsers = _keyword(option), options_of(driver)
    if keyword == "batch":
        raise InvalidArguments("write it as --batch=FILE")
    if keyword not in parsers:
        known = ", ".join("--" + known.replace("_", "-") for known in parsers)
        raise InvalidArguments(f"unknown option; {driver} takes {known}")
    if not equals:
        raise InvalidArguments(f"write it as {name}=VALUE")
    return [
        _Choice(keyword, f"{name}={text}", parsers[keyword](text)) if text else _Choice(keyword, "", None)
        for text in values.split(",")
    ]


def _multiply(driver: str, text: str, settings: dict[str, list[_Choice]]) -> Iterator[Case]:
    descriptor, _, name = (text, "", "") if driver == "graph" else text.partition("n")
    descriptor = descriptor.removesuffix("_") if name else descriptor
    for combination in itertools.product(*settings.values()):
        given = [choice for choice in combination if choice.text]
        problem = DRIVERS[driver](descriptor or text, **{choice.keyword: choice.value for choice in given})
        with suppress(Unimplemented):  # that is a result to report, not a mistake in the input
            problem.primitive_desc()
        yield Case(driver, tuple(choice.text for choice in given), descriptor, name.strip('"'), problem)
