"""Views, and operations that put tensors side by side."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence

from tilework.errors import InvalidArguments
from tilework.graph.nodes import Node, broadcast_shape, describe, long_axes
from tilework.graph.ops.assembly import Concat, Update
from tilework.graph.ops.views import Expand, Permute, Reshape, Slice
from tilework.layout import sizes
from tilework.layout.geometry import MAX_RANK


def axis_of(x: Node, axis: int, extra: int = 0) -> int:
    """`axis` counted from the start, among the axes of `x` and `extra` new ones."""
    rank = x.ndim + extra
    if not -rank <= axis < rank:
        raise InvalidArguments(f"axis {axis} is out of range for the shape {describe(x.shape)}")
    return axis % rank


def axes_from(x: Node, axis: int) -> range:
    return range(axis_of(x, axis), x.ndim)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """One size may be -1."""
    rest = [size for size in shape if not sizes.same(size, -1)]
    if len(rest) == len(shape) - 1 and (known := math.prod(rest)):
        shape = [x.size // known if sizes.same(size, -1) else size for size in shape]
    return Reshape(tuple(shape))(x)


def with_rank(x: Node, rank: int) -> Node:
    """With leading axes of length 1."""
    if isinstance(x.op, Expand):  # kept outermost, where passes look for it
        return Expand((1,) * (rank - x.ndim) + x.shape)(with_rank(x.inputs[0], rank))
    return Reshape((1,) * (rank - x.ndim) + x.shape)(x)


def per_channel(x: Node, values: Node) -> Node:
    """In a shape that broadcasts along the second axis of `x`."""
    return reshape(values, (values.size, *(1,) * (x.ndim - 2)))


def unflatten(x: Node, axis: int, parts: int) -> Node:
    """With an axis cut into equal parts, which a new axis before it counts."""
    axis = axis_of(x, axis)
    return reshape(x, (*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :]))


def unsqueeze(x: Node, *axes: int) -> Node:
    new, old = {axis_of(x, axis, len(axes)) for axis in axes}, iter(x.shape)
    if len(new) < len(axes):
        raise InvalidArguments(f"unsqueeze: an axis is repeated in {axes}")
    return Reshape(tuple(1 if axis in new else next(old) for axis in range(x.ndim + len(axes))))(x)


def squeeze(x: Node, *axes: int) -> Node:
    gone = {axis_of(x, axis) for axis in axes}
    return Reshape(tuple(size for axis, size in enumerate(x.shape) if axis not in gone))(x)


def permute(x: Node, axes: Iterable[int]) -> Node:
    return Permute(tuple(axis_of(x, axis) for axis in axes))(x)


def transpose(x: Node, a: int = -2, b: int = -1) -> Node:
    swaps = {axis_of(x, a): axis_of(x, b), axis_of(x, b): axis_of(x, a)}
    return permute(x, (swaps.get(axis, axis) for axis in range(x.ndim)))


def moveaxis(x: Node, source: int, destination: int) -> Node:
    axes = [axis for axis in range(x.ndim) if axis != axis_of(x, source)]
    axes.insert(axis_of(x, destination), source)
    return permute(x, axes)


def expand(x: Node, shape: Sequence[int]) -> Node:
    return Expand(tuple(shape))(with_rank(x, len(shape)))


def broadcast(*xs: Node) -> list[Node]:
    shape = broadcast_shape(Expand(()), [x.shape for x in xs])
    return [expand(x, shape) for x in xs]


def narrow(x: Node, axis: int, start: int, length: int, step: int = 1) -> Node:
    return Slice(axis_of(x, axis), start, length, step)(x)


def select(x: Node, axis: int, index: int) -> Node:
    """One position along an axis, which is dropped."""
    return squeeze(narrow(x, axis, index + x.shape[axis] if index < 0 else index, 1), axis)


def clamped(index: int, size: int, step: int = 1) -> int:
    """A slice's start or stop, counted from the front and kept to the axis."""
    low, high = (0, size) if step > 0 else (-1, size - 1)
    return min(max(index + size if index < 0 else index, low), high)


