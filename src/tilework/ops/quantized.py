"""`tw.QuantizedWeight`: weights as codes of 8 or 4 bits, with a scale for each output or group."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tilework import jit
from tilework.cpu.gemm.weights import panel_layout
from tilework.cpu.nibbles import BYTES
from tilework.cpu.quantized import codes as layouts
from tilework.errors import InvalidArguments
from tilework.layout import (
    DataType,
    DataTypeLike,
    MemoryDesc,
    data_type,
    f4_e2m1,
    f4_in_byte,
    f8_e4m3,
    f8_e5m2,
    f32,
    s4,
    s8,
    s32,
    u4,
    u8,
)
from tilework.ops.arguments import as_array
from tilework.ops.reorder import reorder
from tilework.ops.weights import Weights, end_to_end
from tilework.runtime import slabs
from tilework.runtime.calls import Operand
from tilework.runtime.engine import Engine
from tilework.runtime.interop import Array
from tilework.runtime.memory import Memory
from tilework.specs.attr import Attr
from tilework.specs.checks import Checks
from tilework.specs.matmul import MatmulSpec
from tilework.specs.post_ops import PostOp
from tilework.specs.quantization import Granularity, Scales, ZeroPoints

Activations = Literal["int8"] | None

_GROUP_UNIT = 8  # the codes that one lane holds at most
MICROSCALED = {"mxfp4": f4_e2m1, "mxfp8": f8_e4m3, "mxfp8_e5m2": f8_e5m2}


class _Format(NamedTuple):
    """All but the numbers. The parts are matmul's arguments, with K first, and lie in one buffer."""

    parts: tuple[tuple[str, MemoryDesc], ...]
    group_size: int | None
    activations: Activations

    def granularity(self, kind: type[Granularity]) -> dict[str, Any]:
        desc = dict(self.parts).get(f"weights_{kind.field}")
        if desc is None:
            return {}
        by_group, by_output = (int(size != 1) for size in desc.shape)
        groups = (self.group_size or 1, 1) if by_group else ()
        return {"weights": kind(by_group | by_output << 1, groups, desc.dtype)}


class _Bytes(MemoryDesc):
    """The buffer's descriptor. It holds the format, because the call gate tells buffers apart by it alone."""

    __slots__ = ("format",)

    def __init__(self, form: _Format) -> None:
        super().__init__((max(desc.span[1] for _, desc in form.parts),), u8)
        self.format = form
        self._key += (form,)


