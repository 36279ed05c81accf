"""The loops around the tiles of direct convolution."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.conv import padding, table
from tilework.cpu.conv.direct.lanes import Outputs
from tilework.cpu.conv.direct.tiles import Block, Tiles
from tilework.cpu.conv.lookahead import ANY_LOOKAHEAD, Lookahead
from tilework.cpu.conv.panels import Panels
from tilework.cpu.conv.problem import Problem
from tilework.cpu.conv.rows import ANY_ROWS, RowBlock, Rows, most_per_block
from tilework.expr import Expr
from tilework.jit import ADDRESS, WORD, Dot, Int, Pointer, Value, View, ceil_div, select, when
from tilework.layout import RUNTIME, s8, s64
from tilework.runtime.steps import Frame

_BLOCK_TILES = 16  # that share a block of weights, which may then take as long to arrive as memory needs
_MOST_PIXELS = 768  # in a block; fewer if their table would fill half of L2
_PIXEL_CYCLES = 6  # to list a pixel and to store a vector of it


class _Cut(NamedTuple):
    threads: Int
    column_parts: Int
    taps: Int  # in a block of K
    channels: Int  # likewise; fewer than all only if it has one tap


class _Kernels(NamedTuple):
    """For panels of one width."""

    tall: Pointer
    low: Pointer
    baseline: Pointer


class _Job(NamedTuple):
    problem: Problem
    rows: Rows
    cut: _Cut
    scratch: Pointer  # the padding, and then each thread's table and partial sums
    whole_panels: _Kernels
    last_panel: _Kernels


@dataclass(frozen=True)
class Driver:
    target: jit.Target
    dot: Dot
    lanes: Outputs
    panels: Panels
    tallest: int
    ragged: bool
    channels: int  # that each output reads of a tap, if that makes the short step quicker; or else RUNTIME
    skips_padding: bool
    prefetches: bool
    epilogue: Expr
    template: Problem

    @property
    def name(self) -> str:
        return f"conv_direct_{self.template.src.dtype}"

    @property
    def variants(self) -> int:
        return 2 * self.tallest

    def variant(self, index: int) -> Tiles:
        is_last, height = divmod(index, self.tallest)
        width = self.panels.last if is_last else self.panels.whole
        return Tiles(
            self._block, self.dot, self.lanes, self.epilogue, height + 1, width, self.ragged, self.prefetches
        )

    @property
    def _stride(self) -> int:
        return self.lanes.stride(self.target, self.dot)

    @property
    def _step_bytes(self) -> int:
        """Of weights."""
        return self._stride * self.panels.columns * self.dot.b.itemsize

    @property
    def _has_baseline(self) -> bool:
        """Whether the padding is not zero to the dot step."""
        return self.template.src_zero_points is not None or self.template.src.dtype is s8

    @property
    def _block(self) -> Block:
        p, itemsize = self.template, self.dot.b.itemsize
        registers = self.panels.whole.vectors + (p.weights_zero_points is not None)
        partial = View(ADDRESS, self.dot.total, (registers * self.target.lanes * 4, 4))
        return Block(
            RUNTIME,
            RUNTIME,
            (RUNTIME, RUNTIME),
            (RUNTIME, RUNTIME) if self.channels == RUNTIME else (0, self.channels),
            RUNTIME,
            RUNTIME,
            View(ADDRESS, s64, (RUNTIME, WORD)),
            RUNTIME if self.skips_padding and not self._has_baseline else None,
            p.src.last(1),
            View(ADDRESS, self.dot.b, (RUNTIME, self.panels.columns * itemsize, itemsize)),
            ANY_LOOKAHEAD,
            partial,
            tuple(view.last(2) for view in p.results),
            partial if self._has_baseline else None,
            p.weights_zero_points,
        )

    # Blocking, which runs in the kernel and on plain ints

    def _run(self, p: Problem) -> Int:
        """The input channels that each output reads of a tap."""
        return p.inputs // self.lanes.groups_per_vector

    def _tap_bytes(self, p: Problem) -> Int:
        return ceil_div(self._run(p), self._stride) * self._step_bytes

    def _pixel_cycles(self, p: Problem) -> Int:
        vectors = p.groups * ceil_div(p.outputs, self.panels.per_vector)
        steps = p.taps * ceil_div(self._run(p), self._stride)
        return vectors * (steps // 2 + _PIXEL_CYCLES) + p.taps  # and a cycle to list each tap

    def cycles(self, p: Problem) -> Int:
        return p.pixels * self._pixel_cycles(p)

    def cut(self, p: Problem, available: Int) -> tuple[Rows, _Cut]:
        work = self.cycles(p)
        threads, units = sharing.threads_for(work, available), p.groups * self.panels.number(p.outputs)
        wanted = sharing.tasks_for(work, threads)
        enough = ceil_div(p.pixels, wanted)
        most = most_per_block(p.pixels, units, threads)
        most = jit.minimum(most, jit.cache_sizes().l2 // 2 // (WORD * (p.taps + 1)) + self.tallest)
        usual = select(units > 1, _BLOCK_TILES * self.tallest, jit.minimum(enough, _MOST_PIXELS))
        rows = Rows.cut(p.pixels, self.tallest, jit.minimum(usual, most), threads)
        column_parts = jit.clamp(ceil_div(wanted, rows.blocks), 1, units)
        column_parts = select(2 * column_parts > units, units, column_parts)

        block_bytes, tap_bytes = jit.cache_sizes().l2 // 8, jit.maximum(self._tap_bytes(p), 1)
        pieces, taps = ceil_div(tap_bytes, block_bytes), jit.maximum(p.taps, 1)
        taps = ceil_div(taps, ceil_div(taps, jit.maximum(block_bytes // tap_bytes, 1)))
        channels = jit.round_up(jit.maximum(ceil_div(self._run(p), pieces), 1), self._stride)
        return rows, _Cut(threads, column_parts, taps, channels)

    def _thread_bytes(self, p: Problem, rows: Rows) -> tuple[Int, Int]:
        """The table and the partial sums. Each has room for the baseline's pixel in front."""
        lines = table.result_lines(self.template.results) + p.taps
        partial = (rows.most_rows + 1) * self._block.partial.strides[0]
        return lines * table.line_bytes(rows.most_rows + 1), jit.round_up(partial, jit.CACHE_LINE)

    def scratch(self, p: Problem, rows: Rows, threads: Int) -> Mapping[str, Int]:
        each = sharing.apart(sum(self._thread_bytes(p, rows)), threads)
        return {"padding": padding.nbytes(p), "tables and partial sums": threads * each}

    # The kernel

    def define(self, symbol: str) -> None:
        kernels = _Kernels(ADDRESS, ADDRESS, ADDRESS)
        cut = _Cut._make([RUNTIME] * len(_Cut._fields))
        template = _Job(self.template, ANY_ROWS, cut, ADDRESS, kernels, kernels)

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            p, frame = jit.fetch(self.template, parameters), Frame(place)
            rows, cut = self.cut(p, frame.threads)
            scratch = frame.book(sum(self.scratch(p, rows, cut.threads).values()))
            whole = self._kernels(frame, rows, 0, needed=p.outputs >= self.panels.columns)
            last = self._kernels(frame, rows, self.tallest, needed=p.outputs % self.panels.columns != 0)
            padding.fill(scratch, p, frame)
            job = _Job(p, rows, cut, scratch, whole, last)

            @frame.parallel(rows.blocks * cut.column_parts, cut.threads, template, job)
            def convolve(job: _Job, task: Value, thread: Value) -> None:
                self._run_task(job, task, thread)

    def _kernels(self, frame: Frame, rows: Rows, first: int, needed: jit.Truth) -> _Kernels:
        return _Kernels(
            frame.kernel(first + rows.height - 1, needed),
            frame.kernel(first + jit.maximum(rows.height - 2, 0), needed & (rows.low_tiles > 0)),
            frame.kernel(first, needed) if self._has_baseline else jit.NULL,
        )

    def _run_task(self, job: _Job, task: Value, thread: Value) -> None:
        p, cut, form = job.problem, job.cut, self._block
        rows, sizes = job.rows.block(task // cut.column_parts), self._thread_bytes(p, job.rows)
        mine = job.scratch + padding.nbytes(p) + thread * sharing.apart(sum(sizes), cut.threads)
        lines = form.table.filled(mine, table.line_bytes(job.rows.most_rows + 1)).at(1)
        table.fill(lines, p, job.scratch, rows.top, rows.rows)
        if self._has_baseline:
            for tap in jit.loop(p.taps):
                line = lines.at(table.result_lines(p.results) + tap, -1)
                line.store(job.scratch.address - p.src.base.address)

        panels, tap_bytes = self.panels.number(p.outputs), self._tap_bytes(p)
        partial, src = form.partial.filled(mine + sizes[0]), self._next_pixels(job, lines, rows)
        for unit in jit.loop(*sharing.share(p.groups * panels, 1, task % cut.column_parts, cut.column_parts)):
            group, panel = unit // panels, unit % panels
            channel = group * p.outputs + panel * self.panels.columns
            block = form._replace(
                columns=jit.minimum(p.outputs - panel * self.panels.columns, self.panels.columns),
                table=lines,
                to_padding=form.to_padding and job.scratch.address - p.src.base.address,
                src=p.src.last(1).at(group * p.inputs),
                weights=form.weights.filled(p.weights + unit * p.taps * tap_bytes, tap_bytes),
                partial=partial.at(1, 0),
                results=tuple(view.last(2).at(channel) for view in p.results),
                baseline=form.baseline and partial,
                weights_zero_points=p.weights_zero_points and p.weights_zero_points.at(channel),
            )
            self._run_panel(job, block, rows, self.panels.is_whole(p.outputs, panel), src)

    def _next_pixels(self, job: _Job, lines: View, rows: RowBlock) -> Lookahead:
        """Where the weights stay in the cache and src does not, it is src that the next block waits for.

        Its new pixels follow the last that this block reads. The pace is 0 if they are not to be fetched.
        """
        p, l2, row = job.problem, jit.cache_sizes().l2, job.problem.axes[-1]
        weights = p.groups * self.panels.number(p.outputs) * p.taps * self._tap_bytes(p)
        pitch, read = row.stride * p.src.strides[3], row.kernel * p.groups * p.inputs * p.src.dtype.itemsize
        last = p.src.base + lines.at(table.result_lines(p.results) + p.taps - 1, rows.rows - 1).load()
        helps = (weights <= l2 // 2) & (p.pixels * pitch > 2 * l2) & (pitch <= read)
        nbytes = select(helps & (last.address != job.scratch.address), rows.rows * pitch, 0)
        steps = jit.maximum(rows.tiles * weights // self._step_bytes, 1)
        return Lookahead.spread(last, nbytes, steps, self.panels.whole.vectors)

    def _run_panel(
        self, job: _Job, block: Block, rows: RowBlock, is_whole: jit.Truth, src: Lookahead
    ) -> None:
        p, cut, run, vectors = job.problem, job.cut, self._run(job.problem), self.panels.whole.vectors
        kernels = _Kernels(
            *(a.if_else(is_whole, b) for a, b in zip(job.whole_panels, job.last_panel, strict=True))
        )
        for tap in jit.loop(0, jit.maximum(p.taps, 1), cut.taps):
            for k in jit.loop(0, jit.maximum(run, 1), cut.channels):
                last_tap, last_k = jit.minimum(tap + cut.taps, p.taps), jit.minimum(k + cut.channels, run)
                following = block.weights.at(last_tap - 1, last_k, 0).base
                # Tiles that skip taps ask for less, so the others ask for a little more.
                weights = Lookahead.over(following, vectors, rows.tiles - rows.tiles // 8)
                done = (block.weights.at(tap, k, 0).base.address - p.weights.address) // self._step_bytes
                part = block._replace(
                    taps=(tap, last_tap),
                    channels=(k, last_k),
                    resumes=tap + k,
                    finishes=select((last_tap == p.taps) & (last_k == run), 1, 0),
                    lookahead=src.after(done * rows.tiles, vectors).if_else(src.pace > 0, weights),
                )
                steps = (last_tap - tap) * ceil_div(last_k - k, self._stride)
                self._run_tiles(kernels, part, rows, job.rows.height, steps)

    def _run_tiles(self, kernels: _Kernels, block: Block, rows: RowBlock, height: Int, steps: Int) -> None:
        def run(kernel: Pointer, top: Int, count: Int, block: Block) -> None:
            part = block.from_row(top)._replace(rows=count)
            with when(count > 0):
                jit.call(kernel, jit.stash(self._block, part))

        if self._has_baseline:
            run(kernels.baseline, -1, 1, block._replace(finishes=0))
        run(kernels.tall, 0, rows.tall_rows, block)
        later = block.lookahead.after(rows.tall_rows // height * steps, self.panels.whole.vectors)
        run(kernels.low, rows.tall_rows, rows.rows - rows.tall_rows, block._replace(lookahead=later))
