"""The call gate for arguments on a GPU. It plans a call once, and repeats it from a recipe in Python."""

from __future__ import annotations

import copy
import ctypes
import time
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from tilework import jit
from tilework.errors import InvalidArguments, Unimplemented
from tilework.expr import Expr
from tilework.gpu.launch import launch_of
from tilework.gpu.memory import DeviceMemory, mirror, write_back
from tilework.layout import DataType, MemoryDesc, u8
from tilework.runtime import calls, log
from tilework.runtime.calls import ARENA, SCRATCHPAD, Call, Operand
from tilework.runtime.memory import Buffer
from tilework.runtime.scalars import THRESHOLDS, Number, is_number
from tilework.specs.post_ops import Sum

if TYPE_CHECKING:
    from tilework.gpu.device import Device

_MAX_RECIPES = 2048  # for each gate
_CONSTANTS = (NoneType, bool, int, float, str, type, np.dtype, torch.dtype, DataType, Expr)
_UNREADABLE = object()


def _signature(item: Any, takes_numbers: bool) -> object:
    """All that a plan may depend on."""
    if isinstance(item, torch.Tensor):
        if (
            item.layout is not torch.strided
            or item.is_nested
            or (item.requires_grad and torch.is_grad_enabled())
        ):
            return _UNREADABLE
        return type(item), item.device, item.dtype, item.shape, item.stride(), item.is_neg()
    if takes_numbers and is_number(item):
        return type(item), type(item) is int and sum(item >= limit for limit in THRESHOLDS)
    if isinstance(item, _CONSTANTS):
        return type(item), repr(item) if isinstance(item, float) else item
    if isinstance(item, Buffer):
        return type(item), item.engine.device, item.desc
    if type(item) is np.ndarray and not item.ndim:
        return np.ndarray, item.dtype
    return _UNREADABLE


def _alias(item: Any) -> Any:
    """Operands are traced back to arguments by identity, so each must be an object of its own."""
    return (
        item[...]
        if isinstance(item, torch.Tensor | np.ndarray)
        else copy.copy(item)
        if isinstance(item, Buffer)
        else item
    )


def _is_scalar(call: Call, name: str) -> bool:
    """Whether an operand is one element on the CPU that is only read, and so can travel as a parameter."""
    desc, engine = call.operands[name].desc, call.operands[name].memory.engine
    return not (engine.device or desc.ndim or desc.dtype.bits < 8 or name in call.outputs)


class _Recipe:
    """What is left to do for a call once it is planned. It holds none of the call's arrays."""

    def __init__(self, call: Call, positions: Mapping[str, int]) -> None:
        self.device: Device = call.engine.device
        self.positions = positions
        self.descs = {name: operand.desc for name, operand in call.operands.items()}
        self.scalars = [name for name in call.operands if _is_scalar(call, name)]
        self.arrays = [
            (name, positions[name], desc.dtype.itemsize, desc.span[1])
            for name, desc in self.descs.items()
            if name not in self.scalars
        ]
        self.hazards = [hazard for hazard in calls.hazards(call) if hazard.other not in self.scalars]
        self.launches = [launch_of(step) for step in call.steps]
        self.allocators = {name: self.device.allocator(new.desc) for name, new in call.new_arrays.items()}
        # PyTorch's allocator hands the arena out again only to later work on this stream.
        needs_arena = call.arena and SCRATCHPAD not in call.operands
        self.take_arena = needs_arena and self.device.allocator(MemoryDesc((call.arena,), u8))
        self.call = call._replace(operands={}, new=None, several=None if call.several is None else {})
        self.written = [name for name in call.outputs if name in call.operands]

    def repeat(self, given: Sequence[Any]) -> Any:
        """The result, or `NotImplemented` if something may be wrong. That is left to the plan."""
        sources, owners, addresses = {}, [], {}
        for name, position, itemsize, reach in self.arrays:
            owner = source = sources[name] = given[position]
            if isinstance(source, torch.Tensor):
                address = source.data_ptr()
                if source.storage_offset() * itemsize + reach > source.untyped_storage().nbytes():
                    return NotImplemented
            else:
                memory = getattr(source, "memory", source)
                owner = memory.owner
                address = owner.data_ptr() + memory.shift
                if reach and not owner.untyped_storage().nbytes():
                    return NotImplemented
            if address % itemsize:
                return NotImplemented
            addresses[name] = address
            owners.append(owner)
        for output, other, low, high, may_coincide in self.hazards:
            distance = addresses[other] - addresses[output]
            if low < distance < high and not (may_coincide and distance == 0):
                return NotImplemented
        for name in self.scalars:
            sources[name] = given[self.positions[name]]
        return self.run(sources, addresses, owners)

    def _bits(self, name: str, source: Any) -> int:
        if not is_number(source):
            bits = Operand.of(self.call.operation, name, source).memory.bits()
            return int.from_bytes(bits.tobytes(), "little")
        is_real = self.descs[name].dtype.is_float
        return int.from_bytes(ctypes.c_float(source), "little") if is_real else int(source) % 2**64

    def run(self, sources: dict[str, Any], addresses: dict[str, int], owners: Sequence[Any]) -> Any:
        scalars = {name: self._bits(name, sources[name]) for name in self.scalars} if self.scalars else {}
        for name, allocate in self.allocators.items():
            made = sources[name] = allocate()
            addresses[name] = made.data_ptr()
        if self.take_arena:
            arena = self.take_arena()
            addresses[ARENA] = arena.data_ptr()
        elif SCRATCHPAD in addresses:
            start = addresses[SCRATCHPAD] + self.descs[SCRATCHPAD].span[0]
            addresses[ARENA] = start + -start % jit.CACHE_LINE
        else:
            addresses[ARENA] = 0
        self.device.launch(self.launches, addresses, scalars, owners)
        for name in self.written:
            if isinstance(sources[name], torch.Tensor):
                torch.autograd.graph.increment_version(sources[name])
        if self.call.several is not None:
            return tuple(sources[name] for name in self.allocators)
        return self.call.result and sources[self.call.result]


