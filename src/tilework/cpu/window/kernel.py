"""The loop nest of every window operation, and its split between threads.

Vectors run along the last axis of a nest. A tile is a few neighbouring outputs along the axis before it,
its columns, and all other axes make up rows. Any axis may have a window, so the same nest serves
channels-last (tiles along the width) and channels-first (tiles down the height).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tilework import jit
from tilework.cpu import blocks, sharing
from tilework.cpu.tensors import product, runs
from tilework.cpu.window.axes import Axis
from tilework.expr import Expr
from tilework.jit import Int, Pointer, Value, View
from tilework.layout import RUNTIME
from tilework.runtime.steps import Frame

_BYTES_PER_CYCLE = 32  # what one core moves to and from its second-level cache


class Nest(NamedTuple):
    axes: tuple[Axis, ...]
    src: View
    dst: View  # this and all further views are indexed by output
    operands: tuple[View, ...]  # of the epilogue
    own: tuple[View, ...]  # the operator's: weights, or indices
    pitches: tuple[Int, ...]  # the operator's: for each axis, what one tap further adds


class Tile(NamedTuple):
    nest: Nest
    row: tuple[Int, ...]
    column: Int
    width: int
    lane: Int  # where its vectors start
    lanes: int
    count: Int | None  # of outputs from there on, if they may be too few to fill the lanes
    is_interior: bool = False  # no lane reads padding

    def at(self, view: View, column: int = 0) -> View:
        return view.at(*self.row, self.column, self.lane).at(column, 0)

    def load(self, view: View) -> list[Value]:
        """A vector for each column."""
        if jit.is_constant(view.strides[-2], 0):
            return [self.at(view).load(self.lanes, self.count)] * self.width
        return [self.at(view, column).load(self.lanes, self.count) for column in range(self.width)]


class Operator(Protocol):
    """What is computed from a window. It is hashable, and its `repr` says all that its code depends on."""

    @property
    def name(self) -> str: ...

    def shape(self, nest: Nest, target: jit.Target) -> tuple[int, int]:
        """The most columns in a tile, and its lanes, for a template."""

    def compute(self, tile: Tile) -> Sequence[Value]:
        """A vector for each column."""


class _Share(NamedTuple):
    """A box of outputs. Each range is a start and a stop."""

    rows: tuple[Int, Int]
    columns: tuple[Int, Int]
    lanes: tuple[Int, Int]


_ANY_SHARE = _Share(*[(RUNTIME, RUNTIME)] * 3)


def cycles(nest: Nest, formula: Expr, lanes: int) -> Int:
    *outer, inner = (axis.outputs for axis in nest.axes)
    moved = product([axis.inputs for axis in nest.axes]) * nest.src.dtype.itemsize
    moved += product([*outer, inner]) * nest.dst.dtype.itemsize
    arithmetic = (product([axis.taps for axis in nest.axes]) + jit.cost(formula) + 2) // 2
    return product([*outer, jit.ceil_div(inner, lanes)]) * arithmetic + moved // _BYTES_PER_CYCLE


class _Cut(NamedTuple):
    """Columns as tiles of nearly equal width: `wide` of them are one wider than `width`."""

    tiles: Int
    width: Int
    wide: Int

    @classmethod
    def of(cls, columns: Int, widest: int) -> _Cut:
        tiles = jit.ceil_div(columns, widest)
        return cls(tiles, columns // tiles, columns % tiles)

    def column(self, tile: Int) -> Int:
        return tile * self.width + jit.minimum(tile, self.wide)


class _Job(NamedTuple):
    nest: Nest
    cut: _Cut
    parts: tuple[Int, ...]  # of the rows, of the tiles and of the lanes
    wider: Pointer
    narrower: Pointer


@dataclass(frozen=True)
class WindowKernel:
    operator: Operator
    formula: Expr
    template: Nest
    widest: int
    lanes: int
    whole_lanes: bool  # the last axis is a multiple of `lanes`

    @property
    def name(self) -> str:
        return f"{self.operator.name}_{self.template.src.dtype}_{self.template.dst.dtype}"

    @property
    def variants(self) -> int:
        return self.widest + 1

    def variant(self, index: int) -> _Tiles:
        return _Tiles(self, index + 1)

    def _shared(self, nest: Nest, cut: _Cut) -> list[tuple[Int, int]]:
        """The size of each range that tasks share, and the unit that it is cut in."""
        rows = product([axis.outputs for axis in nest.axes[:-2]])
        return [(rows, 1), (cut.tiles, 1), (nest.axes[-1].outputs, self.lanes)]

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            nest, frame = jit.fetch(self.template, parameters), Frame(place)
            cut = _Cut.of(nest.axes[-2].outputs, self.widest)
            tiles = frame.kernel(cut.width, needed=cut.wide > 0), frame.kernel(cut.width - 1)
            work = cycles(nest, self.formula, jit.target().lanes)
            threads = sharing.threads_for(work, frame.threads)
            wanted, parts = sharing.tasks_for(work, threads), []
            for size, unit in self._shared(nest, cut):
                parts.append(jit.minimum(wanted, jit.ceil_div(size, unit)))
                wanted = jit.ceil_div(wanted, parts[-1])
            template = _Job(self.template, _Cut(*[RUNTIME] * 3), (RUNTIME,) * 3, jit.ADDRESS, jit.ADDRESS)

            @frame.parallel(product(parts), threads, template, _Job(nest, cut, tuple(parts), *tiles))
            def window_share(job: _Job, task: Value, thread: Value) -> None:
                self._run_share(job, task)

    def _run_share(self, job: _Job, task: Int) -> None:
        ranges, cut = list[tuple[Int, Int]](), job.cut
        for (size, unit), parts in reversed(list(zip(self._shared(job.nest, cut), job.parts, strict=True))):
            ranges.insert(0, sharing.share(size, unit, task % parts, parts))
            task //= parts
        rows, (first, stop), lanes = ranges
        nest, middle = jit.stash(self.template, job.nest), jit.clamp(cut.wide, first, stop)
        for tiles, left, right in ((job.wider, first, middle), (job.narrower, middle, stop)):
            with jit.when(left < right):
                share = _Share(rows, (cut.column(left), cut.column(right)), lanes)
                jit.call(tiles, nest, jit.stash(_ANY_SHARE, share))


@dataclass(frozen=True)
class _Tiles:
    """The code for a box that tiles of one width cover."""

    kernel: WindowKernel
    width: int

    @property
    def name(self) -> str:
        return f"{self.kernel.name}_{self.width}x{self.kernel.lanes}"

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def tiles(parameters: Pointer, box: Pointer) -> None:
            nest, share = jit.fetch(self.kernel.template, parameters), jit.fetch(_ANY_SHARE, box)
            sizes, lanes = [axis.outputs for axis in nest.axes[:-2]], self.kernel.lanes
            for (*outer, first), length in runs(sizes, *share.rows, longest=sizes[-1]):
                for row in jit.loop(first, first + length):
                    for column in jit.loop(*share.columns, self.width):
                        for lane in jit.loop(*share.lanes, lanes):
                            self._visit(Tile(nest, (*outer, row), column, self.width, lane, lanes, None))

    def _visit(self, tile: Tile) -> None:
        axis = tile.nest.axes[-1]
        edge = tile if self.kernel.whole_lanes else tile._replace(count=axis.outputs - tile.lane)
        if jit.target().has("avx512bw") or (self.kernel.whole_lanes and axis.is_plain):  # masks are free
            self._finish(edge)
            return
        with jit.when(axis.is_interior(tile.lane, tile.lanes)):
            self._finish(tile._replace(is_interior=True))
        with jit.otherwise():
            self._finish(edge)

    def _finish(self, tile: Tile) -> None:
        nest, formula = tile.nest, self.kernel.formula
        results = self.kernel.operator.compute(tile)
        is_copy = formula is blocks.COPY and results[0].dtype is nest.dst.dtype
        lanes = tile.lanes if is_copy else min(tile.lanes, jit.target().lanes)
        for start in range(0, tile.lanes, lanes):
            count = None if tile.count is None else tile.count - start
            part = tile._replace(lane=tile.lane + start, lanes=lanes, count=count)
            operands = [part.load(view) for view in nest.operands]
            for column, result in enumerate(results):
                values = [jit.extract(result, start, lanes), *(each[column] for each in operands)]
                part.at(nest.dst, column).store(blocks.compute(formula, values, nest.dst.dtype, lanes), count)
