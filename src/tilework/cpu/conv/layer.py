"""A convolution or deconvolution as ordinary convolutions over three axes."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from tilework import jit
from tilework.cpu.conv.problem import Sweep
from tilework.cpu.implementation import require
from tilework.jit import Dot
from tilework.layout import RUNTIME, DataType, bf16, f32, s8, u8
from tilework.specs.convolution import ConvolutionSpec, DeconvolutionSpec
from tilework.specs.window import MAX_RANK, Slide

_TYPICAL_BATCH, _TYPICAL_SIZE = 1, 28  # what the cost model takes an open size for
_MOST_PHASES = 1 << 16  # each is a step, which takes about a millisecond to plan

Taps = tuple[range, ...]  # along each axis, places in the given kernel in the order in which they are used


class Filter(NamedTuple):
    """What the prepared weights depend on, besides the method."""

    groups: int
    inputs: int  # channels in each group
    outputs: int
    dtype: DataType  # of the weights as they are given
    transposed: bool
    has_gaps: bool  # whether some phases have no taps
    parts: tuple[Taps, ...]  # the kernels of the phases, each of them once


class Phase(NamedTuple):
    """The convolution that gives every `spacing`th output from `first` on."""

    first: tuple[int, ...]
    spacing: tuple[int, ...]
    taps: Taps
    axes: tuple[Sweep, ...]

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(map(len, self.taps))


class Layer(NamedTuple):
    """All that the choice of a method depends on."""

    filter: Filter
    rank: int
    slides: tuple[Slide, ...]  # always three
    batch: int
    phases: tuple[Phase, ...]
    dot: Dot
    offsets_by_channel: bool  # whether the zero points of src differ
    sums_src: bool  # whether the weights have zero points, which multiply the sum of each window
    copies_src: bool  # whether src is in a layout that no method reads in place

    @classmethod
    def of(cls, spec: ConvolutionSpec, target: jit.Target) -> Layer:
        src, dst, slides = spec["src"], spec["dst"], spec.window.in_3d()
        transposed = isinstance(spec, DeconvolutionSpec)
        if transposed:
            count = math.prod(min(s.stride, n) for s, n in zip(slides, _image(dst.shape), strict=True))
            require(count <= _MOST_PHASES, f"the stride spans {count} positions, more than {_MOST_PHASES}")
        along = [
            (_transposed_phases if transposed else _one_phase)(slide, inputs, outputs)
            for slide, inputs, outputs in zip(slides, _image(src.shape), _image(dst.shape), strict=True)
        ]
        phases = tuple(Phase(*zip(*choice, strict=True)) for choice in itertools.product(*along))
        parts = itertools.product(*map(_tap_classes, slides)) if transposed else [phases[0].taps]
        has_gaps = transposed and any(len(_tap_classes(slide)) < slide.stride for slide in slides)
        # Prepared weights outlive a plan, so their size cannot depend on its symbols.
        inputs, outputs = (int(desc.shape[1]) // spec.groups for desc in (src, dst))
        dtype = weights_type(spec)
        return cls(
            Filter(spec.groups, inputs, outputs, dtype, transposed, has_gaps, tuple(parts)),
            spec.window.rank,
            slides,
            _TYPICAL_BATCH if src.shape[0] == RUNTIME else src.shape[0],
            phases,
            _dot(spec, target),
            offsets_by_channel="src_zero_points" in spec.descs and spec["src_zero_points"].size > 1,
            sums_src="weights_zero_points" in spec.descs or (dtype is u8 and not src.dtype.is_float),
            copies_src=not (src.is_any or (src.is_plain and (src.shape[1] == 1 or src.strides[1] == 1))),
        )

    def pixels(self, phase: Phase) -> int:
        return self.batch * math.prod(jit.known(axis.outputs) for axis in phase.axes)


def weights_type(spec: ConvolutionSpec) -> DataType:
    return spec.form.dtype if spec.form else spec["weights"].dtype


def _dot(spec: ConvolutionSpec, target: jit.Target) -> Dot:
    types = spec["src"].dtype, weights_type(spec)
    if not types[0].is_float:
        return jit.choose_dot(target, u8, s8)
    if not types[1].is_float:  # bytes are exact in every float type
        types = types[0], types[0]
    may_round = spec.attr.fpmath in ("bf16", "any") and {*types} <= {f32, bf16}
    return jit.choose_dot(target, *((bf16, bf16) if may_round else types))


def _image(shape: tuple[int, ...]) -> tuple[int, ...]:
    sizes = (_TYPICAL_SIZE if size == RUNTIME else size for size in shape[2:])
    return (*(1,) * (MAX_RANK + 2 - len(shape)), *sizes)


_AxisPhase = tuple[int, int, range, Sweep]


def _one_phase(slide: Slide, inputs: int, outputs: int) -> list[_AxisPhase]:
    sweep = Sweep(inputs, outputs, slide.kernel, slide.stride, slide.dilation, slide.before)
    return [(0, 1, range(slide.kernel), sweep)]


def _tap_classes(slide: Slide) -> list[range]:
    """The taps of a deconvolution that write to the same outputs, the last first."""
    period = slide.stride // math.gcd(slide.stride, slide.dilation)
    return [range(first, slide.kernel, period)[::-1] for first in range(min(period, slide.kernel))]


def _transposed_phases(slide: Slide, inputs: int, outputs: int) -> list[_AxisPhase]:
    """Tap k of input i goes to output i * stride + k * dilation - before."""
    _, stride, dilation, before, _ = slide
    taps_by_output = {(taps[0] * dilation - before) % stride: taps for taps in _tap_classes(slide)}
    phases = []
    for first in range(stride if stride <= outputs else outputs):
        taps = taps_by_output.get(first, range(0))
        reach = (taps[0] * dilation - before - first) // stride if taps else 0
        count = (outputs - first + stride - 1) // stride
        sweep = Sweep(inputs, count, len(taps), 1, dilation // math.gcd(stride, dilation), reach)
        phases.append((first, stride, taps, sweep))
    return phases
