"""The user's graph, and how it is cut into partitions."""

from __future__ import annotations

import graphlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from tilework.errors import InvalidArguments
from tilework.graph.api import serialized
from tilework.graph.api.operation import END, Op
from tilework.graph.api.partition import Partition
from tilework.graph.api.tensors import Id, LogicalTensor

# What prepares an operand, and costs nothing if it is in the partition that reads it.
_PREPARATIONS = ("Dequantize", "DynamicDequantize", "TypeCast", "Reorder", "StaticReshape", "StaticTranspose")


class Graph:
    """Operations, in any order, that are joined by the ids of their tensors."""

    def __init__(self, ops: Iterable[Op] = ()) -> None:
        self._ops: dict[Op, int] = {}  # each with its position
        self._tensors: dict[Id, LogicalTensor] = {}
        self._producers: dict[Id, Op] = {}
        self._order: list[Op] | None = None
        for op in ops:
            self.add_op(op)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Graph:
        """The graph in a JSON file that oneDNN has serialised."""
        with serialized.reading(path) as ops:
            graph = cls(ops)
            graph.finalize()
        return graph

    @property
    def ops(self) -> tuple[Op, ...]:
        return tuple(self._ops)

    @property
    def is_finalized(self) -> bool:
        return self._order is not None

    def add(
        self,
        kind: str,
        inputs: Sequence[LogicalTensor],
        outputs: Sequence[LogicalTensor] = (),
        /,
        **keywords: Any,
    ) -> Op:
        """Makes an `Op` and adds it."""
        return self.add_op(Op(kind, inputs, outputs, **keywords))

    def add_op(self, op: Op) -> Op:
        if not isinstance(op, Op):
            raise InvalidArguments(f"graph: expected an Op, got {op!r:.200}")
        if self.is_finalized:
            raise InvalidArguments(f"graph: {op} cannot be added: the graph is finalized")
        tensors: dict[Id, LogicalTensor] = {}
        for tensor in (*op.inputs, *op.outputs):
            earlier = tensors.get(tensor.id) or self._tensors.get(tensor.id)
            tensors[tensor.id] = earlier.merged(tensor) if earlier else tensor
        producers: dict[Id, Op] = {}
        for tensor in op.outputs:
            if other := producers.get(tensor.id) or self._producers.get(tensor.id):
                tensor.fail(f"both {other} and {op} write it")
            producers[tensor.id] = op
        self._ops.setdefault(op, len(self._ops))
        self._tensors |= tensors
        self._producers |= producers
        return op

    def _sources(self, op: Op) -> list[Op]:
        return [self._producers[tensor.id] for tensor in op.inputs if tensor.id in self._producers]

    def finalize(self) -> None:
        """Ends the adding of operations, and raises if they form a cycle. `get_partitions` does so too."""
        try:
            self._order = [
                *graphlib.TopologicalSorter({op: self._sources(op) for op in self._ops}).static_order()
            ]
        except graphlib.CycleError as error:
            raise InvalidArguments(
                f"graph: there is a cycle: {' -> '.join(map(str, error.args[1])):.500}"
            ) from None

    def get_partitions(self, policy: Literal["fusion", "debug"] = "fusion") -> list[Partition]:
        """In an order in which they can run.

        Each unsupported operation is alone. With "fusion" the others make as few partitions as there can be,
        and with "debug" one each.
        """
        if policy not in ("fusion", "debug"):
            raise InvalidArguments(f"graph: the policy must be 'fusion' or 'debug', got {policy!r}")
        self.finalize()
        ops = [op for op in self._order or () if op.kind != END]
        readers: dict[Id, list[Op]] = defaultdict(list)
        for op in self._ops:
            for tensor in op.inputs:
                readers[tensor.id].append(op)
        groups = [[op] for op in ops] if policy == "debug" else self._groups(ops, readers)
        return [self._partition(index, group, readers) for index, group in enumerate(groups)]

    def _groups(self, ops: Sequence[Op], readers: dict[Id, list[Op]]) -> list[list[Op]]:
        """By stage: the most breaks on a path to each operation. No path returns to a stage."""

        def is_break(source: Op, op: Op) -> bool:
            return bool(source.obstacle or (op.shaper and self._producers.get(op.shaper.id) is source))

        stages: dict[Op, int] = {}
        movable: dict[Op, None] = {}
        for op in ops:
            stages[op] = max(
                (stages[source] + is_break(source, op) for source in self._sources(op)), default=0
            )
            if op.kind in _PREPARATIONS and not op.obstacle and all(s in movable for s in self._sources(op)):
                movable[op] = None
        for op in reversed(movable):
            users = [user for tensor in op.outputs for user in readers[tensor.id] if user in stages]
            stages[op] = min((stages[user] - is_break(op, user) for user in users), default=0)

        def place(op: Op) -> tuple[int, bool]:
            return stages[op], bool(op.obstacle)

        groups: list[list[Op]] = []
        for (_, is_unsupported), run in itertools.groupby(sorted(ops, key=place), place):
            members = [*run]
            groups += [[op] for op in members] if is_unsupported else [members]
        return groups

    def _partition(self, index: int, ops: list[Op], readers: dict[Id, list[Op]]) -> Partition:
        members = set(ops)
        as_added = sorted(ops, key=self._ops.__getitem__)
        inputs = {
            t.id: None for op in as_added for t in op.inputs if self._producers.get(t.id) not in members
        }
        outputs = [
            t.id for op in as_added for t in op.outputs if not readers[t.id] or {*readers[t.id]} - members
        ]
        return Partition(index, ops, self._tensors, inputs, outputs)
