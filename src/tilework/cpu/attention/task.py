"""One task: a panel of rows, taken through one range of keys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tilework import jit
from tilework.cpu import blocks, sharing
from tilework.cpu.attention import softmax
from tilework.cpu.attention.form import Form
from tilework.cpu.attention.masks import Masking
from tilework.cpu.attention.problem import Rows, Shape
from tilework.cpu.attention.workspace import KEYS, MOST_KEYS, Sums, Workspace
from tilework.jit import Int, Pointer, Value, View, maths, when
from tilework.layout import f32


class Task(NamedTuple):
    rows: Rows
    part: Int  # of the keys
    parts: Int
    workspace: Pointer
    sums: Pointer
    summaries: Pointer  # of the mask, a word for each block of keys; or null


def _fill_row(output: View, columns: int, source: Callable[[Int, Int | None], Value]) -> None:
    def copy(column: Int, width: Int | None) -> None:
        output.at(column).store(jit.convert(source(column, width), output.dtype), width)

    blocks.spans(columns, jit.target().lanes, copy)


def write_row(
    rows: Rows, head: Int, query: Int, largest: Value, weight: Value, total: Callable[[Int], Value]
) -> None:
    """Divides a row's sums into the output. A row that saw no key is zero."""
    p, is_empty, inverse = rows.problem, weight == 0, 1.0 / weight
    out = p.out.at(rows.batch, head, query, 0)
    _fill_row(out, p.value_depth, lambda column, _: jit.select(is_empty, 0.0, total(column) * inverse))
    if p.lse is not None:
        p.lse.at(rows.batch, head, query).store(softmax.origin(largest) + maths.log(weight))


@dataclass(frozen=True)
class TaskKernel:
    shape: Shape
    form: type[Form]
    size: int
    template: Task

    @property
    def name(self) -> str:
        return f"attention_{self.form.__name__.lower()}{self.size}_{self.template.rows.problem.k.dtype}"

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            task = jit.fetch(self.template, arguments)
            rows, space, sums = task.rows, Workspace(self.shape, task.workspace), Sums(self.shape, task.sums)
            form = self.form(self.shape, self.size, rows, space, sums)
            self._begin(rows, space, sums)
            form.begin()
            self._add_keys(task, form, space, sums)
            form.end()
            with when(task.parts == 1):
                for row, head, query in rows.each():
                    largest, weight = sums.largest.at(row).load(), sums.weight.at(row).load()
                    write_row(rows, head, query, largest, weight, partial(_vector_at, sums.values.at(row, 0)))

    def _begin(self, rows: Rows, space: Workspace, sums: Sums) -> None:
        p, lanes = rows.problem, self.shape.target.lanes

        def scaled(q: View, column: Int, width: Int | None) -> Value:
            return softmax.scaled_queries(p, self.shape.dot, q.at(column).load(lanes, width))

        for row, head, query in rows.each():
            _fill_row(space.queries.at(row, 0), p.depth, partial(scaled, p.q.at(rows.batch, head, query, 0)))
        for first in range(0, self.shape.panel, lanes):
            sums.largest.at(first).store(jit.constant(softmax.MASKED, f32, lanes))
            sums.weight.at(first).store(jit.constant(0, f32, lanes))

    def _add_keys(self, task: Task, form: Form, space: Workspace, sums: Sums) -> None:
        rows, p = task.rows, task.rows.problem
        masking = Masking(self.shape.dot, rows, space, sums)
        first, stop = sharing.share(masking.stop - masking.start, KEYS, task.part, task.parts)
        done = jit.Var(first)
        with jit.repeat():
            jit.break_if(done.value >= stop)
            start, left = masking.start + done.value, stop - done.value
            count = jit.select(left > MOST_KEYS, KEYS, left)
            keys, values = (view.at(rows.batch, rows.kv_head, start, 0).last(2) for view in (p.k, p.v))
            with masking.unless_skipped(keys, start, count, task.summaries, done.value // KEYS) as bias:
                if not form.reads_in_place(keys):
                    blocks.map_matrix(blocks.COPY, space.keys, [keys], count, jit.as_value(p.depth))
                    keys = space.keys
                form.add_block(keys, values, count, bias)
            done.value += count


def _vector_at(row: View, column: Int) -> Value:
    return row.at(column).load(jit.target().lanes)
