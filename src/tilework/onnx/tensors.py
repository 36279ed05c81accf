"""ONNX's element types, and the values of its tensors."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tilework.cpu.nibbles import BYTES
from tilework.errors import InvalidArguments, Unimplemented
from tilework.graph.nodes import Values
from tilework.layout import DataType, data_type
from tilework.runtime import slabs

_TYPES = {
    "float": "f32",
    "double": "f64",
    "bool": "boolean",
    **{name: name for name in ("float16", "bfloat16")},
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)},
    "float8e4m3fn": "f8_e4m3",
    "float8e5m2": "f8_e5m2",
}
TYPE_NAMES = {data_type(ours): name for name, ours in _TYPES.items()}


def type_name(code: int) -> str:
    if not code or code not in onnx.TensorProto.DataType.values():
        raise InvalidArguments(f"{code} is not one of ONNX's element types")
    return str(onnx.TensorProto.DataType.Name(code)).lower()


def type_code(dtype: DataType) -> int:
    return int(onnx.TensorProto.DataType.Value(TYPE_NAMES[dtype].upper()))


def element_type(code: int, with_nibbles: bool = False) -> DataType:
    name = type_name(code)
    if name not in _TYPES or (data_type(_TYPES[name]) in BYTES and not with_nibbles):
        raise Unimplemented(f"tensors of {name}")
    return data_type(_TYPES[name])


def read(tensor: Any, origin: Path | None) -> Values:
    """A copy of the elements, with a byte for each 4-bit integer. `origin` is the model's file."""
    dtype, shape = element_type(tensor.data_type, with_nibbles=True), tuple(tensor.dims)
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a size is negative")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = _external(tensor, origin, -(-math.prod(shape) * dtype.bits // 8))
            if dtype not in BYTES:
                return data.view(dtype.numpy).reshape(shape)
            tensor = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=data.tobytes())
        array: Values = onnx.numpy_helper.to_array(tensor)
        return array.astype(BYTES.get(dtype, dtype).numpy, copy=False)
    except (ValueError, OSError, RuntimeError) as error:
        raise InvalidArguments(
            f"the tensor {tensor.name!r} of shape {shape} cannot be read: {error}"
        ) from None


def read_sparse(tensor: Any, origin: Path | None) -> Values:
    values, indices = read(tensor.values, origin), read(tensor.indices, origin)
    try:
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        np.put(
            dense,
            np.ravel_multi_index(tuple(indices.T), dense.shape) if indices.ndim > 1 else indices,
            values,
        )
    except (ValueError, IndexError, TypeError) as error:
        raise InvalidArguments(f"the sparse tensor {tensor.values.name!r} cannot be read: {error}") from None
    return dense


def _external(tensor: Any, origin: Path | None, nbytes: int) -> Values:
    """Read rather than mapped, so that a file which changes later cannot harm the process."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    if origin is None:
        raise ValueError(f"its data is in the file {location!r}, so the model must be loaded from its path")
    # In a download cache, the model and its data are both links into another folder.
    path, folders = (origin.parent / location).resolve(), (origin.parent.resolve(), origin.resolve().parent)
    if not any(map(path.is_relative_to, folders)):
        raise ValueError(f"its external data {location!r} lies outside the model's folder")
    if not path.is_file():
        raise ValueError(f"its external data {location!r} is not a file")
    if int(entries.get("length", nbytes)) != nbytes:
        raise ValueError(f"it takes {nbytes} bytes, but its external data has the length {entries['length']}")
    if not 0 <= offset <= path.stat().st_size - nbytes:
        raise ValueError(f"{location!r} has no {nbytes} bytes at the offset {offset}")
    data = slabs.allocate(nbytes, briefly=True)
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(data.data) != nbytes:
            raise ValueError(f"{location!r} was cut short while it was read")
    return data
