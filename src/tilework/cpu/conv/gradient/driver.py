"""The loops around the stages of every method, and the sum over the parts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.conv.direct import table
from tilework.cpu.conv.gradient.block import Block, Method, Size, Span
from tilework.cpu.conv.gradient.streams import Stream
from tilework.cpu.conv.problem import Problem
from tilework.cpu.conv.rows import odd_lines
from tilework.cpu.tensors import product
from tilework.jit import ADDRESS, CACHE_LINE, Int, Pointer, Value, Var, View, ceil_div, loop, select, when
from tilework.layout import RUNTIME, DataType, f32, s32
from tilework.runtime.kernels import Kernel
from tilework.runtime.steps import Frame

# Storing and adding a part costs as much as about 16 items. With n items there are up to sqrt(n / 48)
# tasks, so that this takes a smaller share, and more threads find work, the larger the problem is.
_ITEMS_PER_SQUARED_TASK = 48
_MOST_PARTS = 128
_EVEN_ENOUGH = 8  # tasks for each thread, beyond which it matters little if some have one more
_SUMMED_PER_TASK = 2048  # elements


class Parameters(NamedTuple):
    problem: Problem
    is_spoilt: Pointer


class _Cut(NamedTuple):
    threads: Int
    parts: Int
    blocks: Size  # how many


class _Job(NamedTuple):
    parameters: Parameters
    cut: _Cut
    scratch: Pointer  # the padding, the parts' results, and then a `_Workspace` for each thread
    stages: tuple[Pointer, ...]
    finish: Pointer


class _Workspace(NamedTuple):
    """Its table comes first."""

    operands: Int  # where they start
    right: Int  # from there
    operand_strides: tuple[Int, Int]
    totals: Int
    total_strides: tuple[Int, Int]
    nbytes: Int


@dataclass(frozen=True)
class Driver:
    target: jit.Target
    method: Method
    dtype: DataType  # of the result
    problem: Problem  # its class
    is_retry: bool = False  # whether it runs only if the step before has spoilt the result

    @property
    def name(self) -> str:
        return f"conv_gradient_{self.method.name}"

    @property
    def template(self) -> Parameters:
        return Parameters(self.problem, ADDRESS)

    @property
    def _kernels(self) -> list[Kernel]:
        """The stages, and how to finish one of several parts, or the only one."""
        block = Block.of(self.problem)
        return [*self.method.stages(block), *(self.method.finish(block, to) for to in (f32, self.dtype))]

    @property
    def variants(self) -> int:
        return len(self._kernels)

    def variant(self, index: int) -> Kernel:
        return self._kernels[index]

    # Blocking, which runs in the kernel and on plain ints

    def cut(self, p: Problem, available: Int) -> _Cut:
        """The parts follow from the shape. Blocks may follow the threads, as they share no sums."""
        (items, groups, _, size), (_, most) = self.method.extent(p), self.method.largest(p)
        threads, tiles = (
            sharing.threads_for(self.method.cycles(p), available),
            _divided(size, self.method.tile),
        )
        rows, columns = _divided(tiles, _divided(most, self.method.tile))
        parts: Int = 1
        for power in range(1, _MOST_PARTS.bit_length()):
            tasks = groups * rows * columns * 2**power
            parts = select(items // tasks >= tasks * _ITEMS_PER_SQUARED_TASK, 2**power, parts)
        tasks = groups * rows * columns * parts
        is_uneven = (tasks % threads != 0) & (tasks < _EVEN_ENOUGH * threads)

        def evened(count: Int, limit: Int, condition: jit.Truth) -> Int:
            others = tasks // count
            multiple = select(threads % others == 0, jit.maximum(threads // others, 1), threads)
            return select(is_uneven & condition, jit.minimum(jit.round_up(count, multiple), limit), count)

        height, width = size.rows // rows, size.columns // columns
        rows, columns = (
            evened(rows, tiles.rows, height >= width),
            evened(columns, tiles.columns, height < width),
        )
        return _Cut(threads, parts, Size(rows, columns))

    def _workspace(self, p: Problem, cut: _Cut) -> _Workspace:
        (_, _, points, size), (items, _) = self.method.extent(p), self.method.largest(p)
        rows, columns = map(sharing.largest_share, size, self.method.tile, cut.blocks)
        lanes, steps = self.target.lanes, ceil_div(items, self.method.depth) if self.method.depth else 0
        operands = self.method.table_lines(p) * table.line_bytes(items + 1)
        right = jit.round_up(4 * jit.round_up(rows, lanes), CACHE_LINE)
        step = odd_lines(right + 4 * (columns + lanes))
        point, row = odd_lines(steps * step), odd_lines(4 * columns)
        totals, matrix = operands + points * point, odd_lines(rows * row)
        return _Workspace(operands, right, (point, step), totals, (matrix, row), totals + points * matrix)

    def scratch(self, p: Problem, cut: _Cut) -> Mapping[str, Int]:
        pixel = jit.round_up(4 * p.groups * jit.maximum(p.inputs, p.outputs), CACHE_LINE)
        each = sharing.apart(self._workspace(p, cut).nbytes, cut.threads)
        parts = select(cut.parts > 1, cut.parts * _part_bytes(p), 0)
        return {"padding": pixel, "parts": parts, "operands and totals": cut.threads * each}

    # The kernel

    def define(self, symbol: str) -> None:
        stages, cut = self.variants - 2, _Cut(RUNTIME, RUNTIME, Size(RUNTIME, RUNTIME))
        template = _Job(self.template, cut, ADDRESS, (ADDRESS,) * stages, ADDRESS)

        @jit.function(symbol, Pointer, Pointer)
        def entry(words: Pointer, place: Pointer) -> None:
            parameters, frame = jit.fetch(self.template, words), Frame(place)
            if self.is_retry:
                with when(parameters.is_spoilt.load() == 0):
                    jit.return_(0)
            p = parameters.problem
            cut = self.cut(p, frame.threads)
            sizes = self.scratch(p, cut)
            scratch, kernels = frame.book(sum(sizes.values())), tuple(map(frame.kernel, range(stages)))
            job = _Job(
                parameters, cut, scratch, kernels, frame.kernel(select(cut.parts > 1, stages, stages + 1))
            )
            parameters.is_spoilt.store(0)
            _clear(View(scratch, s32, (4,)), 0, sizes["padding"] // 4)
            tasks = cut.parts * self.method.extent(p).groups * product(cut.blocks)

            @frame.parallel(tasks, cut.threads, template, job)
            def accumulate(job: _Job, task: Value, thread: Value) -> None:
                self._run_task(job, task, thread)

            with when(cut.parts > 1):
                threads = sharing.threads_for(sizes["parts"] // 16, cut.threads)

                @frame.parallel(ceil_div(_elements(p), _SUMMED_PER_TASK), threads, template, job)
                def add_parts(job: _Job, task: Value, thread: Value) -> None:
                    self._add_parts(job, task * _SUMMED_PER_TASK)

    def _run_task(self, job: _Job, task: Value, thread: Value) -> None:
        (p, is_spoilt), cut, form = job.parameters, job.cut, Block.of(self.problem)
        (items, groups, _, size), (most, _) = self.method.extent(p), self.method.largest(p)
        sizes, space = self.scratch(p, cut), self._workspace(p, cut)
        results = job.scratch + sizes["padding"]
        own = results + sizes["parts"] + thread * sharing.apart(space.nbytes, cut.threads)
        unit, where = task // product(cut.blocks), task % product(cut.blocks)
        part, group, position = (
            unit // groups,
            unit % groups,
            (where // cut.blocks.columns, where % cut.blocks.columns),
        )
        rows, columns = map(_share, size, self.method.tile, position, cut.blocks)
        before = group * p.outputs * p.taps * p.inputs
        here = p._replace(
            src=p.src.at(group * p.inputs),
            results=(p.results[0].at(group * p.outputs),),
            weights=(results + part * _part_bytes(p) + 4 * before).if_else(
                cut.parts > 1, p.weights + before * self.dtype.itemsize
            ),
        )
        left = form.left.filled(own + space.operands, *space.operand_strides)
        mine = _share(items, 1, part, cut.parts)
        block = form._replace(
            problem=here,
            items=mine,
            rows=rows,
            columns=columns,
            adds=0,
            padding=job.scratch,
            table=form.table.filled(own, table.line_bytes(most + 1)),
            left=left,
            right=left._replace(base=left.base + space.right),
            totals=form.totals.filled(own + space.totals, *space.total_strides),
            is_spoilt=is_spoilt,
        )
        if self.method.depth:
            self._clear_edges(block, ceil_div(jit.minimum(most, mine.length), self.method.depth))
        count = ceil_div(mine.length, most)
        for number in loop(count):
            span = _share(mine.length, 1, number, count)
            span = span._replace(first=mine.first + span.first)
            upcoming = self._upcoming(block, Span(span.stop, span.length), items)
            arguments = jit.stash(form, block._replace(items=span, adds=number, upcoming=upcoming))
            for stage in job.stages:
                jit.call(stage, arguments)
            with when(number == count - 1):
                jit.call(job.finish, arguments)

    def _clear_edges(self, block: Block, steps: Int) -> None:
        """What tiles read past the operands' edges is never used, but denormals there would be slow."""
        edges = zip((block.left, block.right), (block.rows, block.columns), self.method.tile, strict=True)
        for operand, (_, length), unit in edges:
            with when(length % unit != 0):
                for point in loop(self.method.extent(block.problem).points):
                    for step in loop(steps):
                        _clear(operand.at(point, step, 0), length, jit.round_up(length, unit))

    def _upcoming(self, block: Block, following: Span, items: Int) -> tuple[Stream, Stream]:
        """Roughly, taking the images for dense. What src's windows reach ahead has been read already."""
        p, (outputs, inputs) = block.problem, self.method.channels(block)

        def stream(image: View, pixels: Int, channels: Span) -> Stream:
            pitch, lines = image.strides[3], ceil_div(channels.length * image.dtype.itemsize, CACHE_LINE)
            place = image.at(following.first * pixels // items, channels.first).base
            return Stream(place, following.length * pixels // items, pitch, lines)

        ahead = p.src.at(0, *(axis.reads(0, axis.kernel - 1) for axis in p.axes[:2]), 0, 0)
        pixels = select(p.axes[1].kernel < p.axes[1].stride, 0, p.batch * product([a.inputs for a in p.axes]))
        return stream(p.results[0], p.pixels, outputs), stream(ahead, pixels, inputs)

    def _add_parts(self, job: _Job, first: Value) -> None:
        p, lanes = job.parameters.problem, self.target.lanes
        parts = View(job.scratch + self.scratch(p, job.cut)["padding"], f32, (_part_bytes(p), 4))
        out = View(p.weights, self.dtype, (self.dtype.itemsize,))
        for element, count in jit.blocks(first, jit.minimum(first + _SUMMED_PER_TASK, _elements(p)), lanes):
            total = Var(parts.at(element).load(lanes, count))
            for part in loop(1, job.cut.parts):
                total.value += parts.at(part, element).load(lanes, count)
            out.at(element).store(jit.convert(total.value, self.dtype), count)


def _divided(size: Size, unit: Size) -> Size:
    return Size(*map(ceil_div, size, unit))


def _share(size: Int, unit: Int, part: Int, parts: Int) -> Span:
    first, stop = sharing.share(size, unit, part, parts)
    return Span(first, stop - first)


def _elements(p: Problem) -> Int:
    return p.groups * p.outputs * p.taps * p.inputs


def _part_bytes(p: Problem) -> Int:
    return odd_lines(4 * _elements(p))


def _clear(words: View, first: Int, stop: Int) -> None:
    lanes = jit.target().lanes
    for word, count in jit.blocks(first, stop, lanes):
        words.at(word).store(jit.constant(0, s32, lanes), count)
