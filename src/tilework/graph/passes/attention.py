"""Finds scaled dot-product attention: two products, with a softmax and whatever shapes the scores between.

A fused pattern gives what its parts gave. The one difference is that a key which is masked by -inf has no
effect even if its data is NaN or infinite.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tilework import expr
from tilework.expr import Expr
from tilework.graph import build
from tilework.graph.nodes import Graph, Node, Shape, ancestry
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.products import Attention, MatMul
from tilework.graph.ops.views import Expand, Permute, Reshape
from tilework.graph.passes import scores
from tilework.graph.passes.parts import FLOATS, computed
from tilework.layout import bf16, boolean, f32, f64, sizes
from tilework.specs.attention import LARGEST, MAX_DEPTH


def _is_product(node: Node) -> bool:
    """Constant matrices are left to products of their own, which pack them."""
    return (
        isinstance(node.op, MatMul)
        and all(x.dtype in FLOATS and not (x.is_constant and x.ndim == 2) for x in (node, *node.inputs))
        and len(node.inputs) == 2
    )


def _keeps_matrices(node: Node) -> bool:
    """Whether it is a formula, or a view that regroups the leading axes or transposes the last two."""
    op, rank = node.op, node.ndim
    if isinstance(op, Formula):
        return node.dtype in FLOATS and not op.is_integer and all(x.dtype is not f64 for x in node.inputs)
    if isinstance(op, Permute):
        return op.axes == (*range(rank - 2), rank - 1, rank - 2)
    return isinstance(op, Reshape) and sizes.same(node.shape[-2:], node.inputs[0].shape[-2:])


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


def _regrouped(x: Node, before: Shape, after: Shape) -> Node:
    """Matrices that broadcast to the leading axes `before`, as ones that broadcast to `after`."""
    x = build.with_rank(x, len(before) + 2)
    if sizes.same(before, after):
        return x
    x = x.inputs[0] if isinstance(x.op, Expand) and sizes.same(x.shape[-2:], x.inputs[0].shape[-2:]) else x
    if sizes.same(math.prod(x.shape[:-2]), 1):
        return Reshape((1,) * len(after) + x.shape[-2:])(x)
    return Reshape(after + x.shape[-2:])(build.expand(x, before + x.shape[-2:]))


@dataclass
class Pattern:
    """weights(query @ key^T, *sides) @ value, all of one rank, with rows of weights along the last axis."""

    query: Node
    key: Node
    value: Node
    sides: list[Node]
    weights: Expr
    batch: Shape

    @property
    def shape(self) -> Shape:
        return *self.batch, self.query.shape[-2], self.key.shape[-2]


def _pattern(result: Node, side: int, chain: list[Node], new: Mapping[Node, Node]) -> Pattern | None:
    """`chain` leads from the first product to the input of `result` at `side`."""
    product, weights = chain[0], chain[-1]
    is_flipped = {weights: side == 1}  # whether keys come before queries
    for node in reversed(chain[1:]):
        flipped = is_flipped[node] != isinstance(node.op, Permute)
        if any(is_flipped.setdefault(x, flipped) != flipped for x in node.inputs if x in chain):
            return None
    batch = max((node.shape[:-2] for node in chain), key=len)
    if not all(sizes.same(math.prod(node.shape[:-2]), math.prod(batch)) for node in (*chain, result)):
        return None

    def aligned(x: Node, reader: Node, flipped: bool) -> Node:
        x = _regrouped(new[x], reader.shape[:-2], batch)
        return build.transpose(x) if flipped else x

    sides: list[Node] = []
    values = {product: scores.PRODUCT}
    for node in chain[1:]:
        if not isinstance(op := node.op, Formula):
            values[node] = values[node.inputs[0]]
            continue
        if op.axes is not None and (
            op.axes != (node.ndim - 1 - is_flipped[node],)
            or not sizes.same(math.prod(op.domain(node.inputs)), product.size)
        ):
            return None
        for x in node.inputs:
            if x not in values and (operand := aligned(x, node, is_flipped[node])) not in sides:
                sides.append(operand)
        leaves = [
            values[x] if x in values else expr.operand(1 + sides.index(aligned(x, node, is_flipped[node])))
            for x in node.inputs
        ]
        values[node] = expr.substitute(op.formula, leaves)

    first = int(is_flipped[product])
    query = aligned(product.inputs[first], product, flipped=first == 1)
    key = aligned(product.inputs[1 - first], product, flipped=first == 0)
    value = aligned(result.inputs[1 - side], result, flipped=side == 1)
    return Pattern(query, key, value, sides, values[weights], batch)


def _arguments(pattern: Pattern, form: scores.Scores) -> tuple[dict[str, float], dict[str, Node]] | None:
    """What `form` is in the kernel's terms: numbers, and tensors."""
    inputs = [pattern.query, *pattern.sides]
    numbers: dict[str, float] = {"scale": 1.0}
    tensors: dict[str, Node] = {}
    scale = form.gain
    if form.inner is not None:  # the kernel divides by the cap, and multiplies by it again
        if form.gain.op == "constant" and 1 / LARGEST <= form.gain.value <= LARGEST:
            numbers["softcap"] = form.gain.value
        else:
            scale = expr.where(abs(scale) < 1e-15, 1e-15, scale)
            tensors["cap"] = computed(scale, inputs, f32)
        scale = form.scaled(form.inner).gain if scale is form.gain else scale * form.inner
    if scale.op == "constant" and abs(scale.value) <= LARGEST:
        numbers["scale"] = scale.value
    else:
        tensors["query_scales"] = computed(scale, inputs, f32)

    mask, mask_type = form.bias, f32
    if form.keep is not None and form.ceiling <= scores.SWAMPS and form.bias is not None:
        mask = expr.where(form.keep, form.bias, -math.inf if form.ceiling == -math.inf else form.fill)
    elif form.keep is not None and form.bias is None:
        mask, mask_type = form.keep, boolean
        if form.ceiling != -math.inf:
            tensors["fill"] = computed(form.fill, inputs, f32)
    elif form.keep is not None:
        return None
    if not all(sizes.same(x.size, 1) for x in tensors.values()):
        return None
    if (
        mask is not None
        and mask.op == "operand"
        and mask_type is f32
        and inputs[int(mask.value)].dtype in FLOATS
    ):
        tensors["mask"] = inputs[int(mask.value)]
    elif mask is not None:
        is_truth = mask_type is f32 or mask.op != "operand" or inputs[int(mask.value)].dtype is boolean
        tensors["mask"] = computed(mask if is_truth else expr.apply("ne", mask, 0), inputs, mask_type)
    return numbers, tensors


