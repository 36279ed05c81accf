"""Memory on a GPU. A PyTorch tensor owns the bytes."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc, boxes, data_type, padding_boxes, u8
from tilework.runtime import interop
from tilework.runtime.engine import Engine, engine_of
from tilework.runtime.interop import Array
from tilework.runtime.memory import Memory

# The native call gate reads every buffer's handle as a NumPy array. It has no recipe for this class.
NO_HANDLE = np.empty(0, np.uint8)


@functools.lru_cache(maxsize=4096)
def _describe(shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...]) -> MemoryDesc:
    return MemoryDesc(shape, data_type(dtype), strides)


class DeviceMemory(Memory):
    """What `Memory(desc, engine=gpu)` gives. The data handle lies `shift` bytes into `owner`."""

    __slots__ = ("engine", "owner", "shift")
    owner: Any
    shift: int

    @classmethod
    def blank(cls, engine: Engine) -> Self:
        memory = object.__new__(cls)
        memory.engine, memory._handle = engine, NO_HANDLE
        return memory

    @classmethod
    def over(cls, desc: MemoryDesc, engine: Engine, owner: Any, shift: int = 0) -> Self:
        memory = cls.blank(engine)
        memory._desc, memory.owner, memory.shift = desc, owner, shift
        return memory

    @classmethod
    def of_tensor(cls, tensor: Any) -> Self:
        interop.check_tensor(tensor)
        return cls.over(
            _describe(tuple(tensor.shape), tensor.dtype, tensor.stride()), engine_of(tensor), tensor
        )

    def described(self, desc: MemoryDesc) -> Self:
        return self.over(desc, self.engine, self.owner, self.shift)

    def __copy__(self) -> Self:
        return self.described(self._desc)

    def _allocate(self) -> Array:
        data = self.engine.device.empty(MemoryDesc((self._desc.nbytes,), u8))
        return data.zero_() if self._desc.padded_shape != self._desc.shape else data

    def set_data_handle(self, data: Array) -> None:
        if engine_of(data) != self.engine:
            raise InvalidArguments(f"memory on {self.engine} cannot lie over data on {engine_of(data)}")
        given = self.engine.device.share(data)
        if given.desc.size and (given.desc.tag is None or given.desc.offset):
            raise InvalidArguments(f"a data handle must be dense, but has the strides {given.desc.strides}")
        if given.desc.nbytes < self._desc.nbytes:
            raise InvalidArguments(f"{self._desc} needs {self._desc.nbytes} bytes, got {given.desc.nbytes}")
        self.owner, self.shift = given.owner, given.shift - min(self._desc.span[0], 0)

    def submemory(self, shape: tuple[int, ...], offsets: tuple[int, ...]) -> Memory:
        return self.described(self._desc.submemory(shape, offsets))

    @property
    def address(self) -> int:
        return int(self.owner.data_ptr()) + self.shift

    @property
    def writable(self) -> bool:
        return True

    @property
    def data(self) -> Any:
        """All the bytes, padding and gaps included, as a flat tensor."""
        start = (
            self.owner.storage_offset() * self.owner.element_size() + self.shift + min(self._desc.span[0], 0)
        )
        return self.engine.device.window(self.owner.untyped_storage(), start, self._desc.nbytes)

    def tensor(self) -> Any:
        """A view of a plain layout."""
        desc, torch = self._desc, interop.loaded_torch()
        if min(desc.byte_strides, default=0) < 0 or desc.offset < 0:
            raise InvalidArguments(f"{desc} has negative strides or offsets, which tensors lack")
        elements = self.data.view(getattr(torch, desc.dtype.numpy_name))
        return elements.as_strided(desc.shape, desc.strides, elements.storage_offset() + desc.offset)

    def outline(self) -> NDArray[Any]:
        desc, width = self._desc, self._desc.dtype.itemsize
        data = self.address + desc.offset * width, True
        interface = {"version": 3, "data": data, "shape": desc.shape, "strides": desc.byte_strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface | {"typestr": f"=u{width}"}))

    def bits(self) -> NoReturn:
        raise InvalidArguments(f"the memory is on {self.engine}: call tensor(), or reorder it to the CPU")

    def __dlpack__(self, **options: Any) -> Any:
        return self.tensor().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, index = self.owner.__dlpack_device__()
        return kind, index

    def __reduce__(self) -> tuple[Any, ...]:
        return _uploaded, (self._desc, _bytes_of(self).cpu().numpy(), self.engine)

    def __repr__(self) -> str:
        return f"<Memory {self._desc} on {self.engine}>"


def _uploaded(desc: MemoryDesc, data: NDArray[Any], engine: Engine) -> Memory:
    return Memory(desc, engine.device.upload(data))


def _bytes_of(memory: Memory) -> Any:
    """All the bytes of a memory on any engine, as a plain tensor."""
    torch = interop.loaded_torch()
    if isinstance(memory, DeviceMemory):
        return memory.data.as_subclass(torch.Tensor)
    return torch.from_numpy(memory.data if memory.writable else memory.data.copy())


def mirror(memory: Memory, engine: Engine, is_read: bool = True) -> DeviceMemory:
    """A twin on `engine` of a memory that lies elsewhere, with its elements if they will be read."""
    desc = memory.desc
    low, high = desc.span
    data = engine.device.empty(MemoryDesc((high - low,), u8))
    if is_read and not desc.ndim and desc.dtype.bits >= 8 and not memory.engine.device:
        # A fill takes its value as an argument, where a copy would wait for the stream.
        bits = memory.bits().view(f"i{desc.dtype.itemsize}")
        data.view(getattr(interop.loaded_torch(), bits.dtype.name)).fill_(int(bits))
    elif is_read or desc.dtype.bits < 8:
        data.as_subclass(interop.loaded_torch().Tensor).copy_(
            _bytes_of(memory)[low - min(low, 0) : high - min(low, 0)]
        )
    return DeviceMemory.over(desc, engine, data, -low)


def write_back(twin: DeviceMemory, memory: Memory) -> None:
    """Copies the elements and padding from a mirror, and leaves the gaps between them alone."""
    desc, width = memory.desc, memory.desc.dtype.itemsize
    low, high = desc.span
    target = _bytes_of(memory)[low - min(low, 0) : high - min(low, 0)]
    source = twin.owner.as_subclass(type(target))
    if desc.tag is not None:
        target.copy_(source)
        return
    source = source.to(target.device)
    for axes, (offset,) in [*boxes([desc]), *padding_boxes(desc)]:
        # Both have the same layout, so an axis may be walked from either end.
        first = offset + sum((size - 1) * min(stride, 0) for size, (stride,) in axes)
        sizes, strides = (
            [*(axis.size for axis in axes), width],
            [*(abs(a.strides[0]) * width for a in axes), 1],
        )
        into, out_of = (
            t.as_strided(sizes, strides, t.storage_offset() + first * width - low) for t in (target, source)
        )
        into.copy_(out_of)
    if target.is_cuda:  # those copies ran on the other GPU's stream, which the call's event must cover
        cuda = interop.loaded_torch().cuda
        cuda.current_stream(twin.engine.index).wait_stream(cuda.current_stream(target.device))
