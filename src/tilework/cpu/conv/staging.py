"""Images as the methods take them: channels-last, by way of a copy if they are not."""

from tilework import jit
from tilework.cpu.blocks import COPY, ZERO
from tilework.cpu.conv.method import Arena
from tilework.cpu.mapping import map_steps
from tilework.cpu.tensors import Tensor, view_of
from tilework.jit import View
from tilework.layout import DataType, MemoryDesc
from tilework.runtime.steps import Step
from tilework.specs.window import MAX_RANK

CHANNELS_LAST = "axb"


def has_channels_last(desc: MemoryDesc) -> bool:
    return desc.is_plain and (desc.shape[1] == 1 or desc.strides[1] == 1)


def with_rank(desc: MemoryDesc, ndim: int) -> MemoryDesc:
    return desc.broadcast_to((*(1,) * (ndim - desc.ndim), *desc.shape))


def image_view(tensor: Tensor) -> View:
    """By batch, depth, height, width and channel."""
    view = view_of(tensor)
    batch, _, *spatial = view.strides
    return view._replace(strides=(batch, *(0,) * (MAX_RANK - len(spatial)), *spatial, view.dtype.itemsize))


def operand_view(tensor: Tensor) -> View:
    """The same for one that broadcasts to an image of as many axes."""
    desc = tensor.desc
    strides = [0 if size == 1 else stride for size, stride in zip(desc.shape, desc.strides, strict=True)]
    view = image_view(tensor._replace(desc=MemoryDesc(desc.shape, desc.dtype, strides, offset=desc.offset)))
    return view._replace(strides=(*view.strides[:-1], strides[1] * desc.dtype.itemsize))


def channels_last(
    src: Tensor, dtype: DataType, arena: Arena, target: jit.Target
) -> tuple[list[Step], Tensor]:
    if has_channels_last(src.desc) and src.desc.dtype is dtype:
        return [], src
    copy = arena.take(MemoryDesc(src.desc.shape, dtype, CHANNELS_LAST))
    return map_steps(COPY, copy, [src], target), copy


def dense_rows(
    src: Tensor,
    dtype: DataType,
    margins: tuple[int, int],
    zero: Tensor | None,
    arena: Arena,
    target: jit.Target,
) -> tuple[list[Step], Tensor]:
    """Each row as one run of elements, between `margins` of pixels that hold `zero`."""
    desc, (before, after) = src.desc, margins
    *outer, width = desc.shape
    if margins == (0, 0) and has_channels_last(desc) and desc.dtype is dtype and desc.strides[-1] == outer[1]:
        return [], src
    copy = arena.take(MemoryDesc((*outer, before + width + after), dtype, CHANNELS_LAST))

    def columns(first: int, count: int) -> Tensor:
        return copy._replace(desc=copy.desc.submemory((*outer, count), (*(0,) * len(outer), first)))

    steps = map_steps(COPY, columns(before, width), [src], target)
    for margin in (columns(0, before), columns(before + width, after)):
        steps += map_steps(COPY, margin, [zero], target) if zero else map_steps(ZERO, margin, [], target)
    return steps, copy
