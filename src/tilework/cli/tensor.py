"""One argument of a problem, described without any library's types so that every contender can read it."""

import math
import re
import string
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tilework.cli.values import SmallIntegers, Values
from tilework.cpu.nibbles import BYTES
from tilework.layout import RUNTIME, MemoryDesc, data_type

Array = NDArray[Any]


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    tag: str  # "any", or letters and blocks such as "aBcd16b"
    axes: str  # a letter per axis, as in einsum; the result is checked in pieces along those that dst has
    values: Values = SmallIntegers()  # noqa: RUF009 (it is frozen)
    runtime_mask: int = 0  # the axes whose sizes the primitive learns only when it runs

    def __post_init__(self) -> None:
        spelled_out = MemoryDesc(self.shape, self.dtype, self.tag).tag  # no `x`, and no `nchw`
        object.__setattr__(self, "tag", spelled_out or "any")

    @property
    def numpy_type(self) -> np.dtype[Any]:
        """4-bit elements take a byte each in arrays."""
        dtype = data_type(self.dtype)
        return np.dtype(BYTES.get(dtype, dtype).numpy)

    @property
    def bits(self) -> int:
        return data_type(self.dtype).bits

    @property
    def is_float(self) -> bool:
        return data_type(self.dtype).is_float

    @property
    def nbytes(self) -> int:
        return -(-math.prod(self.shape) * self.bits // 8)

    @property
    def mask(self) -> int:
        """A bit for each axis along which the tensor is not broadcast."""
        return sum(1 << axis for axis, size in enumerate(self.shape) if size != 1)

    @property
    def stored_tag(self) -> str:
        """The layout of the test data, which is row-major where a library may choose its own."""
        return row_major(len(self.shape)) if self.tag == "any" else self.tag

    @property
    def is_row_major(self) -> bool:
        return self.stored_tag == row_major(len(self.shape))

    @property
    def order(self) -> list[int]:
        """The axes as stored, outermost first."""
        return [_axis(letter) for letter in self.stored_tag[: len(self.shape)]]

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """The (axis, size) of each inner block, outermost first."""
        return [(_axis(letter), int(size)) for size, letter in re.findall(r"(\d+)(\w)", self.stored_tag)]

    def whole(self, *axes: int) -> dict[str, int]:
        """The size of each of these axes, by its letter."""
        return {self.axes[axis]: self.shape[axis] for axis in axes}

    def desc(self) -> MemoryDesc:
        """The descriptor to create a primitive with."""
        shape = tuple(RUNTIME if self.runtime_mask >> i & 1 else n for i, n in enumerate(self.shape))
        return MemoryDesc(shape, self.dtype, self.tag)

    def stored_desc(self) -> MemoryDesc:
        return MemoryDesc(self.shape, self.dtype, self.stored_tag)

    def broadcast(self, mask: int, dtype: str, tag: str = "abx") -> Self:
        """An operand that has this tensor's sizes on the axes of `mask`, and 1 on the others."""
        shape = tuple(size if mask >> axis & 1 else 1 for axis, size in enumerate(self.shape))
        return replace(self, shape=shape, dtype=dtype, tag=tag, runtime_mask=self.runtime_mask & mask)


def row_major(rank: int) -> str:
    return string.ascii_lowercase[:rank]


def _axis(letter: str) -> int:
    return ord(letter.lower()) - ord("a")
