"""What the standard says of each operator: its arguments, their types and defaults, and its body."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tilework.errors import InvalidArguments
from tilework.graph.nodes import Node
from tilework.onnx.program import Instruction
from tilework.onnx.tensors import TYPE_NAMES

_OPTION = onnx.defs.OpSchema.FormalParameterOption


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


@functools.lru_cache(maxsize=1024)
def find(operator: str, domain: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(operator, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def plain(value: Any) -> Any:
    """An attribute's value, with text for bytes."""
    if isinstance(value, list):
        return [*map(plain, value)]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@functools.cache
def default_protos(schema: Any) -> dict[str, Any]:
    attributes = schema.attributes if schema else {}
    return {name: each.default_value for name, each in attributes.items() if each.default_value.type}


@functools.cache
def defaults(schema: Any) -> dict[str, Any]:
    return {name: plain(onnx.helper.get_attribute_value(a)) for name, a in default_protos(schema).items()}


def check_node(schema: Any, node: Instruction, outputs: int, attributes: Mapping[str, Any]) -> None:
    counts = {
        "inputs": (schema.min_input, len(node.inputs), schema.max_input),
        "outputs": (schema.min_output, outputs, schema.max_output),
    }
    for what, (least, count, most) in counts.items():
        if not least <= count <= most:
            raise InvalidArguments(f"{node} cannot have {count} {what}")
    for formal, given in zip(_formals(schema, len(node.inputs)), node.inputs, strict=True):
        if given is None and formal.option != _OPTION.Optional:
            raise InvalidArguments(f"{node} lacks its input {formal.name}")
    formals = _attributes(schema)
    for name in {*attributes, *(name for name, formal in formals.items() if formal.required)}:
        if name not in formals or name not in attributes:
            raise InvalidArguments(
                f"{node} {'lacks' if name in formals else 'cannot have'} the attribute {name}"
            )
        if attributes[name].type != int(formals[name].type):
            raise InvalidArguments(
                f"the attribute {name} of {node} must be of the type {formals[name].type.name}"
            )


@functools.cache
def _attributes(schema: Any) -> dict[str, Any]:
    return dict(schema.attributes)


@functools.lru_cache(maxsize=1024)
def _formals(schema: Any, count: int) -> list[Any]:
    """The last repeats if it is variadic."""
    return [*schema.inputs, *schema.inputs[-1:] * count][:count]


def check_types(schema: Any, inputs: Sequence[Any]) -> None:
    chosen: dict[str, str] = {}
    for formal, x in zip(_formals(schema, len(inputs)), inputs, strict=True):
        if not isinstance(x, Node):
            continue
        found = f"tensor({TYPE_NAMES[x.dtype]})"
        if found not in formal.types:
            raise InvalidArguments(f"its input {formal.name} cannot be a {found}")
        if formal.is_homogeneous and chosen.setdefault(formal.type_str, found) != found:
            raise InvalidArguments(
                f"its input {formal.name} is a {found}, but must be a {chosen[formal.type_str]}"
            )


def has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def body(schema: Any, opset: int, node: Any, types: Sequence[bytes]) -> Any:
    """The function that defines the node, for inputs of these serialised types. None if there is none."""
    fixed, dependent = schema.function_opset_versions, schema.context_dependent_function_opset_versions
    versions = [*fixed, *dependent]
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version in dependent:
        data = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), [*types]
        )
    else:
        data = schema.get_function_with_opset_version(version)
    return onnx.FunctionProto.FromString(data) if data else None
