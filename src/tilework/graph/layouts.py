"""Dense layouts as orders of axes, and parts of tensors."""

from collections.abc import Sequence
from string import ascii_lowercase

from tilework.cpu.tensors import Tensor
from tilework.graph.nodes import Order, Type
from tilework.layout import MemoryDesc, sizes


def dense(type: Type, order: Order = ()) -> MemoryDesc:
    """Row-major unless there is an `order`."""
    return MemoryDesc(type.shape, type.dtype, "".join(ascii_lowercase[axis] for axis in order) or None)


def order_of(desc: MemoryDesc) -> Order:
    """The axes by falling stride. Those whose stride means nothing keep their place."""
    strides = [abs(sizes.example(stride)) for stride in desc.strides]
    moving = [axis for axis, size in enumerate(desc.shape) if strides[axis] and sizes.example(size) > 1]
    by_stride = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(by_stride) if axis in moving else axis for axis in range(desc.ndim))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def sliced(tensor: Tensor, axis: int, start: int, length: int, step: int = 1) -> Tensor:
    """The offset goes into the tensor's start, so that equal descriptors share one plan."""
    shape, strides = [*tensor.desc.shape], [*tensor.desc.strides]
    offset = start * strides[axis] * tensor.desc.dtype.itemsize
    shape[axis], strides[axis] = length, strides[axis] * step
    return Tensor(tensor.buffer, MemoryDesc(shape, tensor.desc.dtype, strides), tensor.start + offset)


def window(tensor: Tensor, starts: Sequence[int], shape: Sequence[int]) -> Tensor:
    for axis, (start, length) in enumerate(zip(starts, shape, strict=True)):
        tensor = sliced(tensor, axis, start, length)
    return tensor
