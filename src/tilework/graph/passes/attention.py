"""Finds scaled dot-product attention: two products, with a softmax and whatever shapes the scores between.

A fused pattern gives what its parts gave. The one difference is that a key which is masked, by -inf or by
zeroing a whole row, has no effect even if its data is NaN or infinite. What the kernel cannot express runs in
parts, a head at a time.
"""

import dataclasses
import math

from tilework import expr
from tilework.expr import Expr
from tilework.graph import build
from tilework.graph.nodes import Graph, Node, Shape
from tilework.graph.ops.items import PerItem
from tilework.graph.ops.products import Attention
from tilework.graph.ops.views import Reshape
from tilework.graph.passes import scores
from tilework.graph.passes.parts import FLOATS, computed, widened
from tilework.graph.passes.sandwiches import Sandwich, replace_sandwiches
from tilework.layout import bf16, boolean, f32, f64, sizes
from tilework.specs.attention import LARGEST, MAX_DEPTH

_FEWEST_ITEMS = 4  # with fewer, steps over whole tensors share the work among threads better


def _scale_and_cap(form: scores.Scores) -> tuple[Expr, Expr | None]:
    """The kernel divides the scaled scores by the cap, which therefore cannot be zero."""
    if form.inner is None:
        return form.gain, None
    if form.gain.op == "constant" and 1 / LARGEST <= form.gain.value <= LARGEST:
        return form.scaled(form.inner).gain, form.gain
    cap = expr.where(abs(form.gain) < 1e-15, 1e-15, form.gain)
    return cap * form.inner, cap


def _masks(form: scores.Scores, operands: list[Node]) -> dict[str, Node] | None:
    def additive(mask: Expr) -> dict[str, Node]:
        given = operands[int(mask.value)] if mask.op == "operand" else None
        return {"mask": given if given and given.dtype in FLOATS else computed(mask, operands, f32)}

    is_hidden = form.ceiling == -math.inf
    if form.keep is None:
        return {} if form.bias is None else additive(form.bias)
    if form.bias is not None and form.ceiling <= scores.SWAMPS:
        return additive(expr.where(form.keep, form.bias, -math.inf if is_hidden else form.fill))
    if form.bias is not None:
        return None
    is_operand = form.keep.op == "operand"
    mask = (
        build.cast(operands[int(form.keep.value)], boolean)
        if is_operand
        else computed(form.keep, operands, boolean)
    )
    return {"mask": mask} if is_hidden else {"mask": mask, "fill": computed(form.fill, operands, f32)}


def _four_axes(x: Node, batch: Shape, heads: Shape) -> Node:
    """The leading axes as one for the batch and one for the heads, each 1 if `x` does not vary along it."""
    wanted: list[Shape] = []
    for full, given in ((batch, x.shape[: len(batch)]), (heads, x.shape[len(batch) : -2])):
        wanted.append(given if sizes.same(math.prod(given), 1) else full)
    x = build.expand(x, (*wanted[0], *wanted[1], *x.shape[-2:]))
    return Reshape((*map(math.prod, wanted), *x.shape[-2:]))(x)


def _in_heads(s: Sandwich, extras: dict[str, Node]) -> dict[str, Node]:
    """Trailing axes of the heads that key and value do not vary along are groups of query heads."""
    query, key, value = build.expand(s.query, s.batch + s.query.shape[-2:]), s.key, s.value
    cut = max(len(s.batch) - 2, 1) if len(s.batch) > 1 else 0
    batch, heads = s.batch[:cut], s.batch[cut:]
    shared = [sizes.same((key.shape[axis], value.shape[axis]), (1, 1)) for axis in range(cut, len(s.batch))]
    kv_heads = tuple(1 if all(shared[axis:]) else size for axis, size in enumerate(heads))
    if all(x.dtype is bf16 for x in (query, key, value)) and bf16 not in (s.weights.dtype, s.second.dtype):
        query = build.cast(query, f32)  # or the kernel would round weights that the graph does not
    found = {"query": _four_axes(query, batch, heads)}
    for name, x in (("key", key), ("value", value)):
        found[name] = _four_axes(build.expand(x, x.shape[:cut] + kv_heads + x.shape[-2:]), batch, kv_heads)
    return found | {name: _four_axes(x, batch, heads) for name, x in extras.items()}


def _fused(s: Sandwich) -> Node | None:
    is_plain = all(node.dtype in FLOATS for node in s.steps) and all(x.dtype is not f64 for x in s.sides)
    if not is_plain or max(s.key.shape[-1], s.value.shape[-1]) > MAX_DEPTH:
        return None
    if not s.steps.keys().isdisjoint(widened(s.steps)):  # the kernel would not round there
        return None
    operands = [s.query, *s.sides]  # the first stands in for the product, which no extra reads
    leaves = [*map(expr.operand, range(len(operands)))]
    varying = {
        scores.PRODUCT,
        *(leaf for leaf, x in zip(leaves, operands, strict=True) if not sizes.same(x.shape[-1], 1)),
    }

    def is_per_row(formula: Expr) -> bool:
        return not any(part in varying or part.op in expr.REDUCTIONS for part in expr.walk(formula))

    whole = s.fold(leaves, lambda op, args: expr.substitute(op.formula, args))
    weights = scores.before_row_factors(whole, is_per_row)
    softmax = scores.softmax_argument(weights)
    if not softmax or not (form := scores.parse(softmax[0])) or (masks := _masks(form, operands)) is None:
        return None
    op, scalars = Attention(s.second.dtype, 1.0, zero_if_masked=softmax[1]), dict[str, Node]()
    scale, cap = _scale_and_cap(form)
    if scale.op == "constant" and abs(scale.value) <= LARGEST:
        op = dataclasses.replace(op, scale=scale.value)
    else:
        scalars["query_scales"] = computed(scale, operands, f32)
    if cap is not None and cap.op == "constant":
        op = dataclasses.replace(op, softcap=cap.value)
    elif cap is not None:
        scalars["cap"] = computed(cap, operands, f32)
    extras = masks | scalars
    if not all(sizes.same(x.size, 1) for name, x in extras.items() if name != "mask"):
        return None
    result = op.of(_in_heads(s, extras))
    if weights is whole:
        return result
    result = Reshape(s.batch + result.shape[-2:])(result)
    return computed(expr.rewrite(whole, {weights: scores.PRODUCT}), [result, *s.sides], result.dtype)


def _per_head(s: Sandwich) -> Node | None:
    if math.prod(s.batch) < _FEWEST_ITEMS:
        return None
    tensors = [s.query, s.key, s.value, *s.sides]
    inputs = [build.input(f"item{index}", x.shape[-2:], x.dtype) for index, x in enumerate(tensors)]
    query, key, value, *sides = inputs
    weights = s.fold(
        [s.first(query, build.transpose(key)), *sides],
        lambda op, args: dataclasses.replace(op, axes=op.axes and (1,))(*args),
    )
    tensors[0] = build.expand(s.query, s.batch + s.query.shape[-2:])
    return PerItem(Graph(inputs, [s.second(weights, value)]))(*tensors)


def fuse(graph: Graph) -> Graph:
    return replace_sandwiches(graph, lambda sandwich: _fused(sandwich) or _per_head(sandwich))
