import ml_dtypes
import numpy as np
import pytest
import torch
from agreement import assert_agrees, channels_last, normal

import tilework as tw


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float16])
def test_softmax_on_each_target(target, dtype):
    for shape, axis in [((11, 49), -1), ((3, 1001), -1), ((2, 9, 21), 1)]:
        x = normal(*shape, dtype=dtype)
        assert_agrees(tw.softmax(x, axis), torch.softmax, x, axis)


@pytest.mark.parametrize("axis", range(-1, 3))
@pytest.mark.parametrize("layout", [np.asarray, channels_last])
def test_softmax_on_any_axis(axis, layout):
    x = layout(normal(2, 19, 3, 5))
    assert_agrees(tw.log_softmax(x, axis), torch.log_softmax, x, axis)
    assert tw.softmax(x, axis).strides == x.strides


@pytest.mark.parametrize("shape", [(13, 49), (2, 50_257), (1, 300_001)])
def test_softmax_in_place(shape):
    x = normal(*shape)
    expected = tw.softmax(x)
    np.testing.assert_allclose(expected, torch.softmax(torch.from_numpy(x).double(), -1), rtol=2e-6)
    assert tw.softmax(x, out=x) is x
    np.testing.assert_array_equal(x, expected)


def test_softmax_of_special_values(target):
    x = np.float32([[0, -np.inf, 1], [-np.inf] * 3, [np.nan, 1, 2], [1, np.inf, 2], [1e30, -1e30, 1e30]])
    assert_agrees(tw.softmax(x), torch.softmax, x, -1)
    assert_agrees(tw.log_softmax(x[:4]), torch.log_softmax, x[:4], -1)


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "amin"])
@pytest.mark.parametrize("axis", [0, -1, (0, 2), (1, 2), (0, 1, 2)])
def test_reductions_over_any_axes(name, axis):
    x = normal(5, 3, 18) / 4
    assert_agrees(getattr(tw, name)(x, axis), getattr(torch, name), x, axis)
    assert_agrees(getattr(tw, name)(x, axis, keepdims=True), getattr(torch, name), x, axis, keepdim=True)


def test_products_and_norms():
    x = normal(4, 9)
    assert_agrees(tw.prod(x, 1), torch.prod, x, 1)
    for p in (1, 2, 2.5, 3):
        assert_agrees(tw.reduce(x, "norm_lp_sum", 1, p=p), torch.linalg.vector_norm, x, p, 1)


@pytest.mark.parametrize("position", [0, 17, 99])
def test_extremes_propagate_nan(target, position):
    x = normal(100)
    x[position] = np.nan
    assert np.isnan(tw.amax(x))
    assert np.isnan(tw.amin(x))


def test_sixteen_bit_inputs_accumulate_in_f32():
    assert tw.sum(np.ones(4096, ml_dtypes.bfloat16)) == 4096


def test_integers_give_f32():
    assert tw.mean(np.uint8([255, 254])) == np.float32(254.5)


def test_empty_and_unit_axes():
    empty = np.zeros((3, 0), np.float32)
    assert tw.softmax(empty).shape == (3, 0)
    assert tw.sum(empty, 0).shape == (0,)
    np.testing.assert_array_equal(tw.sum(empty, 1), [0, 0, 0])
    np.testing.assert_array_equal(tw.softmax(normal(5, 1)), np.ones((5, 1)))
    assert tw.sum(np.array(3, np.float32)) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.softmax(x, 2), "softmax: axis must be an integer from -2 to 1, got 2"),
        (lambda x: tw.sum(x, (0, -2)), r"sum: axis=\(0, -2\) must name different axes"),
        (lambda x: tw.amax(x[:0], 0), "empty axis .* has no max"),
        (lambda x: tw.reduce(x, "median"), "unknown algorithm 'median'"),
        (lambda x: tw.reduce(x, "norm_lp_sum", p=0.5), "p must be a number from 1 up, got 0.5"),
        (lambda x: tw.softmax(x[:3], out=x[1:]), "out overlaps x"),
    ],
)
def test_errors(call, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        call(normal(4, 5))


def test_equal_tuples_of_axes_take_the_native_path(monkeypatch):
    x, axes = normal(3, 4, 5), ([0, 1], [0, 2])
    expected = [tw.sum(x, tuple(each)) for each in axes]
    monkeypatch.delattr("tilework.ops.reductions._reduce")
    for each, total in zip(axes, expected, strict=True):
        np.testing.assert_array_equal(tw.sum(x, tuple(each)), total)
