"""The sums over rows: one panel's part of dK, dV and the mask's gradient, for a range of the keys.

Each total takes the panels one after another, so it does not matter how the keys are cut into ranges.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.attention.backward.panel import Panel
from tilework.cpu.attention.backward.problem import Record, Totals
from tilework.cpu.attention.form import clamped_rows, fill_row, prefetch_row
from tilework.cpu.attention.problem import Shape
from tilework.cpu.attention.rows import Places
from tilework.cpu.attention.workspace import narrowed
from tilework.cpu.contraction import Term
from tilework.jit import Int, Pointer, Value, View, loop, when
from tilework.layout import f32

_TILES_AHEAD = 2  # their arithmetic outlasts the way from a distant core


class KeysTask(NamedTuple):
    panel: Panel
    totals: Pointer
    first: Int
    stop: Int


class _Sums:
    def __init__(self, shape: Shape, task: KeysTask) -> None:
        self.shape, self.task, self.rows, self.lanes = shape, task, task.panel.rows, shape.target.lanes
        padded = jit.round_up(self.rows.size, self.lanes)
        self.record = Record(shape, task.panel.gradients, padded, task.panel.record)

    def _runs(self) -> Iterator[tuple[Int, Int]]:
        for start, count in self.record.runs():
            yield jit.maximum(start, self.task.first), jit.minimum(start + count, self.task.stop)

    def add_product(self, by_key: View, panel: View, totals: View, output: View, depth: int) -> None:
        """The panel with a head's last rows starts the totals, and that with its first rows writes them."""
        lanes, rows, vectors = self.lanes, self.rows, -(-depth // self.lanes)
        if not vectors:
            return
        with when(rows.top + rows.size == rows.problem.rows):
            for key in loop(self.task.first, self.task.stop):
                fill_row(totals.at(key, 0), vectors * lanes, lambda *_: jit.constant(0, f32, lanes))

        # Equal stretches of the depth, each at most as wide as a tile.
        width = -(-vectors // -(-vectors * lanes // self.shape.panel))
        whole, by_key = vectors // width * width, narrowed(by_key, self.shape.dot.a)
        for left in loop(0, whole * lanes, width * lanes):
            self._add_stretch(by_key, panel, totals, left, width)
        if whole < vectors:
            self._add_stretch(by_key, panel, totals, whole * lanes, vectors - whole)

        def total(row: View, column: Int, _: Int | None) -> Value:
            return row.at(column).load(lanes)

        with when(rows.top == 0):
            for key in loop(self.task.first, self.task.stop):
                fill_row(
                    output.at(rows.batch, rows.kv_head, key, 0), depth, partial(total, totals.at(key, 0))
                )

    def _add_stretch(self, by_key: View, panel: View, totals: View, left: Int, width: int) -> None:
        """Rows past the last key repeat it, and store the same sums in the same place."""
        dot, lanes, height = self.shape.dot, self.lanes, self.shape.tile_height(width)
        b = contraction.packed_columns(dot, panel.at(left * dot.depth), dot.depth)
        for start, stop in self._runs():
            for first in loop(start, stop, height):
                starts = [totals.at(jit.minimum(first + i, stop - 1), left) for i in range(height)]
                places = [[row.at(j * lanes) for j in range(width)] for row in starts]
                for place in (place for row in places for place in row):
                    place.base.prefetch()
                for i in range(height):  # another core may have written them
                    prefetch_row(by_key.at(first + _TILES_AHEAD * height + i, 0), self.shape.panel)
                a = clamped_rows(partial(contraction.broadcast_rows, dot), by_key, first, height, stop)
                term = Term(a, b, 0, self.rows.size, dot.depth)
                added = contraction.contract(dot, contraction.zeros(dot, height, width), [term])
                sums = [
                    (place, place.load(lanes) + more)
                    for row, results in zip(places, added, strict=True)
                    for place, more in zip(row, results, strict=True)
                ]
                for place, total in sums:
                    place.store(total)

    def add_to_mask(self, diff_mask: View) -> None:
        lanes, rows = self.lanes, self.rows
        places = Places(rows, self.shape.panel, diff_mask)
        for start, stop in self._runs():
            for row in loop(0, rows.size, lanes):
                for key, width in jit.blocks(start, stop, lanes):
                    block = [self.record.diff_mask.at(key + i, row).load(lanes) for i in range(lanes)]
                    for i, more in enumerate(jit.transpose(block)):
                        with when(row + i < rows.size):
                            place = places[row + i].at(key)
                            place.store(place.load(lanes, width) + more, width)


@dataclass(frozen=True)
class KeysKernel:
    shape: Shape
    template: KeysTask

    @property
    def name(self) -> str:
        return f"attention_backward_keys_{self.template.panel.rows.problem.name}"

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            task = jit.fetch(self.template, arguments)
            sums, gradients, p = _Sums(self.shape, task), task.panel.gradients, task.panel.rows.problem
            record, totals = sums.record, Totals(self.shape, p.keys, task.totals)
            sums.add_product(record.diff_scores, record.queries, totals.diff_k, gradients.diff_k, p.depth)
            sums.add_product(record.weights, record.diff_outs, totals.diff_v, gradients.diff_v, p.value_depth)
            if gradients.diff_mask is not None:
                sums.add_to_mask(gradients.diff_mask)
