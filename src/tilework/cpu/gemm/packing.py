"""The kernels that move a block between an operand and the form in which tiles read or leave it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import blocks, contraction
from tilework.expr import Expr
from tilework.jit import Dot, Int, Pointer, View, loop, when
from tilework.layout import RUNTIME, s32


class Copy(NamedTuple):
    """The arguments of a packing kernel."""

    rows: Int
    columns: Int
    output: View
    inputs: tuple[View, ...]

    @staticmethod
    def template(output: View, *inputs: View) -> Copy:
        return Copy(RUNTIME, RUNTIME, output, inputs).matrices()

    def matrices(self) -> Copy:
        return self._replace(output=self.output.last(2), inputs=tuple(view.last(2) for view in self.inputs))

    def run(self, kernel: Pointer, template: Copy) -> None:
        jit.call(kernel, jit.stash(template, self.matrices()))


@dataclass(frozen=True)
class MapBlock:
    """An elementwise formula between any layouts: to pack rows, or to finish transposed totals."""

    formula: Expr
    template: Copy

    @property
    def name(self) -> str:
        return f"gemm_move_{self.template.inputs[0].dtype}_{self.template.output.dtype}"

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            rows, columns, output, inputs = jit.fetch(self.template, arguments)
            blocks.map_matrix(self.formula, output, inputs, rows, columns)


@dataclass(frozen=True)
class PackPanel:
    """Makes a panel of B. It may write up to `rows_written` rows, past the source's last."""

    dot: Dot
    template: Copy

    @property
    def name(self) -> str:
        return f"pack_panel_{self.template.inputs[0].dtype}"

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            depth, columns, panel, (source,) = jit.fetch(self.template, arguments)
            pack_panel(self.dot, depth, columns, source, panel)


@dataclass(frozen=True)
class PackTransposedRows:
    """Makes rows of a transposed A. Neighbours along K first fill a lane, so that fewer are transposed."""

    dot: Dot
    template: Copy

    @property
    def name(self) -> str:
        return f"pack_transposed_{self.template.inputs[0].dtype}"

    def define(self, symbol: str) -> None:
        dot, lanes = self.dot._replace(b=self.dot.a), jit.target().lanes

        @jit.function(symbol, Pointer)
        def entry(arguments: Pointer) -> None:
            rows, depth, packed, (source,) = jit.fetch(self.template, arguments)
            whole = depth // (lanes * dot.depth) * (lanes * dot.depth)
            for k in loop(0, whole, lanes * dot.depth):
                for row, height in jit.blocks(0, rows, lanes):
                    load = contraction.plain_columns(dot, source.at(row, k).transposed, lambda _: height)  # noqa: B023
                    steps = [load(step * dot.depth, 0, None).bitcast(s32) for step in range(lanes)]
                    block = [vector.bitcast(dot.a) for vector in jit.transpose(steps)]
                    blocks.store_block(packed.at(row, k), block, height, None)
            blocks.map_matrix(blocks.COPY, packed.at(whole), [source.at(whole)], rows, depth - whole)


def rows_written(target: jit.Target, dot: Dot, rows: Int) -> Int:
    return jit.round_up(rows, target.lanes * dot.depth)


def pack_panel(dot: Dot, depth: Int, columns: Int, source: View, panel: View) -> None:
    (_transpose if blocks.is_transposed(source) else _interleave)(dot, depth, columns, source, panel)


def _interleave(dot: Dot, depth: Int, columns: Int, source: View, panel: View) -> None:
    lanes = jit.target().lanes
    widest = jit.known(panel.strides[0]) // panel.dtype.itemsize

    def whole_rows(k: Int, count: Int | None) -> None:
        load = contraction.plain_columns(dot, source, vectors=widest // lanes)
        for vector in range(widest // lanes):
            panel.at(k, vector * lanes * dot.depth).store(load(k, vector, count))

    def short_rows(k: Int, count: Int | None) -> None:
        for column in loop(0, columns, lanes):
            load = contraction.plain_columns(dot, source.at(column), lambda vector: columns - column)  # noqa: B023
            panel.at(k, column * dot.depth).store(load(k, 0, count))

    with when(jit.as_value(columns) == widest):
        blocks.spans(depth, dot.depth, whole_rows)
    with jit.otherwise():
        blocks.spans(depth, dot.depth, short_rows)


def _transpose(dot: Dot, depth: Int, columns: Int, source: View, panel: View) -> None:
    """A column's neighbours along K already fill a lane, so whole lanes are transposed."""
    lanes = jit.target().lanes
    for column, width in jit.blocks(0, columns, lanes):
        starts = [source.at(column + jit.minimum(width - 1, j)).transposed for j in range(lanes)]
        for k, count in jit.blocks(0, depth, lanes * dot.depth):
            runs = [jit.convert(start.at(k).load(lanes * dot.depth, count), dot.b) for start in starts]
            for step, row in enumerate(jit.transpose([run.bitcast(s32) for run in runs])):
                panel.at(k + step * dot.depth, column * dot.depth).store(row.bitcast(dot.b))
