"""Winograd's method for strided convolutions of few channels, such as a network's first.

The pixels under one stride count as the channels of one larger pixel, over which a smaller kernel slides
with stride 1. With the padding written out that is only a view: a row's pixels are neighbouring channels,
and the rows are taps along the depth.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilework import jit
from tilework.cpu.blocks import COPY, ZERO
from tilework.cpu.conv.layer import Filter, Layer
from tilework.cpu.conv.method import Arena, Margins
from tilework.cpu.conv.problem import Problem, Sweep
from tilework.cpu.conv.winograd import method as winograd
from tilework.cpu.implementation import require
from tilework.cpu.mapping import map_steps
from tilework.cpu.tensors import Tensor
from tilework.expr import Expr
from tilework.layout import DataType, MemoryDesc, f32
from tilework.runtime.steps import Step

Strides = tuple[int, int]


def _kernel(kernel: tuple[int, ...], strides: Strides) -> tuple[int, int, int]:
    return strides[0], -(-kernel[1] // strides[0]), -(-kernel[2] // strides[1])


def _axes(axes: tuple[Sweep, ...], strides: Strides) -> tuple[Sweep, ...]:
    kernel = _kernel(tuple(jit.known(axis.kernel) for axis in axes), strides)
    along = zip(axes, kernel, strict=True)
    return tuple(Sweep(axis.outputs + taps - 1, axis.outputs, taps, 1, 1, 0) for axis, taps in along)


def _filter(filter: Filter, strides: Strides) -> Filter:
    parts = (tuple(map(range, _kernel(tuple(map(len, filter.parts[0])), strides))),)
    return filter._replace(inputs=filter.inputs * strides[1], parts=parts)


def _layer(layer: Layer, strides: Strides) -> Layer:
    filter, (phase,) = _filter(layer.filter, strides), layer.phases
    phase = phase._replace(taps=filter.parts[0], axes=_axes(phase.axes, strides))
    return layer._replace(filter=filter, phases=(phase,))


@dataclass(frozen=True)
class SpaceToDepth:
    inner: winograd.Winograd
    strides: Strides
    weights_type = f32

    @property
    def name(self) -> str:
        return self.inner.name

    def src_type(self, given: DataType) -> DataType:
        return given

    def margins(self, layer: Layer) -> Margins:
        slides = layer.slides[-layer.rank :]
        return [(slide.before, max(slide.after, 0) + -slide.kernel % slide.stride) for slide in slides]

    def cycles(self, layer: Layer) -> int:
        return self.inner.cycles(_layer(layer, self.strides))

    def elements(self, filter: Filter, kernel: tuple[int, ...]) -> int:
        return self.inner.elements(_filter(filter, self.strides), _kernel(kernel, self.strides))

    def prepare(self, weights: Tensor, out: Tensor, arena: Arena) -> list[Step]:
        """Zeros make the kernel up to whole strides."""
        shape, (down, across), target = weights.desc.shape, self.strides, self.inner.target
        (_, outputs, inputs), (_, height, width) = shape[:3], _kernel(shape[3:], self.strides)
        padded = arena.take(MemoryDesc((1, outputs, inputs, 1, height * down, width * across), f32, "abdefc"))
        steps = map_steps(ZERO, padded, [], target)
        steps += map_steps(
            COPY, padded._replace(desc=padded.desc.submemory(shape, [0] * 6)), [weights], target
        )
        joined = MemoryDesc((1, outputs, across * inputs, down, height, width), f32, "abedfc")
        return steps + self.inner.prepare(padded._replace(desc=joined), out, arena)

    def step(self, p: Problem, epilogue: Expr) -> Step:
        (batch, _, row, pixel, channel), (down, across), (_, height, width) = (
            p.src.strides,
            self.strides,
            p.axes,
        )
        viewed = p._replace(
            axes=_axes(p.axes, self.strides),
            inputs=p.inputs * across,
            src=p.src._replace(strides=(batch, row, down * row, across * pixel, channel)),
            true_kernel=(height.kernel, width.kernel * p.inputs),
        )
        return self.inner.step(viewed, epilogue)


def methods(layer: Layer, target: jit.Target) -> list[SpaceToDepth]:
    filter, (_, height, width) = layer.filter, layer.slides
    strides = height.stride, width.stride
    require(
        max(strides) > 1 and filter.inputs < target.lanes, "there is no stride, or there are many channels"
    )
    require(
        layer.rank <= 2 and filter.groups == 1 and not filter.transposed, "it is 3-D, grouped or transposed"
    )
    for slide in (height, width):
        require(slide.dilation == 1, "it is dilated")
        is_modest = slide.before >= 0 and slide.kernel >= max(slide.before, slide.after, slide.stride)
        require(is_modest, "the padding crops, or it or the stride is larger than the kernel")
    return [SpaceToDepth(inner, strides) for inner in winograd.methods(_layer(layer, strides), target)]
