"""A compiled graph called on NumPy arrays, which are checked against it before anything runs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tilework import jit
from tilework.errors import InvalidArguments
from tilework.graph.calling import Binding, is_worth_a_recipe, layout
from tilework.graph.compiled import Build, Compiled, Plan
from tilework.graph.executable import Timing
from tilework.graph.layouts import dense
from tilework.graph.nodes import Type, Values
from tilework.runtime.calls import Call, NewArray, Operand
from tilework.runtime.lru import LruCache

_MAX_PLANS = 512


class _Known(NamedTuple):
    plan: Plan
    uses: Iterator[int]


class Function(Compiled):
    """A graph that updates its inputs needs a `Binding` instead, which checks that they can be written."""

    def __init__(self, operation: str, build: Build) -> None:
        super().__init__(operation, build)
        self._plans: LruCache[_Known] = LruCache(_MAX_PLANS)

    def __call__(
        self, arrays: Sequence[Values], values: Mapping[str, int] = {}, timings: list[Timing] | None = None
    ) -> list[Values]:
        """The outputs, given the `values` of the named sizes."""
        (plan, _), arrays = self._known(arrays, values)
        return self._run(plan, arrays, timings)

    def for_gate(self, arrays: Sequence[Values], values: Mapping[str, int]) -> Call | Sequence[Values]:
        """The outputs, or once these sizes have come often, a call for the gate to remember."""
        (plan, uses), arrays = self._known(arrays, values)
        if not is_worth_a_recipe(plan, next(uses)):
            return self._run(plan, arrays)
        outputs = [NewArray(dense(type), None) for type in plan.outputs]
        return Binding(plan, [*map(self._operand, itertools.count(), arrays), *outputs]).for_gate()

    def _known(self, arrays: Sequence[Values], values: Mapping[str, int]) -> tuple[_Known, Sequence[Values]]:
        """Also the arrays, of which any whose strides are not whole elements are copied."""
        key = jit.current_target(), *values.items(), *[(a.shape, a.strides, a.dtype) for a in arrays]
        if (known := self._plans.get(key)) is None:
            operands = [self._operand(index, array) for index, array in enumerate(arrays)]
            known = _Known(self._checked_plan(operands, values), itertools.count(1))
            if any(operand.original is not None for operand in operands):
                return known, [operand.memory.numpy() for operand in operands]
            self._plans.put(key, known)
        return known, arrays

    def _run(self, plan: Plan, arrays: Sequence[Values], timings: list[Timing] | None = None) -> list[Values]:
        outputs, addresses = plan.new_outputs()
        plan.run([*[a.ctypes.data for a in arrays], *addresses], timings=timings)
        return outputs

    def _operand(self, index: int, array: Values) -> Operand:
        return Operand.of(self.operation, f"input {index}", array)

    def _checked_plan(self, operands: Sequence[Operand], values: Mapping[str, int]) -> Plan:
        translation = self.translation(values)
        inputs = translation.graph.inputs
        for node, type, operand in zip(inputs, translation.types(values, inputs), operands, strict=True):
            if (found := Type(operand.desc.shape, operand.desc.dtype)) != type:
                raise InvalidArguments(f"{self.operation}: {node.op.name} must be {type}, got {found}")
        return self.plan(values, [layout(operand.desc) for operand in operands])
