"""Keeps `interpolate` as one operator. While tracing, PyTorch would expand it into a gather for each tap."""

import functools
from typing import Any

import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

from tilework.torch.aten.images import RESAMPLINGS
from tilework.torch.aten.overrides import overriding
from tilework.torch.tensors import Tensor


def _with_sizes(operator: Any, x: Tensor, size: Any, *more: Any) -> Tensor:
    """The overload "vec", which takes a size or scales, by way of the one that takes both."""
    *options, scales = more
    size = upsample_compute_output_size(x.shape, size, scales)
    if x.shape[0] == 0:  # PyTorch's rule for the shape fails on an empty batch
        return x.reshape(*x.shape[:2], *size).clone()
    return operator(x, size, *options, *(scales or ()))


def _gradient_shape(diff: Tensor, size: Any, shape: Any, *more: Any, **named: Any) -> Tensor:
    """PyTorch's own rule for these cannot take symbolic sizes."""
    return torch.empty(shape, dtype=diff.dtype, device=diff.device, memory_format=suggest_memory_format(diff))


def _adaptive_mean(x: Tensor, size: Any) -> Tensor:
    """Pooling to one pixel would end in `as_strided`, whose gradient only PyTorch can run."""
    if x.requires_grad and torch.is_grad_enabled():
        return torch.ops.aten._adaptive_avg_pool2d(x, size)
    return _ADAPTIVE_MEAN._op_dk(torch.DispatchKey.CompositeImplicitAutograd, x, size)


def _wrapped_around(x: Tensor, amounts: Any) -> Tensor:
    """PyTorch would copy the whole tensor for each border."""
    axes = [*zip(range(-1, -x.ndim, -1), amounts[::2], amounts[1::2], strict=False)]
    is_plain = 0 < len(amounts) == 2 * len(axes) and x.ndim <= len(axes) + 2
    if not (is_plain and all(0 <= n <= x.shape[axis] for axis, *both in axes for n in both)):
        return _CIRCULAR._op_dk(torch.DispatchKey.CompositeImplicitAutograd, x, amounts)
    for axis, before, after in axes:
        x = torch.cat([x.narrow(axis, x.shape[axis] - before, before), x, x.narrow(axis, 0, after)], axis)
    return x.contiguous()  # as PyTorch's is, whatever the layout of x


_CIRCULAR = torch.ops.aten._pad_circular.default
_ADAPTIVE_MEAN = torch.ops.aten.adaptive_avg_pool2d.default
_EXPANSIONS: dict[Any, Any] = {_ADAPTIVE_MEAN: _adaptive_mean, _CIRCULAR: _wrapped_around}
for _packet in (getattr(torch.ops.aten, name) for name in RESAMPLINGS):
    _EXPANSIONS |= {_packet.default: None, _packet.vec: functools.partial(_with_sizes, _packet.default)}
for _backward in (getattr(torch.ops.aten, f"{name}_backward").default for name in RESAMPLINGS):
    if torch.DispatchKey.Meta not in _backward.py_kernels:
        _backward.py_impl(torch.DispatchKey.Meta)(_gradient_shape)

whole_resampling = overriding(_EXPANSIONS)
