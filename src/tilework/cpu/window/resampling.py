"""Resampling on the window skeleton. Positions and weights are computed in the kernel, from any sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu.implementation import Tensors
from tilework.cpu.window import plan
from tilework.cpu.window.axes import Axis, Sampling, lane_numbers, narrow
from tilework.cpu.window.plan import Rules, Work
from tilework.cpu.window.tiles import Band, Nest, Shape, Tile
from tilework.jit import Int, Value, View
from tilework.layout import DataType, f32, s32, s64
from tilework.specs.resampling import TAPS, ResamplingSpec
from tilework.specs.spec import Spec

_MOST_VECTORS = 6  # that the inputs of one vector of outputs are picked from; beyond that a gather is faster
_EXACT_POSITIONS = 1 << 22  # up to here, f32 positions err by less than one input


class _Sample(NamedTuple):
    input: Int
    weight: Value | None = None


def _floor(x: Value) -> Value:
    whole = x.cast(s32)
    return jit.select(whole.cast(f32) > x, whole - 1, whole)


def _ceil(x: Value) -> Value:
    return -_floor(-x)


_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "floor": _floor,
    "ceil": _ceil,
    "round_prefer_ceil": lambda x: jit.select(x - _floor(x).cast(f32) >= 0.5, _floor(x) + 1, _floor(x)),
    "round_prefer_floor": lambda x: jit.select(x - _floor(x).cast(f32) > 0.5, _floor(x) + 1, _floor(x)),
}


def _blend(terms: Sequence[tuple[Value, Value | None]]) -> Value:
    (first, weight), *rest = terms
    total = first if weight is None else first * weight
    for value, weight in rest:
        assert weight is not None
        total = jit.multiply_add(value, weight, total)
    return total


@dataclass(frozen=True)
class _Interpolation:
    algorithm: str
    coordinates: str
    rounding: str
    cubic_a: float
    reach: int  # how many vectors hold all that a vector of outputs reads, or 0 if they are too many

    @property
    def name(self) -> str:
        return f"resample_{self.algorithm}"

    def shape(self, template: Nest, target: jit.Target) -> Shape:
        if not template.axes[-1].is_plain:
            return Shape(4, target.lanes)  # the columns share the positions of the lanes
        copies = self.algorithm == "nearest"
        return Shape(1, target.lanes * 4 // template.src.dtype.itemsize if copies else target.lanes)

    def _position(self, axis: Axis, output: Value) -> Value:
        assert isinstance(axis.rule, Sampling)
        o, inputs, outputs = (jit.as_value(n).cast(f32) for n in (output, axis.inputs, axis.outputs))
        if self.coordinates == "align_corners":
            return o * ((inputs - 1) / jit.maximum(outputs - 1, 1))
        step = inputs / outputs if axis.rule.scale is None else jit.constant(1 / axis.rule.scale, f32)
        if self.coordinates == "asymmetric":
            return o * step
        is_centred = self.coordinates == "half_pixel_symmetric" and axis.rule.scale is not None
        position = (o + 0.5) * step + ((inputs - outputs * step) * 0.5 - 0.5 if is_centred else -0.5)
        if self.coordinates == "pytorch_half_pixel":
            return position * jit.minimum(outputs - 1, 1)
        return position

    def _weights(self, t: Value) -> list[Value]:
        if self.algorithm == "linear":
            return [1 - t, t]
        a = self.cubic_a
        near = [(d * (a + 2) - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
        far = [d * a * (1 - d) * (1 - d) for d in (t, 1 - t)]
        return [far[0], *near, far[1]]

    def _samples(self, axis: Axis, output: Int) -> list[_Sample]:
        """For one output, or for a vector of 32-bit ones."""
        if axis.is_plain:
            return [_Sample(output)]
        output, last = jit.as_value(output), narrow(axis.inputs - 1)
        lowest = 0.0 if self.algorithm != "cubic" else -2.0
        x = jit.minimum(jit.maximum(self._position(axis, output), lowest), last.cast(f32) + 2)

        def existing(index: Value) -> Value:
            return jit.minimum(jit.maximum(index, 0), last).cast(output.dtype)

        if self.algorithm == "nearest":
            return [_Sample(existing(_ROUNDINGS[self.rounding](x)))]
        whole = _floor(x) if lowest else x.cast(s32)
        weights = enumerate(self._weights(x - whole.cast(f32)), start=1 - TAPS[self.algorithm] // 2)
        return [_Sample(existing(whole + tap), weight) for tap, weight in weights]

    def compute(self, band: Band) -> None:
        *outer, across, along = band.nest.axes
        rows = [self._samples(axis, output) for axis, output in zip(outer, band.row, strict=True)]
        columns = []
        for column in range(band.shape.columns):
            lines = []
            for corner in itertools.product(*rows, self._samples(across, band.column + column)):
                weights = [sample.weight for sample in corner if sample.weight is not None]
                line = band.nest.src.at(*(sample.input for sample in corner), 0)
                lines.append((line, math.prod(weights[1:], start=weights[0]) if weights else None))
            columns.append(lines)
        for tile in band.tiles():
            tile.finish([self._along_lanes(tile, along, lines) for lines in columns])

    def _along_lanes(self, tile: Tile, axis: Axis, lines: Sequence[tuple[View, Value | None]]) -> Value:
        """Blends the lines first, while they are whole vectors, and then picks each lane's inputs."""
        lanes, dtype = tile.lanes, tile.nest.src.dtype

        def blended(load: Callable[[View], Value]) -> Value:
            if self.algorithm == "nearest":
                return load(lines[0][0])
            return _blend([(jit.convert(load(line), f32), weight) for line, weight in lines])

        if axis.is_plain:
            return blended(lambda line: line.at(tile.lane).load(lanes, tile.count))
        samples = self._samples(axis, lane_numbers(lanes) + narrow(tile.lane))
        inputs = [jit.as_value(sample.input) for sample in samples]
        if self.reach:
            first = jit.extract(inputs[0], 0)
            starts = [first.cast(s64) + vector * lanes for vector in range(self.reach)]
            held = [blended(lambda line: line.at(s).load(lanes, axis.inputs - s)) for s in starts]  # noqa: B023
            picked = [_pick(held, each - first) for each in inputs]
        else:
            every = jit.first_lanes(lanes, lanes)
            offsets = [each.cast(s64) * tile.nest.src.strides[-1] for each in inputs]
            picked = [blended(lambda line: line.base.gather(dtype, o, every)) for o in offsets]  # noqa: B023
        return _blend([(value, sample.weight) for value, sample in zip(picked, samples, strict=True)])


