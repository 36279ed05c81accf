"""Attention and its gradients.

ATen's tiled attention has neither dropout nor a gradient of the mask on a CPU, so PyTorch would expand such
calls into whole matrices of scores. They become an operator of Tilework's instead.
"""

from collections.abc import Sequence
from typing import Any

import torch

from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.graph.ops.training import AttentionBackward, AttentionForward
from tilework.primitives.descriptor import PrimitiveDesc
from tilework.runtime.calls import Operand
from tilework.specs.attention import MAX_DEPTH
from tilework.torch.aten.dropout import new_seeds
from tilework.torch.aten.library import LIBRARY, define
from tilework.torch.aten.overrides import overriding
from tilework.torch.aten.table import Call, require, require_floats, translates
from tilework.torch.tensors import FLOATS, Tensor

_SDPA = torch.ops.aten.scaled_dot_product_attention.default


def _options(
    mask: Any, seed: Any, dropout: float, is_causal: bool, scale: float | None, *own: Any
) -> tuple[Any, Any]:
    """The parameters of either pass, and its last inputs."""
    extras = {"mask": mask, "dropout_seed": seed if dropout else None}
    extras = {name: x for name, x in extras.items() if x is not None}
    causal = "top_left" if is_causal else False
    return (scale, causal, None, None, dropout, tuple(extras), *own), [*extras.values()]


def _nodes(
    kind: type[AttentionForward | AttentionBackward], inputs: Sequence[Node], *more: Any
) -> list[Node]:
    require_floats(*inputs)
    options, extras = _options(*more)
    return build.results(kind(*options)(*inputs, *extras))


@translates("tilework.attention")
def forward(call: Call, q: Node, k: Node, v: Node, mask: Node | None, *more: Any) -> list[Node]:
    return _nodes(AttentionForward, (q, k, v), mask and build.with_rank(mask, 4), *more)


@translates("tilework.attention_backward")
def backward(call: Call, *arguments: Any) -> list[Node]:
    mask = arguments[5] and build.with_rank(arguments[5], 4)
    return _nodes(AttentionBackward, arguments[:5], mask, *arguments[6:])


@translates("_scaled_dot_product_flash_attention_for_cpu")
def flash(
    call: Call, q: Node, k: Node, v: Node, dropout: float, is_causal: bool, attn_mask: Node | None, scale: Any
) -> Sequence[Node | None]:
    require(not dropout, "PyTorch refuses its dropout")
    if 1 in call.used:
        return forward(call, q, k, v, attn_mask, None, 0, is_causal, scale)
    require_floats(q, k, v)
    return [build.attention(q, k, v, attn_mask, scale=scale, causal="top_left" if is_causal else False), None]


@translates("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_backward(call: Call, diff_dst: Node, *saved: Any, attn_mask: Node | None, scale: Any) -> list[Node]:
    *tensors, _, lse, dropout, is_causal = saved
    require(not dropout and len({x.shape[0] for x in tensors}) == 1, "it has dropout, or batches that differ")
    return backward(call, *tensors, lse, diff_dst, attn_mask, None, 0, is_causal, scale)


def _new_like(x: Tensor, depth: int) -> Tensor:
    batch, heads, length, _ = x.shape
    return x.new_empty(batch, length, heads, depth).transpose(1, 2)


def _new_results(q: Tensor, k: Tensor, v: Tensor, *more: Any) -> tuple[Tensor, ...]:
    return _new_like(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)


def _new_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, _, _, mask, *_, of_mask = arguments
    return tuple(_new_like(x, x.shape[3]) for x in ((q, k, v, mask) if of_mask else (q, k, v)))


def _define(
    name: str, kind: type[AttentionForward | AttentionBackward], inputs: Sequence[str], new: Any, *own: str
) -> None:
    def in_pytorch(*arguments: Any) -> tuple[Tensor, ...]:
        (options, extras), results = _options(*arguments[len(inputs) :]), new(*arguments)
        op, tensors = kind(*options), [*arguments[: len(inputs)], *extras, *results]
        named = {name: x.detach() for name, x in zip(op.names, tensors, strict=True)}
        descs = {name: Operand.of("attention", name, x).desc for name, x in named.items()}
        PrimitiveDesc(op.spec(**descs)).create().execute(**named)
        return tuple(results)

    shared = "Tensor? mask", "Tensor? seed", "float p", "bool causal", "float? scale"
    parameters = ", ".join([*(f"Tensor {each}" for each in inputs), *shared, *own])
    results = "(Tensor, Tensor)" if kind is AttentionForward else "Tensor[]"
    define(f"{name}({parameters}) -> {results}", in_pytorch, new)


_define("attention", AttentionForward, ("q", "k", "v"), _new_results)
_define(
    "attention_backward",
    AttentionBackward,
    ("q", "k", "v", "lse", "diff_dst"),
    _new_gradients,
    "bool of_mask",
)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1], *inputs[3:5])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, diff_dst: Tensor, diff_lse: Tensor) -> tuple[Any, ...]:
    *tensors, mask, seed = ctx.saved_tensors
    found = torch.ops.tilework.attention_backward(
        *tensors, diff_dst, mask, seed, *ctx.options, ctx.needs_input_grad[3]
    )
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


torch.library.register_autograd("tilework::attention", _differentiate, setup_context=_save, lib=LIBRARY)


def _suits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, is_grouped: bool) -> bool:
    """Whether the tiled passes take these arguments. PyTorch broadcasts others, or refuses them."""
    if not all(x.is_cpu and x.ndim == 4 and x.dtype == q.dtype and x.dtype in FLOATS for x in (q, k, v)):
        return False
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return False  # the operator has only autograd's backward rule
    if mask is not None and (is_causal or mask.ndim > 4 or mask.dtype not in (torch.bool, *FLOATS)):
        return False
    heads_fit = q.shape[1] == k.shape[1] or (is_grouped and q.shape[1] % k.shape[1] == 0)
    sizes_fit = q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3] and q.shape[3] == k.shape[3]
    return bool(heads_fit and sizes_fit and q.shape[3] <= MAX_DEPTH and v.shape[3] <= MAX_DEPTH)


def _expand(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    learns_mask = attn_mask is not None and attn_mask.requires_grad and torch.is_grad_enabled()
    if not (
        (dropout_p or learns_mask) and _suits(q, k, v, attn_mask, is_causal, options.get("enable_gqa", False))
    ):
        key = torch.DispatchKey.CompositeImplicitAutograd
        return _SDPA._op_dk(key, q, k, v, attn_mask, dropout_p, is_causal, **options)
    mask = None if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.ndim)]
    more = new_seeds() if dropout_p else None, dropout_p, is_causal, options.get("scale")
    return torch.ops.tilework.attention(q, k, v, mask, *more)[0].contiguous()  # as PyTorch's result is


tiled_attention = overriding({_SDPA: _expand})