class QuantizedWeight(Weights):
    """Read-only weights [out, in] for `linear`, each of them `scale * (code - zero_point)`.

    `tw.quantize` makes one from floats. The constructor takes numbers that are quantised already:

    - `codes` [out, in] are integers or floats of 8 bits, or of 4: a `Memory`, an array of
      ml_dtypes, or bytes together with `dtype="int4"` or `"uint4"`.
    - `scales` and `zero_points` are one number, one for each output, or [out, groups] with `group_size`.
    - With `activations="int8"`, `linear` quantises its rows too, in the same groups.
    """

    __slots__ = ()
    only_for = "linear"

    def __init__(
        self,
        codes: Array,
        scales: Array,
        zero_points: Array | None = None,
        *,
        group_size: int | None = None,
        activations: Activations = None,
        dtype: DataTypeLike | None = None,
    ) -> None:
        operation = "QuantizedWeight"
        given = {"weights": read_numbers(operation, "codes", codes)}
        stored = code_type(operation, getattr(codes, "dtype", given["weights"].desc.dtype), dtype)
        shape = given["weights"].desc.shape
        check_format(operation, shape, stored, group_size, activations)
        _check_range(given["weights"], stored)
        outputs, inputs = shape
        group_size = int(group_size) if group_size and not 0 < inputs <= group_size else None
        full = outputs, -(-inputs // group_size) if group_size else 1
        given["weights_scales"] = _parameters(Scales, scales, full, stored)
        if zero_points is not None:
            given["weights_zero_points"] = _parameters(ZeroPoints, zero_points, full, stored)

        width = layouts.panel_width(jit.current_target(), outputs, bool(group_size), bool(activations))
        descs = []
        for name, memory in given.items():
            desc = MemoryDesc(memory.desc.shape[::-1], stored if name == "weights" else memory.desc.dtype)
            if name == "weights" or min(desc.shape) > 1:
                depth = layouts.per_word(stored) if name == "weights" else 1
                desc = panel_layout(desc, width, depth)
            descs.append(desc)
        placed, size = end_to_end(descs)
        parts, data = dict(zip(given, placed, strict=True)), slabs.allocate(size)
        for name, desc in parts.items():
            reorder(given[name], Memory(desc.permute((1, 0)), data))
        data.flags.writeable = False
        super().__init__(_Bytes(_Format(tuple(parts.items()), group_size, activations)), data)

    @property
    def _format(self) -> _Format:
        assert isinstance(self.desc, _Bytes)
        return self.desc.format

    @property
    def arguments(self) -> dict[str, Memory]:
        """The codes [in, out], scales and zero points, by the names that `spec` gives them."""
        return {name: Memory(desc, self._handle) for name, desc in self._format.parts}

    def spec(
        self,
        src: MemoryDesc,
        dst: MemoryDesc,
        bias: MemoryDesc | None = None,
        post_ops: Iterable[PostOp] = (),
    ) -> MatmulSpec:
        """The descriptor of `dst = post_ops(src @ self.T + bias)`."""
        form, parts = self._format, dict(self._format.parts)
        attr = Attr(
            post_ops,
            scales=form.granularity(Scales),
            zero_points=form.granularity(ZeroPoints),
            quantize_src=(form.group_size or "row") if form.activations and src.dtype.is_float else None,
        )
        return MatmulSpec(attr, src=src, weights=parts["weights"], bias=bias, dst=dst).replace(**parts)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._format.parts[0][1].shape[::-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the codes."""
        return self._format.parts[0][1].dtype.numpy

    @property
    def group_size(self) -> int | None:
        return self._format.group_size

    @property
    def activations(self) -> Activations:
        return self._format.activations

    def _plain(self, name: str) -> NDArray[Any]:
        desc = dict(self._format.parts)[name].permute((1, 0))
        plain: NDArray[Any] = reorder(Memory(desc, self._handle), out_dtype=BYTES.get(desc.dtype))
        return plain

    @property
    def codes(self) -> NDArray[Any]:
        """A copy [out, in], with a byte for each."""
        return self._plain("weights")

    @property
    def scales(self) -> NDArray[Any]:
        """A copy [out, groups]. An axis along which they are all one has length 1."""
        return self._plain("weights_scales")

    @property
    def zero_points(self) -> NDArray[Any] | None:
        return self._plain("weights_zero_points") if self._format.granularity(ZeroPoints) else None

    def to(self, engine: Engine) -> QuantizedWeight:
        """These weights on `engine`, for `linear` with rows that lie there."""
        from tilework.ops.placed import PlacedWeight

        if not isinstance(engine, Engine):
            raise InvalidArguments(f"QuantizedWeight.to: expected an Engine, got {engine!r}")
        if engine == self.engine:
            return self
        if engine.device:
            return PlacedWeight(self, engine)
        rebuild, numbers = self.__reduce__()
        return cast(QuantizedWeight, rebuild(*numbers))

    def __reduce__(self) -> tuple[Any, ...]:
        options: dict[str, Any] = {
            "group_size": self.group_size,
            "activations": self.activations,
            "dtype": self.dtype,
        }
        return functools.partial(QuantizedWeight, **options), (self.codes, self.scales, self.zero_points)

    def __repr__(self) -> str:
        options = f"group_size={self.group_size} activations={self.activations}"
        return f"<QuantizedWeight {'x'.join(map(str, self.shape))}:{self.dtype} {options}>"


def read_numbers(operation: str, label: str, array: Array) -> Memory:
    if isinstance(array, np.ndarray) and array.dtype.name in (s4.numpy_name, u4.numpy_name):
        array = array.astype(BYTES[data_type(array.dtype)].numpy)
    return Operand.of(operation, label, array).memory


def code_type(operation: str, given: DataTypeLike, wanted: DataTypeLike | None) -> DataType:
    try:
        dtype = data_type(given if wanted is None else wanted)
    except InvalidArguments:
        dtype = f32
    dtype = f4_e2m1 if dtype is f4_in_byte else dtype
    if dtype not in layouts.CODES:
        known = ", ".join(dtype.numpy_name for dtype in layouts.CODES)
        known += "".join(f", {name}" for name in MICROSCALED if operation == "quantize")
        raise InvalidArguments(f"{operation}: codes must be one of {known}, got {wanted or given!r}")
    return dtype


def check_format(
    operation: str, shape: tuple[int, ...], codes: DataType, group_size: int | None, activations: Activations
) -> None:
    fail = Checks(operation).fail
    if len(shape) != 2:
        fail(f"weights must have the two axes [out, in], got the shape {shape}")
    if group_size is not None and not (
        isinstance(group_size, numbers.Integral)
        and group_size > 0
        and (group_size % _GROUP_UNIT == 0 or group_size >= shape[1])
    ):
        fail(f"group_size must be a positive multiple of {_GROUP_UNIT}, got {group_size!r}")
    if not (activations is None or (isinstance(activations, str) and activations == "int8")):
        fail(f"activations must be None or 'int8', got {activations!r}")
    if activations and codes.is_float:
        fail(f"activations='int8' needs integer weights, got {codes}")


def _check_range(codes: Memory, stored: DataType) -> None:
    """Codes of another type must keep their values."""
    if codes.desc.dtype is stored or (codes.desc.dtype, stored) == (f4_in_byte, f4_e2m1):
        return
    fail = Checks("QuantizedWeight").fail
    if stored.is_float or codes.desc.dtype not in (s8, u8) or not codes.desc.is_plain:
        fail(f"codes of {codes.desc} cannot be stored as {stored}")
    (low, high), values = stored.limits, codes.numpy()
    if values.size and not low <= int(values.min()) <= int(values.max()) <= high:
        fail(f"codes of {stored} go from {low} to {high}, got {values.min()} to {values.max()}")


def _parameters(kind: type[Granularity], given: Array, full: tuple[int, int], codes: DataType) -> Memory:
    """Scales or zero points as a matrix that broadcasts to `full`, [out, groups]."""
    fail = Checks("QuantizedWeight").fail
    if isinstance(given, np.generic) and given.itemsize < 8:
        given = np.asarray(given)
    elif kind is ZeroPoints and isinstance(given, numbers.Integral):
        if not s32.limits[0] <= int(given) <= s32.limits[1]:
            fail(f"a zero point must fit in 32 bits, got {given}")
        given = np.array(given, np.int32)
    memory = read_numbers("QuantizedWeight", kind.field, as_array(given))
    desc = memory.desc
    if desc.dtype.name not in kind.types or (kind is ZeroPoints and codes.is_float):
        fail(f"{kind.field} of {desc.dtype} do not suit codes of {codes}")
    shape = (*desc.shape, 1, 1)[:2]
    if desc.ndim > 2 or any(size not in (1, wanted) for size, wanted in zip(shape, full, strict=True)):
        fail(f"{kind.field} of shape {desc.shape} do not broadcast to [out, groups] = {full}")
    return Memory.from_array(reorder(memory, out_dtype=BYTES.get(desc.dtype)).reshape(shape))
