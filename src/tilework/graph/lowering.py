"""From nodes to steps over buffers. Sizes stay symbolic, and the planners' choices become guards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilework import jit
from tilework.cpu.tensors import Tensor
from tilework.graph import placement
from tilework.graph.layouts import dense
from tilework.graph.nodes import Graph, Node, Order, Type, ancestry
from tilework.graph.ops.host import Function
from tilework.graph.ops.leaves import Pick
from tilework.layout import MemoryDesc, s64, sizes, u8
from tilework.primitives import dispatch
from tilework.primitives.dispatch import Plan
from tilework.runtime.calls import ARENA
from tilework.runtime.memory import Memory
from tilework.runtime.steps import Step
from tilework.specs.reorder import ReorderSpec
from tilework.specs.spec import Spec

# A constant's values: as a preparation (from src to dst) leaves them, or else in any plain layout.
Fold = Callable[[Node, Spec | None], Memory]

NUMBERS = "numbers"  # the buffer of the sizes that steps read as data


class Temporary:
    """A buffer in the arena."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes


class Native(NamedTuple):
    node: Node
    step: Step
    tensors: Mapping[str, Tensor]  # what the step's addresses refer to


class Callback(NamedTuple):
    node: Node
    function: Function
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


class Lowering:
    """A graph's work, in order.

    A buffer is an input's node, an output's index, a constant's `Memory`, a `Temporary`, or `NUMBERS`.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[MemoryDesc],
        outputs: Sequence[MemoryDesc],
        fold: Fold,
        is_folded: Callable[[Node], bool] = lambda node: node.is_constant,
    ) -> None:
        self.graph, self.target, self.is_folded, self._fold = graph, jit.current_target(), is_folded, fold
        self.work: list[Native | Callback] = []
        self.numbers: list[int] = []
        self._node: Node = None  # type: ignore[assignment]  # the one being lowered
        self._plans: dict[Spec, Plan] = {}
        self._reads_left = Counter[object]()  # of each buffer, by the nodes that are yet to be lowered
        given = {node: Tensor(node, desc) for node, desc in zip(graph.inputs, inputs, strict=True)}
        results = [Tensor(index, desc) for index, desc in enumerate(outputs)]
        self._tensors: dict[Node, Sequence[Tensor]] = {node: [tensor] for node, tensor in given.items()}

        nodes = ancestry(graph.results, stop=is_folded)
        self._orders = placement.orders(nodes, given, is_folded)
        computed = [node for node in nodes if node not in given and not is_folded(node)]
        self._homes = placement.homes(graph, computed, self._orders, given, results, self.temporary)
        for node in computed:
            self._node = node
            self._tensors[node] = node.op.lower(node, self)
            for tensor in self._tensors[node]:
                self._reads_left[tensor.buffer] += graph.uses[node]
            self._reads_left.subtract(t.buffer for x in node.inputs for t in self._tensors.get(x, ()))
        for node, result in zip(graph.outputs, results, strict=True):
            self._store(node, self.tensor(node), result)
        self._write_back(given)

    def _write_back(self, given: Mapping[Node, Tensor]) -> None:
        """Values that are views of inputs are copied aside first, as those inputs may be updated too."""
        values = [self.tensor(node) for _, node in self.graph.updates]
        for index, (target, node) in enumerate(self.graph.updates):
            if isinstance(values[index].buffer, Node) and values[index] != given[target]:
                values[index] = self._store(node, values[index], self.temporary(node.type))
        for (target, node), value in zip(self.graph.updates, values, strict=True):
            self._store(node, value, given[target])

    def _store(self, node: Node, source: Tensor, destination: Tensor) -> Tensor:
        self._node = node
        self.copy(source, destination)
        return destination

    # What operations use

    def tensor(self, node: Node, index: int = 0) -> Tensor:
        if node not in self._tensors:
            self._tensors[node] = [self.constant(node)]
        return self._tensors[node][index]

    def constant(self, node: Node, preparation: Spec | None = None) -> Tensor:
        memory = self._fold(node, preparation)
        return Tensor(memory, memory.desc)

    def number(self, size: int) -> Tensor:
        self.numbers.append(size)
        return Tensor(NUMBERS, MemoryDesc((), s64), (len(self.numbers) - 1) * s64.itemsize)

    def temporary(self, type: Type, order: Order = ()) -> Tensor:
        desc = dense(type, order)
        return Tensor(Temporary(desc.size * type.dtype.itemsize), desc)

    def result(self, node: Node, index: int = 0) -> Tensor:
        """Where to write a result: in the node's home, unless its vectors would be scattered there."""
        type = node.types[index]
        order = self._orders[node] if len(type.shape) == node.ndim else ()
        if index == 0 and (home := self._homes.get(node)) is not None:
            inner = [axis for axis in order if not sizes.same(node.shape[axis], 1)][-1:]
            if node.op.writes_any_layout or all(sizes.same(home.desc.strides[axis], 1) for axis in inner):
                return home
        home = self._homes.get(Pick(index)(node)) if index else self._spent_input(node)
        return (
            home
            if home and sizes.same(home.desc.strides, dense(type, order).strides)
            else self.temporary(type, order)
        )

    def _spent_input(self, node: Node) -> Tensor | None:
        """One that nothing else will read. Writing over it spares the cache a second tensor."""
        inputs = (self.tensor(x) for x in placement.replaceable(node) if not self.is_folded(x))
        spent = (x for x in inputs if isinstance(x.buffer, Temporary) and self._reads_left[x.buffer] == 1)
        return next(spent, None)

    def plan(self, spec: Spec) -> Plan:
        """Plans with symbolic sizes hold under this lowering's guards only, so they are cached only here."""
        if spec not in self._plans:
            self._plans[spec] = dispatch.walk(spec, self.target)
        return self._plans[spec]

    def run(self, plan: Plan, tensors: Mapping[str, Tensor]) -> None:
        steps, arena = plan.schedule
        tensors = {**tensors, ARENA: Tensor(Temporary(arena), MemoryDesc((), u8))}
        for step in steps:
            self.add(step, tensors)

    def add(self, step: Step, tensors: Mapping[str, Tensor]) -> None:
        self.work.append(Native(self._node, step, tensors))

    def copy(self, source: Tensor, destination: Tensor) -> None:
        if source.buffer == destination.buffer:
            if source == destination:
                return
            source = self._store(
                self._node, source, self.temporary(Type(source.desc.shape, source.desc.dtype))
            )
        spec = ReorderSpec(src=source.desc, dst=destination.desc)
        self.run(self.plan(spec), {"src": source, "dst": destination})

    def call(self, function: Function, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.work.append(Callback(self._node, function, inputs, outputs))
