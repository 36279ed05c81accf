"""Gather, scatter and embedding look-up: one walk over the positions, after a step that checks each index.

Where no index changes along the innermost loop, whole rows move by plain vectors.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilework import expr, jit
from tilework.cpu import blocks, copying
from tilework.cpu.implementation import Implementation, Schedule, Tensors, plain_bytes, staged
from tilework.cpu.stacks import Nest, Part, Units, share_matrices
from tilework.cpu.tensors import Tensor, axes_of, each_row, product
from tilework.jit import Int, Pointer, Value, Var, View
from tilework.layout import RUNTIME, Axis, boolean, f16, f32, merge_axes, s32, s64, u64
from tilework.layout.sizes import same
from tilework.runtime.steps import Frame, PlainKernel, Step, program
from tilework.specs.indexing import GatherSpec, IndexingSpec, ScatterSpec
from tilework.specs.spec import Spec

_BYTES_PER_CYCLE = 16  # rows come from all over the table, and rarely from a near cache
_CYCLES_PER_INDEX = 3
_COLUMN_UNIT = 64  # so that threads share no cache line


class Bounds(NamedTuple):
    """An index must lie from `least` up to below `size`."""

    least: Int
    size: Int


@dataclass(frozen=True)
class _Check(PlainKernel):
    template: Nest

    @property
    def name(self) -> str:
        return f"check_indices_{self.template.views[0].dtype}"

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            nest, frame, culprit = jit.fetch(self.template, parameters), Frame(place), jit.stack(2 * jit.WORD)
            culprit.store(0)
            template = self.template._replace(extras=(self.template.extras, jit.ADDRESS))
            job, cycles = nest._replace(extras=(nest.extras, culprit)), _check_cycles(nest)
            share_matrices(frame, template, job, cycles, (1, 1, _COLUMN_UNIT), self._visit)
            frame.reject(culprit.load() != 0, culprit.word(1).load())

    def _visit(self, part: Part) -> None:
        """Leaves the culprit a mark, and one of the indices that are wrong."""
        (view,), culprit, lanes = part.views, part.extras[1], jit.target().lanes // 2
        least, size = Bounds(*part.extras[0])
        span = jit.as_value(size - least).cast(u64)
        jit.splat(span, lanes)  # made here, it serves every vector

        def is_wrong(index: Value) -> Value:
            return (index.cast(s64) - least).cast(u64) >= span

        def look(line: View, first: Int, width: Int | None) -> None:
            seen.value |= is_wrong(line.at(first).load(lanes, width))

        seen = Var(jit.constant(False, boolean, lanes))
        for row in jit.loop(part.rows):
            blocks.spans(part.columns, lanes, functools.partial(look, view.at(row, 0)))
        with jit.when(jit.rarely(jit.any_lane(seen.value))):
            for row in jit.loop(part.rows):
                for column in jit.loop(part.columns):
                    index = view.at(row, column).load().cast(s64)
                    with jit.when(is_wrong(index)):
                        culprit.word(1).store(index)
                        culprit.store(1)


def _check_cycles(nest: Nest) -> Int:
    return product((*nest.outer, nest.rows, nest.columns)) // 2


@dataclass(frozen=True)
class _Walk(PlainKernel):
    """Its views are the walked tensor, the table and the indices. Its extras are each indexed axis."""

    template: Nest
    algorithm: str  # "gather", or a scatter's
    units: Units

    @property
    def name(self) -> str:
        unit = "rows" if self._by_rows else "elements"
        return f"index_{self.algorithm}_{self.template.views[1].dtype}_{unit}"

    @property
    def _by_rows(self) -> bool:
        _, table, *indices = self.template.views
        return all(view.is_broadcast for view in indices) and not table.is_broadcast

    def cycles(self, nest: Nest) -> Int:
        moved = jit.ceil_div(nest.columns * nest.views[0].dtype.itemsize, _BYTES_PER_CYCLE)
        looked_up = (1 if self._by_rows else nest.columns) * (len(nest.extras) * _CYCLES_PER_INDEX)
        return product((*nest.outer, nest.rows, moved + looked_up))

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            nest = jit.fetch(self.template, parameters)
            share_matrices(Frame(place), self.template, nest, self.cycles(nest), self.units, self._visit)

    def _visit(self, part: Part) -> None:
        if not self._by_rows:
            for row in each_row(part.views, part.rows):
                self._move_elements(row, part)
        elif self.algorithm not in expr.BINARY and copying.is_plain_copy(*part.views[:2]):
            for copy in copying.by_length(part.columns, part.views[0].dtype.itemsize):
                for walked, found in _rows(part):
                    copy(*(view.base for view in self._place_and_source(walked, found)))
        else:
            for walked, found in _rows(part):
                self._move_row(walked, found, part.columns)

    def _place_and_source(self, walked: View, found: View) -> tuple[View, View]:
        return (walked, found) if self.algorithm == "gather" else (found, walked)

    def _move_elements(self, row: Sequence[View], part: Part) -> None:
        """One at a time: neighbours may name the same element, and gather instructions are slow."""

        def move(column: Int, _: Int | None) -> None:
            walked, table, *indices = (view.at(column) for view in row)
            self._move(walked, _moved(table, _offset(indices, part.extras)), 1, None)

        blocks.spans(part.columns, 1, move, unroll=8)

    def _move_row(self, walked: View, found: View, columns: Int) -> None:
        lanes = jit.target().lanes * 32 // max(walked.dtype.bits, found.dtype.bits)
        lanes = lanes if walked.is_contiguous and found.is_contiguous else jit.target().lanes
        blocks.spans(columns, lanes, lambda i, width: self._move(walked.at(i), found.at(i), lanes, width), 2)

    def _move(self, walked: View, found: View, lanes: int, width: Int | None) -> None:
        place, source = self._place_and_source(walked, found)
        value, dtype = source.load(lanes, width), place.dtype
        if self.algorithm in expr.BINARY:
            formula = expr.BINARY[self.algorithm](expr.operand(0), expr.operand(1))
            arithmetic = dtype if dtype.bits >= 32 else f32 if dtype.is_float else s32
            # One f16 would be loaded into a lane of the register that the last one used, and wait for that.
            wide = 8 if lanes == 1 and dtype is f16 else lanes
            operands = [jit.splat(operand, wide) for operand in (place.load(lanes, width), value)]
            value = jit.extract(blocks.compute(formula, operands, dtype, wide, arithmetic), 0, lanes)
        place.store(jit.convert(value, dtype), width)


def _rows(part: Part) -> Iterator[tuple[View, View]]:
    """Loops over the rows, giving each with the one in the table that its indices name."""
    for walked, table, *indices in each_row(part.views, part.rows):
        yield walked, _moved(table, _offset(indices, part.extras))


def _moved(view: View, nbytes: Int) -> View:
    return view._replace(base=view.base + nbytes)


def _offset(indices: Sequence[View], axes: Sequence[tuple[Int, Int]]) -> Int:
    """The bytes into the table that some indices lead, given the size and the stride of each one's axis."""
    total: Int = 0
    for view, (size, stride) in zip(indices, axes, strict=True):
        index = Var(view.load().cast(s64))
        with jit.when(jit.rarely(index.value.cast(u64) >= jit.as_value(size).cast(u64))):
            # It was checked to count from the end, but another thread may have changed it since.
            index.value = jit.clamp(index.value + size, 0, size - 1)
        total += index.value * stride
    return total


