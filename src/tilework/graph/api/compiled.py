"""A compiled partition. Its outputs are updates of further inputs, so they may have any strides."""

from __future__ import annotations

import functools
import numbers
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from tilework import jit
from tilework.errors import InvalidArguments
from tilework.graph import calling, drawing, placement
from tilework.graph.api.shared import constant_cache
from tilework.graph.api.tensors import Id, LogicalTensor
from tilework.graph.compiled import Build, Compiled, Translation
from tilework.graph.layouts import dense
from tilework.graph.nodes import Type, Values
from tilework.graph.profile import Profile
from tilework.layout import MemoryDesc
from tilework.layout.geometry import MAX_RANK
from tilework.ops.reorder import reorder
from tilework.runtime.calls import Call, NewArray, Operand
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array

Allocator = Callable[[int], Any]  # from a number of bytes to a writable buffer of at least as many
Tensors = Sequence[Array] | Mapping[Id, Array]  # in the order of the ports, or by id

_MOST_GATES = 64  # of one partition


def _fail(reason: str) -> NoReturn:
    raise InvalidArguments(f"graph: {reason}")


def as_sizes(values: Values) -> list[int]:
    """Elements that a plan depends on count as named sizes, and floats do so by their bits."""
    return [*map(int, values.view(np.int32).flat if values.dtype == np.float32 else values.flat)]


