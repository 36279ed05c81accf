"""A kernel that a driver calls for each block of its work."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from tilework import jit
from tilework.jit import Pointer

Arguments = TypeVar("Arguments")


@dataclass(frozen=True)
class Stage(Generic[Arguments]):
    template: Arguments

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            self.run(jit.fetch(self.template, arguments))

    def run(self, block: Arguments) -> None:
        raise NotImplementedError
