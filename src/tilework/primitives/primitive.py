"""The primitive: a plan that can be executed on memory objects or arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NoReturn

from tilework.errors import Unimplemented
from tilework.layout import MemoryDesc
from tilework.primitives import dispatch
from tilework.primitives.dispatch import Plan
from tilework.runtime.calls import SCRATCHPAD, Call, Operand, reorder_engine
from tilework.runtime.engine import Engine, Event, Stream, events
from tilework.runtime.gate import gated
from tilework.runtime.interop import Array
from tilework.runtime.memory import Memory
from tilework.specs.convolution import ConvolutionSpec
from tilework.specs.convolution_backward import BackwardDataSpec
from tilework.specs.reorder import ReorderSpec
from tilework.specs.separable import SeparableSpec


def _with_unit_axes(values: Operand, spans: Sequence[int | None]) -> Operand:
    """Scales and zero points may come without the axes that they do not vary along."""
    desc, sizes = values.desc, iter(values.desc.shape)
    fits = desc.ndim == sum(map(bool, spans)) or (desc.size == 1 and not any(spans))
    if not (fits and desc.is_plain) or desc.ndim == len(spans):
        return values
    shape = [next(sizes) if span else 1 for span in spans]
    return values._replace(memory=Memory(desc.reshape(shape), values.memory.data))


class _Arguments:
    """Checks a call's arguments against a plan. Gates hold this, so it must not hold them in turn."""

    def __init__(self, plan: Plan, descs: Mapping[str, MemoryDesc], homes: Mapping[str, Engine]) -> None:
        self.plan, self.descs = plan, descs
        self.homes = dict.fromkeys(descs, plan.engine) | dict(homes)

    def refuse(self, name: str) -> NoReturn:
        self.plan.spec.fail(f"there is no argument {name!r}, only {', '.join(self.descs)}")

    def operands(self, arrays: Mapping[str, Array]) -> dict[str, Operand]:
        spec = self.plan.spec
        operands = {
            name: Operand.on_any_engine(spec.kind, name, array)
            for name, array in arrays.items()
            if array is not None
        }
        for name, how in spec.attr.quantization:
            if (values := f"{name}_{how.field}") in operands:
                operands[values] = _with_unit_axes(operands[values], how.spans(spec[values].ndim))
        for name, operand in operands.items():
            given, wanted = operand.desc, self.descs.get(name)
            if (home := self.homes.get(name, self.plan.engine)) != operand.memory.engine:
                spec.fail(f"{name} must be on {home}, but is on {operand.memory.engine}")
            if name == SCRATCHPAD and spec.attr.scratchpad == "user":
                if given.size and (given.tag is None or given.nbytes != given.size * given.dtype.itemsize):
                    spec.fail(f"the scratchpad must be dense, got {given}")
                if wanted and given.nbytes < wanted.nbytes:
                    spec.fail(f"the scratchpad needs {wanted.nbytes} bytes, got {given.nbytes}")
            elif wanted is None:
                self.refuse(name)
            elif not wanted.accepts(given):
                spec.fail(f"{name} must be {wanted}, got {given}")
        return operands

    def run(self, **arrays: Array) -> Call:
        """Executes the primitive on these arguments and the bound ones, and returns dst."""
        plan, operands = self.plan, self.operands(arrays)
        if missing := [name for name in self.descs if name not in operands]:
            plan.spec.fail(f"the argument {missing[0]} is missing")
        if plan.spec.is_runtime:
            spec = plan.spec.replace(**{name: operands[name].desc for name in plan.spec.descs})
            try:
                plan = dispatch.plan(spec, plan.target, plan.position, plan.engine)
            except Unimplemented:  # these sizes and strides suit one that had to refuse open ones
                plan = dispatch.plan(spec, plan.target, 0, plan.engine)
        call = plan.call(plan.spec.kind, operands)
        return call._replace(outputs=[*call.outputs, SCRATCHPAD])


@gated
def _copy(src: Array, dst: Memory) -> Call:
    operands = {
        "src": Operand.on_any_engine("make_memory", "values", src),
        "dst": Operand.on_any_engine("make_memory", "memory", dst),
    }
    spec = ReorderSpec(src=operands["src"].desc, dst=dst.desc)
    engine = reorder_engine(operands["src"].memory.engine, dst.engine)
    return dispatch.plan(spec, engine=engine).call("make_memory", operands)


def prepare_weights(spec: ConvolutionSpec, values: Array, memory: Memory) -> None:
    """Fills `memory` with the weights as an accepted convolution takes them."""

    def prepare(src: Array, dst: Memory) -> Call:
        operands = {"src": Operand.of(spec.kind, "weights", src), "dst": Operand.of(spec.kind, "memory", dst)}
        return dispatch.plan(spec.preparation(operands["src"].desc)).call(spec.kind, operands)

    gated(prepare)(values, memory)


class Primitive:
    """Made by `PrimitiveDesc.create`. It holds no state of any execution, so threads may share it.

    Arguments go by name. Each is a `Memory` of the descriptor's layout, or an array with those strides.
    """

    def __init__(self, plan: Plan, descs: Mapping[str, MemoryDesc], homes: Mapping[str, Engine]) -> None:
        for step in plan.schedule.steps:
            step.program.load()
        self.engine = plan.engine
        self._arguments = _Arguments(plan, descs, homes)
        self._run = self.bind()

    def __deepcopy__(self, memo: object) -> Primitive:
        return self  # nothing in it changes, and loaded code cannot be duplicated

    def __repr__(self) -> str:
        return f"<Primitive {self._arguments.plan}>"

    def execute(
        self, stream: Stream | None = None, *, after: Iterable[Event] = (), **arguments: Array
    ) -> Event:
        """Runs on `stream` once the events in `after` are complete, and returns this execution's event."""
        if stream is not None and not (isinstance(stream, Stream) and stream.engine == self.engine):
            self._arguments.plan.spec.fail(f"expected a stream of {self.engine!r}, got {stream!r}")
        after = events(self._arguments.plan.spec.kind, after)
        if device := self.engine.device:
            return Event(device.submit(partial(self._run, **arguments), stream, after))
        for event in after:
            event.wait()
        self._run(**arguments)
        return Event()

    def bind(self, **arguments: Array) -> Callable[..., Array]:
        """A function that takes the other arguments by name, or overrides these, and returns dst.

        It keeps references, not copies, and reads their current contents and data handles on each call.
        """
        self._arguments.operands(arguments)
        return gated(self._arguments.run, arguments)

    def make_memory(self, name: str, values: Array | None = None) -> Memory:
        """New memory in an argument's layout and type, holding `values` if they are given."""
        if name not in self._arguments.descs:
            self._arguments.refuse(name)
        memory = Memory(self._arguments.descs[name], engine=self._arguments.homes[name])
        spec = self._arguments.plan.spec
        spec = spec.stages[0] if isinstance(spec, SeparableSpec) else spec
        spec = spec.twin if isinstance(spec, BackwardDataSpec) else spec
        if values is not None and name == "weights" and isinstance(spec, ConvolutionSpec):
            prepare_weights(spec, values, memory)
        elif values is not None:
            _copy(values, memory)
        return memory

    def make_arguments(self, **values: Array) -> dict[str, Memory]:
        """New memory for every argument, holding those `values` that are given."""
        return {
            name: self.make_memory(name, values.get(name)) for name in {**self._arguments.descs, **values}
        }
