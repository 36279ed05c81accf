"""A function that is built as a graph, optimised and lowered on first use, and then serves other sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilework import jit
from tilework.graph import constants, passes, prologue
from tilework.graph.executable import Executable, Run
from tilework.graph.layouts import dense
from tilework.graph.lowering import Lowering
from tilework.graph.nodes import Graph, Node, Type, Values
from tilework.layout import MemoryDesc, sizes
from tilework.runtime import allocator

Build = Callable[[Mapping[str, int]], Graph]
Strides = Sequence[int] | MemoryDesc | None  # in elements; or a blocked layout; or None for row-major

_MAX_VARIANTS = 64  # translations of one function, and lowerings of one translation


class Plan(NamedTuple):
    """All that a call with these sizes needs: `run([*input addresses, *output addresses])`."""

    run: Run
    outputs: Sequence[Type]
    graph: Graph

    def new_outputs(self) -> tuple[list[Values], list[int]]:
        blocks = [allocator.Block(_nbytes(type)) for type in self.outputs]
        arrays = [
            np.ndarray(shape, dtype.numpy, np.asarray(block))
            for (shape, dtype), block in zip(self.outputs, blocks, strict=True)
        ]
        return arrays, [block.address for block in blocks]


@functools.lru_cache(maxsize=4096)
def _nbytes(type: Type) -> int:
    return dense(type).nbytes


class _Lowered(NamedTuple):
    key: Hashable
    executable: Executable
    stride_symbols: Sequence[int]
    prologue: prologue.Prologue


def _stride_class(stride: int) -> int | None:
    return stride if stride <= 1 else None


def _layout_class(given: Sequence[int] | MemoryDesc) -> Any:
    return given if isinstance(given, MemoryDesc) else tuple(map(_stride_class, given))


class Translation:
    """The optimised graph for the values that pass its guards, and its lowerings."""

    def __init__(
        self, operation: str, build: Build, values: Mapping[str, int], kind: type[sizes.Size]
    ) -> None:
        self.operation = operation
        self.symbols = {name: sizes.symbol(name, kind=kind) for name, value in values.items() if value > 0}
        self.examples = {symbol: values[name] for name, symbol in self.symbols.items()}
        with sizes.assuming(self.examples) as assumptions:
            self.source = build({**values, **self.symbols})
            self.graph = passes.optimise(self.source)
        self._fixed = {name: value for name, value in values.items() if value <= 0}
        self._guards = assumptions.guards
        nodes = (*self.graph.inputs, *self.graph.outputs)
        self._varying = [*{size: None for node in nodes for size in node.shape if sizes.is_symbolic(size)}]
        self._prologue = prologue.generate([*self.symbols.values()], self._guards.values(), self._varying)
        self.lowerings: list[_Lowered] = []

    def _sizes(self, values: Mapping[str, int]) -> tuple[int, ...] | None:
        if {name: value for name, value in values.items() if value <= 0} != self._fixed:
            return None
        return self._prologue(*[values[name] for name in self.symbols])

    def serves(self, values: Mapping[str, int]) -> bool:
        return self._sizes(values) is not None

    def types(self, values: Mapping[str, int], nodes: Sequence[Node]) -> list[Type]:
        """Those of some inputs or outputs, for values that it serves."""
        known = dict(zip(self._varying, self._sizes(values) or (), strict=True))
        return [Type(tuple([known.get(size, size) for size in node.shape]), node.dtype) for node in nodes]

    def run(self, values: Mapping[str, int], strides: Sequence[Strides]) -> Run:
        plain = [given for given in strides if given and not isinstance(given, MemoryDesc)]
        classes = tuple([_layout_class(given) if given else () for given in strides])
        key = jit.current_target(), classes
        numbers = [values[name] for name in self.symbols]
        numbers += [stride for given in plain for stride in given if _stride_class(stride) is None]
        for lowered in self.lowerings:
            if lowered.key == key and (found := lowered.prologue(*numbers)) is not None:
                break
        else:
            lowered = self._lower(key, classes, numbers)
            self.lowerings = [lowered, *self.lowerings[: _MAX_VARIANTS - 1]]
            found = lowered.prologue(*numbers)
            assert found is not None
        symbols = [*self.symbols.values(), *lowered.stride_symbols]
        return lowered.executable.sized(found, dict(zip(symbols, numbers, strict=True)))

    def _lower(self, key: Hashable, classes: Sequence[Any], numbers: Sequence[int]) -> _Lowered:
        stride_symbols = [sizes.symbol("stride", least=2) for _ in numbers[len(self.symbols) :]]
        symbols, unused = [*self.symbols.values(), *stride_symbols], iter(stride_symbols)
        with sizes.assuming(dict(zip(symbols, numbers, strict=True))) as assumptions:
            inputs = [
                given
                if isinstance(given, MemoryDesc)
                else MemoryDesc(
                    *node.type, [next(unused) if s is None else s for s in given] if given else None
                )
                for node, given in zip(self.graph.inputs, classes, strict=True)
            ]
            outputs = [dense(node.type) for node in self.graph.outputs]
            executable = Executable(self.operation, Lowering(self.graph, inputs, outputs, constants.memory))
        guards = [guard for name, guard in assumptions.guards.items() if name not in self._guards]
        return _Lowered(
            key, executable, stride_symbols, prologue.generate(symbols, guards, executable.wanted)
        )


class Compiled:
    """`build(sizes)` makes the graph, given a symbolic size for each name.

    It runs again only for sizes that would have made it choose otherwise, and for sizes of 0, which are
    never symbolic.
    """

    def __init__(self, operation: str, build: Build, size_class: type[sizes.Size] = sizes.Size) -> None:
        self.operation, self._build, self._size_class = operation, build, size_class
        self.translations: list[Translation] = []

    def translation(self, values: Mapping[str, int]) -> Translation:
        for translation in self.translations:
            if translation.serves(values):
                return translation
        translation = Translation(self.operation, self._build, values, self._size_class)
        self.translations = [translation, *self.translations[: _MAX_VARIANTS - 1]]
        return translation

    def plan(self, values: Mapping[str, int], strides: Sequence[Strides] | None = None) -> Plan:
        translation = self.translation(values)
        graph = translation.graph
        run = translation.run(values, strides or [None] * len(graph.inputs))
        return Plan(run, translation.types(values, graph.outputs), graph)
