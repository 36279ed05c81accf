"""Attention for many rows, with the rows across the lanes.

It computes the transposes: scores = K @ Q^T and totals = V^T @ weights. The softmax then needs no
work across lanes, K is read where it lies, and only Q and the result are ever transposed.
"""

from collections.abc import Sequence
from functools import partial

from tilework import jit
from tilework.cpu import blocks, contraction
from tilework.cpu.attention import softmax
from tilework.cpu.attention.coded import Coded, Matrix, decoded_as, stored
from tilework.cpu.attention.dropout import Dropping
from tilework.cpu.attention.form import Form, key_tiles, prefetch_row, prefetch_rows, vectors_of
from tilework.cpu.attention.masks import Bias, largest_magnitude
from tilework.cpu.attention.problem import as_float, times
from tilework.cpu.contraction import Term
from tilework.cpu.gemm.packing import pack_panel
from tilework.jit import Dot, Int, Value, Var, View, loop
from tilework.layout import DataType, bf16, boolean, f32, s32

_BURST = 128  # columns of a row that are fetched at once: the core would drop the requests for more
_AHEAD = 64  # columns of V. Tiles walk down them, which the hardware cannot follow, so they fetch later ones


class Wide(Form):
    """`size` counts vectors."""

    @property
    def _columns(self) -> range:
        return range(0, self.size * self.lanes, self.lanes)

    @property
    def padded_rows(self) -> int:
        return self.size * self.lanes

    @property
    def _height(self) -> int:
        return self.shape.tile_height(self.size)

    @property
    def dot(self) -> Dot:
        return self.shape.dot

    def begin(self) -> None:
        """Transposes Q into its panel. A row's neighbours along the depth already fill a lane."""
        dot, run = self.dot, self.lanes * self.dot.depth

        def transpose(row: Int, k: Int, count: Int | None) -> None:
            rows = (decoded_as(self.queries[row + i], dot.b) for i in range(self.lanes))
            runs = [queries.at(k).load(run, count) for queries in rows]
            runs = [softmax.scaled_queries(self.problem, dot, queries).bitcast(s32) for queries in runs]
            for step, vector in enumerate(jit.transpose(runs)):
                self.space.query_panel.at(k + step * dot.depth, row * dot.depth).store(vector.bitcast(dot.b))

        for row in loop(0, self.padded_rows, self.lanes):
            vectors_of(self.shape.depth, run, partial(transpose, row))
        self._to_next = self.rows.distance_to_next(stored(self.problem.q).strides)
        self._has_totals = Var(jit.constant(False, boolean))
        dropped = self.problem.dropout
        self.dropping = dropped and Dropping(dropped, self.rows, self.padded_rows)

    def largest_query(self) -> Value:
        depth, panel = self.dot.depth, self.space.query_panel
        steps = panel._replace(strides=(panel.strides[0] * depth, panel.strides[1]))
        return largest_magnitude(steps, jit.ceil_div(self.shape.depth, depth), self.padded_rows * depth)

    def add_block(self, keys: Matrix, values: Matrix, count: Int, bias: Bias) -> None:
        scores = self.space.scores
        self.score(keys, count, scores)
        if self.problem.softcap is not None:
            for key in loop(count):
                for column in self._columns:
                    place = scores.at(key, column)
                    place.store(softmax.capped(self.problem, place.load(self.lanes)))
        self.mask(scores, bias, count)
        added = self._weigh(values, count)
        # Another piece of the panel may skip these keys. So a row that they add no weight to must stay as it
        # is, which a product with zero does not ensure: a value may be NaN, or a total -0.
        has_totals = jit.splat(self._has_totals.value, self.lanes)
        idle = [has_totals & (weight == 0) for weight in added if self.problem.masks_finitely]
        self.gather(values, self.space.weights, count, idle)

    def fetch_row(self, key: Int) -> None:
        """For each key of a first block, fetches a row of the result and one of the next task's queries."""
        p, row = self.problem, jit.select(self._has_totals.value, 0, jit.minimum(key, self.rows.size - 1))
        queries = stored(self.queries[row])
        assert isinstance(queries, View)
        prefetch_row(self.outs[row], min(p.value_depth, _BURST))
        prefetch_row(queries._replace(base=queries.base + self._to_next), min(p.depth, _BURST))

    def mask(self, scores: View, bias: Bias, count: Int) -> None:
        """Applies the masks to the scores, and draws the dropout."""
        if self.problem.mask is not None:
            self._add_mask(scores, bias, count)
        self._hide_unseen(scores, bias, count)
        if self.dropping:
            self.dropping.draw(bias.start, count)

    def gather(self, values: Matrix, weights: View, count: Int, idle: Sequence[Value] = ()) -> None:
        """Adds the weighted values to the totals, after those have decayed, but for the `idle` rows."""
        values = self._in_lanes(values, count)
        whole = self.shape.value_depth // self._height * self._height
        for row in loop(0, whole, self._height):
            self._add_values(values, weights, row, self._height, count, idle)
        if whole < self.shape.value_depth:
            self._add_values(values, weights, whole, self.shape.value_depth - whole, count, idle)
        self._has_totals.value = True

    def _in_lanes(self, values: Matrix, count: Int) -> View:
        """The tile broadcasts whole lanes of V."""
        dot, panel, columns = self.dot, self.space.value_panel, self.shape.value_depth

        def decode(k: Int, left: Int | None) -> None:
            load = contraction.plain_columns(
                dot, decoded_as(values, dot.b), lambda j: columns - j * self.lanes
            )
            for j in range(-(-columns // self.lanes)):
                panel.at(k, j * self.lanes * dot.depth).store(load(k, j, left))

        if isinstance(values, Coded):
            blocks.spans(count, dot.depth, decode)
        elif values.is_contiguous and values.dtype is f32:
            return values
        else:
            pack_panel(dot, count, columns, values, panel)
        return panel._replace(strides=(panel.strides[0], s32.itemsize))

    def end(self, is_result: Value) -> None:
        lanes, empty = self.lanes, jit.select(is_result, as_float(self.problem.empty), 0.0)

        def transpose(row: Int, column: Int, width: Int | None) -> None:
            weight = self.sums.weight.at(row).load(lanes)
            inverse = jit.select(is_result, times(1.0 / weight, self.problem.result_factors), 1.0)
            totals = [self.space.totals.at(column + i, row).load(lanes) for i in range(lanes)]
            block = jit.transpose([jit.select(weight == 0, empty, total * inverse) for total in totals])
            with jit.when(is_result):
                for i, vector in enumerate(block):
                    out = self.outs[row + i].at(column)
                    out.store(self._narrow(vector, out.dtype), width)
            with jit.otherwise():
                blocks.store_block(self.sums.values.at(row, column), block, None, None)

        for row in loop(0, self.padded_rows, lanes):
            vectors_of(self.shape.value_depth, lanes, partial(transpose, row))

    def _narrow(self, results: Value, dtype: DataType) -> Value:
        """The bf16 dot step has flushed subnormals already."""
        return (jit.convert_flushing if self.dot.a is bf16 else jit.convert)(results, dtype)

    def score(self, keys: Matrix, count: Int, scores: View) -> None:
        """Leaves the scaled products in `scores`."""
        dot, depth = self.dot, self.shape.depth
        if not (isinstance(keys, View) and keys.is_contiguous and keys.dtype is dot.a):
            keys = self.copy_keys(keys, count, self.space.keys)
        queries = contraction.packed_columns(dot, self.space.query_panel, dot.depth)
        for first, rows in key_tiles(partial(contraction.broadcast_rows, dot), keys, self._height, count):
            # The rows of a projection lie too far apart for the hardware to follow.
            prefetch_rows(keys, first + self._height, self._height, min(depth, _BURST))
            term = Term(rows, queries, 0, depth, dot.depth, ragged=depth % dot.depth != 0)
            products = contraction.contract(dot, contraction.zeros(dot, self._height, self.size), [term])
            for i, row in enumerate(products):
                for column, product in zip(self._columns, row, strict=True):
                    scores.at(first, 0).at(i, column).store(softmax.scaled(self.problem, dot, product))

    def _add_mask(self, scores: View, bias: Bias, count: Int) -> None:
        def add(key: Int, row: Int, given: Value) -> None:
            place = scores.at(key, row)
            place.store(bias.masking.applied(place.load(self.lanes), given))

        with jit.when(bias.masking.is_one_row):
            for key in loop(bias.mask_from, count):
                for column in self._columns:
                    add(key, column, jit.splat(bias.mask(0, key).load(), self.lanes))
        with jit.otherwise():
            for row in loop(0, self.padded_rows, self.lanes):
                for position, given in bias.transposed(row, count, self.space.mask_block):
                    add(position, row, given)

    def _hide_unseen(self, scores: View, bias: Bias, count: Int) -> None:
        for column in loop(0, self.padded_rows, self.lanes):
            low, high = bias.visible(column, self.lanes)
            for key in loop(bias.edges_from, count):
                place, is_seen = scores.at(key, column), (key.cast(s32) >= low) & (key.cast(s32) < high)
                place.store(jit.select(is_seen, place.load(self.lanes), softmax.MASKED))

    def largest(self, scores: View, count: Int) -> dict[int, Value]:
        """Of these scores and the earlier ones, for each vector of rows."""
        found = {column: Var(self.sums.largest.at(column).load(self.lanes)) for column in self._columns}
        for key in loop(count):
            for column, var in found.items():
                var.value = jit.maximum(var.value, scores.at(key, column).load(self.lanes))
        return {column: var.value for column, var in found.items()}

    def _weigh(self, values: Matrix, count: Int) -> list[Value]:
        """Turns scores into weights, relative to the largest score so far. Gives their sum in each row."""
        dot, lanes, space, sums = self.dot, self.lanes, self.space, self.sums
        before = {column: sums.largest.at(column).load(lanes) for column in self._columns}
        for column in self._columns if dot.depth > 1 else ():  # an odd key's partner weighs nothing
            space.scores.at(count, column).store(jit.constant(softmax.MASKED, f32, lanes))
        largest = self.largest(space.scores, count)
        origins = {column: softmax.origin(score) for column, score in largest.items()}
        totals = {column: Var(jit.constant(0, f32, lanes)) for column in self._columns}
        for key in loop(0, count, dot.depth):
            for i in range(dot.depth):  # nothing else here reads memory
                prefetch_row(values.at(key + i, 0), min(self.shape.value_depth, _AHEAD * dot.depth))
                self.fetch_row(key + i)
            scores = [space.scores.at(key + i, 0).load(self.padded_rows) for i in range(dot.depth)]
            origin = jit.join([jit.join([*origins.values()])] * dot.depth)
            every = jit.pieces(softmax.weight_for(self.problem, dot, jit.join(scores), origin), lanes)
            for column, total in totals.items():
                weights = every[column // lanes :: self.size]
                total.value += sum(weights[1:], start=weights[0])
                if self.dropping:
                    weights = [self.dropping(weight, key + i, column) for i, weight in enumerate(weights)]
                space.weights.at(key, column * dot.depth).store(softmax.in_lanes(dot, weights))

        for column, total in totals.items():
            decay = softmax.weight(before[column], origins[column])
            space.decay.at(column).store(decay)
            sums.largest.at(column).store(largest[column])
            sums.weight.at(column).store(
                jit.multiply_add(sums.weight.at(column).load(lanes), decay, total.value)
            )
        return [total.value for total in totals.values()]

    def _add_values(
        self, values: View, weights: View, first: Int, height: int, count: Int, idle: Sequence[Value]
    ) -> None:
        dot, lanes, space = self.dot, self.lanes, self.space

        def value(k: Int, row: int, _: Int | None) -> Value:
            if row == 0 and dot.b is f32 and self.shape.value_depth > _AHEAD:
                values.at(k, first + _AHEAD).base.prefetch(level=2)
            lane = values.at(k, first).at(row).base.load(s32)
            return jit.splat(lane, lanes).bitcast(dot.a)

        places = [[space.totals.at(first + i, column) for column in self._columns] for i in range(height)]
        start = [[Var(zero) for zero in row] for row in contraction.zeros(dot, height, self.size)]
        with jit.when(self._has_totals.value):
            decays = [space.decay.at(column).load(lanes) for column in self._columns]
            for row, totals in zip(places, start, strict=True):
                for place, total, decay in zip(row, totals, decays, strict=True):
                    total.value = place.load(lanes) * decay
        earlier = [[total.value for total in row] for row in start]
        columns = contraction.packed_columns(dot, weights, dot.depth)
        added = contraction.contract(dot, earlier, [Term(value, columns, 0, count, dot.depth)])
        for row, results in zip(places, added, strict=True):
            for vector, (place, result) in enumerate(zip(row, results, strict=True)):
                place.store(jit.select(idle[vector], place.load(lanes), result) if idle else result)
