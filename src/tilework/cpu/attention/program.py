"""Attention as a step: cutting it into tasks, and joining the ranges of keys where those were cut too."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.attention import softmax
from tilework.cpu.attention.few import Few
from tilework.cpu.attention.problem import Problem, Rows, Shape
from tilework.cpu.attention.task import Task, TaskKernel, write_row
from tilework.cpu.attention.wide import Wide
from tilework.cpu.attention.workspace import KEYS, Sums, Workspace
from tilework.jit import ADDRESS, Int, Pointer, Value, Var, ceil_div, loop, select, when
from tilework.layout import RUNTIME, f32, s64
from tilework.runtime.steps import Frame

_ENOUGH_TASKS = 64  # with fewer, keys are cut too: for a machine of this many cores, whatever this one has
_KEYS_PER_PART = 4 * KEYS


class Cut(NamedTuple):
    threads: Int
    panels: Int  # of rows, for each KV head
    parts: Int  # of keys


def cycles(shape: Shape, p: Problem, keys: Int) -> Int:
    steps = (p.depth + p.value_depth) // shape.dot.depth + 24  # with the softmax
    return p.batch * p.kv_heads * (ceil_div(p.rows, shape.target.lanes) * (keys + 16) * steps // 2)


def cut(shape: Shape, p: Problem, keys: Int, available: Int) -> Cut:
    """`keys` is the longest sequence. Panels and parts follow from sizes alone, and so do the result's bits."""
    panels = ceil_div(p.rows, shape.panel)
    parts = jit.clamp(keys // _KEYS_PER_PART, 1, _ENOUGH_TASKS // (p.batch * p.kv_heads * panels))
    return Cut(sharing.threads_for(cycles(shape, p, keys), available), panels, parts)


def scratch(shape: Shape, p: Problem, cut: Cut) -> dict[str, Int]:
    sums = select(cut.parts > 1, p.batch * p.kv_heads * cut.panels * cut.parts, cut.threads)
    return {"workspaces": cut.threads * Workspace(shape).nbytes, "sums": sums * Sums(shape).nbytes}


class _Job(NamedTuple):
    problem: Problem
    cut: Cut
    workspaces: Pointer
    sums: Pointer
    kernels: Pointer


@dataclass(frozen=True)
class Attention:
    """The variants are `Few` for each number of rows, and then `Wide` for each number of vectors."""

    shape: Shape
    template: Problem

    @property
    def name(self) -> str:
        return f"attention_{self.template.k.dtype}"

    @property
    def variants(self) -> int:
        return self.shape.few + self.shape.panel // self.shape.target.lanes

    @property
    def _task(self) -> Task:
        return Task(
            Rows(self.template, RUNTIME, RUNTIME, RUNTIME, RUNTIME), RUNTIME, RUNTIME, ADDRESS, ADDRESS
        )

    def variant(self, index: int) -> TaskKernel:
        few = self.shape.few
        return TaskKernel(
            self.shape, *((Few, index + 1) if index < few else (Wide, index - few + 1)), self._task
        )

    def _variant_for(self, p: Problem, rows: Int) -> Int:
        few = self.shape.few
        return select(p.rows <= few, rows, few + ceil_div(rows, self.shape.target.lanes)) - 1

    def _rows(self, job: _Job, number: Int) -> Rows:
        """Late queries come first: under a causal mask theirs are the long tasks."""
        p, panels = job.problem, job.cut.panels
        head, panel = number // panels, panels - 1 - number % panels
        top, bottom = sharing.share(p.rows, self.shape.target.lanes, panel, panels)
        return Rows(p, head // p.kv_heads, head % p.kv_heads, top, bottom - top)

    def define(self, symbol: str) -> None:
        shape, lanes = self.shape, self.shape.target.lanes
        template = _Job(self.template, Cut(RUNTIME, RUNTIME, RUNTIME), ADDRESS, ADDRESS, ADDRESS)

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            p, frame = jit.fetch(self.template, parameters), Frame(place)
            parts = cut(shape, p, _longest(p, frame), frame.threads)
            vectors = ceil_div(p.rows, lanes)
            for width in (vectors // parts.panels, ceil_div(vectors, parts.panels)):
                frame.kernel(self._variant_for(p, jit.minimum(width * lanes, p.rows)))
            sizes = scratch(shape, p, parts)
            memory = frame.book(sum(sizes.values()))
            job = _Job(p, parts, memory, memory + sizes["workspaces"], frame.kernels)
            panels = p.batch * p.kv_heads * parts.panels

            @frame.parallel(panels * parts.parts, parts.threads, template, job)
            def attend(job: _Job, number: Value, thread: Value) -> None:
                rows, parts = self._rows(job, number // job.cut.parts), job.cut.parts
                sums = job.sums + select(parts > 1, number, thread) * Sums(shape).nbytes
                task = Task(
                    rows, number % parts, parts, job.workspaces + thread * Workspace(shape).nbytes, sums
                )
                kernel = job.kernels.word(self._variant_for(job.problem, rows.size)).load_pointer()
                jit.call(kernel, jit.stash(self._task, task))

            with when(parts.parts > 1):
                work = panels * parts.parts * jit.minimum(p.rows, shape.panel) * (p.value_depth // lanes + 20)

                @frame.parallel(panels, sharing.threads_for(work, parts.threads), template, job)
                def join(job: _Job, number: Value, thread: Value) -> None:
                    self._join(
                        self._rows(job, number),
                        job.sums + number * job.cut.parts * Sums(shape).nbytes,
                        job.cut.parts,
                    )

    def _join(self, rows: Rows, first: Pointer, parts: Int) -> None:
        """Brings each part's sums to the largest score of them all, and adds them in order."""
        shape, lanes = self.shape, self.shape.target.lanes

        def each_part() -> Iterator[Sums]:
            return (Sums(shape, first + part * Sums(shape).nbytes) for part in loop(parts))

        def join_row(row: Int, head: Int, query: Int) -> None:
            largest, weight = Var(jit.constant(softmax.MASKED, f32)), Var(jit.constant(0, f32))
            for sums in each_part():
                largest.value = jit.maximum(largest.value, sums.largest.at(row).load())
            for sums in each_part():
                share = softmax.weight(sums.largest.at(row).load(), softmax.origin(largest.value))
                weight.value += share * sums.weight.at(row).load()
                sums.weight.at(row).store(share)

            def total(column: Int) -> Value:
                added = Var(jit.constant(0, f32, lanes))
                for sums in each_part():
                    added.value += sums.values.at(row, column).load(lanes) * sums.weight.at(row).load()
                return added.value

            write_row(rows, head, query, largest.value, weight.value, total)

        for row in rows.each():
            join_row(*row)


def _longest(p: Problem, frame: Frame) -> Int:
    """The most keys that any sequence has. A length past the keys ends the step."""
    if p.lengths is None:
        return p.keys
    longest = Var(0)
    for batch in loop(p.batch):
        length = p.lengths.at(batch).load().cast(s64)
        frame.reject((length < 0) | (length > p.keys), length)
        longest.value = jit.maximum(longest.value, length)
    return longest.value
