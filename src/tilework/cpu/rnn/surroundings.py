"""What a task of a stage finds around it: its arrays in this turn, and the formulas to apply to them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from tilework import expr, jit
from tilework.cpu.rnn.problem import TURN, Job
from tilework.cpu.rnn.stages import SUMS, TOTALS, Place
from tilework.cpu.rnn.tiles import MOST_ROWS, totals_view
from tilework.jit import Int, Pointer, Value, View, loop
from tilework.layout import bf16, f32, s64
from tilework.runtime.steps import Frame

if TYPE_CHECKING:
    from tilework.cpu.rnn.sweep import Sweep


class Patch(NamedTuple):
    """Rows count from the group's first, on through the turns."""

    top: Int
    rows: Int
    left: Int
    blocks: Int


class Surroundings:
    def __init__(self, sweep: Sweep, number: int, closure: Pointer) -> None:
        self.sweep, self.stage, self.turn = sweep, sweep.script.stages[number], jit.fetch(TURN, closure)
        job = jit.fetch(Job.template(len(sweep.script.stages)), self.turn.job)
        self.kernels = Frame(job.frame).kernels
        self.cut, self._way = job.cuts[number], jit.fetch(sweep.template.ways[0], self.turn.way)
        self.channels = jit.fetch(sweep.template, job.parameters).sizes.channels
        self.width: Int = getattr(self.channels, self.stage.width)
        self.arrays = dict(zip(sweep.arrays, self._way.arrays, strict=True))
        self.totals = totals_view(jit.NULL, sweep.dot.total)
        if self.stage.product:
            self.totals = self.totals._replace(base=jit.stack(MOST_ROWS * jit.known(self.totals.strides[0])))

        nodes = dict.fromkeys(node for _, formula in self.stage.writes for node in expr.walk(formula))
        self._reads = {node: sweep.script.places[int(node.value)] for node in nodes if node.op == "operand"}
        places = [*self._reads.values(), *(place for place, _ in self.stage.writes)]
        self._views = {name: self._view(name) for name, _ in places}

    def _view(self, name: str) -> View:
        if name == SUMS:
            vector = 4 * self.sweep.target.lanes
            row_bytes = len(self.sweep.script.ahead[0].writes) * vector
            return View(self.turn.sums, f32, (row_bytes, vector, self.turn.sums_rows * row_bytes))
        return self.totals if name == TOTALS else self.at_turn(name, self.turn.turn)

    def at_turn(self, name: str, turn: Int) -> View:
        """The group's rows of an array."""
        view, mask = self.arrays[name]
        return view.at(turn & mask, self.turn.top, 0, 0).last(3)

    def is_live(self, turn: Int, row: Int) -> Value:
        length = self.at_turn("lengths", 0).at(row, 0, 0).load().cast(s64)
        return length > self._way.start + turn * self._way.pace

    def finish(self, patch: Patch) -> None:
        """Applies the formulas. The totals are those of the patch."""
        narrow = jit.convert_flushing if self.sweep.dot.a is bf16 else jit.convert  # as that dot step does
        for j in loop(patch.blocks):
            for i in loop(patch.rows):
                known = {node: self._load(place, patch, i, j) for node, place in self._reads.items()}
                values = [
                    jit.evaluate(formula, known, self.sweep.target.lanes) for _, formula in self.stage.writes
                ]
                for (place, _), value in zip(self.stage.writes, values, strict=True):
                    vector, count = self._vector(place, patch, i, j)
                    vector.store(narrow(value, vector.dtype), count)

    def _vector(self, place: Place, patch: Patch, i: Int, j: Int) -> tuple[View, Int | None]:
        """Where it is, and its length if that may be short."""
        view, block = self._views[place.array], patch.left + j
        view = (
            view.at(i, place.gate, j) if place.array == TOTALS else view.at(patch.top + i, place.gate, block)
        )
        count = self.width - block * self.sweep.target.lanes if self.sweep.masked else None
        return view._replace(strides=(0 if view.is_broadcast else view.dtype.itemsize,)), count

    def _load(self, place: Place, patch: Patch, i: Int, j: Int) -> Value:
        if place.array == "lengths":
            return self.is_live(self.turn.turn, patch.top + i)
        vector, count = self._vector(place, patch, i, j)
        return jit.convert(vector.load(self.sweep.target.lanes, count), f32)
