"""Dropout of attention's weights. The backward pass draws the same numbers again, so no mask is kept."""

from __future__ import annotations

from tilework import jit
from tilework.cpu.attention.problem import Dropped, as_float
from tilework.cpu.attention.rows import Rows
from tilework.cpu.attention.workspace import MOST_KEYS
from tilework.cpu.philox import Philox
from tilework.jit import Int, Value, View
from tilework.layout import boolean, s32, s64
from tilework.specs.draws import PER_COUNTER


class Dropping:
    """Traces the dropout of one task. Draws are numbered as if each row's keys filled whole counters."""

    def __init__(self, dropped: Dropped, rows: Rows, padded: int) -> None:
        p, self._dropped, self._padded, self._lanes = rows.problem, dropped, padded, jit.target().lanes
        self._room = View(jit.stack((MOST_KEYS + 2 * PER_COUNTER) * padded), boolean, (padded, 1))
        self.factor, per_row = as_float(dropped.factor), jit.ceil_div(p.keys, PER_COUNTER)

        def first_counter(head: Value, query: Value) -> Value:
            return (query + (rows.batch * p.kv_heads * p.group + head) * p.queries) * per_row

        self._counters = rows.listed(padded, s64, first_counter)

    def draw(self, start: Int, count: Int) -> None:
        """Decides on a run of keys, which then count from its start."""
        generator, threshold = Philox(self._dropped.source), jit.as_value(self._dropped.threshold).cast(s32)
        skipped = start % PER_COUNTER
        for key in jit.loop(0, skipped + count, PER_COUNTER):
            for row in jit.loop(0, self._padded, self._lanes):
                words = generator.words(
                    self._counters.at(row).load(self._lanes) + (start + key) // PER_COUNTER
                )
                draws = [half for word in words for half in (word & 0xFFFF, word.logical_shift(16))]
                for index, draw in enumerate(draws):
                    self._room.at(key + index, row).store(draw >= threshold)
        self._kept = self._room.at(skipped, 0)

    def keeps(self, key: Int, row: Int) -> Value:
        return self._kept.at(key, row).load(self._lanes)

    def __call__(self, values: Value, key: Int, row: Int) -> Value:
        """One key's values for a vector of rows, after dropout."""
        return jit.select(self.keeps(key, row), values * self.factor, 0.0)
