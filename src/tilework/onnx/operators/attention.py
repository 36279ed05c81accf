"""Attention and rotary embedding: the standard's operators, and those of ONNX Runtime's exports."""

from tilework.errors import InvalidArguments
from tilework.graph import build
from tilework.graph.nodes import Node, describe
from tilework.graph.ops.products import Rotary
from tilework.layout import boolean, f64
from tilework.onnx.operators.registry import operator
from tilework.onnx.operators.site import Site
from tilework.specs.attention import Causal


def in_heads(x: Node, heads: int) -> Node:
    """[batch, length, heads * depth] as [batch, heads, length, depth]."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise InvalidArguments(f"{describe(x.shape)} cannot be split into {heads} heads")
    return build.transpose(build.unflatten(x, 2, heads), 1, 2)


def joined(x: Node, rank: int = 3) -> Node:
    batch, heads, length, depth = x.shape
    return x if rank == 4 else build.reshape(build.transpose(x, 1, 2), (batch, length, heads * depth))


def after(past: Node | None, new: Node) -> Node:
    return build.concat([past, new], 2) if past else new


@operator("Attention")
def attention(
    at: Site,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    lengths: Node | None = None,
    *,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Node]:
    """What the fused kernel cannot express is left to the standard's body."""
    q, k, v = in_heads(query, q_num_heads), in_heads(key, kv_num_heads), in_heads(value, kv_num_heads)
    keys, values = after(past_key, k), after(past_value, v)
    if (
        at.wants(3)
        or lengths
        or query.dtype is f64
        or max(left_window_size, right_window_size) >= 0
        or (is_causal and past_key and q.shape[2] != k.shape[2])
        or (mask and (mask.shape[-1] != keys.shape[2] or not (mask.dtype is boolean or mask.dtype.is_float)))
    ):
        return NotImplemented  # type: ignore[no-any-return]
    causal: Causal = ("bottom_right" if past_key else "top_left") if is_causal else False
    result = build.attention(q, keys, values, mask, scale=scale, causal=causal, softcap=softcap or None)
    return [joined(result, query.ndim), keys, values]


def rotated(x: Node, cos: Node, sin: Node, positions: Node | None, interleaved: int, width: int = 0) -> Node:
    """`x` is in heads. The angles are [batch, length, pairs], or else tables with a row for each position."""
    if positions:
        cos, sin = build.take(cos, positions), build.take(sin, positions)
    pairs = width // 2 or cos.shape[-1]
    cos, sin = (build.unsqueeze(build.narrow(angles, -1, 0, pairs), -3) for angles in (cos, sin))
    return Rotary(bool(interleaved))(x, cos, sin)


@operator("RotaryEmbedding")
def rotary(
    at: Site,
    x: Node,
    cos: Node,
    sin: Node,
    positions: Node | None = None,
    *,
    interleaved: int,
    rotary_embedding_dim: int,
    num_heads: int = 0,
) -> Node:
    heads = in_heads(x, num_heads)
    return joined(
        rotated(heads, cos, sin, positions, interleaved, rotary_embedding_dim or heads.shape[3]), x.ndim
    )