def _pick(vectors: Sequence[Value], indices: Value) -> Value:
    """The lanes that `indices` name in vectors laid end to end, with their bits unchanged."""
    dtype: DataType = vectors[0].dtype
    words = [vector if dtype is f32 else vector.cast(s32).bitcast(f32) for vector in vectors]
    result = jit.permute(words[0], indices)
    for number, vector in enumerate(words[1:], start=1):
        result = jit.select(indices >= number * indices.lanes, jit.permute(vector, indices), result)
    return result if dtype is f32 else result.bitcast(s32).cast(dtype)


def _reach(spec: ResamplingSpec, lanes: int) -> int:
    axis = spec["src"].ndim - 1
    inputs, outputs, scale = spec["src"].shape[axis], spec["dst"].shape[axis], spec.scale(axis)
    if plan.lane_axis(spec["src"], spec["dst"]) != axis or axis not in spec.axes:
        return 0
    if inputs > _EXACT_POSITIONS or outputs > _EXACT_POSITIONS:
        return 0
    if spec.coordinates == "align_corners":
        inputs, outputs = inputs - 1, outputs - 1
    for vectors in range(1, _MOST_VECTORS + 1):
        room = vectors * lanes - TAPS[spec.algorithm] - 1  # between the first lane's position and the last's
        if (lanes - 1) * inputs <= room * outputs if scale is None else lanes - 1 <= room * scale:
            return vectors
    return 0


def _rules(spec: Spec) -> Rules:
    assert isinstance(spec, ResamplingSpec)
    return {axis: Sampling(spec.scale(axis)) for axis in spec.axes}


def _work(spec: Spec, tensors: Tensors, target: jit.Target) -> Work:
    assert isinstance(spec, ResamplingSpec)
    (epilogue, names), reach = spec.epilogue(), _reach(spec, target.lanes)
    interpolation = _Interpolation(spec.algorithm, spec.coordinates, spec.rounding, spec.cubic_a, reach)
    operands = [tensors[name] for name in names]
    return Work(interpolation, _rules(spec), tensors["src"], tensors["dst"], epilogue, operands)


RESAMPLING = plan.implementations("window", _rules, _work)
