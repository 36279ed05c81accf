"""Tilework's own operators, `torch.ops.tilework`, for work that ATen cannot keep whole in a trace."""

from collections.abc import Callable
from typing import Any

import torch

LIBRARY = torch.library.Library("tilework", "FRAGMENT")


def define(schema: str, run: Callable[..., Any], new_results: Callable[..., Any]) -> None:
    """`run` serves a graph that is left to PyTorch. `new_results` gives empty tensors, for tracing."""
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, run, "CPU")
    LIBRARY.impl(name, new_results, "Meta")
