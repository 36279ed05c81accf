"""Recognises rotary embedding, in halves or interleaved, in the two ways that models spell it.

One is x * cos + pair(-b, a) * sin, and the other pair(a * cos - b * sin, b * cos + a * sin), where a and b
are the first and second members of the pairs of x.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from tilework.graph import build
from tilework.graph.nodes import Graph, Node, Shape
from tilework.graph.ops.assembly import Concat
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.indexing import Gather
from tilework.graph.ops.leaves import Stored
from tilework.graph.ops.products import Rotary
from tilework.graph.ops.views import Expand, Permute, Reshape, Slice, unexpanded
from tilework.graph.passes.parts import FLOATS, operation
from tilework.layout import f32, sizes

_DEEPEST = 16  # nodes between a cosine and its angles


def _halved(node: Node) -> Shape:
    return *node.shape[:-1], node.shape[-1] // 2


def _joins_pairs(node: Node) -> bool:
    """Whether it reshapes [..., pairs, 2] to [..., 2 * pairs]."""
    last = node.inputs[0].shape[-2:] if isinstance(node.op, Reshape) else ()
    return len(last) == 2 and sizes.same((2 * last[0], last[1]), (node.shape[-1], 2))


def _pair(node: Node) -> tuple[Node, Node, bool] | None:
    """The two tensors that `node` joins along its last axis, and whether it interleaves them."""
    is_stacked = _joins_pairs(node)
    joined = node.inputs[0] if is_stacked else node
    if joined.op != Concat(joined.ndim - 1) or len(joined.inputs) != 2:
        return None
    a, b = joined.inputs
    if not sizes.same(a.shape, b.shape):
        return None
    return Reshape(_halved(node))(a), Reshape(_halved(node))(b), is_stacked


def _whole(a: Node, b: Node, interleaved: bool) -> Node | None:
    """The tensor whose pairs are (a, b)."""
    pairs, shape = a.shape[-1], (*a.shape[:-1], 2 * a.shape[-1])
    is_unbound = isinstance(a.op, Reshape) and isinstance(b.op, Reshape) and interleaved
    first, second = (x.inputs[0] if is_unbound else x for x in (a, b))
    if not (isinstance(first.op, Slice) and isinstance(second.op, Slice) and first.inputs == second.inputs):
        return None
    (source,), start = first.inputs, first.op.start
    step, length = (1, 1) if is_unbound else (1 + interleaved, pairs)
    starts = start, start + (1 if interleaved else pairs)
    for x, begin in zip((first.op, second.op), starts, strict=True):
        if not sizes.same((x.axis, x.start, x.length, x.step), (source.ndim - 1, begin, length, step)):
            return None
    return (
        Reshape(shape)(build.narrow(source, -1, start, 2 * length)) if sizes.same(a.shape, b.shape) else None
    )


def _per_pair(node: Node, interleaved: bool, depth: int = 0) -> Node | None:
    """One element for each pair, if the graph shows the two members to be equal."""
    op, last = node.op, node.ndim - 1
    if sizes.same(node.shape[-1], 1):
        return node
    if (pair := _pair(node)) and pair[0] is pair[1] and pair[2] == interleaved:
        return pair[0]
    shape = _halved(node)
    if isinstance(op, Stored) and node.shape[-1] % 2 == 0:
        views = [
            Slice(last, *((w, shape[-1], 2) if interleaved else (w * shape[-1], shape[-1]))) for w in (0, 1)
        ]
        first, second = (view.index(op.array) for view in views)
        return views[0](node) if np.array_equal(first, second) else None
    if depth > _DEEPEST or not node.inputs:
        return None
    source = node.inputs[0]
    if interleaved and _joins_pairs(node):
        return (half := _per_pair(source, False, depth + 1)) and Reshape(shape)(half)
    if isinstance(op, Formula) and op.axes is None:
        halves = [*filter(None, (_per_pair(x, interleaved, depth + 1) for x in node.inputs))]
        return op(*halves) if len(halves) == len(node.inputs) else None
    keeps_pairs = (
        isinstance(op, Expand)
        or (isinstance(op, Reshape) and sizes.same(source.shape[-1:], node.shape[-1:]))
        or (isinstance(op, Permute) and op.axes[-1] == last)
        or (isinstance(op, Slice) and op.axis != last)
        or (isinstance(op, Gather) and all(sizes.same(index.shape[-1:], (1,)) for index in node.inputs[1:]))
    )
    half = _per_pair(source, interleaved, depth + 1) if keeps_pairs else None
    if half is None or isinstance(op, Expand):
        return half and Expand(shape)(half)
    return Reshape(shape)(half) if isinstance(op, Reshape) else op(half, *node.inputs[1:])


def _products(node: Node, combined_by: str) -> Iterator[tuple[Node, Node, Node, Node]]:
    """Each way to read `node` as p * q + r * s, or with "sub" as p * q - r * s."""
    name, args = operation(node)
    terms = [*map(operation, args)] if name == combined_by else []
    if name == "multiply_add" and combined_by == "add":
        terms = [("mul", args[:2]), operation(args[2])]
    if terms and all(name == "mul" and all(x.dtype in FLOATS for x in (*args, *xs)) for name, xs in terms):
        for (_, left), (_, right) in (terms, terms[::-1]) if combined_by == "add" else (terms,):
            for (p, q), (r, s) in itertools.product((left, left[::-1]), (right, right[::-1])):
                yield p, q, r, s


def _rotated(x: Node, cos: Node, sin: Node, interleaved: bool) -> Node:
    cos, sin = build.broadcast(unexpanded(cos), unexpanded(sin))
    return Rotary(interleaved)(x, *(Expand((*t.shape[:-1], x.shape[-1] // 2))(t) for t in (cos, sin)))


def _swapped(x: Node, cos: Node, sin: Node) -> Node:
    """With halves that may turn by different angles it is no rotation, but it is still one step."""
    x, cos, sin = (build.reshape(t, (*t.shape[:-1], 2, x.shape[-1] // 2)) for t in (x, cos, sin))
    signs = build.constant(np.array([[-1], [1]], f32.numpy))
    return build.apply(lambda x, c, y, sign, s: x * c + y * sign * s, x, cos, build.flip(x, -2), signs, sin)


def _from_sum(node: Node) -> Node | None:
    for x, cos, turned, sin in _products(node, "add"):
        if x.type != node.type or (pair := _pair(turned)) is None:
            continue
        (name, negated), a, interleaved = operation(pair[0]), *pair[1:]
        if name != "neg" or _whole(a, negated[0], interleaved) is not x:
            continue
        if (c := _per_pair(cos, interleaved)) and (s := _per_pair(sin, interleaved)):
            return _rotated(x, c, s, interleaved)
        if not interleaved and sizes.same((cos.shape[-1], sin.shape[-1]), x.shape[-1:] * 2):
            return Reshape(node.shape)(_swapped(x, cos, sin))
    return None


def _from_pair(node: Node) -> Node | None:
    if (pair := _pair(node)) is None:
        return None
    first, second, interleaved = pair
    for a, cos, b, sin in _products(first, "sub"):
        x = _whole(a, b, interleaved) if (b, cos, a, sin) in _products(second, "add") else None
        if x and x.type == node.type:
            return _rotated(x, cos, sin, interleaved)
    return None


def _recompose(old: Node, node: Node) -> Node | None:
    if node.dtype not in FLOATS or not node.ndim or node.is_constant:
        return None
    return _from_sum(node) if isinstance(node.op, Formula) else _from_pair(node)


def recompose(graph: Graph) -> Graph:
    return graph.mapped(_recompose)
