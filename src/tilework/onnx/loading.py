"""From protobuf to a program: names are resolved, nodes sorted, functions inlined and everything checked."""

from __future__ import annotations

import functools
import graphlib
import heapq
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tilework.errors import InvalidArguments, Unimplemented
from tilework.graph import build
from tilework.graph.nodes import Node
from tilework.layout import sizes
from tilework.onnx import operators, schemas, tensors
from tilework.onnx.program import Block, Declared, Instruction, Variable, needed

Scope = MutableMapping[str, Variable | None]

_PLAIN_CONSTANTS = {"value_int": np.int64, "value_float": np.float32}
_DEEPEST_CALL = 64


def _opsets_of(proto: Any) -> dict[str, int]:
    return {schemas.domain(entry.domain): entry.version for entry in proto.opset_import}


def load(model: Any, origin: Path | None) -> Block:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    loader = _Loader(_opsets_of(model), origin, functions)
    if (opset := loader.opsets.get("", 1)) > onnx.defs.onnx_opset_version():
        raise Unimplemented(f"opset {opset} is newer than the installed onnx package knows")
    for value in (*model.graph.input, *model.graph.output):
        try:
            if (kind := value.type.WhichOneof("value")) not in ("tensor_type", None):
                raise Unimplemented(f"inputs or outputs of {kind.replace('_', ' ')}")
            if value.type.tensor_type.elem_type or value in model.graph.input:
                tensors.element_type(value.type.tensor_type.elem_type)
        except Unimplemented as error:
            loader.unsupported[str(error)] += 1
        except InvalidArguments as error:
            raise InvalidArguments(f"{value.name!r} has no type: {error}") from None
    block = loader.block(model.graph, {})
    loader.refuse_unsupported()
    return block


