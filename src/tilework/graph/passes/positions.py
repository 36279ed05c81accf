"""Folds work on positions: comparisons that always come out the same, and gathers that are only views.

Models build their masks by indexing with ranges. Without that, a padding mask is as small as its input.
"""

from tilework.graph import build
from tilework.graph.constants import number_in
from tilework.graph.nodes import Graph, Node, long_axes
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.indexing import Gather
from tilework.graph.ops.views import Expand, Slice
from tilework.graph.passes import ramps
from tilework.graph.passes.broadcasts import delayed
from tilework.graph.passes.parts import operation
from tilework.layout import boolean, sizes

_NEUTRAL = {"and": 1, "bit_and": 1, "or": 0, "bit_or": 0}


def _truth(node: Node) -> Node | None:
    if margin := ramps.margin(node):
        if sizes.bounds(margin.least)[0] >= 0 or sizes.bounds(margin.most)[1] < 0:
            return build.full(node.shape, sizes.bounds(margin.least)[0] >= 0, boolean)
        return None
    name, args = operation(node)
    if name in _NEUTRAL and all(x.dtype is boolean for x in args):
        for known, other in (args, args[::-1]):
            if (number := number_in(known)) is not None:
                return Expand(node.shape)(other if number == _NEUTRAL[name] else known)
    return None


def _as_view(node: Node) -> Node | None:
    """Each index must be in range, and walk along an axis of the result that nothing else does."""
    table, *indices = node.inputs
    rest = table.shape[len(indices) :]
    sources = {a: len(indices) + a for a in long_axes(rest)}
    if len(rest) != node.ndim:
        return None
    for axis, index in enumerate(indices):
        if index.ndim != node.ndim or (found := ramps.ramp(index)) is None:
            return None
        moving = [a for a, step in enumerate(found.steps) if step]
        if len(moving) > 1 or sources.keys() & moving or found.least < 0 or found.most >= table.shape[axis]:
            return None
        length, step = (index.shape[moving[0]], found.steps[moving[0]]) if moving else (1, 1)
        table = Slice(axis, found.start, length, step)(table)
        sources |= dict.fromkeys(moving, axis)
    order = [sources[axis] for axis in sorted(sources)]
    shape = [table.shape[sources[axis]] if axis in sources else 1 for axis in range(node.ndim)]
    moved = build.permute(table, [*(axis for axis in range(table.ndim) if axis not in order), *order])
    return Expand(node.shape)(build.reshape(moved, shape))


def _fold(old: Node, node: Node) -> Node:
    folded = None
    if isinstance(node.op, Formula) and node.dtype is boolean:
        folded = _truth(node)
    elif isinstance(node.op, Gather) and not node.is_constant and 0 not in node.shape:
        folded = _as_view(node)
    return delayed(folded or node)


def fold(graph: Graph) -> Graph:
    return graph.mapped(_fold)
