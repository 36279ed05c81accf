"""Memory objects: a descriptor, and a handle to the bytes that it describes."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tilework.errors import InvalidArguments
from tilework.layout import DataType, MemoryDesc
from tilework.runtime import allocator, interop
from tilework.runtime.engine import CPU, Engine, engine_of
from tilework.runtime.interop import Array


@functools.lru_cache(maxsize=4096)
def _shared(desc: MemoryDesc) -> MemoryDesc:
    """One object for equal descriptors, because the call gate tells them apart by identity."""
    return desc


class Buffer:
    """Described bytes: what the call gate needs of a `Memory` or a packed weight."""

    __slots__ = ("_desc", "_handle")
    only_for: ClassVar[str | None] = None  # the one operation that knows what the bytes mean
    engine: Engine = CPU

    def __init__(self, desc: MemoryDesc, handle: NDArray[Any]) -> None:
        self._desc = _shared(desc)
        self._handle = handle  # its first element is at the data handle, and it keeps the owner alive

    @property
    def desc(self) -> MemoryDesc:
        return self._desc

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        Buffer.__init__(twin, self._desc, self._handle)
        return twin


def memory_of(buffer: Buffer, desc: MemoryDesc | None = None) -> Memory:
    """The buffer's bytes as they are now: a later change of its handle leaves the result alone."""
    if buffer.engine.device:
        interop.refuse_gpu(buffer.engine.index)
    return _wrap(desc or buffer._desc, buffer._handle)


def _wrap(desc: MemoryDesc, handle: NDArray[Any]) -> Memory:
    memory = object.__new__(Memory)
    Buffer.__init__(memory, desc, handle)
    return memory


def has_odd_strides(array: NDArray[Any]) -> bool:
    """Whether elements lie a fraction of an element apart, as a field of packed records does."""
    steps = zip(array.shape, array.strides, strict=True)
    return any(size > 1 and stride % array.itemsize for size, stride in steps)


def describe(view: NDArray[Any], dtype: DataType) -> Memory:
    if dtype.bits < 8:
        raise InvalidArguments(
            f"an array of {dtype} takes a byte for each element, where two should share one"
        )
    if has_odd_strides(view):
        raise InvalidArguments(f"the strides {view.strides} are not whole elements of {dtype}")
    return _wrap(MemoryDesc(view.shape, dtype, [stride // view.itemsize for stride in view.strides]), view)


class Memory(Buffer):
    """A tensor in any layout.

    `Memory(desc)` allocates: the padding is zero and the elements are not initialised.
    `Memory(desc, data)` lies over the bytes of a dense array, and keeps it alive.
    Its `engine` is by default that of `data`, or else the CPU.
    """

    __slots__ = ()

    def __new__(cls, desc: MemoryDesc, data: Array | None = None, engine: Engine | None = None) -> Memory:
        engine = engine_of(data) if engine is None else engine
        if not isinstance(engine, Engine):
            raise InvalidArguments(f"memory needs an Engine, got {engine!r}")
        memory: Memory = engine.device.blank_memory(engine) if engine.device else object.__new__(cls)
        return memory

    def __init__(self, desc: MemoryDesc, data: Array | None = None, engine: Engine | None = None) -> None:
        if not isinstance(desc, MemoryDesc) or not desc or desc.is_any or desc.is_runtime:
            raise InvalidArguments(f"memory needs a descriptor with known sizes and layout, got {desc!r}")
        if data is not None and engine_of(data) != self.engine:
            raise InvalidArguments(f"memory on {self.engine} cannot lie over data on {engine_of(data)}")
        self._desc = _shared(desc)
        self.set_data_handle(self._allocate() if data is None else data)

    def _allocate(self) -> Array:
        data = allocator.allocate(self._desc.nbytes)
        if self._desc.padded_shape != self._desc.shape:
            data.fill(0)
        return data

    @staticmethod
    def from_array(array: Array) -> Memory:
        """Shares the elements of a NumPy array, a torch tensor or any DLPack array, with its strides."""
        device = engine_of(array).device
        memory: Memory = device.share(array) if device else describe(*interop.share(array))
        return memory

    def set_data_handle(self, data: Array) -> None:
        """Moves this memory onto the bytes of another dense array. Bound primitives follow."""
        view, _ = interop.share(data)
        if not view.transpose(np.argsort(view.strides)[::-1]).flags.c_contiguous:
            raise InvalidArguments(f"a data handle must be dense, but has the strides {view.strides}")
        if view.nbytes < self._desc.nbytes:
            raise InvalidArguments(f"{self._desc} needs {self._desc.nbytes} bytes, got {view.nbytes}")
        self._handle = view.ravel("K").view(np.uint8)[-min(self._desc.span[0], 0) :]

    def submemory(self, shape: tuple[int, ...], offsets: tuple[int, ...]) -> Memory:
        """A part of this memory, over the same bytes."""
        return _wrap(self._desc.submemory(shape, offsets), self._handle)

    @property
    def address(self) -> int:
        """The data handle as a number."""
        return int(self._handle.__array_interface__["data"][0])

    @property
    def writable(self) -> bool:
        return self._handle.flags.writeable

    @property
    def data(self) -> NDArray[np.uint8]:
        """All the bytes, padding and gaps included, as a flat array."""
        return self._window(min(self._desc.span[0], 0), (self._desc.nbytes,), (1,), 1)

    def bits(self) -> NDArray[Any]:
        """A plain layout's elements as unsigned integers."""
        desc, itemsize = self._desc, self._desc.dtype.itemsize
        return self._window(desc.offset * itemsize, desc.shape, desc.byte_strides, itemsize)

    def outline(self) -> NDArray[Any]:
        """An array with the addresses of `bits`, for finding overlaps. It may not be read."""
        return self.bits()

    def numpy(self) -> NDArray[Any]:
        """A view of a plain layout. A blocked one needs a reorder first."""
        return self.bits().view(self._desc.dtype.numpy)

    def _window(
        self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], width: int
    ) -> NDArray[Any]:
        data = (self.address + offset, not self.writable)
        interface = {"version": 3, "data": data, "shape": shape, "strides": strides, "typestr": f"=u{width}"}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self._handle))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return interop.export(self.bits(), self._desc.dtype, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return interop.CPU_DEVICE

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, (self._desc, self.data)

    def __repr__(self) -> str:
        return f"<Memory {self._desc}>"
