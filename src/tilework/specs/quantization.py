"""Scales and zero points: an element q stands for the real number `scale * (q - zero_point)`."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tilework.errors import InvalidArguments
from tilework.layout import RUNTIME, DataType, DataTypeLike, MemoryDesc, data_type
from tilework.specs.checks import Checks

ROW_LEVELS = 127  # the code of the largest magnitude, where rows are quantised on the fly
LEAST_PEAK = 2.0**-119  # that magnitude counts as at least this, so that its reciprocal is finite


@dataclass(frozen=True, init=False)
class Granularity:
    """Which elements of an argument share a value, and that value's type.

    The values vary along the axes whose bit is set in `mask`. `groups` says how many neighbours share
    one along each of the last axes; a last group may be short.
    """

    field: ClassVar[str]  # of Attr, and the suffix of the argument that holds the values
    types: ClassVar[Sequence[str]]  # the first is the default

    mask: int
    groups: tuple[int, ...]
    dtype: DataType

    def __init__(self, mask: int = 0, groups: Iterable[int] = (), dtype: DataTypeLike | None = None) -> None:
        sizes = tuple(groups) if isinstance(groups, Iterable) else (None,)
        mask = Checks(self.field).integer("the mask", mask, least=0)
        if not all(isinstance(size, numbers.Integral) and 0 < int(size) < 1 << 62 for size in sizes):
            raise InvalidArguments(f"the groups of {self.field} must be positive integers, got {groups!r}")
        stored = data_type(self.types[0] if dtype is None else dtype)
        if stored.name not in self.types:
            raise InvalidArguments(f"{self.field} must be one of {', '.join(self.types)}, got {stored}")
        vars(self).update(mask=mask, groups=tuple(int(size or 1) for size in sizes), dtype=stored)

    def __str__(self) -> str:
        return ":".join(filter(None, (str(self.mask), self.dtype.name, "x".join(map(str, self.groups)))))

    def spans(self, ndim: int) -> tuple[int | None, ...]:
        """For each axis, how many neighbours share a value: None if all do."""
        groups = (1,) * (ndim - len(self.groups)) + self.groups
        return tuple(size if self.mask >> axis & 1 else None for axis, size in enumerate(groups))

    def desc(self, of: MemoryDesc) -> MemoryDesc:
        """The values for the argument `of`: dense, with as many axes."""
        if self.mask >> of.ndim or len(self.groups) > of.ndim:
            raise InvalidArguments(f"the {self.field} {self} name axes that {of} lacks")
        spans = self.spans(of.ndim)
        if any(size > 1 and span is None for size, span in zip(self.groups[::-1], spans[::-1], strict=False)):
            raise InvalidArguments(f"the {self.field} {self} have groups along an axis outside their mask")
        shape = [
            1 if span is None else size if span == 1 or size == RUNTIME else (size + span - 1) // span
            for size, span in zip(of.shape, spans, strict=True)
        ]
        return MemoryDesc(shape, self.dtype)

    def spread(self, values: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
        """The values, repeated so that they broadcast to an argument of `shape`."""
        for axis, span in enumerate(self.spans(len(shape))):
            if span is not None and span > 1:
                values = values.take(np.arange(shape[axis]) // span, axis)
        return values


class Scales(Granularity):
    field = "scales"
    types = ("f32", "bf16", "f16", "f8_e4m3", "f8_e5m2", "e8m0")


class ZeroPoints(Granularity):
    field = "zero_points"
    types = ("s32", "s8", "u8", "s4", "u4")


def as_quantized(rows: NDArray[Any], group: int | str) -> NDArray[np.float64]:
    """The reference for `Attr.quantize_src`. It rounds in f32, because ties must fall the same way."""
    values, length = rows.astype(np.float32), rows.shape[-1]
    if not values.size:
        return values.astype(np.float64)
    span = min(group, length) if isinstance(group, int) else length
    peaks = np.maximum.reduceat(abs(values), np.arange(0, length, span), axis=-1)
    peaks = np.maximum(peaks, np.float32(LEAST_PEAK)).take(np.arange(length) // span, axis=-1)
    return np.asarray(np.rint(values * (ROW_LEVELS / peaks)) * peaks.astype(np.float64) / ROW_LEVELS)
