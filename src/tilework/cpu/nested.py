"""A step that runs a table of other steps for each item of a batch, each thread in an arena of its own."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.jit import ADDRESS, Int, Pointer, Value, when
from tilework.layout import RUNTIME
from tilework.runtime import gate
from tilework.runtime.steps import DONE, NEEDS_KERNEL, Frame, PlainKernel, Program, Step

_VARIANTS = 1 << 20  # more than any kernel has: a request holds an inner step and one of its variants


class Batched(NamedTuple):
    """A buffer of the table, and how far it moves along each axis of the batch."""

    start: Pointer
    byte_strides: tuple[Int, ...]


class _Problem(NamedTuple):
    run_table: Pointer | int
    table: Pointer | int
    batch: tuple[Int, ...]
    buffers: tuple[Batched, ...]
    numbers: tuple[Int, ...]
    cycles: Int


class _Job(NamedTuple):
    problem: _Problem
    outer: Pointer  # the step's own frame
    threads: Int
    failure: Pointer  # a word: an item's status in the low byte, and its request above


def _arena_size(p: _Problem, threads: Int) -> Int:
    return sharing.apart(p.numbers[0], threads)


@dataclass(frozen=True)
class _ForEachItem(PlainKernel):
    template: _Problem

    name = "nested"

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            p, frame, failure = jit.fetch(self.template, parameters), Frame(place), jit.stack(jit.WORD)
            threads = sharing.threads_for(p.cycles, frame.threads)
            job = _Job(p, place, threads, failure)
            frame.book(threads * _arena_size(p, threads))
            failure.store(DONE)

            @frame.parallel(math.prod(p.batch), threads, _Job(self.template, ADDRESS, RUNTIME, ADDRESS), job)
            def run_item(job: _Job, item: Value, thread: Value) -> None:
                with when(job.failure.atomic_load() == DONE):
                    _run_item(job, item, thread)

            frame.request = failure.load() >> 8
            jit.return_(failure.load() & 0xFF)


def _run_item(job: _Job, item: Value, thread: Value) -> None:
    p, outer, position = job.problem, Frame(job.outer), list[Value]()
    for size in reversed(p.batch):
        position.insert(0, item % size)
        item //= size
    starts = [
        start + sum(index * stride for index, stride in zip(position, strides, strict=True))
        for start, strides in p.buffers
    ]
    slots = jit.stack((len(starts) + 2 + len(p.numbers)) * jit.WORD)
    share, arena_size = outer.scratch_size // job.threads & -jit.CACHE_LINE, _arena_size(p, job.threads)
    arena, data = outer.scratch + thread * share, slots.word(len(starts) + 3)
    for index, word in enumerate([*starts, arena, data, *p.numbers]):
        slots.word(index).store(word)
    frame = Frame(jit.stack(Frame.nbytes))
    frame.step, frame.threads, frame.for_each, frame.clock = 0, 1, outer.for_each, jit.NULL
    frame.stamps, frame.streams = jit.NULL, 0
    frame.scratch, frame.scratch_size, frame.is_supplied = (
        arena + arena_size,
        share - arena_size,
        outer.is_supplied,
    )
    assert isinstance(p.run_table, Pointer)
    status = jit.call(p.run_table, p.table, slots, frame.pointer)
    with when(status != DONE):
        room = job.threads * (arena_size + frame.request + jit.CACHE_LINE)
        request = jit.select(status == NEEDS_KERNEL, frame.step * _VARIANTS + frame.request, room)
        job.failure.atomic_store(request << 8 | status)


class _Program(Program):
    """Its variants are those of the inner steps. It keeps `owner`, and so the table, alive."""

    def __init__(self, kernel: _ForEachItem, inner: Sequence[Step], owner: object) -> None:
        super().__init__(kernel, jit.current_target())
        self._inner, self._owner = inner, owner

    def load(self, index: int = -1) -> int:
        if index == -1:
            return super().load()
        return self._inner[index // _VARIANTS].program.load(index % _VARIANTS)


def for_each_item(
    inner: Sequence[Step],
    table: array[int],
    batch: Sequence[int],
    buffers: Sequence[Batched],
    numbers: Sequence[int],
    owner: object,
) -> Step:
    """`table` holds `inner`, which must not reject their data, and must be free to run twice.

    Its slots are `buffers`, an arena of `numbers[0]` bytes, the address of the other numbers, and `numbers`.
    """
    cycles = math.prod(batch) * sum(step.cycles for step in inner)
    axes = (RUNTIME,) * len(batch)
    form = (Batched(ADDRESS, axes),) * len(buffers), (RUNTIME,) * len(numbers)
    kernel = _ForEachItem(_Problem(ADDRESS, ADDRESS, axes, *form, RUNTIME))
    p = _Problem(gate.table_runner()[0], table.buffer_info()[0], (*batch,), (*buffers,), (*numbers,), cycles)

    def scratch(available: int) -> dict[str, int]:
        threads = sharing.threads_for(cycles, available)
        return {"arenas": jit.known(threads * _arena_size(p, threads))}

    return Step(_Program(kernel, inner, (owner, table)), p, cycles, scratch)
