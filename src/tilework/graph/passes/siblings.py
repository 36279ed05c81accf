"""Joins products of one input with different constant weights, such as query, key and value, into one."""

import itertools
from collections import defaultdict

from tilework import expr
from tilework.graph import build
from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.products import MatMul
from tilework.layout import f32, sizes

_SUMS = expr.operand(0) + expr.operand(1), expr.operand(1) + expr.operand(0)


def _with_bias(graph: Graph, product: Node) -> tuple[Node, Node | None]:
    """The product plus a constant for each column, and that constant, if nothing else reads the product."""
    if graph.uses[product] == 1 and graph.users[product]:
        (user,) = graph.users[product]
        if isinstance(user.op, Formula) and user.op.formula in _SUMS and user.type == product.type:
            for bias in user.inputs:
                if bias.is_constant and sizes.same((bias.size, bias.shape[-1]), product.shape[-1:] * 2):
                    return user, build.reshape(bias, [-1])
    return product, None


def merge(graph: Graph) -> Graph:
    families: dict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, MatMul) and not node.is_constant and len(node.inputs) == 2:
            x, weights = node.inputs
            if weights.is_constant and weights.ndim == 2 and weights.dtype.is_float:
                families[node.op, x, weights.dtype].append(node)

    members: dict[Node, tuple[list[Node], list[Node | None], int]] = {}
    for family in families.values():
        if len(family) > 1:
            ends, biases = zip(*(_with_bias(graph, node) for node in family), strict=True)
            members |= {end: (family, [*biases], index) for index, end in enumerate(ends)}
    new: dict[Node, Node] = {}

    def replace(old: Node, node: Node) -> Node:
        new[old] = _part(*members[old], new) if old in members else node
        return new[old]

    return graph.mapped(replace)


def _part(family: list[Node], biases: list[Node | None], index: int, new: dict[Node, Node]) -> Node:
    first, widths = family[0], [node.shape[-1] for node in family]
    joined = first.op(new[first.inputs[0]], build.concat([node.inputs[1] for node in family], 1))
    if any(biases):  # adding -0 changes nothing, not even a zero's sign
        parts = [
            build.cast(b, f32) if b else build.full([n], -0.0, f32)
            for b, n in zip(biases, widths, strict=True)
        ]
        joined = build.apply(lambda x, bias: x + bias, joined, build.concat(parts, 0))
    return build.narrow(joined, -1, [0, *itertools.accumulate(widths)][index], widths[index])
