"""The gradients that one panel of rows gives. As in the wide form, the rows lie across the lanes.

With P for the weights, and D for the dropout:

    dS = P * (D(dO @ V^T) - rowsum(dO * O))     dQ = dS @ K     dK += dS^T @ Q     dV += D(P)^T @ dO

The scores and dQ are the two products of a forward pass whose values are K, and dO @ V^T is the first of
another. Only the two that sum over rows need a tile of their own.

P is exp(scores - lse). But a large lse has lost the logarithm of the sum to rounding, as where all of a row's
keys have a mask of -1e9. A panel with such a row first finds its largest scores and its sums again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.attention import softmax
from tilework.cpu.attention.backward.problem import ANY_HEIGHT, Gradients, Room, Totals, halves
from tilework.cpu.attention.coded import Matrix
from tilework.cpu.attention.masks import Bias
from tilework.cpu.attention.problem import Shape, as_bits, as_float
from tilework.cpu.attention.rows import Rows
from tilework.cpu.attention.task import add_keys
from tilework.cpu.attention.wide import Wide
from tilework.cpu.contraction import Term
from tilework.jit import Int, Pointer, Value, Var, View, loop
from tilework.layout import boolean, f32

_MOST_HEIGHT = 8  # which divides the usual lengths
_COARSE_LSE = 64.0  # below it, rounding changes a weight by at most 2^-19 of itself


class Task(NamedTuple):
    rows: Rows
    diff_out: View
    diff_q: View
    room: Pointer
    totals: Pointer
    summaries: Pointer  # of the mask, a word for each block of keys; or null

    @staticmethod
    def of(gradients: Gradients, place: Sequence[Int], *memory: Pointer) -> Task:
        return Task(Rows(gradients.forward, *place), gradients.diff_out, gradients.diff_q, *memory)


class _Panel(Wide):
    def __init__(self, shape: Shape, size: int, task: Task) -> None:
        rows, p, self._room = task.rows, task.rows.problem, Room(shape, task.room)
        (first, second), one = halves(shape), as_bits(jit.constant(1, f32))
        own = p._replace(out=task.diff_q, value_depth=p.depth, empty=0)
        other = p._replace(q=task.diff_out, scale=one, mask=None, lse=None, dropout=None)
        super().__init__(first, size, rows._replace(problem=own), *self._room.halves[0])
        self._upstream = Wide(second, size, rows._replace(problem=other), *self._room.halves[1])
        self._diff_keys, self._diff_values = Totals(shape, p.keys).at(task.totals)

    def begin(self) -> None:
        super().begin()
        self._upstream.begin()
        for row in loop(self.padded_rows):
            self._room.deltas.at(row).store(self._delta(row))
        self._pack(self, self._room.queries)
        self._pack(self._upstream, self._room.diff_outs)

    def add_all_keys(self, summaries: Pointer) -> None:
        """Both passes are one loop, so that the scores and the masks are compiled once."""
        lanes, sums, is_coarse = self.lanes, self.sums, Var(jit.constant(False, boolean))
        for row in loop(self.padded_rows):
            lse = self.places.of("lse", row).load(1)
            sums.largest.at(row).store(lse)
            is_coarse.value |= (abs(lse) >= _COARSE_LSE) & (lse != softmax.MASKED)
        for column in self._columns:
            largest = sums.largest.at(column)
            largest.store(jit.select(is_coarse.value, softmax.MASKED, largest.load(lanes)))
            sums.weight.at(column).store(jit.splat((~is_coarse.value).cast(f32), lanes))
        for turn in loop(jit.select(is_coarse.value, 0, 1), 2):
            self._only_sums = turn == 0
            for column in self._columns:  # dQ is a plain sum
                self.space.decay.at(column).store(jit.constant(1, f32, lanes))
            add_keys(self, 0, 1, summaries)

    def end(self, is_result: Value) -> None:
        """Rows that met no block have no totals, and a weight of zero makes them empty."""
        for column in self._columns:
            self.sums.weight.at(column).store(jit.splat(self._has_totals.value.cast(f32), self.lanes))
        super().end(is_result)

    def _delta(self, row: Int) -> Value:
        total, depth = Var(jit.constant(0, f32, self.lanes)), self._upstream.shape.depth
        operands = [self._upstream.places.of(name, row) for name in ("q", "out")]
        for column in loop(0, depth, self.lanes):
            width = depth - column if depth % self.lanes else None
            a, b = (jit.convert(each.at(column).load(self.lanes, width), f32) for each in operands)
            total.value = jit.multiply_add(a, b, total.value)
        return jit.reduce_lanes(total.value, Value.__add__)

    def _pack(self, half: Wide, panel: View) -> None:
        """The rows of its Q. An odd row's partner is zero."""
        dot, lanes, depth = self.dot, self.lanes, half.shape.depth
        for row in loop(0, self.rows.size, dot.depth):
            sources = [half.places.of("q", row + i) for i in range(dot.depth)]
            for column in loop(0, depth, lanes):
                width = depth - column if depth % lanes else None
                first, *others = (jit.convert(x.at(column).load(lanes, width), dot.b) for x in sources)
                others = [jit.select(row + 1 < self.rows.size, other, 0) for other in others]
                panel.at(row, column * dot.depth).store(jit.interleave([first, *others]))

    def add_block(self, keys: Matrix, values: Matrix, count: Int, bias: Bias) -> None:
        self.score(keys, values, count)
        if self.problem.softcap is not None:
            self._cap(count)
        self.mask(bias, count)
        with jit.when(self._only_sums):
            self.weigh(count)
        with jit.otherwise():
            self._add_gradients(keys, values, count, bias)

    def _add_gradients(self, keys: Matrix, values: Matrix, count: Int, bias: Bias) -> None:
        self._upstream.score(values, None, count)
        self._differentiate(count)
        self._add_over_rows(
            self._room.weights, self._room.diff_outs, self._diff_values.at(bias.start, 0), count
        )
        self._add_over_rows(
            self._room.diff_scores, self._room.queries, self._diff_keys.at(bias.start, 0), count
        )
        self.gather(keys, count)

    def _cap(self, count: Int) -> None:
        assert self.problem.softcap is not None
        inverse = 1.0 / as_float(self.problem.softcap)
        for key in loop(count):
            for column in loop(0, self.padded_rows, self.lanes):
                capped = softmax.capped(self.problem, self.space.scores.at(key, column).load(self.lanes))
                self.space.scores.at(key, column).store(capped)
                self._room.slopes.at(key, column).store(1.0 - capped * inverse * (capped * inverse))

    def _differentiate(self, count: Int) -> None:
        """From scores and dP to dS, which takes the scale with it, and D(P)."""
        dot, lanes, room, scale = self.dot, self.lanes, self._room, as_float(self.problem.scale)
        origins = {
            column: softmax.origin(self.sums.largest.at(column).load(lanes)) for column in self._columns
        }
        sums = {column: self.sums.weight.at(column).load(lanes) for column in self._columns}
        shares = {column: jit.select(total == 0, 0.0, 1.0 / total) for column, total in sums.items()}
        deltas = {column: room.deltas.at(column).load(lanes) for column in self._columns}

        def differentiate(key: Int, column: int) -> tuple[Value, Value]:
            scores = self.space.scores.at(key, column).load(lanes)
            weights = kept = softmax.weight(scores, origins[column]) * shares[column]
            of_weights = self._upstream.space.scores.at(key, column).load(lanes)
            if self.dropping:
                kept, of_weights = self.dropping(weights, key, column), self.dropping(of_weights, key, column)
            slope = scale if self.problem.softcap is None else room.slopes.at(key, column).load(lanes) * scale
            return (of_weights - deltas[column]) * slope * weights, kept

        def store(matrix: View, key: Int, vectors: Sequence[Value]) -> None:
            for first in range(0, self.size, dot.depth):
                joined = jit.join(vectors[first : first + dot.depth])
                matrix.at(key, first * lanes).store(jit.convert_flushing(joined, dot.a))

        for key in loop(count):
            of_scores, kept = zip(*(differentiate(key, column) for column in self._columns), strict=True)
            store(room.diff_scores, key, of_scores)
            store(room.weights, key, kept)
        for key in loop(count, jit.round_up(count, ANY_HEIGHT)):  # a last tile adds nothing to later keys
            for matrix in (room.diff_scores, room.weights):
                matrix.at(key, 0).store(jit.constant(0, dot.a, self.padded_rows))
        if dot.depth > 1:  # dQ sums over keys, so there it is they that share a lane
            for key in loop(0, count, dot.depth):
                for column in self._columns:
                    pair = [room.diff_scores.at(key + i, column).load(lanes) for i in range(dot.depth)]
                    self.space.weights.at(key, column * dot.depth).store(jit.interleave(pair))

    def _add_over_rows(self, by_key: View, panel: View, totals: View, count: Int) -> None:
        dot, lanes, target = self.dot, self.lanes, self.shape.target
        vectors, widest = jit.known(totals.strides[0]) // (lanes * f32.itemsize), self.shape.panel // lanes
        stretches = -(-vectors // widest)
        if not stretches:
            return

        def add(left: Int, width: int) -> None:
            height = min(contraction.tile_height(target, width), _MOST_HEIGHT)
            b = contraction.packed_columns(dot, panel.at(left * dot.depth), dot.depth)
            for first in loop(0, count, height):
                places = [
                    [totals.at(first + i, left + j * lanes) for j in range(width)] for i in range(height)
                ]
                for place in (place for row in places for place in row):
                    place.base.prefetch()
                term = Term(
                    contraction.broadcast_rows(dot, by_key.at(first, 0)), b, 0, self.rows.size, dot.depth
                )
                added = contraction.contract(dot, contraction.zeros(dot, height, width), [term])
                for row, results in zip(places, added, strict=True):
                    for place, result in zip(row, results, strict=True):
                        place.store(place.load(lanes) + result)

        width = -(-vectors // stretches)
        whole = vectors // width * width
        for left in loop(0, whole * lanes, width * lanes):
            add(left, width)
        if whole < vectors:
            add(whole * lanes, vectors - whole)


@dataclass(frozen=True)
class PanelKernel:
    shape: Shape
    size: int  # in vectors
    template: Task

    @property
    def name(self) -> str:
        return f"attention_backward{self.size}_{self.template.rows.problem.name}"

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            task = jit.fetch(self.template, arguments)
            panel = _Panel(self.shape, self.size, task)
            panel.begin()
            panel.add_all_keys(task.summaries)
            panel.end(jit.as_value(1) == 1)
