"""Attention as a step: running its tasks, and joining the ranges of keys where those were cut too."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.attention import softmax
from tilework.cpu.attention.cut import Cut, book, cut, scratch, summaries_of
from tilework.cpu.attention.few import Few
from tilework.cpu.attention.form import write_row
from tilework.cpu.attention.problem import Problem, Shape, as_bits, as_float, times
from tilework.cpu.attention.rows import Rows
from tilework.cpu.attention.task import Task, TaskKernel
from tilework.cpu.attention.wide import Wide
from tilework.cpu.attention.workspace import Sums
from tilework.jit import ADDRESS, Int, Pointer, Value, Var, ceil_div, loop, select, when
from tilework.layout import RUNTIME, f32, s64
from tilework.runtime.steps import Frame


class Job(NamedTuple):
    problem: Problem
    cut: Cut
    kernels: Pointer
    workspaces: Pointer
    sums: Pointer
    summaries: Pointer

    @property
    def panels(self) -> Int:
        """Of all heads."""
        return self.problem.batch * self.problem.kv_heads * self.cut.panels


@dataclass(frozen=True)
class Attention:
    """The variants are `Few` for each number of rows, and then `Wide` for each number of vectors."""

    shape: Shape
    template: Problem

    @property
    def name(self) -> str:
        return f"attention_{self.template.name}"

    @property
    def variants(self) -> int:
        return self.shape.few + self.shape.vectors

    @property
    def _task(self) -> Task:
        rows = Rows(self.template, RUNTIME, RUNTIME, RUNTIME, RUNTIME)
        return Task(rows, RUNTIME, RUNTIME, RUNTIME, RUNTIME, ADDRESS, ADDRESS, ADDRESS)

    def variant(self, index: int) -> TaskKernel:
        if index < self.shape.few:
            return TaskKernel(self.shape, Few, index + 1, self._task)
        return TaskKernel(self.shape, Wide, index - self.shape.few + 1, self._task)

    def _variant_for(self, rows: Int, is_few: jit.Truth) -> Int:
        return select(is_few, rows, self.shape.few + ceil_div(rows, self.shape.target.lanes)) - 1

    def _rows(self, job: Job, number: Int) -> Rows:
        """Late queries come first: under a causal mask theirs are the long tasks."""
        p, panels, wide = job.problem, job.cut.panels, job.cut.wide_panels
        head, panel, wide_rows = number // panels, panels - 1 - number % panels, p.rows - job.cut.few_rows
        top, bottom = sharing.share(wide_rows, self.shape.target.lanes, panel, jit.maximum(wide, 1))
        top, bottom = select(panel < wide, top, wide_rows), select(panel < wide, bottom, p.rows)
        return Rows(p, head // p.kv_heads, head % p.kv_heads, top, bottom - top)

    def define(self, symbol: str) -> None:
        shape, lanes = self.shape, self.shape.target.lanes
        division = Cut._make([RUNTIME] * len(Cut._fields))
        template = Job(self.template, division, ADDRESS, ADDRESS, ADDRESS, ADDRESS)

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            p, frame = jit.fetch(self.template, parameters), Frame(place)
            job = self._prepare(with_scalars(p), frame)
            threads, parts, panels = job.cut.threads, job.cut.parts, job.panels
            tasks = select(job.cut.turns > 0, threads * job.cut.turns, panels * parts)

            @frame.parallel(tasks, threads, template, job)
            def attend(job: Job, number: Value, thread: Value) -> None:
                task, first, stop = Var(number), Var(0), Var(shape.vectors)
                with when(job.cut.turns > 0):
                    piece = job.cut.piece(number, job.panels * job.cut.parts, shape.vectors)
                    task.value, first.value, stop.value = piece
                with when(first.value < stop.value):
                    self.attend(job, task.value, thread, first.value, stop.value)

            with when(parts > 1):
                work = panels * parts * jit.minimum(p.rows, shape.panel) * (p.value_depth // lanes + 20)

                @frame.parallel(panels, sharing.threads_for(work, threads), template, job)
                def join(job: Job, number: Value, thread: Value) -> None:
                    self._join(job, number)

    def ask_for_kernels(self, p: Problem, division: Cut, frame: Frame) -> None:
        lanes = self.shape.target.lanes
        vectors, wide = ceil_div(p.rows - division.few_rows, lanes), jit.maximum(division.wide_panels, 1)
        frame.kernel(self._variant_for(jit.maximum(division.few_rows, 1), True), needed=division.few_rows > 0)
        narrowest = select(division.turns > 0, 1, jit.maximum(vectors // wide, 1))
        for width in loop(narrowest, ceil_div(vectors, wide) + 1):
            frame.kernel(self._variant_for(width * lanes, False))

    def _prepare(self, p: Problem, frame: Frame) -> Job:
        division = cut(self.shape, p, longest(p, frame), frame.threads)
        self.ask_for_kernels(p, division, frame)
        return Job(p, division, frame.kernels, *book(frame, scratch(self.shape, p, division)))

    def attend(self, job: Job, number: Value, thread: Value, first: Int, stop: Int) -> None:
        """Takes the rows that correspond to vectors `first` to `stop` of a full panel."""
        panels, parts, lanes = job.cut.panels, job.cut.parts, self.shape.target.lanes
        rows = self._rows(job, number // parts)
        workspace = job.workspaces + thread * job.cut.workspace_bytes(self.shape)
        sums = job.sums + select(parts > 1, number, thread) * job.cut.sums_bytes(self.shape)
        summaries = summaries_of(job.problem, job.summaries, rows.batch * panels + number // parts % panels)
        top, bottom = (
            jit.minimum(ceil_div(rows.size, lanes) * edge // self.shape.vectors * lanes, rows.size)
            for edge in (first, stop)
        )
        with when(top < bottom):
            task = Task(rows, rows.top + top, bottom - top, number % parts, parts, workspace, sums, summaries)
            is_few = rows.top == job.problem.rows - job.cut.few_rows
            kernel = job.kernels.word(self._variant_for(task.size, is_few)).load_pointer()
            jit.call(kernel, jit.stash(self._task, task))

    def _join(self, job: Job, number: Value) -> None:
        """Brings each part's sums to the largest score of them all, and adds them in order."""
        shape, lanes = self.shape, self.shape.target.lanes
        rows, parts = self._rows(job, number), job.cut.parts

        def each_part() -> Iterator[Sums]:
            for part in loop(number * parts, (number + 1) * parts):
                yield Sums(shape, job.sums + part * job.cut.sums_bytes(shape))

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

            p, at = job.problem, (rows.batch, head, query, 0)
            write_row(p, p.out.at(*at), weight.value, total)
            if p.lse is not None:
                p.lse.at(*at).store(softmax.log_sum(largest.value, weight.value))

        for row in rows.each():
            join_row(*row)


def with_scalars(p: Problem) -> Problem:
    """With the scale and the cap that this execution brings."""
    scale = as_bits(times(as_float(p.scale), p.score_factors))
    return p._replace(scale=scale, softcap=p.softcap if p.cap is None else as_bits(p.cap.load()))


def longest(p: Problem, frame: Frame) -> Int:
    """The most keys that any sequence has. A length past the keys ends the step."""
    if p.lengths is None:
        return p.keys
    most = Var(0)
    for batch in loop(p.batch):
        length = p.lengths.at(batch).load().cast(s64)
        frame.reject((length < 0) | (length > p.keys), length)
        most.value = jit.maximum(most.value, length)
    return most.value
