"""A compiled graph called on arrays, which are checked against it before anything runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np

from tilework import jit
from tilework.errors import InvalidArguments
from tilework.graph.compiled import Build, Compiled, Plan
from tilework.graph.executable import Allocate, Timing
from tilework.graph.nodes import Type, Values
from tilework.runtime import allocator
from tilework.runtime.calls import Operand
from tilework.runtime.interop import Array
from tilework.runtime.lru import LruCache

_MAX_PLANS = 512


class Function(Compiled):
    """`shapes` has, for the leading inputs, a number or a size's name for each axis: names are read there."""

    def __init__(self, operation: str, build: Build, shapes: Sequence[Sequence[int | str]] = ()) -> None:
        super().__init__(operation, build)
        self._shapes = shapes
        self._plans: LruCache[Plan] = LruCache(_MAX_PLANS)

    def __call__(
        self,
        arrays: Sequence[Array],
        values: Mapping[str, int] = {},
        allocate: Allocate = allocator.Block,
        timings: list[Timing] | None = None,
    ) -> list[Values]:
        """The outputs, as NumPy arrays. `values` has the sizes that the inputs' shapes do not show."""
        views = [a if type(a) is np.ndarray else self._view(index, a) for index, a in enumerate(arrays)]
        key = jit.current_target(), *values.items(), *[(a.shape, a.strides, a.dtype) for a in views]
        if (plan := self._plans.get(key)) is None:
            operands = [self._operand(index, view) for index, view in enumerate(views)]
            plan = self._checked_plan(operands, values)
            if any(operand.original is not None for operand in operands):
                views = [operand.memory.numpy() for operand in operands]
            else:
                self._plans.put(key, plan)
        if plan.graph.updates:
            self._check_updates(plan, views)
        outputs, addresses = plan.new_outputs()
        plan.run([*[a.ctypes.data for a in views], *addresses], allocate, timings)
        return outputs

    def _operand(self, index: int, array: Array) -> Operand:
        return Operand.of(self.operation, f"input {index}", array)

    def _view(self, index: int, array: Array) -> Values:
        operand = self._operand(index, array)
        return operand.memory.numpy() if operand.original is None else operand.original

    def _fail(self, reason: str) -> NoReturn:
        raise InvalidArguments(f"{self.operation}: {reason}")

    def _checked_plan(self, operands: Sequence[Operand], given: Mapping[str, int]) -> Plan:
        descs, values = [operand.desc for operand in operands], dict(given)
        if len(descs) < len(self._shapes):
            self._fail(f"expected {len(self._shapes)} inputs, got {len(descs)}")
        for index, (shape, desc) in enumerate(zip(self._shapes, descs, strict=False)):
            if len(shape) != desc.ndim:
                self._fail(f"input {index} must have {len(shape)} axes, got the shape {desc.shape}")
            for name, size in zip(shape, desc.shape, strict=True):
                if isinstance(name, str):
                    values.setdefault(name, size)
        translation = self.translation(values)
        graph = translation.graph
        if len(descs) != len(graph.inputs):
            self._fail(f"expected {len(graph.inputs)} inputs, got {len(descs)}")
        updated = {target for target, _ in graph.updates}
        for node, type, operand in zip(
            graph.inputs, translation.types(values, graph.inputs), operands, strict=False
        ):
            if (found := Type(operand.desc.shape, operand.desc.dtype)) != type:
                self._fail(f"{node.op.name} must be {type}, got {found}")
            if node in updated and (operand.desc.may_overlap_itself or operand.original is not None):
                self._fail(f"{node.op.name} cannot be written with the strides {operand.source.strides}")
        return self.plan(values, [None if desc == desc.with_layout(None) else desc.strides for desc in descs])

    def _check_updates(self, plan: Plan, views: Sequence[Values]) -> None:
        arrays = dict(zip(plan.graph.inputs, views, strict=True))
        for target, _ in plan.graph.updates:
            if not arrays[target].flags.writeable:
                self._fail(f"{target.op.name} is read-only")
            for other, view in arrays.items():
                if other is not target and np.may_share_memory(view, arrays[target]):
                    self._fail(f"{target.op.name} overlaps {other.op.name} in memory")
