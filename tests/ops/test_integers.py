"""Integer products, and quantising by reorder, on inputs that other libraries get wrong."""

import numpy as np
import pytest
from guard import LAYOUTS, guarded, strided

import tilework as tw


def describe(array):
    return tw.Memory.from_array(array).desc


def full_range(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def test_the_largest_bytes_do_not_saturate(integer_target):
    got = tw.matmul(guarded(np.uint8([255, 255])), guarded(np.int8([127, 127])))
    assert got.dtype == np.int32 and got == 64770


def test_sums_beyond_the_precision_of_f32_are_exact():
    a, b = np.full(60001, 255, np.uint8), np.full(60001, -127, np.int8)
    assert tw.matmul(a, b) == -255 * 127 * 60001


def test_the_stride_of_a_single_row_means_nothing(rng):
    a, b = full_range(rng, np.int8, 1, 32), full_range(rng, np.int8, 32, 16)
    np.testing.assert_array_equal(tw.matmul(strided(a, (0, 1)), b), a.astype(int) @ b)


@pytest.mark.parametrize("layout", ["transposed", "spaced", "upside_down"])
def test_any_strides_and_broadcasting(rng, layout):
    a, b = full_range(rng, np.uint8, 2, 1, 3, 67), full_range(rng, np.int8, 3, 67, 5)
    got = tw.matmul(LAYOUTS[layout](a, "end"), LAYOUTS[layout](b, "start"))
    np.testing.assert_array_equal(got, a.astype(int) @ b)


@pytest.mark.parametrize("columns", [3, 65])
def test_a_transposed_output_keeps_the_signs_apart(rng, columns):
    a, b = full_range(rng, np.int8, 200, 4).T, full_range(rng, np.uint8, 200, columns)
    np.testing.assert_array_equal(tw.matmul(a, b, out=np.empty((columns, 4), np.int32).T), a.astype(int) @ b)


@pytest.mark.parametrize("rows", [1, 21])
def test_plain_bytes_are_interleaved_by_whole_registers(integer_target, rng, rows):
    a, b = full_range(rng, np.uint8, 23, rows), full_range(rng, np.int8, 23, 127)
    np.testing.assert_array_equal(tw.matmul(guarded(a).T, guarded(b)), a.T.astype(int) @ b)


def test_packed_integer_weights(rng):
    x, w, bias = (
        full_range(rng, np.int8, 1, 32),
        full_range(rng, np.int8, 16, 32),
        np.full(16, 0.5, np.float32),
    )
    exact = x.astype(int) @ w.T
    whole, biased = tw.linear(x, tw.pack(w)), tw.linear(x, tw.pack(w), bias)
    assert (whole.dtype, biased.dtype) == (np.int32, np.float32)
    np.testing.assert_array_equal([whole, biased], [exact, exact + 0.5])
    np.testing.assert_array_equal(tw.linear(x, tw.pack(w), out_dtype="s8"), exact.clip(-128, 127))


def test_f16_is_quantised_without_rounding_in_f16(target):
    x, y = (
        np.float16([0.050018310546875, -0.050018310546875, -1000, 0.2]),
        np.empty(4, np.int8),
    )
    reorder = tw.primitives.Reorder(describe(x), describe(y), tw.Attr(scales={"dst": 0})).create()
    reorder.execute(src=x, dst=y, dst_scales=np.array(0.0999755859375, np.float32))
    assert y.tolist() == [1, -1, -128, 2]


def test_scales_and_zero_points_are_read_on_each_call_and_may_lack_unit_axes(rng):
    x, w, y = (
        full_range(rng, np.uint8, 1, 32),
        full_range(rng, np.int8, 32, 16),
        np.empty((1, 16), np.float32),
    )
    attr = tw.Attr(scales={"weights": 2}, zero_points={"src": 0})
    scales, zero_point = np.ones(16, np.float32), np.zeros(1, np.int32)
    primitive = tw.primitives.Matmul(describe(x), describe(w), describe(y), attr=attr).create()
    run = primitive.bind(weights=w, weights_scales=scales, src_zero_points=zero_point)
    for turn in range(3):
        scales[turn], zero_point[0] = 0.5, 100 * turn
        np.testing.assert_array_equal(run(src=x, dst=y), (x.astype(int) - zero_point) @ w * scales)
    with pytest.raises(tw.InvalidArguments, match="weights_scales must be 1x16:f32"):
        run(src=x, dst=y, weights_scales=scales[:15])


def test_scales_must_fit_sizes_that_were_left_open(rng):
    x, w, y = np.ones((3, 32), np.uint8), np.ones((32, 16), np.int8), np.empty((3, 16), np.float32)
    src, dst = (tw.MemoryDesc((tw.RUNTIME, a.shape[1]), a.dtype) for a in (x, y))
    primitive = tw.primitives.Matmul(src, describe(w), dst, attr=tw.Attr(scales={"src": 1})).create()
    with pytest.raises(tw.InvalidArguments, match=r"src_scales must have the shape \(3, 1\)"):
        primitive.execute(src=x, weights=w, dst=y, src_scales=np.ones(2, np.float32))


def test_a_4_bit_reorder_saturates_and_leaves_its_neighbour_alone():
    data = guarded(np.uint8([0xAA, 0xAA]))
    memory = tw.reorder(np.float32([-100, 2.5, 100]), tw.Memory(tw.MemoryDesc((3,), "s4"), data))
    assert data.tolist() == [0x28, 0xA7] and tw.reorder(memory, out_dtype="f32").tolist() == [-8, 2, 7]


@pytest.mark.parametrize(("a_type", "b_type"), [("u1", "i1"), ("i1", "i1"), ("u1", "u1"), ("i1", "u1")])
def test_few_rows_take_bytes_of_any_sign_where_they_lie(rng, target, a_type, b_type):
    a, b = guarded(full_range(rng, a_type, 1, 259)), guarded(full_range(rng, b_type, 259, 9))
    np.testing.assert_array_equal(tw.matmul(a, b), a.astype(int) @ b)


@pytest.mark.parametrize("shape", [(2, 3), (13, 3), (40, 3), (13, 70)], ids=str)
def test_narrow_and_wide_products_agree(rng, shape):
    a, b = guarded(full_range(rng, np.int8, shape[0], 259)), guarded(full_range(rng, np.int8, 259, shape[1]))
    np.testing.assert_array_equal(tw.matmul(a, b), a.astype(int) @ b)


@pytest.mark.parametrize("group_size", [None, 32])
def test_the_largest_nibbles_do_not_overflow(integer_target, group_size):
    w = tw.QuantizedWeight(
        np.full((3, 200), 15, np.uint8),
        np.ones((3, 7 if group_size else 1), "f4"),
        group_size=group_size,
        dtype="uint4",
    )
    assert (tw.linear(np.full(200, -128, np.int8), w) == -128 * 15 * 200).all()


@pytest.mark.parametrize(("a_type", "b_type"), [(np.int8, np.uint8), (np.uint8, np.int8)])
def test_packed_bytes_of_any_sign_are_exact(rng, integer_target, a_type, b_type):
    a, b = full_range(rng, a_type, 48, 70), full_range(rng, b_type, 24, 70)
    for rows in a[:12], a:  # for many, weights may be widened beforehand
        np.testing.assert_array_equal(tw.linear(rows, tw.pack(b)), rows.astype(int) @ b.astype(int).T)
