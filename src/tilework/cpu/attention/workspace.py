"""A task's scratch memory. Its size follows from the depths alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from tilework import jit
from tilework.cpu.attention.problem import Shape
from tilework.jit import Int, Pointer, View
from tilework.layout import DataType, f32

L = TypeVar("L", bound="Layout")

KEYS = 96  # in a block: vectors and tiles of every height divide it, and its scores fill half of L1
MOST_KEYS = KEYS * 3 // 2  # in the last block, which takes in a short remainder


class Layout:
    """Hands out matrices one after another. Over a null base it only adds up their size."""

    def __init__(self, base: Pointer | None) -> None:
        self._base = base
        self.nbytes: Int = 0

    def _take(self, nbytes: Int) -> Pointer | None:
        start = None if self._base is None else self._base + self.nbytes
        self.nbytes += jit.round_up(nbytes, jit.CACHE_LINE)
        return start

    def _matrix(self, dtype: DataType, rows: Int, columns: Int) -> View:
        stride = columns * dtype.itemsize
        return View(self._take(rows * stride) or jit.NULL, dtype, (stride, dtype.itemsize))

    def _part(self, kind: Callable[[Shape, Pointer | None], L], shape: Shape) -> L:
        return kind(shape, self._take(kind(shape, None).nbytes))


class Sums(Layout):
    """What a range of keys adds up to for each row, before the division by `weight`."""

    def __init__(self, shape: Shape, base: Pointer | None = None) -> None:
        super().__init__(base)
        self.largest = self._matrix(f32, 1, shape.panel)  # the score that weights are relative to
        self.weight = self._matrix(f32, 1, shape.panel)
        self.values = self._matrix(f32, shape.panel, shape.whole_vectors(shape.value_depth))


class Workspace(Layout):
    def __init__(self, shape: Shape, base: Pointer | None = None) -> None:
        super().__init__(base)
        dot, lanes, panel = shape.dot, shape.target.lanes, shape.panel
        depth = jit.round_up(shape.depth, lanes * dot.depth)
        value_depth = shape.whole_vectors(shape.value_depth)
        self.decay = self._matrix(f32, 1, panel)  # of the earlier sums, when a block raises the largest score

        # The wide form has the rows as its columns.
        self.keys = self._matrix(dot.a, MOST_KEYS, depth)
        self.query_panel = self._matrix(dot.b, depth, panel)
        self.scores = self._matrix(f32, MOST_KEYS + lanes, panel)
        self.weights = self.scores if dot.b is f32 else self._matrix(dot.b, MOST_KEYS, panel)
        self.value_panel = self._matrix(dot.b, jit.round_up(MOST_KEYS, lanes * dot.depth), value_depth)
        self.totals = self._matrix(f32, value_depth, panel)

        self.row_keys = self._matrix(shape.few_dot.a, MOST_KEYS, depth)
        self.queries = self._matrix(shape.few_dot.a, shape.few, depth)
        self.row_scores = self._matrix(f32, shape.few, MOST_KEYS)
        self.row_weights = self._matrix(shape.few_dot.a, shape.few, MOST_KEYS)
