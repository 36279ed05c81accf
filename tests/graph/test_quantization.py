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
    wide, narrow = model(np.float32([0.25, 0.75, -0.25, 5, -1000]))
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


def real(x, scale=0.05, zero_point=3):
    return build.dequantize(x, build.scalar(scale, f32), build.scalar(zero_point, x.dtype))


@pytest.mark.parametrize("dtype", [s8, u8])
def test_two_branches_of_codes_are_two_integer_products(dtype):
    """Scales are powers of two, so the reference rounds just as the kernels do. Many codes saturate."""

    def rounded(x):
        return build.quantize(x, build.scalar(0.25, f32), build.scalar(3, dtype), dtype)

    def block(a, b):
        weights = (real(build.constant(codes(70, 40, seed=seed)), 2**-7, 0) for seed in (0, 1))
        products = (build.matmul(real(x, 2**-4), w) for x, w in zip((a, b), weights, strict=True))
        return rounded(build.apply(lambda a, b: a + b, *(real(rounded(x), 0.25) for x in products)))

    model = Model(block, ["n", 70], ["n", 70], dtypes=[dtype] * 2)
    model.check(*(codes(9, 70, dtype=dtype.numpy, seed=seed) for seed in (2, 3)))
    assert [(node.op.name, node.dtype) for node in model.operations] == [
        ("quantized_matmul+epilogue", dtype)
    ] * 2


def test_a_table_is_gathered_as_codes_and_requantising_as_before_is_nothing():
    def lookup(indices):
        rows = build.take(real(build.constant(codes(50, 8))), indices)
        return build.quantize(build.transpose(rows), build.scalar(0.05, f32), build.scalar(3, s8), s8)

    model = Model(lookup, ["n"], dtypes=["s64"])
    model.check(np.int64([49, 0, 7]))
    assert [(node.op.name, node.dtype) for node in model.operations] == [("gather", s8)]


def test_a_dynamic_range_includes_zero():
    model = Model(build.quantize_dynamically, ["n"])
    for x, wanted in (
        ([2, 255], [[2, 255], 1, 0]),
        ([-510, -2], [[0, 254], 2, 255]),
        ([0, 0], [[0, 0], 1, 0]),
    ):
        assert [result.tolist() for result in model(np.float32(x))] == wanted


def test_the_log_of_a_softmax_keeps_a_probability_near_one():
    (found,) = Model(lambda x: build.softmax(x, 0, log=True), ["n"])(np.float32([0, -20, -np.inf]))
    np.testing.assert_allclose(found, [-np.exp(-20), -20, -np.inf], 1e-6)
