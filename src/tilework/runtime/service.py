"""Native code that serves the whole process: the allocator, the thread pool and the call gate.

A service has one static record, which holds its state and the outside functions that it calls.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tilework import forking, jit
from tilework.runtime import kernels

State = TypeVar("State", bound=jit.Record)

_starting = forking.renewed(threading.RLock())


class Service(Generic[State]):
    """Loaded on first use, and never unloaded: threads and arrays that outlive the module still call it."""

    def __init__(
        self,
        name: str,
        state: type[State],
        trace: Callable[[str, State], None],
        initial: Callable[[], dict[str, int]],
    ) -> None:
        self.name, self._state, self._trace, self._initial = name, state, trace, initial
        self._library: jit.Library | None = None
        self._addresses: dict[str, int] = {}

    def __repr__(self) -> str:
        return self.name

    def define(self, symbol: str) -> None:
        self._trace(symbol, self._state(jit.static("state", self._state.nbytes)))

    @property
    def is_loaded(self) -> bool:
        return self._library is not None

    def address(self, symbol: str = "") -> int:
        """Where a function is: by default, the entry point."""
        if symbol in self._addresses:
            return self._addresses[symbol]
        with _starting:
            if self._library is None:
                library = kernels.load(self, jit.GENERIC)
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
                self._words: Any = ctypes.cast(library.address("state"), ctypes.POINTER(ctypes.c_int64))
                self.update(**self._initial())
                self._library = library
        self._addresses[symbol] = self._library.address(symbol or kernels.symbol(self, jit.GENERIC))
        return self._addresses[symbol]

    def update(self, **fields: int) -> None:
        """Sets fields of a loaded service's state, in the order given."""
        for name, value in fields.items():
            self._words[self._state.index(name)] = value

    def reset(self, *names: str) -> None:
        for name in names:
            field = self._state.fields[name]
            ctypes.memset(self.field_address(name), 0, field.count * field.dtype.itemsize)

    def field(self, name: str) -> int:
        return int(self._words[self._state.index(name)])

    def field_address(self, name: str) -> int:
        return ctypes.addressof(self._words.contents) + self._state.fields[name].offset
