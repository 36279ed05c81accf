"""Runs a program. Most are one stage, and so one native call.

Where an operator needs the value of a computed tensor, as NonZero and If do, the stage ends: it writes out
all that is still needed, and another goes on from there. Integers pass from one to the next as symbolic
sizes, so that a new value needs no new translation.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary, proxy

import numpy as np

from tilework.errors import Unimplemented
from tilework.graph import build, constants
from tilework.graph.executable import Timing
from tilework.graph.function import Function
from tilework.graph.nodes import Graph, Node, Values
from tilework.layout import DataType, data_type, sizes
from tilework.onnx import folding
from tilework.onnx.loops import LOOPS
from tilework.onnx.operators.site import Value
from tilework.onnx.program import Block, Instruction, Variable, live
from tilework.onnx.translation import Stop, blaming, translate
from tilework.runtime.calls import Call
from tilework.runtime.lru import LruCache

Arrays = dict[Variable, Values]
Template = tuple[int | str, ...]  # numbers, and the names of sizes

RUN = "InferenceSession.run"  # the operation that errors name
_MAX_CALLS = 512
_MAX_FUNCTIONS = 64
_LARGEST_SYMBOL = 2**31  # anything larger stands for "the end" in a slice


class Frontier(NamedTuple):
    """What a stage knows of the variables that it starts with."""

    constants: Mapping[Variable, Value]
    shapes: Mapping[Variable, Template]  # one that is missing is taken as fixed, until it is seen to change
    elements: Mapping[Variable, Template | None] = {}  # of those that operators may read; None for any values
    answers: Sequence[Variable] = ()


class _Form(NamedTuple):
    """A variable as one compiled function sees it."""

    dtype: DataType
    shape: Template
    elements: Template | bytes | None = None


class _Ending(NamedTuple):
    written: Sequence[Variable]
    next: Stage | _Loop | None


class _Call(NamedTuple):
    function: Function
    values: Mapping[str, int]
    ending: _Ending


class Stage:
    def __init__(self, program: Sequence[Instruction], outputs: Sequence[Variable], start: Frontier) -> None:
        self._program, self._outputs, self._start = program, outputs, start
        needed = dict.fromkeys([*live(program, outputs), *start.answers])
        given = [v for v in needed if v not in start.constants and (v.constant is None or v in start.shapes)]
        self._fed = [v for v in given if v not in start.elements]
        self._read = [v for v in given if v in start.elements]
        self._observed: dict[Variable, Template] = {}
        self._calls: LruCache[_Call] = LruCache(_MAX_CALLS)
        self._functions: LruCache[Function] = LruCache(_MAX_FUNCTIONS)
        self._endings: WeakKeyDictionary[Graph, _Ending] = WeakKeyDictionary()

    def run(self, arrays: Arrays, timings: list[Timing] | None = None) -> list[Values]:
        """Runs this stage and all after it, adding to `arrays`."""
        stage: Stage | _Loop | None = self
        while stage:
            stage = stage.step(arrays, timings)
        return [arrays[variable] for variable in self._outputs]

    def for_gate(self, arrays: Arrays) -> Call | Sequence[Values]:
        """As `Function.for_gate`, if this stage is the only one."""
        function, values, (_, following) = self.call(arrays)
        return self.run(arrays) if following else function.for_gate([arrays[v] for v in self._fed], values)

    def step(self, arrays: Arrays, timings: list[Timing] | None) -> Stage | _Loop | None:
        function, values, (written, following) = self.call(arrays)
        if written:
            results = function([arrays[variable] for variable in self._fed], values, timings=timings)
            arrays.update(zip(written, results, strict=True))
        return following

    def call(self, arrays: Arrays) -> _Call:
        key = (
            *[(arrays[v].shape, arrays[v].dtype) for v in self._fed],
            *[(arrays[v].shape, arrays[v].dtype, arrays[v].tobytes()) for v in self._read],
        )
        return self._calls.get(key) or self._calls.put(key, self._new_call(arrays))

    def _new_call(self, arrays: Arrays) -> _Call:
        values: dict[str, int] = {}

        def bound(template: Template, numbers: Sequence[int]) -> Template:
            """Exporters give one name to sizes that may differ, so a name is only a hint."""
            names = []
            for name, number in zip(template, numbers, strict=True):
                while isinstance(name, str) and values.setdefault(name, number) != number:
                    name += "'"
                names.append(name)
            return tuple(names)

        forms = []
        for variable in self._fed:
            shape = arrays[variable].shape
            forms.append(_Form(data_type(arrays[variable].dtype), bound(self._shape(variable, shape), shape)))
        for index, variable in enumerate(self._read):
            array, items = arrays[variable], arrays[variable].ravel().tolist()
            elements: Template | bytes = array.tobytes()
            if array.dtype.kind == "i":
                any_values = (n if n >= _LARGEST_SYMBOL else f"value{index}.{i}" for i, n in enumerate(items))
                elements = bound(self._start.elements[variable] or tuple(any_values), items)
            forms.append(_Form(data_type(array.dtype), array.shape, elements))
        key: Hashable = tuple(forms)
        # Not a bound method: the cycle would keep a dropped model's weights until the next full collection.
        graph_for = functools.partial(Stage._build, proxy(self), forms)
        function = self._functions.get(key) or self._functions.put(key, Function(RUN, graph_for))
        return _Call(function, values, self._endings[function.translation(values).source])

    def _shape(self, variable: Variable, shape: Sequence[int]) -> Template:
        if len(given := self._start.shapes.get(variable, ())) == len(shape):
            return given
        if len(before := self._observed.get(variable, ())) != len(shape):
            before = tuple(shape)
        template = self._observed[variable] = tuple(
            size if size == old else f"{variable.name}.{axis}"
            for axis, (size, old) in enumerate(zip(shape, before, strict=True))
        )
        return template

    def _build(self, forms: Sequence[_Form], symbols: Mapping[str, int]) -> Graph:
        def resolved(template: Template) -> list[int]:
            return [symbols[item] if isinstance(item, str) else item for item in template]

        given: dict[Variable, Node] = {}
        for variable, (dtype, shape, elements) in zip([*self._fed, *self._read], forms, strict=True):
            if elements is None:
                given[variable] = build.input(variable.name, resolved(shape), dtype)
            elif isinstance(elements, bytes):
                given[variable] = build.constant(
                    np.frombuffer(elements, dtype.numpy).reshape(resolved(shape))
                )
            else:
                given[variable] = folding.tensor(resolved(elements), resolved(shape), dtype)
        values, folder = {**self._start.constants, **given}, folding.Folder()
        stop = translate(self._program, values, [_tensor(v, values) for v in self._start.answers], folder)
        ending = self._cut(stop, values, folder) if stop.rest else _Ending(self._outputs, None)
        graph = Graph([given[v] for v in self._fed], [_tensor(v, values) for v in ending.written])
        self._endings[graph] = ending
        return graph

    def _cut(self, stop: Stop, values: dict[Variable, Value], folder: folding.Folder) -> _Ending:
        holders = {node: variable for variable, node in values.items()}
        answers = [holders.get(node) or Variable("answer") for node in stop.questions]
        values.update(zip(answers, stop.questions, strict=True))
        names: dict[int, str] = {}

        def template(numbers: Sequence[int]) -> Template:
            return tuple(
                names.setdefault(id(n), f"size{len(names)}") if sizes.is_symbolic(n) else int(n)
                for n in numbers
            )

        fixed: dict[Variable, Value] = {}
        shapes: dict[Variable, Template] = {}
        elements: dict[Variable, Template | None] = {}
        for variable in filter(values.__contains__, [*live(stop.rest, self._outputs), *answers]):
            if (node := _tensor(variable, values)).is_constant:
                fixed[variable] = node
                continue
            shapes[variable] = template(node.shape)
            if (known := folder.elements(node)) is not None and node.dtype.kind == "int":
                elements[variable] = template([*known.flat])
            elif variable in answers:
                elements[variable] = None
        start, held = Frontier(fixed, shapes, elements, answers), {*self._fed, *self._read}
        following = Stage if stop.questions else _Loop
        return _Ending([v for v in shapes if v not in held], following(stop.rest, self._outputs, start))


def _tensor(variable: Variable, values: Mapping[Variable, Value]) -> Node:
    if not isinstance(node := values.get(variable, variable.constant), Node):
        raise Unimplemented(
            f"the sequence {variable.name!r} cannot be an output, or outlive a computed shape"
        )
    return node


class _Loop:
    """A Loop or a Scan at the head of a program. Its body is a program of its own, run for each turn."""

    def __init__(self, program: Sequence[Instruction], outputs: Sequence[Variable], start: Frontier) -> None:
        self._instruction, self._start = program[0], start
        self._block: Block = self._instruction.attributes["body"]
        self._body = Stage(self._block.instructions, self._block.outputs, start)
        self._next = Stage(program[1:], outputs, start)

    def step(self, arrays: Arrays, timings: list[Timing] | None) -> Stage:
        def array(variable: Variable) -> Values:
            return (
                arrays[variable]
                if variable in arrays
                else constants.value(_tensor(variable, self._start.constants))
            )

        def turn(*inputs: Values) -> list[Values]:
            return self._body.run(arrays | dict(zip(self._block.inputs, inputs, strict=True)), timings)

        instruction = self._instruction
        with blaming(instruction):
            inputs = [variable and array(variable) for variable in instruction.inputs]
            results = LOOPS[instruction.operator](turn, *inputs, **instruction.attributes)
            arrays.update((v, result) for v, result in zip(instruction.outputs, results, strict=True) if v)
        return self._next
