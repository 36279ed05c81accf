"""One panel of rows in the backward pass. As in the wide form, the rows lie across the lanes.

The scores and dQ are the two products of a forward pass whose values are K, and dO @ V^T is the first of
another. All keys are weighed before any is differentiated, so that rowsum(P * dP) is that of these very
weights. Its usual substitute, rowsum(dO * O), has the rounding of O, which is all that is left of dS where
one key dominates.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu.attention import softmax
from tilework.cpu.attention.backward.problem import Gradients, Record, Room, halves
from tilework.cpu.attention.coded import Matrix
from tilework.cpu.attention.masks import Bias
from tilework.cpu.attention.problem import Shape, as_bits, as_float
from tilework.cpu.attention.rows import Rows
from tilework.cpu.attention.task import add_keys
from tilework.cpu.attention.wide import Wide
from tilework.cpu.attention.workspace import Sums, narrowed
from tilework.jit import Int, Pointer, Value, Var, View, loop, maths
from tilework.layout import boolean, f32

_COARSE_LSE = 2.0**20  # from here on, one may lie so far from the scores that their weights overflow


class Panel(NamedTuple):
    gradients: Gradients
    place: tuple[Int, Int, Int, Int]  # as in `Rows`
    record: Pointer

    @property
    def rows(self) -> Rows:
        return Rows(self.gradients.forward, *self.place)


class PanelTask(NamedTuple):
    panel: Panel
    room: Pointer
    summaries: Pointer  # of the mask, a word for each block of keys; or null


class _Differentiation(Wide):
    def __init__(self, shape: Shape, size: int, task: PanelTask) -> None:
        rows, self._gradients, room = task.panel.rows, task.panel.gradients, Room(shape, task.room)
        p, (first, second), one = rows.problem, halves(shape), as_bits(jit.constant(1, f32))
        own = p._replace(out=self._gradients.diff_q, value_depth=p.depth, empty=0)
        other = p._replace(q=p.out, scale=one, softcap=None, mask=None, lse=None, dropout=None)
        super().__init__(
            first, size, rows._replace(problem=own), room.workspaces[0], Sums(first, room.sums[0])
        )
        self._upstream = Wide(
            second, size, rows._replace(problem=other), room.workspaces[1], Sums(second, room.sums[1])
        )
        self._record = Record(shape, self._gradients, self.padded_rows, task.panel.record)
        self._products = self._upstream.sums.weight  # as `sums.weight`, but of each weight times its dP

    def begin(self) -> None:
        super().begin()
        self._upstream.begin()
        self._pack(self, self._record.queries)
        self._pack(self._upstream, self._record.diff_outs)
        self._record.clear()
        for column in self._columns:
            for total in (self.sums.weight, self._products):
                total.at(column).store(jit.constant(0, f32, self.lanes))
            self.space.decay.at(column).store(jit.constant(1, f32, self.lanes))  # dQ is a plain sum

    def weigh_all_keys(self, summaries: Pointer) -> None:
        """Weights are relative to the saved lse or, where that is coarse, to the largest score.

        Finding that is an earlier turn of the same loop, so that the scores and the masks are compiled once.
        """
        rows, lse = self.rows, self.problem.lse
        assert lse is not None
        listed = rows.listed(self.padded_rows, f32, lambda *at: lse.at(rows.batch, *at, 0).load())
        saved = listed.load(self.padded_rows)
        is_coarse = jit.any_lane((abs(saved) >= _COARSE_LSE) & (saved != softmax.MASKED))
        self.sums.largest.store(jit.select(is_coarse, softmax.MASKED, saved))
        for turn in loop(jit.select(is_coarse, 0, 1), 2):
            self._seeks_largest = turn == 0
            add_keys(self, rows, 0, 1, summaries)

    def add_block(self, keys: Matrix, values: Matrix, count: Int, bias: Bias) -> None:
        scores, of_weights = (
            self._record.weights.at(bias.start, 0),
            self._record.diff_scores.at(bias.start, 0),
        )
        self.score(keys, count, scores)
        if self.problem.softcap is not None:
            self._cap(scores, self._record.slopes.at(bias.start, 0), count)
        self.mask(scores, bias, count)
        with jit.when(self._seeks_largest):
            for column, largest in self.largest(scores, count).items():
                self.sums.largest.at(column).store(largest)
        with jit.otherwise():
            self._upstream.score(values, count, of_weights)
            self._weigh_with(scores, of_weights, count)
            self._record.add_run(bias.start, count)

    def differentiate(self) -> None:
        keys = self.problem.k.at(self.rows.batch, self.rows.kv_head, 0, 0).last(2)
        for start, count in self._record.runs():
            self._differentiate(start, count)
            self.gather(keys.at(start, 0), self._by_keys(self._record.diff_scores.at(start, 0), count), count)
        for column in self._columns:  # a weight of zero makes rows empty, if they met no block
            self.sums.weight.at(column).store(jit.splat(self._has_totals.value.cast(f32), self.lanes))
        self.end(jit.constant(True, boolean))

    def _pack(self, half: Wide, panel: View) -> None:
        """The rows of its Q, with neighbours sharing a lane. An odd row's partner is zero."""
        dot, lanes, depth = self.dot, self.lanes, half.shape.depth
        for row in loop(0, self.rows.size, dot.depth):
            sources = [half.queries[row + i] for i in range(dot.depth)]
            for column in loop(0, depth, lanes):
                width = depth - column if depth % lanes else None
                first, *others = (jit.convert(x.at(column).load(lanes, width), dot.b) for x in sources)
                others = [jit.select(row + 1 < self.rows.size, other, 0) for other in others]
                panel.at(row, column * dot.depth).store(jit.interleave([first, *others]))

    def _cap(self, scores: View, slopes: View, count: Int) -> None:
        assert self.problem.softcap is not None
        inverse = 1.0 / as_float(self.problem.softcap)
        for key in loop(count):
            for column in loop(0, self.padded_rows, self.lanes):
                capped = softmax.capped(self.problem, scores.at(key, column).load(self.lanes))
                scores.at(key, column).store(capped)
                slopes.at(key, column).store(1.0 - capped * inverse * (capped * inverse))

    def _weigh_with(self, scores: View, of_weights: View, count: Int) -> None:
        """Turns scores into weights that are yet to be divided by their sum, and negative if dropped."""
        lanes, zero = self.lanes, jit.constant(0, f32, self.lanes)
        origin = softmax.origin(self.sums.largest.load(self.padded_rows))
        sums = {column: (Var(zero), Var(zero)) for column in self._columns}
        for key in loop(count):
            self.fetch_row(key)
            self._upstream.fetch_row(key)
            # Unlike in the forward pass, a score may be above the origin, which is the saved lse.
            weights = maths.exp(scores.at(key, 0).load(self.padded_rows) - origin)
            for (column, (total, products)), weight in zip(
                sums.items(), jit.pieces(weights, lanes), strict=True
            ):
                gradient = of_weights.at(key, column).load(lanes)
                signed = weight
                if self.dropping:
                    of_weights.at(key, column).store(gradient := self.dropping(gradient, key, column))
                    signed = jit.select(self.dropping.keeps(key, column), weight, -weight)
                scores.at(key, column).store(signed)
                total.value += weight
                products.value = jit.multiply_add(weight, gradient, products.value)
        for column, added in sums.items():
            for earlier, more in zip((self.sums.weight, self._products), added, strict=True):
                earlier.at(column).store(earlier.at(column).load(lanes) + more.value)

    def _differentiate(self, start: Int, count: Int) -> None:
        """Leaves D(P), and dS with the scale and the cap's slope, in the type of the dot step."""
        dot, lanes, record, scale = self.dot, self.lanes, self._record, as_float(self.problem.scale)
        sums = {column: self.sums.weight.at(column).load(lanes) for column in self._columns}
        shares = {column: jit.select(total == 0, 0.0, 1.0 / total) for column, total in sums.items()}
        means = {column: self._products.at(column).load(lanes) * share for column, share in shares.items()}

        def differentiate(key: Int, column: int) -> tuple[Value, Value]:
            weight = kept = record.weights.at(key, column).load(lanes) * shares[column]
            if self.dropping:
                weight, kept = abs(weight), jit.select(weight < 0, 0.0, weight * self.dropping.factor)
            of_score = (record.diff_scores.at(key, column).load(lanes) - means[column]) * weight
            if self._gradients.diff_mask is not None:
                record.diff_mask.at(key, column).store(of_score)
            if self.problem.softcap is not None:
                of_score *= record.slopes.at(key, column).load(lanes)
            return of_score * scale, kept

        def store(matrix: View, key: Int, vectors: Sequence[Value]) -> None:
            for first in range(0, self.size, dot.depth):
                joined = jit.join(vectors[first : first + dot.depth])
                narrowed(matrix, dot.a).at(key, first * lanes).store(jit.convert_flushing(joined, dot.a))

        for key in loop(start, start + count):
            of_scores, kept = zip(*(differentiate(key, column) for column in self._columns), strict=True)
            store(record.diff_scores, key, of_scores)
            store(record.weights, key, kept)

    def _by_keys(self, of_scores: View, count: Int) -> View:
        """dQ sums over keys, so there it is they that share a lane. An odd key's partner is zero."""
        dot, lanes, of_scores = self.dot, self.lanes, narrowed(of_scores, self.dot.a)
        if dot.depth == 1:
            return of_scores
        for key in loop(0, count, 2):
            for column in self._columns:
                first, second = (of_scores.at(key + i, column).load(lanes) for i in range(2))
                pair = first, jit.select(key + 1 < count, second, 0)
                self.space.weights.at(key, column * 2).store(jit.interleave(pair))
        return self.space.weights


@dataclass(frozen=True)
class PanelKernel:
    shape: Shape
    size: int  # in vectors
    template: PanelTask

    @property
    def name(self) -> str:
        return f"attention_backward{self.size}_{self.template.panel.rows.problem.name}"

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            task = jit.fetch(self.template, arguments)
            work = _Differentiation(self.shape, self.size, task)
            work.begin()
            work.weigh_all_keys(task.summaries)
            work.differentiate()
