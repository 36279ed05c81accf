"""The buffers behind a transformers cache, with room to append in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tilework.runtime import allocator
from tilework.torch.tensors import Tensor

_ROOM = 128  # positions: the least capacity, and the unit that it grows in


class Head(NamedTuple):
    """Keys or values of one layer, but for their batch and length."""

    heads: int
    depth: int
    dtype: Any


class Store:
    """A tensor [batch, heads, capacity, depth] for each of `heads`, filled up to `length`."""

    def __init__(self, heads: tuple[Head, ...], batch: int, length: int = 0) -> None:
        self.heads, self.batch, self.length, self.capacity = heads, batch, 0, 0
        self.is_current = True  # until somebody assigns other tensors to a layer
        self.addresses: list[int] = []
        self.reserve(length)

    def reserve(self, length: int) -> None:
        """Grows by half at least, so that copying costs a constant for each position."""
        if length <= self.capacity:
            return
        old = [self.view(index) for index in range(len(self.heads))] if self.length else []
        self.capacity = -(-(length + length // 2) // _ROOM) * _ROOM
        sizes = [
            self.batch * heads * self.capacity * depth * dtype.itemsize for heads, depth, dtype in self.heads
        ]
        self._block = allocator.allocate(sum(sizes))
        self._starts = [sum(sizes[:index]) for index in range(len(sizes) + 1)]
        self.addresses = [self._block.ctypes.data + start for start in self._starts[:-1]]
        for index, tensor in enumerate(old):
            self.view(index).copy_(tensor)

    def view(self, index: int) -> Tensor:
        heads, depth, dtype = self.heads[index]
        flat = torch.frombuffer(self._block[self._starts[index] : self._starts[index + 1]], dtype=dtype)
        return flat.view(self.batch, heads, self.capacity, depth)[:, :, : self.length]

    def _begins_with(self, index: int, tensor: Tensor) -> bool:
        return bool(
            tensor.data_ptr() == self.addresses[index] and tensor.stride() == self.view(index).stride()
        )

    def holding(self, tensors: Sequence[Tensor]) -> Store:
        """This store if the tensors are the starts of its own, as after a crop. Else a new one."""
        batch, _, length, _ = tensors[0].shape
        heads = tuple(Head(tensor.shape[1], tensor.shape[3], tensor.dtype) for tensor in tensors)
        fits = (heads, batch) == (self.heads, self.batch) and length <= self.length
        if fits and all(map(self._begins_with, range(len(tensors)), tensors)):
            self.length, self.is_current = length, True
            return self
        store = Store(heads, batch, length)
        store.length = length
        for index, tensor in enumerate(tensors):
            store.view(index).copy_(tensor.detach())
        return store


EMPTY = Store((), 0)
