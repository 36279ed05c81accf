"""The loop nest of every window operation, and its split between threads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.tensors import product, runs
from tilework.cpu.window.tiles import Band, Nest, Operator, Shape
from tilework.expr import Expr
from tilework.jit import Int, Pointer, Value
from tilework.layout import RUNTIME
from tilework.runtime.steps import Frame


class _Share(NamedTuple):
    """A box of outputs. Each range is a start and a stop."""

    bands: tuple[Int, Int]
    columns: tuple[Int, Int]
    lanes: tuple[Int, Int]


_ANY_SHARE = _Share(*[(RUNTIME, RUNTIME)] * 3)


def footprint(nest: Nest) -> Int:
    """The bytes of src and dst."""
    inputs, outputs = (
        product([axis.inputs for axis in nest.axes]),
        product([axis.outputs for axis in nest.axes]),
    )
    return inputs * nest.src.dtype.itemsize + outputs * nest.dst.dtype.itemsize


def cycles(nest: Nest, formula: Expr, lanes: int) -> Int:
    *outer, inner = (axis.outputs for axis in nest.axes)
    arithmetic = (product([axis.taps for axis in nest.axes]) + jit.cost(formula) + 2) // 2
    return (
        product([*outer, jit.ceil_div(inner, lanes)]) * arithmetic
        + footprint(nest) // sharing.BYTES_PER_CYCLE
    )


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
    parts: tuple[Int, ...]  # of the bands, of the tiles and of the lanes
    wider: Pointer
    narrower: Pointer


@dataclass(frozen=True)
class WindowKernel:
    operator: Operator
    formula: Expr
    template: Nest
    shape: Shape
    whole_lanes: bool  # the last axis fills its vectors

    @property
    def name(self) -> str:
        return f"{self.operator.name}_{self.template.src.dtype}_{self.template.dst.dtype}"

    @property
    def variants(self) -> int:
        return self.shape.columns + 1

    def variant(self, index: int) -> _Tiles:
        return _Tiles(self, index + 1)

    def band_counts(self, nest: Nest) -> list[Int]:
        *outer, rows = (axis.outputs for axis in nest.axes[:-2])
        return [*outer, jit.ceil_div(rows, self.shape.rows)]

    def _shared(self, nest: Nest, cut: _Cut) -> list[tuple[Int, int]]:
        """The size of each range that tasks share, and the unit that it is cut in."""
        return [
            (product(self.band_counts(nest)), 1),
            (cut.tiles, 1),
            (nest.axes[-1].outputs, self.shape.lanes),
        ]

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            nest, frame = jit.fetch(self.template, parameters), Frame(place)
            cut = _Cut.of(jit.ceil_div(nest.axes[-2].outputs, self.shape.period or 1), self.shape.columns)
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
        bands, (first, stop), lanes = ranges
        nest, middle = jit.stash(self.template, job.nest), jit.clamp(cut.wide, first, stop)
        for tiles, left, right in ((job.wider, first, middle), (job.narrower, middle, stop)):
            with jit.when(left < right):
                share = _Share(bands, (cut.column(left), cut.column(right)), lanes)
                jit.call(tiles, nest, jit.stash(_ANY_SHARE, share))


@dataclass(frozen=True)
class _Tiles:
    """The code for a box that tiles of one width cover."""

    kernel: WindowKernel
    width: int

    @property
    def name(self) -> str:
        return f"{self.kernel.name}_{self.width}x{self.kernel.shape.lanes}"

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def tiles(parameters: Pointer, box: Pointer) -> None:
            nest, share = jit.fetch(self.kernel.template, parameters), jit.fetch(_ANY_SHARE, box)
            kernel, counts = self.kernel, self.kernel.band_counts(nest)
            shape = kernel.shape._replace(columns=self.width)
            for (*outer, first), length in runs(counts, *share.bands, longest=counts[-1]):
                for index in jit.loop(first, first + length):
                    top, stop = (
                        (index, index + 1)
                        if shape.rows == 1
                        else sharing.share(nest.axes[-3].outputs, 1, index, counts[-1])
                    )
                    for column in jit.loop(*share.columns, self.width):
                        place = (*outer, top), stop - top, column, share.lanes
                        kernel.operator.compute(Band(nest, kernel.formula, shape, *place, kernel.whole_lanes))
