"""The backward pass as a step. However threads share it, each sum takes the panels in the same order.

A chain is the panels that add into the same totals: those of one KV head, or of all the heads that share a
part of the mask's gradient. While there is a chain for every thread, each works alone. The remaining panels
go in waves, one to a thread, and meanwhile the wave before is added up by ranges of keys.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.attention import cut as forward
from tilework.cpu.attention.backward.keys import KeysKernel, KeysTask
from tilework.cpu.attention.backward.panel import Panel, PanelKernel, PanelTask
from tilework.cpu.attention.backward.problem import Gradients, Record, Room, Totals
from tilework.cpu.attention.problem import Problem, Shape
from tilework.cpu.attention.program import longest
from tilework.jit import ADDRESS, Int, Pointer, Value, ceil_div, loop, select, when
from tilework.layout import RUNTIME
from tilework.runtime.steps import Frame

_RANGES_PER_THREAD = 4  # in a wave: they fill the time that panels of unequal length leave


class Cut(NamedTuple):
    threads: Int
    panels: Int  # of rows, for each KV head
    chain: Int  # panels
    alone: Int  # the panels before the first wave
    total: Int  # all panels
    room_bytes: Int
    record_bytes: Int
    totals_bytes: Int

    @property
    def open_heads(self) -> Int:
        """The most that one wave has panels of."""
        return ceil_div(self.threads - 1, self.panels) + 1


def cycles(shape: Shape, p: Problem) -> Int:
    return forward.cycles(shape, p, p.keys) * 5 // 2


def _sharing_a_mask(gradients: Gradients) -> tuple[Int, Int]:
    """The sequences, and the KV heads of each, that add into the same part of its gradient."""
    if (mask := gradients.diff_mask) is None:
        return 1, 1
    p = gradients.forward
    return select(mask.strides[0] == 0, p.batch, 1), select(mask.strides[1] == 0, p.kv_heads, 1)


def cut(shape: Shape, gradients: Gradients, available: Int) -> Cut:
    p, (sequences, heads) = gradients.forward, _sharing_a_mask(gradients)
    panels = ceil_div(p.rows, shape.panel)
    chain, total = sequences * heads * panels, p.batch * p.kv_heads * panels
    threads = jit.minimum(sharing.threads_for(cycles(shape, p), available), total)
    chains = total // chain
    alone = select(sharing.is_even(chains, threads), chains, chains // threads * threads) * chain
    widest = sharing.largest_share(p.rows, shape.target.lanes, panels)
    parts = Room(shape), Record(shape, gradients, widest), Totals(shape, p.keys)
    return Cut(threads, panels, chain, alone, total, *(sharing.apart(part.nbytes, threads) for part in parts))


def scratch(p: Problem, cut: Cut) -> dict[str, Int]:
    apart, in_waves = (
        select(cut.alone > 0, cut.threads, 0),
        jit.minimum(cut.total - cut.alone, 2 * cut.threads),
    )
    return {
        "workspaces": cut.threads * cut.room_bytes,
        "records": jit.maximum(apart, in_waves) * cut.record_bytes,
        "totals": jit.maximum(apart, cut.open_heads) * cut.totals_bytes,
        "mask_summaries": p.batch * cut.panels * forward.summaries_per_panel(p) * jit.WORD,
    }


class _Job(NamedTuple):
    gradients: Gradients
    cut: Cut
    kernels: Pointer
    rooms: Pointer
    records: Pointer
    totals: Pointer
    summaries: Pointer


class _Wave(NamedTuple):
    """Differentiates a panel for each thread from `first` on, and adds up those from `earlier` to there."""

    job: _Job
    first: Int
    earlier: Int
    ranges: Int  # of keys, for each chain that has any of the earlier panels
    tasks: Int  # for each thread


@dataclass(frozen=True)
class AttentionBackward:
    """The first variant sums over rows. Then there is one for each number of vectors in a panel."""

    shape: Shape
    template: Gradients

    @property
    def name(self) -> str:
        return f"attention_backward_{self.template.forward.name}"

    @property
    def variants(self) -> int:
        return 1 + self.shape.vectors

    @property
    def _panel_task(self) -> PanelTask:
        return PanelTask(
            Panel(self.template, (RUNTIME, RUNTIME, RUNTIME, RUNTIME), ADDRESS), ADDRESS, ADDRESS
        )

    @property
    def _keys_task(self) -> KeysTask:
        return KeysTask(self._panel_task.panel, ADDRESS, RUNTIME, RUNTIME)

    @property
    def _job(self) -> _Job:
        return _Job(self.template, Cut._make([RUNTIME] * len(Cut._fields)), *[ADDRESS] * 5)

    def variant(self, index: int) -> PanelKernel | KeysKernel:
        return (
            PanelKernel(self.shape, index, self._panel_task)
            if index
            else KeysKernel(self.shape, self._keys_task)
        )

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            frame = Frame(place)
            job = self._prepare(jit.fetch(self.template, parameters), frame)

            with when(job.cut.alone > 0):

                @frame.parallel(job.cut.alone // job.cut.chain, job.cut.threads, self._job, job)
                def alone(job: _Job, chain: Value, thread: Value) -> None:
                    for number in loop(chain * job.cut.chain, (chain + 1) * job.cut.chain):
                        panel = self._panel(job, number, thread)
                        self._differentiate(job, panel, number, thread)
                        self._add(job, panel, thread, 0, job.gradients.forward.keys)

            with when(job.cut.alone < job.cut.total):
                self._in_waves(job, frame)

    def _prepare(self, gradients: Gradients, frame: Frame) -> _Job:
        p = gradients.forward
        longest(p, frame)
        division, vectors = (
            cut(self.shape, gradients, frame.threads),
            ceil_div(p.rows, self.shape.target.lanes),
        )
        for variant in (0, vectors // division.panels, ceil_div(vectors, division.panels)):
            frame.kernel(variant)
        return _Job(gradients, division, frame.kernels, *forward.book(frame, scratch(p, division)))

    def _in_waves(self, job: _Job, frame: Frame) -> None:
        threads, _, chain, alone, total, *_ = job.cut
        most_ranges = jit.maximum(ceil_div(job.gradients.forward.keys, self.shape.target.lanes), 1)
        for first in loop(alone, total + threads, threads):
            earlier = jit.maximum(first - threads, alone)
            chains = ceil_div(jit.minimum(first, total), chain) - earlier // chain
            ranges = jit.minimum(ceil_div(_RANGES_PER_THREAD * threads, jit.maximum(chains, 1)), most_ranges)
            wave = _Wave(job, first, earlier, ranges, 1 + ceil_div(chains * ranges, threads))

            @frame.parallel(threads * wave.tasks, threads, _Wave(self._job, *[RUNTIME] * 4), wave)
            def in_wave(wave: _Wave, task: Value, thread: Value) -> None:
                self._in_wave(wave, task // wave.tasks, task % wave.tasks, thread)

    def _in_wave(self, wave: _Wave, seat: Value, turn: Value, thread: Value) -> None:
        """A thread starts with its panel, which is the longer task."""
        job, (threads, panels, chain, alone, total, *_) = wave.job, wave.job.cut

        def panel(number: Int) -> Panel:
            return self._panel(job, number, (number - alone) % (2 * threads))

        with when((turn == 0) & (wave.first + seat < total)):
            self._differentiate(job, panel(wave.first + seat), wave.first + seat, thread)
        with when(turn > 0):
            task = seat * (wave.tasks - 1) + turn - 1
            start = (wave.earlier // chain + task // wave.ranges) * chain
            stop = jit.minimum(start + chain, jit.minimum(wave.first, total))
            keys = sharing.share(
                job.gradients.forward.keys, self.shape.target.lanes, task % wave.ranges, wave.ranges
            )
            for number in loop(jit.maximum(start, wave.earlier), stop):
                self._add(job, panel(number), number // panels % job.cut.open_heads, *keys)

    def _panel(self, job: _Job, number: Int, record: Int) -> Panel:
        """Heads are numbered so that those of a chain are neighbours. Late queries come first."""
        p, (sequences, _), head = (
            job.gradients.forward,
            _sharing_a_mask(job.gradients),
            number // job.cut.panels,
        )
        batch, kv_head = head // (sequences * p.kv_heads) + head % sequences, head // sequences % p.kv_heads
        panels = job.cut.panels
        top, bottom = sharing.share(p.rows, self.shape.target.lanes, panels - 1 - number % panels, panels)
        return Panel(
            job.gradients, (batch, kv_head, top, bottom - top), job.records + record * job.cut.record_bytes
        )

    def _differentiate(self, job: _Job, panel: Panel, number: Int, thread: Value) -> None:
        rows, panels = panel.rows, job.cut.panels
        summaries = forward.summaries_of(rows.problem, job.summaries, rows.batch * panels + number % panels)
        task = PanelTask(panel, job.rooms + thread * job.cut.room_bytes, summaries)
        kernel = job.kernels.word(ceil_div(rows.size, self.shape.target.lanes)).load_pointer()
        jit.call(kernel, jit.stash(self._panel_task, task))

    def _add(self, job: _Job, panel: Panel, totals: Int, first: Int, stop: Int) -> None:
        task = KeysTask(panel, job.totals + totals * job.cut.totals_bytes, first, stop)
        jit.call(job.kernels.load_pointer(), jit.stash(self._keys_task, task))
