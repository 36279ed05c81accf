"""Attention for a few rows, as in decoding: vectors run along the depth, and K and V stream past once.

Memory is kept busy by fetching a block's values while its keys are scored, and the next keys after that.
"""

import itertools
from collections.abc import Callable
from functools import partial

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.attention import softmax
from tilework.cpu.attention.coded import Coded, Matrix
from tilework.cpu.attention.form import Form, key_tiles, prefetch_rows, vectors_of, write_row
from tilework.cpu.attention.masks import Bias, largest_magnitude
from tilework.cpu.contraction import Loader, Prefetch, Term
from tilework.jit import Dot, Int, Value, Var, View, loop
from tilework.layout import f32, s32

_RUN = 4  # lanes: a load repeats 128 bits for free, and shuffles within them are the cheapest
_KEYS_AT_ONCE = 8  # each takes a register for its address
_UNROLLED = 4  # steps: a loop of no more would cost as much as they do


class Few(Form):
    """`size` counts rows."""

    @property
    def dot(self) -> Dot:
        return self.shape.few_dot

    @property
    def _fold(self) -> int:
        """The rows that share a vector while keys are scored. That leaves fewer lanes to sum.

        It also takes more loads, which pays from a third of a vector of rows on.
        """
        return self.lanes // _RUN if 3 * self.size > self.lanes else 1

    @property
    def _step(self) -> int:
        """The elements of each row in such a vector."""
        return self.lanes // self._fold * self.dot.depth

    @property
    def padded_rows(self) -> int:
        return jit.known(jit.round_up(self.size, self._fold))

    @property
    def _queries(self) -> View:
        """A row for each `_fold` of them, in which they take turns."""
        stride, itemsize = self.space.queries.strides
        return self.space.queries._replace(strides=(stride * self._fold, itemsize))

    def begin(self) -> None:
        fold, step, elements = self._fold, self._step, self.lanes * self.dot.depth

        def copy(row: Int, k: Int, count: Int | None) -> None:
            given = self.queries[row].at(k).load(elements, count)
            scaled = softmax.scaled_queries(self.problem, self.dot, given)
            for i, piece in enumerate(jit.pieces(scaled, step)):
                self._queries.at(row // fold, (k + i * step) * fold + row % fold * step).store(piece)

        for row in loop(self.padded_rows):
            vectors_of(self.shape.depth, elements, partial(copy, row))
            for column in loop(0, self.shape.value_depth, self.lanes):
                self.sums.values.at(row, column).store(jit.constant(0, f32, self.lanes))

    def largest_query(self) -> Value:
        columns = jit.known(jit.round_up(self.shape.depth, self._step)) * self._fold
        return largest_magnitude(self._queries, self.padded_rows // self._fold, columns)

    def end(self, is_result: Value) -> None:
        def total(values: Matrix, column: Int) -> Value:
            return values.at(column).load(self.lanes)

        for row in loop(jit.select(is_result, self.size, 0)):
            out, weight = self.outs[row], self.sums.weight.at(row).load()
            write_row(self.problem, out, weight, partial(total, self.sums.values.at(row, 0)))

    def add_block(self, keys: Matrix, values: Matrix, count: Int, bias: Bias) -> None:
        if self._fold == 1:
            in_place = isinstance(keys, Coded) or keys.is_contiguous
        else:  # runs are too short to convert as they are loaded
            in_place = isinstance(keys, View) and keys.is_contiguous and keys.dtype is self.dot.b
        self._score(keys if in_place else self.copy_keys(keys, count, self.space.row_keys), values, count)
        self._mask(count, bias)
        self._weigh(count)
        self._gather(values, count, keys.at(count, 0))

    def _score(self, keys: Matrix, values: Matrix, count: Int) -> None:
        """The lanes of a total hold parts of `_fold` scores. Neighbouring totals are summed together."""
        dot, depth, fold, step = self.dot, self.shape.depth, self._fold, self._step
        height, run = self.padded_rows // fold, self.lanes // fold
        if fold == 1:  # one round of shuffles sums the whole tile
            width = min(self.lanes >> (height - 1).bit_length(), _KEYS_AT_ONCE)
        else:
            width = min(max(self.shape.tile_height(height) // run, 1) * run, _KEYS_AT_ONCE)

        def queries(k: Int, row: int, _: Int | None) -> Value:
            return self._queries.at(row, k * fold).load(step * fold)

        def runs(key: Matrix) -> Loader:
            def load(k: Int, _: int, left: Int | None) -> Value:
                if fold > 1 and left is None:  # only a load of words becomes a broadcast
                    assert isinstance(key, View)
                    return jit.join([key.at(k).base.load(f32, run)] * fold).bitcast(dot.b)
                return jit.join([jit.convert(key.at(k).load(step, left), dot.b)] * fold)

            return load

        def store(place: View, totals: list[Value], keys: int, rows: int) -> None:
            scores = softmax.scaled(self.problem, dot, jit.sum_each(totals, run))
            for row in range(rows):
                place.at(row, 0).store(jit.extract(scores, row * keys, keys))

        unroll = depth // step if step < depth <= _UNROLLED * step else 1
        for first, rows in key_tiles(runs, keys, width, count):
            prefetch_rows(values, first, width, self.shape.value_depth)
            term = Term(queries, rows, 0, depth, step, depth % step != 0, unroll)
            parts = contraction.contract(dot, contraction.zeros(dot, height, width), [term])
            place = self.space.row_scores.at(first)
            if fold == 1:
                store(place, [part for row in parts for part in row], width, self.size)
                continue
            for row, key in itertools.product(range(0, self.size, fold), range(0, width, run)):
                totals = parts[row // fold][key : key + run]
                store(place.at(row, key), totals, run, min(self.size - row, fold))

    def _mask(self, count: Int, bias: Bias) -> None:
        """Applies the cap and the masks, and hides what lies past the last key in its vector."""
        p, lanes = self.problem, self.lanes
        plain = jit.minimum(bias.edges_from, count if p.mask is None else jit.minimum(bias.mask_from, count))
        first = plain & -lanes if p.softcap is None else 0
        for row in loop(jit.select(first < count, self.size, 0)):
            low, high = bias.visible(row, 1)
            high = jit.minimum(high, jit.as_value(count).cast(s32))
            for key, width in jit.blocks(first, count, lanes):
                place = self.space.row_scores.at(row, key)
                scores = Var(softmax.capped(p, place.load(lanes)))
                if p.mask is not None:
                    with jit.when(key + width > bias.mask_from):
                        given = bias.mask(row, key).load(lanes, width)
                        scores.value = bias.masking.applied(scores.value, given)
                index = jit.constants(list(range(lanes))) + key.cast(s32)
                place.store(jit.select((index >= low) & (index < high), scores.value, softmax.MASKED))

    def _weigh(self, count: Int) -> None:
        """All rows go together, so that they hide each other's latency and share their shuffles."""
        lanes, space, sums, rows = self.lanes, self.space, self.sums, range(self.size)
        together = 1 << (self.size - 1).bit_length()

        def by_row(vectors: list[Var[Value]], combine: Callable[[Value, Value], Value]) -> Value:
            return jit.reduce_each([vectors[row % self.size].value for row in range(together)], combine)

        running = [Var(jit.constant(softmax.MASKED, f32, lanes)) for _ in rows]
        for key in loop(0, count, lanes):
            for row, found in enumerate(running):
                found.value = jit.maximum(found.value, space.row_scores.at(row, key).load(lanes))
        before = sums.largest.load(together)
        largest = jit.maximum(before, by_row(running, jit.maximum))
        origin = softmax.origin(largest)
        origins = [jit.splat(jit.extract(origin, row), lanes) for row in rows]

        totals = [Var(jit.constant(0, f32, lanes)) for _ in rows]
        for key in loop(0, count, lanes):
            for row, total in enumerate(totals):
                scores = space.row_scores.at(row, key).load(lanes)
                weights = softmax.weight_for(self.problem, self.dot, scores, origins[row])
                total.value += weights
                space.row_weights.at(row, key).store(jit.convert_flushing(weights, self.dot.a))

        decay = softmax.weight(before, origin)
        space.decay.store(decay)
        sums.largest.store(largest)
        sums.weight.store(jit.multiply_add(sums.weight.load(together), decay, by_row(totals, Value.__add__)))

    def _gather(self, values: Matrix, count: Int, next_keys: Matrix) -> None:
        """Adds the weighted values in equal stretches of the depth, each as wide as the registers allow."""
        lanes, columns = self.lanes, self.shape.value_depth
        parts = max(-(-columns // (self.shape.tile_height(self.size) * lanes)), 1)
        width = max(-(-columns // (parts * lanes)), 1) * lanes
        whole = columns // width

        def add(part: Int, width: int, left: Int) -> None:
            def fetch(k: Int, steps: int) -> None:
                prefetch_rows(next_keys, k, steps * self.dot.depth, self.shape.depth, part, parts)

            self._add_values(values.at(left), self.sums.values.at(left), count, width, fetch)

        for part in range(whole) if whole <= 2 else loop(whole):
            add(part, width, part * width)
        if columns % width:
            add(whole, columns % width, whole * width)

    def _add_values(self, values: Matrix, sums: View, count: Int, width: int, fetch: Prefetch) -> None:
        dot, lanes = self.dot, self.lanes
        places = [[sums.at(row, column) for column in range(0, width, lanes)] for row in range(self.size)]
        earlier = [
            [place.load(lanes) * self.space.decay.at(i).load() for place in row]
            for i, row in enumerate(places)
        ]
        weights = contraction.broadcast_rows(dot, self.space.row_weights)
        woven = len(places[0]) if dot.depth > 1 else 0
        columns = contraction.plain_columns(dot, values, lambda j: width - j * lanes, woven)
        term = Term(weights, columns, 0, count, dot.depth, dot.depth > 1, prefetches=[fetch])
        for row, results in zip(places, contraction.contract(dot, earlier, [term]), strict=True):
            for place, total in zip(row, results, strict=True):
                place.store(total)
