"""What array functions share: reading their arrays, and making or checking their output."""

import numbers
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from tilework.errors import InvalidArguments
from tilework.layout import DataTypeLike, MemoryDesc, data_type
from tilework.primitives import dispatch
from tilework.runtime.calls import Call, NewArray, Operand
from tilework.runtime.interop import Array
from tilework.specs.spec import Spec, stretches_to


def as_array(item: object) -> Array:
    """A number as an f32 scalar array, so that it is an operand and its value is never compiled in."""
    if isinstance(item, numbers.Real | np.generic):
        with np.errstate(over="ignore"):
            return np.array(item, np.float32)
    return item


class Arguments:
    """The arrays of one call of an array function, by the names that its primitive uses."""

    def __init__(self, operation: str) -> None:
        self.operation = operation
        self._operands: dict[str, Operand] = {}
        self._new: NewArray | None = None

    def fail(self, reason: str) -> NoReturn:
        raise InvalidArguments(f"{self.operation}: {reason}")

    def read(
        self, name: str, label: str, array: Array, stretch_to: Sequence[int] | None = None
    ) -> MemoryDesc:
        operand = self._operands[name] = Operand.of(self.operation, label, array)
        if stretch_to is not None and not stretches_to(operand.desc.shape, stretch_to):
            self.fail(f"{label} of shape {operand.desc.shape} does not broadcast to {tuple(stretch_to)}")
        return operand.desc

    def output(
        self,
        shape: Sequence[int],
        out: Array | None,
        out_dtype: DataTypeLike | None,
        layout: str | Sequence[int] | None = None,
    ) -> MemoryDesc:
        """`out`, or else a new array that follows the first input in library and, by default, in type."""
        first = next(iter(self._operands.values()))
        try:
            dtype = first.desc.dtype if out_dtype is None else data_type(out_dtype)
        except InvalidArguments as reason:
            self.fail(f"out_dtype: {reason}")
        if out is None:
            try:
                self._new = NewArray(MemoryDesc(shape, dtype, layout), first.source)
            except InvalidArguments as reason:
                self.fail(str(reason))
            return self._new.desc
        desc = self.read("dst", "out", out)
        if desc.shape != tuple(shape):
            self.fail(f"out has the shape {desc.shape}, but the result has {tuple(shape)}")
        if out_dtype is not None and desc.dtype is not dtype:
            self.fail(f"out is {desc.dtype}, but out_dtype is {dtype}")
        return desc

    def call(self, spec: Spec) -> Call:
        return dispatch.plan(spec).call(self.operation, self._operands, self._new)