@dataclass(frozen=True)
class _Loader:
    opsets: Mapping[str, int]
    origin: Path | None = None
    functions: Mapping[tuple[str, str, str], Any] = field(default_factory=dict)  # the model's own
    arguments: Mapping[str, Any] = field(default_factory=dict)  # the attributes of the function being inlined
    depth: int = 0
    unsupported: Counter[str] = field(default_factory=Counter)

    def refuse_unsupported(self) -> None:
        if self.unsupported:
            things = (thing if n == 1 else f"{thing} ({n} times)" for thing, n in self.unsupported.items())
            raise Unimplemented(f"the model uses what Tilework does not support: {', '.join(sorted(things))}")

    def block(self, graph: Any, outer: Scope) -> Block:
        scope = ChainMap({}, outer)
        for tensor in graph.initializer:
            _define(scope, self._constant(tensor.name, tensor))
        for tensor in graph.sparse_initializer:
            _define(scope, self._constant(tensor.values.name, tensor))
        given = dict(scope.maps[0])
        inputs = [
            given.pop(value.name, None) or _define(scope, Variable(value.name)) for value in graph.input
        ]
        block = self._body(inputs, graph.node, [value.name for value in graph.output], scope)
        block.declared = [*map(Declared.of, graph.output)]
        return block

    def _body(
        self,
        inputs: Sequence[Variable],
        nodes: Sequence[Any],
        names: Sequence[str],
        scope: ChainMap[str, Any],
    ) -> Block:
        instructions = [each for node in _sorted(nodes) for each in self._instructions(node, scope)]
        if missing := [name for name in names if not scope.get(name)]:
            raise InvalidArguments(f"nothing computes the output {missing[0]!r}")
        outputs = [scope[name] for name in names]
        self.unsupported.update("outputs of 4-bit integers" for output in outputs if output.is_nibbles)
        return Block(inputs, needed(instructions, outputs), outputs)

    def _constant(self, name: str, value: Any) -> Variable:
        try:
            if isinstance(value, onnx.SparseTensorProto):
                return Variable(name, build.constant(tensors.read_sparse(value, self.origin)))
            is_nibbles = tensors.element_type(value.data_type, with_nibbles=True).bits == 4
            return Variable(name, build.constant(tensors.read(value, self.origin)), is_nibbles)
        except Unimplemented as error:
            self.unsupported[str(error)] += 1
            return Variable(name)

    def _attributes(self, node: Any) -> dict[str, Any]:
        """As protobuf, with references to the enclosing function's attributes resolved."""
        found = {
            a.name: self.arguments.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute
        }
        return {name: attribute for name, attribute in found.items() if attribute is not None}

    def _value(self, attribute: Any, scope: Scope) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return self.block(value, scope)
        if isinstance(value, onnx.TensorProto):
            return self._constant(attribute.name, value).constant
        return schemas.plain(value)

    def _instructions(self, node: Any, scope: ChainMap[str, Any]) -> Sequence[Instruction]:
        domain, attributes = schemas.domain(node.domain), self._attributes(node)
        operator = f"{domain}.{node.op_type}" if domain else str(node.op_type)  # bytes, if it is not UTF-8
        instruction = Instruction(operator, node.name or next(iter(node.output), ""), [], [])
        if missing := [name for name in node.input if name and name not in scope]:
            raise InvalidArguments(f"{instruction} reads {missing[0]!r}, which nothing computes")
        if domain not in self.opsets:
            raise InvalidArguments(f"{instruction} is in a domain that the model does not import")
        instruction.inputs = [scope[name] if name else None for name in node.input]
        function = self.functions.get((domain, node.op_type, node.overload))
        schema = None if function else schemas.find(node.op_type, domain, self.opsets[domain])
        if schema:
            schemas.check_node(schema, instruction, len(node.output), attributes)
        if operator == "Constant" and len(attributes) == 1 == len(node.output):
            _define(scope, self._literal(node.output[0], *attributes.popitem()))
            return []
        if not function:
            given = {name: self._value(attribute, scope) for name, attribute in attributes.items()}
            instruction.schema, instruction.attributes = schema, schemas.defaults(schema) | given
        instruction.outputs = [_define(scope, Variable(name)) if name else None for name in node.output]
        if function:
            return self._inlined(function, instruction, attributes)
        if schema and schemas.has_body(schema):
            instruction.expand = self._expander(node, instruction, attributes, self.opsets[domain])
        self.unsupported.update(operators.objections(instruction))
        return [instruction]

    def _literal(self, name: str, kind: str, attribute: Any) -> Variable:
        """`kind` is the attribute's name in the node. One that a function was given has another itself."""
        value = onnx.helper.get_attribute_value(attribute)
        if dtype := _PLAIN_CONSTANTS.get(kind.removesuffix("s")):
            return Variable(name, build.constant(np.array(value, dtype)))
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._constant(name, value)
        self.unsupported["tensors of string"] += 1
        return Variable(name)

    def _inlined(self, function: Any, call: Instruction, attributes: Mapping[str, Any]) -> list[Instruction]:
        if self.depth > _DEEPEST_CALL:
            raise InvalidArguments(f"the function {call.operator} calls itself")
        inner = replace(
            self,
            opsets={**self.opsets, **_opsets_of(function)},
            arguments={**{default.name: default for default in function.attribute_proto}, **attributes},
            depth=self.depth + 1,
        )
        given = dict.fromkeys(function.input) | dict(zip(function.input, call.inputs, strict=False))
        wanted = {name: result for name, result in zip(function.output, call.outputs, strict=False) if result}
        return inner._body([], function.node, [*wanted], ChainMap({}, given)).inlined([*wanted.values()])

    def _expander(
        self, node: Any, call: Instruction, attributes: Mapping[str, Any], opset: int
    ) -> Callable[[Sequence[Node | None]], Sequence[Instruction] | None]:
        """The standard's bodies may depend on the inputs' types, so they are inlined when those are known."""
        names = [name if variable else "" for name, variable in zip(node.input, call.inputs, strict=True)]
        resolved = onnx.helper.make_node(node.op_type, names, node.output, domain=node.domain)
        for name, attribute in attributes.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name
        opsets, origin = self.opsets, self.origin

        @functools.cache
        def inlined(types: tuple[bytes, ...]) -> Sequence[Instruction] | None:
            if (function := schemas.body(call.schema, opset, resolved, types)) is None:
                return None
            loader = _Loader(opsets, origin)
            given = schemas.default_protos(call.schema) | {a.name: a for a in resolved.attribute}
            instructions = loader._inlined(function, call, given)
            loader.refuse_unsupported()
            return instructions

        return lambda inputs: inlined(tuple(map(_type_proto, inputs)))


def _type_proto(x: Node | None) -> bytes:
    if x is None:
        return b""
    shape = [None if sizes.is_symbolic(size) else size for size in x.shape]
    return bytes(onnx.helper.make_tensor_type_proto(tensors.type_code(x.dtype), shape).SerializeToString())


def _define(scope: ChainMap[str, Any], variable: Variable) -> Variable:
    if variable.name in scope.maps[0]:
        raise InvalidArguments(f"the value {variable.name!r} is defined twice")
    scope[variable.name] = variable
    return variable


def _names_read(node: Any) -> Iterator[str]:
    yield from node.input
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = {name for inner in graph.node for name in _names_read(inner)}
        yield from read.union(value.name for value in graph.output) - own


def _sorted(nodes: Sequence[Any]) -> Iterator[Any]:
    """Each after those that it reads, and otherwise as in the file."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    sources = ({makers[name] for name in _names_read(node) if name in makers} for node in nodes)
    sorter, ready = graphlib.TopologicalSorter(dict(enumerate(sources))), list[int]()
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        node = nodes[error.args[1][0]]
        raise InvalidArguments(f"the graph has a cycle through {node.op_type} {node.output[0]!r}") from None
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        yield nodes[index := heapq.heappop(ready)]
        sorter.done(index)
