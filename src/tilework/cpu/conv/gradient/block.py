"""What the driver asks of a method, and what it hands to the method's stages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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

    problem: Problem  # its images start at the group
    items: Span
    rows: Span
    columns: Span
    adds: Int  # whether earlier items have left their sums in `totals`
    finishes: Int  # whether these items are the part's last, so that the sums go to `result`
    padding: Pointer
    table: View
    left: View  # operands by point, step and row; each word holds the items of one step
    right: View  # by point, step and column
    totals: View  # by point, row and column
    result: View  # by row and column of the weights as the method lays them out, from the group on
    upcoming: tuple[Stream, Stream]  # the next block's pixels
    is_spoilt: Pointer  # a word to set if the result must be computed again, directly

    @classmethod
    def of(cls, template: Problem, dtype: DataType) -> Block:
        span, words = Span(RUNTIME, RUNTIME), View(ADDRESS, s32, (RUNTIME, RUNTIME, 4))
        return cls(
            template,
            span,
            span,
            span,
            RUNTIME,
            RUNTIME,
            ADDRESS,
            View(ADDRESS, s64, (RUNTIME, WORD)),
            words,
            words,
            words._replace(dtype=f32),
            View(ADDRESS, dtype, (RUNTIME, dtype.itemsize)),
            (ANY_STREAM, ANY_STREAM),
            ADDRESS,
        )

    def segments(self) -> Iterator[tuple[Value, Span, Int]]:
        """Loops over the taps that the columns cover, giving each one's channels and where those start."""
        inputs, columns = self.problem.inputs, self.columns
        for tap in jit.loop(columns.first // inputs, jit.ceil_div(columns.stop, inputs)):
            first = jit.maximum(columns.first, tap * inputs)
            stop = jit.minimum(columns.stop, (tap + 1) * inputs)
            yield tap, Span(first - tap * inputs, stop - first), first - columns.first


class Method(Protocol):
    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def tile(self) -> Size:
        """Blocks are cut at its multiples."""

    @property
    def is_by_tap(self) -> bool:
        """Whether the result has a row for each tap and input channel, and not for each output channel."""

    @property
    def depth(self) -> int:
        """The items in one step of an operand; 0 if the stages need no operands."""

    def for_images(self, p: Problem) -> Method:
        """The method that makes the most of how these lie. It gives the same bits."""

    def extent(self, p: Problem) -> Extent: ...

    def largest(self, p: Problem) -> tuple[Int, Size]:
        """The most items, rows and columns in a block."""

    def table_lines(self, p: Problem) -> Int: ...

    def channels_read(self, block: Block) -> tuple[Span, Span]:
        """Those of diff_dst and of src that a block reads."""

    def cycles(self, p: Problem) -> Int:
        """An estimate for one core."""

    def stages(self, template: Block) -> Sequence[Kernel]:
        """In turn they add a block's items to its totals, or to its result."""
