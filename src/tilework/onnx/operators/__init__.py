"""The operators that are translated directly. Others are expanded from their bodies in the standard."""

from tilework.onnx.operators import (  # noqa: F401 (each registers its own)
    attention,
    control,
    elementwise,
    images,
    indexing,
    norms,
    products,
    quantization,
    recurrent,
    reductions,
    shapes,
    signals,
    transformers,
)
from tilework.onnx.operators.registry import OPERATORS, objections

__all__ = ["OPERATORS", "objections"]
