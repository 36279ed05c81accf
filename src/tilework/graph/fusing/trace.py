"""One run of a function on stand-ins: how the arrays and numbers that it meets become nodes."""

from __future__ import annotations

import copy
import functools
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from tilework.errors import InvalidArguments
from tilework.graph import build
from tilework.graph.fusing.floats import Compute, Float
from tilework.graph.nodes import Node, Type, Values
from tilework.layout import MemoryDesc, f32, f64
from tilework.ops.packed import PackedFilter
from tilework.ops.quantized import QuantizedWeight
from tilework.runtime import slabs
from tilework.runtime.calls import Operand
from tilework.runtime.interop import Array
from tilework.runtime.memory import Buffer, memory_of

_current: ContextVar[Trace | None] = ContextVar("trace", default=None)
_filters: WeakKeyDictionary[PackedFilter, Node] = WeakKeyDictionary()
_formats: dict[MemoryDesc, QuantizedWeight] = {}


def fail(reason: str) -> NoReturn:
    raise InvalidArguments(f"fuse: {reason}")


def is_active() -> bool:
    return _current.get() is not None


def current() -> Trace:
    return _current.get() or fail("a traced value cannot be used after its function has returned")


def operand(operation: str, label: str, array: Array) -> Operand:
    if isinstance(array, QuantizedWeight):
        return Operand(label, array, memory_of(array))
    found = Operand.of(operation, label, array)
    if found.desc.dtype is f64:
        cast = ".astype(np.float32) in NumPy or .float() in torch"
        raise InvalidArguments(f"{operation}: {label}: float64 is not supported: cast with {cast}")
    return found


def filter_node(weights: PackedFilter) -> Node:
    """A constant, since the form that a convolution wants its weights in depends on the image."""
    return _filters.get(weights) or _filters.setdefault(weights, build.constant(weights.unpack()))


def format_of(weight: QuantizedWeight) -> QuantizedWeight:
    """One weight for all that have this format. Its bytes are never touched, and so take no memory."""
    if weight.desc not in _formats:
        blank = copy.copy(weight)
        blank._handle = np.empty(weight.desc.nbytes, np.uint8)
        _formats.setdefault(weight.desc, blank)
    return _formats[weight.desc]


@functools.lru_cache(maxsize=4096)
def shared_input(position: int, type: Type) -> Node:
    return build.input(f"array {position}", *type)


class Trace:
    """Its `inputs` each have a source: the index of a leaf, a way to compute a float, or an array.

    In a trace that `is_live`, which serves one call, the arrays and floats that turn up are inputs too. Two
    such traces of the same work make the very same nodes. In any other trace they are constants.
    """

    def __init__(self, is_live: bool, is_torch: bool) -> None:
        self.is_live, self.is_torch = is_live, is_torch
        self.inputs: dict[Node, int | Compute | Operand] = {}
        self.tracers: dict[Node, Any] = {}  # of the inputs that are arrays
        self.met: dict[int, Any] = {}  # a live trace's tracers, by the id of their array
        self.snapshots: dict[int, tuple[Node, Values, Values]] | None = None  # once Python could write arrays

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def input(self, type: Type, source: int | Compute | Operand, label: str = "float") -> Node:
        node = shared_input(len(self.inputs), type) if self.is_live else build.input(label, *type)
        self.inputs[node] = source
        return node

    def watch(self, node: Node, array: Operand) -> None:
        """The graph runs later, and by then Python may have written to an array that is not an argument."""
        if self.snapshots is not None and not isinstance(array.source, Buffer):
            elements = array.memory.numpy()
            self.snapshots[id(array.source)] = node, elements, slabs.copy_of(elements)

    def notice_change(self, key: int) -> None:
        """If it has, the nodes so far read the snapshot, and the array counts as new."""
        if self.snapshots and key in self.snapshots:
            node, elements, snapshot = self.snapshots[key]
            bits = f"u{elements.itemsize}"
            if not np.array_equal(elements.view(bits), snapshot.view(bits)):
                self.inputs[node] = Operand.of("fuse", "an array that the function uses", snapshot)
                del self.met[key], self.snapshots[key]

    def number(self, number: Any) -> Node | float:
        """A float that may differ in another call is an input. A whole number stays, as does a size."""
        if type(number) is Float:
            return self.input(Type((), f32), number.compute)
        if isinstance(number, numbers.Integral | np.bool_):
            return int(number) if isinstance(number, np.generic) else number  # type: ignore[return-value]
        value = float(number)
        return self.input(Type((), f32), lambda leaves: value) if self.is_live else value
