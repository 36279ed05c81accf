import numpy as np
import pytest
from jit.kernels import run

from tilework import jit
from tilework.layout import data_type


def rearrange(target, function, rows):
    """Calls `function` on the rows as vectors, and lays the vectors that it returns end to end."""
    dtype, result = data_type(rows.dtype), np.zeros(rows.size * 2, rows.dtype)

    def trace(source, destination):
        vectors = [(source + i * rows.strides[0]).load(dtype, rows.shape[1]) for i in range(len(rows))]
        end = 0
        for vector in function(vectors):
            (destination + end * dtype.itemsize).store(vector)
            end += vector.lanes
        return end

    return result[: run(target, trace, rows, result)]


def numbered(count, lanes, dtype=np.float32):
    return np.arange(count * lanes).astype(dtype).reshape(count, lanes)


@pytest.mark.parametrize("dtype", [np.float32, np.int16, np.uint8])
def test_transpose(any_target, dtype):
    for lanes in (2, any_target.lanes):
        square = numbered(lanes, lanes, dtype)
        np.testing.assert_array_equal(rearrange(any_target, jit.transpose, square), square.T.ravel())


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_interleave(target, count):
    rows = numbered(count, target.lanes, np.int16)
    np.testing.assert_array_equal(rearrange(target, lambda v: [jit.interleave(v)], rows), rows.T.ravel())


def test_pick_any_number_of_lanes_in_any_order(target):
    rows, random = numbered(3, target.lanes), np.random.default_rng(0)
    choices = [random.integers(rows.size, size=n).tolist() for n in (1, 3, target.lanes, 2 * target.lanes)]
    picked = rearrange(target, lambda vectors: [jit.pick(vectors, picks) for picks in choices], rows)
    np.testing.assert_array_equal(picked, np.concatenate(choices))


def test_extract_and_reduce(target):
    def parts(vectors):
        (v,) = vectors
        folded = [jit.reduce_lanes(v, combine) for combine in (jit.maximum, jit.Value.__add__)]
        return [jit.extract(v, 3), jit.extract(v, 1, 2), *folded]

    row = numbered(1, target.lanes)
    assert rearrange(target, parts, row).tolist() == [3, 1, 2, row.max(), row.sum()]


def test_sum_each_gives_the_same_bits_for_any_number_of_vectors(target):
    rows = np.random.default_rng(0).standard_normal((target.lanes, target.lanes), np.float32)
    sums = rearrange(target, lambda vectors: [jit.sum_each(vectors)], rows)
    np.testing.assert_allclose(sums, rows.sum(1, dtype=np.float64), atol=2e-6)
    for count in (1, 2, 3, target.lanes - 1):
        some = rearrange(target, lambda vectors: [jit.sum_each(vectors)], rows[:count])
        np.testing.assert_array_equal(some[:count], sums[:count])