def _four_axes(x: Node, batch: Shape, heads: Shape) -> Node:
    """The leading axes as one for the batch and one for the heads, each 1 if `x` does not vary along it."""
    wanted: list[Shape] = []
    for full, given in ((batch, x.shape[: len(batch)]), (heads, x.shape[len(batch) : -2])):
        wanted.append(given if sizes.same(math.prod(given), 1) else full)
    x = build.expand(x, (*wanted[0], *wanted[1], *x.shape[-2:]))
    return Reshape((*map(math.prod, wanted), *x.shape[-2:]))(x)


def _fused(pattern: Pattern, result: Node, is_narrow: bool) -> Node | None:
    """With `is_narrow`, the graph rounds its weights or its result to bf16, so the kernel may round too."""
    query, key, value, leading = pattern.query, pattern.key, pattern.value, pattern.batch
    softmax = scores.softmax_argument(pattern.weights)
    form = scores.parse(softmax[0]) if softmax else None
    found = form and _arguments(pattern, form)
    if not softmax or not found or max(key.shape[-1], value.shape[-1]) > MAX_DEPTH:
        return None
    numbers, tensors = found
    cut = min(len(leading) - 1, max(len(leading) - 2, 1)) if leading else 0
    batch, heads = leading[:cut], leading[cut:]
    shared = [sizes.same((key.shape[axis], value.shape[axis]), (1, 1)) for axis in range(cut, len(leading))]
    kv_heads = tuple(1 if all(shared[axis:]) else size for axis, size in enumerate(heads))
    if all(x.dtype is bf16 for x in (query, key, value)) and not is_narrow:
        query = build.cast(query, f32)
    inputs = [
        _four_axes(build.expand(query, (*leading, *query.shape[-2:])), batch, heads),
        *(
            _four_axes(build.expand(x, (*x.shape[:cut], *kv_heads, *x.shape[-2:])), batch, kv_heads)
            for x in (key, value)
        ),
        *(_four_axes(x, batch, heads) for x in tensors.values()),
    ]
    op = Attention(
        result.dtype,
        numbers["scale"],
        softcap=numbers.get("softcap"),
        extras=tuple(tensors),
        zero_if_masked=softmax[1],
    )
    return op(*inputs)


def fuse(graph: Graph) -> Graph:
    origins, results = _origins(graph), set(graph.results)
    new: dict[Node, Node] = {}

    def match(result: Node, side: int) -> Node | None:
        weights = result.inputs[side]
        product = origins.get(weights)
        if product is None or not sizes.same(weights.size, product.size) or graph.uses[weights] > 1:
            return None
        nodes = ancestry([weights], stop=lambda node: node is product or origins.get(node) is not product)
        chain = [node for node in nodes if origins.get(node) is product]
        if not any(isinstance(node.op, Formula) and node.op.axes for node in chain):
            return None
        if results.intersection(chain) or not {user for node in chain[:-1] for user in graph.users[node]} <= {
            *chain
        }:
            return None
        if any(0 in x.shape for x in (*product.inputs, result)) or not (
            pattern := _pattern(result, side, chain, new)
        ):
            return None
        if fused := _fused(pattern, result, bf16 in (weights.dtype, result.dtype)):
            fused = Reshape((*result.shape[:-2], *fused.shape[-2:]))(fused)
        return build.transpose(fused) if fused and side else fused

    def replace(old: Node, node: Node) -> Node:
        new[old] = (match(old, 0) or match(old, 1) or node) if _is_product(old) else node
        return new[old]

    return graph.mapped(replace)
