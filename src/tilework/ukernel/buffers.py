"""Checking that the blocks which a micro-kernel addresses lie within the arrays that it is given."""

from __future__ import annotations

from typing import NamedTuple

from tilework.layout import DataType
from tilework.runtime.calls import Operand
from tilework.runtime.interop import Array
from tilework.runtime.steps import Address
from tilework.specs.checks import Checks

_LARGEST = 1 << 28  # of a size or a leading dimension, so that no product of two overflows


class Block(NamedTuple):
    """A matrix as a kernel addresses it, in elements."""

    dtype: DataType
    rows: int
    columns: int
    pitch: int  # from one row to the next


class Room(NamedTuple):
    """Where a block may start in its buffer, in bytes."""

    last: int
    indent: int  # the furthest into a row; less than the pitch if the buffer has gaps between its rows


class Checker(Checks):
    def __init__(self, operation: str) -> None:
        super().__init__(operation)
        self.operands: dict[str, Operand] = {}

    def size(self, name: str, value: int, least: int = 1) -> int:
        return self.integer(name, value, least, _LARGEST)

    def read(self, name: str, array: Array, dtype: DataType) -> Operand:
        operand = self.operands[name] = Operand.of(self.operation, name, array)
        if operand.desc.dtype is not dtype or not operand.desc.is_plain or operand.original is not None:
            self.fail(f"{name} must be a plain array of {dtype}, got {operand.desc}")
        return operand

    def start_of(self, name: str) -> Address:
        desc = self.operands[name].desc
        return Address(name, desc.offset * desc.dtype.itemsize)

    def room(self, name: str, array: Array, block: Block) -> Room:
        """The buffer is dense and row-major, or a slice of such a matrix whose rows are a pitch apart."""
        desc, itemsize = self.read(name, array, block.dtype).desc, block.dtype.itemsize
        axes = [(size, stride) for size, stride in zip(desc.shape, desc.strides, strict=True) if size != 1]
        width = 1
        while axes and axes[-1][1] == width:
            width *= axes.pop()[0]
        if not axes or not desc.size:
            length, indent = desc.size, block.pitch
        elif len(axes) == 1 and axes[0][1] == block.pitch > width:
            length, indent = (axes[0][0] - 1) * block.pitch + width, width - block.columns
        else:
            self.fail(
                f"{name} must be contiguous, or have contiguous rows {block.pitch} elements apart: "
                f"got the shape {desc.shape} and the strides {desc.strides}"
            )
        last = length - (block.rows - 1) * block.pitch - block.columns
        if min(last, indent) < 0:
            self.fail(
                f"{name} of shape {desc.shape} is too small for {block.rows} rows of {block.columns} "
                f"elements, {block.pitch} apart"
            )
        return Room(last * itemsize, indent * itemsize)
