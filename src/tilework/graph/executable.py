"""A lowered graph as tables of steps. Each run has its own arena and frame, so callers may be concurrent."""

from __future__ import annotations

import ctypes
import functools
import itertools
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tilework.cpu import prefetch
from tilework.cpu.tensors import Tensor
from tilework.errors import OutOfMemory
from tilework.graph import arena
from tilework.graph.lookahead import chained
from tilework.graph.lowering import NUMBERS, Callback, Lowering, Native, Temporary
from tilework.graph.nodes import Node, Values
from tilework.layout import MemoryDesc, sizes
from tilework.runtime import allocator, gate, steps, threads
from tilework.runtime.calls import ARENA
from tilework.runtime.memory import Memory
from tilework.runtime.steps import Address, Frame, Word

# From a number of bytes to an object that owns them, and their `address`, aligned to a cache line.
Allocate = Callable[[int], Any]

_STEP, _REQUEST, _THREADS, _FOR_EACH, _CLOCK, _STAMPS, _STREAMS = map(
    Frame.index, ("step", "request", "threads", "for_each", "clock", "stamps", "streams")
)
_SCRATCH, _SCRATCH_SIZE, _IS_SUPPLIED = map(Frame.index, ("scratch", "scratch_size", "is_supplied"))
_FRAME_WORDS = len(Frame.words())
_STEPS_WORTH_HOLDING = 8  # it costs as much as one of their OpenMP regions, even if they need none


@functools.cache
def _run_table(address: int, holds_team: bool) -> Callable[[int, int, int], int]:
    """ctypes releases the GIL around the call."""
    if holds_team:
        hold = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)(threads.service.address("hold"))
        return functools.partial(hold, address)
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)(address)


class Segment(NamedTuple):
    """Steps that one native call runs."""

    table: array[int]
    work: Sequence[Native]
    holds_team: bool
    streams: bool


def _weights_bytes(work: Sequence[Native]) -> int:
    buffers = (x.buffer for item in work for name, x in item.tensors.items() if name.startswith("weights"))
    return sum(desc.nbytes for _, desc in {(x.address, x.desc) for x in buffers if isinstance(x, Memory)})


class Timing(NamedTuple):
    node: Node
    kernel: str  # empty for work that a front end did
    start: float
    seconds: float


class Executable:
    """A call's slots are the addresses of the inputs, the outputs and the arena, and then `wanted`."""

    def __init__(self, operation: str, lowering: Lowering) -> None:
        self.operation, self.work = operation, chained(lowering.work)
        graph = lowering.graph
        buffers = [*graph.inputs, *range(len(graph.outputs)), Temporary, NUMBERS]
        self._slots: dict[Any, int] = {buffer: slot for slot, buffer in enumerate(buffers)}
        self._leaves = functools.cache(lambda index: steps.leaves(self.work[index].step))  # type: ignore[union-attr]
        self._offsets, arena_size = arena.plan([*map(self._temporaries, range(len(self.work)))])
        self.wanted = [arena_size, *lowering.numbers]  # the sizes that a call needs
        self._size_slots: dict[int, int] = {}
        self.rows = {
            index: (item.step.program, [self._word(leaf, item) for leaf in self._leaves(index)])
            for index, item in enumerate(self.work)
            if isinstance(item, Native)
        }
        del self._leaves
        self.segments: list[Segment | Callback] = []
        for is_native, run in itertools.groupby(range(len(self.work)), self.rows.__contains__):
            indices = [*run]
            callbacks = [item for index in indices if isinstance(item := self.work[index], Callback)]
            self.segments += [self._segment(indices)] if is_native else callbacks

    def _temporaries(self, index: int) -> list[Temporary]:
        item = self.work[index]
        if isinstance(item, Callback):
            tensors = [*item.inputs, *item.outputs]
        else:
            tensors = [item.tensors[leaf.name] for leaf in self._leaves(index) if isinstance(leaf, Address)]
        return [tensor.buffer for tensor in tensors if isinstance(tensor.buffer, Temporary)]

    def _locate(self, tensor: Tensor) -> tuple[int, tuple[int, ...]]:
        """An offset, and the slot that it is counted from unless it is an address already."""
        buffer: Any = tensor.buffer
        if isinstance(buffer, Memory):
            return buffer.address + tensor.start, ()
        if isinstance(buffer, Temporary):
            return self._offsets[buffer] + tensor.start, (self._slots[Temporary],)
        return tensor.start, (self._slots[buffer],)

    def _word(self, leaf: Address | int, item: Native) -> Word:
        number, slots = self._locate(item.tensors[leaf.name]) if isinstance(leaf, Address) else (leaf, ())
        if isinstance(leaf, Address):
            number += leaf.offset
        if not isinstance(number, sizes.Size):
            return Word(number, slots)
        constant = number.terms.get((), 0)  # steps that differ only in this share a slot
        if (varying := number - constant) not in self._size_slots:
            self._size_slots[varying] = len(self._slots) + len(self.wanted)
            self.wanted.append(varying)
        return Word(constant, (*slots, self._size_slots[varying]))

    def _segment(self, indices: Sequence[int]) -> Segment:
        table = steps.table([self.rows[index] for index in indices])
        work = [item for index in indices if isinstance(item := self.work[index], Native)]
        return Segment(
            array("q", table), work, len(work) >= _STEPS_WORTH_HOLDING, prefetch.streams(_weights_bytes(work))
        )

    def sized(self, numbers: Sequence[int], symbols: Mapping[int, int] = {}) -> Run:
        """For the values of `wanted`, which follow from those of the symbols."""
        try:
            return Run(self, array("q", [*numbers, *Frame.words()]), symbols)
        except OverflowError:
            raise OutOfMemory(f"{self.operation}: cannot allocate {numbers[0]:,} bytes") from None

    def window(self, tensor: Tensor, slots: Sequence[int], value: Callable[[int], int]) -> Values:
        """A tensor of a running call, as an array."""
        offset, bases = self._locate(tensor)
        desc: MemoryDesc = tensor.desc
        interface = {
            "version": 3,
            "data": (value(offset) + sum(slots[base] for base in bases), False),
            "shape": tuple(map(value, desc.shape)),
            "strides": tuple([value(stride) * desc.dtype.itemsize for stride in desc.strides]),
            "typestr": f"=u{desc.dtype.itemsize}",
        }
        if 0 in interface["shape"]:  # type: ignore[operator]
            return np.empty(interface["shape"], desc.dtype.numpy)  # type: ignore[call-overload,no-any-return]
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(desc.dtype.numpy)


