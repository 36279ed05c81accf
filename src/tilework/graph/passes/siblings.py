"""Joins products of one input with different constant weights, such as query, key and value, into one."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from tilework import expr
from tilework.graph import build
from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.products import MatMul
from tilework.graph.ops.quantized import Quantized
from tilework.layout import f32, sizes

_SUMS = expr.operand(0) + expr.operand(1), expr.operand(1) + expr.operand(0)


def _with_bias(graph: Graph, product: Node) -> tuple[Node, Node | None]:
    """The product plus a constant for each column, and that constant, if nothing else reads the product."""
    if graph.uses[product] == 1 and graph.users[product] and product.dtype.is_float:
        (user,) = graph.users[product]
        if isinstance(user.op, Formula) and user.op.formula in _SUMS and user.type == product.type:
            for bias in user.inputs:
                if bias.is_constant and sizes.same((bias.size, bias.shape[-1]), product.shape[-1:] * 2):
                    return user, build.reshape(bias, [-1])
    return product, None


def _are_weights(node: Node) -> list[bool]:
    """For each input of a product, whether it has the result's columns: scales and zero points do too."""
    if isinstance(node.op, Quantized) and isinstance(node.op.core, MatMul):
        return [name.startswith("weights") for name in node.op.arguments(node)[:-1]]
    is_plain = isinstance(node.op, MatMul) and node.inputs[1].dtype.is_float
    return [False, True] if is_plain else []


def merge(graph: Graph) -> Graph:
    families: dict[object, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if (flags := _are_weights(node)) and not node.is_constant:
            pairs = [*zip(node.inputs, flags, strict=True)]
            if all(x.is_constant and x.ndim == 2 for x, is_weights in pairs if is_weights):
                shared = ((x.shape[0], x.dtype) if is_weights else x for x, is_weights in pairs)
                families[node.op, *shared].append(node)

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


def _side_by_side(parts: Sequence[Node], widths: Sequence[int]) -> Node:
    return build.concat([build.expand(x, (x.shape[0], n)) for x, n in zip(parts, widths, strict=True)], 1)


def _part(family: list[Node], biases: list[Node | None], index: int, new: dict[Node, Node]) -> Node:
    first, widths = family[0], [node.shape[-1] for node in family]
    inputs = []
    for position, is_weights in enumerate(_are_weights(first)):
        parts = [node.inputs[position] for node in family]
        is_one_for_all = position > 1 and len({*parts}) == 1 and parts[0].shape[-1] == 1
        inputs.append(_side_by_side(parts, widths) if is_weights and not is_one_for_all else new[parts[0]])
    joined = first.op(*inputs)
    if any(biases):  # adding -0 changes nothing, not even a zero's sign
        parts = [
            build.cast(b, f32) if b else build.full([n], -0.0, f32)
            for b, n in zip(biases, widths, strict=True)
        ]
        joined = build.biased(joined, build.concat(parts, 0))
    return build.narrow(joined, -1, [0, *itertools.accumulate(widths)][index], widths[index])
