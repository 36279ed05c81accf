"""What an operator is given: bands of outputs, which it computes a tile of registers at a time.

Vectors run along the last axis of a nest. A tile is a few neighbouring outputs along the axis before it,
its columns, and all other axes make up rows. Any axis may have a window, so the same nest serves
channels-last (columns along the width) and channels-first (columns down the height).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from tilework import jit
from tilework.cpu import blocks
from tilework.cpu.window.axes import Axis
from tilework.expr import Expr
from tilework.jit import Int, Value, View
from tilework.layout import DataType, bf16

Convert = Callable[[Value, DataType], Value]


class Nest(NamedTuple):
    axes: tuple[Axis, ...]
    src: View
    dst: View  # this and all further views are indexed by output
    operands: tuple[View, ...]  # of the epilogue
    own: tuple[View, ...]  # the operator's: weights, or indices
    pitches: tuple[Int, ...]  # the operator's: for each axis, what one tap further adds
    sources: tuple[View, ...] = ()  # the operator's, indexed by input like src


class Shape(NamedTuple):
    """The most that a band holds."""

    columns: int
    lanes: int
    rows: int = 1
    prefetches: bool = False
    period: int = 0  # if not 0, each of the columns stands for so many outputs


class Band(NamedTuple):
    """A few columns of `height` neighbouring rows, and a range of the last axis."""

    nest: Nest
    formula: Expr
    shape: Shape  # with exactly the band's columns
    row: tuple[Int, ...]  # the first
    height: Int
    column: Int
    lanes: tuple[Int, Int]
    is_whole: bool  # its vectors are all full

    def tiles(self) -> Iterator[Tile]:
        """Loops over the vectors of the first row."""
        axis, (width, lanes, *_) = self.nest.axes[-1], self.shape
        if isinstance(axis.outputs, int) and axis.outputs <= lanes and jit.target().has_masks:
            yield Tile(self.nest, self.formula, self.row, self.column, width, 0, lanes, axis.outputs)
            return
        for lane in jit.loop(*self.lanes, lanes):
            tile = Tile(self.nest, self.formula, self.row, self.column, width, lane, lanes)
            edge = tile if self.is_whole else tile._replace(left=axis.outputs - lane)
            if jit.target().has_masks or (self.is_whole and axis.is_plain):
                yield edge
                continue
            with jit.when(axis.is_interior(lane, lanes)):
                yield tile._replace(is_interior=True)
            with jit.otherwise():
                yield tile._replace(left=axis.outputs % lanes) if isinstance(axis.outputs, int) else edge


class Tile(NamedTuple):
    nest: Nest
    formula: Expr
    row: tuple[Int, ...]
    column: Int
    width: int
    lane: Int  # where its vectors start
    lanes: int
    left: Int | None = None  # outputs from there on, if they may be too few to fill the lanes
    is_interior: bool = False  # no lane reads padding

    def at(self, view: View, column: int = 0) -> View:
        return view.at(*self.row, self.column, self.lane).at(column, 0)

    def load(self, view: View) -> list[Value]:
        """A vector for each column."""
        if jit.is_constant(view.strides[-2], 0):
            return [self.at(view).load(self.lanes, self.left)] * self.width
        return [self.at(view, column).load(self.lanes, self.left) for column in range(self.width)]

    def finish(self, results: Sequence[Value], convert: Convert = jit.convert) -> None:
        """Applies the epilogue to a vector for each column, and stores them."""
        dst = self.nest.dst
        is_copy = self.formula is blocks.COPY and results[0].dtype is dst.dtype
        rounds_pairs = self.formula is blocks.COPY and dst.dtype is bf16 and jit.target().rounds_pairs
        lanes = self.lanes if is_copy else min(self.lanes, jit.target().lanes * (1 + rounds_pairs))
        for start in range(0, self.lanes, lanes):
            count = None if self.left is None else self.left - start
            part = self._replace(lane=self.lane + start, lanes=lanes, left=count)
            operands = [part.load(view) for view in self.nest.operands]
            for column, result in enumerate(results):
                values = [jit.extract(result, start, lanes), *(each[column] for each in operands)]
                if self.formula is not blocks.COPY:
                    values[0] = jit.evaluate(self.formula, blocks.leaves(values), lanes)
                part.at(dst, column).store(convert(values[0], dst.dtype), count)


class Operator(Protocol):
    """What is computed from a window. It is hashable, and its `repr` says all that its code depends on."""

    @property
    def name(self) -> str: ...

    def shape(self, template: Nest, target: jit.Target) -> Shape: ...

    def compute(self, band: Band) -> None:
        """Finishes each tile in each row."""
