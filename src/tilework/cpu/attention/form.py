"""What the two forms of attention's arithmetic have in common."""

from collections.abc import Callable
from typing import Literal

from tilework import jit
from tilework.cpu import blocks
from tilework.cpu.attention.masks import Bias
from tilework.cpu.attention.problem import Shape
from tilework.cpu.attention.rows import Places, Rows
from tilework.cpu.attention.workspace import Sums, Workspace
from tilework.cpu.contraction import Loader
from tilework.jit import Int, Value, View


class Form:
    """Traces one task. `size` is the register tile's extent along the rows, in the form's own unit."""

    def __init__(self, shape: Shape, size: int, rows: Rows, space: Workspace, sums: Sums) -> None:
        self.shape, self.size, self.rows, self.space, self.sums = shape, size, rows, space, sums
        self.problem, self.dot, self.lanes = rows.problem, shape.dot, shape.target.lanes
        self.places = Places(rows, self.padded_rows)

    @property
    def padded_rows(self) -> int:
        raise NotImplementedError

    def reads_in_place(self, keys: View) -> bool:
        """Whether keys of this type and layout can do without a copy."""
        raise NotImplementedError

    def begin(self) -> None:
        """Brings the queries into the workspace."""
        raise NotImplementedError

    def largest_query(self) -> Value:
        """The largest magnitude among them."""
        raise NotImplementedError

    def add_block(self, keys: View, values: View, count: Int, bias: Bias) -> None:
        raise NotImplementedError

    def end(self, is_result: Value) -> None:
        """Writes the result, or else completes `sums` to be joined with those of other keys."""
        raise NotImplementedError


def clamped_rows(load: Callable[[View], Loader], matrix: View, first: Int, height: int, count: Int) -> Loader:
    """A tile's rows. Past `count` they repeat the last, so that a short tile needs no code of its own."""
    rows = [load(matrix.at(jit.minimum(first + row, count - 1), 0)) for row in range(height)]
    return lambda k, row, left: rows[row](k, 0, left)


def fill_row(output: View, columns: int, source: Callable[[Int, Int | None], Value]) -> None:
    def copy(column: Int, width: Int | None) -> None:
        output.at(column).store(jit.convert(source(column, width), output.dtype), width)

    blocks.spans(columns, jit.target().lanes, copy)


def write_row(out: View, columns: int, weight: Value, total: Callable[[Int], Value]) -> None:
    """Divides a row's sums into the output. A row that saw no key is zero."""
    is_empty, inverse = weight == 0, 1.0 / weight
    fill_row(out, columns, lambda column, _: jit.select(is_empty, 0.0, total(column) * inverse))


def prefetch_rows(matrix: View, first: Int, rows: int, columns: int, level: Literal[1, 2]) -> None:
    for row in range(rows if matrix.is_contiguous else 0):
        for offset in range(0, columns * matrix.dtype.bits // 8, jit.CACHE_LINE):
            (matrix.at(first + row, 0).base + offset).prefetch(level)
