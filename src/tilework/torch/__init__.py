"""Tilework for PyTorch models: `torch.compile(model, backend="tilework")`, and `optimize` for inference."""

from tilework.torch.comparison import compare
from tilework.torch.optimized import optimize
from tilework.torch.reports import report

__all__ = ["compare", "optimize", "report"]
