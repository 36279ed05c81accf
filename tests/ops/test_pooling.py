import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, channels_last, exact, normal
from guard import LAYOUTS, guarded
from hypothesis import given, settings
from hypothesis import strategies as st

import tilework as tw

both_layouts = pytest.mark.parametrize("lay_out", [guarded, channels_last])


def pool(name, x):
    return getattr(F, f"{name}{x.ndim - 2}d")


@st.composite
def poolings(draw):
    rank = draw(st.integers(1, 3))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    kernel, stride, dilation = each(1, 4), each(1, 3), each(1, 2)
    padding = tuple(draw(st.integers(0, size // 2)) for size in kernel)
    image = [(k - 1) * d + draw(st.integers(1, 70 // rank**2)) for k, d in zip(kernel, dilation, strict=True)]
    values = normal(draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 16, 19])), *image)
    x = (
        channels_last(values)
        if draw(st.booleans())
        else guarded(values, draw(st.sampled_from(["start", "end"])))
    )
    return x, kernel, stride, padding, dilation, draw(st.booleans())


@settings(max_examples=20, deadline=None, derandomize=True)
@given(poolings(), st.booleans())
def test_any_geometry_agrees_with_pytorch(problem, count_padding):
    x, kernel, stride, padding, _, ceil_mode = problem
    assert_agrees(tw.max_pool(*problem), pool("max_pool", x), *problem)
    averaged = x, kernel, stride, padding, ceil_mode, count_padding
    assert_agrees(tw.avg_pool(*averaged), pool("avg_pool", x), *averaged)


@both_layouts
def test_every_instruction_set(target, lay_out):
    x = lay_out(normal(1, 19, 7, 75, dtype=ml_dtypes.bfloat16))
    assert_agrees(tw.max_pool(x, 3, 2, 1), F.max_pool2d, x, 3, 2, 1)
    averaged = x, (1, 3), 1, (0, 1), False, False
    assert_agrees(tw.avg_pool(*averaged), F.avg_pool2d, *averaged)


@pytest.mark.parametrize("layout", ["transposed", "padded", "spaced", "reversed", "unaligned"])
def test_any_strides(layout):
    x = LAYOUTS[layout](normal(2, 5, 4, 21), "end")
    assert_agrees(tw.max_pool(x, 3, 1, 1), F.max_pool2d, x.copy(), 3, 1, 1)


@both_layouts
def test_the_result_keeps_the_layout(lay_out):
    x = lay_out(normal(2, 16, 8, 8))
    assert np.argsort(tw.max_pool(x, 2).strides).tolist() == np.argsort(x.strides).tolist()


@both_layouts
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_integer_maxima_are_exact(rng, lay_out, dtype):
    limits = np.iinfo(dtype)
    x = rng.integers(limits.min, limits.max, (1, 70, 4, 70), dtype, endpoint=True)
    x[..., :2, :2] = limits.min
    np.testing.assert_array_equal(tw.max_pool(lay_out(x), 3, 2, 1), F.max_pool2d(exact(x), 3, 2, 1))


def test_integer_means_round_to_even(rng):
    x = channels_last(rng.integers(0, 256, (1, 19, 6, 9), np.uint8))
    np.testing.assert_array_equal(
        tw.avg_pool(x, (2, 3), out_dtype="u8"), F.avg_pool2d(exact(x), (2, 3)).round()
    )


@both_layouts
def test_indices_name_the_first_maximum(rng, lay_out):
    x = rng.integers(-2, 2, (2, 17, 5, 37)).astype(np.float32)
    x[0, 0], x[1, 2, 3, 4] = -np.inf, np.nan
    for got, expected in [
        (
            tw.max_pool(lay_out(x), 3, 2, 1, return_indices=True),
            F.max_pool2d(exact(x), 3, 2, 1, return_indices=True),
        ),
        (
            tw.adaptive_max_pool(lay_out(x), (2, 5), return_indices=True),
            F.adaptive_max_pool2d(exact(x), (2, 5), True),
        ),
    ]:
        assert got[1].dtype == np.int64
        np.testing.assert_array_equal(got[0], expected[0])
        np.testing.assert_array_equal(got[1], expected[1])


@pytest.mark.parametrize(("kernel", "stride"), [(9, 1), (5, 2)])
def test_ties_in_windows_that_overlap_much(rng, kernel, stride):
    x = rng.integers(0, 8, (1, 19, 12, 23)).astype(np.float32)
    maxima, indices = tw.max_pool(channels_last(x), kernel, stride, 2, return_indices=True)
    wanted = F.max_pool2d(torch.from_numpy(x), kernel, stride, 2, return_indices=True)
    np.testing.assert_array_equal(maxima, wanted[0])
    np.testing.assert_array_equal(indices, wanted[1])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_maxima_of_every_value_of_16_bits(rng, target, dtype):
    x = rng.permutation(1 << 16).astype(np.uint16).view(dtype).reshape(1, 64, 1024)
    with np.errstate(invalid="ignore"):
        padded = np.pad(x.astype(np.float32), [(0, 0), (0, 0), (3, 1)], constant_values=-np.inf)
        maxima = tw.max_pool(channels_last(x), 2, padding=[(3, 1)]).astype(np.float32)
    np.testing.assert_array_equal(maxima, padded.reshape(1, 64, -1, 2).max(-1))


def test_tensors_give_tensors():
    x = torch.randn(1, 16, 8, 8).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(
        tw.max_pool(x, 2, return_indices=True), F.max_pool2d(x, 2, return_indices=True)
    )


@both_layouts
@pytest.mark.parametrize("sizes", [1, (None, 10), (3, 7), (11, 30)])
def test_adaptive_pools(lay_out, sizes):
    x = lay_out(normal(2, 70, 9, 20))
    assert_agrees(tw.adaptive_avg_pool(x, sizes), F.adaptive_avg_pool2d, x, sizes)
    assert_agrees(tw.adaptive_max_pool(x, sizes), F.adaptive_max_pool2d, x, sizes)


@both_layouts
@pytest.mark.parametrize("channels", [1, 19])
def test_long_kernels_and_strides(lay_out, channels):
    x = lay_out(normal(1, channels, 45, 130))
    assert_agrees(tw.avg_pool(x, 40, (2, 9), 5), F.avg_pool2d, x, 40, (2, 9), 5)
    assert_agrees(tw.max_pool(x, 40, 3, 5), F.max_pool2d, x, 40, 3, 5)


@both_layouts
def test_norms_and_divisors(lay_out):
    x = lay_out(normal(1, 16, 4, 40))
    for p in (2, 1.5):
        assert_agrees(tw.lp_pool(x, p, 2), F.lp_pool2d, abs(x), p, 2)
    assert_agrees(tw.avg_pool(x, 2, divisor_override=3), F.avg_pool2d, x, 2, divisor_override=3)


@both_layouts
def test_a_nan_anywhere_in_a_window_is_its_maximum(lay_out):
    x = np.where(np.eye(9).reshape(1, 9, 3, 3), np.nan, 1).astype(np.float32)
    assert np.isnan(tw.max_pool(lay_out(x), 3)).all()
    assert np.isnan(tw.max_pool(lay_out(x), 3, 1)).all()
    assert np.isnan(tw.adaptive_max_pool(lay_out(x), 1)).all()


def test_ceil_mode_makes_no_window_outside_the_input():
    x = guarded(np.ones((1, 1, 8, 8), np.float32))
    got = tw.avg_pool(x, 3, (3, 4), ceil_mode=True, count_include_pad=False)
    np.testing.assert_array_equal(got, np.ones((1, 1, 3, 2), np.float32), strict=True)


@both_layouts
def test_windows_that_are_all_padding(lay_out):
    x, padding = lay_out(np.ones((1, 3, 1, 1), np.float32)), [(2, 0), (2, 2)]
    values, indices = tw.max_pool(x, 2, 1, padding, return_indices=True)
    covered = np.array([[0, 0, 0, 0], [0, 1, 1, 0]])
    np.testing.assert_array_equal(values[0, 2], np.where(covered, 1, -np.inf))
    np.testing.assert_array_equal(indices[0, 2], covered - 1)
    np.testing.assert_array_equal(tw.avg_pool(x, 2, 1, padding, count_include_pad=False)[0, 2], covered)


def test_empty_batches():
    assert tw.max_pool(np.empty((0, 3, 4, 4), np.float32), 2).shape == (0, 3, 2, 2)
    assert tw.adaptive_avg_pool(normal(1, 3, 4, 4), 0).shape == (1, 3, 0, 0)


@both_layouts
def test_bits_do_not_depend_on_the_threads(set_threads, lay_out):
    x, results = lay_out(normal(1, 40, 4000)), []
    for threads in (1, 2, 7):
        set_threads(threads)
        results.append(tw.avg_pool(x, 5, 1, 2).tobytes())
    assert len(set(results)) == 1


@both_layouts
@pytest.mark.parametrize(("size", "beta"), [(5, 0.75), (4, 0.6)])
def test_local_response_norm(lay_out, size, beta):
    x = lay_out(normal(2, 21, 3, 7))
    assert_agrees(tw.local_response_norm(x, size, 0.9, beta, 2), F.local_response_norm, x, size, 0.9, beta, 2)


def test_local_response_norm_of_zeros_and_overflow(target):
    x = np.array([0, 0, 0, 1e-15, 3, 1e30, 1e15, 2], np.float32).reshape(1, 8, 1)
    expected = F.local_response_norm(torch.from_numpy(x), 3, 1.0, k=0.0)
    np.testing.assert_allclose(tw.local_response_norm(x, 3, 1.0, k=0.0), expected, rtol=1e-6)


@both_layouts
def test_local_response_norm_within_a_channel(lay_out):
    x = lay_out(normal(1, 5, 6, 19))
    got = tw.local_response_norm(x, 3, 0.9, within_channel=True)
    assert_agrees(got, lambda x: x / (1 + 0.9 * F.avg_pool2d(x * x, 3, 1, 1)) ** 0.75, x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.max_pool(x, 9), "max_pool: the kernel of 9 is larger than the padded input of 8"),
        (lambda x: tw.max_pool(x[0, 0], 2), "max_pool: x needs the axes N and C"),
        (lambda x: tw.avg_pool(x, 2, 0), "avg_pool: stride must hold integers from 1"),
        (lambda x: tw.avg_pool(x, 2, divisor_override=0), "divisor must be an integer from 1"),
        (lambda x: tw.max_pool(x[..., :0], 2, 1, 1), "empty spatial axis"),
        (lambda x: tw.max_pool(x, 2, indices=np.empty((1, 2, 4, 4), np.int8)), "indices must be s32 or s64"),
        (lambda x: tw.max_pool(x, 2, indices=np.empty((1, 2, 4), np.int64)), "indices must have the shape"),
        (lambda x: tw.max_pool(x, 3, 1, 1, out=x), "out overlaps x"),
        (lambda x: tw.max_pool(x, 2, 2, [(0, -1)], ceil_mode=True), "ceil_mode cannot go with a padding"),
        (lambda x: tw.lp_pool(x, 0, 2), "p must be positive"),
        (lambda x: tw.adaptive_avg_pool(x, (1, 2, 3)), "output_size needs one value"),
        (lambda x: tw.local_response_norm(x, 0), "size must be an integer from 1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        call(normal(1, 2, 8, 8))
