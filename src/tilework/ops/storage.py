"""`tw.save` and `tw.load`: packed and quantised weights in a safetensors file that suits any CPU.

Tensors are stored row-major as unsigned integers of their width, 4-bit codes two to a byte. The metadata
entry "tilework" is JSON that gives the format's version, and each weight's kind, types and options.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.errors import InvalidArguments, Unimplemented
from tilework.layout import MemoryDesc
from tilework.ops.arguments import Arguments
from tilework.ops.grouped import ExpertWeights, pack_experts
from tilework.ops.packed import PackedWeight, pack
from tilework.ops.quantized import QuantizedWeight
from tilework.ops.reorder import reorder
from tilework.ops.rnn_weights import RnnWeights, pack_rnn
from tilework.runtime.interop import Array
from tilework.runtime.memory import Memory

FORMAT = 1
_INCONSISTENT = ValueError, LookupError, TypeError, AttributeError, Unimplemented  # what odd metadata raises

Weight = PackedWeight | QuantizedWeight | ExpertWeights | RnnWeights | Array
Entry = dict[str, Any]  # what the metadata says of a weight


def _dense(label: str, array: Array) -> Memory:
    dense = Memory(Arguments("save").read("src", label, array).with_layout(None))
    reorder(array, dense)
    return dense


def _numbered(groups: Iterable[Mapping[str, Memory]]) -> dict[str, Memory]:
    return {f"{number}.{part}": group[part] for number, group in enumerate(groups) for part in group}


def _groups(parts: Mapping[str, Memory]) -> list[dict[str, Memory]]:
    """The inverse of `_numbered`."""
    groups: dict[int, dict[str, Memory]] = {}
    for name, memory in parts.items():
        number, part = name.split(".")
        groups.setdefault(int(number), {})[part] = memory
    return [groups[number] for number in range(len(groups))]


def _split(label: str, weight: Weight) -> tuple[Entry, dict[str, Memory]]:
    """A weight's kind and options, and its tensors."""
    if isinstance(weight, ExpertWeights):
        entries, experts = zip(*(_split(label, weight[group]) for group in range(len(weight))), strict=True)
        return {"kind": "experts", "expert": entries[0]}, _numbered(experts)
    if isinstance(weight, RnnWeights):
        layers = [{str(i): _dense(label, x) for i, x in enumerate(arrays)} for arrays in weight.unpack()]
        return {"kind": "rnn"}, _numbered(layers)
    if isinstance(weight, QuantizedWeight):
        stored = MemoryDesc(weight.shape, weight.arguments["weights"].desc.dtype)
        codes = reorder(weight.codes, Memory(stored))
        arrays = {"codes": codes, "scales": weight.scales, "zero_points": weight.zero_points}
        parts = {part: _dense(label, array) for part, array in arrays.items() if array is not None}
        options = {"group_size": weight.group_size, "activations": weight.activations}
        return {"kind": "quantized", **options}, parts
    kind = "packed" if isinstance(weight, PackedWeight) else "array"
    return {"kind": kind}, {"values": _dense(label, weight)}


def _join(entry: Entry, parts: Mapping[str, Memory]) -> Weight:
    match entry["kind"]:
        case "experts":
            return pack_experts([_join(entry["expert"], expert) for expert in _groups(parts)])
        case "rnn":
            return pack_rnn([[layer[str(i)] for i in range(len(layer))] for layer in _groups(parts)])
        case "quantized":
            return QuantizedWeight(**parts, group_size=entry["group_size"], activations=entry["activations"])  # type: ignore[arg-type]
        case "packed":
            return pack(parts["values"])
        case "array":
            values = parts["values"]
            return np.array(values.numpy()) if values.desc.dtype.bits >= 8 else _dense("values", values)
        case kind:
            raise ValueError(f"a weight is of the unknown kind {kind!r}")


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
        entry, parts = _split(repr(name), weight)
        forms = {part: [memory.desc.dtype.name, memory.desc.shape] for part, memory in parts.items()}
        entries[name] = entry | {"parts": forms}
        tensors |= {f"{name}/{part}": _stored(memory) for part, memory in parts.items()}
    header = {"format": FORMAT, "single": not isinstance(weights, Mapping), "weights": entries}
    _write(path, safetensors.numpy.save(tensors, {"tilework": json.dumps(header)}))


def _write(path: str | os.PathLike[str], content: bytes) -> None:
    draft = Path(path).parent / f".{os.urandom(16).hex()}.tmp"
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        if error.filename is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None  # the caller knows no draft
    finally:
        draft.unlink(missing_ok=True)


def _memory(stored: NDArray[Any], dtype: str, shape: list[int]) -> Memory:
    desc = MemoryDesc(shape, dtype)
    wanted = (desc.nbytes,) if desc.dtype.bits < 8 else desc.shape
    if desc.is_runtime or stored.shape != wanted or stored.dtype != f"u{desc.dtype.itemsize}":
        raise ValueError(f"a tensor of {stored.dtype} {stored.shape} should hold {desc}")
    return Memory(desc, stored)


def _weight(name: str, entry: Entry, tensor: Callable[[str], NDArray[Any]]) -> Weight:
    parts = {part: _memory(tensor(f"{name}/{part}"), *form) for part, form in entry["parts"].items()}
    return _join(entry, parts)


def load(path: str | os.PathLike[str]) -> Any:
    """What `save` was given, packed anew for this CPU. Plain arrays of whole bytes come back as NumPy's."""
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
    except (safetensors.SafetensorError, *_INCONSISTENT) as error:
        reason = f"its metadata lacks {error}" if isinstance(error, KeyError) else error
        raise InvalidArguments(f"load: cannot read {os.fspath(path)!r}: {reason}") from None
