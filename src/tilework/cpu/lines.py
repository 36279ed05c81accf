"""The kernel along one axis: `ranking`, `sorting` and `running` say what it does with each line.

Its lanes lie along a line, or across neighbouring lines if those are nearer in memory.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.implementation import Implementation, Schedule, Tensors, plain_bytes, staged
from tilework.cpu.ranking import Extreme, Top
from tilework.cpu.running import Count, Running
from tilework.cpu.sorting import Sort
from tilework.cpu.stacks import Nest, Part, share_matrices
from tilework.cpu.tensors import Tensor, axes_of, product
from tilework.jit import Int, Pointer
from tilework.layout import RUNTIME, MemoryDesc, merge_axes
from tilework.layout.sizes import example, is_symbolic
from tilework.runtime.steps import Frame, PlainKernel, Step, program
from tilework.specs.indexing import IotaSpec
from tilework.specs.lines import ArgExtremeSpec, CumulativeSpec, LineSpec, TopKSpec
from tilework.specs.spec import Spec

_CYCLES_PER_VECTOR, _CYCLES_PER_LINE = 4, 16


@dataclass(frozen=True)
class _Lines(PlainKernel):
    """The columns of its nest are the lines. Its extras are the method's numbers, and its scratch memory."""

    template: Nest
    method: Extreme | Top | Running | Count
    is_across: bool

    @property
    def name(self) -> str:
        lanes = "across" if self.is_across else "along"
        return f"{type(self.method).__name__.lower()}_{lanes}_{self.template.views[-1].dtype}"

    def cycles(self, nest: Nest, lanes: int) -> Int:
        per_line = jit.ceil_div(nest.columns, lanes) * _CYCLES_PER_VECTOR + _CYCLES_PER_LINE
        if isinstance(self.method, Top):
            per_line += self.method.cycles(nest.columns, *nest.extras)
        return product((*nest.outer, nest.rows, per_line))

    def scratch(self, nest: Nest, lanes: int, available: Int) -> tuple[Int, Int]:
        """The threads that need any, which are no more than the lines, and the room for each."""
        lines = product((*nest.outer, nest.rows))
        threads = jit.minimum(sharing.threads_for(self.cycles(nest, lanes), available), lines)
        nbytes = self.method.scratch(nest.columns, *nest.extras) if isinstance(self.method, Top) else 0
        return threads, sharing.apart(nbytes, threads)

    def define(self, symbol: str) -> None:
        lanes = jit.target().lanes

        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            nest, frame = jit.fetch(self.template, parameters), Frame(place)
            threads, room = self.scratch(nest, lanes, frame.threads)
            template = self.template._replace(extras=(self.template.extras, jit.ADDRESS, RUNTIME))
            job = nest._replace(extras=(nest.extras, frame.book(threads * room), room))
            units = 1, lanes if self.is_across else 1, None
            share_matrices(frame, template, job, self.cycles(nest, lanes), units, self._visit)

    def _visit(self, part: Part) -> None:
        numbers, scratch, room = part.extras
        if self.is_across:
            assert isinstance(self.method, Extreme | Running)
            for row, count in jit.blocks(0, part.rows, jit.target().lanes):
                self.method.across([view.at(row, 0).transposed for view in part.views], part.columns, count)
        else:
            for row in jit.loop(part.rows):
                lines = [view.at(row, 0) for view in part.views]
                self.method.along(lines, part.columns, numbers, scratch + part.thread * room)


def _step(
    method: Extreme | Top | Running | Count,
    tensors: list[Tensor],
    axis: int,
    numbers: tuple[int, ...],
    target: jit.Target,
) -> Step:
    """The last tensor decides the length of the lines and the order of the loops."""
    others = list(axes_of(tensors))
    line = others.pop(axis)
    others = list(merge_axes(sorted(others, key=lambda axis: -abs(axis.strides[-1]))))
    is_nearer = bool(others) and 0 < abs(others[-1].strides[-1]) < abs(line.strides[-1])
    if is_nearer and not is_symbolic(others[-1].size) and 4 * others[-1].size <= target.lanes:
        # Long lines fill the lanes that so few would leave idle.
        is_nearer = example(line.size) < 4 * target.lanes
    if isinstance(method, Extreme):  # folding the lanes would cost a short line more than gathering does
        is_across = is_nearer or (bool(others) and line.size < target.lanes <= others[-1].size)
    else:
        is_across = is_nearer and isinstance(method, Running)
    nest = Nest.over([*others, line], tensors, numbers)
    kernel = _Lines(nest.template((RUNTIME,) * len(numbers)), method, is_across)

    def scratch(available: int) -> dict[str, int]:
        return {"entries": jit.known(product(kernel.scratch(nest, target.lanes, available)))}

    return Step(program(kernel, target), nest, jit.known(kernel.cycles(nest, target.lanes)), scratch)


def _reversed(tensor: Tensor, axis: int) -> Tensor:
    desc = tensor.desc
    strides = [-stride if index == axis else stride for index, stride in enumerate(desc.strides)]
    last = desc.offset + (desc.shape[axis] - 1) * desc.strides[axis]
    return tensor._replace(desc=MemoryDesc(desc.shape, desc.dtype, strides, offset=last))


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, LineSpec)
    used = [tensors[name] for name in (*spec.outputs, "src")]
    if not spec["dst"].size:
        return Schedule([])
    if isinstance(spec, ArgExtremeSpec):
        return Schedule([_step(Extreme(spec.algorithm == "max", spec.last), used, spec.axis, (), target)])
    if isinstance(spec, TopKSpec):
        length, k = (spec[name].shape[spec.axis] for name in ("src", "dst"))
        method = Sort if Sort.suits(length, k) else Top
        return Schedule([_step(method(spec.largest), used, spec.axis, (k,), target)])
    assert isinstance(spec, CumulativeSpec)
    used = [_reversed(tensor, spec.axis) for tensor in used] if spec.reverse else used
    return Schedule([_step(Running(spec.algorithm, spec.exclusive), used, spec.axis, (), target)])


def _schedule_iota(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, IotaSpec)
    numbers = spec.start, spec.step
    return Schedule(
        [_step(Count(), [tensors["dst"]], spec.axis, numbers, target)] if spec["dst"].size else []
    )


_LINES = Implementation("lines", plain_bytes, _schedule)
IMPLEMENTATIONS = _LINES, staged(_LINES)
IOTA = (Implementation("lines", plain_bytes, _schedule_iota),)
