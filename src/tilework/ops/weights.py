"""What packed and quantised weights of all kinds share."""

import copy
from collections.abc import Iterable
from typing import Any, Self

from numpy.typing import NDArray

from tilework.jit import CACHE_LINE
from tilework.layout import MemoryDesc
from tilework.runtime.memory import Buffer


class Weights(Buffer):
    """Read-only bytes in a layout that suits this CPU. A pickle of them is plain, so it loads on any."""

    __slots__ = ()

    @property
    def nbytes(self) -> int:
        return self.desc.nbytes


class UniqueWeights(Weights):
    """Those of which a descriptor does not say all.

    The call gate knows a buffer by its descriptor object. With one of its own, a recipe serves only these
    weights and their copies.
    """

    __slots__ = ()

    def __init__(self, desc: MemoryDesc, handle: NDArray[Any]) -> None:
        super().__init__(desc, handle)
        self._desc = copy.copy(desc)

    def __copy__(self) -> Self:
        twin = super().__copy__()
        for name in {"_desc", *self.__slots__} - {"__weakref__"}:
            setattr(twin, name, getattr(self, name))
        return twin


def end_to_end(descs: Iterable[MemoryDesc], alignment: int = CACHE_LINE) -> tuple[list[MemoryDesc], int]:
    """The descriptors at offsets into one buffer, and its size in bytes."""
    placed, end = [], 0
    for desc in descs:
        placed.append(desc.with_offset(end * 8 // desc.dtype.bits))
        end += desc.nbytes + -desc.nbytes % alignment
    return placed, end
