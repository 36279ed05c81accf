"""What the elements of a tensor are and where they lie: data types, memory descriptors and loop nests."""

from tilework.layout.boxes import Axis, Box, boxes, merge_axes, padding_boxes
from tilework.layout.desc import MemoryDesc
from tilework.layout.dtypes import (
    DataType,
    DataTypeLike,
    bf16,
    boolean,
    data_type,
    f8_e4m3,
    f8_e5m2,
    f16,
    f32,
    s4,
    s8,
    s16,
    s32,
    s64,
    u4,
    u8,
)
from tilework.layout.geometry import RUNTIME

__all__ = [
    "RUNTIME",
    "Axis",
    "Box",
    "DataType",
    "DataTypeLike",
    "MemoryDesc",
    "bf16",
    "boolean",
    "boxes",
    "data_type",
    "f8_e4m3",
    "f8_e5m2",
    "f16",
    "f32",
    "merge_axes",
    "padding_boxes",
    "s4",
    "s8",
    "s16",
    "s32",
    "s64",
    "u4",
    "u8",
]
