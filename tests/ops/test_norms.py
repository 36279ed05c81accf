import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from agreement import assert_agrees, channels_last, exact, normal

import tilework as tw


def affine(*shape, dtype=np.float32):
    return normal(*shape, dtype=dtype, seed=1), normal(*shape, dtype=dtype, seed=2)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(1, 768), (11, 49), (5, 777)])
def test_layer_and_rms_norm(target, dtype, shape):
    x, (weight, bias) = normal(*shape, dtype=dtype), affine(shape[1], dtype=dtype)
    assert_agrees(tw.layer_norm(x, weight, bias), F.layer_norm, x, shape[1:], weight, bias)
    assert_agrees(tw.rms_norm(x, weight, 1e-6), F.rms_norm, x, shape[1:], weight, 1e-6)


def test_the_weight_tells_the_axes():
    x, (weight, bias) = normal(3, 4, 5), affine(4, 5)
    assert_agrees(tw.layer_norm(x), F.layer_norm, x, (5,))
    assert_agrees(tw.layer_norm(x, weight), F.layer_norm, x, (4, 5), weight)
    assert_agrees(tw.layer_norm(x, None, bias), F.layer_norm, x, (4, 5), None, bias)
    assert_agrees(tw.layer_norm(x, axis=0), F.layer_norm, x, (3, 4, 5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_default_eps_of_rms_norm_is_pytorchs(dtype):
    x = torch.full((2, 8), 1e-3, dtype=dtype)
    torch.testing.assert_close(tw.rms_norm(x), F.rms_norm(x, (8,)))


def test_variance_does_not_cancel(target):
    x, expected = np.float32([40000, 40001, 40002, 40003]), [-1.34164, -0.44721, 0.44721, 1.34164]
    np.testing.assert_allclose(tw.layer_norm(x), expected, atol=1e-5)
    np.testing.assert_allclose(tw.group_norm(x[None], 1)[0], expected, atol=1e-5)
    np.testing.assert_allclose(
        tw.batch_norm(x[:, None], None, None, training=True)[:, 0], expected, atol=1e-5
    )


@pytest.mark.parametrize("shape", [(3, 777), (2, 400_000)])
def test_the_rounding_of_a_large_mean_does_not_show(shape):
    x = normal(*shape) + np.float32(10_000)
    expected = F.layer_norm(exact(x), shape[1:])
    np.testing.assert_allclose(tw.layer_norm(x), expected, atol=2e-6)
    np.testing.assert_allclose(tw.batch_norm(x.T.copy(), None, None, training=True).T, expected, atol=2e-6)


@pytest.mark.parametrize("shape", [(13, 40), (3, 999), (1, 200_003)])
def test_a_residual_stream_updated_in_place(shape):
    x, stream, (weight, _) = normal(*shape), normal(*shape, seed=3), affine(shape[1])
    total = x + stream
    tw.layer_norm(x, weight, residual=stream, sum_out=stream, out=x)
    np.testing.assert_array_equal(stream, total)
    assert_agrees(x, F.layer_norm, total, shape[1:], weight)


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize(
    ("shape", "groups"), [((2, 30, 2, 2), 3), ((2, 40, 13, 11), 4), ((1, 8, 150, 150), 2), ((3, 6), 6)]
)
def test_group_norm(layout, shape, groups):
    x, (weight, bias) = layout(normal(*shape)), affine(shape[1])
    assert_agrees(tw.group_norm(x, groups, weight, bias), F.group_norm, x, groups, weight, bias)


def test_group_norm_with_an_activation():
    x = normal(2, 8, 5)
    assert_agrees(tw.group_norm(x, 2, activation="silu"), lambda x: F.silu(F.group_norm(x, 2)), x)


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", [(4, 19, 7, 7), (3, 5, 160, 161), (6, 70)])
def test_batch_norm_and_its_running_statistics(layout, training, shape):
    x, (weight, bias) = layout(normal(*shape)), affine(shape[1])
    running = normal(shape[1], seed=3), abs(normal(shape[1], seed=4)) + 1
    expected = list(map(exact, running))
    got = tw.batch_norm(x, *running, weight, bias, training, 0.3)
    assert_agrees(got, F.batch_norm, x, *expected, weight, bias, training, 0.3)
    np.testing.assert_allclose(running, expected, rtol=2e-6, atol=1e-7)


def test_empty_batches():
    assert tw.layer_norm(np.zeros((0, 4), np.float32), *affine(4)).shape == (0, 4)
    assert tw.group_norm(np.zeros((2, 4, 0), np.float32), 2).shape == (2, 4, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.layer_norm(x, normal(5)), r"layer_norm: scale must have the shape \(6,\), got 5"),
        (lambda x: tw.layer_norm(x, eps=-1), "eps must be a number from 0 up, got -1"),
        (lambda x: tw.layer_norm(x, eps=10**400), "eps must be a number from 0 up, got 1000"),
        (lambda x: tw.rms_norm(x, residual=x[:2]), r"residual must have the shape \(4, 6\)"),
        (lambda x: tw.group_norm(x, 4), "the 6 channels .* do not make 4 equal groups"),
        (lambda x: tw.group_norm(x[0], 1), r"must be \[N, C, ...\]"),
        (lambda x: tw.batch_norm(x, None, None), "must be given unless training"),
        (lambda x: tw.batch_norm(x[:1], None, None, training=True), "more than one value"),
        (lambda x: tw.layer_norm(x, sum_out=x, out=x), "overlaps"),
    ],
)
def test_errors(call, message):
    with pytest.raises(tw.InvalidArguments, match=message):
        call(normal(4, 6))


@pytest.mark.parametrize("shape", [(5, 7), (3, 768), (1, 100_003), (2, 400_000)])
@pytest.mark.parametrize("value", [1234.567, -0.1, 3e7])
def test_a_constant_row_normalises_to_zero(shape, value):
    x = np.full(shape, value, np.float32)
    assert not tw.layer_norm(x).any()
    assert not tw.batch_norm(x.T.copy(), None, None, training=True).any()
