"""A plan as a call of the gate, which then checks, allocates and runs with no Python at all."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tilework.cpu.tensors import Tensor
from tilework.graph import placement
from tilework.graph.compiled import Plan, Strides, Translation
from tilework.graph.executable import Allocate, Segment, Timing
from tilework.graph.lowering import Native
from tilework.graph.nodes import Order, Values
from tilework.layout import MemoryDesc, sizes
from tilework.runtime import allocator, calls
from tilework.runtime.calls import Call, NewArray, Operand
from tilework.runtime.gate_records import MAX_ARGUMENTS, MAX_RESULTS
from tilework.runtime.interop import Array
from tilework.runtime.memory import Memory
from tilework.runtime.steps import Address, Leaves

# Where an input or an output lies. A `Memory` belongs to the call, and serves each time that it is repeated.
Place = Operand | NewArray | Memory


def layout(desc: MemoryDesc) -> Strides:
    """As `Compiled.plan` takes it. The offset is part of the address."""
    desc = desc.with_offset(0)
    return desc if not desc.is_plain else None if desc == desc.with_layout(None) else desc.strides


def natural_orders(translation: Translation, inputs: Sequence[MemoryDesc]) -> list[Order]:
    """The layout that each update is computed in, if the inputs lie like that."""
    graph = translation.graph
    given = {node: Tensor(node, desc) for node, desc in zip(graph.inputs, inputs, strict=True)}
    with sizes.assuming(translation.examples):
        orders = placement.orders(graph.nodes, given, lambda node: node.is_constant)
    return [orders[value] for _, value in graph.updates]


def fits_gate(plan: Plan, operands: int, results: int) -> bool:
    is_native = all(isinstance(item, Native) for item in plan.run.executable.work)
    return is_native and operands < MAX_ARGUMENTS and results <= MAX_RESULTS


def is_worth_a_recipe(plan: Plan, uses: int) -> bool:
    """One costs about as much for each step as it saves in each call.

    Uses that go on afterwards may have arguments that the gate cannot recognise, so each wait is doubled.
    """
    waits, rest = divmod(uses, len(plan.run.executable.work) + 2)
    return not rest and waits.bit_count() == 1


def _offset(place: Place) -> int:
    return place.desc.offset * place.desc.dtype.bits // 8


class Binding:
    """A plan, with a place for each input and then for each output.

    Its result is its new arrays: as a tuple, or if `is_single` the only one. In each pair of `in_place` the
    first, which is written, may be the very elements of the second.
    """

    def __init__(
        self,
        plan: Plan,
        places: Sequence[Place],
        is_single: bool = False,
        in_place: Collection[tuple[int, int]] = (),
    ) -> None:
        self._plan, self._is_single = plan, is_single
        self._places = {str(index): place for index, place in enumerate(places)}
        self._new: Mapping[str, NewArray] = {n: p for n, p in self._places.items() if isinstance(p, NewArray)}
        targets = {target for target, _ in plan.graph.updates}
        self._call = Call(
            plan.run.executable.operation,
            steps=(),
            operands={name: place for name, place in self._places.items() if isinstance(place, Operand)},
            outputs={str(i) for i, x in enumerate(plan.graph.inputs) if x in targets} - self._new.keys(),
            in_place=[(str(output), str(other)) for output, other in in_place],
            arena=plan.run.tail[0],
            info=f"cpu,graph,{plan.run.executable.operation},{len(plan.run.executable.work)} steps",
        )

    def for_gate(self) -> Call | Array:
        """What a gated function returns: the call, or the result of one that the gate cannot make."""
        call, run = self._call, self._plan.run
        if not fits_gate(self._plan, len(call.operands), len(self._new)):
            return self.run()
        steps = run.as_steps(
            [p.address if isinstance(p, Memory) else Address(n, _offset(p)) for n, p in self._places.items()]
        )
        for step in steps[:1]:
            assert isinstance(step.parameters, Leaves)
            step.parameters.owner = run, [p for p in self._places.values() if isinstance(p, Memory)]
        for segment in run.executable.segments:  # one at most
            assert isinstance(segment, Segment)
            call = call._replace(holds_team=segment.holds_team, streams=segment.streams)
        if not self._is_single:
            return call._replace(steps=steps, several=self._new)
        ((name, new),) = self._new.items()
        return call._replace(steps=steps, result=name, new=new)

    def run(self, allocate: Allocate = allocator.Block, timings: list[Timing] | None = None) -> Array:
        """From Python, with all temporary memory from `allocate`."""
        calls.check(self._call)
        made = {name: Memory(new.desc) for name, new in self._new.items()}
        addresses = [
            (p.memory if isinstance(p, Operand) else p if isinstance(p, Memory) else made[name]).address
            + _offset(p)
            for name, p in self._places.items()
        ]
        self._plan.run(addresses, allocate, timings)
        calls.finish(self._call)
        arrays: list[Values] = [np.asarray(memory) for memory in made.values()]
        results = tuple(map(NewArray.convert, self._new.values(), arrays))
        return results[0] if self._is_single else results
