"""The backward pass as a step: a task for each part of each KV head's rows, and then the sum of the parts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.attention import program as forward
from tilework.cpu.attention.backward.panel import PanelKernel, Task
from tilework.cpu.attention.backward.problem import Gradients, Room, Totals
from tilework.cpu.attention.form import fill_row
from tilework.cpu.attention.problem import Problem, Shape
from tilework.cpu.attention.workspace import KEYS
from tilework.jit import ADDRESS, Int, Pointer, Value, Var, View, ceil_div, loop, select, when
from tilework.layout import RUNTIME, f32
from tilework.runtime.steps import Frame

# (tasks, rows). Each part clears and adds a dK and dV of its own, which 256 rows repay to within a tenth and
# 2048 to within a hundredth. So parts are that small only while the tasks would be fewer than this.
_PARTS = ((8, 256), (64, 2048))


class Cut(NamedTuple):
    threads: Int
    panels: Int  # of rows, for each KV head
    parts: Int  # of those panels

    def room_bytes(self, shape: Shape) -> Int:
        return sharing.apart(Room(shape).nbytes, self.threads)

    def totals_bytes(self, shape: Shape, p: Problem) -> Int:
        return sharing.apart(Totals(shape, p.keys).nbytes, self.threads)


def cycles(shape: Shape, p: Problem) -> Int:
    return forward.cycles(shape, p, p.keys) * 5 // 2


def cut(shape: Shape, p: Problem, available: Int) -> Cut:
    """Only sizes decide the parts, so threads cannot change the bits."""
    heads, parts = p.batch * p.kv_heads, 1
    for tasks, rows in _PARTS:
        parts = jit.maximum(parts, jit.minimum(p.rows // rows, tasks // heads))  # type: ignore[assignment]
    threads = jit.minimum(sharing.threads_for(cycles(shape, p), available), heads * parts)
    return Cut(threads, ceil_div(p.rows, shape.panel), parts)


def scratch(shape: Shape, p: Problem, cut: Cut) -> dict[str, Int]:
    totals = select(cut.parts > 1, p.batch * p.kv_heads * cut.parts, cut.threads)
    return {
        "workspaces": cut.threads * cut.room_bytes(shape),
        "totals": totals * cut.totals_bytes(shape, p),
        "mask_summaries": p.batch * cut.panels * forward.summaries_per_panel(p) * jit.WORD,
    }


class _Job(NamedTuple):
    gradients: Gradients
    cut: Cut
    rooms: Pointer
    totals: Pointer
    summaries: Pointer
    kernels: Pointer


@dataclass(frozen=True)
class AttentionBackward:
    """There is a variant for each number of vectors in a panel."""

    shape: Shape
    template: Gradients

    @property
    def name(self) -> str:
        return f"attention_backward_{self.template.forward.name}"

    @property
    def variants(self) -> int:
        return self.shape.panel // self.shape.target.lanes

    @property
    def _task(self) -> Task:
        return Task.of(self.template, [RUNTIME] * 4, ADDRESS, ADDRESS, ADDRESS)

    def variant(self, index: int) -> PanelKernel:
        return PanelKernel(self.shape, index + 1, self._task)

    def define(self, symbol: str) -> None:
        template = _Job(self.template, Cut(RUNTIME, RUNTIME, RUNTIME), ADDRESS, ADDRESS, ADDRESS, ADDRESS)

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            gradients, frame = jit.fetch(self.template, parameters), Frame(place)
            job, p = self._prepare(gradients, frame), gradients.forward
            heads, (threads, _, parts) = p.batch * p.kv_heads, job.cut

            @frame.parallel(heads * parts, threads, template, job)
            def differentiate(job: _Job, number: Value, thread: Value) -> None:
                self._differentiate(job, number, thread)

            with when(parts > 1):

                @frame.parallel(heads * ceil_div(p.keys, KEYS), threads, template, job)
                def join(job: _Job, number: Value, thread: Value) -> None:
                    keys = job.gradients.forward.keys
                    head, first = number // ceil_div(keys, KEYS), number % ceil_div(keys, KEYS) * KEYS
                    self._write(job, head, head * job.cut.parts, first, jit.minimum(first + KEYS, keys))

    def _prepare(self, gradients: Gradients, frame: Frame) -> _Job:
        p = gradients.forward
        forward.longest(p, frame)
        division = cut(self.shape, p, frame.threads)
        vectors, panels = ceil_div(p.rows, self.shape.target.lanes), jit.maximum(division.panels, 1)
        for width in (vectors // panels, ceil_div(vectors, panels)):
            frame.kernel(jit.maximum(width - 1, 0), needed=width > 0)
        sizes = scratch(self.shape, p, division)
        rooms = frame.book(sum(sizes.values()))
        totals = rooms + sizes["workspaces"]
        summaries = totals + sizes["totals"]
        for offset in loop(0, sizes["mask_summaries"], jit.WORD):
            (summaries + offset).store(0)
        return _Job(gradients, division, rooms, totals, summaries, frame.kernels)

    def _differentiate(self, job: _Job, number: Value, thread: Value) -> None:
        shape, lanes, p, (_, panels, parts) = (
            self.shape,
            self.shape.target.lanes,
            job.gradients.forward,
            job.cut,
        )
        head, slot, per_panel = (
            number // parts,
            select(parts > 1, number, thread),
            forward.summaries_per_panel(p),
        )
        batch, room = head // p.kv_heads, job.rooms + thread * job.cut.room_bytes(shape)
        totals = job.totals + slot * job.cut.totals_bytes(shape, p)
        for offset in loop(0, Totals(shape, p.keys).nbytes, lanes * f32.itemsize):
            (totals + offset).store(jit.constant(0, f32, lanes))
        for panel in loop(
            number % parts, panels, parts
        ):  # in turns, so that a causal mask leaves parts equal
            top, bottom = sharing.share(p.rows, lanes, panel, panels)
            summaries = job.summaries.word((batch * panels + panel) * per_panel).if_else(
                per_panel > 0, jit.NULL
            )
            task = Task.of(
                job.gradients, (batch, head % p.kv_heads, top, bottom - top), room, totals, summaries
            )
            jit.call(
                job.kernels.word(ceil_div(bottom - top, lanes) - 1).load_pointer(),
                jit.stash(self._task, task),
            )
        with when(parts == 1):
            self._write(job, head, slot, 0, p.keys)

    def _write(self, job: _Job, head: Int, slot: Int, first: Int, stop: Int) -> None:
        """Stores dK and dV of some keys. Their parts lie from `slot` on, and are added in order."""
        p, lanes = job.gradients.forward, self.shape.target.lanes
        apart = job.cut.totals_bytes(self.shape, p)
        sources = Totals(self.shape, p.keys).at(job.totals + slot * apart)

        def total(row: View, column: Int, width: Int | None) -> Value:
            added = Var(row.at(column).load(lanes))
            for part in loop(1, job.cut.parts):
                added.value += (row.at(column).base + part * apart).load(f32, lanes)
            return added.value

        outputs = (job.gradients.diff_k, p.depth), (job.gradients.diff_v, p.value_depth)
        for (output, depth), source in zip(outputs, sources, strict=True):
            for key in loop(first, stop):
                row = output.at(head // p.kv_heads, head % p.kv_heads, key, 0)
                fill_row(row, depth, partial(total, source.at(key, 0)))
