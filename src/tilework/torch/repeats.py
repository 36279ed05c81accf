"""Calls of a program that come often, as calls of the gate, which leave Python almost nothing to do."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilework.graph.calling import Binding, fits_gate, is_worth_a_recipe
from tilework.layout import MemoryDesc, data_type
from tilework.runtime import gate
from tilework.runtime.calls import Call, NewArray, Operand
from tilework.torch.program import Prepared, Results
from tilework.torch.tensors import Tensor

_LIKE = torch.empty(0, device="cpu")


class Repeats:
    """`made(*args, **keywords)` gives None for a call that it has not learnt.

    Otherwise `made[-1](made, args)` is the result: `made` has the new tensors, and then that function.
    """

    def __init__(self) -> None:
        self._shortcut = gate.Shortcut()
        self.made = self._shortcut.builtin()

    def learn(
        self,
        results: Results,
        prepared: Prepared,
        args: Sequence[Any],
        keywords: Mapping[str, Any] = {},
        structured: Callable[[Sequence[Any]], Any] = list,
    ) -> None:
        """Remembers a call that `is_due`, whose tensors are the program's inputs, without making it."""
        computed = [allocate() for allocate in prepared.allocations]
        numbers, assemble = prepared.numbers, results.assemble
        leaves = assemble(args, computed, numbers)
        # A view of a whole tensor is allocated in its place, since taking one costs more than the call.
        are_whole = len(leaves) == len(computed) and all(map(_is_whole, leaves, computed))
        descs = (
            MemoryDesc(x.shape, data_type(x.dtype), x.stride()) for x in (leaves if are_whole else computed)
        )
        outputs = [NewArray(desc, _LIKE) for desc in descs]

        def result(made: Sequence[Any], args: Sequence[Any]) -> Any:
            return structured(made[:-1] if are_whole else assemble(args, made, numbers))

        def plan(*args: Any, **named: Any) -> Call:
            tensors = filter(torch.is_tensor, (*args, *map(named.get, keywords)))
            inputs = [Operand.of(prepared.plan.run.executable.operation, "an argument", x) for x in tensors]
            call: Call = Binding(prepared.plan, [*inputs, *outputs]).for_gate()
            return call._replace(label=result)

        self._shortcut.learn(plan, args, keywords)


def is_due(prepared: Prepared, tensors: Sequence[Tensor]) -> bool:
    """Counts a use. Only one native call that writes nothing but new tensors is ever repeated."""
    plan = prepared.plan
    return (
        is_worth_a_recipe(plan, next(prepared.uses))
        and fits_gate(plan, len(tensors), len(plan.outputs))
        and len(plan.outputs) == len(prepared.allocations)
        and not plan.graph.updates
        and not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
    )


def _is_whole(view: Any, base: Tensor) -> bool:
    """Whether it shows each element of `base` once, and its shape and strides say all about it."""
    return bool(
        torch.is_tensor(view)
        and not view.is_neg()
        and (view.data_ptr(), view.dtype, view.numel()) == (base.data_ptr(), base.dtype, base.numel())
        and view.permute(sorted(range(view.ndim), key=view.stride, reverse=True)).is_contiguous()
    )
