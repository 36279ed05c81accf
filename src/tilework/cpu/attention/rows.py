"""A task's rows, and where each of them lies in the arguments."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tilework import jit
from tilework.cpu.attention.coded import Matrix, map_views
from tilework.cpu.attention.problem import Problem
from tilework.jit import Int, Pointer, Value, Var, View
from tilework.layout import s32, s64


class Rows(NamedTuple):
    """Some rows of one KV head. They run through the group's heads, and then through the queries."""

    problem: Problem
    batch: Int
    kv_head: Int
    top: Int
    size: Int

    def each(self, count: Int | None = None) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over the rows, giving each one's number, head and query. Past `size` the last repeats."""
        group = self.problem.group
        head, query = Var(self.kv_head * group + self.top % group), Var(self.top // group)
        end = (self.kv_head + 1) * group
        for row in jit.loop(self.size if count is None else count):
            yield row, head.value, query.value
            following = head.value + (1 if count is None else (row + 1 < self.size).cast(s64))
            wraps = following == end
            head.value = jit.select(wraps, end - group, following)
            query.value += wraps.cast(s64)


class Places:
    """The address of each row in the arguments, listed once for a task.

    The list is `padded` to whole vectors with copies of the last row. These compute what that row
    does and store it in the same place, so no code has to tell them apart.
    """

    def __init__(self, rows: Rows, padded: int) -> None:
        p, first_query = rows.problem, rows.top // rows.problem.group
        self.lags = View(jit.stack(padded * s32.itemsize), s32, (s32.itemsize,))  # queries after the first
        views = {"q": p.q, "out": p.out, "mask": p.mask, "lse": p.lse}
        self._views = {name: view.at(rows.batch, 0, 0, 0) for name, view in views.items() if view is not None}
        self._lists: dict[str, list[Pointer]] = {name: [] for name in self._views}  # one for each view in it

        def note(name: str, row: Int, view: View) -> None:
            self._lists[name].append(jit.stack(padded * jit.WORD))
            self._lists[name][-1].word(row).store(view.base)

        for row, head, query in rows.each(padded):
            self.lags.at(row).store((query - first_query).cast(s32))
            for name, matrix in self._views.items():
                map_views(matrix.at(head, query, 0), partial(note, name, row))

    def of(self, argument: str, row: Int) -> Matrix:
        addresses = (each.word(row).load_pointer() for each in self._lists[argument])
        return map_views(self._views[argument].last(1), lambda view: view._replace(base=next(addresses)))
