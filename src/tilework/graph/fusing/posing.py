"""A stand-in shows the traced code what it replaces, and shows the compiler what it is.

Hashing, printing and `isinstance` have no hook but the object itself, so the stand-in looks at who is asking.
"""

from __future__ import annotations

import sys
from types import CodeType

from tilework.graph.fusing import trace
from tilework.graph.fusing.reach import package_of
from tilework.layout.sizes import Size

_GO_BETWEENS = sys.stdlib_module_names | {"numpy"}


def asking_code() -> CodeType | None:
    """The traced code that has called the caller, or None if Tilework has."""
    if not trace.is_active():
        return None
    frame = sys._getframe(2)
    while (package := package_of(frame.f_globals)) in _GO_BETWEENS and frame.f_back:
        frame = frame.f_back
    return None if package == "tilework" else frame.f_code


class Length(Size):
    """A symbolic size. Traced code that hashes or prints it gets an int's answer, and so pins it."""

    def __hash__(self) -> int:
        return hash(int(self)) if asking_code() else super().__hash__()

    def __repr__(self) -> str:
        return repr(int(self)) if asking_code() else super().__repr__()

    def __str__(self) -> str:
        return str(int(self)) if asking_code() else super().__str__()

    def __format__(self, specification: str) -> str:
        return format(int(self), specification) if asking_code() else super().__format__(specification)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int if asking_code() else Length
