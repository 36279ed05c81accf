"""Quantises the constant weights of the products that a front end has marked, once siblings are merged."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilework.graph import build, constants
from tilework.graph.nodes import Graph, Node, Op, Values
from tilework.graph.ops.products import GroupedMatMul, MatMul
from tilework.graph.ops.quantized import QuantizedExperts, QuantizedLinear
from tilework.graph.ops.views import beneath_rearrangements
from tilework.graph.passes.tied import looked_up
from tilework.layout import DataType
from tilework.ops.grouped import ExpertWeights, pack_experts
from tilework.ops.quantized import QuantizedWeight
from tilework.ops.quantizing import dequantize, quantize
from tilework.runtime import allocator

Scheme = tuple[tuple[str, Any], ...]  # the keyword arguments of `tw.quantize`


@dataclass(frozen=True)
class _Marked(MatMul):
    scheme: Scheme


@dataclass(frozen=True)
class _MarkedGroups(GroupedMatMul):
    scheme: Scheme


def mark(graph: Graph, schemes: Mapping[Op, Scheme]) -> Graph:
    """Marks the products whose weights are constants that have a scheme."""

    def replace(old: Node, node: Node) -> Node | None:
        if type(node.op) not in (MatMul, GroupedMatMul) or node.is_constant:
            return None
        if not (scheme := schemes.get(beneath_rearrangements(node.inputs[1]).op)):
            return None
        if isinstance(node.op, GroupedMatMul):
            return _MarkedGroups(scheme)(*node.inputs)
        return _Marked(node.dtype, scheme)(*node.inputs) if node.inputs[1].ndim == 2 else None

    return graph.mapped(replace) if schemes else graph


def _quantised(values: Values, scheme: Scheme) -> QuantizedWeight | ExpertWeights:
    if values.ndim == 2:
        return quantize(values, **dict(scheme))
    return pack_experts([_quantised(expert, scheme) for expert in values])


def _restored(weight: Any, dtype: DataType) -> Values:
    if isinstance(weight, ExpertWeights):
        return np.stack([_restored(weight[group], dtype) for group in range(len(weight))])
    return dequantize(weight, dtype)


def quantise(graph: Graph) -> Graph:
    if not any(isinstance(node.op, _Marked | _MarkedGroups) for node in graph.nodes):
        return graph
    # Weights that are also used otherwise keep their exact values for that. Look-ups read the codes instead.
    exact = {
        beneath_rearrangements(x).op
        for node in graph.nodes
        for x in node.inputs
        if not (node.is_constant or isinstance(node.op, _Marked | _MarkedGroups) or looked_up(node))
    }

    def replace(old: Node, node: Node) -> Node | None:
        if not isinstance(node.op, _Marked | _MarkedGroups):
            return None
        matrix, scheme = build.transpose(node.inputs[1]), node.op.scheme
        if scheme not in matrix.forms:
            weight = matrix.forms[scheme] = _quantised(constants.value(matrix), scheme)
            constants.release(matrix, functools.partial(_restored, weight, matrix.dtype), keep=exact)
        if isinstance(node.op, GroupedMatMul):
            return QuantizedExperts(matrix.forms[scheme], matrix)(*node.inputs[::2])
        return QuantizedLinear(matrix.forms[scheme], node.dtype, matrix)(node.inputs[0])

    quantised = graph.mapped(replace)
    allocator.drain()  # it holds blocks as large as the largest weights
    return quantised
