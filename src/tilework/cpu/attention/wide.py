"""Attention for many rows, with the rows across the lanes.

It computes the transposes: scores = K @ Q^T and totals = V^T @ weights. The softmax then needs no
work across lanes, K is read where it lies, and only Q and the result are ever transposed.
"""

from functools import partial

from tilework import jit
from tilework.cpu import blocks, contraction
from tilework.cpu.attention import softmax
from tilework.cpu.attention.form import Form, clamped_rows
from tilework.cpu.attention.masks import Bias
from tilework.cpu.contraction import Term
from tilework.cpu.gemm.packing import pack_panel
from tilework.jit import Int, Value, Var, View, loop
from tilework.layout import f32, s32


class Wide(Form):
    """`size` counts vectors."""

    @property
    def _columns(self) -> range:
        return range(0, self.size * self.lanes, self.lanes)

    @property
    def _height(self) -> int:
        return contraction.tile_height(self.shape.target, self.size)

    def reads_in_place(self, keys: View) -> bool:
        return keys.is_contiguous and keys.dtype is self.dot.a

    def begin(self) -> None:
        space = self.space
        pack_panel(self.dot, self.shape.depth, self.rows.size, space.queries.transposed, space.query_panel)
        for row in loop(self.shape.value_depth):
            for column in self._columns:
                space.totals.at(row, column).store(jit.constant(0, f32, self.lanes))

    def add_block(self, keys: View, values: View, count: Int, bias: Bias) -> None:
        self._score(keys, count)
        if self.problem.softcap is not None:
            for key in loop(count):
                for column in self._columns:
                    place = self.space.scores.at(key, column)
                    place.store(softmax.capped(self.problem, place.load(self.lanes)))
        self._add_bias(bias, count)
        self._weigh(count)
        if not (values.is_contiguous and values.dtype is f32):  # the tile broadcasts whole lanes of V
            panel = self.space.value_panel
            pack_panel(self.dot, count, self.shape.value_depth, values, panel)
            values = panel._replace(strides=(panel.strides[0], s32.itemsize))
        whole = self.shape.value_depth // self._height * self._height
        for row in loop(0, whole, self._height):
            self._add_values(values, row, self._height, count)
        if whole < self.shape.value_depth:
            self._add_values(values, whole, self.shape.value_depth - whole, count)

    def end(self) -> None:
        totals = self.space.totals.transposed
        for row in loop(0, self.rows.size, self.lanes):
            for column in loop(0, self.shape.value_depth, self.lanes):
                block = blocks.load_block(totals.at(row, column), self.lanes, self.lanes, None, None)
                blocks.store_block(self.sums.values.at(row, column), block, None, None)

    def _score(self, keys: View, count: Int) -> None:
        dot, depth = self.dot, self.shape.depth
        queries = contraction.packed_columns(dot, self.space.query_panel, dot.depth)
        for first in loop(0, count, self._height):
            rows = clamped_rows(partial(contraction.broadcast_rows, dot), keys, first, self._height, count)
            term = Term(rows, queries, 0, depth, dot.depth, ragged=depth % dot.depth != 0)
            products = contraction.contract(dot, contraction.zeros(dot, self._height, self.size), [term])
            for i, row in enumerate(products):
                for column, product in zip(self._columns, row, strict=True):
                    self.space.scores.at(first + i, column).store(softmax.scaled(self.problem, dot, product))

    def _add_bias(self, bias: Bias, count: Int) -> None:
        lanes = self.lanes

        def add(key: Int, row: Int, vector: Value) -> None:
            place = self.space.scores.at(key, row)
            place.store(softmax.biased(place.load(lanes), vector))

        with jit.when(jit.as_value(bias.values.strides[0]) == 0):
            for key in loop(bias.first, count):
                for column in self._columns:
                    add(key, column, bias.values.at(key).load())
        with jit.otherwise():
            for key in loop(bias.first, count, lanes):
                for row, height in jit.blocks(0, self.rows.size, lanes):
                    block = blocks.load_block(bias.values.at(row, key), lanes, lanes, height, None)
                    for i, vector in enumerate(jit.transpose(block)):
                        add(key + i, row, vector)

    def _weigh(self, count: Int) -> None:
        """Turns scores into weights, relative to the largest score so far."""
        dot, lanes, space, sums = self.dot, self.lanes, self.space, self.sums
        before = {column: sums.largest.at(column).load(lanes) for column in self._columns}
        largest = {column: Var(before[column]) for column in self._columns}
        for column in self._columns if dot.depth > 1 else ():  # an odd key's partner weighs nothing
            space.scores.at(count, column).store(jit.constant(softmax.MASKED, f32, lanes))
        for key in loop(count):
            for column, var in largest.items():
                var.value = jit.maximum(var.value, space.scores.at(key, column).load(lanes))

        origins = {column: softmax.origin(var.value) for column, var in largest.items()}
        totals = {column: Var(jit.constant(0, f32, lanes)) for column in self._columns}
        for key in loop(0, count, dot.depth):
            for column, total in totals.items():
                scores = [space.scores.at(key + i, column).load(lanes) for i in range(dot.depth)]
                weights = [softmax.weight(score, origins[column]) for score in scores]
                total.value += sum(weights[1:], start=weights[0])
                narrowed = [jit.convert_flushing(weight, dot.b) for weight in weights]
                space.weights.at(key, column * dot.depth).store(jit.interleave(narrowed))

        for column, total in totals.items():
            decay = softmax.weight(before[column], origins[column])
            space.decay.at(column).store(decay)
            sums.largest.at(column).store(largest[column].value)
            sums.weight.at(column).store(
                jit.multiply_add(sums.weight.at(column).load(lanes), decay, total.value)
            )

    def _add_values(self, values: View, first: Int, height: int, count: Int) -> None:
        dot, lanes, space = self.dot, self.lanes, self.space

        def value(k: Int, row: int, _: Int | None) -> Value:
            lane = values.at(k, first).at(row).base.load(s32)
            return jit.splat(lane, lanes).bitcast(dot.a)

        places = [[space.totals.at(first + i, column) for column in self._columns] for i in range(height)]
        decays = [space.decay.at(column).load(lanes) for column in self._columns]
        earlier = [
            [place.load(lanes) * decay for place, decay in zip(row, decays, strict=True)] for row in places
        ]
        weights = contraction.packed_columns(dot, space.weights, dot.depth)
        totals = contraction.contract(dot, earlier, [Term(value, weights, 0, count, dot.depth)])
        for row, results in zip(places, totals, strict=True):
            for place, total in zip(row, results, strict=True):
                place.store(total)
