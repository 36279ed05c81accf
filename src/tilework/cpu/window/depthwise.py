"""Depthwise convolution on the window skeleton: each output channel filters one input channel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from tilework import jit
from tilework.cpu.implementation import Implementation, Schedule, Tensors, require, require_types
from tilework.cpu.tensors import Tensor
from tilework.cpu.window import plan
from tilework.cpu.window.axes import SAME, Repeat, Reverse
from tilework.cpu.window.plan import CHANNELS, Rules, Work
from tilework.cpu.window.readers import Gather, Reader
from tilework.cpu.window.shapes import tile_shape, unrolled
from tilework.cpu.window.taps import Read, Reading, Sums, Windows
from tilework.cpu.window.tiles import Band, Nest, Shape, Tile
from tilework.jit import Dot, Int, Value
from tilework.layout import MemoryDesc, bf16, f16, f32, s8, s32, u8
from tilework.specs.convolution import ConvolutionSpec, DeconvolutionSpec
from tilework.specs.spec import Spec
from tilework.specs.window import Slide

_EXACT_IN_F32 = 2**24 // 255**2  # so many products of bytes add up without rounding
_WIDEST = 14  # columns: more share few more loads
_HELD_WEIGHTS = 15  # vectors: a kernel with more is bound by arithmetic, and gains nothing from rolling
_ZERO_POINTS = "src_zero_points", "weights_zero_points"


def _pack(taps: Sequence[Value]) -> Value:
    """Neighbouring taps side by side in each lane, as a dot step takes them."""
    if taps[0].dtype.bits == 32:
        return taps[0]
    if len(taps) > 2:  # in pairs, which neighbouring windows share
        return _pack(taps[:2]) | _pack(taps[2:]) << 16
    first, *second = (tap.bitcast(u8).cast(s32) if tap.dtype is s8 else tap.cast(s32) for tap in taps)
    return first | second[0] << taps[0].dtype.bits if second else first


def _add_products(dot: Dot, total: Value, a: Value, b: Value) -> Value:
    """The dot step, on as many registers as the vectors fill."""
    if total.lanes <= jit.target().lanes or dot.depth == 1:
        return dot.step(total, a, b)
    half = total.lanes // 2
    low, high = (
        _add_products(dot, *(jit.extract(v, first, half) for v in (total, a, b))) for first in (0, half)
    )
    return jit.pick([low, high], range(total.lanes))


_INTEGER_DOT = Dot("mul", s32, s32, s32, depth=1, step=lambda total, a, b: total + a * b)


@dataclass(frozen=True)
class _Filter:
    """Its views are the weights at the first tap, and then the zero points that it names."""

    dot: Dot  # one that is deeper than 1 takes so many taps along the columns at once
    zero_points: tuple[str, ...]
    name = "depthwise"

    def shape(self, template: Nest, target: jit.Target) -> Shape:
        """The registers hold a total for each column, a row of the kernel, and a few inputs."""
        rule = unrolled(template.axes[-2])
        weights = min(math.ceil((rule.kernel if rule else 1) / self.dot.depth), target.registers // 2)
        widest, tallest = min(target.registers - weights - 4, _WIDEST), _HELD_WEIGHTS // weights
        tallest *= target.registers > 2 * _HELD_WEIGHTS  # or else they cannot be held
        return tile_shape(template, target, target.lanes, widest, tallest)

    def compute(self, band: Band) -> None:
        windows = Windows(band)
        for tile in band.tiles():
            self._filter(windows, tile)

    def _filter(self, windows: Windows, tile: Tile) -> None:
        nest, dot, (weights, *others) = tile.nest, self.dot, tile.nest.own
        offsets = {
            name: [jit.convert(value, dot.total) for value in tile.load(view)]
            for name, view in zip(self.zero_points, others, strict=True)
        }
        src_offsets, weights_offsets = (offsets.get(name, []) for name in _ZERO_POINTS)
        by_column, kernel = (
            not jit.is_constant(weights.strides[-2], 0),
            (unrolled(nest.axes[-2]) or SAME).kernel,
        )

        def group(first: int) -> range:
            return range(first, min(first + dot.depth, kernel))

        def load(column: int, rows: Sequence[Int], across: Int, x: int, along: Int) -> Value:
            """The weights of the group of taps from `x` on."""
            origin, taps = tile.at(weights, column), []
            for tap in group(x):
                place = origin._replace(strides=nest.pitches).at(*rows, across + tap, along).base
                value = jit.convert(origin._replace(base=place).load(tile.lanes, tile.left), dot.b)
                taps.append(value - weights_offsets[column] if weights_offsets else value)
            return _pack(taps)

        held = {}  # by row, column, and first tap along the last two axes
        if windows.rolls:
            down = range(cast(Slide, nest.axes[-3].rule).kernel)
            held = {(y, 0, x, 0): load(0, [y], 0, x, 0) for y in down for x in range(0, kernel, dot.depth)}

        def add(reads: Iterator[Read], sums: Sequence[Sums]) -> None:
            loaded, inputs = dict(held), {}
            for read in reads:
                for column, (tap, lane) in read.uses:
                    inputs[column, tap], x = read.value, tap - tap % dot.depth
                    for totals, (*rows, across, along) in sums if tap == group(x)[-1] else ():
                        key = jit.known(rows[-1]) if windows.rolls else 0, column * by_column, x, lane
                        if key not in loaded:
                            loaded[key] = load(key[1], rows, across, x, along + lane)
                        packed = _pack([inputs[column, each] for each in group(x)])
                        totals[column].value = _add_products(dot, totals[column].value, packed, loaded[key])

        zero, reading = jit.constant(0, dot.total, tile.lanes), Reading(dot.a, zero_points=src_offsets)
        for row, totals in windows.fold(tile, reading, add, zero, tile.width):
            row.finish(totals, jit.convert_flushing if dot.a is bf16 else jit.convert)  # as that step does


@dataclass(frozen=True)
class _Transposed(Gather):
    """Its view is the weights at the first tap."""

    def factor(self, tile: Tile, readers: Sequence[Reader], column: int, taps: Sequence[Int]) -> Value:
        origin = tile.at(tile.nest.own[0], column)
        place = origin._replace(strides=tile.nest.pitches).at(*taps).base
        return jit.convert(origin._replace(base=place).load(tile.lanes, tile.left), f32)


def _is_gathered(spec: ConvolutionSpec) -> bool:
    """Without a stride, a deconvolution is a convolution with its kernel turned round."""
    return isinstance(spec, DeconvolutionSpec) and any(axis.stride > 1 for axis in spec.window.axes)


def _turned(slide: Slide) -> Slide:
    return slide._replace(before=slide.extent - 1 - slide.before, after=slide.extent - 1 - slide.after)


def _sums_in_f32(spec: ConvolutionSpec) -> bool:
    return spec["src"].dtype.is_float or spec.window.taps <= _EXACT_IN_F32


def _choose_dot(spec: ConvolutionSpec, target: jit.Target) -> Dot:
    """Packing taps into lanes pays where one instruction then multiplies them, and columns are pixels."""
    dot, across = jit.choose_dot(target, spec["src"].dtype, spec["weights"].dtype), spec.window.axes[-1]
    by_channels = plan.lane_axis(spec["src"], spec["dst"]) == CHANNELS and CHANNELS not in _rules(spec)
    has_offsets = any(name in spec.descs for name in _ZERO_POINTS)
    is_one_instruction = dot.depth > 1 and dot.is_single
    if is_one_instruction and target.has_masks and by_channels and not has_offsets and across.kernel > 1:
        return dot
    return jit.FLOAT_DOT if _sums_in_f32(spec) else _INTEGER_DOT


def _rules(spec: ConvolutionSpec) -> Rules:
    multiplier, slides = (
        spec["dst"].shape[CHANNELS] // spec.groups,
        dict(enumerate(spec.window.axes, start=2)),
    )
    if _is_gathered(spec):
        return {axis: Reverse(slide) for axis, slide in slides.items() if slide != SAME}
    if isinstance(spec, DeconvolutionSpec):
        return {axis: _turned(slide) for axis, slide in slides.items()}
    return slides | ({CHANNELS: Repeat(multiplier)} if multiplier > 1 else {})


def _check_quantization(spec: ConvolutionSpec) -> None:
    """Scales and zero points may vary with the output channel, and dst's with anything."""
    is_multiplied = CHANNELS in _rules(spec)
    for name, how in spec.attr.quantization:
        axes = {"src": 0 if is_multiplied else 1 << CHANNELS, "weights": 1, "dst": -1}[name]
        is_simple = not how.mask & ~axes and all(size == 1 for size in how.groups)
        require(is_simple, f"the {how.field} of {name} vary within an output channel")


