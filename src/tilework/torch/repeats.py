"""Calls of an optimised module that come often, as calls of the gate, which leave Python almost nothing."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilework.graph.calling import Binding, fits_gate
from tilework.layout import MemoryDesc, data_type
from tilework.runtime import calls, gate
from tilework.runtime.calls import NewArray, Operand
from tilework.torch.calls import Call
from tilework.torch.capture import Capture
from tilework.torch.program import Prepared
from tilework.torch.structure import LEAF, Filling
from tilework.torch.tensors import Tensor

_LIKE = torch.empty(0, device="cpu")


class Repeats:
    """`made(*modes, *args, **keywords)` gives None, or new tensors and last a function of that very tuple."""

    def __init__(self) -> None:
        self._shortcut = gate.Shortcut()
        self.made = self._shortcut.builtin()

    def learn(self, modes: Sequence[Any], capture: Capture, prepared: Prepared, call: Call) -> Any:
        """Makes a call that `can_repeat`."""
        operation = prepared.plan.run.executable.operation
        outputs, result = _outputs(capture, prepared)

        def plan(*args: Any, **keywords: Any) -> calls.Call:
            named = [keywords[name] for name in call.keywords]
            tensors = filter(torch.is_tensor, (*args, *named))
            inputs = [Operand.of(operation, "an argument", tensor) for tensor in tensors]
            whole: calls.Call = Binding(prepared.plan, [*inputs, *outputs]).for_gate()
            return whole._replace(label=result)

        return result(self._shortcut.learn(plan, (*modes, *call.args), call.keywords))


def can_repeat(capture: Capture, prepared: Prepared, call: Call) -> bool:
    """Whether it is one native call from tensors that are arguments themselves to new ones."""
    program, plan = capture.program, prepared.plan
    return (
        sum(map(torch.is_tensor, (*call.args, *call.keywords.values()))) == len(call.tensors)
        and not (program.caches or program.results.viewed or call.parts.holders or call.parts.pairs)
        and program.mask is None
        and capture.returned is None
        and not any(tensor.requires_grad for tensor in call.tensors)
        and len(plan.outputs) == len(prepared.allocations)
        and fits_gate(plan, len(call.tensors), len(plan.outputs))
    )


def _outputs(capture: Capture, prepared: Prepared) -> tuple[list[NewArray], Callable[[Sequence[Any]], Any]]:
    """What to allocate, and how the result follows. A view of a whole tensor is allocated in its place."""
    template, numbers, assemble = capture.templates[0], prepared.numbers, capture.program.results.assemble
    computed = [allocate() for allocate in prepared.allocations]
    leaves = assemble((), computed, numbers)
    are_whole = len(leaves) == len(computed) and all(map(_is_whole, leaves, computed))

    def result(made: Sequence[Any]) -> Any:
        return Filling(made if are_whole else assemble((), made, numbers), ())(template)

    descs = [MemoryDesc(x.shape, data_type(x.dtype), x.stride()) for x in (leaves if are_whole else computed)]
    is_first = are_whole and template == LEAF
    return [NewArray(desc, _LIKE) for desc in descs], operator.itemgetter(0) if is_first else result


def _is_whole(view: Any, base: Tensor) -> bool:
    return bool(
        torch.is_tensor(view)
        and (view.data_ptr(), view.dtype, view.numel()) == (base.data_ptr(), base.dtype, base.numel())
        and view.permute(sorted(range(view.ndim), key=view.stride, reverse=True)).is_contiguous()
    )
