"""Guarded memory objects, filled and read through the NumPy model of layouts."""

import numpy as np
from guard import guarded
from layout import model

import tilework as tw
from tilework.primitives import dispatch
from tilework.runtime.calls import Operand
from tilework.runtime.gate import gated


def laid_out(values, tag):
    """The buffer that holds `values` under a letter tag, with zeros as padding."""
    numbers = model.pack(values.shape, tag)
    return np.append(values.ravel(), np.zeros(1, values.dtype))[numbers]


def memory_holding(values, tag, side="end"):
    return tw.Memory(tw.MemoryDesc(values.shape, values.dtype, tag), guarded(laid_out(values, tag), side))


def memory_of_nans(desc, side="end"):
    """The padding is NaN too, so that it shows whether it gets zeroed."""
    return tw.Memory(
        desc, guarded(np.full(desc.nbytes // desc.dtype.itemsize, np.nan, desc.dtype.numpy), side)
    )


def buffer_of(memory):
    return memory.data.view(memory.desc.dtype.numpy)


def describe(array):
    return tw.Memory.from_array(array).desc


def run_spec(spec, **arrays):
    """Runs an operation that has no array function, on NumPy arrays by argument name."""
    operands = {name: Operand.of(spec.kind, name, array) for name, array in arrays.items()}
    gated(lambda *_: dispatch.plan(spec).call(spec.kind, operands))(*arrays.values())
