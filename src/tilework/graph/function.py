"""A compiled graph called on arrays, which are checked against it before anything runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from tilework import jit
from tilework.errors import InvalidArguments
from tilework.graph.calling import Binding
from tilework.graph.compiled import Build, Compiled, Plan
from tilework.graph.executable import Timing
from tilework.graph.layouts import dense
from tilework.graph.nodes import Type, Values
from tilework.runtime.calls import Call, NewArray, Operand
from tilework.runtime.interop import Array
from tilework.runtime.lru import LruCache

_MAX_PLANS = 512


class _Known(NamedTuple):
    plan: Plan
    uses: Iterator[int]


class Function(Compiled):
    """`shapes` has, for the leading inputs, a number or a size's name for each axis: names are read there."""

    def __init__(self, operation: str, build: Build, shapes: Sequence[Sequence[int | str]] = ()) -> None:
        super().__init__(operation, build)
        self._shapes = shapes
        self._plans: LruCache[_Known] = LruCache(_MAX_PLANS)

    def __call__(
        self, arrays: Sequence[Array], values: Mapping[str, int] = {}, timings: list[Timing] | None = None
    ) -> list[Values]:
        """The outputs, as NumPy arrays. `values` has the sizes that the inputs' shapes do not show."""
        (plan, _), views = self._known(arrays, values)
        return self._run(plan, views, timings)

    def for_gate(self, arrays: Sequence[Array], values: Mapping[str, int]) -> Call | Sequence[Values]:
        """The outputs, or once these sizes have come often, a call for the gate to remember.

        A recipe costs about as much for each step as it saves in each call.
        """
        (plan, uses), views = self._known(arrays, values)
        if next(uses) % (len(plan.run.executable.work) + 2):
            return self._run(plan, views)
        outputs = [NewArray(dense(type), None) for type in plan.outputs]
        return Binding(plan, [*map(self._operand, itertools.count(), views), *outputs]).for_gate()

    def _known(self, arrays: Sequence[Array], values: Mapping[str, int]) -> tuple[_Known, list[Values]]:
        views = [a if type(a) is np.ndarray else self._view(index, a) for index, a in enumerate(arrays)]
        key = jit.current_target(), *values.items(), *[(a.shape, a.strides, a.dtype) for a in views]
        if (known := self._plans.get(key)) is None:
            operands = [self._operand(index, view) for index, view in enumerate(views)]
            known = _Known(self._checked_plan(operands, values), itertools.count(1))
            if any(operand.original is not None for operand in operands):
                return known, [operand.memory.numpy() for operand in operands]
            self._plans.put(key, known)
        return known, views

    def _run(self, plan: Plan, views: Sequence[Values], timings: list[Timing] | None = None) -> list[Values]:
        if plan.graph.updates:
            self._check_updates(plan, views)
        outputs, addresses = plan.new_outputs()
        plan.run([*[a.ctypes.data for a in views], *addresses], timings=timings)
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
