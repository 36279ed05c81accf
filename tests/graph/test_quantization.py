import numpy as np
import pytest
from graphs import Model, random

from tilework.errors import InvalidArguments
from tilework.graph import build
from tilework.layout import f32, s4, s8, u8


def codes(*shape, dtype=np.int8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def scales(*shape, seed=0):
    return build.constant(np.asarray(abs(random(*shape, seed=seed)) / 200 + np.float32(0.001)))


def test_quantising_rounds_to_even_before_the_zero_point_and_saturates():
    half, one = build.scalar(0.5, f32), build.scalar(1, s8)
    model = Model(lambda x: [build.quantize(x, half, one, dtype) for dtype in (s8, s4)], ["n"])
    wide, narrow = model.function([np.float32([0.25, 0.75, -0.25, 5, -1000])])
    assert (wide.tolist(), narrow.tolist()) == ([1, 3, 1, 11, -128], [1, 3, 1, 7, -8])


def test_scales_cover_an_axis_or_blocks_of_it():
    x, blocks, vector = codes(3, 10, dtype=np.uint8), scales(3, 3), scales(3)
    model = Model(
        lambda x: [build.dequantize(x, blocks, axis=1, block=4), build.dequantize(x, vector, axis=0)],
        [3, 10],
        dtypes=[u8],
    )
    by_block, by_row = model.check(x)
    np.testing.assert_array_equal(by_block, x * blocks.op.array.repeat(4, 1)[:, :10])
    np.testing.assert_array_equal(by_row, x * vector.op.array[:, None])
    with pytest.raises(InvalidArguments, match=r"\(10,\) along axis 1, got \(3,\)"):
        build.dequantize(build.constant(x), vector, axis=1)
