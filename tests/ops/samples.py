"""Test data, and comparisons of results with float64."""

import ml_dtypes
import numpy as np
from guard import guarded

F32, BF16, F16 = FLOATS = tuple(map(np.dtype, (np.float32, ml_dtypes.bfloat16, np.float16)))


def integers(rng, shape, dtype=F32):
    """Small whole numbers: every type holds them, and f32 sums their products exactly in any order."""
    return guarded(rng.integers(-4, 5, shape).astype(dtype))


def reals(rng, shape, dtype=F32):
    return guarded(rng.standard_normal(shape).astype(dtype))


def nans(shape, dtype=F32):
    return guarded(np.full(shape, np.nan, dtype))


def wide(array):
    return np.asarray(array).astype(np.float64)


def assert_exact(result, expected):
    """`result` is `expected`, rounded once to its type."""
    result = np.asarray(result)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            wide(result), wide(np.asarray(expected).astype(result.dtype)), strict=True
        )


def assert_close(result, expected, tolerance=1e-5):
    np.testing.assert_allclose(wide(result), wide(expected), rtol=tolerance, atol=tolerance, strict=True)


def assert_same_bits(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))
