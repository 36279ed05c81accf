"""`tw.pack`: weights copied once into the layout that multiplies fastest."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.layout import DataTypeLike, MemoryDesc, data_type
from tilework.ops.arguments import Arguments
from tilework.ops.reorder import reorder
from tilework.primitives import InnerProduct
from tilework.runtime.interop import Array
from tilework.runtime.memory import Buffer, Memory, memory_of


class PackedWeight(Buffer):
    """One lossless, read-only copy of a weight matrix. Its pickle is plain, so it loads on any CPU."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.desc.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.desc.dtype.numpy

    @property
    def nbytes(self) -> int:
        return self.desc.nbytes

    def unpack(self) -> NDArray[Any]:
        """The weights as a new row-major array."""
        plain: NDArray[Any] = reorder(memory_of(self))
        return plain

    def __reduce__(self) -> tuple[Any, ...]:
        return pack, (self.unpack(),)

    def __repr__(self) -> str:
        return f"<PackedWeight {self.desc}>"


def pack(weight: Array, dtype: DataTypeLike | None = None) -> PackedWeight:
    """Packs weights [out, in] for `linear`, rounding them to `dtype` if that is given."""
    arguments = Arguments("pack")
    given = arguments.read("weights", "weight", weight)
    if given.ndim != 2:
        arguments.fail(f"weight must have the two axes [out, in], got the shape {given.shape}")
    (outputs, inputs), stored = given.shape, given.dtype if dtype is None else data_type(dtype)
    src, weights, dst = (
        MemoryDesc(shape, stored, "any") for shape in ((1, inputs), given.shape, (1, outputs))
    )
    memory = reorder(weight, Memory(InnerProduct(src, weights, dst).weights_desc))
    data = memory.data
    data.flags.writeable = False
    return PackedWeight(memory.desc, data)
