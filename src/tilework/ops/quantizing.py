"""`tw.quantize` and `tw.dequantize`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilework.layout import (
    DataTypeLike,
    MemoryDesc,
    bf16,
    e8m0,
    f32,
    s4,
    s8,
    u4,
    u8,
)
from tilework.ops.quantized import (
    MICROSCALED,
    Activations,
    QuantizedWeight,
    check_format,
    code_type,
    read_numbers,
)
from tilework.ops.reorder import reorder
from tilework.primitives.kinds.formulas import Reorder
from tilework.runtime import slabs
from tilework.runtime.calls import Operand
from tilework.runtime.engine import engine_of
from tilework.runtime.interop import Array
from tilework.runtime.memory import Memory
from tilework.specs.attr import Attr
from tilework.specs.checks import Checks
from tilework.specs.post_ops import Eltwise, PostOp
from tilework.specs.quantization import Scales, ZeroPoints

_MX_GROUP = 32


def _convert(
    src: Array,
    dst: Array,
    side: str,
    group_size: int | None,
    *values: NDArray[Any] | None,
    post_ops: Iterable[PostOp] = (),
) -> None:
    """A reorder of weights [out, in] whose `side` has these scales and zero points."""
    quantization, arrays = [], {"src": src, "dst": dst}
    for kind, array in zip((Scales, ZeroPoints), values, strict=True):
        if array is not None:
            by_output, by_group = (int(size != 1) for size in array.shape)
            groups = (1, group_size or 1) if by_group else ()
            quantization.append((side, kind(by_output | by_group << 1, groups, array.dtype)))
            arrays[f"{side}_{kind.field}"] = array
    src_desc, dst_desc = (Operand.of("reorder", "weight", array).desc for array in (src, dst))
    Reorder(src_desc, dst_desc, Attr.quantized(quantization, post_ops=post_ops)).create().execute(**arrays)


def quantize(
    weight: Array,
    dtype: DataTypeLike = "int8",
    *,
    group_size: int | None = None,
    symmetric: bool = True,
    activations: Activations = None,
) -> QuantizedWeight:
    """Quantises weights [out, in] for `linear`, to "int8", "int4", "f8_e4m3", "f8_e5m2" or "f4_e2m1".

    "mxfp4", "mxfp8" and "mxfp8_e5m2" are such floats with a power of two as the scale of each 32 inputs.

    Each output has a scale, or one for each `group_size` inputs; the last group may be short. Unless
    `symmetric`, it has a zero point too. With `activations="int8"`, `linear` quantises each row of its
    input in the same groups and multiplies integers. By default rows keep their precision.
    """
    from tilework.ops.calibration import calibrate, ceiling

    if (engine := engine_of(weight)).device:  # the scales are found on the CPU
        plain = Memory(Operand.on_any_engine("quantize", "weight", weight).desc.with_layout(None))
        reorder(weight, plain)
        on_cpu = quantize(plain, dtype, group_size=group_size, symmetric=symmetric, activations=activations)
        return on_cpu.to(engine)
    fail, memory = Checks("quantize").fail, read_numbers("quantize", "weight", weight)
    microscaled = MICROSCALED.get(dtype) if isinstance(dtype, str) else None
    stored = microscaled or code_type("quantize", dtype, None)
    group_size = _MX_GROUP if microscaled and group_size is None else group_size
    check_format("quantize", memory.desc.shape, stored, group_size, activations)
    if not memory.desc.dtype.is_float:
        fail(f"weight must be of a floating type, got {memory.desc.dtype}")
    if stored.kind == "uint" or (stored.is_float and not symmetric):
        fail(f"{dtype!r} with symmetric={symmetric} is not offered: only int8 and int4 can have zero points")
    stored = stored if symmetric else {s8: u8, s4: u4}[stored]
    floats = memory.numpy() if memory.desc.is_plain else reorder(memory)
    (outputs, inputs), group = floats.shape, min(group_size or floats.shape[1], floats.shape[1])

    # bf16 has the range of f32, at half the traffic.
    scale_type = e8m0 if microscaled else bf16 if group < inputs else f32
    found = calibrate(floats, stored, group, scale_type) if floats.size else np.ones((2, outputs, 1), "f4")
    scales = reorder(found[0], out_dtype=scale_type)
    zero_points = None if symmetric else reorder(found[1], out_dtype=u8)
    desc = MemoryDesc(floats.shape, stored)
    codes = Memory(desc, slabs.allocate(desc.nbytes, briefly=True))
    most = ceiling(stored, scale_type)
    _convert(floats, codes, "dst", group, scales, zero_points, post_ops=[Eltwise("clip", -most, most)])
    return QuantizedWeight(codes, scales, zero_points, group_size=group_size, activations=activations)


def dequantize(weight: QuantizedWeight, dtype: DataTypeLike = "float32") -> NDArray[Any]:
    """The numbers that quantised weights stand for, as a new array [out, in]."""
    check = Checks("dequantize")
    if not isinstance(weight, QuantizedWeight):
        check.fail(f"expected a QuantizedWeight, got a {type(weight).__name__}")
    if not (wanted := check.dtype("dtype", dtype)).is_float:
        check.fail(f"dtype must be a floating type, got {wanted}")
    result = np.empty(weight.shape, wanted.numpy)
    _convert(weight.codes, result, "src", weight.group_size, weight.scales, weight.zero_points)
    return result
