"""Attention in ONNX Runtime: three operators, each given the layouts that it wants in advance."""

from collections.abc import Mapping

import numpy as np

from tilework.cli.contenders.contender import Call
from tilework.cli.contenders.ort import MICROSOFT, Graph
from tilework.cli.drivers.sdpa.inputs import Inputs
from tilework.cli.tensor import Array
from tilework.errors import Unimplemented

_OPSET = 23  # the first with Attention


def calls(inputs: Inputs) -> list[Call]:
    return inputs.possible(_standard, _multi_head, _group_query)


def _standard(inputs: Inputs) -> Call:
    graph = Graph(_OPSET)
    arrays = [inputs.query, inputs.key, inputs.value, *_bias(inputs)]
    result = graph.node(
        "Attention",
        *(graph.input(np.ascontiguousarray(array)) for array in arrays),
        is_causal=int(inputs.masking.is_triangle),
        softcap=inputs.softcap or 0.0,
    )
    dst = np.full(inputs.dst.shape, np.nan, inputs.dst.dtype)
    return Call(graph.bind(result, dst), lambda _: dst, "Attention")


def _multi_head(inputs: Inputs) -> Call:
    masking, heads = inputs.masking, inputs.query.shape[1]
    is_top_left = masking.is_triangle and masking.queries != masking.keys
    if inputs.softcap or inputs.key.shape[1] != heads or is_top_left or not _has_plain_heads(inputs):
        raise Unimplemented("MultiHeadAttention does not apply")
    graph = Graph()
    names = [
        graph.input(np.ascontiguousarray(a)) for a in (_by_token(inputs.query), inputs.key, inputs.value)
    ]
    for bias in _bias(inputs):
        names += ["", "", graph.input(bias)]
    settings = {"num_heads": heads, "unidirectional": int(masking.is_triangle)}
    return _call(graph, inputs, "MultiHeadAttention", names, settings, {})


def _group_query(inputs: Inputs) -> Call:
    """The queries are the newest tokens: their keys and values are appended to a cache, in place."""
    masking, past = inputs.masking, inputs.masking.keys - inputs.masking.queries
    is_causal = bool(masking.causal) and masking.offset == past >= 0
    is_batched_chunk = masking.batch > 1 and masking.queries > 1 and past > 0
    applies = is_causal or (masking.queries == 1 and masking.hides_nothing)
    if not (applies and _has_plain_heads(inputs)) or is_batched_chunk or inputs.query.shape[-1] % 8:
        raise Unimplemented("GroupQueryAttention does not apply")
    caches = [inputs.key.copy(), inputs.value.copy()]
    arrays = [_by_token(inputs.query), *(_by_token(cache[:, :, past:]) for cache in caches), *caches]
    arrays += [np.full(masking.batch, masking.keys - 1, np.int32), np.array([masking.keys], np.int32)]
    settings = {
        "num_heads": inputs.query.shape[1],
        "kv_num_heads": inputs.key.shape[1],
        "local_window_size": -1 if masking.hides_nothing else min(masking.window or -1, masking.keys),
        "softcap": inputs.softcap or 0.0,
    }
    graph, outputs = Graph(), dict(zip(("present_key", "present_value"), caches, strict=True))
    return _call(graph, inputs, "GroupQueryAttention", list(map(graph.input, arrays)), settings, outputs)


def _call(
    graph: Graph,
    inputs: Inputs,
    operator: str,
    names: list[str],
    settings: Mapping[str, float],
    outputs: dict[str, Array],
) -> Call:
    """One of Microsoft's operators, whose result is [batch, queries, heads * depth]."""
    batch, heads, queries, depth = inputs.dst.shape
    dst = np.full((batch, queries, heads, depth), np.nan, inputs.dst.dtype)
    result = graph.node_with_outputs(operator, names, outputs, domain=MICROSOFT, **settings)
    return Call(graph.bind(result, dst.reshape(batch, queries, -1)), lambda _: dst.swapaxes(1, 2), operator)


def _has_plain_heads(inputs: Inputs) -> bool:
    """Microsoft's operators have no bf16 on CPUs, and one depth for keys and values."""
    return inputs.query.dtype in (np.float32, np.float16) and inputs.key.shape == inputs.value.shape


def _bias(inputs: Inputs) -> list[Array]:
    """The optional mask input, which cannot be broadcast over queries."""
    if inputs.masking.is_triangle or (bias := inputs.bias()) is None:
        return []
    return [np.broadcast_to(bias, (len(bias), 1, inputs.masking.queries, inputs.masking.keys)).copy()]


def _by_token(array: Array) -> Array:
    return array.swapaxes(1, 2).copy().reshape(len(array), array.shape[2], -1)