def _check_transposed(spec: ConvolutionSpec) -> None:
    require(
        spec["dst"].shape[CHANNELS] == spec.groups > 1, "a group has several output channels, or there is one"
    )
    require(not spec.attr.quantization, "it is transposed, and has scales or zero points")
    require(_sums_in_f32(spec) or not _is_gathered(spec), "integers have too many taps to be summed in f32")


def _accept(spec: Spec, target: jit.Target) -> Spec:
    assert isinstance(spec, ConvolutionSpec)
    src, weights = spec["src"], spec["weights"]
    require(spec.form is None, "the weights were prepared for another implementation")
    require(spec.groups == src.shape[CHANNELS], "a group has several input channels")
    require(spec.groups > 1 or spec["dst"].shape[CHANNELS] < target.lanes, "all outputs share one input")
    require(spec.algorithm in ("auto", "direct"), "another algorithm was asked for")
    require(0 not in src.shape[2:], "the image is all padding")
    require_types(spec, ("src", "weights"), (f32, bf16, f16, s8, u8) if src.dtype.is_float else (s8, u8))
    if isinstance(spec, DeconvolutionSpec):
        _check_transposed(spec)
    _check_quantization(spec)
    by_taps = weights.with_layout("b" + "cde"[: spec.window.rank] + "a")
    accepted = plan.accept_layouts(spec.replace(weights=by_taps), lambda: _rules(spec), target)
    if weights.is_any or weights == by_taps:
        return accepted
    has_lanes = not accepted.is_runtime and accepted["dst"].size != 0
    by_channels = has_lanes and plan.lane_axis(accepted["src"], accepted["dst"]) == CHANNELS
    require(weights.is_plain, "the weights are blocked")
    require(not by_channels or plan.is_contiguous(weights, 0), "the weights' channels are not contiguous")
    return accepted.replace(weights=weights)


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, ConvolutionSpec)
    if spec["dst"].size == 0:
        return Schedule([])

    def against_dst(name: str) -> Tensor:
        return tensors[name]._replace(desc=spec.against_dst(name, spec[name]))

    weights, rank = spec["weights"], spec.window.rank
    strides = (weights.strides[0], *[0] * rank)
    first_tap = MemoryDesc((weights.shape[0], *[1] * rank), weights.dtype, strides, offset=weights.offset)
    zero_points = tuple(name for name in _ZERO_POINTS if name in spec.descs)
    epilogue, names = spec.epilogue([name for name in ("src_scales", "weights_scales") if name in spec.descs])
    start, pitches = tensors["weights"].start, weights.byte_strides[2:]
    if isinstance(spec, DeconvolutionSpec) and not _is_gathered(spec):
        start += sum((taps - 1) * pitch for taps, pitch in zip(spec.window.kernel, pitches, strict=True))
        pitches = tuple(-pitch for pitch in pitches)
    work = Work(
        _Transposed("depthwise_transposed")
        if _is_gathered(spec)
        else _Filter(_choose_dot(spec, target), zero_points),
        _rules(spec),
        tensors["src"],
        tensors["dst"],
        epilogue,
        operands=[against_dst(name) for name in names],
        own=[tensors["weights"]._replace(desc=first_tap, start=start), *map(against_dst, zero_points)],
        pitches=(0, 0, *pitches),
    )
    return Schedule(plan.window_steps(work, target))


IMPLEMENTATION = Implementation("depthwise", _accept, _schedule)
