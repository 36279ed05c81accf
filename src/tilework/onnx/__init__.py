"""Runs ONNX models, with ONNX Runtime's interface.

- `loading` checks a model and turns it into a `program`; `files` and `tensors` read its weights.
- `translation` turns instructions into a graph through `operators`, and `folding` follows shapes as they pass
  through tensors.
- `stages` runs the graph. Where an operator needs a value that is computed, one stage ends and the next
  begins.
"""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("tilework.onnx needs the onnx package: pip install 'tilework[onnx]'") from error

from tilework.onnx.session import InferenceSession, ModelMetadata, NodeArg

__all__ = ["InferenceSession", "ModelMetadata", "NodeArg"]
