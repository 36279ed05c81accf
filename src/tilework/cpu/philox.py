"""Philox4x32-10, the generator behind all random numbers. `specs.draws` says how they are numbered."""

from __future__ import annotations

from typing import NamedTuple

from tilework import jit
from tilework.cpu.implementation import Tensors
from tilework.cpu.tensors import view_of
from tilework.jit import ADDRESS, Int, Pointer, Value
from tilework.layout import RUNTIME, s32, s64
from tilework.specs.draws import KEY_STEPS, MULTIPLIERS, ROUNDS

CYCLES = 48  # for a vector of counters

_LOW = 0xFFFF_FFFF


class Source(NamedTuple):
    """A kernel's parameters for one stream of numbers."""

    seed: Pointer
    offset: Pointer | None  # is added to the stream's number
    stream: Int

    @staticmethod
    def of(tensors: Tensors, purpose: str, stream: int = 0) -> Source:
        offset = tensors.get(f"{purpose}_offset")
        return Source(view_of(tensors[f"{purpose}_seed"]).base, offset and view_of(offset).base, stream)

    @property
    def template(self) -> Source:
        return Source(ADDRESS, self.offset and ADDRESS, RUNTIME)


class Philox:
    def __init__(self, source: Source) -> None:
        seed = source.seed.load()
        self._stream = jit.as_value(source.stream) + (source.offset.load() if source.offset else 0)
        self._keys = [
            (seed + turn * KEY_STEPS[0], (seed >> 32) + turn * KEY_STEPS[1]) for turn in range(ROUNDS)
        ]

    def words(self, counters: Value) -> list[Value]:
        """The four s32 of each s64 counter.

        Each word stays in the low half of a 64-bit lane, where one instruction gives its whole product. What
        gathers in the high half never comes back down.
        """
        assert counters.dtype is s64
        a, b, c, d = counters, counters >> 32, self._stream, self._stream >> 32
        for first, second in self._keys:
            left, right = (a & _LOW) * MULTIPLIERS[0], (c & _LOW) * MULTIPLIERS[1]
            a, b, c, d = right.logical_shift(32) ^ first ^ b, right, left.logical_shift(32) ^ second ^ d, left
        return [word.cast(s32) for word in (a, b, c, d)]
