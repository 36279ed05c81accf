"""Recurrent networks."""

from collections.abc import Mapping, Sequence

from tilework.graph.build.leaves import results
from tilework.graph.build.shapes import moveaxis, reshape
from tilework.graph.nodes import Node
from tilework.graph.ops.recurrent import Recurrent
from tilework.specs.rnn import Cell, has_gates


def recurrent(
    cell: Cell, direction: str, inputs: Mapping[str, Node | None], outputs: Sequence[str], joins: bool = False
) -> list[Node]:
    given = {name: x for name, x in inputs.items() if x is not None}
    return results(Recurrent(cell, direction, joins, tuple(given), tuple(outputs))(*given.values()))


def split_gates(role: str, parameter: Node, gates: int) -> Node:
    """PyTorch's [gates * hidden, in] or [gates * hidden], with the axes that the primitive gives it."""
    rows, *columns = map(int, parameter.shape)
    split = reshape(parameter, (gates, rows // gates, *columns)) if has_gates(role) else parameter
    return moveaxis(split, -1, 0) if columns else split
