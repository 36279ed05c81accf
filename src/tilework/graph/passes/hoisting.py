"""Moves elementwise work above reshapes and transposes, next to the operation that it can fuse with."""

from collections import Counter

from tilework.graph.nodes import Graph, Node, long_axes
from tilework.graph.ops.formula import Formula
from tilework.graph.ops.primitive import Primitive
from tilework.graph.ops.views import Permute, Rearrangement, Reshape, beneath_rearrangements
from tilework.graph.passes import chains
from tilework.layout import sizes


def _undone(view: Node, x: Node) -> Node | None:
    """An operand that broadcasts to `view`, as one that broadcasts to what that is a view of."""
    assert isinstance(view.op, Rearrangement)
    (source,) = view.inputs
    if isinstance(view.op, Permute) or sizes.same(x.shape, view.shape):
        return view.op.inverse(source)(x)
    kept = 0  # trailing axes that the reshape leaves alone
    while kept < min(source.ndim, view.ndim) and sizes.same(source.shape[~kept], view.shape[~kept]):
        kept += 1
    if long_axes(x.shape[: x.ndim - kept]):
        return None
    return Reshape((1,) * (source.ndim - kept) + x.shape[x.ndim - kept :])(x)


def _above(op: Formula, inputs: tuple[Node, ...], view: Node) -> Node | None:
    if not isinstance(view.op, Rearrangement):
        return op(*inputs)
    undone = tuple(filter(None, (_undone(view, x) for x in inputs)))
    inner = _above(op, undone, view.inputs[0]) if len(undone) == len(inputs) else None
    return inner and view.op(inner)


def _can_absorb(node: Node) -> bool:
    return isinstance(node.op, Formula) or (isinstance(node.op, Primitive) and node.op.takes_epilogue)


def hoist(graph: Graph) -> Graph:
    readers = Counter(
        beneath_rearrangements(x)
        for inputs in (graph.results, *(n.inputs for n in graph.nodes if not isinstance(n.op, Rearrangement)))
        for x in inputs
    )
    # A chain such as GELU reads its input several times, so formulas alone do not count as sharing.
    shared = {
        beneath_rearrangements(x)
        for node in graph.nodes
        for x in node.inputs
        if not isinstance(node.op, Rearrangement)
        and not (isinstance(node.op, Formula) and node.op.axes is None)
    }

    in_rows = chains.in_rows(graph)

    def replace(old: Node, node: Node) -> Node | None:
        if (
            not isinstance(node.op, Formula)
            or node.op != old.op
            or node.op.axes is not None
            or node.is_constant
        ):
            return None
        options: list[tuple[bool, int, int, Node]] = []
        for before, view in zip(old.inputs, node.inputs, strict=True):
            source, was = beneath_rearrangements(view), beneath_rearrangements(before)
            if _can_absorb(source) and not source.is_constant and sizes.same(view.shape, node.shape):
                # A part of a norm leaves it only for a source that it has to itself, and so surely joins.
                is_stuck = old in in_rows and readers[was] > old.inputs.count(before)
                options.append((was in shared or is_stuck, readers[was], len(options), view))
        if not options or (best := min(options))[0]:
            return None
        return _above(node.op, node.inputs, best[-1])

    return graph.mapped(replace)
