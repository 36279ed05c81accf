"""Comparing an array function with PyTorch's in float64."""

import numpy as np
import torch
from guard import guarded

TOLERANCES = {"float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}


def normal(*shape, dtype=np.float32, seed=0):
    """Random numbers that end at a guard page."""
    return guarded(np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype))


def channels_last(x, side="end"):
    return np.moveaxis(guarded(np.moveaxis(x, 1, -1), side), -1, 1)


def exact(item):
    return torch.from_numpy(item.astype(np.float64)) if isinstance(item, np.ndarray) else item


def assert_agrees(got, function, *args, **keywords):
    """`got` is what `function` gives for float64 tensors of the arrays among `args`."""
    expected, tolerance = function(*map(exact, args), **keywords).numpy(), TOLERANCES[got.dtype.name]
    assert got.shape == expected.shape
    np.testing.assert_allclose(got.astype(np.float64), expected, rtol=tolerance, atol=tolerance)
