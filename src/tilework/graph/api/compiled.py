"""A compiled partition. Its outputs are updates of further inputs, so they may have any strides."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilework import jit
from tilework.graph import calling, drawing, placement
from tilework.graph.api.constants import constant_cache
from tilework.graph.api.ports import Ports, Tensors, fail, in_order
from tilework.graph.api.tensors import Id, LogicalTensor
from tilework.graph.compiled import Build, Compiled
from tilework.graph.profile import Profile
from tilework.runtime.interop import Array

Allocator = Callable[[int], Any]  # from a number of bytes to a writable buffer of at least as many

_MOST_GATES = 64  # of one partition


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
        self._compiled = Compiled("graph", build)
        self._ports = Ports(self._compiled, self.inputs, self.outputs, shapers)
        # A gate remembers a call by its arrays' shapes, so each set of axes and sizes has its own.
        self._typical, self._gates = dict(typical), functools.lru_cache(_MOST_GATES)(self._ports.gate)
        if typical or not self._ports.names:
            values = self._values({})
            descs = self._ports.descs(self._compiled.translation(values), values)
            constant_cache.keep(self._compiled.plan(values, [*map(calling.layout, descs)]).graph)

    def _values(self, given: Mapping[str, int]) -> dict[str, int]:
        values, names = {**self._typical, **given}, self._ports.names
        if values.keys() != {*names}:
            fail(f"sizes must have a value for each of {names}, got {values}")
        for name, size in values.items():
            if not isinstance(size, numbers.Integral) or (size < 0 and name in self._ports.lengths):
                fail(f"sizes must be integers from 0 up, got {values}")
        return {name: int(values[name]) for name in names}

    def query_logical_tensor(self, id: Id, sizes: Mapping[str, int] = {}) -> LogicalTensor:
        """A port with its shape and strides filled in, for the `sizes` that its shape depends on."""
        values, ports = self._values(sizes), (*self.inputs, *self.outputs)
        descs = self._ports.descs(self._compiled.translation(values), values)
        for port, desc in zip(ports, descs, strict=True):
            if port.id == id:
                return LogicalTensor(id, desc.dtype, desc.shape, desc.strides, constant=port.constant)
        return fail(f"tensor {id!r} is not among the ports {[port.id for port in ports]}")

    def inplace_ports(self, sizes: Mapping[str, int] = {}) -> list[tuple[Id, Id]]:
        """The pairs of an input's id and an output's that may be given the same array."""
        ports, graph = (*self.inputs, *self.outputs), self._compiled.translation(self._values(sizes)).graph
        return [(ports[source].id, ports[target].id) for target, source in placement.in_place_pairs(graph)]

    def execute(self, inputs: Tensors, outputs: Tensors = ()) -> tuple[Array, ...]:
        """Writes the outputs and returns them. Those that are not given are new.

        Arrays may have any strides. Four-bit tensors are `Memory` objects.
        """
        arrays = in_order(inputs, self.inputs, "input")
        if isinstance(outputs, tuple | list) and not outputs:
            return self._run(arrays)
        given = in_order(outputs, self.outputs, "output")
        rest = iter(new := self._run((*arrays, *given)))
        return tuple(next(rest) if array is None else array for array in given) if new else tuple(given)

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
            fail(f"the allocator must return an array or a buffer, got {type(buffer).__name__}")
        if not (data.flags.writeable and data.flags.c_contiguous and data.nbytes >= wanted):
            fail(f"the allocator must return {wanted} bytes that are dense and writable, got {data.nbytes}")
        return SimpleNamespace(data=data, address=data.ctypes.data + -data.ctypes.data % jit.CACHE_LINE)

    def profile(self, inputs: Tensors, repeats: int = 5) -> Profile:
        """The time of each step, on new outputs."""
        arrays = in_order(inputs, self.inputs, "input")
        binding = self._ports.bind(arrays, self._ports.elements(arrays))
        return Profile.of(lambda timings: binding.run(timings=timings), repeats)

    def draw(self, after: str | None = None, sizes: Mapping[str, int] = {}) -> str:
        """Graphviz source for the graph as it runs, or `after` a pass, or for its "source"."""
        return drawing.draw(self._compiled.translation(self._values(sizes)), after)
