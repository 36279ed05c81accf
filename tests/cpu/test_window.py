"""The window skeleton through its primitives: layouts, post-ops and depthwise convolution."""

import ml_dtypes
import numpy as np
import pytest
import torch.nn.functional as F
from agreement import assert_agrees, channels_last, exact, normal
from cpu.memories import buffer_of, describe, laid_out, memory_holding, memory_of_nans
from guard import guarded
from hypothesis import given, settings
from hypothesis import strategies as st

import tilework as tw
from tilework import MemoryDesc, post_ops
from tilework.primitives import Convolution, Lrn, Pooling, Resampling

both_layouts = pytest.mark.parametrize("lay_out", [guarded, channels_last])


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def depthwise(src, dst, attr):
    weights, bias = MemoryDesc((src.shape[1], 1, 3, 3), "f32"), MemoryDesc(src.shape[1:2], "f32")
    return Convolution(src, weights, dst, bias, padding=1, groups=src.shape[1], attr=attr)


MAKERS = {
    "pooling": lambda src, dst, attr: Pooling(src, dst, "avg_exclude_padding", 3, 1, 1, attr=attr),
    "resampling": lambda src, dst, attr: Resampling(src, dst, "linear", scales=(1.1, 1.02), attr=attr),
    "lrn": lambda src, dst, attr: Lrn(src, dst, 3, 0.5, attr=attr),
    "depthwise": depthwise,
}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize(
    ("src_tag", "dst_tag"), [("aBcd16b", "aBcd16b"), ("acdb", "aBcd8b"), ("abcd", "acdb")]
)
def test_layouts_with_post_ops(kind, src_tag, dst_tag):
    shape = 2, 21, 4, 11
    chain = [post_ops.Binary("add", MemoryDesc((1, 21, 1, 1), "f32")), post_ops.Eltwise("abs")]
    pd = MAKERS[kind](MemoryDesc(shape, "f32", src_tag), MemoryDesc(shape, "f32", dst_tag), tw.Attr(chain))
    values = {name: guarded(integers(*pd.arg_desc(name).shape)) for name in pd.arguments if name != "dst"}
    dst = memory_of_nans(pd.dst_desc)
    pd.create().execute(**values | {"src": memory_holding(values["src"], src_tag), "dst": dst})
    np.testing.assert_allclose(buffer_of(dst), laid_out(pd.spec.reference(values), dst_tag), 1e-6, 2e-6)


def test_any_is_channels_last_or_follows_src():
    src, dst = MemoryDesc((1, 32, 8, 8), "f32", "any"), MemoryDesc((1, 32, 4, 4), "f32", "any")
    assert Pooling(src, dst, "max", 2).dst_desc.tag == "acdb"
    assert Pooling(src.with_layout("aBcd16b"), dst, "max", 2).dst_desc.tag == "aBcd16b"


