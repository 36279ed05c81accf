"""Reads a model's file without its large tensors, which then count as external data in that same file.

Parsing them would copy each twice more, and so take three times the memory and the page faults.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from tilework.errors import InvalidArguments

_LARGE = 1 << 16  # bytes
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in ModelProto, GraphProto and TensorProto
_VARINT, _BYTES = 0, 2  # protobuf's wire types
_FIXED_SIZES = {1: 8, 5: 4}


class _Field(NamedTuple):
    number: int
    start: int
    content: int  # where it begins, after the tag and the length
    end: int


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number has no end")


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        file.seek(start)
        number, wire_type = divmod(_varint(file), 8)
        value = _varint(file) if wire_type in (_VARINT, _BYTES) else _FIXED_SIZES[wire_type]
        field = _Field(number, start, file.tell(), file.tell() + (0 if wire_type == _VARINT else value))
        if field.end > end:
            raise ValueError("a field is cut short")
        yield field
        start = field.end


def _merge(message: Any, file: BinaryIO, start: int, end: int, skipped: int) -> Iterator[_Field]:
    """Parses the fields into `message`, except for the large ones with that number, which it yields."""
    for field in _fields(file, start, end):
        if field.number == skipped and field.end - field.content >= _LARGE:
            yield field
        else:
            file.seek(field.start)
            message.MergeFromString(file.read(field.end - field.start))


def _read_model(path: Path) -> Any:
    model = onnx.ModelProto()
    try:
        with path.open("rb") as file:
            for graph in _merge(model, file, 0, file.seek(0, 2), _GRAPH):
                for stored in _merge(model.graph, file, graph.content, graph.end, _INITIALIZER):
                    tensor = model.graph.initializer.add()
                    for data in [*_merge(tensor, file, stored.content, stored.end, _RAW_DATA)]:
                        tensor.data_location = onnx.TensorProto.EXTERNAL
                        place = {
                            "location": path.name,
                            "offset": data.content,
                            "length": data.end - data.content,
                        }
                        for key, value in place.items():
                            tensor.external_data.add(key=key, value=str(value))
    except (ValueError, KeyError):  # the real parser can say what is wrong
        return onnx.ModelProto.FromString(path.read_bytes())
    return model


def parsed(given: Any) -> Any:
    """The `ModelProto` at a path, or in bytes."""
    if isinstance(given, bytes | Path):
        try:
            given = _read_model(given) if isinstance(given, Path) else onnx.ModelProto.FromString(given)
        except DecodeError as error:
            raise InvalidArguments(f"this is not an ONNX model: {error}") from None
    if not isinstance(given, onnx.ModelProto):
        raise InvalidArguments(f"expected a path, bytes or a ModelProto, got a {type(given).__name__}")
    if not given.graph.output:
        raise InvalidArguments("this is not an ONNX model, or its graph has no outputs")
    return given
