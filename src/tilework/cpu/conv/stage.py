"""The two plain kinds of kernel: a stage that a driver calls, and a step that is one parallel loop."""

from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from tilework import jit
from tilework.cpu import sharing
from tilework.jit import Int, Pointer, Value
from tilework.runtime.steps import Frame, PlainKernel

Arguments = TypeVar("Arguments")


@dataclass(frozen=True)
class Stage(Generic[Arguments]):
    """It does a block of a driver's work."""

    template: Arguments

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            self.run(jit.fetch(self.template, arguments))

    def run(self, block: Arguments) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Pieces(PlainKernel, Generic[Arguments]):
    """A step whose tasks each take a piece of one of several equally long runs."""

    template: Arguments
    per_task: ClassVar[int]

    def extent(self, parameters: Arguments) -> tuple[Int, Int]:
        """The number of runs, and their length."""
        raise NotImplementedError

    def cycles(self, parameters: Arguments, lanes: int) -> Int:
        raise NotImplementedError

    def run(self, parameters: Arguments, number: Value, first: Value, stop: Int) -> None:
        raise NotImplementedError

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(words: Pointer, place: Pointer) -> None:
            parameters, frame = jit.fetch(self.template, words), Frame(place)
            threads = sharing.threads_for(self.cycles(parameters, jit.target().lanes), frame.threads)
            runs, length = self.extent(parameters)

            @frame.parallel(runs * jit.ceil_div(length, self.per_task), threads, self.template, parameters)
            def piece(parameters: Arguments, task: Value, thread: Value) -> None:
                _, length = self.extent(parameters)
                pieces = jit.ceil_div(length, self.per_task)
                first = task % pieces * self.per_task
                self.run(parameters, task // pieces, first, jit.minimum(first + self.per_task, length))
