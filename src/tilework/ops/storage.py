"""`tw.save` and `tw.load`: packed and quantised weights in a safetensors file that suits any CPU.

Tensors are stored row-major as unsigned integers of their width, 4-bit codes two to a byte. The metadata
entry "tilework" is JSON that gives the format's version, and each weight's kind, types and options.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.errors import InvalidArguments
from tilework.layout import MemoryDesc
from tilework.ops.packed import PackedWeight, pack
from tilework.ops.quantized import QuantizedWeight
from tilework.ops.reorder import reorder
from tilework.runtime.calls import Operand
from tilework.runtime.interop import Array
from tilework.runtime.memory import Memory

FORMAT = 1

Weight = PackedWeight | QuantizedWeight | Array


def _parts(name: str, weight: Weight) -> tuple[dict[str, Any], dict[str, Memory]]:
    """What the metadata says of a weight, and its tensors."""
    entry: dict[str, Any] = {"kind": "packed" if isinstance(weight, PackedWeight) else "array"}
    parts: dict[str, Array] = {"values": weight}
    if isinstance(weight, QuantizedWeight):
        entry = {"kind": "quantized", "group_size": weight.group_size, "activations": weight.activations}
        codes = reorder(weight.codes, Memory(MemoryDesc(weight.shape, weight.dtype)))
        parts = {"codes": codes, "scales": weight.scales, "zero_points": weight.zero_points}
    dense = {}
    for part, array in parts.items():
        if array is not None:
            given = Operand.of("save", repr(name), array).memory
            dense[part] = reorder(given, Memory(given.desc.with_layout(None)))
    entry["parts"] = {part: [memory.desc.dtype.name, memory.desc.shape] for part, memory in dense.items()}
    return entry, dense


def _stored(memory: Memory) -> NDArray[Any]:
    if memory.desc.dtype.bits >= 8:
        return memory.bits()
    if memory.desc.size % 2:
        memory.data[-1] &= 0xF  # so that equal weights give equal files
    return memory.data


def save(weights: Weight | Mapping[str, Weight], path: str | os.PathLike[str]) -> None:
    """Writes one weight, or a mapping from names to weights and plain arrays.

    The file appears at once and complete, or `path` stays as it was.
    """
    import json

    import safetensors.numpy

    named = dict(weights) if isinstance(weights, Mapping) else {"weight": weights}
    if not isinstance(path, str | os.PathLike):
        raise InvalidArguments(f"save: expected the weights and then a path, got a {type(path).__name__}")
    entries, tensors = {}, dict[str, NDArray[Any]]()
    for name, weight in named.items():
        if not isinstance(name, str):
            raise InvalidArguments(f"save: names must be strings, got {name!r}")
        entries[name], parts = _parts(name, weight)
        tensors |= {f"{name}/{part}": _stored(memory) for part, memory in parts.items()}
    header = {"format": FORMAT, "single": not isinstance(weights, Mapping), "weights": entries}
    content = safetensors.numpy.save(tensors, {"tilework": json.dumps(header)})

    draft = Path(path).with_name(f".{os.urandom(16).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _memory(stored: NDArray[Any], dtype: str, shape: list[int]) -> Memory:
    desc = MemoryDesc(shape, dtype)
    wanted = (desc.nbytes,) if desc.dtype.bits < 8 else desc.shape
    if desc.is_runtime or stored.shape != wanted or stored.dtype != f"u{desc.dtype.itemsize}":
        raise ValueError(f"a tensor of {stored.dtype} {stored.shape} should hold {desc}")
    return Memory(desc, stored)


def _weight(name: str, entry: Mapping[str, Any], tensor: Callable[[str], NDArray[Any]]) -> Weight:
    parts = {part: _memory(tensor(f"{name}/{part}"), *form) for part, form in entry["parts"].items()}
    match entry["kind"]:
        case "quantized":
            return QuantizedWeight(**parts, group_size=entry["group_size"], activations=entry["activations"])  # type: ignore[arg-type]
        case "packed":
            return pack(parts["values"])
        case "array":
            return np.array(parts["values"].numpy())
        case kind:
            raise ValueError(f"{name!r} is of the unknown kind {kind!r}")


def load(path: str | os.PathLike[str]) -> Any:
    """What `save` was given, packed anew for this CPU. Plain arrays come back as NumPy's."""
    import json

    import safetensors

    if not isinstance(path, str | os.PathLike):
        raise InvalidArguments(f"load: expected a path, got a {type(path).__name__}")
    Path(path).open("rb").close()  # a file that cannot be read raises Python's own OSError
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if "tilework" not in (file.metadata() or {}):
                raise ValueError("it was not written by tw.save")
            header = json.loads(file.metadata()["tilework"])
            if header["format"] != FORMAT:
                raise ValueError(f"it has format {header['format']!r}, and this version reads {FORMAT}")
            listed = {
                f"{name}/{part}" for name, entry in header["weights"].items() for part in entry["parts"]
            }
            if odd := listed ^ set(file.keys()):
                raise ValueError(f"its tensors and its metadata disagree about {min(odd)!r}")
            weights = {
                name: _weight(name, entry, file.get_tensor) for name, entry in header["weights"].items()
            }
            return weights["weight"] if header["single"] else weights
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = f"its metadata lacks {error}" if isinstance(error, KeyError) else error
        raise InvalidArguments(f"load: cannot read {os.fspath(path)!r}: {reason}") from None
