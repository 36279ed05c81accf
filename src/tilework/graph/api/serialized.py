"""Reads the JSON that oneDNN writes for a graph."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tilework.errors import InvalidArguments
from tilework.graph.api.operation import END, Op
from tilework.graph.api.tensors import LogicalTensor

_UNKNOWN_RANK = [-(2**63)]
_OLD_NAMES = {"filter_format": "weights_format"}
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", int: "an integer", object: "a value"}


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[list[Op]]:
    """The file's operations. Errors, also those of the caller's block, name the file."""
    data = Path(path).read_bytes()  # as bytes, so that the decoder heeds a byte-order mark
    try:
        try:
            document = json.loads(data)
        except (ValueError, RecursionError) as reason:
            raise InvalidArguments(f"it is not JSON: {reason}") from None
        ops = [_op(item, f"graph[{index}]") for index, item in enumerate(_field(document, "", "graph", list))]
        written = {tensor.id: tensor for op in ops for tensor in op.outputs}
        for port in _integers(document, "", "output_ports", []):
            if port not in written:
                raise InvalidArguments(f"no operation writes the output port {port}")
            ops.append(Op(END, [written[port]]))
        yield ops
    except InvalidArguments as reason:
        raise InvalidArguments(f"{path}: {str(reason).removeprefix('graph: ')}") from None


def _field(item: object, place: str, name: str, kind: type, *default: object) -> Any:
    if not isinstance(item, dict):
        raise InvalidArguments(f"{place or 'the document'} must be an object, got {item!r:.60}")
    if name not in item and not default:
        raise InvalidArguments(f"{place or 'the document'} has no {name!r}")
    if not isinstance(value := item.get(name, *default), kind):
        raise InvalidArguments(
            f"{f'{place}.{name}'.lstrip('.')} must be {_JSON_NAMES[kind]}, got {value!r:.60}"
        )
    return value


def _integers(item: object, place: str, name: str, *default: object) -> list[int]:
    values: list[int] = _field(item, place, name, list, *default)
    if not all(type(value) is int for value in values):
        raise InvalidArguments(f"{f'{place}.{name}'.lstrip('.')} must hold integers, got {values!r:.60}")
    return values


def _op(item: object, place: str) -> Op:
    inputs, outputs = (
        [
            _tensor(t, f"{place}.{side}[{index}]")
            for index, t in enumerate(_field(item, place, side, list, []))
        ]
        for side in ("inputs", "outputs")
    )
    keywords = {"id": _field(item, place, "id", int), "name": _field(item, place, "name", str, "")}
    for name, attribute in _field(item, place, "attrs", dict, {}).items():
        if name in keywords:
            raise InvalidArguments(f"{place} has the unknown attribute {name!r}")
        keywords[_OLD_NAMES.get(name, name)] = _field(
            attribute, f"{place}.attrs[{name!r:.60}]", "value", object
        )
    return Op(_field(item, place, "kind", str), inputs, outputs, **keywords)


def _tensor(item: object, place: str) -> LogicalTensor:
    sizes, strides = _integers(item, place, "shape"), _integers(item, place, "stride", [])
    shape = (
        None if sizes == _UNKNOWN_RANK else [None if size in (-1, *_UNKNOWN_RANK) else size for size in sizes]
    )
    layout_type = _field(item, place, "layout_type", str, "strided")
    is_strided = layout_type == "strided" and shape and None not in shape and min(strides, default=-1) >= 0
    return LogicalTensor(
        _field(item, place, "id", int),
        _field(item, place, "dtype", str),
        shape,
        strides if is_strided else "any" if layout_type in ("any", "opaque") else None,
        constant=_field(item, place, "property_type", str, "") == "constant",
    )
