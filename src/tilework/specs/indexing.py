"""Gather and scatter, and the views that state every other kind of indexing in their terms.

Both work on a *table* of the shape (n0, ..., nk, *rest) and on k + 1 index tensors of type s32 or s64. The
index tensors and `rest` have one rank, and broadcast to the shape of the *positions*. Position p stands for

    table[index0[p], ..., indexk[p], *p]

A negative index counts from the end. One that is out of range raises before anything is written.
`select`, `along` and `coordinates` bring a tensor and its indices into this form without moving an element:

    view = select(data, [None, indices])  # data[:, indices]
    GatherSpec(view.table, view.indices, MemoryDesc(view.shape, data.dtype))
"""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc, s32, s64
from tilework.specs.spec import Arrays, Spec, Usage, broadcast_shape

Shape = tuple[int, ...]


class Indexed(NamedTuple):
    """Views of the same memory as the tensors that they were made from."""

    table: MemoryDesc
    indices: tuple[MemoryDesc, ...]
    shape: Shape  # of the positions


def _view(desc: MemoryDesc, axes: Sequence[int | None], skipped: int = 0) -> MemoryDesc:
    """Some axes of a plain tensor, with one of length 1 for each None, from `skipped` elements on."""
    if not desc.is_plain:
        raise InvalidArguments(f"indexing needs a plain layout, got {desc}")
    shape = [1 if axis is None else desc.shape[axis] for axis in axes]
    strides = [0 if axis is None else desc.strides[axis] for axis in axes]
    return MemoryDesc(shape, desc.dtype, strides, offset=desc.offset + skipped)


def _indexed(table: MemoryDesc, indices: Sequence[MemoryDesc]) -> Indexed:
    shapes = [table.shape[len(indices) :], *(index.shape for index in indices)]
    return Indexed(table, tuple(indices), broadcast_shape("indexing", shapes))


def select(data: MemoryDesc, indices: Sequence[MemoryDesc | None]) -> Indexed:
    """NumPy's `data[indices]`, where None stands for a whole axis.

    That is ONNX's Gather, and PyTorch's index, index_select, embedding, index_put and index_copy.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not given or len(indices) > data.ndim:
        raise InvalidArguments(f"{data} takes 1 to {data.ndim} index tensors, got {indices}")
    whole, rank = (
        [axis for axis in range(data.ndim) if axis not in given],
        max(i.ndim for i in given.values()),
    )
    before = min(given) if max(given) - min(given) < len(given) else 0  # indices that lie apart come first
    table = _view(data, [*given, *whole[:before], *[None] * rank, *whole[before:]])
    after = [None] * (len(whole) - before)
    return _indexed(
        table,
        [_view(i, [*[None] * (before + rank - i.ndim), *range(i.ndim), *after]) for i in given.values()],
    )


def along(data: MemoryDesc, indices: MemoryDesc, axis: int) -> Indexed:
    """An index for each position, along one axis. Along the others `data` may be longer than `indices`.

    That is ONNX's GatherElements and ScatterElements, and PyTorch's gather and scatter.
    """
    if data.ndim != indices.ndim or not -data.ndim <= axis < data.ndim:
        raise InvalidArguments(f"{indices} cannot index {data} along axis {axis}")
    axis %= data.ndim
    used = [data.shape[axis] if other == axis else size for other, size in enumerate(indices.shape)]
    rest = [None if other == axis else other for other in range(data.ndim)]
    return Indexed(_view(data.submemory(used, [0] * data.ndim), [axis, *rest]), (indices,), indices.shape)


def coordinates(data: MemoryDesc, indices: MemoryDesc, batch_axes: int = 0) -> Indexed:
    """The last axis of `indices` holds coordinates in the axes of `data` that follow the shared `batch_axes`.

    That is ONNX's GatherND and ScatterND. Every index tensor of the result is a view of `indices`.
    """
    if not 0 <= batch_axes < indices.ndim or not 1 <= indices.shape[-1] <= data.ndim - batch_axes:
        raise InvalidArguments(f"{indices} holds no coordinates in {data} after {batch_axes} batch axes")
    named = range(batch_axes, batch_axes + indices.shape[-1])
    whole, unshared = range(named.stop, data.ndim), [None] * (indices.ndim - 1 - batch_axes)
    axes = [*range(indices.ndim - 1), *[None] * len(whole)]
    return _indexed(
        _view(data, [*named, *range(batch_axes), *unshared, *whole]),
        [_view(indices, axes, which * indices.strides[-1]) for which in range(len(named))],
    )


class IndexingSpec(Spec):
    """The arguments are `src`, `dst`, and `index0`, `index1` and so on."""

    table: ClassVar[Mapping[str, Usage]] = {"src": "input", "dst": "output"}
    indexed: ClassVar[str]  # which of src and dst is the table
    walked: ClassVar[str]  # the other, which has an element for each position
    wraps = True  # whether a negative index counts from the end, or is an error

    def __init__(self, src: MemoryDesc, indices: Sequence[MemoryDesc], dst: MemoryDesc) -> None:
        super().__init__(None, src=src, **{f"index{i}": desc for i, desc in enumerate(indices)}, dst=dst)

    @property
    def indices(self) -> list[str]:
        return [name for name in self.descs if name not in self.table]

    @property
    def in_place(self) -> list[tuple[str, str]]:
        return []

    @property
    def rest(self) -> MemoryDesc:
        """The table where every index is zero."""
        return _view(self[self.indexed], range(len(self.indices), self[self.indexed].ndim))

    @property
    def shape(self) -> Shape:
        """Of the positions."""
        shapes = [self[name].shape for name in (self.walked, *self.indices)]
        return broadcast_shape(self.kind, [*shapes, self[self.indexed].shape[len(self.indices) :]])

    def validate(self) -> None:
        table, rank = self[self.indexed], self[self.walked].ndim
        if not self.indices or table.ndim != len(self.indices) + rank:
            self.fail(
                f"{self.indexed} {table} must have an axis for each of one or more indices, and {rank} more"
            )
        for name in self.indices:
            if self[name].dtype not in (s32, s64) or self[name].ndim != rank:
                self.fail(f"{name} must be s32 or s64 and have {rank} axes, got {self[name]}")
        self.shape  # noqa: B018 (it raises unless the shapes broadcast)

    def _places(self, arrays: Arrays) -> tuple[NDArray[Any], ...]:
        """NumPy's index of the table."""
        rest = np.indices(self[self.indexed].shape[len(self.indices) :], sparse=True)
        return tuple(np.broadcast_to(each, self.shape) for each in (*map(arrays.get, self.indices), *rest))  # type: ignore[arg-type]


