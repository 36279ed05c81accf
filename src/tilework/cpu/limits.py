"""The hardware's limits, as calls to time: arithmetic alone, reading alone, and a plain copy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from tilework import jit
from tilework.cpu import contraction, sharing
from tilework.jit import Pointer, Value, Var, loop
from tilework.layout import RUNTIME, DataType, DataTypeLike, MemoryDesc, data_type, s8, s32, u8
from tilework.runtime.calls import Call, Operand
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.runtime.memory import Memory
from tilework.runtime.steps import Address, Frame, Step, program
from tilework.runtime.threads import get_num_threads

_STEPS = 1 << 17
_STREAMS = 4  # one stream does not keep enough reads in flight
_UNIT = _STREAMS * 4 * jit.CACHE_LINE


class _Load(NamedTuple):
    source: Pointer
    destination: Pointer
    units: jit.Int
    threads: jit.Int


@dataclass(frozen=True)
class _Probe:
    """Each thread runs `_work` on its own part of the units."""

    template = _Load(jit.ADDRESS, jit.ADDRESS, RUNTIME, RUNTIME)
    variants = 0
    name = "limit"

    def variant(self, index: int) -> NoReturn:
        raise IndexError(index)

    def define(self, symbol: str) -> None:
        @jit.function(symbol, Pointer, Pointer)
        def entry(parameters: Pointer, frame: Pointer) -> None:
            load = jit.fetch(self.template, parameters)

            @Frame(frame).parallel(load.threads, load.threads, self.template, load)
            def probe(load: _Load, task: Value, thread: Value) -> None:
                self._work(load, task, *sharing.share(load.units, 1, task, load.threads))

    def _work(self, load: _Load, task: Value, first: jit.Int, stop: jit.Int) -> None:
        raise NotImplementedError

    def bind(self, units: int, threads: int, read: int, written: int) -> Callable[[], None]:
        step = Step(
            program(self, jit.current_target()), _Load(Address("in"), Address("out"), units, threads), 1 << 20
        )
        buffers = {name: Memory(MemoryDesc((size,), u8)) for name, size in (("in", read), ("out", written))}
        for memory in buffers.values():
            memory.data.fill(0)

        def limit(**arrays: Array) -> Call:
            return Call(
                "limit", [step], {name: Operand.of("limit", name, arrays[name]) for name in arrays}, ["out"]
            )

        return gated(limit, buffers)


@dataclass(frozen=True)
class _Arithmetic(_Probe):
    dot: jit.Dot

    def _work(self, load: _Load, task: Value, first: jit.Int, stop: jit.Int) -> None:
        dot, lanes = self.dot, jit.target().lanes
        rows, columns = _tile(jit.target())
        a = [load.source.word(i).load(dot.a, lanes * dot.depth) for i in range(rows)]
        b = [load.source.word(rows + j).load(dot.b, lanes * dot.depth) for j in range(columns)]

        def load_a(k: jit.Int, i: int, count: jit.Int | None) -> Value:
            """A step of several instructions needs fresh operands, or its products would leave the loop."""
            place = load.source + (k & jit.CACHE_LINE) + i * jit.CACHE_LINE
            return a[i] if dot.is_single else place.load(dot.a, lanes * dot.depth)

        term = contraction.Term(load_a, lambda k, j, count: b[j], 0, _STEPS, 1)
        for row in contraction.contract(dot, contraction.zeros(dot, rows, columns), [term]):
            for index, total in enumerate(row):
                place = load.destination + (task * columns + index) * jit.CACHE_LINE
                place.store(total + place.load(dot.total, lanes))


def _tile(target: jit.Target) -> tuple[int, int]:
    """As many totals as fit beside their operands."""
    return (5, 4) if target.registers == 32 else (3, 3)


@dataclass(frozen=True)
class _Read(_Probe):
    def _work(self, load: _Load, task: Value, first: jit.Int, stop: jit.Int) -> None:
        lanes, piece = jit.target().lanes, _UNIT // _STREAMS
        totals = [Var(jit.constant(0, s32, lanes)) for _ in range(_STREAMS)]
        for unit in loop(stop - first):
            for stream, total in enumerate(totals):
                start = load.source + first * _UNIT + (stream * (stop - first) + unit) * piece
                for offset in range(0, piece, 4 * lanes):
                    total.value ^= (start + offset).load(s32, lanes)
        (load.destination + task * jit.CACHE_LINE).store(sum((total.value for total in totals), start=0))


@dataclass(frozen=True)
class _Copy(_Probe):
    read: int  # cache lines in each unit
    written: int

    def _work(self, load: _Load, task: Value, first: jit.Int, stop: jit.Int) -> None:
        lanes = jit.target().lanes
        for unit in loop(first, stop):
            source = load.source + unit * (self.read * jit.CACHE_LINE)
            destination = load.destination + unit * (self.written * jit.CACHE_LINE)
            values = [
                (source + at).load(s32, lanes) for at in range(0, self.read * jit.CACHE_LINE, 4 * lanes)
            ]
            count = self.written * jit.CACHE_LINE // (4 * lanes)
            for index in range(count):
                (destination + index * 4 * lanes).store(sum(values[index % len(values) :: count], start=0))


def arithmetic(dtype: DataTypeLike) -> tuple[Callable[[], None], int]:
    """A call that only multiplies and adds, with the best step for `dtype`, and its operations."""
    target, threads = jit.current_target(), get_num_threads()
    kind: DataType = data_type(dtype)
    dot = jit.choose_dot(target, kind, kind) if kind.is_float else jit.code_dot(target, u8, s8)
    rows, columns = _tile(target)
    run = _Arithmetic(dot).bind(threads, threads, 1024, threads * columns * jit.CACHE_LINE)
    return run, 2 * threads * _STEPS * rows * columns * target.lanes * dot.depth


def _threads(nbytes: int) -> int:
    return jit.known(sharing.threads_for(nbytes // 32, get_num_threads()))


def read(nbytes: int) -> Callable[[], None]:
    """A call that reads `nbytes`."""
    threads = _threads(nbytes)
    return _Read().bind(nbytes // _UNIT, threads, nbytes, threads * jit.CACHE_LINE)


def copy(read_bytes: int, written_bytes: int) -> Callable[[], None]:
    """A call that reads and writes so many bytes, each in order."""
    larger = max(read_bytes, written_bytes, 1)
    lines = [max(round(4 * size / larger), 1) for size in (read_bytes, written_bytes)]
    units = larger // (4 * jit.CACHE_LINE)
    sizes = (units * count * jit.CACHE_LINE for count in lines)
    return _Copy(*lines).bind(units, _threads(read_bytes + written_bytes), *sizes)
