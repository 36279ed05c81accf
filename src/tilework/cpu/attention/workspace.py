"""A task's scratch memory. Its size follows from the depths alone."""

from __future__ import annotations

import copy

from tilework import jit
from tilework.cpu.attention.problem import Shape
from tilework.jit import Int, Pointer, View
from tilework.layout import DataType, f32, s32

KEYS = 96  # in a block: vectors and tiles of every height divide it, and its scores fill half of L1
MOST_KEYS = KEYS * 3 // 2  # in the last block, which takes in a short remainder


class Layout:
    """Hands out matrices one after another. Over a null base it only adds up their size."""

    def __init__(self, base: Pointer | None) -> None:
        self._base = base
        self.nbytes: Int = 0

    def _take(self, nbytes: Int) -> Pointer:
        start = jit.NULL if self._base is None else self._base + self.nbytes
        self.nbytes += jit.round_up(nbytes, jit.CACHE_LINE)
        return start

    def _matrix(self, dtype: DataType, rows: Int, columns: Int) -> View:
        stride = columns * dtype.itemsize
        return View(self._take(rows * stride), dtype, (stride, dtype.itemsize))


def narrowed(matrix: View, dtype: DataType) -> View:
    """A matrix of another type, whose rows start where these do."""
    return View(matrix.base, dtype, (matrix.strides[0], dtype.itemsize))


class Sums(Layout):
    """What a range of keys adds up to for each row, before the division by `weight`."""

    def __init__(self, shape: Shape, base: Pointer | None = None) -> None:
        super().__init__(base)
        self.largest = self._matrix(f32, 1, shape.panel)  # the score that weights are relative to
        self.weight = self._matrix(f32, 1, shape.panel)
        self.values = self._matrix(f32, shape.panel, shape.whole_vectors(shape.value_depth))

    def from_row(self, row: Int) -> Sums:
        moved = copy.copy(self)
        moved.largest, moved.weight, moved.values = (
            self.largest.at(row),
            self.weight.at(row),
            self.values.at(row, 0),
        )
        return moved


class Workspace(Layout):
    """Matrices are only as wide as the task's rows: gaps in them would leave sets of the cache unused."""

    def __init__(self, shape: Shape, base: Pointer | None = None, rows: int | None = None) -> None:
        super().__init__(base)
        dot, lanes, panel = shape.dot, shape.target.lanes, shape.whole_vectors(rows or shape.panel)
        depth = jit.round_up(shape.depth, lanes * dot.depth)
        value_depth = shape.whole_vectors(shape.value_depth)
        self.decay = self._matrix(f32, 1, panel)  # of the earlier sums, when a block raises the largest score

        # The wide form has the rows as its columns.
        self.keys = self._matrix(dot.a, MOST_KEYS, depth)
        self.query_panel = self._matrix(dot.b, depth, panel)
        self.scores = self._matrix(f32, MOST_KEYS + lanes, panel)
        self.weights = narrowed(self.scores, dot.b)  # neighbouring keys share the row of the first
        self.value_panel = self._matrix(dot.b, jit.round_up(MOST_KEYS, lanes * dot.depth), value_depth)
        self.mask_block = self._matrix(s32, lanes, lanes)
        self.totals = self._matrix(f32, value_depth, panel)

        self.row_keys = self._matrix(shape.few_dot.a, MOST_KEYS, depth)
        self.queries = self._matrix(shape.few_dot.a, lanes, depth)
        self.row_scores = self._matrix(f32, shape.few, MOST_KEYS)
        self.row_weights = self._matrix(shape.few_dot.a, shape.few, MOST_KEYS)
