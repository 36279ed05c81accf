"""Embedding look-up: a copy of rows, each from where an index says."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from tilework import jit
from tilework.cpu import blocks, sharing
from tilework.cpu.implementation import (
    Implementation,
    Schedule,
    Tensors,
    dense_where_open,
    require,
    require_types,
    staged,
)
from tilework.cpu.tensors import product, runs, views_of
from tilework.jit import Int, Pointer, Value, View
from tilework.layout import RUNTIME, Axis, merge_axes, s64
from tilework.runtime.steps import Frame, Step, program
from tilework.specs.spec import Spec

_BYTES_PER_CYCLE = 16  # rows come from all over the table, and rarely from a near cache


class _Lookup(NamedTuple):
    shape: tuple[Int, ...]  # of the indices
    entries: Int
    columns: Int
    indices: View
    table: View
    dst: View

    def cycles(self) -> Int:
        return product(self.shape) * jit.ceil_div(self.columns * self.dst.dtype.itemsize, _BYTES_PER_CYCLE)


@dataclass(frozen=True)
class _Gather:
    template: _Lookup
    variants = 0

    @property
    def name(self) -> str:
        return f"embedding_{self.template.table.dtype}_{self.template.dst.dtype}"

    def variant(self, index: int) -> NoReturn:
        raise IndexError(index)

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            lookup, frame = jit.fetch(self.template, parameters), Frame(place)
            for position, length in runs(lookup.shape, 0, product(lookup.shape), lookup.shape[-1]):
                for item in jit.loop(length):
                    index = lookup.indices.at(*position).at(item).load().cast(s64)
                    frame.reject((index < 0) | (index >= lookup.entries), index)
            threads = sharing.threads_for(lookup.cycles(), frame.threads)
            tasks = jit.minimum(sharing.tasks_for(lookup.cycles(), threads), product(lookup.shape))

            @frame.parallel(tasks, threads, (self.template, RUNTIME), (lookup, tasks))
            def gather_share(job: tuple[_Lookup, Int], task: Value, thread: Value) -> None:
                lookup, tasks = job
                first, stop = sharing.share(product(lookup.shape), 1, task, tasks)
                for position, length in runs(lookup.shape, first, stop, lookup.shape[-1]):
                    for item in jit.loop(length):
                        _copy_row(lookup, [*position[:-1], position[-1] + item])


def _copy_row(lookup: _Lookup, position: list[Int]) -> None:
    # The indices were checked, but another thread may have changed one since.
    index = jit.clamp(lookup.indices.at(*position).load().cast(s64), 0, lookup.entries - 1)
    source, row, lanes = lookup.table.at(index, 0), lookup.dst.at(*position, 0), jit.target().lanes

    def copy(column: Int, width: Int | None) -> None:
        row.at(column).store(jit.convert(source.at(column).load(lanes, width), row.dtype), width)

    blocks.spans(lookup.columns, lanes, copy, unroll=4)


def _accept(spec: Spec, target: jit.Target) -> Spec:
    require_types(spec, ("weights", "dst"), jit.CONVERTIBLE)
    spec = dense_where_open(spec)
    require(all(desc.is_plain for desc in spec.descs.values()), "a layout is blocked")
    return spec


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    src, weights, dst = spec["src"], spec["weights"], spec["dst"]
    if src.size == 0:
        return Schedule([])
    strides = zip(src.strides, dst.strides, strict=False)
    axes = merge_axes(map(Axis, src.shape, strides)) or (Axis(1, (0, 0)),)
    indices, rows = views_of([tensors["src"], tensors["dst"]], axes, (src.offset, dst.offset))
    (table,) = views_of([tensors["weights"]], (), (weights.offset,))
    views = (
        indices,
        table._replace(strides=weights.byte_strides),
        rows._replace(strides=(*rows.strides, dst.byte_strides[-1])),
    )
    lookup = _Lookup(tuple(axis.size for axis in axes), weights.shape[0], weights.shape[1], *views)
    classes = (
        View(jit.ADDRESS, view.dtype, tuple(s if s == view.dtype.itemsize else RUNTIME for s in view.strides))
        for view in views
    )
    kernel = _Gather(_Lookup((RUNTIME,) * len(axes), RUNTIME, RUNTIME, *classes))
    complaint = f"the index {{}} is out of range for a table of {weights.shape[0]} rows"
    return Schedule([Step(program(kernel, target), lookup, int(lookup.cycles()), complaint=complaint)])  # type: ignore[arg-type]


_GATHER = Implementation("gather", _accept, _schedule)
IMPLEMENTATIONS = _GATHER, staged(_GATHER)