def _run_planned(call: Call, recipe: _Recipe) -> Any:
    """Arguments on other engines are mirrored on this one, and outputs among them are copied back."""
    reads_dst = any(isinstance(op, Sum) for op in cast(Any, call.info).spec.attr.post_ops)
    memories = {
        name: memory
        if isinstance(memory := operand.memory, DeviceMemory) and memory.engine == call.engine
        else mirror(memory, call.engine, is_read=reads_dst or name not in call.outputs)
        for name, operand in call.operands.items()
        if name not in recipe.scalars
    }
    sources = {name: operand.source for name, operand in call.operands.items()}
    addresses = {name: memory.address for name, memory in memories.items()}
    for name, address in addresses.items():
        if (
            address % (dtype := recipe.descs[name].dtype).itemsize
        ):  # which would fault, and end the process's use of the GPU
            raise InvalidArguments(f"{call.operation}: {name} is not aligned to its elements of {dtype}")
    started = time.perf_counter()
    result = recipe.run(sources, addresses, [memory.owner for memory in memories.values()])
    for name in recipe.written:
        if memories[name] is not call.operands[name].memory:
            write_back(memories[name], call.operands[name].memory)
    if "exec" in log.topics:
        recipe.device.synchronize()
        log.write("exec", call.info, seconds=time.perf_counter() - started)
    calls.finish(call)
    return result


class Gate:
    """The GPU's side of one gated function. `kept` arguments join every call."""

    def __init__(self, plan: Callable[..., Any], kept: Mapping[str, Any], takes_numbers: bool) -> None:
        self._plan, self._kept, self._takes_numbers = plan, dict(kept), takes_numbers
        self._recipes: dict[object, _Recipe] = {}

    def _read(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[Any], tuple[Any, ...]]:
        """The arguments and their signature, which starts with the keywords."""
        named, takes_numbers = {**self._kept, **keywords}, self._takes_numbers
        given = [*args, *named.values()]
        return given, (tuple(named), *[_signature(item, takes_numbers) for item in given])

    def repeat(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """The result, or `NotImplemented` if the call needs planning."""
        given, signature = self._read(args, keywords)
        recipe = self._recipes.get(signature)
        return NotImplemented if recipe is None else recipe.repeat(given)

    def call(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        given, signature = self._read(args, keywords)
        is_readable = not any(part is _UNREADABLE for part in signature)
        arguments = [
            Number(item) if self._takes_numbers and is_number(item) else _alias(item) if is_readable else item
            for item in given
        ]
        named = dict(zip(signature[0], arguments[len(args) :], strict=True))
        result = self._plan(*arguments[: len(args)], **named)
        places = {id(argument): position for position, argument in enumerate(arguments)}
        if isinstance(call := result, Call):
            calls.check(call)
            if not call.engine.device:
                raise Unimplemented(
                    f"{call.operation}: an argument is on a GPU, but this runs only on the CPU"
                )
            recipe = _Recipe(call, {name: places.get(id(o.source), -1) for name, o in call.operands.items()})
            result = _run_planned(call, recipe)
            if (
                is_readable
                and _stays(call)
                and -1 not in recipe.positions.values()
                and "exec" not in log.topics
            ):
                if len(self._recipes) >= _MAX_RECIPES:
                    self._recipes.clear()
                self._recipes[signature] = recipe
        return given[places[id(result)]] if id(result) in places else result


def _stays(call: Call) -> bool:
    """Whether nothing has to be copied between engines."""
    return all(o.memory.engine == call.engine or _is_scalar(call, name) for name, o in call.operands.items())
