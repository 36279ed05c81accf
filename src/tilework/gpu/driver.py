"""Launches through CUDA's driver. Triton's own launcher converts every argument anew, which is slow."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import byref, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any

from tilework.errors import OutOfMemory

_SCALARS = {"i32": c_int32, "i64": c_int64, "u64": c_uint64, "fp32": c_float}
_SCRATCH_POINTERS = 2  # Triton ends each kernel's parameters with these, and ours use neither
_OUT_OF_MEMORY = 2
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_MAP_BYTES = 128
_MAP_TYPES = {1: 0, 2: 1, 4: 2}  # unsigned, by size: copies need no more
_L2_PROMOTION_128_BYTES = 2


class _Attribute(ctypes.Structure):
    """`CUlaunchAttribute`."""

    _fields_ = (("id", c_uint32), ("value", c_uint64 * 8))


class _Config(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        ("grid", c_uint32 * 3),
        ("threads", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint32),
    )


@functools.cache
def library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise (OutOfMemory if status == _OUT_OF_MEMORY else RuntimeError)(
            f"CUDA error {status}: {(text.value or b'unknown').decode()}"
        )


class Context:
    """The primary context of a device, which PyTorch uses too."""

    def __init__(self, index: int) -> None:
        self._cuda, self._handle, self._current, device = library(), c_void_p(), c_void_p(), c_int32()
        _check(self._cuda.cuDeviceGet(byref(device), index))
        _check(self._cuda.cuDevicePrimaryCtxRetain(byref(self._handle), device))
        self._ask = functools.partial(self._cuda.cuCtxGetCurrent, byref(self._current))

    def is_current(self) -> bool:
        """It is not in a thread that has yet to use CUDA, or that has chosen another device."""
        self._ask()
        return self._current.value == self._handle.value

    @contextmanager
    def entered(self) -> Iterator[None]:
        _check(self._cuda.cuCtxPushCurrent_v2(self._handle))
        try:
            yield
        finally:
            self._cuda.cuCtxPopCurrent_v2(byref(c_void_p()))


def _tensor_map(descriptor: Any, layout: Mapping[str, Any]) -> Any:
    """The `CUtensorMap` for one of Triton's descriptors, with the box and swizzle that the compiler chose."""
    room = ctypes.create_string_buffer(2 * _MAP_BYTES)
    tensor_map = (ctypes.c_char * _MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % _MAP_BYTES)
    rank, itemsize = len(descriptor.shape), layout["elem_size"]
    status = library().cuTensorMapEncodeTiled(
        tensor_map,
        _MAP_TYPES[itemsize],
        rank,
        c_void_p(descriptor.base.data_ptr()),
        (c_uint64 * rank)(*descriptor.shape[::-1]),
        (c_uint64 * rank)(*[stride * itemsize for stride in descriptor.strides[-2::-1]]),
        (c_uint32 * rank)(*layout["block_size"][::-1]),
        (c_uint32 * rank)(*[1] * rank),
        0,  # no interleaving
        layout["swizzle"],
        _L2_PROMOTION_128_BYTES,
        0,  # zeros beyond the bounds
    )
    _check(status)
    return tensor_map


def _leaves(kinds: Any, values: Any) -> Iterator[tuple[str, Any]]:
    """The arguments that were not compiled in, with Triton's names for their types."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _leaves(kind, value)
        elif kind != "constexpr":
            yield kind, value


class Function:
    """A loaded kernel with its grid and parameters. Launches rewrite the addresses, so they take turns."""

    def __init__(self, compiled: Any, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        facts = compiled.metadata
        layouts = iter(facts.tensordesc_meta or ())
        self.parameters = list[Any]()
        self._pointers, self._maps = list[tuple[Any, str, int]](), list[tuple[Any, Any]]()
        for kind, value in _leaves(compiled.src.signature.values(), arguments):
            if kind.startswith("*"):
                self.parameters.append(self._address_of(value))
            elif kind.startswith("tensordesc"):
                self._maps.append((_tensor_map(value, next(layouts)), self._address_of(value.base)))
                self.parameters += self._maps[-1][0], *map(c_int32, value.shape), *map(c_int64, value.strides)
            else:
                self.parameters.append(_SCALARS[kind](value))
        self.parameters += [c_void_p()] * _SCRATCH_POINTERS

        overlap = _Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
        self._config = _Config(
            tuple(grid),
            (32 * facts.num_warps, 1, 1),
            facts.shared,
            None,
            ctypes.pointer(overlap),
            facts.launch_pdl,
        )
        compiled[grid]  # loads it
        self._compiled, self._cuda = compiled, library()
        table = (c_void_p * len(self.parameters))(*map(ctypes.addressof, self.parameters))
        self._launch = functools.partial(
            self._cuda.cuLaunchKernelEx, byref(self._config), c_void_p(compiled.function), table, None
        )

    def _address_of(self, pointer: Any) -> Any:
        self._pointers.append((cell := c_void_p(), pointer.buffer, pointer.offset))
        return cell

    def launch(self, addresses: Mapping[str, int], stream: int) -> None:
        for cell, buffer, offset in self._pointers:
            cell.value = addresses[buffer] + offset
        for tensor_map, cell in self._maps:
            _check(self._cuda.cuTensorMapReplaceAddress(tensor_map, cell))
        self._config.stream = stream
        if status := self._launch():
            _check(status)
