"""Attention in oneDNN, which has it only as a pattern of its graph API."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tilework.cli.contenders.contender import Call
from tilework.cli.contenders.dnnl import Dnnl
from tilework.cli.contenders.dnnl_graph import DnnlGraph, Value
from tilework.cli.drivers.sdpa.inputs import Inputs
from tilework.cli.tensor import Array
from tilework.errors import Unimplemented

_MaskStep = Callable[[DnnlGraph, Inputs, Value], Value]


def calls(dnnl: Dnnl, inputs: Inputs) -> list[Call]:
    forms = {"explicit": _explicit_mask, "implicit": _implicit_mask}
    return inputs.possible(*(partial(_attention, dnnl, name, step) for name, step in forms.items()))


def _attention(dnnl: Dnnl, name: str, mask: _MaskStep, inputs: Inputs) -> Call:
    graph = DnnlGraph(dnnl)
    query, key, value, dst = (
        _grouped(inputs, a) for a in (inputs.query, inputs.key, inputs.value, inputs.dst)
    )
    scores = graph.temporary((*query.shape[:-1], key.shape[-2]), np.float32)
    graph.op("matmul", [graph.array(query), graph.array(key)], scores, transpose_b=True)
    scale = query.shape[-1] ** -0.5 / (inputs.softcap or 1)
    scores = graph.map("multiply", scores, graph.scalar(np.float32(scale)))
    if inputs.softcap:
        scores = graph.map("multiply", graph.map("tanh", scores), graph.scalar(np.float32(inputs.softcap)))
    weights = graph.map("softmax", mask(graph, inputs, scores), dtype=value.dtype, axis=-1)
    graph.op("matmul", [weights, graph.array(value)], graph.array(dst))
    run, partitions = graph.bind()
    form = "no" if inputs.masking.hides_nothing else name
    return Call(run, lambda _: inputs.dst, f"graph with {form} mask, partitions: {partitions}")


def _grouped(inputs: Inputs, array: Array) -> Array:
    """Shared heads are written as [batch, KV heads, group, ...], with a group of 1 for keys and values."""
    (batch, heads, *rest), kv_heads = array.shape, inputs.key.shape[1]
    if kv_heads == inputs.query.shape[1]:
        return array
    return array.reshape(batch, min(heads, kv_heads), -1, *rest)


def _explicit_mask(graph: DnnlGraph, inputs: Inputs, scores: Value) -> Value:
    bias = inputs.bias()
    return scores if bias is None else graph.map("add", scores, graph.array(_grouped(inputs, bias)))


def _implicit_mask(graph: DnnlGraph, inputs: Inputs, scores: Value) -> Value:
    masking = inputs.masking
    if not masking.causal or masking.window or masking.hides_nothing or masking.offset < 0:
        raise Unimplemented("only a causal mask can be implicit")
    rows, columns = (graph.map("gen_index", scores, dtype=np.int32, axis=axis) for axis in (-2, -1))
    if masking.offset:  # the pattern wants both lengths, not their difference
        rows = graph.map("add", rows, graph.scalar(np.int32(masking.keys)))
        rows = graph.map("subtract", rows, graph.scalar(np.int32(masking.queries)))
    seen = graph.map("greater_equal", rows, columns, dtype=np.bool_)
    return graph.map("select", seen, scores, graph.scalar(np.float32(-np.inf)), dtype=np.float32)
