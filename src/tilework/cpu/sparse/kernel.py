"""The kernel. A task covers one panel of columns, whose totals stay in registers while the row lasts."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.jit import Int, Pointer, Value, Var, View
from tilework.layout import f32, s64, u64
from tilework.runtime.steps import Frame, PlainKernel

_CYCLES_PER_ROW = 20  # its length is hard to predict


class Product(NamedTuple):
    m: Int
    n: Int
    k: Int
    stored: Int
    values: View
    rows: View
    columns: View
    b: View  # [panel, k, column]
    c: View  # of f32, and zero beforehand unless the rows are compressed
    parts: Int = 1  # that the rows are cut into


def _below(index: Value, size: Int) -> Value:
    """Indices were checked, but another thread may have changed them since."""
    return jit.minimum(index.cast(s64).cast(u64), jit.as_value(size - 1).cast(u64)).cast(s64)


def _line(p: Product, pointers: View, index: Int) -> tuple[Value, Value]:
    start, stop = (_below(pointers.at(index + end).load(), p.stored + 1) for end in (0, 1))
    return start, stop


def _turns(start: Value, stop: Value, unroll: int) -> Iterator[tuple[Value, int]]:
    """Each place of a line, and its turn in a loop unrolled by a power of two."""
    rest = start + (jit.maximum(stop - start, 0) & -unroll)
    for place in jit.loop(start, rest, unroll):
        yield from ((place + turn, turn) for turn in range(unroll))
    for place in jit.loop(rest, stop) if unroll > 1 else ():
        yield place, 0


@dataclass(frozen=True)
class Multiply(PlainKernel):
    template: Product
    compressed: str | None
    lanes: int
    vectors: int  # in a panel
    whole: int  # those of them that are full in the last panel too
    chains: int  # totals that take turns along a row, so that none waits for the last addition

    @property
    def name(self) -> str:
        return f"sparse_{self.compressed or 'coordinates'}_{self.vectors}x{self.lanes}"

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    def cycles(self, p: Product) -> Int:
        return jit.ceil_div(p.n, self.width) * (p.stored * (self.vectors + 1) + p.m * _CYCLES_PER_ROW)

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            p, frame = jit.fetch(self.template, parameters), Frame(place)
            if self.compressed:
                _check_rising(frame, *((p.rows, p.m) if self.compressed == "rows" else (p.columns, p.k)))
            panels, threads = (
                jit.ceil_div(p.n, self.width),
                sharing.threads_for(self.cycles(p), frame.threads),
            )
            wanted = jit.ceil_div(sharing.tasks_for(self.cycles(p), threads), panels)
            p = p._replace(parts=jit.minimum(wanted, p.m) if self.compressed == "rows" else 1)

            @frame.parallel(panels * p.parts, threads, self.template, p)
            def multiply(p: Product, task: Value, thread: Value) -> None:
                panel = task // p.parts
                first = panel * self.width
                p = p._replace(b=p.b.at(panel, 0, 0), c=p.c.at(first), n=p.n - first)
                for vector in range(self.vectors):
                    if (count := self._count(p, vector)) is not None:
                        jit.first_lanes(count, self.lanes)  # made here, the mask serves every row
                if self.compressed == "rows":
                    self._by_rows(p, *sharing.share(p.m, 1, task % p.parts, p.parts))
                elif self.compressed == "columns":
                    self._by_columns(p)
                else:
                    self._by_coordinates(p)

    def _count(self, p: Product, vector: int) -> Int | None:
        return jit.maximum(p.n - vector * self.lanes, 0) if vector >= self.whole else None

    def _load(self, p: Product, matrix: View, row: Int) -> list[Value]:
        places = (matrix.at(row, j * self.lanes) for j in range(self.vectors))
        return [jit.convert(place.load(self.lanes, self._count(p, j)), f32) for j, place in enumerate(places)]

    def _store(self, p: Product, row: Int, totals: list[Value]) -> None:
        for j, total in enumerate(totals):
            p.c.at(row, j * self.lanes).store(total, self._count(p, j))

    def _plus(self, p: Product, totals: list[Value], place: Int, b: list[Value]) -> list[Value]:
        factor = jit.splat(jit.convert(p.values.at(place).load(), f32), self.lanes)
        return [jit.multiply_add(factor, x, total) for x, total in zip(b, totals, strict=True)]

    def _add(self, p: Product, totals: list[Var[Value]], place: Int) -> None:
        b = self._load(p, p.b, _below(p.columns.at(place).load(), p.k))
        _assign(totals, self._plus(p, [total.value for total in totals], place, b))

    def _zeros(self) -> list[Var[Value]]:
        return [Var(jit.constant(0, f32, self.lanes)) for _ in range(self.vectors)]

    def _by_rows(self, p: Product, first: Int, last: Int) -> None:
        for row in jit.loop(first, last):
            chains = [self._zeros() for _ in range(self.chains)]
            for place, turn in _turns(*_line(p, p.rows, row), self.chains):
                self._add(p, chains[turn], place)
            sums = [functools.reduce(operator.add, (t.value for t in ts)) for ts in zip(*chains, strict=True)]
            self._store(p, row, sums)

    def _by_columns(self, p: Product) -> None:
        for column in jit.loop(p.k):
            (start, stop), b = _line(p, p.columns, column), self._load(p, p.b, column)
            for place, _ in _turns(start, stop, 4 if self.vectors == 1 else 1):
                row = _below(p.rows.at(place).load(), p.m)
                self._store(p, row, self._plus(p, self._load(p, p.c, row), place, b))

    def _by_coordinates(self, p: Product) -> None:
        current, totals = Var(0), self._zeros()
        for place in jit.loop(p.stored):
            row = _below(p.rows.at(place).load(), p.m)
            with jit.when(row != current.value):
                self._store(p, current.value, [total.value for total in totals])
                _assign(totals, self._load(p, p.c, row))
                current.value = row
            self._add(p, totals, place)
        self._store(p, current.value, [total.value for total in totals])


def _assign(totals: list[Var[Value]], values: list[Value]) -> None:
    for total, value in zip(totals, values, strict=True):
        total.value = value


def _check_rising(frame: Frame, pointers: View, lines: Int) -> None:
    lanes = jit.target().lanes
    for first, count in jit.blocks(0, lines, lanes):
        starts, stops = (pointers.at(first + end).load(lanes, count) for end in (0, 1))
        frame.reject(jit.rarely(jit.any_lane(stops < starts)), first)