class GatherSpec(IndexingSpec):
    """dst[p] = src[index0[p], ..., *p]. Elements keep every bit, or are converted if the types differ."""

    kind = "gather"
    indexed, walked = "src", "dst"

    def __init__(
        self, src: MemoryDesc, indices: Sequence[MemoryDesc], dst: MemoryDesc, wraps: bool = True
    ) -> None:
        super().__init__(src, indices, dst)
        self.wraps = wraps

    def validate(self) -> None:
        super().validate()
        self.check_shape("dst", self.shape)

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        return {"dst": np.asarray(arrays["src"][self._places(arrays)])}


_COMBINATIONS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


class ScatterSpec(IndexingSpec):
    """dst[index0[p], ..., *p] = src[p], in place: dst is read too, and the rest of it stays.

    Any `algorithm` but "replace" combines the two values, in dst's type. src broadcasts. Positions take
    effect in row-major order whatever the number of threads, so the last to replace an element wins.
    """

    kind = "scatter"
    indexed, walked = "dst", "src"

    def __init__(
        self, src: MemoryDesc, indices: Sequence[MemoryDesc], dst: MemoryDesc, algorithm: str = "replace"
    ) -> None:
        super().__init__(src, indices, dst)
        self.algorithm = self.choice("algorithm", algorithm, ["replace", *_COMBINATIONS])

    def validate(self) -> None:
        super().validate()
        if self["src"].dtype is not self["dst"].dtype:
            self.fail(f"src {self['src']} and dst {self['dst']} must have one type")

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        dst, values = arrays["dst"].copy(), np.broadcast_to(arrays["src"], self.shape).ravel()
        places = tuple(each.ravel() for each in self._places(arrays))
        if self.algorithm == "replace":
            dst[places] = values
        else:
            _COMBINATIONS[self.algorithm].at(dst, places, values)
        return {"dst": dst}


class IotaSpec(Spec):
    """dst = start + step * (the coordinate along `axis`), in any type. Neither number is compiled in."""

    kind = "iota"
    table: ClassVar[Mapping[str, Usage]] = {"dst": "output"}

    def __init__(self, dst: MemoryDesc, axis: int = 0, start: int = 0, step: int = 1) -> None:
        super().__init__(None, dst=dst)
        self.axis, self.start, self.step = self.axis_of("dst", axis), start, step

    def validate(self) -> None:
        for name, value in (("start", self.start), ("step", self.step)):
            if not isinstance(value, numbers.Integral) or not -(2**63) <= value < 2**63:
                self.fail(f"{name} must be an integer of 64 bits, got {value!r}")

    def references(self, arrays: Arrays) -> dict[str, NDArray[Any]]:
        values = self.start + self.step * np.indices(self["dst"].shape)[self.axis]
        return {"dst": values.astype(self["dst"].dtype.numpy)}
