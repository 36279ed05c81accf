"""oneDNN Graph's operations between real numbers and codes."""

import math
from typing import Literal, TypeAlias

import numpy as np

from tilework.errors import InvalidArguments
from tilework.graph import build
from tilework.graph.api.schema import Builder, Floats, Ints
from tilework.graph.nodes import Node, describe
from tilework.layout import DataType, s32

Granularity: TypeAlias = Literal["per_tensor", "per_channel", "per_group"]


def _coded(
    is_encoding: bool, dtype: DataType, src: Node, scales: Node, zps: Node | None, *where: int
) -> Node:
    """`where` is the axis that the parameters vary along, and the length of its blocks."""
    if not where and any(values.size != 1 for values in (scales, zps) if values):
        raise InvalidArguments(f"per_tensor takes one scale and one zero point, got {scales.size} scales")
    return (build.quantize if is_encoding else build.dequantize)(src, scales, zps, dtype, *where)


def _static(is_encoding: bool) -> Builder:
    def builder(
        dtype: DataType,
        src: Node,
        *,
        scales: Floats,
        zps: Ints = (),
        qtype: Literal["per_tensor", "per_channel"] = "per_tensor",
        axis: int = 1,
    ) -> Node:
        factors = build.constant(np.array(scales, np.float32))
        offsets = build.convert(build.constant(np.array(zps, np.int64)), s32) if any(zps) else None
        return _coded(is_encoding, dtype, src, factors, offsets, *[axis] * (qtype == "per_channel"))

    return builder


def _repeated(values: Node, counts: Ints) -> Node:
    spaced = build.reshape(values, [n for size in values.shape for n in (size, 1)])
    pairs = [*zip(values.shape, counts, strict=True)]
    return build.reshape(build.expand(spaced, [n for pair in pairs for n in pair]), [*map(math.prod, pairs)])


def _dynamic(is_encoding: bool) -> Builder:
    def builder(
        dtype: DataType,
        src: Node,
        scales: Node,
        zps: Node | None = None,
        *,
        qtype: Granularity = "per_tensor",
        axis: int = 1,
        group_shape: Ints = (),
    ) -> Node:
        if qtype != "per_group":
            return _coded(is_encoding, dtype, src, scales, zps, *[axis] * (qtype == "per_channel"))
        if not 0 < len(group_shape) == src.ndim == scales.ndim or min(group_shape) < 1:
            raise InvalidArguments(
                f"groups {group_shape} and scales {describe(scales.shape)} do not fit {describe(src.shape)}"
            )
        axis = group_shape.index(max(group_shape))
        others = (*group_shape[:axis], 1, *group_shape[axis + 1 :])
        zps = _repeated(zps, others) if zps and zps.ndim == src.ndim else zps
        return _coded(is_encoding, dtype, src, _repeated(scales, others), zps, axis, group_shape[axis])

    return builder


BUILDERS: dict[str, Builder] = {
    "Quantize": _static(is_encoding=True),
    "Dequantize": _static(is_encoding=False),
    "DynamicQuantize": _dynamic(is_encoding=True),
    "DynamicDequantize": _dynamic(is_encoding=False),
}
