"""A part of a graph that runs as a whole, and its translation into nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from tilework.cpu.nibbles import BYTES
from tilework.errors import InvalidArguments, Unimplemented
from tilework.graph import build, nodes
from tilework.graph.api.compiled import Allocator, CompiledPartition
from tilework.graph.api.constants import shared
from tilework.graph.api.operation import Op
from tilework.graph.api.ports import as_sizes
from tilework.graph.api.tensors import Id, LogicalTensor
from tilework.graph.constants import value
from tilework.graph.nodes import Node, Type, describe
from tilework.graph.ops.nibbles import Unpack
from tilework.layout import MemoryDesc
from tilework.layout.geometry import MAX_RANK
from tilework.ops.reorder import reorder
from tilework.runtime import slabs
from tilework.runtime.calls import Operand
from tilework.runtime.interop import Array
from tilework.runtime.memory import Memory


class Partition:
    """Operations, and the tensors that they exchange with the rest. The caller runs an unsupported one."""

    def __init__(
        self,
        id: int,
        ops: Sequence[Op],
        tensors: Mapping[Id, LogicalTensor],
        inputs: Iterable[Id],
        outputs: Iterable[Id],
    ) -> None:
        self.id, self.ops, self._tensors = id, tuple(ops), tensors
        self.inputs, self.outputs = (tuple(tensors[id] for id in side) for side in (inputs, outputs))
        self.reason = ops[0].obstacle  # why it is not supported

    @property
    def is_supported(self) -> bool:
        return not self.reason

    def __repr__(self) -> str:
        return f"<Partition {self.id}: {', '.join(op.kind for op in self.ops)}>"

    def compile(
        self,
        inputs: Sequence[LogicalTensor] = (),
        outputs: Sequence[LogicalTensor] = (),
        *,
        constants: Mapping[Id, Array] = {},
        sizes: Mapping[str, int] = {},
        allocator: Allocator | None = None,
    ) -> CompiledPartition:
        """`inputs` and `outputs` replace the graph's descriptions of the ports with their ids.

        `constants` has values for constant inputs, which are copied, packed, and then no longer inputs.
        With typical `sizes` for the names in the shapes it compiles now, and else on first use; either way it
        serves other sizes too. `allocator(nbytes)` gives each execution buffers for its temporary data.
        """
        if self.reason:
            raise Unimplemented(f"graph: {self.ops[0]} is not supported: {self.reason}")
        if not (allocator is None or callable(allocator)):
            raise InvalidArguments(f"graph: the allocator must be a function, got {allocator!r:.200}")
        ports, results = _replaced(self.inputs, inputs, "input"), _replaced(self.outputs, outputs, "output")
        if unknown := [id for id in constants if id not in ports]:
            raise InvalidArguments(f"graph: the constant {unknown[0]!r} is not among the inputs {[*ports]}")
        fixed = {id: _constant(ports.pop(id), array) for id, array in constants.items()}
        variables = [*map(_with_names, ports.values())]
        shapers = {op.shaper.id for op in self.ops if op.shaper}
        known = {id: as_sizes(value(fixed[id])) for id in shapers & fixed.keys()}
        named = {t.id: _value_names(t) for t in variables if t.id in shapers}
        # The graph's shapes for later tensors follow from its own for the inputs.
        is_reshaped = any(self._tensors[t.id].shape not in (None, t.shape) for t in inputs)
        declared = ({} if is_reshaped else dict(self._tensors)) | {t.id: t for t in outputs}

        def make(values: Mapping[str, int]) -> nodes.Graph:
            given = [
                build.input(f"tensor {t.id!r}", [values.get(size, size) for size in t.shape], t.dtype)  # type: ignore[arg-type,union-attr]
                for t in variables
            ]
            found = fixed | dict(zip(ports, map(Unpack(), given), strict=True))
            numbers = known | {id: [values[name] for name in names] for id, names in named.items()}
            for op in self.ops:
                made = op.nodes([found[t.id] for t in op.inputs], numbers)
                for tensor, node in zip(op.outputs, made, strict=True):
                    found[tensor.id] = node
                    _check_shape(op, declared.get(tensor.id), node, values)
            targets = [build.input(f"tensor {id!r}", *found[id].type) for id in results]
            return nodes.Graph(
                [*given, *targets], [], [*zip(targets, map(found.__getitem__, results), strict=True)]
            )

        return CompiledPartition(make, variables, [*results.values()], named, sizes, allocator)


def _replaced(
    ports: Sequence[LogicalTensor], given: Sequence[LogicalTensor], side: str
) -> dict[Id, LogicalTensor]:
    found = {port.id: port for port in ports}
    for tensor in given:
        if not isinstance(tensor, LogicalTensor):
            raise InvalidArguments(f"graph: the {side}s must be logical tensors, got {tensor!r:.200}")
        if tensor.id not in found:
            tensor.fail(f"it is not among the {side}s {[*found]}")
        if tensor.dtype is not found[tensor.id].dtype:
            tensor.fail(f"it is {found[tensor.id].dtype} in the graph, got {tensor.dtype}")
        found[tensor.id] = tensor
    return found


def _with_names(tensor: LogicalTensor) -> LogicalTensor:
    """An input's unknown sizes get names of their own."""
    if tensor.shape is None:
        tensor.fail("an input needs a shape: give it to compile")
    shape = tuple(
        f"{tensor.id!r}[{axis}]" if size is None else size for axis, size in enumerate(tensor.shape)
    )
    return dataclasses.replace(tensor, shape=shape)


def _value_names(tensor: LogicalTensor) -> list[str]:
    """The elements of a tensor of axes or sizes count among the named sizes."""
    shape = tensor.shape or (1,)
    if len(shape) > 1 or not isinstance(shape[0], int) or shape[0] > MAX_RANK:
        tensor.fail(f"axes and sizes need a fixed length of up to {MAX_RANK}, got the shape {shape}")
    return [f"{tensor.id}.{index}" for index in range(shape[0])]


def _fits(declared: LogicalTensor, shape: Sequence[int], values: Mapping[str, int]) -> bool:
    wanted = [values.get(size) if isinstance(size, str) else size for size in declared.shape or ()]
    return declared.shape is None or (
        len(wanted) == len(shape) and all(a is None or a == b for a, b in zip(wanted, shape, strict=True))
    )


def _check_shape(op: Op, declared: LogicalTensor | None, node: Node, values: Mapping[str, int]) -> None:
    if declared and not _fits(declared, node.shape, values):
        declared.fail(f"its shape is given as {declared.shape}, but {op} makes {describe(node.shape)}")


def _constant(tensor: LogicalTensor, array: Array) -> Node:
    if not tensor.constant:
        tensor.fail("it has a value in `constants`, but is not declared constant")
    given = Operand.of("graph", f"tensor {tensor.id!r}", array).memory
    shape, dtype = given.desc.shape, given.desc.dtype
    if dtype is not tensor.dtype or not _fits(tensor, shape, {}):
        tensor.fail(f"it must be {tensor.dtype} {tensor.shape}, got {Type(shape, dtype)}")
    if given.desc.is_plain and dtype not in BYTES:
        return shared(slabs.copy_of(given.numpy()))
    return shared(reorder(given, Memory(MemoryDesc(shape, BYTES.get(dtype, dtype)))).numpy())