def test_sizes_may_arrive_with_the_call():
    desc = MemoryDesc((tw.RUNTIME, 16, tw.RUNTIME, tw.RUNTIME), "f32", "acdb")
    run = Pooling(desc, desc, "max", 3, 2, 1).create().bind()
    for size in (5, 12):
        x, y = channels_last(normal(2, 16, size, size)), channels_last(normal(2, 16, *[(size + 1) // 2] * 2))
        assert_agrees(run(src=x, dst=y), F.max_pool2d, x, 3, 2, 1)


@both_layouts
@pytest.mark.parametrize("numbering", ["tensor", "tensor_by_columns"])
def test_indices_through_the_whole_tensor(lay_out, numbering):
    x = lay_out(normal(2, 5, 4, 22))
    y, indices = lay_out(np.zeros((2, 5, 2, 11), np.float32)), lay_out(np.zeros((2, 5, 2, 11), np.int32))
    pd = Pooling(describe(x), describe(y), "max", 2, indices=describe(indices), numbering=numbering)
    pd.create().execute(src=x, dst=y, indices=indices)
    np.testing.assert_array_equal((x if numbering == "tensor" else x.swapaxes(2, 3)).ravel()[indices], y)
    np.testing.assert_array_equal(indices, pd.spec.references({"src": x})["indices"])


@st.composite
def convolutions(draw):
    rank, groups, multiplier = (
        draw(st.sampled_from(each)) for each in ([1, 2, 2, 3], [3, 16, 19], [1, 1, 2, 3, 20])
    )

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    kernel, stride, padding, dilation = each(1, 4), each(1, 3), each(0, 3), each(1, 2)
    image = [(k - 1) * d + draw(st.integers(1, 80 // rank**2)) for k, d in zip(kernel, dilation, strict=True)]
    x = draw(st.sampled_from([guarded, channels_last]))(integers(2, groups, *image))
    w, bias = guarded(integers(groups * multiplier, 1, *kernel)), guarded(integers(groups * multiplier))
    return x, w, bias, stride, padding, dilation, groups


@settings(max_examples=25, deadline=None, derandomize=True)
@given(convolutions())
def test_depthwise_agrees_with_pytorch(problem):
    assert_agrees(tw.conv(*problem), getattr(F, f"conv{problem[0].ndim - 2}d"), *problem)


@pytest.mark.parametrize(("channels", "stride"), [(256, 1), (24, 2)])
def test_bands_of_rows_join_whatever_the_threads(set_threads, channels, stride):
    x, w, results = channels_last(normal(1, channels, 70, 16)), normal(channels, 1, 3, 3), set()
    for threads in (1, 2, 7):
        set_threads(threads)
        got = tw.conv(x, tw.pack(w), None, stride, 1, groups=channels)
        results.add(got.tobytes())
    assert len(results) == 1
    assert_agrees(got, F.conv2d, x, w, None, stride, 1, 1, channels)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_narrow_floats_on_every_instruction_set(target, dtype):
    x, w = channels_last(normal(1, 11, 4, 3, dtype=dtype)), normal(22, 1, 3, 3, dtype=dtype)
    assert_agrees(tw.conv(x, w, None, 1, 1, groups=11), F.conv2d, x, w, None, 1, 1, 1, 11)


@both_layouts
def test_the_residual_may_be_the_output(lay_out):
    x, w, y = lay_out(normal(1, 19, 5, 19)), normal(19, 1, 3, 3), lay_out(normal(1, 19, 5, 19, seed=1))
    before = y.copy()
    tw.conv(x, w, padding=1, groups=19, activation="relu", residual=y, out=y)
    assert_agrees(y, lambda x, w, y: F.conv2d(x, w, None, 1, 1, 1, 19).relu() + y, x, w, before)


@both_layouts
@pytest.mark.parametrize(("dtype", "kernel"), [(np.uint8, 3), (np.int8, 3), (np.int8, 1), (np.uint8, 17)])
def test_zero_points_are_exact_at_the_borders(rng, lay_out, dtype, kernel):
    x = lay_out(rng.integers(0, 256, (1, 19, 18, 18), np.uint8).view(dtype))
    w = guarded(rng.integers(-128, 128, (19, 1, kernel, kernel), np.int8))
    x[:, 0], w[0] = 255 if dtype is np.uint8 else -128, -128
    y, attr = lay_out(np.zeros(x.shape, np.int32)), tw.Attr(zero_points={"src": 2, "weights": 1})
    pd = Convolution(describe(x), describe(w), describe(y), padding=kernel // 2, groups=19, attr=attr)
    offsets = guarded(np.arange(19, dtype=np.int32) * 3 + 1)
    values = {
        "src_zero_points": offsets.reshape(1, 19, 1, 1),
        "weights_zero_points": offsets[::-1].copy().reshape(19, 1, 1, 1),
    }
    pd.create().execute(src=x, weights=w, dst=y, **values)
    assert "depthwise" in pd.impl_name
    np.testing.assert_array_equal(y, pd.spec.reference({"src": x, "weights": w, **values}))


@pytest.mark.parametrize(("channels", "kernel", "stride"), [(3, 3, 1), (64, 3, 2), (19, 7, 1)])
def test_bytes_are_multiplied_exactly(target, rng, channels, kernel, stride):
    x = channels_last(rng.integers(0, 256, (1, channels, 5, 3), np.uint8))
    w = guarded(rng.integers(-128, 128, (channels, 1, kernel, kernel), np.int8))
    problem = x, w, None, stride, kernel // 2, 1, channels
    np.testing.assert_array_equal(tw.conv(*problem), F.conv2d(*map(exact, problem)))


def test_an_infinity_reaches_only_the_windows_that_hold_it():
    x, w = np.ones((1, 3, 5, 9), ml_dtypes.bfloat16), np.ones((3, 1, 3, 3), ml_dtypes.bfloat16)
    x[:, :, 2, 4] = np.inf
    assert_agrees(tw.conv(channels_last(x), w, padding=1, groups=3), F.conv2d, x, w, None, 1, 1, 1, 3)


def test_scales_requantise(rng):
    x, w = channels_last(rng.integers(0, 256, (1, 19, 5, 5), np.uint8)), integers(38, 1, 3, 3, dtype=np.int8)
    y = channels_last(np.zeros((1, 38, 3, 3), np.uint8))
    attr = tw.Attr(scales={"src": 0, "weights": 1, "dst": 0}, zero_points={"src": 0, "dst": 0})
    pd = Convolution(describe(x), describe(w), describe(y), stride=2, padding=1, groups=19, attr=attr)
    values = {"src": x, "weights": w, "weights_scales": np.float32(2) ** integers(38, 1, 1, 1)}
    for name, value in {
        "src_scales": 0.25,
        "dst_scales": 4,
        "src_zero_points": 100,
        "dst_zero_points": 9,
    }.items():
        values[name] = np.full((1, 1, 1, 1), value, pd.arg_desc(name).dtype.numpy)
    pd.create().execute(dst=y, **values)
    assert "depthwise" in pd.impl_name
    np.testing.assert_array_equal(y, pd.spec.reference(values).round().clip(0, 255))
