"""The table that says, for each output along one axis, which inputs it blends and with what weights.

It is made by a step of its own in each call, so one kernel serves every size.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tilework import jit
from tilework.cpu.window.axes import lane_numbers, narrow
from tilework.jit import Int, Pointer, Value, View
from tilework.layout import RUNTIME, f32, s32
from tilework.runtime.steps import PlainKernel
from tilework.specs.resampling import TAPS


class Sample(NamedTuple):
    input: Value
    weight: Value | None = None


class Table(NamedTuple):
    """For each tap, a row of inputs and a row of weights. Rows have room for whole vectors."""

    inputs: Int
    outputs: Int
    start: Pointer
    pitch: Int  # from one row to the next


def read(place: Pointer, pitch: Int, taps: int, lanes: int = 1) -> list[Sample]:
    """The samples of the outputs whose first entries lie at `place`."""
    rows = [place + pitch * row for row in range(2 * taps)]
    return [
        Sample(inputs.load(s32, lanes), weights.load(f32, lanes) if taps > 1 else None)
        for inputs, weights in zip(rows[::2], rows[1::2], strict=True)
    ]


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


@dataclass(frozen=True)
class TableKernel(PlainKernel):
    algorithm: str
    coordinates: str
    rounding: str
    cubic_a: float
    scale: float | None
    name = "resample_table"
    template = Table(RUNTIME, RUNTIME, jit.ADDRESS, RUNTIME)

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, frame: Pointer) -> None:
            table, lanes = jit.fetch(self.template, parameters), jit.target().lanes
            rows = View(table.start, s32, (table.pitch, s32.itemsize))
            for first in jit.loop(0, table.outputs, lanes):
                for tap, (inputs, weights) in enumerate(
                    self._samples(table, lane_numbers(lanes) + narrow(first))
                ):
                    rows.at(2 * tap, first).store(inputs)
                    if weights is not None:
                        rows.at(2 * tap + 1, first).store(weights.bitcast(s32))

    def _position(self, table: Table, output: Value) -> Value:
        o, inputs, outputs = (jit.as_value(n).cast(f32) for n in (output, table.inputs, table.outputs))
        if self.coordinates == "align_corners":
            return o * ((inputs - 1) / jit.maximum(outputs - 1, 1))
        step = inputs / outputs if self.scale is None else jit.constant(1 / self.scale, f32)
        if self.coordinates == "asymmetric":
            return o * step
        is_centred = self.coordinates == "half_pixel_symmetric" and self.scale is not None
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

    def _samples(self, table: Table, output: Value) -> list[Sample]:
        last, lowest = narrow(table.inputs - 1), -2.0 if self.algorithm == "cubic" else 0.0
        x = jit.minimum(jit.maximum(self._position(table, output), lowest), last.cast(f32) + 2)

        def existing(index: Value) -> Value:
            return jit.minimum(jit.maximum(index, 0), last)

        if self.algorithm == "nearest":
            return [Sample(existing(_ROUNDINGS[self.rounding](x)))]
        weights = enumerate(self._weights(x - _floor(x).cast(f32)), start=1 - TAPS[self.algorithm] // 2)
        return [Sample(existing(_floor(x) + tap), weight) for tap, weight in weights]