def check_step(index: Tensor, bounds: Bounds, extent: str, target: jit.Target) -> Step:
    axes = [axis for axis in axes_of([index]) if axis.strides[0] != 0]
    nest = Nest.over(merge_axes(sorted(axes, key=lambda axis: -abs(axis.strides[0]))), [index], bounds)
    kernel = _Check(nest.template(Bounds(RUNTIME, RUNTIME)))

    def complaint(found: int) -> str:
        return f"the index {found} is out of range for {extent.format(bounds[1])}"

    return Step(program(kernel, target), nest, jit.known(_check_cycles(nest)), complaint=complaint)


def _units(axes: Sequence[Axis]) -> Units:
    """Threads share a scatter only along axes on which its positions cannot meet in the table."""
    *outer, rows, columns = [True, True, *(axis.strides[1] != 0 for axis in axes)]
    return 1 if all(outer) else None, 1 if rows else None, _COLUMN_UNIT if columns else None


def _walk_step(spec: IndexingSpec, tensors: Tensors, target: jit.Target) -> Step:
    algorithm = spec.algorithm if isinstance(spec, ScatterSpec) else "gather"
    table, count = spec[spec.indexed], len(spec.indices)
    parts = [tensors[spec.walked], tensors[spec.indexed]._replace(desc=spec.rest)]
    if algorithm not in expr.BINARY and spec["src"].dtype is spec["dst"].dtype:
        parts = [tensor.as_bits() for tensor in parts]
    parts = [
        tensor.broadcast_to(spec.shape) for tensor in (*parts, *(tensors[name] for name in spec.indices))
    ]
    axes: Sequence[Axis] = axes_of(parts)
    axes = merge_axes(sorted(axes, key=lambda axis: -abs(axis.strides[0])) if algorithm == "gather" else axes)
    nest = Nest.over(axes, parts, tuple(zip(table.shape[:count], table.byte_strides, strict=False)))
    units = (1, 1, _COLUMN_UNIT) if algorithm == "gather" else _units(axes)
    size = table.dtype.itemsize  # as a stride, it is part of an address and takes no multiplication
    extras = tuple((RUNTIME, size if same(stride, size) else RUNTIME) for _, stride in nest.extras)
    kernel = _Walk(nest.template(extras), algorithm, units)
    return Step(program(kernel, target), nest, jit.known(kernel.cycles(nest)))


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, IndexingSpec)
    steps = [
        check_step(tensors[name], Bounds(-size if spec.wraps else 0, size), "an axis of length {}", target)
        for name, size in zip(spec.indices, spec[spec.indexed].shape, strict=False)
        if spec[name].size
    ]
    return Schedule([*steps, _walk_step(spec, tensors, target)] if math.prod(spec.shape) else steps)


def _schedule_embedding(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    """A gather in which no index counts from the end."""
    src, weights, dst = tensors["src"], tensors["weights"], tensors["dst"]
    steps = []
    if src.desc.size:
        steps.append(check_step(src, Bounds(0, weights.desc.shape[0]), "a table of {} rows", target))
    if dst.desc.size:
        rows, *row = weights.desc.shape
        table = weights.desc.reshape((rows, *[1] * src.desc.ndim, *row))
        index = src.desc.reshape((*src.desc.shape, *[1] * len(row)))
        renamed = {"src": weights._replace(desc=table), "index0": src._replace(desc=index), "dst": dst}
        steps.append(_walk_step(GatherSpec(table, [index], dst.desc), renamed, target))
    return Schedule(steps)


IMPLEMENTATIONS = (Implementation("walk", plain_bytes, _schedule),)
_EMBEDDING = Implementation("gather", plain_bytes, _schedule_embedding)
EMBEDDING = _EMBEDDING, staged(_EMBEDDING)
