"""What the driver asks of a method, and what it hands to the method's stages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tilework import jit
from tilework.cpu.conv.gradient.streams import ANY_STREAM, Stream
from tilework.cpu.conv.problem import Problem
from tilework.jit import ADDRESS, WORD, Int, Pointer, Value, View
from tilework.layout import RUNTIME, DataType, f32, s32, s64
from tilework.runtime.kernels import Kernel


class Span(NamedTuple):
    first: Int
    length: Int

    @property
    def stop(self) -> Int:
        return self.first + self.length


class Size(NamedTuple):
    rows: Int
    columns: Int


class Extent(NamedTuple):
    """Of a whole problem."""

    items: Int
    groups: Int
    points: Int
    size: Size


class Block(NamedTuple):
    """The arguments of every stage. The problem's one result is diff_dst, which is only read."""

    problem: Problem  # its images and weights start at the group
    items: Span
    rows: Span
    columns: Span
    adds: Int  # whether earlier items have left their sums in `totals`
    padding: Pointer
    table: View
    left: View  # operands by point, step and row; each word holds the items of one step
    right: View  # by point, step and column
    totals: View  # by point, row and column
    upcoming: tuple[Stream, Stream]  # the next block's pixels
    is_spoilt: Pointer  # a word to set if the result must be computed again, directly

    @classmethod
    def of(cls, template: Problem) -> Block:
        span, words = Span(RUNTIME, RUNTIME), View(ADDRESS, s32, (RUNTIME, RUNTIME, 4))
        table, totals = View(ADDRESS, s64, (RUNTIME, WORD)), words._replace(dtype=f32)
        streams = ANY_STREAM, ANY_STREAM
        return cls(
            template, span, span, span, RUNTIME, ADDRESS, table, words, words, totals, streams, ADDRESS
        )

    def segments(self) -> Iterator[tuple[Value, Span, Int]]:
        """Loops over the taps that the columns cover, giving each one's channels and where those start."""
        inputs, columns = self.problem.inputs, self.columns
        for tap in jit.loop(columns.first // inputs, jit.ceil_div(columns.stop, inputs)):
            first = jit.maximum(columns.first, tap * inputs)
            stop = jit.minimum(columns.stop, (tap + 1) * inputs)
            yield tap, Span(first - tap * inputs, stop - first), first - columns.first


@dataclass(frozen=True)
class Stage:
    template: Block

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            self.run(jit.fetch(self.template, arguments))

    def run(self, block: Block) -> None:
        raise NotImplementedError


class Method(Protocol):
    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def tile(self) -> Size:
        """Blocks are cut at its multiples."""

    @property
    def depth(self) -> int:
        """The items in one step of an operand; 0 if the stages need no operands."""

    def extent(self, p: Problem) -> Extent: ...

    def largest(self, p: Problem) -> tuple[Int, Size]:
        """The most items, rows and columns in a block."""

    def table_lines(self, p: Problem) -> Int: ...

    def channels(self, block: Block) -> tuple[Span, Span]:
        """Those of diff_dst and of src that a block reads."""

    def cycles(self, p: Problem) -> Int:
        """An estimate for one core."""

    def stages(self, template: Block) -> Sequence[Kernel]:
        """In turn they add a block's items to its totals."""

    def finish(self, template: Block, dtype: DataType) -> Kernel:
        """Stores the totals in the problem's weights."""
