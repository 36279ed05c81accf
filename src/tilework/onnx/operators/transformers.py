"""ONNX Runtime's own operators for transformers, which its optimiser and its model builders write."""

from collections.abc import Sequence

from tilework import expr
from tilework.errors import Unimplemented
from tilework.expr import BINARY, rows
from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.graph.ops.products import Attention
from tilework.layout import boolean, f32, s32, s64
from tilework.onnx.operators.attention import after, in_heads, joined, rotated
from tilework.onnx.operators.registry import MICROSOFT, operator
from tilework.onnx.operators.site import Site


def _refuse(is_used: object, feature: str) -> None:
    if is_used:
        raise Unimplemented(feature)


def _positions_from(starts: Node, length: int) -> Node:
    """[batch, length] positions."""
    return build.apply(BINARY["add"], build.iota(length), build.reshape(starts, (-1, 1)))


@operator(MICROSOFT + "RotaryEmbedding")
def rotary(
    at: Site,
    x: Node,
    positions: Node,
    cos: Node,
    sin: Node,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Node:
    _refuse(scale != 1 or is_packed_batching, "scale and is_packed_batching")
    heads = in_heads(x, num_heads or x.shape[-1] // (2 * cos.shape[-1]))
    positions = positions if positions.ndim == 2 else _positions_from(positions, heads.shape[2])
    return joined(rotated(heads, cos, sin, positions, interleaved, rotary_embedding_dim), x.ndim)


def _cached(past: Node | None, new: Node, positions: Node, capacity: int) -> Node:
    """The past, in room for `capacity` keys, with the new ones at each sequence's `positions`."""
    if past is None:
        return new
    cache = build.pad(
        past, [(0, 0), (0, 0), (0, capacity - past.shape[2]), (0, 0)], build.scalar(0, new.dtype)
    )
    sequences = build.unsqueeze(build.iota(new.shape[0]), 1)
    return build.index(cache, [sequences, None, positions]).scatter(build.transpose(new, 1, 2))


@operator(MICROSOFT + "GroupQueryAttention")
def group_query_attention(
    at: Site,
    query: Node,
    key: Node | None,
    value: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    last_positions: Node,
    total_length: Node,
    cos: Node | None = None,
    sin: Node | None = None,
    position_ids: Node | None = None,
    bias: Node | None = None,
    *others: Node | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> list[Node]:
    """A first prompt is padded on the right, and begins at position 0. Later keys end at `last_positions`."""
    _refuse(any(others), "sinks, scales and norms")
    if key and value:
        q, k, v = in_heads(query, num_heads), in_heads(key, kv_num_heads), in_heads(value, kv_num_heads)
    else:
        q, k, v = build.split(
            in_heads(query, num_heads + 2 * kv_num_heads), 1, [num_heads, *[kv_num_heads] * 2]
        )
    (batch, _, length, _), total = q.shape, at.number(total_length)
    is_first = length == total
    lengths = build.apply(lambda last: last + 1, build.reshape(last_positions, [batch]))
    starts = (
        build.full([batch], 0, s64) if is_first else build.apply(BINARY["sub"], lengths, length, dtype=s64)
    )
    positions = _positions_from(starts, length)
    if do_rotary and cos and sin:
        angles = position_ids if position_ids and not is_first else positions
        q, k = (rotated(x, cos, sin, angles, rotary_interleaved) for x in (q, k))
    capacity = max(total, past_key.shape[2]) if past_key else total
    keys, values = _cached(past_key, k, positions, capacity), _cached(past_value, v, positions, capacity)
    seen = {"query": q, "key": build.narrow(keys, 2, 0, total), "value": build.narrow(values, 2, 0, total)}
    masks = {"mask": build.narrow(bias, -1, 0, total)} if bias else {}
    window = local_window_size if local_window_size > 0 else None
    op = Attention(
        q.dtype, scale or None, "top_left" if is_first else "bottom_right", window, softcap or None
    )
    return [joined(op.of(seen | masks | {"lengths": lengths})), keys, values]


def _masked_attention(
    q: Node,
    k: Node,
    v: Node,
    padding: Node | None,
    bias: Node | None,
    is_causal: int,
    scale: float,
    fill: float,
) -> Node:
    """`padding` is each sequence's length, or nonzero for the keys that count. Others get `fill` added."""
    if padding and padding.ndim == 1:
        _refuse(padding.size != q.shape[0], "a mask of start and end positions")
        padding = build.apply(
            BINARY["lt"], build.iota(k.shape[2]), build.unsqueeze(padding, 1), dtype=boolean
        )
    if padding:
        _refuse(padding.ndim > 3, "a mask of four axes")
        keep = build.reshape(padding, (padding.shape[0], 1, -1, padding.shape[-1]))
        penalty = build.apply(lambda keep: expr.where(keep > 0, 0, fill), keep, dtype=f32)
        bias = build.biased(penalty, bias)
    return joined(
        build.attention(q, k, v, bias, scale=scale or None, causal="bottom_right" if is_causal else False)
    )


@operator(MICROSOFT + "MultiHeadAttention")
def multi_head_attention(
    at: Site,
    query: Node,
    key: Node | None = None,
    value: Node | None = None,
    bias: Node | None = None,
    padding: Node | None = None,
    attention_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    *others: Node | None,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
) -> list[Node]:
    if not (key and value) or any(others):
        raise Unimplemented("packed inputs and shared caches")
    parts = [query, key, value]
    if bias:  # keys and values that are in heads already have had theirs
        widths = [query.shape[2], query.shape[2], bias.size - 2 * query.shape[2]]
        biases = zip(parts, build.split(bias, 0, widths), strict=True)
        parts = [build.biased(x, b) if x.ndim == 3 else x for x, b in biases]
    q, k, v = (in_heads(x, num_heads) for x in parts)
    _refuse(unidirectional and q.shape[2] != k.shape[2], "causal cross attention")
    k, v = after(past_key, k), after(past_value, v)
    return [
        _masked_attention(q, k, v, padding, attention_bias, unidirectional, scale, mask_filter_value),
        k,
        v,
    ]


@operator(MICROSOFT + "Attention")
def projected_attention(
    at: Site,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    padding: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    *others: Node | None,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
    qkv_hidden_sizes: Sequence[int] = (),
) -> list[Node]:
    _refuse(any(others), "a shared cache")
    projected = build.linear(x, build.transpose(weights), bias)
    widths = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    q, k, v = (in_heads(part, num_heads) for part in build.split(projected, 2, widths))
    k, v = (after(past and build.select(past, 0, index), new) for index, new in enumerate((k, v)))
    results = [_masked_attention(q, k, v, padding, attention_bias, unidirectional, scale, mask_filter_value)]
    return (
        [*results, build.concat([build.unsqueeze(k, 0), build.unsqueeze(v, 0)], 0)]
        if at.wants(1)
        else results
    )


@operator(MICROSOFT + "EmbedLayerNormalization")
def embed_layer_norm(
    at: Site,
    ids: Node,
    segments: Node | None,
    words: Node,
    places: Node,
    kinds: Node | None,
    scale: Node,
    shift: Node,
    mask: Node | None = None,
    positions: Node | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Node]:
    terms = [build.take(places, positions) if positions else build.narrow(places, 0, 0, ids.shape[1])]
    terms += [build.take(kinds, segments)] if kinds and segments else []
    total = build.apply(lambda x, *terms: sum(terms, x), build.take(words, ids), *terms)
    lengths = build.reduce(rows.total, mask, [1], keep=False) if mask else build.full(ids.shape[:1], 0, s32)
    return [build.layer_norm(total, [-1], scale, shift, epsilon), lengths, total]
