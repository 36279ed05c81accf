"""Compiles small traced functions and calls them on NumPy arrays."""

import ctypes

import numpy as np
from jit.emulation import EMULATED, emulate

from tilework import jit
from tilework.expr import operand
from tilework.layout import data_type, s64


def run(target, trace, *args):
    """Calls `trace` as a kernel. Arrays arrive as pointers, and ints as 64-bit values."""
    if target in EMULATED:
        return emulate(target, trace, *args)
    kinds = [jit.Pointer if isinstance(arg, np.ndarray) else s64 for arg in args]
    with jit.tracing(target) as module:
        jit.function("kernel", *kinds)(trace)
    library = jit.Library(jit.machine_code(module))
    kernel = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(args)))(library.address("kernel"))
    return kernel(*(arg.ctypes.data if isinstance(arg, np.ndarray) else arg for arg in args))


def map_arrays(target, function, *arrays, dtype=np.float32, lanes=None):
    """`function` of each vector of the arrays, which have one length."""
    lanes, size = lanes or target.lanes, len(arrays[0])
    padded = [np.resize(array, jit.round_up(size, lanes)) for array in arrays]
    result = np.empty(len(padded[0]), dtype)

    def trace(output, *inputs):
        for i in jit.loop(0, size, lanes):
            vectors = [
                (pointer + i * array.itemsize).load(data_type(array.dtype), lanes)
                for pointer, array in zip(inputs, arrays, strict=True)
            ]
            (output + i * result.itemsize).store(function(*vectors))

    run(target, trace, result, *padded)
    return result[:size]


def map_formula(target, formula, *arrays, lanes=None):
    def evaluate(*vectors):
        return jit.evaluate(formula, {operand(i): v for i, v in enumerate(vectors)}, vectors[0].lanes)

    return map_arrays(target, evaluate, *arrays, lanes=lanes)
