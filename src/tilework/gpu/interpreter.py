"""GPUs in Triton's interpreter, for testing without one. `TRITON_INTERPRET=1` chooses them.

The interpreter holds bf16 and 8-bit floats as integers and computes wrongly with them, and lacks libdevice.
It is mended here, so that the kernels that it runs are the very ones that are compiled.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import mangle_type

from tilework.errors import InvalidArguments
from tilework.gpu import launch
from tilework.gpu.device import Device
from tilework.gpu.memory import DeviceMemory
from tilework.gpu.target import H100
from tilework.runtime.engine import Event, Stream
from tilework.runtime.steps import Step

_NARROW = {
    tl.bfloat16: ml_dtypes.bfloat16,
    tl.float8e4nv: ml_dtypes.float8_e4m3fn,
    tl.float8e5: ml_dtypes.float8_e5m2,
}
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "fmod", "rint", "trunc", "pow")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
}

_lock = threading.Lock()  # the interpreter patches `triton.language` while it runs


def _numbers(handle: Any) -> NDArray[Any]:
    narrow = _NARROW.get(handle.dtype.scalar)
    data: NDArray[Any] = handle.data.view(narrow).astype(np.float32) if narrow else handle.data
    return data


def _handle(numbers: NDArray[Any], dtype: Any) -> Any:
    if dtype not in _NARROW:
        return TensorHandle(numbers.astype(interpreter._get_np_dtype(dtype)), dtype)
    if dtype.is_fp8():  # as the hardware does
        largest = 448 if dtype == tl.float8e4nv else 57344
        numbers = np.clip(numbers, -largest, largest)
    return TensorHandle(
        numbers.astype(np.float32).astype(_NARROW[dtype]).view(interpreter._get_np_dtype(dtype)), dtype
    )


def _elementwise(function: Callable[..., Any], *args: Any) -> Any:
    result = _handle(function(*(arg.handle.data.astype(np.float64) for arg in args)), tl.float32)
    is_block = any(arg.type.is_block() for arg in args)
    return tl.tensor(result, tl.block_type(tl.float32, list(result.data.shape)) if is_block else tl.float32)


@functools.cache
def _mend() -> None:
    builder = interpreter.interpreter_builder
    binary_op, patch_and_call = builder.binary_op, interpreter.InterpretedFunction.__call__

    def call(function: Any, *args: Any, **keywords: Any) -> Any:
        """Our launches patch the language once. Doing so at each call would take most of their time."""
        if _lock.locked():
            return function.rewrite()(*args, **keywords)
        return patch_and_call(function, *args, **keywords)

    def cast(source: Any, to: Any, rounding: object = None) -> Any:
        return _handle(_numbers(source), to.scalar)

    def binary(a: Any, b: Any, op: Callable[..., Any]) -> Any:
        if a.dtype.scalar not in _NARROW:
            return binary_op(a, b, op)
        result = op(_numbers(a), _numbers(b))
        return TensorHandle(result, tl.int1) if result.dtype == bool else _handle(result, a.dtype.scalar)

    def dot(a: Any, b: Any, total: Any, *precision: object) -> Any:
        products = _numbers(a).astype(np.float64) @ _numbers(b).astype(np.float64)
        return TensorHandle(products.astype(total.data.dtype) + total.data, total.dtype.scalar)

    interpreter.InterpretedFunction.__call__ = call
    builder.cast_impl = builder.create_fp_to_fp = cast
    builder.options = replace(builder.options, sanitize_overflow=False)  # as when it compiles
    builder.binary_op, builder.create_dot = binary, dot
    builder.get_bf16 = lambda value: _handle(np.array([value]), tl.bfloat16)
    for name, function in _LIBDEVICE.items():
        setattr(libdevice, name, functools.partial(_elementwise, function))


def _argument(item: Any) -> Any:
    if isinstance(item, launch.Pointer):
        kind = tl.str_to_ty(mangle_type(item), None)
        return tl.tensor(TensorHandle(np.array([item.data_ptr()], np.uint64), kind), kind)
    if isinstance(item, tuple):
        return getattr(type(item), "_make", tuple)(map(_argument, item))
    if type(item) is int and 2**31 <= item < 2**32:  # which the interpreter would take as unsigned
        return tl.tensor(TensorHandle(np.array([item], np.int64), tl.int64), tl.int64)
    return item


class InterpretedDevice(Device):
    """It plans as an H100 does. Its memory is the host's, in tensors of a class that names the device."""

    def __init__(self, index: int) -> None:
        super().__init__(index, H100, torch.device("cpu"))
        self._tensor_type = type("InterpretedTensor", (torch.Tensor,), {"gpu_index": index})
        _mend()

    @property
    def name(self) -> str:
        return "Triton's interpreter"

    def own(self, tensor: Any) -> Any:
        return tensor.as_subclass(self._tensor_type)

    def share(self, source: Any) -> DeviceMemory:
        if isinstance(source, torch.Tensor) and source.is_cuda:  # whose address the host cannot follow
            raise InvalidArguments("Triton's interpreter cannot read a CUDA tensor: unset TRITON_INTERPRET")
        return super().share(source)

    def launch(self, steps: Sequence[Step], addresses: Mapping[str, int], owners: Sequence[Any]) -> None:
        launch.addresses.set(addresses)
        with _lock, np.errstate(all="ignore"), ExitStack() as stack:
            stack.callback(interpreter._patch_lang(tl.sum.fn).restore)  # for Triton's own library
            for each in map(launch.launch_of, steps):
                arguments = (a if name.isupper() else _argument(a) for name, a in each.arguments.items())
                each.kernel.function[each.grid](*arguments)

    def stream(self, native: Any) -> None:
        if native is not None:
            raise InvalidArguments(f"an interpreted GPU has no native streams, got {native!r}")

    def submit(self, run: Callable[[], object], stream: Stream | None, after: Sequence[Event]) -> None:
        run()

    def synchronize(self) -> None:
        pass
