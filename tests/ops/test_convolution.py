import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from agreement import channels_last
from guard import LAYOUTS, SIDES, guarded, sparse, strided
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.samples import (
    BF16,
    F16,
    F32,
    assert_close,
    assert_exact,
    assert_same_bits,
    integers,
    nans,
    reals,
    wide,
)

import tilework as tw


def pytorch(x, w, bias=None, transposed=False, **geometry):
    function = getattr(torch.nn.functional, f"conv{'_transpose' * transposed}{x.ndim - 2}d")
    tensors = (None if array is None else torch.from_numpy(wide(array).copy()) for array in (x, w, bias))
    return function(*tensors, **geometry).numpy()


def relative_error(result, expected):
    return np.linalg.norm(wide(result) - expected) / np.linalg.norm(expected)


@st.composite
def layers(draw, transposed):
    """The channels are few kinds, since each kind takes its own kernels."""
    rank = draw(st.integers(1, 3))

    def per_axis(least, most):
        return tuple(draw(st.integers(least, most)) for _ in range(rank))

    kernel, stride, dilation, padding = per_axis(1, 4), per_axis(1, 3), per_axis(1, 3), per_axis(0, 4)
    geometry = {"stride": stride, "dilation": dilation, "padding": padding}
    groups, inputs, outputs = draw(
        st.sampled_from([(1, 3, 20), (1, 17, 20), (2, 17, 20), (4, 4, 4), (1, 40, 3)])
    )
    extents = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    if transposed:
        least = [-((e - 2 * p - 1) // s) + 1 for e, p, s in zip(extents, padding, stride, strict=True)]
        geometry["output_padding"] = tuple(draw(st.integers(0, s - 1)) for s in stride)
    else:
        least = [e - 2 * p for e, p in zip(extents, padding, strict=True)]
    image = [max(size, 1) + more for size, more in zip(least, per_axis(0, 7), strict=True)]
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    shapes = (draw(st.integers(1, 3)), groups * inputs, *image), (*channels, *kernel), (groups * outputs,)
    return shapes, geometry | {"groups": groups}


@pytest.mark.parametrize("transposed", [False, True])
@settings(max_examples=40, deadline=None, derandomize=True)
@given(data=st.data())
def test_any_geometry_agrees_with_pytorch(transposed, data):
    shapes, geometry = data.draw(layers(transposed))
    rng, side = np.random.default_rng(0), data.draw(st.sampled_from(SIDES))
    x, w, bias = (integers(rng, shape) for shape in shapes)
    expected = pytorch(x, w, bias, transposed, **geometry)
    out = channels_last(nans(expected.shape), side)
    function = tw.conv_transpose if transposed else tw.conv
    assert_exact(function(channels_last(x, side), w, bias, **geometry, algorithm="direct", out=out), expected)


@pytest.mark.parametrize(
    ("groups", "inputs", "outputs"), [(1, 3, 24), (1, 21, 70), (4, 4, 4), (1, 67, 3)], ids=str
)
def test_each_direct_method_on_each_instruction_set(target, rng, groups, inputs, outputs):
    x, w = (
        integers(rng, (1, groups * inputs, 6, 6), BF16),
        integers(rng, (groups * outputs, inputs, 3, 3), BF16),
    )
    result = tw.conv(channels_last(x), w, padding=1, groups=groups, algorithm="direct", out_dtype="f32")
    assert_exact(result, pytorch(x, w, padding=1, groups=groups))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_narrow_floats_are_summed_in_f32(dtype):
    x, w = np.ones((1, 256, 4, 4), dtype), np.ones((16, 256, 2, 2), dtype)
    result = tw.conv(x, w)
    assert result.dtype == dtype
    assert_exact(result, np.full((1, 16, 3, 3), 1024))


@pytest.mark.parametrize(("image", "dtype"), [(F32, np.int8), (BF16, np.uint8)], ids=str)
@pytest.mark.parametrize(("groups", "algorithm"), [(1, "direct"), (1, "winograd_4"), (20, "direct")])
def test_float_images_take_weights_in_bytes(rng, image, dtype, groups, algorithm):
    x = channels_last(reals(rng, (1, 20, 9, 7), image))
    w = rng.integers(0, 256, (20, 20 // groups, 3, 3), np.uint8).view(dtype)
    for weights in (w, tw.pack(w)):
        result = tw.conv(x, weights, padding=1, groups=groups, algorithm=algorithm, out_dtype="f32")
        assert relative_error(result, pytorch(x, w, padding=1, groups=groups)) < 3e-6


@pytest.mark.parametrize("layout", ["dense", "fortran", "padded", "reversed", "odd_bytes"])
@pytest.mark.parametrize("kernel", [1, 3])
def test_any_strides(rng, layout, kernel):
    shapes = (2, 17, 5, 6), (20, 17, kernel, kernel), (20,), (2, 20, 5, 6)
    x, w, bias, residual = arrays = [integers(rng, shape) for shape in shapes]
    expected = pytorch(x, w, bias, padding="same") + residual
    x, w, bias, residual, out = (LAYOUTS[layout](array, "end") for array in (*arrays, nans(shapes[-1])))
    tw.conv(x, w, bias, padding="same", residual=residual, algorithm="direct", out=out)
    assert_exact(out, expected)


@pytest.mark.parametrize("channels", [1, 17])
def test_the_result_keeps_the_layout_and_library_of_x(rng, channels):
    x, w = integers(rng, (2, channels, 5, 6)), integers(rng, (20, channels, 3, 3))
    first, last = (tw.conv(torch.from_numpy(each), w, algorithm="direct") for each in (x, channels_last(x)))
    assert first.is_contiguous()
    assert last.is_contiguous(memory_format=torch.channels_last) == (channels > 1)
    assert_exact(first, last)


def test_uneven_and_negative_padding(rng):
    x, w = integers(rng, (1, 3, 9, 9)), integers(rng, (20, 3, 3, 3))
    for padding in ([(2, 0), (0, 1)], ((-1, 3), (-2, 1)), [[0, 1], [1, -1]]):
        padded = torch.nn.functional.pad(torch.from_numpy(x), [*padding[1], *padding[0]]).numpy()
        assert_exact(tw.conv(x, w, stride=[1, 2], padding=padding), pytorch(padded, w, stride=(1, 2)))


@pytest.mark.parametrize("algorithm", ["direct", "winograd_4"])
def test_a_residual_block_in_place(rng, algorithm):
    x, residual = (channels_last(reals(rng, (2, 20, 9, 7))) for _ in range(2))
    w, bias, gate = reals(rng, (20, 20, 3, 3)) / 8, reals(rng, (20,)), guarded(reals(rng, (2, 20, 1, 1)))
    expected = np.tanh(np.maximum(pytorch(x, w, bias, padding=1), 0) + residual) * gate
    options = {"activation": "relu", "residual": residual, "epilogue": lambda v: tw.tanh(v) * gate}
    assert tw.conv(x, w, bias, padding=1, algorithm=algorithm, **options, out=residual) is residual
    assert_close(residual, expected)


def test_long_sums_resume_between_blocks(rng):
    x, w = channels_last(integers(rng, (1, 1100, 4, 4))), integers(rng, (70, 1100, 2, 2))
    assert_exact(tw.conv(x, w, padding=1, algorithm="direct"), pytorch(x, w, padding=1))


@pytest.mark.parametrize("algorithm", ["direct", "winograd_4"])
def test_the_bits_do_not_depend_on_the_threads(rng, set_threads, algorithm):
    x, w = channels_last(reals(rng, (2, 20, 30, 31))), tw.pack(reals(rng, (20, 20, 3, 3)))
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(tw.conv(x, w, padding=1, algorithm=algorithm))
    assert_same_bits(results[0], results[1])
    assert_same_bits(results[0], results[2])


@pytest.mark.parametrize("channels", [20, 600], ids=["one block of K", "several"])
def test_an_infinite_weight_spares_the_padding_whatever_shares_a_tile(rng, set_threads, channels):
    x, w = channels_last(integers(rng, (2, channels, 30, 31))), integers(rng, (20, channels, 3, 3))
    x[:, 5] = 1
    expected = pytorch(x, w, padding=1)
    w[3, 5, 0, 0], expected[:, 3, 1:, 1:] = np.inf, np.inf
    w[19, 7, 2, 1], expected[:, 19, :-1] = np.nan, np.nan
    for threads in (1, 2, 5):
        set_threads(threads)
        assert_exact(tw.conv(x, w, padding=1, algorithm="direct"), expected)


def test_empty_axes(rng):
    bias = integers(rng, (20,))
    assert tw.conv(integers(rng, (0, 17, 5)), integers(rng, (20, 17, 3)), bias).shape == (0, 20, 3)
    assert tw.conv(integers(rng, (2, 17, 5)), integers(rng, (0, 17, 3))).shape == (2, 0, 3)
    only_bias = np.broadcast_to(bias[:, None], (2, 20, 3))
    assert_exact(tw.conv(integers(rng, (2, 0, 5)), integers(rng, (20, 0, 3)), bias), only_bias)
    assert_exact(tw.conv(np.ones((2, 0, 2**30 + 2), F32), np.ones((20, 0, 2**30), F32), bias), only_bias)
    assert_exact(tw.conv(integers(rng, (2, 17, 0)), integers(rng, (20, 17, 2)), bias, padding=2), only_bias)


def test_padding_wider_than_the_input(rng):
    x, w, bias = reals(rng, (2, 64, 1, 1)), reals(rng, (1, 64, 125, 1)), reals(rng, (1,))
    assert_exact(tw.conv(x, w, bias, stride=2, padding=63), np.full((2, 1, 2, 64), bias[0]))


def test_huge_strides_padding_and_dilation(rng):
    x, w, far = integers(rng, (1, 3, 4, 4)), integers(rng, (20, 3, 3, 3)), 2**30
    middle = w[:, :, 1:2, 1:2]
    assert_exact(tw.conv(x, w, padding=far, dilation=far, algorithm="direct"), pytorch(x, middle))
    assert_close(tw.conv(x, w, padding=far, dilation=far, algorithm="winograd"), pytorch(x, middle), 1e-4)
    assert_exact(tw.conv(x, w, stride=far, padding=far)[:, :, 1, 1], pytorch(x, w)[:, :, 0, 0])


WINDOWS = {
    "direct": lambda x, w, **more: tw.conv(x, w, padding=1, algorithm="direct", **more),
    "winograd": lambda x, w, **more: tw.conv(x, w, padding=1, algorithm="winograd_4", **more),
    "transposed": lambda x, w, **more: tw.conv_transpose(x, w, padding=1, algorithm="direct", **more),
    "depthwise": lambda x, w, **more: tw.conv(x, w[:, :1], padding=1, groups=20, **more),
    "pooling": lambda x, w, **more: tw.max_pool(x, 3, 1, 1, **more),
    "resampling": lambda x, w, **more: tw.interpolate(x[:, :, 1:], (9, 1), mode="linear", **more),
    "lrn": lambda x, w, **more: tw.local_response_norm(x, 5, **more),
}


@pytest.mark.parametrize("kind", WINDOWS)
def test_offsets_beyond_32_bits_and_meaningless_strides(rng, kind):
    x, w = channels_last(reals(rng, (1, 20, 9, 1))), reals(rng, (20, 20, 3, 3))
    expected, (far, out) = WINDOWS[kind](x, w), (sparse(x.shape, F32, (0, 4, 5 << 28, 80)) for _ in range(2))
    far[...] = x
    assert_same_bits(WINDOWS[kind](far, w, out=out), expected)
    assert_same_bits(WINDOWS[kind](strided(x, (-12, 4, 80, 0)), w), expected)


def test_a_large_dilation_with_chained_post_ops(rng):
    x, w = integers(rng, (1, 64, 1000)), integers(rng, (64, 64, 3))
    with np.errstate(all="ignore"):
        expected = np.maximum(np.log(pytorch(x, w, padding=128, dilation=128)), 0)
    result = tw.conv(
        x, w, padding=128, dilation=128, algorithm="direct", epilogue=lambda v: tw.relu(tw.log(v))
    )
    assert np.isnan(expected).any()
    assert_close(result, expected)


def test_the_border_of_a_transposed_convolution():
    x, w = np.ones((1, 3, 10, 10), F32), np.ones((3, 9, 5, 5), F32)
    windows = np.convolve(np.arange(28) % 3 == 0, np.ones(5))[1:-1]
    expected = np.broadcast_to(3 * np.outer(windows, windows), (1, 9, 30, 30))
    assert_exact(tw.conv_transpose(x, w, stride=3, padding=1), expected)


def test_bytes_are_summed_exactly(target):
    ones = tw.conv(np.ones((1, 3, 64, 64), np.int8), np.ones((8, 3, 5, 5), np.int8))
    assert ones.dtype == np.int32
    assert_exact(ones, np.full((1, 8, 60, 60), 75))
    x, w = np.full((1, 601, 1, 1), 255, np.uint8), np.full((16, 601, 1, 1), 127, np.int8)
    assert_exact(tw.conv(x, w), np.full((1, 16, 1, 1), 601 * 255 * 127))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "geometry"),
    [
        ((2, 20, 13, 10), (20, 20, 3, 3), {"padding": 1}),
        ((2, 20, 13, 10), (20, 20, 3, 3), {"padding": 5, "dilation": (2, 3)}),
        ((1, 40, 4, 9, 6), (40, 20, 2, 3, 3), {"padding": 1, "groups": 2}),
        ((1, 300, 13, 10), (20, 300, 3, 3), {"stride": 2}),
        ((1, 20, 13, 10), (20, 20, 5, 5), {"padding": 2}),
        ((2, 3, 21, 18), (20, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((1, 2, 25, 22), (20, 2, 11, 5), {"stride": (4, 3)}),
        ((2, 20, 31), (20, 20, 7), {"padding": 3}),
        ((1, 20, 7, 5), (20, 20, 4, 4), {"stride": 2, "padding": 1, "transposed": True}),
    ],
    ids=str,
)
def test_winograd_is_accurate(rng, x_shape, w_shape, geometry):
    x, w = channels_last(reals(rng, x_shape)), reals(rng, w_shape)
    expected, geometry = pytorch(x, w, **geometry), dict(geometry)
    function = tw.conv_transpose if geometry.pop("transposed", False) else tw.conv
    result = function(x, w, **geometry, algorithm="winograd", out=channels_last(nans(expected.shape)))
    assert relative_error(result, expected) < 3e-6


@pytest.mark.parametrize("size", [2, 3])
def test_winograd_with_smaller_patches(rng, size):
    x, w = channels_last(reals(rng, (1, 20, 8, 7), BF16)), reals(rng, (20, 20, 3, 3), BF16)
    result = tw.conv(x, w, algorithm=f"winograd_{size}", out_dtype="f32")
    assert relative_error(result, pytorch(x, w)) < 1e-6


def test_winograd_transforms_large_plain_weights_as_it_goes(rng):
    x, w = channels_last(reals(rng, (2, 210, 2, 7, 7))), reals(rng, (150, 210, 2, 3, 3))
    descs = (tw.MemoryDesc(shape, "f32", "axb") for shape in (x.shape, w.shape, (2, 150, 1, 5, 5)))
    assert "transforming the weights" in tw.primitives.Convolution(*descs, algorithm="winograd").explain()
    assert relative_error(tw.conv(x, w, algorithm="winograd"), pytorch(x, w)) < 5e-6


@pytest.mark.parametrize(("stride", "dilation"), [(1, 2), (2, 1), ((3, 2), (2, 1))])
def test_a_transposed_depthwise_convolution_with_a_residual(rng, stride, dilation):
    x, w, bias = (
        channels_last(integers(rng, (2, 19, 5, 6))),
        integers(rng, (19, 1, 4, 3)),
        integers(rng, (19,)),
    )
    geometry = {"stride": stride, "dilation": dilation, "padding": (2, 1), "groups": 19}
    expected = pytorch(x, w, bias, transposed=True, **geometry)
    residual = channels_last(integers(rng, expected.shape))
    assert_exact(tw.conv_transpose(x, w, bias, **geometry, residual=residual), expected + residual)


@pytest.mark.parametrize("image", [(40,), (3, 21)])
def test_a_transposed_depthwise_convolution_along_rows(rng, image):
    """With one axis, the columns of a tile are channels. The stride leaves some outputs without taps."""
    x, w = integers(rng, (2, 3, *image)), integers(rng, (3, 1, *[2] * len(image)))
    geometry = {"stride": 3, "padding": 1, "groups": 3}
    assert_exact(tw.conv_transpose(x, w, **geometry), pytorch(x, w, transposed=True, **geometry))


def test_winograd_spreads_no_nan_infinity_or_overflow(target, rng):
    x, w = channels_last(integers(rng, (1, 20, 14, 14))), integers(rng, (20, 20, 3, 3)) / 8
    x[0, 3, 0, 0], x[0, 19, 6, 5], x[0, 0, 13, 9], x[0, 1, 3, 12] = np.nan, np.inf, -np.inf, 2.0**127
    result, expected = (tw.conv(x, w, padding=1, algorithm=how) for how in ("winograd_4", "direct"))
    np.testing.assert_array_equal(np.isnan(result), np.isnan(expected))
    np.testing.assert_array_equal(np.isinf(result), np.isinf(expected))
    assert_close(result[..., 8:, :8], expected[..., 8:, :8], 1e-4)


def test_a_stem_by_winograd_spreads_no_nan_beyond_its_kernel(rng):
    x, w = integers(rng, (1, 3, 30, 30)), integers(rng, (20, 3, 7, 7)) / 8
    x[0, 0, 14, 14] = x[0, 2, 5, 24] = np.nan
    assert_close(
        tw.conv(x, w, stride=2, padding=3, algorithm="winograd"), pytorch(x, w, stride=2, padding=3), 1e-4
    )


def test_packed_weights_derive_and_keep_their_own_forms(rng):
    x, plain = channels_last(reals(rng, (1, 20, 9, 9))), [reals(rng, (20, 20, 3, 3)) for _ in range(2)]
    packed = [tw.pack(w) for w in plain]
    sizes = []
    for _ in range(2):  # the second round takes the gate's recipes
        for w, each in zip(plain, packed, strict=True):
            for algorithm in ("direct", "winograd_4"):
                assert_same_bits(*(tw.conv(x, given, algorithm=algorithm) for given in (each, w)))
            assert_same_bits(*(tw.conv_transpose(x, given, algorithm="direct") for given in (each, w)))
        sizes.append(packed[0].nbytes)
    assert sizes[0] == sizes[1] > 5 * plain[0].nbytes
    for twin in (copy.copy(packed[0]), pickle.loads(pickle.dumps(packed[0]))):
        assert_same_bits(twin.unpack(), plain[0])
        assert_same_bits(*(tw.conv(x, given, algorithm="winograd_4") for given in (twin, plain[0])))


def test_threads_may_race_to_derive_the_forms(rng):
    x, w = channels_last(reals(rng, (1, 20, 9, 9))), reals(rng, (20, 20, 3, 3))
    kinds = ["winograd", "winograd", "transposed", "transposed"]
    with ThreadPoolExecutor(len(kinds)) as pool:
        for packed in [tw.pack(w) for _ in range(10)]:
            results = [pool.submit(WINDOWS[kind], x, packed) for kind in kinds]
            for kind, result in zip(kinds, results, strict=True):
                assert_same_bits(result.result(), WINDOWS[kind](x, w))


@pytest.mark.parametrize(
    ("x", "w", "options", "message"),
    [
        ((1, 5, 8), (6, 2, 3), {"groups": 2}, "5 input channels are not divisible by 2 groups"),
        ((1, 4, 8), (5, 2, 3), {"groups": 2}, "5 output channels are not divisible by 2 groups"),
        ((1, 4, 8), (6, 3, 3), {}, "x has 4 channels, but w .* takes 3"),
        ((1, 4, 2), (6, 4, 5), {"padding": 1}, "the kernel of 5 is larger than the padded input of 4"),
        ((1, 4, 8), (6, 4, 3, 3), {}, "expected x"),
        ((1, 4, 8), (6, 4, 0), {}, "kernel must hold integers from 1"),
        ((1, 4, 8), (6, 4, 3), {"stride": 0}, "stride must hold integers from 1"),
        ((1, 4, 8), (6, 4, 3), {"padding": [(1, 1), (1, 1)]}, "padding needs one value"),
        ((1, 4, 8), (6, 4, 3), {"groups": 1.0}, "groups must be an integer"),
        ((1, 4, 8), (6, 4, 3), {"bias": np.ones(5, F32)}, r"bias must have the shape \(6,\)"),
        ((1, 4, 8), (6, 4, 3), {"algorithm": "fft"}, "unknown algorithm 'fft'"),
        ((1, 4, 8), (6, 4, 3), {"epilogue": 3}, "epilogue must be a function"),
    ],
)
def test_bad_arguments_are_named(x, w, options, message):
    with pytest.raises(tw.InvalidArguments, match=f"conv.*{message}"):
        tw.conv(np.ones(x, F32), np.ones(w, F32), **options)


def test_out_may_not_be_x():
    x = np.ones((1, 4, 8), F32)
    with pytest.raises(tw.InvalidArguments, match="out overlaps x"):
        tw.conv(x, np.ones((4, 4, 3), F32), padding=1, out=x)


def test_a_stride_with_too_many_positions_is_refused_before_they_are_planned():
    with pytest.raises(tw.Unimplemented, match="the stride spans 1000000 positions"):
        tw.conv_transpose(np.ones((1, 2, 2, 2), F32), np.ones((2, 2, 1, 1), F32), stride=1000)
