"""Gather and scatter, in whose terms `graph.build` states every other kind of indexing.

Both work on a *table* of the shape (n0, ..., nk, *rest) and on k + 1 index tensors of type s32 or s64. The
index tensors and `rest` have one rank, and broadcast to the shape of the *positions*. Position p stands for

    table[index0[p], ..., indexk[p], *p]

A negative index counts from the end. One that is out of range raises before anything is written.
"""

import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tilework.layout import MemoryDesc, s32, s64
from tilework.specs.spec import Arrays, Spec, argument_table, broadcast_shape

Shape = tuple[int, ...]


class IndexingSpec(Spec):
    """The arguments are `src`, `dst`, and `index0`, `index1` and so on."""

    table = argument_table(["src"], ["dst"])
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
        table, count = self[self.indexed], len(self.indices)
        return MemoryDesc(table.shape[count:], table.dtype, table.strides[count:], offset=table.offset)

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
    table = argument_table([], ["dst"])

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
