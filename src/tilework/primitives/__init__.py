"""oneDNN's primitive model in Python's idiom, for framework authors: describe, create, execute or bind."""

from tilework.primitives.descriptor import PrimitiveDesc
from tilework.primitives.formula_kinds import (
    Binary,
    Concat,
    Eltwise,
    Embedding,
    Prelu,
    Reduction,
    Rotary,
    Shuffle,
    Softmax,
    Sum,
)
from tilework.primitives.kinds import Attention, InnerProduct, Matmul, Reorder
from tilework.primitives.norm_kinds import BatchNorm, GroupNorm, LayerNorm, RmsNorm
from tilework.primitives.primitive import Primitive

__all__ = [
    "Attention",
    "BatchNorm",
    "Binary",
    "Concat",
    "Eltwise",
    "Embedding",
    "GroupNorm",
    "InnerProduct",
    "LayerNorm",
    "Matmul",
    "Prelu",
    "Primitive",
    "PrimitiveDesc",
    "Reduction",
    "Reorder",
    "RmsNorm",
    "Rotary",
    "Shuffle",
    "Softmax",
    "Sum",
]
