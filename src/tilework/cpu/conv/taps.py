"""Packs weights whose taps are innermost, as PyTorch's are. Training does so twice in every step.

A reorder would fill a vector with one tap of many channels by gathering. Here all the taps of each channel
are one short load, and a transpose sorts them.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilework import jit
from tilework.cpu.conv.stage import Pieces
from tilework.cpu.tensors import Tensor, view_of
from tilework.jit import ADDRESS, Dot, Int, Pointer, Value, View, loop
from tilework.layout import RUNTIME, MemoryDesc, f32, s32, sizes
from tilework.runtime.steps import Address, Step, program

_LONGEST_SPAN = 32  # elements from the first tap to the last
_AHEAD = 8  # input channels, to prefetch
_CYCLES_PER_VECTOR = 8


class _Weights(NamedTuple):
    groups: Int
    panels: Int  # in each group
    inputs: Int
    given: View  # [group, output, input], at the tap that lies first
    packed: Pointer  # by group, panel, tap, input and column


@dataclass(frozen=True)
class PackTaps(Pieces[_Weights]):
    dot: Dot
    columns: int  # of a panel
    offsets: tuple[int, ...]  # of each tap from the one that lies first, in elements
    per_task = 64  # input channels

    @staticmethod
    def of(weights: MemoryDesc, dot: Dot, columns: int) -> PackTaps | None:
        """For [groups, outputs, inputs, depth, height, width], if channels fill whole panels and steps."""
        shape, strides = weights.shape, weights.strides
        if not (weights.dtype.is_float and dot.b.is_float) or sizes.mentions_symbols((shape, strides)):
            return None
        span = 1 + sum((size - 1) * abs(stride) for size, stride in zip(shape[3:], strides[3:], strict=True))
        is_innermost = span <= _LONGEST_SPAN and min(map(abs, strides[1:3])) >= max(span, 2)
        if shape[1] % columns or shape[2] % dot.depth or not is_innermost:
            return None
        offsets = [sum(map(operator.mul, tap, strides[3:])) for tap in np.ndindex(shape[3:])]
        template = _Weights(RUNTIME, RUNTIME, RUNTIME, View(ADDRESS, weights.dtype, (RUNTIME,) * 3), ADDRESS)
        return PackTaps(template, dot, columns, tuple(offset - min(offsets) for offset in offsets))

    def step(self, weights: Tensor, out: Tensor, target: jit.Target) -> Step:
        desc, packed = weights.desc, Address(out.buffer, out.start)
        given = view_of(weights._replace(desc=desc.with_offset(desc.offset - self.offsets[0])))
        groups, outputs, inputs = desc.shape[:3]
        w = _Weights(
            groups, outputs // self.columns, inputs, given._replace(strides=given.strides[:3]), packed
        )
        return Step(program(self, target), w, jit.known(self.cycles(w, target.lanes)))

    @property
    def name(self) -> str:
        return f"pack_taps_{self.template.given.dtype}_{self.dot.b}"

    def cycles(self, w: _Weights, lanes: int) -> Int:
        return (
            w.groups * w.panels * w.inputs * (self.columns // lanes * len(self.offsets) * _CYCLES_PER_VECTOR)
        )

    def extent(self, w: _Weights) -> tuple[Int, Int]:
        return w.groups * w.panels, w.inputs

    def run(self, w: _Weights, panel: Value, first: Value, stop: Int) -> None:
        dot, lanes, row = self.dot, jit.target().lanes, self.columns * self.dot.b.itemsize
        given = w.given.at(panel // w.panels, panel % w.panels * self.columns, 0)
        slab = w.inputs * row
        packed = View(w.packed + panel * len(self.offsets) * slab, dot.b, (slab, row, dot.b.itemsize))
        for k in loop(first, stop, dot.depth):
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
