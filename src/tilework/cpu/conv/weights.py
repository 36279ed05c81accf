"""Prepared weights: the phases' kernels one after another, each as its method wants it."""

from __future__ import annotations

from typing import NamedTuple

from tilework import jit
from tilework.cpu.blocks import COPY
from tilework.cpu.conv.direct.method import Direct
from tilework.cpu.conv.layer import Filter, Taps
from tilework.cpu.conv.method import Arena, Method
from tilework.cpu.conv.winograd.method import Winograd
from tilework.cpu.mapping import map_steps
from tilework.cpu.tensors import Tensor
from tilework.layout import DataType, MemoryDesc
from tilework.runtime.steps import Step
from tilework.specs.window import MAX_RANK


class Form(NamedTuple):
    filter: Filter
    method: Method

    def __str__(self) -> str:
        return self.method.name

    @property
    def dtype(self) -> DataType:
        return self.filter.dtype

    def starts(self) -> tuple[dict[Taps, int], int]:
        """The byte at which each kernel starts, and that at which the last ends."""
        starts, end = {}, 0
        for taps in self.filter.parts:
            starts[taps] = end
            end += (
                self.method.elements(self.filter, tuple(map(len, taps))) * self.method.weights_type.itemsize
            )
        return starts, end

    @property
    def desc(self) -> MemoryDesc:
        """A layer's two directions often need equally many bytes, and one must not pass for the other."""
        dtype = self.method.weights_type
        size = self.starts()[1] // dtype.itemsize
        return MemoryDesc((1, size) if self.filter.transposed else (size,), dtype)

    def lossless_part(self, weights: MemoryDesc) -> MemoryDesc | None:
        if not isinstance(self.method, Winograd) or len(self.filter.parts) != 1:
            return None
        plain = self._replace(method=self.method.plain)
        layout = plain.as_layout(weights)
        return layout and layout.with_offset(self.desc.size - plain.desc.size)

    def as_layout(self, weights: MemoryDesc) -> MemoryDesc | None:
        """The same bytes as a blocked layout of the weights, if they are one."""
        method, filter = self.method, self.filter
        if not isinstance(method, Direct) or filter.groups > 1 or filter.transposed:
            return None
        is_same = method.keeps_shape(filter.inputs) and method.weights_type is filter.dtype
        return method.layout(weights) if is_same else None

    def prepare(self, given: Tensor, out: Tensor, arena: Arena, target: jit.Target) -> list[Step]:
        if given.desc.size == 0:
            return []
        steps = []
        if not given.desc.is_plain or self._is_faster_by_taps(given.desc, target):
            plain = arena.take(given.desc.with_layout("axb"))
            steps, given = map_steps(COPY, plain, [given], target), plain
        for taps, start in self.starts()[0].items():
            part = given._replace(desc=self._part(given.desc, taps))
            steps += self.method.prepare(part, out._replace(start=out.start + start), arena)
        return steps

    def _is_faster_by_taps(self, weights: MemoryDesc, target: jit.Target) -> bool:
        """With the taps innermost, neither one phase's taps nor the channels of a dot step are neighbours."""
        direct = self.method.plain if isinstance(self.method, Winograd) else self.method
        parts = (self._part(weights, taps) for taps in self.filter.parts)
        if isinstance(direct, Direct) and all(map(direct.tap_packer, parts)):
            return False
        is_innermost = weights.shape[1] >= target.lanes and weights.strides[1] > 1
        return is_innermost and (len(self.filter.parts) > 1 or self.method.weights_type.bits < 32)

    def _part(self, weights: MemoryDesc, taps: Taps) -> MemoryDesc:
        """Some taps of plain weights, as [groups, outputs, inputs, depth, height, width]."""
        groups, inputs, outputs, *_ = self.filter
        first, second, *spatial = weights.strides
        channels = (
            (inputs * first, second, first) if self.filter.transposed else (outputs * first, first, second)
        )
        along = list(zip(taps, [0] * (MAX_RANK - len(spatial)) + spatial, strict=True))
        return MemoryDesc(
            (groups, outputs, inputs, *map(len, taps)),
            weights.dtype,
            (*channels, *(places.step * stride * (len(places) > 1) for places, stride in along)),
            offset=weights.offset + sum(places.start * stride for places, stride in along),
        )
