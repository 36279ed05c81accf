"""Every kind of indexing, as views that bring a tensor and its indices into the form that gather takes."""

from collections.abc import Sequence
from typing import NamedTuple

from tilework import expr
from tilework.errors import InvalidArguments
from tilework.graph.build.arithmetic import Operand, apply
from tilework.graph.build.shapes import axis_of, narrow, permute, reshape, select, unsqueeze, with_rank
from tilework.graph.nodes import Node, describe
from tilework.graph.ops.assembly import Update
from tilework.graph.ops.indexing import Gather, Iota, Scatter
from tilework.layout import DataType, boolean, s64


def iota(length: int, dtype: DataType = s64, start: int = 0, step: int = 1) -> Node:
    return Iota(length, dtype, start, step)()


def positions(x: Node, axis: int, dtype: DataType = s64) -> Node:
    """Each element's coordinate along an axis, in a shape that broadcasts to `x`."""
    axis = axis_of(x, axis)
    return reshape(iota(x.shape[axis], dtype), [n if a == axis else 1 for a, n in enumerate(x.shape)])


def on_diagonals(x: Node, comparison: str, offset: Operand) -> Node:
    """Where an element's distance above the main diagonal of the last two axes compares so with `offset`."""
    rows, columns = x.shape[-2:]
    distances = apply(lambda i, j: j - i, unsqueeze(iota(rows), 1), iota(columns))
    return apply(expr.BINARY[comparison], distances, offset, dtype=boolean)


def triangle(x: Node, offset: Operand, is_upper: bool) -> Node:
    kept = on_diagonals(x, "ge" if is_upper else "le", offset)
    return apply(lambda x, kept: expr.where(kept, x, 0), x, kept, dtype=x.dtype)


def _view(x: Node, axes: Sequence[int | None]) -> Node:
    """The axes in another order, with one of length 1 for each None."""
    moved = permute(x, [axis for axis in axes if axis is not None])
    return reshape(moved, [1 if axis is None else x.shape[axis] for axis in axes])


class Indexed(NamedTuple):
    """Some elements of `data`: those that `indices` name in its `part`, seen with `axes`."""

    data: Node
    part: Node
    axes: Sequence[int | None]
    indices: Sequence[Node]

    def gather(self, wraps: bool = True) -> Node:
        """Unless it `wraps`, a negative index is an error."""
        return Gather(wraps)(_view(self.part, self.axes), *self.indices)

    def scatter(self, values: Node, algorithm: str = "replace") -> Node:
        """`data` with those elements replaced by the broadcast `values`, or combined by `algorithm`."""
        values = with_rank(values, self.indices[0].ndim)
        table = Scatter(algorithm)(_view(self.part, self.axes), values, *self.indices)
        order = [axis for axis in self.axes if axis is not None]
        part = permute(
            reshape(table, [self.part.shape[a] for a in order]), map(order.index, range(len(order)))
        )
        return part if self.part is self.data else Update((0,) * part.ndim)(self.data, part)


def index(data: Node, indices: Sequence[Node | None]) -> Indexed:
    """NumPy's `data[indices]`, where None stands for a whole axis."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not given or len(indices) > data.ndim:
        raise InvalidArguments(f"the shape {describe(data.shape)} cannot take {len(indices)} indices")
    whole, rank = [a for a in range(data.ndim) if a not in given], max(i.ndim for i in given.values())
    before = min(given) if max(given) - min(given) < len(given) else 0  # indices that lie apart come first
    after = (1,) * (len(whole) - before)
    aligned = [with_rank(reshape(i, (*i.shape, *after)), rank + len(whole)) for i in given.values()]
    return Indexed(data, data, [*given, *whole[:before], *[None] * rank, *whole[before:]], aligned)


def take(data: Node, indices: Node, axis: int = 0) -> Node:
    return index(data, [*[None] * axis_of(data, axis), indices]).gather()


def along(data: Node, indices: Node, axis: int) -> Indexed:
    """An index for each position, along one axis. Along the others `data` may be longer than `indices`."""
    if data.ndim != indices.ndim:
        raise InvalidArguments(f"indices {describe(indices.shape)} need the rank of {describe(data.shape)}")
    axis, part = axis_of(data, axis), data
    for other, length in enumerate(indices.shape):
        if other != axis and length != data.shape[other]:
            part = narrow(part, other, 0, length)
    return Indexed(data, part, [axis, *(None if a == axis else a for a in range(data.ndim))], [indices])


def coordinates(data: Node, indices: Node, batch_axes: int = 0) -> Indexed:
    """The last axis of `indices` holds coordinates in the axes of `data` that follow the shared ones."""
    if not 0 <= batch_axes < indices.ndim or not 1 <= indices.shape[-1] <= data.ndim - batch_axes:
        raise InvalidArguments(f"{describe(indices.shape)} holds no coordinates in {describe(data.shape)}")
    named = range(batch_axes, batch_axes + indices.shape[-1])
    whole, unshared = range(named.stop, data.ndim), [None] * (indices.ndim - 1 - batch_axes)
    shape = (*indices.shape[:-1], *(1,) * len(whole))
    columns = [reshape(select(indices, -1, column), shape) for column in range(len(named))]
    return Indexed(data, data, [*named, *range(batch_axes), *unshared, *whole], columns)
