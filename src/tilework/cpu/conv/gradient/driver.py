"""The loops around the stages of every method, and the sum over the parts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.conv import table
from tilework.cpu.conv.gradient import bias
from tilework.cpu.conv.gradient.block import Block, Method, Size, Span
from tilework.cpu.conv.gradient.streams import Stream
from tilework.cpu.conv.problem import Problem
from tilework.cpu.conv.rows import odd_lines
from tilework.cpu.tensors import product
from tilework.jit import ADDRESS, CACHE_LINE, Int, Pointer, Value, Var, View, ceil_div, loop, select, when
from tilework.layout import RUNTIME, DataType, f32, s32
from tilework.runtime.kernels import Kernel
from tilework.runtime.steps import Frame

_PART_CYCLES = 8  # to store a vector of a part, and to add it to the others
# With n tasks, that may take 1 / (3 * n) of the time. So the larger a problem is, the more threads find work,
# and the less it costs.
_PART_SHARE = 3
_READ_PER_STORED = 3  # elements of a part. If it reads fewer, threads do better to share its matrix
_MOST_PARTS = 128
_EVEN_ENOUGH = 8  # tasks for each thread, beyond which it matters little if some have one more
_SUMMED_PER_TASK = 2048  # elements


class Parameters(NamedTuple):
    problem: Problem
    is_spoilt: Pointer
    diff_bias: View | None = None


class _Cut(NamedTuple):
    threads: Int
    parts: Int
    blocks: Size  # how many


class _Job(NamedTuple):
    parameters: Parameters
    cut: _Cut
    scratch: Pointer  # the padding, the parts' results, and then a `_Workspace` for each thread
    stages: tuple[Pointer, ...]


class _Workspace(NamedTuple):
    """Its table comes first."""

    operands: Int  # where they start
    right: Int  # from there
    operand_strides: tuple[Int, Int]
    totals: Int
    total_strides: tuple[Int, Int]
    bias: Int
    nbytes: Int


@dataclass(frozen=True)
class Driver:
    target: jit.Target
    method: Method
    dtype: DataType  # of the result
    template: Parameters
    bias_columns: int = 0
    is_retry: bool = False  # whether it runs only if the step before has spoilt the result

    @property
    def name(self) -> str:
        return f"conv_gradient_{self.method.name}"

    @property
    def _kernels(self) -> list[Kernel]:
        """The stages for one of several parts, and then those for the only one."""
        (p, _, diff_bias), kernels = self.template, list[Kernel]()
        for dtype, bias_type in ((f32, diff_bias and f32), (self.dtype, diff_bias and diff_bias.dtype)):
            kernels += self.method.stages(Block.of(p, dtype))
            if bias_type:
                pixels = bias.Pixels.of(p.results[0].dtype, bias_type)
                kernels.append(bias.SumPixels(pixels, self.bias_columns))
        return kernels

    @property
    def variants(self) -> int:
        return len(self._kernels)

    def variant(self, index: int) -> Kernel:
        return self._kernels[index]

    # Blocking, which runs in the kernel and on plain ints

    def cut(self, p: Problem, available: Int) -> _Cut:
        """The parts follow from the shape. Blocks may follow the threads, as they share no sums."""
        (_, groups, _, size), (_, most) = self.method.extent(p), self.method.largest(p)
        tiles = _divided(size, self.method.tile)
        rows, columns = _divided(tiles, _divided(most, self.method.tile))
        threads = sharing.threads_for(self.method.cycles(p), available)
        parts = self._count_parts(p, groups * rows * columns)

        def evened(count: Int, others: Int, limit: Int, condition: jit.Truth = True) -> Int:
            others *= groups * parts
            is_uneven = (count * others % threads != 0) & (count * others < _EVEN_ENOUGH * threads)
            multiple = select(threads % others == 0, jit.maximum(threads // others, 1), threads)
            return select(is_uneven & condition, jit.minimum(jit.round_up(count, multiple), limit), count)

        cuts_evenly = (tiles.columns % threads == 0) | (tiles.columns >= _EVEN_ENOUGH * threads)
        is_wide = size.rows // rows < size.columns // columns
        columns = evened(columns, rows, tiles.columns, cuts_evenly & is_wide)
        rows = evened(rows, columns, tiles.rows)
        return _Cut(threads, parts, Size(rows, evened(columns, rows, tiles.columns)))

    def _count_parts(self, p: Problem, blocks: Int) -> Int:
        items, groups, points, size = self.method.extent(p)
        vectors = ceil_div(groups * points * product(size), self.target.lanes)
        affordable = self.method.cycles(p) // (vectors * _PART_CYCLES * _PART_SHARE)
        repaid = p.pixels * (p.inputs + p.outputs) // (_READ_PER_STORED * p.taps * p.inputs * p.outputs)
        parts: Int = 1
        for count in (2**power for power in range(1, _MOST_PARTS.bit_length())):
            tasks = blocks * count
            pays = (tasks <= affordable // tasks) & (count <= jit.minimum(repaid, items))
            parts = select(pays, count, parts)
        return parts

    def _workspace(self, p: Problem, cut: _Cut) -> _Workspace:
        (_, _, points, size), (items, _) = self.method.extent(p), self.method.largest(p)
        rows, columns = map(sharing.largest_share, size, self.method.tile, cut.blocks)
        lanes, steps = self.target.lanes, ceil_div(items, self.method.depth) if self.method.depth else 0
        operands = self.method.table_lines(p) * table.line_bytes(items + 1)
        right = jit.round_up(4 * jit.round_up(rows, lanes), CACHE_LINE)
        step = odd_lines(right + 4 * (columns + lanes))
        point, row = odd_lines(steps * step), odd_lines(4 * columns)
        totals, matrix = operands + points * point, odd_lines(rows * row)
        sums = totals + points * matrix
        end = sums + jit.round_up(4 * (p.groups * p.outputs + 2 * self.bias_columns), CACHE_LINE)
        return _Workspace(operands, right, (point, step), totals, (matrix, row), sums, end)

    def scratch(self, p: Problem, cut: _Cut) -> Mapping[str, Int]:
        pixel = jit.round_up(4 * p.groups * jit.maximum(p.inputs, p.outputs), CACHE_LINE)
        each = sharing.apart(self._workspace(p, cut).nbytes, cut.threads)
        parts = select(cut.parts > 1, cut.parts * _part_bytes(p), 0)
        return {"padding": pixel, "parts": parts, "operands and totals": cut.threads * each}

    # The kernel

    def define(self, symbol: str) -> None:
        stages, cut = self.variants // 2, _Cut(RUNTIME, RUNTIME, Size(RUNTIME, RUNTIME))
        template = _Job(self.template, cut, ADDRESS, (ADDRESS,) * stages)

        @jit.function(symbol, Pointer, Pointer)
        def entry(words: Pointer, place: Pointer) -> None:
            parameters, frame = jit.fetch(self.template, words), Frame(place)
            if self.is_retry:
                with when(parameters.is_spoilt.load() == 0):
                    jit.return_(0)
            p = parameters.problem
            cut = self.cut(p, frame.threads)
            sizes = self.scratch(p, cut)
            scratch, first = frame.book(sum(sizes.values())), select(cut.parts > 1, 0, stages)
            job = _Job(parameters, cut, scratch, tuple(frame.kernel(first + i) for i in range(stages)))
            parameters.is_spoilt.store(0)
            for offset in loop(0, sizes["padding"], 4 * self.target.lanes):
                (scratch + offset).store(jit.constant(0, s32, self.target.lanes))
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
        p, cut, form = job.parameters.problem, job.cut, Block.of(self.template.problem, self.dtype)
        (items, groups, _, size), (most, _) = self.method.extent(p), self.method.largest(p)
        sizes, space = self.scratch(p, cut), self._workspace(p, cut)
        workspaces = job.scratch + sizes["padding"] + sizes["parts"]
        own = workspaces + thread * sharing.apart(space.nbytes, cut.threads)
        unit, where = task // product(cut.blocks), task % product(cut.blocks)
        part, group = unit // groups, unit % groups
        position = where // cut.blocks.columns, where % cut.blocks.columns
        rows, columns = map(_share, size, self.method.tile, position, cut.blocks)
        row_length = p.groups * p.outputs if self.method.is_by_tap else p.taps * p.inputs
        pitch = row_length * select(cut.parts > 1, 4, self.dtype.itemsize)
        result = self._parts(job).at(part, 0).base.if_else(cut.parts > 1, p.weights)
        left = form.left.filled(own + space.operands, *space.operand_strides)
        mine = _share(items, 1, part, cut.parts)
        block = form._replace(
            problem=p._replace(src=p.src.at(group * p.inputs), results=(p.results[0].at(group * p.outputs),)),
            rows=rows,
            columns=columns,
            padding=job.scratch,
            table=form.table.filled(own, table.line_bytes(most + 1)),
            left=left,
            right=left._replace(base=left.base + space.right),
            totals=form.totals.filled(own + space.totals, *space.total_strides),
            result=form.result.filled(result, pitch).at(group * p.outputs, 0),
            is_spoilt=job.parameters.is_spoilt,
        )
        count = ceil_div(mine.length, most)
        for number in loop(count):
            span = _share(mine.length, 1, number, count)
            span = span._replace(first=mine.first + span.first)
            upcoming = self._upcoming(block, Span(span.stop, span.length), items)
            turn = block._replace(items=span, adds=number, finishes=select(number == count - 1, 1, 0))
            arguments = jit.stash(form, turn._replace(upcoming=upcoming))
            for stage in job.stages[: -1 if self.bias_columns else None]:
                jit.call(stage, arguments)
            if self.bias_columns:
                self._sum_pixels(job, turn, part, group, where, own + space.bias)

    def _sum_pixels(
        self, job: _Job, block: Block, part: Int, group: Int, where: Int, totals: Pointer
    ) -> None:
        """A part's blocks share out the channels. Patches stand for as large a share of the pixels."""
        (p, _, diff_bias), cut, diff_dst = job.parameters, job.cut, block.problem.results[0]
        assert diff_bias
        items, groups, *_ = self.method.extent(p)
        each, rest = p.pixels // items, p.pixels % items
        first, stop = (item * each + item * rest // items for item in (block.items.first, block.items.stop))
        channels = _share(p.groups * p.outputs // groups, self.bias_columns, where, product(cut.blocks))
        partial = self._parts(job).at(part, _elements(p) + group * p.outputs).base
        result = partial.if_else(cut.parts > 1, diff_bias.at(group * p.outputs).base)
        form = bias.Pixels.of(diff_dst.dtype, diff_bias.dtype)
        places = form.totals.filled(totals), form.result.filled(result)
        pixels = bias.Pixels(
            diff_dst.last(2), Span(first, stop - first), channels, *places, block.adds, block.finishes
        )
        jit.call(job.stages[-1], jit.stash(form, pixels))

    def _upcoming(self, block: Block, following: Span, items: Int) -> tuple[Stream, Stream]:
        """Roughly, taking the images for dense. What src's windows reach ahead has been read already."""
        p, (outputs, inputs) = block.problem, self.method.channels_read(block)

        def stream(image: View, pixels: Int, channels: Span) -> Stream:
            pitch, lines = image.strides[3], ceil_div(channels.length * image.dtype.itemsize, CACHE_LINE)
            place = image.at(following.first * pixels // items, channels.first).base
            return Stream(place, following.length * pixels // items, pitch, lines)

        ahead = p.src.at(0, *(axis.reads(0, axis.kernel - 1) for axis in p.axes[:2]), 0, 0)
        pixels = select(p.axes[1].kernel < p.axes[1].stride, 0, p.batch * product([a.inputs for a in p.axes]))
        return stream(p.results[0], p.pixels, outputs), stream(ahead, pixels, inputs)

    def _parts(self, job: _Job) -> View:
        """Each holds the weights' gradient, and then the bias's."""
        p = job.parameters.problem
        return View(job.scratch + self.scratch(p, job.cut)["padding"], f32, (_part_bytes(p), 4))

    def _add_parts(self, job: _Job, first: Value) -> None:
        (p, _, diff_bias), parts = job.parameters, self._parts(job)
        out = View(p.weights, self.dtype, (self.dtype.itemsize,)).at(first)
        _add(parts.at(first), job.cut.parts, out, jit.minimum(_SUMMED_PER_TASK, _elements(p) - first))
        if diff_bias:
            channels = select(first == 0, p.groups * p.outputs, 0)
            _add(parts.at(_elements(p)), job.cut.parts, diff_bias, channels)


def _add(parts: View, count: Int, out: View, length: Int) -> None:
    lanes = jit.target().lanes
    for element, left in jit.blocks(0, length, lanes):
        total = Var(parts.at(element).load(lanes))
        for part in loop(1, count):
            total.value += parts.at(part, element).load(lanes)
        out.at(element).store(jit.convert(total.value, out.dtype), left)


def _divided(size: Size, unit: Size) -> Size:
    return Size(*map(ceil_div, size, unit))


def _share(size: Int, unit: Int, part: Int, parts: Int) -> Span:
    """One that would be shorter than a unit steps back, unless it is empty."""
    first, stop = sharing.share(size, unit, part, parts)
    first = select(first < stop, jit.clamp(stop - unit, 0, first), stop)
    return Span(first, stop - first)


def _elements(p: Problem) -> Int:
    return p.groups * p.outputs * p.taps * p.inputs


def _part_bytes(p: Problem) -> Int:
    return odd_lines(4 * (_elements(p) + p.groups * p.outputs) + CACHE_LINE)
