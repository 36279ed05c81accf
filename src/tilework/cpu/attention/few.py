"""Attention for a few rows, as in decoding: vectors run along the depth, and K and V stream past once.

Memory is kept busy by fetching a block's values while its keys are scored, and the next keys after that.
"""

from functools import partial

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.attention import softmax
from tilework.cpu.attention.coded import Coded, Matrix
from tilework.cpu.attention.form import Form, clamped_rows, fill_row, prefetch_rows, write_row
from tilework.cpu.attention.masks import Bias, largest_magnitude
from tilework.cpu.contraction import Term
from tilework.jit import Dot, Int, Value, Var, loop
from tilework.layout import f32, s32


class Few(Form):
    """`size` counts rows."""

    @property
    def dot(self) -> Dot:
        return self.shape.few_dot

    @property
    def padded_rows(self) -> int:
        return self.size

    def begin(self) -> None:
        def scaled(q: Matrix, column: Int, width: Int | None) -> Value:
            return softmax.scaled_queries(self.problem, self.dot, q.at(column).load(self.lanes, width))

        for row in loop(self.size):
            fill_row(self.space.queries.at(row, 0), self.shape.depth, partial(scaled, self.queries[row]))
            for column in loop(0, self.shape.value_depth, self.lanes):
                self.sums.values.at(row, column).store(jit.constant(0, f32, self.lanes))

    def largest_query(self) -> Value:
        return largest_magnitude(self.space.queries, self.size, self.shape.depth)

    def end(self, is_result: Value) -> None:
        def total(values: Matrix, column: Int) -> Value:
            return values.at(column).load(self.lanes)

        for row in loop(jit.select(is_result, self.size, 0)):
            out, weight = self.outs[row], self.sums.weight.at(row).load()
            write_row(self.problem, out, weight, partial(total, self.sums.values.at(row, 0)))

    def add_block(self, keys: Matrix, values: Matrix, count: Int, bias: Bias) -> None:
        in_place = isinstance(keys, Coded) or keys.is_contiguous
        self._score(keys if in_place else self.copy_keys(keys, count, self.space.row_keys), values, count)
        for row in loop(self.size):
            self._weigh(row, count, bias)
        # Equal stretches of the depth, each as wide as the registers allow.
        vectors = -(-self.shape.value_depth // self.lanes)
        parts = -(-vectors // self.shape.tile_height(self.size))
        for part in range(parts):
            stretch = range(part * vectors // parts, (part + 1) * vectors // parts)
            self._add_values(values, count, stretch, next_keys=None if part else keys.at(count, 0))

    def _score(self, keys: Matrix, values: Matrix, count: Int) -> None:
        """A tile has a vector's worth of scores, so that one round of shuffles sums them all."""
        dot, depth, stride = self.dot, self.shape.depth, self.lanes * self.dot.depth
        width = self.lanes >> (self.size - 1).bit_length()
        width = min(width, 8)  # each key takes a register for its address
        queries = contraction.runs_along_k(dot, self.space.queries, dot.a)
        for first in loop(0, count, width):
            prefetch_rows(values, first, width, self.shape.value_depth)
            rows = clamped_rows(
                partial(contraction.runs_along_k, dot, dtype=dot.b), keys, first, width, count
            )
            term = Term(queries, rows, 0, depth, stride, ragged=depth % stride != 0)
            parts = contraction.contract(dot, contraction.zeros(dot, self.size, width), [term])
            scores = softmax.scaled(self.problem, dot, jit.sum_each([part for row in parts for part in row]))
            for row in range(self.size):
                self.space.row_scores.at(row, first).store(jit.extract(scores, row * width, width))

    def _weigh(self, row: Int, count: Int, bias: Bias) -> None:
        lanes, space, sums = self.lanes, self.space, self.sums
        before = sums.largest.at(row).load()
        running = Var(jit.splat(before, lanes))
        low, high = bias.visible(row, 1)
        high = jit.minimum(high, jit.as_value(count).cast(s32))
        for key, width in jit.blocks(0, count, lanes):
            scores = Var(softmax.capped(self.problem, space.row_scores.at(row, key).load(lanes)))
            if self.problem.mask is not None:
                with jit.when(key + width > bias.mask_from):
                    addend = bias.masking.addend(bias.mask(row, key).load(lanes, width))
                    scores.value = softmax.biased(self.problem, scores.value, addend)
            index = jit.constants(list(range(lanes))) + key.cast(s32)
            scores.value = jit.select((index >= low) & (index < high), scores.value, softmax.MASKED)
            space.row_scores.at(row, key).store(scores.value)
            running.value = jit.maximum(running.value, scores.value)

        largest = jit.reduce_lanes(running.value, jit.maximum)
        origin, total = softmax.origin(largest), Var(jit.constant(0, f32, lanes))
        for key in loop(0, count, lanes):
            weights = softmax.weight_for(
                self.problem, self.dot, space.row_scores.at(row, key).load(lanes), origin
            )
            total.value += weights
            space.row_weights.at(row, key).store(jit.convert_flushing(weights, self.dot.a))

        decay = softmax.weight(before, origin)
        space.decay.at(row).store(decay)
        sums.largest.at(row).store(largest)
        added = jit.reduce_lanes(total.value, jit.Value.__add__)
        sums.weight.at(row).store(jit.multiply_add(sums.weight.at(row).load(), decay, added))

    def _add_values(self, values: Matrix, count: Int, vectors: range, next_keys: Matrix | None) -> None:
        dot, lanes, left = self.dot, self.lanes, vectors.start * self.lanes
        places = [[self.sums.values.at(row, j * lanes) for j in vectors] for row in range(self.size)]
        earlier = [
            [place.load(lanes) * self.space.decay.at(i).load() for place in row]
            for i, row in enumerate(places)
        ]

        def weights(k: Int, row: int, left: Int | None) -> Value:
            if row == 0 and next_keys is not None:
                prefetch_rows(next_keys, k, dot.depth, self.shape.depth)
            return contraction.broadcast_rows(dot, self.space.row_weights)(k, row, left)

        columns = contraction.plain_columns(
            dot, values.at(left), lambda j: self.shape.value_depth - left - j * lanes
        )
        totals = contraction.contract(
            dot, earlier, [Term(weights, columns, 0, count, dot.depth, dot.depth > 1)]
        )
        for row, results in zip(places, totals, strict=True):
            for place, total in zip(row, results, strict=True):
                place.store(total)
