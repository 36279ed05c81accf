"""A flight is the few rows that a thread has in its registers at once.

It hides from the sweeps which way the lanes lie. Either way there are `size` slots, each with a
vector of elements for every step along the row; and values of whole rows lie a row to a lane.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tilework import jit
from tilework.jit import Int, Value, View
from tilework.jit.vectors import Combine


class Flight(ABC):
    """Its views have the axes (row, run, column), and start at its first row."""

    def __init__(self, size: int, count: Int | None) -> None:
        self.size, self.lanes = size, jit.target().lanes
        self.count = count  # of the rows that exist; None if all do

    @staticmethod
    @abstractmethod
    def extent(size: int, lanes: int) -> tuple[int, int]:
        """The rows in a flight of `size` slots, and the columns in a step."""

    @abstractmethod
    def vectors(self, view: View, run: Int, column: Int, width: Int | None) -> list[tuple[View, Int | None]]:
        """For each slot, where its vector lies and how many of its elements exist."""

    @abstractmethod
    def row_vectors(self, view: View) -> list[tuple[View, Int | None]]:
        """The same for a view that has one value for each row."""

    @property
    @abstractmethod
    def row_lanes(self) -> list[int]:
        """The length of each vector of row values."""

    @abstractmethod
    def collect(self, slots: Sequence[Value], combine: Combine) -> list[Value]:
        """From each slot's accumulator to row values."""

    @abstractmethod
    def spread(self, row_values: Sequence[Value]) -> list[Value]:
        """From row values to what each slot's elements see of them."""


def _down_the_rows(view: View) -> View:
    return view._replace(strides=view.strides[:1])


class Along(Flight):
    """A slot is a row, and its lanes are neighbouring columns."""

    @staticmethod
    def extent(size: int, lanes: int) -> tuple[int, int]:
        return size, lanes

    def __init__(self, size: int, count: Int | None) -> None:
        super().__init__(size, count)
        # Rows past the end repeat the last one, which costs less than a branch.
        self._rows = [row if count is None or not row else jit.minimum(count - 1, row) for row in range(size)]

    def vectors(self, view: View, run: Int, column: Int, width: Int | None) -> list[tuple[View, Int | None]]:
        return [(view.at(row, run, column), width) for row in self._rows]

    def row_vectors(self, view: View) -> list[tuple[View, Int | None]]:
        return [(_down_the_rows(view), self.count)]

    @property
    def row_lanes(self) -> list[int]:
        return [self.size]

    def collect(self, slots: Sequence[Value], combine: Combine) -> list[Value]:
        return [jit.reduce_each(slots, combine)]

    def spread(self, row_values: Sequence[Value]) -> list[Value]:
        return [jit.splat(jit.extract(row_values[0], row), self.lanes) for row in range(self.size)]


class Across(Flight):
    """Each lane of a slot is a row of its own, so nothing ever crosses lanes."""

    @staticmethod
    def extent(size: int, lanes: int) -> tuple[int, int]:
        return size * lanes, 1

    def vectors(self, view: View, run: Int, column: Int, width: Int | None) -> list[tuple[View, Int | None]]:
        return self.row_vectors(view.at(run, column))

    def row_vectors(self, view: View) -> list[tuple[View, Int | None]]:
        return [
            (_down_the_rows(view).at(first), None if self.count is None else self.count - first)
            for first in range(0, self.size * self.lanes, self.lanes)
        ]

    @property
    def row_lanes(self) -> list[int]:
        return [self.lanes] * self.size

    def collect(self, slots: Sequence[Value], combine: Combine) -> list[Value]:
        return list(slots)

    def spread(self, row_values: Sequence[Value]) -> list[Value]:
        return list(row_values)
