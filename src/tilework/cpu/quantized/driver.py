"""A class of quantised product as a step: the loops around its kernels, and their numbering."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.gemm.packing import Copy, PackPanel
from tilework.cpu.prefetch import STREAM_AHEAD
from tilework.cpu.quantized import blocking, codes
from tilework.cpu.quantized.blocking import Blocking, Scratch
from tilework.cpu.quantized.form import Factor, Form, Matrices, Problem
from tilework.cpu.quantized.panels import Block, Expand, SumColumns
from tilework.cpu.quantized.rows import PackRows, Rows
from tilework.cpu.quantized.tiles import GROUPS_AHEAD, Tiles
from tilework.cpu.tensors import product, runs
from tilework.expr import Expr
from tilework.jit import ADDRESS, Int, Pointer, Truth, Value, View, ceil_div, loop, select, when
from tilework.layout import RUNTIME
from tilework.runtime.kernels import Kernel
from tilework.runtime.steps import Frame

# A kernel's number is its role, its width in registers and whether it is masked. Tiles have a role for
# each height, and again for reading an expanded panel, and for streaming.
_PACK_ROWS, _PACK_PANEL, _SUM_COLUMNS, _EXPAND, _TILES = range(5)
_HEIGHTS = 12
_KINDS = (_TILES + 3 * _HEIGHTS, codes.MOST_VECTORS, 2)


class _PanelKernels(NamedTuple):
    """For panels of one width."""

    sum_columns: Pointer
    expand: Pointer
    tiles: Pointer
    last_tile: Pointer  # for the rows left at the end of M


class _Job(NamedTuple):
    """What the tasks of one call share."""

    problem: Problem
    cut: Blocking
    scratch: Pointer
    sizes: Scratch
    pack_rows: Pointer
    pack_panel: Pointer
    whole_panels: _PanelKernels
    last_panel: _PanelKernels


@dataclass(frozen=True)
class QuantizedGemm:
    form: Form
    epilogue: Expr
    variants = math.prod(_KINDS)

    @property
    def name(self) -> str:
        return f"matmul_{self.form.row_type}_{self.form.codes}"

    @property
    def template(self) -> Problem:
        return self.form.template

    @property
    def _pack_panel(self) -> PackPanel:
        form = self.form
        dot = form.dot._replace(name=f"words_of_{form.codes}", b=form.codes, depth=codes.per_word(form.codes))
        panel = View(ADDRESS, form.codes, (form.nr, 1))
        return PackPanel(dot, Copy.template(panel, self.template.views.b.values))

    def variant(self, index: int) -> Kernel:
        role, width, masked = map(int, np.unravel_index(index, _KINDS))
        shape = self.form, width + 1, bool(masked)
        if role < _TILES:
            return (PackRows(self.form), self._pack_panel, SumColumns(*shape), Expand(*shape))[role]
        source, height = divmod(role - _TILES, _HEIGHTS)
        return Tiles(*shape, self.epilogue, height + 1, is_expanded=source == 1, streams=source == 2)

    def define(self, symbol: str) -> None:
        form, kernels = self.form, _PanelKernels._make([ADDRESS] * len(_PanelKernels._fields))
        numbers = (kind._make([RUNTIME] * len(kind._fields)) for kind in (Blocking, Scratch))
        template = _Job._make(
            [self.template, next(numbers), ADDRESS, next(numbers), ADDRESS, ADDRESS, kernels, kernels]
        )

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            p, frame = jit.fetch(self.template, parameters), Frame(place)
            cut = blocking.block(form, p, frame.threads)
            sizes = blocking.scratch(form, p, cut)
            spacing, per_role = sharing.apart(sum(sizes), cut.threads), math.prod(_KINDS[1:])
            job = _Job(
                problem=p,
                cut=cut,
                scratch=frame.book(cut.threads * spacing),
                sizes=sizes,
                pack_rows=frame.kernel(_PACK_ROWS * per_role),
                pack_panel=jit.NULL if form.is_packed else frame.kernel(_PACK_PANEL * per_role),
                whole_panels=self._kernels(frame, p, form.nr, needed=p.n >= form.nr),
                last_panel=self._kernels(frame, p, p.n % form.nr, needed=p.n % form.nr != 0),
            )
            for thread in loop(cut.threads):
                (job.scratch + thread * spacing).store(-1)

            @frame.parallel(cut.batch_parts * cut.row_parts * cut.column_parts, cut.threads, template, job)
            def multiply(job: _Job, task: Value, thread: Value) -> None:
                self._run_task(job, task, thread)

    def _kernels(self, frame: Frame, p: Problem, columns: Int, needed: Truth) -> _PanelKernels:
        form, lanes = self.form, self.form.target.lanes
        shape = (jit.maximum(ceil_div(columns, lanes), 1) - 1) * 2 + select(columns % lanes != 0, 1, 0)
        expands, last_rows = blocking.expands(form, p.m), p.m % form.mr
        streams = (frame.streams != 0) & (p.m <= form.mr) & form.is_packed
        tiles = _TILES + select(streams, 2, select(expands, 1, 0)) * _HEIGHTS - 1
        roles = (
            (_SUM_COLUMNS, form.sums_columns),
            (_EXPAND, expands),
            (tiles + form.mr, p.m >= form.mr),
            (tiles + last_rows, last_rows != 0),
        )
        return _PanelKernels._make(
            jit.NULL if used is False else frame.kernel(role * math.prod(_KINDS[1:]) + shape, needed & used)
            for role, used in roles
        )

    def _run_task(self, job: _Job, task: Value, thread: Value) -> None:
        form, p, cut = self.form, job.problem, job.cut
        row_part, column_part = task // cut.column_parts % cut.row_parts, task % cut.column_parts
        top, bottom = sharing.share(p.m, form.mr, row_part, cut.row_parts)
        left, right = sharing.share(p.n, form.nr, column_part, cut.column_parts)
        batch_part = task // (cut.column_parts * cut.row_parts)
        first, stop = sharing.share(product(p.batch), 1, batch_part, cut.batch_parts)
        own = job.scratch + thread * sharing.apart(sum(job.sizes), cut.threads)
        label, packed_rows, panel, expanded, column_terms, totals = (
            own + offset for offset in itertools.accumulate(job.sizes[:-1], initial=0)
        )

        for position, _ in runs(p.batch, first, stop, 1):
            views = p.views.map(lambda view: view.at(*position, top, 0).last(2))  # noqa: B023
            views = views._replace(b=p.views.b.map(lambda view: view.at(*position, 0, 0).last(2)))  # noqa: B023
            # A thread's tasks mostly share their rows, so it packs them only for the first.
            with when((label.load() != task - column_part) | (stop - first > 1)):
                label.store(task - column_part)
                self._start_streams(views.at(column=left).b)
                arguments = Rows(bottom - top, p.k, views.a, views.b.zero_points, packed_rows)
                jit.call(job.pack_rows, jit.stash(PackRows(form).template, arguments))
            for column, columns in jit.blocks(left, right, form.nr):
                for k in loop(0, jit.maximum(p.k, 1), cut.kc):
                    here: Matrices = views.at(column=column)
                    places = packed_rows, panel, expanded, column_terms, totals
                    stride = select(cut.kc < p.k, 4 * form.nr, 0)
                    sizes = bottom - top, columns, k, jit.minimum(k + cut.kc, p.k), p.k
                    self._run_block(job, Block(*sizes, *places, stride, panel, 0, here))

    def _start_streams(self, b: Factor) -> None:
        """Asks for what tiles would have prefetched by now, so that it arrives while rows are packed."""
        for view in filter(None, b[1:]):
            for entry in range(GROUPS_AHEAD if self.form.group else 1):
                view.at(entry, 0).base.prefetch()
        for offset in loop(0, STREAM_AHEAD, jit.CACHE_LINE) if self.form.is_packed else ():
            (b.values.base + offset).prefetch(level=2)

    def _run_block(self, job: _Job, block: Block) -> None:
        form, template = self.form, Block.template(self.form)
        b, depth = block.views.b.values.at(block.start, 0), block.stop - block.start
        if form.is_packed:
            block = self._aimed(block._replace(panel=b.base))
        else:
            panel = self._pack_panel.template.output.filled(block.panel)
            Copy(depth, block.columns, panel, (b,)).run(job.pack_panel, self._pack_panel.template)

        kernels = _PanelKernels._make(
            whole.if_else(block.columns == form.nr, last)
            for whole, last in zip(job.whole_panels, job.last_panel, strict=True)
        )
        last_rows = block.rows % form.mr
        rows = block.rows - last_rows
        arguments = jit.stash(template, block._replace(rows=rows))
        for kernel, is_needed in (
            (kernels.sum_columns, form.sums_columns),
            (kernels.expand, blocking.expands(form, job.problem.m)),
            (kernels.tiles, rows > 0),
        ):
            if is_needed is not False:
                with when(is_needed):
                    jit.call(kernel, arguments)
        with when(last_rows > 0):
            ahead = block.ahead + rows // form.mr * ceil_div(depth, codes.per_word(form.codes)) * block.pace
            last = block.below(form, rows)._replace(rows=last_rows, ahead=ahead)
            jit.call(kernels.last_tile, jit.stash(template, last))

    def _aimed(self, block: Block) -> Block:
        """A lone tile prefetches just ahead of itself. Several share the fetching of the next block."""
        form, tiles = self.form, ceil_div(block.rows, self.form.mr)
        row_bytes, word = codes.nbytes(form.codes, form.nr), codes.per_word(form.codes)
        distance = select(tiles == 1, STREAM_AHEAD, (block.stop - block.start) * row_bytes)
        return block._replace(ahead=block.panel + distance, pace=ceil_div(word * row_bytes, tiles))
