"""Micro-kernels as C function pointers."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from tilework.runtime.steps import Program


def c_function(program: Program, pointers: int) -> Callable[..., None]:
    """The program's one variant, for ctypes or Numba. It checks nothing, and keeps its code loaded."""
    function: Any = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * pointers)(program.load(0))
    function.program = program
    kept: Callable[..., None] = function
    return kept
