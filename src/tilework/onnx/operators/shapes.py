"""Operators that make shapes, or that only rearrange elements."""

import math
from collections.abc import Sequence

from tilework.errors import InvalidArguments
from tilework.graph import build
from tilework.graph.nodes import Node, broadcast_shape, describe
from tilework.graph.ops.views import Expand
from tilework.layout import f32, f64, sizes
from tilework.onnx import folding
from tilework.onnx.operators.registry import operator
from tilework.onnx.operators.site import Ints, Site, Value, choose
from tilework.onnx.tensors import element_type


def _shape(at: Site, shape: Ints) -> tuple[int, ...]:
    numbers = tuple(at.numbers(shape))
    if any(size < 0 for size in numbers):
        raise InvalidArguments(f"the shape {describe(numbers)} has a negative size")
    return numbers


@operator("Identity")
def identity(at: Site, x: Value) -> Value:
    return x


@operator("Shape")
def shape_of(at: Site, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return folding.tensor(x.shape[start:end], [len(x.shape[start:end])])


@operator("Size")
def size_of(at: Site, x: Node) -> Node:
    return build.number(x.size)


@operator("Reshape")
def reshape(at: Site, x: Node, shape: Ints, *, allowzero: int = 0) -> Node:
    numbers = at.numbers(shape)
    if not allowzero:
        numbers = [x.shape[axis] if size == 0 else size for axis, size in enumerate(numbers)]
    return build.reshape(x, numbers)


def flattened(x: Node, axis: int) -> Node:
    axis = axis if axis == x.ndim else build.axis_of(x, axis)
    return build.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Flatten")
def flatten(at: Site, x: Node, *, axis: int) -> Node:
    return flattened(x, axis)


@operator("Squeeze")
def squeeze(at: Site, x: Node, axes: Ints | None = None) -> Node:
    chosen = [axis for axis, size in enumerate(x.shape) if size == 1] if axes is None else at.axes(axes)
    if any(x.shape[build.axis_of(x, axis)] != 1 for axis in chosen):
        raise InvalidArguments(f"the axes {chosen} of {describe(x.shape)} must have the length 1")
    return build.squeeze(x, *chosen)


@operator("Unsqueeze")
def unsqueeze(at: Site, x: Node, axes: Ints) -> Node:
    return build.unsqueeze(x, *at.axes(axes))


@operator("Transpose")
def transpose(at: Site, x: Node, *, perm: Sequence[int] | None = None) -> Node:
    return build.permute(x, reversed(range(x.ndim)) if perm is None else perm)


@operator("Concat")
def concat(at: Site, *inputs: Node, axis: int) -> Node:
    # PyTorch lets an empty vector stand for an empty tensor of any shape, and its exports keep that.
    return build.concat([x for x in inputs if not sizes.same(x.shape, (0,))] or inputs, axis)


def chunks(size: int, length: int, count: int) -> list[int]:
    return [*[length] * (count - 1), size - length * (count - 1)]


@operator("Split")
def split_apart(
    at: Site, x: Node, split: Ints | None = None, *, axis: int, num_outputs: int = 0
) -> list[Node]:
    size, count = x.shape[build.axis_of(x, axis)], len(at.instruction.outputs)
    if num_outputs not in (0, count):
        raise InvalidArguments(f"num_outputs is {num_outputs}, but it has {count} outputs")
    return build.split(x, axis, _shape(at, split or ()) or chunks(size, (size + count - 1) // count, count))


@operator("Slice")
def slice_out(
    at: Site, x: Node, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Node:
    firsts, lasts = at.numbers(starts), at.numbers(ends)
    along, strides = at.axes(axes) or range(len(firsts)), at.axes(steps) or [1] * len(firsts)
    for axis, first, last, step in zip(along, firsts, lasts, strides, strict=True):
        size = x.shape[build.axis_of(x, axis)]
        if step < 0 and first < -size:  # where Python would take nothing
            first = 0
        x = build.slice(x, axis, first, last, max(min(step, 2**31), -(2**31)))
    return x


@operator("Expand")
def expand(at: Site, x: Node, shape: Node) -> Node:
    return build.expand(x, broadcast_shape(Expand(()), [x.shape, _shape(at, shape)]))


@operator("Tile")
def tile(at: Site, x: Node, repeats: Node) -> Node:
    if len(counts := _shape(at, repeats)) != x.ndim:
        raise InvalidArguments(f"{describe(x.shape)} needs {x.ndim} repeats, got {describe(counts)}")
    return build.tile(x, counts)


@operator("ConstantOfShape")
def constant_of_shape(at: Site, shape: Node, *, value: Node | None = None) -> Node:
    return build.expand(build.reshape(value, ()) if value else build.scalar(0, f32), _shape(at, shape))


@operator("Range")
def arange(at: Site, start: Node, limit: Node, delta: Node, *, stash_type: int = 1) -> Node:
    first, last, step = at.number(start), at.number(limit), sizes.pinned(at.number(delta))
    if not step:
        raise InvalidArguments("delta cannot be 0")
    if not any(isinstance(number, float) for number in (first, last, step)):
        return build.iota(build.range_length(first, last, step), start.dtype, first, step)
    counts = build.iota(max(math.ceil((last - first) / step), 0), f64 if start.dtype is f64 else f32)
    return build.apply(
        lambda i, a, d: a + i * d,
        counts,
        build.reshape(start, ()),
        build.reshape(delta, ()),
        dtype=start.dtype,
    )


@operator("Pad")
def pad(
    at: Site, x: Node, pads: Ints, value: Node | float | None = None, axes: Node | None = None, *, mode: str
) -> Node:
    numbers, along = at.numbers(pads), [build.axis_of(x, axis) for axis in at.axes(axes)] or range(x.ndim)
    pairs = zip(numbers[: len(along)], numbers[len(along) :], strict=True)
    widths = dict(zip(along, pairs, strict=True))
    fill = build.reshape(value, ()) if isinstance(value, Node) else build.scalar(value or 0, x.dtype)
    return build.pad(
        x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], fill if mode == "constant" else mode
    )


@operator("Trilu")
def triangle(at: Site, x: Node, k: Node | None = None, *, upper: int) -> Node:
    return build.triangle(x, k or 0, bool(upper))


@operator("EyeLike")
def eye_like(at: Site, x: Node, *, k: int, dtype: int = 0) -> Node:
    return build.cast(build.on_diagonals(x, "eq", k), element_type(dtype) if dtype else x.dtype)


@operator("DepthToSpace")
def depth_to_space(at: Site, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    (n, channels, height, width), b = x.shape, blocksize
    c = channels // (b * b)
    split, axes = choose(
        "mode", mode, {"DCR": ((b, b, c), (3, 4, 1, 5, 2)), "CRD": ((c, b, b), (1, 4, 2, 5, 3))}
    )
    blocks = build.permute(build.reshape(x, (n, *split, height, width)), (0, *axes))
    return build.reshape(blocks, (n, c, height * b, width * b))


@operator("SpaceToDepth")
def space_to_depth(at: Site, x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    (n, c, height, width), b = x.shape, blocksize
    axes = choose("mode", mode, {"DCR": (3, 5, 1), "CRD": (1, 3, 5)})
    blocks = build.permute(build.reshape(x, (n, c, height // b, b, width // b, b)), (0, *axes, 2, 4))
    return build.reshape(blocks, (n, c * b * b, height // b, width // b))
