"""The loops around the stages of Winograd's convolution."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import contraction, sharing
from tilework.cpu.conv import padding
from tilework.cpu.conv.panels import Panels
from tilework.cpu.conv.problem import Problem
from tilework.cpu.conv.rows import ANY_ROWS, Rows, most_per_block, odd_lines
from tilework.cpu.conv.winograd import errands
from tilework.cpu.conv.winograd.kernels import (
    Block,
    Multiply,
    TransformAndMultiply,
    TransformInputs,
    TransformTotals,
)
from tilework.cpu.conv.winograd.method import LIVE_TILES
from tilework.cpu.conv.winograd.patches import Grid
from tilework.expr import Expr
from tilework.jit import ADDRESS, CACHE_LINE, Int, Pointer, Value, View, when
from tilework.layout import RUNTIME, f32
from tilework.runtime.kernels import Kernel
from tilework.runtime.steps import Frame


class _Kernels(NamedTuple):
    """For panels of one width."""

    multiply: Pointer
    transform_totals: Pointer


class _Job(NamedTuple):
    problem: Problem
    rows: Rows
    threads: Int
    scratch: Pointer  # the padding, and then a `_Workspace` for each thread
    transform_inputs: Pointer
    whole_panels: _Kernels
    last_panel: _Kernels


class _Workspace(NamedTuple):
    """Its first line says whose inputs it holds, so that tasks on one block transform them once."""

    row_bytes: Int
    point_bytes: Int
    totals: Int  # where they start
    weights: Int  # if they are live
    errands: Int
    nbytes: Int


@dataclass(frozen=True)
class Driver:
    target: jit.Target
    grid: Grid
    panels: Panels
    masked: bool  # whether the input channels end in a short vector
    epilogue: Expr
    template: Problem
    is_live: bool  # whether the weights are plain, and tasks transform them

    @property
    def name(self) -> str:
        return f"conv_winograd_{self.template.src.dtype}"

    @property
    def _tallest(self) -> int:
        return contraction.tile_height(self.target, self.panels.whole.vectors)

    @property
    def variants(self) -> int:
        """For each of two widths the totals' transform and then the products by height, and the inputs'."""
        return 2 * (self._tallest + 1) + 1

    def variant(self, index: int) -> Kernel:
        is_last, height = divmod(index, self._tallest + 1)
        if index == self.variants - 1:
            return TransformInputs(self._block(self._without_results), self.grid, self.masked)
        width = self.panels.last if is_last else self.panels.whole
        if height and self.is_live:
            block = self._block(self._without_results)
            return TransformAndMultiply(block, self.grid, height, width.vectors, self._live_channels)
        if height:
            return Multiply(self._block(self._without_results), self.grid, height, width.vectors)
        return TransformTotals(self._block(self.template), self.grid, self.epilogue, width)

    @property
    def _without_results(self) -> Problem:
        """What the first two stages take, so that every epilogue shares their code."""
        return self.template._replace(results=())

    def _block(self, p: Problem) -> Block:
        panel_row = self.panels.columns * 4
        weights = View(ADDRESS, f32, (RUNTIME, panel_row, 4))
        totals = View(ADDRESS, f32, (odd_lines(self.grid.points * panel_row), panel_row, 4))
        inputs = View(ADDRESS, f32, (RUNTIME, RUNTIME, 4))
        return Block(
            p,
            RUNTIME,
            RUNTIME,
            RUNTIME,
            RUNTIME,
            RUNTIME,
            ADDRESS,
            (ADDRESS, RUNTIME),
            inputs,
            weights,
            weights,
            totals,
        )

    # Blocking, which runs in the kernel and on plain ints

    def _panel_bytes(self, p: Problem) -> Int:
        """At one point."""
        return p.axes[0].kernel * p.inputs * self.panels.columns * 4

    @property
    def _live_channels(self) -> int:
        """Those whose transformed weights take three eighths of L2."""
        fitting = jit.cache_sizes().l2 * 3 // 8 // (self.grid.weights * self.panels.columns * 4)
        return min(max(fitting // 16 * 16, 16), 128)

    @property
    def _live_point_bytes(self) -> Int:
        return odd_lines(self._live_channels * self.panels.columns * 4) if self.is_live else 0

    def units(self, p: Problem) -> Int:
        return p.groups * self.panels.number(p.outputs)

    def cycles(self, p: Problem) -> Int:
        steps = self.grid.points * self.units(p) * self._panel_bytes(p) // (4 * self.target.lanes)
        return self.grid.patches(p.batch, p.axes) * (steps // 2)

    def cut(self, p: Problem, available: Int) -> tuple[Rows, Int]:
        """The farther away the weights are, the more tiles must share each pass over them."""
        caches, patches = jit.cache_sizes(), self.grid.patches(p.batch, p.axes)
        threads = sharing.threads_for(self.cycles(p), available)
        weights = self.grid.weights * self.units(p) * self._panel_bytes(p)
        tiles = jit.select(weights <= caches.l2 * 2 // 3, 2, jit.select(weights <= caches.l3 // 2, 4, 8))
        tiles = LIVE_TILES if self.is_live else tiles
        most = most_per_block(patches, self.units(p), threads)
        return Rows.cut(patches, self._tallest, jit.minimum(tiles * self._tallest, most), threads), threads

    def _workspace(self, p: Problem, rows: Rows) -> _Workspace:
        row_bytes = odd_lines(p.axes[0].kernel * p.inputs * 4)
        point_bytes = odd_lines(rows.most_rows * row_bytes)
        totals = CACHE_LINE + self.grid.points * point_bytes
        weights = totals + rows.most_rows * self._block(p).totals.strides[0]
        listed = weights + self.grid.weights * self._live_point_bytes
        end = listed + errands.nbytes(self.grid, self.template, rows.most_rows)
        return _Workspace(row_bytes, point_bytes, totals, weights, listed, end)

    def scratch(self, p: Problem, rows: Rows, threads: Int) -> Mapping[str, Int]:
        each = sharing.apart(self._workspace(p, rows).nbytes, threads)
        return {"padding": padding.nbytes(p), "transformed patches": threads * each}

    # The kernel

    def define(self, symbol: str) -> None:
        kernels = _Kernels(ADDRESS, ADDRESS)
        template = _Job(self.template, ANY_ROWS, RUNTIME, ADDRESS, ADDRESS, kernels, kernels)

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            p, frame = jit.fetch(self.template, parameters), Frame(place)
            rows, threads = self.cut(p, frame.threads)

            def for_width(first: int, needed: jit.Truth) -> _Kernels:
                return _Kernels(frame.kernel(first + rows.height, needed), frame.kernel(first, needed))

            job = _Job(
                p,
                rows,
                threads,
                frame.book(sum(self.scratch(p, rows, threads).values())),
                frame.kernel(self.variants - 1),
                for_width(0, needed=p.outputs >= self.panels.columns),
                for_width(self._tallest + 1, needed=p.outputs % self.panels.columns != 0),
            )
            padding.fill(job.scratch, p, frame)
            for thread in jit.loop(threads):
                self._own(job, thread).store(-1)

            @frame.parallel(rows.blocks * self.units(p), threads, template, job)
            def convolve(job: _Job, task: Value, thread: Value) -> None:
                self._run_task(job, task, thread)

    def _own(self, job: _Job, thread: Value) -> Pointer:
        each = sharing.apart(self._workspace(job.problem, job.rows).nbytes, job.threads)
        return job.scratch + padding.nbytes(job.problem) + thread * each

    def _run_task(self, job: _Job, task: Value, thread: Value) -> None:
        p, form, own = job.problem, self._block(self.template), self._own(job, thread)
        panels, units, space = self.panels.number(p.outputs), self.units(p), self._workspace(p, job.rows)
        unit, panel, panel_bytes = task % units, task % panels, self._panel_bytes(p)
        first, group = panel * self.panels.columns, unit // panels
        taps, weights = p.weights, form.weights.filled(own + space.weights, self._live_point_bytes)
        if not self.is_live:
            taps += units * self.grid.weights * panel_bytes
            weights = form.weights.filled(p.weights + unit * self.grid.weights * panel_bytes, panel_bytes)
        tap_bytes = p.inputs * self.panels.columns * 4
        results = tuple(view.at(group * p.outputs + first) for view in p.results)
        here, rows = (
            p._replace(src=p.src.at(group * p.inputs), results=results),
            job.rows.block(task // units),
        )
        # Each panel's task fetches as many channels of src as it has columns.
        count = errands.write(own + space.errands, self.grid, here, rows.top, rows.rows, first % p.inputs)
        block = Block(
            here,
            *rows,
            columns=jit.minimum(p.outputs - first, self.panels.columns),
            padding=job.scratch,
            errands=(own + space.errands, count),
            inputs=form.inputs.filled(own + CACHE_LINE, space.point_bytes, space.row_bytes),
            weights=weights,
            taps=form.taps.filled(taps + unit * p.taps * tap_bytes, tap_bytes),
            totals=form.totals.filled(own + space.totals),
        )
        bare = block._replace(problem=block.problem._replace(results=()))
        arguments = jit.stash(self._block(self._without_results), bare)
        with when(own.load() != task // panels):
            jit.call(job.transform_inputs, arguments)
            own.store(task // panels)
        is_whole, whole, last = self.panels.is_whole(p.outputs, panel), job.whole_panels, job.last_panel
        jit.call(whole.multiply.if_else(is_whole, last.multiply), arguments)
        jit.call(whole.transform_totals.if_else(is_whole, last.transform_totals), jit.stash(form, block))