def range_length(start: int, stop: int, step: int) -> int:
    """`len(range(start, stop, step))`, which would pin symbolic sizes."""
    return max((stop - start + step + (-1 if step > 0 else 1)) // step, 0)


def slice(x: Node, axis: int, start: int | None = None, stop: int | None = None, step: int = 1) -> Node:
    """As Python's `x[start:stop:step]` along `axis`."""
    if step == 0:
        raise InvalidArguments("slice: the step cannot be 0")
    size = x.shape[axis_of(x, axis)]
    first, last = (0, size) if step > 0 else (size - 1, -1)
    first = first if start is None else clamped(start, size, step)
    last = last if stop is None else clamped(stop, size, step)
    length = range_length(first, last, step)
    return narrow(x, axis, first if length else 0, length, step)


def flip(x: Node, axis: int) -> Node:
    return slice(x, axis, step=-1)


def split(x: Node, axis: int, lengths: Sequence[int]) -> list[Node]:
    if sum(lengths) != x.shape[axis_of(x, axis)]:
        raise InvalidArguments(
            f"split: {describe(tuple(lengths))} does not add up to axis {axis} of {describe(x.shape)}"
        )
    starts = itertools.accumulate(lengths, initial=0)
    return [narrow(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def concat(xs: Sequence[Node], axis: int) -> Node:
    return Concat(axis_of(xs[0], axis))(*xs)


def tile(x: Node, repeats: Sequence[int]) -> Node:
    x = with_rank(x, len(repeats))
    doubled = [axis for axis in long_axes(x.shape) if not sizes.same(repeats[axis], 1)]  # they take two axes
    if len(doubled) > 1 and x.ndim + len(doubled) > MAX_RANK:
        x = tile(x, [count if axis == doubled[0] else 1 for axis, count in enumerate(repeats)])
        return tile(x, [1 if axis == doubled[0] else count for axis, count in enumerate(repeats)])
    given, wide = list[int](), list[int]()
    for axis, (count, size) in enumerate(zip(repeats, x.shape, strict=True)):
        given += [1, size] if axis in doubled else [size]
        wide += [count, size] if axis in doubled else [count * size]
    return reshape(expand(reshape(x, given), wide), [*map(operator.mul, repeats, x.shape)])


def pad(x: Node, widths: Sequence[tuple[int, int]], fill: Node | str) -> Node:
    """Adds (before, after) to each axis: a scalar `fill`, or "edge", "reflect" or "wrap". Negative crops."""
    shape = [before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    for axis, (before, after) in enumerate(widths):
        kept = x.shape[axis] - max(-before, 0) - max(-after, 0)
        if kept < 0 <= shape[axis] and isinstance(fill, Node):
            return expand(fill, shape)
        x = narrow(x, axis, max(-before, 0), kept)
    widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    if not any(itertools.chain(*widths)):
        return x
    if isinstance(fill, Node):
        return Update(tuple(before for before, _ in widths))(expand(fill, shape), x)
    for axis, (before, after) in enumerate(widths):
        if before or after:
            x = _extend(x, axis, before, after, fill)
    return x


def _extend(x: Node, axis: int, before: int, after: int, mode: str) -> Node:
    size = x.shape[axis]
    if size == 0 or mode not in ("edge", "reflect", "wrap"):
        raise InvalidArguments(f"pad: axis {axis} of {describe(x.shape)} cannot be extended by {mode!r}")
    if mode == "edge" or size == 1:
        first, last = (
            expand(narrow(x, axis, edge, 1), (*x.shape[:axis], width, *x.shape[axis + 1 :]))
            for edge, width in ((0, before), (size - 1, after))
        )
        return concat([first, x, last], axis)
    if mode == "reflect" and before < size and after < size:
        return concat([narrow(x, axis, before, before, -1), x, narrow(x, axis, size - 2, after, -1)], axis)
    period = x if mode == "wrap" else concat([x, narrow(x, axis, size - 2, size - 2, -1)], axis)
    length = period.shape[axis]
    start, total = -before % length, before + size + after
    repeats = [-(-(start + total) // length) if other == axis else 1 for other in range(x.ndim)]
    return narrow(tile(period, repeats), axis, start, total)
