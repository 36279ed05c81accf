"""Depthwise convolution on the window skeleton: each output channel filters one input channel."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilework import jit
from tilework.cpu.implementation import Implementation, Schedule, Tensors, require, require_types, staged
from tilework.cpu.tensors import Tensor
from tilework.cpu.window import plan
from tilework.cpu.window.axes import Repeat
from tilework.cpu.window.plan import CHANNELS, Rules, Work
from tilework.cpu.window.shapes import tile_shape, unrolled
from tilework.cpu.window.taps import Read, Reading, Sums, Windows
from tilework.cpu.window.tiles import Band, Nest, Shape, Tile
from tilework.jit import Int, Value
from tilework.layout import DataType, MemoryDesc, bf16, f16, f32, s8, s32, u8
from tilework.specs.convolution import ConvolutionSpec, DeconvolutionSpec
from tilework.specs.spec import Spec

_EXACT_IN_F32 = 2**24 // 255**2  # so many products of bytes add up without rounding
_WIDEST = 14  # columns: more share few more loads
_HELD_WEIGHTS = 12  # a kernel with more is bound by arithmetic, and gains nothing from rolling
_ZERO_POINTS = "src_zero_points", "weights_zero_points"


@dataclass(frozen=True)
class _Filter:
    """Its views are the weights at the first tap, and then the zero points that it names."""

    total: DataType
    zero_points: tuple[str, ...]
    name = "depthwise"

    def shape(self, template: Nest, target: jit.Target) -> Shape:
        """The registers hold a total for each column, a row of the kernel, and a few inputs."""
        rule = unrolled(template.axes[-2])
        weights = min(rule.kernel if rule else 1, target.registers // 2)
        widest, tallest = min(target.registers - weights - 4, _WIDEST), _HELD_WEIGHTS // weights
        return tile_shape(template, target, target.lanes, widest, tallest)

    def compute(self, band: Band) -> None:
        windows = Windows(band)
        for tile in band.tiles():
            self._filter(windows, tile)

    def _filter(self, windows: Windows, tile: Tile) -> None:
        nest, (weights, *others) = tile.nest, tile.nest.own
        offsets = {
            name: [jit.convert(value, self.total) for value in tile.load(view)]
            for name, view in zip(self.zero_points, others, strict=True)
        }
        src_offsets, weights_offsets = map(offsets.get, _ZERO_POINTS)
        by_column = not jit.is_constant(weights.strides[-2], 0)

        def load(column: int, *tap: Int) -> Value:
            first = tile.at(weights, column)
            place = first._replace(strides=nest.pitches).at(*tap).base
            value = jit.convert(first._replace(base=place).load(tile.lanes, tile.left), self.total)
            return value - weights_offsets[column] if weights_offsets else value

        held = {}  # by row, column and tap in the strip
        if windows.rolls:
            down, across = (range(axis.rule.kernel) for axis in nest.axes[-3:-1])  # type: ignore[union-attr]
            held = {(y, 0, x, 0): load(0, y, x, 0) for y in down for x in across}

        def add(reads: Iterator[Read], rows: Sequence[Sums]) -> None:
            loaded = dict(held)
            for read in reads:
                for (totals, (*outer, across, along)), (column, (x, lane)) in itertools.product(
                    rows, read.uses
                ):
                    key = jit.known(outer[-1]) if windows.rolls else 0, column * by_column, x, lane
                    if key not in loaded:
                        loaded[key] = load(key[1], *outer, across + x, along + lane)
                    totals[column].value = self._add_product(totals[column].value, read.value, loaded[key])

        reading = Reading(self.total, zero_points=src_offsets or ())
        for row, totals in windows.fold(tile, reading, add, tile.width):
            row.finish(
                totals, jit.convert_flushing if weights.dtype is bf16 else jit.convert
            )  # as products do

    def _add_product(self, total: Value, a: Value, b: Value) -> Value:
        return jit.multiply_add(a, b, total) if self.total is f32 else total + a * b


def _rules(spec: ConvolutionSpec) -> Rules:
    multiplier = spec["dst"].shape[CHANNELS] // spec.groups
    return dict(enumerate(spec.window.axes, start=2)) | (
        {CHANNELS: Repeat(multiplier)} if multiplier > 1 else {}
    )


def _check_quantization(spec: ConvolutionSpec) -> None:
    """Scales and zero points may vary with the output channel, and dst's with anything."""
    is_multiplied = CHANNELS in _rules(spec)
    for name, how in spec.attr.quantization:
        axes = {"src": 0 if is_multiplied else 1 << CHANNELS, "weights": 1, "dst": -1}[name]
        is_simple = not how.mask & ~axes and all(size == 1 for size in how.groups)
        require(is_simple, f"the {how.field} of {name} vary within an output channel")


def _accept(spec: Spec, target: jit.Target) -> Spec:
    assert isinstance(spec, ConvolutionSpec)
    src, weights = spec["src"], spec["weights"]
    require(not isinstance(spec, DeconvolutionSpec), "it is transposed")
    require(spec.form is None, "the weights were prepared for another implementation")
    require(spec.groups == src.shape[CHANNELS], "a group has several input channels")
    require(spec.groups > 1 or spec["dst"].shape[CHANNELS] < target.lanes, "all outputs share one input")
    require(spec.algorithm in ("auto", "direct"), "another algorithm was asked for")
    require(0 not in src.shape[2:], "the image is all padding")
    require_types(spec, ("src", "weights"), (f32, bf16, f16) if src.dtype.is_float else (s8, u8))
    _check_quantization(spec)
    by_taps = weights.with_layout("b" + "cde"[: spec.window.rank] + "a")
    accepted = plan.accept_layouts(spec.replace(weights=by_taps), lambda: _rules(spec), target)
    if weights.is_any or weights == by_taps:
        return accepted
    by_channels = not accepted.is_runtime and plan.lane_axis(accepted["src"], accepted["dst"]) == CHANNELS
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
    is_real = weights.dtype.is_float or spec.window.taps <= _EXACT_IN_F32
    epilogue, names = spec.epilogue([name for name in ("src_scales", "weights_scales") if name in spec.descs])
    work = Work(
        _Filter(f32 if is_real else s32, zero_points),
        _rules(spec),
        tensors["src"],
        tensors["dst"],
        epilogue,
        operands=[against_dst(name) for name in names],
        own=[tensors["weights"]._replace(desc=first_tap), *map(against_dst, zero_points)],
        pitches=(0, 0, *weights.byte_strides[2:]),
    )
    return Schedule(plan.window_steps(work, target))


_DEPTHWISE = Implementation("depthwise", _accept, _schedule)
IMPLEMENTATIONS = _DEPTHWISE, staged(_DEPTHWISE)
