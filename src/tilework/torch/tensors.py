"""Between torch tensors and NumPy arrays, with no copy."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tilework.graph.layouts import dense
from tilework.graph.nodes import Order, Type, Values
from tilework.layout import DataType, data_type
from tilework.runtime import allocator, interop

Tensor = Any  # torch's types are not checked

FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # that there are kernels for
_SMALLEST_POOLED = 128 << 10  # below this, malloc keeps its pages, and they take no faults


def torch_type(dtype: DataType) -> Any:
    return getattr(torch, dtype.numpy_name)


def as_array(tensor: Tensor) -> Values:
    view, dtype = interop.share(tensor.detach().resolve_neg())
    return view.view(dtype.numpy)


def as_tensor(array: Values) -> Tensor:
    """It shares the array's memory, unless that is laid out as no tensor can be."""
    if any(stride < 0 for stride in array.strides):
        array = array.copy()
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(torch_type(data_type(array.dtype)))


Allocation = Callable[[], Tensor]


@functools.lru_cache(maxsize=4096)
def allocation(type: Type, order: Order) -> Allocation:
    """Makes tensors that are row-major `type` once permuted by `order`. Large ones lie in the pool."""
    desc = dense(type).permute(map(order.index, range(len(order))))
    shape, strides, nbytes, dtype = desc.shape, desc.strides, desc.nbytes, torch_type(type.dtype)
    if nbytes < _SMALLEST_POOLED:
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=torch.device("cpu"))

    def pooled() -> Tensor:
        flat = torch.frombuffer(allocator.allocate(nbytes), dtype=dtype)
        return flat.set_(flat.untyped_storage(), 0, shape, strides)

    return pooled
