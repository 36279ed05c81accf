"""Images as the methods take them: channels-last, by way of a copy if they are not."""

from collections.abc import Sequence

from tilework import jit
from tilework.cpu.blocks import COPY, ZERO
from tilework.cpu.conv.method import Arena, Margins
from tilework.cpu.implementation import dense_where_open
from tilework.cpu.mapping import map_steps
from tilework.cpu.tensors import Tensor, view_of
from tilework.jit import View
from tilework.layout import DataType, MemoryDesc
from tilework.runtime.steps import Step
from tilework.specs.spec import Spec
from tilework.specs.window import MAX_RANK

CHANNELS_LAST = "axb"


def has_channels_last(desc: MemoryDesc) -> bool:
    return desc.is_plain and (desc.shape[1] == 1 or desc.strides[1] == 1)


def channels_last_where_open(spec: Spec) -> Spec:
    """For all that has as many axes as src. What else is open becomes row-major."""
    images = (name for name, desc in spec.descs.items() if desc.is_any and desc.ndim == spec["src"].ndim)
    return dense_where_open(spec.replace(**{name: spec[name].with_layout(CHANNELS_LAST) for name in images}))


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
    src: Tensor, dtype: DataType, margins: Margins, zero: Tensor | None, arena: Arena, target: jit.Target
) -> tuple[list[Step], Tensor]:
    """Each row as one run of elements, within `margins` of pixels that hold `zero`."""
    desc = src.desc
    is_dense = has_channels_last(desc) and desc.strides[-1] == desc.shape[1]
    if is_dense and desc.dtype is dtype and not any(map(any, margins)):
        return [], src
    margins = [*[(0, 0)] * (desc.ndim - len(margins)), *margins]
    shape = [before + size + after for size, (before, after) in zip(desc.shape, margins, strict=True)]
    copy = arena.take(MemoryDesc(shape, dtype, CHANNELS_LAST))

    def part(sizes: Sequence[int], corner: Sequence[int]) -> Tensor:
        return copy._replace(desc=copy.desc.submemory(sizes, corner))

    steps = map_steps(COPY, part(desc.shape, [before for before, _ in margins]), [src], target)
    for axis, (before, after) in enumerate(margins):
        for first, count in ((0, before), (shape[axis] - after, after)):
            if count:
                corner = [first if other == axis else 0 for other in range(desc.ndim)]
                margin = part([*shape[:axis], count, *shape[axis + 1 :]], corner)
                steps += (
                    map_steps(COPY, margin, [zero], target) if zero else map_steps(ZERO, margin, [], target)
                )
    return steps, copy
