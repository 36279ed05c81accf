"""Just enough of oneDNN's C API, through ctypes, to build any primitive and run it."""

import ctypes
import ctypes.util
import itertools
import os
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

from tilework.errors import Unimplemented

# From dnnl_types.h and dnnl_common_types.h; these keep their values throughout version 3.
FORWARD_TRAINING, FORWARD_INFERENCE, BACKWARD, BACKWARD_DATA = 64, 96, 128, 160
SRC, DST, WEIGHTS = 1, 17, 33  # DNNL_ARG_*
_CPU, _IN_ORDER, _ALLOCATE = 1, 1, c_void_p(-1)
_REFUSALS = (2, 3)  # invalid arguments, unimplemented
_QUERY_IMPLEMENTATION, _QUERY_ARGUMENT = 8, 255
_ALGORITHMS: tuple[int, ...] = (*range(0x20, 0x35), *range(0x1FFF0, 0x1FFFD))  # eltwise, binary
_ALGORITHMS += (*range(0x2FFF2, 0x2FFFB), 0x30000, 0x30001)  # reduction, softmax
_ALGORITHMS += (0x1FF, 0x2FF, 0x3FF, 0xAFF, 0xBFF, 0x2FFF0, 0x2FFF1)  # pooling, LRN, resampling
_ALGORITHMS += (*range(0x100, 0x107),)  # eltwise whose backward pass reads dst
_ALGORITHMS += (0x1, 0xA)  # direct convolution and deconvolution
_FILES = ("libdnnl.so.3", "libdnnl.3.dylib")


class Handle(c_void_p):
    """An opaque oneDNN object."""


class _Argument(ctypes.Structure):
    _fields_ = (("index", c_int), ("memory", c_void_p))


def find_library() -> str | None:
    """TILEWORK_ONEDNN names the library or its prefix; without it, look where it is usually installed."""
    if named := os.environ.get("TILEWORK_ONEDNN"):
        return _first_file([Path(named), *_under(named)])
    prefixes = filter(None, (sys.prefix, os.environ.get("CONDA_PREFIX")))
    installed = _first_file(file for prefix in prefixes for file in _under(prefix))
    return installed or ctypes.util.find_library("dnnl")


def _under(prefix: str) -> list[Path]:
    return [Path(prefix, folder, file) for folder in ("lib", "lib64", ".") for file in _FILES]


def _first_file(candidates: Iterable[Path]) -> str | None:
    return next((str(file.absolute()) for file in candidates if file.is_file()), None)


class Dnnl:
    """The loaded library, with one CPU engine and stream."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        major, minor, patch = self._function("version", ctypes.POINTER(c_int))()[:3]
        if major != 3:
            raise Unimplemented(f"{path} is oneDNN {major}, not 3")
        self.version = f"{major}.{minor}.{patch}"
        self.engine = self.create("engine", "engine_create", _CPU, ctypes.c_size_t(0))
        self.stream = self.create("stream", "stream_create", self.engine, _IN_ORDER)

        # The library can name its own constants, which spares a copy of its headers.
        self.types = self._constants("dt", range(1, 13))
        self.algorithms = self._constants("alg_kind", _ALGORITHMS)
        self.fpmath_modes = self._constants("fpmath_mode", range(5))
        spell = self._function("fmt_tag2str", c_char_p)
        tags = itertools.takewhile(
            lambda tag: not spell(tag).endswith((b"last", b"fmt_tag")), itertools.count()
        )
        self._tags = self._constants("fmt_tag", tags)

    def call(self, function: str, *arguments: object) -> None:
        if status := self._function(function, c_int)(*arguments):
            message = f"dnnl_{function}: {self._function('status2str', c_char_p)(status).decode()}"
            raise Unimplemented(message) if status in _REFUSALS else RuntimeError(message)

    def has(self, function: str) -> bool:
        return hasattr(self._library, f"dnnl_{function}")

    def foreign(self, function: str, *arguments: object) -> partial[int]:
        """A call to be timed, which only returns its status."""
        return partial(self._function(function, c_int), *arguments)

    def create(self, kind: str, function: str, *arguments: object) -> Handle:
        """An object that is destroyed with its handle."""
        handle = Handle()
        self.call(function, byref(handle), *arguments)
        return self.own(kind, handle)

    def own(self, kind: str, handle: Handle) -> Handle:
        weakref.finalize(handle, self.call, f"{kind}_destroy", c_void_p(handle.value))
        return handle

    def memory_desc(self, shape: Sequence[int], dtype: str, layout: str | Sequence[int]) -> Handle:
        """`layout` is a tag, or strides in elements."""
        if dtype not in self.types or (isinstance(layout, str) and layout not in self._tags):
            raise Unimplemented(f"oneDNN has no {dtype} {layout}")
        form, value = ("tag", self._tags[layout]) if isinstance(layout, str) else ("strides", c_dims(layout))
        function = f"memory_desc_create_with_{form}"
        return self.create("memory_desc", function, len(shape), c_dims(shape), self.types[dtype], value)

    def memory(self, desc: Handle, address: int | None = None) -> Handle:
        data = _ALLOCATE if address is None else c_void_p(address)
        return self.create("memory", "memory_create", desc, self.engine, data)

    def primitive_desc(self, kind: str, *arguments: object) -> Handle:
        return self.create("primitive_desc", f"{kind}_primitive_desc_create", *arguments)

    def reorder_desc(self, src: Handle, dst: Handle, attr: Handle | None = None) -> Handle:
        return self.primitive_desc("reorder", src, self.engine, dst, self.engine, attr)

    def reorder(self, descs: tuple[Handle, Handle], src: Handle, dst: Handle) -> None:
        self.bind(self.reorder_desc(*descs), {SRC: src, DST: dst})()

    def implementation(self, pd: Handle) -> str:
        name = c_char_p()
        self.call("primitive_desc_query", pd, _QUERY_IMPLEMENTATION, 0, byref(name))
        return (name.value or b"").decode()

    def argument_desc(self, pd: Handle, index: int) -> Handle:
        """The layout that `pd` has settled on, valid for as long as `pd` is."""
        desc: Handle = self._function("primitive_desc_query_md", Handle)(pd, _QUERY_ARGUMENT, index)
        return desc

    def nbytes(self, desc: Handle) -> int:
        return int(self._function("memory_desc_get_size", ctypes.c_size_t)(desc))

    def equal(self, a: Handle, b: Handle) -> bool:
        return bool(self._function("memory_desc_equal", c_int)(a, b))

    def bind(self, pd: Handle, memories: Mapping[int, Handle]) -> partial[int]:
        """One foreign call with all its arguments built. A CPU stream has finished when it returns."""
        primitive = self.create("primitive", "primitive_create", pd)
        arguments = (_Argument * len(memories))(*itertools.starmap(_Argument, memories.items()))
        arguments.memories = memories  # type: ignore[attr-defined]  # the array holds only their addresses
        return self.foreign("primitive_execute", primitive, self.stream, len(memories), arguments)

    def _function(self, name: str, result: Any) -> Any:
        function = getattr(self._library, f"dnnl_{name}")
        function.restype = result
        return function

    def _constants(self, kind: str, values: Iterable[int]) -> dict[str, int]:
        spell = self._function(f"{kind}2str", c_char_p)
        return {spell(value).decode(): value for value in values}


def c_handles(handles: Sequence[Handle]) -> "ctypes.Array[c_void_p]":
    return (c_void_p * len(handles))(*handles)


def c_dims(values: Sequence[int]) -> "ctypes.Array[c_int64]":
    return (c_int64 * len(values))(*values)
