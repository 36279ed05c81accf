"""The parameters of attention, and a task's place among them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tilework import jit
from tilework.jit import Dot, Int, Value, Var, View
from tilework.layout import f32, s32, s64

UNBOUNDED = 1 << 48  # a reach past any sequence, far from overflowing when positions are added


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
    q: View  # [batch, head, position, depth]
    k: View
    v: View
    out: View
    mask: View | None  # [batch, head, query, key]
    lse: View | None  # [batch, head, query]
    lengths: View | None  # [batch]

    @property
    def rows(self) -> Int:
        return self.queries * self.group

    def length(self, batch: Int) -> Int:
        """The keys that one sequence has. Another thread may have changed it since it was checked."""
        if self.lengths is None:
            return self.keys
        return jit.clamp(self.lengths.at(batch).load().cast(s64), 0, self.keys)


def as_float(bits: Int) -> Value:
    return jit.as_value(bits).cast(s32).bitcast(f32)


class Rows(NamedTuple):
    """Some rows of one KV head. They run through the group's heads, and then through the queries."""

    problem: Problem
    batch: Int
    kv_head: Int
    top: Int
    size: Int

    def each(self, count: Int | None = None) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over the rows, or the first `count`, giving each one's number, head and query."""
        group = self.problem.group
        member, query = Var(self.top % group), Var(self.top // group)
        for row in jit.loop(self.size if count is None else count):
            yield row, self.kv_head * group + member.value, query.value
            wraps = member.value + 1 == group
            member.value = jit.select(wraps, 0, member.value + 1)
            query.value += wraps.cast(s64)

    def visible(self, query: Int, length: Int) -> tuple[Int, Int]:
        """The range of keys that a query sees, apart from the mask. It may be empty or reversed."""
        p = self.problem
        position = query + jit.select(p.ends_aligned != 0, length - p.queries, 0)
        return jit.maximum(position - p.before, 0), jit.minimum(position + p.after + 1, length)


class Shape(NamedTuple):
    """The sizes that follow from the class of problem and the target."""

    target: jit.Target
    dot: Dot
    depth: int
    value_depth: int

    @property
    def panel(self) -> int:
        """The most rows in a task: the width of the matrix product's tile."""
        return self.target.registers // 8 * self.target.lanes

    @property
    def few(self) -> int:
        """With no more rows than this, a vector across them would be half empty."""
        return self.target.lanes // 2
