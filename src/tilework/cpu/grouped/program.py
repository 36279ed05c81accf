"""The step that repeats a product's step over groups whose sizes are data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.jit import ADDRESS, Int, Pointer, Value, Var, View, loop, select, when
from tilework.layout import RUNTIME, s64
from tilework.runtime.kernels import Kernel
from tilework.runtime.steps import NEEDS_KERNEL, NEEDS_SCRATCH, Frame, StepKernel

STREAMING_ROWS = 16  # whose arithmetic takes as long as reading the weights
_GROUPS_PER_THREAD = 8  # a group with more of the work than this would leave threads idle at the end


class Parameter(NamedTuple):
    """One of the product's. Its value for a group follows from the group's number, first row and size."""

    first: Pointer | Int
    by_group: Int = 0
    by_first_row: Int = 0
    by_size: int = 0


class Groups(NamedTuple):
    count: Int  # type: ignore[assignment]
    rows: Int
    cycles_per_row: Int
    offsets: View
    parameters: tuple[Parameter, ...]


class _Job(NamedTuple):
    groups: Groups
    threads: Int
    edges: Pointer  # each group's first row, and the end
    most_alone: Int  # rows: a group with no more is one task, and a larger one has all threads to itself
    product: Pointer
    frame: Pointer


def edge_bytes(groups: Int) -> Int:
    return jit.round_up((groups + 1) * jit.WORD, jit.CACHE_LINE)


@dataclass(frozen=True)
class Grouped:
    """The variants are the product's, and then its entry point, so that both read one table."""

    product: StepKernel
    template: Groups

    @property
    def name(self) -> str:
        return f"grouped_{self.product.name}"

    @property
    def variants(self) -> int:
        return self.product.variants + 1

    def variant(self, index: int) -> Kernel:
        return self.product.variant(index) if index < self.product.variants else self.product

    def define(self, symbol: str) -> None:
        template = _Job(self.template, RUNTIME, ADDRESS, RUNTIME, ADDRESS, ADDRESS), ADDRESS, RUNTIME

        @jit.function("no_tasks", Pointer, Pointer, s64, s64)
        def no_tasks(*_: object) -> None:
            """With this for a thread pool, the product asks for all that it needs and does nothing."""

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            frame = Frame(place)
            job = self._prepare(jit.fetch(self.template, parameters), frame)
            first = job.edges + edge_bytes(job.groups.count)

            # Nothing may be written while a group lacks anything: first scratch memory, then kernels.
            alone, together = Var(0), Var(0)
            for group, is_alone in _occupied(job):
                need = _rehearse(job, group, is_alone, no_tasks, first, scratch_size=-1)
                alone.value = jit.maximum(alone.value, select(is_alone, need, 0))
                together.value = jit.maximum(together.value, need)
            spacing = sharing.apart(jit.round_up(alone.value, jit.CACHE_LINE), job.threads)
            size = jit.maximum(together.value, job.threads * spacing)
            frame.book(edge_bytes(job.groups.count) + size)
            for group, is_alone in _occupied(job):
                _rehearse(job, group, is_alone, no_tasks, first, size)

            for group, is_alone in _occupied(job):
                with when(~is_alone):
                    _run(job, group, frame.threads, frame.for_each, first, size)

            @frame.parallel(job.groups.count, job.threads, template, (job, first, spacing))
            def multiply(shared: tuple[_Job, Pointer, Int], group: Value, thread: Value) -> None:
                job, first, spacing = shared
                size = _size(job, group)
                with when((size > 0) & (size <= job.most_alone)):
                    _run(job, group, 1, Frame(job.frame).for_each, first + thread * spacing, spacing)

    def _prepare(self, groups: Groups, frame: Frame) -> _Job:
        """Copies the offsets as it checks them, so that another thread cannot change one after."""
        product, edges = frame.kernel(self.product.variants), frame.book(edge_bytes(groups.count))
        end, work = Var(0), Var(0)
        edges.store(0)
        for group in loop(groups.count):
            offset = groups.offsets.at(group).load().cast(s64)
            frame.reject((offset < end.value) | (offset > groups.rows), offset)
            edges.word(group + 1).store(offset)
            work.value += select(offset > end.value, offset - end.value + STREAMING_ROWS, 0)
            end.value = offset
        frame.reject(end.value != groups.rows, end.value)
        threads = sharing.threads_for(work.value * groups.cycles_per_row, frame.threads)
        fair = work.value // (_GROUPS_PER_THREAD * threads)
        unshared = sharing.CYCLES_FOR_TWO // jit.maximum(groups.cycles_per_row, 1)
        return _Job(
            groups, threads, edges, jit.maximum(fair, unshared) - STREAMING_ROWS, product, frame.pointer
        )


def _size(job: _Job, group: Int) -> Value:
    return job.edges.word(group + 1).load() - job.edges.word(group).load()


def _occupied(job: _Job) -> Iterator[tuple[Value, Value]]:
    """Loops over the groups that have rows, and tells whether each is one task."""
    for group in loop(job.groups.count):
        size = _size(job, group)
        with when(size > 0):
            yield group, size <= job.most_alone


def _run(
    job: _Job, group: Int, threads: Int, for_each: Pointer, scratch: Pointer, scratch_size: Int
) -> tuple[Value, Value]:
    """Calls the product on one group. Gives its status, and what it has asked for."""
    first_row, size = job.edges.word(group).load(), _size(job, group)
    words, frame = jit.stack(len(job.groups.parameters) * jit.WORD), Frame(jit.stack(Frame.nbytes))
    for index, (first, *steps) in enumerate(job.groups.parameters):
        moves = (
            step * count
            for step, count in zip(steps, (group, first_row, size), strict=True)
            if not jit.is_constant(step, 0)
        )
        words.word(index).store(first + sum(moves))
    frame.streams = 0
    frame.kernels, frame.threads, frame.for_each = Frame(job.frame).kernels, threads, for_each
    frame.scratch, frame.scratch_size, frame.request = scratch, scratch_size, 0
    return jit.call(job.product, words, frame.pointer), frame.request


def _rehearse(
    job: _Job, group: Int, is_alone: Value, no_tasks: Pointer, scratch: Pointer, scratch_size: Int
) -> Value:
    """Gives the bytes that the product lacks. If it lacks a kernel, the step returns to ask for it."""
    frame = Frame(job.frame)
    status, request = _run(job, group, select(is_alone, 1, frame.threads), no_tasks, scratch, scratch_size)
    with when(status == NEEDS_KERNEL):
        frame.request = request
        jit.return_(status)
    return select(status == NEEDS_SCRATCH, request, 0)
