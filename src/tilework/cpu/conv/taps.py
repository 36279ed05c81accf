"""Packs weights whose taps are innermost, as PyTorch's are. Training does so twice in every step.

A reorder would fill a vector with one tap of many channels by gathering. Here all the taps of each channel
are one short load, and a transpose sorts them.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu import sharing
from tilework.cpu.tensors import Tensor, view_of
from tilework.jit import ADDRESS, Dot, Int, Pointer, Value, View, loop
from tilework.layout import RUNTIME, f32, s32, sizes
from tilework.runtime.steps import Address, Frame, PlainKernel, Step, program

_LONGEST_SPAN = 32  # elements from the first tap to the last
_INPUTS_PER_TASK = 64
_AHEAD = 8  # input channels, to prefetch
_CYCLES_PER_VECTOR = 8


class _Weights(NamedTuple):
    groups: Int
    panels: Int  # in each group
    inputs: Int
    given: View  # [group, output, input], at the tap that lies first
    packed: Pointer  # by group, panel, tap, input and column


@dataclass(frozen=True)
class _PackTaps(PlainKernel):
    template: _Weights
    dot: Dot
    columns: int  # of a panel
    offsets: tuple[int, ...]  # of each tap, in elements

    @property
    def name(self) -> str:
        return f"pack_taps_{self.template.given.dtype}_{self.dot.b}"

    def cycles(self, w: _Weights, lanes: int) -> Int:
        return (
            w.groups * w.panels * w.inputs * (self.columns // lanes * len(self.offsets) * _CYCLES_PER_VECTOR)
        )

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, place: Pointer) -> None:
            w, frame = jit.fetch(self.template, parameters), Frame(place)
            threads = sharing.threads_for(self.cycles(w, jit.target().lanes), frame.threads)
            tasks = w.groups * w.panels * jit.ceil_div(w.inputs, _INPUTS_PER_TASK)

            @frame.parallel(tasks, threads, self.template, w)
            def pack(w: _Weights, task: Value, thread: Value) -> None:
                parts = jit.ceil_div(w.inputs, _INPUTS_PER_TASK)
                self._pack(w, task // parts, task % parts * _INPUTS_PER_TASK)

    def _pack(self, w: _Weights, panel: Value, first: Value) -> None:
        dot, lanes, row = self.dot, jit.target().lanes, self.columns * self.dot.b.itemsize
        given = w.given.at(panel // w.panels, panel % w.panels * self.columns, 0)
        slab = w.inputs * row
        packed = View(w.packed + panel * len(self.offsets) * slab, dot.b, (slab, row, dot.b.itemsize))
        for k in loop(first, jit.minimum(first + _INPUTS_PER_TASK, w.inputs), dot.depth):
            for column in loop(0, self.columns, lanes):
                by_input = [self._taps(given.at(column, k + i)) for i in range(dot.depth)]
                for tap, values in enumerate(zip(*by_input, strict=True)):
                    narrow = [jit.convert(value, dot.b) for value in values]
                    packed.at(tap, k, column * dot.depth).store(jit.interleave(narrow))

    def _taps(self, channels: View) -> list[Value]:
        """For each tap, a vector of output channels."""
        lanes, dtype, span = jit.target().lanes, channels.dtype, max(self.offsets) + 1
        runs = [View(channels.at(lane, 0).base, dtype, (dtype.itemsize,)) for lane in range(lanes)]
        for lane in range(lanes):
            channels.at(lane, _AHEAD).base.prefetch(2)
        found: list[Value] = []
        for start in range(0, span, lanes):
            loaded = [run.at(start).load(lanes, span - start) for run in runs]
            found += jit.transpose([x if dtype is f32 else x.cast(s32) for x in loaded])
        return [found[offset] if dtype is f32 else found[offset].cast(dtype) for offset in self.offsets]


def packing_step(weights: Tensor, out: Tensor, dot: Dot, columns: int, target: jit.Target) -> Step | None:
    """For [groups, outputs, inputs, depth, height, width], if channels fill whole panels and dot steps."""
    desc = weights.desc
    if not (desc.dtype.is_float and dot.b.is_float) or sizes.mentions_symbols((desc.shape, desc.strides)):
        return None
    (groups, outputs, inputs, *kernel), strides = desc.shape, desc.strides[3:]
    offsets = [
        *map(
            sum, itertools.product(*([i * s for i in range(n)] for n, s in zip(kernel, strides, strict=True)))
        )
    ]
    first, span = min(offsets), max(offsets) - min(offsets) + 1
    if (
        outputs % columns
        or inputs % dot.depth
        or span > _LONGEST_SPAN
        or min(map(abs, desc.strides[1:3])) < max(span, 2)
    ):
        return None
    given = view_of(weights._replace(desc=desc.with_offset(desc.offset + first)))
    w = _Weights(
        groups,
        outputs // columns,
        inputs,
        given._replace(strides=given.strides[:3]),
        Address(out.buffer, out.start),
    )
    template = _Weights(RUNTIME, RUNTIME, RUNTIME, View(ADDRESS, desc.dtype, (RUNTIME,) * 3), ADDRESS)
    pack = _PackTaps(template, dot, columns, tuple(offset - first for offset in offsets))
    return Step(program(pack, target), w, jit.known(pack.cycles(w, target.lanes)))
