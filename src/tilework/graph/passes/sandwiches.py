"""Finds two products with formulas over rows between them, through any transposes and regrouped batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilework.graph import build
from tilework.graph.nodes import Graph, Node, Shape, ancestry
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.products import MatMul
from tilework.graph.ops.views import Expand, Permute, Reshape
from tilework.graph.passes.parts import FLOATS
from tilework.layout import sizes

T = TypeVar("T")


@dataclass(frozen=True)
class Sandwich:
    """second(steps(first(query, key^T), *sides), value), on matrices that broadcast to `batch`.

    Each of `steps` is a formula's node and the numbers of its operands: 0 for the first product, then the
    sides, and then the steps. Reductions run over the keys.
    """

    first: MatMul
    second: MatMul
    batch: Shape
    query: Node
    key: Node
    value: Node
    sides: Sequence[Node]
    steps: Mapping[Node, Sequence[int]]

    @property
    def weights(self) -> Node:
        return [*self.steps][-1]

    def fold(self, leaves: Sequence[T], step: Callable[[Formula, list[T]], T]) -> T:
        """Interprets the steps, given what stands for the first product and the sides."""
        values = [*leaves]
        for node, operands in self.steps.items():
            assert isinstance(node.op, Formula)
            values.append(step(node.op, [values[index] for index in operands]))
        return values[-1]


def _is_product(node: Node) -> bool:
    """Constant matrices are left to products of their own, which pack them."""
    return type(node.op) is MatMul and all(
        x.dtype in FLOATS and not (x.is_constant and x.ndim == 2) for x in (node, *node.inputs)
    )


def _keeps_matrices(node: Node) -> bool:
    """Whether it is a formula, or a view that regroups the leading axes or transposes the last two."""
    op, rank = node.op, node.ndim
    if isinstance(op, Permute):
        return op.axes == (*range(rank - 2), rank - 1, rank - 2)
    if isinstance(op, Reshape):
        return sizes.same(node.shape[-2:], node.inputs[0].shape[-2:])
    return isinstance(op, Formula)


def _origins(graph: Graph) -> dict[Node, Node]:
    """For each node that may be scores or weights, the latest product that it is a function of."""
    found: dict[Node, Node] = {}
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if _is_product(node):
            found[node] = node
        elif (products := [found[x] for x in node.inputs if x in found]) and _keeps_matrices(node):
            products = [product for product in products if sizes.same(product.size, node.size)] or products
            found[node] = max(products, key=position.__getitem__)
    return found


def _chain(graph: Graph, origins: Mapping[Node, Node], weights: Node) -> list[Node] | None:
    """The nodes from a product to `weights`, if one of them reduces rows and nothing else reads any."""
    product = origins.get(weights)
    if product is None or not sizes.same(weights.size, product.size) or graph.uses[weights] > 1:
        return None
    nodes = ancestry([weights], stop=lambda node: node is product or origins.get(node) is not product)
    chain = [node for node in nodes if origins.get(node) is product]
    reads = sum(x in chain for node in chain for x in node.inputs)
    is_private = reads + 1 == sum(graph.uses[node] for node in chain)
    return chain if is_private and any(isinstance(n.op, Formula) and n.op.axes for n in chain) else None


def _orientations(chain: list[Node], is_last_flipped: bool) -> dict[Node, bool] | None:
    """Whether each node has keys before queries. None unless they agree, and all rows are rows of keys."""
    found = {chain[-1]: is_last_flipped}
    for node in reversed(chain[1:]):
        op, flipped = node.op, found[node] != isinstance(node.op, Permute)
        if any(found.setdefault(x, flipped) != flipped for x in node.inputs if x in chain):
            return None
        if isinstance(op, Formula) and op.axes is not None:
            is_whole = sizes.same(math.prod(op.domain(node.inputs)), chain[0].size)
            if op.axes != (node.ndim - 1 - flipped,) or not is_whole:
                return None
    return found


def _regrouped(x: Node, before: Shape, after: Shape) -> Node:
    """Matrices that broadcast to the leading axes `before`, as ones that broadcast to `after`."""
    x = build.with_rank(x, len(before) + 2)
    if sizes.same(before, after):
        return x
    x = x.inputs[0] if isinstance(x.op, Expand) and sizes.same(x.shape[-2:], x.inputs[0].shape[-2:]) else x
    if sizes.same(math.prod(x.shape[:-2]), 1):
        return Reshape((1,) * len(after) + x.shape[-2:])(x)
    return Reshape(after + x.shape[-2:])(build.expand(x, before + x.shape[-2:]))


def _sandwich(result: Node, side: int, chain: list[Node], new: Mapping[Node, Node]) -> Sandwich | None:
    """`chain` leads to the input of `result` at `side`."""
    product, batch = chain[0], max((node.shape[:-2] for node in chain), key=len)
    is_flipped = _orientations(chain, side == 1)
    if not is_flipped or not all(
        sizes.same(math.prod(x.shape[:-2]), math.prod(batch)) for x in (*chain, result)
    ):
        return None
    if any(0 in x.shape for x in (*product.inputs, result)):
        return None

    def aligned(x: Node, reader: Node, flipped: bool) -> Node:
        x = _regrouped(new[x], reader.shape[:-2], batch)
        return build.transpose(x) if flipped else x

    formulas = [node for node in chain if isinstance(node.op, Formula)]
    read = {(n, x): aligned(x, n, is_flipped[n]) for n in formulas for x in n.inputs if x not in chain}
    sides, steps, numbers = [*dict.fromkeys(read.values())], dict[Node, list[int]](), {product: 0}
    for node in chain[1:]:
        if isinstance(node.op, Formula):
            steps[node] = [numbers[x] if x in chain else 1 + sides.index(read[node, x]) for x in node.inputs]
        numbers[node] = len(sides) + len(steps) if node in steps else numbers[node.inputs[0]]

    first = int(is_flipped[product])
    query = aligned(product.inputs[first], product, flipped=first == 1)
    key = aligned(product.inputs[1 - first], product, flipped=first == 0)
    value = aligned(result.inputs[1 - side], result, flipped=side == 1)
    assert isinstance(product.op, MatMul) and isinstance(result.op, MatMul)
    return Sandwich(product.op, result.op, batch, query, key, value, sides, steps)


def replace_sandwiches(graph: Graph, rewrite: Callable[[Sandwich], Node | None]) -> Graph:
    """`rewrite` may group the leading axes of its result as it likes."""
    origins, new = _origins(graph), dict[Node, Node]()

    def replace(old: Node, node: Node) -> Node:
        for side in (0, 1) if _is_product(old) else ():
            chain = _chain(graph, origins, old.inputs[side])
            sandwich = _sandwich(old, side, chain, new) if chain else None
            if sandwich and (made := rewrite(sandwich)):
                made = Reshape(old.shape[:-2] + made.shape[-2:])(made)
                node = build.transpose(made) if side else made
                break
        new[old] = node
        return node

    return graph.mapped(replace)
