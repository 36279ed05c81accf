"""One task: a panel of rows, taken through one range of keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.attention import softmax
from tilework.cpu.attention.form import Form
from tilework.cpu.attention.masks import Masking
from tilework.cpu.attention.problem import Shape
from tilework.cpu.attention.rows import Rows
from tilework.cpu.attention.workspace import KEYS, MOST_KEYS, Sums
from tilework.jit import Int, Pointer, View
from tilework.layout import f32


class Task(NamedTuple):
    panel: Rows
    top: Int  # of the piece of it that this task takes
    size: Int
    part: Int  # of the keys
    parts: Int
    workspace: Pointer
    sums: Pointer
    summaries: Pointer  # of the mask, a word for each block of keys; or null


@dataclass(frozen=True)
class TaskKernel:
    shape: Shape
    form: type[Form]
    size: int
    template: Task

    @property
    def name(self) -> str:
        return f"attention_{self.form.__name__.lower()}{self.size}_{self.template.panel.problem.name}"

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            task, lanes = jit.fetch(self.template, arguments), self.shape.target.lanes
            rows, is_result = task.panel._replace(top=task.top, size=task.size), jit.as_value(task.parts) == 1
            sums = Sums(self.shape, task.sums).from_row(task.top - task.panel.top)
            form = self.form(self.shape, self.size, rows, task.workspace, sums)
            for first in range(0, form.padded_rows, lanes):
                sums.largest.at(first).store(jit.constant(softmax.MASKED, f32, lanes))
                sums.weight.at(first).store(jit.constant(0, f32, lanes))
            form.begin()
            add_keys(form, task.panel, task.part, task.parts, task.summaries)
            form.end(is_result)
            if rows.problem.lse is not None:
                with jit.when(is_result):
                    _write_lse(rows, sums, rows.problem.lse)


def _write_lse(rows: Rows, sums: Sums, lse: View) -> None:
    """The logarithms take the place of the weights."""
    lanes = jit.target().lanes
    for row in jit.loop(0, rows.size, lanes):
        largest, weight = sums.largest.at(row).load(lanes), sums.weight.at(row).load(lanes)
        sums.weight.at(row).store(softmax.log_sum(largest, weight))
    for row, head, query in rows.each():
        lse.at(rows.batch, head, query, 0).store(sums.weight.at(row).load())


def add_keys(form: Form, panel: Rows, part: Int, parts: Int, summaries: Pointer) -> None:
    """Hands the form each block, in one part of the keys, that its rows may see."""
    rows, p = form.rows, form.problem
    masking = Masking(form, panel)
    all_keys, all_values = (view.at(rows.batch, rows.kv_head, 0, 0).last(2) for view in (p.k, p.v))
    first, stop = sharing.share(masking.stop - masking.start, KEYS, part, parts)
    done = jit.Var(first)
    with jit.repeat():
        jit.break_if(done.value >= stop)
        left = stop - done.value
        size = jit.select(left > MOST_KEYS, KEYS, left)
        summary = summaries.word(done.value // KEYS).if_else(~summaries.is_null, jit.NULL)
        for start, count, bias in masking.runs(all_keys, masking.start + done.value, size, summary):
            form.add_block(all_keys.at(start, 0), all_values.at(start, 0), count, bias)
        done.value += size
