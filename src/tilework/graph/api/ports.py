"""A compiled partition's inputs and outputs: arrays are checked against them, and bound to a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tilework.errors import InvalidArguments
from tilework.graph import calling, placement
from tilework.graph.api.constants import constant_cache
from tilework.graph.api.tensors import Id, LogicalTensor
from tilework.graph.compiled import Compiled, Translation
from tilework.graph.layouts import dense
from tilework.graph.nodes import Type, Values
from tilework.layout import MemoryDesc
from tilework.layout.geometry import MAX_RANK
from tilework.ops.reorder import reorder
from tilework.runtime.calls import Call, NewArray, Operand
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array

Tensors = Sequence[Array] | Mapping[Id, Array]  # in the order of the ports, or by id


def fail(reason: str) -> NoReturn:
    raise InvalidArguments(f"graph: {reason}")


def as_sizes(values: Values) -> list[int]:
    """Elements that a plan depends on count as named sizes, and floats do so by their bits."""
    return [*map(int, values.view(np.int32).flat if values.dtype == np.float32 else values.flat)]


def in_order(given: Tensors, ports: Sequence[LogicalTensor], side: str) -> Sequence[Array]:
    if isinstance(given, tuple | list) and len(given) == len(ports):
        return given
    ids = [port.id for port in ports]
    if not isinstance(given, Mapping):
        got = len(given) if isinstance(given, tuple | list) else type(given).__name__
        fail(f"expected a list or a dict with the {len(ports)} {side}s {ids}, got {got}")
    if unknown := [id for id in given if id not in ids]:
        fail(f"tensor {unknown[0]!r} is not among the {side}s {ids}")
    return [*map(given.get, ids)]


class Ports:
    def __init__(
        self,
        compiled: Compiled,
        inputs: Sequence[LogicalTensor],
        outputs: Sequence[LogicalTensor],
        shapers: Mapping[Id, Sequence[str]],
    ) -> None:
        """`shapers` names the elements of the inputs that hold axes or sizes."""
        self._compiled, self._inputs, self._outputs, self.shapers = compiled, inputs, outputs, shapers
        self.lengths = [*{size: None for t in inputs for size in t.shape or () if isinstance(size, str)}]
        self.names = [*self.lengths, *(name for names in shapers.values() for name in names)]
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            fail(f"{twice[0]!r} names an element of a tensor of axes or sizes, and another size too")

    def descs(self, translation: Translation, values: Mapping[str, int]) -> list[MemoryDesc]:
        """The ports as they were declared, with "any" outputs in the layout that they are computed in."""
        ports, types = (*self._inputs, *self._outputs), translation.types(values, translation.graph.inputs)
        descs = [_declared(port, type) for port, type in zip(ports, types, strict=True)]
        if any(port.layout == "any" for port in self._outputs):
            for index, order in enumerate(calling.natural_orders(translation, descs), len(self._inputs)):
                if ports[index].layout == "any":
                    descs[index] = dense(types[index], order)
        return descs

    def elements(self, arrays: Sequence[Array]) -> tuple[int, ...]:
        """Those of the inputs that hold axes or sizes. `bind` checks their shapes."""
        found: list[int] = []
        for port, array in zip(self._inputs, arrays, strict=False):
            if port.id in self.shapers:
                if type(array) is not np.ndarray or array.dtype.kind != "i":
                    array = reorder(Operand.of("graph", f"tensor {port.id!r}", array).memory)
                if array.dtype != port.dtype.numpy:
                    port.fail(f"it must be {port.dtype}, got {array.dtype}")
                found += as_sizes(array.flat[:MAX_RANK])
        return tuple(found)

    def gate(self, elements: Sequence[int]) -> Callable[..., Any]:
        def execute(*arrays: Array) -> Call | Array:
            return self.bind(arrays, elements).for_gate()

        return gated(execute)

    def bind(self, arrays: Sequence[Array], elements: Sequence[int]) -> calling.Binding:
        ports, count = (*self._inputs, *self._outputs), len(self._inputs)
        operands = {
            index: Operand.of("graph", f"tensor {port.id!r}", array)
            for index, (port, array) in enumerate(zip(ports, arrays, strict=False))
            if index < count or array is not None
        }
        values: dict[str, int] = {}
        for index, port in enumerate(self._inputs):
            desc, shape = operands[index].desc, port.shape or ()
            wanted = [
                values.setdefault(a, b) if isinstance(a, str) else a
                for a, b in zip(shape, desc.shape, strict=False)
            ]
            if len(shape) != desc.ndim or (tuple(wanted), port.dtype) != (desc.shape, desc.dtype):
                known = "".join(f", with {name} = {values[name]}" for name in values if name in shape)
                port.fail(f"it must be {port.dtype} {shape}{known}; got {desc.dtype} {desc.shape}")
        values.update(zip(self.names[len(self.lengths) :], map(int, elements), strict=True))
        translation = self._compiled.translation(values)
        like = operands[0].source if count else None
        places: list[calling.Place] = []
        for index, desc in enumerate(self.descs(translation, values)):
            places.append(place := operands.get(index) or NewArray(desc, like))
            if (place.desc.shape, place.desc.dtype) != (desc.shape, desc.dtype) or not place.desc.is_plain:
                ports[index].fail(f"it must be a strided {desc.dtype} {desc.shape}, got {place.desc}")
        plan = self._compiled.plan(values, [calling.layout(place.desc) for place in places])
        constant_cache.keep(plan.graph)
        return calling.Binding(plan, places, in_place=placement.in_place_pairs(plan.graph))


def _declared(port: LogicalTensor, type: Type) -> MemoryDesc:
    """Strides hold only for the shape that they were given with."""
    is_void = port.layout == "any" or (isinstance(port.layout, tuple) and port.shape != type.shape)
    return MemoryDesc(*type, None if is_void else port.layout)
