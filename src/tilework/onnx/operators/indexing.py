"""Operators that find elements by index, or indices by element."""

import math

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.expr import rows
from tilework.graph import build
from tilework.graph.nodes import Node, describe
from tilework.graph.ops.indexing import ArgExtreme, Cumulative, TopK
from tilework.graph.ops.leaves import Literal
from tilework.layout import boolean, s64
from tilework.onnx.operators.registry import operator
from tilework.onnx.operators.shapes import flattened
from tilework.onnx.operators.site import Ints, Site, choose

_REDUCTIONS = {"none": "replace", "add": "add", "mul": "mul", "min": "min", "max": "max"}


@operator("Gather")
def gather(at: Site, x: Node, indices: Node, *, axis: int) -> Node:
    axis = build.axis_of(x, axis)
    if not (isinstance(indices.op, Literal) and indices.size == 1):
        return build.take(x, indices, axis)
    if not -x.shape[axis] <= (index := at.number(indices)) < x.shape[axis]:
        raise InvalidArguments(f"the index {index} is out of range for axis {axis} of {describe(x.shape)}")
    return build.reshape(
        build.select(x, axis, index), (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    )


@operator("GatherElements")
def gather_elements(at: Site, x: Node, indices: Node, *, axis: int) -> Node:
    return build.along(x, indices, axis).gather()


@operator("GatherND")
def gather_nd(at: Site, x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    return build.coordinates(x, indices, batch_dims).gather()


@operator("ScatterElements", "Scatter")
def scatter_elements(
    at: Site, x: Node, indices: Node, values: Node, *, axis: int, reduction: str = "none"
) -> Node:
    if values.shape != indices.shape:
        raise InvalidArguments(
            f"updates {describe(values.shape)} differ from indices {describe(indices.shape)}"
        )
    return build.along(x, indices, axis).scatter(values, choose("reduction", reduction, _REDUCTIONS))


@operator("ScatterND")
def scatter_nd(at: Site, x: Node, indices: Node, values: Node, *, reduction: str = "none") -> Node:
    if values.shape != (wanted := (*indices.shape[:-1], *x.shape[indices.shape[-1] :])):
        raise InvalidArguments(
            f"updates must have the shape {describe(wanted)}, got {describe(values.shape)}"
        )
    return build.coordinates(x, indices).scatter(values, choose("reduction", reduction, _REDUCTIONS))


@operator("TensorScatter")
def tensor_scatter(
    at: Site, cache: Node, new: Node, starts: Node | None = None, *, axis: int, mode: str
) -> Node:
    first = build.reshape(starts, (-1, *(1,) * (cache.ndim - 1))) if starts else 0
    places = build.apply(expr.BINARY["add"], build.positions(new, axis), first)
    if choose("mode", mode, {"linear": False, "circular": True}):
        places = build.apply(lambda i, n: expr.apply("mod", i, n), places, cache.shape[axis])
    return build.along(cache, build.expand(places, new.shape), axis).scatter(new)


@operator("ReverseSequence")
def reverse_sequence(at: Site, x: Node, lengths: Node, *, batch_axis: int, time_axis: int) -> Node:
    ends = build.reshape(lengths, build.positions(x, batch_axis).shape)
    sources = build.apply(lambda t, n: expr.where(t < n, n - 1 - t, t), build.positions(x, time_axis), ends)
    return build.along(x, build.expand(sources, x.shape), time_axis).gather()


@operator("OneHot")
def one_hot(at: Site, indices: Node, depth: Node, values: Node, *, axis: int) -> Node:
    count = at.number(build.cast(depth, s64))
    hot = build.unsqueeze(build.cast(indices, s64), axis)
    shape = [count if a == build.axis_of(hot, axis) else 1 for a in range(hot.ndim)]
    is_hot = build.apply(
        lambda i, j, n: expr.apply("eq", expr.where(i < 0, i + n, i), j),
        hot,
        build.reshape(build.iota(count), shape),
        count,
        dtype=boolean,
    )
    return build.apply(expr.where, is_hot, build.select(values, 0, 1), build.select(values, 0, 0))


@operator("ArgMax", "ArgMin")
def arg_extreme(at: Site, x: Node, *, axis: int, keepdims: int, select_last_index: int = 0) -> Node:
    algorithm = at.instruction.operator.removeprefix("Arg").lower()
    found = ArgExtreme(build.axis_of(x, axis), algorithm, bool(select_last_index))(x)
    return found if keepdims else build.squeeze(found, axis)


@operator("Hardmax")
def hardmax(at: Site, x: Node, *, axis: int) -> Node:
    lines, axis = (x, build.axis_of(x, axis)) if at.version >= 13 else (flattened(x, axis), 1)
    is_peak = build.apply(
        expr.BINARY["eq"], ArgExtreme(axis, "max")(lines), build.positions(lines, axis), dtype=boolean
    )
    return build.reshape(build.cast(is_peak, x.dtype), x.shape)


@operator("TopK")
def top_k(at: Site, x: Node, k: Ints, *, axis: int, largest: int = 1, sorted: int = 1) -> list[Node]:
    axis = build.axis_of(x, axis)
    if not 0 <= (count := at.number(k)) <= x.shape[axis]:
        raise InvalidArguments(f"k is {count}, but axis {axis} of {describe(x.shape)} is not as long")
    return build.results(TopK(axis, count, bool(largest))(x))


@operator("CumSum", "CumProd")
def cumulative(at: Site, x: Node, axis: Node, *, exclusive: int, reverse: int) -> Node:
    algorithm = "add" if at.instruction.operator == "CumSum" else "mul"
    along = build.axis_of(x, int(at.number(axis)))
    return Cumulative(along, x.dtype, algorithm, bool(exclusive), bool(reverse))(x)


def _true_positions(at: Site, x: Node) -> Node:
    """In the flattened tensor. Each goes to its rank among them, and the others to a spare place."""
    flags = build.cast(build.cast(build.reshape(x, (x.size,)), boolean), s64)
    count = at.number(build.reduce(rows.total, flags, [0]))
    places = build.apply(expr.where, flags, Cumulative(0, s64, exclusive=True)(flags), count)
    found = build.index(build.full([count + 1], 0, s64), [places]).scatter(build.iota(x.size))
    return build.narrow(found, 0, 0, count)


@operator("NonZero")
def non_zero(at: Site, x: Node) -> Node:
    flat, shape = build.unsqueeze(_true_positions(at, x), 0), x.shape or (1,)

    def coordinate(axis: int) -> Node:
        stride, size = math.prod(shape[axis + 1 :]), shape[axis]
        return build.apply(lambda i, a, n: expr.apply("mod", i / a, n), flat, stride, size)

    return build.concat([*map(coordinate, range(len(shape)))], 0)


@operator("Compress")
def compress(at: Site, x: Node, condition: Node, *, axis: int | None = None) -> Node:
    lines = build.reshape(x, (x.size,)) if axis is None else x
    return build.take(lines, _true_positions(at, condition), axis or 0)
