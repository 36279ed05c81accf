"""Keeps `interpolate` as one operator. While tracing, PyTorch would expand it into a gather for each tap."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._decomp.decompositions import upsample_compute_output_size

from tilework.torch.tensors import Tensor

_EXPANDED_AT = (torch.DispatchKey.Autograd, torch.DispatchKey.CompositeImplicitAutograd)
_NAMES = (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in "123"),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
)


def _with_sizes(operator: Any, x: Tensor, size: Any, *more: Any) -> Tensor:
    """The overload "vec", which takes a size or scales, by way of the one that takes both."""
    *options, scales = more
    return operator(x, upsample_compute_output_size(x.shape, size, scales), *options, *(scales or ()))


def _install(kernels: Mapping[Any, Mapping[Any, Any]]) -> None:
    for operator, by_key in kernels.items():
        for key in _EXPANDED_AT:
            operator.py_kernels.pop(key, None)
        operator.py_kernels.update(by_key)
        operator._dispatch_cache.clear()


_OURS: dict[Any, dict[Any, Any]] = {}
for _packet in (getattr(torch.ops.aten, name) for name in _NAMES):
    _OURS[_packet.default] = {}
    _OURS[_packet.vec] = dict.fromkeys(_EXPANDED_AT, functools.partial(_with_sizes, _packet.default))
_THEIRS = {op: {key: op.py_kernels[key] for key in _EXPANDED_AT if key in op.py_kernels} for op in _OURS}


@contextlib.contextmanager
def whole_resampling() -> Iterator[None]:
    _install(_OURS)
    try:
        yield
    finally:
        _install(_THEIRS)
