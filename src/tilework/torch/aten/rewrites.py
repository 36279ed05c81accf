"""Decompositions that PyTorch lacks. One that gives `NotImplemented` leaves its call as it is."""

from typing import Any

import torch

from tilework.torch.tensors import Tensor

aten = torch.ops.aten

# The same as ATen's `_grouped_mm`, which runs in any float type but can be traced only in bfloat16.
_library = torch.library.Library("tilework", "FRAGMENT")
_library.define("grouped_mm(Tensor x, Tensor weights, Tensor ends) -> Tensor")
_library.impl("grouped_mm", torch._grouped_mm, "CPU")
_library.impl("grouped_mm", lambda x, weights, ends: x.new_empty(x.shape[0], weights.shape[2]), "Meta")


def _grouped_mm(
    x: Tensor, weights: Tensor, offs: Tensor = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if (
        (x.ndim, weights.ndim) != (2, 3)
        or offs is None
        or bias is not None
        or out_dtype not in (None, x.dtype)
    ):
        return NotImplemented
    return torch.ops.tilework.grouped_mm(x, weights, offs)


def _histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    if low >= high or x.dtype != torch.float32:
        return NotImplemented
    x = x.flatten()
    counts = (x >= low) & (x <= high)
    places = torch.where(counts, (x - low) * bins / (high - low), 0).clamp_max(bins - 1).long()
    return x.new_zeros(bins).scatter_add(0, places, counts.to(x.dtype))


REWRITES = {aten._grouped_mm.default: _grouped_mm, aten.histc.default: _histogram}
