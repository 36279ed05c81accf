"""Turns "the past, joined with what is new" into a write at the end of a buffer that has room for it."""

import itertools
from collections.abc import Sequence

from tilework.errors import Unimplemented
from tilework.graph import build
from tilework.graph.nodes import Graph, Node
from tilework.graph.ops.assembly import Concat, Update

_AXIS = 2  # of [batch, heads, length, depth]


def in_place(graph: Graph, past: Sequence[Node], present: Sequence[Node], capacity: int) -> Graph:
    """Leaves each of `present` in a new input of length `capacity`, which starts with its `past`, if any.

    The buffers come after the other inputs, among which `past` no longer are.
    """
    buffers = [
        build.input("cache", (*x.shape[:_AXIS], capacity, *x.shape[_AXIS + 1 :]), x.dtype) for x in present
    ]
    holders = dict(zip(past, buffers, strict=False))
    growing: dict[Node, list[Node]] = {}
    for buffer, before, after in itertools.zip_longest(buffers, past, present):
        if (
            before is not None
            and after is not before
            and (after.op, after.inputs[:1]) != (Concat(_AXIS), (before,))
        ):
            raise Unimplemented("a cache is changed in another way than by appending to it")
        if after is not before:
            growing.setdefault(after, []).append(buffer)
    updates: list[tuple[Node, Node]] = []

    def replace(old: Node, node: Node) -> Node | None:
        if old in holders:
            return build.narrow(holders[old], _AXIS, 0, old.shape[_AXIS])
        if old not in growing:
            return None
        start, new = (old.inputs[0].shape[_AXIS], build.concat(node.inputs[1:], _AXIS)) if past else (0, node)
        updates.extend((buffer, Update((0, 0, start, 0))(buffer, new)) for buffer in growing[old])
        return build.narrow(updates[-1][1], _AXIS, 0, old.shape[_AXIS])

    changed = Graph(graph.inputs, [*graph.outputs, *growing], graph.updates).mapped(replace)
    inputs = [*(x for x in graph.inputs if x not in holders), *buffers]
    return Graph(inputs, changed.outputs[: len(graph.outputs)], [*changed.updates, *updates])
