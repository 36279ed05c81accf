"""What the two forms of attention's arithmetic have in common."""

from collections.abc import Callable, Iterator
from functools import partial

from tilework import jit
from tilework.cpu import blocks
from tilework.cpu.attention.coded import Matrix, Nibbles, decoded_as, stored
from tilework.cpu.attention.masks import Bias
from tilework.cpu.attention.problem import Problem, Shape, as_float, times
from tilework.cpu.attention.rows import Places, Rows
from tilework.cpu.attention.workspace import Sums, Workspace
from tilework.cpu.contraction import Loader, stacked
from tilework.jit import Dot, Int, Pointer, Value, View


class Form:
    """Traces one task. `size` is the register tile's extent along the rows, in the form's own unit."""

    def __init__(self, shape: Shape, size: int, rows: Rows, space: Pointer, sums: Sums) -> None:
        self.shape, self.size, self.rows, self.sums = shape, size, rows, sums
        self.problem, self.lanes = rows.problem, shape.target.lanes
        self.space = Workspace(shape, space, self.padded_rows)
        self.queries, self.outs = (
            Places(rows, self.padded_rows, each) for each in (self.problem.q, self.problem.out)
        )

    @property
    def padded_rows(self) -> int:
        raise NotImplementedError

    @property
    def dot(self) -> Dot:
        raise NotImplementedError

    def begin(self) -> None:
        """Brings the queries into the workspace."""
        raise NotImplementedError

    def largest_query(self) -> Value:
        """The largest magnitude among them."""
        raise NotImplementedError

    def add_block(self, keys: Matrix, values: Matrix, count: Int, bias: Bias) -> None:
        raise NotImplementedError

    def end(self, is_result: Value) -> None:
        """Writes the result, or else completes `sums` to be joined with those of other keys."""
        raise NotImplementedError

    def copy_keys(self, keys: Matrix, count: Int, room: View) -> View:
        if isinstance(keys, View):
            blocks.map_matrix(blocks.COPY, room, [keys], count, jit.as_value(self.shape.depth))
            return room

        def decode(row: Matrix, column: Int, width: Int | None) -> Value:
            return decoded_as(row, room.dtype).at(column).load(self.lanes, width)

        for key in jit.loop(count):
            fill_row(room.at(key, 0), self.shape.depth, partial(decode, keys.at(key, 0)))
        return room


def clamped_rows(
    load: Callable[[Matrix], Loader], matrix: Matrix, first: Int, height: int, count: Int
) -> Loader:
    """A tile's rows. Past `count` they repeat the last, so that a short tile needs no code of its own."""
    rows = [load(matrix.at(jit.minimum(first + row, count - 1), 0)) for row in range(height)]
    return stacked(rows)


def key_tiles(
    load: Callable[[Matrix], Loader], keys: Matrix, height: int, count: Int
) -> Iterator[tuple[Int, Loader]]:
    """Loops over tiles of keys. The last overlaps the one before, so that no tile has to clamp its rows."""
    rows = [keys.at(jit.minimum(row, count - 1), 0) for row in range(height)]
    last = jit.maximum(count - height, 0)
    for start in jit.loop(0, count, height):
        first = jit.minimum(start, last)
        yield first, stacked([load(row.at(first, 0)) for row in rows])


def vectors_of(size: int, lanes: int, visit: Callable[[Int, Int | None], None]) -> None:
    """`blocks.spans` with one copy of a long body: if the last vector is short, all are masked."""
    for first in jit.loop(0, size, lanes):
        visit(first, size - first if size % lanes else None)


def fill_row(output: Matrix, columns: int, source: Callable[[Int, Int | None], Value]) -> None:
    def copy(column: Int, width: Int | None) -> None:
        output.at(column).store(jit.convert(source(column, width), output.dtype), width)

    lanes = jit.target().lanes
    blocks.spans(columns, lanes, copy, unroll=next(n for n in (4, 2, 1) if columns // lanes % n == 0))


def write_row(p: Problem, out: Matrix, weight: Value, total: Callable[[Int], Value]) -> None:
    """Divides a row's sums into the output."""
    is_empty, empty, inverse = weight == 0, as_float(p.empty), times(1.0 / weight, p.result_factors)
    fill_row(out, p.value_depth, lambda column, _: jit.select(is_empty, empty, total(column) * inverse))


def prefetch_row(row: Matrix, columns: int, part: Int = 0, parts: int = 1) -> None:
    """Asks for one of `parts` equal shares of its lines."""
    elements = stored(row)
    start = elements.bytes if isinstance(elements, Nibbles) else elements
    lines = -(-columns * elements.dtype.bits // (8 * jit.CACHE_LINE * parts)) if start.is_contiguous else 0
    for line in range(lines):
        (start.base + part * lines * jit.CACHE_LINE + line * jit.CACHE_LINE).prefetch()


def prefetch_rows(matrix: Matrix, first: Int, rows: int, columns: int, part: Int = 0, parts: int = 1) -> None:
    row = matrix.at(first, 0)
    for _ in range(rows):
        prefetch_row(row, columns, part, parts)
        row = row.at(1, 0)
