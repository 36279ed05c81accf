"""Between torch tensors and NumPy arrays, with no copy."""

from typing import Any

import numpy as np
import torch

from tilework.graph.nodes import Type, Values
from tilework.layout import DataType, data_type
from tilework.runtime import allocator, interop

Tensor = Any  # torch's types are not checked


def torch_type(dtype: DataType) -> Any:
    return getattr(torch, dtype.numpy_name)


def as_array(tensor: Tensor) -> Values:
    view, dtype = interop.share(tensor.detach().resolve_neg())
    return view.view(dtype.numpy)


def as_tensor(array: Values) -> Tensor:
    """It shares the array's memory, unless that is laid out as no tensor can be."""
    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    bits = np.lib.stride_tricks.as_strided(array.view(f"u{array.itemsize}"))
    return torch.from_dlpack(bits).view(torch_type(data_type(array.dtype)))


class Allocation:
    """Makes tensors of one type over blocks of the pool, whose pages take no faults."""

    def __init__(self, type: Type, strides: tuple[int, ...]) -> None:
        self._shape, self._strides, self._dtype = type.shape, strides, torch_type(type.dtype)
        self._nbytes = int(np.prod(type.shape, dtype=object)) * type.dtype.itemsize

    def __call__(self) -> Tensor:
        if self._nbytes < _SMALLEST_POOLED:
            return torch.empty_strided(self._shape, self._strides, dtype=self._dtype, device="cpu")
        flat = torch.frombuffer(allocator.allocate(self._nbytes), dtype=self._dtype)
        return flat.set_(flat.untyped_storage(), 0, self._shape, self._strides)


_SMALLEST_POOLED = 128 << 10  # below this, malloc keeps its pages
