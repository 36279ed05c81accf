"""Resampling on the window skeleton."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilework import jit
from tilework.cpu.implementation import Schedule, Tensors, arena_end
from tilework.cpu.tensors import Tensor
from tilework.cpu.window import plan, samples
from tilework.cpu.window.axes import Sampling
from tilework.cpu.window.plan import Rules, Work
from tilework.cpu.window.samples import Sample, Table, TableKernel
from tilework.cpu.window.shapes import whole_vectors
from tilework.cpu.window.tiles import Band, Nest, Shape, Tile
from tilework.jit import Int, Value, View
from tilework.layout import DataType, MemoryDesc, f32, s32, s64
from tilework.runtime.calls import ARENA
from tilework.runtime.steps import Address, Step, program
from tilework.specs.resampling import TAPS, ResamplingSpec
from tilework.specs.spec import Spec

_MOST_VECTORS = 6  # that the inputs of one vector of outputs are picked from; beyond that a gather is faster
_EXACT_POSITIONS = 1 << 22  # up to here, f32 positions err by less than one input


def _blend(terms: Sequence[tuple[Value, Value | None]]) -> Value:
    (first, weight), *rest = terms
    total = first if weight is None else first * weight
    for value, weight in rest:
        assert weight is not None
        total = jit.multiply_add(value, weight, total)
    return total


@dataclass(frozen=True)
class _Interpolation:
    """Its views are the tables of samples, for the axes that have them."""

    algorithm: str
    reach: int  # how many vectors hold all that a vector of outputs reads, or 0 if they are too many

    @property
    def name(self) -> str:
        return f"resample_{self.algorithm}"

    def shape(self, template: Nest, target: jit.Target) -> Shape:
        if not template.axes[-1].is_plain:
            return Shape(4, target.lanes)  # the columns share the positions of the lanes
        lanes = target.lanes * (4 // template.src.dtype.itemsize if self.algorithm == "nearest" else 1)
        pixel = jit.known(template.src.strides[-2])
        for vectors in (2, 4) if target.has_masks else (2,):
            if 0 <= pixel <= vectors * lanes * template.src.dtype.itemsize:
                return Shape(8 // vectors, vectors * lanes)  # few channels leave too little work for a loop
        return Shape(2, lanes * whole_vectors(template, target, lanes))

    def _samples(self, nest: Nest, axis: int, output: Int, lanes: int = 1) -> list[Sample]:
        if nest.axes[axis].is_plain:
            return [Sample(jit.as_value(output))]
        table = nest.own[sum(not earlier.is_plain for earlier in nest.axes[:axis])]
        return samples.read(
            table.base + output * s32.itemsize, nest.pitches[axis], TAPS[self.algorithm], lanes
        )

    def compute(self, band: Band) -> None:
        nest, columns = band.nest, []
        rows = [self._samples(nest, axis, output) for axis, output in enumerate(band.row)]
        for column in range(band.shape.columns):
            lines = []
            for corner in itertools.product(*rows, self._samples(nest, -2, band.column + column)):
                weights = [jit.splat(s.weight, band.shape.lanes) for s in corner if s.weight is not None]
                line = nest.src.at(*(sample.input.cast(s64) for sample in corner), 0)
                lines.append((line, math.prod(weights[1:], start=weights[0]) if weights else None))
            columns.append(lines)
        for tile in band.tiles():
            along = self._samples(nest, -1, tile.lane, tile.lanes)
            tile.finish([self._along_lanes(tile, along, lines) for lines in columns])

    def _along_lanes(
        self, tile: Tile, along: Sequence[Sample], lines: Sequence[tuple[View, Value | None]]
    ) -> Value:
        """Blends the lines first, while they are whole vectors, and then picks each lane's inputs."""
        axis, lanes, dtype = tile.nest.axes[-1], tile.lanes, tile.nest.src.dtype

        def blended(load: Callable[[View], Value]) -> Value:
            if self.algorithm == "nearest":
                return load(lines[0][0])
            return _blend([(jit.convert(load(line), f32), weight) for line, weight in lines])

        if axis.is_plain:
            return blended(lambda line: line.at(tile.lane).load(lanes, tile.left))
        inputs = [sample.input for sample in along]
        if self.reach:
            first = jit.extract(inputs[0], 0)
            starts = [first.cast(s64) + vector * lanes for vector in range(self.reach)]
            held = [blended(lambda line: line.at(s).load(lanes, axis.inputs - s)) for s in starts]  # noqa: B023
            picked = [_pick(held, each - first) for each in inputs]
        else:
            every = jit.first_lanes(lanes, lanes)
            offsets = [each.cast(s64) * tile.nest.src.strides[-1] for each in inputs]
            picked = [blended(lambda line: line.base.gather(dtype, o, every)) for o in offsets]  # noqa: B023
        return _blend([(value, sample.weight) for value, sample in zip(picked, along, strict=True)])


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
    return {axis: Sampling() for axis in spec.axes}


def table_step(spec: ResamplingSpec, axis: int, arena: int, target: jit.Target) -> tuple[Step, int]:
    """The step that writes an axis's table at `arena`, and where that ends."""
    outputs = spec["dst"].shape[axis]
    pitch = jit.known(jit.round_up(outputs * s32.itemsize, jit.CACHE_LINE))
    kernel = TableKernel(spec.algorithm, spec.coordinates, spec.rounding, spec.cubic_a, spec.scale(axis))
    table = Table(spec["src"].shape[axis], outputs, Address(ARENA, arena), pitch)
    return Step(program(kernel, target), table, outputs), arena + 2 * TAPS[spec.algorithm] * pitch


def _schedule(spec: Spec, tensors: Tensors, target: jit.Target) -> Schedule:
    assert isinstance(spec, ResamplingSpec)
    src, dst, (epilogue, names) = spec["src"], spec["dst"], spec.epilogue()
    steps, tables, pitches, arena = [], [], [0] * src.ndim, arena_end(tensors)
    for axis in spec.axes:
        tables.append(Tensor(ARENA, MemoryDesc((dst.shape[axis], *[1] * (src.ndim - 1 - axis)), s32), arena))
        step, arena = table_step(spec, axis, arena, target)
        steps.append(step)
        pitches[axis] = step.parameters.pitch
    interpolation = _Interpolation(spec.algorithm, _reach(spec, target.lanes))
    operands = [tensors[name] for name in names]
    work = Work(
        interpolation, _rules(spec), tensors["src"], tensors["dst"], epilogue, operands, tables, pitches
    )
    return Schedule(steps + plan.window_steps(work, target), arena)


RESAMPLING = plan.implementations("window", _rules, _schedule)
