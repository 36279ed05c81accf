"""What causality, windows and masks mean for one block of keys: which to skip, and which to bias."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from tilework import jit
from tilework.cpu import blocks
from tilework.cpu.attention import softmax
from tilework.cpu.attention.coded import Matrix
from tilework.cpu.attention.rows import Places, Rows
from tilework.cpu.attention.softmax import MASKED
from tilework.cpu.attention.workspace import MOST_KEYS
from tilework.cpu.tensors import BITS
from tilework.jit import Int, Pointer, Value, Var, View, select, when
from tilework.layout import DataType, bf16, boolean, f32, s16, s32, s64

if TYPE_CHECKING:
    from tilework.cpu.attention.form import Form

_FAR = 1 << 20  # keys: beyond any block and panel, and well within 32 bits
_NEARLY_ZERO = 1e-30


class Bias(NamedTuple):
    """What happens to the scores of a run of keys, which count from its start."""

    masking: Masking
    start: Int
    edges_from: Int  # every row sees the keys before this one, as far as causality and the window go
    mask_from: Int  # and the mask leaves those before this one as they are

    def visible(self, row: Int, lanes: int) -> tuple[Value, Value]:
        """The range of keys for each of some rows."""
        lag = self.masking.lags.at(self.masking.skipped + row).load(lanes)
        low, high = (edge - self.start for edge in self.masking.edges)
        return lag + _narrow(jit.clamp(low, -_FAR, _FAR)), lag + _narrow(jit.clamp(high, -_FAR, _FAR))

    def mask(self, row: Int, key: Int) -> View:
        found = self.masking.places[self.masking.skipped + row].at(self.start + key)
        assert isinstance(found, View)
        return found

    def transposed(self, row: Int, count: Int, room: View) -> Iterator[tuple[Int, Value]]:
        """Loops over the keys from `mask_from` on, giving the mask for a vector of rows."""
        lanes, mask = self.masking.lanes, self.masking.problem.mask
        assert mask is not None
        together = s32.itemsize // mask.dtype.itemsize if mask.is_contiguous else 1
        for first, width in jit.blocks(self.mask_from, count, lanes * together):
            rows = [self.mask(row + i, first) for i in range(lanes)]
            if together == 1:
                for i, given in enumerate(jit.transpose([each.load(lanes, width) for each in rows])):
                    yield first + i, given
                continue
            # Narrow elements are transposed as whole lanes, which takes a half or a quarter of the shuffles.
            runs = [
                each._replace(dtype=BITS[mask.dtype.itemsize]).load(lanes * together, width) for each in rows
            ]
            blocks.store_block(room, jit.transpose([run.bitcast(s32) for run in runs]), None, None)
            for key in jit.loop(0, width, together):
                for i in range(together):
                    yield first + key + i, _element(room.at(key // together, 0).load(lanes), i, mask.dtype)


def _element(words: Value, index: int, dtype: DataType) -> Value:
    """One of the narrow elements in each lane."""
    if dtype is boolean:
        return words & jit.constant(0xFF, s32) << 8 * index != 0
    if dtype is bf16:
        return (words & -0x1_0000 if index else words << 16).bitcast(f32)
    return (words >> 16 * index).cast(s16).bitcast(dtype)


class _Summary(NamedTuple):
    """A mask over one block: zero before `first`, and from `stop` on at most `ceiling`, a low number."""

    first: Value
    stop: Value
    ceiling: Value

    @property
    def word(self) -> Value:
        """Never zero, which stands for a summary that is not yet known."""
        return self.ceiling.bitcast(s32).cast(s64) << 32 | self.stop << 16 | self.first << 1 | 1

    @staticmethod
    def of(word: Value) -> _Summary:
        return _Summary(word >> 1 & 0x7FFF, word >> 16 & 0xFFFF, (word >> 32).cast(s32).bitcast(f32))


def _narrow(number: Int) -> Value:
    return jit.as_value(number).cast(s32)


def largest_magnitude(matrix: Matrix, rows: Int, columns: int) -> Value:
    """As integers, magnitudes compare the same way and NaN is the largest."""
    lanes = jit.target().lanes
    largest = Var(jit.constant(0, s32, lanes))

    def visit(row: Int, column: Int, width: Int | None) -> None:
        magnitude = abs(jit.convert(matrix.at(row, column).load(lanes, width), f32))
        largest.value = jit.maximum(largest.value, magnitude.bitcast(s32))

    for row in jit.loop(rows):
        blocks.spans(columns, lanes, functools.partial(visit, row), unroll=min(max(columns // lanes, 1), 4))
    return jit.reduce_lanes(largest.value, jit.maximum).bitcast(f32)


class Masking:
    """Traces the masks of one task. Some row of its panel sees each key from `start` to `stop`.

    The whole panel decides how keys are cut into runs, so a row has the same bits in any piece of it.
    """

    def __init__(self, form: Form, panel: Rows) -> None:
        self.form, self.panel, self.skipped = form, panel, form.rows.top - panel.top
        p = self.problem = form.rows.problem
        self.lanes, length, first_query = jit.target().lanes, p.length(panel.batch), panel.top // p.group
        position = first_query + select(p.ends_aligned != 0, length - p.queries, 0)
        self.edges = position - p.before, position + p.after + 1  # of the keys that the first query sees
        self.lags = panel.listed(form.shape.panel, s32, lambda _, query: query - first_query)
        self.last_lag = self.lags.at(panel.size - 1).load().cast(s64)
        self.start = jit.maximum(self.edges[0], 0)
        self.stop = jit.maximum(jit.minimum(self.edges[1] + self.last_lag, length), self.start)
        if p.mask is not None:  # as with padding, one row of the mask may serve them all
            self.places = Places(panel, form.shape.panel, p.mask)
            _, by_head, by_query, _ = map(jit.as_value, p.mask.strides)
            self.is_one_row = ((by_head == 0) | (p.group == 1)) & (by_query == 0)
            self._query_bound = Var(jit.constant(-1, f32))  # found when it is first needed
            self._off = jit.constant(MASKED, f32)
        if p.fill is not None:  # zero stands for a key that is left as it is
            self._off = select(p.fill.load() == 0, _NEARLY_ZERO, p.fill.load())

    def addend(self, given: Value) -> Value:
        return select(given, 0.0, self._off) if given.dtype is boolean else jit.convert(given, f32)

    def applied(self, scores: Value, given: Value) -> Value:
        """A masked key stays masked even if its score is NaN or infinite."""
        if given.dtype is boolean:
            return select(given, scores, self._off)
        bias = self.addend(given)
        return select(bias == MASKED, bias, scores + bias)

    def runs(self, keys: Matrix, start: Int, count: Int, shared: Pointer) -> Iterator[tuple[Int, Int, Bias]]:
        """Loops over the parts of a block whose weights may not be zero, giving their start and length.

        Tasks that differ only in their head have a `shared` word for its summary, so that one of them
        reads the mask's uneventful parts for all.
        """
        if self.problem.mask is None:
            yield start, count, self._bias(start, count)
            return
        place = jit.stash(jit.ADDRESS, jit.NULL).if_else(shared.is_null, shared)
        word = Var(place.atomic_load())
        with when(word.value == 0):
            word.value = _Summary(jit.constant(0), jit.as_value(count), jit.constant(MASKED, f32)).word
            with when(~self._is_eventful(start, count)):
                word.value = self._summarise(start, count).word
            place.atomic_store(word.value)

        # First the keys that count. The low ones after them are skipped unless a score could make up for it.
        summary, done = _Summary.of(word.value), Var(0)
        with jit.repeat(until=lambda: done.value >= count):
            first, is_low = start + done.value, done.value >= summary.stop
            size = select(is_low, count, summary.stop) - done.value
            jit.break_if(self._underflows(is_low, summary.ceiling, keys.at(first, 0), size))
            yield first, size, self._bias(first, select(is_low, 0, summary.first))
            done.value += size

    def _bias(self, start: Int, mask_from: Int) -> Bias:
        low, high = self.edges
        edges_from = select(start >= low + self.last_lag, jit.maximum(high - start, 0), 0)
        return Bias(self, start, edges_from, mask_from)

    def _is_eventful(self, start: Int, count: Int) -> Value:
        """Whether the last row alone shows that a summary would spare less than a vector at either end."""
        lanes, found = self.lanes, Var(jit.constant(False, boolean))
        with when(~self.is_one_row & (count >= 2 * lanes)):
            row = self.places[self.panel.size - 1].at(start)
            first, last = (self.addend(row.at(key).load(lanes)) for key in (0, count - lanes))
            found.value = jit.any_lane(first != 0) & jit.any_lane(last >= -softmax.UNDERFLOW)
        return found.value

    def _summarise(self, start: Int, count: Int) -> _Summary:
        lanes = self.lanes
        first, stop = Var(jit.constant(MOST_KEYS, s32, lanes)), Var(jit.constant(0, s32, lanes))
        ceiling = Var(jit.constant(MASKED, f32, lanes))
        for key, width in jit.blocks(0, count, lanes):
            largest, bits = Var(jit.constant(MASKED, f32, lanes)), Var(jit.constant(0, s32, lanes))
            for row in jit.loop(select(self.is_one_row, 1, self.panel.size)):
                values = self.addend(self.places[row].at(start + key).load(lanes, width))
                largest.value = jit.maximum_or_nan(largest.value, values)
                bits.value |= values.bitcast(s32)
            index, exists = jit.constants(list(range(lanes))) + _narrow(key), jit.first_lanes(width, lanes)
            is_low, is_zero = largest.value < -softmax.UNDERFLOW, bits.value << 1 == 0
            first.value = select(exists & ~is_zero, jit.minimum(first.value, index), first.value)
            stop.value = select(exists & ~is_low, index + 1, stop.value)
            ceiling.value = select(exists & is_low, jit.maximum(ceiling.value, largest.value), ceiling.value)
        return _Summary(
            jit.reduce_lanes(first.value, jit.minimum).cast(s64),
            jit.reduce_lanes(stop.value, jit.maximum).cast(s64),
            jit.reduce_lanes(ceiling.value, jit.maximum),
        )

    def _underflows(self, is_low: Value, ceiling: Value, keys: Matrix, count: Int) -> Value:
        """Whether the keys are masked, or no score can come near enough to the earlier ones to count."""
        p, lanes, negligible = self.problem, self.lanes, Var(is_low & (ceiling == MASKED))
        if not p.masks_finitely:
            return negligible.value
        with when(is_low & ~negligible.value):
            floor = Var(jit.constant(-MASKED, f32, lanes))
            for row, size in jit.blocks(0, self.form.rows.size, lanes):
                lower = jit.minimum(floor.value, self.form.sums.largest.at(row).load(lanes))
                floor.value = select(jit.first_lanes(size, lanes), lower, floor.value)
            with when(self._query_bound.value < 0):
                terms = 2.0 * p.depth  # twice their number, to cover rounding
                self._query_bound.value = (
                    abs(softmax.scaled(p, self.form.dot, self.form.largest_query())) * terms
                )
            score = ceiling + self._query_bound.value * largest_magnitude(keys, count, p.depth)
            negligible.value = score < jit.reduce_lanes(floor.value, jit.minimum) - softmax.UNDERFLOW
        return negligible.value
