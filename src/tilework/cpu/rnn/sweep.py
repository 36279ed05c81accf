"""The step that takes a layer through time: its entry point, and the loops over groups and turns."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.rnn.blocking import Blocker, Cut, Sharing, Sizes
from tilework.cpu.rnn.problem import TURN, Job, Problem, Turn
from tilework.cpu.rnn.stages import Script, Stage
from tilework.cpu.rnn.task import define_task
from tilework.cpu.rnn.tiles import TILE_KINDS, Tile, tile_number
from tilework.jit import Dot, Int, Pointer, Value, loop, when
from tilework.layout import DataType, s64
from tilework.runtime.steps import Frame


@dataclass(frozen=True)
class Sweep:
    name: str
    target: jit.Target
    dot: Dot
    dtype: DataType  # of the weights
    script: Script
    arrays: tuple[str, ...]  # their names
    template: Problem
    masked: bool  # whether any width ends in a short vector
    ragged: bool  # whether any depth ends in a short step
    variants = math.prod(TILE_KINDS)

    def variant(self, index: int) -> Tile:
        gates, terms, height, blocks = (int(digit) + 1 for digit in np.unravel_index(index, TILE_KINDS))
        return Tile(self.dot, self.dtype, gates, terms, height, blocks, self.ragged)

    def blocker(self, sizes: Sizes) -> Blocker:
        return Blocker(self.target, self.dot, self.dtype, self.script, len(self.template.ways), sizes)

    def define(self, symbol: str) -> None:
        stages, template = self.script.stages, Job.template(len(self.script.stages))
        tasks = [define_task(self, number) for number in range(len(stages))]

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            p, frame = jit.fetch(self.template, parameters), Frame(place)
            self._check_lengths(p, frame)
            blocker = self.blocker(p.sizes)
            parts = blocker.share(frame.threads)
            frame.book(parts.threads * parts.sums_bytes)
            job = Job(
                parameters, place, parts, tuple(self._prepared_cut(frame, blocker, s, parts) for s in stages)
            )

            @jit.function("sweep", Pointer, s64, s64)
            def sweep(job: Pointer, task: Value, thread: Value) -> None:
                self._sweep(job, tasks, task, thread)

            jit.call(
                frame.for_each, sweep, jit.stash(template, job), len(p.ways) * parts.groups, parts.threads
            )

    def _check_lengths(self, p: Problem, frame: Frame) -> None:
        """No address depends on them, so another thread does no harm by changing one afterwards."""
        if "lengths" in self.arrays:
            for row in loop(p.sizes.batch):
                length = p.ways[0].arrays[self.arrays.index("lengths")].view.at(row, 0, 0).load().cast(s64)
                frame.reject((length < 0) | (length > p.sizes.steps), length)

    def _prepared_cut(self, frame: Frame, blocker: Blocker, stage: Stage, parts: Sharing) -> Cut:
        """Asks for the tiles: of both heights, whole and at the end of a task."""
        cut = blocker.cut(stage, parts)
        if stage.product:
            ends = (
                blocks % cut.tile_blocks
                for blocks in (cut.task_blocks, blocker.blocks(stage) % cut.task_blocks)
            )
            for blocks in (cut.tile_blocks, *(jit.select(end > 0, end, cut.tile_blocks) for end in ends)):
                for height in (cut.height, cut.lower):
                    frame.kernel(tile_number(stage.product, height, blocks))
        return cut

    def _sweep(self, shared: Pointer, tasks: Sequence[Pointer], task: Value, thread: Value) -> None:
        script, job = self.script, jit.fetch(Job.template(len(tasks)), shared)
        (steps, batch, _), frame, parts = (
            jit.fetch(self.template, job.parameters).sizes,
            Frame(job.frame),
            job.parts,
        )
        way = job.parameters.word(task // parts.groups * self._way_words)
        top, bottom = sharing.share(batch, 1, task % parts.groups, parts.groups)
        rows, sums = bottom - top, frame.scratch + thread * parts.sums_bytes
        row_bytes = sum(s.product.gates for s in script.ahead if s.product) * 4 * self.target.lanes
        with when(rows == 0):
            jit.return_(0)

        def run(stages: Sequence[Stage], turn: Int, slot: Int = 0, turns: Int = 1) -> None:
            arguments = Turn(
                shared, way, top, rows, sums + slot * rows * row_bytes, parts.chunk * rows, turn, turns
            )
            closure = jit.stash(TURN, arguments)
            for number in map(script.stages.index, stages):
                cut = job.cuts[number]
                jit.call(
                    frame.for_each, tasks[number], closure, cut.row_parts * cut.column_parts, cut.threads
                )

        run(script.opening, 0)
        for first, turns in jit.blocks(0, steps, parts.chunk):
            run(script.ahead, first, 0, turns)
            for slot in loop(turns):
                run(script.turn, first + slot, slot)
        run(script.closing, steps)

    @property
    def _way_words(self) -> int:
        way = self.template.ways[0]
        return len([*jit.runtime_leaves(way, way)])
