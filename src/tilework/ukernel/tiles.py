"""The code of a batch-reduce product: the shared tile, with every size compiled in."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import contraction
from tilework.cpu.blocks import COPY
from tilework.cpu.contraction import Loader, Term
from tilework.cpu.gemm.product import Matrices
from tilework.cpu.gemm.routes import panel_vectors
from tilework.cpu.gemm.tiles import finish
from tilework.expr import Expr
from tilework.jit import ADDRESS, Dot, Int, Pointer, Value, View, loop
from tilework.layout import RUNTIME, s8, s16, s32, s64, u8
from tilework.runtime.steps import Frame
from tilework.ukernel.buffers import Block, Room

_UNROLL = 2
_STRETCH = 128  # values of k: a tile's rows of them take a small part of L1
_FLIPPED_ZERO = -0x7F7F_7F80  # four bytes of 0x80


class Output(NamedTuple):
    """How totals become D. The views are templates that lack only their address."""

    formula: Expr
    d: View
    operands: tuple[View, ...]
    sources: tuple[int | None, ...]  # for each operand its place among the parameters, or None for D


def _even_parts(size: int, most: int) -> Iterator[tuple[int, int, int]]:
    """Cuts `size` into the fewest nearly equal parts: (start, stop, step) for the long and the short."""
    parts = -(-size // most)
    short, long_parts = divmod(size, parts)
    if long_parts:
        yield 0, long_parts * (short + 1), short + 1
    yield long_parts * (short + 1), size, short


@dataclass(frozen=True)
class Product:
    """The code behind `Brgemm.c_function`, or with an `output` that behind `c_function_postops`."""

    batch_size: int
    a: Block
    b: Block  # in rows of `depth` interleaved values of k
    c: Block
    depth: int
    add_c: bool
    output: Output | None

    @property
    def name(self) -> str:
        return f"brgemm_{self.b.dtype}_{self.c.rows}x{self.c.columns}x{self.a.columns}"

    @property
    def pointers(self) -> int:
        return 5 if self.output is None else 7

    @property
    def _dot(self) -> Dot:
        if self.a.dtype.is_float:
            return jit.choose_dot(jit.target(), self.a.dtype, self.b.dtype)
        dot = jit.choose_dot(jit.target(), u8, s8)
        return dot if self.a.dtype is u8 else dot.swapped

    @property
    def _flips_b(self) -> bool:
        """The integer dot step takes one unsigned operand and one signed. B's top bit can change."""
        return self.a.dtype is self.b.dtype and not self.a.dtype.is_float

    def define(self, symbol: str) -> None:
        @jit.function(symbol, *[Pointer] * self.pointers)
        def entry(a: Pointer, b: Pointer, offsets: Pointer, c: Pointer, *rest: Pointer) -> None:
            views = Matrices(_view(a, self.a), _view(b, self.b), _view(c, self.c), ())
            results = views if self.output is None else _results(self.output, views, rest[0], rest[2])
            lanes, widest = jit.target().lanes, panel_vectors(jit.target())
            whole, odd = divmod(self.c.columns, lanes * widest)
            for column in loop(0, whole * lanes * widest, lanes * widest) if whole else ():
                self._panel(views, results, offsets, column, lanes * widest)
            if odd:
                self._panel(views, results, offsets, self.c.columns - odd, odd)

    def _panel(self, views: Matrices, results: Matrices, offsets: Pointer, column: Int, columns: int) -> None:
        dot, lanes = self._dot, jit.target().lanes
        width, b = -(-columns // lanes), views.b.at(column * self.depth)

        def count(vector: int) -> int:
            return columns - vector * lanes

        for first, stop, height in _even_parts(self.c.rows, contraction.tile_height(jit.target(), width)):
            for row in loop(first, stop, height):
                start, a, c = (
                    contraction.zeros(dot, height, width),
                    views.a.at(row, 0),
                    views.c.at(row, column),
                )
                if self.add_c:
                    start = [
                        [c.at(i, j * lanes).load(lanes, count(j)) for j in range(width)]
                        for i in range(height)
                    ]
                if self._flips_b:
                    excesses = self._excesses(a, offsets, height)
                    start = [
                        [total - excess for total in totals]
                        for totals, excess in zip(start, excesses, strict=True)
                    ]
                sums = contraction.contract(dot, start, self._terms(a, b, offsets, height, columns))
                formula = COPY if self.output is None else self.output.formula
                finish(dot, formula, results.at(row, column), sums, count)

    def _excesses(self, a: View, offsets: Pointer, height: int) -> list[Value]:
        """What the flip adds to the sums of each row: its product with a flipped column of zeros."""
        dot, lanes, k = self._dot, jit.target().lanes, self.a.columns
        flipped, stride = jit.constant(_FLIPPED_ZERO, s32, lanes).bitcast(dot.b), lanes * dot.depth
        terms = (
            Term(
                contraction.runs_along_k(dot, _moved(a, offsets.word(pair)), dot.a),
                lambda *_: flipped,
                0,
                k,
                stride,
                k % stride != 0,
            )
            for pair in loop(0, 2 * self.batch_size, 2)
        )
        parts = contraction.contract(dot, contraction.zeros(dot, height, 1), terms)
        return [jit.splat(jit.reduce_lanes(part, operator.add), lanes) for (part,) in parts]

    def _terms(self, a: View, b: View, offsets: Pointer, height: int, columns: int) -> Iterator[Term]:
        dot, k = self._dot, self.a.columns
        for pair in loop(0, 2 * self.batch_size, 2):
            rows, matrix = _moved(a, offsets.word(pair)), _moved(b, offsets.word(pair + 1))
            if rows.dtype is not dot.a:
                yield from self._widened_terms(rows, matrix, height, columns)
            else:
                loaders = contraction.broadcast_rows(dot, rows), self._vectors(matrix, columns)
                yield Term(*loaders, 0, k, dot.depth, k % dot.depth != 0, _UNROLL)

    def _widened_terms(self, a: View, b: View, height: int, columns: int) -> Iterator[Term]:
        """A is converted by vectors, a stretch at a time: each broadcast would convert a single element."""
        dot, lanes, k = self._dot, jit.target().lanes, self.a.columns
        room = View(jit.stack(height * _STRETCH * 4), dot.a, (_STRETCH * 4, 4))
        for first, length in jit.blocks(0, k, _STRETCH):
            for at in loop(0, length, lanes):
                for i in range(height):
                    values = a.at(i, first + at).load(lanes, length - at if k % lanes else None)
                    room.at(i, at).store(jit.convert(values, dot.a))

            def word(at: Int, steps: int) -> Term:
                """Within a word of B, each step's place is known."""
                vectors = self._vectors(b.at((first + at) // self.depth, 0), columns)  # noqa: B023
                return Term(contraction.broadcast_rows(dot, room.at(at)), vectors, 0, steps, 1, unroll=steps)

            for at in loop(0, length & -self.depth, self.depth):
                yield word(at, self.depth)
            if k % self.depth:
                with jit.when(length % self.depth != 0):
                    yield word(length & -self.depth, k % self.depth)

    def _vectors(self, b: View, columns: int) -> Loader:
        dot, lanes, depth = self._dot, jit.target().lanes, self.depth
        if depth == 1:
            return contraction.plain_columns(dot, b, lambda vector: columns - vector * lanes)
        row_bytes = self.b.pitch * b.dtype.itemsize
        words = View(b.base, s32, (row_bytes // depth, s32.itemsize))  # its rows count values of k

        def load(k: Int, vector: int, left: Int | None) -> Value:
            if dot.depth == depth:
                word = words.at(k, vector * lanes).load(lanes, columns - vector * lanes)
                return word ^ _FLIPPED_ZERO if self._flips_b else word
            word = words.at(k & -depth, vector * lanes).load(lanes, columns - vector * lanes)
            element = word.logical_shift(jit.as_value(k & depth - 1).cast(s32) * b.dtype.bits)
            return jit.convert(element.cast(s16 if depth == 2 else u8).bitcast(b.dtype), dot.b)

        return load


def _view(base: Pointer, block: Block) -> View:
    return View(base, block.dtype, (block.pitch * block.dtype.itemsize, block.dtype.itemsize))


def _moved(matrix: View, offset: Pointer) -> View:
    return matrix._replace(base=matrix.base + offset.load())


def _results(output: Output, views: Matrices, d: Pointer, params: Pointer) -> Matrices:
    bases = (d if source is None else params.word(source).load_pointer() for source in output.sources)
    operands = tuple(view._replace(base=base) for view, base in zip(output.operands, bases, strict=True))
    return views._replace(c=output.d._replace(base=d), operands=operands)


class Execution(NamedTuple):
    """The parameters of a checked call."""

    a: Pointer
    b: Pointer
    offsets: View
    c: Pointer
    d: Pointer | None
    params: tuple[Pointer, ...]
    rooms: tuple[Room, Room]  # in A and B


@dataclass(frozen=True)
class CheckedProduct:
    """A step that copies the offsets as it checks them, so that another thread cannot change one after."""

    product: Product
    params: int
    variants = 1

    @property
    def name(self) -> str:
        return f"checked_{self.product.name}"

    @property
    def template(self) -> Execution:
        offsets, room = View(ADDRESS, s64, (RUNTIME, RUNTIME)), Room(RUNTIME, RUNTIME)
        d = None if self.product.output is None else ADDRESS
        return Execution(ADDRESS, ADDRESS, offsets, ADDRESS, d, (ADDRESS,) * self.params, (room, room))

    def variant(self, index: int) -> Product:
        return self.product

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            call, frame, product = jit.fetch(self.template, parameters), Frame(place), self.product
            kernel, offsets = frame.kernel(0), frame.book(2 * product.batch_size * jit.WORD)
            for pair in loop(product.batch_size):
                for side, (block, room) in enumerate(zip((product.a, product.b), call.rooms, strict=True)):
                    offset, itemsize = call.offsets.at(pair, side).load(), block.dtype.itemsize
                    is_outside = (
                        (offset < 0)
                        | (offset > room.last)
                        | (offset % (block.pitch * itemsize) > room.indent)
                    )
                    frame.reject(is_outside | (offset % itemsize != 0), offset)
                    offsets.word(2 * pair + side).store(offset)
            if call.d is None:
                jit.call(kernel, call.a, call.b, offsets, call.c, jit.NULL)
            else:
                params = jit.stash(self.template.params, call.params)
                jit.call(kernel, call.a, call.b, offsets, call.c, call.d, jit.NULL, params)
