"""A call: steps, and the arrays that they run on. Here it is checked, before anything is written."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilework.errors import InvalidArguments, Unimplemented
from tilework.layout import MemoryDesc, f4_in_byte
from tilework.runtime import interop
from tilework.runtime.engine import CPU, Engine, engine_of
from tilework.runtime.interop import Array
from tilework.runtime.memory import Buffer, Memory, describe, has_odd_strides, memory_of
from tilework.runtime.steps import Step

SCRATCHPAD = "scratchpad"  # the operand, if any, that scratch memory comes from
ARENA = "arena"  # a buffer that lasts for one call, for what its steps pass to each other

_OVERLAP_SEARCH = 100_000  # candidates that NumPy may try before two views count as overlapping


class Operand(NamedTuple):
    """One array of a call."""

    label: str  # what the caller knows it as
    source: Array  # what the caller passed
    memory: Memory
    original: Array = None  # the source's elements, if `memory` is only a copy of them

    @classmethod
    def of(cls, operation: str, label: str, source: Array) -> Operand:
        """For code that reads the operand's address, and so needs it on the CPU."""
        operand = cls.on_any_engine(operation, label, source)
        _require_cpu(operation, operand)
        return operand

    @classmethod
    def on_any_engine(cls, operation: str, label: str, source: Array) -> Operand:
        if isinstance(source, Buffer) and source.only_for not in (None, operation):
            raise InvalidArguments(f"{operation}: {label}: only {source.only_for} takes {source!r}")
        try:
            if device := engine_of(source).device:
                return cls(label, source, device.share(source))
            if isinstance(source, Buffer):
                return cls(label, source, memory_of(source))
            view, dtype = interop.share(source)
            if not has_odd_strides(view):
                return cls(label, source, describe(view, dtype))
            copy = view.copy()
            copy.flags.writeable = view.flags.writeable
            return cls(label, source, describe(copy, dtype), original=view)
        except InvalidArguments as reason:
            raise InvalidArguments(f"{operation}: {label}: {reason}") from None

    @property
    def desc(self) -> MemoryDesc:
        return self.memory.desc


def _require_cpu(operation: str, operand: Operand) -> None:
    if (engine := operand.memory.engine).device:
        raise Unimplemented(f"{operation}: {operand.label} is on {engine}, but this runs only on the CPU")


def common_engine(operation: str, operands: Collection[Operand]) -> Engine:
    """Where a call runs. As in PyTorch, a scalar on the CPU goes with arrays on any engine."""
    if not any(operand.memory.engine.device for operand in operands):
        return CPU
    homes = {o.label: o.memory.engine for o in operands if o.desc.ndim or o.memory.engine.device}
    if len(set(homes.values())) > 1:
        listing = ", ".join(f"{label} is on {engine}" for label, engine in homes.items())
        raise InvalidArguments(f"{operation}: the arguments must be on one device, but {listing}")
    return next(iter(homes.values()))


def reorder_engine(src: Engine, dst: Engine) -> Engine:
    """A reorder may cross engines. It runs on the GPU, and between two GPUs on the source's."""
    return src if src.device else dst


class NewArray(NamedTuple):
    """An output that the call allocates, in the array library of `like`."""

    desc: MemoryDesc
    like: Array

    def convert(self, array: Array) -> Array:
        """A NumPy array's elements in that library."""
        library = interop.library_of(self.like)
        return library.from_dlpack(Memory.from_array(array)) if library else array


class Call(NamedTuple):
    operation: str
    steps: Sequence[Step]
    operands: Mapping[str, Operand]  # by the names that the steps use
    outputs: Collection[str]
    result: str | None = None  # the output that is returned
    new: NewArray | None = None  # what it is, if it is not among the operands
    in_place: Collection[tuple[str, str]] = ()  # (output, input) pairs that may be the very same elements
    arena: int = 0  # bytes, in whole cache lines
    info: object = ""  # for the log
    several: Mapping[str, NewArray] | None = None  # in place of `result`: new outputs, returned as a tuple
    label: object = None  # follows those in the tuple, so that the caller knows which call was made
    engine: Engine = CPU
    holds_team: bool = False  # whether all its steps had better run in one OpenMP region
    streams: bool = False  # as in `Frame`

    @property
    def new_arrays(self) -> Mapping[str, NewArray]:
        return {self.result: self.new} if self.result and self.new else self.several or {}


class Interceptor:
    """An argument that stands for an array. The gate hands it any call that it is given to."""

    __slots__ = ()

    def intercept(self, plan: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        raise NotImplementedError


class Hazard(NamedTuple):
    """Two operands overlap if the other's handle lies between `low` and `high` bytes past the output's."""

    output: str
    other: str
    low: int
    high: int
    may_coincide: bool


def hazards(call: Call) -> Iterator[Hazard]:
    spans = {name: operand.desc.span for name, operand in call.operands.items() if operand.desc.size}
    for output in call.outputs:
        for other, (other_low, other_high) in spans.items():
            if other != output and output in spans:
                low, high = spans[output]
                same = (output, other) in call.in_place and _alike(
                    call.operands[output], call.operands[other]
                )
                yield Hazard(output, other, low - other_high, high - other_low, same)


def _alike(a: Operand, b: Operand) -> bool:
    return a.desc.dtype.bits == b.desc.dtype.bits and a.desc == b.desc.with_dtype(a.desc.dtype)


def _share_bytes(a: Memory, b: Memory) -> bool:
    """For memories whose spans overlap: false if their elements provably interleave."""
    if not (a.desc.is_plain and b.desc.is_plain):
        return True
    try:
        return bool(np.shares_memory(a.outline(), b.outline(), max_work=_OVERLAP_SEARCH))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def check(call: Call) -> None:
    """Raises unless every output can be written without harming anything that the call reads."""
    for operand in () if call.engine.device else call.operands.values():
        _require_cpu(call.operation, operand)
    for new in call.new_arrays.values():
        if new.desc.dtype is f4_in_byte and interop.library_of(new.like):
            raise InvalidArguments(f"{call.operation}: only a NumPy array can hold a result of f4_in_byte")
    for output in (operand for name, operand in call.operands.items() if name in call.outputs):
        if not output.memory.writable:
            raise InvalidArguments(f"{call.operation}: {output.label} is read-only")
        if output.desc.may_overlap_itself:
            raise InvalidArguments(
                f"{call.operation}: elements of {output.label} overlap each other: "
                f"shape {output.desc.shape}, strides {output.desc.strides}"
            )
    for hazard in hazards(call):
        output, other = call.operands[hazard.output], call.operands[hazard.other]
        distance = other.memory.address - output.memory.address
        if (hazard.may_coincide and distance == 0) or output.memory.engine != other.memory.engine:
            continue
        if hazard.low < distance < hazard.high and _share_bytes(output.memory, other.memory):
            raise InvalidArguments(f"{call.operation}: {output.label} overlaps {other.label} in memory")


def finish(call: Call) -> None:
    """After a run: outputs that were copies go back to the caller, and autograd learns of the change."""
    for output in (operand for name, operand in call.operands.items() if name in call.outputs):
        if output.original is not None:
            output.original[...] = output.memory.bits().view(output.original.dtype)
        if interop.is_tensor(output.source):
            interop.loaded_torch().autograd.graph.increment_version(output.source)
