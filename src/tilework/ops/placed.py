"""Quantised weights on a GPU, as `QuantizedWeight.to` gives them."""

from __future__ import annotations

import copy
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tilework.layout import MemoryDesc
from tilework.ops.quantized import QuantizedWeight, _Bytes
from tilework.ops.reorder import reorder
from tilework.runtime.engine import CPU, Engine
from tilework.runtime.memory import Buffer, Memory

_ALIGNMENT = 256  # of each part: what PyTorch's allocator gives the whole at least


class PlacedWeight(QuantizedWeight):
    """The same numbers in the GPU's layouts. Its copies of them, and its pickle, are on the CPU."""

    __slots__ = ("engine", "memory")

    def __init__(self, weight: QuantizedWeight, engine: Engine) -> None:
        given, parts, end = weight.to(CPU).arguments, dict[str, MemoryDesc](), 0
        for name, memory in given.items():
            desc = (
                engine.device.weights_layout(memory.desc)
                if name == "weights"
                else memory.desc.with_layout(None)
            )
            parts[name] = desc.with_offset(end * 8 // desc.dtype.bits)
            end += desc.nbytes + -desc.nbytes % _ALIGNMENT
        data = np.zeros(end, np.uint8)
        for name, desc in parts.items():
            reorder(given[name], Memory(desc, data))
        Buffer.__init__(self, _Bytes(weight._format._replace(parts=tuple(parts.items()))), data[:0].copy())
        self.engine, self.memory = engine, Memory(self.desc, engine.device.upload(data))

    def __copy__(self) -> Self:
        twin = super().__copy__()
        twin.engine, twin.memory = self.engine, copy.copy(self.memory)
        return twin

    @property
    def arguments(self) -> dict[str, Memory]:
        return {name: Memory(desc, self.memory.data) for name, desc in self._format.parts}

    def _plain(self, name: str) -> NDArray[Any]:
        twin = object.__new__(QuantizedWeight)
        Buffer.__init__(twin, self.desc, reorder(self.memory, Memory(self.desc)).data)
        return twin._plain(name)

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix('>')} on {self.engine}>"
