"""oneDNN's primitive model, for framework authors: describe, create, then execute or bind."""

from tilework.primitives.descriptor import PrimitiveDesc
from tilework.primitives.kinds import InnerProduct, Matmul, Reorder
from tilework.primitives.primitive import Primitive

__all__ = ["InnerProduct", "Matmul", "Primitive", "PrimitiveDesc", "Reorder"]
