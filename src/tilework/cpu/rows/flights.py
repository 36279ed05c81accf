"""A flight is the few rows that a thread has in its registers at once.

It hides from the sweeps which way the lanes lie. Either way there are `size` slots, each with a
vector of elements for every step along the row; and values of whole rows lie a row to a lane.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilework import jit
from tilework.jit import Int, Pointer, Value, View
from tilework.jit.vectors import Combine
from tilework.layout import DataType


class Spot(NamedTuple):
    """One step along the row."""

    run: Int
    column: Int
    width: Int | None  # the columns that are left, if those may be less than a step


class Vector(NamedTuple):
    view: View  # its last axis is the lanes'
    length: Int | None  # None if it is whole


class Flight(ABC):
    """Its views have the axes (row, run, column), and start at its first row."""

    def __init__(self, size: int, lanes: int, count: Int | None) -> None:
        self.size, self.lanes = size, lanes
        self.height, self.width = self.extent(size, self.lanes)
        self.count = count  # of the rows that exist; None if all do

    @staticmethod
    @abstractmethod
    def extent(size: int, lanes: int) -> tuple[int, int]:
        """The rows in a flight of `size` slots, and the columns in a step."""

    @abstractmethod
    def vectors(self, view: View, spot: Spot) -> list[Vector]:
        """Each slot's elements at one step."""

    @abstractmethod
    def row_vectors(self, view: View) -> list[Vector]:
        """The row values in a view that has one for each row."""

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

    @abstractmethod
    def _dense_strides(self, runs: Int, columns: Int) -> tuple[Int, Int, Int]:
        """The strides, in elements, of an array of the flight's shape whose vectors are contiguous."""

    def arrays(self, scratch: Pointer, dtype: DataType, runs: Int, columns: Int) -> Iterator[View]:
        """Any number of arrays of the flight's shape, end to end, each padded to whole steps."""
        columns = jit.round_up(columns, self.width)
        strides = tuple(stride * dtype.itemsize for stride in self._dense_strides(runs, columns))
        for index in itertools.count():
            yield View(scratch + runs * columns * (index * self.height * dtype.itemsize), dtype, strides)


def _down_the_rows(view: View) -> View:
    return view._replace(strides=view.strides[:1])


class Along(Flight):
    """A slot is a row, and its lanes are neighbouring columns."""

    def __init__(self, size: int, lanes: int, count: Int | None) -> None:
        super().__init__(size, lanes, count)
        # Rows past the end repeat the last one, which costs less than a branch.
        self._rows = [row if count is None or not row else jit.minimum(count - 1, row) for row in range(size)]

    @staticmethod
    def extent(size: int, lanes: int) -> tuple[int, int]:
        return size, lanes

    def vectors(self, view: View, spot: Spot) -> list[Vector]:
        return [Vector(view.at(row, spot.run, spot.column), spot.width) for row in self._rows]

    def row_vectors(self, view: View) -> list[Vector]:
        return [Vector(_down_the_rows(view), self.count)]

    @property
    def row_lanes(self) -> list[int]:
        return [self.size]

    def collect(self, slots: Sequence[Value], combine: Combine) -> list[Value]:
        return [jit.reduce_each(slots, combine)]

    def spread(self, row_values: Sequence[Value]) -> list[Value]:
        return [jit.splat(jit.extract(row_values[0], row), self.lanes) for row in range(self.size)]

    def _dense_strides(self, runs: Int, columns: Int) -> tuple[Int, Int, Int]:
        return runs * columns, columns, 1


class Across(Flight):
    """Each lane of a slot is a row of its own, so nothing ever crosses lanes."""

    @staticmethod
    def extent(size: int, lanes: int) -> tuple[int, int]:
        return size * lanes, 1

    def vectors(self, view: View, spot: Spot) -> list[Vector]:
        return self.row_vectors(view.at(spot.run, spot.column))

    def row_vectors(self, view: View) -> list[Vector]:
        return [
            Vector(_down_the_rows(view).at(first), None if self.count is None else self.count - first)
            for first in range(0, self.height, self.lanes)
        ]

    @property
    def row_lanes(self) -> list[int]:
        return [self.lanes] * self.size

    def collect(self, slots: Sequence[Value], combine: Combine) -> list[Value]:
        return list(slots)

    def spread(self, row_values: Sequence[Value]) -> list[Value]:
        return list(row_values)

    def _dense_strides(self, runs: Int, columns: Int) -> tuple[Int, Int, Int]:
        return 1, columns * self.height, self.height
