"""The parameters of the backward pass, and its scratch memory."""

from __future__ import annotations

from typing import NamedTuple

from tilework import jit
from tilework.cpu.attention.problem import Problem, Shape
from tilework.cpu.attention.workspace import MOST_KEYS, Layout, Sums, Workspace
from tilework.jit import Int, Pointer, View
from tilework.layout import f32

ANY_HEIGHT = 24  # keys that tiles of every height divide


class Gradients(NamedTuple):
    forward: Problem
    diff_out: View
    diff_q: View
    diff_k: View
    diff_v: View


def whole_vectors(shape: Shape, depth: int) -> int:
    return jit.known(jit.round_up(depth, shape.target.lanes))


def halves(shape: Shape) -> tuple[Shape, Shape]:
    """As forward passes: Q with K for both keys and values, and dO with V for keys."""
    return shape._replace(value_depth=shape.depth), shape._replace(depth=shape.value_depth, value_depth=0)


class Room(Layout):
    """One thread's, beside its `Totals`."""

    def __init__(self, shape: Shape, base: Pointer | None = None) -> None:
        super().__init__(base)
        dot, panel = shape.dot, shape.panel
        self.halves = [
            (Workspace(half, self._bytes(Workspace(half))), Sums(half, self._bytes(Sums(half))))
            for half in halves(shape)
        ]
        self.deltas = self._matrix(f32, 1, panel)  # each row's dO . O
        self.slopes = self._matrix(f32, MOST_KEYS, panel)  # of the soft cap
        # For the sums over rows, neighbouring rows share a lane. Scores in f32 serve as they are.
        self.queries = self._matrix(dot.b, panel, whole_vectors(shape, shape.depth))
        self.diff_outs = self._matrix(dot.b, panel, whole_vectors(shape, shape.value_depth))
        self.diff_scores, self.weights = (
            space.scores if dot.a is f32 else self._matrix(dot.a, MOST_KEYS, panel)
            for space, _ in self.halves
        )

    def _bytes(self, layout: Layout) -> Pointer | None:
        start = self._matrix(f32, 1, layout.nbytes // f32.itemsize).base
        return None if self._base is None else start


class Totals:
    """dK and dV of one KV head, over some of its rows. A last tile may pass the last key."""

    def __init__(self, shape: Shape, keys: Int) -> None:
        self._widths = [whole_vectors(shape, n) * f32.itemsize for n in (shape.depth, shape.value_depth)]
        self._keys = keys + ANY_HEIGHT
        self.nbytes = jit.round_up(self._keys * sum(self._widths), jit.CACHE_LINE)

    def at(self, base: Pointer) -> list[View]:
        starts = base, base + self._keys * self._widths[0]
        return [
            View(start, f32, (width, f32.itemsize)) for start, width in zip(starts, self._widths, strict=True)
        ]
