"""Kernel parameters as nested tuples, part constant and part run-time.

A template is such a tuple with `RUNTIME` where a number arrives at run time and `ADDRESS` where a
pointer does. Everything else in it is compiled in, so the template is also the class of problem
that a kernel serves. Only the run-time leaves travel, as consecutive words.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

from tilework.jit.pointers import WORD, Pointer, stack
from tilework.layout import RUNTIME

T = TypeVar("T")


class _Address(Pointer):
    def __repr__(self) -> str:
        return "ADDRESS"


ADDRESS: Pointer = _Address("")


def runtime_leaves(template: T, filled: T) -> Iterator[Any]:
    """What `filled` holds at each run-time place of `template`, in order."""
    if isinstance(template, tuple):
        for part, filled_part in zip(template, filled, strict=True):  # type: ignore[call-overload]
            yield from runtime_leaves(part, filled_part)
    elif template is ADDRESS or template == RUNTIME:
        yield filled


def stash(template: T, filled: T) -> Pointer:
    """Writes the run-time leaves to the stack, for a callee to `fetch`."""
    leaves = list(runtime_leaves(template, filled))
    words = stack(WORD * len(leaves))
    for index, leaf in enumerate(leaves):
        words.word(index).store(leaf)
    return words


def fetch(template: T, words: Pointer) -> T:
    """The template with its run-time leaves loaded from `words`."""
    places = map(words.word, itertools.count())

    def fill(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple.__new__(type(part), [fill(item) for item in part])
        if part is ADDRESS:
            return next(places).load_pointer()
        return next(places).load() if part == RUNTIME else part

    filled: T = fill(template)
    return filled