class CompiledPartition:
    """It may be executed from several threads at once."""

    def __init__(
        self,
        build: Build,
        inputs: Sequence[LogicalTensor],
        outputs: Sequence[LogicalTensor],
        shapers: Mapping[Id, Sequence[str]],
        typical: Mapping[str, int],
        allocator: Allocator | None,
    ) -> None:
        self.inputs, self.outputs, self._allocator = tuple(inputs), tuple(outputs), allocator
        self._ports = _Ports(Compiled("graph", build), self.inputs, self.outputs, shapers)
        # A gate remembers a call by its arrays' shapes, so each set of axes and sizes has its own.
        self._typical, self._gates = dict(typical), functools.lru_cache(_MOST_GATES)(self._ports.gate)
        if typical or not self._ports.names:
            values = self._values({})
            descs = self._ports.descs(self._ports.compiled.translation(values), values)
            constant_cache.keep(self._ports.compiled.plan(values, [*map(calling.layout, descs)]).graph)

    def _values(self, given: Mapping[str, int]) -> dict[str, int]:
        values, names = {**self._typical, **given}, self._ports.names
        if values.keys() != {*names}:
            _fail(f"sizes must have a value for each of {names}, got {values}")
        for name, size in values.items():
            if not isinstance(size, numbers.Integral) or (size < 0 and name in self._ports.lengths):
                _fail(f"sizes must be integers from 0 up, got {values}")
        return {name: int(values[name]) for name in names}

    def query_logical_tensor(self, id: Id, sizes: Mapping[str, int] = {}) -> LogicalTensor:
        """A port with its shape and strides filled in, for the `sizes` that its shape depends on."""
        values, ports = self._values(sizes), (*self.inputs, *self.outputs)
        for port, desc in zip(
            ports, self._ports.descs(self._ports.compiled.translation(values), values), strict=True
        ):
            if port.id == id:
                return LogicalTensor(id, desc.dtype, desc.shape, desc.strides, constant=port.constant)
        _fail(f"tensor {id!r} is not among the ports {[port.id for port in ports]}")

    def inplace_ports(self, sizes: Mapping[str, int] = {}) -> list[tuple[Id, Id]]:
        """The pairs of an input's id and an output's that may be given the same array."""
        ports, graph = (
            (*self.inputs, *self.outputs),
            self._ports.compiled.translation(self._values(sizes)).graph,
        )
        return [(ports[source].id, ports[target].id) for target, source in placement.in_place_pairs(graph)]

    def execute(self, inputs: Tensors, outputs: Tensors = ()) -> tuple[Array, ...]:
        """Writes the outputs and returns them. Those that are not given are new.

        Arrays may have any strides. Four-bit tensors are `Memory` objects.
        """
        arrays = _in_order(inputs, self.inputs, "input")
        if not (isinstance(outputs, tuple | list) and not outputs):
            given = _in_order(outputs, self.outputs, "output")
            new = self._run((*arrays, *given))
            rest = iter(new)
            return tuple(next(rest) if array is None else array for array in given) if new else tuple(given)
        return self._run(arrays)

    def _run(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        elements = self._ports.elements(arrays) if self._ports.shapers else ()
        if self._allocator:
            return tuple(self._ports.bind(arrays, elements).run(self._allocate))
        return tuple(self._gates(elements)(*arrays))

    def _allocate(self, nbytes: int) -> SimpleNamespace:
        assert self._allocator
        wanted = nbytes + jit.CACHE_LINE
        buffer = self._allocator(wanted)
        try:
            data = np.from_dlpack(buffer) if hasattr(buffer, "__dlpack__") else np.asarray(memoryview(buffer))
        except (TypeError, BufferError, RuntimeError):
            _fail(f"the allocator must return an array or a buffer, got {type(buffer).__name__}")
        if not (data.flags.writeable and data.flags.c_contiguous and data.nbytes >= wanted):
            _fail(f"the allocator must return {wanted} bytes that are dense and writable, got {data.nbytes}")
        return SimpleNamespace(data=data, address=data.ctypes.data + -data.ctypes.data % jit.CACHE_LINE)

    def profile(self, inputs: Tensors, repeats: int = 5) -> Profile:
        """The time of each step, on new outputs."""
        arrays = _in_order(inputs, self.inputs, "input")
        binding = self._ports.bind(arrays, self._ports.elements(arrays))
        return Profile.of(lambda timings: binding.run(timings=timings), repeats)

    def draw(self, after: str | None = None, sizes: Mapping[str, int] = {}) -> str:
        """Graphviz source for the graph as it runs, or `after` a pass, or for its "source"."""
        return drawing.draw(self._ports.compiled.translation(self._values(sizes)), after)


def _in_order(given: Tensors, ports: Sequence[LogicalTensor], side: str) -> Sequence[Array]:
    if isinstance(given, tuple | list) and len(given) == len(ports):
        return given
    ids = [port.id for port in ports]
    if not isinstance(given, Mapping):
        got = len(given) if isinstance(given, tuple | list) else type(given).__name__
        _fail(f"expected a list or a dict with the {len(ports)} {side}s {ids}, got {got}")
    if unknown := [id for id in given if id not in ids]:
        _fail(f"tensor {unknown[0]!r} is not among the {side}s {ids}")
    return [*map(given.get, ids)]


class _Ports:
    """Checks arrays against the ports, and binds them to a plan."""

    def __init__(
        self,
        compiled: Compiled,
        inputs: Sequence[LogicalTensor],
        outputs: Sequence[LogicalTensor],
        shapers: Mapping[Id, Sequence[str]],
    ) -> None:
        """`shapers` names the elements of the inputs that hold axes or sizes."""
        self.compiled, self._inputs, self._outputs, self.shapers = compiled, inputs, outputs, shapers
        self.lengths = [*{size: None for t in inputs for size in t.shape or () if isinstance(size, str)}]
        self.names = [*self.lengths, *(name for names in shapers.values() for name in names)]
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            _fail(f"{twice[0]!r} names an element of a tensor of axes or sizes, and another size too")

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
        translation = self.compiled.translation(values)
        like = operands[0].source if count else None
        places: list[calling.Place] = []
        for index, desc in enumerate(self.descs(translation, values)):
            places.append(place := operands.get(index) or NewArray(desc, like))
            if (place.desc.shape, place.desc.dtype) != (desc.shape, desc.dtype) or not place.desc.is_plain:
                ports[index].fail(f"it must be a strided {desc.dtype} {desc.shape}, got {place.desc}")
        plan = self.compiled.plan(values, [calling.layout(place.desc) for place in places])
        constant_cache.keep(plan.graph)
        return calling.Binding(plan, places, in_place=placement.in_place_pairs(plan.graph))


def _declared(port: LogicalTensor, type: Type) -> MemoryDesc:
    """Strides hold only for the shape that they were given with."""
    is_void = port.layout == "any" or (isinstance(port.layout, tuple) and port.shape != type.shape)
    return MemoryDesc(*type, None if is_void else port.layout)
