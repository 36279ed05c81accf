"""Quantised weights on a GPU, as `QuantizedWeight.to` gives them."""

from __future__ import annotations

import copy
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tilework.ops.quantized import QuantizedWeight, _Bytes
from tilework.ops.reorder import reorder
from tilework.ops.weights import end_to_end
from tilework.runtime.engine import CPU, Engine
from tilework.runtime.memory import Buffer, Memory

_ALIGNMENT = 256  # of each part: what PyTorch's allocator gives the whole at least


class PlacedWeight(QuantizedWeight):
    """The same numbers in the GPU's layouts. Its copies of them, and its pickle, are on the CPU."""

    __slots__ = ("engine", "memory")

    def __init__(self, weight: QuantizedWeight, engine: Engine) -> None:
        given = weight.to(CPU).arguments
        descs = {name: memory.desc.with_layout(None) for name, memory in given.items()}
        descs["weights"] = engine.device.weights_layout(given["weights"].desc)
        placed, size = end_to_end(descs.values(), _ALIGNMENT)
        parts = dict(zip(descs, placed, strict=True))
        data = np.zeros(size, np.uint8)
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
