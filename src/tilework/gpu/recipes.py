"""The call gate for arguments on a GPU. It plans a call once, and repeats it from a recipe in Python."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from tilework import jit
from tilework.errors import InvalidArguments, Unimplemented
from tilework.expr import Expr
from tilework.gpu.memory import DeviceMemory, mirror, write_back
from tilework.layout import DataType, MemoryDesc, u8
from tilework.runtime import calls, interop, log
from tilework.runtime.calls import ARENA, SCRATCHPAD, Call, Operand
from tilework.runtime.memory import Buffer, Memory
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
        return type(item), item.engine, item.desc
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


class _Recipe:
    """What is left to do for a call once it is planned. It holds none of the call's arrays."""

    def __init__(self, call: Call, positions: Mapping[str, int]) -> None:
        self.device: Device = call.engine.device
        self.positions, self.hazards = positions, list(calls.hazards(call))
        self.descs = {name: operand.desc for name, operand in call.operands.items()}
        self.reaches = {name: desc.span[1] for name, desc in self.descs.items()}
        self.arena = MemoryDesc((call.arena,), u8)
        self.new = {name: new.desc for name, new in call.new_arrays.items()}
        self.call = call._replace(operands={}, new=None, several=None if call.several is None else {})
        self.written = [name for name in call.outputs if name in call.operands]

    def repeat(self, given: Sequence[Any]) -> tuple[bool, Any]:
        """Whether it could run on these arguments, and the result. What may be wrong is left to the plan."""
        sources = {name: given[position] for name, position in self.positions.items()}
        owners, addresses = [], {}
        for name, source in sources.items():
            if isinstance(source, torch.Tensor) and interop.gpu_index(source) is not None:
                start = source.storage_offset() * source.element_size()
                if start + self.reaches[name] > source.untyped_storage().nbytes():
                    return False, None
                owner, addresses[name] = source, source.data_ptr()
            else:
                memory = self._placed(name, source)
                owner, addresses[name] = memory.owner, memory.address
            owners.append(owner)
        for output, other, low, high, may_coincide in self.hazards:
            distance = addresses[other] - addresses[output]
            if low < distance < high and not (may_coincide and distance == 0):
                return False, None
        return True, self.run(sources, addresses, owners)

    def _placed(self, name: str, source: Any) -> DeviceMemory:
        if isinstance(source, Buffer) and source.engine.device:
            return self.device.share(source)
        scalar = Operand.of(self.call.operation, name, Number(source) if is_number(source) else source).memory
        return mirror(Memory(self.descs[name], scalar._handle), self.call.engine)

    def run(self, sources: Mapping[str, Any], addresses: dict[str, int], owners: Sequence[Any]) -> Any:
        call, device = self.call, self.device
        for name, desc in self.descs.items():
            if (
                addresses[name] % desc.dtype.itemsize
            ):  # which would fault, and end the process's use of the GPU
                raise InvalidArguments(
                    f"{call.operation}: {name} is not aligned to its elements of {desc.dtype}"
                )
        made = {name: device.empty(desc) for name, desc in self.new.items()}
        if SCRATCHPAD in addresses:
            start = addresses[SCRATCHPAD] + self.descs[SCRATCHPAD].span[0]
            addresses[ARENA] = start + -start % jit.CACHE_LINE
        elif call.arena:  # PyTorch's allocator hands it out again only to later work on this stream
            made[ARENA] = device.empty(self.arena)
        addresses.setdefault(ARENA, 0)
        addresses |= {name: tensor.data_ptr() for name, tensor in made.items()}
        device.launch(call.steps, addresses, owners)
        for name in self.written:
            if isinstance(sources[name], torch.Tensor):
                torch.autograd.graph.increment_version(sources[name])
        if call.several is not None:
            return tuple(made[name] for name in self.new)
        return call.result and (made[call.result] if call.result in made else sources[call.result])


def _run_planned(call: Call, recipe: _Recipe) -> Any:
    """Arguments on other engines are mirrored on this one, and outputs among them are copied back."""
    reads_dst = any(isinstance(op, Sum) for op in cast(Any, call.info).spec.attr.post_ops)
    memories = {
        name: memory
        if isinstance(memory := operand.memory, DeviceMemory) and memory.engine == call.engine
        else mirror(memory, call.engine, is_read=reads_dst or name not in call.outputs)
        for name, operand in call.operands.items()
    }
    sources = {name: operand.source for name, operand in call.operands.items()}
    addresses = {name: memory.address for name, memory in memories.items()}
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


def call(
    plan: Callable[..., Any],
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    recipes: dict[object, Any],
    takes_numbers: bool,
) -> Any:
    given = [*args, *keywords.values()]
    signature = (*keywords, *[_signature(item, takes_numbers) for item in given])
    if (recipe := recipes.get(signature)) is not None:
        has_run, result = recipe.repeat(given)
        if has_run:
            return result

    is_readable = not any(part is _UNREADABLE for part in signature)
    arguments = [
        Number(item) if takes_numbers and is_number(item) else _alias(item) if is_readable else item
        for item in given
    ]
    planned = plan(*arguments[: len(args)], **dict(zip(keywords, arguments[len(args) :], strict=True)))
    places = {id(argument): position for position, argument in enumerate(arguments)}
    if isinstance(planned, Call):
        calls.check(planned)
        if not planned.engine.device:
            raise Unimplemented(
                f"{planned.operation}: an argument is on a GPU, but this runs only on the CPU"
            )
        operands = planned.operands
        recipe = _Recipe(
            planned, {name: places.get(id(operand.source), -1) for name, operand in operands.items()}
        )
        stays = all(
            operand.memory.engine == planned.engine
            or not (operand.desc.ndim or operand.memory.engine.device or name in planned.outputs)
            for name, operand in operands.items()
        )
        planned = _run_planned(planned, recipe)
        if is_readable and stays and -1 not in recipe.positions.values() and "exec" not in log.topics:
            if len(recipes) >= _MAX_RECIPES:
                recipes.clear()
            recipes[signature] = recipe
    return given[places[id(planned)]] if id(planned) in places else planned
