"""One task of a stage: some rows and blocks of its product, each tile followed by the formulas."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tilework import jit
from tilework.cpu.rnn.blocking import MOST_TASK_ROWS
from tilework.cpu.rnn.stages import Product
from tilework.cpu.rnn.surroundings import Patch, Surroundings
from tilework.cpu.rnn.tiles import MOST_ROWS, Operands, tile_number
from tilework.jit import Int, Pointer, Value, Var, ceil_div, loop, minimum, select, when
from tilework.layout import s64

if TYPE_CHECKING:
    from tilework.cpu.rnn.sweep import Sweep


def define_task(sweep: Sweep, stage: int) -> Pointer:
    @jit.function(f"stage{stage}", Pointer, s64, s64)
    def task(closure: Pointer, number: Value, thread: Value) -> None:
        at = Surroundings(sweep, stage, closure)
        cut, product = at.cut, at.stage.product
        top, left = number // cut.column_parts * cut.task_rows, number % cut.column_parts * cut.task_blocks
        rows = minimum(at.turn.rows * at.turn.turns - top, cut.task_rows)
        blocks = minimum(ceil_div(at.width, sweep.target.lanes) - left, cut.task_blocks)
        with when((rows > 0) & (blocks > 0)):
            if product is None:
                at.finish(Patch(top, rows, left, blocks))
            else:
                _Multiplication(at, product, Patch(top, rows, left, blocks)).run()

    return task


class _Multiplication:
    def __init__(self, at: Surroundings, product: Product, task: Patch) -> None:
        self._at, self._product, self._task, self._cut = at, product, task, at.cut
        self._weights = at.arrays[product.weights].view.at(product.first, 0)
        self._is_ahead = at.stage in at.sweep.script.ahead
        # Every other turn goes the other way, to start with the weights that are still in the cache.
        is_alone = self._cut.column_parts <= self._cut.threads
        self._goes_back = (at.turn.turn & 1 != 0) & is_alone & (not self._is_ahead)
        self._addresses, self._counts = (jit.stack((MOST_TASK_ROWS + MOST_ROWS) * jit.WORD) for _ in range(2))

    def _list_rows(self) -> None:
        """The rows' addresses, with the last repeated to fill a tile, and a running count of live rows."""
        at, product, (top, rows, _, _) = self._at, self._product, self._task
        first, group = at.turn.turn - int(product.is_late), at.turn.rows
        turn, row = (
            (Var(first + top // group), Var(top % group)) if self._is_ahead else (Var(first), Var(top))
        )
        live, gate = Var(0), product.first if product.sums_gates else 0
        self._counts.store(0)
        for index in loop(rows + self._cut.height - 1):
            self._addresses.word(index).store(
                at.at_turn(product.rows, turn.value).at(row.value, gate, 0).base
            )
            if "lengths" in at.arrays:
                live.value += at.is_live(turn.value, row.value).cast(s64)
                self._counts.word(index + 1).store(live.value)
            row.value += select(index + 1 < rows, 1, 0)
            if self._is_ahead:
                turn.value += select(row.value == group, 1, 0)
                row.value = select(row.value == group, 0, row.value)

    def _depth(self, row: Int, height: Int) -> Int:
        """0 for rows that have nothing to multiply."""
        at, counts = self._at, self._counts
        depth = select(
            at.turn.turn > 0 if self._product.is_late else True, getattr(at.channels, self._product.depth), 0
        )
        if "lengths" not in at.arrays:
            return depth
        return select(counts.word(row + height).load() > counts.word(row).load(), depth, 0)

    def _pieces(self, size: Int, each: Int) -> Iterator[tuple[Int, Int]]:
        """As `jit.blocks`, in this turn's order."""
        last = Var(0)
        for start in loop(0, size, each):  # for so few, cheaper than a division
            last.value = start
        for passed in loop(0, size, each):
            first = select(self._goes_back, last.value - passed, passed)
            yield first, minimum(size - first, each)

    def run(self) -> None:
        at, cut, task, gates = self._at, self._cut, self._task, self._product.column_gates
        self._list_rows()
        tiles = ceil_div(task.rows, cut.height)
        tall_tiles = select(cut.lower < cut.height, task.rows - tiles * cut.lower, tiles)
        for start, span in self._pieces(task.blocks, cut.span):
            left, row = task.left + start, Var(0)
            following = left + select(self._goes_back, -cut.span, cut.span)
            for tile in loop(tiles):
                height = select(tile < tall_tiles, cut.height, cut.lower)
                patch = Patch(task.top + row.value, minimum(task.rows - row.value, height), left, span)
                # Each tile fetches one of the streams that the next span will read.
                block = select((tiles > 1) & (tile // gates < cut.span), following + tile // gates, left)
                self._run_tiles(patch, height, self._weights.at(tile % gates, block).base)
                at.finish(patch)
                row.value += height

    def _run_tiles(self, patch: Patch, height: Int, ahead: Pointer) -> None:
        at, row = self._at, patch.top - self._task.top
        term_stride, depth = at.arrays[self._product.rows].view.strides[2], self._depth(row, patch.rows)
        for block, count in self._pieces(patch.blocks, self._cut.tile_blocks):
            weights, totals = self._weights.at(patch.left + block), at.totals.at(block).base
            operands = Operands(self._addresses.word(row), term_stride, weights, depth, totals, ahead)
            kernel = at.kernels.word(tile_number(self._product, height, count)).load_pointer()
            jit.call(kernel, jit.stash(Operands.template(weights.dtype), operands))
