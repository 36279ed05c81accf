"""Quantises the constant weights of the products that a front end has marked, once siblings are merged."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilework.graph import build, constants
from tilework.graph.nodes import Graph, Node, Op
from tilework.graph.ops.products import MatMul
from tilework.graph.ops.quantized import QuantizedLinear
from tilework.graph.ops.views import beneath_rearrangements
from tilework.graph.passes.tied import looked_up
from tilework.ops.quantized import dequantize, quantize
from tilework.runtime import allocator

Scheme = tuple[tuple[str, Any], ...]  # the keyword arguments of `tw.quantize`


@dataclass(frozen=True)
class _Marked(MatMul):
    scheme: Scheme


def mark(graph: Graph, schemes: Mapping[Op, Scheme]) -> Graph:
    """Marks the products whose weights are constants that have a scheme."""

    def replace(old: Node, node: Node) -> Node | None:
        if type(node.op) is not MatMul or node.is_constant or node.inputs[1].ndim != 2:
            return None
        scheme = schemes.get(beneath_rearrangements(node.inputs[1]).op)
        return _Marked(node.dtype, scheme)(*node.inputs) if scheme else None

    return graph.mapped(replace) if schemes else graph


def quantise(graph: Graph) -> Graph:
    if not any(isinstance(node.op, _Marked) for node in graph.nodes):
        return graph
    # Weights that are also used otherwise keep their exact values for that. Look-ups read the codes instead.
    exact = {
        beneath_rearrangements(x).op
        for node in graph.nodes
        for x in node.inputs
        if not (node.is_constant or isinstance(node.op, _Marked) or looked_up(node))
    }

    def replace(old: Node, node: Node) -> Node | None:
        if not isinstance(node.op, _Marked):
            return None
        matrix, scheme = build.transpose(node.inputs[1]), node.op.scheme
        if scheme not in matrix.forms:
            weight = matrix.forms[scheme] = quantize(constants.value(matrix), **dict(scheme))
            constants.release(matrix, functools.partial(dequantize, weight, matrix.dtype), keep=exact)
        return QuantizedLinear(matrix.forms[scheme], node.dtype, matrix)(node.inputs[0])

    quantised = graph.mapped(replace)
    allocator.drain()  # it holds blocks as large as the largest weights
    return quantised
