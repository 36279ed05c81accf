"""The parameters of the backward pass, and its scratch memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tilework import jit
from tilework.cpu.attention.problem import Problem, Shape
from tilework.cpu.attention.workspace import KEYS, Layout, Sums, Workspace
from tilework.jit import Int, Pointer, Value, View
from tilework.layout import f32, s64


class Gradients(NamedTuple):
    forward: Problem  # whose `out` is the gradient of the result
    diff_q: View
    diff_k: View
    diff_v: View
    diff_mask: View | None  # in f32, broadcast as the mask is, and zero beforehand


def halves(shape: Shape) -> tuple[Shape, Shape]:
    """As forward passes: Q with K for both keys and values, and dO with V for keys."""
    return shape._replace(value_depth=shape.depth), shape._replace(depth=shape.value_depth, value_depth=0)


class Room(Layout):
    """One thread's: the place of a `Workspace` and of `Sums` for each half."""

    def __init__(self, shape: Shape, base: Pointer | None = None) -> None:
        super().__init__(base)
        self.workspaces = [self._take(Workspace(half).nbytes) for half in halves(shape)]
        self.sums = [self._take(Sums(half).nbytes) for half in halves(shape)]


class Record(Layout):
    """What a panel of `rows` rows, in whole vectors, leaves for the sums over rows."""

    def __init__(self, shape: Shape, gradients: Gradients, rows: Int, base: Pointer | None = None) -> None:
        super().__init__(base)
        p, dot = gradients.forward, shape.dot
        self.queries = self._matrix(dot.b, shape.panel, shape.whole_vectors(shape.depth))
        self.diff_outs = self._matrix(dot.b, shape.panel, shape.whole_vectors(shape.value_depth))
        self._count = self._matrix(s64, 1, 1)
        self._runs = self._matrix(s64, 2 * jit.ceil_div(p.keys, KEYS), 2)  # a mask may cut each block in two
        # A row of f32 for each key, and room for a last tile to pass the end. Narrower types replace them.
        keys = p.keys + max(shape.target.lanes, shape.tile_height(1))
        self.weights, self.diff_scores = self._matrix(f32, keys, rows), self._matrix(f32, keys, rows)
        self.slopes = self._matrix(f32, 0 if p.softcap is None else keys, rows)  # of the soft cap
        self.diff_mask = self._matrix(f32, 0 if gradients.diff_mask is None else keys, rows)

    def clear(self) -> None:
        self._count.base.store(0)

    def add_run(self, start: Int, count: Int) -> None:
        number = self._count.load()
        self._runs.at(number, 0).base.store(start)
        self._runs.at(number, 1).base.store(count)
        self._count.store(number + 1)

    def runs(self) -> Iterator[tuple[Value, Value]]:
        """Loops over the keys that the panel did not skip, giving each run's start and length."""
        for number in jit.loop(self._count.load()):
            yield self._runs.at(number, 0).load(), self._runs.at(number, 1).load()


class Totals(Layout):
    """dK and dV of one KV head."""

    def __init__(self, shape: Shape, keys: Int, base: Pointer | None = None) -> None:
        super().__init__(base)
        self.diff_k = self._matrix(f32, keys, shape.whole_vectors(shape.depth))
        self.diff_v = self._matrix(f32, keys, shape.whole_vectors(shape.value_depth))
