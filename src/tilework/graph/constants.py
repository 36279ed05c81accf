"""Constant folding: the values of nodes that depend on no input, computed once and kept with the node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator
from types import SimpleNamespace

import numpy as np

from tilework.cpu.nibbles import BYTES
from tilework.cpu.tensors import Tensor
from tilework.graph import reference
from tilework.graph.executable import Executable
from tilework.graph.layouts import dense, order_of
from tilework.graph.lowering import Lowering
from tilework.graph.nodes import Graph, Node, Op, Values, ancestry
from tilework.graph.ops.assembly import Concat
from tilework.graph.ops.formula import BitFields
from tilework.graph.ops.leaves import Constant, Stored
from tilework.graph.ops.views import Rearrangement, Slice, View, unexpanded
from tilework.ops.reorder import reorder
from tilework.primitives import dispatch
from tilework.runtime import slabs
from tilework.runtime.memory import Memory
from tilework.specs.convolution import PreparationSpec
from tilework.specs.reorder import ReorderSpec
from tilework.specs.spec import Spec

SMALL = 64  # elements: shapes, axes and scalars, for which no kernel is worth compiling


def is_small(node: Node) -> bool:
    return node.is_constant and node.size <= SMALL and all(x.size <= SMALL for x in ancestry([node]))


def _is_at_hand(node: Node) -> bool:
    """Whether its values can be had with no kernel."""
    return isinstance(node.op, Stored) or (isinstance(node.op, View) and _is_at_hand(node.inputs[0]))


def value(node: Node) -> Values:
    """The elements of a constant node. Unlike `memory`, it keeps nothing."""
    if isinstance(node.op, Stored):
        return node.op.array
    if isinstance(node.op, View):
        return node.op.index(value(node.inputs[0]))
    if is_small(node):
        with np.errstate(all="ignore"):
            return np.array(reference.evaluate([node])[0], node.dtype.numpy)
    # In the order of its first input, so that joining transposed weights is a plain copy.
    order = order_of(Memory.from_array(value(node.inputs[0])).desc) if isinstance(node.op, Concat) else ()
    desc = dense(node.type, order)
    result = Memory(desc, _own_memory(desc.nbytes).data)
    _run(Lowering(Graph([], [node]), [], [desc], _prepared, _is_at_hand), [result.address])
    return result.numpy()


def number_in(node: Node) -> float | None:
    """The value of a constant that has one element, or that repeats one."""
    node = unexpanded(node)
    if not (node.is_constant and node.size == 1):
        return None
    array = value(node)
    return float(array.item()) if node.dtype.is_float else int(array.item())


def memory(node: Node, preparation: Spec | None = None) -> Memory:
    """A constant as steps read it. All graphs that have this node share the one copy."""
    if (found := node.forms.get(preparation)) is None:
        found = node.forms[preparation] = _prepared(node, preparation)
        copy = _lossless_part(found, preparation)
        if copy is not None and BYTES.get(copy.desc.dtype, copy.desc.dtype) is node.dtype:
            release(node, functools.partial(reorder, copy, out_dtype=node.dtype))
    result: Memory = found
    return result


def _lossless_part(prepared: Memory, preparation: Spec | None) -> Memory | None:
    if isinstance(preparation, PreparationSpec):
        desc = preparation.form.lossless_part(preparation["src"])
        return None if desc is None else Memory(desc, prepared.numpy())
    return prepared if isinstance(preparation, ReorderSpec) else None


def release(node: Node, restore: Callable[[], Values], keep: Container[Op] = ()) -> None:
    """Frees the weights that the node is made of, since `restore` gives its values."""
    for constant, restore_part in _originals(node, restore):
        if constant not in keep:
            constant.release(restore_part)


def _prepared(node: Node, preparation: Spec | None) -> Memory:
    given = Memory.from_array(value(node))
    if preparation is None:
        return given
    result = Memory(preparation["dst"], slabs.allocate(preparation["dst"].nbytes))
    lowering = Lowering(Graph([], []), [], [], _prepared)
    tensors = {"src": Tensor(given, given.desc), "dst": Tensor(result, result.desc)}
    lowering.run(dispatch.plan(preparation.replace(src=given.desc)), tensors)
    _run(lowering, [])
    return result


def _own_memory(nbytes: int) -> SimpleNamespace:
    """Not from the pool, which would keep a block as large as the largest weights for nothing."""
    data = slabs.allocate(nbytes, briefly=True)
    return SimpleNamespace(data=data, address=data.ctypes.data)


def _run(lowering: Lowering, addresses: list[int]) -> None:
    executable = Executable("constant", lowering)
    executable.sized(executable.wanted)(addresses, _own_memory)


def _originals(node: Node, restore: Callable[[], Values]) -> Iterator[tuple[Constant, Callable[[], Values]]]:
    """The weights that the node holds whole, each with a function that takes it out again.

    Those functions must not refer to nodes: the table of interned nodes would keep them for ever.
    """

    def viewed(view: View) -> Callable[[], Values]:
        return lambda: view.index(restore())

    if isinstance(node.op, Constant):
        yield node.op, lambda: np.array(restore(), order="C")
    elif isinstance(node.op, Rearrangement):
        yield from _originals(node.inputs[0], viewed(node.op.inverse(node.inputs[0])))
    elif isinstance(node.op, BitFields):
        yield from _originals(node.inputs[0], lambda: BitFields.undo(restore()))
    elif isinstance(node.op, Concat):
        for x, start in zip(node.inputs, node.op.starts(node), strict=True):
            yield from _originals(x, viewed(Slice(node.op.axis, start, x.shape[node.op.axis])))
