"""The parameters of attention."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.attention.coded import Matrix, stored
from tilework.cpu.philox import Source
from tilework.jit import Dot, Int, Value, View
from tilework.layout import boolean, f32, s32, s64

UNBOUNDED = 1 << 48  # a reach past any sequence, far from overflowing when positions are added


class Dropped(NamedTuple):
    source: Source
    threshold: Int
    factor: Int  # the bits of an f32


class Problem(NamedTuple):
    batch: Int
    kv_heads: Int
    group: Int  # query heads for each KV head
    queries: Int
    keys: Int
    depth: int
    value_depth: int
    before: Int  # a query sees this many keys before its own position,
    after: Int  # and this many after it
    ends_aligned: Int  # whether the last query, not the first, is at the position of its key
    scale: Int  # the bits of an f32
    softcap: Int | None  # likewise
    empty: Int  # likewise: the result of a row that sees no key
    q: Matrix  # [batch, head, position, depth]
    k: Matrix
    v: Matrix
    out: Matrix
    mask: View | None  # [batch, head, query, key]
    lse: View | None  # [batch, head, query, 1]
    lengths: View | None  # [batch]
    cap: View | None  # a scalar that replaces `softcap`
    fill: View | None  # a scalar: the score of the keys that a boolean mask turns off
    score_factors: tuple[View, ...]  # the scales of Q and K, where they have only one
    result_factors: tuple[View, ...]  # likewise of V
    dropout: Dropped | None

    @property
    def name(self) -> str:
        return stored(self.k).dtype.name

    @property
    def rows(self) -> Int:
        return self.queries * self.group

    @property
    def masks_finitely(self) -> bool:
        """Whether masked keys may keep a score, so that it depends on the rows if they can be skipped."""
        return self.mask is not None and (self.mask.dtype is not boolean or self.fill is not None)

    def length(self, batch: Int) -> Int:
        """The keys that one sequence has. Another thread may have changed it since it was checked."""
        if self.lengths is None:
            return self.keys
        return jit.clamp(self.lengths.at(batch).load().cast(s64), 0, self.keys)


def as_float(bits: Int) -> Value:
    return jit.as_value(bits).cast(s32).bitcast(f32)


def as_bits(number: Value) -> Value:
    return number.bitcast(s32).cast(s64)


def times(value: Value, factors: Iterable[View]) -> Value:
    for factor in factors:
        value *= jit.convert(factor.load(), f32)
    return value


class Shape(NamedTuple):
    """The sizes that follow from the class of problem and the target."""

    target: jit.Target
    dot: Dot  # of the wide form
    few_dot: Dot
    depth: int
    value_depth: int

    @property
    def vectors(self) -> int:
        """The width of the matrix product's tile."""
        return self.target.registers // 8

    @property
    def panel(self) -> int:
        """The most rows in a task."""
        return self.vectors * self.target.lanes

    @property
    def few(self) -> int:
        """With no more rows than this, a vector across them would have too many idle lanes."""
        return self.target.lanes - 2

    def whole_vectors(self, size: int) -> int:
        return size + -size % self.target.lanes

    def tile_height(self, vectors: int) -> int:
        """8 divides the usual depths and short lengths, but so few totals would wait for bf16's slow step."""
        return min(contraction.tile_height(self.target, vectors), 12 if vectors == 1 < self.dot.depth else 8)
