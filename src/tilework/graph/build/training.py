"""The norms in training: forward with the statistics that they save, and backward."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tilework.expr import Expr
from tilework.graph.build.shapes import axis_of, with_rank
from tilework.graph.nodes import Node
from tilework.graph.ops.formula import operands
from tilework.graph.ops.leaves import Pick
from tilework.graph.ops.norms import NormBackward, RowFormulas
from tilework.layout import DataType


def _results(node: Node) -> list[Node]:
    return [Pick(index)(node) for index in range(len(node.types))]


def apply_several(
    function: Callable[..., Sequence[Expr]], *given: Node, dtypes: Sequence[DataType], axes: Iterable[int]
) -> list[Node]:
    """As `apply`, for floats, with several results from one step. Only the first may keep its rows whole."""
    rank = max(x.ndim for x in given)
    inputs, leaves = operands([with_rank(x, rank) for x in given])
    rows = tuple(sorted({axis_of(inputs[0], axis) for axis in axes}))
    return _results(RowFormulas(tuple(function(*leaves)), tuple(dtypes), rows)(*inputs))


def norm_backward(
    kind: str, inputs: Mapping[str, Node | None], results: Mapping[str, DataType | None], **parameters: Any
) -> list[Node | None]:
    """A node for each of `results` that has a type. All go by the names of `NormBackwardSpec`, src first."""
    given = {name: x for name, x in inputs.items() if x is not None}
    wanted = {name: dtype for name, dtype in results.items() if dtype is not None}
    if not wanted:
        return [None] * len(results)
    node = NormBackward(kind, tuple(given), tuple(wanted.items()), **parameters)(*given.values())
    return [*map(dict(zip(wanted, _results(node), strict=True)).get, results)]
