"""Decompositions that PyTorch lacks, or has slow ones for. `NotImplemented` leaves a call as it is."""

from functools import partial
from typing import Any

import torch

from tilework.torch.aten.library import define
from tilework.torch.tensors import Tensor

aten = torch.ops.aten

_EACH, _MEAN = 0, 1  # a loss's reductions

# The same as ATen's `_grouped_mm`, which runs in any float type but can be traced only in bfloat16.
define(
    "grouped_mm(Tensor x, Tensor weights, Tensor ends) -> Tensor",
    torch._grouped_mm,
    lambda x, weights, ends: x.new_empty(x.shape[0], weights.shape[2]),
)


def _grouped_mm(
    x: Tensor, weights: Tensor, offs: Tensor = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    is_plain = offs is not None and bias is None and out_dtype in (None, x.dtype)
    if not is_plain or (x.ndim, weights.ndim) != (2, 3):
        return NotImplemented
    return torch.ops.tilework.grouped_mm(x, weights, offs)


def _histogram(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    if low >= high or x.dtype != torch.float32:
        return NotImplemented
    x = x.flatten()
    counts = (x >= low) & (x <= high)
    places = torch.where(counts, (x - low) * bins / (high - low), 0).clamp_max(bins - 1).long()
    return x.new_zeros(bins).scatter_add(0, places, counts.to(x.dtype))


def _encoder_layer(x: Tensor, width: int, heads: int, *more: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`. What its mask holds other than 0 is left out."""
    qkv, out, (is_gelu, norm_first, eps) = more[:2], more[2:4], more[4:7]
    norms, up, down = (more[7:9], more[9:11]), more[11:13], more[13:15]
    mask, kind = (*more[15:], None, None)[:2]
    if mask is not None:
        mask = mask[:, None, None] if kind == 1 else mask
        mask = x.new_zeros(()).expand(mask.shape).masked_fill(mask != 0, -torch.inf)

    def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.addmm(bias, x.flatten(0, 1), weight.T).unflatten(0, x.shape[:2])

    def attention(x: Tensor) -> Tensor:
        q, k, v = linear(x, *qkv).unflatten(2, (3, heads, width // heads)).permute(2, 0, 3, 1, 4).unbind()
        mixed, _ = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)
        return linear(mixed.transpose(1, 2).flatten(2), *out)

    def feed_forward(x: Tensor) -> Tensor:
        return linear((aten.gelu if is_gelu else aten.relu)(linear(x, *up)), *down)

    def normed(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return aten.native_layer_norm(x, [width], weight, bias, eps)[0]

    for block, norm in zip((attention, feed_forward), norms, strict=True):
        x = x + block(normed(x, *norm)) if norm_first else normed(x + block(x), *norm)
    return x


def _likelihood_gradient(
    diff: Tensor, x: Tensor, target: Tensor, weight: Tensor, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    """A comparison in floats, which fuses into the softmax's gradient where a scatter would not."""
    axis = min(x.ndim - 1, 1)
    each = [1 if other == axis else size for other, size in enumerate(x.shape)]
    along = [size if other == axis else 1 for other, size in enumerate(x.shape)]
    exact = torch.float32 if x.shape[axis] <= 1 << 24 else torch.float64
    classes = torch.arange(x.shape[axis], dtype=exact, device=x.device).view(along)
    chosen = torch.where(target == ignored, -1, target.long()).to(exact).reshape(each)
    diff = diff.reshape(each) if reduction == _EACH else diff / total if reduction == _MEAN else diff
    return torch.where(classes == chosen, -diff if weight is None else -diff * weight.reshape(along), 0)


def _border_gradient(reflects: bool, diff: Tensor, x: Tensor, amounts: Any) -> Any:
    """That of padding: the middle, with each border added to the elements that it was copied from."""
    if any(amount < 0 for amount in amounts):
        return NotImplemented
    axes = [*zip(range(x.ndim - 1, 0, -1), amounts[::2], amounts[1::2], strict=False)]
    for axis, before, after in reversed(axes):
        size = x.shape[axis]
        front, middle, back = diff.split([before, size, after], axis)
        places = torch.arange(-before, after, device=x.device)
        places = torch.where(places < 0, places, places + size)
        edges = places.clamp(0, size - 1)
        sources = 2 * edges - places if reflects else edges
        diff = middle.index_add(axis, sources, torch.cat([front, back], axis))
    return diff


REWRITES = {
    aten.nll_loss_backward.default: _likelihood_gradient,
    aten.nll_loss2d_backward.default: _likelihood_gradient,
    **{
        getattr(aten, f"{kind}_pad{rank}d_backward").default: partial(_border_gradient, kind == "reflection")
        for kind in ("reflection", "replication")
        for rank in "123"
    },
    aten._grouped_mm.default: _grouped_mm,
    aten.histc.default: _histogram,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
