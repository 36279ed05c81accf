"""A checked call, written down as words for the gate's native side to follow."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from tilework.runtime import (
    calls,
    gate_records,
    steps,
)
from tilework.runtime.calls import Call

_BRIEF_CYCLES = 10_000  # 2-3 us, against 0.1 us to release the GIL and a time slice to win it back


class Recipe(np.ndarray[Any, Any]):
    """The words of a `gate_records.Recipe`, and the objects whose addresses are among them."""

    steps: Sequence[steps.Step]
    operation: str
    label: object
    referents: object

    def supply(self, status: int, step: int, request: int) -> None:
        steps.supply(self.steps[step], self.operation, status, request)


def write(
    call: Call, slots: Mapping[str, int], signature: Sequence[int], tensor_types: Container[type]
) -> Recipe:
    """A new output is a tensor if it is like an array of one of `tensor_types`."""
    is_brief = sum(step.cycles for step in call.steps) < _BRIEF_CYCLES
    fields = {
        "is_brief": int(is_brief),
        "holds_team": int(call.holds_team and not is_brief),
        "streams": int(call.streams),
        "arena_size": call.arena,
        "label": 0 if call.label is None else id(call.label),
    }
    hazards = [
        gate_records.Hazard.words(
            output=slots[output], other=slots[other], low=low, high=high, may_coincide=same
        )
        for output, other, low, high, same in calls.hazards(call)
    ]
    parts = {
        "signature": signature,
        "table": steps.encode(call.steps, {**slots, calls.ARENA: gate_records.ARENA_SLOT}),
        "hazards": [word for hazard in hazards for word in hazard],
        "written": [slots[name] for name in call.outputs if name in call.operands],
    }
    fields["written_count"] = len(parts["written"])
    if scratchpad := call.operands.get(calls.SCRATCHPAD):
        low, high = scratchpad.desc.span
        fields.update(
            scratchpad_slot=slots[calls.SCRATCHPAD], scratchpad_offset=low, scratchpad_size=high - low
        )
    if call.result is not None:
        fields.update(result=gate_records.ARGUMENT, result_slot=slots[call.result])
    tail: list[int] = []

    def place(words: Sequence[int]) -> int:
        tail.extend(words)
        return gate_records.Recipe.nbytes // 8 + len(tail) - len(words)

    outputs: list[int] = []
    for new in call.new_arrays.values():
        desc, as_tensor, (code, bits) = new.desc, type(new.like) in tensor_types, new.desc.dtype.dlpack
        outputs += gate_records.New.words(
            size=desc.nbytes,
            ndim=desc.ndim,
            shape=place(desc.shape),
            strides=place(desc.strides if as_tensor else desc.byte_strides),
            numpy_dtype=0 if as_tensor else id(desc.dtype.numpy),
            dlpack_dtype=code | bits << 8 | 1 << 16,
        )
    if call.new is not None or call.several is not None:
        kind = gate_records.NEW if call.several is None else gate_records.NEW_TUPLE
        fields.update(result=kind, new=place(outputs), new_count=len(call.new_arrays))
    fields |= {name: place(words) for name, words in parts.items()}
    head = gate_records.Recipe.words(**fields, signature_length=len(signature), hazard_count=len(hazards))
    recipe = np.array(head + tail, np.int64).view(Recipe)
    recipe.steps, recipe.operation, recipe.label = call.steps, call.operation, call.label
    return recipe
