"""Takes attention's mask apart. What is causal becomes a flag, and the rest stays as small as it can.

A mask is a list of terms: conditions that a key must meet, and numbers that are added to its score.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from tilework import expr
from tilework.graph import build
from tilework.graph.constants import number_in
from tilework.graph.nodes import Graph, Node, Shape, Values, long_axes
from tilework.graph.ops.leaves import Stored
from tilework.graph.ops.products import Attention
from tilework.graph.ops.views import View, unexpanded
from tilework.graph.passes import broadcasts, ramps
from tilework.graph.passes.parts import FLOATS, is_float_cast, operation
from tilework.graph.passes.ramps import Ramp
from tilework.layout import boolean, f32, sizes

_DEEPEST = 24  # nodes between a mask and its parts


class _Term(NamedTuple):
    node: Node
    margin: Ramp | None = None  # at least zero just where a key passes


def _triangle(node: Node, passes: Values) -> Ramp | None:
    """Older models hold a lower triangle as a weight, and cut their masks from that."""
    if len(axes := long_axes(node.shape)) != 2 or not node.size:
        return None
    matrix = passes.reshape([node.shape[axis] for axis in axes])
    offset = int(matrix[0].sum()) - 1
    steps = dict(zip(axes, (1, -1), strict=True))
    found = Ramp(node.shape, offset, tuple(steps.get(axis, 0) for axis in range(node.ndim)))
    return found if np.array_equal(matrix, np.tri(len(matrix), matrix.shape[1], offset, bool)) else None


def _through(view: Node, terms: list[_Term]) -> list[_Term]:
    return [_Term(broadcasts.viewed(view, node), margin and margin.viewed(view)) for node, margin in terms]


def _conditions(node: Node, holds: bool, depth: int) -> list[_Term]:
    """Terms that all pass just where `node` is nonzero, or without `holds` zero."""
    name, args = operation(node) if depth < _DEEPEST else ("", [])
    are_truths = all(x.dtype is boolean for x in args)
    if (number := number_in(node)) is not None and bool(number) == holds:
        return []
    if isinstance(node.op, View):
        return _through(node, _conditions(node.inputs[0], holds, depth + 1))
    if name == ("and" if holds else "or") or (are_truths and name == ("bit_and" if holds else "bit_or")):
        return [term for x in args for term in _conditions(x, holds, depth + 1)]
    if name == "not" or (name == "operand" and are_truths):
        return _conditions(args[0], holds != (name == "not"), depth + 1)
    if name in ("eq", "ne") and number_in(args[1]) == 0:
        return _conditions(args[0], holds == (name == "ne"), depth + 1)
    if name == "where" and holds and number_in(args[2]) == 0:  # as in the lower triangle of ones
        return [term for x in args[:2] for term in _conditions(x, holds, depth + 1)]
    margin = ramps.margin(node)
    margin = margin if holds or margin is None else margin.times(-1, plus=-1)
    if isinstance(node.op, Stored):
        margin = _triangle(node, (node.op.array != 0) == holds)
    truth = build.cast(node, boolean)
    return [_Term(truth if holds else build.apply(lambda x: expr.apply("not", x), truth), margin)]


def _terms(node: Node, depth: int = 0) -> list[_Term]:
    if node.dtype is boolean:
        return _conditions(node, True, depth)
    name, args = operation(node) if depth < _DEEPEST else ("", [])
    found = None
    if number_in(node) == 0:
        return []
    if isinstance(node.op, View):
        found = _through(node, _terms(node.inputs[0], depth + 1))
    elif isinstance(node.op, Stored) and np.isin(node.op.array, (0, -np.inf)).all():
        return [_Term(node, _triangle(node, node.op.array == 0))]
    elif (name == "add" or is_float_cast(node)) and all(x.dtype in FLOATS for x in args):
        found = [term for x in args for term in _terms(x, depth + 1)]
    elif name == "where":
        for holds, chosen, other in ((True, args[1], args[2]), (False, args[2], args[1])):
            if number_in(other) == -math.inf and chosen.dtype in FLOATS:
                return [*_conditions(args[0], holds, depth + 1), *_terms(chosen, depth + 1)]
    if found is None or (found and all(term.node.dtype in FLOATS and not term.margin for term in found)):
        return [_Term(unexpanded(node))]
    return found


def _diagonal(term: _Term, scores: Shape, direction: int) -> int | None:
    """The d in key <= query + d, or with a `direction` of -1 in key >= query + d."""
    if term.margin is None:
        return None
    _, start, steps = term.margin.stretched(scores).times(direction)
    return start if steps == (0, 0, 0 if sizes.same(scores[2], 1) else 1, -1) else None


def _joined(terms: list[_Term]) -> Node | None:
    keep = total = None
    for x, _ in terms:
        if x.dtype is boolean:
            keep = build.apply(lambda a, b: expr.apply("and", a, b), keep, x) if keep else x
        else:
            total = build.apply(lambda a, b: a + b, total, x, dtype=f32) if total else x
    if keep and total:
        return build.apply(lambda keep, x: expr.where(keep, x, -math.inf), keep, total)
    return keep or total


def _causal(op: Attention, inputs: dict[str, Node], terms: list[_Term]) -> Node | None:
    """With a term turned into the flag, and another into the window."""
    queries, keys = inputs["query"].shape[2], inputs["key"].shape[2]
    scores = (*inputs["query"].shape[:3], keys)
    for term in terms:
        offset = _diagonal(term, scores, 1)
        if offset is not None and (
            sizes.same(offset, 0) or offset == keys - queries or 0 <= offset < keys - queries
        ):
            break
    else:
        return None
    op = dataclasses.replace(op, causal="top_left" if sizes.same(offset, 0) else "bottom_right")
    terms = [other for other in terms if other is not term]
    for term in terms:
        first = _diagonal(term, scores, -1)
        if first is not None and not sizes.is_symbolic(window := offset - first + 1) and window > 0:
            op, terms = dataclasses.replace(op, window=window), [t for t in terms if t is not term]
            break
    if op.causal == "bottom_right" and offset != keys - queries:  # the end of a cache is not yet filled
        seen = offset + queries
        inputs = inputs | {name: build.narrow(inputs[name], 2, 0, seen) for name in ("key", "value")}
        terms = [_Term(x if x.shape[3] == 1 else build.narrow(x, 3, 0, seen)) for x, _ in terms]
    return _masked(op, inputs, _joined(terms))


def _masked(op: Attention, inputs: dict[str, Node], mask: Node | None) -> Node:
    return op.of(
        inputs | {"mask": mask} if mask else {name: x for name, x in inputs.items() if name != "mask"}
    )


def simplify(graph: Graph) -> Graph:
    terms = functools.cache(_terms)  # every layer has the same mask

    def replace(old: Node, node: Node) -> Node | None:
        if not isinstance(op := node.op, Attention) or "mask" not in op.extras:
            return None
        inputs = op.named(node)
        mask = unexpanded(inputs["mask"])
        if mask.dtype not in (*FLOATS, boolean) or "fill" in inputs:
            return _masked(op, inputs, mask)
        is_free = not op.causal and op.window is None and {*op.extras} <= {"mask", "cap", "query_scales"}
        causal = _causal(op, inputs, terms(mask)) if is_free else None
        return causal or _masked(op, inputs, _joined(terms(mask)))

    return graph.mapped(replace)
