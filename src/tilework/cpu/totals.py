"""How a tile's totals lie in registers, and the order in which dot steps reach them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilework import jit
from tilework.jit import Dot, Int, Value, Var
from tilework.layout import DataType, f32, s32, s64

# (k, row or column, count): the register for the products from k on. `count` is None for a whole
# step. In the short step at the end it is the number of products left; the others must read as zero.
Loader = Callable[[Int, int, Int | None], Value]

Totals = list[list[Value]]


@dataclass(frozen=True)
class Broadcast:
    """A loader that puts a row's next `depth` elements in every lane.

    As the steps of a row are neighbours, a target that multiplies by lane reads several in one load.
    """

    depth: int
    read: Callable[[Int, int, int, Int | None], Value]  # (k, row, size, count): `size` elements from k on
    operand: Callable[[Value], Value] = lambda elements: elements  # makes those what the dot step takes

    def __call__(self, k: Int, row: int, count: Int | None) -> Value:
        group = self.read(k, row, self.depth, count)
        return self.operand(jit.splat(group.bitcast(s32), jit.target().lanes).bitcast(group.dtype))

    def run(self, k: Int, row: int, steps: int) -> Value:
        """The operands of `steps` steps, one in each lane."""
        return self.operand(self.read(k, row, steps * self.depth, None))


class Registers:
    """Each register holds a vector of one row."""

    def __init__(self, dot: Dot, initial: Totals) -> None:
        self._dot, self._rows, self._columns = dot, len(initial), len(initial[0])
        self._totals = [[Var(total) for total in row] for row in self._arranged(initial)]
        self._spare = jit.target().registers - self._rows * self._columns

    def _arranged(self, totals: Totals) -> Totals:
        """From rows of vectors to what the registers hold, and also back."""
        return totals

    def values(self) -> Totals:
        return self._arranged([[total.value for total in row] for row in self._totals])

    def assign(self, totals: Totals) -> None:
        for row, values in zip(self._totals, self._arranged(totals), strict=True):
            for total, value in zip(row, values, strict=True):
                total.value = value

    def step(self, a: Loader, b: Loader, k: Int, count: Int | None = None) -> None:
        """The shorter side waits in registers while the longer one streams past it."""
        load_a, load_b = functools.cache(lambda i: a(k, i, count)), functools.cache(lambda j: b(k, j, count))
        totals, places = self.values(), itertools.product(range(self._rows), range(self._columns))
        for i, j in sorted(places, key=lambda at: at[self._rows < self._columns]):
            totals[i][j] = self._dot.step(totals[i][j], load_a(i), load_b(j))
        self.assign(totals)

    def run(self, a: Loader) -> int:
        """How many steps are best taken together: as many as leave room for their operands."""
        if not (isinstance(a, Broadcast) and jit.target().multiplies_by_lane and self._dot.is_single):
            return 1
        return jit.target().lanes if self._rows < self._spare else 2

    def unroll(self, a: Loader) -> int:
        """Steps in a turn of the loop. The narrow cores that stop at AVX2 feel an increment for each row."""
        is_tight = isinstance(a, Broadcast) and self._dot.is_single and jit.target().lanes == 8
        return 2 if is_tight and self._rows > 3 else self.run(a)

    def add(self, a: Loader, b: Loader, ks: Sequence[Int]) -> None:
        """Takes the neighbouring whole steps that start at `ks`."""
        while ks:
            steps = min(self.run(a), 1 << len(ks).bit_length() - 1)
            if isinstance(a, Broadcast) and steps > 1:
                self._add_run(a, b, ks[:steps])
            else:
                self.step(a, b, ks[0])
            ks = ks[steps:]

    def _add_run(self, a: Broadcast, b: Loader, ks: Sequence[Int]) -> None:
        """A register of each row waits while B streams past, or the reverse if the rows are too many."""
        rows = functools.cache(lambda i: a.run(ks[0], i, len(ks)))
        load_b = functools.cache(lambda step, j: b(ks[step], j, None))
        places = itertools.product(range(len(ks)), range(self._columns), range(self._rows))
        for step, j, i in places if self._rows < self._spare else sorted(places, key=lambda at: at[2]):
            total = self._totals[i][j]
            total.value = self._dot.step(total.value, self._lane(rows(i), step), load_b(step, j))

    def _lane(self, run: Value, step: int) -> Value:
        words = run if run.dtype is f32 else run.bitcast(s32)
        return jit.pick([words], [step] * jit.target().lanes).bitcast(self._dot.a)


def _zipped(a: Value, b: Value, unit: DataType) -> tuple[Value, Value]:
    """Units of two registers in turn: first from their low halves, then from their high ones."""
    low, high = jit.weave([a.bitcast(unit), b.bitcast(unit)])
    return low.bitcast(a.dtype), high.bitcast(a.dtype)


class Squares(Registers):
    """Each register holds two columns of two rows, for `Dot.square`. An odd last row stays as it is.

    Operands keep the layouts of the plain step, and are brought into squares as they are loaded.
    """

    def _arranged(self, totals: Totals) -> Totals:
        squares: Totals = []
        for upper, lower in zip(totals[::2], totals[1::2], strict=False):
            halves = [_zipped(x, y, s64) for x, y in zip(upper, lower, strict=True)]
            squares += [[left for left, _ in halves], [right for _, right in halves]]
        return squares + totals[len(squares) :]

    def run(self, a: Loader) -> int:
        return 2 if isinstance(a, Broadcast) else 1

    def step(self, a: Loader, b: Loader, k: Int, count: Int | None = None) -> None:
        if not isinstance(a, Broadcast):
            super().step(a, b, k, count)
            return
        # A second step of zeros fills the squares. For bf16 its products are -0, which change no sum.
        zeros = jit.constant(-0x7FFF_8000 if self._dot.total.is_float else 0, s32, jit.target().lanes)

        def row(i: int) -> Value:
            word = a.operand(a.read(k, i, a.depth, count)).bitcast(s32)
            return jit.select(jit.first_lanes(1, 2), word, 0)

        self._add_squares(row, lambda step, j: zeros if step else b(k, j, count), 1)

    def _add_run(self, a: Broadcast, b: Loader, ks: Sequence[Int]) -> None:
        self._add_squares(lambda i: a.run(ks[0], i, 2).bitcast(s32), lambda step, j: b(ks[step], j, None), 2)

    def _add_squares(self, row: Callable[[int], Value], b: Callable[[int, int], Value], steps: int) -> None:
        dot, row, b = self._dot, functools.cache(row), functools.cache(b)
        assert dot.square
        places = itertools.product(range(self._columns), range(0, self._rows, 2))
        rows_wait = self._rows // 2 + 5 <= self._spare  # beside two vectors of B, their zips, and a load
        for j, i in places if rows_wait else sorted(places, key=lambda at: at[1]):
            if i + 1 == self._rows:
                total = self._totals[i][j]
                for step in range(steps):
                    total.value = dot.step(total.value, self._lane(row(i), step), b(step, j))
                continue
            for half, columns in enumerate(_zipped(b(0, j), b(1, j), s32)):
                total = self._totals[i + half][j]
                total.value = dot.square(total.value, jit.join([row(i), row(i + 1)]), columns)
