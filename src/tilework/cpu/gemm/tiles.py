"""What the kernels that multiply share. Each covers a block of C with tiles of one size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from tilework import jit
from tilework.cpu import blocks
from tilework.cpu.contraction import Totals
from tilework.cpu.gemm.product import Matrices
from tilework.expr import Expr
from tilework.jit import Dot, Int, Pointer, View, loop
from tilework.layout import bf16, f32

SHORT_SUM = 32  # steps: so few that writing C sets the pace, and tiles had better follow its rows
_INLINE_EPILOGUE = 6  # instructions; a longer one runs in a loop, as unrolling it only slows compiling


class Fetch(IntEnum):
    """What a tile asks for at each step. Requests go out evenly: a burst of a few lines stalls the core."""

    NOTHING = 0
    STREAM = 1  # its own B, which no other tile reads
    NEXT = 2  # a part of the next panel of B
    NEXT_PASSING = 3  # the same, for weights that are to pass the last cache by
    ROWS = 4  # the rows of A below its own, and a small part of the next panel


class Ahead(NamedTuple):
    """What a block's tiles fetch. Those that take turns are given a cursor, and the others a panel."""

    place: Pointer
    share: Int  # the values of k in a turn, or the bytes by which each row moves the place on


class Block(NamedTuple):
    """The arguments of a tile kernel. The views have three axes: items, rows and columns."""

    items: Int
    top: Int  # the first row, counted from the task's
    left: Int  # the first column, counted from the block's
    rows: Int
    columns: Int
    depth: Int
    resumes: Int  # whether earlier blocks of K left their totals in `partial`
    finishes: Int  # whether to apply the epilogue, or else to leave the totals there
    ahead: Ahead
    partial: View  # in panels, like B
    views: Matrices

    def at(self, row: Int = 0, column: Int = 0) -> "Block":
        partial, views = self.partial.at(row, column), self.views.at(row, column)
        return self._replace(top=self.top + row, left=self.left + column, partial=partial, views=views)


@dataclass(frozen=True)
class Tiles:
    dot: Dot
    epilogue: Expr | None  # None if the totals always stay in `partial`
    template: Block
    height: int
    width: int  # in registers
    masked: bool  # whether the last register is short of columns
    ragged: bool  # whether the depth may end in a short step
    fetch: Fetch

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            block = jit.fetch(self.template, arguments)
            for item in loop(block.items):
                matrices = block._replace(views=block.views.map(lambda view: view.at(item, 0, 0)))  # noqa: B023
                ahead = block.ahead._replace(place=block.ahead.place + item * block.views.b.strides[0])
                self._cover(matrices._replace(ahead=ahead))

    def _cover(self, block: Block, first: Int = 0) -> None:
        is_short = block.depth <= SHORT_SUM * self.dot.depth
        for top, rows in jit.blocks(0, block.rows, jit.select(is_short, self.height, block.rows)):
            for column in loop(first, block.columns, self._columns):
                for row in loop(top, top + rows, self.height):
                    self._tile(block.at(row, column))

    @property
    def _columns(self) -> int:
        raise NotImplementedError

    def _tile(self, block: Block) -> None:
        raise NotImplementedError


def finish(
    dot: Dot, epilogue: Expr, views: Matrices, totals: Totals, count: Callable[[int], Int | None]
) -> None:
    """Stores a tile's totals in C, through the epilogue. `count` gives the columns in a short vector."""
    lanes = totals[0][0].lanes
    narrow = jit.convert_flushing if dot.a is bf16 else jit.convert  # as that dot step itself does
    computed = dot.total if epilogue is blocks.COPY else f32

    def finish_row(row: Int, values: Sequence[jit.Value]) -> None:
        for j, total in enumerate(values):
            operands = [view.at(row, j * lanes).load(lanes, count(j)) for view in views.operands]
            result = blocks.compute(epilogue, [total, *operands], computed, lanes)
            views.c.at(row, j * lanes).store(narrow(result, views.c.dtype), count(j))

    if len(totals) == 1 or (jit.cost(epilogue) <= _INLINE_EPILOGUE and views.c.is_contiguous):
        for i, values in enumerate(totals):
            finish_row(i, values)
        return
    row_bytes = 4 * lanes * len(totals[0])
    spilled = View(jit.stack(len(totals) * row_bytes), dot.total, (row_bytes, 4))
    keep(spilled, totals)
    for row in loop(len(totals)):
        finish_row(row, [spilled.at(row, j * lanes).load(lanes) for j in range(len(totals[0]))])


def within_panel(panel: View) -> View:
    """Within one panel, columns are neighbours."""
    return panel._replace(strides=(panel.strides[-2], panel.dtype.itemsize))


def keep(view: View, totals: Totals) -> None:
    for i, values in enumerate(totals):
        for j, total in enumerate(values):
            view.at(i, j * total.lanes).store(total)
