"""A task's rows, and where each of them lies in the arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tilework import jit
from tilework.cpu.attention.coded import Matrix, map_views
from tilework.cpu.attention.problem import Problem
from tilework.jit import Int, Value, Var, View
from tilework.layout import DataType, s64


class Rows(NamedTuple):
    """Some rows of one KV head. They run through the group's heads, and then through the queries."""

    problem: Problem
    batch: Int
    kv_head: Int
    top: Int
    size: Int

    def each(self) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over the rows a head at a time, giving each one's number, head and query."""
        group = self.problem.group
        first_query, skipped = self.top // group, self.top % group
        for first in jit.loop(jit.minimum(group, self.size)):
            wraps = skipped + first >= group
            head = self.kv_head * group + skipped + first - jit.select(wraps, group, 0)
            query = Var(first_query + wraps.cast(s64))
            for row in jit.loop(first, self.size, group):
                yield row, jit.as_value(head), query.value
                query.value += 1

    def distance_to_next(self, strides: Sequence[Int]) -> Int:
        """A guess at where the next task's rows lie: tasks run down a head's panels, and up the heads."""
        p, (_, by_head, by_query, _) = self.problem, strides
        to_next_head = p.group * by_head + p.queries * by_query
        return jit.select(self.top > 0, 0, to_next_head) - self.size // p.group * by_query

    def listed(self, padded: int, dtype: DataType, entry: Callable[[Value, Value], Value]) -> View:
        """`entry(head, query)` for each row, and then copies of the last to fill its vector or `padded`.

        Those compute what the last row does and store it in the same place, so no code tells them apart.
        """
        table = View(jit.stack(padded * dtype.itemsize), dtype, (dtype.itemsize,))
        for row, head, query in self.each():
            table.at(row).store(entry(head, query).cast(dtype))
        last = table.at(self.size - 1).load()
        for row in jit.loop(self.size, jit.minimum(jit.round_up(self.size, jit.target().lanes), padded)):
            table.at(row).store(last)
        return table


class Places:
    """Where each row lies in one argument, listed once for a task."""

    def __init__(self, rows: Rows, padded: int, matrix: Matrix) -> None:
        self._matrix = matrix.at(rows.batch, 0, 0, 0)
        self._lists: list[View] = []  # one for each view in it

        def note(view: View) -> View:
            self._lists.append(rows.listed(padded, s64, lambda *at: view.at(*at, 0).base.address))
            return view

        map_views(self._matrix, note)

    def __getitem__(self, row: Int) -> Matrix:
        addresses = (each.at(row).base.load_pointer() for each in self._lists)
        return map_views(self._matrix.last(1), lambda view: view._replace(base=next(addresses)))
