"""What a graph means: each node evaluated in NumPy, with floats in float64. It is the tests' oracle."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilework.graph.nodes import Node, Values, ancestry
from tilework.graph.ops.leaves import Pick
from tilework.layout import DataType, boolean, sizes


def _stored(values: Values, dtype: DataType) -> Values:
    """As a node of that type holds them, except that floats of 16 bits or more are not rounded."""
    values = np.asarray(values)
    if dtype.is_float:
        return (values.astype(dtype.numpy) if dtype.bits < 16 else values).astype(np.float64)
    if values.dtype.kind == "f" and dtype is not boolean:
        limits = np.iinfo(dtype.numpy)
        whole = np.clip(np.rint(np.nan_to_num(values)), limits.min, np.nextafter(limits.max + 1.0, 0))
        return np.asarray(whole).astype(dtype.numpy)
    return values.astype(dtype.numpy)


def evaluate(results: Sequence[Node], feeds: Mapping[Node, Values] = {}) -> list[Values]:
    """The values of `results`. Symbolic sizes need `sizes.assuming`."""
    values = {node: [_stored(array, node.dtype)] for node, array in feeds.items()}
    with np.errstate(all="ignore"):
        for node in ancestry(results, stop=feeds.__contains__):
            if isinstance(node.op, Pick):
                values[node] = [values[node.inputs[0]][node.op.index]]
            elif node not in values:
                found = sizes.pinned(node.op).evaluate(node, *(values[x][0] for x in node.inputs))
                values[node] = [_stored(a, type.dtype) for a, type in zip(found, node.types, strict=True)]
    return [values[node][0] for node in results]
