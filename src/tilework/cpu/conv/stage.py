"""A kernel that a driver calls for each block of its work."""

from typing import Generic, TypeVar

from tilework import jit
from tilework.frozen import frozen
from tilework.jit import Pointer

Arguments = TypeVar("Arguments")


@frozen
class Stage(Generic[Arguments]):
    template: Arguments

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            self.run(jit.fetch(self.template, arguments))

    def run(self, block: Arguments) -> None:
        raise NotImplementedError
