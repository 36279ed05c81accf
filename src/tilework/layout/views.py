"""Other ways to index the same memory: a part of it, another shape, another order of axes, a broadcast.

No view moves an element. Each function raises with the bare reason, and `MemoryDesc` adds the context.
"""

from math import prod
from typing import NamedTuple

from tilework.errors import InvalidArguments
from tilework.layout.geometry import RUNTIME, Geometry, Ints, period
from tilework.layout.tags import parse_tag


def submemory(parent: Geometry, shape: Ints, offsets: Ints) -> Geometry:
    """The part of `parent` that has `shape` and starts at `offsets`."""
    if not len(shape) == len(offsets) == len(parent.shape):
        raise InvalidArguments(f"expected {len(parent.shape)} sizes and as many offsets")
    padded = []
    for axis, (size, start, dim) in enumerate(zip(shape, offsets, parent.shape, strict=True)):
        block = period(parent.blocks, axis)
        at_edge = start + size == dim
        if not 0 <= start <= start + size <= dim:
            raise InvalidArguments(f"axis {axis} is out of range")
        if start % block:
            raise InvalidArguments(f"axis {axis} must start at a multiple of its block, {block}")
        if size > block and size % block and not at_edge:
            raise InvalidArguments(f"axis {axis} must take whole blocks of {block}, part of one, or the rest")
        # Away from the edge, the rest of a block holds the parent's elements, which nobody may zero.
        padded.append(parent.padded_shape[axis] - start if at_edge else size)
    return parent._replace(shape=shape, padded_shape=tuple(padded), offset=parent.address(offsets))


def selected(parent: Geometry, index: Ints) -> Geometry:
    """What `index` picks along the leading axes. A reshape could give a block to the wrong unit axis."""
    count = len(index)
    if count > len(parent.shape) or not all(0 <= i < n for i, n in zip(index, parent.shape, strict=False)):
        raise InvalidArguments("the index is out of range")
    if any(axis < count for axis, _ in parent.blocks):
        raise InvalidArguments("an indexed axis is blocked")
    offset = parent.offset + sum(at * stride for at, stride in zip(index, parent.strides, strict=False))
    blocks = tuple((axis - count, size) for axis, size in parent.blocks)
    return Geometry(parent.shape[count:], parent.padded_shape[count:], parent.strides[count:], blocks, offset)


def permute(source: Geometry, axes: Ints) -> Geometry:
    """Axis `i` of the result is axis `axes[i]` of `source`."""
    ndim = len(source.shape)
    order = [axis + ndim if axis < 0 else axis for axis in axes]
    if sorted(order) != list(range(ndim)):
        raise InvalidArguments(f"expected each of {ndim} axes once")
    shape, padded, strides = (
        tuple(values[axis] for axis in order)
        for values in (source.shape, source.padded_shape, source.strides)
    )
    blocks = tuple((order.index(axis), size) for axis, size in source.blocks)
    return Geometry(shape, padded, strides, blocks, source.offset)


def broadcast_to(source: Geometry, shape: Ints) -> Geometry:
    """`source` repeated along its length-1 axes and along new leading ones."""
    added = len(shape) - len(source.shape)
    if added < 0:
        raise InvalidArguments("axes cannot be removed")
    padded, strides = list(shape), [0] * len(shape)
    for axis, dim in enumerate(source.shape):
        if dim == shape[added + axis]:
            padded[added + axis], strides[added + axis] = source.padded_shape[axis], source.strides[axis]
        elif dim != 1:
            raise InvalidArguments(f"axis {axis} has neither length 1 nor the length asked for")
        elif period(source.blocks, axis) > 1:
            raise InvalidArguments(f"axis {axis} is blocked")
    blocks = tuple((added + axis, size) for axis, size in source.blocks)
    return Geometry(shape, tuple(padded), tuple(strides), blocks, source.offset)


def reshape(source: Geometry, shape: Ints) -> Geometry:
    """The elements of `source` in row-major order, under `shape`: merge all that can be, then split."""
    if RUNTIME in shape or prod(shape) != prod(source.shape):
        raise InvalidArguments("the number of elements must stay the same")
    if shape == source.shape:
        return source
    if 0 in shape:
        return parse_tag("x", len(shape)).lay_out(shape, source.offset)

    padded, strides = list(shape), [1] * len(shape)
    unplaced = list(range(len(shape)))
    heirs = {}  # the new axis that takes over the blocks of an old one
    for run in _runs(source):
        parts = _take_factors(unplaced, shape, run.size)
        heir = heirs[run.axis] = parts[0]
        block = period(source.blocks, run.axis)
        if len(parts) > 1 and shape[heir] % block:
            raise InvalidArguments(f"axis {run.axis} would be split inside its block of {block}")
        padded[heir] += source.padded_shape[run.axis] - source.shape[run.axis]
        stride = run.stride
        for axis in parts:
            strides[axis] = stride
            stride *= shape[axis] // block if axis == heir else shape[axis]
    blocks = tuple((heirs[axis], size) for axis, size in source.blocks)
    return Geometry(shape, tuple(padded), tuple(strides), blocks, source.offset)


class _Run(NamedTuple):
    """Neighbouring axes that act as one; `axis` is the innermost. A blocked axis is always alone."""

    axis: int
    size: int
    stride: int


def _runs(source: Geometry) -> list[_Run]:
    """The longest runs in `source`, innermost first."""
    blocked = {axis for axis, _ in source.blocks}
    runs: list[_Run] = []
    for axis in reversed(range(len(source.shape))):
        size, stride = source.shape[axis], source.strides[axis]
        if size == 1 and axis not in blocked:
            continue
        if runs and blocked.isdisjoint((axis, runs[-1].axis)) and stride == runs[-1].size * runs[-1].stride:
            runs[-1] = runs[-1]._replace(size=runs[-1].size * size)
        else:
            runs.append(_Run(axis, size, stride))
    return runs


def _take_factors(unplaced: list[int], shape: Ints, size: int) -> list[int]:
    """Pop the innermost axes whose lengths multiply to `size`, passing over unit axes unless it is 1."""
    parts = []
    product = 1
    while unplaced:
        axis = unplaced.pop()
        if shape[axis] > 1 or size == 1:
            parts.append(axis)
            product *= shape[axis]
            if product == size:
                return parts
    raise InvalidArguments("that needs a copy, since only dense, unblocked axes can be merged or dropped")
