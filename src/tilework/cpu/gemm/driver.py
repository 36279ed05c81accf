"""The loops around the tiles, as a step: one program for each class of product."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.gemm import blocking, routes
from tilework.cpu.gemm.blocking import Blocking, Scratch
from tilework.cpu.gemm.packing import Copy, PackPanel, PackRows
from tilework.cpu.gemm.product import Panels, Product
from tilework.cpu.gemm.routes import Method, Route
from tilework.cpu.gemm.tiles import InnerTiles, OuterTiles, Strip
from tilework.cpu.tensors import matrices, product
from tilework.expr import Expr
from tilework.jit import ADDRESS, Dot, Int, Pointer, Value, View, loop, when
from tilework.layout import RUNTIME, DataType, s64
from tilework.runtime.kernels import Kernel
from tilework.runtime.steps import Frame

# A program's variants, for each route: first these, then the tiles by height, width, masked and ragged.
_DRIVER, _PACK_A, _PACK_B, _TILES = range(4)
_TILE_KINDS = (12, 8, 2, 2)
_PER_ROUTE = _TILES + int(np.prod(_TILE_KINDS))


@dataclass(frozen=True)
class Gemm:
    """The entry point. It only picks a route, whose code is compiled when it is first taken."""

    target: jit.Target
    dot: Dot
    epilogue: Expr
    template: Product
    panels: Panels | None
    variants = len(Route) * _PER_ROUTE

    @property
    def name(self) -> str:
        return f"matmul_{self.template.b.dtype}"

    def route(self, p: Product) -> Int:
        return routes.choose(self.target, self.dot, self.template, self.panels, p)

    def method(self, route: int) -> Method:
        return Method(Route(route), self.target, self.dot, self.template, self.panels)

    def variant(self, index: int) -> Kernel:
        route, index = divmod(index, _PER_ROUTE)
        driver = _Driver(self.method(route))
        if index < _TILES:
            return (driver, driver.pack_a, driver.pack_b)[index]
        height, width, masked, ragged = map(int, np.unravel_index(index - _TILES, _TILE_KINDS))
        kind = self.dot, self.epilogue, driver.strip, height + 1, width + 1, bool(masked), bool(ragged)
        if route == Route.DOTS:
            return InnerTiles(*kind)
        return OuterTiles(
            *kind, panel_depth=(self.panels or self.dot).depth if route == Route.PANELS else None
        )

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, frame: Pointer) -> Value:
            route = self.route(jit.fetch(self.template, parameters))
            return jit.call(Frame(frame).kernel(route * _PER_ROUTE + _DRIVER), parameters, frame)


class _Panel(NamedTuple):
    """The kernels for panels of one width: whole tiles, then one for the rows left at the end of M."""

    height: Int
    tiles: Pointer
    last_rows: Int
    last_tile: Pointer


class _Job(NamedTuple):
    """What the tasks of one call share."""

    product: Product
    blocking: Blocking
    scratch: Pointer
    scratch_sizes: Scratch
    pack_a: Pointer
    pack_b: Pointer
    whole_panel: _Panel
    last_panel: _Panel


def _rows(dtype: DataType, base: Pointer = ADDRESS, row_bytes: Int = RUNTIME) -> View:
    return View(base, dtype, (row_bytes, dtype.itemsize))


@dataclass(frozen=True)
class _Driver:
    method: Method

    @property
    def name(self) -> str:
        return f"matmul_{self.method.route.name.lower()}_{self.method.template.b.dtype}"

    @property
    def strip(self) -> Strip:
        method, template, dot = self.method, self.method.template, self.method.dot
        a = _rows(dot.a) if method.packs_a else template.a.last(2)
        b = template.b.last(2)
        if method.route is Route.PANELS:
            dtype = dot.b if method.packs_b else b.dtype
            b = _rows(dtype, row_bytes=method.nr * dtype.itemsize)
        elif method.packs_b:
            b = _rows(dot.b).transposed
        partial = _rows(dot.total, row_bytes=method.nr * dot.total.itemsize)
        operands = tuple(view.last(2) for view in template.operands)
        return Strip(*[RUNTIME] * 5, ADDRESS, RUNTIME, partial, a, b, template.c.last(2), operands)

    @property
    def pack_a(self) -> PackRows:
        return PackRows(Copy(RUNTIME, RUNTIME, self.method.template.a.last(2), self.strip.a))

    @property
    def pack_b(self) -> PackRows | PackPanel:
        source, packed = self.method.template.b.last(2), self.strip.b
        if self.method.route is Route.DOTS:
            return PackRows(Copy(RUNTIME, RUNTIME, source.transposed, packed.transposed))
        return PackPanel(self.method.dot, Copy(RUNTIME, RUNTIME, source, packed))

    def define(self, symbol: str) -> None:
        method, first = self.method, self.method.route * _PER_ROUTE
        panel = _Panel(RUNTIME, ADDRESS, RUNTIME, ADDRESS)
        sizes = Blocking(*[RUNTIME] * len(Blocking._fields)), ADDRESS, Scratch(RUNTIME, RUNTIME, RUNTIME)
        template = _Job(method.template, *sizes, ADDRESS, ADDRESS, panel, panel)

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            p, frame = jit.fetch(method.template, parameters), Frame(place)
            cut = blocking.block(method, p, frame.threads)
            scratch = blocking.scratch(method, p, cut)
            job = _Job(
                *(p, cut, frame.book(cut.threads * sum(scratch)), scratch),
                frame.kernel(first + _PACK_A) if method.packs_a else jit.NULL,
                frame.kernel(first + _PACK_B) if method.packs_b else jit.NULL,
                self._panel(frame, p, method.nr, needed=p.n >= method.nr),
                self._panel(frame, p, p.n % method.nr, needed=p.n % method.nr != 0),
            )

            @frame.parallel(cut.batch_parts * cut.row_parts * cut.column_parts, cut.threads, template, job)
            def multiply(job: _Job, task: Value, thread: Value) -> None:
                self._run_task(job, task, thread)

    def _panel(self, frame: Frame, p: Product, columns: Int, needed: jit.Truth) -> _Panel:
        method = self.method
        width = jit.maximum(jit.ceil_div(columns, method.unit), 1)
        height = method.height(width)
        masked, ragged = (
            jit.select(size != 0, 1, 0) for size in (columns % method.unit, p.k % method.stride)
        )

        def tiles(rows: Int, needed: jit.Truth) -> Pointer:
            index: Int = 0
            for digit, base in zip(
                (jit.maximum(rows - 1, 0), width - 1, masked, ragged), _TILE_KINDS, strict=True
            ):
                index = index * base + digit
            return frame.kernel(method.route * _PER_ROUTE + _TILES + index, needed)

        last_rows = p.m % height
        return _Panel(
            height,
            tiles(height, needed & (p.m >= height)),
            last_rows,
            tiles(last_rows, needed & (last_rows != 0)),
        )

    def _run_task(self, job: _Job, task: Value, thread: Value) -> None:
        method, p, cut = self.method, job.product, job.blocking
        parts = cut.row_parts * cut.column_parts
        inner = jit.select(cut.rows_first != 0, cut.row_parts, cut.column_parts)
        slow, fast = task % parts // inner, task % parts % inner
        row_part, column_part = (
            jit.select(cut.rows_first != 0, fast, slow),
            jit.select(cut.rows_first != 0, slow, fast),
        )
        top, bottom = sharing.share(p.m, cut.row_unit, row_part, cut.row_parts)
        left, right = sharing.share(p.n, method.nr, column_part, cut.column_parts)
        rows = bottom - top

        packed_a = job.scratch + thread * sum(job.scratch_sizes)
        packed_b = packed_a + job.scratch_sizes.packed_a
        partial = packed_b + job.scratch_sizes.packed_b

        for a, b, c, *operands in matrices(
            p.batch, p.views, *sharing.share(product(p.batch), 1, task // parts, cut.batch_parts)
        ):
            for k in loop(0, jit.maximum(p.k, 1), cut.kc):
                depth = jit.minimum(p.k - k, cut.kc)
                a_block = a.at(top, k)
                if method.packs_a:
                    packed = _rows(method.dot.a, packed_a, blocking.packed_row_bytes(method.dot.a, cut.kc))
                    jit.call(job.pack_a, jit.stash(self.pack_a.template, Copy(rows, depth, a_block, packed)))
                    a_block = packed
                for column, columns in jit.blocks(left, right, method.nr):
                    panel = self._fetch_panel(job, b.at(k, column), depth, columns, packed_b)
                    is_last = k + depth >= p.k
                    following = b.at(k, column + method.nr).base.if_else(
                        column + method.nr < right,
                        b.at(0, right).base.if_else(is_last, b.at(k + depth, left).base),
                    )
                    strip = Strip(
                        *(rows, columns, depth, k, is_last.cast(s64), *self._ahead(following, rows)),
                        self.strip.partial._replace(
                            base=partial + (column - left) * rows * method.dot.total.itemsize
                        ),
                        *(
                            a_block,
                            panel,
                            c.at(top, column),
                            tuple(view.at(top, column) for view in operands),
                        ),
                    )
                    self._run_strip(job, strip, bottom == p.m)

    def _ahead(self, following: Pointer, rows: Int) -> tuple[Pointer, Int]:
        """The tiles of one panel prefetch the next between them."""
        method = self.method
        if not method.panels and not (method.template.b.transposed.is_contiguous):
            return following, 0
        per_step = method.nr * method.stride * method.template.b.dtype.itemsize
        return following, jit.minimum(
            jit.ceil_div(per_step * method.mr, rows), jit.CACHE_LINE
        ) * blocking.TUNE("PF", 1)

    def _fetch_panel(self, job: _Job, b: View, depth: Int, columns: Int, scratch: Pointer) -> View:
        if not self.method.packs_b:
            return self.strip.b._replace(base=b.base) if self.method.panels else b
        if self.method.route is Route.DOTS:
            packed = _rows(self.method.dot.b, scratch, blocking.packed_row_bytes(self.method.dot.b, depth))
            jit.call(job.pack_b, jit.stash(self.pack_b.template, Copy(columns, depth, b.transposed, packed)))
            return packed.transposed
        packed = self.strip.b._replace(base=scratch)
        jit.call(job.pack_b, jit.stash(self.pack_b.template, Copy(depth, columns, b, packed)))
        return packed

    def _run_strip(self, job: _Job, strip: Strip, reaches_end: jit.Truth) -> None:
        is_whole = strip.columns == self.method.nr
        whole, last = job.whole_panel, job.last_panel
        last_rows = jit.select(reaches_end, jit.select(is_whole, whole.last_rows, last.last_rows), 0)
        rows = strip.rows - last_rows
        with when(rows > 0):
            jit.call(
                whole.tiles.if_else(is_whole, last.tiles), jit.stash(self.strip, strip._replace(rows=rows))
            )
        with when(last_rows > 0):
            rest = strip.from_row(rows)._replace(rows=last_rows)
            jit.call(whole.last_tile.if_else(is_whole, last.last_tile), jit.stash(self.strip, rest))
