"""Attention over sequences that lie end to end. Each is a problem of its own, for the same task kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.attention.cut import Cut, book, cut, cycles, scratch
from tilework.cpu.attention.problem import Problem, Shape
from tilework.cpu.attention.program import Attention, Job, with_scalars
from tilework.cpu.attention.task import TaskKernel
from tilework.jit import ADDRESS, Int, Pointer, Value, Var, View, loop, when
from tilework.layout import RUNTIME, s64
from tilework.runtime.steps import Frame

_BEYOND_MEMORY = 1 << 56  # broadcast offsets may be so many that their bytes would overflow


class Sequences(NamedTuple):
    whole: Problem  # all tokens as one sequence, but with a mask for each
    size: Int  # their number
    offsets: View  # [size + 1]
    longest: Int  # that the mask has room for

    def span(self, number: Int) -> tuple[Value, Value]:
        start, stop = (self.offsets.at(number + end).load().cast(s64) for end in (0, 1))
        return start, stop

    def problem(self, number: Int) -> Problem:
        p, (start, stop) = self.whole, self.span(number)
        moved = {name: getattr(p, name) for name in ("q", "k", "v", "out", "lse")}
        return p._replace(
            queries=stop - start,
            keys=stop - start,
            mask=p.mask and p.mask.at(number, 0, 0, 0),
            **{name: matrix and matrix.at(0, 0, start, 0) for name, matrix in moved.items()},
        )


def _cut(shape: Shape, p: Problem, threads: Int) -> Cut:
    """Keys are never cut: a sequence with many of them has as many rows."""
    return cut(shape, p, p.keys, threads)._replace(threads=threads, parts=1, turns=0)


def even_cycles(shape: Shape, s: Sequences) -> Int:
    """If the sequences were of one length."""
    length = jit.ceil_div(s.whole.queries, s.size)
    return s.size * cycles(shape, s.whole._replace(queries=length), length)


class _Job(NamedTuple):
    sequences: Sequences  # whose offsets are a checked copy
    threads: Int
    tasks: Int  # for each sequence: as many as the longest needs
    summary_bytes: Int  # likewise
    kernels: Pointer
    workspaces: Pointer
    sums: Pointer
    summaries: Pointer


@dataclass(frozen=True)
class RaggedAttention:
    shape: Shape
    template: Sequences

    @property
    def _each(self) -> Attention:
        return Attention(self.shape, self.template.whole)

    @property
    def name(self) -> str:
        return f"ragged_{self._each.name}"

    @property
    def variants(self) -> int:
        return self._each.variants

    def variant(self, index: int) -> TaskKernel:
        return self._each.variant(index)

    def define(self, symbol: str) -> None:
        copied = self.template._replace(offsets=View(ADDRESS, s64, (jit.WORD,)))
        template = _Job(copied, RUNTIME, RUNTIME, RUNTIME, ADDRESS, ADDRESS, ADDRESS, ADDRESS)

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            s, frame = jit.fetch(self.template, parameters), Frame(place)
            job = self._prepare(_checked(s._replace(whole=with_scalars(s.whole)), frame), frame)

            @frame.parallel(s.size * job.tasks, job.threads, template, job)
            def attend(job: _Job, number: Value, thread: Value) -> None:
                sequence, task = number // job.tasks, number % job.tasks
                p = job.sequences.problem(sequence)
                division = _cut(self.shape, p, job.threads)
                with when(task < p.kv_heads * division.panels):
                    summaries = job.summaries + sequence * job.summary_bytes
                    own = Job(p, division, job.kernels, job.workspaces, job.sums, summaries)
                    self._each.attend(own, task, thread, 0, self.shape.vectors)

    def _prepare(self, s: Sequences, frame: Frame) -> _Job:
        shape, work, panels, summary_bytes = self.shape, Var(0), Var(0), Var(0)
        for number in loop(s.size):
            p = s.problem(number)
            with when(p.queries > 0):
                division = _cut(shape, p, 1)
                self._each.ask_for_kernels(p, division, frame)
                work.value += cycles(shape, p, p.keys)
                panels.value = jit.maximum(panels.value, division.panels)
                needed = scratch(shape, p, division)["mask_summaries"]
                summary_bytes.value = jit.maximum(summary_bytes.value, needed)
        threads = sharing.threads_for(work.value, frame.threads)
        sizes = scratch(shape, s.whole, Cut(threads, 0, 0, 1)) | {
            "mask_summaries": s.size * summary_bytes.value
        }
        memory = book(frame, sizes, kept=_offsets_bytes(s))
        return _Job(s, threads, s.whole.kv_heads * panels.value, summary_bytes.value, frame.kernels, *memory)


def _offsets_bytes(s: Sequences) -> Int:
    return jit.round_up((jit.minimum(s.size, _BEYOND_MEMORY) + 1) * jit.WORD, jit.CACHE_LINE)


def _checked(s: Sequences, frame: Frame) -> Sequences:
    """With a copy of the offsets, which no other thread can change, at the start of the scratch memory."""
    copy, tokens = View(frame.book(_offsets_bytes(s)), s64, (jit.WORD,)), s.whole.queries
    previous = Var(0)
    for number in loop(s.size + 1):
        offset = s.offsets.at(number).load().cast(s64)
        least = jit.select(number == s.size, tokens, previous.value)
        most = jit.select(number == 0, 0, jit.minimum(previous.value + s.longest, tokens))
        frame.reject((offset < least) | (offset > most), offset)
        copy.at(number).store(offset)
        previous.value = offset
    return s._replace(offsets=copy)
