"""The backward pass of resampling. The forward's tables of samples are sorted by input, in each call."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu.blocks import COPY
from tilework.cpu.implementation import Schedule, Tensors, arena_end
from tilework.cpu.tensors import Tensor
from tilework.cpu.window import plan, samples
from tilework.cpu.window.axes import Reverse, Sampling, narrow
from tilework.cpu.window.plan import Rules, Work
from tilework.cpu.window.readers import Gather, Reader
from tilework.cpu.window.resampling import table_step
from tilework.cpu.window.samples import Sample, Table, TableKernel
from tilework.cpu.window.tiles import Nest
from tilework.jit import Int, Pointer, Var
from tilework.layout import MemoryDesc, f32, s32, s64
from tilework.runtime.calls import ARENA
from tilework.runtime.steps import Address, PlainKernel, Step, program
from tilework.specs.resampling import TAPS
from tilework.specs.spec import Spec
from tilework.specs.window_gradients import ResamplingBackwardSpec

_CYCLES_PER_SAMPLE = 10


class _Lists(NamedTuple):
    """For each input the number of its first entry, and then the entries: an output and its weight."""

    starts: Pointer
    inputs: Int

    @staticmethod
    def nbytes(inputs: int, entries: int) -> int:
        return jit.known(jit.round_up((inputs + 2 + entries) * jit.WORD, jit.CACHE_LINE))

    def entry(self, number: Int) -> Pointer:
        return self.starts.word(self.inputs + 2).word(number)


@dataclass(frozen=True)
class _Sorting(PlainKernel):
    """A counting sort. Each start is moved on as its entries are placed, and ends as the next one's."""

    taps: int
    name = "resample_readers"
    template = TableKernel.template, jit.ADDRESS

    def _samples(self, table: Table) -> Iterator[tuple[Int, Sample]]:
        for output in jit.loop(table.outputs):
            for sample in samples.read(table.start + output * s32.itemsize, table.pitch, self.taps):
                yield output, sample._replace(input=sample.input.cast(s64))

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, frame: Pointer) -> None:
            table, starts = jit.fetch(self.template, parameters)
            for index in jit.loop(table.inputs + 2):
                starts.word(index).store(0)
            for _, sample in self._samples(table):
                count = starts.word(sample.input + 2)
                count.store(count.load() + 1)
            total = Var(0)
            for index in jit.loop(table.inputs + 2):
                total.value += starts.word(index).load()
                starts.word(index).store(total.value)
            for output, sample in self._samples(table):
                number = starts.word(sample.input + 1).load()
                starts.word(sample.input + 1).store(number + 1)
                place = _Lists(starts, table.inputs).entry(number)
                place.store(narrow(output))
                if sample.weight is not None:
                    (place + s32.itemsize).store(sample.weight)


@dataclass(frozen=True)
class _FromLists(Gather):
    """Its views are the lists, for the axes that have them."""

    has_weights: bool

    def readers(self, nest: Nest, axis: int, position: Int) -> Iterator[Reader]:
        if nest.axes[axis].is_plain:
            yield Reader(position)
            return
        view = nest.own[sum(not earlier.is_plain for earlier in nest.axes[:axis])]
        lists = _Lists(view.base, nest.axes[axis].outputs)
        for number in jit.loop(lists.starts.word(position).load(), lists.starts.word(position + 1).load()):
            place = lists.entry(number)
            weight = (place + s32.itemsize).load(f32) if self.has_weights else None
            yield Reader(place.load(s32).cast(s64), weight)


def _rules(spec: Spec) -> Rules:
    assert isinstance(spec, ResamplingBackwardSpec)
    return {axis: Reverse(Sampling()) for axis in spec.forward.axes}


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, ResamplingBackwardSpec)
    forward, steps, lists, arena = spec.forward, list[Step](), list[Tensor](), arena_end(tensors)
    taps = TAPS[forward.algorithm]
    for axis in forward.axes:
        step, arena = table_step(forward, axis, arena, target)
        table, entries = step.parameters, step.parameters.outputs * taps
        sorting = program(_Sorting(taps), target)
        steps += [step, Step(sorting, (table, Address(ARENA, arena)), entries * _CYCLES_PER_SAMPLE)]
        lists.append(Tensor(ARENA, MemoryDesc((), s64), arena))
        arena += _Lists.nbytes(table.inputs, entries)
    operator = _FromLists(f"unsample_{forward.algorithm}", has_weights=taps > 1)
    work = Work(operator, _rules(spec), tensors["diff_dst"], tensors["diff_src"], COPY, own=lists)
    return Schedule(steps + plan.window_steps(work, target), arena)


IMPLEMENTATIONS = plan.implementations("window", _rules, _schedule)
