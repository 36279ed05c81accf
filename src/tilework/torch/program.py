"""An ATen graph as a function of tensors, which makes one native call."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph as FxGraph
from torch.fx import GraphModule

from tilework import jit
from tilework.errors import Unimplemented
from tilework.graph import build, placement
from tilework.graph.compiled import Compiled, Plan, Strides
from tilework.graph.nodes import Graph, Node, Type, ancestry
from tilework.layout import data_type
from tilework.runtime.lru import LruCache
from tilework.torch import clock, symbols
from tilework.torch.saving import ANY_LAYOUT, is_view, traced_order
from tilework.torch.symbols import Symbols
from tilework.torch.tensors import Allocation, Tensor, allocation
from tilework.torch.translation import FxNode, Translation, type_of

MAX_PLANS = 512


class Results:
    """The results of a graph: new tensors that it computes, and views of those and of its inputs.

    PyTorch takes the views itself, so that results alias each other and have the strides that it expects.
    """

    def __init__(self, results: Sequence[Any], arguments: Sequence[FxNode]) -> None:
        self.computed: list[FxNode] = []
        self.viewed: set[int] = set()  # the numbers of the arguments that results are views of
        self._sizes: list[Any] = []
        views = FxGraph()
        given, computed, numbers = map(views.placeholder, ("given", "computed", "numbers"))
        copies: dict[FxNode, FxNode] = {}

        def item(source: FxNode, items: list[Any], new: Any) -> FxNode:
            items.append(new)
            return views.call_function(operator.getitem, (source, len(items) - 1))

        def copy(node: FxNode) -> FxNode:
            if node not in copies:
                if node in arguments:
                    self.viewed.add(arguments.index(node))
                    copies[node] = views.call_function(operator.getitem, (given, arguments.index(node)))
                elif not isinstance(example := node.meta["val"], torch.Tensor | list | tuple):
                    copies[node] = item(numbers, self._sizes, example)
                elif is_view(node):
                    copies[node] = views.node_copy(node, copy)
                else:
                    copies[node] = item(computed, self.computed, node)
            return copies[node]

        views.output([torch.fx.node.map_arg(result, copy) for result in results])
        self.assemble: Callable[..., list[Any]] = GraphModule({}, views).forward
        self.orders = [traced_order(node.meta["val"]) for node in self.computed]
        self._free = {index: node for index, node in enumerate(self.computed) if node.meta.get(ANY_LAYOUT)}

    def nodes(self, values: Mapping[FxNode, Node]) -> list[Node]:
        """Permuted so that row-major is the layout that PyTorch has traced, or else the one that suits."""
        if free := self._free:  # the first translation decides for all
            suited = placement.orders(
                ancestry(values[node] for node in free.values()), {}, lambda x: x.is_constant
            )
            self.orders = [
                suited[values[free[i]]] if i in free else order for i, order in enumerate(self.orders)
            ]
            self._free = {}
        return [
            build.permute(values[node], order) for node, order in zip(self.computed, self.orders, strict=True)
        ]

    def allocations(self, types: Sequence[Type]) -> list[Allocation]:
        return [*map(allocation, types, self.orders)]

    def numbers(self, sizes: Symbols) -> list[Any]:
        return [*map(sizes, self._sizes)]


class Prepared(NamedTuple):
    """All that a call with these sizes and strides needs."""

    plan: Plan
    allocations: Sequence[Allocation]
    numbers: Sequence[Any]
    uses: Iterator[int]


class Program:
    """The graph's placeholders are `fixed` nodes, and otherwise the arguments: tensors and sizes."""

    def __init__(
        self, module: Any, fixed: Mapping[FxNode, Node] = {}, results: Sequence[Any] | None = None
    ) -> None:
        self.module, self._fixed = module, fixed
        self.placeholders = [node for node in module.graph.find_nodes(op="placeholder") if node not in fixed]
        self.examples = [node.meta.get("val") for node in self.placeholders]
        self.sources = symbols.sources(self.examples)
        self.names = {str(size): size for size in self.sources}
        self._is_tensor = [isinstance(example, torch.Tensor) for example in self.examples]
        self.results = Results(
            module.graph.output_node().args[0] if results is None else results, self.placeholders
        )
        self.compiled = Compiled("tilework.torch", self.build)
        self.last: Prepared | None = None
        self._prepared: LruCache[Prepared] = LruCache(MAX_PLANS)

    def symbols(self, values: Mapping[str, int]) -> Symbols:
        return Symbols({size: values[name] for name, size in self.names.items()})

    def translate(self, values: Mapping[str, int]) -> tuple[list[Node], Translation]:
        sizes = self.symbols(values)
        given = {
            node: build.input(node.name, *type_of(example, sizes)) if is_tensor else sizes(example)
            for node, example, is_tensor in zip(
                self.placeholders, self.examples, self._is_tensor, strict=True
            )
        }
        inputs = [value for value in given.values() if isinstance(value, Node)]
        return inputs, Translation(self.module, {**self._fixed, **given}, sizes)

    def build(self, values: Mapping[str, int]) -> Graph:
        return self.graph(values, *self.translate(values))

    def graph(self, values: Mapping[str, int], inputs: list[Node], translation: Translation) -> Graph:
        return Graph(
            inputs, [*self.results.nodes(translation.values), *translation.effects], translation.updates
        )

    def prepare(self, values: Mapping[str, int], strides: Sequence[Strides]) -> Prepared:
        plan = self.compiled.plan(values, strides)
        numbers = self.results.numbers(self.symbols(values))
        return Prepared(plan, self.results.allocations(plan.outputs), numbers, itertools.count(1))

    def run(self, prepared: Prepared, arguments: Sequence[Any], addresses: list[int]) -> list[Any]:
        self.last = prepared
        outputs = [allocate() for allocate in prepared.allocations]
        addresses += [output.data_ptr() for output in outputs]
        addresses += [0] * (len(prepared.plan.outputs) - len(outputs))  # effects are empty
        clock.thread.clock.native += prepared.plan.run(addresses)
        return self.results.assemble(arguments, outputs, prepared.numbers)

    def tensors(self, arguments: Sequence[Any]) -> list[Tensor]:
        return [*itertools.compress(arguments, self._is_tensor)]

    def prepared_for(self, arguments: Sequence[Any]) -> Prepared:
        pairs = zip(arguments, self._is_tensor, strict=True)
        key = (
            jit.current_target(),
            *[(x.shape, x.stride(), x.dtype) if is_tensor else x for x, is_tensor in pairs],
        )
        if (prepared := self._prepared.get(key)) is None:
            values = {
                str(size): arguments[index] if axis is None else arguments[index].shape[axis]
                for size, (index, axis) in self.sources.items()
            }
            tensors = self.tensors(arguments)
            prepared = self.prepare(values, [strides_of(tensor) for tensor in tensors])
            self._check_types(tensors, values)
            self._prepared.put(key, prepared)
        return prepared

    def _check_types(self, tensors: Sequence[Tensor], values: Mapping[str, int]) -> None:
        translation = self.compiled.translation(values)
        for tensor, type in zip(tensors, translation.types(values, translation.graph.inputs), strict=True):
            if (tensor.shape, data_type(tensor.dtype)) != type:
                raise Unimplemented(
                    f"a graph for {type} was called with {tensor.dtype} {tuple(tensor.shape)}"
                )


def strides_of(tensor: Tensor) -> Strides:
    return None if tensor.is_contiguous() else tensor.stride()