class Run(NamedTuple):
    """An executable with its sizes known. Nothing here checks the addresses that it is given."""

    executable: Executable
    tail: array[int]  # the values of `wanted`, and an empty frame
    symbols: Mapping[int, int]

    def __call__(
        self,
        addresses: Sequence[int],
        allocate: Allocate = allocator.Block,
        timings: list[Timing] | None = None,
    ) -> float:
        """Runs on the inputs' and outputs' `addresses`, and gives the seconds spent in generated code.

        With `timings` it notes each step's time there instead.
        """
        executable, tail, seconds = self.executable, self.tail, 0.0
        block = allocate(tail[0])
        slots = array("q", addresses)
        slots.extend((block.address, tail.buffer_info()[0] + tail.itemsize))
        slots += tail
        for segment in executable.segments:
            if timings is None:
                seconds += self._run(segment, slots, allocate)
            else:
                timings += self._timed(segment, slots, allocate)
        return seconds

    def _timed(self, segment: Segment | Callback, slots: array[int], allocate: Allocate) -> list[Timing]:
        if isinstance(segment, Callback):
            start = time.perf_counter()
            self._run(segment, slots, allocate)
            return [Timing(segment.node, "", start, time.perf_counter() - start)]
        stamps = array("q", [0] * (len(segment.work) + 1))
        slots[len(slots) - _FRAME_WORDS + _STAMPS] = stamps.buffer_info()[0]
        self._run(segment, slots, allocate)
        return [
            Timing(item.node, item.step.program.kernel.name, start / 1e9, (end - start) / 1e9)
            for item, (start, end) in zip(segment.work, itertools.pairwise(stamps), strict=True)
        ]

    def as_steps(self, places: Sequence[Address | int]) -> list[steps.Step]:
        """For the call gate, given where each input and output lies. There must be no callbacks."""
        executable, value = self.executable, sizes.Assumptions(self.symbols).value
        numbers = self.tail.buffer_info()[0] + self.tail.itemsize
        slots = [*places, Address(ARENA), numbers, *self.tail]

        def leaf(word: Word) -> Address | int:
            parts = [slots[slot] for slot in word.slots]
            base = parts.pop(0) if parts else 0
            offset: int = sum(parts, word.number)  # type: ignore[assignment]  # only the first is an address
            return Address(base.name, base.offset + offset) if isinstance(base, Address) else base + offset

        def complain(step: steps.Step, number: int) -> str:
            with sizes.assuming(self.symbols):
                return step.complaint(number)

        found = []
        for item, (program, words) in zip(executable.work, executable.rows.values(), strict=True):
            assert isinstance(item, Native)
            leaves = steps.Leaves(map(leaf, words))
            leaves.owner, complaint = self, functools.partial(complain, item.step)
            found.append(steps.Step(program, leaves, value(item.step.cycles), complaint=complaint))
        return found

    def _run(self, segment: Segment | Callback, slots: array[int], allocate: Allocate) -> float:
        if isinstance(segment, Callback):
            value = sizes.Assumptions(self.symbols).value
            inputs, outputs = (
                [self.executable.window(tensor, slots, value) for tensor in tensors]
                for tensors in (segment.inputs, segment.outputs)
            )
            segment.function(inputs, outputs, value)
            return 0
        entry, for_each, clock = gate.table_runner()
        start, frame = slots.buffer_info()[0], len(slots) - _FRAME_WORDS
        slots[frame + _STEP], slots[frame + _FOR_EACH], slots[frame + _CLOCK] = 0, for_each, clock
        slots[frame + _THREADS], slots[frame + _STREAMS] = (
            threads.get_num_threads(),
            segment.streams,
        )
        slots[frame + _IS_SUPPLIED], slots[frame + _SCRATCH_SIZE] = allocate is not allocator.Block, 0
        run, table = _run_table(entry, segment.holds_team), segment.table.buffer_info()[0]
        frame_address, seconds = start + frame * slots.itemsize, 0.0
        while True:
            started = time.perf_counter()
            status = run(table, start, frame_address)
            seconds += time.perf_counter() - started
            if not status:
                return seconds
            if status == steps.NEEDS_SCRATCH and slots[frame + _IS_SUPPLIED]:
                scratch = allocate(nbytes := slots[frame + _REQUEST])
                slots[frame + _SCRATCH], slots[frame + _SCRATCH_SIZE] = scratch.address, nbytes
                continue
            step = segment.work[slots[frame + _STEP]].step
            with sizes.assuming(self.symbols):  # an error may quote sizes
                steps.supply(step, self.executable.operation, status, slots[frame + _REQUEST])
